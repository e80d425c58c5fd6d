"""A GPU's times are true. The stand-in's layers take hours, so the host's delays do not count."""

from itertools import pairwise

import pytest
import torch
from torch import nn

import pipeviz as pv
from pipeviz.engine.recording import timer
from pipeviz.trace.consistency import check_run
from tests.devices import stand_in
from tests.devices.helpers import HOUR, placed
from tests.devices.stand_in import Busy
from tests.engine.helpers import Fn, Pop, Stash, each_way, linear, pipeline, rows, train

pytestmark = pytest.mark.stand_in

HOURS = {"F": 1, "R": 1, "B": 2, "I": 2, "W": 0}  # a Function does all its backward in I


def busy_stages(*hours, kernels=1):
    return nn.Sequential(*(nn.Sequential(linear(), Busy(h * HOUR, kernels)) for h in hours))


def recorded(pipe, way, x=None):
    x = rows() if x is None else x
    x, y = x.to(pipe.devices[0]), rows().to(pipe.devices[-1])
    if way is None:
        pipe(x)  # a first call may run the layers once more, to learn how to join the outputs
        for device in pipe.devices:
            torch.accelerator.synchronize(device)
    with pv.record() as trace:
        train(pipe, x, y, way)
    return trace


def assert_each_task_took_its_own_time(trace, hours):
    check_run(trace.run)
    took = {task.action: round(task.event.busy / HOUR, 2) for task in trace.tasks("measured")}
    expected = {action: hours[action.stage] * HOURS[action.kind] for action in took}
    for stage, kind, microbatch in took:
        if (stage, kind) == (0, "W"):  # its input needs no gradient, so W does everything
            expected |= {(0, "I", microbatch): 0, (0, "W", microbatch): 2 * hours[0]}
    assert took == expected


@each_way
@pytest.mark.parametrize("layout", ["000", "010", "011"])
def test_a_task_takes_neither_anothers_time_nor_its_waits(layout, way, gpus):
    model = busy_stages(1, 3, 2, kernels=4)
    trace = recorded(pipeline(model, devices=placed(layout, gpus)), way)
    assert_each_task_took_its_own_time(trace, [1, 3, 2])


@pytest.mark.parametrize("layout", ["0000", "0101", "0011"])
def test_ranks_with_two_stages(layout, gpus):
    pipe = pipeline(busy_stages(1, 3, 2, 1, kernels=4), devices=placed(layout, gpus))
    assert_each_task_took_its_own_time(recorded(pipe, "interleaved"), [1, 3, 2, 1])


@pytest.mark.parametrize("way", [None, "1f1b"])
@pytest.mark.parametrize("without", [(), "dependencies"])
def test_a_first_stage_that_takes_tokens_does_not_count_its_wait(without, way, gpus):
    first = nn.Sequential(nn.Embedding(5, 4, dtype=torch.float64), Busy(HOUR))
    pipe = pipeline(nn.Sequential(first, *busy_stages(3)), devices=gpus, without=without)
    assert_each_task_took_its_own_time(recorded(pipe, way, torch.arange(8) % 5), [1, 3])


@each_way
def test_a_skip_holds_nobody_up(way, gpus):
    first, second, third = busy_stages(1, 3, 2)
    model = nn.Sequential(first, Stash(), second, Pop(), third)
    trace = recorded(pipeline(model, [2, 1, 2], devices=placed("011", gpus)), way)
    assert_each_task_took_its_own_time(trace, [1, 3, 2])


@pytest.mark.parametrize(("way", "chunks"), [(None, 2), ("gpipe", 4), ("1f1b", 2), ("1f1b", 8)])
def test_the_bubble_is_the_textbooks(way, chunks, gpus):
    pipe = pipeline(busy_stages(1, 1), devices=gpus, chunks=chunks, checkpoint="never")
    summary = recorded(pipe, way).summary("measured")
    assert summary.makespan / HOUR == pytest.approx(3 * (chunks + 1), abs=0.01)
    assert summary.bubble_fraction == pytest.approx(1 / (chunks + 1), abs=0.001)


@pytest.mark.parametrize("mode", ["never", "always"])
@pytest.mark.parametrize("way", ["gpipe", "1f1b", "zb_h1"])
@pytest.mark.parametrize("hours", [(1, 3), (3, 1)])
def test_with_a_gpu_each_a_step_takes_what_its_projection_says(hours, way, mode, gpus):
    """The projection replays each task as early as it can run, so no GPU stalled another."""
    trace = recorded(pipeline(busy_stages(*hours), devices=gpus, checkpoint=mode), way)
    measured, projected = (trace.summary(axis).makespan for axis in ("measured", "projected"))
    assert measured / HOUR <= projected / HOUR + 0.01
    if mode == "never":  # else a recompute may even run early
        assert measured / HOUR == pytest.approx(projected / HOUR, abs=0.01)


@each_way
def test_on_one_gpu_tasks_follow_each_other(way, gpus):
    pipe = pipeline(busy_stages(1, 3, kernels=4), devices=gpus[0])
    tasks = sorted(recorded(pipe, way).tasks("measured"), key=lambda task: (task.start, task.end))
    assert all(first.end <= second.start for first, second in pairwise(tasks))
    assert tasks[-1].end / HOUR == pytest.approx((4 * 3 + 3) * (1 + 3), abs=0.01)


@each_way
@pytest.mark.parametrize("layout", ["000", "011", "010"])
def test_plumbing_stands_beside_its_task(layout, way, gpus):
    first, second, third = busy_stages(1, 3, 2)
    inner = Fn(lambda x: pv.checkpoint(torch.sin, x))
    model = nn.Sequential(first, Stash(), second, inner, Pop(), third)
    trace = recorded(pipeline(model, [2, 2, 2], devices=placed(layout, gpus)), way)
    tasks = [task.event for task in trace.tasks("measured")]
    for event in trace.events:
        is_forward = event.phase == "forward"
        own = [
            task
            for task in tasks
            if (task.phase == "forward") == is_forward
            and task.stage == (1 if event.stage is None else event.stage)
            and event.microbatch in (None, task.microbatch)
        ]
        gap = min(max(task.start - event.end, event.start - task.end) for task in own)
        # On a shared GPU, what follows a task in lockstep also follows the rest of its clock.
        assert gap < 0.01 * HOUR or (way is None and event.start > min(t.end for t in own))


def test_events_come_in_the_order_of_their_causes(gpus):
    trace = recorded(pipeline(busy_stages(1, 3), devices=gpus, checkpoint="never"), None)
    phases = [event.phase for event in trace.events]
    assert "forward" not in phases[phases.index("backward") :]
    made = [(e.stage, e.kind) for e in trace.events if (e.microbatch, e.phase) == (1, "forward")]
    assert [kind for stage, kind in made if stage == 1] == [
        "copy",
        "join",
        "wait",
        "forward",
        "fork",
    ]
    assert made.index((0, "forward")) < made.index((1, "copy"))


@pytest.mark.parametrize("pause", ["before the backward", "before the reading"])
def test_microseconds_survive_a_long_pause(pause, gpus):
    def short_work(x):  # behind a backlog, so that it is timed without the host's gaps
        stand_in.occupy(x.device, 123e-6)
        return x

    model = nn.Sequential(linear(), Busy(50e-6), Fn(short_work))
    pipe, x = pipeline(model, [3], devices=gpus[0], checkpoint="never"), rows().to(gpus[0])
    with pv.record() as trace:
        stand_in.occupy(x.device, HOUR)
        loss = pipe(x).sum()
        stand_in.let_pass(100 * HOUR if pause == "before the backward" else 0)
        stand_in.occupy(x.device, HOUR)
        loss.backward()
    stand_in.let_pass(100 * HOUR)
    microseconds = [round(1e6 * task.event.busy) for task in trace.tasks("measured")]
    assert microseconds == [173] * 4 + [100] * 4


@each_way
def test_recording_never_waits_for_the_gpu(way, gpus):
    pipe, x, y = pipeline(busy_stages(1, 1), devices=gpus), rows().to(gpus[0]), rows().to(gpus[1])
    train(pipe, x, y, way)
    began = timer.HOST.mark()
    with pv.record() as trace:
        train(pipe, x, y, way)
    assert timer.HOST.mark() - began < HOUR
    assert trace.summary("measured").makespan > HOUR
    assert timer.HOST.mark() - began > HOUR


def test_a_mark_tells_without_waiting_whether_the_gpu_has_reached_it(gpus):
    device = torch.device(gpus[1])
    clock, began = timer.clock_of(device), timer.HOST.mark()
    stand_in.occupy(device, HOUR)
    first = clock.mark()
    stand_in.occupy(device, HOUR)
    second = clock.mark()
    assert not timer.is_reached(first)
    stand_in.let_pass(1.5 * HOUR)
    assert timer.is_reached(first) and not timer.is_reached(second)
    assert (timer.seconds(first) - began) / HOUR == pytest.approx(1, abs=0.01)
