"""A stream is a device's queue of work. The CPU has none: its work is done when the call returns.

Everything here goes through torch's device-neutral modules, so nothing names CUDA. Apple's MPS is
treated as having no streams: it keeps its one queue in order by itself, for one thread at a time.
"""

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class NoStream:
    """Stands in for a stream on a device that has none."""

    device: torch.device


Stream = Any  # a NoStream, or a stream of torch's
NOTHING_TO_ENTER = nullcontext()

# Newer versions of `torch.mps` have streams, but with another interface than the rest.
_WITHOUT_STREAMS = ("cpu", "mps")


@functools.cache
def stream_module(device: torch.device) -> Any:
    """`torch.cuda` or its like, for a device with streams; else None."""
    module = None if device.type in _WITHOUT_STREAMS else _module(device)
    return module if hasattr(module, "current_stream") else None


@functools.cache
def is_accelerator(device: torch.device) -> bool:
    """Whether the device works on its own, behind the Python code that feeds it."""
    return device.type not in ("cpu", "meta")


def takes_one_thread(device: torch.device) -> bool:
    """Whether two threads must never use the device at once. On MPS that can abort the process."""
    return is_accelerator(device) and stream_module(device) is None


def synchronize(device: torch.device) -> None:
    """Wait until the device has done all that it was given."""
    if module := stream_module(device):
        module.synchronize(device)
    elif is_accelerator(device) and hasattr(module := _module(device), "synchronize"):
        module.synchronize()


def _module(device: torch.device) -> Any:
    return getattr(torch, device.type, None)


def default_stream(device: torch.device | str) -> Stream:
    """The stream that a device's work goes to unless another is chosen."""
    device = torch.device(device)
    module = stream_module(device)
    has_default = hasattr(module, "default_stream")  # torch.xpu has none
    return module.default_stream(device) if has_default else current_stream(device)


def current_stream(device: torch.device) -> Stream:
    """The stream that this thread's work on a device goes to."""
    module = stream_module(device)
    return module.current_stream(device) if module else NoStream(device)


def copy_stream(beside: Stream, stage: int, microbatch: int) -> Stream:
    """A stream for one task's copies, so that they overlap with the layers that run `beside`."""
    if isinstance(beside, NoStream):
        return beside
    return _lasting_stream(beside.device, (stage, microbatch))


def idle_stream(device: torch.device) -> Stream:
    """A stream that is given no work."""
    return _lasting_stream(device, "idle")


@functools.cache  # the allocator reuses memory only within a stream
def _lasting_stream(device: torch.device, purpose: object) -> Stream:
    return stream_module(device).Stream(device)


def use_stream(stream: Stream) -> AbstractContextManager[Any]:
    """Send this thread's work to `stream`."""
    if isinstance(stream, NoStream):
        return NOTHING_TO_ENTER
    return stream_module(stream.device).stream(stream)


def wait(waiter: Stream, source: Stream) -> None:
    """Hold back what `waiter` does next until `source` has done all that it was given so far."""
    if isinstance(source, NoStream):
        return
    if isinstance(waiter, NoStream):
        source.synchronize()
    else:
        waiter.wait_stream(source)


def protect(tensor: Tensor, stream: Stream) -> None:
    """Keep the allocator from reusing the tensor's memory while `stream` may still read it."""
    if isinstance(stream, NoStream):
        return
    if tensor.device == stream.device and tensor.layout == torch.strided:
        tensor.record_stream(stream)


def transfer(tensors: Sequence[Tensor], source: Stream, destination: Stream) -> list[Tensor]:
    """Move tensors from one copy stream's device to another's."""
    if isinstance(source, NoStream) and isinstance(destination, NoStream):
        return [tensor.to(destination.device) for tensor in tensors]
    reader = current_stream(destination.device)
    wait(destination, source)
    moved = []
    with use_stream(source), use_stream(destination):
        for tensor in tensors:
            protect(tensor, source)
            moved.append(tensor.to(destination.device))
            protect(moved[-1], reader)
    return moved
