"""What torch knows about a tensor, and does not say."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pipeviz.engine.torch_internals.probing import needs


@needs("torch.Tensor._version")
def version(tensor: Tensor) -> int:
    """How often the tensor has been changed in place."""
    return 0 if tensor.is_inference() else tensor._version


@needs("torch._C._swap_tensor_impl")
def swap_contents(first: Tensor, second: Tensor) -> None:
    """Exchange what two Python objects point to. Autograd's own references do not move."""
    torch._C._swap_tensor_impl(first, second)


@needs("torch.Tensor._use_count")
def owner_count(tensor: Tensor) -> int:
    """How many references C++ holds to the tensor, its Python object's included."""
    return tensor._use_count()


@needs("torch.Tensor._backward_hooks")
def gradient_hooks(leaf: Tensor) -> dict[int, Callable[[Any], Any]]:
    """The live table of a leaf's `register_hook` hooks."""
    return {} if leaf._backward_hooks is None else leaf._backward_hooks


@needs("torch.Tensor._post_accumulate_grad_hooks")
def after_accumulation_hooks(leaf: Tensor) -> dict[int, Callable[[Any], Any]]:
    """The live table of a leaf's `register_post_accumulate_grad_hook` hooks."""
    hooks = leaf._post_accumulate_grad_hooks
    return {} if hooks is None else hooks


def hook_tables(leaf: Tensor) -> tuple[dict[int, Any], dict[int, Any]]:
    """Both tables: of the hooks that run before a `.grad` is added to, and after."""
    return gradient_hooks(leaf), after_accumulation_hooks(leaf)


@needs("torch._C._autograd._unsafe_set_version_counter", otherwise=lambda tensor, count: None)
def set_version(tensor: Tensor, count: int) -> None:
    """Tell autograd that a tensor is again as it was, so that graphs which saved it can run."""
    torch._C._autograd._unsafe_set_version_counter((tensor,), (count,))
