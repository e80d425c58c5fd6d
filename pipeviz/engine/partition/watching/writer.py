"""Writes steps onto a tape, and keeps track of which real tensor is which value."""

import inspect
import itertools
import math
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from pipeviz.engine import torch_internals
from pipeviz.engine.fidelity.state.writes import memory_of
from pipeviz.engine.nested import Hole, flatten, leaves, map_tensors, tensors_in
from pipeviz.engine.partition.watching.arguments import named_inputs
from pipeviz.engine.partition.watching.blocks import Isolation
from pipeviz.engine.partition.watching.errors import CannotCut, Line, first_line_of, is_models_code
from pipeviz.engine.partition.watching.operators import Activity, OperatorLog
from pipeviz.engine.partition.watching.tape import (
    UNNAMED,
    Depends,
    Modes,
    ModuleCall,
    Step,
    Tape,
    Value,
    shape_of,
)


class TapeWriter:
    """It holds no tensor of the run, so each is freed when the forward lets go of it."""

    def __init__(
        self, model: nn.Module, inputs: Any, isolation: Isolation, devices: Sequence[torch.device]
    ) -> None:
        self.tape, self.log = Tape(), OperatorLog()
        self.isolation, self.devices = isolation, devices
        self.inside: list[str] = []  # the opened modules whose forward is running
        self._model, self._callers_modes = model, Modes.now(devices)
        self._random_state = torch.get_rng_state()
        own = (*model.named_parameters(), *model.named_buffers())
        self._names = {id(tensor): name for name, tensor in own}
        self._numbers, self._made_without_graph = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._memories, self._memory_numbers = WeakIdKeyDictionary(), itertools.count()
        self._calls: Counter[str] = Counter()
        for name, tensor in named_inputs(model, *inputs):
            is_activation = Depends.ACTIVATION if tensor.is_floating_point() else Depends.NOTHING
            self._add(Depends.BATCH | is_activation, -1, tensor, name)
            self.tape.inputs += 1

    # ---- Steps

    @property
    def is_in_step(self) -> bool:
        """Steps do not nest: whatever runs inside one belongs to that one."""
        return self.log.activity is not None

    @contextmanager
    def counting_into(self, activity: Activity) -> Iterator[Activity]:
        """The operators inside this block are added to `activity`, and are no steps."""
        self.log.activity = activity
        try:
            yield activity
        finally:
            self.log.activity = None

    @contextmanager
    def step(
        self, function: Any, args: Any, kwargs: Any, block: str | None = None
    ) -> Iterator[tuple[Step, Activity]]:
        """Begin a step. It goes onto the tape only if it is given to `finish`."""
        with self.counting_into(Activity(block)) as activity:
            line = self.line()
            self.check_origins((args, kwargs), line)
            module = block or (self.inside[-1] if self.inside else "")
            step = Step(function, *self.template((args, kwargs)), module, line, block is not None)
            step.modes = self.own_modes(torch.is_grad_enabled())
            for number in step.takes:
                step.depends |= self.tape.values[number].depends
            try:
                yield step, activity
            except Exception:  # forward may catch it, and take another path
                self.tape.has_hidden_reads = True
                raise
            # `run_ahead` repeats only the draws that can decide the path, as in layer drop. So
            # that it gets the same numbers, no other draw may move the random stream on.
            if Depends.RANDOM in activity.adds and (step.is_block or Depends.BATCH in step.depends):
                torch.set_rng_state(self._random_state)
            elif Depends.RANDOM in activity.adds:
                self._random_state = torch.get_rng_state()

    def finish(self, step: Step, result: Any, activity: Activity) -> None:
        """Put a step onto the tape, with the tensors in `result` as new values."""
        tape, known = self.tape, self._memories
        tensors, step.result = flatten(result)
        step.changes = frozenset(known[memory] for memory in activity.written if memory in known)
        depends = (step.depends | activity.adds) & ~activity.removes
        paths = {id(leaf): path for path, leaf in leaves(result).items() if len(tensors) > 1}
        names = [self._name(step, each) + paths.get(id(each), "") for each in tensors]
        step.gives = tuple(map(partial(self._add, depends, len(tape.steps)), tensors, names))
        # Whatever else a step does, it must at least write its results.
        step.work = activity.work or sum(each.numel() for each in tensors if step.is_block)
        if step.changes:
            for value in tape.values:
                if value.memory in step.changes:
                    value.depends |= depends & ~Depends.DATA_FOR_SIZE
        tape.steps.append(step)

    def enter(self, module: str, *, is_block: bool) -> None:
        """Note that the forward calls a module."""
        call = ModuleCall(module, self._calls[module])
        self._calls[module] += 1
        self.tape.calls[call] = len(self.tape.steps)
        if is_block:
            self.tape.blocks.add(call)

    def own_modes(self, grad: bool) -> Modes | None:
        """The modes of a step that runs now, if they are not the caller's."""
        modes = Modes.now(self.devices)._replace(grad=grad)
        return None if modes == self._callers_modes else modes

    def line(self) -> Line:
        """The innermost line of the forward that is neither torch's nor the engine's."""
        for frame, number in traceback.walk_stack(inspect.currentframe()):
            if is_models_code(frame):
                return Line.of(frame, number)
            if frame.f_code.co_qualname == "_Watcher.run":  # all further frames are the caller's
                break
        return first_line_of(self._model)

    # ---- Values

    def value_of(self, tensor: Tensor) -> Value | None:
        """What the tape knows of a tensor that the forward was given or has made."""
        number = self._numbers.get(tensor)
        return None if number is None or number in self.tape.constants else self.tape.values[number]

    def knows(self, tensor: Tensor) -> bool:
        return tensor in self._numbers

    def template(self, value: Any) -> tuple[Any, tuple[int, ...]]:
        """`value` with a Hole for each tensor, and their numbers. A new tensor is a constant."""
        numbers: list[int] = []

        def take(tensor: Tensor) -> Hole:
            if tensor not in self._numbers:
                is_weight = isinstance(tensor, nn.Parameter)
                depends = Depends.ACTIVATION if is_weight else Depends.NOTHING
                number = self._add(depends, -1, tensor, self._names.get(id(tensor), UNNAMED))
                self.tape.constants[number] = tensor
            numbers.append(self._numbers[tensor])
            return Hole(numbers[-1])

        return map_tensors(take, value), tuple(numbers)

    def same_as(self, tensor: Tensor, known: Tensor) -> None:
        """Let a second tensor stand for a known one's value, unless it has a value already."""
        self._numbers.setdefault(tensor, self._numbers[known])

    def note_results(self, step: Step, result: Any) -> None:
        """A tensor that is made with no graph and later has one came out of an unseen Function."""
        for tensor in () if torch.is_grad_enabled() else tensors_in(result):
            if tensor.grad_fn is None:
                self._made_without_graph[tensor] = step.line

    def check_origins(self, value: Any, line: Line) -> None:
        """Every tensor must be one that the tape can make again, or one that was there before."""
        for tensor in tensors_in(value):
            made_at = self._made_without_graph.get(tensor)
            if made_at and torch_internals.is_python_node(tensor.grad_fn):
                raise CannotCut("forward runs code whose backward cannot be watched", made_at)
            is_new = memory_of(tensor) in self.log.makers
            if self.knows(tensor) or not (is_new or self._is_view_of_input(tensor)):
                continue
            if (block := self.log.makers.get(memory_of(tensor))) is None:
                raise CannotCut("forward made this tensor in a way that cannot be watched", line)
            self.isolation.must_open.add(block)  # it made the tensor, and did not return it

    def _is_view_of_input(self, tensor: Tensor) -> bool:
        memory = self._memories.get(memory_of(tensor))
        return any(memory == value.memory for value in self.tape.values[: self.tape.inputs])

    def _add(self, depends: Depends, step: int, tensor: Tensor, name: str) -> int:
        number, shape = len(self.tape.values), shape_of(tensor)
        memory = self._memories.setdefault(memory_of(tensor), next(self._memory_numbers))
        size = tensor.numel() * tensor.element_size()
        is_float = tensor.is_floating_point() or tensor.is_complex()
        value = Value(name, shape, size, is_float, memory, depends, tensor.requires_grad, step)
        self.tape.values.append(value)
        # `weight.to(dtype)` may be the weight itself, which every stage can go on reading directly.
        if self._numbers.get(tensor) not in self.tape.constants:
            self._numbers[tensor] = number
        return number

    # ---- Names, for the pictures

    def name_outputs(self, module: str, first_step: int, outputs: Iterable[Tensor]) -> None:
        """Name the activations that an opened module made and returns for that module."""
        for value in filter(None, map(self.value_of, outputs)):
            if value.step >= first_step and Depends.ACTIVATION in value.depends:
                value.name = module

    def name_masks(self, arguments: dict[str, Any]) -> None:
        """Name a mask or a position for the argument that takes it into a block."""
        for name, argument in arguments.items():
            for path, leaf in leaves(argument).items():
                value = self.value_of(leaf) if isinstance(leaf, Tensor) else None
                if value and value.step >= 0 and Depends.ACTIVATION not in value.depends:
                    value.name = name + path

    def _name(self, step: Step, result: Tensor) -> str:
        """Glue's result is named for the newest tensor that went in, and for a change of size."""
        function = str(getattr(step.function, "__name__", "glue")).strip("_")
        if step.is_block or not step.takes:
            return step.module if step.is_block else function
        made = [number for number in step.takes if number not in self.tape.constants]
        source = self.tape.values[max(made or step.takes)]
        is_resized = result.numel() != math.prod(source.shape)
        return f"{source.name.partition(' → ')[0]} → {function}" if is_resized else source.name
