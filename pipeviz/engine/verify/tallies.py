"""Tells a tally, which the model only adds to, from a count or a list that it also reads.

Both grow once per micro-batch. But only one that is read, as by a warm-up, can change a result.
"""

import dis
import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby, pairwise, takewhile
from types import CodeType, FunctionType, MethodType
from typing import Any

from pipeviz.engine.fidelity.state.variables import is_users

_LOADS = re.compile("LOAD_(?!FAST|METHOD|CLOSURE)")  # a local variable of that name is another
_ONLY_WRITE = "append", "appendleft", "extend", "put", "put_nowait", "clear"

Line = list[dis.Instruction]


def is_tally(path: str, value: Any, objects: Sequence[Any]) -> bool:
    """Whether the code among `objects` names a variable only as in `n += 1` or `log.append(x)`."""
    is_length = path.startswith("len(")
    is_count = not is_length and isinstance(value, int | float) and not value % 1
    name = re.sub(r"\[.*|\)$", "", path.removeprefix("len(")).rpartition(".")[2]
    # A count's keys are names too, as other code may have the dict under another name.
    names = name, *re.findall(r"\['(.*?)'\]", path * is_count)
    # The loop may steer by a count. A list it will more likely print.
    lines = _lines_in_use(objects, also_by_the_loop=is_count)
    uses = [
        _appends(part) or ((is_count or is_length) and _adds(name, part))
        for line in lines
        for name in names
        for part in _reads(name, line)
    ]
    return all(uses) and (is_length or bool(uses))


def _lines_in_use(objects: Sequence[Any], *, also_by_the_loop: bool) -> list[Line]:
    """The lines of the functions, and of the methods that those name or a library may call."""
    waiting: dict[FunctionType, str] = {it: "" for it in objects if isinstance(it, FunctionType)}
    for owner in (each for each in objects if isinstance(each, type) and is_users(each.__module__)):
        bases = [base for base in owner.__mro__ if not is_users(base.__module__)]
        for name, method in vars(owner).items():
            if isinstance(method, FunctionType):
                is_called = name.startswith("__") or any(hasattr(base, name) for base in bases)
                is_used = (is_called or also_by_the_loop) and name != "__init__"
                waiting[method] = "" if is_used else name
    named, lines = {"", *(it.__name__ for it in objects if isinstance(it, MethodType))}, []
    while used := [each for each, name in waiting.items() if name in named]:
        for function in used:
            del waiting[function]
            lines += (found := _lines(function.__code__))
            named.update(it.argval for line in found for it in line if isinstance(it.argval, str))
    return lines


@lru_cache(maxsize=1024)
def _lines(code: CodeType) -> list[Line]:
    by_line = groupby(dis.get_instructions(code), lambda it: it.positions and it.positions.lineno)
    inner = (line for each in code.co_consts if isinstance(each, CodeType) for line in _lines(each))
    return [*(list(line) for _, line in by_line), *inner]


def _reads(name: str, line: Line) -> list[Line]:
    """The parts of a line that begin by loading the name. Each ends where the code branches."""
    starts = [at for at, it in enumerate(line) if it.argval == name and _LOADS.match(it.opname)]
    parts = (line[start:end] for start, end in pairwise([*starts, len(line)]))
    return [list(takewhile(lambda it: "JUMP" not in it.opname, part)) for part in parts]


def _appends(part: Line) -> bool:
    return any(str(each.argval) in _ONLY_WRITE for each in part)


def _adds(name: str, part: Line) -> bool:
    stores = [each for each in part if each.opname.startswith("STORE")]
    stores_it = any(each.argval == name or each.opname == "STORE_SUBSCR" for each in stores)
    return stores_it and any(each.argrepr == "+=" for each in part)
