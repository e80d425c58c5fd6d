"""The guards of one call, in one place: a task enters them all through `Guards.around`."""

import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn

from pipeviz.engine import stream as streams
from pipeviz.engine import torch_internals
from pipeviz.engine.fidelity.randomness import global_generators
from pipeviz.engine.fidelity.randomness.task_rng import TaskRng, current_rng, new_seed
from pipeviz.engine.fidelity.state.batchnorm import DeferredStatistics
from pipeviz.engine.fidelity.state.sharing import SharedObjects
from pipeviz.engine.fidelity.state.snapshot import Snapshot
from pipeviz.engine.fidelity.state.turns import Rewinds, Turns, current_rewinds
from pipeviz.engine.fidelity.survey import survey
from pipeviz.engine.partition.partition import Partition
from pipeviz.engine.runtime.task_id import TaskId, assigned

_have_trained: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class Guards:
    """Keeps the tasks of one call from disturbing each other's state and random numbers."""

    def __init__(self, partition: Partition, *, deferred_batch_norm: bool, has_loss: bool) -> None:
        self._stages, self._devices = list(partition.stages), partition.devices
        stages, turns = self._stages, Turns.of(partition.stages)
        surveys = list(map(survey, stages))
        self.statistics = DeferredStatistics(stages) if deferred_batch_norm else None
        self._seed = new_seed()
        # Two stages that hold the same buffer or custom module may race.
        held = [part for each in surveys for part in each.stateful]
        is_apart = len(set(held)) == len(held)
        self.can_run_side_by_side = is_apart and not global_generators.are_held_here()
        # A lazy layer changes its shape in its first forward, so that one cannot be repeated.
        self.has_lazy_layers = any(each.has_lazy_layers for each in surveys)
        self.has_scripts = any(each.has_scripts for each in surveys)
        self._is_pure = [each.is_pure for each in surveys]
        self._is_pure[-1] &= not has_loss  # under `step`, the last stage's task runs loss_fn too
        self._are_all_pure = all(self._is_pure)  # then nothing can change a layer during the call
        # Another caller's recompute must not swap a stage's buffers under a task, so it is claimed.
        self._rewinds = [
            Rewinds(turns, index if each.has_buffers else None)
            for index, each in enumerate(surveys)
        ]
        self._snapshots: dict[int, Snapshot] = {}
        self._serves_rng = not torch_internals.under_function_transform()
        self._fell_back: set[TaskId] = set()
        is_known = self._are_all_pure or partition.stages in _have_trained
        self._shared = None if is_known else SharedObjects(stages)
        if torch.is_grad_enabled():  # one look is enough, as it goes through all that they hold
            _have_trained.add(partition.stages)

    @contextmanager
    def around(self, task_id: TaskId) -> Iterator[TaskRng]:
        """Give a forward task its stage's present state, and random numbers of its own."""
        rewinds, rng = self._rewinds[task_id.stage], self._rng(task_id)
        with (
            assigned(current_rewinds, rewinds),
            rewinds,
            self._autograd_on_this_thread(task_id),
            rng.active(),
        ):
            yield rng
            if self._shared:
                self._shared.warn_of_handover()
        if rng.has_fallen_back:
            self._fell_back.add(task_id)

    @contextmanager
    def around_backward(self, task_id: TaskId) -> Iterator[None]:
        """A layer that saved the global generator's state will rewind it in its backward."""
        with self._rewinds[task_id.stage], self._autograd_on_this_thread(task_id):
            if task_id not in self._fell_back:
                yield
                return
            with (rng := self._rng(task_id, "backward")).active():
                rng.fall_back()
                yield

    def snapshot(self, stage: int, *objects: Any) -> Snapshot:
        """A stage's state as it is now, and that of the `objects` among a task's inputs."""
        known = self._snapshots.get(stage)
        if objects or known is None or not (self._are_all_pure or known.still_holds()):
            known = Snapshot(self._stages[stage], *objects, rewinds=self._rewinds[stage])
            known.is_pure = self._is_pure[stage] and not objects
        if not objects:  # tasks share one for as long as it holds
            self._snapshots[stage] = known
        return known

    def alone(self) -> AbstractContextManager[Any]:
        """Within a task whose layers are done: let the other tasks end, and no new one begin."""
        if rng := current_rng():
            rng.give_back()
        return self._rewinds[0].alone()

    def abandon(self) -> None:
        """The caller is leaving, and must find the layers in their present state."""
        for rewinds in self._rewinds:
            rewinds.abandon()

    def _rng(self, task_id: TaskId, *purpose: str) -> TaskRng:
        task = task_id.stage, task_id.microbatch, *purpose
        rng = TaskRng(self._seed, task, [self._devices[task_id.stage]])
        rng.is_needed = self._serves_rng
        return rng

    def _autograd_on_this_thread(self, task_id: TaskId) -> AbstractContextManager[Any]:
        """A device's own autograd thread would wait for ever for the locks that the task holds."""
        if streams.is_accelerator(self._devices[task_id.stage]):
            return torch.autograd.set_multithreading_enabled(False)
        return streams.NOTHING_TO_ENTER
