"""The drawings in a scene: the layouts of the static pictures, as SVG in the page's colours."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from pipeviz.trace.trace import Trace
from pipeviz.trace.wording import counted
from pipeviz.views.diagnosis import diagnosis_drawing
from pipeviz.views.drawing.shapes import Drawing
from pipeviz.views.drawing.svg import to_svg
from pipeviz.views.drawing.theme import CSS_VARIABLES
from pipeviz.views.graph import graph_drawing
from pipeviz.views.labelling import Labelling
from pipeviz.views.memory import memory_drawing
from pipeviz.views.portals import portals_drawing
from pipeviz.views.timeline import timeline_drawing

# An "svg", or a "notice" that says why there is none.
Diagram = dict[str, Any]

_WIDTH = 640  # a little more than the card has in a notebook's column
# Every cell that ends in a trace pays for these, and a browser restyles them on every frame.
_MAX_CELLS = {"tasks": 1024, "plumbing": 256}
_DIAGNOSIS_WIDTHS = {"wide": _WIDTH, "phone": 380}
_MAX_DIAGNOSED = 512  # stages × micro-batches; its advice replays every named schedule


def _diagram(draw: Callable[[], Drawing], labelling: Labelling) -> Diagram:
    try:
        drawing = draw()
    except ValueError as error:  # a layout's way of saying that it would be unreadable
        return {"notice": f"Not drawn: {error}"}
    # The explorer has the title, and its page has the colours.
    return {"svg": to_svg(labelling.renumbered(drawing), CSS_VARIABLES), "scale": drawing.scale}


def time_diagrams(trace: Trace, axis: str, labelling: Labelling) -> dict[str, Diagram]:
    """Memory, and portals if there are any, on one axis; or else where a schedule sticks."""
    if trace.run.stuck:  # what never ran has no times, so it has no place under the cursor
        draw = partial(timeline_drawing, trace, axis)
        return {"deadlock": _diagram(draw, labelling) | {"scale": None}}
    if not trace.tasks(axis) and trace.run.source != "model":
        return {}
    layouts: dict[str, Callable[..., Drawing]] = {"memory": memory_drawing}
    if any(event.kind == "portal_blue" for event in trace.run.events):
        layouts["portals"] = portals_drawing
    return {
        name: _diagram(partial(layout, trace, axis, width=_WIDTH, heading=False), labelling)
        for name, layout in layouts.items()
    }


def diagnosis_diagrams(trace: Trace, labelling: Labelling) -> dict[str, Diagram] | None:
    """Where a step's time goes, at two widths; None if no pipeline ran to its end."""
    if all(run.failure or not run.stages for run in trace.runs):
        return None
    cells = [len(run.stages) * run.microbatches for run in trace.runs]
    if max(cells) > _MAX_DIAGNOSED or sum(cells) > 32 * _MAX_DIAGNOSED:
        notice = "A trace of this size takes a while to diagnose: call trace.diagnose()."
        return {name: {"notice": notice} for name in _DIAGNOSIS_WIDTHS}
    diagnose = cache(trace.diagnose)
    return {
        name: _diagram(partial(lambda room: diagnosis_drawing(diagnose(), room), width), labelling)
        for name, width in _DIAGNOSIS_WIDTHS.items()
    }


def graph_diagrams(trace: Trace, labelling: Labelling) -> dict[str, Diagram]:
    """The whole graph in each detail that suits it."""
    run = trace.run
    if not run.graph.nodes:
        return {}
    if not trace.tasks():
        has_plumbing = any(node.kind not in ("op", "leaf") for node in run.graph.nodes)
        draw = partial(graph_drawing, trace, "plumbing", heading=False)
        is_handmade = has_plumbing and run.source != "model"
        return {"plumbing": _diagram(draw, labelling)} if is_handmade else {}
    diagrams, numbers = {}, sorted({task.action.microbatch for task in trace.tasks()})
    for detail, limit in _MAX_CELLS.items():
        fitting = max(limit // len(run.stages), 1)
        shown = None if fitting >= len(numbers) else numbers[:fitting]
        draw = partial(graph_drawing, trace, detail, microbatch=shown, heading=False, narrow=True)
        diagram = _diagram(draw, labelling)
        if shown:
            diagram["caption"] = (
                f"The first {fitting} of {counted(len(numbers), 'micro-batch')}. For others: "
                f"pv.plot_graph(trace, {detail!r}, microbatch=range(...))."
            )
        diagrams[detail] = diagram
    return diagrams
