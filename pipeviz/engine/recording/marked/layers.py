"""Names the layers and parameters of each stage, from the modules that its forwards call."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from pipeviz.engine import torch_internals
from pipeviz.engine.recording.describe import describe_layer
from pipeviz.trace.run import Layer


class LayerNames:
    """A layer has its name in `model`, or in its Sequential. Any other is numbered as it comes."""

    def __init__(self, model: nn.Module | Mapping[str, Tensor] | None) -> None:
        self.layers: dict[int, list[Layer]] = defaultdict(list)  # by stage
        named: Any = {} if model is None else model
        if isinstance(model, nn.Module):
            named = dict([*model.named_modules(), *model.named_parameters()])
        self._in_model = {id(each): name for name, each in named.items()}
        self._names = WeakIdKeyDictionary()  # by module
        self._homes = WeakIdKeyDictionary()  # by parameter: its name and its stage
        self._taken: set[str] = set()

    def of_call(self, module: nn.Module, stage: int, position: int) -> dict[int, str]:
        """The layers in a module that a task calls after `position` others: names by their ids."""
        is_sequential = type(module).forward is nn.Sequential.forward
        parts = torch_internals.children(module) if is_sequential else {"": module}
        return {
            id(part): self._name(part, own_name, stage, at)
            for at, (own_name, part) in enumerate(parts.items(), position)
            if part is not None
        }

    def home_of(self, leaf: Tensor, stage: int) -> tuple[str, int] | None:
        """A parameter's name and stage. None for any other leaf."""
        if name := self._in_model.get(id(leaf)):
            return name, stage
        unnamed = ("parameter", stage) if isinstance(leaf, nn.Parameter) else None
        return self._homes.get(leaf, unnamed)

    def _name(self, module: nn.Module, own_name: str, stage: int, position: int) -> str:
        if module not in self._names:
            layers = self.layers[stage]
            if position < len(layers) and layers[position].type == type(module).__name__:
                name = layers[position].name  # a copy: on another rank, or with older weights
            else:
                name = self._free_name(self._in_model.get(id(module)) or own_name)
                layers.append(describe_layer(name, module))
            self._names[module] = name
            for own, parameter in module.named_parameters():
                self._homes.setdefault(parameter, (f"{name}.{own}", stage))
        return self._names[module]

    def _free_name(self, wanted: str) -> str:
        number = len(self._taken)
        while not wanted or wanted in self._taken:
            wanted, number = str(number), number + 1
        self._taken.add(wanted)
        return wanted
