"""Puts one block per task on the stage × clock grid, and leads the edges between the blocks.

Blocks never fill the gutters between columns nor the channels between rows, and edges run only
there. That is why none can pass behind a box:

    [0F0] → [0F1]          an edge to the next stage crosses one channel,
      ⋮  ╲
      ⋮     [1F0]          and a skip over a stage also runs down the gutter
       ⋯⋯⋯⋯⋯⋯⋯⋯  ╲         at the left of its own micro-batch's block
                 ⋮ [2F0]
"""

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from pipeviz.trace.graph import Edge, Graph
from pipeviz.views.drawing.geometry import flowing, moved, rounded
from pipeviz.views.drawing.shapes import Point, Shape
from pipeviz.views.graph.style import edge_shapes
from pipeviz.views.graph.subgraph import Cell, Subgraph, cell_of

_LANE = 8  # between two edges in a gutter
_STAGGER = 3  # neighbours turn at different heights, so that they keep apart on the slope
_MANY = 16  # columns
_STUB = 8  # an edge leaves and meets a row straight


class Link(NamedTuple):
    """An edge between two tasks."""

    edge: Edge
    source: Cell
    target: Cell
    skip: bool

    @property
    def sideways(self) -> bool:
        """Whether it leads to the next micro-batch of the same stage."""
        return self.target == (self.source[0], self.source[1] + 1)

    @property
    def downwards(self) -> bool:
        """Whether it leads to a later stage of the same micro-batch."""
        return self.target[0] > self.source[0] and self.target[1] == self.source[1]


@dataclass
class Block:
    """A task's shapes around (0, 0), their reach, their looks, and its links' inner waypoints."""

    shapes: list[Shape]
    left: float
    right: float
    top: float
    bottom: float
    looks: set[str] = field(default_factory=set)
    waypoints: dict[Link, list[Point]] = field(default_factory=dict)


def links_in(subgraph: Subgraph, cells: Container[Cell]) -> list[Link]:
    """The edges between these tasks, from left to right: the longer first, so that they nest."""
    links = []
    for edge in dict.fromkeys(subgraph.edges):
        source, target = subgraph.nodes[edge.source], subgraph.nodes[edge.target]
        start, end = cell_of(source), cell_of(target)
        if start and end and start != end and start in cells and end in cells:
            links.append(Link(edge, start, end, source.kind in ("portal_blue", "portal_copy")))
    return sorted(
        links,
        key=lambda link: (
            not link.skip,
            link.source[0] - link.target[0],
            link.edge.source,
            link.edge.kind != "portal",
        ),
    )


def links_by_cell(links: list[Link]) -> dict[Cell, list[Link]]:
    """The links that begin or end at each task."""
    found: dict[Cell, list[Link]] = defaultdict(list)
    for link in links:
        found[link.source].append(link)
        found[link.target].append(link)
    return found


class Grid:
    """The positions of rows and columns, with the top left corner at (0, 0)."""

    def __init__(
        self,
        blocks: dict[Cell, Block],
        links: list[Link],
        gutter: float,
        channel: float,
    ) -> None:
        self._blocks, self._links = blocks, links
        stages = sorted({stage for stage, _ in blocks})
        self._passing: dict[Cell, list[Link]] = defaultdict(list)
        for link in links:
            for stage in stages:
                if link.source[0] < stage < link.target[0]:
                    self._passing[stage, link.source[1]].append(link)
        lanes = max(map(len, self._passing.values()), default=0)
        # The skips that cross the channel below each stage, per micro-batch.
        self._crossing: dict[Cell, list[Link]] = defaultdict(list)
        for link in links:
            for stage in stages if link.skip else ():
                if link.source[0] <= stage < link.target[0]:
                    self._crossing[stage, link.source[1]].append(link)
        for crossing in self._crossing.values():
            crossing.sort(key=lambda link: link.source[0])

        self._left = min(block.left for block in blocks.values())
        self._right = max(block.right for block in blocks.values())
        self._gutter = gutter
        pitch = self._right - self._left + gutter + _LANE * max(0, lanes - 1)
        clocks = sorted({stage + microbatch for stage, microbatch in (*blocks, *self._passing)})
        self.columns = {clock: column * pitch - self._left for column, clock in enumerate(clocks)}
        self.right = max(self.columns.values()) + self._right

        self.rows: dict[int, float] = {}
        self.bands: dict[int, tuple[float, float]] = {}
        self._row_left: dict[int, float] = {}
        top = 0.0
        for stage in stages:
            row = [block for cell, block in blocks.items() if cell[0] == stage]
            self.rows[stage] = top - min(block.top for block in row)
            self.bottom = self.rows[stage] + max(block.bottom for block in row)
            self.bands[stage] = top, self.bottom
            self._row_left[stage] = min(block.left for block in row)
            skips = (len(each) for cell, each in self._crossing.items() if cell[0] == stage)
            top = self.bottom + channel + 4 * _STAGGER * max(skips, default=0)

    def centre(self, cell: Cell) -> Point:
        """Where a block's (0, 0) lies."""
        return self.columns[cell[0] + cell[1]], self.rows[cell[0]]

    def frame(self, cell: Cell) -> tuple[float, float, float, float]:
        """The left, top, width and height of a rectangle a little larger than any block."""
        top, bottom = self.bands[cell[0]]
        left = self._row_left[cell[0]]
        return self.centre(cell)[0] + left - 6, top - 6, self._right - left + 12, bottom - top + 12

    def shapes(self, graph: Graph) -> list[Shape]:
        """The links, and the blocks on top of them."""
        shapes: list[Shape] = []
        first = min(microbatch for _, microbatch in self._blocks)
        for link in self._links:
            curve = self._sideways(link) if link.sideways else self._downwards(link)
            # In a large grid, only the first micro-batch's skips are drawn in full.
            faint = len(self.columns) > _MANY and link.skip and link.source[1] > first
            shapes += edge_shapes(graph, link.edge, curve, opacity=0.35 if faint else 1)
        for cell, block in self._blocks.items():
            shapes += moved(block.shapes, *self.centre(cell))
        return shapes

    def _waypoints(self, link: Link, cell: Cell) -> list[Point]:
        dx, dy = self.centre(cell)
        return [(x + dx, y + dy) for x, y in self._blocks[cell].waypoints[link]]

    def _sideways(self, link: Link) -> tuple[Point, ...]:
        (start,), (end,) = self._waypoints(link, link.source), self._waypoints(link, link.target)
        if abs(start[1] - end[1]) < 1:
            return start, start, end, end
        x = self.centre(link.source)[0] + self._right + _LANE + 4
        radius = min(_LANE, abs(start[1] - end[1]) / 2)
        return rounded([start, (x, start[1]), (x, end[1]), end], radius)

    def _downwards(self, link: Link) -> tuple[Point, ...]:
        first, microbatch = link.source
        points = self._waypoints(link, link.source)
        arrival = self._waypoints(link, link.target)
        stages = [stage for stage in self.rows if first <= stage <= link.target[0]]
        for above, below in pairwise(stages):
            x = arrival[0][0] if below == stages[-1] else self._lane(link, (below, microbatch))
            crossing = self._crossing.get((above, microbatch), [])
            lower = len(crossing) - crossing.index(link) if link.skip else 0
            stagger = _STAGGER * min(1, 3 / (len(crossing) or 1))
            leave = self.bands[above][1] + stagger * lower
            meet = self.bands[below][0] - _STUB - stagger * (len(crossing) - lower)
            points += [(points[-1][0], leave), (x, meet)]
        return flowing(list(dict.fromkeys(points + arrival)))

    def _lane(self, link: Link, cell: Cell) -> float:
        passing = sorted(self._passing[cell], key=lambda each: each.source[0])
        from_the_right = len(passing) - 1 - passing.index(link)
        return self.centre(cell)[0] + self._left - self._gutter / 2 - _LANE * from_the_right
