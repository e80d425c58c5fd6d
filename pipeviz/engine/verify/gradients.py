"""Keeps the user's gradients out of the way of a trial run, and the hooks that act on them."""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from pipeviz.engine.fidelity.state.contents import LONGEST, Place, is_uninitialised, values_of_array
from pipeviz.engine.fidelity.state.snapshot import initialised_tensors, refuse_lazy
from pipeviz.engine.fidelity.state.undoing import Marks
from pipeviz.engine.fidelity.state.variables import places_beyond
from pipeviz.engine.torch_internals import after_accumulation_hooks, gradient_hooks, leaf_edge

Hooks = dict[int, Any]


class TrainingMarks(Marks):
    """Also puts each `.grad` aside until the end, and each hook that acts on a finished `.grad`.

    Such a hook may be an optimizer's step, or a message to other processes. It is only counted.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs, extension=_with_large_arrays)
        self._gradients = WeakIdKeyDictionary()
        self._at_exit.callback(self._give_back)
        for layer in filter(is_uninitialised, self.contents.objects):  # fine unless it is called
            self._at_exit.enter_context(layer.register_forward_pre_hook(_refuse, prepend=True))

    def note(self, tensor: Tensor) -> None:
        super().note(tensor)
        if tensor not in self._gradients:
            self._gradients[tensor] = saved = _SavedGradient(tensor)
            saved.put_aside(tensor)

    def add(self, root: Any) -> None:
        """Remember all that one more object reaches, as it is now."""
        for tensor in initialised_tensors(self.contents.add([root])):
            self.note(tensor)

    def undo(self) -> None:
        super().undo()
        for tensor, saved in list(self._gradients.items()):
            saved.put_aside(tensor)

    def leaves(self) -> list[Tensor]:
        """The known tensors that have a `.grad` to fill."""
        return [each for each in list(self._gradients) if each.is_leaf and each.requires_grad]

    def hook_calls(self, leaf: Tensor) -> int:
        """How often a leaf's hooks would have acted on its finished `.grad`, since `undo`."""
        return self._gradients[leaf].hook_calls if leaf in self._gradients else 0

    def _watch_writes(self) -> None:
        """Everything is copied at the start."""

    def _give_back(self) -> None:
        for tensor, saved in list(self._gradients.items()):
            saved.give_back(tensor)


def weights_of(module: nn.Module) -> Iterator[Tensor]:
    """All of them. A model's own `parameters()` may leave some out, for the optimizer's sake."""
    return nn.Module.parameters(module)


def _refuse(layer: nn.Module, _: Any) -> None:
    refuse_lazy([*layer.parameters(), *layer.buffers()])


def _with_large_arrays(item: Any) -> Iterator[Place]:
    yield from places_beyond(item)
    if type(item) is getattr(sys.modules.get("numpy"), "ndarray", None) and item.size > LONGEST:
        yield from values_of_array(item)


class _SavedGradient:
    def __init__(self, tensor: Tensor) -> None:
        self._grad = tensor.grad if tensor.is_leaf or tensor.retains_grad else None
        self._node_hooks = _node_hooks(tensor)
        gathering = {key: it for key, it in gradient_hooks(tensor).items() if _is_multi_grad(it)}
        self._hooks = [dict(after_accumulation_hooks(tensor)), dict(self._node_hooks), gathering]
        self.hook_calls = 0

    def put_aside(self, tensor: Tensor) -> None:
        if tensor.is_leaf or tensor.retains_grad:
            tensor.grad = None
        self.hook_calls = 0
        self._set_hooks(tensor, [dict.fromkeys(hooks, self._count) for hooks in self._hooks])

    def give_back(self, tensor: Tensor) -> None:
        if self._grad is not None:
            tensor.grad = self._grad
        self._set_hooks(tensor, self._hooks)

    def _set_hooks(self, tensor: Tensor, wanted: list[Hooks]) -> None:
        tables = after_accumulation_hooks(tensor), self._node_hooks, gradient_hooks(tensor)
        for table in tables[:2]:  # a run may have added some
            table.clear()
        for table, hooks in zip(tables, wanted, strict=True):
            table.update(hooks)

    def _count(self, *_: Any) -> None:
        self.hook_calls += 1


def _is_multi_grad(hook: Any) -> bool:
    """Whether `register_multi_grad_hook` made it. The engine may have wrapped it since."""
    if isinstance(hook, partial):
        return any(map(_is_multi_grad, hook.args[:1]))
    return "register_multi_grad_hook" in getattr(getattr(hook, "__code__", None), "co_qualname", "")


def _node_hooks(tensor: Tensor) -> Hooks:
    """The live table of the hooks on a leaf's AccumulateGrad node, where Horovod puts its own."""
    try:
        node = leaf_edge(tensor).node if tensor.is_leaf and tensor.requires_grad else None
    except Exception:  # torch finds it through a view, which a sparse tensor does not have
        node = None
    if node is None:
        return {}
    with node.register_hook(lambda *_: None) as handle:
        table: Any = handle.hooks_dict_ref()  # one for all of the node's hooks
    return table or {}
