"""The three parts of a search: guess, improve, prove.

The search stops early when it reaches the lower bound. Its budgets count work and never seconds,
so every machine finds the same schedule.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial, reduce
from itertools import cycle, islice
from math import ceil
from typing import NamedTuple, TypeVar

from pipeviz.searching.bounds import Bounds
from pipeviz.searching.exact import prove
from pipeviz.searching.greedy import guesses
from pipeviz.searching.problem import Problem, TaskRows
from pipeviz.searching.solution import Solution, is_less, timed
from pipeviz.searching.tabu import walk

_ALWAYS_OPTIMAL = 16  # up to so many stages × micro-batches, the proof runs to its end
# Above that, how many partial schedules the proof may try, by the most tasks in the problem.
_PARTIAL_SCHEDULES = {72: 25_000, 100: 8000, 400: 1500}

Item = TypeVar("Item")


def solve(
    problem: Problem, known: Iterable[TaskRows], effort: float, report: Callable[[float], None]
) -> tuple[Solution, float]:
    """A solution no slower than the `known` ones, and a time before which none can end.

    `report` is told the share of the work that is done.
    """
    budget, better = _Budget.of(problem, effort), partial(_better, problem)
    bound = Bounds(problem).overall()

    def take(items: Iterable[Item], most: int, since: float, until: float) -> Iterator[Item]:
        """At most so many items, while the progress goes from `since` to `until`."""
        for number, item in enumerate(islice(items, most), 1):
            yield item
            report(since + (until - since) * number / most)

    # Guess.
    starts = [solution for rows in known if (solution := timed(problem, rows))]
    starts += take(guesses(problem), budget.guesses, 0, 0.4)
    best = reduce(better, starts)

    # Improve.
    for moved in take(_walks(problem, starts), budget.moves, 0.4, 0.85):
        if not is_less(bound, best.makespan):
            break
        best = better(best, moved)

    # Prove.
    proof = prove(problem, best.makespan)
    for higher, rows in take(proof, budget.partial_schedules, 0.85, 0.9):
        bound = higher
        if rows and (optimal := timed(problem, rows)):
            best = better(best, optimal)

    # A rank that ends early can begin its next step early, so shorten the ranks' own spans too.
    best = reduce(better, take(_span_walks(problem, best), budget.moves // 4, 0.9, 1), best)
    return best, bound if is_less(bound, best.makespan) else best.makespan


class _Budget(NamedTuple):
    """How much of each kind of work a search may do."""

    guesses: int
    moves: int
    partial_schedules: int

    @classmethod
    def of(cls, problem: Problem, effort: float) -> "_Budget":
        """About a second up to 2,000 tasks. Larger problems take longer, and get fewer tries."""
        tasks = problem.tasks
        moves_in_a_second = 600_000 // (tasks + 600)
        moves = min(8 * tasks, max(moves_in_a_second, min(250, 4_000_000 // tasks)))
        tries = next((most for size, most in _PARTIAL_SCHEDULES.items() if tasks <= size), 0)
        is_small = problem.stages * problem.microbatches <= _ALWAYS_OPTIMAL
        return cls(
            ceil(effort * min(24, 580_000 / tasks)),
            ceil(effort * moves),
            sys.maxsize if is_small else ceil(effort * tries),
        )


def _walks(problem: Problem, starts: list[Solution]) -> Iterator[Solution]:
    """A walk from each start, the best first. Starts that take equally long are much alike."""
    by_makespan = {start.makespan: start for start in reversed(starts)}
    in_order = [by_makespan[makespan] for makespan in sorted(by_makespan)]
    for seed, start in enumerate(cycle(in_order)):
        yield from walk(problem, start, seed, since=[0] * problem.ranks)


def _span_walks(problem: Problem, best: Solution) -> Iterator[Solution]:
    """A walk that shortens the longest span, and a new one from each gain."""
    first_starts = [problem.reached[stages[0]] for stages in problem.stages_of]
    while True:
        # A rank that starts after this counts as too slow only if it raises the makespan.
        late = best.makespan - best.span * (1 - 1e-9)
        for moved in walk(problem, best, 0, since=[min(start, late) for start in first_starts]):
            yield moved
            if is_less(moved.span, best.span) and not is_less(best.makespan, moved.makespan):
                best = moved
                break
        else:
            return


def _better(problem: Problem, one: Solution, other: Solution) -> Solution:
    """The faster. Of equals, the one with the shorter span, and then the one that holds less."""
    for mine, theirs in [(one.makespan, other.makespan), (one.span, other.span)]:
        if is_less(mine, theirs) or is_less(theirs, mine):
            return one if mine < theirs else other
    return min(one, other, key=lambda solution: max(map(problem.peak, solution.rows)))
