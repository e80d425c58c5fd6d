"""What an object reaches through the user's code: closures, globals and class attributes.

These are extensions for `Contents`, which by itself sees only attributes and containers.
"""

import dis
import functools
import operator
import sys
import sysconfig
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from pipeviz.engine.fidelity.state.contents import ABSENT, Place, attribute
from pipeviz.engine.fidelity.state.snapshot import places_held

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_WRAPPED_METHODS = (
    functools.cached_property,
    functools.partialmethod,
    functools.singledispatchmethod,
)
_TRAINERS = torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler
_TORCH_STATE = Tensor, nn.Module, torch.Generator, *_TRAINERS


def places_beyond(item: Any) -> Iterator[Place]:
    """All that a run can change beside attributes: variables, generators and optimizers."""
    yield from places_held(item)
    if isinstance(item, (*_TRAINERS, *weakref.ProxyTypes)):
        yield from _leading_to(getattr(item, "__dict__", None))
    elif isinstance(item, weakref.ref):
        yield from _leading_to(item())
    elif isinstance(item, BuiltinMethodType):  # such as `outputs.append`
        yield Place(lambda: item.__self__, lambda _: None)
    yield from (place for place in variables_of(item) if _is_part_of_a_model(place.read()))


def variables_of(item: Any) -> Iterable[Place]:
    """What an object reaches through the user's code: its class, its closure, and globals."""
    if isinstance(item, MethodType):
        return _leading_to(item.__self__, item.__func__)
    if isinstance(item, partial):
        return _leading_to(item.func, item.args, item.keywords)
    if isinstance(item, staticmethod | classmethod | property):
        return _leading_to(item.fget if isinstance(item, property) else item.__func__)
    if isinstance(item, _WRAPPED_METHODS):
        return _leading_to(item.func)
    if isinstance(item, FunctionType):
        return _variables_of_function(item)
    if isinstance(item, type) and is_users(item.__module__):
        return [*_class_attributes(item), *_leading_to(*item.__bases__, type(item))]
    return [Place(partial(type, item), lambda _: None)] if is_users(type(item).__module__) else ()


def _variables_of_function(function: FunctionType) -> Iterator[Place]:
    if not _is_users_function(function):
        yield from _leading_to(getattr(function, "__wrapped__", None))  # a library's decorator
        return
    yield from _leading_to(function.__defaults__, function.__kwdefaults__, vars(function))
    yield attribute(function, "__code__")  # which IPython's autoreload replaces
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is empty
            _ = cell.cell_contents
            yield attribute(cell, "cell_contents")._replace(name=name)
    variables, attributes = _names_in(function.__code__)
    imported = (sys.modules.get(name) for name in sorted(_imports_in(function.__code__)))
    tables = [function.__globals__, *(vars(it) for it in imported if it and is_users(it.__name__))]
    for table in tables:
        for name in variables if table is tables[0] else attributes & table.keys():
            read, write = partial(table.get, name, ABSENT), partial(_set_global, table, name)
            yield Place(read, write, name=name)
            found = table.get(name)  # as in `settings.TEMPERATURE`
            is_module = isinstance(found, ModuleType) and is_users(found.__name__)
            if is_module and not any(vars(found) is known for known in tables):
                tables.append(vars(found))


def _set_global(table: dict[str, Any], name: str, value: Any) -> None:
    table.pop(name) if value is ABSENT else table.update({name: value})


def _is_users_function(item: Any) -> bool:
    return isinstance(item, FunctionType) and is_users(str(item.__globals__.get("__name__")))


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[set[str], set[str]]:
    """The globals that some code and the functions in it use, and all its names."""
    variables = {each.argval for each in dis.get_instructions(code) if "GLOBAL" in each.opname}
    inner = [_names_in(each) for each in code.co_consts if isinstance(each, CodeType)]
    names = set(code.co_names).union(*(names for _, names in inner))
    return variables.union(*(own for own, _ in inner)), names


@functools.lru_cache(maxsize=1024)
def _imports_in(code: CodeType) -> set[str]:
    return {each.argval for each in dis.get_instructions(code) if each.opname == "IMPORT_NAME"}


def _class_attributes(owner: type) -> Iterator[Place]:
    def names() -> set[str]:
        methods = {name for name, it in vars(owner).items() if isinstance(it, FunctionType)}
        return {name for name in vars(owner) if not name.startswith("__")} | methods - {"__init__"}

    def keep_only(wanted: set[str]) -> None:
        for name in names() - wanted:
            delattr(owner, name)

    yield Place(names, keep_only, operator.eq)  # `type(self).calls += 1` adds one to a subclass
    for name in names():
        yield attribute(owner, name)._replace(read=partial(vars(owner).get, name, ABSENT))


def _leading_to(*objects: Any) -> list[Place]:
    """A place that never changes, so that these objects are looked into."""
    return [Place(lambda: objects, lambda _: None)]


@functools.lru_cache(maxsize=1024)
def is_users(module: object) -> bool:
    """Whether a Python module is the user's own. A library's globals are its caches."""
    if not isinstance(module, str):  # the `__module__` of Cython's metaclass is no name
        return False
    if module.partition(".")[0] in (*sys.stdlib_module_names, "pipeviz") and module != "__main__":
        return False
    return not str(getattr(sys.modules.get(module), "__file__", "")).startswith(_INSTALLED)


def _is_part_of_a_model(value: Any) -> bool:
    """A library's progress bar or logger, which the code also names, must go on as it is."""
    module = str((value if isinstance(value, type) else type(value)).__module__)
    package = module.partition(".")[0]
    is_plain_data = package in sys.stdlib_module_names or package == "numpy"
    return is_plain_data or isinstance(value, _TORCH_STATE) or is_users(module)
