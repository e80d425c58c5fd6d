"""Copies the real autograd graph into plain data.

Holding a node would hold its activations, so each node carries its own index instead.
"""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipeviz.engine import torch_internals
from pipeviz.engine.graph.recomputation import Slot
from pipeviz.engine.graph.tagging import TAG, Tag, tag_of
from pipeviz.engine.graph.walk import leaf_of, walk
from pipeviz.engine.recording import describe
from pipeviz.engine.recording.visits import VisitLog, in_groups
from pipeviz.engine.runtime.task_id import Origin, TaskId
from pipeviz.trace.graph import Edge, Graph, Node, Saved, TensorInfo

_OUTSIDE = Tag("op")

# A node's name, its outputs' dtypes and shapes, and what it saved.
_Look = tuple[str, tuple[Any, ...], tuple[Any, ...]]


class Found(NamedTuple):
    """What a walk came upon that the recorder must follow up."""

    nodes: list[torch_internals.Node]  # the new ones, in the order of their indices
    saved: list[tuple[Tag, Any]]  # tensors and slots, with the tag of the node that saved each
    entrances: list[tuple[Tag, torch_internals.Node]]  # where backward comes into a layer
    exits: list[torch_internals.Node]  # and where it leaves one, if they were asked for


class GraphCapture:
    """The graph of one call, `origin`, and of the plain code around it.

    `add` runs between a model's layers, so it only jots things down; `graph` tidies them up.
    """

    def __init__(
        self,
        parameters: Mapping[int, tuple[str, int | None]],
        *,
        whole: bool = False,
        visits: VisitLog | None = None,
    ) -> None:
        self.origin: Origin | None = None
        self._parameters = parameters
        self._whole = whole  # go on into other calls' nodes
        self._visits = visits  # it hears every captured node run
        self._key = object()
        # By node. Micro-batches repeat each other, so equal looks are kept once.
        self._tags: list[Tag] = []
        self._looks: list[_Look] = []
        self._numbers: list[int] = []
        self._known_looks: dict[_Look, _Look] = {}
        self._links: list[int] = []  # of each edge: source, its output, target, its input
        self._handoffs: list[Edge] = []
        self._leaves: dict[int, tuple[str, int | None] | None] = {}  # a parameter's name and stage
        self._parameter_indices: dict[int, int] = {}  # their nodes come and go

    def __len__(self) -> int:
        return len(self._tags)

    def index(self, node: torch_internals.Node) -> int | None:
        """Where a real node is in the captured graph."""
        return node.metadata.get(self._key)

    def task_of(self, index: int) -> TaskId | None:
        """The task that made a captured node."""
        return self._tags[index].task_id

    def is_reached_from(self, roots: list[torch_internals.Node]) -> bool:
        """Whether a backward pass from `roots` would come to a captured node."""
        if not self._tags:
            return False
        above = walk(roots, lambda node: self.index(node) is None)
        below = [source for node in above for source, _ in node.next_functions if source]
        return any(self.index(node) is not None for node in (*roots, *below))

    def add(self, roots: Iterable[torch_internals.Node | None], *, exits: bool = False) -> Found:
        """Capture what leads to `roots` and is not captured yet."""
        found, key = Found([], [], [], []), self._key
        tags, looks, links, visits = self._tags, self._looks, self._links, self._visits
        unexplored: list[tuple[Any, Tag, int]] = []

        def index_of(node: Any, reached_from: Tag | None) -> int | None:
            notes = node.metadata
            if key in notes:
                return notes[key]
            tag, index, leaf = notes.get(TAG, _OUTSIDE), len(tags), None
            if tag is not reached_from or tag is _OUTSIDE:  # else it is one more node of a layer
                if self._is_foreign(tag) and not self._whole:
                    return None
                if (leaf := leaf_of(node)) is not None:
                    first = self._leaf_index(leaf)
                    if visits is not None:
                        visits.watch_leaf(node, first)
                    if first != index:
                        notes[key] = first
                        return first
                elif tag is not reached_from and tag.kind == "op":
                    found.entrances.append((tag, node))
            notes[key], look = index, _look(node, tag, found)
            looks.append(self._known_looks.setdefault(look, look))
            tags.append(tag)
            self._numbers.append(torch_internals.node_number(node))
            found.nodes.append(node)
            if visits is not None and leaf is None:
                visits.watch(node, index)
            unexplored.append((node, tag, index))
            return index

        for root in filter(None, roots):
            index_of(root, None)
        while unexplored:
            node, tag, target = unexplored.pop()
            for position, (source, output) in enumerate(node.next_functions):
                if source is not None and (start := index_of(source, tag)) is not None:
                    links += start, output, target, position
            if exits and tag.kind == "op" and tag.task_id and _ends_layer(node, tag):
                found.exits.append(node)
        return found

    def hand_off(self, source: torch_internals.Node, leaf: torch_internals.Node) -> None:
        """Add the edge that `step` cut."""
        start, end = self.index(source), self.index(leaf)
        if start is not None and end is not None:
            self._handoffs.append(Edge(start, end, "handoff"))

    def graph(self) -> Graph:
        """Everything so far, as plain data."""
        tags, edges = self._tags, list(self._handoffs)
        ranks = {number: rank for rank, number in enumerate(sorted(set(self._numbers)))}
        nodes = tuple(self._node(at, ranks[number]) for at, number in enumerate(self._numbers))
        data_edges = []
        for source, output, target, position in in_groups(self._links, 4):
            # A tensor with no elements is a phony, whoever made it. A join takes any for one.
            is_phony = any(0 in each.shape for each in nodes[source].outputs[output : output + 1])
            if is_phony or (tags[target].kind == "join" and position == 0):
                edges.append(Edge(source, target, "phony"))
            else:
                edges.append(Edge(source, target))
                data_edges.append((source, target, position))
        blue_ends = {tag.portal: at for at, tag in enumerate(tags) if tag.kind == "portal_blue"}
        edges += [
            Edge(blue_ends[tag.portal], at, "portal")
            for at, tag in enumerate(tags)
            if tag.kind == "portal_orange" and tag.portal in blue_ends
        ]
        visits = self._visits.visits(nodes, data_edges) if self._visits else ()
        return Graph(nodes, tuple(edges), visits)

    def _is_foreign(self, tag: Tag) -> bool:
        return tag.task_id is not None and tag.task_id.origin is not self.origin

    def _leaf_index(self, leaf: Tensor) -> int:
        index, home = len(self._tags), self._parameters.get(id(leaf))
        if home:
            index = self._parameter_indices.setdefault(id(leaf), index)
        self._leaves[index] = home
        return index

    def _node(self, index: int, number: int) -> Node:
        tag, (name, outputs, saved) = self._tags[index], self._looks[index]
        task_id = None if self._is_foreign(tag) else tag.task_id
        stage, microbatch = (task_id.stage, task_id.microbatch) if task_id else (None, None)
        label, stage = self._leaves.get(index) or (tag.label, stage)
        return Node(
            name,
            "leaf" if index in self._leaves else tag.kind,
            stage,
            microbatch,
            tag.layer,
            label,
            tuple(_info(dtype, shape) for dtype, shape in outputs),
            tuple(
                Saved(what, _info(dtype, shape), dropped) for what, dtype, shape, dropped in saved
            ),
            None if index in self._leaves else number,
        )


def _ends_layer(node: torch_internals.Node, tag: Tag) -> bool:
    return all(source is None or tag_of(source) is not tag for source, _ in node.next_functions)


def _look(node: torch_internals.Node, tag: Tag, found: Found) -> _Look:
    saved: tuple[Any, ...] = ()
    for label, value in torch_internals.saved_by(node):
        found.saved.append((tag, value))
        is_dropped = type(value) is Slot
        if is_dropped or (isinstance(value, Tensor) and not value.is_nested):
            saved += ((label, value.dtype, value.shape, is_dropped),)
    name = type(node).__name__
    return node.name() if name == "CppFunction" else name, torch_internals.node_outputs(node), saved


@functools.lru_cache(maxsize=4096)
def _info(dtype: torch.dtype, shape: tuple[int, ...]) -> TensorInfo:
    return TensorInfo(describe.dtype_name(dtype), tuple(shape))
