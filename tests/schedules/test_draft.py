import math
import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeviz as pv
from pipeviz.puzzles import Puzzle
from pipeviz.schedules.draft import Draft
from pipeviz.schedules.hints import find_hint
from pipeviz.schedules.spelling import parse_action
from pipeviz.schedules.timing import time_actions
from tests.schedules.helpers import legal_schedules


def draft_after(moves, cap=None, rank_of_stage=(0, 1)):
    return Draft(rank_of_stage, 2, cap, map(parse_action, moves.split()))


@settings(max_examples=40)
@given(legal_schedules())
def test_any_schedule_can_be_built(schedule):
    draft = Draft(schedule.rank_of_stage, schedule.microbatches, None, time_actions(schedule.rows))
    assert draft.schedule() == schedule


@settings(max_examples=40)
@given(st.sampled_from([(0,), (0, 1, 2), (0, 1, 0, 1), (0, 1, 1, 0)]), st.randoms())
def test_any_legal_moves_end_in_a_schedule_with_the_simulators_figures(rank_of_stage, rng):
    draft = Draft(rank_of_stage, 3)
    while draft.open:
        draft.place(rng.choice([action for action in draft.open if draft.why_not(action) is None]))
    trace = pv.simulate(draft.schedule())
    assert draft.spans == {task.action: (task.start, task.end) for task in trace.tasks()}
    assert tuple(draft.peak_in_flight) == trace.summary().peak_in_flight


@pytest.mark.parametrize(
    ("moves", "move", "reason"),
    [
        ("", "1F0", "activations of micro-batch 0 from stage 0. Place 0F0 first"),
        ("", "1B0", "needs 1F0, which saves the activations"),
        ("0F0 1F0", "0B0", "gradient of micro-batch 0 from stage 1. Place 1B0 first"),
        ("0F0 1F0", "0I0", "Place 1I0 first"),
        ("0F0 1F0", "1W0", "needs 1I0"),
        ("0F0", "0F0", "already placed, at clock 0"),
        ("0F0 1F0 1B0", "1W0", "repeat work that 1B0 did"),
        ("0F0 1F0 1I0", "1B0", "repeat work that 1I0 did"),
        ("0F0 1F0 1B0 0I0", "0F1", "rank 0 is at the memory cap"),
        ("", "2F0", "There is no 2F0"),
        ("0F0", "0R0", "There is no 0R0"),
    ],
)
def test_an_illegal_move_gives_its_reason_and_changes_nothing(moves, move, reason):
    draft = draft_after(moves, cap=1)
    with pytest.raises(ValueError, match=reason):
        draft.place(parse_action(move))
    assert vars(draft) == vars(draft_after(moves, cap=1))


def test_an_unfinished_draft_lists_what_is_left():
    with pytest.raises(ValueError, match=r"still to place are 0F1, 0B0, 0B1, 1F1, 1B1, 1W0$"):
        draft_after("0F0 1F0 1I0").schedule()


@pytest.mark.parametrize(
    ("name", "ranks", "split", "cap", "best"),
    [
        ("1f1b", 3, False, None, 18),
        ("1f1b", 2, False, 1, 24),
        ("zb_h1", 3, True, 3, 14),
        ("interleaved", 2, False, None, 27),
        ("zb_v", 2, True, 4, 25),
    ],
)
def test_following_the_hints_keeps_their_promise(name, ranks, split, cap, best):
    model = pv.Schedule.named(name, ranks, 4)
    draft = Draft(model.rank_of_stage, 4, cap)
    while hint := find_hint(draft, split, [model]):
        assert hint.makespan == best
        draft.place(hint.action)
    assert pv.simulate(draft.schedule()).summary().makespan == best


def test_there_is_no_hint_at_a_dead_end():
    assert find_hint(draft_after("0F0 0F1", cap=2, rank_of_stage=(0, 0)), False, []) is None


def some_moves_finish(draft, dead_ends):
    """Tries every move, with no theory of memory."""
    if not draft.open:
        return True
    if frozenset(draft.open) not in dead_ends:
        for move in filter(draft.is_ready, draft.to_do(split=False)):
            after = Draft(draft.rank_of_stage, draft.microbatches, draft.memory_cap, draft.spans)
            after.place(move)
            if some_moves_finish(after, dead_ends):
                return True
        dead_ends.add(frozenset(draft.open))
    return False


def test_hints_lead_to_the_end_whenever_any_moves_do():
    rng, outcomes = random.Random(0), Counter()
    for _ in range(90):
        layout, split = rng.choice(["line", "loop", "v", "v"]), rng.random() < 0.5
        cap = (1 if layout == "line" else 2) + rng.randrange(3)
        puzzle = Puzzle(rng.randint(1, 3), rng.randint(2, 3), layout, memory_cap=cap)
        draft = puzzle.draft()
        for _ in range(rng.randrange(16)):
            if legal := list(filter(draft.is_ready, draft.open)):
                draft.place(rng.choice(legal))
        possible, promised = some_moves_finish(draft, set()), math.inf
        outcomes[possible] += 1
        while hint := find_hint(draft, split, puzzle.rivals[:1]):
            assert possible and hint.makespan <= promised
            promised = hint.makespan
            draft.place(hint.action)
        assert possible == (not draft.open)
        assert promised in (math.inf, draft.makespan)
    assert min(outcomes[True], outcomes[False]) >= 10
