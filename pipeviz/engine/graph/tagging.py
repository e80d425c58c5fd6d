"""Notes on each autograd node which task and layer made it.

Nodes are tagged whether or not anyone records, so that any output can be drawn later.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from torch import Tensor

from pipeviz.engine.runtime.task_id import TaskId
from pipeviz.engine.torch_internals import (
    Node,
    is_profiling,
    next_node_number,
    node_number,
    set_node_number,
)
from pipeviz.trace.graph import NodeKind

TAG = "pipeviz.tag"

# Autograd runs the ready node with the highest number, and each thread counts from zero, so it
# would hop between the stages by accident of their counts. With every layer's node ranked above all
# plumbing, it finishes one task before it begins the next, in the same order on every run.
_ABOVE_PLUMBING = 1 << 62


class Tag(NamedTuple):
    """What the engine knows about a node. `portal` is the number of a portal node's portal."""

    kind: NodeKind
    task_id: TaskId | None = None
    layer: str | None = None
    label: str | None = None
    portal: int | None = None


def set_tag(node: Node, tag: Tag) -> None:
    node.metadata[TAG] = tag


def tag_of(node: Node) -> Tag | None:
    return node.metadata.get(TAG)


class NodeTagger:
    """Tags the nodes that this thread makes for one forward task, by the numbers that they get."""

    def __init__(self, task_id: TaskId, inputs: Iterable[Tensor]) -> None:
        self.task_id: TaskId | None = task_id
        self._inputs = {tensor.grad_fn for tensor in inputs}
        # Each layer's tag, and the number of its first node.
        self._tags = [Tag("op", task_id)]
        self._first_numbers = [next_node_number()]

    def close(self) -> None:
        """The task has ended. Copies of its context live on, and must not hold its graph."""
        self.task_id, self._inputs = None, set()

    def begin_layer(self, name: str | None) -> None:
        self._first_numbers.append(next_node_number())
        self._tags.append(Tag("op", self.task_id, name))

    @contextmanager
    def layer(self, name: str) -> Iterator[None]:
        """Count a block as a layer. An error leaves the task in it, to be named."""
        assert self.task_id
        enter_layer(self.task_id, name)
        yield
        enter_layer(self.task_id, None)

    def claim(self, outputs: Iterable[Tensor]) -> None:
        """Tag this task's operator nodes that lead to `outputs`, and rank them above plumbing."""
        self._claim([tensor.grad_fn for tensor in outputs])

    def adopt(self, plumbing: Node) -> None:
        """Plumbing that is made among this task's layers ranks with them."""
        self._claim([source for source, _ in plumbing.next_functions])
        set_node_number(plumbing, node_number(plumbing) + _rise())

    def _claim(self, unvisited: list[Node | None]) -> None:
        starts, end, rise = self._first_numbers, next_node_number(), _rise()
        for node in unvisited:  # it grows as we go
            if node is None or not starts[0] <= (number := node_number(node)) < end:
                continue
            notes = node.metadata
            if TAG not in notes and node not in self._inputs:
                notes[TAG] = self._tags[bisect_right(starts, number) - 1]
                set_node_number(node, number + rise)
                for source, _ in node.next_functions:
                    unvisited.append(source)


current_tagger: ContextVar[NodeTagger | None] = ContextVar("tagger", default=None)


def tagger_of(task_id: TaskId | None) -> NodeTagger | None:
    """The task's tagger, if this thread is in the middle of that task's forward."""
    tagger = current_tagger.get()
    return tagger if tagger and task_id and tagger.task_id is task_id else None


def enter_layer(task_id: TaskId, name: str | None) -> None:
    """From now on, the task's errors and new nodes belong to this layer."""
    task_id.layer = name
    if tagger := tagger_of(task_id):
        tagger.begin_layer(name)


def _rise() -> int:
    # The profiler pairs forward with backward operators by their numbers.
    return 0 if is_profiling() else _ABOVE_PLUMBING
