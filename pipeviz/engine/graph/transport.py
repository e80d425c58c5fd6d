"""Copy and Wait carry tensors between stages, and their gradients back, beside the computation.

    stage j    compute ──▶ Wait ╮
               copy             ╰─▶ Copy ╮
    stage j+1  copy                      ╰─▶ Wait ╮
               compute                            ╰─▶ layers

Each Wait makes the stream on its right wait for the one on its left; backward, the other way round.
On the CPU neither has anything to do, but both stay, so that the graph is the same everywhere.
"""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from pipeviz.engine import stream as streams
from pipeviz.engine.graph.plumbing import (
    Gradient,
    Plumbing,
    aliases,
    hand_back,
    needing_gradients,
    new_phony,
    substitute,
)
from pipeviz.engine.stream import NoStream, Stream
from pipeviz.engine.torch_internals import under_function_transform

_name_of = functools.cache(str)


class Copy(Plumbing):
    kind = "copy"

    @staticmethod
    def forward(ctx: Any, source: Stream, destination: Stream, *tensors: Tensor) -> Any:
        ctx.streams = source, destination
        moved = streams.transfer(tensors, source, destination)
        return *aliases(moved), *pin_to_thread(source, destination)

    @staticmethod
    def backward(ctx: Any, *gradients: Gradient) -> Any:
        source, destination = ctx.streams
        gradients = gradients[: len(ctx.next_functions)]
        present = [gradient for gradient in gradients if gradient is not None]
        moved = iter(streams.transfer(present, destination, source))
        return None, None, *hand_back(ctx, [g if g is None else next(moved) for g in gradients])


class Wait(Plumbing):
    kind = "wait"

    @staticmethod
    def forward(ctx: Any, source: Stream, waiter: Stream, *tensors: Tensor) -> Any:
        ctx.streams = source, waiter
        streams.wait(waiter, source)
        return aliases(tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Gradient) -> Any:
        source, waiter = ctx.streams
        streams.wait(source, waiter)
        for gradient in gradients:  # autograd's thread for the next stage did not know our stream
            if gradient is not None:
                streams.protect(gradient, source)
        return None, None, *hand_back(ctx, gradients)


def pin_to_thread(source: Stream, destination: Stream) -> tuple[Tensor, ...]:
    """Extra outputs for a copying node, so that only one thread ever sends gradients to `source`.

    Autograd runs a node on the thread of the first accelerator among its outputs.
    """
    is_needed = streams.takes_one_thread(source.device) and destination.device.type == "cpu"
    return (new_phony(source.device),) if is_needed else ()


def copy(
    tensors: Sequence[Tensor], source: Stream, destination: Stream, **details: Any
) -> list[Tensor]:
    """Move `tensors` from one stage's copy stream to the next's."""
    lanes, moved = needing_gradients(tensors), list(tensors)
    if len(lanes) < len(tensors):
        others = [tensor for tensor in tensors if not any(tensor is lane for lane in lanes)]
        moved = substitute(tensors, others, streams.transfer(others, source, destination))
    if not lanes and (source.device == destination.device or under_function_transform()):
        return moved
    details |= {"source": _name_of(source.device), "destination": _name_of(destination.device)}
    copies = Copy.make(source, destination, *lanes, about=tensors, **details)
    return substitute(moved, lanes, copies[: len(lanes)])


def wait(tensors: Sequence[Tensor], source: Stream, waiter: Stream) -> list[Tensor]:
    """Let `waiter` use `tensors` only once `source` has written them."""
    lanes = needing_gradients(tensors)
    if not lanes and isinstance(source, NoStream):
        return list(tensors)
    return substitute(tensors, lanes, Wait.make(source, waiter, *lanes, about=tensors))
