"""Finds the user's functions that only a library leads to, by seeing them run.

A method that was patched into a library's class, or a function in its registry, has variables too.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any

from pipeviz.engine import torch_internals
from pipeviz.engine.fidelity.state.variables import is_users


@contextmanager
def meeting_callbacks(known: Iterable[Any], meet: Callable[[Any], None]) -> Iterator[None]:
    """Call `meet(function)` just before one first runs, unless it is among the `known` objects."""
    if sys.getprofile():  # a profiler has the hook
        yield
        return
    seen = {code for it in known if type(it) is FunctionType for code in _nested(it.__code__)}

    def on_event(frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and (code := frame.f_code) not in seen:
            seen.update(_nested(code))
            if is_users(frame.f_globals.get("__name__")) and code.co_name != "<module>":
                cells = tuple(CellType(frame.f_locals.get(name)) for name in code.co_freevars)
                with torch_internals.unseen():
                    meet(FunctionType(code, frame.f_globals, closure=cells))

    sys.setprofile(on_event)
    try:
        yield
    finally:
        sys.setprofile(None)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
