"""Fits a partition's stages to PyTorch's runtime.

The runtime passes a flat tuple of tensors, into buffers that it makes in advance. So each stage
first runs once to learn the form of its output, and is then held to that form: a tensor of another
shape would fill only part of its buffer, and nothing would say so.

It also sends only to the next stage. So there are no portals: a skip travels beside the output,
through every stage between its ends.
"""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple

import cloudpickle
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage

from pipeviz.distributed.torch_internals import SplittingStage, blank_receipt
from pipeviz.engine.dependency import can_join
from pipeviz.engine.fidelity.state.undoing import left_as_found
from pipeviz.engine.graph.walk import walk
from pipeviz.engine.microbatch import MicroBatch
from pipeviz.engine.nested import fill, flatten, tensors_in
from pipeviz.engine.partition.partition import Arguments, Partition
from pipeviz.engine.skip.store import Store, use_store
from pipeviz.engine.torch_internals import Node


class _Slot(NamedTuple):
    """One tensor that crosses a boundary, without its numbers."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool
    kind: type[Tensor]

    @classmethod
    def of(cls, tensor: Tensor) -> "_Slot":
        kind = Tensor if type(tensor) is nn.Parameter else type(tensor)
        return cls(tuple(tensor.shape), tensor.dtype, tensor.requires_grad, kind)

    def __repr__(self) -> str:
        return (
            f"{self.kind.__name__}({self.shape}, {self.dtype}, requires_grad={self.requires_grad})"
        )


class _Form(NamedTuple):
    """A stage's output and the skips that are under way, without their numbers."""

    template: Any
    slots: list[_Slot]

    def __str__(self) -> str:
        value, skips = fill(self.template, self.slots)  # type: ignore[arg-type]
        named = {key.name: skip for key, skip in skips.items()}
        return f"{value!r} with the skips {named}" if skips else repr(value)


class FlatStage(nn.Module):
    """One stage of a partition, taking and giving flat tuples of tensors, for a `SplittingStage`.

    The first stage gets its input from `feed`, and the last passes its output through `loss`.
    `check` is shown each task's graph, with its stage and micro-batch.
    """

    def __init__(
        self,
        partition: Partition,
        index: int,
        context: Callable[[], AbstractContextManager[Any]],
        feed: Callable[[int], MicroBatch] | None,
        loss: Callable[[int, Any], Tensor] | None,
        check: Callable[[list[Node], int, int], None],
    ) -> None:
        super().__init__()
        self.layers = partition.stages[index]
        self._run = partial(partition.run, index)
        self._index, self._context, self._feed, self._loss = index, context, feed, loss
        self._check = check
        self.microbatch = 0
        self.takes: _Form | None = None
        self.gives: _Form | None = None

    def forward(self, *tensors: Tensor) -> Tensor | tuple[Tensor, ...]:
        if self._feed:
            inputs = self._feed(self.microbatch)
            came_in, value, skips = inputs.template, inputs.value, {}
        else:
            assert self.takes
            came_in = self.takes.template
            value, skips = fill(came_in, list(map(_unpacked, tensors, self.takes.slots)))
        with self._context(), use_store(skips), self._noting_errors() as places:

            def enter_layer(name: str, args: Arguments) -> Arguments:
                places.append(f"layer {name}")
                return args

            value = self._run(self.microbatch, value, enter_layer)
            if self._loss:
                places.append("the loss")
                value = self._loss(self.microbatch, value)
            nodes = walk(tensor.grad_fn for tensor in tensors_in((value, skips)))
            self._check(nodes, self._index, self.microbatch)
        return value if self._loss else self._flat(value, skips, came_in)

    @contextmanager
    def _noting_errors(self) -> Iterator[list[str]]:
        """An error gets a note with the last of the places that the block has listed."""
        places: list[str] = []
        try:
            yield places
        except Exception as error:
            task = f"In stage {self._index}, micro-batch {self.microbatch}"
            error.add_note(f"{', '.join([task, *places[-1:]])}.")
            raise

    def _flat(self, value: Any, skips: Store, came_in: Any) -> tuple[Tensor, ...]:
        place = f"the output of stage {self._index}"
        flatten(value, place, came_in=came_in)  # only to refuse what cannot cross
        tensors, template = flatten((value, skips), came_in=came_in)
        if not tensors or any(tensor.layout != torch.strided for tensor in tensors):
            raise TypeError(f"{place} must hold tensors, all dense, for PyTorch's runtime to send")
        form = _Form(template, list(map(_Slot.of, tensors)))
        self.gives = self.gives or form
        if form != self.gives:
            raise ValueError(
                f"{place} is {form} for micro-batch {self.microbatch}, but was {self.gives} at "
                "first. PyTorch's runtime needs the same shapes and plain numbers every time: pad "
                "the tensors, move the boundary, or use pipe.step"
            )
        receipt = blank_receipt(tensors, tensors[0].device)
        return (*map(_packed, tensors), receipt)


def _packed(tensor: Tensor) -> Tensor:
    """torch 2.11 sends only what could have a gradient, so integers travel as a float's bits."""
    tensor = tensor if type(tensor) is Tensor else tensor.as_subclass(Tensor)
    return (tensor if can_join(tensor) else tensor.long().view(torch.float64)).contiguous()


def _unpacked(buffer: Tensor, slot: _Slot) -> Tensor:
    buffer = buffer if slot.requires_grad else buffer.detach()
    if buffer.dtype != slot.dtype:
        buffer = buffer.view(torch.int64)
    tensor = buffer.to(slot.dtype, copy=True)  # the buffer is a leaf, which no layer may change
    return tensor if slot.kind is Tensor else tensor.as_subclass(slot.kind)


def connect(
    own: dict[int, FlatStage], rank_of_stage: Sequence[int], device: torch.device
) -> list[PipelineStage]:
    """PyTorch's stages for this rank, once the first micro-batch has been through every rank's.

    PyTorch could find the shapes by itself, but would do so on uninitialised memory: no use to a
    layer that is handed token ids, and a stray update to a BatchNorm's statistics.
    """
    connected: list[PipelineStage] = []
    form, examples = None, (torch.zeros(1),)
    for index, rank in enumerate(rank_of_stage):
        message: list[Any] = [None]
        if stage := own.get(index):
            stage.takes = form
            inputs = tuple(_leaf(example, device) for example in examples)
            with left_as_found(stage.layers):
                output = stage(*inputs)
            form = stage.gives
            outputs = output if isinstance(output, tuple) else (output,)
            connected.append(
                SplittingStage(stage, index, len(rank_of_stage), device, inputs, outputs)
            )
            cpu = torch.device("cpu")
            message = [cloudpickle.dumps((form, [_leaf(each, cpu) for each in outputs]))]
        dist.broadcast_object_list(message, src=rank)
        form, examples = pickle.loads(message[0])
    return connected


def _leaf(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)
