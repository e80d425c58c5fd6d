"""The tables in which a module keeps its children, tensors and hooks."""

from typing import Any

from torch import Tensor, nn

from pipeviz.engine.torch_internals.probing import needs

# The containers that every module has, as opposed to what a layer put on it.
MODULE_TABLES = [name for name, value in vars(nn.Module()).items() if isinstance(value, dict | set)]
_CALL_TABLES = [
    name for name in MODULE_TABLES if "state_dict" not in name and not name.endswith("_set")
]

PARAMETRIZE_CACHE = "_cache_enabled", "_cache"

_TENSORS = "Module._parameters", "Module._buffers"
_OWN_STATE = (*_TENSORS, "Module._non_persistent_buffers_set")
_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm


def module_tables(module: nn.Module) -> list[dict[Any, Any]]:
    """The live tables that decide what a call of the module does."""
    attributes = vars(module)
    return [attributes, *(attributes[name] for name in _CALL_TABLES if name in attributes)]


@needs(*_TENSORS)
def script_attributes(module: nn.Module) -> list[str]:
    """A scripted module keeps its state in C++, which only `getattr` and `setattr` reach."""
    kind: Any = getattr(module, "_concrete_type", None)
    names = kind.get_attributes() if hasattr(kind, "get_attributes") else ["training"]
    values = [name for name in names if isinstance(getattr(module, name), int | float | Tensor)]
    return list(dict.fromkeys([*values, *module._parameters.keys(), *module._buffers.keys()]))


@needs("Module._modules")
def children(module: nn.Module) -> dict[str, Any]:
    """The live table of submodules. Unlike `named_children`, it lists a repeated one each time."""
    return module._modules


@needs(*_OWN_STATE)
def share_own_tensors(source: nn.Module, target: nn.Module) -> None:
    """Give `target` the parameters and buffers that sit directly on `source`."""
    target._parameters.update(source._parameters)
    target._buffers.update(source._buffers)
    target._non_persistent_buffers_set.update(source._non_persistent_buffers_set)


@needs("Module._modules", *_OWN_STATE)
def share_tables(source: nn.Module, target: nn.Module) -> None:
    """Give `target` the submodules, parameters and buffers of `source`, now and later."""
    for name in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
        vars(target)[name] = vars(source)[name]


@needs(*_TENSORS)
def own_tensors(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The live tables of the parameters and of the buffers that sit directly on a module."""
    return module._parameters, module._buffers


@needs("Module._backward_hooks", "Module._backward_pre_hooks")
def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


@needs("Module._forward_hooks", "Module._forward_pre_hooks")
def has_call_hooks(module: nn.Module) -> bool:
    """Whether calling the module runs hooks that were registered on it."""
    return bool(module._forward_hooks or module._forward_pre_hooks) or has_backward_hooks(module)


@needs("torch.nn.modules.module._has_any_global_hook", otherwise=lambda module: True)
def runs_any_hook(module: nn.Module) -> bool:
    """Whether calling the module runs hooks: its own, or those for all modules."""
    return has_call_hooks(module) or bool(nn.modules.module._has_any_global_hook())


@needs(
    "torch.nn.modules.batchnorm._BatchNorm",
    otherwise=lambda module: isinstance(module, _BATCH_NORMS),
)
def is_batch_norm(module: nn.Module) -> bool:
    """Whether the module is any of the BatchNorm classes."""
    return isinstance(module, nn.modules.batchnorm._BatchNorm)
