"""What the tasks of one pipeline call share.

It holds no activations. Checkpoints point back to it from the graph, and a cycle through the graph
is one that Python's collector cannot see.
"""

import weakref
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.parameter import is_lazy

from pipeviz.engine import stream as streams
from pipeviz.engine import torch_internals
from pipeviz.engine.batchnorm import DeferredStatistics
from pipeviz.engine.context import CallerContext
from pipeviz.engine.observer import current_observer
from pipeviz.engine.place import Origin, assigned
from pipeviz.engine.randomness import Seed
from pipeviz.engine.skip.layout import find_routes
from pipeviz.engine.stages import share_state
from pipeviz.engine.state import Snapshot, turn
from pipeviz.engine.workers import Workers
from pipeviz.schedules.actions import is_checkpointed

if TYPE_CHECKING:
    from pipeviz.engine.gpipe import GPipe
    from pipeviz.schedules.schedule import Schedule


def checkpoint_mode(pipe: "GPipe") -> str:
    """The mode that a call would use now: where no backward can follow, nothing is recomputed."""
    is_training = pipe.training and torch.is_grad_enabled()
    can_recompute = is_training and not torch_internals.under_function_transform()
    return pipe.checkpoint if can_recompute else "never"


class Call:
    """The pipeline's settings as they stood when the call began, and the caller's context."""

    def __init__(self, pipe: "GPipe", microbatches: int, *, is_step: bool) -> None:
        self.origin = Origin(weakref.ref(pipe), len(pipe.balance), microbatches)
        self.stages, self.devices = list(pipe.partitions), list(pipe.devices)
        self.microbatches, self.is_step = microbatches, is_step
        self.policy, self.copy_inputs = pipe.recompute_policy, pipe.inplace == "copy"
        self.without = set(pipe.without)
        for stage in self.stages:
            with turn(stage):  # an interrupted recompute may still be finishing
                pass
        self._snapshots: dict[int, Snapshot] = {}
        self._first_trainable: dict[int, str | None] = {}
        self._has_buffers = [next(stage.buffers(), None) is not None for stage in self.stages]
        self.observer = current_observer.get()
        self.context = CallerContext(self.devices)
        self.compute_streams = [streams.current_stream(device) for device in self.devices]
        self.seed = Seed()
        self.statistics = DeferredStatistics(pipe) if pipe.deferred_batch_norm else None
        self.is_abandoned = False

        # `torch.func` supports no hooks on saved tensors, our nodes or our streams, and needs none.
        self.is_plain = torch_internals.under_function_transform()
        if self.is_plain:
            self.without.add("portals")
            self.compute_streams = list(map(streams.NoStream, self.devices))  # `to` waits by itself
        self._checkpoint = checkpoint_mode(pipe)
        self.is_parallel = (
            pipe.parallel and self.context.can_leave_thread and not share_state(self.stages)
        )
        # A lazy layer changes its shape in its first forward, so that one cannot be repeated.
        self._has_lazy_layers = any(map(is_lazy, [*pipe.parameters(), *pipe.buffers()]))

        ends = list(accumulate(pipe.balance))
        self.popped_at = {
            key: bisect_right(ends, route.destination)
            for key, route in find_routes(torch_internals.children(pipe).items()).items()
        }

    def checkpoints(self, microbatch: int) -> bool:
        """Whether this micro-batch's tasks drop their activations."""
        if microbatch == 0 and self._has_lazy_layers:
            return False
        return is_checkpointed(self._checkpoint, microbatch, self.microbatches)

    def snapshot(self, stage: int) -> Snapshot:
        """A stage's state as it is now. Tasks share one for as long as it holds."""
        if stage not in self._snapshots or not self._snapshots[stage].still_holds():
            self._snapshots[stage] = Snapshot(self.stages[stage])
        return self._snapshots[stage]

    def first_trainable(self, stage: int) -> str | None:
        """The name of the stage's first layer with a parameter that needs a gradient."""
        if stage not in self._first_trainable:
            layers = torch_internals.children(self.stages[stage]).items()
            trainable = (
                name for name, layer in layers if any(p.requires_grad for p in layer.parameters())
            )
            self._first_trainable[stage] = next(trainable, None)
        return self._first_trainable[stage]

    def exclusive(self, stage: int) -> AbstractContextManager[Any]:
        """Keeps another caller's recompute from swapping a stage's buffers under a forward."""
        return turn(self.stages[stage]) if self._has_buffers[stage] else nullcontext()

    def workers(self, rank_of_stage: Sequence[int]) -> Workers:
        """One worker per rank, or none if the tasks must stay on the calling thread."""
        on_cpu = {
            rank
            for rank, device in zip(rank_of_stage, self.devices, strict=True)
            if device.type == "cpu"
        }
        count = max(rank_of_stage) + 1 if self.is_parallel else 0
        return Workers(count, len(on_cpu), "rank" if self.is_step else "stage")


@contextmanager
def calling(pipe: "GPipe", microbatches: int, schedule: "Schedule | None" = None) -> Iterator[Call]:
    """Open a call: under a schedule if `step` runs it, else in lockstep."""
    with ExitStack() as stack:
        observer = stack.enter_context(
            current_observer.get().pipeline(pipe, microbatches, schedule)
        )
        stack.enter_context(assigned(current_observer, observer))
        call = Call(pipe, microbatches, is_step=schedule is not None)
        if call.statistics:
            stack.enter_context(call.statistics.deferring())
        try:
            yield call
        except BaseException:
            call.is_abandoned = True  # a worker that is still busy stops at its next layer
            raise
