"""The `ops` detail: every node, placed by Graphviz and drawn with our own shapes.

Graphviz is told only the size of each box. No name of a user's reaches it, so none can break it.
"""

from typing import Any

from pipeviz.trace.graph import Graph, Node
from pipeviz.views.drawing.geometry import tagged
from pipeviz.views.drawing.lettering import shortened, shortened_name, text_width
from pipeviz.views.drawing.shapes import Box, Path, Point, Ref, Shape, Text
from pipeviz.views.graph.grid import Block
from pipeviz.views.graph.layout_process import run_graphviz
from pipeviz.views.graph.style import edge_shapes, forward_task, look_of, node_lines, node_tip
from pipeviz.views.graph.subgraph import Subgraph, clusters, forward_of
from pipeviz.views.looks import LOOKS
from pipeviz.views.marks import mark

_MAX_NODES = 4000
_NAME, _DETAIL, _LINE, _WIDEST = 11, 10, 13, 300


def ops_block(graph: Graph, subgraph: Subgraph) -> Block:
    """Every node of the subgraph."""
    if len(subgraph.nodes) > _MAX_NODES:
        raise ValueError(
            f"{len(subgraph.nodes):,} nodes are too many to read in one picture (the limit is "
            f"{_MAX_NODES:,}); choose a part with stage= and microbatch=, use "
            'detail="modules", or save it as .dot'
        )
    return _block(graph, subgraph, run_graphviz(_empty_boxes(subgraph)))


def _lines(node: Node) -> list[str]:
    lines = node_lines(node, lambda name: shortened_name(name, _WIDEST - 36, _NAME, bold=True))
    return [shortened(line, _WIDEST, _NAME, bold=True) for line in lines]


def _size(node: Node) -> tuple[float, float]:
    name, *details = _lines(node)
    widths = [text_width(name, _NAME, bold=True), *(text_width(line, _DETAIL) for line in details)]
    return max(widths) + 16, _LINE * (1 + len(details)) + 8


def _empty_boxes(subgraph: Subgraph) -> str:
    """The subgraph as DOT, with empty boxes. Graphviz measures in 72ths of an inch."""
    parts = ['ranksep=0.28 nodesep=0.22 node [shape=box fixedsize=true label=""]']
    parts.append("edge [arrowsize=0.6]")
    for cell, members in clusters(subgraph).items():
        boxes = []
        for index in members:
            width, height = _size(subgraph.nodes[index])
            boxes.append(f"n{index} [width={width / 72:.3f} height={height / 72:.3f}]")
        if cell:
            head = f'label="task {forward_of(cell)}" labeljust=l fontsize=14 margin=10'
            boxes = [f"subgraph cluster_{cell[0]}_{cell[1]} {{", head, *boxes, "}"]
        parts += boxes
    for number, (source, target, kind) in enumerate(dict.fromkeys(subgraph.edges)):
        if subgraph.nodes[source].label == "order" and kind == "phony":
            # It climbs from the end of one task to the start of the next, which stands beside it.
            parts.append(f"n{target} -> n{source} [id={number} dir=back weight=0]")
        else:
            parts.append(f"n{source} -> n{target} [id={number}]")
    return f"digraph {{ {' '.join(parts + _side_by_side(subgraph))} }}"


def _side_by_side(subgraph: Subgraph) -> list[str]:
    """An invisible row of nodes, with edges that keep the micro-batches in their order."""
    tasks = {
        cell[1]: members
        for cell, members in clusters(subgraph).items()
        if cell and cell[0] == subgraph.stages[0]
    }
    if len(tasks) < 2:
        return []
    return [
        "remincross=false node [width=0 height=0] edge [style=invis]",
        f"{{ rank=same {' -> '.join(f'head{microbatch}' for microbatch in tasks)} }}",
        *(f"head{microbatch} -> n{index}" for microbatch in tasks for index in tasks[microbatch]),
    ]


def _block(graph: Graph, subgraph: Subgraph, layout: dict[str, Any]) -> Block:
    _, _, width, height = map(float, layout["bb"].split(","))

    def point(text: str) -> Point:
        x, y = text.split(",")[-2:]
        return float(x), height - float(y)

    placed = {each["name"]: each for each in layout.get("objects", ())}
    shapes: list[Shape] = []
    titles: list[Shape] = []
    for cell in filter(None, clusters(subgraph)):
        left, low, right, high = map(float, placed[f"cluster_{cell[0]}_{cell[1]}"]["bb"].split(","))
        ref = Ref(forward_of(cell), body=True)
        top = height - high
        shapes.append(Box(left, top, right - left, high - low, None, "memory", 8, ref=ref))
        titles.append(Text(left + 10, top + 13, f"task {ref.task}", "muted", 11, ref=Ref(ref.task)))

    edges = list(dict.fromkeys(subgraph.edges))
    for route in layout.get("edges", ()):
        if route.get("style") == "invis":
            continue
        tip, *curve = map(point, route["pos"].split())
        if route["pos"].startswith("s"):  # the arrow is at the start
            curve.reverse()
        edge = edges[int(route["id"])]
        shapes += edge_shapes(graph, edge, [*curve, curve[-1], tip, tip])
    failed = graph.failed_node
    for index, node in subgraph.nodes.items():
        shapes += _node(index, node, *point(placed[f"n{index}"]["pos"]), index == failed)
    # A curve may swing out of the size that Graphviz reports.
    xs = [x for shape in shapes if isinstance(shape, Path) for x, _ in shape.points]
    looks = set(map(look_of, subgraph.nodes.values()))
    return Block(shapes + titles, min([0, *xs]), max([width, *xs]), 0, height, looks)


def _node(index: int, node: Node, x: float, y: float, has_failed: bool) -> list[Shape]:
    look, (width, height) = LOOKS[look_of(node)], _size(node)
    labels: list[Shape] = []
    for row, line in enumerate(_lines(node)):
        middle = y - height / 2 + 4 + _LINE * (row + 0.5)
        size = _DETAIL if row else _NAME
        labels.append(Text(x, middle, line, look.text, size, "middle", bold=not row))
    task, tip = forward_task(node), node_tip([node])
    cross = mark("failure", x - width / 2, y - height / 2) if has_failed else []
    return [
        *tagged([look.box(x, y, width, height)], Ref(task, nodes=(index,), role="box"), tip),
        *tagged(labels, Ref(task, nodes=(index,), role="label"), tip),
        *tagged(cross, Ref(task, nodes=(index,))),
    ]
