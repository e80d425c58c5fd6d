"""Splits a step's time by cause. Each is the difference between two lines of this list:

    from one step's start to the next's
    from the first task to the last                   between_steps
    replayed with the measured durations              overhead
    with each stage's mean                            uneven_microbatches
    with the mean over all stages                     uneven_stages
    the work of a rank                                schedule

The method is from "Understanding Stragglers in Large Model Training Using What-if Analysis".
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import pairwise
from statistics import fmean, median
from typing import NamedTuple

from pipeviz.schedules.actions import Action
from pipeviz.trace.axes import Replay, tasks_on
from pipeviz.trace.run import Run
from pipeviz.trace.wording import counted, describe_axis, format_time


class Cause(NamedTuple):
    """What a table calls a cause, what a sentence does, and what it is."""

    title: str
    phrase: str
    meaning: str


CAUSES = {
    "work": Cause("work", "work", "a rank runs a task"),
    "schedule": Cause(
        "the schedule’s bubble", "the schedule’s own bubble", "it would idle even with equal tasks"
    ),
    "uneven_stages": Cause("uneven stages", "uneven stages", "it waits for a slower stage"),
    "uneven_microbatches": Cause(
        "uneven micro-batches", "uneven micro-batches", "a stage’s tasks differ in length"
    ),
    "overhead": Cause("overhead", "overhead", "transfers, and pauses between tasks"),
    "between_steps": Cause(
        "between steps", "the time between steps", "data loading, the optimizer, logging"
    ),
}


class Pass(Replay):
    """The run with this `number` in its trace, and its measured times."""

    def __init__(self, run: Run, number: int) -> None:
        super().__init__(run, tasks_on(run, "projected"))
        self.number = number
        self.start = min(task.event.start for task in self.tasks)
        self.end = max(task.event.end for task in self.tasks)
        self.durations = [task.event.busy for task in self.tasks]

    @property
    def actions(self) -> list[list[Action]]:
        """The actions of each rank, in order."""
        return [[self.tasks[at].action for at in row] for row in self.rows]

    def replayed(self, durations: Sequence[float]) -> float:
        """How long it takes with these durations, if nothing else costs time."""
        return max(end for _, end in self.spans(durations).values())

    def means_by(self, group: Callable[[Action], Hashable]) -> list[float]:
        """The durations, each replaced by the mean of its group."""
        members = defaultdict(list)
        for task, duration in zip(self.tasks, self.durations, strict=True):
            members[group(task.action)].append(duration)
        means = {name: fmean(durations) for name, durations in members.items()}
        return [means[group(task.action)] for task in self.tasks]


class Steps:
    """The passes of a trace that are its steps: whole, and of the sort that took the most time."""

    def __init__(self, runs: Sequence[Run]) -> None:
        alike: dict[Hashable, list[Pass]] = defaultdict(list)
        for number, run in enumerate(runs):
            actions = frozenset(run.actions)
            if actions and not (run.failure or run.truncated):
                alike[run.schedule, run.ranks, actions].append(Pass(run, number))
        if not alike:
            raise ValueError(
                "this trace has no pass that ran its pipeline tasks to the end, so there is "
                "nothing to diagnose: record at least one whole step, and better several"
            )
        self.passes = max(alike.values(), key=lambda own: sum(it.end - it.start for it in own))
        for before, after in pairwise(self.passes):
            if before.start < after.start < (before.start + before.end) / 2:
                raise ValueError(
                    f"passes {before.number} and {after.number} ran at the same time, as two calls "
                    "with one backward() do, so neither is a step. Record one call for each step"
                )
        self.run, self._left_out = self.passes[-1].run, len(runs) - len(self.passes)
        self.unit = describe_axis(self.run, "measured").unit
        # A file that has steps 23, 25, 33 and 34 is a selection, and none of its gaps is real.
        numbers = [run.settings.get("step", number) for number, run in enumerate(runs)]
        jumps = [after != before + 1 for before, after in pairwise(numbers)]
        self._is_selection = sum(jumps) > len(jumps) / 4
        self.gaps = [
            after.start - before.end
            for before, after in pairwise(self.passes)
            if after.number == before.number + 1 and not jumps[before.number]
            if after.start > before.start and not (self._is_selection or self.run.is_simulated)
        ]

    def split(self) -> dict[str, float]:
        """The mean time of each cause in a step."""
        splits = [self._split(each) for each in self.passes]
        within = [fmean(column) / self.run.steps for column in zip(*splits, strict=True)]
        return dict(zip(CAUSES, [*within, fmean(self.gaps or [0])], strict=True))

    def _split(self, step: Pass) -> list[float]:
        lengths = [
            0,
            sum(step.durations) / step.run.ranks,
            step.replayed(step.means_by(lambda action: action.kind)),
            step.replayed(step.means_by(lambda action: (action.stage, action.kind))),
            step.replayed(step.durations),
            step.end - step.start,
        ]
        return [longer - shorter for shorter, longer in pairwise(lengths)]

    def work_by_stage(self) -> tuple[float, ...]:
        """How long each stage works in a step."""
        work = [0.0] * len(self.run.stages)
        for task in (task for each in self.passes for task in each.tasks):
            work[task.action.stage] += task.event.busy
        return tuple(total / len(self.passes) / self.run.steps for total in work)

    @property
    def ranks_share_a_thread(self) -> bool:
        """Whether several ranks took turns on one thread, so that they could not overlap."""
        places = {(task.event.thread, task.rank) for task in self.passes[-1].tasks}
        threads = [thread for thread, _ in places if thread]
        return not self.run.across_processes and len(set(threads)) < len(threads)

    def notes(self) -> Iterator[str]:
        """What a reader must know about these passes."""
        yield from self.run.settings.get("notes", ())
        if self._left_out:
            yield f"Left out: {counted(self._left_out, 'pass')} that failed or had other tasks."
        if self._is_selection:
            yield "These steps are not consecutive, so the time between steps is unknown."
        elif not (self.gaps or self.run.is_simulated):
            yield "To see the time between steps, record several in a row, with nothing else."
        lengths = [each.end - each.start for each in self.passes]
        usual = median(lengths[1:] or lengths)
        if 0 < 1.5 * usual < max(lengths):
            which = lengths.index(max(lengths))
            advice = " Warm up before you record." if which == 0 else ""
            yield (
                f"Pass {self.passes[which].number} took {max(lengths) / usual:.1f} times as long "
                f"as usual, and counts in the means.{advice}"
            )
        if self.gaps and fmean(self.gaps) > 2 * median(self.gaps) + usual / 20:
            longest, middle = (format_time(abs(f(self.gaps)), self.unit) for f in (max, median))
            yield (
                f"Steps are usually {middle} apart, but one pause took {longest}, as saving the "
                "model may. It counts in the mean."
            )
        if min(self.gaps, default=0) < 0:
            yield "A step begins before the last has ended, so the time between them is negative."
        if self.ranks_share_a_thread:
            yield "Ranks shared a thread, and their turns count as overhead."
