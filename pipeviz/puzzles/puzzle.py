"""A puzzle: the sizes, costs and rules under which a schedule is to be made as short as it can."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial
from math import isclose
from numbers import Real
from typing import NamedTuple

from pipeviz.schedules.actions import Action
from pipeviz.schedules.checks import positive
from pipeviz.schedules.draft import Draft
from pipeviz.schedules.hints import find_hint
from pipeviz.schedules.kinds import KINDS
from pipeviz.schedules.layouts import check_layout, ranks_of_stages, usual_stages_per_rank
from pipeviz.schedules.schedule import Schedule, named_schedules
from pipeviz.searching import search
from pipeviz.trace.costs import Costs, check_costs, check_stage_count, duration
from pipeviz.trace.simulation import simulate
from pipeviz.trace.wording import counted, format_time

# Stages × micro-batches. Each is two or three clicks.
_LARGEST = 128


class Judgement(NamedTuple):
    """How a schedule does at a puzzle. Only one that keeps the rules has a makespan."""

    solved: bool  # it keeps the rules, and is no slower than par
    message: str
    makespan: float | None = None


@dataclass(frozen=True)
class Puzzle:
    """What to schedule, and by which rules. A B may be split into I and W if `split_backward`.

    `layout` is "line" (a stage per rank), or "loop" or "v" (two per rank). `goal` is the makespan
    to reach; without it, that is the best that the hints find.
    """

    ranks: int = 2
    microbatches: int = 4
    layout: str = "line"
    costs: Costs = field(default_factory=Costs)
    memory_cap: int | None = None
    split_backward: bool = False
    goal: float | None = None

    def __post_init__(self) -> None:
        for name in ("ranks", "microbatches"):
            object.__setattr__(self, name, positive(name, getattr(self, name)))
        check_layout(self.layout)
        if (size := self.ranks * self.stages_per_rank * self.microbatches) > _LARGEST:
            raise ValueError(
                f"stages × micro-batches is {size}, too many to click (the most is {_LARGEST}); "
                "write larger schedules as rows, with pv.Schedule(rows)"
            )
        given = check_costs(self.costs)
        check_stage_count(given, len(self.rank_of_stage))
        # A board has no optimizer step, no pairs and no bytes, so the rivals must have none.
        times = given.forward, given.backward_input, given.backward_weight, given.transfer
        object.__setattr__(self, "costs", Costs(*times, unit=given.unit))
        if not isinstance(self.memory_cap, Real | None):
            raise TypeError(f"memory_cap must be a whole number or None, not {self.memory_cap!r}")
        if self.memory_cap is not None and self.memory_cap < self.stages_per_rank:
            raise ValueError(
                f"memory_cap must be at least {self.stages_per_rank}: "
                "one micro-batch for each stage"
            )

    @property
    def stages_per_rank(self) -> int:
        """How many stages each rank holds."""
        return usual_stages_per_rank(self.layout)

    @property
    def rank_of_stage(self) -> tuple[int, ...]:
        """The rank that holds each stage."""
        return ranks_of_stages(self.layout, self.ranks, self.stages_per_rank)

    @cached_property
    def rivals(self) -> tuple[Schedule, ...]:
        """The named schedules of this shape, whether or not they keep the rules."""
        return tuple(named_schedules(self.ranks, self.microbatches, layout=self.layout))

    @cached_property
    def guides(self) -> tuple[Schedule, ...]:
        """The schedules that hints try to follow: the rivals, and one that a search finds."""
        if not self.split_backward:  # a search always splits
            return self.rivals
        found = search(
            self.ranks,
            self.microbatches,
            self.costs,
            memory_cap=self.memory_cap,
            layout=self.layout,
            progress=False,
        )
        return (*self.rivals, found)

    @cached_property
    def par(self) -> float:
        """The makespan that solves the puzzle. A shorter one may exist."""
        if self.goal is not None:
            return self.goal
        hint = find_hint(self.draft(), self.split_backward, self.guides)
        assert hint is not None  # one micro-batch at a time fits under every cap that is allowed
        return hint.makespan

    def draft(self, moves: Iterable[Action] = ()) -> Draft:
        """The board after these moves."""
        timing = partial(duration, self.costs), self.costs.transfer
        return Draft(self.rank_of_stage, self.microbatches, self.memory_cap, moves, *timing)

    def judge(self, schedule: Schedule) -> Judgement:
        """Whether a schedule keeps the rules and reaches par, with a sentence that says why."""
        if fault := self._wrong_shape(schedule):
            return Judgement(False, fault)
        summary = simulate(schedule, self.costs).summary()
        makespan, peak = summary.makespan, int(max(summary.peak_in_flight))
        halves = [each for row in schedule.rows for each in row if each.kind in KINDS["B"].halves]
        if halves and not self.split_backward:
            fault = f"It has {halves[0]}, but in this puzzle each backward is one whole B."
        elif self.memory_cap is not None and peak > self.memory_cap:
            rank = summary.peak_in_flight.index(peak)
            fault = f"Rank {rank} has {peak} in flight, over the memory cap of {self.memory_cap}."
        if fault:
            return Judgement(False, fault)
        # Sums of the same costs in another order may differ in their last digits.
        solved = makespan <= self.par or isclose(makespan, self.par)
        took, par = (format_time(time, self.costs.unit) for time in (makespan, self.par))
        return Judgement(solved, f"It takes {took}; par is {par}.", makespan)

    def _wrong_shape(self, schedule: Schedule) -> str | None:
        def size(ranks: int, stages: int, microbatches: int) -> str:
            on_ranks = f"{counted(stages, 'stage')} on {counted(ranks, 'rank')}"
            return f"{on_ranks} and {counted(microbatches, 'micro-batch')}"

        given = size(schedule.ranks, schedule.stages, schedule.microbatches)
        wanted = size(self.ranks, len(self.rank_of_stage), self.microbatches)
        if given != wanted:
            return f"It has {given}, but the puzzle has {wanted}."
        for rank, row in enumerate(schedule.rows):
            for action in row:
                if (home := self.rank_of_stage[action.stage]) != rank:
                    return f"It has {action} on rank {rank}, but that stage is on rank {home}."
        return None
