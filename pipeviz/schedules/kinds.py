"""The kinds of task, one row each: what it waits for, what it costs, and what it holds."""

from dataclasses import dataclass
from typing import Literal

# Forward, recompute, full backward, input gradient, weight gradient (B = I + W), and update.
Kind = Literal["F", "R", "B", "I", "W", "U"]
TaskName = Literal[
    "forward", "recompute", "backward", "backward_input", "backward_weight", "update"
]
Phase = Literal["forward", "recompute", "backward", "update"]

PREVIOUS, OWN, NEXT = -1, 0, 1  # a stage, seen from a task's own


@dataclass(frozen=True)
class KindRule:
    """All that the simulator, the engine and the pictures know about one kind of task."""

    name: TaskName  # the kind of its event, and the role of its colour
    title: str  # what a legend calls it
    phase: Phase
    waits_for: tuple[tuple[int, Kind], ...]  # these tasks of its micro-batch, if there are such
    costs: tuple[str, ...]  # the fields of `Costs` that add up to its time
    sends_to: int = OWN  # the stage that gets its result
    takes_memory: bool = False  # its micro-batch is in flight from its start
    frees_memory: bool = False  # and no longer after its end
    changes_weights: bool = False  # it makes the next version of its stage's weights
    halves: tuple[Kind, ...] = ()  # the two kinds that together do the same work

    @property
    def clocks(self) -> int:
        """Its length on the clock axis, where each cost is 1 but an update is free."""
        return 0 if self.changes_weights else len(self.costs)

    @property
    def in_flight_change(self) -> int:
        """How many more micro-batches its rank has in flight after it: 1, 0 or -1."""
        return self.takes_memory - self.frees_memory

    @property
    def is_scheduled(self) -> bool:
        """Whether a schedule's rows hold it. Recomputes and updates are added to them later."""
        return self.phase in ("forward", "backward")

    @property
    def takes_gradient(self) -> bool:
        """Whether it begins its stage's backward pass, and hands a gradient to the stage before."""
        return self.sends_to == PREVIOUS

    @property
    def is_put_off(self) -> bool:
        """Whether it is the part of a backward pass that no other stage waits for."""
        return self.phase == "backward" and not self.takes_gradient


_ACTIVATIONS_AND_GRADIENT: tuple[tuple[int, Kind], ...] = (
    (OWN, "F"),
    (OWN, "R"),
    (NEXT, "B"),
    (NEXT, "I"),
)

KINDS: dict[Kind, KindRule] = {
    "F": KindRule(
        "forward",
        "forward",
        phase="forward",
        waits_for=((PREVIOUS, "F"),),
        costs=("forward",),
        sends_to=NEXT,
        takes_memory=True,
    ),
    "R": KindRule(
        "recompute",
        "recompute",
        phase="recompute",
        waits_for=((OWN, "F"),),
        costs=("recompute",),
    ),
    "B": KindRule(
        "backward",
        "backward",
        phase="backward",
        waits_for=_ACTIVATIONS_AND_GRADIENT,
        costs=("backward_input", "backward_weight"),
        sends_to=PREVIOUS,
        frees_memory=True,
        halves=("I", "W"),
    ),
    "I": KindRule(
        "backward_input",
        "input gradient",
        phase="backward",
        waits_for=_ACTIVATIONS_AND_GRADIENT,
        costs=("backward_input",),
        sends_to=PREVIOUS,
    ),
    "W": KindRule(
        "backward_weight",
        "weight gradient",
        phase="backward",
        waits_for=((OWN, "I"),),
        costs=("backward_weight",),
        frees_memory=True,
    ),
    # Its micro-batch is the last one whose gradient it applies.
    "U": KindRule(
        "update",
        "weight update",
        phase="update",
        waits_for=((OWN, "B"), (OWN, "W")),
        costs=("optimizer",),
        changes_weights=True,
    ),
}

SCHEDULED_KINDS = tuple(kind for kind, rule in KINDS.items() if rule.is_scheduled)
