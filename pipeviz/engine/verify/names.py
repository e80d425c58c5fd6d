"""What the user's code calls the weights and objects that it uses, for the report."""

from itertools import chain
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from pipeviz.engine.fidelity.state.contents import Contents

_NAMELESS = "", "__class__"  # the variable that `super()` reads


def variable_names(contents: Contents) -> dict[int, str]:
    """What the functions call their variables, and the parts of those, by id."""
    names: dict[int, str] = {}
    for function in (each for each in contents.objects if isinstance(each, FunctionType)):
        for place, value in contents.readings.get(id(function), ()):
            names = part_names(value, place.name) | names if place.name not in _NAMELESS else names
    return names


def part_names(value: Any, name: str) -> dict[int, str]:
    """Names by id: of a value, and of a module's submodules, weights, buffers and attributes."""
    if not isinstance(value, nn.Module):
        return {id(value): name}
    parts = (
        value.named_modules(prefix=name),
        value.named_parameters(name),
        value.named_buffers(name),
    )
    held = {
        id(each): f"{path}.{key}".lstrip(".")
        for path, module in value.named_modules(prefix=name)
        for key, each in vars(module).items()
        if not isinstance(each, Tensor)
    }
    return held | {id(part): path for path, part in chain(*parts)}
