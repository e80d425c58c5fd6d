"""The timeline of hand-made code. It has no tasks and no clocks, but its events have an order."""

from itertools import groupby

from pipeviz.trace.explanations.sentences import event_name
from pipeviz.trace.run import Run
from pipeviz.views.captions import add_remarks, page_for
from pipeviz.views.drawing.geometry import arrow, tagged
from pipeviz.views.drawing.lettering import text_width
from pipeviz.views.drawing.page import MARGIN, WIDTH
from pipeviz.views.drawing.shapes import Drawing, Ref, Text
from pipeviz.views.looks import LOOKS

_MOST_EVENTS = 300
_LEFT, _ROW, _GAP = 96, 34, 20


def sequence_drawing(run: Run) -> Drawing:
    """The events from left to right, starting a new line at each change of phase."""
    page = page_for(run, WIDTH)
    for phase, events in groupby(run.events[:_MOST_EVENTS], lambda event: event.phase):
        page.shapes.append(Text(MARGIN, page.y + _ROW / 2, phase, bold=True))
        x: float = _LEFT
        for place, event in enumerate(events):
            label, look = event_name(event, run.graph), LOOKS.get(event.kind, LOOKS["leaf"])
            width = text_width(label, 12) + 20
            if x + _GAP + width > WIDTH - MARGIN:
                x, page.y = _LEFT, page.y + _ROW
            y = page.y + _ROW / 2
            if place:
                page.shapes += arrow((x + 3, y), (x + _GAP - 3, y), "muted")
                x += _GAP
            middle = x + width / 2
            shapes = [
                look.box(middle, y, width, 24),
                Text(middle, y, label, look.text, 12, "middle"),
            ]
            page.shapes += tagged(shapes, Ref(nodes=() if event.node is None else (event.node,)))
            x += width
        page.y += _ROW
    page.y += 6
    page.note("Events in the order in which they happened; only a pipeline has tasks and clocks.")
    if len(run.events) > _MOST_EVENTS:
        page.note(f"These are the first {_MOST_EVENTS} of {len(run.events):,}: see trace.events.")
    add_remarks(page, run)
    return page.drawing()
