"""`run` on a pipe, in place of a Sequential and a balance."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

import pipeviz as pv
from pipeviz.distributed.job import make_job
from pipeviz.trace.consistency import check_run
from pipeviz.workshop import models
from tests.distributed.helpers import as_if_in_a_notebook, batch, mlp, on_one_pair, plain
from tests.models.helpers import Net, cut
from tests.models.hugging_face import MODELS, text_batch

as_if_in_a_notebook(__name__)


class Glued(nn.Module):
    """Its own forward reads a weight, ties another, and keeps a tensor for the end."""

    def __init__(self):
        super().__init__()
        self.blocks, self.token = mlp(4), nn.Parameter(torch.rand(6, dtype=torch.double))
        self.calls = 0

    def forward(self, x, scale):
        self.calls += 1
        x = first = self.blocks[0](x + self.token)
        for block in self.blocks[1:]:
            x = block(x)
        return x @ self.blocks[0][0].weight * self.token + first * scale


def glued():
    x, y = batch()
    return Glued(), {"x": x, "scale": 2}, y, mse_loss


def unet():
    x, y = models.unet_batch(8)
    return models.UNet().double(), {"x": x.double()}, y.double(), mse_loss


def language_model(name):
    """One micro-batch has no padding, and one has nothing to predict."""
    return MODELS[name](), text_batch([6, 6, 1, 1, 3, 5, 6, 2]), None, lambda out, _: out.loss


MAKERS = {"glue": glued, "unet": unet} | {
    name: partial(language_model, name) for name in ("gpt2", "t5")
}
STAGES = {"1f1b": 2, "zb_v": 4}


@pytest.fixture(scope="module")
def results():
    torch.manual_seed(0)
    jobs, expected = {}, {}
    for name, make in MAKERS.items():
        model, x, target, loss_fn = make()
        for schedule, stages in STAGES.items():
            pipe = pv.pipeline(model, x, stages, devices="cpu", chunks=4)
            jobs[name, schedule] = make_job(pipe, x, target, loss_fn, schedule=schedule)
        expected[name] = plain(model, x, target, loss_fn, spread=True)
    shares = on_one_pair({key: job.work for key, job in jobs.items()})
    return {key: (job.result(shares[key]), expected[key[0]]) for key, job in jobs.items()}


@pytest.mark.parametrize("schedule", STAGES)
@pytest.mark.parametrize("name", MAKERS)
def test_any_model_gets_its_own_gradients_under_its_own_names(results, name, schedule):
    (trace, loss, gradients), expected = results[name, schedule]
    torch.testing.assert_close((loss, gradients), expected)
    check_run(trace.run)
    assert (len(trace.run.stages), trace.run.microbatches) == (STAGES[schedule], 4)


def test_the_trace_has_the_models_names_and_glue(results):
    stages = results["glue", "zb_v"][0].trace.run.stages
    assert [layer.name for stage in stages for layer in stage.layers][-1].startswith("blocks.3")
    assert "self.token" in stages[0].glue[0].source


@pytest.fixture
def in_this_process(one_rank, monkeypatch):
    monkeypatch.setattr("pipeviz.distributed.job.on_processes", lambda work, *_, **__: [work()])
    return pv.Schedule(["0F0 1F0 1B0 0B0 0F1 1F1 1B1 0B1"])


def test_a_gpipe_brings_its_balance_and_chunks(in_this_process):
    model, data = mlp(), (*batch(), mse_loss)
    expected, pipe = plain(model, *data), pv.GPipe(model, [1, 3], devices="cpu", chunks=8)
    assert make_job(pipe, *data).schedule == pv.Schedule.named("1f1b", 2, 8)
    trace, *result = pv.distributed.run(pipe, *data, schedule=in_this_process)
    torch.testing.assert_close(result, expected)
    assert [len(stage.layers) for stage in trace.run.stages] == [1, 3]


def test_the_models_own_forward_leaves_no_mark(in_this_process):
    model, x, y, loss_fn = glued()
    pipe = pv.pipeline(model, x, 2, devices="cpu")
    pv.distributed.run(pipe, x, y, loss_fn, schedule=in_this_process)
    assert model.calls == 0


def test_a_models_summed_loss_is_not_taken_for_a_mean(in_this_process):
    model, (x, _) = Net(lambda self, x: self.c(self.b(self.a(x))).sum()), batch(width=4)
    step = partial(pv.distributed.run, cut(model, x, cut=["b"]), x, None, lambda loss, _: loss)
    with pytest.raises(ValueError, match="Pass reduction='sum'"):
        step(schedule=in_this_process)
    torch.testing.assert_close(step(schedule=in_this_process, reduction="sum").loss, model(x))


def test_a_pipe_with_hooks_of_its_own_is_refused():
    pipe = pv.GPipe(mlp(), [2, 2], devices="cpu")
    pipe.register_forward_hook(lambda *_: 0)
    with pytest.raises(TypeError, match="hooks"):
        make_job(pipe, *batch(), mse_loss)


def test_a_watched_model_must_be_on_the_ranks_devices(monkeypatch):
    model, x, y, loss_fn = glued()
    pipe = pv.pipeline(model, x, 2, devices="cpu")
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert make_job(pipe, x, y, loss_fn).device == "cpu"
    with pytest.raises(ValueError, match=r"pass devices=\['cuda:0', 'cuda:1'\]"):
        make_job(pipe, x, y, loss_fn, device="cuda")
