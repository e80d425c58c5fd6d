"""Notices state that `verify` can neither compare nor put back, so that the report can name it.

`Contents` does not open a library's object that a variable names, a cached function, a thread's
locals or a very long container. The garbage collector can see into all of them.
"""

import gc
import io
import logging
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from contextvars import ContextVar
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from torch import Generator, Tensor

from pipeviz.engine.fidelity.state.contents import LONGEST, Contents
from pipeviz.engine.fidelity.state.variables import variables_of
from pipeviz.engine.torch_internals import version

_MOST_OBJECTS, _MOST_BYTES = 10 * LONGEST, 1 << 20  # beyond that, it is a data set
_VALUES = type(None), bool, int, float, complex, str, bytes
# Code leads to the whole interpreter, and a log or a file is only written to.
_NOT_ENTERED = type, ModuleType, FunctionType, CodeType, FrameType, logging.Logger, io.IOBase


class HiddenState:
    """The objects that the model and the loss reach, and that `contents` leaves closed."""

    def __init__(self, contents: Contents, names: dict[int, str]) -> None:
        self._known = set(map(id, contents.objects))
        self._met: list[Any] = []  # kept, so that no new object gets one of their ids
        closed = [("", each) for each in contents.objects if _is_closed(each, contents)]
        for owner in contents.objects:
            variables = [(place.name, place.read()) for place in variables_of(owner)]
            variables += _closure_of(owner)
            closed += [(name, it) for name, it in variables if name and id(it) not in self._known]
        self._closed = {
            id(each): (name or names.get(id(each), type(each).__name__), each)
            for name, each in closed
        }

    def read(self) -> dict[int, Counter[Any]]:
        """For each closed object, a stamp of all that it leads to."""
        return {key: Counter(self._stamps(item)) for key, (_, item) in self._closed.items()}

    def changed(self, before: dict[int, Any], after: dict[int, Any]) -> list[str]:
        """The names of those that differ between two readings."""
        return [name for key, (name, _) in self._closed.items() if before[key] != after[key]]

    def _stamps(self, root: Any) -> Iterator[Any]:
        waiting, seen = deque([root]), set[int]()
        while waiting and len(seen) < _MOST_OBJECTS:
            item = waiting.popleft()
            if type(item) in _VALUES:
                yield item
            elif id(item) not in seen:
                seen.add(id(item))
                self._met.append(item)
                yield _stamp(item)
                if (item is root or id(item) not in self._known) and _can_enter(item):
                    is_variable = type(item) is ContextVar
                    waiting += [item.get(None)] if is_variable else gc.get_referents(item)


def _closure_of(item: Any) -> Iterator[tuple[str, Any]]:
    """A library's hook may keep its state there. The compiler keeps only its caches."""
    if type(item) is not FunctionType or item.__globals__.get("__name__", "").startswith("torch._"):
        return
    for name, cell in zip(item.__code__.co_freevars, item.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is empty
            value = cell.cell_contents
            yield type(value).__name__ if name == "self" else name, value


def _is_closed(item: Any, contents: Contents) -> bool:
    if issubclass(type(item), dict | list | deque | tuple):
        return len(item) > LONGEST // 2
    return id(item) not in contents.readings and not issubclass(type(item), Tensor)


def _can_enter(item: Any) -> bool:
    is_ours = str(type(item).__module__).startswith("pipeviz.")
    return not (is_ours or issubclass(type(item), (*_NOT_ENTERED, Tensor)))


def _stamp(item: Any) -> Any:
    if issubclass(type(item), Tensor):
        return id(item), version(item)
    if issubclass(type(item), Generator):
        return tuple(item.get_state().tolist())
    with suppress(TypeError, ValueError, BufferError), memoryview(item) as memory:
        if memory.nbytes <= _MOST_BYTES:
            return memory.tobytes()
    return type(item).__name__
