"""What the search is asked, as plain numbers.

Micro-batches are all alike, so nothing is gained if one overtakes another. That leaves one queue,
a *lane*, for each stage and kind. A rank's only choice is which of its lanes goes next.

    0F → 1F → 2F → 2I → 1I → 0I        the journey of a micro-batch
                    ↓    ↓    ↓
                   2W   1W   0W

A full B gains nothing either: an I and then its W take as long, and send the gradient sooner.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from pipeviz.schedules.actions import Action
from pipeviz.schedules.kinds import KINDS, Kind

# By rank, its tasks in order. Task k of lane n has the number n × microbatches + k.
TaskRows = list[list[int]]

NO_SOURCE = -1


class Lane(NamedTuple):
    """The tasks of one kind on one stage."""

    stage: int
    kind: Kind
    rank: int
    time: float  # of one task
    memory: int  # what one task takes, or frees if it is negative
    source: int  # the lane that it waits for
    delay: float  # how long the source's result travels


class Problem:
    """The lanes of the journey, followed by those of the Ws; and each rank's memory cap."""

    def __init__(
        self,
        rank_of_stage: Sequence[int],
        microbatches: int,
        caps: Sequence[int],
        time: Callable[[Action], float],
        memory: Callable[[Action], int],
        transfer: float,
    ) -> None:
        self.microbatches, self.caps = microbatches, caps
        self.stages, self.ranks = len(rank_of_stage), len(caps)
        self.lanes: list[Lane] = []

        def add(stage: int, kind: Kind, source: int) -> None:
            action, rank = Action(stage, kind, 0), rank_of_stage[stage]
            delay = transfer if source != NO_SOURCE and self.lanes[source].rank != rank else 0
            self.lanes.append(Lane(stage, kind, rank, time(action), memory(action), source, delay))

        stages = range(self.stages)
        for stage in stages:
            add(stage, "F", stage - 1 if stage else NO_SOURCE)
        for stage in reversed(stages):
            add(stage, "I", len(self.lanes) - 1)
        self.journey = self.lanes.copy()
        for stage in stages:
            add(stage, "W", self.lanes_of(stage)[1])

        self.stages_of = [[s for s in stages if rank_of_stage[s] == r] for r in range(self.ranks)]
        # When a micro-batch that never waits would reach each lane of the journey.
        hops = zip(self.journey, self.journey[1:], strict=False)
        self.reached = list(accumulate((lane.time + to.delay for lane, to in hops), initial=0.0))

        # The lanes again, spelled out by task for the inner loops.
        indices = range(microbatches)
        self.tasks = len(self.lanes) * microbatches
        self.rank = [lane.rank for lane in self.lanes for _ in indices]
        self.time = [lane.time for lane in self.lanes for _ in indices]
        self.memory = [lane.memory for lane in self.lanes for _ in indices]
        self.delay = [lane.delay for lane in self.lanes for _ in indices]
        self.source = [
            NO_SOURCE if lane.source == NO_SOURCE else lane.source * microbatches + index
            for lane in self.lanes
            for index in indices
        ]

    def lanes_of(self, stage: int) -> tuple[int, int, int]:
        """The numbers of a stage's F, I and W lanes."""
        return stage, 2 * self.stages - 1 - stage, 2 * self.stages + stage

    def round_trip(self, stage: int) -> float:
        """The least time from the start of a stage's F to the end of its I."""
        forward, back, _ = self.lanes_of(stage)
        return self.reached[back] + self.lanes[back].time - self.reached[forward]

    def is_safe(self, stage: int, done: Sequence[int]) -> bool:
        """Whether one more F on `stage` can never end in a deadlock, after `done` tasks by lane.

        A rank with several stages must not fill up with young micro-batches: the oldest one that
        it has yet to see again needs room on all of them. Older ones leave without asking for more.
        """
        rank = self.lanes[stage].rank
        stages = self.stages_of[rank]
        if stage == stages[-1]:
            return True
        oldest = done[stages[-1]]
        needed = 0
        for own in stages:
            needed += self.lanes[own].memory * max(1, done[own] + (own == stage) - oldest)
        return needed <= self.caps[rank]

    def peak(self, row: Iterable[int]) -> int:
        """The most memory that a rank holds along its row."""
        return max(accumulate(map(self.memory.__getitem__, row)))

    def fits(self, rows: TaskRows) -> bool:
        """Whether every rank stays within its cap."""
        return all(self.peak(row) <= cap for row, cap in zip(rows, self.caps, strict=True))

    def numbered(self, rows: Iterable[Iterable[Action]]) -> TaskRows:
        """The tasks of a schedule, with each B split and the micro-batches of each lane in turn."""
        numbers = {
            (lane.stage, lane.kind): iter(range(number * self.microbatches, self.tasks))
            for number, lane in enumerate(self.lanes)
        }
        return [
            [
                next(numbers[stage, part])
                for stage, kind, _ in row
                for part in KINDS[kind].halves or [kind]
            ]
            for row in rows
        ]

    def actions(self, rows: TaskRows) -> list[list[Action]]:
        """Tasks as the rows of a schedule."""
        indices = range(self.microbatches)
        named = [Action(lane.stage, lane.kind, index) for lane in self.lanes for index in indices]
        return [[named[task] for task in row] for row in rows]
