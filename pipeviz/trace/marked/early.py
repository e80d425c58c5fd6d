"""Finds the tasks that ran before what they need. Our engine cannot do that, but another can."""

from collections.abc import Iterator
from dataclasses import replace

from pipeviz.schedules.actions import Action, prerequisites
from pipeviz.trace.details import Details
from pipeviz.trace.events import Event
from pipeviz.trace.run import Run

_ROUNDING = 1e-9  # seconds: times that were shifted to meet may miss by this much


def with_early_tasks_noted(run: Run) -> Run:
    """The run with `early` and `early_for` in the details of each task that came too soon."""
    first = {action: event for event in reversed(run.events) if (action := event.action)}
    stages = {action.stage for action in first}

    def noted(event: Event) -> Event:
        details = event.details.copy()
        details.pop("early", None)
        details.pop("early_for", None)
        # Autograd runs a node only when its gradient is there, so it is never early.
        if (action := event.action) and not details.get("inferred"):
            faults = [*_too_soon(event, action, first)]
            if not run.truncated:
                faults += _missing(action, first, stages)
            if faults:  # an overlap may be harmless, so any other fault comes first
                details.update(min(faults, key=lambda fault: fault["early"] == "during"))
        return event if details == event.details else replace(event, details=details)

    return replace(run, events=tuple(map(noted, run.events)))


def _too_soon(event: Event, action: Action, first: dict[Action, Event]) -> Iterator[Details]:
    for need in prerequisites(action, first):
        needed = first[need]
        if event.start < needed.end - _ROUNDING and not _are_nested(event, needed):
            is_all_before = event.end <= needed.start
            yield {"early": "before" if is_all_before else "during", "early_for": str(need)}


def _are_nested(one: Event, other: Event) -> bool:
    """Whether one task called the other, as a backward calls its recompute."""
    overlap = one.start < other.end and other.start < one.end
    is_own_recompute = other.kind == "recompute"  # on a GPU, autograd has threads of its own
    return overlap and (one.thread == other.thread or is_own_recompute)


def _missing(action: Action, first: dict[Action, Event], stages: set[int]) -> list[Details]:
    """What a task cannot do without, and is not in the record although its stage is."""
    stage, kind, microbatch = action
    wanted: list[list[Action]] = []  # one of each list will do
    offset, first_need = action.rule.waits_for[0]
    if stage + offset in stages and not action.rule.changes_weights:
        wanted.append([Action(stage + offset, first_need, microbatch)])
    if action.rule.takes_gradient and Action(stage + 1, "F", microbatch) in first:
        wanted.append([Action(stage + 1, each, microbatch) for each in (kind, "B", "I")])
    return [
        {"early": "without", "early_for": str(choices[0])}
        for choices in wanted
        if not any(choice in first for choice in choices)
    ]
