"""`pv.plan`: the step time and the memory of a job that is too large to run here.

weightless.py   makes and runs a model whose large tensors have shapes, but no numbers
counting.py     runs one micro-batch through it, and counts work and bytes
stages.py       cuts the model, and adds the counts up by stage
options.py      simulates each schedule and checkpoint mode
result.py       the plan, as data and as a table; picture.py draws it
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pipeviz.planning.counting import Counts, count
from pipeviz.planning.options import OPTIMIZERS, Hardware, Job, Option
from pipeviz.planning.result import Plan
from pipeviz.planning.stages import most_stages
from pipeviz.planning.weightless import Weightless
from pipeviz.schedules.checks import positive
from pipeviz.trace.wording import format_bytes

__all__ = ["Hardware", "plan"]


@torch.inference_mode(False)
def plan(
    model: Callable[[], nn.Module] | nn.Module,
    batch: Any,
    *,
    ranks: int,
    microbatches: int,
    hardware: Hardware,
    optimizer: str | None = "adam",
    target: Any = None,
    loss_fn: Callable[[Any, Any], Tensor] | None = None,
) -> Plan:
    """Estimate a step's time and memory under each schedule, without making the model's weights.

    Args:
        model: a function that makes the model, such as `lambda: MyModel(config).bfloat16()`.
            A model that exists, on the meta device too, is taken as it is and left unchanged.
        batch: the whole step's, in the form that `pipeline` takes.
        optimizer: "adam", "mixed_adam" (float32 copies of the weights too), "momentum" or "sgd".
        target, loss_fn: the loss, unless the model computes it from labels in the batch.
    """
    ranks, microbatches = positive("ranks", ranks), positive("microbatches", microbatches)
    if not isinstance(hardware, Hardware):
        raise TypeError(
            "hardware must be a pv.Hardware, such as "
            f"pv.Hardware(flops=4e14, memory=80e9, bandwidth=5e10), not {hardware!r:.40}"
        )
    name = str(optimizer or "sgd").lower().replace("adamw", "adam")
    if name not in OPTIMIZERS:
        raise ValueError(f"optimizer must be one of {', '.join(OPTIMIZERS)}, not {optimizer!r:.40}")
    count_for = partial(count, Weightless(model), batch, target, loss_fn)
    job = Job(counts := count_for(microbatches), ranks, hardware, name)
    options = job.options()
    fits = any(option.fits for option in options)
    return Plan(
        model=type(counts.model).__name__,
        parameters=sum(weight.numel() for weight in counts.model.parameters()),
        flops=counts.flops,
        hardware=hardware,
        options=options,
        would_fit=() if fits else tuple(_remedies(job, options, count_for)),
        caveats=counts.notes,
        optimizer=name,
    )


def _remedies(
    job: Job, options: tuple[Option, ...], count_for: Callable[[int], Counts]
) -> Iterator[str]:
    """Changes after which something does fit. Each has been tried."""
    smallest = min(options, key=lambda option: max(option.peak_bytes))
    ranks = _ever_more(job.ranks, most_stages(job.counts))
    if more := next((n for n in ranks if replace(job, ranks=n).can_fit()), None):
        yield f"{more} ranks"
    fullest = max(smallest.memory, key=sum)
    if sum(fullest) - fullest.activations < job.hardware.memory:
        sizes = _ever_finer(job.counts.microbatches, job.counts.rows)
        if more := next((n for n in sizes if replace(job, counts=count_for(n)).can_fit()), None):
            yield f"{more} micro-batches"
    without_state = (max(sum(it) - it.optimizer for it in option.memory) for option in options)
    if min(without_state) <= job.hardware.memory:
        yield "an optimizer that keeps no state on the device, as 'sgd' does"
    yield f"devices with {format_bytes(max(smallest.peak_bytes))}"


def _ever_more(ranks: int, most: int) -> Iterator[int]:
    """One more at a time at first, and then about an eighth more."""
    while ranks < most:
        yield (ranks := min(ranks + max(1, ranks // 8), most))


def _ever_finer(microbatches: int, rows: int) -> Iterator[int]:
    """Twice as many each time, until each has one row."""
    while microbatches < rows:
        yield (microbatches := min(2 * microbatches, rows))
