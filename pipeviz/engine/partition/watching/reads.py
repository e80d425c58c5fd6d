"""Glue that reads data, as in `if mask.all():`, decides what the rest of the tape is.

So a tape serves another batch only if its reads give the same answers there. That is checked before
the pipeline starts, by running just the steps that the reads need.

A yes or no, or a single number, is asked of the *whole* batch, and each micro-batch is given that
answer: all take the path that the plain model takes. A list, a count or a size is about the rows at
hand, so each micro-batch gives its own.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from pipeviz.engine.nested import fill, flatten, leaves
from pipeviz.engine.partition.devices import placed
from pipeviz.engine.partition.watching.errors import Line
from pipeviz.engine.partition.watching.tape import Depends, Step, Tape, shape_of

Answers = tuple[tuple[Line, Any], ...]


def is_unpredictable(depends: Depends) -> bool:
    """Whether only the real run can know a value, as it is an activation after dropout."""
    return (Depends.BATCH | Depends.RANDOM) in depends


def is_shared(depends: Depends, answer: Any) -> bool:
    """Whether the whole batch's answer to a read serves its micro-batches."""
    is_count = type(answer) is int and (Depends.BATCH | Depends.COUNTING) in depends
    return isinstance(answer, int | float) and not is_count and not is_unpredictable(depends)


def shared_answers(tape: Tape) -> Answers:
    """What the whole batch's tape tells the micro-batches."""
    reads = (step for step in tape.steps if step.is_read)
    return tuple((s.line, s.result) for s in reads if is_shared(s.depends, s.result))


def steps_to_check(tape: Tape, *, was_told: bool) -> set[int]:
    """The steps whose results must be the same on another batch. A told answer needs no check."""
    found = {
        value.step
        for value in tape.values
        if value.size_read_at and Depends.DATA_FOR_SIZE in value.depends
    }
    for index, step in enumerate(tape.steps):
        if step.is_block and step.gives and _returns_data(tape, step):
            found.add(index)
        is_predictable = step.is_read and not is_unpredictable(step.depends)
        if is_predictable and not (was_told and is_shared(step.depends, step.result)):
            found.add(index)
    return found


def needed_steps(tape: Tape) -> list[int]:
    """The steps that a replay runs. Reads that are checked ahead, and what they need, are not."""
    needed, chosen = set(tape.returns), []
    for index, step in reversed(list(enumerate(tape.steps))):
        if step.is_read or step.runs_first:
            is_kept = is_unpredictable(step.depends)
        else:
            results = (tape.values[number] for number in step.gives)
            has_effect = step.is_block or step.changes or not step.gives
            is_checked = any(it.size_read_at and is_unpredictable(it.depends) for it in results)
            is_kept = bool(has_effect or is_checked) or not needed.isdisjoint(step.gives)
        if is_kept:
            chosen.append(index)
            needed.update(step.takes)
    return chosen[::-1]


def difference(tape: Tape, step: Step, result: Any) -> tuple[str, Line] | None:
    """How a step's result differs from the watched one in a way that matters, and to which line."""
    if step.is_read:
        if _same_answer(result, step.result):
            return None
        return f"reads {result!r:.60} from a tensor, after {step.result!r:.60} before", step.line
    tensors, template = flatten(result)
    if len(tensors) != len(step.gives) or (step.is_block and template != step.result):
        return f"gets {template!r:.80} from a call that gave {step.result!r:.80} before", step.line
    for tensor, number in zip(tensors, step.gives, strict=True):
        value = tape.values[number]
        if value.size_read_at and shape_of(tensor) != value.shape:
            sizes = f"{shape_of(tensor)}, after {value.shape} before"
            return f"reads the size of a tensor, which is {sizes}", value.size_read_at
    return None


def run_ahead(
    tape: Tape, steps: Iterable[Step], inputs: Sequence[Tensor], devices: Sequence[torch.device]
) -> dict[int, Tensor] | None:
    """The values that these steps give on other inputs; None if the tape does not hold for them."""
    with torch.no_grad():
        values = tape.constants | {number: each.clone() for number, each in enumerate(inputs)}
        for step in steps:
            result = step.run(*placed(step.function, fill(step.arguments, values), devices))
            if difference(tape, step, result):
                return None
            values.update(zip(step.gives, () if step.is_read else flatten(result)[0], strict=True))
    return values


def _returns_data(tape: Tape, block: Step) -> bool:
    """Whether a block that reads data returns a plain number too, which the glue may go by."""
    has_numbers = any(isinstance(leaf, int | float) for leaf in leaves(block.result).values())
    return has_numbers and Depends.DATA_FOR_SIZE in tape.values[block.gives[0]].depends


def _same_answer(first: Any, second: Any) -> bool:
    if hasattr(first, "tobytes"):
        return (first.shape, first.tobytes()) == (second.shape, second.tobytes())
    return repr(first) == repr(second)  # so that NaN equals NaN
