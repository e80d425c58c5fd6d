"""The trials of `pipeviz check` that need torch. Each returns what it saw, or raises."""

import copy
import time
from collections.abc import Mapping, Sequence
from itertools import cycle, islice
from typing import Any

import torch
import torch.distributed
from torch import Tensor, nn
from torch.nn.functional import mse_loss

import pipeviz as pv
from pipeviz.engine import stream as streams
from pipeviz.engine.partition.devices import devices_of_kind
from pipeviz.workshop.machine import Absent, Fault
from pipeviz.workshop.models import mlp, mlp_batch, seeded

_WAYS = (None, "1f1b", "zb_h1")  # pipe(x) and backward(); step, with B whole and split
_TASK_SECONDS = 0.02


def kinds_of_device() -> dict[str, list[torch.device]]:
    """The CPU, and this machine's accelerators if it has any."""
    kinds = {"cpu": [torch.device("cpu")]}
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        kinds[accelerator.type] = devices_of_kind(accelerator.type) or [accelerator]
    return kinds


def kinds_for_processes() -> list[str]:
    """The devices that two ranks can have one each of."""
    has_nccl = torch.distributed.is_available() and torch.distributed.is_nccl_available()
    return ["cpu", "cuda"] if has_nccl and len(devices_of_kind("cuda")) > 1 else ["cpu"]


def training(devices: Sequence[torch.device]) -> str:
    """Three stages give the plain model's gradients, and a recompute repeats its dropout."""
    placed = list(islice(cycle(devices), 3))
    with seeded():
        model = mlp(3)
    expected = _gradients(copy.deepcopy(model).to(placed[0]), placed[0], None)
    for way in _WAYS:
        pipe = pv.GPipe(model, [1, 1, 1], devices=placed, chunks=4)
        _compare(_gradients(pipe, placed[-1], way), expected, f"under {way or 'backward()'}")

    def with_dropout(checkpoint: str) -> dict[str, Tensor]:
        layers = nn.Sequential(model[0], nn.Dropout(), model[1], model[2])
        pipe = pv.GPipe(layers, [2, 1, 1], devices=placed, chunks=4, checkpoint=checkpoint)
        with seeded():
            return _gradients(pipe, placed[-1], None)

    _compare(with_dropout("always"), with_dropout("never"), "when dropout is recomputed")
    names = ", ".join(dict.fromkeys(map(_name, placed)))
    return f"the plain model's gradients on {names}; dropout is replayed"


def timing(device: torch.device) -> str:
    """Recorded tasks take about as long as their work does alone, and do not overlap."""
    work = _Work(device)
    is_parallel = streams.is_accelerator(device)  # two stages on the CPU really can overlap
    pipe = pv.GPipe(
        nn.Sequential(work, copy.copy(work)), [1, 1], devices=device, chunks=3, parallel=is_parallel
    )
    began = time.perf_counter()
    with pv.record() as trace:
        pipe(torch.zeros(3, 1))
    streams.synchronize(device)
    whole = time.perf_counter() - began
    tasks = [task.end - task.start for task in trace.tasks("measured")]
    seen = (
        f"6 tasks of {1000 * work.seconds:.0f} ms were recorded as {1000 * min(tasks):.0f} to "
        f"{1000 * max(tasks):.0f} ms, in a call of {1000 * whole:.0f} ms"
    )
    # A busy machine can make a task much slower, or the work's own timing, but not quicker.
    if len(tasks) != 6 or min(tasks) < work.seconds / 4 or sum(tasks) > 1.01 * whole:
        raise Fault(seen)
    return seen


def operator_graph() -> str:
    """The one picture that needs Graphviz."""
    with seeded():
        output = mlp(1)(mlp_batch()[0])
    try:
        pv.plot_graph(output, "ops").svg()
    except ValueError as error:
        raise Absent(f"one picture in lesson 06 will be missing: {error}") from None
    return "Graphviz lays it out"


def two_processes(kind: str) -> str:
    """PyTorch's own runtime gives the plain model's gradients."""
    if not torch.distributed.is_available():
        raise Absent("this torch was built without torch.distributed, which lesson 11 needs")
    with seeded():
        model = mlp(2)
    x, y = mlp_batch()
    result = pv.distributed.run(model, x, y, mse_loss, balance=[1, 1], device=kind, timeout=40)
    _compare(result.gradients, _gradients(model, x.device, None), "on two processes")
    return f"two ranks give the plain model's gradients, in {len(result.trace.tasks())} tasks"


class _Work(nn.Module):
    """Keeps a device busy for `seconds`: the CPU sleeps, and an accelerator multiplies matrices."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.products, self.seconds = device, 1, _TASK_SECONDS
        if streams.is_accelerator(device):
            while (seconds := min(self._timed() for _ in range(3))) < _TASK_SECONDS:
                self.products *= 2
            self.seconds = seconds

    def forward(self, x: Any) -> Any:
        if not streams.is_accelerator(self.device):
            time.sleep(self.seconds)
            return x
        matrix = torch.zeros(1024, 1024, device=self.device)
        for _ in range(self.products):
            matrix = matrix @ matrix
        return x

    def _timed(self) -> float:
        began = time.perf_counter()
        self(None)
        streams.synchronize(self.device)
        return time.perf_counter() - began


def _gradients(model: nn.Module, last: torch.device, way: str | None) -> dict[str, Tensor]:
    x, y = mlp_batch()
    x, y = x.to(next(model.parameters()).device), y.to(last)
    model.zero_grad()
    if way and isinstance(model, pv.GPipe):
        model.step(x, y, mse_loss, way)
    else:
        mse_loss(model(x), y).backward()
    return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def _compare(found: Mapping[str, Tensor], expected: Mapping[str, Tensor], when: str) -> None:
    for name, gradient in expected.items():
        if name not in found:
            raise Fault(f"{name} gets no gradient {when}")
        error = float((found[name].cpu() - gradient.cpu()).norm() / gradient.cpu().norm())
        if not error < 0.01:  # far above any rounding, TF32's too
            raise Fault(f"the gradient of {name} is off by {error:.0%} {when}")


def _name(device: torch.device) -> str:
    module = getattr(torch, device.type, None)
    is_named = hasattr(module, "get_device_name")
    return f"{device} ({module.get_device_name(device)})" if module and is_named else str(device)
