"""Lays out a graph in rows so that few edges cross, and the lines that matter most run straight.

First each row is put in order. Then vertices in neighbouring rows are tied into columns, and the
columns are packed side by side.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from itertools import combinations, pairwise
from random import Random
from statistics import fmean, median
from typing import NamedTuple

from pipeviz.trace.ordering import topological
from pipeviz.views.graph.layered_layout import Arc, Vertex, routes_of

_BOX_GAP, _LANE_GAP = 16, 11
_SWEEPS = 6
_FRESH_STARTS, _FEW_VERTICES = 24, 70  # a small graph gets several tries


class _Segment(NamedTuple):
    """A piece of an edge between two rows, and how far from their middles it meets its vertices."""

    upper: Vertex
    lower: Vertex
    weight: float
    upper_offset: float
    lower_offset: float


def with_few_crossings(
    boxes: Sequence[Vertex], arcs: Sequence[Arc]
) -> dict[Hashable, list[Vertex]]:
    """Give each box its row and x, and return each arc's route."""
    routes, segments = routes_of(boxes, arcs), []
    for arc in arcs:
        route = routes[arc.name]
        for start, end in pairwise(route):
            offsets = arc.leaves_at * (start is route[0]), arc.enters_at * (end is route[-1])
            if start.row < end.row:
                segments.append(_Segment(start, end, arc.weight, *offsets))
            else:
                segments.append(_Segment(end, start, arc.weight, *offsets[::-1]))
    vertices = list(
        dict.fromkeys([*boxes, *(vertex for route in routes.values() for vertex in route)])
    )
    rows: list[list[Vertex]] = [[] for _ in range(max(vertex.row for vertex in vertices) + 1)]
    for vertex in vertices:
        rows[vertex.row].append(vertex)
    order = _Order(rows, segments)
    order.improve(_FRESH_STARTS if len(vertices) <= _FEW_VERTICES else 1)
    _pack(order, segments, set(boxes))
    return routes


class _Order:
    """The order of the vertices in each row. `place` is a vertex's position in its own."""

    def __init__(self, rows: list[list[Vertex]], segments: Sequence[_Segment]) -> None:
        self.rows = rows
        self.place = {vertex: at for row in rows for at, vertex in enumerate(row)}
        self._gaps: dict[int, list[_Segment]] = defaultdict(list)
        self._above: dict[Vertex, list[tuple[Vertex, float]]] = defaultdict(list)
        self._below: dict[Vertex, list[tuple[Vertex, float]]] = defaultdict(list)
        for segment in segments:
            self._gaps[segment.upper.row].append(segment)
            self._above[segment.lower].append((segment.upper, segment.upper_offset))
            self._below[segment.upper].append((segment.lower, segment.lower_offset))

    def improve(self, starts: int) -> None:
        """Sweep up and down, from the first order and then from random ones, and keep the best."""
        if not (fewest := self._crossings()):
            return
        best, random = dict(self.place), Random(0)
        for start in range(starts):
            for row in self.rows if start else ():
                self._sort(row, {vertex: random.random() for vertex in row})
            for sweep in range(_SWEEPS):
                self._sweep(downwards=sweep % 2 == 1)
                if (count := self._crossings()) < fewest:
                    best, fewest = dict(self.place), count
            if not fewest:
                break
        for row in self.rows:
            self._sort(row, best)

    def cross(self, one: _Segment, other: _Segment) -> bool:
        """Whether two segments between the same rows cross."""
        above = self._at(one.upper, one.upper_offset) - self._at(other.upper, other.upper_offset)
        below = self._at(one.lower, one.lower_offset) - self._at(other.lower, other.lower_offset)
        return above * below < 0

    def _at(self, vertex: Vertex, offset: float) -> float:
        return self.place[vertex] + offset / (vertex.width + 1)

    def _crossings(self) -> int:
        pairs = (pair for segments in self._gaps.values() for pair in combinations(segments, 2))
        return sum(self.cross(*pair) for pair in pairs)

    def _sort(self, row: list[Vertex], keys: Mapping[Vertex, float]) -> None:
        row.sort(key=keys.__getitem__)
        self.place.update((vertex, at) for at, vertex in enumerate(row))

    def _sweep(self, downwards: bool) -> None:
        """Move each vertex towards its neighbours in the row before, then try swapping pairs."""
        sides = self._above if downwards else self._below
        for row in self.rows if downwards else reversed(self.rows):
            ends = {vertex: [self._at(*end) for end in sides[vertex]] for vertex in row}
            pulled = iter(sorted((s for s in row if ends[s]), key=lambda s: fmean(ends[s])))
            # A vertex with no neighbour there stays where it is.
            self._sort(row, {next(pulled) if ends[s] else s: at for at, s in enumerate(row)})
        for row in self.rows:
            for at in range(len(row) - 1):
                left, right = row[at : at + 2]
                if self._crossings_of(right, left) < self._crossings_of(left, right):
                    row[at : at + 2] = right, left
                    self.place[left], self.place[right] = at + 1, at

    def _crossings_of(self, left: Vertex, right: Vertex) -> int:
        """How often the edges of two neighbours cross, if they stand in this order."""
        return sum(
            self._at(*one) > self._at(*other)
            for side in (self._above, self._below)
            for one in side[left]
            for other in side[right]
        )


def _pack(order: _Order, segments: Sequence[_Segment], boxes: set[Vertex]) -> None:
    column, shift = _columns(order, segments, boxes)
    # How far apart two columns must be, and how far apart an edge would like them.
    limits: dict[Vertex, list[tuple[Vertex, float, int]]] = defaultdict(list)
    pairs = []
    for left, right in (pair for row in order.rows for pair in pairwise(row)):
        gap = _BOX_GAP if left in boxes and right in boxes else _LANE_GAP
        distance = (left.width + right.width) / 2 + gap + shift[left] - shift[right]
        limits[column[right]].append((column[left], distance, 1))
        limits[column[left]].append((column[right], -distance, -1))
        pairs.append((column[left], column[right]))
    pulls = defaultdict(list)
    for upper, lower, _, upper_offset, lower_offset in segments:
        if column[upper] is not column[lower]:
            distance = shift[upper] + upper_offset - shift[lower] - lower_offset
            pulls[column[lower]].append((column[upper], distance))
            pulls[column[upper]].append((column[lower], -distance))

    columns = topological(list(dict.fromkeys(column.values())), pairs)
    x: dict[Vertex, float] = {}

    def bounds(own: Vertex, side: int) -> list[float]:
        return [x[other] + distance for other, distance, at in limits[own] if at == side]

    for own in columns:
        x[own] = max(bounds(own, 1), default=0)
    pulled = [own for own in columns if own in pulls]
    for sweep in range(_SWEEPS):
        for own in pulled if sweep % 2 else reversed(pulled):
            wanted = median([x[other] + distance for other, distance in pulls[own]])
            x[own] = min([max([wanted, *bounds(own, 1)]), *bounds(own, -1)])
    for vertex, own in column.items():
        vertex.x = x[own] + shift[vertex]


def _columns(
    order: _Order, segments: Sequence[_Segment], boxes: set[Vertex]
) -> tuple[dict[Vertex, Vertex], dict[Vertex, float]]:
    """For each vertex, the top of the column that it is tied into, and its distance from that."""
    depth: dict[Vertex, float] = defaultdict(
        float
    )  # the weight of the heaviest way down to a vertex
    for segment in sorted(segments, key=lambda segment: segment.upper.row):
        weight = segment.weight if segment.upper in boxes else 0
        depth[segment.lower] = max(depth[segment.lower], depth[segment.upper] + weight)

    def priority(segment: _Segment) -> tuple[bool, float, bool, float]:
        """A long edge stays straight. Then come the heaviest, and those from box to box."""
        ends = (segment.upper in boxes) + (segment.lower in boxes)
        return ends == 0, segment.weight, ends == 2, depth[segment.upper]

    ties: dict[int, list[_Segment]] = defaultdict(list)
    for segment in sorted(segments, key=priority, reverse=True):
        others = ties[segment.upper.row]
        is_taken = any(segment.upper is o.upper or segment.lower is o.lower for o in others)
        if not is_taken and not any(order.cross(segment, other) for other in others):
            others.append(segment)
    column = {vertex: vertex for row in order.rows for vertex in row}
    shift = dict.fromkeys(column, 0.0)
    for row in sorted(ties):
        for upper, lower, _, upper_offset, lower_offset in ties[row]:
            column[lower], shift[lower] = column[upper], shift[upper] + upper_offset - lower_offset
    return column, shift
