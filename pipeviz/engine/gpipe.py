"""`GPipe` runs a model as a pipeline, and otherwise stays the same model.

    batch ──scatter──▶ micro-batches ──▶ stage 0 ──▶ stage 1 ──▶ ... ──gather──▶ output

There are two ways to train it. `pipe(x)` leaves the order of the backward pass to autograd
(`lockstep.py`), and `pipe.step` follows a schedule (`step.py`).
"""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from pipeviz.engine.fidelity.loss.split_loss import SplitLoss
from pipeviz.engine.fidelity.rows.gathering import gather
from pipeviz.engine.fidelity.rows.habits import marked_as_before
from pipeviz.engine.fidelity.rows.lists import settle_lists
from pipeviz.engine.graph.selective import Policy
from pipeviz.engine.lockstep import run_in_lockstep
from pipeviz.engine.microbatch import Batch
from pipeviz.engine.nested import tensors_in
from pipeviz.engine.partition.devices import Device
from pipeviz.engine.partition.module import PartitionedModule
from pipeviz.engine.runtime.call import calling
from pipeviz.engine.runtime.eager import run_eagerly
from pipeviz.engine.runtime.settings import Settings
from pipeviz.engine.step import run_step
from pipeviz.schedules.schedule import Schedule, schedule_for


class GPipe(PartitionedModule):
    """A Sequential cut into stages, which micro-batches pass through side by side.

    Args:
        module: the model. Its layers are used as they are, under their own names.
        balance: how many layers each stage gets.
        devices: one per stage, or one for all. By default the GPUs in turn, else the CPU.
        chunks: how many micro-batches a batch is cut into.
        checkpoint: which micro-batches drop their activations and recompute them in backward:
            "always", "except_last" or "never".
        deferred_batch_norm: update running statistics once per batch, from all its rows.
        inplace: "copy" lets layers change a stage's input in place. "error" saves that copy in
            checkpointed tasks, and makes backward raise if a layer does so.
        recompute_policy: operators whose results a checkpoint keeps: a list, or a function as for
            torch's selective checkpointing.
        parallel: False runs one task at a time, on the calling thread.
        without: techniques to switch off, to see what they are for: "dependencies", "portals" or
            "rng_replay".
    """

    def __init__(
        self,
        module: nn.Sequential,
        balance: Iterable[int] | None = None,
        *,
        devices: Device | Iterable[Device] | None = None,
        chunks: int = 1,
        checkpoint: str = "except_last",
        deferred_batch_norm: bool = False,
        inplace: str = "copy",
        recompute_policy: Policy | None = None,
        parallel: bool = True,
        without: str | Iterable[str] = (),
    ) -> None:
        super().__init__()
        self.chunks, self.checkpoint, self.inplace = chunks, checkpoint, inplace
        self.deferred_batch_norm, self.parallel = deferred_batch_norm, parallel
        self.recompute_policy = recompute_policy
        self.without = (without,) if isinstance(without, str) else tuple(without)
        Settings.of(self).warn_if_wrong_on_purpose()
        self._take_model(module, balance, devices)

    def forward(self, *inputs: Any) -> Any:
        """Return what the plain model would for `inputs`. Autograd orders the backward pass."""
        return self._run(inputs)

    @run_eagerly
    def _run(self, inputs: Any) -> Any:
        settings, batch, sizes = self._prepare(inputs)
        partition = self._partition(batch, sizes)
        with calling(partition, settings, len(sizes)) as call:
            call.observer.began(batch.tensors)
            outputs = run_in_lockstep(call, batch.scatter(sizes))
            output = gather(partition, batch, outputs, sizes)
            call.observer.finished(tensors_in(output))
        return output

    @run_eagerly
    def step(
        self,
        x: Any,
        target: Any,
        loss_fn: Callable[[Any, Any], Tensor],
        schedule: str | Schedule = "1f1b",
        *,
        reduction: str = "mean",
    ) -> Tensor:
        """Run forward and backward in a schedule's order, add to each `.grad`, and return the loss.

        `loss_fn(output, target)` is called per micro-batch. `reduction` says whether it takes the
        "mean" or the "sum" over the rows, so that the parts add up to the full batch's loss.
        """
        self._check_can_step()
        settings, batch, sizes = self._prepare(self._inputs(x))
        loss = SplitLoss(loss_fn, reduction, marked_as_before(self, target, batch.rows), sizes)
        schedule = schedule_for(schedule, len(self.devices), len(sizes))
        partition = self._partition(batch, sizes)
        loss.known_joins = partition.joins()
        with calling(partition, settings, len(sizes), schedule) as call:
            call.observer.began(batch.tensors + loss.targets[0].tensors)
            return run_step(call, schedule, batch.scatter(sizes), loss)

    def _prepare(self, inputs: Any) -> tuple[Settings, Batch, list[int]]:
        """A call's settings, its batch, and the rows of each micro-batch."""
        settings, batch = Settings.of(self), Batch.of_inputs(inputs)
        sizes = batch.even_sizes(settings.chunks)
        return settings, settle_lists(self, self._partition, batch, sizes), sizes
