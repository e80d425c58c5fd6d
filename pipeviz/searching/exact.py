"""The proof: extend partial schedules task by task, the one with the lowest bound first (A*).

The first that comes to its end is optimal. Two rules keep their number small, and lose no optimal
schedule: a rank never idles through a task that it could safely have done, and a partial schedule
is dropped if another has done the same tasks no later.
"""

from collections import defaultdict
from collections.abc import Iterator
from heapq import heappop, heappush
from itertools import count
from operator import le
from typing import NamedTuple

from pipeviz.searching.bounds import Bounds, Progress
from pipeviz.searching.problem import NO_SOURCE, Problem, TaskRows
from pipeviz.searching.solution import is_less


class _PartialSchedule(NamedTuple):
    progress: Progress
    passed_over: frozenset[int]  # lanes that wait until their rank has done something else
    before: "_PartialSchedule | None" = None
    lane: int = 0  # of the task that led here from `before`


def prove(problem: Problem, to_beat: float) -> Iterator[tuple[float, TaskRows | None]]:
    """Ever higher lower bounds. The last is `to_beat`, or comes with the optimal rows."""
    bounds, arrivals = Bounds(problem), count()
    start = _PartialSchedule(Progress.at_start(problem), frozenset())
    # Among equal bounds, the one with the fewest tasks left goes first.
    queue = [(bounds.overall(), problem.tasks, next(arrivals), start)]
    seen: dict[tuple[int, ...], list[tuple[list[float], frozenset[int]]]] = defaultdict(list)
    while queue:
        bound, left, _, so_far = heappop(queue)
        if not left:
            yield bound, _rows(problem, so_far)
            return
        yield bound, None
        times, others = _times(problem, so_far.progress), seen[so_far.progress.done]
        if any(all(map(le, t, times)) and over <= so_far.passed_over for t, over in others):
            continue
        others.append((times, so_far.passed_over))
        for longer in _next_steps(problem, so_far):
            least = max(bound, bounds.after(longer.progress))
            if is_less(least, to_beat):
                heappush(queue, (least, left - 1, next(arrivals), longer))
    yield to_beat, None


def _next_steps(problem: Problem, so_far: _PartialSchedule) -> Iterator[_PartialSchedule]:
    """Find the task that could end first. Its rank does that, or one that starts before its end."""
    progress, passed_over = so_far.progress, so_far.passed_over
    starts = {n: start for n, start in _ready(problem, progress) if n not in passed_over}
    while starts:
        end, soonest = min((start + problem.lanes[n].time, n) for n, start in starts.items())
        _, kind, rank, *_ = problem.lanes[soonest]
        own = {number for number in starts if problem.lanes[number].rank == rank}
        choices = sorted(number for number in own if starts[number] < end or number == soonest)
        elsewhere = frozenset(n for n in passed_over if problem.lanes[n].rank != rank)
        for number in choices:
            further = _run(problem, progress, number, starts.pop(number))
            yield _PartialSchedule(further, elsewhere, so_far, number)
        # Idling can pay only if that task is an F, whose memory another stage of the rank needs.
        if kind != "F" or len(problem.stages_of[rank]) == 1:
            return
        passed_over = passed_over.union(choices)


def _ready(problem: Problem, progress: Progress) -> Iterator[tuple[int, float]]:
    """The lanes whose next task has its input and fits, and when it could start."""
    done, inbox, free, held = progress
    for number, (stage, kind, rank, _, memory, source, _) in enumerate(problem.lanes):
        inputs = problem.microbatches if source == NO_SOURCE else done[source]
        if done[number] == inputs or held[rank] + memory > problem.caps[rank]:
            continue
        if kind == "W" or source == NO_SOURCE:
            start = free[rank]
        else:
            start = max(free[rank], inbox[number][0])
        if kind != "F" or problem.is_safe(stage, done):
            yield number, start


def _run(problem: Problem, progress: Progress, number: int, start: float) -> Progress:
    lane = problem.lanes[number]
    done, inbox = list(progress.done), list(progress.inbox)
    free, held = list(progress.free), list(progress.held)
    done[number] += 1
    free[lane.rank] = start + lane.time
    held[lane.rank] += lane.memory
    if number < len(inbox):
        inbox[number] = inbox[number][1:]
    if number + 1 < len(inbox):
        inbox[number + 1] += (free[lane.rank] + problem.lanes[number + 1].delay,)
    return Progress(tuple(done), inbox, free, held)


def _times(problem: Problem, progress: Progress) -> list[float]:
    """All the times that the rest of the step depends on. An early input counts as just in time."""
    return [*progress.free] + [
        max(arrival, progress.free[lane.rank] + place * lane.time)
        for lane, arrivals in zip(problem.journey, progress.inbox, strict=True)
        for place, arrival in enumerate(arrivals)
    ]


def _rows(problem: Problem, so_far: _PartialSchedule) -> TaskRows:
    rows: TaskRows = [[] for _ in range(problem.ranks)]
    while before := so_far.before:
        number = so_far.lane
        task = number * problem.microbatches + before.progress.done[number]
        rows[problem.lanes[number].rank].insert(0, task)
        so_far = before
    return rows
