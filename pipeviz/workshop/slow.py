"""A layer that sleeps. Sleeping takes no core, so on a laptop each stage acts as its own device."""

import time
from typing import Any

import torch
from torch import Tensor, nn


class Slow(nn.Module):
    """Takes `milliseconds` forward and twice as long backward, for any number of rows."""

    def __init__(self, milliseconds: float) -> None:
        super().__init__()
        self.milliseconds = milliseconds
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, x: Tensor) -> Tensor:
        return _Sleep.apply(x * self.scale, self.milliseconds / 1000)

    def extra_repr(self) -> str:
        return f"{self.milliseconds} ms"


class _Sleep(torch.autograd.Function):
    """A node, because a hook on a stage's output would run before its backward task is timed."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, seconds: float) -> Tensor:
        ctx.seconds = seconds
        time.sleep(seconds)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        time.sleep(2 * ctx.seconds)
        return gradient, None
