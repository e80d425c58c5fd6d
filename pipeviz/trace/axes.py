"""The three time axes: the same tasks, in the same order, with different starts and durations.

A simulation has only one set of times, the one that its costs give, and shows it on every axis.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from pipeviz.schedules.actions import Action, prerequisites
from pipeviz.schedules.timing import Span, replay
from pipeviz.trace.bulk import collector_paused
from pipeviz.trace.events import Event
from pipeviz.trace.run import Run
from pipeviz.trace.timing import extra_waits, pairs_are_blocks

AXES = ("clock", "measured", "projected")


class Task(NamedTuple):
    """An action with a start and an end on one time axis, and the event that it came from."""

    action: Action
    rank: int
    start: float
    end: float
    event: Event

    def __repr__(self) -> str:
        return f"Task({self.action}, rank={self.rank}, start={self.start:g}, end={self.end:g})"


class Send(NamedTuple):
    """What `sender` made leaves its rank at `start`, and reaches that of `receiver` at `end`."""

    sender: Task
    receiver: Task
    start: float
    end: float


class Replay:
    """Tasks in each rank's order, to be timed anew. They go by their position in `tasks`."""

    def __init__(self, run: Run, tasks: Sequence[Task]) -> None:
        self.run, self.tasks = run, tasks
        self.rows: list[list[int]] = [[] for _ in range(run.ranks)]
        for position, task in enumerate(tasks):
            self.rows[task.rank].append(position)
        self.needs = dependencies(tasks)
        for position, others in extra_needs(run, tasks).items():
            self.needs[position] += others

    def spans(self, durations: Sequence[float]) -> dict[int, Span]:
        """Each task's start and end with these durations, if nothing else costs time."""
        spans = replay(self.rows, self.needs.__getitem__, durations.__getitem__)
        if len(spans) == len(self.tasks):
            return spans
        # The run did happen, so a task that started before its "need" did not really need it.
        earlier = [[need for need in needs if need < at] for at, needs in enumerate(self.needs)]
        return replay(self.rows, earlier.__getitem__, durations.__getitem__)


def check_axis(axis: str) -> str:
    """Return `axis`, or raise a ValueError that lists the axes there are."""
    if axis not in AXES:
        raise ValueError(f"axis must be 'clock', 'measured' or 'projected', not {axis!r}")
    return axis


@collector_paused()
def tasks_on(run: Run, axis: str) -> tuple[Task, ...]:
    """The run's tasks on an axis that begins at 0, by start and then by rank."""
    check_axis(axis)
    origin = run.events[0].start if run.events else 0
    tasks = []
    for event in run.events:
        if action := event.action:
            rank = run.rank_of(action.stage, action.microbatch)
            tasks.append(Task(action, rank, event.start - origin, event.end - origin, event))
    if axis != "measured" and not run.is_simulated:
        tasks = _recomputes_first(tasks, only_nested=run.is_marked)
        spans = Replay(run, tasks).spans(
            [task.action.rule.clocks if axis == "clock" else task.event.busy for task in tasks]
        )
        tasks = [Task(it.action, it.rank, *spans[at], it.event) for at, it in enumerate(tasks)]
    return tuple(sorted(tasks, key=lambda task: (task.start, task.rank)))


def dependencies(tasks: Sequence[Task]) -> list[list[int]]:
    """For each task, the indices of the tasks whose results it needs."""
    return list(map(needs_among(tasks), tasks))


def needs_among(tasks: Sequence[Task]) -> Callable[[Task], list[int]]:
    """`dependencies` for one task at a time, where only a few will be asked about."""
    index = {task.action: position for position, task in enumerate(tasks)}

    def awaited(task: Task, needs: list[int]) -> list[int]:
        """A task that ran before what it needs did not wait for that."""
        if "early" not in task.event.details:
            return needs
        return [at for at in needs if tasks[at].event.start < task.event.end]

    if len(index) == len(tasks):
        return lambda task: awaited(task, [index[n] for n in prerequisites(task.action, index)])

    # A second backward pass repeats actions. Each needs the latest that began before it ended.
    repeats: dict[Action, list[int]] = {}
    for position, task in enumerate(tasks):
        repeats.setdefault(task.action, []).append(position)

    def latest(need: Action, task: Task) -> int:
        begun = bisect_left(repeats[need], task.event.end, key=lambda at: tasks[at].event.start)
        return repeats[need][max(begun - 1, 0)]

    return lambda task: awaited(task, [latest(n, task) for n in prerequisites(task.action, index)])


def extra_needs(run: Run, tasks: Sequence[Task]) -> dict[int, list[int]]:
    """What pairs and updates make tasks wait for beyond their inputs, by position in `tasks`."""
    waits = extra_waits(run, (task.action for task in tasks))
    index = {task.action: position for position, task in enumerate(tasks)} if waits else {}
    return {index[action]: [index[need] for need in needs] for action, needs in waits.items()}


def sends_among(run: Run, tasks: Sequence[Task], transfer: float) -> list[Send]:
    """The sends, each `transfer` long. The first half of a block hands on at the block's end."""
    if not transfer:
        return []
    ends = {task.action: task.end for task in tasks}
    if pairs_are_blocks(run):
        ends |= {first: ends[second] for first, second in run.pairs if second in ends}
    return [
        Send(sender, receiver, ends[sender.action], ends[sender.action] + transfer)
        for receiver, needs in zip(tasks, dependencies(tasks), strict=True)
        for sender in map(tasks.__getitem__, needs)
        if sender.rank != receiver.rank
    ]


def _recomputes_first(tasks: list[Task], only_nested: bool) -> list[Task]:
    """Put each R directly before its B or I. Autograd may run it in the middle of that task.

    Another engine may recompute early on purpose, so there `only_nested` leaves the others alone.
    """
    waiting: dict[tuple[int, int], list[int]] = {}
    open_backward: dict[tuple[int, int], int] = {}
    place = [(position, 1) for position in range(len(tasks))]
    for position, task in enumerate(tasks):
        stage, _, microbatch = task.action
        if task.action.rule.phase == "recompute":
            around = open_backward.get((stage, microbatch))
            if around is not None and task.start < tasks[around].end:
                place[position] = (around, 0)
            elif not only_nested:
                waiting.setdefault((stage, microbatch), []).append(position)
        elif task.action.rule.takes_gradient:
            open_backward[stage, microbatch] = position
            for recompute in waiting.pop((stage, microbatch), ()):
                place[recompute] = (position, 0)
    return [tasks[position] for position in sorted(range(len(tasks)), key=place.__getitem__)]


def with_clocks(run: Run) -> Run:
    """The run with every event's `clock` filled in; plumbing takes the clock of its task."""
    tasks = tasks_on(run, "clock")
    own = {id(task.event): int(task.start) for task in tasks}
    alike: dict[tuple[int | None, int | None, str], list[Task]] = defaultdict(list)
    for task in tasks:
        alike[task.event.stage, task.event.microbatch, task.event.phase].append(task)

    def clock(event: Event) -> int | None:
        if id(event) in own:
            return own[id(event)]
        owners = alike.get((event.stage, event.microbatch, event.phase))
        if not owners:
            return None
        return int(min(owners, key=lambda task: event.distance_to(task.event)).start)

    return replace(run, events=tuple(replace(event, clock=clock(event)) for event in run.events))
