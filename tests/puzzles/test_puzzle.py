import re
from pathlib import Path

import pytest

import pipeviz as pv
from pipeviz.puzzles import LADDER, Puzzle, find_puzzle
from pipeviz.puzzles.files import puzzle_tag
from pipeviz.schedules.hints import find_hint

named = pv.Schedule.named


@pytest.mark.parametrize(
    ("puzzle", "schedule", "legal", "solved", "message"),
    [
        (Puzzle(2, 4, memory_cap=2), named("1f1b", 2, 4), True, True, "15 clocks; par is 15"),
        (Puzzle(2, 4, split_backward=True), named("1f1b", 2, 4), True, False, "par is 13"),
        (Puzzle(2, 4, memory_cap=2), named("gpipe", 2, 4), False, False, "Rank 0 has 4 in flight"),
        (Puzzle(2, 4), named("zb_h1", 2, 4), False, False, "one whole B"),
        (Puzzle(2, 4), named("1f1b", 2, 3), False, False, "but the puzzle has 2 stages"),
        (Puzzle(2, 4, "v"), named("interleaved", 2, 4), False, False, "2F0 on rank 0"),
        (Puzzle(2, 4, costs=pv.Costs(2)), named("gpipe", 2, 4), True, True, "takes 20 clocks"),
        (Puzzle(2, 4, costs=pv.Costs(optimizer=5)), named("gpipe", 2, 4), True, True, "takes 15"),
    ],
)
def test_judging(puzzle, schedule, legal, solved, message):
    judgement = puzzle.judge(schedule)
    assert (judgement.makespan is not None, judgement.solved) == (legal, solved)
    assert message in judgement.message


def test_a_puzzle_is_found_by_name_number_or_file(tmp_path):
    assert find_puzzle("little-memory") is find_puzzle("3") is LADDER["little-memory"].puzzle
    costs = pv.Costs([1, 2.5], transfer=0.5)
    puzzle = Puzzle(2, 3, costs=costs, memory_cap=2, split_backward=True)
    (tmp_path / "p.html").write_text(f"<body>{puzzle_tag(puzzle)}</body>")
    assert find_puzzle(tmp_path / "p.html") == Puzzle(2, 3, "line", costs, 2, True, puzzle.par)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "there is no puzzle .*first-pipeline"),
        ("<html></html>", "holds no puzzle"),
        ('<template data-pipeviz-puzzle="{">', "damaged"),
        (puzzle_tag(Puzzle()).replace("forward", "sideways"), "damaged"),
    ],
)
def test_a_file_without_a_puzzle(text, message, tmp_path):
    if text:
        (tmp_path / "p.html").write_text(text)
    with pytest.raises(ValueError, match=message):
        find_puzzle(tmp_path / "p.html")


def test_the_manual_gives_each_rungs_par_and_hints_reach_it():
    manual = (Path(__file__).parents[2] / "docs" / "builder.md").read_text(encoding="utf-8")
    pars = re.findall(r"^\| \d+ \| `([\w-]+)` \|.* (\d+) \|$", manual, re.MULTILINE)
    assert pars == [(name, f"{rung.puzzle.par:g}") for name, rung in LADDER.items()]
    for puzzle in (rung.puzzle for rung in LADDER.values() if rung.puzzle.split_backward):
        assert puzzle.par == puzzle.guides[-1].lower_bound
    puzzle = LADDER["tight-v"].puzzle
    draft = puzzle.draft()
    while hint := find_hint(draft, puzzle.split_backward, puzzle.guides):
        draft.place(hint.action)
    assert puzzle.judge(draft.schedule()).solved
