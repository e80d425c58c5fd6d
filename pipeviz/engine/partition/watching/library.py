"""Finds the tapes for a call: those that were watched before if they still hold, else new ones.

A tape holds only while the model's state is as it was when the tape was watched: a temperature, a
flag in a config or a global variable may be written into its steps.
"""

import array
import ctypes
import functools
import threading
import weakref
from collections import ChainMap, OrderedDict
from collections.abc import MappingView, Sequence
from contextlib import suppress
from contextvars import ContextVar
from types import MappingProxyType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from pipeviz.engine.fidelity.state.contents import Contents
from pipeviz.engine.fidelity.state.snapshot import initialised_tensors
from pipeviz.engine.fidelity.state.variables import is_users, variables_of
from pipeviz.engine.nested import flatten, leaves
from pipeviz.engine.partition.watching import reads
from pipeviz.engine.partition.watching.blocks import Blocks
from pipeviz.engine.partition.watching.operators import OperatorLog, leaving_no_mark
from pipeviz.engine.partition.watching.reads import Answers
from pipeviz.engine.partition.watching.tape import Modes, Step, Tape, objects_in, shape_of
from pipeviz.engine.partition.watching.watcher import Watched, watch

_MOST_SIGNATURES, _MOST_PATHS = 256, 8
_OPAQUE_TYPES: Any = (
    *(weakref.ref, *weakref.ProxyTypes, ContextVar, threading.local, threading.Event),
    *(ChainMap, MappingProxyType, MappingView, type(functools.cache(len))),
    *(bytearray, array.array, ctypes.Array, ctypes.Structure),
)
_OPAQUE_PACKAGES = (
    *("torch.optim", "torch.utils.data"),
    *("configparser", "multiprocessing", "weakref", "ctypes"),
)


class TapeLibrary:
    """The tapes of one model, for as long as its state stays as it is."""

    def __init__(self, model: nn.Module, blocks: Blocks, devices: Sequence[torch.device]) -> None:
        self._model, self._blocks, self._devices = model, blocks, devices
        self._state: _ModelState | None = None
        self._tapes: OrderedDict[Any, list[Watched]] = OrderedDict()  # by the inputs' signature
        self._reuses_tapes = True

    def __reduce__(self) -> tuple[Any, ...]:
        return TapeLibrary, (self._model, self._blocks, self._devices)  # a copy watches anew

    def empty_copy(self) -> "TapeLibrary":
        return TapeLibrary(self._model, self._blocks, self._devices)

    def forget_if_outdated(self) -> bool:
        """Drop the tapes if the model's state has changed, and say whether it has."""
        if self._state and self._state.holds():
            if self._state.can_change_unseen:
                self._tapes.clear()
            return False
        self._state = _ModelState(self._model)
        self._tapes.clear()
        return True

    def find(self, inputs: Any, told: Answers | None = None) -> Watched:
        """The tape for `(args, kwargs)`, with the whole batch's answers if it is `told` them."""
        known = self._watched_on_like(inputs, told)
        for watched in known:
            if not watched.checks or self.run_ahead(watched.tape, watched.checks, inputs):
                return watched
        watched = self._watch(inputs, told)
        self._reuses_tapes &= not watched.tape.has_hidden_reads
        if watched.effects is None and self._reuses_tapes:
            known[:] = [watched, *known][:_MOST_PATHS]
        return watched

    def run_ahead(self, tape: Tape, steps: list[Step], inputs: Any) -> dict[int, Tensor] | None:
        """`reads.run_ahead`, leaving no mark."""
        tensors = [tensor.to(self._devices[0]) for tensor in flatten(inputs)[0]]
        if not any(s.is_block or s.changes or s.arguments[1].get("generator") for s in steps):
            with torch.random.fork_rng(devices=()):  # which is much quicker
                return reads.run_ahead(tape, steps, tensors, self._devices)
        with leaving_no_mark(self._model), OperatorLog():
            return reads.run_ahead(tape, steps, tensors, self._devices)

    def _watch(self, inputs: Any, told: Answers | None) -> Watched:
        if told:
            with suppress(Exception):  # if the answers do not fit these rows, they give their own
                return watch(self._model, self._blocks, self._devices, inputs, told)
        return watch(self._model, self._blocks, self._devices, inputs)

    def _watched_on_like(self, inputs: Any, told: Answers | None) -> list[Watched]:
        """The tapes that were watched on inputs like these, under the same modes."""
        if objects_in(inputs):
            return []  # nothing tells what an unknown object will answer next time
        tensors, template = flatten(inputs)
        kinds = [(shape_of(t), t.dtype, t.layout, t.requires_grad, type(t)) for t in tensors]
        strides = [t.stride() for t in tensors if t.layout == torch.strided and not t.is_nested]
        modes = Modes.now(self._devices), torch.is_inference_mode_enabled()
        constants = repr((template, leaves(template), told))
        signature = constants, *kinds, *strides, *modes, torch.get_default_dtype()
        known = self._tapes[signature] = self._tapes.pop(signature, [])
        if len(self._tapes) > _MOST_SIGNATURES:
            self._tapes.popitem(last=False)
        return known


class _ModelState:
    """The model's attributes all the way down, and the variables that the user's code names."""

    def __init__(self, model: nn.Module) -> None:
        self._contents = Contents([model], extension=variables_of)
        self._tensors = initialised_tensors(self._contents.objects)
        self._contents.add(filter(None, map(vars, self._tensors)))  # as in `weight.scale = 2`
        self._kinds = self._tensor_kinds()
        self.can_change_unseen = any(map(_can_change_unseen, self._contents.objects))

    def holds(self) -> bool:
        """Whether a forward would see the same. Weights may have new values, but no new dtype."""
        return self._contents.holds() and self._tensor_kinds() == self._kinds

    def _tensor_kinds(self) -> list[Any]:
        return [
            (t.dtype, t.device, t.requires_grad, t.is_nested or t.shape, len(vars(t)))
            for t in self._tensors
        ]


def _can_change_unseen(item: Any) -> bool:
    """Whether this is an object that is not looked into, such as a trainer or a scheduler."""
    kind = type(item)
    if kind is ModuleType:
        return is_users(item.__name__)
    return issubclass(kind, _OPAQUE_TYPES) or str(kind.__module__).startswith(_OPAQUE_PACKAGES)
