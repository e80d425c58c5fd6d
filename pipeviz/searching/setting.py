"""Checks what a user asks of the search, and turns it into the plain numbers of a `Problem`."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from math import floor, inf
from typing import Any

from pipeviz.schedules.actions import Action
from pipeviz.schedules.checks import check_size, positive
from pipeviz.schedules.layouts import allows, check_layout, ranks_of_stages, usual_stages_per_rank
from pipeviz.schedules.schedule import Schedule, named_schedules
from pipeviz.searching.bounds import Bounds
from pipeviz.searching.problem import Problem, TaskRows
from pipeviz.trace.costs import (
    Costs,
    bytes_of,
    check_costs,
    check_number,
    cost_of,
    duration,
    fitted,
    stages_given,
)
from pipeviz.trace.wording import counted, format_bytes

MemoryCap = float | Sequence[float] | None


class Setting:
    """All that a search needs but its cap. Memory is in bytes, or in micro-batches in flight."""

    def __init__(
        self, ranks: int, microbatches: int, costs: Costs | None, layout: str, held: int | None
    ) -> None:
        self.ranks = positive("ranks", ranks)
        self.microbatches = positive("microbatches", microbatches)
        costs = check_costs(costs)
        self.layout, self._held = layout, _stages_per_rank(layout, held, self.ranks, costs)
        self.stages = stages = self.ranks * self._held
        check_size(3 * stages * self.microbatches, stages)
        self.costs = fitted(costs, stages)
        self.in_bytes = costs.activation_bytes is not None
        self._rank_of_stage = ranks_of_stages(layout, self.ranks, self._held)
        # When a micro-batch turns back, every stage holds it. One at a time needs no more.
        self.least_caps = self._by_rank(lambda stage: self._memory(Action(stage, "F", 0)))
        # All ranks update their weights together at the end, however the step went.
        self.update_time: float = max(self._by_rank(partial(cost_of, self.costs, "optimizer")))
        self.uncapped = self.problem(None)

    def problem(self, memory_cap: MemoryCap) -> Problem:
        """The search's own form of this setting under a cap."""
        time, caps = partial(duration, self.costs), self._caps(memory_cap)
        return Problem(
            self._rank_of_stage, self.microbatches, caps, time, self._memory, self.costs.transfer
        )

    @cached_property
    def named(self) -> list[tuple[Schedule, TaskRows]]:
        """The named schedules that exist for this layout and size, with their numbered tasks."""
        schedules = named_schedules(self.ranks, self.microbatches, self._held, self.layout)
        return [(schedule, self.uncapped.numbered(schedule.rows)) for schedule in schedules]

    def caps_below(self, memory_cap: MemoryCap) -> list[int]:
        """The tighter caps that work, downwards, if the cap is one number of micro-batches."""
        cap, *others = self._caps(memory_cap)
        if self.in_bytes or any(other != cap for other in others):
            return []
        return list(range(cap - 1, self._held - 1, -1))

    def lower_bound(self, memory_cap: MemoryCap) -> float:
        """No step ends before this under the cap. It costs far less than a search."""
        return self.bound_on_step(Bounds(self.problem(memory_cap)).overall())

    def bound_on_step(self, bound: float) -> float:
        """A bound on the tasks alone, as one on a step that has an update and may have pairs."""
        costs, stages = self.costs, range(self.stages)
        pair = sum(max(duration(costs, Action(s, kind, 0)) for s in stages) for kind in ("F", "B"))
        if costs.overlapped is not None and costs.overlapped < pair:
            bound *= costs.overlapped / pair  # as if every task gained what the best pair does
        return bound + self.update_time

    def amount(self, memory: float) -> str:
        """An amount of memory, in words."""
        return format_bytes(memory) if self.in_bytes else counted(floor(memory), "micro-batch")

    def _memory(self, action: Action) -> int:
        """What an F takes, or an I or a W frees as a negative amount."""
        whole, left = 1, 1
        if self.in_bytes:
            whole = bytes_of(self.costs, "activation_bytes", action.stage)
            left = bytes_of(self.costs, "after_input_bytes", action.stage)
        return {"F": whole, "I": left - whole, "W": -left}[action.kind]

    def _by_rank(self, of_stage: Callable[[int], Any]) -> list[Any]:
        totals = [0] * self.ranks
        for stage, rank in enumerate(self._rank_of_stage):
            totals[rank] += of_stage(stage)
        return totals

    def _caps(self, memory_cap: Any) -> list[int]:
        """A cap for each rank, no higher than all that it could ever hold."""
        given = memory_cap.tolist() if hasattr(memory_cap, "tolist") else memory_cap
        by_rank = isinstance(given, list | tuple | range)
        listed = given if by_rank else [inf if given is None else given] * self.ranks
        caps = [check_number("memory_cap", cap) for cap in listed]
        if len(caps) != self.ranks:
            raise ValueError(
                f"memory_cap has {counted(len(caps), 'number')}, but there are "
                f"{counted(self.ranks, 'rank')}: give one number, or one per rank"
            )
        if not all(cap >= least for cap, least in zip(caps, self.least_caps, strict=True)):
            rank = max(range(self.ranks), key=lambda rank: self.least_caps[rank] - caps[rank])
            least = self.least_caps if by_rank else max(self.least_caps)
            need = f"{self.least_caps[rank]:,} bytes" if self.in_bytes else self.amount(self._held)
            if self.in_bytes:
                need += " (these costs give bytes, so the cap counts bytes)"
            raise ValueError(
                f"no schedule fits memory_cap={given!r}: with just one micro-batch under way, the "
                f"{counted(self._held, 'stage')} of rank {rank} must hold {need}. "
                f"The least that works is memory_cap={least}"
            )
        most = (least * self.microbatches for least in self.least_caps)
        return [floor(min(pair)) for pair in zip(caps, most, strict=True)]


def _stages_per_rank(layout: str, asked: int | None, ranks: int, costs: Costs) -> int:
    check_layout(layout)
    usual = usual_stages_per_rank(layout)
    if asked is None:
        # Costs by stage say how often a loop goes round.
        given = stages_given(costs) or 0
        return max(usual, given // ranks) if layout == "loop" else usual
    asked = positive("stages_per_rank", asked)
    if allows(layout, asked):
        return asked
    raise ValueError(
        f"layout={layout!r} cannot have stages_per_rank={asked}: a line has 1, a V has 2, "
        "and a loop has 2 or more"
    )
