"""Where in a pipeline code is running, and which task made which autograd node.

Nodes are tagged whether or not anyone records, so that any output can be drawn later.
"""

import weakref
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from pipeviz.engine import torch_internals
from pipeviz.engine.torch_internals import Node
from pipeviz.engine.walk import walk
from pipeviz.trace.graph import NodeKind

T = TypeVar("T")

# Autograd runs the ready node with the highest number, and each thread counts from zero, so it
# would hop between the stages by accident of their counts. With every layer's node ranked above all
# plumbing, it finishes one task before it begins the next, in the same order on every run.
_ABOVE_PLUMBING = 1 << 62


@dataclass(eq=False)
class Origin:
    """One call of a pipeline. The graph must not keep the model alive, hence the weak reference."""

    pipe: "weakref.ref[Any]"
    stages: int
    microbatches: int


class Place:
    """One stage working on one micro-batch."""

    def __init__(self, origin: Origin, stage: int, microbatch: int) -> None:
        self.origin, self.stage, self.microbatch = origin, stage, microbatch
        self.layer: str | None = None  # the one that is running
        # While the task is being built: each layer's tag, and the number of its first node.
        self._tags: list[Tag] = []
        self._first_numbers: list[int] = []
        self._inputs: set[Node] = set()

    @contextmanager
    def building(self, inputs: Iterable[Tensor]) -> Iterator[None]:
        """While this is open, nodes that this thread makes belong to this task."""
        self._inputs = {tensor.grad_fn for tensor in inputs}
        self._first_numbers, self._tags = [torch_internals.next_node_number()], [Tag("op", self)]
        try:
            yield
        finally:
            self._inputs, self._first_numbers, self._tags = set(), [], []

    def enter_layer(self, name: str | None) -> None:
        self.layer = name
        if self._first_numbers:
            self._first_numbers.append(torch_internals.next_node_number())
            self._tags.append(Tag("op", self, name))

    def claim(self, roots: Iterable[Node | None]) -> None:
        """Tag this task's operator nodes that lead to `roots`, and rank them above plumbing."""
        first, end, rise = self._first_numbers[0], torch_internals.next_node_number(), _rise()

        def is_new(node: Node) -> bool:
            is_made_here = first <= torch_internals.node_number(node) < end
            return is_made_here and node not in self._inputs and _TAG not in node.metadata

        for node in walk(roots, is_new):
            number = torch_internals.node_number(node)
            set_tag(node, self._tags[bisect_right(self._first_numbers, number) - 1])
            torch_internals.set_node_number(node, number + rise)

    def adopt(self, plumbing: Node) -> None:
        """Plumbing that is made among this task's layers ranks with them."""
        if self._first_numbers:
            self.claim([source for source, _ in plumbing.next_functions])
            number = torch_internals.node_number(plumbing)
            torch_internals.set_node_number(plumbing, number + _rise())


def _rise() -> int:
    # The profiler pairs forward with backward operators by their numbers.
    return 0 if torch_internals.is_profiling() else _ABOVE_PLUMBING


class Tag(NamedTuple):
    """What the engine knows about a node. `portal` is the number of a portal node's portal."""

    kind: NodeKind
    place: Place | None = None
    layer: str | None = None
    label: str | None = None
    portal: int | None = None


_TAG = "pipeviz.tag"


def set_tag(node: Node, tag: Tag) -> None:
    node.metadata[_TAG] = tag


def tag_of(node: Node) -> Tag | None:
    return node.metadata.get(_TAG)


current_place: ContextVar[Place | None] = ContextVar("place", default=None)


# These two are classes because every task enters them, and a generator costs three times as much.


class assigned:
    """Give a context variable a value for the length of a block."""

    def __init__(self, variable: ContextVar[T], value: T) -> None:
        self._variable: ContextVar[Any] = variable
        self._value = value

    def __enter__(self) -> None:
        self._token = self._variable.set(self._value)

    def __exit__(self, *error: object) -> None:
        self._variable.reset(self._token)


class noting_errors:
    """Let an exception pass as the same object, with a note that says where it came from."""

    def __init__(self, place: Place | None, work: str) -> None:
        self._place, self._work = place, work

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and (place := self._place):
            layer = f", layer {place.layer}" if place.layer else ""
            task = f"stage {place.stage}, micro-batch {place.microbatch}"
            note = f"Raised in the {self._work} of {task}{layer}."
            if note not in getattr(error, "__notes__", ()):
                error.add_note(note)
