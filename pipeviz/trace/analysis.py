"""Why a pipeline idles: what held up each task, and so every gap and the critical path."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from pipeviz.trace.axes import Task, extra_needs, needs_among
from pipeviz.trace.run import Run

Cause = Literal[
    "input",  # `waited_for` was still to make what the next task needs
    "transfer",  # it had made it, and the tensor was on its way (simulated)
    "lockstep",  # `waited_for` was the slowest task of the clock before (measured pipe(x))
    "thread",  # `waited_for` had the one thread that both run on (measured)
    "overhead",  # all was ready; the time went to Python, the system or the network (measured)
    "flush",  # the rank had finished; `waited_for` is the last task of the run, or of the step
    "pair",  # the two halves of an overlapped pair start together, and hand on together
]


class Gap(NamedTuple):
    """A rank was idle from `start` to `end`, when `next` began (None after its last task).

    `waited_for` is the last task to end of those that `next` could not start without. It is None
    only where a measured rank began late with nothing to wait for.
    """

    rank: int
    start: float
    end: float
    cause: Cause
    waited_for: Task | None
    next: Task | None


class Waits(NamedTuple):
    """Every idle gap, by rank and then by time, and the chain of tasks that set the makespan."""

    gaps: tuple[Gap, ...]
    critical_path: tuple[Task, ...]


class Link(NamedTuple):
    """The task that a gap waited for and, by its index, the gap in which that task waited too.

    Without an `earlier` gap, `cause` is the first cause: no other rank held it up.
    """

    cause: Task | None
    earlier: int | None = None


def find_waits(run: Run, axis: str, tasks: Sequence[Task]) -> Waits:
    """Explain the idle time among `tasks`, which are the run's tasks on `axis`."""
    if not tasks:
        return Waits((), ())
    simulated, needs = run.is_simulated, needs_among(tasks)
    is_timed = axis == "measured" and not simulated
    other_waits = _engine_waits(run, tasks) if is_timed else _schedule_waits(run, tasks)
    gaps: list[list[Gap]] = [[] for _ in range(run.ranks)]
    latest: list[int | None] = [None] * run.ranks
    held_up_by: list[int | None] = []

    for position, task in enumerate(tasks):
        previous = latest[task.rank]
        free_since = 0 if previous is None else tasks[previous].end
        blocker = previous
        if task.start > free_since:
            causes: dict[int, Cause] = other_waits.get(position, {})
            causes |= {need: "input" for need in needs(task) if tasks[need].rank != task.rank}
            awaited = max(causes, key=lambda at: tasks[at].end, default=previous)
            if awaited is not None and tasks[awaited].end > free_since:
                cause, blocker = causes[awaited], awaited
            elif simulated:
                cause, blocker = "transfer", awaited
            else:
                cause = "overhead"
            waited_for = None if awaited is None else tasks[awaited]
            gaps[task.rank].append(Gap(task.rank, free_since, task.start, cause, waited_for, task))
        held_up_by.append(blocker)
        if task.end >= free_since:
            latest[task.rank] = position

    last = max(reversed(range(len(tasks))), key=lambda at: tasks[at].end)
    for rank, previous in enumerate(latest):
        free_since = 0 if previous is None else tasks[previous].end
        if free_since < tasks[last].end:
            gaps[rank].append(Gap(rank, free_since, tasks[last].end, "flush", tasks[last], None))

    path: dict[int, Task] = {}
    link: int | None = last
    while link is not None and link not in path:
        path[link] = tasks[link]
        link = held_up_by[link]
    return Waits(tuple(gap for row in gaps for gap in row), tuple(reversed(path.values())))


def links_of(run: Run, tasks: Sequence[Task], gaps: Sequence[Gap]) -> list[Link]:
    """For each gap, a link towards where its delay began.

    Overhead waits for no task, and a failed run ends at its failure.
    """
    action = run.failure and run.failure.action
    failed = next((task for task in reversed(tasks) if task.action == action), None)
    waited_in = {
        id(gap.next.event): index
        for index, gap in enumerate(gaps)
        if gap.next and gap.waited_for and gap.cause != "overhead"
    }

    def link(gap: Gap) -> Link:
        if gap.cause == "overhead" or gap.waited_for is None:
            return Link(None)
        if failed and gap.next is None:
            return Link(failed)
        earlier = waited_in.get(id(gap.waited_for.event))
        # Measured tasks can overlap, and a chain must always lead back in time.
        if earlier is not None and gaps[earlier].end >= gap.end:
            earlier = None
        return Link(gap.waited_for, earlier)

    return list(map(link, gaps))


def _schedule_waits(run: Run, tasks: Sequence[Task]) -> dict[int, dict[int, Cause]]:
    """What pairs and updates make a task wait for on other ranks, beyond its inputs."""
    return {
        at: {
            need: "flush" if tasks[at].action.rule.changes_weights else "pair"
            for need in needs
            if tasks[need].rank != tasks[at].rank
        }
        for at, needs in extra_needs(run, tasks).items()
    }


def _engine_waits(run: Run, tasks: Sequence[Task]) -> dict[int, dict[int, Cause]]:
    """What the engine makes a task wait for beyond its inputs, which only real times show."""
    if run.across_processes:
        return {}
    slowest_of_clock: dict[int, int] = {}
    for position, (action, _, _, end, _) in enumerate(tasks):
        if run.in_lockstep and action.rule.phase == "forward":
            clock = action.stage + action.microbatch
            if end >= tasks[slowest_of_clock.setdefault(clock, position)].end:
                slowest_of_clock[clock] = position

    waits: dict[int, dict[int, Cause]] = {}
    last_on_thread: dict[str, int] = {}
    for position, (action, _, _, _, event) in enumerate(tasks):
        causes = waits[position] = {}
        clock = action.stage + action.microbatch - 1
        if action.rule.phase == "forward" and clock in slowest_of_clock:
            causes[slowest_of_clock[clock]] = "lockstep"
        if event.thread is not None:
            if event.thread in last_on_thread:
                causes[last_on_thread[event.thread]] = "thread"
            last_on_thread[event.thread] = position
    return waits
