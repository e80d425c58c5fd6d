"""A tape is what one watched forward did, as steps that can be run again on other tensors."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from enum import Flag, auto
from itertools import pairwise
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from pipeviz.engine.nested import Hole, is_constant, leaves
from pipeviz.engine.partition.watching.errors import Line

UNNAMED = "constant"  # the name of a tensor that is no parameter or buffer of the model


class Depends(Flag):
    """What a value depends on."""

    NOTHING = 0
    BATCH = auto()
    ACTIVATION = auto()  # on weights or on floats in the batch, unlike a mask or a position
    RANDOM = auto()
    DATA_FOR_SIZE = auto()  # as `x[mask]` does, and as a block that reads data may
    COUNTING = auto()  # it is a sum, so it grows with the number of rows


class Modes(NamedTuple):
    """What `no_grad` and autocast had set when a step ran."""

    grad: bool
    autocast: tuple[tuple[str, torch.dtype | None], ...]

    @classmethod
    def now(cls, devices: Iterable[torch.device]) -> Self:
        kinds = sorted({"cpu", *(device.type for device in devices)})
        autocast = tuple(
            (kind, torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None)
            for kind in filter(torch.amp.is_autocast_available, kinds)
        )
        return cls(torch.is_grad_enabled(), autocast)

    @contextmanager
    def entered(self) -> Iterator[None]:
        with torch.set_grad_enabled(self.grad), ExitStack() as stack:
            for kind, dtype in self.autocast:
                stack.enter_context(torch.autocast(kind, dtype, bool(dtype), cache_enabled=False))
            yield


@dataclass(slots=True)
class Value:
    """What is known of one tensor on the tape. Steps refer to it by its number."""

    name: str
    shape: tuple[int, ...]
    bytes: int
    is_float: bool
    memory: int  # a tensor and its views have the same number
    depends: Depends
    needs_grad: bool
    step: int = -1  # the one that made it
    size_read_at: Line | None = None  # then its size is written into later steps


@dataclass(slots=True)
class Step:
    """One call of a block, or one operation of the glue."""

    function: Callable[..., Any]
    arguments: Any  # (args, kwargs), with a Hole and a value's number for each tensor
    takes: tuple[int, ...]
    module: str  # the block, or the module whose forward holds this glue
    line: Line
    is_block: bool = False
    modes: Modes | None = None  # if they are not the caller's
    depends: Depends = Depends.NOTHING  # through the tensors that it takes
    gives: tuple[int, ...] = ()
    result: Any = None  # with a Hole for each tensor; of a read, the answer
    changes: frozenset[int] = frozenset()  # the memory that it writes to in place
    is_read: bool = False  # it hands data to Python, as `bool(x)` and `x.item()` do
    runs_first: bool = False  # it updates a weight or a buffer, once, before the micro-batches
    labels: tuple[int, ...] = ()  # of a mean cross-entropy: its target and class weights
    work: int = 0

    @property
    def name(self) -> str:
        """A block's class, or a function's name without underscores around it: "add"."""
        return type(self.function).__name__ if self.is_block else name_of(self.function).strip("_")

    def run(self, args: Any, kwargs: Any) -> Any:
        if self.modes is None:
            return self.function(*args, **kwargs)
        with self.modes.entered():
            return self.function(*args, **kwargs)


class ModuleCall(NamedTuple):
    """The forward calls a module, for the first time or again. A stage can start here."""

    module: str
    repeat: int


@dataclass
class Tape:
    """The inputs are its first values. Constants are the tensors that were there before."""

    inputs: int = 0
    values: list[Value] = field(default_factory=list)
    constants: dict[int, Tensor] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    calls: dict[ModuleCall, int] = field(default_factory=dict)  # with the step that comes next
    blocks: set[ModuleCall] = field(default_factory=set)  # opened ones with no submodules too
    output: Any = None  # what forward returns, with a Hole for each value
    returns: tuple[int, ...] = ()
    # Data reached the glue in a way that no check can repeat: on a block, or as an exception.
    has_hidden_reads: bool = False

    def maker(self, number: int) -> Step | None:
        """The step that made a value. None made an input or a constant."""
        index = self.values[number].step
        return None if index < 0 else self.steps[index]

    def work_of_blocks(self) -> dict[ModuleCall, int]:
        """The work of each call of a block, in order, with that of the glue after it."""
        blocks = [call for call in self.calls if call in self.blocks]
        edges = [0, *(self.calls[call] for call in blocks[1:]), len(self.steps)]
        work = (sum(step.work for step in self.steps[a:b]) for a, b in pairwise(edges))
        return dict(zip(blocks, work, strict=False))

    def leading_to(self, steps: Iterable[int] = (), values: Iterable[int] = ()) -> list[Step]:
        """These steps, and all that they and these values need, in order."""
        chosen, needed = set(steps), set(values)
        memory = {self.values[number].memory for number in needed}
        for index, step in reversed(list(enumerate(self.steps))):
            if index in chosen or not needed.isdisjoint(step.gives) or memory & step.changes:
                chosen.add(index)
                needed.update(step.takes)
                memory.update(self.values[number].memory for number in step.takes)
        return [self.steps[index] for index in sorted(chosen)]


def name_of(function: Any) -> str:
    """The short name of a function or an operator. A property's getter has the property's."""
    named = function.__self__ if is_getter(function) else function
    return str(getattr(named, "__name__", "")).partition(".")[0]


def is_getter(function: Any) -> bool:
    return getattr(function, "__name__", "") == "__get__"


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    return () if tensor.is_nested else tuple(tensor.shape)


def objects_in(value: Any) -> dict[str, Any]:
    """What a tape cannot look into, by its path: all but tensors, constants and containers."""
    found = leaves(value).items()
    return {at: it for at, it in found if not (isinstance(it, Tensor | Hole) or is_constant(it))}
