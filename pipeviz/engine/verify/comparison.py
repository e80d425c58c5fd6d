"""Trains a model plainly and in each of the pipeline's ways, and compares what comes out."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn

from pipeviz.engine.gpipe import GPipe
from pipeviz.engine.partition.sequential import change_to_origin
from pipeviz.engine.verify.blame import Blame, blame
from pipeviz.engine.verify.closeness import Closeness, largest, without_tf32
from pipeviz.engine.verify.floors import Floors, floors_of, raise_for_kinks
from pipeviz.engine.verify.notes import is_finite, notes
from pipeviz.engine.verify.report import Difference, Outcome, Verification
from pipeviz.engine.verify.sandbox import sandboxed
from pipeviz.engine.verify.training import Training, Values, Way
from pipeviz.schedules.schedule import Schedule, schedule_for

_SCHEDULES = ("1f1b", "zb_h1")  # with B whole, and split into I and W

_PADDED = (
    "It shows once the rows differ in a mask, a length or an id that is the same in all of yours. "
    "If that is always so, pass the value once, in a tensor of one row."
)
_UNEVEN = " That one has micro-batches of one row: if your rows come in groups, this may be why."
_IS_A_SUM = "loss_fn is a sum over the rows, so step is right only with reduction='sum'."
_KINKS = (
    "Rounding alone makes some of the plain model's gradients jump, as at a ReLU's kink, and "
    "differences of that size passed. For a sharper check, use float64."
)


def verify(
    pipe: GPipe,
    x: Any,
    y: Any,
    loss_fn: Callable[[Any, Any], Tensor],
    *,
    model: nn.Module | None = None,
    reduction: str | None = None,
    schedule: Schedule | str | None = None,
) -> Verification:
    """Train for a few iterations with `pipe(x)`, with `step` and plainly, and compare everything.

    The model, the loss, the batch and the random stream are left as they were.

    Args:
        model: the plain model, if the pipe's Sequential was put together from its layers.
        reduction: what you pass to `step`. By default, the one that fits the loss.
        schedule: what you pass to `step`. By default, "1f1b" and "zb_h1" are both tried.
    """
    if not isinstance(pipe, GPipe):
        raise TypeError(f"verify takes a pipeviz.GPipe, not a {type(pipe).__name__}")
    if not callable(loss_fn) or not isinstance(model, nn.Module | None):
        raise TypeError("verify takes (pipe, x, y, loss_fn), and model= must be an nn.Module")
    if reduction not in (None, "mean", "sum"):
        raise ValueError(f"reduction must be 'mean' or 'sum', not {reduction!r}")
    schedules: dict[str, Schedule | str] = {name: name for name in _SCHEDULES}
    if schedule is not None:
        schedules = {schedule_for(schedule, len(pipe.devices), pipe.chunks).name: schedule}

    with without_tf32(), sandboxed(pipe, x, y, loss_fn, model) as sandbox:
        closeness = Closeness(sandbox.dtypes)
        training = Training(sandbox)
        starts = _kept(training.state(sandbox.model))
        expected, untried = _expected(training)
        closeness.starts = _with_late_starts(starts, expected[0])
        floors = floors_of(training, expected, closeness)
        if reduction is None:
            reduction = sandbox.reduction(lambda: pipe)
            untried += [_IS_A_SUM] * (reduction == "sum")
        option = "" if reduction == "mean" else f", reduction={reduction!r}"
        trials = [_Trial("pipe(x) and backward()", training.lockstep)] + [
            _Trial(f"step({name!r}{option})", partial(training.step, each, reduction))
            for name, each in schedules.items()
        ]
        for trial in trials:
            trial.run(training, expected, floors, closeness)
        close = [it for it in trials if {row.kind for row in it.wrong} == {"gradient"}]
        if close and raise_for_kinks(floors, training, expected, closeness):
            for trial in close:
                trial.run(training, expected, floors, closeness)
            untried += [_KINKS] * any(not trial.wrong for trial in close)
        if trials[0].error and not trials[0].iteration:
            trials[0].error.add_note("\n".join(str(trial.outcome()) for trial in trials[1:]))
            raise trials[0].error

        strays = _strays(training, expected[0])
        rows = _merged(trials) + strays
        layer, reason = _explain(trials, strays, training, closeness)
        if change := change_to_origin(pipe):
            rows.append(Difference("model", "Sequential", float("inf"), 0.0, False))
            layer, reason = None, change
        sandbox.marks.undo()  # the notes are about the model as it was given
        unchecked = (*notes(training, expected, closeness, rows), *untried)
    ways = tuple(trial.outcome() for trial in trials)
    return Verification((*rows, *_logs(trials)), layer, reason, ways, unchecked)


@dataclass
class _Trial:
    """One way of running. Its rows are those of its first iteration that differs, if any does."""

    name: str
    way: Way
    rows: list[Difference] = field(default_factory=list)
    logs: list[Difference] = field(default_factory=list)  # they do not decide the verdict
    iteration: int = 0
    when: str = ""
    error: Exception | None = None

    @property
    def wrong(self) -> list[Difference]:
        return [row for row in self.rows if not row.ok]

    def run(
        self, training: Training, expected: list[Values], floors: list[Floors], closeness: Closeness
    ) -> None:
        iterations, self.rows, self.logs = training.iterations(self.way), [], []
        for iteration, plain in enumerate(expected):
            self.iteration, self.when = iteration, training.rounds[iteration].when
            try:
                piped = next(iterations)
            except Exception as error:
                self.error = error
                return
            rows = _compare(piped, plain, floors[iteration], closeness, training.may_lack(self.way))
            self.logs += [row for row in rows if row.kind == "log"]
            rows = [row for row in rows if row.kind != "log"]
            if not self.rows or not all(row.ok for row in rows):
                self.rows = rows
            if self.wrong:
                return

    def outcome(self) -> Outcome:
        if self.error:
            error = f"{type(self.error).__name__}: {self.error}"
            return Outcome(self.name, "refuses", f"{self.when}: {error}")
        if self.wrong:
            share = f", in {len(self.wrong)} of {len(self.rows)} values"
            return Outcome(self.name, "differs", self.when + share)
        return Outcome(self.name, "matches", "" if self.iteration else " in the first iteration")


def _expected(training: Training) -> tuple[list[Values], list[str]]:
    """Choose the rounds that the plain model can run. Gives its values, and notes on the others."""
    choices, untried = training.sandbox.batches.rounds(), list[str]()
    while True:
        training.rounds, expected = [each[0] for each in choices], list[Values]()
        try:
            for values in training.iterations(training.plain):
                if expected and is_finite(expected[0]) and not is_finite(values):
                    raise FloatingPointError("the loss is not finite")
                expected.append(_kept(values))
            return expected, untried
        except Exception as error:
            if not expected:
                raise
            failed, *others = choices.pop(len(expected))
            if others:
                choices.insert(len(expected), others)
            if not others or (failed.pads and not others[0].pads):
                why = f"{type(error).__name__}: {error}".splitlines()[0]
                untried.append(
                    f"Nothing was checked{failed.when}: the plain run is of no use ({why})."
                )


def _kept(values: Values) -> Values:
    return {
        key: None if each is None else each.detach().to("cpu", copy=True)
        for key, each in values.items()
    }


def _with_late_starts(starts: Values, first: Values) -> Values:
    """State that the first iteration makes, or gives its shape, starts there."""
    state = {key: it for key, it in first.items() if key[0] in ("buffer", "attribute")}
    shapes = {key: it.shape for key, it in starts.items() if it is not None}
    return starts | {k: it for k, it in state.items() if it is None or it.shape != shapes.get(k)}


def _compare(
    piped: Values, plain: Values, floors: Floors, closeness: Closeness, may_lack: list[str]
) -> list[Difference]:
    rows = [
        closeness.compare(*key, piped.get(key), plain.get(key), floors.get(key, 0))
        for key in plain | piped
        if key in piped or key[0] not in may_lack
    ]
    # Few layers change their weights or their batch, so those are listed only where they differ.
    return [row for row in rows if row.kind not in ("weight", "batch", "log") or not row.ok]


def _merged(trials: list[_Trial]) -> list[Difference]:
    """One row for each value: from the first way in which it differs, if there is one."""
    rows: dict[tuple[str, str], Difference] = {}
    for trial in trials:
        for row in trial.rows:
            if rows.setdefault(row[:2], row).ok and not row.ok:
                rows[row[:2]] = row
    return list(rows.values())


def _logs(trials: list[_Trial]) -> list[Difference]:
    """The logs that differ. One row stands for a whole list."""
    rows: dict[str, Difference] = {}
    for row in (row for trial in trials for row in trial.logs):
        rows.setdefault(re.sub(r"^len\(|\)$|\[\d+\].*", "", row.name), row)
    return list(rows.values())


def _strays(training: Training, plain: Values) -> list[Difference]:
    """The weights that layers train, and that the pipe would neither list, save nor move."""
    return [
        Difference("weight", name, float("inf"), largest(weight), False)
        for name, weight in training.others.items()
        if weight in training.sandbox.read_by_layers and plain.get(("gradient", name)) is not None
    ]


def _explain(
    trials: list[_Trial], strays: list[Difference], training: Training, closeness: Closeness
) -> Blame:
    differing = [trial for trial in trials if trial.wrong]
    if not differing and not strays:
        return Blame(None, None)
    first = (differing or trials)[0]
    iteration = first.iteration if differing else 0
    layer, reason = blame(training, first.way, iteration, first.wrong, strays, closeness)
    if 0 < len(differing) < len(trials):
        only = " and ".join(trial.name for trial in differing)
        reason = f"{reason} This happens only under {only}."
    if differing and training.rounds[iteration].pads:
        reason = f"{reason} {_PADDED}"
    elif iteration:
        reason = f"{reason} It shows{first.when}."
        reason += _UNEVEN * training.rounds[iteration].is_uneven
    return Blame(layer, reason)
