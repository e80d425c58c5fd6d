"""A link carries one tensor across a cut that `step` made in the graph, and its gradient back.

The sender keeps only its output's place in the graph, so the output itself is freed as soon as the
receiver is done with it.
"""

from collections.abc import Iterable

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from pipeviz.engine import torch_internals
from pipeviz.engine.graph.backward import Seeded
from pipeviz.engine.graph.plumbing import Gradient
from pipeviz.engine.graph.releasing import drop_data
from pipeviz.engine.graph.tagging import Tag, set_tag, tag_of
from pipeviz.engine.runtime.task_id import TaskId
from pipeviz.engine.torch_internals import Node


class Link:
    """The receiver gets `leaf`, which has the tensor's data and none of its graph."""

    def __init__(self, tensor: Tensor, receiver: TaskId) -> None:
        self.sender = get_gradient_edge(tensor)
        self.leaf = tensor.detach().requires_grad_()
        self.receiver = torch_internals.leaf_edge(self.leaf)
        self.gradient: Gradient = None
        self.is_between_stages = True
        set_tag(self.receiver.node, Tag("leaf", receiver, label="input"))

    def drop_data(self) -> None:
        """The graph holds on to the leaf. Once a Copy has passed its data on, that can go."""
        if self.is_between_stages:
            drop_data(self.leaf)


def arrived(links: Iterable[Link]) -> Seeded:
    """The gradients that have come back, each with the place where backward goes on from."""
    return [(link.sender, link.gradient) for link in links if link.gradient is not None]


def refuse_shortcuts(nodes: Iterable[Node], task_id: TaskId) -> None:
    """Raise a RuntimeError if a task's graph reaches into another's, past the links."""
    for tag in map(tag_of, nodes):
        if tag is None or (other := tag.task_id) is task_id:
            continue
        if other is None or other.origin is not task_id.origin:
            continue
        if other.stage != task_id.stage or (
            tag.kind != "op" and other.microbatch != task_id.microbatch
        ):
            raise RuntimeError(
                f"this task uses a tensor that stage {other.stage} made for micro-batch "
                f"{other.microbatch} and left on a layer or in a variable, where others "
                "overwrite it. Hand it on in the layer's output, or with stash and pop."
            )
