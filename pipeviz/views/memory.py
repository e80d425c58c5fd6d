"""What each rank holds over time, split by why it holds it, and what makes up its peak."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from math import isfinite
from numbers import Real

from pipeviz.trace.explanations.sentences import moment
from pipeviz.trace.memory import Curve, memory_curves
from pipeviz.trace.run import Holding, Run
from pipeviz.trace.saved_memory import SavedMemory
from pipeviz.trace.trace import Trace
from pipeviz.trace.versions import versions_kept
from pipeviz.trace.wording import counted, format_bytes
from pipeviz.views.captions import (
    add_remarks,
    axis_for,
    axis_note,
    no_tasks,
    numbered,
    page_for,
    run_of,
)
from pipeviz.views.charts import LABELS, RULER, memory_areas, ruler, step_areas
from pipeviz.views.drawing.geometry import disc
from pipeviz.views.drawing.lettering import shortened, shortened_name, text_width
from pipeviz.views.drawing.page import MARGIN, WIDTH, Key, fill_key
from pipeviz.views.drawing.picture import Picture
from pipeviz.views.drawing.shapes import Box, Drawing, Path, Shape, Text, TimeScale
from pipeviz.views.labelling import Labelling
from pipeviz.views.timeline.lanes import Lanes, lane_names
from pipeviz.views.timeline.overlays import LaneFrame

_NAMES = {
    "checkpoint_inputs": "checkpoint inputs",
    "activations": "saved activations",
    "skips": "skips and their gradients",
    "in_transit": "in transit",
    "in_flight": "micro-batches in flight",
}
_LINE = 14


def plot_memory(
    trace: Trace,
    axis: str | None = None,
    *,
    theme: str = "light",
    up_to: float = 0,
    title: str | None = None,
    number_from: int = 0,
) -> Picture:
    """Draw the bytes that each rank holds over time, and name what it holds at its peak.

    A trace without bytes, such as a plain simulation, shows micro-batches in flight instead. The
    scale ends at the peak, or at `up_to` if that is more, so that two pictures can share one.
    """
    axis = axis_for(run_of(trace, "plot_memory"), axis)
    if not (isinstance(up_to, Real) and isfinite(up_to)):
        raise ValueError(f"up_to must be a number of bytes or of micro-batches, not {up_to!r}")
    drawing = memory_drawing(trace, axis, up_to=up_to)
    return Picture(Labelling(title, number_from, [trace]).drawing(drawing), theme)


def memory_drawing(
    trace: Trace, axis: str = "clock", width: float = WIDTH, heading: bool = True, up_to: float = 0
) -> Drawing:
    """The memory picture's shapes: one panel per rank, all on one scale."""
    run, tasks = trace.run, trace.tasks(axis)
    if not tasks:
        return _plain_model(run, width, heading, up_to) if run.source == "model" else no_tasks(run)
    summary, curves = trace.summary(axis), memory_curves(run, tasks)
    in_bytes, unit = curves[0].unit == "bytes", summary.axis.unit
    highest = max(curves, key=lambda curve: curve.peak)
    page = page_for(run, width, "Memory", f"peak {_amount(highest)}", heading)

    height, lane, gap = _heights(run.ranks, in_bytes)
    top = page.y + RULER
    floors = [top + 6 + height + rank * (height + lane + gap) for rank in range(run.ranks)]
    beside = min(296, 0.42 * page.width) if in_bytes else 150
    left, right = (LABELS + 26 if in_bytes else LABELS), page.width - MARGIN - beside
    scale = TimeScale(0, summary.makespan or 1, left, right, top, floors[-1] + lane + 4)
    per_unit = height / (max(highest.peak, up_to) or 1)
    page.shapes += ruler(scale, unit)
    page.shapes += lane_names(run, LaneFrame(scale, [floor - height for floor in floors], height))
    weights = [_weights_kept(run, kept) for kept in versions_kept(run, tasks)]
    for curve, floor, kept in zip(curves, floors, weights, strict=True):
        layers = {_fill(kind): levels for kind, levels in curve.levels.items() if any(levels)}
        page.shapes += memory_areas(curve, layers, scale, floor, per_unit)
        page.shapes.append(Path(((left, floor), (right, floor)), "muted", weight=0.7))
        if in_bytes:
            page.shapes += _parameter_bar(curve, floor, per_unit, height)
        if in_bytes and lane >= _LINE:
            size = format_bytes(curve.parameters)
            page.shapes.append(Text(LABELS + 14, floor + 10, f"params {size}", "muted", 10, "end"))
        if height >= _LINE - 2:
            when = moment(curve.peak_time, unit)
            x, y = scale.x(curve.peak_time), floor - curve.peak * per_unit
            page.shapes += [_peak_dot(x, y)] if curve.peak else []
            page.shapes += _at_peak(
                curve, when, kept, right + 16, floor - height, beside - 16, height + lane
            )

    kinds = [kind for kind in _NAMES if any(any(c.levels.get(kind, ())) for c in curves)]
    keys = [fill_key(_fill(kind), _NAMES[kind]) for kind in kinds]
    if in_bytes:
        keys.append(fill_key("parameters", "parameters"))
    keys.append(Key([_peak_dot(0, 0)], "peak"))
    if lane:
        lanes = Lanes(
            run, tasks, LaneFrame(scale, [floor + 3 for floor in floors], lane), plain=True
        )
        page.shapes += lanes.shapes
        keys += lanes.keys
    page.y = scale.bottom + 12
    page.legend(keys)
    if in_bytes:
        page.note("Each storage counts once on a rank. Peaks leave out parameters.")
    else:
        page.note("This trace has no bytes. A micro-batch is in flight from its F to its B or W.")
    if in_bytes and any(weights):
        page.note("Parameters count every copy and every version that a rank keeps.")
    page.note(f"All ranks share one scale. {axis_note(summary.axis)}")
    add_remarks(page, run)
    return page.drawing(scale)


def _plain_model(run: Run, width: float, heading: bool, up_to: float) -> Drawing:
    """What autograd has saved at each step: it grows in forward, and shrinks in backward."""
    held = SavedMemory(run).held
    peak = max(held)
    page = page_for(run, width, "Saved for backward", f"peak {format_bytes(peak)}", heading)
    top = page.y + RULER
    scale = TimeScale(0, len(held), LABELS, width - MARGIN, top, top + 220)
    per_byte, edges = 208 / (max(peak, up_to) or 1), list(map(scale.x, range(len(held) + 1)))
    page.shapes += ruler(scale, "steps")
    page.shapes += step_areas(edges, scale.bottom, {"activations": [per_byte * it for it in held]})
    for size in {0, max(peak, up_to)}:
        y = scale.bottom - per_byte * size
        page.shapes.append(Text(LABELS - 8, y, format_bytes(size), "muted", 11, "end"))
    for phase, group in groupby(range(1, len(held)), lambda step: run.events[step - 1].phase):
        steps = list(group)
        left, right = edges[steps[0]], edges[steps[-1] + 1]
        page.shapes.append(Box(left, scale.bottom + 4, right - left, 8, phase))
    page.y = scale.bottom + 22
    phases = [fill_key(phase, phase) for phase in ("forward", "backward")]
    page.legend([fill_key("activations", "saved for backward"), *phases])
    page.note("One step makes or runs one node. The model’s own weights and buffers do not count.")
    add_remarks(page, run)
    return page.drawing(scale)


def _heights(ranks: int, in_bytes: bool) -> tuple[float, float, float]:
    """The height of a curve, of the tasks below it, and of the gap to the next rank."""
    if ranks <= 8:
        return (78 if in_bytes else 52) if ranks <= 4 else 48, 14, 20
    return (28, 6, 10) if ranks <= 24 else (max(3, min(12, 800 / ranks)), 0, 2)


def _amount(curve: Curve) -> str:
    return format_bytes(curve.peak) if curve.unit == "bytes" else counted(curve.peak, "micro-batch")


def _weights_kept(run: Run, versions: dict[int, int]) -> str:
    """A few words on a rank's weights, where it holds more than its share of one model."""
    if (most := max(versions.values())) > 1:
        return f"{most} weight versions"
    return f"weights of {counted(len(versions), 'stage')}" if run.replicas > 1 else ""


def _fill(kind: str) -> str:
    return "activations" if kind == "in_flight" else kind


def _peak_dot(x: float, y: float) -> Shape:
    return disc(x, y, 4, "ink", "background", weight=1.2)


def _parameter_bar(curve: Curve, floor: float, per_unit: float, room: float) -> Iterator[Shape]:
    """The parameters on the curves' scale; a bar that is too tall for it is drawn broken."""
    height, tip = min(room, curve.parameters * per_unit), format_bytes(curve.parameters)
    yield Box(LABELS, floor - height, 14, height, "parameters", tip=f"parameters: {tip}")
    if curve.parameters * per_unit > room:
        y = floor - 0.75 * room
        yield Path(((LABELS - 1, y + 2), (LABELS + 15, y - 2)), "background", weight=room / 20)


def _at_peak(
    curve: Curve, when: str, weights: str, x: float, top: float, width: float, height: float
) -> Iterator[Shape]:
    """The peak in words, with as many lines on its parts as there is room for."""
    lines: list[tuple[str | None, str]]
    if curve.unit == "bytes":
        lines = [(None, f"{_amount(curve)} at {when}"), *_parts(curve.held_at_peak, width)]
        lines[1:1] = [("parameters", weights)] * bool(weights)
    else:
        lines = [(None, _amount(curve)), (None, f"at {when}"), *[(None, weights)] * bool(weights)]
    for row, (fill, text) in enumerate(lines[: max(1, int((height + 12) / _LINE))]):
        y, indent = top + 6 + row * _LINE, 14 * bool(fill)
        if fill:
            yield Box(x, y - 4.5, 9, 9, fill, "memory", weight=0.6)
        shown = shortened(text, width - indent, 11, bold=not row)
        yield Text(x + indent, y, shown, size=11, bold=not row, tip=text)


def _skips_name(skips: Sequence[Holding]) -> str:
    gradients = sum(each.label.startswith("gradient") for each in skips)
    if 0 < gradients < len(skips):
        return "skips and gradients"
    return "skip gradients" if gradients else "skips"


def _parts(held: Sequence[Holding], width: float) -> Iterator[tuple[str | None, str]]:
    """A line per kind, the largest first, and then the layer that saved the most."""
    sizes: Counter[str] = Counter()
    layers: Counter[str] = Counter()
    owners: dict[str, set[int]] = defaultdict(set)
    for holding in held:
        sizes[holding.kind] += holding.bytes
        if holding.microbatch is not None:
            owners[holding.kind].add(holding.microbatch)
        if holding.kind == "activations":
            layers[holding.label] += holding.bytes
    names = _NAMES | {"skips": _skips_name([each for each in held if each.kind == "skips"])}
    for kind, size in sizes.most_common():
        whose = numbered("micro-batch", sorted(owners[kind])) if owners[kind] else ""
        yield kind, ", ".join(filter(None, [f"{format_bytes(size)} {names[kind]}", whose]))
    for label, size in layers.most_common(1):
        line = f"most activations: {label}, {format_bytes(size)}"
        if text_width(line, 11) > width:  # the layer's class goes first, and then its parents
            room = width - text_width(f"most activations: , {format_bytes(size)}", 11)
            line = line.replace(label, shortened_name(label.split(" ")[0], room, 11), 1)
        yield None, line
