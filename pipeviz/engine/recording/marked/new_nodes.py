"""Finds the autograd nodes that a marked forward makes. `pv.task` is never shown its tensors.

So it watches the operators. Each thread numbers its nodes as it makes them: an operator's nodes
are those behind its result whose numbers were given out during the call.
"""

import inspect
import traceback
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from pipeviz.engine import torch_internals
from pipeviz.engine.graph.walk import walk
from pipeviz.engine.torch_internals import Node


class NewNodes:
    """Hands each node that this thread makes to `claim`. It keeps no tensor alive."""

    def __init__(self, claim: Callable[[Node], None]) -> None:
        self._claim = claim
        self._results: list[weakref.ref[Tensor]] = []
        # What is made inside an `autograd.Function` gets its node only when that returns.
        self._without_node: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self.first_number = torch_internals.next_node_number()

    def before(self, inputs: list[Tensor]) -> int:
        """An operator or a layer starts. Returns the number that its first node will get."""
        for tensor in inputs if self._without_node else ():
            self._check_for_node(id(tensor))
        return torch_internals.next_node_number()

    def after(self, first: int, inputs: list[Tensor], results: list[Tensor]) -> None:
        """It has ended. `first` is what `before` returned."""
        unclaimed = set(range(first, torch_internals.next_node_number()))
        if not torch.is_grad_enabled():
            self._without_node |= {id(each): (weakref.ref(each), first) for each in results}
        elif unclaimed:
            # Another thread's nodes may have the same numbers, so stop at the inputs.
            old = {each.grad_fn for each in inputs if not any(each is new for new in results)}

            def is_new(node: Node) -> bool:
                number = torch_internals.node_number(node)
                if node in old or number not in unclaimed:
                    return False
                unclaimed.remove(number)
                return True

            for node in walk([each.grad_fn for each in results], is_new):
                self._claim(node)
            self._results += map(weakref.ref, results)

    def outputs(self) -> list[Node]:
        """The task has ended: the nodes of those of its tensors that still live."""
        for key in list(self._without_node):
            self._check_for_node(key)
        living = (tensor for result in self._results if (tensor := result()) is not None)
        return [node for tensor in living if (node := _node_of(tensor)) is not None]

    def _check_for_node(self, key: int) -> None:
        result, next_number = self._without_node.get(key, (None, 0))
        if result and (tensor := result()) is not None and (node := _node_of(tensor)) is not None:
            del self._without_node[key]
            number = torch_internals.node_number(node)
            if torch_internals.is_python_node(node) and self.first_number <= number < next_number:
                self._claim(node)
                self._results.append(result)


def _node_of(tensor: Tensor) -> Node | None:
    try:
        return tensor.grad_fn
    except RuntimeError:  # a view that autograd refuses, now that its base has changed
        return None


def enclosing_function() -> Node | None:
    """The node of the `autograd.Function` whose `forward` this code runs in, as a checkpoint's."""
    for frame, _ in () if torch.is_grad_enabled() else traceback.walk_stack(inspect.currentframe()):
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount:
            context = frame.f_locals.get(code.co_varnames[0])
            if torch_internals.is_python_node(context):
                return context
    return None
