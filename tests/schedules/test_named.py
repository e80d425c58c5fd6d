import re
from math import ceil
from types import SimpleNamespace

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import pipeviz as pv
from pipeviz.schedules.schedule import schedule_for
from tests.schedules.helpers import ONE_COPY

SIZES = [(2, 4), (4, 8), (8, 32)]
# Makespans at SIZES, and the peak in flight on rank r of p with m micro-batches.
REFERENCE = {
    "gpipe": ([15, 33, 117], lambda p, m, r: m),
    "1f1b": ([15, 33, 117], lambda p, m, r: p - r),
    "zb_h1": ([13, 27, 103], lambda p, m, r: p),
    "zb_h2": ([13, 27, 103], lambda p, m, r: 2 * p - 1),
    "interleaved": ([27, 57, 213], lambda p, m, r: 3 * p - 1 - 2 * r),
    "looped_bfs": ([27, 57, 213], lambda p, m, r: 2 * m),
    "interleaved_zb": ([25, 51, 199], lambda p, m, r: 2 * p),
    "zb_v": ([25, 51, 199], lambda p, m, r: 2 * p),
    "dualpipe_v": ([25, 51, 199], lambda p, m, r: 2 * p + 1),
    "v_half": ([25, 53, 209], lambda p, m, r: {2: 4, 4: 6, 8: 10}[p]),
    "v_min": ([25, 59, 219], lambda p, m, r: {2: 4, 4: 4, 8: 8}[p]),
}


def summary(name, ranks, microbatches, held=None, **costs):
    schedule = pv.Schedule.named(name, ranks, microbatches, held)
    return pv.simulate(schedule, pv.Costs(**costs)).summary()


@pytest.mark.parametrize("name", ONE_COPY)
def test_reference_table(name):
    makespans, peak = REFERENCE[name]
    for (p, m), makespan in zip(SIZES, makespans, strict=True):
        found = summary(name, p, m)
        assert found.makespan == makespan
        assert found.peak_in_flight == tuple(peak(p, m, r) for r in range(p))


@given(st.integers(1, 7), st.integers(1, 15), *[st.integers(1, 4)] * 3)
def test_gpipe_and_1f1b_have_the_same_bubble(p, m, f, i, w):
    for name in ("gpipe", "1f1b"):
        found = summary(name, p, m, forward=f, backward_input=i, backward_weight=w)
        assert found.makespan == (m + p - 1) * (f + i + w)
        assert found.bubble_fraction == pytest.approx((p - 1) / (m + p - 1))


@given(
    st.integers(1, 6), st.integers(0, 9), st.integers(2, 4), st.integers(2, 4), st.integers(1, 2)
)
def test_zb_h1_idles_as_its_paper_says(p, extra, f, i, w):
    m = p + extra
    found = summary("zb_h1", p, m, forward=f, backward_input=i, backward_weight=w)
    assert found.makespan == m * (f + i + w) + (p - 1) * (f + i - w)


# Figure 3 of Qi et al. 2023, at 4 × 8: micro-batches from 1, each appearing as F, then I, then W.
FIGURE_3 = {
    "zb_h1": [
        "123411522633744855667788",
        "123142153264375486576878",
        "121324315426537648758678",
        "112233441552663774885678",
    ],
    "zb_h2": [
        "123456711822334455667788",
        "123451627318425364758678",
        "123142536475186273845678",
        "112233445566771882345678",
    ],
}


@pytest.mark.parametrize("name", FIGURE_3)
def test_the_handcrafted_zero_bubble_orders_are_those_of_their_paper(name):
    rows = pv.Schedule.named(name, 4, 8).rows
    assert ["".join(str(action.microbatch + 1) for action in row) for row in rows] == FIGURE_3[name]


@given(
    st.integers(1, 6), st.integers(0, 6), st.integers(2, 4), st.integers(2, 4), st.integers(1, 2)
)
def test_zb_h2_idles_as_its_paper_says(p, extra, f, i, w):
    found = summary("zb_h2", p, 2 * p - 1 + extra, forward=f, backward_input=i, backward_weight=w)
    inside = [gap for gap in found.gaps if gap.start > 0 and gap.next]
    idle = [sum(gap.end - gap.start for gap in inside if gap.rank == rank) for rank in range(p)]
    assert max(idle) == (p - 1) * (f + i - 2 * w)


@given(st.integers(1, 5), st.integers(1, 3), st.integers(2, 4))
def test_interleaving_adds_work_but_no_idle_time(p, rounds, held):
    for name in ("interleaved", "looped_bfs"):
        assert summary(name, p, p * rounds, held).makespan == 3 * (held * p * rounds + p - 1)


@given(st.sampled_from(["zb_h2", "zb_v"]), st.integers(1, 7), st.integers(0, 9))
def test_zero_bubble_means_no_idle_time_inside_a_ranks_own_span(name, p, extra):
    gaps = summary(name, p, 2 * p - 1 + extra).gaps
    assert [gap for gap in gaps if gap.start > 0 and gap.next] == []


@pytest.mark.parametrize("name", ONE_COPY)
def test_every_size_is_legal_or_names_sizes_that_are(name):
    for p in range(1, 7):
        for m in range(1, 16):
            try:
                schedule = pv.Schedule.named(name, p, m)
            except ValueError as error:
                nearest = re.findall(r"\d+", str(error).partition("nearest")[2])
                assert [pv.Schedule.named(name, p, int(size)) for size in nearest]
            else:
                assert pv.Schedule(schedule.rows) == schedule
                assert (schedule.ranks, schedule.microbatches) == (p, m)


def torch_order(class_name, ranks, microbatches, held):
    from torch.distributed import pipelining

    stages = [
        SimpleNamespace(
            stage_index=turn * ranks,
            num_stages=ranks * held,
            group_size=ranks,
            group_rank=0,
            submod=None,
        )
        for turn in range(held)
    ]
    order = getattr(pipelining, class_name)(stages, microbatches).pipeline_order
    return [re.findall(r"\d+[FBIW]\d+", " ".join(map(str, order[rank]))) for rank in range(ranks)]


@pytest.mark.parametrize(
    ("name", "class_name", "helds"),
    [
        ("interleaved", "ScheduleInterleaved1F1B", [2, 3]),
        ("looped_bfs", "ScheduleLoopedBFS", [2, 3]),
        ("interleaved_zb", "ScheduleInterleavedZeroBubble", [2, 3]),
        ("zb_v", "ScheduleZBVZeroBubble", [2]),
        ("dualpipe_v", "ScheduleDualPipeV", [2]),
    ],
)
def test_orders_and_allowed_sizes_are_pytorchs(name, class_name, helds):
    compared = 0
    for held in helds:
        for p in (1, 2, 3, 4, 5, 8):
            for m in (1, 2, 3, 4, 5, 6, 7, 9, 10, 12, 16, 17):
                try:
                    expected = torch_order(class_name, p, m, held)
                except ValueError:
                    with pytest.raises(ValueError, match="nearest"):
                        pv.Schedule.named(name, p, m, held)
                    continue
                rows = pv.Schedule.named(name, p, m, held).rows
                assert [list(map(str, row)) for row in rows] == expected, (p, m, held)
                compared += 1
    assert compared > 30


def test_orders_with_one_stage_per_rank():
    assert pv.Schedule.named("gpipe", 1, 3) == pv.Schedule(["0F0 0F1 0F2 0B2 0B1 0B0"])
    assert pv.Schedule.named("1f1b", 2, 3) == pv.Schedule(
        ["0F0 0F1 0B0 0F2 0B1 0B2", "1F0 1B0 1F1 1B1 1F2 1B2"]
    )
    assert pv.Schedule.named("zb_h1", 2, 2) == pv.Schedule(
        ["0F0 0F1 0I0 0W0 0I1 0W1", "1F0 1I0 1F1 1I1 1W0 1W1"]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("dualpipe_v", 4, 5), "nearest that work: 8 micro-batches"),
        (("interleaved", 4, 9), "nearest that work: 8 or 10 micro-batches"),
        (("interleaved", 4, 8, 1), "at least 2 stages per rank.*stages_per_rank=2"),
        (("zb_v", 4, 8, 3), "exactly 2 stages per rank"),
        (("1f1b", 4, 8, 2), "exactly 1 stage per rank"),
        (("gpipe", 0, 8), "ranks must be at least 1"),
        (("gpipe", 2, -1), "microbatches must be at least 1"),
        (("interleave", 2, 4), "did you mean 'interleaved'.*zb_h1"),
        (("gpipe", 5000, 1), "at most 4,096 stages"),
        (("gpipe", 10**9, 10**9), "at most 1,000,000 actions"),
    ],
)
def test_bad_sizes_name_the_fix(arguments, message):
    with pytest.raises(ValueError, match=message):
        pv.Schedule.named(*arguments)


@pytest.mark.parametrize("arguments", [("gpipe", 2.0, 4), ("gpipe", 2, "4"), (None, 2, 4)])
def test_sizes_are_whole_numbers(arguments):
    with pytest.raises(TypeError):
        pv.Schedule.named(*arguments)


def test_names_may_be_spelled_as_in_papers():
    assert pv.Schedule.named("ZB-H1", 2, 4).name == "zb_h1"


@given(st.sampled_from(ONE_COPY), st.integers(1, 8))
def test_a_name_and_a_model_imply_the_ranks(name, stages):
    held = 1 if name in ("gpipe", "1f1b", "zb_h1", "zb_h2") else 2
    assume(stages % held == 0)
    assert schedule_for(name, stages, 12) == pv.Schedule.named(name, stages // held, 12)


def test_a_schedule_that_does_not_fit_the_model():
    with pytest.raises(ValueError, match="nearest that work: 2 or 4 stages"):
        schedule_for("zb_v", 3, 4)
    with pytest.raises(ValueError, match="for 2 stages and 4 micro-batches, but here are 3"):
        schedule_for(pv.Schedule.named("gpipe", 2, 4), 3, 4)
    with pytest.raises(TypeError, match=r"pv\.Schedule"):
        schedule_for([["0F0", "0B0"]], 1, 1)


@pytest.mark.parametrize("p", [2, 3, 4, 5, 6, 7, 9])
def test_v_half_and_v_min_hold_a_half_and_a_third_of_1f1b(p):
    for name, peak in [("v_half", 2 * ceil((p + 1) / 2)), ("v_min", 2 * ceil((p + 2) / 3))]:
        summary = pv.simulate(pv.Schedule.named(name, p, 2 * p)).summary()
        assert max(summary.peak_in_flight) == peak


@pytest.mark.parametrize("name", ["v_half", "v_min"])
@pytest.mark.parametrize("p", [1, 3, 4, 6])
def test_in_a_v_one_more_microbatch_adds_its_work_and_no_idle_time(name, p):
    few, more = (pv.simulate(pv.Schedule.named(name, p, m)).summary() for m in (3 * p, 3 * p + 1))
    assert more.makespan - few.makespan == 6
