"""Cuts a counted model into stages, and adds up what each computes, keeps and sends."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from pipeviz.engine.partition.watching.blocks import Blocks, outermost, too_large
from pipeviz.engine.recording.describe import describe_layer
from pipeviz.planning.counting import Counts, Memory
from pipeviz.schedules.splitting import best_split
from pipeviz.trace.run import Layer


@dataclass
class StageCounts:
    """One stage's operations and bytes, for one micro-batch."""

    layers: tuple[Layer, ...]
    forward: int
    backward_input: int = 0
    backward_weight: int = 0
    weights: list[Memory] = field(default_factory=list)
    inputs: int = 0
    saved: int = 0
    saved_by_loss: int = 0
    saved_by_both: int = 0
    kept_for_weights: int = 0  # the gradients that wait between I and W
    # By the stage that gets them: its outputs, those of them that it saves, and their gradients.
    outputs: Counter[int] = field(default_factory=Counter)
    saved_outputs: Counter[int] = field(default_factory=Counter)
    gradients: Counter[int] = field(default_factory=Counter)


def most_stages(counts: Counts) -> int:
    """How many stages the model's blocks allow, with none of them opened."""
    return len(_starts(counts, Blocks()))


def work_by_place(counts: Counts) -> list[int]:
    """What a cut for speed makes even."""
    work = list(counts.work)
    for node in counts.nodes:
        work[node.place] += node.work
    return work


def bytes_by_place(counts: Counts, per_weight: Callable[[Memory], int]) -> list[int]:
    """What a cut for memory makes even: all that goes with the weights, and one micro-batch."""
    sizes = [0] * len(counts.work)
    for memory in counts.memory:
        if memory.made_at is None and memory.used_at:
            sizes[min(memory.used_at)] += per_weight(memory)
        elif memory.saved_at:
            sizes[min(memory.saved_at)] += memory.bytes
    return sizes


def cut_into(
    counts: Counts, work: list[int], stages: int, *, splits_blocks: bool
) -> list[StageCounts] | None:
    """The stages that share `work` best. None if there are too few blocks."""
    blocks = Blocks()
    while True:
        starts = _starts(counts, blocks)
        sizes = [sum(work[a:b]) for a, b in pairwise([0, *starts[1:], len(work)])]
        found = [(*counts.calls[at][:2], size) for at, size in zip(starts, sizes, strict=False)]
        needs_more = len(starts) < stages and splits_blocks
        opening = too_large(found, sum(work) / stages, needs_more=needs_more)
        if not set(opening) - blocks.opened:
            break
        blocks = blocks.opening(*opening)
    if len(starts) < stages and (stages > 1 or not splits_blocks):
        return None
    edges = list(accumulate(best_split(sizes, stages), initial=0))
    return _add_up(counts, [starts[a:b] for a, b in pairwise(edges)])


def _starts(counts: Counts, blocks: Blocks) -> list[int]:
    """The places where a stage can start: at the first call of a block, as in `pv.pipeline`."""
    names = outermost(counts.model, blocks.of(counts.model))
    return [at for at, call in enumerate(counts.calls) if call.name in names and not call.is_repeat]


def _add_up(counts: Counts, blocks: list[list[int]]) -> list[StageCounts]:
    """The stages whose blocks begin at these places."""
    firsts = [0, *(own[0] for own in blocks[1:])]
    stages = []
    for own, (first, end) in zip(blocks, pairwise([*firsts, len(counts.work)]), strict=True):
        layers = tuple(describe_layer(*counts.calls[place][:2]) for place in own)
        stages.append(StageCounts(layers, sum(counts.work[first:end])))

    def stage_at(place: int) -> int:
        return max(bisect_right(firsts, place) - 1, 0)

    for memory in counts.memory:
        users, savers = set(map(stage_at, memory.used_at)), set(map(stage_at, memory.saved_at))
        if memory.made_at is None:
            for user in users:
                stages[user].weights.append(memory)
            continue
        for saver in savers:
            stages[saver].saved += memory.bytes
        if memory.is_saved_by_loss:
            stages[-1].saved_by_loss += memory.bytes
            stages[-1].saved_by_both += memory.bytes * (len(stages) - 1 in savers)
        stages[0].inputs += memory.bytes * (memory.made_at < 0)
        for sender, receiver in pairwise(sorted({stage_at(memory.made_at), *users})):
            stages[receiver].inputs += memory.bytes
            stages[sender].outputs[receiver] += memory.bytes
            stages[sender].saved_outputs[receiver] += memory.bytes * (sender in savers)
            stages[sender].gradients[receiver] += memory.bytes * memory.has_gradient

    # I does the nodes that lead to the stage's input, and W the branches that leave them.
    kept: list[set[Memory]] = [set() for _ in stages]
    for node in counts.nodes:
        at = stage_at(node.place)
        of_input = node.work if node.oldest < firsts[at] else 0
        if node.oldest < firsts[at] <= node.branch:
            kept[at].update(node.gradients)
            of_input //= 2  # one product for the input, and one for the weight
        stages[at].backward_input += of_input
        stages[at].backward_weight += node.work - of_input
    for stage, gradients in zip(stages, kept, strict=True):
        stage.kept_for_weights = sum(each.bytes for each in gradients) or stage.gradients.total()
    return stages
