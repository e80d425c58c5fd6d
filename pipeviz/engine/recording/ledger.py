"""Which stage holds which memory, from which task to which. Sizes are of the real storages."""

import weakref
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from pipeviz.engine.graph.recomputation import Recomputation
from pipeviz.engine.graph.tagging import Tag
from pipeviz.engine.microbatch import MicroBatch
from pipeviz.engine.runtime.task_id import TaskId
from pipeviz.schedules.actions import Action
from pipeviz.schedules.kinds import Kind
from pipeviz.schedules.schedule import Schedule
from pipeviz.trace.run import Holding, HoldingKind, Moment, Run

Labelled = Iterable[tuple[str, Tensor | None]]
# A weak reference outlives its storage, and there is one per storage: a name that holds nothing.
# With it go the offset and the bytes of the part that counts.
_Memory = tuple["weakref.ref[torch.UntypedStorage]", int, int]


class _Stretch(NamedTuple):
    """Why a stage holds something, and for how long."""

    kind: HoldingKind
    stage: int
    microbatch: int | None = None
    since: Moment | None = None
    until: Moment | None = None


class Ledger:
    """The holdings of one call."""

    def __init__(self, run: Run, schedule: Schedule | None) -> None:
        self._run = run
        self._held: list[tuple[_Stretch, str, _Memory]] = []
        self._weights: set[int] = set()  # the ids of their storages' names
        self._borrowed: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        rows = schedule.rows if schedule else ()
        self._split = {(a.stage, a.microbatch) for row in rows for a in row if a.kind == "I"}
        self._blue_ends: dict[int, tuple[TaskId, range]] = {}  # by portal: its holdings' positions
        self._titles = {
            layer.name: f"{layer.name} {layer.type}" for each in run.stages for layer in each.layers
        }
        self._slot_labels: dict[int, str] = {}
        self.retained: dict[TaskId, bool] = {}  # whether a task's latest backward kept the graph

    def __len__(self) -> int:
        return len(self._held)

    def holdings(self) -> tuple[Holding, ...]:
        """Everything so far, as plain data."""
        kept = {
            (task_id.stage, task_id.microbatch) for task_id, keeps in self.retained.items() if keeps
        }
        numbers: dict[tuple[int, int, int], int] = {}
        holdings = []
        for (kind, stage, microbatch, since, until), label, (storage, offset, size) in self._held:
            is_saved = kind in ("activations", "checkpoint_inputs")
            if is_saved and since and since.action.kind == "F" and (stage, microbatch) in kept:
                until = None
            number = numbers.setdefault((id(storage), offset, size), len(numbers))
            holdings.append(Holding(kind, stage, microbatch, number, size, label, since, until))
        return tuple(holdings)

    def parameters(self, stages: Iterable[nn.Module]) -> None:
        for index, stage in enumerate(stages):
            owned = [*stage.named_parameters(), *stage.named_buffers()]
            ready = [(name, tensor) for name, tensor in owned if not nn.parameter.is_lazy(tensor)]
            self._hold(_Stretch("parameters", index), ready)
        self._weights = {id(storage) for _, _, (storage, _, _) in self._held}

    def borrowed(self, batch: Iterable[Tensor]) -> None:
        """The batch is the caller's: a stage is charged only for the rows of it that it holds."""
        names = [memory[0] for memory in map(self._memory, batch) if memory]
        self._borrowed = {id(name): name for name in names}

    def saved(self, values: Iterable[tuple[Tag, Any]]) -> None:
        """Operators saved these for backward: tensors, or slots that a recompute will fill."""
        task_id, stretch = None, None
        for tag, value in values:
            label = self._titles.get(tag.layer or "", tag.layer or "")
            if not isinstance(value, Tensor):
                self._slot_labels[id(value)] = label
            elif tag.task_id and (memory := self._memory(value)):
                if stretch is None or tag.task_id is not task_id:
                    task_id, stretch = tag.task_id, self._until_done(tag.task_id, "F", "start")
                self._held.append((stretch, label, memory))

    def forward(
        self,
        task_id: TaskId,
        inputs: MicroBatch,
        outputs: MicroBatch,
        kept: Recomputation[Any] | None,
    ) -> None:
        """A forward task took `inputs`, and has `outputs` until the next stage takes them."""
        stage, microbatch = task_id.stage, task_id.microbatch
        start, end = self._moment(task_id, "F", "start"), self._moment(task_id, "F", "end")
        taken = Moment(Action(stage + 1, "F", microbatch), "start")
        if stage == len(self._run.stages) - 1:  # they are gathered when the last is there
            last = self._run.microbatches - 1 if self._run.in_lockstep else microbatch
            taken = Moment(Action(stage, "F", last), "end")

        def hold(kind: HoldingKind, what: Labelled, since: Moment, until: Moment) -> None:
            self._hold(_Stretch(kind, stage, microbatch, since, until), what)

        if stage > 0:  # the first stage's input is the caller's
            hold("in_transit", _called("input", inputs.tensors), start, end)
        hold("skips", _skips(inputs), start, end)
        hold("in_transit", _called("output", outputs.tensors), end, taken)
        if "portals" in self._run.settings["without"]:
            hold("skips", _skips(outputs), end, taken)
        if kept:
            used = self._moment(task_id, "R", "end")
            results = kept.selection.tensors() if kept.selection else ()
            hold("checkpoint_inputs", _called("input", kept.inputs), start, used)
            hold("activations", ((f"kept {name}", tensor) for name, tensor in results), start, used)

    def recomputed(self, task_id: TaskId, recomputation: Recomputation[Any]) -> None:
        slots = recomputation.living_slots()
        tensors = ((self._slot_labels.get(id(slot), "recomputed"), slot.tensor) for slot in slots)
        self._hold(self._until_done(task_id, "R", "start"), tensors)

    def put_off(self, task_id: TaskId, gradients: Iterable[Tensor]) -> None:
        self._hold(self._until_done(task_id, "I", "end"), _called("gradient kept for W", gradients))

    def sent_back(self, task_id: TaskId, gradients: Iterable[Tensor | None]) -> None:
        """A task's input gradients went to the previous stage."""
        receiver = TaskId(task_id.origin, task_id.stage - 1, task_id.microbatch)
        self._hold(
            self._travelling("in_transit", task_id, receiver), _called("gradient", gradients)
        )

    def stashed(self, task_id: TaskId, portal: int, name: str, tensor: Tensor) -> None:
        first, since = len(self._held), self._moment(task_id, "F", "end")
        self._hold(
            _Stretch("skips", task_id.stage, task_id.microbatch, since), [(f"skip {name}", tensor)]
        )
        self._blue_ends[portal] = task_id, range(first, len(self._held))

    def popped(self, task_id: TaskId, portal: int) -> None:
        for position in self._blue_ends[portal][1]:
            stretch, label, memory = self._held[position]
            stretch = stretch._replace(until=self._moment(task_id, "F", "start"))
            self._held[position] = stretch, label, memory

    def skip_sent_back(
        self, task_id: TaskId, portal: int, name: str, gradient: Tensor | None
    ) -> None:
        stretch = self._travelling("skips", task_id, self._blue_ends[portal][0])
        self._hold(stretch, [(f"gradient of skip {name}", gradient)])

    def _travelling(self, kind: HoldingKind, sender: TaskId, receiver: TaskId) -> _Stretch:
        since, until = self._moment(sender, "I", "end"), self._moment(receiver, "I", "end")
        return _Stretch(kind, receiver.stage, receiver.microbatch, since, until)

    def _until_done(self, task_id: TaskId, task: Kind, edge: Literal["start", "end"]) -> _Stretch:
        since, until = self._moment(task_id, task, edge), self._moment(task_id, "W", "end")
        return _Stretch("activations", task_id.stage, task_id.microbatch, since, until)

    def _moment(self, task_id: TaskId, kind: Kind, edge: Literal["start", "end"]) -> Moment:
        """The start or end of an F, R, I or W; where backward is not split, I and W mean B."""
        if kind in "IW" and (task_id.stage, task_id.microbatch) not in self._split:
            kind = "B"
        return Moment(Action(task_id.stage, kind, task_id.microbatch), edge)

    def _hold(self, stretch: _Stretch, what: Labelled) -> None:
        for label, tensor in what:
            if tensor is not None and (memory := self._memory(tensor)):
                self._held.append((stretch, label, memory))

    def _memory(self, tensor: Tensor) -> _Memory | None:
        try:
            storage = tensor.untyped_storage()
        except (RuntimeError, NotImplementedError):  # sparse, or a wrapper with none of its own
            return None
        name, offset, size = weakref.ref(storage), 0, storage.nbytes()
        if id(name) in self._weights:  # they are counted once, as parameters
            return None
        if id(name) in self._borrowed:
            offset, size = (
                int(tensor.storage_offset()),
                min(size, tensor.numel() * tensor.element_size()),
            )
        return (name, offset, size) if size else None


def _called(label: str, tensors: Iterable[Tensor | None]) -> Labelled:
    return ((label, tensor) for tensor in tensors)


def _skips(microbatch: MicroBatch) -> Labelled:
    return ((f"skip {key.name}", tensor) for key, tensor in microbatch.skips.items())
