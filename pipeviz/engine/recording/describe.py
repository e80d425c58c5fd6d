"""Turns pipelines, tensors and errors into the plain values that a trace keeps."""

import functools
import inspect
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from pipeviz.engine import torch_internals
from pipeviz.engine.partition.partition import Partition
from pipeviz.engine.runtime.settings import Settings
from pipeviz.schedules.schedule import Schedule
from pipeviz.trace.run import MAX_DEPTH, MAX_SUBMODULES, Layer, Run, Stage, stages_of

_LONGEST_REPR = 2000


def empty_run(
    partition: Partition, settings: Settings, microbatches: int, schedule: Schedule | None
) -> Run:
    """What is known of a call before it starts."""
    stages = describe_stages(partition, stages_of(schedule.rows) if schedule else None)
    plain_settings = {
        "checkpoint": settings.checkpoint,
        "parallel": settings.parallel,
        "inplace": settings.inplace,
        "without": list(settings.without),
        "deferred_batch_norm": settings.deferred_batch_norm,
        "recompute_policy": settings.recompute_policy is not None,
    }
    if schedule:
        return Run(
            "step", schedule.name, stages, microbatches, plain_settings, pairs=schedule.pairs
        )
    return Run("autograd", "gpipe", stages, microbatches, plain_settings)


def describe_stages(
    partition: Partition, placed: Sequence[Stage] | None = None
) -> tuple[Stage, ...]:
    """Each stage's rank, device, layers and glue. By default a stage is its own rank."""
    placed = placed or [Stage(rank) for rank in range(len(partition))]
    return tuple(
        replace(
            placed[j],
            device=str(device),
            layers=describe_layers(stage),
            glue=_describe_glue(partition.glue(j)),
        )
        for j, (device, stage) in enumerate(zip(partition.devices, partition.stages, strict=True))
    )


def parameter_homes(stages: Iterable[nn.Module]) -> dict[int, tuple[str, int]]:
    """Each parameter's name and first stage, by its id."""
    homes: dict[int, tuple[str, int]] = {}
    for index, stage in enumerate(stages):
        for name, parameter in stage.named_parameters():
            homes.setdefault(id(parameter), (name, index))
    return homes


def describe_layers(stage: nn.Module) -> tuple[Layer, ...]:
    """A stage's layers, each with its submodules."""
    return tuple(describe_layer(name, layer) for name, layer in _children(stage).items())


def describe_layer(name: str, layer: nn.Module) -> Layer:
    return _Tree().layer(name, layer)


def _describe_glue(modules: Mapping[str, nn.Module]) -> tuple[Layer, ...]:
    return tuple(
        _shared_layer(name, type(module).__name__, "", _source_of(module))
        for name, module in modules.items()
    )


class _Tree:
    """Describes one layer from the top down. A module that is past the limits stays closed."""

    def __init__(self) -> None:
        self._room = MAX_SUBMODULES

    def layer(self, name: str, module: nn.Module, parents: tuple[int, ...] = ()) -> Layer:
        inside = _children(module)
        fits = len(inside) <= self._room and len(parents) < MAX_DEPTH
        children: tuple[Layer, ...] = ()
        if inside and fits and id(module) not in parents:
            self._room -= len(inside)
            parents += (id(module),)
            children = tuple(self.layer(part, child, parents) for part, child in inside.items())
        text = _text(module, is_open=bool(children))
        return _shared_layer(name, type(module).__name__, text, _source_of(module), children)


# Blocks repeat, and so do the calls of a recording. Equal descriptions are one object.
_shared_layer = functools.lru_cache(maxsize=4096)(Layer)


def _children(module: nn.Module) -> dict[str, nn.Module]:
    return {
        name: each for name, each in torch_internals.children(module).items() if each is not None
    }


def _text(module: nn.Module, is_open: bool) -> str:
    try:
        text = f"{type(module).__name__}({module.extra_repr()})" if is_open else repr(module)
    except Exception:  # a broken `extra_repr` is no reason for a recorded run to fail
        return ""
    return text[:_LONGEST_REPR]


def _source_of(module: nn.Module) -> str:
    return "" if isinstance(module, torch.jit.ScriptModule) else _source(type(module).forward)


@functools.lru_cache(maxsize=256)
def _source(forward: Any) -> str:
    if forward is nn.Module.forward:
        return "# It has no forward of its own."
    try:
        return textwrap.dedent(inspect.getsource(inspect.unwrap(forward)))
    except (OSError, TypeError):  # typed at a prompt, or compiled
        return ""


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def tensor_details(tensors: Iterable[Tensor | None], prefix: str = "") -> dict[str, Any]:
    """The shapes, dtypes and bytes of some tensors. Phonies do not count."""
    shapes, dtypes, size = [], [], 0
    for tensor in tensors:
        if tensor is not None and not tensor.is_nested and (shape := list(tensor.shape)) != [0]:
            shapes.append(shape)
            dtypes.append(dtype_name(tensor.dtype))
            size += tensor.numel() * tensor.element_size()
    return {f"{prefix}shapes": shapes, f"{prefix}dtypes": dtypes, f"{prefix}bytes": size}


def error_text(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")
