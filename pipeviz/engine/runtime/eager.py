"""Keeps `torch.compile` out of the engine, whose threads and autograd nodes it cannot trace."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")


def run_eagerly(function: Callable[P, T]) -> Callable[P, T]:
    """`torch.compiler.disable`, put off until needed: importing the compiler takes seconds."""

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        is_traced = torch.compiler.is_dynamo_compiling()
        eager: Callable[P, T] = torch.compiler.disable(function) if is_traced else function
        return eager(*args, **kwargs)

    return run
