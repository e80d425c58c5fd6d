"""Freezes a drawing at one moment of its run, for slides and animations."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from pipeviz.schedules.actions import Action
from pipeviz.trace.axes import Task
from pipeviz.views.drawing.shapes import Box, Drawing, Path, Ref, Shape, Text
from pipeviz.views.drawing.theme import FADED


def timeline_at(timeline: Drawing, tasks: Sequence[Task], time: float) -> Drawing:
    """The timeline with later tasks faded, running ones outlined, and a line at `time`."""
    running = {str(task.action) for task in tasks if task.start <= time < task.end}
    shapes = [
        replace(shape, stroke="ink", weight=2.5)
        if isinstance(shape, Box) and shape.ref and shape.ref.body and shape.ref.task in running
        else shape
        for shape in _future_faded(timeline, tasks, time)
    ]
    scale = timeline.scale
    assert scale
    ends = (scale.x(time), scale.top - 3), (scale.x(time), scale.bottom + 3)
    above_the_grid = next((at for at, shape in enumerate(shapes) if shape.ref), len(shapes))
    shapes.insert(above_the_grid, Path(ends, "ink", weight=1.5))
    return replace(timeline, shapes=tuple(shapes))


def graph_at(graph: Drawing, tasks: Sequence[Task], time: float) -> Drawing:
    """The "tasks" graph as in the explorer: violet where the gradient is, pale where it has been.

    A graph has only forward tasks, so the box "F2" shows B2 while that runs, and takes its name.
    """

    def box_of(action: Action) -> str:
        return str(action._replace(kind="F"))

    running = {box_of(task.action): task.action for task in tasks if task.start <= time < task.end}
    fills = {
        box_of(task.action): "backward" if time < task.end else "backward_weight"
        for task in tasks
        if task.action.rule.takes_gradient and task.start <= time
    }
    shapes = []
    for shape in _future_faded(graph, tasks, time):
        ref = shape.ref or Ref()
        action, fill = running.get(ref.task or ""), fills.get(ref.task or "")
        gradient_has_passed = ref.edge in ("data", "handoff") and fill and ref.source in fills
        if isinstance(shape, Box) and ref.body:
            if action:
                outline = "backward" if action.rule.phase == "backward" else "ink"
                shape = replace(shape, stroke=outline, weight=4)
            if fill:
                shape = replace(shape, fill=fill, stroke="backward")
        elif isinstance(shape, Text) and ref.role in ("name", "clock"):
            if action and action.kind != "F":
                if ref.role == "clock":  # it is the forward's
                    continue
                shape = replace(shape, text=f"{action.kind}{action.microbatch}")
            if fill:
                shape = replace(shape, fill=f"on_{fill}")
        elif isinstance(shape, Path) and shape.stroke and gradient_has_passed:
            shape = replace(shape, stroke="backward")
        shapes.append(shape)
    return replace(graph, shapes=tuple(shapes))


def _future_faded(drawing: Drawing, tasks: Sequence[Task], time: float) -> Iterator[Shape]:
    future = {str(task.action) for task in tasks}
    future -= {str(task.action) for task in tasks if task.start <= time}
    for shape in drawing.shapes:
        if not shape.ref or shape.ref.task not in future:
            yield shape
        elif isinstance(shape, Text) and shape.fill.startswith("on_"):
            yield replace(shape, fill="muted", opacity=0.7)  # white would vanish on a faded box
        else:
            yield replace(shape, opacity=shape.opacity * FADED)
