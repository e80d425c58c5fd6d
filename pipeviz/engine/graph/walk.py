"""Walks the real autograd graph, without recursion: a deep model would overflow the stack."""

from collections.abc import Callable, Iterable

from torch import Tensor

from pipeviz.engine.torch_internals import AccumulateGrad, Node


def walk(roots: Iterable[Node | None], enter: Callable[[Node], bool] | None = None) -> list[Node]:
    """Each node once, from `roots` towards the inputs, stopping at those that `enter` rejects."""
    nodes, seen, stack = [], {None}, list(roots)
    while stack:
        node = stack.pop()
        if node not in seen:
            seen.add(node)
            if enter is None or enter(node):
                nodes.append(node)
                for source, _ in node.next_functions:  # type: ignore[union-attr]
                    stack.append(source)
    return nodes


def leaf_of(node: Node) -> Tensor | None:
    """The tensor whose `.grad` this node fills, if it is such a node."""
    return node.variable if type(node) is AccumulateGrad else None
