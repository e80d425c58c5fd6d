"""A job as a few numbers taken from its record, so that it can be replayed with one changed."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median, median_low
from typing import Self

from pipeviz.schedules.actions import Action, Rows, is_checkpointed, with_recomputes
from pipeviz.schedules.kinds import KINDS
from pipeviz.schedules.timing import time_actions
from pipeviz.trace.costs import cost_of
from pipeviz.trace.diagnosis.causes import Pass, Steps
from pipeviz.trace.measured_costs import delays
from pipeviz.trace.run import Run

_WORK = ("forward", "recompute", "backward_input", "backward_weight")
_WAITING_SHARE = 0.6  # about what recorded MLPs and transformers show
Amounts = Sequence[float]


@dataclass(frozen=True)
class Setup:
    """A schedule and its costs. Each stage's amounts are for a micro-batch of the mean size."""

    rows: Rows  # without recomputes
    checkpoint: str
    times: dict[str, Amounts]  # by the name of a cost, and by stage
    activations: Amounts  # by stage, in any unit
    checkpoint_share: float  # the part of its activations that a checkpointed forward keeps
    waiting_share: float  # the gradients that wait between I and W, against the activations
    microbatches: Amounts  # how long each takes, against the mean
    transfer: float
    pause: float  # before every task
    split_is_guessed: bool

    @classmethod
    def of(cls, steps: Steps) -> Self:
        """The job as it was recorded."""
        by_length = {each.end - each.start: each for each in steps.passes}
        typical, run = by_length[median_low(by_length)], steps.run
        rows = typical.actions
        recomputed = {it.microbatch for row in rows for it in row if it.rule.phase == "recompute"}
        checkpoint = "always" if len(recomputed) == run.microbatches else "except_last"
        is_split = any(action.rule.is_put_off for action in rows[0])
        activations, checkpoint_share = _activations(run)
        transfer, pause = _transfer_and_pause(steps)
        return cls(
            [[action for action in row if action.rule.is_scheduled] for row in rows],
            checkpoint if recomputed else "never",
            _mean_times(steps),
            activations,
            checkpoint_share,
            0 if run.is_simulated else _WAITING_SHARE,
            _microbatch_sizes(typical),
            transfer,
            pause,
            split_is_guessed=not (is_split or run.is_simulated),
        )

    def work(self) -> list[float]:
        """Each stage's time for one micro-batch."""
        used = (name for name in _WORK if name != "recompute" or self.checkpoint != "never")
        return [sum(parts) for parts in zip(*(self.times[name] for name in used), strict=True)]

    def with_stages_changed(self, change: Callable[[Amounts], Amounts]) -> Self:
        """The job with the same change made to each of the stages' amounts."""
        times = {name: change(amounts) for name, amounts in self.times.items()}
        return replace(self, times=times, activations=change(self.activations))

    def seconds(self) -> float:
        """How long a replay takes."""
        rows = self._rows()
        rank_of = {action: rank for rank, row in enumerate(rows) for action in row}
        spans = time_actions(
            rows,
            self._duration,
            lambda sender, receiver: self.transfer * (rank_of[sender] != rank_of[receiver]),
        )
        return max(end for _, end in spans.values()) - self.pause

    def peak(self) -> float:
        """The most activations that a rank holds. That follows from its order alone."""
        return max(max(self._held_along(row), default=0) for row in self._rows())

    def _held_along(self, row: Sequence[Action]) -> Iterator[float]:
        """What a rank holds during each of its tasks."""
        held = 0.0
        for action in row:
            size, rule = self.activations[action.stage], action.rule
            drops = is_checkpointed(self.checkpoint, action.microbatch, len(self.microbatches))
            dropped = size * (1 - self.checkpoint_share) if drops else 0
            # The first stage does all its backward in W, so no gradient waits there.
            waiting = size * self.waiting_share if action.stage > 0 else 0
            if rule.takes_memory:
                held += size - dropped
            elif rule.phase == "recompute":
                held += dropped
            elif not rule.frees_memory:  # an I, whose gradients wait for its W
                held += waiting
            yield held
            if rule.frees_memory:
                held -= size + waiting if rule.is_put_off else size

    def _rows(self) -> list[list[Action]]:
        return [with_recomputes(row, self.checkpoint, len(self.microbatches)) for row in self.rows]

    def _duration(self, action: Action) -> float:
        costs = action.rule.costs
        if self.split_is_guessed and action.stage == 0 and action.rule.phase == "backward":
            # The batch needs no gradient, so the first stage has nothing to do in its I.
            costs = KINDS["B"].costs if action.rule.frees_memory else ()
        work = sum(self.times[name][action.stage] for name in costs)
        return self.pause + work * self.microbatches[action.microbatch]


def _mean_times(steps: Steps) -> dict[str, Amounts]:
    """Means, not medians: a step is a sum. A full backward is half I and half W."""
    stages = range(len(steps.run.stages))
    if steps.run.is_simulated:
        return {name: [cost_of(steps.run.costs, name, stage) for stage in stages] for name in _WORK}
    found = defaultdict(list)
    for action, *_, event in (task for each in steps.passes for task in each.tasks):
        for name in action.rule.costs:
            found[name, action.stage].append(event.busy / len(action.rule.costs))
    return {name: [fmean(found[name, stage] or [0]) for stage in stages] for name in _WORK}


def _activations(run: Run) -> tuple[Amounts, float]:
    """Without recorded bytes the stages are taken as equal, and a checkpoint's inputs as small."""
    saved: list[dict[int, int]] = [{} for _ in run.stages]
    inputs = 0
    for held in run.holdings:
        if held.microbatch == 0 and held.kind in ("activations", "checkpoint_inputs"):
            saved[held.stage][held.storage] = held.bytes
            inputs += held.bytes if held.kind == "checkpoint_inputs" else 0
    sizes = [sum(own.values()) for own in saved]
    return (sizes, min(1, inputs / sum(sizes))) if any(sizes) else ([1] * len(sizes), 0)


def _microbatch_sizes(step: Pass) -> Amounts:
    took, usual = [0.0] * step.run.microbatches, [0.0] * step.run.microbatches
    means = step.means_by(lambda action: (action.stage, action.kind))
    for task, duration, mean in zip(step.tasks, step.durations, means, strict=True):
        took[task.action.microbatch] += duration
        usual[task.action.microbatch] += mean
    return [time / mean if mean else 1 for time, mean in zip(took, usual, strict=True)]


def _transfer_and_pause(steps: Steps) -> tuple[float, float]:
    """The pause before every task, and what an input from another rank adds to it."""
    if steps.run.is_simulated or steps.ranks_share_a_thread:
        return steps.run.costs.transfer, 0
    after_input, otherwise = delays(each.run for each in steps.passes)
    pause = max(0, median(otherwise))
    return max(0, fmean(after_input) - pause), pause
