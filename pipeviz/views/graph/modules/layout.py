"""Lays out the inside of a fold: a label for each closed part, and a frame around each open one.

An open part is laid out first, and then counts as one large box with fixed ports. A layout makes
no shape until it is drawn, so it is cheap to try which parts fit.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from msgspec.structs import replace

from pipeviz.views.drawing.geometry import ARROW, flowing, tagged
from pipeviz.views.drawing.shapes import Box, Point, Ref, Shape
from pipeviz.views.graph.crossings import with_few_crossings
from pipeviz.views.graph.layered_layout import Arc, Vertex
from pipeviz.views.graph.modules.labels import Label, copies_behind, line_of, title, width_of
from pipeviz.views.graph.modules.tree import Fold, ModuleTree
from pipeviz.views.looks import line

_GAP, _WIDEST_GAP = 15, 44  # between two rows; edges that go far sideways need more
_PADDING, _TITLE = 10, 8
_PORT_GAP = 8


@dataclass
class Canvas:
    """Collects a fold's shapes. They count places from its `start`, so that its copies share them.

    `opens` lists, for each shape that a viewer can open, the folds that it stands for.
    """

    start: int
    shapes: list[Shape] = field(default_factory=list)
    looks: set[str] = field(default_factory=set)
    opens: list[list[Fold]] = field(default_factory=list)

    def ref(self, folds: Sequence[Fold]) -> Ref:
        """What the label or the frame of these folds stands for."""
        places = tuple(at - self.start for fold in folds for at in fold.places)
        if folds[0].copies[0].kind == "node":
            return Ref(nodes=places)
        self.opens.append([copy for fold in folds for copy in fold.copies])
        return Ref(nodes=places, opens=len(self.opens) - 1)


class Boxes(NamedTuple):
    """Gives each part its box. `known` has those of earlier tries, as most of them stay valid."""

    tree: ModuleTree
    opened: Collection[Fold]
    known: dict[Hashable, "Label | Frame"]

    def of(self, folds: Sequence[Fold], parents: Sequence[str]) -> "Label | Frame":
        """The box that stands for equal folds. `parents` names the module around each."""
        first, is_open = folds[0], folds[0] in self.opened
        key = first, is_open and frozenset(it for it in self.opened if it.start in first.places)
        if key not in self.known:
            self.known[key] = (
                Frame(self, folds, parents) if is_open else Label(self.tree, folds, parents)
            )
        return self.known[key]


class Frame:
    """An open part. Of a repeat it shows one copy, which stands for all.

    Edges come in at `entries` and leave at `exits`: the x of each, by the place of its source.
    """

    def __init__(self, boxes: Boxes, folds: Sequence[Fold], parents: Sequence[str]) -> None:
        self._folds, self._title = folds, title(folds, parents)
        copies = [copy for fold in folds for copy in fold.copies]
        if copies[0].kind == "section":  # its parts are named as seen from the module around it
            names = [parent for parent in parents for _ in folds[0].copies]
        else:
            names = [copy.name for copy in copies]
        inside = self._inside = Layout(boxes, copies, names, is_framed=True)
        # The title stands to the left of the edges that come in.
        entries = (vertex.x for vertex in inside.entries.values())
        first_entry = min(entries, default=inside.width + 2 * _PADDING)
        self._left = max(_PADDING, width_of(self._title) + 2 * _TITLE - first_entry)
        self.width, self.height = self._left + inside.width + _PADDING, inside.height
        self.entries = {source: self._left + it.x for source, it in inside.entries.items()}
        self.exits = {source: self._left + it.x for source, it in inside.exits.items()}
        self._share_ports(boxes.tree)

    def _share_ports(self, tree: ModuleTree) -> None:
        """The ports of the copy that is drawn are also those of a repeat's other copies."""
        first, *others = self._folds[0].copies
        for shift in (copy.start - first.start for copy in others):
            for at in first.places:
                for own, theirs in zip(tree.sources[at], tree.sources[at + shift], strict=True):
                    if own[0] in self._inside.entries:
                        self.entries.setdefault(theirs[0], self.entries[own[0]])
            self.exits |= {source + shift: self.exits[source] for source in self._inside.exits}

    def draw(self, canvas: Canvas, left: float, top: float) -> None:
        fold, ref = self._folds[0], canvas.ref(self._folds)
        stroke = "forward" if fold.kind == "repeat" else "memory"
        box = Box(left, top, self.width, self.height, "panel", stroke, 8)
        canvas.shapes += [
            *copies_behind(fold, box, ref),
            replace(box, ref=replace(ref, role="frame")),
            *line_of(self._title, left + _TITLE, top + 12, "ink", replace(ref, role="title")),
        ]
        self._inside.draw(canvas, left + self._left, top)


class _Link(NamedTuple):
    """Edges that share a line. An end is a part's number, or None for the outside."""

    source: int | None
    target: int | None
    port: int  # the place of the first one's source
    kind: str


class Layout:
    """Where the parts of some equal folds go, as the first of the `copies` has them."""

    def __init__(
        self, boxes: Boxes, copies: Sequence[Fold], names: Sequence[str], is_framed: bool = False
    ) -> None:
        self._tree, self._copies, self._is_framed = boxes.tree, copies, is_framed
        self._parts = list(zip(*(copy.parts for copy in copies), strict=True))
        self._boxes = [boxes.of(part, names) for part in self._parts]
        self._vertices = [Vertex(box.width) for box in self._boxes]
        self._box_at = dict(zip(self._vertices, self._boxes, strict=True))
        self.entries: dict[int, Vertex] = defaultdict(lambda: Vertex(pinned="top"))
        self.exits: dict[int, Vertex] = defaultdict(lambda: Vertex(pinned="bottom"))
        self._links = self._find_links()

        arcs = list(map(self._arc, self._links))
        ends = [*self.entries.values(), *self._vertices, *dict.fromkeys(self.exits.values())]
        self._routes = with_few_crossings(ends, arcs)
        vertices = {*ends, *(vertex for route in self._routes.values() for vertex in route)}
        left = min(vertex.x - vertex.width / 2 for vertex in vertices)
        for vertex in vertices:
            vertex.x -= left
        self._xs = self._ports(arcs)
        self._rows = self._stack_rows(max(vertex.row for vertex in vertices) + 1)
        self.width: float = max(vertex.x + vertex.width / 2 for vertex in vertices)
        self.height: float = self._rows[-1][1] + (_PADDING if is_framed and not self.exits else 0)

    def _find_links(self) -> dict[_Link, list[tuple[int, int]]]:
        """Edges that begin and end at the same points, as a repeat's do, share a line."""
        frames = {at: box for at, box in enumerate(self._boxes) if isinstance(box, Frame)}
        links: dict[_Link, list[tuple[int, int]]] = defaultdict(list)
        ports: dict[Hashable, int] = {}
        for start, end, source, target, kind in self._tree.edges_around_parts(self._copies[0]):
            leaves_at = frames[start].exits.get(source) if start in frames else None
            enters_at = frames[end].entries.get(source) if end in frames else None
            way = start, end, source if start is None else leaves_at, enters_at, kind
            link = _Link(start, end, ports.setdefault(way, source), kind)
            if end is None:
                self.exits[source] = self.exits[link.port]
            # The node outside differs from copy to copy, so the one inside stands for both ends.
            edge = target if start is None else source, source if end is None else target
            if end is not None or edge not in links[link]:
                links[link].append(edge)
        return links

    def _arc(self, link: _Link) -> Arc:
        source, target, port, kind = link
        leaves_at = enters_at = 0.0
        if source is not None and isinstance(box := self._boxes[source], Frame):
            leaves_at = box.exits.get(port, box.width / 2) - box.width / 2
        if target is not None and isinstance(box := self._boxes[target], Frame):
            enters_at = box.entries.get(port, box.width / 2) - box.width / 2
        first = self._links[link][0][0]
        is_side = kind != "data" or (source is not None and self._is_from_weights(first))
        return Arc(
            link,
            self.entries[port] if source is None else self._vertices[source],
            self.exits[port] if target is None else self._vertices[target],
            0.1 if is_side else 1,
            leaves_at,
            enters_at,
        )

    def _is_from_weights(self, place: int) -> bool:
        """Whether it is a named leaf, or only reshapes one."""
        node, sources = self._tree.node_at(place), self._tree.sources[place]
        if len(sources) == 1 and not node.saved:
            node = self._tree.node_at(sources[0][0])
        return node.kind == "leaf" and bool(node.label or not sources)

    def _ports(self, arcs: Sequence[Arc]) -> dict[Hashable, list[float]]:
        """Each arc's x at each of its vertices. It meets a label as near as it can."""
        xs = {name: [vertex.x for vertex in route] for name, route in self._routes.items()}
        for arc in arcs:
            xs[arc.name][0] += arc.leaves_at
            xs[arc.name][-1] += arc.enters_at
        for end, beside in ((-1, -2), (0, 1)):
            meeting = defaultdict(list)
            for name, route in self._routes.items():
                if isinstance(self._box_at.get(route[end]), Label):
                    meeting[route[end]].append(xs[name])
            for vertex, lines in meeting.items():
                reach = max(vertex.width / 2 - 12, 0)
                gap = min(_PORT_GAP, 2 * reach / len(lines))
                lines.sort(key=lambda line: line[beside])
                low = vertex.x - reach
                for after, own in enumerate(lines, 1 - len(lines)):
                    own[end] = min(max(own[beside], low), vertex.x + reach + gap * after)
                    low = own[end] + gap
        return xs

    def _stack_rows(self, count: int) -> list[tuple[float, float]]:
        """Each row's top and bottom."""
        heights, gaps = [0.0] * count, [float(_GAP)] * count
        for vertex, box in self._box_at.items():
            heights[vertex.row] = max(heights[vertex.row], box.height)
        for name, route in self._routes.items():
            for ends, (x0, x1) in zip(pairwise(route), pairwise(self._xs[name]), strict=True):
                if (sideways := abs(x1 - x0)) > 1:
                    row = min(end.row for end in ends)
                    gaps[row] = max(gaps[row], min(_GAP + 5 + sideways / 12, _WIDEST_GAP))
        if self._is_framed and self.entries:
            heights[0] = 10  # with the gap below it, room for the frame's title
        rows, y = [], 25.0 if self._is_framed and not self.entries else 0.0
        for height, gap in zip(heights, gaps, strict=True):
            rows.append((y, y + height))
            y += height + gap
        return rows

    def draw(self, canvas: Canvas, left: float, top: float) -> None:
        for part, (vertex, box) in zip(self._parts, self._box_at.items(), strict=True):
            x, y = left + vertex.x, top + sum(self._rows[vertex.row]) / 2
            if isinstance(box, Label):
                canvas.shapes += box.shapes(x, y, canvas.ref(part))
                canvas.looks.add(box.look)
            else:
                box.draw(canvas, x - box.width / 2, y - box.height / 2)
        shifts = [copy.start - self._copies[0].start - canvas.start for copy in self._copies]
        for link, edges in self._links.items():
            target = self._box_at.get(self._routes[link][-1])
            curve = flowing([(left + x, top + y) for x, y in self._waypoints(link)])
            crosses_a_frame = isinstance(target, Frame) or (self._is_framed and not target)
            ends = tuple(end + shift for shift in shifts for edge in edges for end in edge)
            ref = Ref(nodes=ends, edge=link.kind)
            canvas.shapes += tagged(line(link.kind, curve, goes_on=crosses_a_frame), ref)

    def _waypoints(self, link: _Link) -> list[Point]:
        """A link runs straight through each row on its way, and to the edge of each end's box."""
        route = self._routes[link]
        down = 1 if route[0].row < route[-1].row else -1
        points: list[Point] = []
        for vertex, x in zip(route, self._xs[link], strict=True):
            near, far = self._rows[vertex.row][::down]
            if box := self._box_at.get(vertex):
                inset = down * (abs(far - near) - box.height) / 2
                if vertex is route[0]:
                    near = far - inset
                else:
                    far = near + inset
                    if isinstance(box, Label) and abs(inset) < ARROW:  # room for the arrowhead
                        near = far - down * ARROW
            elif vertex is route[-1]:
                far = near
            points += [(x, near), (x, far)]
        return list(dict.fromkeys(points))
