"""Runs one micro-batch forward and backward, and notes where work is done and memory is kept.

A *place* counts the calls of modules: place 7 is all that runs from the seventh call until the
eighth. A stage is a range of places, so any cut can be added up afterwards.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from pipeviz.engine import torch_internals
from pipeviz.engine.fidelity.state.writes import memory_of
from pipeviz.engine.graph.walk import leaf_of, walk
from pipeviz.engine.microbatch import Batch
from pipeviz.engine.nested import map_tensors, tensors_in
from pipeviz.engine.partition.watching.arguments import as_arguments, without_cache
from pipeviz.engine.partition.watching.errors import line_of_error
from pipeviz.engine.partition.work import work_of
from pipeviz.planning.weightless import NeedsNumbers, Weightless
from pipeviz.trace.wording import counted


@dataclass(eq=False)
class Memory:
    """One storage. `made_at` is a place: None for a weight, and -1 for the batch."""

    bytes: int
    made_at: int | None
    used_at: set[int] = field(default_factory=set)
    saved_at: set[int] = field(default_factory=set)  # for backward
    is_saved_by_loss: bool = False  # which no checkpoint drops
    has_gradient: bool = False
    numbers: int = 0  # of a weight


@dataclass
class BackwardNode:
    """One node of the backward pass. Two places tell, for any cut, whether I or W runs it.

    `oldest` is the first place that it depends on: if that lies before its stage, it leads to the
    stage's input. `branch` is the same for the source that reaches back least, and infinite for a
    weight: if that lies inside the stage, a branch for W leaves here.
    """

    place: int
    oldest: int
    branch: float
    work: int = 0
    gradients: list[Memory] = field(default_factory=list)  # those that arrived at it


class Call(NamedTuple):
    """A module is called, and a place begins."""

    name: str
    module: nn.Module
    is_repeat: bool


@dataclass(frozen=True)
class Counts:
    """What one of the largest micro-batches did."""

    model: nn.Module
    rows: int
    microbatches: int
    calls: list[Call]
    work: list[int]  # of the forward, by place
    nodes: list[BackwardNode]
    memory: list[Memory]
    recomputed: int  # the part of the nodes' work that repeats the forward
    notes: tuple[str, ...]

    @property
    def flops(self) -> float:
        """Of the whole step, forward and backward."""
        largest = -(-self.rows // self.microbatches)
        backward = sum(node.work for node in self.nodes) - self.recomputed
        return (sum(self.work) + backward) * self.rows / largest


def count(
    weightless: Weightless,
    batch: Any,
    target: Any,
    loss_fn: Callable[[Any, Any], Tensor] | None,
    microbatches: int,
) -> Counts:
    """Count the first micro-batch of `batch`."""
    model = weightless.model
    if loss_fn is None and target is not None:
        raise TypeError("a target needs its loss_fn= too")
    whole = Batch.of_inputs((as_arguments(model, batch), target))
    if microbatches > whole.rows:
        raise ValueError(
            f"the batch has {counted(whole.rows, 'row')}, too few for {microbatches} "
            "micro-batches: give the whole step's batch"
        )
    first = whole.scatter(whole.even_sizes(microbatches))[0].value
    (args, kwargs), target = map_tensors(weightless.on_cpu, first)
    counter = _Counter(model, tensors_in((args, kwargs)))
    weightless.watch = counter.on_operator
    with _explaining(), torch.random.fork_rng(devices=()), torch.enable_grad(), weightless:
        with counter.in_forward():
            output = model(*args, **without_cache(model, args, kwargs))
            counter.is_in_loss = True
            loss = loss_fn(output, target) if loss_fn else _own_loss(output)
            ends = tensors_in(output if loss is None else loss)
            roots = [each for each in ends if each.requires_grad]
        if not roots:
            raise ValueError("nothing that the model returns needs a gradient, so it cannot train")
        counter.run_backward(roots)

    notes = {
        "No loss is counted: put labels in the batch, or give target= and loss_fn=.": loss is None,
        "Every micro-batch is taken as large as the first.": bool(whole.rows % microbatches),
        "The model checkpoints its own layers. Turn that off to compare the modes here, as their "
        "recomputes come on top.": bool(counter.recomputed),
        "An LSTM’s fused kernel keeps a workspace that is not counted, and may be ten times its "
        "activations.": "mkldnn_rnn_layer" in counter.operators,
        "Choices such as a router’s are taken as even.": weightless.made_up_choices,
        "Attention keeps its whole matrix of scores here, as a CPU does with dropout. A GPU’s "
        "fused kernel keeps less.": "_safe_softmax" in counter.operators,
    }
    found = counter.calls, counter.work, counter.nodes, counter.memory, counter.recomputed
    return Counts(model, whole.rows, microbatches, *found, tuple(filter(notes.get, notes)))


def _own_loss(output: Any) -> Tensor | None:
    """A `ModelOutput`'s, or a number that the model returns, alone or among other things."""
    named = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    scalars = (each for each in tensors_in(output) if not each.dim() and each.requires_grad)
    return named if isinstance(named, Tensor) else next(scalars, None)


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except NeedsNumbers as error:
        raise ValueError(
            f"the model reads numbers that depend on its weights, and a plan has none:\n"
            f"  {line_of_error(error)}\n"
            "Leave that line out while you plan, or record a small version of the model."
        ) from None
    except RuntimeError as error:
        line = line_of_error(error)
        error.add_note(f"Raised while pipeviz counted one micro-batch, at\n  {line}")
        raise


class _Counter:
    """Hears every operator, every call of a module, and every tensor that is saved."""

    def __init__(self, model: nn.Module, inputs: Sequence[Tensor]) -> None:
        self.calls, self.work = [Call("", model, False)], [0]
        self.nodes: list[BackwardNode] = []
        self.memory: list[Memory] = []
        self.operators: set[str] = set()
        self.is_in_loss, self.recomputed = False, 0
        self._model, self._known = model, WeakIdKeyDictionary()
        self._first_nodes = [0]  # by place, the number of the first autograd node that it can make
        self._called: set[str] = set()
        self._running: BackwardNode | None = None
        for weight in (*model.parameters(), *model.buffers()):
            memory = self._memory(weight, made_at=None)
            memory.has_gradient, memory.numbers = weight.requires_grad, weight.numel()
        for tensor in inputs:
            self._memory(tensor, made_at=-1)

    @property
    def _place(self) -> int:
        return len(self.calls) - 1

    def _memory(self, tensor: Tensor, made_at: int | None) -> Memory:
        storage = memory_of(tensor)
        if storage not in self._known:
            self._known[storage] = Memory(tensor.untyped_storage().nbytes(), made_at)
            if self._running is None:  # gradients are counted by the node that they reach
                self.memory.append(self._known[storage])
        return self._known[storage]

    def on_operator(self, name: str, arguments: Any, output: Any) -> None:
        work = work_of(name, arguments[0], output)
        if self._running:
            self._running.work += work
            self.recomputed += work * torch.is_grad_enabled()  # by torch's own checkpoint
            return
        self.operators.add(name)
        self.work[-1] += work
        for tensor in tensors_in(arguments):
            memory = self._memory(tensor, self._place)
            memory.used_at.add(self._place)
            memory.has_gradient |= tensor.requires_grad
        for tensor in tensors_in(output):
            self._memory(tensor, self._place)

    @contextmanager
    def in_forward(self) -> Iterator[None]:
        def save(tensor: Tensor) -> Tensor:
            memory = self._memory(tensor, self._place)
            if self.is_in_loss:
                memory.is_saved_by_loss = True
            else:
                memory.saved_at.add(self._place)
            return tensor.detach()

        with ExitStack() as stack:
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(save, lambda it: it))
            for name, module in list(self._model.named_modules())[1:]:
                stack.callback(module.register_forward_pre_hook(partial(self._enter, name)).remove)
            yield
        self._place_idle_weights()

    def _enter(self, name: str, module: nn.Module, _: Any) -> None:
        self.calls.append(Call(name, module, name in self._called))
        self._called.add(name)
        self.work.append(0)
        self._first_nodes.append(torch_internals.next_node_number())

    def _place_idle_weights(self) -> None:
        """A weight that this batch did not use, such as an expert's, lies with its module."""
        for place, call in reversed(list(enumerate(self.calls))):
            for weight in (*call.module.parameters(), *call.module.buffers()):
                if not (used_at := self._memory(weight, None).used_at):
                    used_at.add(place)

    def run_backward(self, roots: list[Tensor]) -> None:
        graph = walk(root.grad_fn for root in roots)
        found: dict[Any, BackwardNode] = {}
        # A node's sources were made before it. A weight depends on no place.
        inner = [node for node in graph if leaf_of(node) is None]
        for node in sorted(inner, key=torch_internals.node_number):
            place = bisect_right(self._first_nodes, torch_internals.node_number(node)) - 1
            sources = [source for source, _ in node.next_functions if source is not None]
            ages = [found[source].oldest if source in found else inf for source in sources]
            found[node] = BackwardNode(place, int(min(place, *ages)), max(ages))
            node.register_prehook(partial(self._before_node, found[node]))
        self.nodes, self._running = list(found.values()), BackwardNode(0, 0, 0)
        leaves = [leaf for leaf in map(leaf_of, graph) if leaf is not None]
        # Not `autograd.grad`, which torch's reentrant checkpoint refuses.
        torch.autograd.backward(roots, list(map(torch.empty_like, roots)))
        for leaf in leaves:
            leaf.grad = None

    def _before_node(self, node: BackwardNode, gradients: Sequence[Tensor | None]) -> None:
        self._running = node
        node.gradients = [self._memory(each, node.place) for each in gradients if each is not None]
