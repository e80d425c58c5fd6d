"""Finds in a trace where each skip tensor went, who held it, and how its gradient came back."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, repeat
from typing import NamedTuple

from pipeviz.schedules.actions import Action
from pipeviz.trace.axes import Task
from pipeviz.trace.events import Event
from pipeviz.trace.memory import holding_spans
from pipeviz.trace.run import Holding, Moment, Run


class Hop(NamedTuple):
    """A tensor or its gradient passes from the end of one task to the start of another."""

    sender: Task
    receiver: Task


@dataclass
class Journey:
    """One skip tensor of one micro-batch. Without a `portal`, it was copied from stage to stage.

    `stages` are those that it visited, `lives` what its portal had left after blue and after
    orange, and `stays` the (stage, start, end) for which a stage kept one of its `storages` alive.
    Namespaces let skips share a name: `occurrence` numbers those that share their stages too.
    """

    skip: str
    microbatch: int
    stages: tuple[int, ...]
    portal: int | None = None
    lives: tuple[int, ...] = ()
    bytes: int | None = None
    occurrence: int = 0
    storages: set[int] = field(default_factory=set)
    tasks: list[Task] = field(default_factory=list)
    forward: list[Hop] = field(default_factory=list)
    backward: list[Hop] = field(default_factory=list)
    stays: list[tuple[int, float, float]] = field(default_factory=list)


def events_by_portal(run: Run) -> dict[int, list[Event]]:
    """Each portal's events, in order."""
    found = defaultdict(list)
    for event in run.events:
        if "portal" in event.details:
            found[event.details["portal"]].append(event)
    return found


def journeys_of(run: Run, tasks: Sequence[Task]) -> list[Journey]:
    """The skips that crossed from one stage to another, in the order in which they left."""
    tasks_at = defaultdict(list)
    for task in tasks:
        tasks_at[task.action.stage, task.action.microbatch].append(task)
    named, stays = defaultdict(list), defaultdict(list)
    for held in run.holdings:
        named[held.label, held.microbatch].append(held)
    for start, end, held in holding_spans(run, tasks):
        stays[held.storage].append((held.stage, start, end))

    def hops(microbatch: int, stages: Sequence[int], kinds: str) -> list[Hop]:
        visited = [
            next((task for task in tasks_at[stage, microbatch] if task.action.kind in kinds), None)
            for stage in stages
        ]
        return [Hop(sender, to) for sender, to in pairwise(visited) if sender and to]

    journeys = []
    seen: Counter[tuple[str, int, tuple[int, ...]]] = Counter()
    for journey, has_gradient in (*_through_portals(run), *_carried(run)):
        microbatch, stages = journey.microbatch, journey.stages
        journey.tasks = [task for stage in stages for task in tasks_at[stage, microbatch]]
        journey.forward = hops(microbatch, stages, "F")
        journey.backward = hops(microbatch, stages[::-1], "BI") if has_gradient else []
        journey.occurrence = seen[journey.skip, microbatch, stages]
        seen[journey.skip, microbatch, stages] += 1
        if journey.portal is not None:
            journey.storages = _storages(journey, named[f"skip {journey.skip}", microbatch])
        held_by = [stay for storage in journey.storages for stay in stays[storage]]
        journey.stays = _merged([stay for stay in held_by if stay[0] in stages])
        journeys += [journey] if journey.forward else []
    return journeys


def _storages(journey: Journey, named: list[Holding]) -> set[int]:
    """Which of the holdings under a skip's name are this tensor, before and after its copy."""
    source, destination = journey.stages
    popped = Moment(Action(destination, "F", journey.microbatch), "start")
    sent = [held for held in named if held.stage == source and held.until == popped]
    if journey.occurrence >= len(sent):
        return set()
    own = sent[journey.occurrence]
    arrived = [held for held in named if held.since == popped]
    if any(held.storage == own.storage for held in arrived):  # both stages are on one device
        return {own.storage}
    return {own.storage} | {held.storage for held in arrived if held.bytes == journey.bytes}


def _through_portals(run: Run) -> Iterator[tuple[Journey, bool]]:
    for number, events in events_by_portal(run).items():
        first = {(event.kind, event.phase): event for event in reversed(events)}
        blue = first.get(("portal_blue", "forward"))
        orange = first.get(("portal_orange", "forward"))
        if not blue or not orange or blue.stage is None or blue.microbatch is None:
            continue
        if orange.stage is not None and blue.stage < orange.stage:
            journey = Journey(
                blue.details.get("skip") or "unnamed",
                blue.microbatch,
                (blue.stage, orange.stage),
                portal=number,
                lives=(blue.details.get("lives", 1), orange.details.get("lives", 0)),
                bytes=blue.details.get("bytes"),
            )
            yield journey, ("portal_orange", "backward") in first


def _carried(run: Run) -> Iterator[tuple[Journey, bool]]:
    """Without portals, a skip goes on in the next copy that has one of its name and destination."""
    held_at = defaultdict(list)
    for held in run.holdings:
        if held.kind == "skips" and held.since:
            held_at[held.label, held.since].append(held)
    copies = [event for event in run.events if event.details.get("carried")]
    returned = {(event.stage, event.microbatch) for event in copies if event.phase == "backward"}

    journeys: list[Journey] = []
    arrived: dict[tuple[int, int, str, int | None], list[Journey]] = defaultdict(list)
    for copy in copies:
        stage, microbatch, names = copy.stage, copy.microbatch, copy.details["carried"]
        if copy.phase != "forward" or not stage or microbatch is None:
            continue
        sent = Moment(Action(stage - 1, "F", microbatch), "end")
        taken = Moment(Action(stage, "F", microbatch), "start")
        for name, goal in zip(names, copy.details.get("carried_to") or repeat(None), strict=False):
            if waiting := arrived[stage - 1, microbatch, name, goal]:
                journey = waiting.pop(0)
            else:
                journeys.append(journey := Journey(name, microbatch, (stage - 1,)))
            journey.stages += (stage,)
            arrived[stage, microbatch, name, goal].append(journey)
            for moment in (sent, taken):  # both list their skips in the copy's order
                if holdings := held_at[f"skip {name}", moment]:
                    held = holdings.pop(0)
                    journey.storages.add(held.storage)
                    journey.bytes = held.bytes
    return ((each, (each.stages[-1], each.microbatch) in returned) for each in journeys)


def _merged(stays: list[tuple[int, float, float]]) -> list[tuple[int, float, float]]:
    merged: list[tuple[int, float, float]] = []
    for stage, start, end in sorted(stays):
        if merged and merged[-1][0] == stage and start <= merged[-1][2]:
            merged[-1] = stage, merged[-1][1], max(end, merged[-1][2])
        else:
            merged.append((stage, start, end))
    return merged
