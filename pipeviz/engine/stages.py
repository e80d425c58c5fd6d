"""Cuts a Sequential into stages and finds each a device."""

import inspect
import operator
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import nn

from pipeviz.engine import torch_internals

Device = torch.device | str | int
Arguments = tuple[Any, ...]


class TooFewDevices(ValueError, IndexError):
    """The list of devices is shorter than the list of stages."""


class Stage(nn.Sequential):
    """A run of consecutive layers. They are the user's own objects, under their own names."""

    # The layers over whose arguments a tuple is spread; only `Pipe` has any.
    spreads: frozenset[str] = frozenset()

    def forward(
        self,
        *args: Any,
        before_layer: Callable[[str, Arguments], Arguments] | None = None,
    ) -> Any:
        for name, layer in torch_internals.children(self).items():
            if name in self.spreads and isinstance(args[0], tuple):
                args = args[0]
            if before_layer:
                args = before_layer(name, args)
            args = (layer(*args),)
        return args[0]


class Stages(nn.ModuleList):
    """The stages of a pipeline. `pipe.partitions` and `pipe.partitions()` both give this."""

    def forward(self) -> "Stages":
        return self


def check_sequential(module: object) -> None:
    """Raise a TypeError unless running the module's layers in order is all that it does."""
    if not isinstance(module, nn.Sequential):
        raise TypeError(
            f"a pipeline is made from an nn.Sequential, not a {type(module).__name__}: list the "
            "model's layers in order, as nn.Sequential(*layers)."
        )
    if type(module).forward not in (nn.Sequential.forward, Stage.forward) or "forward" in vars(
        module
    ):
        raise TypeError(
            f"{type(module).__name__} has a forward of its own, which a pipeline would skip. Move "
            "that code into a layer, and pass a plain nn.Sequential."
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


def _takes_several(layer: nn.Module) -> bool:
    if isinstance(layer, torch.jit.ScriptModule):
        return len(layer.forward.schema.arguments) > 2  # type: ignore[attr-defined]
    parameters = inspect.signature(layer.forward).parameters.values()
    positional = [each for each in parameters if each.kind <= each.VAR_POSITIONAL]
    return len(positional) > 1 or any(each.kind == each.VAR_POSITIONAL for each in positional)


def choose_devices(devices: Device | Iterable[Device] | None, stages: int) -> list[torch.device]:
    """One device per stage."""
    if devices is None:
        gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
        devices = [stage % gpus for stage in range(stages)] if gpus else "cpu"
    if isinstance(devices, Device):
        devices = [devices] * stages
    listed = list(devices)
    if len(listed) < stages:
        raise TooFewDevices(
            f"{stages} stages need {stages} devices, but only {len(listed)} are listed. Repeat a "
            "device, or pass a single one for all, such as devices='cpu'."
        )
    return [as_device(device) for device in listed[:stages]]


def as_device(device: Device) -> torch.device:
    """The device as tensors on it report it, or a ValueError if there is no such device."""
    try:
        return torch.empty(0, device=f"cuda:{device}" if isinstance(device, int) else device).device
    except (RuntimeError, AssertionError) as error:  # torch asserts when it was built without CUDA
        raise ValueError(
            f"device {device!r} cannot be used here ({error}). devices='cpu' works everywhere."
        ) from None


def check_ties(stages: Stages, devices: Sequence[torch.device]) -> None:
    """Raise a ValueError if a tensor would have to be on two devices."""
    homes: dict[int, tuple[str, torch.device]] = {}
    for stage, device in zip(stages, devices, strict=True):
        for name, tensor in (*stage.named_parameters(), *stage.named_buffers()):
            twin, home = homes.setdefault(id(tensor), (name, device))
            if home != device:
                raise ValueError(
                    f"{twin} and {name} are one tensor, but their stages are on {home} and "
                    f"{device}. Give both stages the same device, or untie them."
                )


def share_state(stages: Iterable[nn.Module]) -> bool:
    """Whether two stages hold the same buffer or custom module: running them at once may race."""
    held = [
        id(part)
        for stage in stages
        for part in (*stage.buffers(), *stage.modules())
        if not type(part).__module__.startswith("torch.nn.modules.")
    ]
    return len(set(held)) < len(held)
