"""How `verify` moves a weight: alike in every way of running, and unlike any other weight."""

import math
import zlib

import torch
from torch import Tensor


def update(weight: Tensor, name: str, *, is_large: bool) -> None:
    """In place of an optimizer's step. A large one also brings a small weight to the usual size."""
    size = _power_of_two(weight.abs().mean().item())
    weight += _noise(weight, name) * size * (0.125 if is_large else 0.005)
    inputs = max(1, math.prod(weight.shape[1:]))
    usual = _power_of_two(0.5 / math.sqrt(inputs) if weight.dim() > 1 else 0.1)  # as torch starts
    if is_large and size < usual / 2:
        weight *= usual / size


def nudge(weight: Tensor, name: str, share: float) -> None:
    """Change the last digits: by up to `share` of each element."""
    weight += weight * share * _noise(weight, name).to(weight.dtype)


def _noise(weight: Tensor, name: str) -> Tensor:
    """From -1 to 1. A single number goes up, as a gate or a multiplier may be off below zero."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode(errors="replace")))
    noise = 2 * torch.rand(weight.shape, generator=generator) - 1
    return (noise if noise.numel() > 1 else 1 - noise.abs() / 2).to(weight.device)


def _power_of_two(size: float) -> float:
    """The next one up, which no difference in rounding between the ways will change."""
    return 2.0 ** math.frexp(size)[1]
