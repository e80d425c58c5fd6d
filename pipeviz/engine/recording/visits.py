"""Hears each captured node end in backward: which task ran it, and which inputs got a gradient."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

from torch.utils.hooks import RemovableHandle

from pipeviz.engine import torch_internals
from pipeviz.engine.graph.plumbing import Gradient
from pipeviz.schedules.actions import Action
from pipeviz.trace.graph import Node, Visit


def in_groups(items: Sequence[Any], size: int) -> Iterator[tuple[Any, ...]]:
    """Reads a log that was kept flat, as a tuple for each entry would keep the collector busy."""
    return zip(*[iter(list(items))] * size, strict=True)


class _Pass(NamedTuple):
    number: int
    keeps_graph: bool


class VisitLog:
    """`task_of` tells the task that is running a node; None stands for the node's own B."""

    def __init__(self, task_of: Callable[[int], Action | None] = lambda node: None) -> None:
        self._task_of = task_of
        self._is_open = True
        self._passes: dict[int | None, _Pass] = {}
        # Five items for each visit: the node, its task, its pass, which of its inputs got no
        # gradient, and the time.
        self._ended: list[Any] = []
        self._leaf_hooks: list[RemovableHandle] = []

    def __len__(self) -> int:
        return len(self._ended) // 5

    def watch(self, node: torch_internals.Node, index: int) -> None:
        node.register_hook(partial(VisitLog._ends, self, index))

    def watch_leaf(self, node: torch_internals.Node, index: int) -> None:
        """A leaf's node also serves other graphs, and may live as long as the model."""
        self._leaf_hooks.append(node.register_hook(partial(VisitLog._leaf_ends, self, index)))

    def add(self, index: int, task: Action | None, given: Sequence[Gradient]) -> None:
        """A node has ended, and has `given` these gradients to its inputs."""
        if self._is_open:
            pass_id, passes = torch_internals.backward_pass_id(), self._passes
            if pass_id not in passes:
                keeps = pass_id is not None and torch_internals.backward_keeps_graph()
                passes[pass_id] = _Pass(len(passes), keeps)
            missing = bytes([gradient is None for gradient in given])
            self._ended += index, task, pass_id, missing, perf_counter()

    def close(self) -> None:
        """Hear no more."""
        self._is_open = False
        while self._leaf_hooks:
            self._leaf_hooks.pop().remove()

    def ended(self, since: int = 0) -> list[tuple[int, float]]:
        """Each visit's node and time, as `perf_counter` counts."""
        return [(index, time) for index, _, _, _, time in in_groups(self._ended[5 * since :], 5)]

    def visits(
        self, nodes: Sequence[Node], data_edges: Iterable[tuple[int, int, int]]
    ) -> tuple[Visit, ...]:
        """All so far, as plain data. An edge is its source, its target and the target's input."""
        inputs = defaultdict(list)
        for source, target, position in data_edges:
            inputs[target].append((source, position))
        visits = []
        for index, task, pass_id, missing, _ in in_groups(self._ended, 5):
            number, keeps_graph = self._passes[pass_id]
            served = {source for source, position in inputs[index] if not missing[position]}
            skipped = tuple(sorted({source for source, _ in inputs[index]} - served))
            task = task or nodes[index].backward_task
            visits.append(Visit(index, task, number, skipped, keeps_graph))
        return tuple(visits)

    def _ends(self, index: int, given: Sequence[Gradient], _: Sequence[Gradient]) -> None:
        self.add(index, self._task_of(index), given)

    def _leaf_ends(self, index: int, _: Sequence[Gradient], received: Sequence[Gradient]) -> None:
        if torch_internals.backward_pass_id() in self._passes and received[0] is not None:
            self.add(index, self._task_of(index), ())
