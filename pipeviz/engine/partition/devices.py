"""Finds each stage a device, and puts it there."""

from collections.abc import Iterable, Sequence
from itertools import chain, cycle, islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pipeviz.engine.nested import map_tensors, tensors_in
from pipeviz.engine.partition.partition import Stages
from pipeviz.engine.stream import is_accelerator

Device = torch.device | str | int


class TooFewDevices(ValueError, IndexError):
    """The list of devices is shorter than the list of stages."""


def choose_devices(
    devices: Device | Iterable[Device] | None, stages: int, model: nn.Module
) -> list[torch.device]:
    """One device per stage."""
    if devices is None:
        devices = islice(cycle(_usual_devices(model)), stages)
    if isinstance(devices, Device):
        devices = [devices] * stages
    listed = list(devices)
    if len(listed) < stages:
        raise TooFewDevices(
            f"{stages} stages need {stages} devices, but only {len(listed)} are listed. Repeat a "
            "device, or pass a single one for all, such as devices='cpu'."
        )
    return [as_device(device) for device in listed[:stages]]


def _usual_devices(model: nn.Module) -> Sequence[Device]:
    """The accelerators of the kind that the model is on; else the CUDA cards; else the CPU."""
    homes = (tensor.device for tensor in chain(model.parameters(), model.buffers()))
    home = next(filter(is_accelerator, homes), None)
    if home is None:
        return devices_of_kind("cuda") or ["cpu"]
    return devices_of_kind(home.type) or [home]


def devices_of_kind(kind: str) -> list[torch.device]:
    """This machine's accelerators of one kind, such as "cuda" or "mps"."""
    module: Any = getattr(torch, kind, None)
    if not hasattr(module, "device_count") or not module.is_available():
        return []
    return [torch.device(kind, index) for index in range(module.device_count())]


def as_device(device: Device) -> torch.device:
    """The device as tensors on it report it, or a ValueError if there is no such device."""
    try:
        return torch.empty(0, device=f"cuda:{device}" if isinstance(device, int) else device).device
    except (RuntimeError, AssertionError) as error:  # torch asserts when it was built without CUDA
        raise ValueError(
            f"device {device!r} cannot be used here ({error}). devices='cpu' works everywhere."
        ) from None


def keeping_ties_together(stages: Stages, devices: Sequence[torch.device]) -> list[torch.device]:
    """Stages that share a weight, as a tied head and its embedding do, get the first's device."""
    first_users: dict[Tensor, int] = {}
    groups = list(range(len(stages)))  # for each stage, the first that it is tied to
    for index, stage in enumerate(stages):
        tensors = *stage.parameters(), *stage.buffers()
        tied = {groups[first_users.setdefault(tensor, index)] for tensor in tensors} | {index}
        groups = [min(tied) if group in tied else group for group in groups]
    return [devices[group] for group in groups]


def move_to_devices(stages: Stages, devices: Sequence[torch.device]) -> None:
    """Put each stage's weights and buffers on its device."""
    _check_ties(stages, devices)
    for stage, device in zip(stages, devices, strict=True):
        stage.to(device)


def _check_ties(stages: Stages, devices: Sequence[torch.device]) -> None:
    """Raise a ValueError if a tensor would have to be on two devices."""
    homes: dict[int, tuple[str, torch.device]] = {}
    for stage, device in zip(stages, devices, strict=True):
        for name, tensor in (*stage.named_parameters(), *stage.named_buffers()):
            first_name, home = homes.setdefault(id(tensor), (name, device))
            if home != device:
                raise ValueError(
                    f"{first_name} and {name} are one tensor, but their stages are on {home} and "
                    f"{device}. Give both stages the same device, or untie them."
                )


# ---- Running the model outside the pipeline, where no stage moves the tensors


def placed(function: Any, arguments: Any, devices: Sequence[torch.device]) -> Any:
    """The arguments, moved to a module's device, or else all to one device."""
    if len(set(devices)) == 1:
        return arguments
    weights = list(function.parameters()) if isinstance(function, nn.Module) else []
    found = {tensor.device for tensor in weights[:1] or tensors_in(arguments)}
    if not weights and len(found) < 2:
        return arguments
    device = next((device for device in reversed(devices) if device in found), None)
    return map_tensors(lambda tensor: tensor.to(device), arguments)


class AcrossDevices(TorchFunctionMode):
    """Lets a model run alone though its blocks are on several devices."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        super().__init__()
        self._devices = devices

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = placed(func, (args, kwargs or {}), self._devices)
        return func(*args, **kwargs)
