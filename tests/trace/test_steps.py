"""Several steps: when the weights are updated, and which version each task uses."""

import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeviz as pv
from pipeviz.trace.memory import memory_curves
from tests.schedules.helpers import legal_schedules
from tests.trace.helpers import gap_words, task_words


def trained(name="1f1b", update="flush", p=4, m=8, steps=3, checkpoint="never", **costs):
    schedule = pv.Schedule.named(name, p, m)
    return pv.simulate(schedule, pv.Costs(**costs), checkpoint, steps=steps, update=update)


def versions(trace, stage, kind):
    own = (task for task in trace.tasks() if task.action[:2] == (stage, kind))
    return [task.event.details["version"] for task in own]


@pytest.mark.parametrize(
    ("update", "makespans"), [("flush", [99, 81, 81]), ("local", [99, 81, 75])]
)
def test_only_the_bypass_shows_what_zb_h2_gains(update, makespans):
    found = [trained(name, update).summary() for name in ("1f1b", "zb_h1", "zb_h2")]
    assert [each.makespan for each in found] == makespans
    assert {each.peak_versions for each in found} == {(1, 1, 1, 1)}


@pytest.mark.parametrize("optimizer", [0, 0.5])
@pytest.mark.parametrize(("update", "kept"), [("stash", (4, 3, 2, 1)), ("2bw", (2, 2, 2, 2))])
def test_pipedream_never_drains_and_pays_in_versions(update, kept, optimizer):
    trace = trained(update=update, optimizer=optimizer, activation_bytes=1, parameter_bytes=100)
    summary = trace.summary()
    assert (summary.peak_versions, summary.peak_in_flight) == (kept, (4, 3, 2, 1))
    assert summary.makespan == 81 if not optimizer else summary.makespan > 81
    curves = memory_curves(trace.run, trace.tasks())
    assert [curve.parameters for curve in curves] == [100 * each for each in kept]
    assert "weight versions" in repr(trace)


def test_versions_follow_the_papers_equations():
    stash, two = trained(update="stash"), trained(update="2bw")
    for stage in range(4):
        for kind in "FB":
            assert versions(stash, stage, kind) == [max(i - 3 + stage, 0) for i in range(24)]
            assert versions(two, stage, kind) == [0] * 16 + [1] * 8
            assert versions(trained(), stage, kind) == [0] * 8 + [1] * 8 + [2] * 8
        assert versions(stash, stage, "U") == list(range(1, 25))
        assert versions(two, stage, "U") == [1, 2, 3]


def test_the_optimizer_takes_time_on_every_stage():
    assert trained(optimizer=2).summary().makespan == 3 * (33 + 2)
    assert trained(optimizer=2, steps=1).summary().makespan == 35
    # Only under a flush does the last stage's slow update hold up the first stage's next step.
    assert trained(optimizer=[0, 0, 0, 6]).summary().makespan == 33 + 36 + 36 + 6
    assert trained(update="local", optimizer=[0, 0, 0, 6]).summary().makespan == 99


def test_one_plain_step_has_no_updates():
    trace = trained(steps=1)
    assert {event.kind for event in trace.events} == {"forward", "backward"}
    assert not any(event.details for event in trace.events)


def test_typed_rows_train_like_the_named_ones():
    typed = pv.Schedule(str(pv.Schedule.named("1f1b", 4, 8)))
    assert pv.simulate(typed, steps=3, update="stash").events == trained(update="stash").events
    assert trained(update="stash", m=1, steps=24).events == trained(update="stash").events
    assert trained("gpipe", "stash").summary().peak_in_flight == (8,) * 4


def test_the_last_micro_batch_of_every_step_is_not_checkpointed():
    trace = trained(m=4, checkpoint="except_last")
    recomputed = {event.microbatch for event in trace.events if event.kind == "recompute"}
    assert recomputed == set(range(12)) - {3, 7, 11}


@settings(max_examples=60)
@given(
    st.one_of(legal_schedules(), legal_schedules(replicas=2)),
    st.sampled_from(["flush", "local", "stash", "2bw"]),
    st.sampled_from(["never", "except_last"]),
)
def test_every_rule_holds_for_any_schedule(schedule, update, checkpoint):
    if schedule.replicas > 1 and update in ("stash", "2bw"):
        with pytest.raises(ValueError, match="use 'flush' or 'local'"):
            pv.simulate(schedule, steps=2, update=update)
        return
    try:
        trace = pv.simulate(schedule, pv.Costs(optimizer=0.5), checkpoint, 3, update)
    except ValueError as error:
        assert update == "2bw" and "needs more micro-batches" in str(error)
        return
    m, tasks = schedule.microbatches, trace.tasks()
    work = [task for task in tasks if task.action.kind != "U"]
    updates = [task for task in tasks if task.action.kind == "U"]
    copies = {(task.rank, task.action.stage) for task in work}
    assert Counter((task.rank, task.action.stage) for task in updates) == dict.fromkeys(
        copies, 3 * m if update == "stash" else 3
    )
    made = {(u.rank, u.action.stage, u.event.details["version"]): u.end for u in updates}
    for task in work:
        if version := task.event.details["version"]:
            assert made[task.rank, task.action.stage, version] <= task.start
    for each in updates if update != "stash" else ():
        stage, step = each.action.stage, each.action.microbatch // m
        applied = [t for t in work if t.action.microbatch // m == step]
        waited = [t.end for t in applied if update == "flush" or t.action.stage == stage]
        assert max(waited) <= each.start
    summary = trace.summary()
    assert {gap.cause for gap in summary.gaps} <= {"input", "flush"}
    assert sum(task.end - task.start for task in summary.critical_path) == summary.makespan


def test_staleness_and_the_flush_are_explained():
    words = task_words(trained(update="stash"))
    assert "version 2 of the weights, as its forward did" in words["0B5"][1]
    assert "newest is version 5. Its gradient is stale by 3 updates" in words["0B5"][1]
    assert "version 5 of the weights, the newest" in words["3B5"][1]
    assert "turns version 5 of the weights into version 6" in words["0U5"][1]
    assert "although version 1 exists" in task_words(trained(update="2bw"))["3F8"][1]
    headline, reason = gap_words(trained())["3U7"]
    assert headline == "Stage 3 waits for the flush"
    assert "B7 on stage 0, ends at clock 33" in reason


def test_steps_survive_a_file_and_reach_perfetto(tmp_path):
    trace = trained("dualpipe", "local", overlapped=2.5, optimizer=1)
    trace.save(tmp_path / "t.json")
    assert pv.load(tmp_path / "t.json").runs == trace.runs
    assert "8 micro-batches × 3 steps" in repr(trace)
    trace.to_perfetto(tmp_path / "p.json")
    slices = json.loads((tmp_path / "p.json").read_text())["traceEvents"]
    assert sum(each.get("cat") == "update" for each in slices) == 3 * 8


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"steps": 0}, ValueError, "steps must be at least 1"),
        ({"steps": 1.5}, TypeError, "steps must be a whole number"),
        ({"steps": 10**9}, ValueError, "at most 1,000,000 actions"),
        ({"update": "async"}, ValueError, "'flush', 'local', 'stash' or '2bw'"),
        ({"update": "2bw", "m": 2}, ValueError, "needs more micro-batches in a step than 2"),
        ({"optimizer": -1}, ValueError, "optimizer must be between"),
        ({"optimizer": [1, 2]}, ValueError, "optimizer for 2 stages"),
        ({"overlapped": [3]}, TypeError, "overlapped must be one number"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        trained(**options)
