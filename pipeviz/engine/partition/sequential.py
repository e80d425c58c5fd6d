"""Cuts a Sequential into stages."""

import inspect
import operator
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any

import torch
from torch import nn

from pipeviz.engine import torch_internals
from pipeviz.engine.partition.partition import BeforeLayer, Partition, SkipRoute, Stages
from pipeviz.engine.skip.layout import find_routes


class Stage(nn.Sequential):
    """A run of consecutive layers. They are the user's own objects, under their own names."""

    # The layers over whose arguments a tuple is spread; only `Pipe` has any.
    spreads: frozenset[str] = frozenset()

    def forward(self, *args: Any, before_layer: BeforeLayer | None = None) -> Any:
        for name, layer in torch_internals.children(self).items():
            if name in self.spreads and isinstance(args[0], tuple):
                args = args[0]
            if before_layer:
                args = before_layer(name, args)
            args = (layer(*args),)
        return args[0]


def check_sequential(module: object) -> None:
    """Raise a TypeError unless running the module's layers in order is all that it does."""
    if not isinstance(module, nn.Sequential):
        raise TypeError(
            f"a pipeline is made from an nn.Sequential, not a {type(module).__name__}. "
            "pipeviz.pipeline(model, batch, stages=4) cuts any other module."
        )
    is_usual = type(module).forward in (nn.Sequential.forward, Stage.forward)
    if not is_usual or "forward" in vars(module):
        raise TypeError(
            f"{type(module).__name__} has a forward of its own, which this pipeline would skip. "
            "Use pipeviz.pipeline(model, batch, stages=4), which follows it."
        )
    if torch_internals.has_call_hooks(module):
        raise TypeError(
            "the Sequential itself has hooks, which a pipeline would skip. Register them on its "
            "first or last layer instead."
        )


def check_balance(balance: Iterable[int] | None, layers: int) -> list[int]:
    """Return the balance as a list, or raise a ValueError that says what is wrong with it."""
    advice = "pipeviz.balance_by_time(stages, model, sample) finds one."
    if balance is None:
        raise ValueError(f"balance is missing: give the number of layers in each stage. {advice}")
    try:
        counts = [operator.index(count) for count in balance]
    except TypeError:
        raise ValueError(f"balance must be a list of whole numbers, not {balance!r}") from None
    if not counts or min(counts) < 1:
        raise ValueError(f"every stage needs at least one layer, but balance is {counts}")
    if sum(counts) != layers:
        raise ValueError(
            f"balance {counts} adds up to {sum(counts)} layers, but the model has {layers}. "
            + advice
        )
    return counts


def split(layers: dict[str, nn.Module], balance: Sequence[int], *, spread_tuples: bool) -> Stages:
    """Group the layers into stages."""
    items = list(layers.items())
    spreads = frozenset(
        name for name, layer in items[1:] if spread_tuples and _takes_several(layer)
    )
    stages = Stages()
    for start, end in pairwise(accumulate(balance, initial=0)):
        stage = Stage(OrderedDict(items[start:end]))
        stage.spreads = spreads
        stages.append(stage)
    return stages


def partition_of(stages: Stages, devices: Sequence[torch.device]) -> Partition:
    """The partition that these stages make, with the routes of their layers' skips."""
    layers = [list(torch_internals.children(stage).items()) for stage in stages]
    stage_of = [index for index, own in enumerate(layers) for _ in own]
    routes = {
        key: SkipRoute(stage_of[source], stage_of[destination])
        for key, (source, destination) in find_routes(chain(*layers)).items()
    }
    return Partition(stages, tuple(devices), routes)


def _takes_several(layer: nn.Module) -> bool:
    if isinstance(layer, torch.jit.ScriptModule):
        return len(layer.forward.schema.arguments) > 2  # type: ignore[attr-defined]
    parameters = inspect.signature(layer.forward).parameters.values()
    positional = [each for each in parameters if each.kind <= each.VAR_POSITIONAL]
    return len(positional) > 1 or any(each.kind == each.VAR_POSITIONAL for each in positional)


# ---- A pipe takes its Sequential's layers once, and says what it misses by that

# By pipe: its Sequential, and the ids of the layers that were in it.
_origins: weakref.WeakKeyDictionary[nn.Module, tuple[weakref.ref[nn.Module], list[int]]]
_origins = weakref.WeakKeyDictionary()


def note_origin(pipe: nn.Module, module: nn.Module) -> None:
    """Remember the pipe's Sequential as it is now."""
    if overrides(module, "__call__", "__iter__"):
        warnings.warn(
            f"{type(module).__name__} has a __call__ or an __iter__ of its own, which this "
            "pipeline skips. pipeviz.verify shows whether that matters.",
            stacklevel=4,
        )
    _origins[pipe] = weakref.ref(module), _layer_ids(module)


def origin_of(pipe: nn.Module) -> nn.Module | None:
    """The pipe's Sequential, while it lives."""
    return _origins[pipe][0]() if pipe in _origins else None


def change_to_origin(pipe: nn.Module) -> str | None:
    """What was done to the pipe's Sequential, and not to the pipe, as a message."""
    if (module := origin_of(pipe)) is None:
        return None
    if _layer_ids(module) not in (_origins[pipe][1], _layer_ids(pipe)):
        return (
            "The Sequential's layers have changed since this pipeline was built, and it still runs "
            "the old ones. Build it again."
        )
    if torch_internals.has_call_hooks(module):
        return (
            "The Sequential has got a hook since this pipeline was built, and the pipeline skips "
            "it. Register it on the first or last layer instead."
        )
    return None


def overrides(module: nn.Module, *methods: str) -> bool:
    """Whether the Sequential has its own version of any of these methods."""
    kind = type(module)
    return any(
        it in vars(module) or getattr(kind, it) != getattr(nn.Sequential, it) for it in methods
    )


def _layer_ids(module: nn.Module) -> list[int]:
    return list(map(id, torch_internals.children(module).values()))
