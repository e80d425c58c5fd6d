"""Lays out a graph in rows from top to bottom.

Every edge gets a vertex in each row that it passes, so it only ever moves sideways in the gap
between two rows, where there is no box to run behind. There are two ways to order the rows:
`along_main_line` keeps a task's right side free for the grid's edges, and `crossings.py` serves any
other graph.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from pipeviz.trace.ordering import topological

_LANE_GAP = 10
_MAIN_LINE = 20  # the width that it keeps clear where it passes a row without a box


@dataclass(eq=False)
class Vertex:
    """A box, or a place that an edge passes. The layout fills in `row` and `x`.

    Straight lines follow the greatest `weight`, and the main line takes only vertices of 1 or more.
    A vertex that is `alone` has no box beside it. One that is `pinned` is above or below all boxes.
    """

    width: float = 0
    weight: float = 0
    alone: bool = False
    row: int = 0
    x: float = 0
    pinned: Literal["top", "bottom"] | None = None


@dataclass
class Arc:
    """An edge to lay out; an end is None where it comes from above everything, or goes on below.

    It leaves and enters its vertices this far from their middles.
    """

    name: Hashable
    source: Vertex | None
    target: Vertex | None
    weight: float
    leaves_at: float = 0
    enters_at: float = 0


def routes_of(boxes: Sequence[Vertex], arcs: Sequence[Arc]) -> dict[Hashable, list[Vertex]]:
    """Give each box its row, and each arc a vertex in every row on its way."""
    free = [box for box in boxes if not box.pinned]
    ends = ((arc.source, arc.target) for arc in arcs if arc.source and arc.target)
    rows = _assign_rows(free, [(a, b) for a, b in ends if not (a.pinned or b.pinned)])
    if any(box.pinned == "top" for box in boxes):
        rows += 1
        for box in free:
            box.row += 1
    for box in boxes:
        if box.pinned == "bottom":
            box.row = rows
    routes: dict[Hashable, list[Vertex]] = {}
    for arc in arcs:
        first = arc.source.row if arc.source else -1
        last = arc.target.row if arc.target else rows
        step = 1 if first <= last else -1
        between = [Vertex(weight=arc.weight, row=row) for row in range(first + step, last, step)]
        routes[arc.name] = [vertex for vertex in (arc.source, *between, arc.target) if vertex]
    return routes


def along_main_line(boxes: Sequence[Vertex], arcs: Sequence[Arc]) -> dict[Hashable, list[Vertex]]:
    """Put the main path on a straight line and all else on its left, and return the routes."""
    routes = routes_of(boxes, arcs)
    main, *branches = _lines(boxes, list(routes.values()))
    # Arcs that lead in or out keep their order, from the main line outwards, so they cross less.
    outer = [routes[arc.name] for arc in arcs if not (arc.source and arc.target)]
    place = {
        vertex: number for number, route in reversed(list(enumerate(outer))) for vertex in route
    }
    branches.sort(
        key=lambda line: min((place[vertex] for vertex in line if vertex in place), default=-1)
    )
    _assign_lanes([main, *branches])
    return routes


def _assign_rows(boxes: Sequence[Vertex], edges: list[tuple[Vertex, Vertex]]) -> int:
    order = topological(boxes, edges)
    place = {box: index for index, box in enumerate(order)}
    below = defaultdict(list)
    for edge in edges:
        upper, lower = sorted(edge, key=place.__getitem__)
        below[upper].append(lower)
    for box in order:
        for lower in below[box]:
            lower.row = max(lower.row, box.row + 1)
    # Sink each box to just above what needs it, so that no edge is longer than it must be.
    for box in reversed(order):
        box.row = min((lower.row - 1 for lower in below[box]), default=box.row)
    keys = {box: (box.row, place[box] if box.alone else -1) for box in order}
    rows = {key: row for row, key in enumerate(sorted(set(keys.values())))}
    for box in order:
        box.row = rows[keys[box]]
    return len(rows)


def _lines(boxes: Sequence[Vertex], routes: list[list[Vertex]]) -> list[list[Vertex]]:
    """Split the vertices into runs that are drawn straight, the heaviest first."""
    above = defaultdict(list)
    for route in routes:
        for pair in pairwise(route):
            upper, lower = sorted(pair, key=lambda vertex: vertex.row)
            above[lower].append(upper)
    vertices = dict.fromkeys([*boxes, *(vertex for route in routes for vertex in route)])
    left = sorted(vertices, key=lambda vertex: vertex.row)
    lines: list[list[Vertex]] = []
    while left:
        free = left if lines else [vertex for vertex in left if vertex.weight >= 1] or left
        best: dict[Vertex, tuple[float, Vertex | None]] = {}
        for vertex in free:
            options = [(best[upper][0], upper) for upper in above[vertex] if upper in best]
            weight, previous = max(options, key=lambda option: option[0], default=(0, None))
            best[vertex] = weight + vertex.weight, previous
        line = [max(free, key=lambda vertex: best[vertex][0])]
        while previous := best[line[-1]][1]:
            line.append(previous)
        lines.append(line)
        taken = set(line)
        left = [vertex for vertex in left if vertex not in taken]
    return lines


def _assign_lanes(lines: list[list[Vertex]]) -> None:
    """Put each line as near to the main line as the lines before it allow."""
    reach: dict[int, float] = defaultdict(float)
    for vertex in lines[0]:
        reach[vertex.row] = max(vertex.width, _MAIN_LINE) / 2
    for line in lines[1:]:
        distance = max(reach[vertex.row] + _LANE_GAP + vertex.width / 2 for vertex in line)
        for vertex in line:
            vertex.x = -distance
            reach[vertex.row] = distance + vertex.width / 2
