from dataclasses import replace
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import pipeviz as pv
from pipeviz.trace.axes import AXES
from pipeviz.trace.events import Event, EventKind
from pipeviz.trace.explanations import (
    TaskExplainer,
    explain_plumbing,
    explain_run,
    portal_status,
)
from pipeviz.trace.run import Run
from pipeviz.workshop.models import unet, unet_batch
from tests.schedules.helpers import legal_schedules
from tests.trace.helpers import gap_words, measured, task_words
from tests.views import recordings


def plumbing_words(trace, kind, phase, **where):
    def chosen(event):
        values = {"stage": event.stage, "microbatch": event.microbatch, **event.details}
        return (event.kind, event.phase) == (kind, phase) and where.items() <= values.items()

    (event,) = filter(chosen, trace.run.events)
    return ". ".join(sentence.text() for sentence in explain_plumbing(trace.run, event))


def simulated(name="1f1b", ranks=2, microbatches=2, **options):
    return pv.simulate(pv.Schedule.named(name, ranks=ranks, microbatches=microbatches), **options)


def test_skips_that_share_a_name_are_counted_both_ways():
    pipe = pv.GPipe(unet(channels=1), [2, 2, 2], devices="cpu")
    with pv.record() as trace:
        pipe(unet_batch(rows=1, size=8)[0]).sum().backward()
    said = task_words(trace)
    assert "It stashes 2 skips named “features” through portals." in said["0F0"][1]
    assert "It returns the gradient of “features” through a portal." in said["2B0"][1]
    assert "It gets the gradient of 2 skips named “features”" in said["0B0"][1]


@pytest.mark.parametrize("schedule", [None, "zb_h1"])
def test_a_stage_without_weights_is_not_said_to_train_any(schedule):
    model = nn.Sequential(recordings.layer(), nn.Tanh(), recordings.layer())
    said = task_words(recordings.record(model, 3, schedule))
    without = {name[0] for name, (_, reason, _) in said.items() if "no weights" in reason}
    assert without == {"1"}
    assert not any("weight gradients" in said[name][1] for name in said if name[0] == "1")


def test_a_checkpoint_under_a_policy_keeps_more_than_its_input():
    said = task_words(recordings.with_every_technique())
    assert all("what the policy chose" in said[name][1] for name in ("0F0", "0R0"))
    assert "policy" not in task_words(recordings.recorded())["0F0"][1]


def test_a_recompute_names_the_gradient_and_the_phony_edge():
    headline, reason, wait = task_words(recordings.recorded())["1R2"]
    assert headline == "Stage 1 recomputes micro-batch 2"
    assert "when the gradient arrives from stage 2 at clock 11." in reason
    assert "On the CPU, backward() really starts it only once the gradient exists" in reason
    assert wait == "B3 on stage 1, through the phony edge F2 → F3."


@pytest.mark.parametrize("options", [{"schedule": "gpipe"}, {"without": ("dependencies",)}])
def test_no_phony_edge_is_blamed_where_there_is_none(options):
    assert not any(
        "phony" in wait for *_, wait in task_words(recordings.recorded(**options)).values()
    )


def test_only_backward_on_the_cpu_is_said_to_delay_a_recompute():
    for trace in recordings.recorded(schedule="gpipe"), simulated("gpipe", checkpoint="always"):
        reason = task_words(trace)["0R0"][1]
        assert "The layers run again" in reason and "CPU" not in reason


def test_a_forward_says_what_it_keeps():
    words = task_words(recordings.recorded())
    assert "keeps only its input" in words["0F2"][1] and "stashes “enc1”" in words["0F2"][1]
    assert "keeps its activations until" in words["2F3"][1] and "pops “enc1”" in words["2F3"][1]
    assert "no backward task" in task_words(recordings.forward_only(grad=True))["1F1"][1]
    assert "No gradient comes back" in task_words(recordings.forward_only(grad=False))["1F1"][1]


def test_a_split_backward_says_which_half_others_wait_for():
    words = task_words(simulated("zb_h1"))
    assert "the gradient of the loss into the one that stage 0 needs" in words["1I0"][1]
    assert "little to do" in words["0I0"][1]
    assert "finishes what I1 put off" in words["0W1"][1]


def test_the_first_stage_hands_back_a_gradient_only_if_it_made_one():
    for size in 0, 64:
        trace = measured(("0F0", 0, 1), ("0B0", 1, 2, None, {"bytes": size}))
        assert ("goes on to the caller" in task_words(trace)["0B0"][1]) == bool(size)


def test_a_failure_is_told_at_its_task_and_in_the_gaps_after_it():
    trace = recordings.failed()
    headline, reason, _ = task_words(trace)["1F2"]
    assert headline == "Stage 1 fails in F2"
    assert reason.startswith("Layer 1 raised RuntimeError: out of <b>luck</b>.")
    assert explain_run(trace.run, trace.summary()).headline.text() == "The run failed"
    stopped = measured(("0F0", 0, 1), ("1F0", 1, 2), failure=trace.failure)
    assert "The run failed" in gap_words(stopped)[0][1]


def test_bubbles_of_fill_wait_and_drain():
    words = gap_words(recordings.recorded())
    assert words["2F0"] == [
        "Stage 2 waits for the pipeline to fill",
        "Its first task, F0, needs the output of F0 on stage 1, which ends at clock 2.",
    ]
    assert words["0B3"] == [
        "Stage 0 waits for a gradient",
        "Its next task, B3, needs the gradient from B3 on stage 1, which ends at clock 10.",
    ]
    assert "B0 on stage 0, ends at clock 21." in words[2][1]


def test_a_rank_with_several_stages_says_whose_task_is_next():
    headline, reason = gap_words(simulated("interleaved", 2, 2))["1F0"]
    assert headline.startswith("Rank 1 ") and "first task, F0 on stage 1, needs" in reason


def test_transfers_are_told_apart_from_work():
    reason = gap_words(simulated(costs=pv.Costs(transfer=0.5)))["1F0"][1]
    assert reason.endswith("ends at clock 1. The rest of the gap is the transfer.")


def test_measured_gaps_name_lockstep_threads_and_overhead():
    trace = measured(
        *[("0F0", 0, 1), ("0F1", 1, 2), ("1F0", 1, 4), ("0F2", 4, 5), ("1F1", 4, 5)],
        *[("1F2", 6, 7), ("1B2", 7, 8, "main"), ("0B2", 8, 9, "main"), ("1B1", 9, 10, "main")],
        source="autograd",
    )
    words = gap_words(trace, "measured")
    assert "lockstep" in words["0F2"][1] and "F0 on stage 1, ends at 4 s" in words["0F2"][1]
    assert "one thread, and B2 on stage 0 has it until 9 s" in words["1B1"][1]
    assert words["1F2"][0] == "Stage 1 loses time to overhead"


def test_the_whole_run_adds_up():
    trace = recordings.recorded()
    reason = explain_run(trace.run, trace.summary()).reason.text()
    assert "21 clocks. Over 3 ranks that makes 63 clocks, with 18 clocks idle" in reason
    assert "28.6%" in reason


def test_plumbing_names_its_neighbours_and_its_lives():
    trace, here = recordings.recorded(), {"stage": 1, "microbatch": 2, "purpose": "order"}
    assert "B2 before B1" in plumbing_words(trace, "join", "forward", **here)
    assert "came back from micro-batch 3" in plumbing_words(trace, "fork", "backward", **here)
    assert "with 1 life left" in plumbing_words(trace, "portal_blue", "forward", microbatch=0)
    assert "last life" in plumbing_words(trace, "portal_orange", "forward", microbatch=0)


def test_a_portal_holds_its_tensor_and_then_its_gradient():
    events = [event for event in recordings.handmade().events if event.kind.startswith("portal")]
    assert [portal_status(event)[0] for event in events] == ["1", "0", "∇", ""]
    assert portal_status(events[0])[1] == "holds float32 [2], with 1 life left"


@pytest.mark.parametrize("kind", get_args(EventKind))
@pytest.mark.parametrize("phase", ["forward", "recompute", "backward"])
def test_any_event_outside_a_pipeline_has_a_sentence_and_keeps_names_as_they_are(kind, phase):
    bare = Event(kind, phase, None, None, 0, 1)
    named = replace(bare, details={"skip": "{other}", "error": "KeyError: {0}"})
    for event in bare, named:
        headline, reason = (each.text() for each in explain_plumbing(Run("handmade"), event))
        assert headline and len(reason) > 30 and "None" not in headline + reason
    assert "KeyError: {0}" in reason and ("{other}" in headline) == kind.startswith("portal")


@pytest.mark.parametrize("axis", AXES)
@pytest.mark.parametrize("schedule", [None, "zb_h1"])
def test_everything_in_a_real_run_has_a_finished_sentence(schedule, axis):
    trace = recordings.recorded(schedule=schedule)
    plumbing = [explain_plumbing(trace.run, e) for e in trace.run.events if not e.action]
    words = [*task_words(trace, axis).values(), *gap_words(trace, axis).values()]
    for _, *sentences in words + [[each.text() for each in pair] for pair in plumbing]:
        assert all(
            each.endswith(".") and "{" not in each and "None" not in each for each in sentences
        )


@settings(max_examples=40)
@given(legal_schedules(), st.sampled_from(["never", "always"]))
def test_the_task_that_is_blamed_ends_just_as_the_waiting_one_starts(schedule, checkpoint):
    trace = pv.simulate(schedule, checkpoint=checkpoint)
    explainer = TaskExplainer(trace.run, "clock", trace.tasks(), trace.summary().gaps)
    for at, task in enumerate(trace.tasks()):
        blamed = explainer.wait(at).other
        assert task.start == (blamed.end if blamed else 0)
