"""What charts share: round numbers for an axis, the ruler of time, and areas that go in steps."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count, pairwise
from math import ceil, floor, log10

from pipeviz.trace.memory import Curve
from pipeviz.trace.wording import time_scale
from pipeviz.views.drawing.lettering import text_width
from pipeviz.views.drawing.page import MARGIN
from pipeviz.views.drawing.shapes import Path, Point, Shape, Text, TimeScale

RULER = 22  # its height, above the scale's top
LABELS = 84  # where a scale begins, after the names of its rows
_NARROWEST_STEP = 3  # pixels


def ticks(low: float, high: float, length: float, whole: bool) -> list[tuple[float, str]]:
    """Round numbers with their labels, as many as fit on an axis that is `length` pixels long."""
    per_unit, gap = length / (high - low), 14 if whole else 36
    finest = floor(log10(gap / per_unit))
    for power in count(max(finest, 0) if whole else finest):
        digits = max(0, -power)
        needed = text_width(f"{high:,.{digits}f}", 11) + gap
        if fitting := [each for each in (1, 2, 5) if each * 10.0**power * per_unit >= needed]:
            step = fitting[0] * 10.0**power
            break
    multiples = range(ceil(low / step - 1e-9), floor(high / step + 1e-9) + 1)
    return [(each * step, f"{each * step:,.{digits}f}") for each in multiples]


def ruler(scale: TimeScale, unit: str) -> list[Shape]:
    """The unit and the numbers above a scale, and a faint line down from each number."""
    factor, name = time_scale(scale.end, unit) if unit == "seconds" else (1, unit.removesuffix("s"))
    whole = unit != "seconds" and scale.end - scale.start >= 2
    y = scale.top - RULER / 2
    shapes: list[Shape] = [Text(MARGIN, y, name, "muted", 11)]
    length = scale.right - scale.left
    for value, label in ticks(scale.start * factor, scale.end * factor, length, whole):
        x = scale.x(value / factor)
        shapes.append(Path(((x, scale.top - 2), (x, scale.bottom)), "grid"))
        shapes.append(Text(x, y, label, "muted", 11, "middle"))
    return shapes


def memory_areas(
    curve: Curve, layers: Mapping[str, Sequence[float]], scale: TimeScale, y: float, per_unit: float
) -> Iterator[Path]:
    """Some of a curve's levels, by their fill. Of steps too narrow to see, the highest shows."""
    lefts: list[float] = []
    shown: list[int] = []
    edges = [*map(scale.x, curve.times), scale.right]
    for step, (left, right) in enumerate(pairwise(edges)):
        if right <= left:
            continue
        if lefts and right - lefts[-1] < _NARROWEST_STEP:
            shown[-1] = max(shown[-1], step, key=curve.totals.__getitem__)
        else:
            lefts.append(left)
            shown.append(step)
    heights = {fill: [levels[at] * per_unit for at in shown] for fill, levels in layers.items()}
    return step_areas([*lefts, scale.right], y, heights)


def step_areas(
    edges: Sequence[float], y: float, heights: Mapping[str, Sequence[float]]
) -> Iterator[Path]:
    """An area for each fill, stacked upwards from `y`. Step k lies between edges k and k + 1."""
    lows = [y] * (len(edges) - 1)
    for fill, own in heights.items():
        highs = [low - height for low, height in zip(lows, own, strict=True)]
        yield Path((*_stairs(edges, highs), *reversed(_stairs(edges, lows))), fill=fill)
        lows = highs


def _stairs(edges: Sequence[float], ys: Sequence[float]) -> list[Point]:
    points = [(edges[0], ys[0])]
    for left, y in zip(edges, ys, strict=False):
        if y != points[-1][1]:
            points += [(left, points[-1][1]), (left, y)]
    return [*points, (edges[-1], ys[-1])]
