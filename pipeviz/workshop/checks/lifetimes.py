"""Lesson 06: changing a tensor that a recompute will read, and freeing one that backward won't."""

from collections.abc import Callable, Iterable
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from pipeviz.workshop.checks.running import expect_close
from pipeviz.workshop.checks.verdict import Mistake, StillOpen, Verdict, exercise, returned

Step = Callable[[Tensor], Tensor]
Layer = Callable[[Tensor, Tensor], Tensor]
Checkpoint = Callable[[Layer, Tensor, Tensor], Tensor]

_IN_PLACE_LAYERS: dict[str, Layer] = {
    "foo * bar.add_(1)": lambda foo, bar: foo * bar.add_(1),
    "foo * foo * bar.mul_(5)": lambda foo, bar: foo * foo * bar.mul_(5),
    "foo * bar": lambda foo, bar: foo * bar,
}


@exercise(
    "The layer runs once in forward and once in backward. `ctx.inputs` holds the tensor `bar` "
    "itself, not the value that it had."
)
def values_of_bar(checkpoint: Checkpoint, values: Iterable[float]) -> Verdict:
    """`values` must be what `bar` is at the multiplication, each time `checkpoint` runs it."""
    seen = []

    def layer(foo: Tensor, bar: Tensor) -> Tensor:
        seen.append(bar.add_(1).item())
        return foo * bar

    checkpoint(layer, *_foo_and_bar(1, 1)).backward()
    if not isinstance(values, Iterable) or len(answers := list(values)) != len(seen):
        raise Mistake(f"The layer runs {len(seen)} times: give a list with a number for each.")
    for run, (answer, value) in enumerate(zip(answers, seen, strict=True), start=1):
        if answer != value:
            raise Mistake(
                f"In run {run}, `bar` is not {answer!r} at the multiplication: it comes in as "
                f"{value - 1:g}."
            )
    return Verdict(
        "right",
        f"The recompute starts from the `bar` that the forward left behind, and multiplies by "
        f"{seen[-1]:g}. That is the gradient of a function that the forward never computed.",
    )


@exercise(
    "Whatever you hand to `naive` is kept, and changed by the first run. So copy `bar` inside the "
    "function that `naive` runs, where it is copied anew each time."
)
def mended_checkpoint(checkpoint: Checkpoint) -> Verdict:
    """`checkpoint(layer, foo, bar)` must recompute, and give the plain value and gradient."""
    for (foo, bar), (formula, layer) in product([(1, 1), (2, 3)], _IN_PLACE_LAYERS.items()):
        case = f"With `foo` = {foo}, `bar` = {bar} and a layer that returns `{formula}`"
        _compare_with_plain(checkpoint, layer, *_foo_and_bar(foo, bar), case)
    return Verdict(
        "right", "Every run starts from the same `bar`, so values and gradients are the plain ones."
    )


def _compare_with_plain(
    checkpoint: Checkpoint, layer: Layer, foo: Tensor, bar: Tensor, case: str
) -> None:
    runs = 0

    def counting(foo: Tensor, bar: Tensor) -> Tensor:
        nonlocal runs
        runs += 1
        return layer(foo, bar)

    expected = layer(foo, bar.clone())
    (gradient,) = torch.autograd.grad(expected, foo)
    output = returned(checkpoint(counting, foo, bar))
    expect_close(f"{case}, the output", output, expected)
    runs_in_forward = runs
    output.backward()
    expect_close(f"{case}, the gradient of `foo`", foo.grad, gradient)
    if runs == runs_in_forward:
        raise Mistake("The layer did not run again in backward, so this is no checkpoint.")


def _foo_and_bar(foo: float, bar: float) -> tuple[Tensor, Tensor]:
    return torch.tensor(float(foo), requires_grad=True), torch.tensor(float(bar))


@exercise(
    "Three steps: use the output's values while it has them, then `pv.release` it, then run "
    "backward."
)
def early_release(finish: Callable[[Tensor, Step], Any]) -> Verdict:
    """`finish(output, loss_fn)` must run backward, with the output's memory freed before it."""
    if not _is_freed_in_time(finish, "(x * 2).sum()", lambda x: x * 2, Tensor.sum):
        raise Mistake(
            "The gradient is right, but the output's memory was still in use when backward began. "
            "The caller holds the tensor too, so `del` frees nothing."
        )
    # Here the stage and the loss both save the output, and backward must still find it.
    _is_freed_in_time(finish, "x.tanh().norm()", torch.tanh, Tensor.norm)
    return Verdict(
        "right", "The output was freed before backward, and what autograd had saved stayed valid."
    )


def _is_freed_in_time(finish: Callable[..., Any], formula: str, stage: Step, loss: Step) -> bool:
    x = torch.randn(1000, requires_grad=True)
    (gradient,) = torch.autograd.grad(loss(stage(x)), x)
    output = stage(x)
    memory, freed, losses = StorageWeakRef(output.untyped_storage()), [], []

    def loss_fn(values: Tensor) -> Tensor:
        if not values.numel():
            raise Mistake("The output was already empty when the loss needed its values.")
        losses.append(loss(values))
        losses[-1].register_hook(lambda _: freed.append(memory.expired()))
        return losses[-1]

    try:
        finish(output, loss_fn)
    except RuntimeError as error:
        raise Mistake(f"For the loss `{formula}`, this raised: {error}") from None
    if not losses and output.numel():
        raise StillOpen(
            "Your function does not call `loss_fn` yet. Write it, and run the cell again."
        )
    expect_close(f"For the loss `{formula}`, the gradient of `x`", x.grad, gradient)
    return all(freed)
