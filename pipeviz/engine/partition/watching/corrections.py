"""Where a micro-batch's replay must differ from its tape, to add up to the whole batch.

A mean over the tokens that count is made a mean over the rows: a micro-batch with a quarter of the
rows divides by a quarter of the batch's count. It can then be joined, or be `step`'s loss.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import starmap
from typing import Any

from torch import Tensor

from pipeviz.engine.fidelity.loss.cross_entropy import MeanOverLabels
from pipeviz.engine.nested import fill
from pipeviz.engine.partition.watching.errors import CannotCut, Line, refusing_gradient
from pipeviz.engine.partition.watching.reductions import Reductions, are_alike
from pipeviz.engine.partition.watching.tape import Step, Tape

# Runs some of the whole batch's steps ahead of the pipeline, and returns the values by number.
RunAhead = Callable[[list[Step]], dict[int, Tensor] | None]


@dataclass
class Corrections:
    """Other functions for some steps, by index; and functions to apply to outputs, by value."""

    steps: dict[int, Callable[..., Any]] = field(default_factory=dict)
    outputs: dict[int, Callable[[Tensor], Tensor]] = field(default_factory=dict)
    joins: dict[int, str] = field(default_factory=dict)  # the outputs that are then a mean or a sum

    def corrected(self, index: int, step: Step) -> Step:
        return replace(step, function=self.steps[index]) if index in self.steps else step

    def applied_to(self, tape: Tape) -> Tape:
        """The tape with the other functions in its steps."""
        return replace(tape, steps=list(starmap(self.corrected, enumerate(tape.steps))))

    def overrule_joins(self, tried: Mapping[tuple[int, Line], str | None], tape: Tape) -> None:
        """Where the numbers have shown how an output is joined, they overrule the tape."""
        for (position, line), join in tried.items():
            number = tape.returns[position] if position < len(tape.returns) else None
            if number is None or tape.steps[tape.values[number].step].line != line:
                continue
            if join is None:
                self.joins.pop(number, None)
                self.outputs.setdefault(number, partial(refusing_gradient, _does_not_add_up(line)))
            elif number in self.joins:
                self.joins[number] = join


class Corrector:
    """Finds the corrections for the micro-batches of one call."""

    def __init__(self, whole: Tape, run_ahead: RunAhead) -> None:
        self._whole, self._run_ahead = whole, run_ahead
        self._counts: dict[int, float] = {}  # what the whole batch's steps divide by

    def corrections(self, part: Tape, share: float) -> Corrections:
        """For a micro-batch with `share` of the rows. It raises if forward mixes the rows."""
        found, whole = Corrections(), self._whole
        # The steps that divide by a count, each with its like on the whole batch's tape.
        mine, all_rows = ([at for at, s in enumerate(t.steps) if s.labels] for t in (part, whole))
        pairs = list(zip(mine, all_rows, strict=True)) if len(mine) == len(all_rows) else []
        if are_alike(whole, part):
            reductions = Reductions(whole, part, share)
            pairs += [(index, index) for index in reductions.divisions]
            found.joins = reductions.joins()
            for number, line in reductions.unjoinable().items():
                found.outputs[number] = partial(refusing_gradient, _does_not_add_up(line))
        for index, of_whole in pairs:
            divisor = self._count(of_whole) * share
            found.steps[index] = partial(_divided_by, divisor, part.steps[index].function)
        for number, of_whole in zip(part.returns, whole.returns, strict=False):
            shape = whole.values[of_whole].shape
            if shape and shape[0] * share < 1.5 and shape[1:] == part.values[number].shape:
                found.outputs[number] = partial(Tensor.unsqueeze, dim=0)  # `squeeze()` took its row
        return found

    def _count(self, index: int) -> float:
        if index not in self._counts:
            step = self._whole.steps[index]
            found = self._run_ahead(self._whole.leading_to(values=step.labels or step.takes[1:]))
            if found is None:
                problem = "the loss divides by a count whose size depends on chance"
                raise CannotCut(problem, step.line, "Take that loss in loss_fn instead.")
            args, kwargs = fill(step.arguments, defaultdict(lambda: None, found))  # with no logits
            mean = MeanOverLabels.of(step.function, args, kwargs)
            self._counts[index] = float(mean.count() if mean else args[1])
        return self._counts[index]


def _divided_by(divisor: float, function: Any, *args: Any, **kwargs: Any) -> Tensor:
    mean = MeanOverLabels.of(function, args, kwargs)
    return mean.divided_by(divisor) if mean else function(args[0], divisor, **kwargs)


def _does_not_add_up(line: Line) -> CannotCut:
    return CannotCut(
        "the loss uses a number that is no sum or mean over the rows, so the micro-batches' do not "
        "add up to the batch's",
        line,
        "For a mean over some elements, write (losses * mask).sum() / mask.sum(). Else return a "
        "value for each row, and work the number out from pipe(x)'s output.",
    )
