"""The schedule as a picture: one lane per rank, one box per task, and the bubbles between them."""

from contextlib import suppress
from math import isfinite
from typing import TYPE_CHECKING

from pipeviz.schedules.deadlock import DeadlockError
from pipeviz.trace.memory import Curve, memory_curves
from pipeviz.trace.simulation import simulate
from pipeviz.trace.trace import Trace
from pipeviz.trace.wording import format_bytes, format_time
from pipeviz.views.captions import (
    add_remarks,
    axis_for,
    axis_note,
    main_figures,
    no_tasks,
    page_for,
    run_of,
)
from pipeviz.views.charts import LABELS, RULER, memory_areas, ruler
from pipeviz.views.drawing.page import MARGIN, Key, fill_key
from pipeviz.views.drawing.picture import Picture
from pipeviz.views.drawing.shapes import Drawing, TimeScale
from pipeviz.views.drawing.theme import theme_named
from pipeviz.views.labelling import Labelling
from pipeviz.views.timeline.deadlock import Deadlock
from pipeviz.views.timeline.lanes import FOLDED_NOTE, Lanes, lane_names, width_for
from pipeviz.views.timeline.overlays import VERSION_ROW, LaneFrame, has_versions
from pipeviz.views.timeline.sequence import sequence_drawing

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Span = tuple[float, float]

_MOST_STRIPS = 16  # with more ranks, there is no room for a strip of memory above each
_NARROWEST_TASK, _WIDEST_TASK = 20, 56  # pixels, before a deadlock


def plot_timeline(
    trace: Trace | DeadlockError,
    axis: str | None = None,
    *,
    window: Span | None = None,
    theme: str = "light",
    ax: "Axes | None" = None,
    title: str | None = None,
    number_from: int = 0,
) -> Picture:
    """Draw which task ran where and when, on the "clock", "measured" or "projected" axis.

    `window=(start, end)` shows only that span, in the axis's clocks or seconds. `theme` is "light"
    or "dark". With `ax`, the timeline is drawn on that matplotlib Axes, and the returned picture
    does not display a second time. The error of a schedule that deadlocks can stand for `trace`.

    Without `axis`, a real job is drawn as measured and all else by clock. `title` replaces the
    heading, and `number_from=1` counts stages, ranks and micro-batches from 1, as the papers do.
    """
    if isinstance(trace, DeadlockError):
        trace = simulate(trace)
    axis = axis_for(run_of(trace, "plot_timeline"), axis)
    labelling = Labelling(title, number_from, [trace])
    drawing = labelling.drawing(timeline_drawing(trace, axis, window=window))
    if ax is None:
        return Picture(drawing, theme)
    if trace.run.stuck:
        raise ValueError("a deadlock is drawn only as a picture of its own; leave out ax=")
    if drawing.scale is None:
        raise ValueError("this trace has no pipeline tasks to draw on an Axes; leave out ax=")
    from pipeviz.views.timeline.on_axes import draw_on_axes  # it imports matplotlib

    draw_on_axes(
        ax, trace, axis, (drawing.scale.start, drawing.scale.end), theme_named(theme), labelling
    )
    return _AlreadyShown(drawing, theme)


class _AlreadyShown(Picture):
    def _ipython_display_(self) -> None:
        """The notebook shows the user's figure, which has this picture in it."""


def timeline_drawing(
    trace: Trace,
    axis: str = "clock",
    width: float | None = None,
    window: Span | None = None,
    stage_share: float = 1,
) -> Drawing:
    """The timeline's shapes. Without a `width`, it grows with the number of tasks.

    A micro-batch in flight on one stage counts as `stage_share`.
    """
    run, tasks = trace.run, trace.tasks(axis)
    if not tasks and not run.stuck:
        return sequence_drawing(run) if run.events else no_tasks(run)
    summary = trace.summary(axis)
    start, end = _span(window, summary.makespan, summary.axis.unit)
    deadlock = Deadlock(run) if run.stuck and end >= summary.makespan else None
    if width is None:
        shown = sum(max(start, task.start) < min(end, task.end) for task in tasks)
        is_crowded = bool(run.pairs) or has_versions(tasks)  # outlines and tags need room too
        width = width_for((1.25 if is_crowded else 1) * shown / run.ranks)
        if deadlock and _NARROWEST_TASK * shown / run.ranks > width - LABELS - deadlock.width:
            width += deadlock.width
    page = page_for(run, width, figures="" if run.stuck else main_figures(summary))

    height, gap = _lane_size(run.ranks)
    curves = memory_curves(run, tasks) if run.ranks <= _MOST_STRIPS else ()
    most = max((curve.peak for curve in curves), default=0)
    strip = 0.45 * height if most else 0
    versions = VERSION_ROW if height >= 24 and has_versions(tasks) else 0
    gap *= 2 if most else 1
    transfer = run.costs.transfer
    if deadlock or transfer:  # room for arrows
        gap = max(gap, 0.7 * height - strip)
    pitch = strip + height + versions + gap
    top = page.y + RULER
    tops = [top + strip + rank * pitch + 2 for rank in range(run.ranks)]
    right = width - MARGIN - 8
    if deadlock:  # a few tasks would be stretched over the whole page
        right = min(right - deadlock.width, LABELS + 1 + _WIDEST_TASK * len(tasks))
    scale = TimeScale(start, end, LABELS, right, top, tops[-1] + height + versions + 4)
    page.shapes += ruler(scale, summary.axis.unit) if tasks else []
    frame = LaneFrame(scale, tops, height)
    page.shapes += lane_names(run, frame)
    for curve in curves if most else ():
        y = tops[curve.rank] - 2
        page.shapes += memory_areas(curve, {"memory": curve.totals}, scale, y, strip / most)
    lanes = Lanes(run, tasks, frame, versions=bool(versions), transfer=transfer)
    stuck, stuck_keys = deadlock.overlay(frame) if deadlock else ([], [])
    page.shapes += lanes.shapes + stuck

    page.y = scale.bottom + 10
    strip_keys = [_strip_key(curves[0], most, stage_share)] if most else []
    page.legend(lanes.keys + stuck_keys + strip_keys)
    if tasks:
        page.note(axis_note(summary.axis))
    if lanes.folded:
        page.note(f"{FOLDED_NOTE} Pass window=(start, end) to see single tasks.")
    if not run.failure and not any(task.action.rule.takes_gradient for task in tasks):
        page.note("No backward pass was recorded.")
    if run.across_processes and len(trace.runs) > 1:
        with suppress(ValueError):  # no step ran to its end
            page.note(f"Over all passes, and between them: {trace.diagnose().headline}", "ink")
    add_remarks(page, run)
    return page.drawing(scale)


def _lane_size(ranks: int) -> tuple[float, float]:
    """A lane's height and the gap below it."""
    return (38, 5) if ranks <= 8 else (24, 3) if ranks <= 24 else (max(2, min(14, 720 / ranks)), 1)


def _span(window: Span | None, makespan: float, unit: str) -> Span:
    if window is None:
        return 0, makespan or 1
    try:
        start, end = map(float, window)
    except (TypeError, ValueError):
        raise ValueError(f"window must be two times, (start, end), not {window!r}") from None
    start, end = max(start, 0), min(end, makespan)
    if not isfinite(end - start) or end - start <= 1e-9 * makespan:
        raise ValueError(
            f"window={window!r} holds nothing of this run, which lasts "
            f"{format_time(makespan, unit)}: give (start, end) in {unit}"
        )
    return start, end


def _strip_key(curve: Curve, most: int, stage_share: float) -> Key:
    if curve.unit == "bytes":
        return fill_key("memory", f"memory held, up to {format_bytes(most)}")
    return fill_key("memory", f"micro-batches in flight, up to {most * stage_share:g}")
