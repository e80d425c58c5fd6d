import copy
import re
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

import pipeviz as pv
from pipeviz.schedules.named import RECIPES
from tests.views.geometry import assert_tidy, words


def choose(playground, **values):
    for name, value in values.items():
        playground.controls[name].value = value
    return playground._picture.value


def test_each_control_reaches_the_simulation():
    playground = pv.playground()
    assert playground.trace.summary().makespan == 33
    picture = choose(playground, schedule="zb_h1", ranks=3, microbatches=5, checkpoint="always")
    assert "ZB-H1 · 3 stages × 5 micro-batches" in picture
    choose(playground, forward=2, backward_input=3, backward_weight=0.5, transfer=1)
    choose(playground, slow_stage=1, slowdown=4)
    costs = pv.Costs([2, 8, 2], [3, 12, 3], [0.5, 2, 0.5], transfer=1)
    expected = pv.simulate(pv.Schedule.named("zb_h1", 3, 5), costs, "always")
    assert playground.trace.events == expected.events


@pytest.mark.parametrize("name", RECIPES)
def test_every_schedule_does_the_same_work(name):
    playground = pv.playground(schedule=name)
    choose(playground, slow_stage=3)
    assert sum(task.end - task.start for task in playground.trace.tasks()) == 8 * 3 * (3 + 2)


def test_fewer_ranks_keep_the_slow_stage_only_if_it_is_still_there():
    playground = pv.playground()
    choose(playground, slow_stage=2, ranks=3)
    assert playground.controls["slow_stage"].value == 2
    choose(playground, ranks=2)
    assert playground.controls["slow_stage"].value is None


def test_a_size_that_one_schedule_forbids_moves_both_and_says_so():
    playground = pv.playground(microbatches=5)
    assert "Showing 8 micro-batches: DualPipeV needs" in choose(playground, beside="dualpipe_v")
    assert playground.trace.run.microbatches == 8


def test_the_largest_comparison_fits_the_column():
    playground = pv.playground(ranks=8, microbatches=32, schedule="zb_v")
    choose(playground, beside="interleaved")
    assert playground._drawing.width == 900
    assert_tidy(playground._drawing)


def test_a_pinned_setting_stays_while_the_controls_move():
    playground = pv.playground()
    playground._pin.click()
    picture = choose(playground, microbatches=4)
    assert all(text in picture for text in ("1F1B, pinned", "33 clocks", "21 clocks"))
    playground._pin.click()
    assert "33 clocks" not in playground._picture.value
    assert "pinned" not in choose(playground, beside=None)


@pytest.fixture
def pipe():
    torch.manual_seed(0)
    layers = [nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 4), nn.Tanh()]
    return pv.GPipe(nn.Sequential(*layers), [3, 2], devices="cpu", chunks=4)


def test_a_real_run_follows_the_setting_and_leaves_no_mark(pipe):
    x, y = torch.randn(16, 4, requires_grad=True), torch.randn(16, 4)
    state, random_state = copy.deepcopy(pipe.state_dict()), torch.get_rng_state()
    playground = pv.playground(pipe, x, y, nn.MSELoss(reduction="sum"))
    choose(playground, schedule="zb_v", checkpoint="never")
    playground._start.click()

    assert "balance=[2, 1, 1, 1]" in playground._result.value
    tasks = playground.measured.tasks("measured")
    rows = [[task.action for task in tasks if task.rank == rank] for rank in range(2)]
    assert pv.Schedule(rows) == pv.Schedule.named("zb_v", 2, 4)
    assert all(tensor.grad is None for tensor in (x, *pipe.parameters()))
    torch.testing.assert_close(pipe.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    choose(playground, ranks=3)
    assert playground._result.value == ""


def test_a_batch_alone_is_enough(pipe):
    playground = pv.playground(pipe, torch.randn(16, 4))
    playground._start.click()
    assert "balance=[3, 2]" in playground._result.value


def test_a_run_that_cannot_work_says_why_and_can_be_tried_again(pipe):
    playground = pv.playground(pipe, torch.randn(16, 4), ranks=6)
    playground._start.click()
    assert "needs 6 stages, but the model has only 5 layers" in playground._result.value
    choose(playground, ranks=2)
    playground._start.click()
    assert "One real step" in playground._result.value

    playground = pv.playground(pipe, torch.randn(16, 5))
    playground._start.click()
    assert "shapes cannot be multiplied" in playground._result.value
    assert not playground._start.disabled


def test_bad_arguments(pipe):
    with pytest.raises(TypeError, match="GPipe first"):
        pv.playground("zb_v")
    with pytest.raises(TypeError, match="loss_fn"):
        pv.playground(pipe)
    with pytest.raises(ValueError, match="unknown schedule"):
        pv.playground(schedule="fast")


def test_a_real_run_of_a_layer_that_keeps_its_output():
    layer, x = nn.Linear(4, 4), torch.randn(8, 4)
    layer.last_output = layer(x)
    playground = pv.playground(pv.GPipe(nn.Sequential(layer, nn.Linear(4, 4)), [1, 1]), x)
    playground._start.click()
    assert playground.measured.run.source == "step"


@pytest.mark.parametrize(
    "loss_fn",
    [
        nn.KLDivLoss(reduction="batchmean"),
        partial(functional.mse_loss, reduction="sum"),
        lambda output, target: (output - target).square().sum(),
    ],
)
def test_a_real_run_gives_the_plain_loss_whatever_its_reduction(loss_fn):
    model, x, y = (
        nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)),
        torch.rand(8, 4),
        torch.rand(8, 4),
    )
    playground = pv.playground(pv.GPipe(model, [1, 1], devices="cpu", chunks=4), x, y, loss_fn)
    playground._start.click()
    assert f"loss {loss_fn(model(x), y).item():.4g}." in playground._result.value


def test_a_weight_penalty_counts_and_leaves_no_gradient():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(8, 4)
    model[0].bias.grad = before = torch.ones(4)

    def loss_fn(output, target):
        return functional.mse_loss(output, target) + sum(
            w.square().sum() for w in model.parameters()
        )

    playground = pv.playground(pv.GPipe(model, [1, 1], devices="cpu", chunks=4), x, x, loss_fn)
    playground._start.click()
    assert f"loss {loss_fn(model(x), x).item():.4g}." in playground._result.value
    assert [weight.grad is None for weight in model.parameters()] == [True, False, True, True]
    assert model[0].bias.grad is before and before.tolist() == [1] * 4


def test_a_models_own_loss_in_a_dict_is_used_as_it_is():
    class Loss(nn.Module):
        def forward(self, x):
            return {"loss": x.square().mean()}

    model, x = nn.Sequential(nn.Linear(4, 4), Loss()), torch.randn(8, 4)
    playground = pv.playground(pv.GPipe(model, [1, 1], devices="cpu", chunks=4), x)
    playground._start.click()
    assert f"loss {model(x)['loss'].item():.4g}." in playground._result.value


def test_too_few_rows_for_the_setting():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    playground = pv.playground(pv.GPipe(model, [1, 1], devices="cpu", chunks=4), torch.randn(3, 4))
    playground._start.click()
    assert "the batch has only 3 rows" in playground._result.value


def test_a_pinned_setting_s_figures_never_move():
    playground = pv.playground(schedule="interleaved")
    assert "in flight, up to 5.5" in playground._picture.value
    playground._pin.click()
    for change in {}, {"schedule": "1f1b"}, {"ranks": 6}, {"microbatches": 3}, {"ranks": 8}:
        choose(playground, **change)
        row = re.search(r"pinned 28.5 clocks \S+ \S+ (\S+)", words(playground._drawing))
        assert row[1] == "5.5"


def test_the_saved_picture_follows_the_setting(monkeypatch):
    shown = []
    monkeypatch.setattr("IPython.display.display", shown.append)
    playground = pv.playground()
    playground._ipython_display_()
    choose(playground, schedule="zb_h1")
    assert shown[0].drawing.title.startswith("ZB-H1")
