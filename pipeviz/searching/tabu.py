"""Better rows from good ones: shorten the critical path, one small move at a time.

The critical path is a chain of tasks with no idle time between them, from the start to the end.
It runs along one rank for a *stretch*, and then follows a tensor to another rank. Only a change
at an end of a stretch can shorten it: entering the stretch later, or leaving it sooner.

The best move is made even if it is for the worse, and undoing it is forbidden ("tabu") for a few
steps. So the walk climbs out of places where no single move helps.
"""

from collections.abc import Iterator, Sequence
from itertools import count, product
from math import inf
from random import Random
from typing import NamedTuple

from pipeviz.searching.problem import NO_SOURCE, Problem
from pipeviz.searching.solution import Solution, is_less, timed

_REACH = 4  # how far into a stretch a move reaches
_STRETCHES = 8  # how many are looked at in one step
_TABU_STEPS = 8  # a move stays tabu for this many steps, up to twice as many
_PATIENCE = 100  # steps without a record


class _Stretch(NamedTuple):
    rank: int
    first: int  # positions in the rank's row
    last: int


class _Move(NamedTuple):
    """Put `tasks` in a rank's row from position `at`: the same ones, in another order."""

    rank: int
    at: int
    tasks: list[int]
    swapped: list[tuple[int, int]]  # the pairs whose order it changes, in their new order


def walk(problem: Problem, now: Solution, seed: int, since: Sequence[float]) -> Iterator[Solution]:
    """Solutions that fit, each one move from the last, for as long as they keep setting records.

    The walk shortens the longest time from `since[rank]` to a rank's end.
    """
    random = Random(seed)
    tabu_until: dict[tuple[int, int], float] = {}
    record, record_step = inf, 0
    for step in count():
        lengths = [now.ends[row[-1]] - start for row, start in zip(now.rows, since, strict=True)]
        slowest = max(range(problem.ranks), key=lambda rank: (lengths[rank], random.random()))
        if is_less(lengths[slowest], record):
            record, record_step = lengths[slowest], step
        elif step - record_step > _PATIENCE:
            return

        path = _critical_path(problem, now, now.rows[slowest][-1], random)
        forecast, options = _Forecast(problem, now, since), []
        for stretch in sorted(path, key=lambda _: random.random())[:_STRETCHES]:
            for move in _moves(problem, now, stretch):
                length = forecast.longest_path_through(move)
                is_tabu = not is_less(length, record) and any(
                    tabu_until.get(pair, 0) > step for pair in move.swapped
                )
                options.append((is_tabu, 0 if is_tabu else length, random.random(), move))
        for *_, move in sorted(options):
            if moved := _after(problem, now, move):
                now = moved
                for first, second in move.swapped:
                    tabu_until[second, first] = step + _TABU_STEPS * (1 + random.random())
                break
        yield now


def _critical_path(
    problem: Problem, now: Solution, task: int, random: Random
) -> Iterator[_Stretch]:
    """The stretches of more than one task, from `task` back. Of several such paths, any one."""
    rows, ends = now.rows, now.ends
    while task != NO_SOURCE:
        rank = problem.rank[task]
        row = rows[rank]
        first = last = row.index(task)
        while first:
            task, source = row[first], problem.source[row[first]]
            if source != NO_SOURCE and problem.rank[source] != rank:
                waited = ends[source] + problem.delay[task] - ends[row[first - 1]]
                if waited > 0 or (waited == 0 and random.random() < 0.5):
                    break
            first -= 1
        if first < last:
            yield _Stretch(rank, first, last)
        task = problem.source[row[first]]


def _moves(problem: Problem, now: Solution, stretch: _Stretch) -> Iterator[_Move]:
    """Each way for two neighbouring groups of tasks, at an end of a stretch, to change places."""
    rank, first, last = stretch
    row, size = now.rows[rank], problem.microbatches
    reach = range(1, min(last - first, _REACH) + 1)
    # The path cannot enter a row before its start, or leave it after its end.
    parts = {(first, first + far) for far in reach if first > 0}
    parts |= {(last - far, last) for far in reach if last < len(row) - 1}
    for low, high in sorted(parts):
        for cut in range(low + 1, high + 1):
            early, late = row[low:cut], row[cut : high + 1]
            swapped = list(product(late, early))
            if not any(a // size == b // size or problem.source[a] == b for a, b in swapped):
                yield _Move(rank, low, late + early, swapped)


def _after(problem: Problem, now: Solution, move: _Move) -> Solution | None:
    """The solution that a move leads to; None if that breaks the cap, or deadlocks."""
    rank, at, tasks, _ = move
    rows = now.rows.copy()
    rows[rank] = [*rows[rank][:at], *tasks, *rows[rank][at + len(tasks) :]]
    return timed(problem, rows) if problem.peak(rows[rank]) <= problem.caps[rank] else None


class _Forecast:
    """Judges a move by timing only the tasks that it moves."""

    def __init__(self, problem: Problem, now: Solution, since: Sequence[float]) -> None:
        self.problem, self.now, self.since = problem, now, since
        # By task, the longest path to the end: from its start, and from its end by what it sends.
        self.from_start = from_start = [0.0] * problem.tasks
        self.by_sending = by_sending = [-inf] * (problem.tasks + 1)
        rank_of, time, delay, source = problem.rank, problem.time, problem.delay, problem.source
        by_row = [-start for start in since]
        for task in reversed(now.order):
            rank, sent = rank_of[task], by_sending[task]
            rest = by_row[rank]
            from_start[task] = by_row[rank] = rest = time[task] + (sent if sent > rest else rest)
            rest += delay[task]
            if rest > by_sending[source[task]]:
                by_sending[source[task]] = rest

    def longest_path_through(self, move: _Move) -> float:
        """An estimate of the longest path through the moved tasks."""
        problem, ends = self.problem, self.now.ends
        rank, at, tasks, _ = move
        row = self.now.rows[rank]
        clock, longest = ends[row[at - 1]] if at else 0, 0.0
        for task in tasks:
            source = problem.source[task]
            if source != NO_SOURCE and problem.rank[source] != rank:
                clock = max(clock, ends[source] + problem.delay[task])
            clock += problem.time[task]
            longest = max(longest, clock + self.by_sending[task])
        after = at + len(tasks)
        rest = self.from_start[row[after]] if after < len(row) else -self.since[rank]
        return max(longest, clock + rest)
