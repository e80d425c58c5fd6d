"""Sees what a forward does between its blocks: torch's functions, and custom Functions."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from pipeviz.engine.fidelity.loss.cross_entropy import MeanOverLabels
from pipeviz.engine.fidelity.state.writes import memory_of
from pipeviz.engine.nested import map_tensors, tensors_in
from pipeviz.engine.partition.devices import placed
from pipeviz.engine.partition.watching.blocks import hides_tensors
from pipeviz.engine.partition.watching.errors import CannotCut
from pipeviz.engine.partition.watching.operators import Activity
from pipeviz.engine.partition.watching.reads import Answers, is_shared
from pipeviz.engine.partition.watching.reductions import is_mean
from pipeviz.engine.partition.watching.tape import Depends, Step, is_getter, name_of
from pipeviz.engine.partition.watching.writer import TapeWriter

# These hand a tensor's data to Python.
_READS = {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "_local_scalar_dense"}
_READS |= {"__bool__", "__int__", "__float__", "__complex__", "__index__"}
_READS |= {"__contains__", "__array__"}
_SIZES = {"shape", "size", "numel", "nelement", "__len__", "stride", "nbytes"}
_SET_DATA, _SET_REQUIRES_GRAD = (
    getattr(Tensor, name).__set__ for name in ("data", "requires_grad")
)
_TAKE_SIZES = {"arange", "zeros", "ones", "empty", "eye"}
_SPLITS = {"unbind", "split", "chunk", "tensor_split"}  # a size decides how many results they give


class ReadsDiffer(Exception):
    """A micro-batch does not read what the whole batch read, as in a loop over the rows."""


class GlueWatcher(TorchFunctionMode):
    """Makes a step of each operation, and gives the reads the answers that it was `told`."""

    def __init__(self, writer: TapeWriter, told: Answers | None) -> None:
        super().__init__()
        self._writer = writer
        self._told = None if told is None else list(told)
        self._arrays: list[tuple[Step, Any]] = []  # they share their tensors' memory
        # As the forward set it. Inside a Function, autograd has switched it off.
        self._is_grad_enabled = torch.is_grad_enabled()

    @contextmanager
    def watching(self) -> Iterator[None]:
        log = self._writer.log
        log.activity, log.between_steps = None, self._on_operator
        with log, self:
            yield
        if self._told:
            raise ReadsDiffer
        for step, array in self._arrays:
            if array.tobytes() != step.result.tobytes():
                raise CannotCut("forward writes to a tensor through NumPy", step.line)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if activity := self._writer.log.activity:  # inside a step
            if activity.block and MeanOverLabels.of(func, args, kwargs):
                self._writer.isolation.must_open.add(activity.block)  # it needs the batch's count
            if activity.block and name in _READS:
                activity.adds |= Depends.DATA_FOR_SIZE
            return func(*args, **kwargs)
        if func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
            raise CannotCut("forward takes a gradient between blocks", self._writer.line())
        if name in ("register_hook", "retain_grad"):
            self._check_hook(args[0], args[1:])
        if name in _SIZES:
            self._note_size_read(args[0])
            return func(*args, **kwargs)
        if name == "_set_grad_enabled":
            self._is_grad_enabled = args[0]
        if name in ("__getitem__", "__setitem__"):
            args = (args[0], self._with_plain_slices(args[1]), *args[2:])
        if name in _TAKE_SIZES:
            args = tuple(map(self._plain_number, args))
        return self._run(func, args, kwargs)

    def on_function(self, function: Any, forward: Any, args: Any, kwargs: Any) -> Any:
        """A custom Function is one step, or its backward would be lost."""
        if self._writer.is_in_step:
            return forward(*args, **kwargs)
        context = args[0] if args and isinstance(args[0], FunctionCtx) else None
        inputs = args[1:] if context else args

        def view_if_input(tensor: Tensor) -> Tensor:
            """Autograd swaps a returned input for a view of it. Do that here, where it is seen."""
            is_dirty = any(tensor is each for each in getattr(context, "dirty_tensors", None) or ())
            return tensor.view_as(tensor) if self._writer.knows(tensor) and not is_dirty else tensor

        with self._writer.step(function.apply, inputs, kwargs) as (step, activity):
            if hides_tensors(inputs, self._writer.value_of):
                raise CannotCut(f"{function.__name__} gets tensors inside an object", step.line)
            step.modes = self._writer.own_modes(self._is_grad_enabled)
            result = map_tensors(view_if_input, forward(*args, **kwargs))
            self._writer.finish(step, result, activity)
            return result

    def _on_operator(self, op: Any, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        """An operator from code that no function mode sees, such as TorchScript's."""
        with self._writer.counting_into(Activity()):
            if op is torch.ops.aten.lift_fresh.default:  # a new tensor, which may be written to
                op, args = torch.clone, (args[0].clone(),)
            if self._is_grad_enabled and not torch.is_grad_enabled():
                if op is torch.ops.aten.detach.default:  # autograd saves a tensor
                    return run()
                if any(tensor.requires_grad for tensor in tensors_in(args)):
                    line = self._writer.line()
                    raise CannotCut("forward runs code whose backward cannot be watched", line)
        return self._run(op, args, kwargs, run)

    def _run(self, func: Any, args: Any, kwargs: Any, run: Callable[[], Any] | None = None) -> Any:
        with self._writer.step(func, args, kwargs) as (step, activity):
            if mean := MeanOverLabels.of(func, args, kwargs):
                labels = mean.arguments["target"], mean.arguments["weight"]
                _, step.labels = self._writer.template(labels)
            args, kwargs = placed(func, (args, kwargs), self._writer.devices)
            if func == _SET_DATA or self._freezes_a_weight(func, args):  # no operator shows it
                activity.written.append(memory_of(args[0]))
            result = run() if run else func(*args, **kwargs)
            if name_of(func) in _READS:
                return self._read(step, result, activity)
            if tensors_in(result):
                self._writer.finish(step, result, activity)
                self._writer.note_results(step, result)
            elif step.takes and isinstance(result, RemovableHandle | None) and not is_getter(func):
                self._writer.finish(step, None, activity)  # as `x[0] = 1`, it is for its effect
            if (name_of(func) in _SPLITS or is_mean(step)) and args and not step.labels:
                self._note_size_read(args[0])
            return result

    def _read(self, step: Step, answer: Any, activity: Activity) -> Any:
        if self._told is not None and is_shared(step.depends, answer):
            if not self._told or self._told[0][0] != step.line:
                raise ReadsDiffer
            _, answer = self._told.pop(0)
        self._writer.finish(step, None, activity)
        step.is_read, step.result = True, copy.deepcopy(answer)  # forward may change a list
        if hasattr(answer, "tobytes"):
            self._arrays.append((step, answer))
        return answer

    def _freezes_a_weight(self, func: Any, args: Any) -> bool:
        is_setter = func in (Tensor.requires_grad_, _SET_REQUIRES_GRAD)
        return is_setter and isinstance(args[0], torch.nn.Parameter)

    def _check_hook(self, tensor: Tensor, hook: tuple[Any, ...]) -> None:
        if not self._writer.value_of(tensor):
            problem = "forward puts a hook on a weight, and each micro-batch would add one"
            raise CannotCut(problem, self._writer.line(), "Register it once, outside forward.")
        if not hook or hides_tensors(hook, self._writer.value_of):
            problem = "forward keeps a tensor for its backward, and each micro-batch has another"
            raise CannotCut(problem, self._writer.line())

    def _note_size_read(self, tensor: Tensor) -> None:
        if value := self._writer.value_of(tensor):
            value.size_read_at = value.size_read_at or self._writer.line()

    def _plain_number(self, size: Any) -> Any:
        """In `x[:, :length]` or `torch.arange(length)`, a tensor for `length` is a read."""
        return self._run(Tensor.item, (size,), {}) if isinstance(size, Tensor) else size

    def _with_plain_slices(self, index: Any) -> Any:
        if isinstance(index, slice):
            return slice(*map(self._plain_number, (index.start, index.stop, index.step)))
        return tuple(map(self._with_plain_slices, index)) if type(index) is tuple else index
