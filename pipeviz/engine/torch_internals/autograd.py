"""Autograd's nodes, and the backward pass that is running."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, get_gradient_edge

from pipeviz.engine.torch_internals.modes import unseen
from pipeviz.engine.torch_internals.probing import needs

Node = Any  # torch's stubs give it no usable type

_RUN_BACKWARD = "torch.autograd.graph._engine_run_backward"

# ---- Nodes


def _number_after_a_new_node() -> int:
    with unseen(), torch.inference_mode(False), torch.enable_grad():
        return node_number(torch.zeros((), device="cpu", requires_grad=True).clone().grad_fn) + 1


@needs("torch.autograd._get_sequence_nr", otherwise=_number_after_a_new_node)
def next_node_number() -> int:
    """The number that this thread will give its next autograd node."""
    return torch.autograd._get_sequence_nr()


@needs("Node._sequence_nr")
def node_number(node: Node) -> int:
    """Of the nodes that are ready, autograd runs the one with the highest number."""
    return node._sequence_nr()


@needs("Node._set_sequence_nr", otherwise=lambda node, number: None)
def set_node_number(node: Node, number: int) -> None:
    node._set_sequence_nr(number)


@needs("torch._C.DisableTorchFunctionSubclass", otherwise=get_gradient_edge)
def leaf_edge(leaf: Tensor) -> GradientEdge:
    """`get_gradient_edge` for a leaf. On a tensor subclass, that alone finds the wrong node."""
    with torch._C.DisableTorchFunctionSubclass():
        return get_gradient_edge(leaf)


def is_python_node(node: Node) -> bool:
    """Whether the node belongs to an `autograd.Function` written in Python."""
    return isinstance(node, BackwardCFunction)


def is_compiled_node(node: Node) -> bool:
    """Whether the node is `torch.compile`'s, which may refuse a pass that keeps the graph."""
    return type(node).__name__ == "CompiledFunctionBackward"


@needs("Node._input_metadata")
def node_outputs(node: Node) -> tuple[tuple[torch.dtype, tuple[int, ...]], ...]:
    """The dtype and shape of what the node's forward returned."""
    outputs = node._input_metadata
    return tuple([(it.dtype, () if it.is_nested_tensor else tuple(it.shape)) for it in outputs])


@functools.cache
def _saved_attributes(node_type: type) -> list[tuple[str, str]]:
    prefix = "_raw_saved_"
    return [(name, name.removeprefix(prefix)) for name in dir(node_type) if name.startswith(prefix)]


def saved_by(node: Node) -> list[tuple[str, Any]]:
    """What a node saved, by name: a tensor, or what a pack hook gave. No unpack hook runs."""
    found = []
    # A Python node's class must stay out of the cache: it may close over tensors.
    node_type = BackwardCFunction if isinstance(node, BackwardCFunction) else type(node)
    for attribute, name in _saved_attributes(node_type):  # type: ignore[arg-type]
        try:
            saved = getattr(node, attribute)
        except RuntimeError:  # backward has freed it
            continue
        for entry in saved if isinstance(saved, tuple) else (saved,):
            if entry is not None and (data := entry.data) is not None:
                found.append((name, data))
    return found


def is_in_torchs_checkpoint(node: Node) -> bool:
    """Whether torch's non-reentrant checkpoint has dropped what this node saved."""
    return any(type(data).__module__ == "torch.utils.checkpoint" for _, data in saved_by(node))


def ends_torchs_recompute(error: BaseException) -> bool:
    """Whether torch's checkpoint raised this to stop a recompute that has made all it needs."""
    return type(error).__name__ == "_StopRecomputationError"


def call_node(node: Node, received: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    """Run a built-in node, hooks aside. It computes only what the running backward pass wants."""
    given = node(*received)
    return given if isinstance(given, tuple) else (given,)


# ---- The backward pass


@needs("torch._C._current_graph_task_id")
def backward_pass_id() -> int | None:
    """A number for the backward pass that is running this code; None outside of one."""
    number = torch._C._current_graph_task_id()
    return None if number == -1 else number


@needs("torch._C._autograd._get_current_graph_task_keep_graph", otherwise=lambda: True)
def backward_keeps_graph() -> bool:
    """Whether the running backward pass was asked to retain the graph."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


@needs("torch.autograd.Variable._execution_engine.queue_callback")
def after_backward(callback: Callable[[], None]) -> None:
    """Call back when the running backward pass has ended without an error."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


AroundBackward = Callable[[list[Node]], AbstractContextManager[None]]
_watchers: list[AroundBackward] = []
_watchers_lock = threading.Lock()


def _watched(run: Callable[..., Any], roots: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    with unseen():
        nodes = [root.grad_fn if isinstance(root, Tensor) else root.node for root in roots]
    with ExitStack() as scope:
        for around in list(_watchers):
            scope.enter_context(around([node for node in nodes if node is not None]))
        return run(roots, *args, **kwargs)


@needs("torch.autograd._engine_run_backward", otherwise=lambda around: nullcontext())
@contextmanager
def watching_backward(around: AroundBackward) -> Iterator[None]:
    """Run each `backward()` and `autograd.grad`, on any thread, inside `around(its roots)`.

    torch has no hook for the start of a pass, so the one function that both call is wrapped.
    """
    names = vars(torch.autograd)
    with _watchers_lock:
        if not _watchers:
            names["_engine_run_backward"] = functools.partial(
                _watched, names["_engine_run_backward"]
            )
        _watchers.append(around)
    try:
        yield
    finally:
        with _watchers_lock:
            _watchers.remove(around)
            if not _watchers:
                (names["_engine_run_backward"],) = names["_engine_run_backward"].args


@needs("torch._C._warn_on_accumulate_grad_stream_mismatch", otherwise=nullcontext)
@contextmanager
def allowing_leaves_on_other_streams() -> Iterator[None]:
    """Switch off autograd's warning about a gradient that reaches a leaf from another stream."""
    warned = torch._C._warn_on_accumulate_grad_stream_mismatch()
    torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False)
    try:
        yield
    finally:
        if warned:  # of two that overlap, only the first may switch it on again
            torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(True)


def _public_gradients(roots: Any, seeds: Any, wanted: Any, *, keep_graph: bool = True) -> Any:
    if not roots or not wanted:
        return (None,) * len(wanted)
    shapes = [
        root.shape if isinstance(root, Tensor) else node_outputs(root.node)[root.output_nr][1]
        for root in roots
    ]
    seeds = [seed.sum_to_size(shape) for seed, shape in zip(seeds, shapes, strict=True)]
    return torch.autograd.grad(roots, wanted, seeds, keep_graph, allow_unused=True)


@needs(_RUN_BACKWARD, otherwise=_public_gradients)
def gradients(
    roots: Sequence[Tensor | GradientEdge],
    seeds: Sequence[Tensor],
    wanted: Sequence[GradientEdge],
    *,
    keep_graph: bool = True,
) -> tuple[Tensor | None, ...]:
    """`autograd.grad`, which here also sums a broadcast seed down to its root's shape."""
    if not roots or not wanted:
        return (None,) * len(wanted)
    return torch.autograd.graph._engine_run_backward(
        tuple(roots), tuple(seeds), keep_graph, False, tuple(wanted), True, accumulate_grad=False
    )


def _public_accumulate(roots: Any, seeds: Any, *, keep_graph: bool = False) -> None:
    if roots:
        torch.autograd.backward(roots, seeds, keep_graph)


@needs(_RUN_BACKWARD, otherwise=_public_accumulate)
def accumulate(
    roots: Sequence[Tensor | GradientEdge], seeds: Sequence[Tensor], *, keep_graph: bool = False
) -> None:
    """`autograd.backward`, without the shape checks whose first use imports sympy."""
    if roots:
        torch.autograd.graph._engine_run_backward(
            tuple(roots), tuple(seeds), keep_graph, False, (), True, accumulate_grad=True
        )


def checkpointing_hooks(
    pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]
) -> AbstractContextManager[Any]:
    """Saved-tensor hooks that torch takes for a checkpoint's own, and not for the user's.

    From torch 2.16 on, its selective checkpoint refuses to run under any others.
    """
    vars(pack).update(_checkpoint_internal=True, _user_hooks=None)
    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
