"""The heart of checkpointing: a forward whose graph is built, but whose activations are dropped.

Whenever an operator saves a tensor for backward, autograd is handed an empty `Slot` instead. Later
the same function runs again, and the tensors that it saves, in the same order, fill the slots.
The graph is the ordinary one, so every way of asking for gradients works on it.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from pipeviz.engine import torch_internals
from pipeviz.engine.fidelity.context import CallerContext
from pipeviz.engine.fidelity.randomness.task_rng import TaskRng
from pipeviz.engine.fidelity.state.fingerprint import Fingerprint
from pipeviz.engine.fidelity.state.snapshot import Snapshot
from pipeviz.engine.graph.selective import Policy, Selection
from pipeviz.engine.runtime.observer import NOBODY, Observer, current_observer
from pipeviz.engine.runtime.task_id import TaskId, assigned, current_task, noting_errors
from pipeviz.engine.torch_internals import Node, version

T = TypeVar("T")

_checkpointing = ContextVar("checkpointing", default=False)
_recomputing = ContextVar("recomputing", default=False)

_CHANGED = (
    "one of the variables needed for gradient computation has been modified by an inplace operation"
)
_DIVERGED = (
    "the recompute did not repeat the forward: {}. A checkpointed layer must depend only on its "
    "inputs, what it holds and torch's random numbers, not on Python's or NumPy's, or on a global "
    "that changes. Change the layer, or pass checkpoint='never'."
)


def is_checkpointing() -> bool:
    """Whether the calling layer is in a forward whose activations will be dropped."""
    return _checkpointing.get()


def is_recomputing() -> bool:
    """Whether the calling layer is being run again, to bring its activations back."""
    return _recomputing.get()


class Slot:
    """Stands in the graph for one saved tensor. Autograd frees it as it would the tensor."""

    __slots__ = ("__weakref__", "dtype", "owner", "shape", "tensor", "version")

    def __init__(self, owner: "Recomputation[Any]", like: Tensor) -> None:
        self.owner = owner
        self.dtype, self.shape = like.dtype, _shape(like)
        self.tensor: Tensor | None = None
        self.version = 0

    def fill(self, tensor: Tensor) -> None:
        if (self.dtype, self.shape) != (tensor.dtype, _shape(tensor)):
            raise RuntimeError(_DIVERGED.format("it saved a tensor of another shape or type"))
        self.tensor, self.version = tensor, version(tensor)

    def unpack(self) -> Tensor:
        if self.tensor is None:
            self.owner.recompute()
        assert self.tensor is not None
        # Hooks switch off autograd's own check for in-place changes.
        if version(self.tensor) != self.version:
            raise RuntimeError(f"{_CHANGED}: a {self.dtype} tensor of shape {list(self.shape)}")
        return self.tensor


class _FarEnough(BaseException):
    """Ends a recompute that was needed only up to some slot."""


@dataclass
class _Recipe(Generic[T]):
    """All that it takes to run the function again."""

    function: Callable[[list[Tensor]], tuple[T, list[Tensor]]]
    snapshot: Snapshot
    context: CallerContext
    rng: TaskRng
    observer: Observer


class Recomputation(Generic[T]):
    """One checkpointed call of `function(inputs)`, which returns a result and its tensors."""

    def __init__(
        self,
        function: Callable[[list[Tensor]], tuple[T, list[Tensor]]],
        snapshot: Snapshot,
        context: CallerContext,
        rng: TaskRng,
        *,
        task_id: TaskId | None = None,
        policy: Policy | None = None,
        copy_inputs: bool = True,
        replay_rng: bool = True,
    ) -> None:
        rng = rng.bookmark() if replay_rng else rng.afresh()
        self._recipe: _Recipe[T] | None = _Recipe(
            function, snapshot, context, rng, current_observer.get()
        )
        self._task_id, self._copy_inputs, self._replay_rng = task_id, copy_inputs, replay_rng
        self.selection = None if policy is None else Selection(policy)
        self.inputs: list[Tensor] = []
        self._slots: list[weakref.ref[Slot]] = []
        self._is_filled = False
        # What the forward leaves behind, to check a recompute against.
        self._versions: list[int] = []
        self._spoiled_inputs = False
        self._fingerprint: Fingerprint | None = None

    def forward(self, inputs: Sequence[Tensor]) -> T:
        """Run the function for the first time, keeping only its inputs."""
        assert self._recipe
        self.inputs = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in inputs]
        before = self._input_versions()

        def pack(tensor: Tensor) -> Slot:
            slot = Slot(self, tensor)
            self._slots.append(weakref.ref(slot))
            return slot

        try:
            with assigned(_checkpointing, True):
                mode = self.selection and self.selection.keeping()
                result, outputs = self._call(self._recipe, inputs, pack, Slot.unpack, mode)
        finally:
            self._recipe.snapshot.settle()
        self._versions = self._input_versions()
        self._spoiled_inputs = self._versions != before
        self._fingerprint = Fingerprint(outputs if self._replay_rng else [])
        self._empty_slots()
        return result

    def recompute(self, node: Node | None = None, *, for_good: bool = False) -> None:
        """Fill the slots, unless they are full. `node` is the Recompute node, if it is asking.

        `for_good` says that no later backward pass will come, so the inputs can go.
        """
        recipe = self._recipe
        if recipe and self._fingerprint is None:  # a layer asks for a gradient within its forward
            recipe.context.run(partial(self._run_again, recipe))
        elif recipe and not self._is_filled:
            with (
                recipe.observer.task("R", self._task_id, node) as report,
                noting_errors(self._task_id, "recompute"),
                torch_internals.outside_vmap(),
            ):
                self._refuse_if_changed(recipe)
                recipe.context.run(partial(self._run_again, recipe))
                report.refilled(self)
            self._is_filled = True
            if not for_good and torch_internals.backward_pass_id() is not None:
                torch_internals.after_backward(self.forgetter())
        if for_good:
            self._recipe, self.selection, self.inputs = None, None, []

    def forgetter(self) -> Callable[..., None]:
        """A hook that empties the slots again, for a graph that is retained."""
        reference = weakref.ref(self)

        def forget(*_: Any) -> None:
            if (recomputation := reference()) and recomputation._recipe:
                recomputation._empty_slots()

        return forget

    def living_slots(self) -> list[Slot]:
        """The slots that autograd still holds."""
        return [slot for reference in self._slots if (slot := reference())]

    def _empty_slots(self) -> None:
        self._is_filled = False
        for slot in self.living_slots():
            slot.tensor = None

    def _call(
        self, recipe: _Recipe[T], inputs: Sequence[Tensor], pack: Any, unpack: Any, mode: Any
    ) -> tuple[T, list[Tensor]]:
        # The layers may work in place, and the inputs must still be there for the recompute.
        given = [t.clone() if self._copy_inputs or not t.requires_grad else t for t in inputs]
        # TorchScript rewrites a function after its first runs, and then saves other tensors.
        unoptimised = torch.jit.optimized_execution(False) if recipe.snapshot.has_scripts else None
        hooks = torch_internals.checkpointing_hooks(pack, unpack)
        with hooks, mode or nullcontext(), unoptimised or nullcontext():
            return recipe.function(given)

    def _run_again(self, recipe: _Recipe[T]) -> None:
        slots = iter(self._slots)

        def pack(tensor: Tensor) -> Tensor:
            reference, data = next(slots, None), tensor.detach()
            if reference is None:
                raise RuntimeError(_DIVERGED.format("it saved more tensors"))
            if slot := reference():
                slot.fill(data)
            if self._fingerprint is None and reference is self._slots[-1]:
                raise _FarEnough
            return data

        # This runs in a copy of the caller's context, so there is nothing to reset.
        _recomputing.set(True)
        current_task.set(self._task_id)
        current_observer.set(NOBODY)
        mode = self.selection and self.selection.reusing()
        try:
            with (
                recipe.snapshot.restored(),
                recipe.rng.bookmark().active(),
                # A layer may call autograd, and a device's own thread would wait for our locks.
                torch.autograd.set_multithreading_enabled(False),
            ):
                _, outputs = self._call(recipe, self.inputs, pack, lambda tensor: tensor, mode)
            self._check(outputs, saved_fewer=next(slots, None) is not None)
        except _FarEnough:
            pass
        except BaseException as error:
            self._empty_slots()
            if self._spoiled_inputs:
                error.add_note(
                    "The stage changed its input in place, and the recompute needs that input. "
                    "Pass inplace='copy', or make the layer work out of place."
                )
            raise

    def _check(self, outputs: list[Tensor], *, saved_fewer: bool) -> None:
        if self._spoiled_inputs:
            raise RuntimeError(f"{_CHANGED}: an input of the checkpointed stage")
        if saved_fewer:
            raise RuntimeError(_DIVERGED.format("it saved fewer tensors"))
        if self._replay_rng and self._fingerprint and not self._fingerprint.matches(outputs):
            raise RuntimeError(_DIVERGED.format("its output is different"))

    def _input_versions(self) -> list[int]:
        return [version(tensor) for tensor in self.inputs]

    def _refuse_if_changed(self, recipe: _Recipe[T]) -> None:
        changed = recipe.snapshot.changed()
        if changed is not None or self._input_versions() != self._versions:
            what = "an input" if changed is None else f"a tensor of shape {list(changed.shape)}"
            raise RuntimeError(
                f"{_CHANGED}: {what} changed after the forward, and the recompute needs its old "
                "value. Call backward() before optimizer.step() or any other in-place update. "
                'If a layer makes the change, run the model once first, or pass checkpoint="never".'
            )


def _shape(tensor: Tensor) -> tuple[int, ...]:
    return () if tensor.is_nested else tensor.shape
