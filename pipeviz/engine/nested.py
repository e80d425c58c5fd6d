"""What may cross a stage boundary: tensors, alone or in containers, beside None and numbers.

Autograd nodes take flat lists of tensors, so a value travels as its tensors and a template:

    {"x": x, "mask": (m, None)}   <->   [x, m]  and  {"x": Hole(0), "mask": (Hole(1), None)}
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any

from torch import Tensor


@dataclass(frozen=True, slots=True)
class Hole:
    """Where a tensor was taken out."""

    index: int


# Nearly every value is one of these two, so they have a short cut.
_ALONE, _ONE_ARGUMENT = Hole(0), (Hole(0),)


def map_leaves(function: Callable[[Any, str], Any], value: Any, path: str = "") -> Any:
    """Rebuild `value`, in containers of the same types, with `function(leaf, path)` as leaves."""
    if isinstance(value, dict):
        rebuilt = copy.copy(value)
        for key, item in value.items():
            rebuilt[key] = map_leaves(function, item, f"{path}[{key!r}]")
        return rebuilt
    if isinstance(value, (tuple, list)):
        items = [map_leaves(function, item, f"{path}[{at}]") for at, item in enumerate(value)]
        return getattr(type(value), "_make", type(value))(items)
    return function(value, path)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Rebuild `value` with `function(tensor)` for each tensor."""
    return map_leaves(lambda leaf, _: function(leaf) if isinstance(leaf, Tensor) else leaf, value)


def leaves(value: Any) -> dict[str, Any]:
    """Everything in `value` that is not a container, by its path."""
    found: dict[str, Any] = {}
    map_leaves(lambda leaf, path: found.setdefault(path, leaf), value)
    return found


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in `value`, whatever else it holds."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, (dict, tuple, list)):
        items = value.values() if isinstance(value, dict) else value
        return [tensor for item in items for tensor in tensors_in(item)]
    return []


def flatten(value: Any, boundary: str | None = None) -> tuple[list[Tensor], Any]:
    """Take the tensors out, each once. With a `boundary` to name, refuse what cannot cross it."""
    if isinstance(value, Tensor):
        return [value], _ALONE
    if type(value) is tuple and len(value) == 1 and isinstance(value[0], Tensor):
        return [value[0]], _ONE_ARGUMENT
    tensors: list[Tensor] = []
    holes: dict[int, Hole] = {}

    def take(leaf: Any, path: str) -> Any:
        if isinstance(leaf, Tensor):
            if id(leaf) not in holes:
                holes[id(leaf)] = Hole(len(tensors))
                tensors.append(leaf)
            return holes[id(leaf)]
        if boundary:
            check_can_cross(leaf, boundary, path)
        return leaf

    return tensors, map_leaves(take, value)


def fill(template: Any, tensors: Sequence[Tensor]) -> Any:
    """Put tensors back into fresh containers."""
    if template is _ALONE:
        return tensors[0]
    if template is _ONE_ARGUMENT:
        return (tensors[0],)
    return map_leaves(
        lambda leaf, _: tensors[leaf.index] if isinstance(leaf, Hole) else leaf, template
    )


def check_can_cross(leaf: Any, boundary: str, path: str) -> None:
    """Raise a TypeError for a leaf that could hide tensors from the pipeline."""
    if leaf is not None and not isinstance(leaf, Tensor | Number):
        raise TypeError(
            f"{boundary} {f'holds, at {path},' if path else 'is'} a {type(leaf).__name__}. "
            "Only tensors, None, bools and numbers, alone or in tuples, lists and dicts, can "
            "enter or leave a stage: convert it, or keep it on the layer that needs it."
        )
