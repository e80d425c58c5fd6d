"""Looks once for each private name. Without it, a function falls back, or says what to install."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])

_WORKING_VERSIONS = "2.11 to 2.16"
_MISSING = object()

PROBED: dict[str, bool] = {}  # each name that was looked for, and whether this torch has it


class UnsupportedTorch(RuntimeError):
    """The fault is neither the model's nor the caller's."""

    def __str__(self) -> str:
        return (
            f"torch {torch.__version__} has no {self.args[0]}, which pipeviz needs here. Install "
            f"a torch from {_WORKING_VERSIONS}, which are known to work, or a newer pipeviz."
        )


def has(*names: str) -> bool:
    """Whether all these exist. A name begins with "torch", "Module", "Node" or "Operator"."""
    for name in names:
        if name not in PROBED:
            owner, *path = name.split(".")
            found = _examples()[owner]
            for step in path:
                found = getattr(found, step, _MISSING)
            PROBED[name] = found is not _MISSING
    return all(PROBED[name] for name in names)


def needs(*names: str, otherwise: Callable[..., Any] | None = None) -> Callable[[F], F]:
    """Keep a function if torch has these names. If not, `otherwise` or an error replaces it."""

    def refuse(*args: Any, **kwargs: Any) -> Any:
        raise UnsupportedTorch(" and no ".join(name for name in names if not has(name)))

    def choose(function: Any) -> Any:
        return function if has(*names) else otherwise or refuse

    return choose


@functools.cache
def _examples() -> dict[str, Any]:
    with torch.inference_mode(False), torch.enable_grad():
        node = torch.zeros((), device="cpu", requires_grad=True).clone().grad_fn
    operator = torch.ops.aten.clone.default
    return {"torch": torch, "Module": torch.nn.Module(), "Node": node, "Operator": operator}


# The class of a leaf's node, which has no public name.
AccumulateGrad = type(_examples()["Node"].next_functions[0][0])
