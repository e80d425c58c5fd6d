"""Under `step`, a cross-entropy is the whole batch's, wherever the padding falls."""

import copy
import pickle
import threading
import time
from functools import partial
from itertools import count

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, nll_loss
from torch.utils.checkpoint import checkpoint

import pipeviz as pv
from pipeviz.engine.fidelity.loss.split_loss import SplitLoss
from tests.engine.helpers import (
    Fn,
    assert_same,
    each_mode,
    gradients,
    linear,
    mlp,
    pipeline,
    rows,
    train,
)

WEIGHTS = torch.tensor([9.0, 1, 0, 2], dtype=torch.float64)


def text(lengths=(0, 0, 0, 5, 1, 3, 2, 5, 4, 2)):
    """Ten rows of five tokens. In four micro-batches, the first is all padding."""
    torch.manual_seed(0)
    labels = torch.randint(4, (len(lengths), 5))
    padding = torch.arange(5) >= torch.tensor(lengths)[:, None]
    return torch.randn(len(lengths), 5, 4).double(), labels.masked_fill(padding, -100)


def tokens(out, y, **options):
    return cross_entropy(out.flatten(0, 1), y.flatten(), **options)


def sizes_written_out(out, y):
    batch, time, classes = out.shape
    return cross_entropy(out.view(batch * time, classes), y.view(batch * time))


def masked_in_place(out, y):
    labels = y.clone()
    labels[:, 1:][labels[:, 1:] == 2] = -100
    return tokens(out, labels)


def into_a_new_tensor(out, y):
    labels = torch.full((len(y), 5), -100)
    labels[:, :-1] = y[:, 1:]
    return tokens(out, labels)


def skipping_padding(out, y):
    def term(labels):
        return tokens(out, labels) if (labels >= 0).any() else out.sum() * 0

    return term(y.masked_fill(y != 1, -100)) + 2 * term(y)


def trimmed(out, y):
    longest = max(1, int((y >= 0).sum(1).max()))
    return tokens(out[:, :longest], y[:, :longest])


LOSSES = {
    "flattened": tokens,
    "classes second": lambda out, y: nn.CrossEntropyLoss(WEIGHTS)(out.transpose(1, 2), y),
    "shifted": lambda out, y: tokens(out[:, :-1], y[:, 1:].contiguous()),
    "smoothed": partial(tokens, label_smoothing=0.2, weight=WEIGHTS),
    "another index": lambda out, y: tokens(out, y.clamp(min=0), ignore_index=0),
    "nll": lambda out, y: nll_loss(out.log_softmax(-1).flatten(0, 1), y.flatten(), WEIGHTS),
    "selected": lambda out, y: cross_entropy(out[y >= 0], y[y >= 0]),
    "two counts": lambda out, y: tokens(out, y) + 0.3 * cross_entropy(out[:, 3], y[:, 3]),
    "a loop over time": lambda out, y: sum(cross_entropy(out[:, t], y[:, t]) for t in range(5)),
    "plus a mean": lambda out, y: tokens(out, y) + out.square().mean(),
    "time first": lambda out, y: tokens(out.transpose(0, 1), y.t()),
    "sizes written out": sizes_written_out,
    "rows written out": lambda out, y: tokens(out, y[: len(out), :]),
    "masked in place": masked_in_place,
    "skipping padding": skipping_padding,
}
REHEARSED = {
    "into a new tensor": into_a_new_tensor,
    "trimmed": trimmed,
    "through Python": lambda out, y: tokens(out, torch.tensor(y.tolist())),
    "chosen by the output": lambda out, y: tokens(out, y.masked_fill(out[..., 0] > 0.3, -100)),
}


def assert_steps_like_plain(model, x, y, loss_fn, schedule="1f1b", balance=None, **options):
    plain = copy.deepcopy(model)
    expected = train(plain, x, y, None, loss_fn)
    assert expected.isfinite()
    assert_same(pipeline(model, balance, **options).step(x, y, loss_fn, schedule), expected)
    assert_same(gradients(model), gradients(plain))


@pytest.mark.parametrize("chunks", [4, 10])
@pytest.mark.parametrize("name", LOSSES | REHEARSED)
def test_padded_text(name, chunks):
    assert_steps_like_plain(mlp(2), *text(), (LOSSES | REHEARSED)[name], chunks=chunks)


@pytest.mark.parametrize("name", LOSSES)
def test_labels_from_the_target_cost_no_extra_call(name):
    calls, model = [], mlp(2)
    model[0].register_forward_hook(lambda *_: calls.append("layer"))
    pipe = pipeline(model, checkpoint="never")
    pipe.step(*text(), lambda *args: calls.append("loss") or LOSSES[name](*args))
    assert sorted(calls) == ["layer"] * 4 + ["loss"] * 4


@pytest.mark.parametrize(
    "loss_fn",
    [nn.CrossEntropyLoss(), nn.NLLLoss(WEIGHTS), partial(cross_entropy, weight=WEIGHTS)],
)
@pytest.mark.parametrize("schedule", ["gpipe", "zb_h1", "interleaved", "zb_v"])
def test_torchs_own_losses_under_each_schedule(loss_fn, schedule):
    assert_steps_like_plain(mlp(4), rows(10), text()[1][:, 1], loss_fn, schedule)


class WithLabels(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = linear()

    def forward(self, pair):
        return self.linear(pair[0]).tanh(), pair[1]


@each_mode
@pytest.mark.parametrize("schedule", ["1f1b", "zb_h1", "zb_v"])
@pytest.mark.parametrize("name", ["shifted", "two counts", "plus a mean", "a loop over time"])
def test_labels_that_come_through_the_model(name, schedule, mode):
    model = nn.Sequential(*(WithLabels() for _ in range(4)))
    loss_fn = LOSSES[name]
    assert_steps_like_plain(
        model, text(), None, lambda out, _: loss_fn(*out), schedule, checkpoint=mode
    )


def test_a_rehearsal_draws_the_real_random_numbers_and_leaves_no_mark():
    def hide(pair):
        return pair[0], pair[1].masked_fill(torch.rand(pair[1].shape) < 0.5, -100)

    norm = nn.BatchNorm1d(5, dtype=torch.float64)
    model = nn.Sequential(Fn(hide), WithLabels(), Fn(lambda pair: (norm(pair[0]), pair[1])))
    model[2].norm = norm
    twin_state, x, results = copy.deepcopy(model.state_dict()), text(), []
    for stepping in (True, False):
        model.load_state_dict(twin_state)
        model.zero_grad()
        torch.manual_seed(1)
        with pv.record() as trace:
            way = "1f1b" if stepping else None
            loss = train(pipeline(model), x, None, way, lambda out, _: tokens(*out))
        assert sum(event.kind == "forward" for event in trace.events) == 12
        results.append([loss, gradients(model), copy.deepcopy(model.state_dict()), torch.rand(1)])
    assert_same(*results)


def row_by_row(out, y):
    return sum(cross_entropy(scores, row) for scores, row in zip(out, y, strict=True)) / len(y)


@pytest.mark.parametrize("loss", [tokens, row_by_row])
def test_a_metric_in_the_losss_closure_counts_each_row_once(loss):
    seen, total, sizes = 0, torch.zeros(()), []

    def with_metrics(output, _):
        nonlocal seen
        seen += len(output[1])
        total.add_(len(output[1]))
        sizes.append(len(output[1]))
        return loss(*output)

    x = text()
    pipeline(nn.Sequential(WithLabels(), nn.Identity())).step(x, None, with_metrics)
    assert seen == total == sum(sizes) == len(x[1])


@pytest.mark.parametrize("chunks", [3, 7])
def test_a_mean_within_each_row_stays_one(chunks):
    x, y = text((5, 1, 3, 2, 5, 4, 2))
    assert_steps_like_plain(mlp(2), x, y, row_by_row, chunks=chunks)
    model = nn.Sequential(WithLabels(), WithLabels())
    assert_steps_like_plain(model, (x, y), None, lambda out, _: row_by_row(*out), chunks=chunks)


def test_labels_in_a_list():
    def loss_fn(out, labels):
        return cross_entropy(out, torch.tensor(labels))

    assert_steps_like_plain(mlp(2), rows(10), text()[1][:, 1].tolist(), loss_fn)


def test_a_sum_that_the_caller_divides_is_left_alone():
    (x, y), model = text(), mlp(2)
    count = (y >= 0).sum()
    for loss_fn, reduction in [
        (lambda out, part: tokens(out, part, reduction="sum") / count, "sum"),
        (lambda out, part: tokens(out, part).nan_to_num() * (part >= 0).sum() / count, "sum"),
        (lambda out, part: tokens(out, part, reduction="sum") / count * 10 / len(out), "mean"),
    ]:
        assert_same(pipeline(model).step(x, y, loss_fn, reduction=reduction), tokens(model(x), y))


def test_a_batch_that_is_all_padding_has_the_plain_models_nan():
    assert pipeline(mlp(2)).step(*text((0,) * 4), tokens).isnan()


def test_float16_does_not_overflow():
    model = nn.Sequential(nn.Linear(4, 4), nn.Identity()).half()
    x, y = torch.randn(4, 40_000, 4).half(), torch.randint(4, (4, 40_000))
    y[0, :9] = -100
    loss = pipeline(model, chunks=2).step(x, y, tokens)
    torch.testing.assert_close(loss.float(), tokens(model(x).float(), y), rtol=2e-3, atol=0)


@each_mode
def test_a_cross_entropy_in_a_layer_is_right_or_refused(mode):
    model = nn.Sequential(WithLabels(), Fn(lambda pair: tokens(*pair)))
    with pytest.raises(ValueError, match="cross-entropy in a layer"):
        pipeline(model, checkpoint=mode).step(text(), None, lambda out, _: out)
    assert gradients(model) == dict.fromkeys(gradients(model))
    assert_steps_like_plain(model, text((3,) * 10), None, lambda out, _: out, checkpoint=mode)


@pytest.mark.parametrize("name", ["two counts", "skipping padding"])
def test_cross_entropies_in_a_layer_are_not_taken_for_one_per_row(name):
    model = nn.Sequential(WithLabels(), Fn(lambda pair: LOSSES[name](*pair)))
    with pytest.raises(ValueError, match="cross-entropy in a layer"):
        pipeline(model).step(text((0, 0, 5, 5, 5, 5, 5, 5)), None, lambda out, _: out)


def test_a_layer_may_take_a_mean_within_each_row():
    model = nn.Sequential(WithLabels(), Fn(lambda pair: row_by_row(*pair)))
    assert_steps_like_plain(model, text((5, 1, 3, 2, 5, 4, 2)), None, lambda out, _: out)


def test_a_compiled_loss():
    assert_steps_like_plain(mlp(2), *text(), torch.compile(tokens, backend="eager", fullgraph=True))


@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (lambda out, y: checkpoint(tokens, out, y, use_reentrant=True), "or a checkpoint"),
        (lambda out, y: tokens(out, y, weight=WEIGHTS + (y > 0).sum()), "other class weights"),
        (lambda out, y: tokens(out, y) if len(y) == 3 else out.mean(), "was foreseen"),
    ],
)
def test_what_cannot_be_foreseen_is_refused(loss_fn, message):
    model = mlp(2)
    with pytest.raises(ValueError, match=message):
        pipeline(model).step(*text(), loss_fn)
    assert gradients(model) == dict.fromkeys(gradients(model))


def test_labels_from_elsewhere_are_refused_if_they_count_unevenly():
    x, y = text()
    parts = iter(y.tensor_split(4))
    with pytest.raises(ValueError, match="do not come from step's target"):
        pipeline(mlp(2)).step(x, None, lambda out, _: tokens(out, next(parts)))


def test_another_process_can_take_the_shares():
    x, y = text()
    loss = pickle.loads(pickle.dumps(SplitLoss(tokens, "mean", y, [5, 5])))
    parts = x.requires_grad_().split(5)
    loss.share(0, parts[0])  # to learn the shapes
    assert_same(loss.share(0, parts[0]) + loss.share(1, parts[1]), tokens(x, y))


@pytest.mark.parametrize(
    "factor",
    [lambda y: (y >= 0).sum(), lambda y: int((y >= 0).sum()), lambda y: (y >= 0).sum().item()],
)
def test_a_cross_entropy_times_its_own_count_is_a_sum_over_rows(factor):
    def per_row(out, y):
        return factor(y) * tokens(out, y) / len(y) + 2 * tokens(out, y)

    (x, y), model = text(), mlp()
    plain = copy.deepcopy(model)
    assert_same(pipeline(model).step(x, y, per_row), train(plain, x, y, None, per_row))
    assert_same(gradients(model), gradients(plain))


@pytest.mark.parametrize("read", [torch.Tensor.item, torch.Tensor.tolist])
def test_a_logged_cross_entropy_is_the_micro_batchs_own(read):
    def logging(out, y):
        loss = tokens(out, y)
        sums.append(float(read(loss)) * int((y >= 0).sum()))
        return loss

    (x, y), model, sums = text(), mlp(), []
    assert_same(pipeline(model).step(x, y, logging), tokens(model(x), y).detach())
    assert sum(sums) == pytest.approx(tokens(model(x), y, reduction="sum").item())


@pytest.mark.parametrize(
    "scaled",
    [
        lambda loss, y: loss * ((y > -1000).double().mean() / 2),
        lambda loss, y: loss * (int((y > -1000).all()) * 0 + 1) * 0.5,
        lambda loss, y: loss - loss.detach() / 2,
    ],
)
def test_a_factor_that_is_not_the_count_keeps_the_batchs_mean(scaled):
    def loss_fn(out, y):
        return scaled(tokens(out, y), y)

    (x, y), model = text(), mlp()
    plain = copy.deepcopy(model)
    assert_same(pipeline(model).step(x, y, loss_fn), train(plain, x, y, None, loss_fn))
    assert_same(gradients(model), gradients(plain))


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.is_on = linear(), True

    def forward(self, x):
        time.sleep(0.002)  # time for a loss to switch it off
        return x + self.linear(x) if self.is_on else x


@each_mode
@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "zb_h1"])
def test_a_loss_that_runs_the_model_with_its_adapters_off(mode, schedule):
    model, x, y = nn.Sequential(*(Adapted() for _ in range(4))), rows(), rows()

    def switch(is_on):
        for layer in model:
            layer.is_on = is_on

    def loss_fn(output, target):
        switch(False)
        reference = model(target[0])
        switch(True)
        return (output - target[1]).square().mean() + (output - reference).square().mean()

    expected = torch.autograd.grad(loss_fn(model(x), (x, y)), list(model.parameters()))
    pipeline(model, checkpoint=mode).step(x, (x, y), loss_fn, schedule)
    assert_same(tuple(gradients(model).values()), expected)
    assert not any(layer._forward_pre_hooks for layer in model.modules())


def test_a_loss_that_only_reads_the_model_runs_beside_the_other_stages():
    forwards, losses, meeting = count(), count(), threading.Barrier(2, timeout=30)

    def first_layer(x):
        if next(forwards) == 3:  # under 1F1B, it begins after the second loss...
            meeting.wait()
        return x

    def loss_fn(output, target):
        if next(losses) == 2:  # ...and beside the third
            meeting.wait()
        return (output - target).square().mean() + model[1].weight.square().sum()

    model = nn.Sequential(Fn(first_layer), linear(), linear())
    pipeline(model, [2, 1], checkpoint="never").step(rows(), rows(), loss_fn)
    assert (next(forwards), next(losses)) == (4, 4)
