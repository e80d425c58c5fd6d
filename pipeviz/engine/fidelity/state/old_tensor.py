"""One tensor as a forward found it. Weights are too large to copy, so they are only watched."""

import weakref
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from pipeviz.engine.torch_internals import UnsupportedTorch, hook_tables, unseen, version

SMALL = 1 << 16  # elements; a copy of that size is cheaper than finding out if it is needed


def is_weight(tensor: Tensor) -> bool:
    """Whether this is a tensor that an optimizer may change, and a forward hardly ever does."""
    if tensor.requires_grad:
        return tensor.is_leaf
    return isinstance(tensor, nn.Parameter) and tensor.numel() > SMALL


def have_same_bits(first: Tensor, second: Tensor) -> bool:
    """`torch.equal`, also with NaNs, and for the small floats that it does not take."""
    with suppress(NotImplementedError):
        if torch.equal(first, second):
            return True
    if first.shape == second.shape and (first.is_floating_point() or first.is_complex()):
        with suppress(RuntimeError):  # such as for a conjugate view
            ours, theirs = (it.detach().contiguous().view(-1) for it in (first, second))
            return torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8))
    return False


def set_hooks(hooks: dict[int, Any], wanted: dict[int, Any]) -> None:
    """Give a tensor's live table these hooks, and no others."""
    if hooks != wanted:
        hooks.clear()
        hooks.update(wanted)


class OldTensor:
    """Keeps a tensor's values, but neither the tensor nor its graph."""

    def __init__(self, tensor: Tensor, *, copy: bool) -> None:
        self.reference, self.kind = weakref.ref(tensor), type(tensor)
        with unseen():
            self.data = tensor.detach()  # outlives the tensor, or a `release` of it
            self.copy = self.data.clone() if copy else None
            self.version, self.requires_grad = version(self.data), tensor.requires_grad
            self._hooks = _hook_keys(tensor)
        self._gets_hooks = False  # from the forward itself
        self.is_updated = False  # by the forward itself, as BatchNorm's statistics are

    def settle(self) -> None:
        """After the forward: note whether it changed the tensor, and drop a large spare copy."""
        if (tensor := self.reference()) is not None and self.requires_grad:
            self._gets_hooks |= _hook_keys(tensor) != self._hooks
        if self.copy is None:
            self.is_updated |= version(self.data) != self.version
        elif self.differs():
            self.is_updated = True
        elif self.copy.numel() > SMALL:
            self.copy = None

    def differs(self) -> bool:
        """Whether the tensor is known to have other values by now."""
        if self.is_updated or version(self.data) != self.version:
            return True
        if self.copy is None or not self.is_compared or (tensor := self.reference()) is None:
            return False
        with unseen():
            is_alike = tensor.is_cpu and tensor.dtype == self.copy.dtype
            return not (is_alike and have_same_bits(tensor, self.copy))

    @property
    def is_compared(self) -> bool:
        """An update through `.data` bumps no version. Looking for one would stall a GPU."""
        copy = self.copy
        return (
            copy is not None and copy.is_cpu and copy.layout == torch.strided and not copy.is_nested
        )

    @property
    def is_lost(self) -> bool:
        """Whether somebody has changed it since the forward, and there is no copy."""
        return self.copy is None and not self.is_updated and version(self.data) != self.version

    def stand_in(self) -> Tensor:
        """A new tensor with the old values, which a recompute may change as the forward did."""
        with unseen(), torch.enable_grad():
            values = self.data.detach() if self.copy is None else self.copy.clone()
            if issubclass(self.kind, nn.Parameter):
                return nn.Parameter(values, self.requires_grad)
            if self.requires_grad:
                values = values.requires_grad_().clone()  # a leaf could not be changed in place
            return values if type(values) is self.kind else values.as_subclass(self.kind)

    def needs_mending(self) -> bool:
        """Whether a recompute needs the tensor itself to be changed back."""
        if (tensor := self.reference()) is None:
            return False
        is_thawed_or_frozen = tensor.requires_grad != self.requires_grad
        return self._needs_old_data(tensor) or is_thawed_or_frozen or self._gets_hooks

    def mend(self, undo: ExitStack) -> None:
        """Take back a `release`, a freezing or a thawing. Let no update or hook count twice."""
        if (tensor := self.reference()) is None:
            return
        if self._gets_hooks:
            for hooks in hook_tables(tensor):
                undo.callback(set_hooks, hooks, dict(hooks))
        if self._needs_old_data(tensor):
            undo.callback(setattr, tensor, "data", tensor.detach())
            tensor.data = self.data.clone() if self.is_updated else self.data
        if tensor.requires_grad != self.requires_grad and tensor.is_leaf:
            undo.callback(tensor.requires_grad_, tensor.requires_grad)
            tensor.requires_grad_(self.requires_grad)

    def _needs_old_data(self, tensor: Tensor) -> bool:
        return self.copy is None and (self.is_updated or tensor.numel() == 0 < self.data.numel())


def _hook_keys(tensor: Tensor) -> list[int]:
    try:
        return [key for hooks in hook_tables(tensor) for key in hooks]
    except UnsupportedTorch:  # a checkpoint works without them
        return []
