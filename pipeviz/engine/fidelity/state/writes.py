"""Notices writes: to a tensor, and to the dicts and lists of a batch."""

import warnings
from typing import Any

from torch import Tensor

from pipeviz.engine.fidelity.state.contents import Contents
from pipeviz.engine.nested import is_one_tensor, tensors_in, unopened_in

_OPERATORS = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"
_IN_PLACE = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS)}


def written_by(function: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """The tensors that this call changes in place."""
    name = getattr(function, "__name__", "")
    is_in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
    if is_in_place or kwargs.get("inplace"):
        return tensors_in(args[:1] or kwargs.get("tensor"))
    if name in ("embedding", "embedding_bag") and kwargs.get("max_norm") is not None:
        return tensors_in(args[1])
    return tensors_in(kwargs["out"]) if "out" in kwargs else []


def memory_of(tensor: Tensor) -> Any:
    """An object that a tensor shares with its views, and with nothing else."""
    try:
        return tensor.untyped_storage()
    except (RuntimeError, NotImplementedError):  # sparse, or a wrapper with none of its own
        return tensor


class GivenBatch:
    """The copies of the caller's containers that a model is given."""

    def __init__(self, value: Any, template: Any) -> None:
        self._before = None if is_one_tensor(template) else Contents([value], unopened_in(template))

    def warn_of_lost_writes(self, output: Any) -> None:
        """A dict that the model writes into and hands on is fine. Any other write is lost."""
        changed = self._before.changed() if self._before else None
        if changed and not changed.issubset(Contents([output]).readings):
            warnings.warn(
                "The model writes into a dict or a list of its batch. The pipeline gives it a "
                "copy, so the caller and loss_fn do not see that. Return the value instead.",
                stacklevel=2,
            )
