"""Adds up the micro-batches' gradients under `step`, and hands each total over once.

As with one plain `backward()`, a parameter's hooks see only the total, and a step that fails leaves
every `.grad` as it was.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from pipeviz.engine import torch_internals
from pipeviz.engine.graph.backward import Seeded
from pipeviz.engine.graph.plumbing import Gradient
from pipeviz.engine.graph.walk import leaf_of, walk
from pipeviz.engine.runtime.task_id import assigned

_is_part = ContextVar("is_part", default=False)
_hooks_lock, _grad_lock = threading.Lock(), threading.RLock()


class Totals:
    """One sum per stage and weight. Only a stage's own worker adds to it, so the order is fixed."""

    def __init__(self, stages: int) -> None:
        self._sums: list[dict[Tensor, Tensor]] = [{} for _ in range(stages)]

    def add(self, stage: int, weights: Sequence[Tensor], gradients: Sequence[Gradient]) -> None:
        for weight, gradient in zip(weights, gradients, strict=True):
            if gradient is not None:
                _add(self._sums[stage], weight, gradient)

    def deliver(self, others: Seeded, parameters: Iterable[Tensor]) -> None:
        """Add the totals to `.grad`, in one backward pass that also starts from `others`."""
        weights = [weight for sums in self._sums for weight in sums]
        below = [leaf_of(node) for node in walk(edge.node for edge, _ in others)]
        leaves = weights + [leaf for leaf in below if leaf is not None]
        seeded: list[Any] = _summed(others)
        has_hooks = any(map(_hook_tables, weights))
        handovers = self._one_by_one(parameters) if has_hooks else [_hand_over(self._take())]
        seeded += [(each, each.detach()) for each in handovers if each.requires_grad]
        may_raise = bool(others) or has_hooks  # else spare the copies
        with _all_or_nothing(leaves) if may_raise else nullcontext():
            torch_internals.accumulate([root for root, _ in seeded], [seed for _, seed in seeded])

    def _one_by_one(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        """Later nodes run first. So hooks fire from the last layer to the first, as they would."""
        places = {weight: at for at, weight in enumerate(parameters)}
        in_order = sorted(self._take(), key=lambda pair: places.get(pair[0], len(places)))
        return [_hand_over([pair]) for pair in in_order]

    def _take(self) -> list[tuple[Tensor, Tensor]]:
        return [(it, sums.pop(it).to(it.dtype)) for sums in self._sums for it in list(sums)]


def _add(sums: dict[Any, Tensor], key: Any, gradient: Tensor) -> None:
    total = sums.get(key)
    if total is None:
        # A copy, as it may be a view or another weight's too. In bfloat16, 256 + 1 is 256.
        sums[key] = gradient.to(torch.promote_types(gradient.dtype, torch.float32), copy=True)
    elif total.layout != torch.strided:
        sums[key] = gradient + total
    else:
        total += gradient


def _summed(seeded: Seeded) -> Seeded:
    """One gradient for each place: every micro-batch has one for an input that it got whole."""
    sums: dict[GradientEdge, Tensor] = {}
    edges = {(edge.node, edge.output_nr): (edge, seed.dtype) for edge, seed in seeded}
    for edge, seed in seeded:
        _add(sums, edges[edge.node, edge.output_nr][0], seed)
    return [(edge, sums[edge].to(dtype)) for edge, dtype in edges.values()]


def _hand_over(totals: list[tuple[Tensor, Tensor]]) -> Tensor:
    return _Handover.apply([total for _, total in totals], *(weight for weight, _ in totals))


class _Handover(torch.autograd.Function):
    """Gives the totals away. Autograd copies a gradient that anything else still refers to."""

    @staticmethod
    def forward(ctx: Any, totals: list[Tensor], *weights: Tensor) -> Tensor:
        ctx.totals = totals
        return torch.zeros((), device="cpu")

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Gradient, ...]:
        return None, *vars(ctx).pop("totals")


# ---- Hooks


@contextmanager
def skipping_hooks(weights: Iterable[Tensor]) -> Iterator[None]:
    """The weights' hooks do not see the parts that this block computes. Other threads' they do."""
    tables = [table for weight in weights for table in _hook_tables(weight)]
    if not tables:
        yield
        return
    with _hooks_lock:
        for hooks in tables:
            for key, hook in list(hooks.items()):
                if not _is_wrapped(hook):
                    hooks[key] = partial(_unless_part, hook)
    # A GPU's own autograd thread would not see the variable.
    with assigned(_is_part, True), torch.autograd.set_multithreading_enabled(False):
        yield


def _unless_part(hook: Callable[[Tensor], Gradient], gradient: Tensor) -> Gradient:
    return None if _is_part.get() else hook(gradient)


def _is_wrapped(hook: Any) -> bool:
    """The plumbing may have put a wrapper of its own around ours."""
    return isinstance(hook, partial) and (
        hook.func is _unless_part or any(map(_is_wrapped, hook.args[:1]))
    )


def _hook_tables(weight: Tensor) -> list[dict[int, Any]]:
    return [table for table in torch_internals.hook_tables(weight) if table]


@contextmanager
def _all_or_nothing(leaves: Iterable[Tensor]) -> Iterator[None]:
    """If the block raises, each `.grad` is again the same tensor with the same numbers."""
    with _grad_lock:
        before = {leaf: leaf.grad for leaf in leaves}
        copies = {old: old.detach().clone() for old in before.values() if old is not None}
        try:
            yield
        except BaseException:
            for leaf, old in before.items():
                leaf.grad = old
            for old, copy in copies.items():
                old.detach().copy_(copy)
            raise
