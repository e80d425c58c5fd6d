"""Chooses the blocks and the cut: where the user says, or where the counted work is most even."""

import difflib
import operator
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import nn

from pipeviz.engine.fidelity.state.undoing import Marks, python_generators
from pipeviz.engine.partition.watching.blocks import Blocks, parents_of, too_large
from pipeviz.engine.partition.watching.errors import CannotCut, first_line_of
from pipeviz.engine.partition.watching.programs import Boundaries
from pipeviz.engine.partition.watching.tape import Depends, ModuleCall, Tape
from pipeviz.engine.partition.watching.watcher import watch
from pipeviz.schedules.splitting import best_split
from pipeviz.trace.wording import counted

Request = int | tuple[str, ...]  # so many stages, or the modules that start them

_TRIES = 16  # to get a forward that drops no layer


def check_request(model: Any, stages: Any, cut: Iterable[str] | None) -> Request:
    """What `pipeline` was asked for, or an error that says what is wrong with its arguments."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"pipeline takes an nn.Module first, not a {type(model).__name__}")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("a TorchScript model cannot be watched: pass the one that it was made from")
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("the model has lazy layers with no weights yet: call it once first")
    if cut is not None:
        names = tuple(cut) if isinstance(cut, Iterable) and not isinstance(cut, str) else (cut,)
        if not all(isinstance(name, str) for name in names):
            raise TypeError(
                f"cut= takes a list of module names, such as ['layer2'], not {cut!r:.60}"
            )
        if stages not in (None, len(names) + 1):
            raise ValueError(f"cut= makes {len(names) + 1} stages, not {stages}: leave out stages=")
        return names
    if stages is None:
        raise TypeError("say where to cut: pipeline(model, batch, stages=4), or cut=[module names]")
    if not hasattr(stages, "__index__") or stages < 1:
        raise ValueError(f"stages must be a whole number, 1 or more, not {stages!r}")
    return operator.index(stages)


def choose_cut(
    model: nn.Module, inputs: Any, request: Request, device: torch.device
) -> tuple[Blocks, Tape, dict[ModuleCall, int]]:
    """The blocks, the example's tape, and the stage of every call on it."""
    names = request if isinstance(request, tuple) else ()
    blocks = Blocks().opening(*(parent for name in names for parent in parents_of(name)))
    while True:
        tape = _fullest_tape(model, blocks, inputs, device)
        if closing := _reading_activations(tape) - blocks.closed - blocks.opened:
            blocks = blocks.closing(*closing)
        elif isinstance(request, int) and (opening := _too_large(tape, request)):
            blocks = blocks.opening(*opening)
        else:
            break
    if isinstance(request, int):
        cut = _balanced_cut(model, tape, request)
    else:
        cut = _named_cut(tape, request)
    stages = accumulate(int(call in cut) for call in tape.calls)
    return blocks, tape, dict(zip(tape.calls, stages, strict=True))


def stages_on(tape: Tape, chosen: dict[ModuleCall, int]) -> dict[ModuleCall, int]:
    """The stage of every call on another tape. A new call joins the stage that gets to it."""
    stages, stage = {}, 0
    for call in tape.calls:
        stages[call] = stage = max(stage, chosen.setdefault(call, stage))
    return stages


# ---- The blocks


def _fullest_tape(model: nn.Module, blocks: Blocks, inputs: Any, device: torch.device) -> Tape:
    """The example's tape. If the model drops layers at random, one on which it drops none."""
    tapes = []
    with torch.inference_mode(False), torch.enable_grad(), ExitStack() as stack:
        stack.callback(Marks([], [device]).undo_random_streams)
        for seed in range(_TRIES):  # fixed seeds give the same cut on every run
            torch.default_generator.manual_seed(seed)
            for generator in python_generators():
                generator.seed(seed)
            watched = watch(model, blocks, [device], inputs)
            tapes.append(tape := watched.tape)
            draws = any(step.is_read and Depends.RANDOM in step.depends for step in tape.steps)
            if not ((draws or watched.effects) and _skips_an_element(model, tape)):
                break
    return max(tapes, key=lambda tape: len(tape.calls))


def _skips_an_element(model: nn.Module, tape: Tape) -> bool:
    called = {call.module for call in tape.calls}
    lists = ((n, len(m)) for n, m in model.named_modules() if isinstance(m, nn.ModuleList))
    return any(len({f"{name}.{at}" in called for at in range(size)}) > 1 for name, size in lists)


def _reading_activations(tape: Tape) -> set[str]:
    """The opened modules whose glue reads activations, as a mixture of experts does to route.

    They are better left whole: checking such a read costs a forward.
    """
    activation = Depends.ACTIVATION | Depends.BATCH
    reads = [step for step in tape.steps if step.is_read and activation in step.depends]
    sized = [
        tape.steps[value.step]
        for value in tape.values
        if value.size_read_at and (activation | Depends.DATA_FOR_SIZE) in value.depends
    ]
    return {step.module for step in reads + sized if step.module and not step.is_block}


def _too_large(tape: Tape, stages: int) -> list[str]:
    work = tape.work_of_blocks()
    whole: dict[str, Any] = {step.module: step.function for step in tape.steps if step.is_block}
    blocks = [(name, whole[name], size) for (name, _), size in work.items() if name in whole]
    needs_more = len(_possible_starts(tape)) < stages
    return too_large(blocks, sum(work.values()) / stages, needs_more=needs_more)


# ---- The cut: the calls that start the stages after the first


def _possible_starts(tape: Tape) -> dict[ModuleCall, int]:
    """The calls of blocks at which a stage can start, each with all the work up to the next."""
    boundaries, starts = Boundaries(tape), dict[ModuleCall, int]()
    for call, work in tape.work_of_blocks().items():
        if starts and tape.calls[call] in boundaries.forbidden:
            starts[next(reversed(starts))] += work
        else:
            starts[call] = work
    return starts


def _balanced_cut(model: nn.Module, tape: Tape, stages: int) -> list[ModuleCall]:
    """The cut whose busiest stage has the least work."""
    if stages == 1:
        return []
    starts = _possible_starts(tape)
    if len(starts) >= stages:
        firsts = list(accumulate(best_split(list(starts.values()), stages)))[:-1]
        return [list(starts)[first] for first in firsts]
    for write in Boundaries(tape).forbidden.values():
        raise CannotCut(
            f"this model cannot have {stages} stages, as forward changes a tensor in place that "
            "several would share",
            write.line,
            "Make that line work out of place, or ask for fewer stages.",
        )
    raise CannotCut(
        f"this model can have {counted(max(1, len(starts)), 'stage')} at most, not {stages}, as "
        "each starts at a call of a submodule",
        first_line_of(model),
        "Ask for fewer stages, or have forward do more of its work in submodules.",
    )


def _named_cut(tape: Tape, names: Sequence[str]) -> list[ModuleCall]:
    """The first call of each named module, or of anything in it if it is a list."""
    # A stage needs a block before it, and one of its own.
    counts = accumulate((call in tape.blocks for call in tape.calls), initial=0)
    blocks_before = dict(zip(tape.calls, counts, strict=False))
    usable = [call for call, count in blocks_before.items() if 0 < count < len(tape.blocks)]
    cut = []
    for name in names:
        call = next((it for it in tape.calls if f"{it.module}.".startswith(f"{name}.")), None)
        if call is None or call not in usable:
            known = [each.module for each in usable if each.repeat == 0]
            raise ValueError(_wrong_name(name, known, is_called=call is not None))
        cut.append(call)
    for (first, start), (second, end) in pairwise(zip(names, cut, strict=True)):
        if blocks_before[start] >= blocks_before[end]:
            raise ValueError(
                f"cut= has {first!r} before {second!r}, which leaves a stage with no block. Name "
                "each place once, in the order in which forward gets there."
            )
    return cut


def _wrong_name(name: str, known: list[str], *, is_called: bool) -> str:
    if is_called:
        problem = f"a cut at {name!r} leaves a stage with no block. The first needs no name."
    else:
        close = difflib.get_close_matches(name, known, n=1)
        guess = "".join(f" Did you mean {each!r}?" for each in close)
        problem = f"forward calls no module {name!r}.{guess}"
    return f"{problem} A stage can start at: {', '.join(known)}."
