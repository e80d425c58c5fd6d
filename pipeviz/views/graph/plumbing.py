"""The `plumbing` detail: every fork, join, copy, wait, checkpoint and portal, layers folded."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise

from pipeviz.trace.graph import Edge, Graph, Node
from pipeviz.trace.ordering import topological
from pipeviz.trace.wording import counted
from pipeviz.views.drawing.geometry import ARROW, flowing, tagged
from pipeviz.views.drawing.lettering import shortened, shortened_name, text_width
from pipeviz.views.drawing.shapes import Point, Ref, Role, Text
from pipeviz.views.graph.crossings import with_few_crossings
from pipeviz.views.graph.folding import fold
from pipeviz.views.graph.grid import Block, Link
from pipeviz.views.graph.layered_layout import Arc, Vertex, along_main_line
from pipeviz.views.graph.style import edge_shapes, node_tip
from pipeviz.views.graph.task_graphs import TaskGraph
from pipeviz.views.looks import LOOKS
from pipeviz.views.marks import MARK, mark, meaning

_MAX_BOXES = 400  # in one task, or in code without a pipeline
_HEIGHT, _PITCH, _TEXT, _MAIN_WIDTH = 20, 36, 11, 74
_SIDE_KINDS = ("recompute", "portal_blue", "portal_copy", "portal_orange")  # off the main line
_NAMES = {"portal_blue": "Blue", "portal_copy": "Copy", "portal_orange": "Orange"}


def plumbing_block(graph: Graph, task: TaskGraph, links: Sequence[Link]) -> Block:
    """A task's nodes, with its layers at (0, 0) so that they line up along the row."""
    name = f"F{task.cell[1]}"
    if task.nodes:
        block = _Folded(graph, task.nodes, task.edges, task).block(links)
    else:
        box = LOOKS["absent"].box(0, 0, _MAIN_WIDTH, _HEIGHT)
        shapes = tagged([box], Ref(task.name, body=True, role="box"), task.tip)
        label = Text(0, 0, name, "ink", _TEXT, "middle", bold=True)
        shapes += tagged([label], Ref(task.name, role="name"))
        block = Block(shapes, box.x, -box.x, box.y, -box.y, {"absent"})
    x = _MAIN_WIDTH / 2 + 8
    for place, badge in enumerate(task.badges):
        block.shapes += tagged(mark(badge, x, MARK * place), Ref(task.name), meaning(badge))
        block.right = max(block.right, x + MARK / 2)
    if task.failed:
        block.shapes += tagged(mark("failure", -_MAIN_WIDTH / 2, 0), Ref(task.name))
    return block


def handmade_block(graph: Graph, nodes: Mapping[int, Node], edges: Sequence[Edge]) -> Block:
    """The graph of code outside any pipeline, as one block."""
    return _Folded(graph, nodes, list(dict.fromkeys(edges)), None).block([])


class _Folded:
    """The boxes of one task, or of code outside a pipeline if `task` is None."""

    def __init__(
        self, graph: Graph, nodes: Mapping[int, Node], edges: Sequence[Edge], task: TaskGraph | None
    ) -> None:
        self._graph, self._edges, self._task = graph, edges, task
        groups = fold(nodes, edges, one_task=task is not None)
        if len(groups) > _MAX_BOXES:
            raise ValueError(
                f"this graph folds into {len(groups):,} boxes, too many to read (the limit is "
                f"{_MAX_BOXES}); save it as .dot, or draw a smaller part of the computation"
            )
        self._phony_leaves = {
            source for source, _, kind in edges if kind == "phony" and nodes[source].kind == "leaf"
        }
        layers = [group for group in groups if nodes[group[0]].kind == "op"]
        self._layers = max(layers, key=len, default=groups[0])
        self._groups = {self._vertex(group): group for group in groups}
        self._vertices = {
            index: vertex for vertex, group in self._groups.items() for index in group
        }

    def _vertex(self, group: list[int]) -> Vertex:
        first = group[0]
        is_aside = self._graph.nodes[first].kind in _SIDE_KINDS or first in self._phony_leaves
        width = text_width(self._label(group), _TEXT, bold=group is self._layers) + 10
        if not self._task:
            return Vertex(max(width + 8, 44), 0.1 if is_aside else 1.1)
        return Vertex(width, 0.1) if is_aside else Vertex(_MAIN_WIDTH, 1.1)

    def _label(self, group: list[int]) -> str:
        node, task = self._graph.nodes[group[0]], self._task
        operators = [each for index in group if (each := self._graph.nodes[index]).kind == "op"]
        room = _MAIN_WIDTH - 4 if task else 160
        if task and group is self._layers and operators:
            label = f"F{task.cell[1]} layers"
        elif operators and all(each.layer == "loss" for each in operators):
            label = "loss"
        elif len(operators) > 3 or (task and operators):
            label = counted(len(operators), "op")
        elif operators:
            inner = [edge[:2] for edge in self._edges if {*edge[:2]} <= {*group}]
            names = (self._graph.nodes[index].name for index in topological(group, inner))
            label = ", ".join(re.sub(r"Backward\d*$", "", name) for name in names)
        elif node.kind == "leaf":
            unnamed = " ".join(["leaf", *(str(list(t.shape)) for t in node.outputs)])
            label = shortened_name(node.label or unnamed, room, _TEXT)
        elif task and node.kind == "portal_blue" and node.label:
            label = f"Blue {shortened_name(node.label, room - text_width('Blue ', _TEXT), _TEXT)}"
        elif task or node.kind not in _NAMES:
            label = _NAMES.get(node.kind) or node.kind.capitalize()
        else:
            label = f"Portal{_NAMES[node.kind]}"
        return shortened(label, room, _TEXT)

    def _y(self, vertex: Vertex) -> float:
        return (vertex.row - self._vertices[self._layers[0]].row) * _PITCH

    def block(self, links: Sequence[Link]) -> Block:
        """The boxes and the edges among them, with a way in or out for each link."""
        inner: dict[tuple[Vertex, Vertex, str], Edge] = {}
        for edge in self._edges:
            source, target = self._vertices[edge.source], self._vertices[edge.target]
            if source is not target:
                inner.setdefault((source, target, edge.kind), edge)
        arcs = [
            Arc(edge, source, target, 1 if kind == "data" else 0.05)
            for (source, target, kind), edge in inner.items()
        ]
        for link in reversed(links):
            ends = self._vertices.get(link.edge.source), self._vertices.get(link.edge.target)
            if link.sideways:
                self._end_of(link).alone = True
            else:
                arcs.append(Arc(link, *ends, 0.05 if link.skip else 1))
        routes = (along_main_line if self._task else with_few_crossings)(list(self._groups), arcs)

        vertices = [*self._groups, *(vertex for route in routes.values() for vertex in route)]
        block = Block(
            [],
            left=min(vertex.x - vertex.width / 2 for vertex in vertices),
            right=max(vertex.x + vertex.width / 2 for vertex in vertices),
            top=min(map(self._y, vertices)) - _HEIGHT / 2,
            bottom=max(map(self._y, vertices)) + _HEIGHT / 2,
        )
        for edge in inner.values():
            # A portal's hidden path would lie under the phony that joins the same two boxes.
            aside = 14 if edge.kind == "portal" and len(routes[edge]) == 2 else 0
            points = [(x + aside, y) for x, y in self._waypoints(routes[edge])]
            block.shapes += edge_shapes(self._graph, edge, flowing(points))
        for link in links:
            block.waypoints[link] = self._waypoints_of(link, routes.get(link, []), links)
        for vertex, group in self._groups.items():
            self._draw(block, vertex, group)
        return block

    def _end_of(self, link: Link) -> Vertex:
        return self._vertices.get(link.edge.source) or self._vertices[link.edge.target]

    def _waypoints_of(self, link: Link, route: list[Vertex], links: Sequence[Link]) -> list[Point]:
        vertex, leaves = self._end_of(link), link.edge.source in self._vertices
        if link.sideways:
            return [(vertex.x + vertex.width / 2 * (1 if leaves else -1), self._y(vertex))]
        if len(route) == 1:
            sharing = [each for each in links if not each.sideways and self._end_of(each) is vertex]
            x = vertex.x + 8 * (sharing.index(link) - (len(sharing) - 1) / 2)
            return [(x, self._y(vertex) + _HEIGHT / 2 * (1 if leaves else -1))]
        outer = route[-1] if leaves else route[0]
        beyond = (outer.x, self._y(outer) + _HEIGHT / 2 * (1 if leaves else -1))
        return [*self._waypoints(route), beyond] if leaves else [beyond, *self._waypoints(route)]

    def _waypoints(self, route: list[Vertex]) -> list[Point]:
        """Waypoints that leave each vertex and meet the next, at the points nearest each other."""
        points: list[Point] = []
        for start, end in pairwise(route):
            down = 1 if end.row > start.row else -1
            arrival = _port(end, start), self._y(end) - down * _HEIGHT / 2
            points.append((_port(start, end), self._y(start) + down * _HEIGHT / 2))
            if end.width and arrival[0] != points[-1][0]:
                points.append((arrival[0], arrival[1] - down * ARROW))
            points.append(arrival)
        return points

    def _draw(self, block: Block, vertex: Vertex, group: list[int]) -> None:
        nodes, task = [self._graph.nodes[index] for index in group], self._task
        kind = "op" if len(group) > 1 else nodes[0].kind
        body = task is not None and group is self._layers
        name = task.look if task and body and kind == "op" else kind
        block.looks.add(name)
        look = LOOKS[name]
        ref = Ref(task.name if task else None, nodes=tuple(sorted(group)), body=body, role="box")
        y, tip = self._y(vertex), node_tip(nodes)
        label = Text(vertex.x, y, self._label(group), look.text, _TEXT, "middle", bold=body)
        block.shapes += tagged([look.box(vertex.x, y, vertex.width, _HEIGHT)], ref, tip)
        role: Role = "name" if body and kind == "op" and nodes[0].kind == "op" else "label"
        block.shapes += tagged([label], Ref(ref.task, nodes=ref.nodes, role=role), tip)


def _port(vertex: Vertex, other: Vertex) -> float:
    """Where an edge meets a box: in the middle if it runs straight, else towards its other end."""
    reach = max(0, vertex.width / 2 - 10)
    return vertex.x + max(-reach, min(reach, (other.x - vertex.x) / 2))
