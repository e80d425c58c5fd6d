"""A bubble's first cause, and the bubbles of a run that failed."""

import pytest
import torch
from torch import nn

import pipeviz as pv
from pipeviz.schedules.actions import Action
from pipeviz.trace.analysis import links_of
from pipeviz.trace.run import Failure
from tests.trace.helpers import gap_words, measured


def first_causes(trace, axis="clock"):
    gaps = trace.summary(axis).gaps
    links = links_of(trace.run, trace.tasks(axis), gaps)

    def first(link):
        return (
            link.cause and link.cause.action if link.earlier is None else first(links[link.earlier])
        )

    return [(gap, first(link)) for gap, link in zip(gaps, links, strict=True)]


@pytest.mark.parametrize("slow", range(4))
def test_once_the_pipeline_is_full_every_wait_leads_to_the_slow_stage(slow):
    costs = pv.Costs(forward=[10 if stage == slow else 1 for stage in range(4)])
    causes = first_causes(pv.simulate(pv.Schedule.named("1f1b", 4, 16), costs))
    steady = [to for gap, to in causes if gap.next and 6 < gap.next.action.microbatch < 12]
    assert steady and {action.stage for action in steady} == {slow}
    assert {str(to) for gap, to in causes if not gap.start} == {"0F0"}


def test_overhead_has_no_task_for_a_cause():
    trace = measured(("0F0", 0, 1), ("0B0", 2, 3))
    assert [cause for _, cause in first_causes(trace, "measured")] == [None]


class FailsInBackward(nn.Module):
    def forward(self, x):
        hidden = 2 * x
        hidden.register_hook(lambda gradient: 1 / 0)
        return hidden + 1


def failing(schedule):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), FailsInBackward())
    pipe = pv.GPipe(model, [1, 1, 1], devices="cpu", chunks=3, checkpoint="never", parallel=False)
    x = torch.ones(3, 2)
    with pytest.raises(ZeroDivisionError), pv.record() as trace:
        pipe.step(x, x, nn.MSELoss(), schedule) if schedule else pipe(x).sum().backward()
    return trace


@pytest.mark.parametrize(("schedule", "task"), [(None, "B2"), ("gpipe", "B2"), ("zb_h1", "I0")])
def test_an_early_bubble_of_a_failed_run_says_what_it_waited_for(schedule, task):
    trace = failing(schedule)
    assert str(trace.failure.action) == f"2{task}"
    assert gap_words(trace)[0] == [
        "Stage 0 waits for a gradient",
        f"Its next task, {task} on stage 0, needs the gradient from {task} on stage 1. "
        f"It never comes, because {task} on stage 2 fails.",
    ]
    ends = {cause for gap, cause in first_causes(trace) if not gap.next}
    assert ends == {trace.failure.action}


def test_a_later_stage_waits_for_the_input_of_a_forward_that_fails():
    failure = Failure("ValueError", Action(0, "F", 1))
    tasks = ("0F0", 0, 1), ("1F0", 1, 2), ("0F1", 1, 5)
    trace = measured(*tasks, source="autograd", failure=failure)
    assert gap_words(trace, "measured")[1] == [
        "Stage 1 waits for its input",
        "Its next task, F1 on stage 1, needs the output of F1 on stage 0. "
        "It never comes, because that task fails.",
    ]
    nowhere = measured(*tasks, source="autograd", failure=Failure("KeyboardInterrupt"))
    assert gap_words(nowhere, "measured")[1][0] == "Stage 1 waits for its turn"


def test_under_rows_of_one_s_own_the_order_is_not_claimed():
    rows = pv.Schedule([[f"{j}{kind}{i}" for kind in "FB" for i in (1, 0, 2)] for j in range(3)])
    assert gap_words(failing(rows))[0][1].startswith("One of its remaining tasks, B0 on stage 0")
