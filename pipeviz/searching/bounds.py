"""Times before which no schedule can end, from three facts.

- A rank does one task at a time, and its memory limits how much work it can do while it waits.
- Each micro-batch makes the whole journey.
- A micro-batch holds its memory for at least a round trip, and only so many fit at once.
"""

from collections.abc import Iterable, Sequence
from math import gcd, inf
from typing import NamedTuple

from pipeviz.searching.problem import Lane, Problem


class Progress(NamedTuple):
    """How far a step has come."""

    done: tuple[int, ...]  # by lane, the tasks that have run
    inbox: Sequence[tuple[float, ...]]  # by lane of the journey, when its waiting inputs arrive
    free: Sequence[float]  # by rank, when its latest task ends
    held: Sequence[int]  # by rank, the memory that it has then

    @classmethod
    def at_start(cls, problem: Problem) -> "Progress":
        """Nothing has run."""
        nothing = [0] * problem.ranks
        return cls((0,) * len(problem.lanes), [()] * len(problem.journey), nothing, nothing)


class _Limits(NamedTuple):
    """What a rank's memory allows."""

    cap: int
    forward_time_per_byte: float
    after_last_forward: float  # the most work that the rank can still have to do then
    after_last_input: float


class Bounds:
    """The lower bounds of one problem."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._lanes_of = [list(map(problem.lanes_of, stages)) for stages in problem.stages_of]
        self._limits = list(map(self._limits_of, range(problem.ranks)))
        self._rounds = list(map(self._round_of, range(problem.stages)))

    def overall(self) -> float:
        """No schedule ends before this."""
        problem = self._problem
        bound = self.after(Progress.at_start(problem))
        # Little's law: the area under a rank's memory curve is at most its cap × its time.
        for stages, limits in zip(problem.stages_of, self._limits, strict=True):
            area = 0.0
            for stage in stages:
                forward, _, weights = self._lanes_of_stage(stage)
                area += forward.memory * problem.round_trip(stage) - weights.memory * weights.time
            if area:
                time = problem.microbatches * area / limits.cap
                bound = max(bound, problem.reached[stages[0]] + time)
        return bound

    def after(self, progress: Progress) -> float:
        """No schedule that has come this far ends before this."""
        problem = self._problem
        starts = self._next_starts(progress)
        last_ends = [0.0] * len(starts)
        bound = max(self._rank_ends(r, progress, starts, last_ends) for r in range(problem.ranks))
        # Follow the last micro-batch on its journey.
        end = 0.0
        for number, (stage, kind, _, time, _, _, delay) in enumerate(problem.journey):
            if left := problem.microbatches - progress.done[number]:
                end = max(end + delay + time, starts[number] + left * time, last_ends[number])
                if kind == "F":
                    at_once, round_time = self._rounds[stage]
                    rounds, others = divmod(left - 1, at_once)
                    end = max(end, starts[number] + rounds * round_time + (others + 1) * time)
                else:
                    bound = max(bound, end + problem.lanes[problem.lanes_of(stage)[2]].time)
        return bound

    def _next_starts(self, progress: Progress) -> list[float]:
        """By lane of the journey, the earliest start of its next task."""
        done, inbox, free, _ = progress
        starts, end = [], 0.0
        for number, lane in enumerate(self._problem.journey):
            arrival = inbox[number][0] if inbox[number] else end + lane.delay
            is_over = done[number] == self._problem.microbatches
            starts.append(inf if is_over else max(free[lane.rank], arrival))
            end = starts[-1] + lane.time
        return starts

    def _rank_ends(
        self, rank: int, progress: Progress, starts: list[float], last_ends: list[float]
    ) -> float:
        """When a rank can be done at the earliest. Its last F and last I go in `last_ends`."""
        lanes, each, done = self._problem.lanes, self._problem.microbatches, progress.done
        own, limits = self._lanes_of[rank], self._limits[rank]
        forwards = inputs = weights = owed = 0.0  # the work that is left; `owed` could start now
        room, wanted = limits.cap - progress.held[rank], 0
        next_forward = next_input = inf
        for f, i, w in own:
            forwards += (each - done[f]) * lanes[f].time
            inputs += (each - done[i]) * lanes[i].time
            weights += (each - done[i]) * lanes[w].time
            owed += (done[i] - done[w]) * lanes[w].time
            room -= (done[i] - done[w]) * lanes[w].memory
            wanted += (each - done[f]) * lanes[f].memory
            next_forward, next_input = min(next_forward, starts[f]), min(next_input, starts[i])

        work = forwards + inputs + weights
        end = progress.free[rank] + owed + work
        if next_forward < inf:
            end = max(end, min(next_forward, next_input) + work)
            if wanted > room:  # only the forwards that fit can fill the wait for the next I
                filling = min(forwards, _time_for(room, limits.forward_time_per_byte))
                end = max(end, next_input + work - filling)
            last_ends[own[-1][0]] = end - min(limits.after_last_forward, inputs + weights + owed)
        if next_input < inf:
            end = max(end, next_input + inputs + weights)
            last_ends[own[0][1]] = end - min(limits.after_last_input, weights + owed)
        return end

    def _lanes_of_stage(self, stage: int) -> list[Lane]:
        return [self._problem.lanes[number] for number in self._problem.lanes_of(stage)]

    def _limits_of(self, rank: int) -> _Limits:
        stages = [self._lanes_of_stage(stage) for stage in self._problem.stages_of[rank]]
        # Memory is taken in steps, so the part of the cap above the last step is of no use.
        step = gcd(*(lane.memory for lanes in stages for lane in lanes)) or 1
        cap = self._problem.caps[rank] // step * step
        forward = _most_per_byte((f.time, f.memory) for f, _, _ in stages)
        backward = _most_per_byte((i.time + w.time, f.memory) for f, i, w in stages)
        weights = _most_per_byte((w.time, -w.memory) for _, _, w in stages)
        return _Limits(
            cap, forward, _time_for(cap, max(backward, weights)), _time_for(cap, weights)
        )

    def _round_of(self, stage: int) -> tuple[int, float]:
        """How many micro-batches a stage can hold whole, and how soon one of them makes room."""
        problem = self._problem
        forward, inputs, weights = self._lanes_of_stage(stage)
        earlier = sum(problem.lanes[s].memory for s in problem.stages_of[forward.rank] if s < stage)
        room = problem.caps[forward.rank] - earlier
        at_once = room // forward.memory if forward.memory else problem.microbatches
        return at_once, problem.round_trip(stage) + (0 if inputs.memory else weights.time)


def _most_per_byte(tasks: Iterable[tuple[float, int]]) -> float:
    return max(time / size if size else inf for time, size in tasks)


def _time_for(memory: int, per_byte: float) -> float:
    return inf if per_byte == inf else memory * per_byte
