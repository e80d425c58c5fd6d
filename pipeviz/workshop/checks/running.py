"""What the checks share: recording a real run, and holding a result against plain PyTorch's."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

import pipeviz as pv
from pipeviz.workshop.checks.verdict import Mistake
from pipeviz.workshop.models import mlp, mlp_batch

Loss = Callable[[Any, Any], Tensor]


def record_backward(pipe: pv.GPipe, x: Any, y: Any, loss_fn: Loss = mse_loss) -> pv.Trace:
    """The trace of `pipe(x)` and its backward."""
    with pv.record() as trace:
        loss_fn(pipe(x), y).backward()
    return trace


def record_schedule(schedule: pv.Schedule) -> pv.Trace:
    """The trace of a schedule run on real tensors, with one equal layer per stage."""
    stages, chunks = schedule.stages, schedule.microbatches
    pipe = pv.GPipe(mlp(stages), [1] * stages, devices="cpu", chunks=chunks, checkpoint="never")
    x, _ = mlp_batch(rows=2 * chunks)
    with pv.record() as trace:
        pipe.step(x, x.argmax(1), cross_entropy, schedule)
    return trace


def stage_times(delays: Sequence[float], balance: Sequence[int]) -> list[float]:
    """The sum of the layers' delays in each stage."""
    return [sum(delays[start:end]) for start, end in pairwise(accumulate(balance, initial=0))]


def plain_step(model: nn.Module, x: Any, y: Any, loss_fn: Loss) -> tuple[Tensor, dict[str, Tensor]]:
    """The whole batch's loss and gradients. The model's `.grad` is left alone."""
    weights = dict(model.named_parameters())
    loss = loss_fn(model(x), y)
    gradients = torch.autograd.grad(loss, list(weights.values()))
    return loss.detach(), dict(zip(weights, gradients, strict=True))


def expect_close(what: str, got: Any, expected: Tensor) -> None:
    """Raise a Mistake that shows both values, unless they agree up to rounding."""
    if not isinstance(got, Tensor):
        raise Mistake(f"{what} is `{got!r:.60}`, but should be {_first_values(expected)}.")
    if got.shape != expected.shape:
        raise Mistake(
            f"{what} has shape {list(got.shape)}, but should have {list(expected.shape)}."
        )
    got = got.to(expected)
    if not torch.allclose(got, expected, rtol=1e-4, atol=1e-6):
        worst = int((got - expected).abs().argmax())
        shown = [_first_values(each.flatten()[worst:]) for each in (got, expected)]
        raise Mistake(f"{what} is {shown[0]}, but should be {shown[1]}.")


def with_commas(values: Iterable[Any]) -> str:
    """Values with commas between them."""
    return ", ".join(map(str, values))


def _first_values(tensor: Tensor) -> str:
    text = with_commas(f"{value:.5g}" for value in tensor.flatten()[:3].tolist())
    if tensor.numel() == 1:
        return text
    return f"[{text}, …]" if tensor.numel() > 3 else f"[{text}]"
