"""An event is one thing that the engine did: a task, or a plumbing node being made or run."""

from dataclasses import dataclass, field
from typing import Literal, Unpack

from pipeviz.schedules.actions import Action
from pipeviz.schedules.kinds import KINDS, Kind, Phase, TaskName
from pipeviz.trace.details import Details

EventKind = Literal[
    TaskName,
    "fork",
    "join",
    "copy",
    "wait",
    "checkpoint",
    "portal_blue",
    "portal_copy",
    "portal_orange",
    "release",
    "node",  # any node of a plain model
]

_LETTERS: dict[EventKind, Kind] = {rule.name: letter for letter, rule in KINDS.items()}


@dataclass(frozen=True, slots=True)
class Event:
    """One task, or one plumbing node being made (forward) or run by autograd (backward).

    `start` and `end` are seconds since the recording began, or cost units in a simulation.
    `stage` and `microbatch` are None outside a pipeline. `clock` is where the event's task starts
    on the clock axis, and `node` the index of its node in the graph.
    """

    kind: EventKind
    phase: Phase
    stage: int | None
    microbatch: int | None
    start: float
    end: float
    clock: int | None = None
    thread: str | None = None
    node: int | None = None
    details: Details = field(default_factory=Details)

    @property
    def action(self) -> Action | None:
        """The action that this event carried out; None for plumbing and outside a pipeline."""
        letter = _LETTERS.get(self.kind)
        if letter is None or self.stage is None or self.microbatch is None:
            return None
        return Action(self.stage, letter, self.microbatch)

    @property
    def busy(self) -> float:
        """The time spent on this event's own work."""
        return self.details.get("busy", self.end - self.start)

    def distance_to(self, other: "Event") -> float:
        """The time between two events. It is negative if they overlap."""
        return max(other.start - self.end, self.start - other.end)


def task_event(
    action: Action, start: float, end: float, clock: int | None = None, **details: "Unpack[Details]"
) -> Event:
    """The event that reports a task."""
    rule, (stage, _, microbatch) = action.rule, action
    return Event(rule.name, rule.phase, stage, microbatch, start, end, clock, details=details)
