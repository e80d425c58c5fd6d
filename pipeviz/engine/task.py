"""One stage's forward for one micro-batch. `pipe(x)` and `pipe.step` both run this code.

    receive   Copy ─▶ Join ─▶ Wait        popped skips come out of their orange portals
    compute   the layers                  on the stage's worker
    send      Checkpoint ─▶ Wait ─▶ Recompute ─▶ Fork     stashed skips go into blue portals

Each node takes all the task's tensors, skips too, so a task has one way in and one way out, and
no gradient can slip past the order or the streams. Fork, Join and Recompute are how autograd is
made to follow a schedule; `step` follows one by itself, and leaves them out.
"""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from pipeviz.engine import stream as streams
from pipeviz.engine import torch_internals, transport
from pipeviz.engine.call import Call
from pipeviz.engine.checkpoint import add_recompute, mark_checkpoint
from pipeviz.engine.dependency import can_join, fork_all, join_all
from pipeviz.engine.nested import Hole, fill, flatten
from pipeviz.engine.observer import Report
from pipeviz.engine.parcel import Parcel
from pipeviz.engine.place import Place, assigned, current_place, noting_errors
from pipeviz.engine.plumbing import needing_gradients, new_phony
from pipeviz.engine.randomness import Draws
from pipeviz.engine.recomputation import Recomputation
from pipeviz.engine.skip.namespace import SkipKey
from pipeviz.engine.skip.portal import Portal, skip_portal
from pipeviz.engine.skip.store import use_store
from pipeviz.engine.stages import Arguments

# A micro-batch's skips that are under way: the portal, its blue end's phony, the stage it left.
Portals = dict[SkipKey, tuple[Portal, Tensor, int]]


class Abandoned(BaseException):
    """Unwinds a worker whose caller has gone."""


class ForwardTask:
    """Takes a parcel through one stage; `parcel` is the micro-batch as far as it has come."""

    def __init__(self, call: Call, stage: int, microbatch: int, parcel: Parcel) -> None:
        self.call, self.parcel = call, parcel
        self.place = Place(call.origin, stage, microbatch)
        self.recomputation: Recomputation[Parcel] | None = None
        self._layers = _Layers(call, self.place)
        self._compute_stream = call.compute_streams[stage]
        self._is_last = stage == len(call.stages) - 1

    def receive(self, portals: Portals, phony: Tensor | None = None) -> None:
        """Bring the inputs to this stage. In backward, `phony`'s fork will wait for this task."""
        stage, own_stream = self.place.stage, self._copy_stream(self.place.stage)
        with assigned(current_place, self.place):
            self.parcel = self.parcel.holding(self._copied(own_stream))
            for key in [key for key in portals if self.call.popped_at[key] == stage]:
                portal, lane, origin = portals.pop(key)
                lane = portal.copy(self._copy_stream(origin), own_stream, lane)
                self.parcel.skips[key] = portal.orange(lane)
            tensors = self.parcel.contents
            self._can_join = any(map(can_join, tensors))
            if phony is not None and (needing_gradients(tensors) or self._trains_at_once()):
                tensors = join_all(tensors, phony, purpose="order")
            elif phony is not None:
                self._layers.join_later(phony)
            if stage > 0:
                tensors = transport.wait(tensors, own_stream, self._compute_stream)
            self.parcel = self.parcel.holding(tensors)

    def compute(self, loss: Callable[[Any], Tensor] | None = None) -> None:
        """Run the layers and, on `step`'s last stage, the loss."""
        call, place, inputs = self.call, self.place, self.parcel
        draws = Draws(call.seed, (place.stage, place.microbatch))
        draws.guarded = ForwardTask.compute.__code__ if torch.is_grad_enabled() else None
        with (
            assigned(current_place, place),
            streams.use_stream(self._compute_stream),
            call.exclusive(place.stage),
            call.observer.task("F", place) as report,
            noting_errors(place, "forward"),
            place.building(inputs.contents),
            nullcontext() if call.is_plain else draws.active(),
        ):
            report.took(inputs.contents)
            self.parcel = self._run_layers(draws, report)
            if self.recomputation:
                self.parcel = self.parcel.holding(mark_checkpoint(self.parcel.contents))
            place.claim([tensor.grad_fn for tensor in self.parcel.contents])
            if loss:
                place.enter_layer("loss")
                self.parcel = Parcel(Hole(0), [loss(self.parcel.value)])
                place.enter_layer(None)
                place.claim([tensor.grad_fn for tensor in self.parcel.contents])
            report.built(inputs, self.parcel, self.recomputation)

    def send(self, portals: Portals) -> Tensor | None:
        """Make the outputs ready to leave. Returns a phony for the stage's next task to join."""
        call, stage, phony = self.call, self.place.stage, None
        with assigned(current_place, self.place):
            tensors = self.parcel.contents
            if not self._is_last:
                tensors = transport.wait(tensors, self._compute_stream, self._copy_stream(stage))
            if self.recomputation and not call.is_step:
                tensors = add_recompute(tensors, self.recomputation)
            has_successor = self.place.microbatch < call.microbatches - 1 and self._can_join
            if has_successor and not call.is_step and "dependencies" not in call.without:
                tensors, phony = fork_all(tensors, purpose="order")
            self.parcel = self.parcel.holding(tensors)
            if "portals" not in call.without:
                for key, skip in self.parcel.skips.items():
                    portal = skip_portal(key.name, skip, spans_passes=call.is_step)
                    portals[key] = portal, portal.blue(), stage
                self.parcel.skips = {}
        return phony

    def _run_layers(self, draws: Draws, report: Report) -> Parcel:
        call, inputs = self.call, self.parcel.contents
        run = functools.partial(self._layers.run, self.parcel.emptied())
        is_checkpointed = call.checkpoints(self.place.microbatch)
        if is_checkpointed:
            self.recomputation = Recomputation(
                run,
                call.snapshot(self.place.stage),
                call.context,
                draws,
                place=self.place,
                policy=call.policy,
                copy_inputs=call.copy_inputs,
                replay_draws="rng_replay" not in call.without,
            )
            outputs = self.recomputation.forward(inputs)
            if not needing_gradients(outputs.contents) and not self._is_last:
                self.recomputation = None  # a frozen stage has no backward to recompute for
        else:
            # Micro-batches are views of one tensor, and a skip may be the main lane's twin.
            outputs, _ = run([tensor.clone() for tensor in inputs])
        spared = is_checkpointed and not call.copy_inputs
        report.note(
            checkpointed=is_checkpointed and bool(needing_gradients(outputs.contents)),
            copied_inputs=sum(not (spared and tensor.requires_grad) for tensor in inputs),
            changed_inputs=self._layers.changed_inputs,
            deferred=call.statistics.layers_in(self.place) if call.statistics else None,
        )
        return outputs

    def _trains_at_once(self) -> bool:
        """Whether a copy of the caller's data goes straight into a trainable layer.

        Then it can join now, which spares each recompute the work of `join_later`.
        """
        if self.place.stage > 0 or not self.call.copy_inputs:
            return False
        if any(tensor.is_inference() for tensor in self.parcel.contents):  # only its copy can join
            return False
        stage = self.call.stages[0]
        if torch_internals.has_call_hooks(stage):  # they should see the data as it came
            return False
        first_layer = next(iter(torch_internals.children(stage)))
        return self.call.first_trainable(0) == first_layer

    def _copied(self, own_stream: streams.Stream) -> list[Tensor]:
        stage, tensors, details = self.place.stage, self.parcel.contents, {}
        if stage == 0:
            return [tensor.to(own_stream.device) for tensor in tensors]
        if riders := self.parcel.skips:  # without portals, skips ride along with the main lane
            details = {
                "carried": [key.name for key in riders],
                "carried_to": [self.call.popped_at[key] for key in riders],
            }
        return transport.copy(tensors, self._copy_stream(stage - 1), own_stream, **details)

    def _copy_stream(self, stage: int) -> streams.Stream:
        return streams.copy_stream(self.call.compute_streams[stage], stage, self.place.microbatch)


class _Layers:
    """Runs a stage's layers on a parcel, the first time and again in a recompute."""

    def __init__(self, call: Call, place: Place) -> None:
        self.call, self.place = call, place
        self.changed_inputs = False
        self._phony: Tensor | None = None
        self._joins_at: str | None = None

    def join_later(self, phony: Tensor) -> None:
        """Join at the first trainable layer: before it, the data should need no gradient."""
        if (layer := self.call.first_trainable(self.place.stage)) is not None:
            self._phony, self._joins_at = phony, layer

    def run(self, shape: Parcel, tensors: list[Tensor]) -> tuple[Parcel, list[Tensor]]:
        stage, inputs = self.place.stage, shape.holding(tensors)
        versions = [torch_internals.version(tensor) for tensor in tensors]
        args = inputs.value if stage == 0 else (inputs.value,)
        with use_store(dict(inputs.skips)) as skips:
            value = self.call.stages[stage](*args, before_layer=self._before_layer)
        self.changed_inputs = versions != [torch_internals.version(tensor) for tensor in tensors]

        outputs, template = flatten(value, f"the output of stage {stage}")
        self.place.enter_layer(None)
        whole_inputs = {id(inputs.tensors[index]) for index in inputs.whole}
        whole = [
            index
            for index, output in enumerate(outputs)
            if id(output) in whole_inputs or isinstance(output, nn.Parameter)
        ]
        parcel = Parcel(template, outputs, frozenset(whole), skips)
        return parcel, parcel.contents

    def _before_layer(self, name: str, args: Arguments) -> Arguments:
        if self.call.is_abandoned:
            raise Abandoned
        self.place.enter_layer(name)
        return self._joined(args) if name == self._joins_at else args

    def _joined(self, args: Arguments) -> Arguments:
        tensors, template = flatten(args)
        phony, self._phony = self._phony, None
        if phony is None:  # a recompute only has to look the same
            with torch_internals.unseen():
                phony = new_phony(self.call.devices[self.place.stage]).requires_grad_()
        return fill(template, join_all(tensors, phony, purpose="order"))
