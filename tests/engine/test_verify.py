import copy
import os
import random
import signal
import sys
import threading
import time
from collections import OrderedDict
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

import pipeviz as pv
from tests.engine.helpers import (
    Fn,
    Pop,
    Stash,
    assert_same,
    each_mode,
    gradients,
    linear,
    mlp,
    pipeline,
    rows,
    skip_model,
    squared_error,
    train,
)


def verified(model, **options):
    return pv.verify(pipeline(model, **options), rows(), rows(), squared_error)


@each_mode
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_an_equal_model_passes(dtype, mode):
    pipe, x = pipeline(skip_model().to(dtype), [2, 2, 2], checkpoint=mode), rows().to(dtype)
    report = pv.verify(pipe, x.clone().requires_grad_(), x, squared_error)
    assert report
    assert [row.name for row in report.rows] == ["output", "loss", *gradients(pipe), "input"]
    assert "matches the plain model" in str(report)


def test_the_reported_error_is_the_real_one():
    model = nn.Sequential(linear(), Fn(lambda x: x - x.mean(0)))
    x, y = rows(), rows()
    report = pv.verify(pipeline(model), x, y, squared_error)
    expected = torch.cat([model(part) for part in x.chunk(4)]) - model(x)
    assert report.rows[0].error == pytest.approx(expected.abs().max().item())
    assert (report.ok, report.layer) == (False, "1")
    assert "depends on the other rows" in report.reason


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (
            lambda: nn.BatchNorm1d(4, dtype=torch.float64),
            "(BatchNorm1d) normalises each micro-batch",
        ),
        (nn.Dropout, "(Dropout) draws random numbers"),
    ],
)
def test_it_names_the_first_layer_responsible(layer, words):
    block = nn.Sequential(OrderedDict(harmless=nn.Dropout(0), culprit=layer()))
    model = nn.Sequential(OrderedDict(first=linear(), block=block, later=nn.Dropout()))
    report = verified(model)
    assert report.layer == "block.culprit"
    assert words in str(report)
    assert verified(model.eval()).ok


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_layer_is_named():
    scripted = torch.jit.script(nn.BatchNorm1d(4, dtype=torch.float64))
    assert verified(nn.Sequential(linear(), scripted, linear())).layer == "1"


def test_buffers_are_compared():
    model = nn.Sequential(nn.BatchNorm1d(4, dtype=torch.float64))
    for deferred in (False, True):
        report = verified(model, deferred_batch_norm=deferred)
        assert [row.ok for row in report.rows if row.kind == "buffer"] == [deferred] * 3


def test_a_layer_that_advances_state_is_named():
    report = verified(nn.Sequential(linear(), nn.utils.spectral_norm(linear())))
    assert report.layer == "1"
    assert "updates its buffers" in report.reason


def test_the_model_is_left_as_found():
    model = nn.Sequential(
        nn.ReLU(inplace=True), *mlp(), nn.BatchNorm1d(4, dtype=torch.float64), nn.Dropout()
    )
    pipe, x, y = pipeline(model, deferred_batch_norm=True), rows(), rows()
    train(pipe, x, y)
    before = copy.deepcopy([model.state_dict(), gradients(model), x, torch.get_rng_state()])
    with pv.record() as trace:
        pv.verify(pipe, x, y, squared_error)
    assert_same([model.state_dict(), gradients(model), x, torch.get_rng_state()], before)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert trace.events == ()


def test_the_table_keeps_names_as_text():
    html = verified(nn.Sequential(OrderedDict({"<b>": linear()})))._repr_html_()
    assert "&lt;b&gt;.weight" in html
    assert html.count("<tr>") == 5


# ---- Both ways of running


def verdicts(report):
    return [way.verdict for way in report.ways]


def test_a_loss_that_only_step_gets_wrong():
    def masked_mean(output, mask):
        return (output.square().sum(1) * mask).sum() / mask.sum()

    mask = torch.tensor([1.0, 0, 1, 1, 1, 1, 1, 1])
    report = pv.verify(pipeline(mlp()), rows(), mask, masked_mean)
    assert (report.ok, report.layer) == (False, None)
    assert verdicts(report) == ["matches", "differs", "differs"]
    assert "do not add up" in report.reason and "only under step('1f1b')" in report.reason


def test_a_difference_that_needs_i_and_w_apart():
    class Halving(nn.Linear):
        def forward(self, x):
            output = super().forward(x)
            output.grad_fn.register_hook(
                lambda given, _: tuple(g if g is None else g / 2 for g in given)
            )
            return output

    report = verified(nn.Sequential(linear(), Halving(4, 4).double()), checkpoint="never")
    assert verdicts(report) == ["matches", "matches", "differs"]
    assert report.layer == "1"


@pytest.mark.parametrize(
    ("loss_fn", "is_sum"),
    [
        (nn.MSELoss(reduction="sum"), True),
        (lambda output, target: (output - target).square().sum(), True),
        (nn.KLDivLoss(reduction="batchmean", log_target=True), False),
        (partial(functional.kl_div, reduction="batchmean", log_target=True), False),
    ],
)
def test_the_reduction_is_found_and_reported(loss_fn, is_sum):
    report = pv.verify(pipeline(mlp()), rows(10), rows(10), loss_fn)
    assert verdicts(report) == ["matches"] * 3
    assert ("reduction='sum'" in str(report)) == is_sum


def test_a_given_reduction_is_held_to():
    report = pv.verify(pipeline(mlp()), rows(), None, lambda out, _: out.sum(), reduction="mean")
    assert verdicts(report) == ["matches", "differs", "differs"]


def test_a_step_that_refuses_is_reported():
    pipe = pipeline(mlp())
    pipe.register_forward_hook(lambda *_: None)
    report = pv.verify(pipe, rows(), rows(), squared_error)
    assert report.ok and verdicts(report) == ["matches", "refuses", "refuses"]
    for text in (str(report), report._repr_html_()):
        assert "but step refuses" in text and "TypeError: this pipeline has hooks" in text


@pytest.mark.parametrize("loss_fn", [torch.sub, lambda *_: 1.0])
def test_a_loss_that_is_not_one_number(loss_fn):
    with pytest.raises(ValueError, match="a tensor of one number"):
        pv.verify(pipeline(mlp()), rows(), rows(), loss_fn)


def test_an_error_of_the_call_is_raised_and_says_how_step_did():
    pipe = pipeline(nn.Sequential(linear(), Fn(lambda x: (x, len(x)))))
    with pytest.raises(ValueError, match=r"(?s)joined.*step\('1f1b'\) matches"):
        pv.verify(pipe, rows(), None, lambda output, _: output[0].mean())


def test_state_that_spoils_only_the_second_iteration():
    class WarmUp(nn.Module):
        last_rows = 0

        def forward(self, x):
            scale, self.last_rows = 2 if self.last_rows == 8 else 1, len(x)
            return x * scale

    report = verified(nn.Sequential(linear(), WarmUp(), linear()))
    assert (report.ok, report.layer) == (False, "1")
    assert "state that its forward changes" in report.reason
    assert all("second iteration" in way.detail for way in report.ways)


def test_a_difference_behind_a_weight_that_starts_at_zero():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate = nn.Parameter(torch.zeros((), dtype=torch.float64))

        def forward(self, x):
            return x + self.gate * x + self.gate**2 * x.mean(0)

    assert verified(nn.Sequential(linear(), Gated())).layer == "1"


def test_a_model_that_cannot_run_twice_is_checked_once():
    class Once(nn.Linear):
        used = False

        def forward(self, x):
            assert not self.used
            self.used = True
            return super().forward(x)

    report = verified(nn.Sequential(Once(4, 4).double()), chunks=1)
    assert report.ok and "matches in the first iteration" in str(report)


def test_numbers_in_the_output_are_compared():
    pipe = pipeline(nn.Sequential(linear(), Fn(lambda x: (x, len(x) == 8))))
    report = pv.verify(pipe, rows(), rows(), lambda output, y: squared_error(output[0], y))
    assert [row.name for row in report.rows if not row.ok] == ["output[1]"]


# ---- Weights and gradients from elsewhere

OFFSET = nn.Parameter(torch.ones(4, dtype=torch.float64))


class Unlisted(nn.Module):
    def __init__(self):
        super().__init__()
        self.helpers = [linear()]

    def forward(self, x):
        return self.helpers[0](x)


def through_a_closure():
    scale = torch.ones(4, dtype=torch.float64, requires_grad=True)
    return Fn(lambda x: x * scale)


@pytest.mark.parametrize(
    ("layer", "name"),
    [
        (lambda: Fn(lambda x: x + OFFSET), "OFFSET"),
        (through_a_closure, "scale"),
        (Unlisted, "a tensor of shape"),
    ],
)
def test_a_weight_that_the_pipe_does_not_own_is_named(layer, name):
    report = verified(nn.Sequential(linear(), layer(), linear()))
    assert (report.ok, report.layer) == (False, "1")
    assert f"trains `{name}" in report.reason
    assert verdicts(report) == ["matches"] * 3
    assert OFFSET.grad is None


class Inject(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, penalty):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient.new_ones(())


class Tempered(nn.Module):
    def __init__(self, inject=False):
        super().__init__()
        self.temperature, self.inject = nn.Parameter(torch.tensor(2.0).double()), inject

    def forward(self, output, target):
        loss = squared_error(output / self.temperature, target)
        return Inject.apply(loss, self.temperature) if self.inject else loss


@pytest.mark.parametrize("inject", [False, True])
def test_the_losss_own_weights_are_compared(inject):
    loss_fn = Tempered(inject)
    report = pv.verify(pipeline(mlp()), rows(), rows(), loss_fn)
    assert {row.name: row.ok for row in report.rows}["loss_fn.temperature"] == report.ok != inject
    assert report.layer is None and loss_fn.temperature.grad is None


@pytest.mark.parametrize("at", range(1, 6))
def test_an_injected_gradient_is_blamed_on_its_layer(at):
    layers = [linear(), Stash(), linear(), Pop(), linear()]
    layers.insert(at, Fn(lambda x: Inject.apply(x, x.square().mean())))
    report = verified(nn.Sequential(*layers))
    assert (report.ok, report.layer) == (False, str(at))
    assert "another gradient" in report.reason


class Net(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.first, self.second, self.finish = linear(), linear(), finish
        self.token = nn.Parameter(torch.zeros(4, dtype=torch.float64), requires_grad=False)

    def forward(self, x):
        return self.second(self.finish(self, self.first(x)))


def test_a_conversion_is_held_to_the_model_that_it_came_from():
    def against(net, *layers):
        pipe = pipeline(nn.Sequential(OrderedDict(zip("abc", layers, strict=False))))
        if net.token is not None and len(layers) == 3:
            pipe.register_parameter("token", net.token)
        return pv.verify(pipe, rows(), rows(), squared_error, model=net)

    net = Net(lambda _, x: x.relu())
    assert against(net, net.first, nn.ReLU(), net.second).ok
    report = against(net, net.first, nn.Identity(), net.second)
    assert report.layer == "second" and "another input" in report.reason
    net = Net(lambda net, x: x + net.token)
    assert "lacks the model's token" in against(net, net.first, net.second).reason


def test_a_copy_of_the_model_is_matched_by_name():
    model = mlp()
    pipe = pipeline(copy.deepcopy(model))
    assert pv.verify(pipe, rows(), rows(), squared_error, model=model).ok
    assert not pv.verify(pipe, rows(), rows(), squared_error, model=mlp()).ok


# ---- No mark

CALLS = 0


class Vandal(nn.Linear):
    seen = []  # noqa: RUF012

    def __init__(self, outside):
        super().__init__(4, 4, dtype=torch.float64)
        self.register_buffer("count", torch.zeros(()))
        self.frozen = nn.Parameter(torch.zeros(300, 300), requires_grad=False)
        self.log, self.outside = {"sizes": []}, outside
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x):
        global CALLS
        CALLS += 1
        Vandal.seen.append(len(x))
        self.log["sizes"].append(torch.rand((), generator=self.generator) + random.random())
        self.count += 1
        self.weight.data.mul_(0.9)
        self.frozen.data = self.frozen.data + 1
        self.bias.grad = None
        with torch.enable_grad():
            self.outside().square().sum().backward()
        self.eval()
        return super().forward(x.mul_(2) + torch.rand_like(x))


@pytest.mark.parametrize("fails_at", [None, "plain", "piped"])
@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_no_mark_whatever_the_layers_and_the_loss_do(fails_at, error):
    hidden = iter([nn.Parameter(torch.ones(3))] * 1000)  # nothing can look into an iterator
    outside, steps, losses = next(hidden), [], []
    model = nn.Sequential(Vandal(hidden.__next__), linear())
    x, y = rows(requires_grad=True), rows()

    def loss_fn(output, target):
        losses.append(output)
        model[1].zero_grad()
        with torch.no_grad():
            outside.add_(1)
        if fails_at == "plain" or (fails_at and len(output) < 8):
            raise error
        return squared_error(output, target.add_(1))

    for weight in (*model[1].parameters(), model[0].bias, x):
        weight.grad = torch.ones_like(weight)
    model[1].weight.register_post_accumulate_grad_hook(steps.append)
    pending = (outside * outside).sum()

    def state():
        tensors = [*model.parameters(), *model.buffers(), outside, x, y]
        streams = torch.get_rng_state(), model[0].generator.get_state(), random.getstate()[1]
        objects = CALLS, len(Vandal.seen), len(model[0].log["sizes"]), model[0].training
        identities = [(id(each), id(each.grad), each.data_ptr()) for each in tensors]
        values = [(each.detach(), each.grad) for each in tensors]
        return copy.deepcopy([values, identities, streams, objects, len(steps), len(losses)])

    before = state()
    if fails_at == "plain" or (fails_at and error is KeyboardInterrupt):
        with pytest.raises(error):
            pv.verify(pipeline(model, parallel=False), x, y, loss_fn)
    else:
        assert not pv.verify(pipeline(model, checkpoint="never"), x, y, loss_fn)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    pending.backward()
    model[1].weight.sum().backward()
    assert outside.grad.tolist() == [2] * 3 and len(steps) == 1


@pytest.mark.skipif(sys.platform == "win32", reason="sends itself a signal")
def test_a_layer_that_an_interrupt_left_running_leaves_no_mark(interruptible):
    interrupted, finished = threading.Event(), threading.Event()

    class Late(nn.BatchNorm1d):
        def forward(self, x):
            if threading.current_thread() is threading.main_thread():
                return super().forward(x)
            os.kill(os.getpid(), signal.SIGINT)
            interrupted.wait()
            time.sleep(0.2)  # for the caller to get ahead, if it does not wait
            output = super().forward(x)
            finished.set()
            return output

    def interrupt(*_):
        interrupted.set()
        raise KeyboardInterrupt

    layer = Late(4, dtype=torch.float64)
    signal.signal(signal.SIGINT, interrupt)
    with pytest.raises(KeyboardInterrupt):
        verified(nn.Sequential(linear(), layer), checkpoint="never")
    assert finished.wait(60) and layer.num_batches_tracked == 0


def test_graphs_that_the_user_built_before_are_spared():
    encoder, logarithm = linear(), torch.zeros(4, dtype=torch.float64, requires_grad=True)
    x, y, scale = encoder(rows()).tanh(), encoder(rows()).tanh(), logarithm.exp()
    pipe = pipeline(nn.Sequential(linear(), Fn(lambda x: x * scale)))
    report = pv.verify(pipe, x, y, squared_error)
    assert verdicts(report) == ["matches"] * 3 and report.ok
    assert {"input", "target"} < {row.name for row in report.rows}
    assert encoder.weight.grad is None and logarithm.grad is None
    (x + y + scale).sum().backward()


# ---- Rounding


def test_rounding_is_that_of_the_coarsest_dtype():
    model = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 4))
    with torch.autocast("cpu", torch.bfloat16):
        assert pv.verify(pipeline(model), rows().float(), rows().float(), functional.mse_loss)


def test_tf32_is_off_during_the_runs_and_back_afterwards():
    def switches():
        cudnn = torch.backends.cudnn
        return cudnn.allow_tf32, cudnn.conv.fp32_precision, torch.get_float32_matmul_precision()

    def convolution(x):  # rounds as a GPU does, in a way that depends on the number of rows
        return x * (1 + 1e-4 * len(x) * (switches() != (False, "none", "highest")))

    torch.set_float32_matmul_precision("high")
    try:
        assert verified(nn.Sequential(linear(), Fn(convolution)))
        assert switches() == (True, "tf32", "high")
    finally:
        torch.set_float32_matmul_precision("highest")
