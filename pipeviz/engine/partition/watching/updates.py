"""Glue that updates a weight or a buffer in place, as `self.steps += 1` or a momentum teacher does.

The plain model does that once per call, and every micro-batch replays the glue. So an update is
taken off the replay and made first, if nothing has used the old value by then.
"""

from torch import nn

from pipeviz.engine.partition.watching.errors import CannotCut
from pipeviz.engine.partition.watching.reads import needed_steps
from pipeviz.engine.partition.watching.tape import Depends, Step, Tape

_REPEATABLE = ("clamp", "clip")  # doing these twice is doing them once


def mark_early_updates(tape: Tape) -> None:
    """Set `runs_first` on the updates that can be made before the forward."""
    updates = _updates(tape)
    for index, step in updates.items():
        is_fixed = not step.depends & (Depends.BATCH | Depends.RANDOM)
        step.runs_first = is_fixed and not any(each.is_block for each in tape.leading_to([index]))
    needed = needed_steps(tape) if updates else []
    for index, step in updates.items():
        earlier = (tape.steps[at] for at in needed if at < index)
        if any(_uses(tape, each, step.changes) for each in earlier):
            for other in updates.values():  # they may depend on each other
                other.runs_first = False
            return


def refuse_late_updates(model: nn.Module, tape: Tape) -> None:
    """Raise for an update that every micro-batch would repeat. BatchNorm is known to do so."""
    for step in _updates(tape).values():
        is_torchs = type(model.get_submodule(step.module)).__module__.startswith("torch.")
        if not (step.runs_first or is_torchs or step.name.startswith(_REPEATABLE)):
            raise CannotCut(
                "forward updates a buffer or a weight in place, and each micro-batch would do so",
                step.line,
                "Assign a new tensor, as in `self.mean = 0.9 * self.mean + ...`, which happens "
                "once per call; or update it in the training loop. To update it for each "
                "micro-batch, move that code into a small nn.Module of its own.",
            )


def _updates(tape: Tape) -> dict[int, Step]:
    own = {tape.values[number].memory for number in tape.constants}
    steps = enumerate(tape.steps)
    return {index: step for index, step in steps if not step.is_block and own & step.changes}


def _uses(tape: Tape, step: Step, memory: frozenset[int]) -> bool:
    """Whether a step reads these constants. Taking a view of one reads nothing yet."""
    if isinstance(block := step.function, nn.Module):
        held = {*block.parameters(), *block.buffers()}
        if any(t in held for n, t in tape.constants.items() if tape.values[n].memory in memory):
            return True
    is_view = step.gives and all(tape.values[number].memory in memory for number in step.gives)
    return not is_view and any(tape.values[number].memory in memory for number in step.takes)
