"""Lesson 03: when micro-batches add up to the whole batch, and when they cannot."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

import pipeviz as pv
from pipeviz.workshop import models
from pipeviz.workshop.checks.running import Loss, expect_close, plain_step, with_commas
from pipeviz.workshop.checks.verdict import Mistake, Verdict, exercise, refuse_blanks, returned

# A micro-batch's part of the loss, from its output, its target and the whole batch's target.
Share = Callable[[Tensor, Tensor, Tensor], Tensor]


_UNWEIGHTED = "Each share is a whole mean, so together they count the batch several times."
_EQUAL = "You give each micro-batch the same weight, though they differ in size."
_SUMMED = "You add the losses up, but never divide: the batch's loss is a mean."


@exercise("A micro-batch's mean must count in proportion to its part of all the rows.")
def row_share(share: Share) -> Verdict:
    """The shares must add up to the whole batch's mean squared error, and so its gradients."""
    known_mistakes: dict[str, Share] = {
        _UNWEIGHTED: lambda out, y, _: mse_loss(out, y),
        _EQUAL: lambda out, y, _: mse_loss(out, y) / 4,
        _SUMMED: lambda out, y, _: mse_loss(out, y, reduction="sum"),
        "You divide by the rows, but `mse_loss` averages over the numbers in each row too.": (
            lambda out, y, whole: mse_loss(out, y, reduction="sum") / len(whole)
        ),
        "Your weight is upside down: a small micro-batch gets the largest.": (
            lambda out, y, whole: mse_loss(out, y) * len(whole) / len(y)
        ),
        "You weight each mean by its rows, but the weights must add up to 1.": (
            lambda out, y, _: mse_loss(out, y) * len(y)
        ),
        "You divide each mean by all the rows, as if its micro-batch had only one.": (
            lambda out, y, whole: mse_loss(out, y) / len(whole)
        ),
        "Your share only fits a batch of 10 rows. Take the size from `whole_target`.": (
            lambda out, y, _: mse_loss(out, y) * len(y) / 10
        ),
    }
    for rows, chunks in [(10, 4), (7, 2), (12, 3)]:
        _add_up(share, known_mistakes, models.mlp(2), *models.mlp_batch(rows), mse_loss, chunks)
    return Verdict("right", "Loss and gradients are the whole batch's, however the rows divide.")


@exercise(
    "The whole batch's mean divides by its number of real tokens, not of rows. "
    "`(targets != -100).sum()` counts them, and `cross_entropy` takes a `reduction=`."
)
def token_share(share: Share) -> Verdict:
    """The shares must add up to the whole batch's cross-entropy per token that is not padding."""

    def mean(logits: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(logits.flatten(0, 1), targets.flatten())

    def tokens(targets: Tensor) -> Tensor:
        return (targets != models.PADDING).sum()

    by_rows = "You weight by rows, but equal rows hold unequal numbers of real tokens."
    known_mistakes: dict[str, Share] = {
        _UNWEIGHTED: lambda out, y, _: mean(out, y),
        _SUMMED: lambda out, y, _: mean(out, y) * tokens(y),
        by_rows: lambda out, y, whole: mean(out, y) * len(y) / len(whole),
        f"{by_rows} Also, `targets` was flattened, and `whole_targets` was not.": (
            lambda out, y, whole: mean(out, y) * y.numel() / len(whole)
        ),
        "You divide by all the positions, but padding is no token.": (
            lambda out, y, whole: mean(out, y) * tokens(y) / whole.numel()
        ),
        "You divide by the batch's rows, and not by its real tokens.": (
            lambda out, y, whole: mean(out, y) * tokens(y) / len(whole)
        ),
        "You divide by the padding, and not by the real tokens.": (
            lambda out, y, whole: mean(out, y) * tokens(y) / (whole.numel() - tokens(whole))
        ),
        "You leave out token 0 too, but only -100 is padding.": (
            lambda out, y, whole: mean(out, y) * (y > 0).sum() / (whole > 0).sum()
        ),
    }
    for rows, chunks in [(8, 4), (32, 3)]:
        _add_up(share, known_mistakes, models.gpt(1), *models.gpt_batch(rows), mean, chunks)
    x, y = models.gpt_batch(8)
    y[-2:] = models.PADDING
    _add_up(share, {}, models.gpt(1), x, y, mean, chunks=4)
    return Verdict("right", "Loss and gradients are the whole batch's, wherever the padding falls.")


def _add_up(
    share: Share,
    known_mistakes: Mapping[str, Share],
    model: nn.Module,
    x: Any,
    y: Tensor,
    loss_fn: Loss,
    chunks: int,
) -> None:
    """Of `known_mistakes`, the one that gives the learner's sum names what went wrong."""
    expected, gradients = plain_step(model, x, y, loss_fn)
    parts = list(zip(model(x).tensor_split(chunks), y.tensor_split(chunks), strict=True))
    shares = [_checked(returned(share(*part, y)), part[1]) for part in parts]
    total = torch.stack(shares).sum()
    case = f"With micro-batches of {with_commas(len(target) for _, target in parts)} rows"
    try:
        expect_close(f"{case}, the sum of your shares", total, expected)
    except Mistake as mistake:
        for words, wrong_share in known_mistakes.items():
            wrong_total = sum(wrong_share(*part, y).item() for part in parts)
            if math.isclose(total.item(), wrong_total, rel_tol=1e-5):
                raise Mistake(f"{words} {mistake}") from None
        raise
    total.backward()
    for name, weight in model.named_parameters():
        expect_close(f"{case}, the gradient of {name}", weight.grad, gradients[name])


def _checked(share: Any, target: Tensor) -> Tensor:
    if (target == models.PADDING).all():
        share = torch.as_tensor(share)  # a plain 0 will do here
        if share.isnan().any():
            raise Mistake(
                "One micro-batch is all padding, and its share is NaN: a mean over no tokens is "
                "0 ÷ 0, and a weight of 0 does not mend that. Do without that mean."
            )
        return share.sum()
    if not (isinstance(share, Tensor) and share.requires_grad):
        raise Mistake(
            "Your share has no gradient. It is a part of the loss, not a fraction: compute it "
            "from the micro-batch's output, with no `.item()` and no `.detach()`."
        )
    if share.ndim:
        raise Mistake(f"A share is one number, but yours has shape {list(share.shape)}.")
    return share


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
        raise Mistake(
            f"{name} gives the same result for the batch as for its micro-batches. Whatever it "
            "sums or averages, it does within each row."
        )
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
    # For each question, the row that settles it, and what a wrong answer has overlooked.
    evidence = {
        "first running_var": (
            "1.running_var",
            "Has any layer before this one mixed rows? And over which rows does it collect?",
        ),
        "last running_var": (
            "3.body.4.running_var",
            "It collects over all the rows. But its inputs come from the BatchNorms before it.",
        ),
        "output": ("output", "Deferring is about the buffers. By what is each row normalised?"),
        "gradients": ("0.weight", "Gradients are those of the output that was really computed."),
    }
    for question, (name, overlooked) in evidence.items():
        if same.get(question) not in (True, False):
            raise Mistake(f'Give True or False for `"{question}"`.')
        if same[question] != rows[name].ok:
            raise Mistake(f'Think again about `"{question}"`. {overlooked}')
    return Verdict(
        "right",
        "Each BatchNorm gets exact statistics of the inputs that it saw. But it normalised them "
        "per micro-batch, so only the first one saw the plain model's inputs.",
    )
