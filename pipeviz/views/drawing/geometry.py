"""Small figures and curves that several layouts need, made of the plain shapes."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from math import dist

from msgspec.structs import replace

from pipeviz.views.drawing.shapes import Box, Path, Point, Ref, Shape, Text

ARROW = 6  # the length of an arrowhead
_ARC = 0.5523  # where the control points of a quarter circle lie


def moved(shapes: Iterable[Shape], dx: float, dy: float) -> list[Shape]:
    """The same shapes, further right and down."""
    result: list[Shape] = []
    for shape in shapes:
        if isinstance(shape, Path):
            result.append(replace(shape, points=tuple((x + dx, y + dy) for x, y in shape.points)))
        elif isinstance(shape, Box | Text):
            result.append(replace(shape, x=shape.x + dx, y=shape.y + dy))
    return result


def tagged(shapes: Iterable[Shape], ref: Ref, tip: str = "") -> list[Shape]:
    """The same shapes, standing for `ref`."""
    return [replace(shape, ref=ref, tip=tip) for shape in shapes]


def disc(x: float, y: float, radius: float, fill: str, stroke: str, weight: float = 1) -> Box:
    """A circle around (x, y)."""
    return Box(x - radius, y - radius, 2 * radius, 2 * radius, fill, stroke, radius, weight)


def diamond(x: float, y: float, radius: float, fill: str, stroke: str) -> Path:
    """A square on its corner, around (x, y)."""
    corners = ((x - radius, y), (x, y - radius), (x + radius, y), (x, y + radius))
    return Path(corners, stroke, fill, weight=1.4)


def arrowhead(behind: Point, tip: Point, fill: str) -> Path:
    """A triangle that points from `behind` to `tip`, and ends there."""
    length = dist(behind, tip) or 1
    dx, dy = (tip[0] - behind[0]) / length * ARROW, (tip[1] - behind[1]) / length * ARROW
    x, y = tip[0] - dx, tip[1] - dy
    return Path((tip, (x - dy / 2, y + dx / 2), (x + dy / 2, y - dx / 2)), fill=fill)


def arrow(start: Point, tip: Point, colour: str, weight: float = 1) -> list[Shape]:
    """A straight line with an arrowhead."""
    return [Path((start, tip), colour, weight=weight), arrowhead(start, tip, colour)]


def flowing(waypoints: Sequence[Point]) -> tuple[Point, ...]:
    """A curve that is vertical at each waypoint, and stays in the rectangle between any two."""
    points = [waypoints[0]]
    for (x0, y0), (x1, y1) in pairwise(waypoints):
        pull = (y1 - y0) * 0.45
        points += [(x0, y0 + pull), (x1, y1 - pull), (x1, y1)]
    return tuple(points)


def rounded(corners: Sequence[Point], radius: float) -> tuple[Point, ...]:
    """A curve along straight lines, whose right angles become quarter circles."""
    points = [corners[0]]
    for before, corner, after in zip(corners, corners[1:], corners[2:], strict=False):
        entry, leaving = (
            between(corner, end, radius / (dist(corner, end) or 1)) for end in (before, after)
        )
        points += [points[-1], entry, entry]
        points += [between(entry, corner, _ARC), between(leaving, corner, _ARC), leaving]
    return (*points, points[-1], corners[-1], corners[-1])


def between(start: Point, end: Point, share: float = 0.5) -> Point:
    """The point that lies this share of the way from `start` to `end`."""
    return start[0] + (end[0] - start[0]) * share, start[1] + (end[1] - start[1]) * share


def halves(curve: Sequence[Point]) -> tuple[tuple[Point, ...], tuple[Point, ...]]:
    """A curve cut in two, in the middle of the piece that lies halfway along it."""
    lengths = [dist(start, end) for start, end in pairwise(curve[::3])]
    piece, rest = 0, sum(lengths) / 2
    while piece < len(lengths) - 1 and rest > lengths[piece]:
        rest -= lengths[piece]
        piece += 1
    at = 3 * piece
    a, b, c = (between(*pair) for pair in pairwise(curve[at : at + 4]))
    ab, bc = between(a, b), between(b, c)
    middle = between(ab, bc)
    return (*curve[: at + 1], a, ab, middle), (middle, bc, c, *curve[at + 3 :])
