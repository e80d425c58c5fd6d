"""Tells a tally, which the model only adds to, from a count or a list that it also reads.

Both grow once per micro-batch. But only one that is read, as by a warm-up, can change a result.
"""

import dis
import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from types import CodeType, FunctionType, MethodType
from typing import Any

from pipeviz.engine.fidelity.state.variables import is_users

_ONLY_WRITE = "append", "appendleft", "extend", "put", "put_nowait", "clear"

Line = list[dis.Instruction]


def is_tally(path: str, objects: Sequence[Any]) -> bool:
    """Whether the code among `objects` names a variable only as in `n += 1` or `log.append(x)`."""
    is_length = path.startswith("len(")
    path = path[4:-1] if is_length else path
    # Its keys count too, as other code may have the dict under another name.
    names = re.sub(r"\[.*", "", path).rpartition(".")[2], *re.findall(r"\['(.*?)'\]", path)
    lines = [line for function in _in_use(objects) for line in _lines(function.__code__)]
    uses = [_only_adds(name, line) for line in lines for name in names if _reads(name, line)]
    return all(uses) and (is_length or bool(uses))


def _in_use(objects: Sequence[Any]) -> set[FunctionType]:
    """The functions, less the methods that only the training loop can call, such as `summary`."""
    classes = [each for each in objects if isinstance(each, type) and is_users(each.__module__)]
    methods = {
        method: name
        for each in classes
        for name, method in vars(each).items()
        if isinstance(method, FunctionType)
    }
    functions = {each for each in objects if isinstance(each, FunctionType)} | methods.keys()
    named = {str(it.argval) for each in functions for line in _lines(each.__code__) for it in line}
    bases = {base for each in classes for base in each.__mro__ if not is_users(base.__module__)}
    named.update(*map(dir, bases), (it.__name__ for it in objects if isinstance(it, MethodType)))
    unused = {it for it, name in methods.items() if name not in named and name[:2] != "__"}
    return {each for each in functions - unused if each.__name__ != "__init__"}


def _lines(code: CodeType) -> Iterator[Line]:
    by_line = groupby(dis.get_instructions(code), lambda it: it.positions and it.positions.lineno)
    yield from (list(line) for _, line in by_line)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _lines(inner)


def _reads(name: str, line: Line) -> list[int]:
    """Where a line loads the name. A local variable of that name is another thing."""
    loads = re.compile("LOAD_(?!FAST|METHOD|CLOSURE)")
    return [at for at, it in enumerate(line) if loads.match(it.opname) and it.argval == name]


def _only_adds(name: str, line: Line) -> bool:
    first, *more = _reads(name, line)
    stores = [each for each in line if each.opname.startswith("STORE")]
    stores_it = any(each.argval == name or each.opname == "STORE_SUBSCR" for each in stores)
    adds = stores_it and any(each.argrepr == "+=" for each in line)
    return not more and (adds or any(str(each.argval) in _ONLY_WRITE for each in line[first:]))
