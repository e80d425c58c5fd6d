"""Lesson 03: when micro-batches add up to the whole batch, and when they cannot."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

import pipeviz as pv
from pipeviz.workshop import models
from pipeviz.workshop.checks.running import Loss, expect_close, listed, plain_step
from pipeviz.workshop.checks.verdict import Mistake, Verdict, exercise, refuse_blanks, returned

# A micro-batch's part of the loss, from its output, its target and the whole batch's target.
Share = Callable[[Tensor, Tensor, Tensor], Tensor]


@exercise("A micro-batch's mean must count in proportion to its rows: `len(target)` out of all.")
def row_share(share: Share) -> Verdict:
    """The shares must add up to the whole batch's mean squared error, and so its gradients."""
    for rows, chunks in [(10, 4), (7, 2), (12, 3)]:
        _add_up(share, models.mlp(2), *models.mlp_batch(rows), mse_loss, chunks)
    return Verdict("right", "Loss and gradients are the whole batch's, however the rows divide.")


@exercise(
    "The whole batch's mean divides by its number of real tokens, not of rows. "
    "`(targets != -100).sum()` counts them."
)
def token_share(share: Share) -> Verdict:
    """The shares must add up to the whole batch's cross-entropy per token that is not padding."""

    def per_token(logits: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(logits.flatten(0, 1), targets.flatten())

    for rows, chunks in [(8, 4), (32, 3)]:
        _add_up(share, models.gpt(1), *models.gpt_batch(rows), per_token, chunks)
    return Verdict("right", "Loss and gradients are the whole batch's, wherever the padding falls.")


def _add_up(share: Share, model: nn.Module, x: Any, y: Tensor, loss_fn: Loss, chunks: int) -> None:
    expected, gradients = plain_step(model, x, y, loss_fn)
    targets = y.tensor_split(chunks)
    outputs = model(x).tensor_split(chunks)
    shares = [returned(share(*part, y)) for part in zip(outputs, targets, strict=True)]
    for each in shares:
        if not (isinstance(each, Tensor) and each.requires_grad):
            raise Mistake(
                "Your share has no gradient. It is a part of the loss, not a fraction: compute it "
                "from the micro-batch's output, with no `.item()` and no `.detach()`."
            )
        if each.ndim:
            raise Mistake(f"A share is one number, but yours has shape {list(each.shape)}.")
    total = torch.stack(shares).sum()
    case = f"With micro-batches of {listed(map(len, targets))} rows"
    expect_close(f"{case}, the sum of your shares", total, expected)
    total.backward()
    for name, weight in model.named_parameters():
        expect_close(f"{case}, the gradient of {name}", weight.grad, gradients[name])


@exercise(
    "Rows lie along dimension 0. Which layer's result for one row depends on the other rows? "
    "A reduction with no `dim=` runs over all dimensions."
)
def guilty_layer(model: nn.Sequential, x: Tensor, index: int) -> Verdict:
    """Layer `index` must be one that gives a micro-batch other values than the whole batch."""
    if str(index) not in map(str, range(len(model))):
        raise Mistake(f"Give a layer's index, from 0 to {len(model) - 1}, not `{index!r}`.")
    layer, inputs = model[int(index)], model[: int(index)](x)
    whole, split = layer(inputs), torch.cat([layer(part) for part in inputs.chunk(4)])
    name = f"Layer {index} ({type(layer).__name__})"
    if torch.allclose(whole, split, atol=1e-5):
        raise Mistake(f"{name} gives the same result for the batch as for its micro-batches.")
    error = (whole - split).abs().max().item()
    return Verdict("right", f"{name} mixes rows: in micro-batches it is off by up to {error:.2g}.")


@exercise(
    "Deferring changes only what is written to the buffers. Each micro-batch is still normalised "
    "by its own mean and variance, and that is what the later layers get."
)
def deferred_batch_norm(same: Mapping[str, bool]) -> Verdict:
    """`same` must say which values equal the plain model's, with `deferred_batch_norm=True`."""
    refuse_blanks(*same.values())
    pipe = pv.GPipe(models.resnet(1), [4, 4], devices="cpu", chunks=4, deferred_batch_norm=True)
    rows = {row.name: row for row in pv.verify(pipe, *models.resnet_batch(), cross_entropy).rows}
    evidence = {
        "first running_var": rows["1.running_var"],
        "last running_var": rows["3.body.4.running_var"],
        "output": rows["output"],
        "gradients": rows["0.weight"],
    }
    for question, row in evidence.items():
        if same.get(question) not in (True, False):
            raise Mistake(f'Give True or False for `"{question}"`.')
        if same[question] != row.ok:
            outcome = "matches the plain model's" if row.ok else "is still not the plain model's"
            raise Mistake(
                f'Think again about `"{question}"`: the {row.kind} `{row.name}` {outcome} '
                f"(largest error {row.error:.1e})."
            )
    return Verdict(
        "right",
        "Each BatchNorm gets exact statistics of the inputs that it saw. But it normalised them "
        "per micro-batch, so only the first one saw the plain model's inputs.",
    )
