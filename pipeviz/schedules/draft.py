"""A schedule being built by hand: which moves are legal, and why the others are not.

A move puts an action at the end of its rank's row, once all that it needs has been placed. So
every draft has its times already, and can never hold a deadlock.
"""

from collections.abc import Callable, Iterable, Sequence
from copy import copy

from pipeviz.schedules.actions import Action, prerequisites
from pipeviz.schedules.kinds import KINDS, SCHEDULED_KINDS
from pipeviz.schedules.schedule import Schedule
from pipeviz.schedules.timing import Span


class Draft:
    """The moves so far. No rank may have more than `memory_cap` micro-batches in flight.

    `duration` times an action, and `transfer` is how long a tensor takes to reach another rank.
    """

    def __init__(
        self,
        rank_of_stage: Sequence[int],
        microbatches: int,
        memory_cap: int | None = None,
        moves: Iterable[Action] = (),
        duration: Callable[[Action], float] = lambda action: action.rule.clocks,
        transfer: float = 0,
    ) -> None:
        self.rank_of_stage = tuple(rank_of_stage)
        self.microbatches = microbatches
        self.memory_cap = memory_cap
        self.duration, self.transfer = duration, transfer
        ranks = max(rank_of_stage) + 1
        self.spans: dict[Action, Span] = {}
        self.free_at: list[float] = [0] * ranks
        self.in_flight = [0] * ranks
        self.peak_in_flight = [0] * ranks
        # What is neither placed nor ruled out. A dict, to keep an order.
        self.open = dict.fromkeys(
            Action(stage, kind, microbatch)
            for stage in range(len(rank_of_stage))
            for kind in SCHEDULED_KINDS
            for microbatch in range(microbatches)
        )
        self.needs = {action: prerequisites(action, self.open) for action in self.open}
        for move in moves:
            self.place(move)

    def copy(self) -> "Draft":
        """A draft to try moves on."""
        other = copy(self)
        for name in ("spans", "free_at", "in_flight", "peak_in_flight", "open"):
            setattr(other, name, copy(getattr(self, name)))
        return other

    @property
    def makespan(self) -> float:
        """When the last action placed so far ends."""
        return max(self.free_at)

    def rank_of(self, action: Action) -> int:
        """The rank whose row an action goes into."""
        return self.rank_of_stage[action.stage]

    def schedule(self) -> Schedule:
        """The finished schedule; a ValueError while actions are left to place."""
        if self.open:
            left = [str(action) for action in self.to_do(split=False)]
            listed = ", ".join(left[:6]) + (", …" if len(left) > 6 else "")
            raise ValueError(f"the schedule is not finished: still to place are {listed}")
        return Schedule(
            [action for action in self.spans if self.rank_of(action) == rank]
            for rank in range(len(self.free_at))
        )

    def to_do(self, split: bool) -> list[Action]:
        """The actions that would finish it, with each backward not yet begun split or whole."""
        whole = [action for action in self.open if action.rule.halves]
        left_out = set(whole) if split else {half for b in whole for half in ruled_out_by(b)}
        return [action for action in self.open if action not in left_out]

    def place(self, action: Action) -> None:
        """Make a move, or raise a ValueError that says why it is illegal."""
        if reason := self.why_not(action):
            raise ValueError(reason)
        rank, start = self.rank_of(action), self.start_of(action)
        self.free_at[rank] = start + self.duration(action)
        self.spans[action] = (start, self.free_at[rank])
        self.in_flight[rank] += action.rule.in_flight_change
        self.peak_in_flight[rank] = max(self.peak_in_flight[rank], self.in_flight[rank])
        for closed in (action, *ruled_out_by(action)):
            del self.open[closed]

    def delay(self, need: Action, action: Action) -> float:
        """How long after the end of `need` its result reaches `action`."""
        return 0 if self.rank_of(need) == self.rank_of(action) else self.transfer

    def start_of(self, action: Action) -> float:
        """When a legal move would start."""
        placed = (need for need in self.needs[action] if need in self.spans)
        inputs = (self.spans[need][1] + self.delay(need, action) for need in placed)
        return max([self.free_at[self.rank_of(action)], *inputs])

    def is_ready(self, action: Action) -> bool:
        """Whether a move is legal."""
        if action not in self.open or not self.open.keys().isdisjoint(self.needs[action]):
            return False
        held = self.in_flight[self.rank_of(action)] + action.rule.in_flight_change
        return self.memory_cap is None or held <= self.memory_cap

    def why_not(self, action: Action) -> str | None:
        """Why a move is illegal, as a sentence; None if it is legal."""
        if self.is_ready(action):
            return None
        if action not in self.needs:
            return (
                f"There is no {action} to place: stages run to {len(self.rank_of_stage) - 1}, "
                f"micro-batches to {self.microbatches - 1}, and the kinds are F, B, I and W."
            )
        if action in self.spans:
            return f"{action} is already placed, at clock {self.spans[action][0]:g}."
        if action not in self.open:
            earlier = next(placed for placed in self.spans if action in ruled_out_by(placed))
            return f"{action} would repeat work that {earlier} did: B = I + W."
        if missing := [need for need in self.needs[action] if need in self.open]:
            return why_it_waits(action, missing[0])
        rank = self.rank_of(action)
        return (
            f"{action} does not fit: rank {rank} is at the memory cap, with {self.in_flight[rank]} "
            "in flight. A micro-batch is freed only when its B or its W ends."
        )


def ruled_out_by(action: Action) -> list[Action]:
    """The actions that would do the same work again: B's halves, or B after its first half."""
    wholes = [kind for kind, rule in KINDS.items() if rule.halves[:1] == (action.kind,)]
    return [action._replace(kind=kind) for kind in (*action.rule.halves, *wholes)]


def why_it_waits(action: Action, need: Action) -> str:
    """What an action lacks while `need` is not placed."""
    needs_forward = need.rule.phase == "forward"
    if need.stage == action.stage:
        what = "saves the activations" if needs_forward else "receives the gradient"
        return f"{action} is not ready: it needs {need}, which {what} that it uses."
    # The next stage may still do its backward either way; name the way chosen here.
    return (
        f"{action} is not ready: it needs the {'activations' if needs_forward else 'gradient'} "
        f"of micro-batch {action.microbatch} from stage {need.stage}. "
        f"Place {need._replace(kind=action.kind)} first."
    )
