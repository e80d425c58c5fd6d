"""Finds the state that a model keeps outside its buffers, such as a count of its steps.

State is what depends on the iterations before. The rest of what training changes is a log: a cache,
a layer's last output, or a count or a list that the model adds to and never reads.
"""

import gc
import itertools
import operator
import queue
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum
from numbers import Number
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from pipeviz.engine.fidelity.state.contents import LONGEST, Items, places_of
from pipeviz.engine.fidelity.state.variables import places_beyond
from pipeviz.engine.nested import tensors_in
from pipeviz.engine.torch_internals import MODULE_TABLES
from pipeviz.engine.verify.batches import GIVEN, Round
from pipeviz.engine.verify.closeness import are_identical
from pipeviz.engine.verify.sandbox import Sandbox
from pipeviz.engine.verify.tallies import is_tally

Reading = dict[str, Any]  # tensors, numbers and texts, by their paths


class Attributes:
    """What training changes, in all that the model and the loss reach."""

    def __init__(self, sandbox: Sandbox) -> None:
        contents, names = sandbox.marks.contents, dict(sandbox.names)
        self._sandbox, self._owners = sandbox, dict[str, Any]()
        for owner in contents.objects:
            if id(owner) in contents.readings and not _is_array(owner):
                name = names.get(id(owner), getattr(owner, "__name__", type(owner).__name__))
                name += f"#{len(self._owners)}" * (name in self._owners)
                self._owners[name] = owner
                for step, part in _parts(owner):
                    names.setdefault(id(part), (name + step).lstrip("."))
        # Weights, buffers and the batch have rows of their own.
        model, batch = sandbox.model, tensors_in(sandbox.batches.make()[:2])
        elsewhere = *model.parameters(), *model.buffers(), *batch, *self._owners.values()
        self._skipped = {id(each): each for each in elsewhere}
        self._start: Reading = {}
        self._start = self._changes()
        self._clocks: set[str] = set()
        self._state = self._find_state()

    def values(self) -> dict[tuple[str, str], Any]:
        """By kind and name. An "attribute" is state. A "log" does not decide the verdict."""
        changes = self._changes()
        state = {
            ("attribute", name): changes.pop(name, self._start.get(name)) for name in self._state
        }
        return state | {
            ("log", name): it for name, it in changes.items() if name not in self._clocks
        }

    def _find_state(self) -> list[str]:
        first, second = self._after(GIVEN, GIVEN)
        if not first and not second:
            return []
        lasting = self._changes()  # an iterator or a queue, which cannot be set back
        self._clocks = set(_differing(first, *self._after(GIVEN), self._start)) - set(lasting)
        # A moving average that starts at its first value stands still until another batch comes.
        other = Round(rows=[at // 2 for at in range(self._sandbox.batches.rows)])
        _, after_other = self._after(other, GIVEN)
        changing = _differing(first, second, self._start)
        grown = tuple(f"{name[4:-1]}[" for name in changing if name.startswith("len("))
        remembering = [
            name
            for name in _differing(first, after_other, self._start)
            if not name.startswith(("len(", *grown)) and name in first
        ]
        objects, state = self._sandbox.marks.contents.objects, []
        for name in dict.fromkeys([*changing, *remembering]):
            value = first.get(name, self._start.get(name))
            is_count = isinstance(value, int | float) and not value % 1
            if name not in self._clocks and not (is_count and is_tally(name, objects)):
                state.append(name)
        return state

    def _after(self, *rounds: Round) -> list[Reading]:
        """The changes after each plain iteration. They all get the same random numbers."""
        sandbox, readings = self._sandbox, []
        for each in rounds:
            with suppress(Exception):  # it cannot run twice, or not on that batch
                x, target, _ = sandbox.batches.make(each)
                sandbox.marks.undo_random_streams()
                sandbox.backward(sandbox.loss(sandbox.plain(x), target))
            readings.append(self._changes())
        sandbox.marks.undo()
        return readings

    def _changes(self) -> Reading:
        """What is not as it was at the start."""
        seen, start = dict(self._skipped), self._start
        return {
            path: value.detach().clone() if isinstance(value, Tensor) else value
            for name, owner in self._owners.items()
            for path, value in self._values_in(owner, name, seen)
            if path not in start or not _is_same(value, start[path])
        }

    def _values_in(self, item: Any, name: str, seen: dict[int, Any]) -> Iterator[tuple[str, Any]]:
        if isinstance(item, dict | list | tuple | set | deque | queue.Queue):
            yield f"len({name})", item.qsize() if isinstance(item, queue.Queue) else len(item)
        for step, part in _parts(item):
            path = (name + step).lstrip(".")
            if id(part) in self._skipped:
                yield path, f"the object at {id(part)}"
            elif isinstance(part, Tensor) or _is_array(part):
                with suppress(TypeError, ValueError):  # such as an array of text
                    yield path, part if isinstance(part, Tensor) else torch.tensor(part)
            else:
                yield path, _described(part)
                if not isinstance(part, Number | str | None) and id(part) not in seen:
                    seen[id(part)] = part
                    yield from () if callable(part) else self._values_in(part, path, seen)


def _parts(item: Any) -> Iterable[tuple[str, Any]]:
    """What an object holds, each with its step in a path."""
    if isinstance(item, dict | list | tuple | deque):
        entries = item.items() if isinstance(item, dict) else enumerate(item)
        return [(f"[{key!r}]", it) for key, it in entries] if len(item) <= LONGEST else []
    places = list(places_beyond(item) if isinstance(item, FunctionType | type) else places_of(item))
    parts = {place.name: place.read() for place in places if place.name}
    if any(type(place.read()) is Items for place in places):  # it has a `__dict__` of its own
        parts |= getattr(item, "__dict__", {})
    return [(f".{name}", part) for name, part in parts.items() if name not in MODULE_TABLES]


def _described(value: Any) -> Any:
    """A number or a text that stands for a value, without what it holds."""
    if isinstance(value, Number | str):
        return value
    if isinstance(value, Enum | bytes | torch.dtype):
        return repr(value)
    if isinstance(value, Iterator) and type(value).__module__ in ("builtins", "itertools"):
        # An iterator hides its position, but that shows in the numbers and iterators that it holds.
        held = [it for it in gc.get_referents(value) if isinstance(it, Number | Iterator | list)]
        own = repr(value) if isinstance(value, itertools.count) else operator.length_hint(value)
        return str([own, *(len(it) if isinstance(it, list) else _described(it) for it in held)])
    return (value if isinstance(value, FunctionType | type) else type(value)).__qualname__


def _is_array(value: Any) -> bool:
    return hasattr(type(value), "__array_interface__")


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return are_identical(first, second)
    return first is second or (type(first) is type(second) and repr(first) == repr(second))


def _differing(first: Reading, second: Reading, start: Reading) -> list[str]:
    """The paths in which two changes differ. One that only the second has made is none of them."""
    names = (name for name in first | second if name in first or name in start)
    old = start.get
    return [it for it in names if not _is_same(first.get(it, old(it)), second.get(it, old(it)))]
