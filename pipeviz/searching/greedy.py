"""First guesses: play the step through, and let each rank choose its next task by a simple rule.

No one rule is best for all costs and caps, so the rule has a few parameters, and many are tried.
"""

from collections import deque
from collections.abc import Iterator
from heapq import heappop, heappush
from itertools import count
from math import inf
from random import Random
from typing import NamedTuple

from pipeviz.searching.problem import Problem, TaskRows
from pipeviz.searching.solution import Solution, timed


class Rule(NamedTuple):
    """How a rank chooses. It steers by a timetable, in which micro-batches are evenly spaced."""

    under_way: float  # the micro-batches in flight, as a share of what the cap allows
    slack: float  # a stage may have this many more under way than the timetable gives it
    strictness: float  # 0 takes the task that can start first; 1 and more keep to the timetable
    least_gap: float  # a W fills a gap that is longer than this share of it


# Roomy caps want rules that never let a rank idle, and tight ones want rules that hold back. They
# alternate here, so that a search with little effort meets both.
_FIRST_RULES = (
    Rule(1, 0.5, 0.1, 0.5),
    Rule(0.8, 1.1, 0.35, 0.25),
    Rule(0.5, 1.4, 7, 0.4),
    Rule(1, 3, 0.001, 0.99),
    Rule(0.7, 1.6, 2, 0.25),
    Rule(1.2, 0.5, 0.5, 0.7),
    Rule(0.6, 0.6, 0.6, 0.5),
    Rule(0.9, 1.1, 0.3, 0.3),
    Rule(0.4, 2.7, 80, 0.4),
    Rule(1, 0.5, 0.1, 0),
    Rule(0.7, 1, 0.6, 0.5),
)


def guesses(problem: Problem) -> Iterator[Solution]:
    """Solutions without end: by the first rules, then by small changes to the best rule so far."""
    random, best_rule, shortest = Random(0), _FIRST_RULES[0], inf
    for number in count():
        is_first = number < len(_FIRST_RULES)
        rule = _FIRST_RULES[number] if is_first else _changed_a_little(best_rule, random)
        solution = timed(problem, _Play(problem, rule).to_the_end())
        assert solution, "only safe forwards are admitted, so there is no deadlock"
        if solution.makespan <= shortest:
            best_rule, shortest = rule, solution.makespan
        yield solution


def _changed_a_little(rule: Rule, random: Random) -> Rule:
    def change() -> float:
        return random.random() - 0.5

    return Rule(
        rule.under_way * (1 + 0.3 * change()),
        rule.slack + change(),
        rule.strictness * (1 + 1.5 * change()),
        min(max(rule.least_gap + change(), 0), 1),
    )


class _Play:
    """A step that is being played through."""

    def __init__(self, problem: Problem, rule: Rule) -> None:
        self.problem, self.least_gap = problem, rule.least_gap
        ranks, journey = range(problem.ranks), problem.journey
        whole_trip = problem.round_trip(0) or 1
        most_that_fit = problem.caps[0] / (journey[0].memory or 1)
        under_way = rule.under_way * min(most_that_fit, problem.microbatches, 3 * problem.stages)
        # In the timetable, a lane is this many micro-batches behind the first.
        self.behind = [under_way * reached / whole_trip for reached in problem.reached]
        self.most_ahead = [
            max(1, under_way * problem.round_trip(stage) / whole_trip + rule.slack - 1)
            for stage in range(problem.stages)
        ]
        # What one micro-batch of distance from the timetable adds to a task's score.
        self.pull = rule.strictness * sum(lane.time for lane in problem.lanes) / problem.ranks
        self.own = [[n for n, lane in enumerate(journey) if lane.rank == rank] for rank in ranks]

        self.rows: TaskRows = [[] for _ in ranks]
        self.done = [0] * len(problem.lanes)
        self.inbox: list[deque[float]] = [deque() for _ in journey]  # when inputs arrive
        self.inbox[0].extend([0] * problem.microbatches)
        self.free = [0.0] * problem.ranks
        self.room = list(problem.caps)
        self.owed: list[deque[int]] = [deque() for _ in ranks]  # the lanes of Ws to do
        self.room_after_owed = list(problem.caps)

    def to_the_end(self) -> TaskRows:
        """Run the earliest of the ranks' choices, again and again."""
        choices: list[tuple[float, int] | None] = [None] * self.problem.ranks
        queue: list[tuple[tuple[float, int], int]] = []
        affected: tuple[int, ...] = (0,)
        while True:
            for rank in affected:
                choices[rank] = choice = self.choose(rank)
                if choice:
                    heappush(queue, (choice, rank))
            if not queue:
                return self.rows
            choice, rank = heappop(queue)
            # A rank may have chosen again since, because a new input is on its way.
            affected = self.run(*choice) if choice is choices[rank] else ()

    def choose(self, rank: int) -> tuple[float, int] | None:
        """The start and the lane of a rank's next task, from what it knows so far."""
        lanes, now = self.problem.lanes, self.free[rank]
        best, choice = inf, None
        for number in self.own[rank]:
            if self.inbox[number] and (lanes[number].kind == "I" or self.may_admit(number)):
                start = max(now, self.inbox[number][0])
                score = start + self.pull * (self.done[number] + self.behind[number])
                if score < best:
                    best, choice = score, (start, number)
        if self.owed[rank]:
            weights = self.owed[rank][0]
            if (
                choice is None
                or choice[0] - now > self.least_gap * lanes[weights].time
                or lanes[choice[1]].memory > self.room[rank]
            ):
                return now, weights
        return choice

    def may_admit(self, stage: int) -> bool:
        """Whether a stage may do another F, if its rank first does some of the Ws that it owes."""
        problem, done = self.problem, self.done
        lane = problem.lanes[stage]
        return (
            lane.memory <= self.room_after_owed[lane.rank]
            and done[stage] - done[problem.lanes_of(stage)[1]] < self.most_ahead[stage]
            and problem.is_safe(stage, done)
        )

    def run(self, start: float, number: int) -> tuple[int, ...]:
        """Do the next task of a lane, and return the ranks that must choose again."""
        problem = self.problem
        stage, kind, rank, time, memory, _, _ = problem.lanes[number]
        self.rows[rank].append(number * problem.microbatches + self.done[number])
        self.done[number] += 1
        self.free[rank] = start + time
        self.room[rank] -= memory
        if kind == "W":
            self.owed[rank].popleft()
            return (rank,)
        self.inbox[number].popleft()
        if kind == "F":
            self.room_after_owed[rank] -= memory
        else:
            self.owed[rank].append(problem.lanes_of(stage)[2])
            self.room_after_owed[rank] += problem.lanes[stage].memory
        if number + 1 < len(problem.journey):
            receiver = problem.journey[number + 1]
            self.inbox[number + 1].append(start + time + receiver.delay)
            if receiver.rank != rank and len(self.inbox[number + 1]) == 1:
                return rank, receiver.rank
        return (rank,)
