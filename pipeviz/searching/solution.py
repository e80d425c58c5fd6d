"""Rows with their times. This is `schedules/timing.py` for numbered tasks, and ten times faster."""

from typing import NamedTuple

from pipeviz.searching.problem import NO_SOURCE, Problem, TaskRows

_NOT_YET = -1.0


class Solution(NamedTuple):
    """Rows in which each task starts as early as it can."""

    rows: TaskRows
    ends: list[float]  # by task
    order: list[int]  # all tasks, each after those that it waits for
    makespan: float
    span: float  # the longest time from a rank's first start to its last end


def timed(problem: Problem, rows: TaskRows) -> Solution | None:
    """The times of `rows`, or None if they deadlock."""
    time, source, delay = problem.time, problem.source, problem.delay
    ends = [_NOT_YET] * (problem.tasks + 1)
    ends[NO_SOURCE] = 0
    order: list[int] = []
    free, done = [0.0] * problem.ranks, [0] * problem.ranks
    waiting_for: dict[int, int] = {}
    movable = list(range(problem.ranks))
    while movable:
        rank = movable.pop()
        row, now, before = rows[rank], free[rank], len(order)
        for position in range(done[rank], len(row)):
            task = row[position]
            arrival = ends[source[task]]
            if arrival == _NOT_YET:
                waiting_for[source[task]] = rank
                break
            arrival += delay[task]
            ends[task] = now = (arrival if arrival > now else now) + time[task]
            order.append(task)
            if task in waiting_for:
                movable.append(waiting_for.pop(task))
        free[rank] = now
        done[rank] += len(order) - before
    if len(order) < problem.tasks:
        return None
    span = max(ends[row[-1]] - ends[row[0]] + time[row[0]] for row in rows)
    return Solution(rows, ends, order, max(free), span)


def is_less(time: float, other: float) -> bool:
    """Whether a time is less than another by more than the rounding of their sums."""
    return time < other * (1 - 1e-10)
