"""A loss may be a sum of terms that cancel, as GRPO's is. It then rounds as its terms do."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_SUMS = torch.sum, torch.mean, Tensor.sum, Tensor.mean


class Sums(TorchFunctionMode):
    """Notes each sum that gives a single number, and its size if nothing in it cancelled."""

    def __init__(self) -> None:
        super().__init__()
        self._sizes: dict[Tensor, Tensor] = {}

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function in _SUMS and args and result.requires_grad and result.numel() == 1:
            with suppress(Exception):  # such as for a layout that has no `abs`
                self._sizes[result] = function(args[0].detach().abs(), *args[1:], **kwargs or {})
        return result

    def rounding_of(self, loss: Tensor) -> float:
        """About how far `loss` would move if its sums were taken in another order."""
        with suppress(Exception):  # it has no such sums, or no graph
            shares = torch.autograd.grad(loss, [*self._sizes], retain_graph=True, allow_unused=True)
            pairs = zip(shares, self._sizes.values(), strict=True)
            size = sum((share * size).abs().item() for share, size in pairs if share is not None)
            return size * torch.finfo(loss.dtype).eps / 2
        return 0.0
