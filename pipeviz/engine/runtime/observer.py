"""What the engine reports as it runs. This base class listens to none of it; a recording does."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from torch import Tensor

from pipeviz.engine.runtime.task_id import TaskId
from pipeviz.engine.torch_internals import Node
from pipeviz.schedules.kinds import Kind
from pipeviz.trace.events import EventKind

if TYPE_CHECKING:
    from pipeviz.engine.graph.recomputation import Recomputation
    from pipeviz.engine.microbatch import MicroBatch
    from pipeviz.engine.partition.partition import Partition
    from pipeviz.engine.runtime.settings import Settings
    from pipeviz.schedules.schedule import Schedule


class Report:
    """What a running task tells about itself."""

    def note(self, **details: Any) -> None:
        """Add to the event's details."""

    def took(self, inputs: Iterable[Tensor | None]) -> None:
        """The task was given these tensors."""

    def gave(self, outputs: Iterable[Tensor | None]) -> None:
        """The task hands these tensors on."""

    def built(
        self, inputs: "MicroBatch", outputs: "MicroBatch", kept: "Recomputation[Any] | None"
    ) -> None:
        """A forward task made its part of the graph."""

    def put_off(self, gradients: Iterable[Tensor]) -> None:
        """An I task keeps these gradients for its W."""

    def refilled(self, recomputation: "Recomputation[Any]") -> None:
        """A recompute task brought the dropped activations back."""


_UNHEARD = nullcontext(Report())


class Observer:
    """Hears about one pipeline call, or about the code outside any."""

    def pipeline(
        self,
        partition: "Partition",
        settings: "Settings",
        microbatches: int,
        schedule: "Schedule | None",
    ) -> AbstractContextManager["Observer"]:
        """A pipeline call runs inside this block, and reports to the observer that it gives."""
        return nullcontext(self)

    def began(self, batch: Iterable[Tensor]) -> None:
        """The call was given these tensors."""

    def task(
        self, kind: Kind, task_id: TaskId | None, node: Node | None = None
    ) -> AbstractContextManager[Report]:
        """A task runs inside this block; `node` is the autograd node that started it."""
        return _UNHEARD

    def plumbing(
        self,
        kind: EventKind,
        node: Node | None,
        tensors: Sequence[Tensor],
        started: float,
        details: dict[str, Any],
        gradients: Callable[[], Sequence[Tensor | None]] | None = None,
    ) -> None:
        """Plumbing was just made for `tensors`. A portal's `gradients` bypass its nodes."""

    def handoff(self, source: Node, leaf: Node) -> None:
        """`step` cut the graph between a node and the leaf that stands in for its output."""

    def ran(self, node: Node, given: Sequence[Tensor | None] = ()) -> None:
        """`step` ran a node, or took a leaf's gradient, in a way that the node's hooks miss."""

    def finished(self, outputs: Iterable[Tensor]) -> None:
        """The call returns these tensors."""


NOBODY = Observer()
current_observer: ContextVar[Observer] = ContextVar("observer", default=NOBODY)
