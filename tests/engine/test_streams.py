"""The CUDA path without a GPU: on streams that log, every read follows its write."""

import copy

import pytest
import torch
from torch import nn

import pipeviz as pv
from tests.engine.fake_gpus import FakeGpus
from tests.engine.helpers import (
    Pop,
    Stash,
    assert_same,
    each_mode,
    each_way,
    gradients,
    linear,
    pipeline,
    rows,
    train,
)


def model_with_skips():
    twin, mask = pv.Namespace(), pv.Namespace()
    return nn.Sequential(
        linear(),
        Stash(lambda x: x > 0).isolate(mask),
        Stash(rest=lambda x: x).isolate(twin),
        linear(),
        nn.Tanh(),
        Pop(lambda x, skip: x * skip).isolate(mask),
        Pop().isolate(twin),
        linear(),
    )


def run_on_fake_gpus(monkeypatch, way=None, frozen=False, **options):
    plain, x, y = copy.deepcopy(model := model_with_skips()), rows(), rows()
    for each in (model, plain):
        each[0].requires_grad_(not frozen)
    pipe = pipeline(model, [3, 1, 2, 2], **options)
    with FakeGpus(pipe, monkeypatch) as gpus, pv.record() as trace:
        train(pipe, x, y, way)
    train(plain, x, y)
    assert_same(gradients(pipe), gradients(plain))
    return gpus, trace


@each_mode
@each_way
@pytest.mark.parametrize("options", [{}, {"frozen": True}, {"without": ["portals"]}], ids=str)
def test_every_read_follows_its_write(options, mode, way, monkeypatch):
    gpus, _ = run_on_fake_gpus(monkeypatch, way, checkpoint=mode, **options)
    assert gpus.faults == set()
    assert gpus.copies


def test_torch_func_crosses_devices(monkeypatch):
    model, x = nn.Sequential(linear(), nn.Tanh(), linear()), rows()
    pipe = pipeline(model, [2, 1])
    FakeGpus(pipe, monkeypatch)
    got = torch.func.grad(lambda x: pipe(x).sum())(x)
    assert_same(got, torch.func.grad(lambda x: model(x).sum())(x))


def test_each_task_copies_on_a_stream_of_its_own(monkeypatch):
    gpus, _ = run_on_fake_gpus(monkeypatch)
    used = {stream for pair in gpus.copies for stream in pair}
    assert len(used) == 4 * 4
    assert not used & set(gpus.defaults.values())


@pytest.mark.parametrize(
    ("removed", "fault"), [("wait", "reads before the write"), ("protect", "may be reused")]
)
def test_the_check_notices_a_missing_safeguard(removed, fault, monkeypatch):
    monkeypatch.setattr(f"pipeviz.engine.stream.{removed}", lambda *_: None)
    gpus, _ = run_on_fake_gpus(monkeypatch)
    assert any(fault in found for found in gpus.faults)


def test_times_are_read_after_the_pass(monkeypatch):
    gpus, trace = run_on_fake_gpus(monkeypatch)
    assert gpus.synchronisations == 0
    assert trace.summary().makespan == 24
    assert gpus.synchronisations == 4  # once per device
    assert all(task.end > task.start for task in trace.tasks("measured"))
