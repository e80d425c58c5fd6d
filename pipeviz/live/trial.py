"""Runs one setting of the playground on real tensors, leaving the user's model as it was."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pipeviz.engine import GPipe
from pipeviz.engine.nested import tensors_in
from pipeviz.engine.recording import record
from pipeviz.engine.verify.sandbox import sandboxed
from pipeviz.schedules.schedule import Schedule
from pipeviz.trace.trace import Trace
from pipeviz.trace.wording import counted


def run_trial(
    pipe: GPipe,
    x: Any,
    target: Any,
    loss_fn: Callable[[Any, Any], Tensor] | None,
    schedule: Schedule,
    checkpoint: str,
) -> tuple[Trace, str]:
    """Record a step of `pipe`'s model, cut to fit `schedule`, and say how it went."""
    loss_fn = loss_fn or _default_loss
    # `step` keeps a stage once, so two copies of the model must share a device.
    devices = list(dict.fromkeys(pipe.devices))[: 1 if schedule.replicas > 1 else None]
    options = {
        "devices": [devices[rank % len(devices)] for rank in schedule.rank_of_stage],
        "chunks": schedule.microbatches,
        "checkpoint": checkpoint,
    }
    with sandboxed(pipe, x, target, loss_fn) as sandbox:
        _check_sizes(schedule, sandbox.batches.rows, len(pipe) if pipe._model is None else None)
        recut = partial(pipe._recut, schedule.stages, x, **options)
        reduction, trial = sandbox.reduction(recut), recut()
        # The first step pays for threads and allocations, and is not typical.
        for _ in range(2):
            own_x, own_target, _ = sandbox.batches.make()
            with record() as trace:
                loss = trial.step(own_x, own_target, loss_fn, schedule, reduction=reduction)
    return trace, (
        f"One real step, with balance={trial.balance}: loss {loss.item():.4g}. Your model is as it "
        "was. The costs and the slow stage chosen above play no part in it."
    )


def _check_sizes(schedule: Schedule, rows: int, layers: int | None) -> None:
    faults = []
    if rows < schedule.microbatches:
        faults.append(
            f"{schedule.microbatches} micro-batches, but the batch has only "
            f"{counted(rows, 'row')}: choose fewer micro-batches, or bring a larger batch"
        )
    if layers is not None and layers < schedule.stages:
        faults.append(
            f"{schedule.stages} stages, but the model has only {counted(layers, 'layer')}: "
            "choose fewer ranks"
        )
    if faults:
        raise ValueError(f"this setting needs {'. It also needs '.join(faults)}")


def _default_loss(output: Any, target: Any) -> Tensor:
    """The model's own loss if it gives one, and else the output's mean square."""
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    if isinstance(own, Tensor) and not own.dim():
        return own
    floats = [tensor for tensor in tensors_in(output) if tensor.is_floating_point()]
    return torch.stack([tensor.float().square().mean() for tensor in floats]).sum()
