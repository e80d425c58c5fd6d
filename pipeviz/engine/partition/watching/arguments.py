"""Fits a batch to the parameters of a module's `forward`."""

import inspect
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from pipeviz.engine.nested import flatten, leaves


def bound_arguments(module: nn.Module, args: Any, kwargs: Any) -> dict[str, Any] | None:
    """The arguments by the names that the module's forward has for them; None if they don't fit."""
    with suppress(TypeError, ValueError):
        return inspect.signature(module.forward).bind(*args, **kwargs).arguments
    return None


def as_arguments(model: nn.Module, batch: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A mapping as keywords, a tuple as positional arguments; unless forward takes it whole."""
    if isinstance(batch, Mapping):
        args, kwargs = (), dict(batch)
    elif type(batch) in (tuple, list):
        args, kwargs = tuple(batch), {}
    else:
        return (batch,), {}
    is_spread = bound_arguments(model, args, kwargs) is not None
    is_spread |= not kwargs.keys().isdisjoint(_parameter_names(model))  # one key may be wrong
    takes_it_whole = not is_spread and bound_arguments(model, [batch], {})
    return ((batch,), {}) if takes_it_whole else (args, kwargs)


def with_argument_names(error: Exception, model: nn.Module) -> Exception:
    """The same error, saying "mask" for a place in `(args, kwargs)` such as "[0][1]"."""
    names = dict(enumerate(_parameter_names(model)))

    def name(place: re.Match[str]) -> str:
        return place[2] or names.get(int(place[1]), f"argument {place[1]}")

    error.args = (re.sub(r"(?<=[ (])(?:\[0\]\[(\d+)\]|\[1\]\['(\w+)'\])", name, str(error)),)
    return error


def _parameter_names(model: nn.Module) -> list[str]:
    parameters = inspect.signature(model.forward).parameters.values()
    return [it.name for it in parameters if it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD)]


def named_inputs(model: nn.Module, args: Any, kwargs: Any) -> list[tuple[str, Tensor]]:
    """Each tensor among the model's arguments, once, under its argument's name."""
    by_position = bound_arguments(model, args, kwargs) or {"input": args}
    names: dict[int, str] = {}
    for name, argument in (*kwargs.items(), *by_position.items()):
        for path, leaf in leaves(argument).items():
            names.setdefault(id(leaf), name + path)
    return [(names[id(tensor)], tensor) for tensor in flatten((args, kwargs))[0]]


def hugging_face_config(module: nn.Module) -> Any:
    config = vars(module).get("config")
    return config if hasattr(config, "to_dict") else None


def without_cache(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Hugging Face's models fill a key-value cache unless told not to. Training needs none."""
    if hugging_face_config(module) is None:
        return kwargs
    given = bound_arguments(module, args, kwargs | {"use_cache": False})
    is_unset = given and "use_cache" in given and kwargs.get("use_cache") is None
    return kwargs | {"use_cache": False} if is_unset else kwargs
