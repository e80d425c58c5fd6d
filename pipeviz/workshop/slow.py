"""A layer that sleeps. Sleeping takes no core, so on a laptop each stage acts as its own device."""

import time
from typing import Any

import torch
from torch import Tensor, nn


class Slow(nn.Module):
    """Takes `milliseconds` forward, and as long again for each of its two gradients, I and W.

    That is for any number of rows, or with `per_row` for each row, as with a real layer.
    """

    def __init__(self, milliseconds: float, *, per_row: bool = False) -> None:
        super().__init__()
        self.milliseconds, self.per_row = milliseconds, per_row
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, x: Tensor) -> Tensor:
        seconds = self.seconds(x)
        time.sleep(seconds)
        return _SlowGradient.apply(x * _SlowGradient.apply(self.scale, seconds), seconds)

    def seconds(self, x: Tensor) -> float:
        """How long the forward takes."""
        return self.milliseconds / 1000 * (len(x) if self.per_row else 1)

    def extra_repr(self) -> str:
        return f"{self.milliseconds} ms{' a row' if self.per_row else ''}"


class _SlowGradient(torch.autograd.Function):
    """A node, because a hook on a stage's output would run before its backward task is timed."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, seconds: float) -> Tensor:
        ctx.seconds = seconds
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        time.sleep(ctx.seconds)
        return gradient, None
