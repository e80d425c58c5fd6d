"""Chimera, DualPipe and hand-written schedules whose stages lie on two ranks."""

import pytest
from hypothesis import given, settings

import pipeviz as pv
from pipeviz.trace.memory import memory_curves
from tests.schedules.helpers import legal_schedules
from tests.trace.helpers import gap_words, task_words

MIRRORED = ["0F0 1F1 1B1 0B0", "0F1 1F0 1B0 0B1"]


def summary(name, p, m, **costs):
    return pv.simulate(pv.Schedule.named(name, p, m), pv.Costs(**costs)).summary()


def test_chimera_has_its_reference_figures():
    found = summary("chimera", 4, 4)
    assert (found.makespan, found.peak_in_flight) == (16, (3, 4, 4, 3))


@pytest.mark.parametrize("p", [2, 4, 6, 8, 16])
def test_chimera_idles_as_its_paper_says(p):
    found = summary("chimera", p, p)
    assert found.bubble_fraction == pytest.approx((p - 2) / (3 * p / 2 + p - 2))
    assert (min(found.peak_in_flight), max(found.peak_in_flight)) == (p // 2 + 1, p)
    for rounds in (1, 2, 3):  # where B takes as long as F, later rounds add no bubble
        equal = summary("chimera", p, rounds * p, backward_weight=0)
        assert equal.makespan == 2 * rounds * p + p - 2


def test_chimeras_next_round_begins_in_the_last_bubble_of_the_round_before():
    trace = pv.simulate(pv.Schedule.named("chimera", 4, 8))
    starts = {str(task.action): task.start for task in trace.tasks()}
    assert [starts[name] for name in ("0B0", "0F4", "0F6", "0B2")] == [10, 12, 13, 14]
    assert trace.summary().makespan == 29


@pytest.mark.parametrize(("p", "m"), [(4, 11), (6, 18), (8, 13), (8, 32), (12, 30)])
def test_chimeras_later_rounds_delay_no_earlier_one_and_take_no_more_memory(p, m):
    first, whole = (pv.simulate(pv.Schedule.named("chimera", p, size)) for size in (p, m))
    assert {task[:4] for task in first.tasks()} < {task[:4] for task in whole.tasks()}
    assert max(whole.summary().peak_in_flight) == p
    for stage in range(p):
        forwards = [t for t in whole.tasks() if t.action[:2] == (stage, "F")]
        starts = [task.start for task in sorted(forwards, key=lambda task: task.action)]
        assert starts == sorted(starts)


@pytest.mark.parametrize(("p", "m"), [(2, 4), (4, 8), (4, 14), (6, 12), (8, 20), (8, 32)])
@pytest.mark.parametrize(
    ("f", "i", "w", "both"), [(1, 1, 1, None), (1, 1, 1, 2.5), (2, 2, 1, 4), (3, 3, 2, None)]
)
def test_dualpipe_idles_as_its_authors_say(p, m, f, i, w, both):
    found = summary(
        "dualpipe", p, m, forward=f, backward_input=i, backward_weight=w, overlapped=both
    )
    pair = f + i + w if both is None else both
    idle = found.makespan * (1 - min(found.utilization))
    assert idle == pytest.approx((p / 2 - 1) * (pair + i + w - 3 * w))
    assert found.peak_in_flight == (p + 1,) * p


def test_dualpipe_v_is_timed_in_blocks_only_when_a_pair_has_a_cost():
    assert summary("dualpipe_v", 4, 8).makespan == 51
    assert summary("dualpipe_v", 4, 8, overlapped=3).makespan == 48 + 3 * (3 + 2 - 3)
    assert summary("1f1b", 4, 8, overlapped=1).makespan == 33


@pytest.mark.parametrize("checkpoint", ["never", "always"])
def test_a_block_starts_with_both_inputs_and_hands_on_at_its_end(checkpoint):
    schedule = pv.Schedule.named("dualpipe", 4, 10)
    trace = pv.simulate(schedule, pv.Costs(overlapped=2.25, transfer=0.5), checkpoint)
    task = {each.action: each for each in trace.tasks()}
    assert len(schedule.pairs) > 10
    for forward, backward in schedule.pairs:
        start, end = task[forward].start, task[backward].end
        assert end - start == 2.25 + (checkpoint == "always")
        for kind in "BI":
            if sender := task.get((backward.stage + 1, kind, backward.microbatch)):
                assert sender.end + 0.5 <= start
        if receiver := task.get((forward.stage + 1, "F", forward.microbatch)):
            assert receiver.start >= end + 0.5


def test_pairs_are_explained():
    trace = pv.simulate(pv.Schedule.named("dualpipe", 4, 8))
    first, second = trace.run.pairs[0]
    assert f"paired with the backward of stage {second.stage}" in task_words(trace)[str(first)][1]
    assert any("waits for an overlapped pair" in words[0] for words in gap_words(trace).values())
    assert {gap.cause for gap in trace.summary().gaps} <= {"input", "pair", "flush"}


def test_halves_that_wait_for_each_other_cannot_be_one_block():
    schedule = pv.Schedule(["(0F0;0B0)OVERLAP_F_B", "1F0 1B0"])
    assert pv.simulate(schedule).summary().makespan == 6
    with pytest.raises(ValueError, match="both halves can, and then 0F0 never does"):
        pv.simulate(schedule, pv.Costs(overlapped=2))
    with pytest.raises(ValueError, match=r"deadlocks: 0F0 .* waits for 1B0"):
        pv.Schedule(["(0F0;0B0)OVERLAP_F_B 1F1 1B1", "0F1 1F0 1B0 0B1"], replicas=2)


@pytest.mark.parametrize("name", ["chimera", "dualpipe"])
def test_every_size_is_legal_or_names_sizes_that_are(name):
    for p in (2, 4, 6):
        for m in range(1, 16):
            if name == "dualpipe" and (m % 2 or m < 2 * p):
                with pytest.raises(ValueError, match=f"{max(m + m % 2, 2 * p)} micro-batches$"):
                    pv.Schedule.named(name, p, m)
                continue
            schedule = pv.Schedule.named(name, p, m)
            assert pv.Schedule(schedule.rows, replicas=2) == schedule
            assert (schedule.ranks, schedule.stages, schedule.microbatches) == (p, p, m)
    with pytest.raises(ValueError, match=r"even number of ranks.*2 or 4 ranks"):
        pv.Schedule.named(name, 3, 8)


def test_a_second_copy_must_be_asked_for():
    schedule = pv.Schedule(MIRRORED, replicas=2)
    assert (schedule.replicas, schedule.rank_of_stage) == (2, (0, 1))
    with pytest.raises(ValueError, match=r"0F1 .* is misplaced.*replicas=2"):
        pv.Schedule(MIRRORED)
    with pytest.raises(ValueError, match=r"0F2 .* is misplaced: replicas=2 allows"):
        pv.Schedule(["0F0 0B0", "0F1 0B1", "0F2 0B2"], replicas=2)
    with pytest.raises(ValueError, match=r"0F1 .* is misplaced: 0B1 is on rank 0"):
        pv.Schedule(["0F0 0B1", "0F1 0B0"], replicas=2)
    with pytest.raises(ValueError, match="replicas must be at least 1"):
        pv.Schedule(MIRRORED, replicas=0)


@pytest.mark.parametrize("communication", [False, True])
def test_a_file_keeps_the_copies_and_the_pairs(tmp_path, communication):
    schedule = pv.Schedule.named("dualpipe", 4, 8)
    schedule.to_csv(tmp_path / "s.csv", communication=communication)
    again = pv.Schedule.from_csv(tmp_path / "s.csv")
    assert (again, again.pairs, again.replicas) == (schedule, schedule.pairs, 2)
    with pytest.raises(ValueError, match="misplaced"):
        pv.Schedule.from_csv(tmp_path / "s.csv", replicas=1)


@settings(max_examples=25)
@given(legal_schedules(replicas=2))
def test_any_two_copies_simulate_and_survive_files(tmp_path_factory, schedule):
    folder = tmp_path_factory.mktemp("copies")
    schedule.to_csv(folder / "s.csv", communication=True)
    assert pv.Schedule.from_csv(folder / "s.csv", replicas=2) == schedule
    pv.simulate(schedule).save(folder / "t.json")
    tasks = pv.load(folder / "t.json").tasks()
    rows = [tuple(t.action for t in tasks if t.rank == rank) for rank in range(schedule.ranks)]
    assert tuple(rows) == schedule.rows


def test_memory_counts_both_copies_of_the_weights():
    costs = pv.Costs(activation_bytes=1, parameter_bytes=[1, 10, 100, 1000])
    trace = pv.simulate(pv.Schedule.named("chimera", 4, 4), costs)
    curves = memory_curves(trace.run, trace.tasks())
    assert [curve.parameters for curve in curves] == [1001, 110, 110, 1001]
