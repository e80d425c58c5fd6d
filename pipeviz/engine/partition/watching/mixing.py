"""Compares real numbers, to see whether the micro-batches give the whole batch's answer.

`reductions.py` goes by what the tapes show. This finds the rest, such as `cumsum(0)` or what a
block does inside. BatchNorm and dropout are known to differ and would hide it, so they are off.
"""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipeviz.engine.fidelity.rows.joins import usual_size
from pipeviz.engine.fidelity.rows.probe import Calm
from pipeviz.engine.microbatch import Batch
from pipeviz.engine.partition.watching import reads
from pipeviz.engine.partition.watching.corrections import Corrector
from pipeviz.engine.partition.watching.errors import OTHER_DIMENSION, Line
from pipeviz.engine.partition.watching.library import TapeLibrary
from pipeviz.engine.partition.watching.reductions import are_alike, mixes_rows
from pipeviz.engine.partition.watching.tape import Depends, Step, Tape, Value

# By an output's position and line: "mean" or "sum", whichever fits; None if neither does.
TriedJoins = dict[tuple[int, Line], str | None]


class _Run(NamedTuple):
    tape: Tape
    values: dict[int, Tensor]


def compare_with_whole(library: TapeLibrary, batch: Batch, sizes: list[int]) -> TriedJoins:
    """Compare the batch's last rows in one piece and in micro-batches of these sizes.

    Glue that mixes the rows is refused. A block that does gets a warning, as that may be meant.
    """
    try:
        with Calm():
            whole, *parts = _runs(library, batch, sizes)
    except Exception:  # the model takes no such batch, which shows nothing
        return {}
    for part, size, end in zip(parts, sizes, accumulate(sizes), strict=True):
        step = _mixing_step(whole, part, slice(end - size, end), sum(sizes))
        if step and not step.is_block:
            raise mixes_rows(step.line)
        if step:
            warnings.warn(
                f"{step.module} gives a row a result that depends on the other rows, and each "
                f"micro-batch has only its own. {OTHER_DIMENSION}",
                stacklevel=2,
            )
            return {}
    return _joins(whole, parts, sizes)


def _runs(library: TapeLibrary, batch: Batch, sizes: list[int]) -> Iterator[_Run]:
    def run(tape: Tape, steps: list[Step], inputs: Any) -> dict[int, Tensor]:
        return library.run_ahead(tape, steps, inputs) or {}

    rows = sum(sizes)
    inputs = batch.scatter([batch.rows - rows, rows])[1].value
    if (watched := library.find(inputs)).draws_in_python:
        return
    whole = watched.tape
    yield _Run(whole, run(whole, whole.leading_to(values=whole.returns), inputs))
    corrector = Corrector(whole, lambda steps: run(whole, steps, inputs))
    for size, part in zip(sizes, batch.scatter([batch.rows - rows, *sizes])[1:], strict=True):
        tape = library.find(part.value, reads.shared_answers(whole)).tape
        corrected = corrector.corrections(tape, size / rows).applied_to(tape)
        yield _Run(tape, run(corrected, corrected.leading_to(values=tape.returns), part.value))


def _mixing_step(whole: _Run, part: _Run, rows: slice, count: int) -> Step | None:
    """The step at which these rows, of `count` in all, first get another result on their own."""
    tape = whole.tape

    def differs(number: int, own: int | None = None) -> bool:
        mine, value = part.values.get(number if own is None else own), tape.values[number]
        # A choice among activations, such as an argmax, can flip by rounding alone.
        is_choice = Depends.ACTIVATION in value.depends and not value.is_float
        if mine is None or is_choice or not _is_known(whole, number):
            return False
        return _rows_differ(whole.values[number], mine, rows, count)

    if not are_alike(tape, part.tape):
        if not any(map(differs, tape.returns, part.tape.returns)):
            return None
        return _where_paths_differ(tape, part.tape)
    # From a result that differs, go back for as long as one of the step's inputs differs too.
    step, suspects = None, [*tape.returns, *(each.takes[0] for each in tape.steps if each.labels)]
    while (number := next(filter(differs, suspects), None)) is not None:
        if (maker := tape.maker(number)) is None:  # an input that was written to
            break
        step, suspects = maker, list(maker.takes)
    return step


def _where_paths_differ(first: Tape, second: Tape) -> Step:
    """The read after which two tapes differ, or else the first step in which they do."""
    pairs = zip(first.steps[:-1], second.steps, strict=False)
    shared = len(list(takewhile(lambda pair: pair[0].line == pair[1].line, pairs)))
    after_read = shared and first.steps[shared - 1].is_read
    return replace(first.steps[shared - 1 if after_read else shared], is_block=False)


def _joins(whole: _Run, parts: list[_Run], sizes: list[int]) -> TriedJoins:
    """How each single number that needs a gradient is made from the micro-batches'."""
    found: TriedJoins = {}
    outputs = zip(whole.tape.returns, *(part.tape.returns for part in parts), strict=False)
    for position, (number, *own) in enumerate(outputs):
        value = whole.tape.values[number]
        pieces = [part.values.get(at) for part, at in zip(parts, own, strict=True)]
        if (
            _is_loss(value)
            and _is_known(whole, number)
            and all(it is not None and it.numel() == 1 for it in pieces)
        ):
            expected, stacked = whole.values[number], torch.stack(pieces).flatten()  # type: ignore[arg-type]
            ways = {"mean": stacked @ stacked.new_tensor(sizes) / sum(sizes), "sum": stacked.sum()}
            scale = max(usual_size(stacked), usual_size(expected))
            slack = 1e-4 if expected.is_cpu else 2e-3  # a GPU may work in TF32
            fitting = [way for way, got in ways.items() if _is_close(got, expected, scale, slack)]
            if len(fitting) < 2 and expected.isfinite():
                found[position, whole.tape.steps[value.step].line] = next(iter(fitting), None)
    return found


def returns_loss(tape: Tape) -> bool:
    """Whether the forward returns a single number that needs a gradient."""
    return any(_is_loss(tape.values[number]) for number in tape.returns)


def _is_loss(value: Value) -> bool:
    return value.needs_grad and value.step >= 0 and value.shape in ((), (1,))


def _is_known(run: _Run, number: int) -> bool:
    return number in run.values and Depends.RANDOM not in run.tape.values[number].depends


def _rows_differ(many: Tensor, few: Tensor, rows: slice, count: int) -> bool:
    """Whether the rows that both have differ. False if these tensors have no rows to compare."""
    pairs, size = list(zip(many.shape, few.shape, strict=False)), rows.stop - rows.start
    unequal = [pair for pair in pairs if pair[0] != pair[1]]
    if many.dim() != few.dim() or len(unequal) != 1 or many.is_complex() or not many.numel():
        return False
    dim, (per_row, left_over) = pairs.index(unequal[0]), divmod(unequal[0][0], count)
    if left_over or unequal[0][1] != per_row * size:
        return False
    if not many.is_floating_point():
        many, few = many.double(), few.double()
    # The rows may have been flattened with another dimension, before it or after it.
    rows_first = many.narrow(dim, rows.start * per_row, size * per_row)
    rows_last = many.unflatten(dim, (per_row, count)).narrow(dim + 1, rows.start, size)
    layouts = rows_first, rows_last.reshape(few.shape)
    return not any(_is_close(each, few, usual_size(many), 1e-2) for each in layouts)


def _is_close(first: Tensor, second: Tensor, scale: float, share: float) -> bool:
    slack = max(share, 16 * torch.finfo(first.dtype).eps) * scale + 1e-6
    first, second = torch.broadcast_tensors(first, second.to(first))  # torch 2.11 would not
    return torch.allclose(first, second, rtol=0, atol=slack, equal_nan=True)
