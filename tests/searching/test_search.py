"""The search, against exhaustive search, the named schedules and the Zero Bubble paper."""

import pickle
import re
from math import inf
from random import Random

import pytest

import pipeviz as pv
from pipeviz.schedules.schedule import named_schedules
from pipeviz.searching.bounds import Bounds
from pipeviz.searching.exact import prove
from pipeviz.searching.setting import Setting
from pipeviz.searching.solution import timed
from tests.searching.exhaustive import Case, fastest


def peaks(summary):
    return summary.peak_bytes or summary.peak_in_flight


def checked(schedule, costs, caps):
    """The makespan by the simulator, once the rows have passed the checks of a user's rows."""
    assert pv.Schedule(schedule.rows) == schedule
    summary = pv.simulate(schedule, costs).summary()
    assert all(peak <= cap for peak, cap in zip(peaks(summary), caps, strict=True))
    assert schedule.lower_bound <= schedule.makespan == pytest.approx(summary.makespan, rel=1e-12)
    return summary.makespan


@pytest.mark.parametrize(
    ("layout", "ranks", "microbatches", "any_order", "cases"),
    [
        ("line", 2, 2, True, 8),
        ("line", 2, 3, True, 2),
        ("v", 1, 2, True, 4),
        ("v", 2, 2, True, 2),
        ("line", 2, 5, False, 8),
        ("line", 3, 3, False, 8),
        ("line", 4, 3, False, 4),
        ("v", 2, 3, False, 3),
        ("loop", 2, 3, False, 2),
    ],
)
def test_small_searches_are_optimal(layout, ranks, microbatches, any_order, cases):
    for seed in range(cases):
        case = Case.random(layout, ranks, microbatches, seed)
        best, found = fastest(case, any_order), case.search()
        assert checked(found, case.costs, case.caps) == found.lower_bound == best
        assert found.gap == 0
        # The bound and the proof must hold by themselves, without a good guess to start from.
        problem = Setting(ranks, microbatches, case.costs, layout, None).problem(case.caps)
        assert Bounds(problem).overall() <= best + 1e-9
        *_, (bound, rows) = prove(problem, inf)
        assert problem.fits(rows)
        assert timed(problem, rows).makespan == best == pytest.approx(bound)


@pytest.mark.parametrize("layout", ["line", "loop", "v"])
@pytest.mark.parametrize("seed", range(4))
def test_it_never_loses_to_a_named_schedule_under_that_ones_own_peaks(layout, seed):
    draw, ranks = Random(seed), 3 + seed % 2
    stages, microbatches = ranks * (1 if layout == "line" else 2), 8 + seed
    costs = pv.Costs(
        *([draw.uniform(0.5, 1.5) for _ in range(stages)] for _ in "FIW"),
        transfer=seed / 10,
        activation_bytes=[draw.randint(50, 99) for _ in range(stages)] if seed % 2 else None,
        after_input_bytes=20 if seed % 2 else None,
        optimizer=[draw.random() * (seed == 1) for _ in range(stages)],
        overlapped=1.5 if seed == 2 else None,
    )
    rivals = list(named_schedules(ranks, microbatches, layout=layout))
    assert rivals
    for rival in rivals:
        summary = pv.simulate(rival, costs).summary()
        caps = peaks(summary)
        found = pv.search(ranks, microbatches, costs, memory_cap=caps, layout=layout, effort=0.02)
        assert checked(found, costs, caps) <= summary.makespan
        assert found.rank_of_stage == rival.rank_of_stage


@pytest.mark.parametrize(("layout", "held"), [("line", 1), ("v", 2), ("loop", 2), ("loop", 3)])
@pytest.mark.parametrize(("ranks", "microbatches"), [(1, 1), (1, 20), (5, 1), (5, 7)])
def test_every_cap_from_the_least_has_a_schedule(layout, held, ranks, microbatches):
    asked = {"layout": layout, "stages_per_rank": held, "effort": 0.05}
    with pytest.raises(ValueError, match=f"least that works is memory_cap={held}$"):
        pv.search(ranks, microbatches, memory_cap=held - 0.5, **asked)
    for cap in (held, held + 1, held + 3):
        found = pv.search(ranks, microbatches, memory_cap=cap, **asked)
        checked(found, None, [cap] * ranks)
        assert (found.stages, found.microbatches) == (ranks * held, microbatches)


# Times in microseconds, profiled by Qi et al. 2023 for their model of 1.5 billion parameters, on
# 8 ranks with 24 micro-batches. The makespans are those of their own heuristics.
F, I, W, TRANSFER = 18522, 18086, 9337, 601  # noqa: E741


@pytest.mark.parametrize(
    ("layout", "cap", "theirs"), [("line", 8, 1310405), ("line", 16, 1236541), ("v", 16, 1188542)]
)
def test_it_matches_the_zero_bubble_paper_and_proves_that_optimal(layout, cap, theirs):
    held = 1 if layout == "line" else 2
    costs = pv.Costs(F / held, I / held, W / held, TRANSFER)
    found = pv.search(8, 24, costs, memory_cap=cap, layout=layout)
    assert checked(found, costs, [cap] * 8) <= theirs
    assert found.gap == 0


@pytest.mark.parametrize(("left", "idle"), [(3664, 0.0433), (10000, 0.1015)])
def test_ranks_idle_as_little_inside_their_own_spans_as_in_that_paper(left, idle):
    costs = pv.Costs(F, I, W, TRANSFER, activation_bytes=10000, after_input_bytes=left)
    found = pv.search(8, 24, costs, memory_cap=160000)
    assert checked(found, costs, [160000] * 8) == 1236541
    tasks = pv.simulate(found, costs).tasks()
    rows = [[task for task in tasks if task.rank == rank] for rank in range(8)]
    longest = max(row[-1].end - row[0].start for row in rows)
    assert round(1 - 24 * (F + I + W) / longest, 4) == idle


def test_it_gains_on_the_named_schedules_where_stages_are_uneven():
    costs = pv.Costs([4, 7, 5, 6], [5, 8, 5, 6], [3, 5, 3, 4], transfer=1)
    named = pv.simulate(pv.Schedule.named("zb_h1", 4, 12), costs).summary().makespan
    found = pv.search(4, 12, costs, memory_cap=4)
    # Rank 1 has 12 × 20 clocks of work. Only four Fs fit before its first gradient comes, at 38.
    assert checked(found, costs, [4] * 4) == 38 + 240 - 4 * 7 < named


def test_it_is_deterministic_and_says_how_good_it_is():
    costs = pv.Costs([3, 1, 4, 1, 5, 9], 2, 1, 0.5)
    one, other = (pv.search(3, 12, costs, memory_cap=3, layout="v", effort=0.1) for _ in "12")
    assert one == other
    assert 0 < one.gap == 1 - one.lower_bound / one.makespan
    assert f"at most {one.gap:.2%}" in repr(one)
    assert "It takes 27 clocks, which is optimal" in repr(pv.search(4, 8))
    assert repr(pickle.loads(pickle.dumps(one))) == repr(one)


def test_more_memory_never_gives_a_slower_schedule():
    draw = Random(2)  # with these costs, a single search does better under a cap of 9 than of 12
    costs = pv.Costs(*([draw.randint(6, 14) for _ in range(6)] for _ in "FIW"), transfer=1)
    caps, asked = range(2, 13), {"layout": "loop", "effort": 0.02}
    makespans = [
        checked(pv.search(3, 6, costs, memory_cap=cap, **asked), costs, [cap] * 3) for cap in caps
    ]
    assert makespans == sorted(makespans, reverse=True)


def test_costs_and_sizes_of_zero():
    costs = pv.Costs([0, 1, 0, 2], 0, [1, 0, 0, 0], activation_bytes=[0, 3, 3, 0])
    for layout, ranks, cap in [("line", 4, 3), ("v", 2, 9)]:
        found = pv.search(ranks, 6, costs, memory_cap=cap, layout=layout, effort=0.1)
        checked(found, costs, [cap] * ranks)
    assert pv.search(3, 9, pv.Costs(0, 0, 0), layout="loop").gap == 0


def test_costs_by_stage_say_how_often_a_loop_goes_round():
    assert pv.search(2, 2, pv.Costs([1] * 6), layout="loop").rank_of_stage == (0, 1) * 3


@pytest.mark.parametrize(
    ("asked", "error", "message"),
    [
        ({"ranks": 0}, ValueError, "ranks must be at least 1"),
        ({"microbatches": 2.5}, TypeError, "microbatches must be a whole number"),
        ({"microbatches": 10**9}, ValueError, "1,000,000"),
        ({"costs": (1, 1, 1)}, TypeError, "costs must be a pv.Costs"),
        ({"costs": pv.Costs([1, 2]), "layout": "v"}, ValueError, "for 2 stages, but .* has 4"),
        ({"layout": "ring"}, ValueError, "'line', 'loop' or 'v', not 'ring'"),
        ({"stages_per_rank": 2}, ValueError, "a line has 1"),
        ({"memory_cap": "8"}, TypeError, "memory_cap must be a number"),
        ({"memory_cap": float("nan")}, ValueError, "least that works is memory_cap=1"),
        ({"memory_cap": [1, 2, 3]}, ValueError, "3 numbers, but there are 2 ranks"),
        ({"memory_cap": [1, 0]}, ValueError, r"rank 1 .* memory_cap=\[1, 1\]"),
        (
            {"memory_cap": 8, "costs": pv.Costs(activation_bytes=[1000, 3000])},
            ValueError,
            "3,000 bytes .*counts bytes.* memory_cap=3000",
        ),
        ({"effort": 0}, ValueError, "effort must be above 0"),
    ],
)
def test_bad_input_names_its_fix(asked, error, message):
    with pytest.raises(error, match=message):
        pv.search(**{"ranks": 2, "microbatches": 3, **asked})


def test_only_a_long_search_shows_a_bar_and_wipes_it_at_the_end(monkeypatch, capsys):
    def shown(seconds_per_look, **asked):
        looks = iter(range(10**9))
        monkeypatch.setattr("pipeviz.console.monotonic", lambda: seconds_per_look * next(looks))
        pv.search(3, 6, **asked)
        return "".join(capsys.readouterr())

    assert shown(0) == shown(1, progress=False) == ""
    text = shown(1)
    percents = [int(number) for number in re.findall(r"\rSearching \[[#-]+\] (\d+)%", text)]
    assert len(percents) > 3
    assert percents == sorted(set(percents))
    assert re.search(r"\r +\r$", text)
