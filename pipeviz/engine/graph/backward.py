"""One task's backward under `step`: whole (B), or as input gradient (I) and weight gradient (W).

    input ──▶ Addmm ──▶ Relu ──▶ Addmm ──▶ output       I walks the top row, right to left
                ▲                  ▲
              weight             weight                 W does the branches below

The previous stage waits only for I, so W can be put off to fill a bubble. A node such as Addmm
serves both: I keeps the gradient that reached it, and W asks it for its other half.

Some graphs cannot be split. torch's own checkpoint would recompute its layers once for I and again
for W, and compiled code frees its activations in the first pass. There I does all the work.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from pipeviz.engine import torch_internals
from pipeviz.engine.graph.plumbing import Gradient
from pipeviz.engine.graph.reentrant import gradients_by_accumulation, is_reentrant
from pipeviz.engine.graph.walk import walk
from pipeviz.engine.runtime.observer import NOBODY, current_observer
from pipeviz.engine.torch_internals import AccumulateGrad, Node

Seeded = list[tuple[GradientEdge, Tensor]]  # places in the graph, and the gradients arriving there


class Backward:
    """The graph between a task's outputs, whose gradients have arrived, and its inputs."""

    def __init__(
        self, outputs: Seeded, inputs: Sequence[GradientEdge], parameters: Iterable[Tensor] = ()
    ) -> None:
        self._outputs, self._inputs = outputs, list(inputs)
        self.nodes = walk(edge.node for edge, _ in outputs)
        input_nodes = {edge.node for edge in inputs}
        # Parameters, and anything else that the task read and that wants a gradient.
        self._weight_nodes = [
            node for node in self.nodes if type(node) is AccumulateGrad and node not in input_nodes
        ]
        one_of_each = {type(node): node for node in self.nodes}.values()
        self._is_reentrant = any(map(is_reentrant, one_of_each))
        if self._is_reentrant:  # the layers inside are not in the graph until backward runs them
            hidden = [torch_internals.leaf_edge(it).node for it in parameters if it.requires_grad]
            self._weight_nodes = list(dict.fromkeys(self._weight_nodes + hidden))
        self.weights: list[Tensor] = [node.variable for node in self._weight_nodes]
        # A tensor that the layers captured from outside has a graph that every task needs.
        # Dropping this object frees the rest, so only `torch.compile` cares.
        self._keeps_graph = not any(map(torch_internals.is_compiled_node, one_of_each))
        self._branch_seeds: Seeded = []
        self._half_done: list[tuple[Node, Sequence[Gradient], list[int]]] = []
        self._of_weights: Sequence[Gradient] | None = None

    @property
    def is_unsplit(self) -> bool:
        """Whether I has done W's work too."""
        return self._of_weights is not None

    def full(self) -> tuple[Sequence[Gradient], Sequence[Gradient]]:
        """B: the gradients of the inputs and of the weights."""
        find = gradients_by_accumulation if self._is_reentrant else _gradients
        leaves = self._inputs + self._weight_edges()
        found = _reported(leaves, find(self._outputs, leaves, self._keeps_graph))
        return found[: len(self._inputs)], found[len(self._inputs) :]

    def of_inputs(self) -> Sequence[Gradient]:
        """I: the gradients of the inputs."""
        if not self._can_be_split():
            of_inputs, self._of_weights = self.full()
            return of_inputs
        path = self._input_path()
        self._branch_seeds = [(edge, seed) for edge, seed in self._outputs if edge.node not in path]
        shared = {node: at for node in self.nodes if node in path and (at := _branches(node, path))}
        hooks = []
        for node, branches in shared.items():
            if torch_internals.is_python_node(node):  # it cannot do half its work
                hooks.append(node.register_hook(partial(self._keep_results, node, branches)))
            else:
                hooks.append(node.register_prehook(partial(self._keep_arrivals, node, branches)))
        on_path = [(edge, seed) for edge, seed in self._outputs if edge.node in path]
        try:
            return _reported(self._inputs, _gradients(on_path, self._inputs, keep_graph=True))
        finally:
            for hook in hooks:
                hook.remove()

    def of_weights(self) -> Sequence[Gradient]:
        """W: the gradients of the weights, from what I kept."""
        if self._of_weights is not None:
            return self._of_weights

        def finish_nodes() -> None:
            for node, received, branches in self._half_done:
                given = torch_internals.call_node(node, received)
                current_observer.get().ran(node, given)
                self._keep_results(node, branches, given)

        wanted = [
            GradientEdge(*node.next_functions[branch])
            for node, _, branches in self._half_done
            for branch in branches
        ]
        _during_backward(finish_nodes, wanted)
        leaves = self._weight_edges()
        return _reported(leaves, _gradients(self._branch_seeds, leaves, keep_graph=True))

    def kept(self) -> list[Tensor]:
        """The gradients that wait here between I and W."""
        arrivals = [each for _, received, _ in self._half_done for each in received]
        arrivals += self._of_weights or ()
        return [seed for _, seed in self._branch_seeds] + [g for g in arrivals if g is not None]

    def _can_be_split(self) -> bool:
        if self._is_reentrant or not self._keeps_graph:
            return False
        return not any(map(torch_internals.is_in_torchs_checkpoint, self.nodes))

    def _weight_edges(self) -> list[GradientEdge]:
        return [GradientEdge(node, 0) for node in self._weight_nodes]

    def _input_path(self) -> set[Node]:
        """The nodes from which an input can be reached."""
        users = defaultdict(list)
        for node in self.nodes:
            for source, _ in node.next_functions:
                users[source].append(node)
        path, stack = set(), [edge.node for edge in self._inputs]
        while stack:
            if (node := stack.pop()) not in path:
                path.add(node)
                stack += users[node]
        return path

    def _keep_arrivals(self, node: Node, branches: list[int], received: Sequence[Gradient]) -> None:
        self._half_done.append((node, received, branches))

    def _keep_results(
        self, node: Node, branches: list[int], given: Sequence[Gradient], *_: Any
    ) -> None:
        for branch in branches:
            if (gradient := given[branch]) is not None:
                self._branch_seeds.append((GradientEdge(*node.next_functions[branch]), gradient))


def _branches(node: Node, path: set[Node]) -> list[int]:
    """Which of a node's edges leave the input path."""
    sources = (source for source, _ in node.next_functions)
    return [at for at, source in enumerate(sources) if source is not None and source not in path]


def _gradients(
    seeded: Seeded, wanted: Sequence[GradientEdge], keep_graph: bool
) -> Sequence[Gradient]:
    roots, seeds = [edge for edge, _ in seeded], [seed for _, seed in seeded]
    return torch_internals.gradients(roots, seeds, wanted, keep_graph=keep_graph)


def _reported(leaves: Sequence[GradientEdge], found: Sequence[Gradient]) -> Sequence[Gradient]:
    """These gradients were taken before the leaves' nodes could run, so no hook tells of them."""
    if (observer := current_observer.get()) is not NOBODY:
        for leaf, gradient in zip(leaves, found, strict=True):
            if gradient is not None:
                observer.ran(leaf.node)
    return found


def _during_backward(work: Callable[[], None], wanted: Sequence[GradientEdge]) -> None:
    """Do `work` inside a backward pass that wants these gradients and can reach none of them.

    A node computes just what the running pass wants. Starting the pass at the nodes themselves
    would not do: with a weight that is used twice, autograd would walk the input path again.
    """
    start = torch.zeros((), device="cpu", requires_grad=True)
    end = start.clone()
    end.register_hook(lambda _: work())
    torch_internals.gradients([end], [start.detach()], [get_gradient_edge(start), *wanted])
