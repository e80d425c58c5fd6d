"""One training step of a pipe on local processes, from a single call.

The caller checks what it can, so that most mistakes cost no process start. Each rank then gets the
whole job and runs its own stages; the gradients come back by name and are added up.
"""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pipeviz.distributed.processes import on_processes
from pipeviz.distributed.recording import record
from pipeviz.distributed.schedule import check_one_copy, to_torch
from pipeviz.distributed.stages import FlatStage, connect
from pipeviz.distributed.torch_internals import original_error
from pipeviz.engine import torch_internals
from pipeviz.engine.fidelity.loss.split_loss import LossFunction, SplitLoss
from pipeviz.engine.fidelity.rows.habits import marked_as_before
from pipeviz.engine.fidelity.rows.lists import settle_lists
from pipeviz.engine.fidelity.rows.rehearsal import rehearse
from pipeviz.engine.fidelity.state.contents import Contents
from pipeviz.engine.gpipe import GPipe
from pipeviz.engine.microbatch import Batch, MicroBatch
from pipeviz.engine.partition import sequential
from pipeviz.engine.partition.partition import Partition
from pipeviz.engine.recording.describe import describe_stages
from pipeviz.schedules.schedule import Schedule, schedule_for
from pipeviz.trace.run import Run
from pipeviz.trace.trace import Trace

_DEFAULT_CHUNKS = 4


class Result(NamedTuple):
    """A step's trace, the whole batch's loss, and the gradients by parameter name."""

    trace: Trace
    loss: Tensor
    gradients: dict[str, Tensor]

    def __repr__(self) -> str:
        return f"loss {self.loss:.6g}, {len(self.gradients)} gradients\n{self.trace!r}"


def run(
    model: nn.Module,
    x: Any,
    target: Any,
    loss_fn: LossFunction,
    *,
    balance: Iterable[int] | None = None,
    schedule: Schedule | str = "1f1b",
    chunks: int | None = None,
    reduction: str = "mean",
    device: str | None = None,
    timeout: float = 600,
) -> Result:
    """Run one forward and backward pass on PyTorch's runtime, with a new process for each rank.

    The processes work on copies, so `model` is left as it was. They are gone when this returns,
    raises or is interrupted. An error in one of them is raised here.

    Args:
        model: a pipe, from `GPipe` or `pipeline`; or a Sequential.
        balance: how many of a Sequential's layers each stage gets.
        schedule: a name or a `Schedule`. It decides how many ranks there are.
        chunks: how many equal micro-batches; by default the `Schedule`'s, the pipe's, or 4.
        reduction: whether `loss_fn(output, target)` takes the "mean" or the "sum" over the rows.
        device: "cpu" (gloo) or "cuda" (NCCL). By default "cuda" if there is a GPU for every rank.
        timeout: the seconds after which the processes are stopped, with a TimeoutError.
    """
    if not timeout > 0:
        raise ValueError(f"timeout must be more than 0 seconds, not {timeout!r}")
    # What a model's glue changes, such as a count of calls, is changed in this process. Undo that.
    before = Contents([getattr(model, "_model", None)])
    try:
        job = make_job(model, x, target, loss_fn, balance, schedule, chunks, reduction, device)
        backend = "nccl" if job.device == "cuda" else "gloo"
        shares = on_processes(job.work, job.schedule.ranks, backend=backend, timeout=timeout)
    finally:
        before.put_back()
    return job.result(shares)


class _Share(NamedTuple):
    """What one rank sends back."""

    runs: tuple[Run, ...]
    losses: list[Tensor]
    gradients: dict[str, Tensor]


@dataclass(frozen=True)
class Job:
    """A checked step, with all that a rank needs to do its part."""

    partition: Partition
    weights: dict[str, nn.Parameter]  # by the model's own names
    inputs: list[MicroBatch]
    loss: SplitLoss
    schedule: Schedule
    device: str
    seed: int
    dtype: torch.dtype
    autocast: torch.dtype | None

    def work(self) -> _Share:
        """Do this rank's part. It runs in the rank's process, on a copy of the job."""
        rank = dist.get_rank()
        device = _device_of(self.device, rank)
        torch.manual_seed(self.seed + rank)
        torch.set_default_dtype(self.dtype)
        # The runtime logs its whole schedule on any error, which would bury ours.
        logging.getLogger("torch.distributed.pipelining.schedules").disabled = True

        def feed(microbatch: int) -> MicroBatch:
            return _copied(self.inputs[microbatch], device)

        def run_ahead(microbatch: int, then: Callable[[Any], Any]) -> Any:
            """For labels that come out of the model. This rank has a copy of every stage."""
            partition = replace(self.partition, devices=(device,) * len(self.partition))
            partition.stages.to(device)
            return rehearse(partition, microbatch, self.inputs[microbatch], then=then)

        share = partial(self.loss.share, rehearse=run_ahead)
        own = {
            index: FlatStage(
                self.partition,
                index,
                context=self._autocast,
                feed=feed if index == 0 else None,
                loss=share if index == len(self.partition) - 1 else None,
                check=self.loss.check_graph,
            ).to(device)
            for index, owner in enumerate(self.schedule.rank_of_stage)
            if owner == rank
        }
        connected = connect(own, self.schedule.rank_of_stage, device)
        runtime = to_torch(self.schedule, connected, lambda loss, _: loss, scale_grads=False)
        # The stages fetch their own inputs and targets; the runtime just needs something to split.
        placeholder = torch.zeros(self.schedule.microbatches)
        losses: list[Tensor] = []
        try:
            with record(runtime) as trace:
                runtime.step(placeholder, target=placeholder, losses=losses, return_outputs=False)
        except RuntimeError as error:
            cause = original_error(error)
            raise cause from cause.__cause__
        return _Share(
            trace.runs,
            [loss.detach().cpu() for loss in losses],
            {name: each.grad.cpu() for name, each in self.weights.items() if each.grad is not None},
        )

    def result(self, shares: Sequence[_Share]) -> Result:
        """Put the ranks' shares together. A weight tied across ranks gets a share from each."""
        gradients = {}
        for name, parameter in self.weights.items():
            if parts := [share.gradients[name] for share in shares if name in share.gradients]:
                total = sum(parts[1:], parts[0]).to(parameter.device)
                # A parameter's hooks do not travel with it, and expect the whole gradient anyway.
                for hook in torch_internals.gradient_hooks(parameter).values():
                    total = total if (changed := hook(total)) is None else changed
                gradients[name] = total
        loss = torch.stack(shares[self.schedule.rank_of_stage[-1]].losses).sum()
        # Only this process can find the source of a layer that was written in a notebook.
        (recorded,) = shares[0].runs
        described = tuple(
            replace(own, rank=stage.rank, device=stage.device)
            for stage, own in zip(recorded.stages, describe_stages(self.partition), strict=True)
        )
        return Result(Trace([replace(recorded, stages=described)]), loss, gradients)

    def _autocast(self) -> AbstractContextManager[Any]:
        enabled = self.autocast is not None
        return torch.autocast(self.device, self.autocast, enabled, cache_enabled=False)


def make_job(
    model: nn.Module,
    x: Any,
    target: Any,
    loss_fn: LossFunction,
    balance: Iterable[int] | None = None,
    schedule: Schedule | str = "1f1b",
    chunks: int | None = None,
    reduction: str = "mean",
    device: str | None = None,
) -> Job:
    """Check the arguments of `run`, and refuse what PyTorch's runtime cannot do."""
    pipe = _as_pipe(model, balance)
    if chunks is None:
        chunks = schedule.microbatches if isinstance(schedule, Schedule) else pipe.chunks
    schedule = schedule_for(schedule, len(pipe.devices), chunks)
    check_one_copy(schedule)
    _check_weights(pipe)
    batch = Batch.of_inputs(pipe._inputs(x))
    sizes = _equal_sizes(batch.rows, chunks)
    loss = SplitLoss(loss_fn, reduction, marked_as_before(pipe, target, batch.rows), sizes)
    # Pickling a view would send all the memory behind it.
    loss.targets = [_copied(microbatch, "cpu") for microbatch in loss.targets]
    is_watched_on_cpu = pipe._model is not None and pipe.devices[0].type == "cpu"
    device = _choose_device(device or ("cpu" if is_watched_on_cpu else None), schedule.ranks)
    _check_placement(pipe, [_device_of(device, rank) for rank in schedule.rank_of_stage])
    with torch.enable_grad():
        pipe._check_can_step()
        batch = settle_lists(pipe, pipe._partition, batch, sizes)
        partition = pipe._partition(batch, sizes)
    loss.known_joins = partition.joins()
    return Job(
        partition,
        dict(pipe.named_parameters()),
        [_copied(microbatch, "cpu") for microbatch in batch.scatter(sizes)],
        loss,
        schedule=schedule,
        device=device,
        seed=int(torch.randint(2**62, ())),
        dtype=torch.get_default_dtype(),
        autocast=torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None,
    )


class _Unplaced(GPipe):
    """A Sequential's pipe that leaves the layers where they are. The ranks move their copies."""

    def _take_model(self, module: nn.Sequential, balance: Any, devices: Any) -> None:
        sequential.check_sequential(module)
        self.balance = sequential.check_balance(balance, len(module))
        self.devices = [torch.device("cpu")] * len(self.balance)
        torch_internals.children(self).update(torch_internals.children(module))
        torch_internals.share_own_tensors(module, self)


def _as_pipe(model: Any, balance: Iterable[int] | None) -> GPipe:
    if not isinstance(model, GPipe):
        return _Unplaced(model, balance, chunks=_DEFAULT_CHUNKS)
    if balance is not None and list(balance) != model.balance:
        raise ValueError(f"the pipe is already cut, as {model.balance}: leave balance= out")
    return model


def _check_weights(pipe: GPipe) -> None:
    for name, weight in pipe.named_parameters():
        if nn.parameter.is_lazy(weight):
            raise ValueError(
                f"layer {name.rpartition('.')[0]} is lazy and has no weights yet, so the processes "
                "would make their own. Call the model once first"
            )


def _check_placement(pipe: GPipe, devices: list[torch.device]) -> None:
    """A watched forward names its devices, as in `torch.arange(n, device=x.device)`."""
    if pipe._model is not None and pipe.devices != devices:
        wanted = list(map(str, devices))
        raise ValueError(
            f"the processes would run the stages on {wanted}, but the pipe has them on "
            f"{list(map(str, pipe.devices))}: pass devices={wanted} to pipeviz.pipeline"
        )


def _equal_sizes(rows: int, chunks: int) -> list[int]:
    size, left_over = divmod(rows, chunks)
    if left_over or not size:
        nearest = " or ".join(str(each * chunks) for each in (size, size + 1) if each)
        raise ValueError(
            f"{rows} rows do not split evenly into {chunks} micro-batches, and PyTorch's runtime "
            f"receives into buffers of one size. Give {nearest} rows, choose other chunks=, or "
            "use pipe.step"
        )
    return [size] * chunks


def _copied(microbatch: MicroBatch, device: torch.device | str) -> MicroBatch:
    return microbatch.holding(
        tensor.detach().to(device, copy=True) for tensor in microbatch.contents
    )


def _choose_device(device: str | None, ranks: int) -> str:
    gpus = torch.cuda.device_count() if dist.is_nccl_available() else 0
    if device not in (None, "cpu", "cuda"):
        raise ValueError(f"device must be 'cpu' or 'cuda', not {device!r}")
    if device == "cuda" and gpus < ranks:
        raise ValueError(
            f"NCCL needs a GPU for each of the {ranks} ranks, and can use {gpus} here; "
            "device='cpu' works everywhere"
        )
    return device or ("cuda" if gpus >= ranks else "cpu")


def _device_of(kind: str, rank: int) -> torch.device:
    return torch.device("cuda", rank) if kind == "cuda" else torch.device("cpu")
