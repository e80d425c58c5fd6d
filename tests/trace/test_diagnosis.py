"""Jobs are played by a small clock of this file's own, with faults whose cost has a closed form."""

from dataclasses import replace
from functools import cache

import pytest
from click.testing import CliRunner

import pipeviz as pv
from pipeviz.cli import main
from pipeviz.trace.diagnosis.advice import Advice
from pipeviz.trace.events import task_event
from pipeviz.trace.run import Failure, Layer, Run, Stage
from pipeviz.views.diagnosis import diagnosis_drawing
from tests.trace.helpers import measured
from tests.views.geometry import Box, assert_tidy, of_type

P, M = 4, 8


def job(
    schedule=None, layers=((1, 1),) * P, size=lambda mb: 1, link=0, loading=0, steps=3, **fields
):
    """A layer takes its number forward, and as long again for each of its two gradients."""
    schedule = schedule or pv.Schedule.named("1f1b", P, M)
    rows = [list(row) for row in schedule.rows]
    at = {action: (rank, n) for rank, row in enumerate(rows) for n, action in enumerate(row)}

    @cache
    def span(action):
        (stage, kind, mb), (rank, n) = action, at[action]
        needs = {"F": [(stage - 1, "F", mb)], "W": []}.get(kind)
        needs = [(stage + 1, k, mb) for k in "BI"] if needs is None else needs
        ready = [
            span(type(action)(*it))[1] + link * (at[it][0] != rank) for it in needs if it in at
        ]
        start = max([*ready, span(rows[rank][n - 1])[1] if n else 0])
        parts = {"B": 2, "I": stage > 0, "W": 1 + (stage == 0)}.get(kind, 1)
        return start, start + parts * sum(layers[stage]) * size(mb)

    period = max(span(action)[1] for action in at) + loading
    names = iter(range(100))
    stages = tuple(
        Stage(rank, "cpu", tuple(Layer(str(next(names)), "Slow", f"{ms}") for ms in own))
        for rank, own in zip(schedule.rank_of_stage, layers, strict=True)
    )
    runs = []
    for step in range(steps):
        events = [task_event(a, *(t + step * period for t in span(a))) for a in at]
        events = tuple(sorted(events, key=lambda event: event.start))
        run = Run("distributed", schedule.name, stages, schedule.microbatches, events=events)
        runs.append(replace(run, **fields))
    return pv.Trace(runs)


def first(diagnosis, change):
    return next(advice for advice in diagnosis.advice if advice.change == change)


def test_an_even_job_has_only_work_and_its_bubble():
    diagnosis = job().diagnose()
    none = dict.fromkeys(["uneven_stages", "uneven_microbatches", "overhead", "between_steps"], 0)
    assert diagnosis.seconds == pytest.approx({"work": 6 * M, "schedule": 6 * (P - 1), **none})
    assert (diagnosis.cause, diagnosis.slow_stage_ratio) == ("schedule", None)


@pytest.mark.parametrize(
    ("fault", "planted", "seconds"),
    [
        # GPipe takes the sum of all stages, and then the slowest for each further micro-batch.
        ("uneven_stages", {"layers": [(1, 1), (1, 1), (3, 3), (1, 1)]}, 36 + 7 * 18 - 11 * 9),
        # The same holds for micro-batches.
        ("uneven_microbatches", {"size": lambda mb: 9 if mb == 2 else 1}, 96 + 3 * 54 - 11 * 12),
        ("overhead", {"link": 5}, 2 * (P - 1) * 5),
        ("between_steps", {"loading": 70}, 70),
    ],
)
def test_a_planted_fault_is_named_and_sized(fault, planted, seconds):
    trace = job(pv.Schedule.named("gpipe", P, M), **planted)
    diagnosis = trace.diagnose()
    assert (diagnosis.cause, diagnosis.seconds[fault]) == (fault, pytest.approx(seconds))
    period = trace.runs[1].events[0].start - trace.runs[0].events[0].start
    assert sum(diagnosis.seconds.values()) == pytest.approx(period)
    assert diagnosis.slowest_stage == 2 or fault != "uneven_stages"


@pytest.mark.parametrize("name", ["gpipe", "1f1b", "zb_h1"])
@pytest.mark.parametrize("planted", [{}, {"link": 0.5, "loading": 3}])
def test_following_an_advice_takes_the_time_that_it_predicts(name, planted):
    times = [1, 1, 1, 1, 3, 3, 3, 3, 1, 1, 1, 1]
    schedule = pv.Schedule.named(name, 3, 6)

    def run(schedule, balance):
        supply = iter(times)
        layers = [[next(supply) for _ in range(count)] for count in balance]
        return job(schedule, layers, lambda mb: 6 / schedule.microbatches, **planted).diagnose()

    diagnosis = run(schedule, [4, 4, 4])
    changes = [each for each in diagnosis.advice if each.schedule or each.balance]
    expected = {"cut", "schedule"} | (set() if name == "zb_h1" else {"microbatches"})
    assert {each.change for each in changes} == expected
    assert [each.seconds for each in changes] == sorted(each.seconds for each in changes)
    for advice in changes:
        after = run(advice.schedule or schedule, advice.balance or [4, 4, 4])
        # A split first stage does its I in its W, and layers that move there are not known to.
        assert after.step_seconds == pytest.approx(advice.seconds, 0.1 if name == "zb_h1" else 1e-9)


def test_the_head_is_blamed_for_the_last_stage():
    diagnosis = job(layers=[(1,) * 6] * 3 + [(1,) * 6 + (4,)]).diagnose()
    assert first(diagnosis, "cut").balance == (7, 7, 7, 4)
    assert "balance=[7, 7, 7, 4]" in str(diagnosis)


def test_notes_say_a_shared_assumption_once_and_explain_a_negative_cause():
    diagnosis = job(pv.Schedule.named("gpipe", P, M)).diagnose()
    diagnosis.advice = tuple(Advice("cut", "", assumes=each) for each in ("a", "", "b", "a"))
    assert diagnosis.notes == ("Changes 1 and 4 assume a.", "Change 3 assumes b.")
    # A small first and last micro-batch fill and drain the pipeline sooner.
    lucky = job(size=lambda mb: 0.5 if mb in (0, M - 1) else 1).diagnose()
    assert lucky.seconds["uneven_microbatches"] < 0 and "A negative cause saves" in str(lucky)


def test_memory_is_against_today():
    diagnosis = pv.simulate(pv.Schedule.named("1f1b", P, M)).diagnose()
    assert first(diagnosis, "microbatches").memory == 0.5
    today = max(pv.simulate(pv.Schedule.named("1f1b", P, M)).summary().peak_in_flight)
    schedules = [each for each in diagnosis.advice if each.schedule and each.change == "schedule"]
    assert min(each.memory for each in schedules) <= 1
    for advice in schedules:
        peak = max(pv.simulate(advice.schedule).summary().peak_in_flight)
        assert advice.memory == pytest.approx(peak * P / advice.schedule.stages / today)


def test_a_simulation_is_diagnosed_in_its_own_unit():
    costs = pv.Costs(forward=[1, 1, 4, 1], transfer=0.75)
    trace = pv.simulate(pv.Schedule.named("1f1b", P, M), costs, "always")
    diagnosis = trace.diagnose()
    assert (diagnosis.step_seconds, diagnosis.unit) == (trace.summary().makespan, "clocks")
    never = pv.simulate(pv.Schedule.named("1f1b", P, M), costs).summary().makespan
    assert first(diagnosis, "checkpoint").seconds == never


def test_gaps_count_only_between_consecutive_whole_steps():
    runs = job(loading=5, steps=4).runs
    selection = [
        replace(run, settings={"step": n}) for run, n in zip(runs, (3, 4, 9, 10), strict=True)
    ]
    assert pv.Trace(selection).diagnose().seconds["between_steps"] == 0
    assert "not consecutive" in str(pv.Trace(selection).diagnose())
    broken = pv.Trace([runs[0], replace(runs[1], failure=Failure("KeyError")), *runs[2:]])
    assert broken.diagnose().seconds["between_steps"] == 5
    assert "Left out: 1 pass" in str(broken.diagnose())
    assert "several in a row" in str(job(steps=1).diagnose())
    with pytest.raises(ValueError, match="at the same time"):
        job(loading=-60).diagnose()
    for trace in (pv.Trace(), job(truncated=True)):
        with pytest.raises(ValueError, match="record at least one whole step"):
            trace.diagnose()


def test_a_real_job_opens_on_its_measured_times(tmp_path):
    trace = job(layers=[(1, 1), (1, 1), (3, 3), (1, 1)], loading=200)
    assert trace.summary().axis.name == "clock"
    assert "Measured" in str(trace) and "between steps. Stage 2 works 3.0 times" in str(trace)
    trace.save(file := tmp_path / "job.json")
    for view, shown in (
        ([], "Measured starts"),
        ([], "Over all passes"),
        (["--view", "diagnosis"], "What would help"),
    ):
        result = CliRunner().invoke(main, ["render", str(file), "-o", f"{file}.svg", *view])
        assert "the time between steps" in result.output
        assert shown in (tmp_path / "job.json.svg").read_text(encoding="utf-8")


def test_costs_have_the_time_of_a_transfer_if_tensors_had_to_move():
    trace = job(link=0.5)
    costs = pv.Costs.from_trace(trace)
    predicted = pv.simulate(pv.Schedule.named("1f1b", P, M), costs).summary().makespan
    assert (costs.transfer, predicted) == (0.5, trace.summary("measured").makespan)

    threads = replace(trace.run, source="step")
    assert pv.Costs.from_trace(pv.Trace([threads])).transfer == 0
    cards = tuple(replace(stage, device=f"cuda:{stage.rank}") for stage in threads.stages)
    assert pv.Costs.from_trace(pv.Trace([replace(threads, stages=cards)])).transfer == 0.5


def test_a_wait_for_the_next_clock_is_no_transfer():
    """Stage 0 is slow, so stage 2 has its input long before the clock lets it start."""
    starts = {(j, i): 9 * (i + j) for j in range(4) for i in range(12)}
    forwards = [(f"{j}F{i}", at, at + (1 if j else 9)) for (j, i), at in starts.items()]
    run = measured(*forwards, ("0B0", 200, 201), source="autograd").run
    cards = tuple(replace(stage, device=f"cuda:{stage.rank}") for stage in run.stages)
    assert pv.Costs.from_trace(pv.Trace([replace(run, stages=cards)])).transfer == 0


def test_costs_of_several_steps_are_those_of_one_batch():
    trace = pv.simulate(pv.Schedule.named("1f1b", P, M), steps=3)
    assert pv.Costs.from_trace(trace, microbatches=2 * M).forward == 0.5


def test_a_record_with_backwards_that_have_no_forward_is_diagnosed_without_changes():
    trace = measured(("0B0", 0, 2), ("0F1", 2, 3), source="marked")
    assert "No other cut or schedule was tried" in str(trace.diagnose())


def test_costs_carry_over_with_their_assumption():
    trace = job(layers=[(1, 1), (1, 1), (3, 3), (1, 1)])
    interleaved = pv.simulate(pv.Schedule.named("interleaved", P, M), pv.Costs.from_trace(trace))
    assert pv.Costs.from_trace(interleaved).forward == (1, 1, 1, 1, 3, 3, 1, 1)
    assert "each of the 4 is taken to have its work spread evenly" in str(interleaved)
    costs = pv.Costs.from_trace(trace, stages=3, microbatches=2 * M)
    assert costs.forward == pytest.approx([(2 + 2 / 3) / 2, (4 / 3 + 4) / 2, (2 + 2) / 2])
    assert "in proportion to its rows" in costs.basis
    sized = pv.simulate(
        pv.Schedule.named("1f1b", P, M), pv.Costs(activation_bytes=1000, transfer=2)
    )
    half = pv.Costs.from_trace(sized, stages=8, microbatches=16)
    assert (half.forward, half.activation_bytes, half.transfer) == (0.25, 250, 1)
    with pytest.raises(ValueError, match="stages=8"):
        pv.simulate(pv.Schedule.named("interleaved", P, M), pv.Costs(forward=[1, 2, 3, 4]))


@pytest.mark.parametrize(("ranks", "microbatches"), [(1, 1), (3, 4), (8, 32), (40, 2)])
@pytest.mark.parametrize("width", [380, 900])
def test_the_picture_is_tidy_and_its_bar_is_to_scale(ranks, microbatches, width):
    costs = pv.Costs(forward=[1] * (ranks - 1) + [5], transfer=0.5)
    diagnosis = pv.simulate(pv.Schedule.named("gpipe", ranks, microbatches), costs).diagnose()
    assert_tidy(drawing := diagnosis_drawing(diagnosis, width))
    widths = [box.width for box in of_type(drawing, Box) if box.height == 34]
    shares = [time / diagnosis.step_seconds for time in diagnosis.seconds.values() if time > 0]
    assert [each / sum(widths) for each in widths] == pytest.approx(shares)


def test_pairs_are_no_overhead_and_untried_changes_are_said_to_be():
    assert pv.simulate(pv.Schedule.named("dualpipe", P, M)).diagnose().seconds["overhead"] == 0
    several = pv.simulate(pv.Schedule.named("1f1b", P, M), steps=3).diagnose()
    assert several.step_seconds == 33 and "No other cut or schedule was tried" in str(several)


def test_on_a_shared_thread_every_other_change_comes_second():
    (run,), time, events = job(layers=[(1, 1), (1, 1), (3, 3), (1, 1)], steps=1).runs, 0, []
    for event in run.events:
        events.append(replace(event, start=time, end=(time := time + event.busy), thread="main"))
    first, *later = pv.Trace([replace(run, source="step", events=tuple(events))]).diagnose().advice
    assert (first.change, first.seconds) == ("overhead", run.events[-1].end)
    assert later and all(
        it.sentence.startswith("Then") and it.seconds < first.seconds for it in later
    )
