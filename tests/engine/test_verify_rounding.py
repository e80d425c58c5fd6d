"""`verify` tells a faint difference from rounding, also where rounding is not faint."""

import copy

import pytest
import torch
from torch import nn

import pipeviz as pv
from tests.engine.helpers import Fn, linear, mlp, pipeline, rows
from tests.engine.test_verify_state import With, around, wrong


def test_small_rows_of_a_large_gradient():
    model = nn.Sequential(nn.Embedding(16, 4), nn.Linear(4, 4))

    def loss_fn(output, target):
        return (output - target).square().sum() + 1e-6 * model[0].weight.square().sum()

    report = pv.verify(pipeline(model), torch.arange(8), torch.randn(8, 4), loss_fn)
    assert wrong(report) == [("gradient", "0.weight")]


@pytest.mark.parametrize("seed", [0, 1, 42])
def test_a_power_iteration_that_has_converged(seed):
    torch.manual_seed(seed)
    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
    for _ in range(500):
        layer(torch.ones(4))
    assert "once per micro-batch" in around(layer, dtype=torch.float32).reason


@pytest.mark.parametrize(("spread", "share"), [(0.02, 0.01), (0.001, 0.1), (1e-6, 0.01)])
def test_a_whole_batch_penalty_that_a_small_head_keeps_faint(spread, share):
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4, bias=False))
    nn.init.normal_(model[2].weight, std=spread)

    def loss_fn(output, target):
        balance = output.softmax(1).mean(0)
        return nn.functional.cross_entropy(output, target) + share * (balance * balance.log()).sum()

    report = pv.verify(pipeline(model), torch.randn(32, 16), torch.arange(32) % 4, loss_fn)
    assert [way.verdict for way in report.ways] == ["matches", "differs", "differs"]


def twins():
    first = linear()
    return With(lambda it, x: (it.first(x), it.second(x)), first=first, second=copy.deepcopy(first))


def gated():
    gate = nn.Parameter(torch.zeros(()))
    return With(lambda it, x: (x + it.gate.relu() * it.linear(x), x), gate=gate, linear=linear())


@pytest.mark.parametrize("make", [twins, gated])
def test_a_whole_batch_penalty_on_two_branches_that_start_alike(make):
    def loss_fn(output, target):
        apart = (output[0].mean(0) - output[1].mean(0)).square().sum()
        return (output[0] - target).square().mean() + 0.1 * apart

    pipe = pipeline(nn.Sequential(linear(), make()).float())
    report = pv.verify(pipe, rows().float(), rows().float(), loss_fn)
    assert [way.verdict for way in report.ways] == ["matches", "differs", "differs"]


@pytest.mark.parametrize(("extra", "is_right"), [(0, True), (1, False)])
def test_an_input_that_rounding_puts_on_either_side_of_a_kink(extra, is_right):
    model = nn.Sequential(nn.Linear(4, 64), nn.Identity(), nn.ReLU(), nn.Linear(64, 4))
    x, y, corner = torch.randn(64, 4), torch.randn(64, 4), torch.zeros(64)
    x[0], corner[0] = 0, model[0].bias[0].item()  # so one input of the ReLU is exactly zero

    def as_another_kernel(x):
        if len(x) == 64:
            return x - corner
        return x - corner + 1e-8 + extra * (x - x.detach())

    model[1] = Fn(as_another_kernel)
    report = pv.verify(pipeline(model, checkpoint="never"), x, y, nn.MSELoss())
    assert report.ok == is_right
    assert any("kink" in note for note in report.notes) == is_right


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("seed", range(3))
def test_a_loss_whose_rows_cancel_whatever_the_weights(reduction, seed):
    def loss_fn(output, advantages):
        chosen = output.log_softmax(1)[:, 0]
        return getattr(torch, reduction)((chosen - chosen.detach()).exp() * advantages)

    torch.manual_seed(seed)
    rewards = torch.randn(16)
    report = pv.verify(
        pipeline(mlp().float()), torch.randn(16, 4), rewards - rewards.mean(), loss_fn
    )
    assert [way.verdict for way in report.ways] == ["matches"] * 3
    assert ("reduction='sum'" in report.ways[1].name) == (reduction == "sum")


@pytest.mark.parametrize(
    ("layer", "is_right"), [(torch.tanh, True), (lambda x: x - x.mean(), False)]
)
def test_a_loss_that_takes_a_derivative_by_the_input_that_it_names(layer, is_right):
    x = rows(requires_grad=True)

    def loss_fn(output, target):
        (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        return (slope - target).square().mean() + output.square().mean()

    report = pv.verify(pipeline(nn.Sequential(linear(), Fn(layer), linear())), x, rows(), loss_fn)
    assert report.ok == is_right and x.grad is None


@pytest.mark.parametrize("seed", range(3))
def test_kinks_in_half_precision(seed):
    torch.manual_seed(seed)
    layers = (nn.TransformerEncoderLayer(32, 4, 64, 0, batch_first=True) for _ in range(2))
    x, y = torch.randn(2, 8, 16, 32).bfloat16()
    assert pv.verify(pipeline(nn.Sequential(*layers).bfloat16()), x, y, nn.MSELoss())


def test_a_teacher_that_starts_as_a_copy_of_its_student():
    def forward(it, x):
        with torch.no_grad():
            it.teacher.weight.lerp_(it.student.weight, 0.01)
        return it.student(x)

    student = linear()
    pipe = pipeline(nn.Sequential(With(forward, student=student, teacher=copy.deepcopy(student))))
    pipe.checkpoint = "never"
    assert wrong(pv.verify(pipe, rows(), rows(), nn.MSELoss())) == [("weight", "0.teacher.weight")]
