"""Takes back whatever a run did: to tensors, to Python objects and to the random stream."""

import random
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from pipeviz.engine.fidelity.randomness.global_generators import have_moved, set_states, states_of
from pipeviz.engine.fidelity.state.contents import LONGEST, Contents, Extension, Place, places_of
from pipeviz.engine.fidelity.state.old_tensor import SMALL, have_same_bits, set_hooks
from pipeviz.engine.fidelity.state.snapshot import LONGEST_BOUND, initialised_tensors, refuse_lazy
from pipeviz.engine.fidelity.state.variables import places_beyond
from pipeviz.engine.fidelity.state.writes import memory_of, written_by
from pipeviz.engine.nested import tensors_in
from pipeviz.engine.torch_internals import gradient_hooks, hook_tables, set_version, unseen, version

_COMPRESSED = torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc


class Marks:
    """The state of all that `roots` can reach, and of any tensor that is noted later.

    As a context, it undoes everything at the end. What another thread adds to a `.grad` stays.
    A tensor is copied at the start if `copies` says so, and else when this thread writes to it.
    """

    def __init__(
        self,
        roots: Iterable[Any],
        devices: Iterable[torch.device],
        *,
        stop_at: Sequence[Any] = (),
        copies: Callable[[Tensor], bool] = lambda tensor: True,
        extension: Extension = places_beyond,
        longest: int = LONGEST,
    ) -> None:
        self.contents, self._copies = Contents([], stop_at, extension), copies
        self.contents.add(roots, longest)
        for tensor in self._tensors():
            self.contents.add([vars(tensor), *gradient_hooks(tensor).values()])
        self._random = [(place, place.read()) for place in random_streams(devices)]
        self._saved, self._at_exit = WeakIdKeyDictionary(), ExitStack()
        self._watching = ExitStack()

    def __enter__(self) -> Self:
        try:
            for tensor in self._tensors():
                self.note(tensor)
            self._watch_writes()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        with self._at_exit:
            self._watching.close()
            self.undo()

    def note(self, tensor: Tensor) -> None:
        """Remember a tensor as it is now, unless it is known already."""
        if tensor not in self._saved:
            self._saved[tensor] = _SavedTensor(tensor, copy=self._copies(tensor))

    def undo_tensor(self, tensor: Tensor) -> None:
        """Return one tensor to its state at the start."""
        self.note(tensor)
        self._saved[tensor].undo(tensor)

    def undo(self) -> None:
        """Return to the state at the start."""
        self.contents.put_back()
        # The first to be noted has the oldest values, where two share their memory.
        for tensor, saved in reversed(list(self._saved.items())):
            saved.undo(tensor)
        self.undo_random_streams()
        torch.clear_autocast_cache()  # it may hold a cast of a weight as it was a moment ago

    def undo_random_streams(self) -> None:
        for place, state in self._random:
            place.write(state)

    def _watch_writes(self) -> None:
        uncopied = (saved for saved in self._saved.values() if saved.values is None)
        self._watching.enter_context(_Writes(uncopied, self._at_exit))

    def _tensors(self) -> list[Tensor]:
        return initialised_tensors(self.contents.objects)


def left_as_found(*roots: Any) -> Marks:
    """Let a block run models and functions, and leave no mark on all that they reach."""
    modules = [root for root in roots if isinstance(root, nn.Module)]
    buffers = {id(buffer): buffer for module in modules for buffer in module.buffers()}

    def may_be_written_unseen(tensor: Tensor) -> bool:  # by BatchNorm, or by compiled code
        return not tensor.requires_grad and (id(tensor) in buffers or tensor.numel() <= SMALL)

    weights = [weight for module in modules for weight in module.parameters()]
    refuse_lazy([*weights, *buffers.values()])
    # A long list is taken for a data set, and not looked into, unless a layer or the batch has it.
    held = (it for root in modules for layer in root.modules() for it in vars(layer).values())
    lists = (it for it in held if isinstance(it, list | tuple) and len(it) <= LONGEST)
    entries = (
        *chain(*lists),
        *tensors_in([root for root in roots if isinstance(root, list | tuple)]),
    )
    devices = {weight.device for weight in weights}
    return Marks([*roots, *entries], devices, copies=may_be_written_unseen, longest=LONGEST_BOUND)


def random_streams(devices: Iterable[torch.device]) -> list[Place]:
    """The global generators: torch's on the CPU and on these devices, Python's and NumPy's."""
    torchs = Place(
        partial(states_of, tuple(devices)), set_states, lambda _, old: not have_moved(old)
    )
    return [torchs, *(place for each in python_generators() for place in places_of(each))]


def python_generators() -> list[Any]:
    """What `random.random()` and `numpy.random.rand()` draw from."""
    draws = [random.random, getattr(sys.modules.get("numpy.random"), "rand", None)]
    return [draw.__self__ for draw in draws if hasattr(draw, "__self__")]  # type: ignore[union-attr]


class _Writes(TorchFunctionMode):
    """Sees this thread's writes to a tensor or its `.grad`, in time to keep the old value."""

    def __init__(self, uncopied: Iterable["_SavedTensor"], undo: ExitStack) -> None:
        super().__init__()
        self._uncopied, self._undo = defaultdict(list), undo
        for saved in uncopied:
            self._uncopied[memory_of(saved.memory)].append(saved)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **kwargs or {})
        if getattr(func, "__self__", None) is Tensor.grad and func.__name__ == "__set__":
            self._undo.callback(setattr, args[0], "grad", args[0].grad)
        for tensor in written_by(func, args, kwargs or {}):
            for saved in self._uncopied.pop(memory_of(tensor), ()):
                saved.copy_values()
        return func(*args, **kwargs or {})


class _SavedTensor:
    """It must not refer to the tensor itself, which may be one that the run is about to drop."""

    def __init__(self, tensor: Tensor, *, copy: bool) -> None:
        self.memory = tensor.detach()
        self.values = self.memory.clone() if copy else None
        self._version = version(tensor)
        self._is_leaf, self._requires_grad = tensor.is_leaf, tensor.requires_grad
        self._hooks = list(map(dict, hook_tables(tensor)))

    def copy_values(self) -> None:
        with unseen():
            self.values = self.memory.clone()

    def undo(self, tensor: Tensor) -> None:
        if self._is_leaf and not tensor.is_leaf:  # an update in place drew it into a graph
            tensor.detach_()
        if tensor.is_leaf and tensor.requires_grad != self._requires_grad:
            tensor.requires_grad_(self._requires_grad)
        self._undo_values(tensor)
        if version(tensor) != self._version:
            set_version(tensor, self._version)
        for hooks, old in zip(hook_tables(tensor), self._hooks, strict=True):
            set_hooks(hooks, old)

    def _undo_values(self, tensor: Tensor) -> None:
        memory, values = self.memory, self.values
        is_wrapper = type(memory).__torch_dispatch__ is not Tensor.__torch_dispatch__
        if memory.layout != torch.strided or memory.is_nested or memory.is_meta or is_wrapper:
            if values is not None and version(tensor) != self._version:  # these cannot be compared
                tensor.data = values.clone()
                if values.layout in _COMPRESSED:  # whose elements that does not replace
                    memory.resize_as_sparse_(values).copy_(values)
            return
        if _address(tensor) != _address(memory):
            tensor.data = memory
        # A change through `.data` shows in no version, so look at the values themselves.
        if values is not None and not have_same_bits(memory, values):
            with suppress(RuntimeError):  # an expanded tensor, which takes no copy
                memory.data.copy_(values)


def _address(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.device, tensor.dtype, tensor.shape, tensor.stride()
