"""The published schedules. Each function writes the row of one rank, as a few named phases.

A rank's stages are listed in the order that a micro-batch meets them. With two copies of the model,
they are its stage of each copy. Even micro-batches take the first copy and odd ones the second, so
that every stage still meets them in the order of the batch.
"""

from collections import Counter, deque
from collections.abc import Sequence
from itertools import pairwise

from pipeviz.schedules.actions import Action, Pair
from pipeviz.schedules.kinds import Kind


class _Row:
    """A row being written. Each stage takes its micro-batches in turn, and each I puts off a W."""

    def __init__(self) -> None:
        self.actions: list[Action] = []
        self._put_off: deque[Action] = deque()
        self._taken: Counter[tuple[int, bool]] = Counter()

    def add(self, kind: Kind, stage: int) -> None:
        queue = (stage, kind == "F")
        self.actions.append(Action(stage, kind, self._taken[queue]))
        if kind == "I":
            self._put_off.append(Action(stage, "W", self._taken[queue]))
        self._taken[queue] += 1

    def add_weight(self, stage: int | None = None) -> None:
        """Add the oldest W that was put off, of this stage or of any."""
        oldest = next(each for each in self._put_off if stage in (None, each.stage))
        self._put_off.remove(oldest)
        self.actions.append(oldest)

    def add_weights(self, leaving: int = 0) -> None:
        while len(self._put_off) > leaving:
            self.add_weight()


def gpipe(rank: int, ranks: int, stages: Sequence[int], microbatches: int) -> list[Action]:
    """All forwards, then all backwards in reverse (Huang et al. 2019).

    With several stages per rank this is the breadth-first schedule (Lamy-Poirier 2023).
    """
    forwards = [Action(stage, "F", index) for stage in stages for index in range(microbatches)]
    backwards = [Action(stage, "B", index) for stage, _, index in reversed(forwards)]
    return forwards + backwards


def one_f_one_b(rank: int, ranks: int, stages: Sequence[int], microbatches: int) -> list[Action]:
    """Warm up until the first gradient can be back, then alternate (Narayanan et al. 2021)."""
    return _alternate(stages, microbatches, group=1, warmup=ranks - 1 - rank)


def zb_h1(rank: int, ranks: int, stages: Sequence[int], microbatches: int) -> list[Action]:
    """1F1B, with later ranks putting W off, as far as rank 0's memory allows (Qi et al. 2023)."""
    return _alternate(stages, microbatches, group=1, warmup=ranks - 1 - rank, put_off=rank)


def zb_h2(rank: int, ranks: int, stages: Sequence[int], microbatches: int) -> list[Action]:
    """ZB-H1 with twice the warm-up, which leaves no wait for the first I (Qi et al. 2023)."""
    warmup = 2 * (ranks - 1 - rank)
    return _alternate(stages, microbatches, group=1, warmup=warmup, put_off=2 * rank)


def interleaved(rank: int, ranks: int, stages: Sequence[int], microbatches: int) -> list[Action]:
    """1F1B, with groups of micro-batches looping over the ranks (Narayanan et al. 2021)."""
    group = microbatches // groups(ranks, microbatches)
    warmup = (len(stages) - 1) * group + 2 * (ranks - 1 - rank)
    return _alternate(stages, microbatches, group, warmup)


def interleaved_zb(rank: int, ranks: int, stages: Sequence[int], microbatches: int) -> list[Action]:
    """ZB-H1, with groups of micro-batches looping over the ranks (Qi et al. 2023)."""
    group = microbatches // groups(ranks, microbatches)
    warmup = (len(stages) - 1) * group + ranks - 1 - rank
    return _alternate(stages, microbatches, group, warmup, put_off=rank)


def groups(ranks: int, microbatches: int) -> int:
    """How many equal groups an interleaved schedule makes: each should fill the ranks."""
    return max(1, microbatches // ranks)


def _alternate(
    stages: Sequence[int], microbatches: int, group: int, warmup: int, put_off: int | None = None
) -> list[Action]:
    """One forward, one backward. With `put_off`, B is split, and that many Ws are kept waiting."""
    visits = range(len(stages) * microbatches)
    forwards = deque(stages[visit // group % len(stages)] for visit in visits)
    backwards = deque(stages[-1 - visit // group % len(stages)] for visit in visits)
    row = _Row()

    def backward() -> None:
        row.add("B" if put_off is None else "I", backwards.popleft())
        row.add_weights(leaving=put_off or 0)

    # Warm-up.
    for _ in range(min(warmup, len(forwards))):
        row.add("F", forwards.popleft())
    # Steady state.
    while forwards:
        row.add("F", forwards.popleft())
        backward()
    # Cool-down.
    while backwards:
        backward()
    row.add_weights()
    return row.actions


def zb_v(rank: int, ranks: int, stages: Sequence[int], microbatches: int) -> list[Action]:
    """The model goes down the ranks and back up, so rank 0 has both ends (Qi et al. 2023)."""
    down, up = stages
    row = _Row()

    def backward(stage: int) -> None:
        row.add("I", stage)
        row.add_weight(stage)

    # Warm-up: go down until the first micro-batch has come back up, then both ways.
    for _ in range(2 * (ranks - rank) - 1):
        row.add("F", down)
    for _ in range(rank):
        row.add("F", up)
        row.add("F", down)
    # The first gradients reach the upper stage.
    for _ in range(ranks - rank):
        row.add("F", up)
        backward(up)
    # Steady state. The pattern needs 2p - 1 micro-batches; those that don't exist are dropped.
    for _ in range(max(microbatches, 2 * ranks - 1) - ranks):
        row.add("F", down)
        backward(down)
        row.add("F", up)
        backward(up)
    # Cool-down: I first, because other ranks wait for it, and the Ws fill what time is left.
    for _ in range(rank):
        row.add("I", down)
        row.add("I", up)
    for _ in range(ranks - rank):
        backward(down)
    for _ in range(rank):
        row.add_weight(up)
    row.add_weights()
    return [action for action in row.actions if action.microbatch < microbatches]


def dualpipe_v(rank: int, ranks: int, stages: Sequence[int], microbatches: int) -> list[Action]:
    """A V whose steady state pairs one stage's F with the other's full B (DeepSeek 2025)."""
    down, up = stages
    below = ranks - 1 - rank
    row = _Row()

    # Warm-up: go down until the first micro-batch has come back up, then both ways.
    for _ in range(2 * below):
        row.add("F", down)
    for _ in range(rank + 1):
        row.add("F", down)
        row.add("F", up)
    # The first gradients reach the upper stage.
    for _ in range(below):
        row.add("I", up)
        row.add_weight()
        row.add("F", up)
    # Steady state: two overlapped pairs.
    for _ in range(microbatches - 2 * ranks + rank + 1):
        row.add("F", down)
        row.add("B", up)
        row.add("F", up)
        row.add("B", down)
    # The lower stage has run out of forwards.
    for _ in range(below):
        row.add("B", up)
        row.add("F", up)
        row.add("B", down)
    # Cool-down: backwards only, the later half of them split so that gradients leave sooner.
    for turn, stage in enumerate([up, down] * (rank + 1)):
        row.add("B" if turn <= rank else "I", stage)
    for _ in range(below):
        row.add_weight()
        row.add("I", down)
    row.add_weights()
    return row.actions


def dualpipe(rank: int, ranks: int, stages: Sequence[int], microbatches: int) -> list[Action]:
    """Two copies in opposite directions, with pairs (DeepSeek 2024). Each half is a DualPipeV."""
    early, late = sorted(stages)
    row = dualpipe_v(early, ranks // 2, (early, late), microbatches // 2)
    return [Action(stage, kind, 2 * index + stages.index(stage)) for stage, kind, index in row]


def pairs_in(row: Sequence[Action]) -> list[Pair]:
    """What DualPipe overlaps: each forward that a full backward follows."""
    pairs = [(one, other) for one, other in pairwise(row) if (one.kind, other.kind) == ("F", "B")]
    # Where the two directions meet, the first forward must not wait for the first gradient.
    meet_here = abs(pairs[0][0].stage - pairs[0][1].stage) == 1
    return pairs[1:] if meet_here else pairs
