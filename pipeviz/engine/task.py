"""One stage's forward for one micro-batch. `pipe(x)` and `pipe.step` both run this code.

    copy_inputs        Copy, and the skips that end here come out of their orange portals
    wait_for_inputs    Wait
    compute            the layers, on the stage's worker; then Checkpoint
    wait_for_outputs   Wait
    send               the skips that begin here go into blue portals

Each node takes all the task's tensors, skips too, so a task has one way in and one way out, and
no gradient can slip past the order or the streams.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from pipeviz.engine import stream as streams
from pipeviz.engine.checkpoint import mark_checkpoint
from pipeviz.engine.dependency import can_join
from pipeviz.engine.graph import transport
from pipeviz.engine.graph.recomputation import Recomputation
from pipeviz.engine.microbatch import MicroBatch
from pipeviz.engine.nested import Hole
from pipeviz.engine.runtime.call import Call
from pipeviz.engine.runtime.layers import StageLayers
from pipeviz.engine.runtime.scope import task_scope
from pipeviz.engine.runtime.task_id import TaskId, assigned, current_task
from pipeviz.engine.skip.namespace import SkipKey
from pipeviz.engine.skip.portal import Portal, skip_portal

# A micro-batch's skips that are under way: each one's portal, and the phony from its blue end.
Portals = dict[SkipKey, tuple[Portal, Tensor]]


class ForwardTask:
    """Takes a micro-batch through one stage; `data` is the micro-batch as far as it has come."""

    def __init__(self, call: Call, stage: int, microbatch: int, data: MicroBatch) -> None:
        self.call, self.data = call, data
        self.id = TaskId(call.origin, stage, microbatch)
        self.layers = StageLayers(call, self.id)
        self.recomputation: Recomputation[MicroBatch] | None = None
        self.took_floats = False
        self._compute_stream = call.compute_streams[stage]

    @property
    def tensors(self) -> list[Tensor]:
        """All that the task has in hand: first its inputs, later its outputs."""
        return self.data.contents

    @tensors.setter
    def tensors(self, tensors: list[Tensor]) -> None:
        self.data = self.data.holding(tensors)

    def as_current(self) -> AbstractContextManager[None]:
        """The plumbing that is made in this block belongs to this task."""
        return assigned(current_task, self.id)

    def copy_inputs(self, portals: Portals) -> None:
        """Bring the inputs to this stage's device, from the previous stage and from the portals."""
        stage, routes = self.id.stage, self.call.partition.routes
        here = self._copy_stream(stage)
        if stage == 0:
            self.tensors = [tensor.to(here.device) for tensor in self.tensors]
        else:
            there = self._copy_stream(stage - 1)
            self.tensors = transport.copy(self.tensors, there, here, **self._carried_skips())
        for key in list(portals):
            if routes[key].destination == stage:
                portal, phony = portals.pop(key)
                phony = portal.copy(self._copy_stream(routes[key].source), here, phony)
                self.data.skips[key] = portal.orange(phony)
        self.took_floats = any(map(can_join, self.tensors))

    def wait_for_inputs(self) -> None:
        """Hold the layers back until the copies are done."""
        if self.id.stage > 0:
            self._wait(self._copy_stream(self.id.stage), self._compute_stream)

    def compute(self, loss: Callable[[Any], Tensor] | None = None) -> None:
        """Run the layers and, on `step`'s last stage, the loss."""
        inputs = self.data
        with task_scope(self.call, self.id, inputs.contents) as scope:
            if self.call.checkpoints(self.id.microbatch):
                self.data, self.recomputation = self.layers.run_checkpointed(inputs, scope)
            else:
                self.data = self.layers.run(inputs, scope)
            if self.recomputation:
                self.tensors = mark_checkpoint(self.tensors)
            scope.tagger.claim(self.tensors)
            if loss:
                with scope.tagger.layer("loss"):
                    self.data = MicroBatch(Hole(0), [loss(self.data.value)])
                scope.tagger.claim(self.tensors)
            scope.report.built(inputs, self.data, self.recomputation)

    def wait_for_outputs(self) -> None:
        """Hold the copies to the next stage back until the layers are done."""
        if self.id.stage < len(self.call.partition) - 1:
            self._wait(self._compute_stream, self._copy_stream(self.id.stage))

    def send(self, portals: Portals) -> MicroBatch:
        """Put the stashed skips into portals, and return the rest for the next stage."""
        if "portals" not in self.call.without:
            for key, skip in self.data.skips.items():
                portal = skip_portal(key.name, skip)
                portals[key] = portal, portal.blue()
            self.data.skips = {}
        return self.data

    def _wait(self, source: streams.Stream, waiter: streams.Stream) -> None:
        self.tensors = transport.wait(self.tensors, source, waiter)

    def _copy_stream(self, stage: int) -> streams.Stream:
        return self.call.copy_stream(stage, self.id.microbatch)

    def _carried_skips(self) -> dict[str, Any]:
        """For the record: without portals, skips ride along with the main lane."""
        keys, routes = self.data.skips, self.call.partition.routes
        if not keys:
            return {}
        names, ends = [key.name for key in keys], [routes[key].destination for key in keys]
        return {"carried": names, "carried_to": ends}
