"""What the tasks of one pipeline call share.

It holds no activations. Checkpoints point back to it from the graph, and a cycle through the graph
is one that Python's collector cannot see.
"""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from pipeviz.engine import stream as streams
from pipeviz.engine import torch_internals
from pipeviz.engine.fidelity.context import CallerContext
from pipeviz.engine.fidelity.guards import Guards
from pipeviz.engine.fidelity.state import switches
from pipeviz.engine.partition.partition import Partition
from pipeviz.engine.runtime.observer import current_observer
from pipeviz.engine.runtime.ranks import merged_rows, place_ranks
from pipeviz.engine.runtime.settings import Settings
from pipeviz.engine.runtime.task_id import Origin, assigned
from pipeviz.engine.runtime.workers import Workers
from pipeviz.schedules.actions import Action, is_checkpointed
from pipeviz.schedules.schedule import Schedule


class Call:
    """The partition and settings as they stood when the call began, and the caller's context."""

    def __init__(
        self,
        partition: Partition,
        settings: Settings,
        microbatches: int,
        schedule: Schedule | None = None,
    ) -> None:
        self._ranks = place_ranks(partition.devices, schedule)
        self.partition, self.settings, self.microbatches = partition, settings, microbatches
        self.origin = Origin(weakref.ref(partition.stages), partition.devices, microbatches)
        self.observer = current_observer.get()
        self.context = CallerContext(partition.devices)
        self.guards = Guards(
            partition, deferred_batch_norm=settings.deferred_batch_norm, has_loss=bool(schedule)
        )
        self.is_parallel = (
            settings.parallel
            and self.context.can_leave_thread
            and self.guards.can_run_side_by_side
            and not any(map(streams.takes_one_thread, partition.devices))
        )
        self.is_abandoned = False
        self._first_trainable: dict[int, str | None] = {}

        self.without = set(settings.without)
        self.has_streams = any(map(streams.stream_module, partition.devices))
        self.compute_streams = list(map(streams.current_stream, partition.devices))
        # `torch.func` supports neither our nodes nor our streams, and needs none: `to` waits.
        if torch_internals.under_function_transform():
            self.without.add("portals")
            self.compute_streams = list(map(streams.NoStream, partition.devices))

    def checkpoints(self, microbatch: int) -> bool:
        """Whether this micro-batch's tasks drop their activations."""
        if microbatch == 0 and self.guards.has_lazy_layers:
            return False
        return is_checkpointed(self.settings.checkpoint, microbatch, self.microbatches)

    def as_recomputes_run(self) -> AbstractContextManager[Any]:
        """If one micro-batch let TorchScript rewrite a layer, the recomputes would differ."""
        is_at_risk = self.guards.has_scripts and self.checkpoints(0)
        return torch.jit.optimized_execution(False) if is_at_risk else streams.NOTHING_TO_ENTER

    def first_trainable(self, stage: int) -> str | None:
        """The name of the stage's first layer with a parameter that needs a gradient."""
        if stage not in self._first_trainable:
            layers = self.partition.layers(stage).items()
            trainable = (
                name for name, layer in layers if any(p.requires_grad for p in layer.parameters())
            )
            self._first_trainable[stage] = next(trainable, None)
        return self._first_trainable[stage]

    # ---- Threads

    def workers(self, name: str) -> Workers:
        """The ranks' workers, or none if the tasks must stay on the calling thread."""
        if not self.is_parallel:
            return Workers(self.partition.stages, [], 0, name)
        return Workers(self.partition.stages, self._ranks.workers, self._ranks.on_cpu, name)

    def rows(self, schedule: Schedule) -> Sequence[Sequence[Action]]:
        """What each worker does. One that serves several ranks merges their rows."""
        return merged_rows(schedule, self._ranks.workers if self.is_parallel else None)

    # ---- Streams

    def copy_stream(self, stage: int, microbatch: int) -> streams.Stream:
        """The stream for the copies into and out of one task."""
        return streams.copy_stream(self.compute_streams[stage], stage, microbatch)

    def on_streams(self, action: Action) -> AbstractContextManager[None]:
        """Run one of `step`'s actions on its stage's stream, without holding up another stage's."""
        return self._on_streams(action) if self.has_streams else streams.NOTHING_TO_ENTER

    @contextmanager
    def _on_streams(self, action: Action) -> Iterator[None]:
        stage, _, microbatch = action
        with ExitStack() as stack:
            if action.rule.takes_gradient:
                # Waiting for the gradient is idle time, so it must be over when the task begins.
                streams.wait(self.compute_streams[stage], self.copy_stream(stage, microbatch))
                if stage > 0:
                    # Autograd makes its caller's stream wait wherever it leaves a gradient.
                    stack.enter_context(streams.use_stream(self.copy_stream(stage - 1, microbatch)))
            stack.enter_context(streams.use_stream(self.compute_streams[stage]))
            yield


@contextmanager
def calling(
    partition: Partition, settings: Settings, microbatches: int, schedule: Schedule | None = None
) -> Iterator[Call]:
    """Open a call: under a schedule if `step` runs it, else in lockstep."""
    with ExitStack() as stack:
        observing = current_observer.get().pipeline(partition, settings, microbatches, schedule)
        stack.enter_context(assigned(current_observer, stack.enter_context(observing)))
        call = Call(partition, settings, microbatches, schedule)
        if call.is_parallel:
            stack.callback(switches.put, switches.reading(switches.ATTENTION_KERNELS))
        if call.guards.statistics:
            stack.enter_context(call.guards.statistics.deferring())
        if schedule and call.has_streams:
            stack.enter_context(torch_internals.allowing_leaves_on_other_streams())
        try:
            yield call
        except BaseException:
            call.is_abandoned = True  # a worker that is still busy stops at its next layer
            call.guards.abandon()
            raise
