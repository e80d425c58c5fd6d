"""What edges and nodes stand for and say, in every detail of the graph."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from pipeviz.trace.graph import Edge, Graph, Node
from pipeviz.views.drawing.page import Key
from pipeviz.views.drawing.shapes import Point, Ref, Shape
from pipeviz.views.graph.subgraph import cell_of, forward_of
from pipeviz.views.looks import LINES, line, line_key

_MAX_TENSORS = 4  # listed in one box
_PHONY_MAKERS = ("fork", "recompute", "portal_blue", "portal_copy")


def forward_task(node: Node) -> str | None:
    """The action that made a node, as text."""
    cell = cell_of(node)
    return forward_of(cell) if cell else None


def edge_shapes(
    graph: Graph, edge: Edge, curve: Sequence[Point], opacity: float = 1
) -> list[Shape]:
    """An edge along a curve, with an arrowhead at its end."""
    source, target = graph.nodes[edge.source], graph.nodes[edge.target]
    ref = Ref(forward_task(target), forward_task(source), (edge.source, edge.target), edge.kind)
    skip = source.label if source.kind == "portal_blue" else None
    tip = f"skip “{skip}”" if skip else ""
    return [
        replace(each, ref=ref, tip=tip, opacity=opacity) for each in line(edge.kind, tuple(curve))
    ]


def edge_keys(graph: Graph, edges: Iterable[Edge]) -> list[Key]:
    """The legend's entries for the kinds of these edges."""
    kinds = set()
    skips: dict[str, None] = {}
    for edge in edges:
        kinds.add(edge.kind)
        if edge.kind == "portal" and (skip := graph.nodes[edge.source].label):
            skips[f"“{skip}”"] = None
    labels = {kind: "" for kind in LINES if kind in kinds}
    if 0 < len(skips) <= 4:
        noun = "skip" if len(skips) == 1 else "skips"
        labels["portal"] = f"{noun} {', '.join(skips)}, hidden from autograd"
    return [line_key(kind, label) for kind, label in labels.items()]


def node_tip(nodes: Sequence[Node]) -> str:
    """What to say under the pointer about one node, or about several folded into a box."""
    if len(nodes) > 1:
        layers = dict.fromkeys(node.layer for node in nodes if node.layer)
        return f"{len(nodes)} nodes" + (f" of layers {', '.join(layers)}" if layers else "")
    (node,) = nodes
    return "\n".join(filter(None, [node.name, node.label, *map(str, node.outputs)]))


def node_lines(node: Node, fit: Callable[[str], str] = str) -> list[str]:
    """A node's name, and then its layer, its shapes and what it saved. `fit` shortens a name."""
    if node.kind == "leaf":
        lines = [fit(node.label or node.name)]
    else:
        # A Sequential's layers have only numbers, and "in 3" would be hard to read.
        place = "layer" if node.layer and node.layer.isdigit() else "in"
        origin = f"{place} {fit(node.layer)}" if node.layer else fit(node.label or "")
        lines = [node.name, *filter(None, [origin])]
    kinds = Counter(
        "phony" if tensor.shape == (0,) and node.kind in _PHONY_MAKERS else str(tensor)
        for tensor in node.outputs
    )
    outputs = [f"{count} × {text}" if count > 1 else text for text, count in kinds.items()]
    saved = [
        f"{'dropped' if dropped else 'saved'} {name}: {list(tensor.shape)}"
        for name, tensor, dropped, _ in node.saved
    ]
    for tensors in (outputs, saved):
        if len(tensors) > _MAX_TENSORS:
            tensors[_MAX_TENSORS - 1 :] = [f"and {len(tensors) - _MAX_TENSORS + 1} more"]
        lines += tensors
    return lines


def look_of(node: Node) -> str:
    """The name of a node's look."""
    if node.kind != "op":
        return node.kind
    return "dropped" if any(saved.dropped for saved in node.saved) else "operator"
