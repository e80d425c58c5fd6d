"""One row of the portal picture: a skip's journey over time, or a hand-made portal's steps."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from pipeviz.trace.axes import Task
from pipeviz.trace.events import Event
from pipeviz.trace.explanations.sentences import lives_left
from pipeviz.views.drawing.geometry import disc, flowing, tagged
from pipeviz.views.drawing.lettering import text_width
from pipeviz.views.drawing.page import MARGIN, Page
from pipeviz.views.drawing.shapes import Box, Point, Ref, Shape, Text, TimeScale
from pipeviz.views.drawing.theme import TASK_ROLES
from pipeviz.views.looks import line
from pipeviz.views.portals.journeys import Hop, Journey

_LANE, _GAP, _BOX, _DISC, _STEP = 22, 24, 16, 7.5, 104


def lives_disc(colour: str, x: float, y: float, lives: int | None) -> list[Shape]:
    """A blue ring or an orange disc, with the number of lives that are left."""
    blue = colour == "blue"
    shapes: list[Shape] = [disc(x, y, _DISC, "background" if blue else colour, colour, weight=2)]
    if lives is not None:
        text = str(lives) if lives < 10 else "+"
        shapes.append(Text(x, y, text, "ink" if blue else "on_orange", 10, "middle", bold=True))
    return shapes


def add_journey(page: Page, journey: Journey, scale: TimeScale) -> None:
    """A lane for each stage that the tensor visits, with that micro-batch's tasks in it."""
    lanes = {
        stage: page.y + _LANE / 2 + place * (_LANE + _GAP)
        for place, stage in enumerate(journey.stages)
    }
    top, bottom = page.y, max(lanes.values()) + _LANE / 2
    middle = (top + bottom) / 2
    page.shapes += [
        Text(MARGIN, middle - 7, "micro-", "muted", 11),
        Text(MARGIN, middle + 7, f"batch {journey.microbatch}", "muted", 11),
        *(Text(scale.left - 8, y, f"stage {j}", size=11, anchor="end") for j, y in lanes.items()),
    ]
    for stage, start, end in journey.stays:
        left, width, y = scale.x(start), scale.x(end) - scale.x(start), lanes[stage] - _LANE / 2
        ref = Ref(f"{stage}F{journey.microbatch}", portal=journey.portal)
        page.shapes.append(Box(left, y, width, _LANE, "held", radius=3, ref=ref))
    for task in journey.tasks:
        page.shapes += _task(task, journey.portal, scale, lanes[task.action.stage])
    _add_hops(page, journey, scale, lanes)
    page.y = bottom


def _task(task: Task, portal: int | None, scale: TimeScale, y: float) -> Iterator[Shape]:
    name, (_, kind, microbatch) = str(task.action), task.action
    left, width = scale.x(task.start), max(1, scale.x(task.end) - scale.x(task.start))
    fill, ref = TASK_ROLES[kind], Ref(name, portal=portal, body=True)
    yield Box(left, y - _BOX / 2, width, _BOX, fill, "background", 3, 0.5, ref=ref, tip=name)
    for label in (f"{kind}{microbatch}", kind):
        if text_width(label, 10, bold=True) + 3 <= width:
            yield Text(left + width / 2, y, label, f"on_{fill}", 10, "middle", True, ref=Ref(name))
            return


def _add_hops(page: Page, journey: Journey, scale: TimeScale, lanes: dict[int, float]) -> None:
    for hop in journey.forward:
        start, end = _ends(hop, scale, lanes)
        if journey.portal is None:
            _add(page, journey, hop, line("data", flowing([start, end])))
            continue
        # The discs hang outside the boxes, and apart even if one task ends as the next starts.
        start, end = (start[0] - 9, start[1] + 7), (end[0] + 9, end[1] - 7)
        _add(page, journey, hop, line("portal", (start, start, end, end)))
        at_the_sender = Hop(hop.sender, hop.sender)
        _add(page, journey, at_the_sender, lives_disc("blue", *start, journey.lives[0]))
        _add(page, journey, hop, lives_disc("orange", *end, journey.lives[1]))
    for hop in journey.backward:
        start, end = _ends(hop, scale, lanes)
        waypoints = [(start[0] - 3, start[1]), (end[0] + 3, end[1] + 6), (end[0] + 3, end[1])]
        _add(page, journey, hop, line("gradient", flowing(waypoints)))


def _ends(hop: Hop, scale: TimeScale, lanes: dict[int, float]) -> tuple[Point, Point]:
    sender, receiver = lanes[hop.sender.action.stage], lanes[hop.receiver.action.stage]
    edge = _BOX / 2 if receiver > sender else -_BOX / 2
    return (scale.x(hop.sender.end), sender + edge), (scale.x(hop.receiver.start), receiver - edge)


def _add(page: Page, journey: Journey, hop: Hop, shapes: list[Shape]) -> None:
    sender, receiver = str(hop.sender.action), str(hop.receiver.action)
    ref = Ref(receiver, sender if sender != receiver else None, portal=journey.portal)
    page.shapes += tagged(shapes, ref)


def add_steps(page: Page, number: int, events: Sequence[Event]) -> None:
    """A portal that no pipeline drives has no clock: its events simply follow each other."""
    per_line = int((page.width - 2 * MARGIN) // _STEP)
    for first in range(0, len(events), per_line):
        y = page.y + 14
        steps = [
            (MARGIN + _STEP * (place + 0.5), event)
            for place, event in enumerate(events[first : first + per_line])
        ]
        shapes: list[Shape] = []
        for (x0, before), (x1, after) in pairwise(steps):
            start, end = (x0 + _DISC + 3, y), (x1 - _DISC - 3, y)
            emptied = before.phase != "backward" and before.details.get("lives") == 0
            if before.phase == after.phase and not emptied:
                kind = "gradient" if after.phase == "backward" else "portal"
                shapes += line(kind, (start, start, end, end))
        for x, event in steps:
            name, lives = event.kind.removeprefix("portal_"), event.details.get("lives")
            if name == "copy":
                shapes.append(disc(x, y, _DISC - 2, "panel", "blue"))
            else:
                shapes += lives_disc(name, x, y, None if event.phase == "backward" else lives)
            shapes.append(Text(x, y + 21, name, size=11, anchor="middle", bold=True))
            shapes.append(Text(x, y + 35, _what_happens(event), "muted", 11, "middle"))
        page.shapes += tagged(shapes, Ref(portal=number))
        page.y += 62


def _what_happens(event: Event) -> str:
    if event.phase == "backward":
        verbs = {"portal_orange": "goes in", "portal_blue": "comes out"}
        return f"gradient {verbs.get(event.kind, 'moves')}"
    if event.kind == "portal_copy":
        return "tensor moves"
    lives = event.details.get("lives")
    return lives_left(lives) if lives else "lets go of it" if lives == 0 else "holds it"
