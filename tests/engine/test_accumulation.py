"""The sums of the micro-batches' gradients: hooks, threads and half precision."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import pipeviz as pv
from tests.engine.helpers import (
    Fn,
    assert_same,
    backward_hook,
    each_way,
    gradients,
    linear,
    mlp,
    pipeline,
    rows,
    train,
)


@pytest.mark.parametrize("other", ["1f1b", None])
def test_a_hook_sees_each_threads_total_while_a_step_is_under_way(other):
    midway, done, calls, seen = threading.Event(), threading.Event(), [], []

    def pause():
        calls.append(1)
        if len(calls) == 2:
            midway.set()
            assert done.wait(60)

    shared, x, y = linear(), rows(), rows()
    plain = copy.deepcopy(shared)
    train(plain, x, y)
    shared.weight.register_hook(lambda gradient: seen.append(gradient) or 3 * gradient)
    paused = pipeline(nn.Sequential(shared, backward_hook(pause)), [2], checkpoint="never")
    with ThreadPoolExecutor() as pool:
        first = pool.submit(train, paused, x, y, "1f1b")
        assert midway.wait(60)
        train(pipeline(nn.Sequential(shared)), x, y, other)
        done.set()
        first.result()
    assert_same(seen, [plain.weight.grad] * 2)
    assert_same(shared.weight.grad, 6 * plain.weight.grad)


def test_a_hook_can_be_removed_after_a_step():
    model, seen = mlp(), []
    handle = model[0][0].weight.register_hook(seen.append)
    for _ in range(2):
        train(pipeline(model), rows(), rows(), "zb_h1")
        handle.remove()
    assert len(seen) == 1


@pytest.mark.parametrize("has_gradients", [False, True])
@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
@pytest.mark.parametrize("failing", range(4))
def test_a_hook_that_raises_changes_no_gradient(failing, register, has_gradients):
    model, before_pipe, x = mlp(), linear(), rows()
    everything = nn.Sequential(before_pipe, *model)
    if has_gradients:
        train(everything, x, x)
    before = gradients(everything)
    values = copy.deepcopy(before)
    getattr(next(everything[failing].parameters()), register)(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(pipeline(model), before_pipe(x), x, "1f1b")
    assert all(now is before[name] for name, now in gradients(everything).items())
    assert_same(gradients(everything), values)


@each_way
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_keeps_its_digits(dtype, way):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to(dtype)
    x = (torch.randn(200, 4) / 10 + 1).to(dtype)
    exact = copy.deepcopy(model).double()
    train(exact, x.double(), x.double())
    train(pipeline(model, chunks=100, checkpoint="never"), x, x, way)
    for name, expected in gradients(exact).items():
        error = (gradients(model)[name] - expected).norm() / expected.norm()
        assert error < torch.finfo(dtype).eps


def test_half_precision_through_two_passes():
    model, x = nn.Sequential(nn.Linear(1, 1)).bfloat16(), torch.ones(300, 1).bfloat16()
    loss = pipeline(model, chunks=300, checkpoint="never")(x).sum()
    for _ in range(2):
        assert torch.autograd.grad(loss, model[0].bias, retain_graph=True)[0] == 300


def test_half_precision_of_an_input_that_stays_whole():
    shift, x = torch.ones(1, dtype=torch.bfloat16, requires_grad=True), torch.ones(300, 1)
    pipe = pipeline(nn.Sequential(Fn(lambda pair: pair[0] + pair[1])), chunks=300)
    pipe.step((x, pv.NoChunk(shift)), None, lambda out, _: out.sum(), reduction="sum")
    assert shift.grad == 300


@pytest.mark.parametrize("way", ["1f1b", "zb_h1"])
def test_a_hook_on_the_finished_gradient_runs_once_behind_a_reentrant_checkpoint(way):
    model, x, y, seen = mlp(), rows(), rows(), []
    plain, inner = copy.deepcopy(model), model[1]
    model[1] = Fn(lambda x: checkpoint(inner, x, use_reentrant=True))
    model[1].inner = inner
    for weight in (inner[0].weight, plain[1][0].weight):
        weight.register_post_accumulate_grad_hook(lambda it: seen.append(it.grad.clone()))
    train(plain, x, y)
    train(pipeline(model), x, y, way)
    assert_same(seen[1:], seen[:1])


@each_way
def test_hooks_on_finished_gradients_fire_from_the_last_layer_to_the_first(way):
    def order(model, runner, way):
        fired = []
        for name, weight in model.named_parameters():
            weight.register_post_accumulate_grad_hook(lambda _, name=name: fired.append(name))
        train(runner, rows(), rows(), way)
        return [name.rpartition(".")[0] for name in fired]

    plain, model = mlp(4), mlp(4)
    assert order(model, pipeline(model, [2, 2]), way) == order(plain, plain, None)


@each_way
@pytest.mark.parametrize("is_watched", [False, True])
def test_a_hook_that_a_layer_adds_in_its_first_forward_is_there_once(way, is_watched):
    def halve(weight):
        weight.grad /= 2

    class Halving(nn.Linear):
        is_hooked = False

        def forward(self, x):
            if not self.is_hooked:
                self.is_hooked = True
                self.weight.register_post_accumulate_grad_hook(halve)
            return super().forward(x)

    plain, x, y = nn.Sequential(linear(), Halving(4, 4).double()), rows(), rows()
    model = copy.deepcopy(plain)
    pipe = pv.pipeline(model, x, 2, chunks=4, devices="cpu") if is_watched else pipeline(model)
    train(pipe, x, y, way), train(plain, x, y)
    assert_same(gradients(pipe), gradients(plain))
