"""Where a cursor meets everything in a run: each clock and each event.

Only tasks have times on the clock and projected axes. There, a task's own event and its plumbing
share its span evenly, in the order in which they really happened.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from math import ceil

from pipeviz.trace.axes import Task
from pipeviz.trace.events import Event
from pipeviz.trace.run import Run
from pipeviz.trace.trace import Trace


def end_time(trace: Trace, axis: str) -> float:
    """Where the cursor ends. Without tasks it counts events, and takes one more step to the end."""
    return trace.summary(axis).makespan if trace.tasks(axis) else len(trace.run.events) + 1


def counts_clocks(tasks: Sequence[Task], unit: str) -> bool:
    """Whether tasks begin and end on whole clocks, and some are only a clock or two long."""
    whole = unit == "clocks" and all(task.start % 1 == task.end % 1 == 0 for task in tasks)
    return whole and any(task.end - task.start <= 2 for task in tasks)


def stops(tasks: Sequence[Task], unit: str) -> list[float]:
    """The times to step through: every clock, or else each start of a task; and then the end."""
    end = max((task.end for task in tasks), default=0)
    if counts_clocks(tasks, unit) and end <= 100 * len(tasks):
        return list(range(ceil(end) + 1))
    return sorted({0, end, *(task.start for task in tasks)})


class Playback:
    """Places the events of one run, which go by their index in it."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.index = {id(event): index for index, event in enumerate(run.events)}

    @cached_property
    def owners(self) -> list[int | None]:
        """For each event, the task that it is part of: itself, if it is one."""
        events = self.run.events
        owners: list[int | None] = [at if event.action else None for at, event in enumerate(events)]
        if None not in owners:
            return owners
        candidates = defaultdict(list)
        for at, event in enumerate(events):
            if (action := event.action) and not action.rule.is_put_off:
                candidates[_direction(event)].append(at)
        for at, event in enumerate(events):
            if owners[at] is None and (tasks := candidates.get(_direction(event))):
                owners[at] = self._nearest(event, tasks)
        return owners

    def _nearest(self, event: Event, tasks: list[int]) -> int:
        events = self.run.events

        def distance(task: int) -> float:
            return event.distance_to(events[task])

        recomputes = [task for task in tasks if events[task].kind == "recompute"]
        others = [task for task in tasks if task not in recomputes]
        if recomputes and (event.phase == "recompute" or not others):
            return min(recomputes, key=distance)
        nearest = min(others, key=distance)
        # A recompute may be drawn ahead of the gradient. It takes along only what set it off.
        set_off = (r for r in recomputes if event.start < events[r].start < events[nearest].end)
        return next(set_off, nearest) if event.kind in ("fork", "join") else nearest

    def event_times(self, axis: str, tasks: Sequence[Task]) -> list[float]:
        """When each event happens among `tasks`. In a run without any, they count from 1."""
        events = self.run.events
        if not tasks:
            return list(range(1, len(events) + 1))
        if axis == "measured":
            end = max(task.end for task in tasks)
            return [min(event.start - events[0].start, end) for event in events]

        members = defaultdict(list)
        for at, owner in enumerate(self.owners):
            members[owner].append(at)
        times: list[float] = [0] * len(events)
        for task in tasks:
            group = members[self.index[id(task.event)]]
            share = (task.end - task.start) / len(group)
            for place, at in enumerate(group):
                times[at] = task.start + (place + 0.5) * share if len(group) > 1 else task.start
        for at in members[None]:
            times[at] = times[at - 1] if at else 0
        return times


def _direction(event: Event) -> tuple[int | None, int | None, bool]:
    return event.stage, event.microbatch, event.phase == "forward"
