"""`Pipe` is the spelling of ``torch.distributed.pipeline.sync``, which PyTorch removed in 2.4."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from pipeviz.engine import torch_internals
from pipeviz.engine.gpipe import GPipe
from pipeviz.engine.partition.devices import Device, as_device
from pipeviz.engine.partition.sequential import check_sequential, note_origin


class WithDevice(nn.Module):
    """Tells `Pipe` where a layer runs: for one without parameters, which gives no hint."""

    def __init__(self, module: nn.Module, device: Device) -> None:
        super().__init__()
        self.module, self.device = module, as_device(device)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


@dataclass(frozen=True)
class Result:
    """A `Pipe`'s output, behind the two methods of the remote reference that it used to be."""

    _value: Any

    def local_value(self) -> Any:
        """The output."""
        return self._value

    def to_here(self) -> Any:
        """The output."""
        return self._value


class Pipe(GPipe):
    """A `GPipe` whose stages follow the devices that the layers are on; one per layer on the CPU.

    A tuple is spread over a next layer that takes several arguments, and a call returns a result
    with `.local_value()`. With `balance=`, or a list in second place, stages are cut as by `GPipe`.
    """

    _spreads_tuples = True

    def __init__(self, module: nn.Sequential, *args: Any, **options: Any) -> None:
        """``Pipe(module, chunks=1, checkpoint="except_last", deferred_batch_norm=False, ...)``"""
        check_sequential(module)
        layers = torch_internals.children(module)
        has_balance = args and isinstance(args[0], Iterable)
        names = ("balance",) if has_balance else ("chunks", "checkpoint", "deferred_batch_norm")
        if len(args) > len(names) or options.keys() & names[: len(args)]:
            raise TypeError(
                f"after the module, Pipe takes {names} by position or by name, once each"
            )
        options = {"inplace": "error", **dict(zip(names, args, strict=False)), **options}
        if options.get("balance") is None:
            if options.get("devices") is not None:
                raise ValueError("devices= needs balance=; or move the layers and leave both out")
            options["balance"], options["devices"] = _follow_devices(layers)
        unwrapped = nn.Sequential(
            OrderedDict(
                (name, layer.module if isinstance(layer, WithDevice) else layer)
                for name, layer in layers.items()
            )
        )
        torch_internals.share_own_tensors(module, unwrapped)
        unwrapped.training = module.training
        super().__init__(unwrapped, **options)
        note_origin(self, module)

    def forward(self, *inputs: Any) -> Result:
        """Run the pipeline; the output is the result's `.local_value()`."""
        return Result(super().forward(*inputs))


def _follow_devices(layers: dict[str, nn.Module]) -> tuple[list[int], list[torch.device]]:
    balance: list[int] = []
    devices: list[torch.device] = []
    for name, layer in layers.items():
        device = _device_of(name, layer)
        if devices and device == devices[-1] and device.type != "cpu":
            balance[-1] += 1
        else:
            balance.append(1)
            devices.append(device)
    return balance, devices


def _device_of(name: str, layer: nn.Module) -> torch.device:
    if isinstance(layer, WithDevice):
        return layer.device
    devices = {tensor.device for tensor in (*layer.parameters(), *layer.buffers())}
    if len(devices) > 1:
        raise ValueError(
            f"layer {name} is spread over {sorted(map(str, devices))}: move it to one device, or "
            "split it into several layers."
        )
    return devices.pop() if devices else torch.device("cpu")
