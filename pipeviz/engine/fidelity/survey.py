"""One look at a stage's modules, which tells each call what guards the stage needs."""

from typing import NamedTuple

from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.nn.parameter import is_lazy

from pipeviz.engine import torch_internals

# torch's own layers that change nothing that they hold.
_PURE = frozenset(
    {
        *(nn.Sequential, nn.Identity, nn.Flatten, nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d),
        *(nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.Softmax, nn.LogSoftmax),
        *(nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d),
    }
)


class Survey(NamedTuple):
    """What a stage holds."""

    is_pure: bool  # it has only such layers, as they come
    has_buffers: bool
    has_lazy_layers: bool
    has_scripts: bool
    stateful: list[int]  # the ids of its buffers and custom modules


def survey(stage: nn.Module) -> Survey:
    modules = list(stage.modules())
    weights: list[Tensor] = []
    buffers: list[Tensor] = []
    for module in modules:
        for found, table in zip(
            (weights, buffers), torch_internals.own_tensors(module), strict=True
        ):
            found += [each for each in table.values() if each is not None]
    custom = [it for it in modules if not type(it).__module__.startswith("torch.nn.modules.")]
    is_pure = (
        isinstance(stage, nn.Sequential)
        and all(type(it) in _PURE for it in modules[1:])
        and not any(map(_is_altered, modules))
        and all(type(it) is nn.Parameter for it in weights + buffers)
    )
    is_any_lazy = any(map(is_lazy, weights + buffers))
    has_scripts = any(isinstance(it, ScriptModule) for it in custom)
    return Survey(is_pure, bool(buffers), is_any_lazy, has_scripts, list(map(id, buffers + custom)))


def _is_altered(module: nn.Module) -> bool:
    # Not its `__module__`, which `functools.wraps` copies.
    home = getattr(type(module).forward, "__globals__", {}).get("__name__", "")
    is_patched = not home.startswith(("torch.", "pipeviz."))
    has_own_methods = any(map(callable, vars(module).values()))
    return is_patched or has_own_methods or torch_internals.runs_any_hook(module)
