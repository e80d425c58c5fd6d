"""Finds the state that a model keeps outside its buffers, such as a count of its steps.

State is what depends on the iterations before. The rest of what training changes is a log: a cache,
a layer's last output, or a count or a list that the model adds to and never reads.
"""

import gc
import itertools
import operator
import pickle
import queue
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import suppress
from enum import Enum
from numbers import Number
from types import BuiltinMethodType, FunctionType, MethodType, MethodWrapperType
from typing import Any

import torch
from torch import Tensor, nn

from pipeviz.engine.fidelity.randomness.global_generators import default_generator
from pipeviz.engine.fidelity.state.contents import LONGEST, Items, places_of
from pipeviz.engine.fidelity.state.undoing import python_generators
from pipeviz.engine.fidelity.state.variables import places_beyond
from pipeviz.engine.nested import tensors_in
from pipeviz.engine.torch_internals import MODULE_TABLES
from pipeviz.engine.verify.batches import GIVEN, Round
from pipeviz.engine.verify.closeness import Closeness, are_identical
from pipeviz.engine.verify.gradients import weights_of
from pipeviz.engine.verify.hidden import HiddenState
from pipeviz.engine.verify.sandbox import Sandbox
from pipeviz.engine.verify.tallies import is_tally

STREAMS = "random streams"

Reading = dict[str, Any]  # tensors, numbers and texts, by their paths


class Attributes:
    """What training changes, in all that the model and the loss reach."""

    def __init__(self, sandbox: Sandbox) -> None:
        contents, names = sandbox.marks.contents, dict(sandbox.names)
        generators = map(default_generator, {torch.device("cpu"), *sandbox.pipe.devices})
        self._sandbox, self.names = sandbox, names  # by id, and with the parts of containers
        self._owners: dict[str, Any] = {STREAMS: [*generators, *python_generators()]}
        for owner in contents.objects:
            if id(owner) in contents.readings and not _is_array(owner):
                is_code = issubclass(type(owner), FunctionType | type)
                name = names.get(id(owner), (owner if is_code else type(owner)).__name__)
                name += f"#{len(self._owners)}" * (name in self._owners)
                self._owners[name] = owner
                for step, part in _parts(owner):
                    names.setdefault(id(part), (name + step).lstrip("."))
        # Weights, buffers and the batch have rows of their own.
        model, batch = sandbox.model, tensors_in(sandbox.batches.make()[:2])
        elsewhere = *weights_of(model), *model.buffers(), *batch, *self._owners.values()
        self._skipped = {id(each): each for each in elsewhere}
        # Two iterations with little in common: each has half of the rows, and its own weights.
        rows = sandbox.batches.rows
        halves = ([(half + at) // 2 for at in range(rows)] for half in (0, rows))
        self._one, self._other = (Round(rows=half) for half in halves)
        self._start: Reading = {}
        self._start = self._changes()
        self._clocks: set[str] = set()
        self._noisy: set[str] = set()  # in their last digits, as sums on several threads are
        self._state = self._find_state()
        hidden = HiddenState(contents, names)
        first, second = self._after(GIVEN, self._other, read=hidden.read)
        self.hidden = hidden.changed(first, second) if second else []

    def values(self) -> dict[tuple[str, str], Any]:
        """By kind and name. An "attribute" is state. A "log" does not decide the verdict."""
        changes = self._changes()
        state = {("attribute", it): changes.get(it, self._start.get(it)) for it in self._state}
        no_logs = self._clocks.union(self._state, (it for it in changes if "_dynamo" in it))
        return state | {("log", it): changes[it] for it in changes if it not in no_logs}

    def _find_state(self) -> list[str]:
        first, second = self._after(GIVEN, GIVEN)
        lasting = self._changes()  # an iterator or a queue, which cannot be set back
        (again,) = self._after(GIVEN)
        self._noisy = set(self._differing(first, again)) - set(lasting)
        self._clocks = set(self._differing(first, again)) - set(lasting)  # more than noise
        # A moving average that starts at its first value stands still until its input changes.
        one, other = self._one, self._other
        one_alone, other_after_one = self._after(one, other)
        other_alone, one_after_other = self._after(other, one)

        found = self._differing(first, second)
        lengths = "len(", *(f"{name[4:-1]}[" for name in found if name.startswith("len("))
        for pair in (one_alone, one_after_other), (other_alone, other_after_one):
            found += [name for name in self._differing(*pair) if not name.startswith(lengths)]
        objects, values = self._sandbox.marks.contents.objects, second or {}
        found = [name for name in found if not is_tally(name, values.get(name), objects)]
        # A single number that a forward keeps with its graph is there to be added to the loss.
        for reading in filter(None, self._after(GIVEN, other, only_forward=True)):
            kept = {name: it for name, it in reading.items() if isinstance(it, Tensor)}
            found += [name for name, it in kept.items() if it.requires_grad and it.numel() == 1]
        return [it for it in found if it not in self._clocks and not it.startswith(STREAMS)]

    def _after(
        self, *rounds: Round, only_forward: bool = False, read: Callable[[], Any] | None = None
    ) -> list[Any]:
        """The changes after each plain iteration, or None. All get the same random numbers."""
        sandbox, readings = self._sandbox, []
        with suppress(Exception):  # it cannot run twice, or not on that batch
            for each in rounds:
                x, target, _ = sandbox.batches.make(each)
                sandbox.marks.undo_random_streams()
                self._scale_weights(0.5 if each is self._other else 1)
                output = sandbox.plain(x)
                if not only_forward:
                    sandbox.backward(sandbox.loss(output, target))
                readings.append((read or self._changes)())
                self._scale_weights(2 if each is self._other else 1)  # which rounds nothing
        sandbox.marks.undo()
        return readings + [None] * (len(rounds) - len(readings))

    def _scale_weights(self, factor: float) -> None:
        for weight in weights_of(self._sandbox.model):
            if weight.requires_grad and factor != 1:
                weight.detach().mul_(factor)

    def _differing(self, first: Reading | None, second: Reading | None) -> list[str]:
        """The paths in which two runs' changes differ, less those that only the second has."""
        if first is None or second is None:
            return []
        old = self._start
        names = (name for name in first | second if name in first or name in old)
        pairs = {it: (first.get(it, old.get(it)), second.get(it, old.get(it))) for it in names}
        differing = (name for name, pair in pairs.items() if not _is_same(*pair))
        return [it for it in differing if not (it in self._noisy and _is_close(*pairs[it]))]

    def _changes(self) -> Reading:
        """What is not as it was at the start."""
        seen, start = dict(self._skipped), self._start
        return {
            path: value.clone() if isinstance(value, Tensor) else value
            for name, owner in self._owners.items()
            for path, value in self._values_in(owner, name, seen)
            if path not in start or not _is_same(value, start[path])
        }

    def _values_in(self, item: Any, name: str, seen: dict[int, Any]) -> Iterator[tuple[str, Any]]:
        if isinstance(item, dict | list | tuple | Set | deque | queue.Queue):
            yield f"len({name})", item.qsize() if isinstance(item, queue.Queue) else len(item)
        for step, held in _parts(item):
            path, part = (name + step).lstrip("."), _source_of(held)
            if id(part) in self._skipped and not _is_random(part):
                yield path, f"the object at {id(part)}"
            elif isinstance(part, Tensor) or _is_array(part):
                yield path, part if isinstance(part, Tensor) else _from_array(part)
            else:
                yield path, _described(part)
                if not isinstance(part, Number | str | None) and id(part) not in seen:
                    seen[id(part)] = part
                    yield from self._values_in(part, path, seen)
                    if isinstance(part, nn.Module):  # one that a forward has made
                        yield from part.named_buffers(path)


def _parts(item: Any) -> Iterable[tuple[str, Any]]:
    """What an object holds, each with its step in a path."""
    if isinstance(item, dict | list | tuple | deque):
        entries = item.items() if isinstance(item, dict) else enumerate(item)
        own = [(f".{name}", it) for name, it in _own_attributes(item).items()]
        return own + ([(f"[{key!r}]", it) for key, it in entries] if len(item) <= LONGEST else [])
    if isinstance(item, set | frozenset) and len(item) <= LONGEST:
        return [("", str(sorted(repr(it) for it in item if isinstance(it, Number | str))))]
    places = list(places_beyond(item) if isinstance(item, FunctionType | type) else places_of(item))
    parts = {place.name: place.read() for place in places if place.name}
    if any(type(place.read()) is Items for place in places):  # it has a `__dict__` of its own
        parts |= getattr(item, "__dict__", {})
    return [(f".{name}", part) for name, part in parts.items() if name not in MODULE_TABLES]


def _own_attributes(container: Any) -> dict[str, Any]:
    """Those of a subclass. One that reads its entries as attributes may be its own `__dict__`."""
    attributes = vars(container) if type(container).__dictoffset__ else {}
    return {} if attributes is container else attributes


def _source_of(value: Any) -> Any:
    """A method such as `rng.random` or `counter.__next__` stands for its object."""
    is_method = issubclass(type(value), MethodType | BuiltinMethodType | MethodWrapperType)
    is_source = is_method and (_is_random(value.__self__) or isinstance(value.__self__, Iterator))
    return value.__self__ if is_source else value


def _described(value: Any) -> Any:
    """A number or a text that stands for a value, without what it holds."""
    if isinstance(value, Number | str):
        return value
    if _is_random(value):
        state = value.get_state().tolist() if isinstance(value, torch.Generator) else value
        return str(hash(pickle.dumps(state)))
    if isinstance(value, Enum | bytes | torch.dtype):
        return repr(value)
    if isinstance(value, Iterator) and type(value).__module__ in ("builtins", "itertools"):
        # An iterator hides its position, but that shows in the numbers and iterators that it holds.
        held = [it for it in gc.get_referents(value) if isinstance(it, Number | Iterator | list)]
        own = repr(value) if isinstance(value, itertools.count) else operator.length_hint(value)
        return str([own, *(len(it) if isinstance(it, list) else _described(it) for it in held)])
    return (value if isinstance(value, FunctionType | type) else type(value)).__qualname__


def _is_random(value: Any) -> bool:
    is_numpys = str(type(value).__module__).startswith("numpy.random")
    return is_numpys or type(value) in (random.Random, torch.Generator)


def _is_array(value: Any) -> bool:
    return hasattr(type(value), "__array_interface__")


def _from_array(array: Any) -> Tensor | str:
    try:
        return torch.tensor(array.copy())
    except Exception:  # such as an array of text, or an image
        return repr(array)


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return are_identical(first, second)
    return first is second or (type(first) is type(second) and repr(first) == repr(second))


def _is_close(first: Any, second: Any) -> bool:
    are_tensors = isinstance(first, Tensor) and isinstance(second, Tensor)
    return are_tensors and Closeness(()).compare("", "", first, second).ok
