"""What some Python objects hold, all the way down: to notice a change, and to take it back.

Lists, dicts and objects are noted where they are, never copied, so everything that refers to them
still does after `put_back`. Tensors count by identity: what is in them is the caller's business.
"""

import argparse
import operator
import pickle
import random
import sys
from collections import OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from functools import lru_cache, partial
from itertools import chain
from types import MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from pipeviz.engine import torch_internals

ABSENT: Any = object()
_END_OF_TABLE = None, "end of table"
_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})
LONGEST = 10_000  # a longer container is data: its entries are noted, but not looked into
_SEQUENCES = list, tuple, set, deque
_BAGS = SimpleNamespace, argparse.Namespace, UserDict, UserList
_MACHINERY = "pipeviz.engine", "pipeviz.trace", "torch._", "torch.optim", "torch.utils"


class Place(NamedTuple):
    """Something that can change: how to read it, write it, and compare two readings.

    A reading that is compared by identity is looked into in turn, and so are `Items`.
    """

    read: Callable[[], Any]
    write: Callable[[Any], Any]
    same: Callable[[Any, Any], bool] = operator.is_
    name: str = ""


class Items(list[Any]):
    """The reading of a container: all that is in it, in order."""

    def are(self, others: Sequence[Any]) -> bool:
        """Whether these are the very same objects."""
        return len(self) == len(others) and all(map(operator.is_, self, others))


# Given an object, more places that belong to it.
Extension = Callable[[Any], Iterable[Place]]


class Contents:
    """All that can be reached from `roots` as it is now, short of the objects in `stop_at`."""

    def __init__(
        self, roots: Iterable[Any], stop_at: Iterable[Any] = (), extension: Extension | None = None
    ) -> None:
        self.roots: list[Any] = []
        self.objects: list[Any] = []  # each that was met, tensors too
        self.readings: dict[int, list[tuple[Place, Any]]] = {}  # by the id of the places' object
        self._seen, self._extension = {id(_END_OF_TABLE), *map(id, stop_at)}, extension
        self.add(roots)

    def add(self, roots: Iterable[Any], longest: int = LONGEST) -> list[Any]:
        """Note more objects, and return those that had not been met.

        The entries of a list, a tuple or a set with more than `longest` are not looked into.
        """
        known, seen, stack = len(self.objects), self._seen, list(roots)
        self.roots += stack
        while stack:
            if id(item := stack.pop()) in seen:
                continue
            seen.add(id(item))
            if type(item) not in _PLAIN:
                self.objects.append(item)
                if not isinstance(item, Tensor):
                    inside = self._look_into(item)
                    if not (isinstance(item, _SEQUENCES) and len(item) > longest):
                        stack += [each for each in inside if id(each) not in seen]
        return self.objects[known:]

    def holds(self) -> bool:
        """Whether everything is still as it was."""
        return all(place.same(place.read(), old) for place, old in chain(*self.readings.values()))

    def changed(self) -> set[int]:
        """The ids of the objects that are no longer as they were."""
        return {
            key
            for key, readings in self.readings.items()
            if not all(place.same(place.read(), old) for place, old in readings)
        }

    def put_back(self, only: Iterable[int] | None = None) -> None:
        """Undo every change, or those to the objects with these ids. The rest is not touched."""
        for key in self.readings if only is None else only:
            for place, old in self.readings.get(key, ()):
                if not place.same(place.read(), old):
                    place.write(old)

    def _look_into(self, item: Any) -> list[Any]:
        """Note what can change in `item`, and return what it holds.

        A lazy layer's first run cannot be undone, so nothing of it is noted.
        """
        inside = list(item) if isinstance(item, tuple) and len(item) <= LONGEST else []
        if is_uninitialised(item):
            return [*item.parameters(), *item.buffers()]
        if isinstance(item, nn.Module):  # its tables count as part of it
            self._seen.update(map(id, map(vars(item).get, torch_internals.MODULE_TABLES)))
        if places := [*places_of(item), *(self._extension(item) if self._extension else ())]:
            self.readings[id(item)] = readings = [(place, place.read()) for place in places]
            for place, reading in readings:
                if place.same is operator.is_:
                    inside.append(reading)
                elif type(reading) is Items and len(reading) <= LONGEST:
                    inside += reading
        return inside


def is_uninitialised(item: Any) -> bool:
    """Whether this is a lazy layer that has not run yet."""
    return isinstance(item, LazyModuleMixin) and item.has_uninitialized_params()  # type: ignore[misc]


def places_of(item: Any) -> list[Place]:
    """All that can change in one object."""
    if isinstance(item, torch.jit.ScriptModule):  # its state is in C++
        children = Items(item.children())
        attributes = [_in_script(item, name) for name in torch_internals.script_attributes(item)]
        return [*attributes, Place(lambda: children, lambda _: None, Items.are)]
    kind: Any = type(item)
    places = _hidden_state(item)
    if isinstance(item, dict):
        places.append(_tables([item]))
    elif isinstance(item, list | set | deque):
        places.append(Place(partial(Items, item), partial(_refill, item), Items.are))
    if isinstance(item, defaultdict):
        places.append(attribute(item, "default_factory"))
    if isinstance(item, nn.Module):
        places.append(_tables(torch_internals.module_tables(item)))
    elif _has_state_of_its_own(kind) and hasattr(item, "__dict__"):
        places.append(_tables([vars(item)]))
    return places + [_slot(item, slot) for slot in _slots(kind)]


def attribute(owner: Any, name: str) -> Place:
    """An attribute that lives in no `__dict__` of the owner's own, and may be absent."""

    def write(value: Any) -> None:
        delattr(owner, name) if value is ABSENT else setattr(owner, name, value)

    return Place(lambda: getattr(owner, name, ABSENT), write, name=name)


def _in_script(module: nn.Module, name: str) -> Place:
    """Each reading of a number there makes a new object."""
    place = attribute(module, name)
    return place._replace(same=operator.eq) if isinstance(place.read(), int | float) else place


@lru_cache(maxsize=256)
def _has_state_of_its_own(kind: Any) -> bool:
    """A logger, a lock or a file is no part of a model, and nor is the engine that runs it."""
    if issubclass(kind, (nn.Module, *_BAGS)):
        return True
    package = str(kind.__module__).partition(".")[0]
    is_machinery = package in sys.stdlib_module_names and package != "builtins"
    is_machinery |= str(kind.__module__).startswith(_MACHINERY)
    # A class that `exec` made has no module, and says "builtins".
    is_builtin = package == "builtins" and not kind.__flags__ & (1 << 9)
    return not (is_machinery or is_builtin or issubclass(kind, type | ModuleType | Enum))


def _slots(kind: Any) -> list[MemberDescriptorType]:
    if not hasattr(kind, "__slots__") or not _has_state_of_its_own(kind):
        return []
    members = chain(*(vars(base).values() for base in kind.__mro__ if "__slots__" in vars(base)))
    return [member for member in members if isinstance(member, MemberDescriptorType)]


def _slot(item: Any, slot: MemberDescriptorType) -> Place:
    def read() -> Any:
        try:
            return slot.__get__(item)
        except AttributeError:
            return ABSENT

    def write(value: Any) -> None:
        slot.__delete__(item) if value is ABSENT else slot.__set__(item, value)  # frozen or not

    return Place(read, write, name=slot.__name__)


def _hidden_state(item: Any) -> list[Place]:
    """Python's and NumPy's random generators and NumPy's arrays keep their state in C."""
    if isinstance(item, random.Random) and not isinstance(item, random.SystemRandom):
        return [Place(item.getstate, item.setstate, operator.eq)]
    if (numpy := sys.modules.get("numpy")) is None:
        return []
    if isinstance(item, numpy.ndarray) and item.size <= LONGEST:
        return values_of_array(item)
    if str(type(item).__module__).startswith("numpy.random"):
        if isinstance(item, numpy.random.RandomState):
            return [Place(item.get_state, item.set_state, _same_pickle)]
        if isinstance(item, numpy.random.Generator):
            return [attribute(item.bit_generator, "state")._replace(same=_same_pickle)]
    return []


def values_of_array(array: Any) -> list[Place]:
    """The place that is all of a NumPy array's elements."""
    place = Place(array.copy, partial(array.__setitem__, ...), _same_bytes)
    return [place] if array.flags.writeable else []


def _same_bytes(first: Any, second: Any) -> bool:
    return first.tobytes() == second.tobytes()


def _same_pickle(first: Any, second: Any) -> bool:
    return pickle.dumps(first) == pickle.dumps(second)


def _tables(tables: list[dict[Any, Any]]) -> Place:
    """Some dicts as one place, which is quick to compare: each one's keys, then its values."""

    def read() -> Items:
        items = Items()
        for table in tables:
            if table:
                base = dict if type(table) is dict else _base(table)
                # In one step, as another thread may be adding to it.
                items += chain(base.keys(table), base.values(table))
            items.append(_END_OF_TABLE)
        return items

    def write(items: Items) -> None:
        ends = [at for at, item in enumerate(items) if item is _END_OF_TABLE]
        for table, before, end in zip(tables, [-1, *ends], ends, strict=False):
            middle = (before + 1 + end) // 2
            if table or middle < end:
                pairs = zip(items[before + 1 : middle], items[middle:end], strict=True)
                _refill_table(table, dict(pairs))

    return Place(read, write, Items.are)


def _base(table: dict[Any, Any]) -> Any:
    """The class whose methods do only the work. A subclass's may refuse, or do more."""
    return OrderedDict if isinstance(table, OrderedDict) else dict


def _refill_table(live: dict[Any, Any], wanted: dict[Any, Any]) -> None:
    # Never `clear()`: this may be the `__dict__` of a module that another stage is running.
    base = _base(live)
    for key in base.keys(live) - wanted.keys():
        base.__delitem__(live, key)
    is_in_order = Items(base.keys(live)).are(list(wanted)[: len(live)])
    for key, value in wanted.items():
        if not is_in_order and key in live:
            base.__delitem__(live, key)
        base.__setitem__(live, key, value)


def _refill(live: list[Any] | set[Any] | deque[Any], items: Items) -> None:
    live.clear()
    live.update(items) if isinstance(live, set) else live.extend(items)
