import json

import pytest

import pipeviz as pv
from pipeviz.puzzles import find_puzzle
from pipeviz.views.builder.game import Game, GameStore
from pipeviz.views.builder.picture import board_drawing
from pipeviz.views.drawing.shapes import Text

ONE_F_ONE_B = ["0F0", "0F1", "1F0", "1B0", "0B0", "1F1", "1B1", "0B1"]


def test_a_finished_schedule_is_the_one_that_was_placed():
    builder = pv.builder(2, 2)
    builder.place(*ONE_F_ONE_B)
    assert builder.schedule == pv.Schedule.named("1f1b", 2, 2)
    assert builder.hint() is None


def test_undo_and_an_illegal_move_keep_the_moves_before():
    builder, heard = pv.builder(2, 2), []
    builder.observe(lambda change: heard.append(change["new"]), "moves")
    builder.undo()
    with pytest.raises(ValueError, match="1B1 is not ready"):
        builder.place("0F0", "1F0", "1B1")
    builder.undo()
    assert [moves for moves in heard if moves] == [("0F0", "1F0"), ("0F0",)]
    with pytest.raises(ValueError, match="not finished"):
        _ = builder.schedule


def test_the_cap_cannot_go_below_what_was_used():
    builder = pv.builder(2, 4)
    builder.place("0F0", "0F1")
    with pytest.raises(ValueError, match="Undo first"):
        builder.memory_cap = 1
    builder.memory_cap = 2
    with pytest.raises(ValueError, match="memory cap"):
        builder.place("0F2")


def test_undoing_a_restart_brings_back_the_moves_and_room_for_them():
    builder = pv.builder(2, 4)
    builder._game = {"log": ["0F0", "0F1", "-"], "cap": 1, "split": True, "at": 1}
    assert (builder.moves, builder.memory_cap, builder.split_backward) == ((), 1, True)
    builder.undo()
    assert (builder.moves, builder.memory_cap) == (("0F0", "0F1"), 2)


def solved(builder):
    while action := builder.hint():
        builder.place(action)
    return builder.schedule


@pytest.mark.parametrize("layout", ["line", "loop", "v"])
def test_hints_alone_match_the_best_named_schedule(layout):
    builder = pv.builder(2, 3, split_backward=True, layout=layout)
    yours = pv.simulate(solved(builder)).summary().makespan
    assert yours <= min(rival["makespan"] for rival in builder._rules["rivals"])


def test_hints_finish_a_v_under_a_tight_cap():
    schedule = solved(pv.builder(2, 4, layout="v", memory_cap=3))
    assert max(pv.simulate(schedule).summary().peak_in_flight) <= 3


def test_a_saved_puzzle_has_the_settings_of_the_moment_and_a_par_that_can_be_reached(tmp_path):
    costs = pv.Costs([1, 3], 2, [0.5, 1], transfer=0.25)
    builder = pv.builder(2, 3, costs=costs)
    builder.memory_cap, builder.split_backward = 2, True
    schedule = solved(builder)
    puzzle = find_puzzle(builder.save(tmp_path / "week 3.html"))
    assert (puzzle.costs, puzzle.memory_cap, puzzle.split_backward) == (costs, 2, True)
    assert puzzle.par == pv.simulate(schedule, costs).summary().makespan
    assert puzzle.judge(schedule).solved


def test_a_saved_puzzle_holds_no_answer_unless_asked_to(tmp_path):
    builder = pv.builder(2, 2)
    builder.place(*ONE_F_ONE_B)
    orders = [json.dumps(ONE_F_ONE_B), "0F0 0F1 0B0", '"0F0", "0F1"']
    without = builder.save(tmp_path / "a.html", hints=False).read_text(encoding="utf-8")
    with_all = builder.save(tmp_path / "b.html", moves=True).read_text(encoding="utf-8")
    assert [(order in without, order in with_all) for order in orders] == [(False, True)] * 3
    with pytest.raises(ValueError, match=r"must end in \.html"):
        builder.save(tmp_path / "a.csv")


def test_the_picture_shows_the_moves_where_the_simulator_puts_them():
    builder = pv.builder(2, 2)
    builder.place(*ONE_F_ONE_B[:4])
    drawing = board_drawing(builder._puzzle, builder._draft, 9)
    texts = [shape for shape in drawing.shapes if isinstance(shape, Text)]
    clock = {text.text: text.x for text in texts}
    row = next(text.y for text in texts if text.text == "rank 1")
    in_row = {text.text: text.x for text in texts if text.y == row and text.text != "rank 1"}
    assert in_row == pytest.approx({"F0": (clock["1"] + clock["2"]) / 2, "B0": clock["3"]})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranks": 0}, "at least 1"),
        ({"ranks": 64, "microbatches": 64}, "too many to click"),
        ({"layout": "w"}, "'line', 'loop' or 'v'"),
        ({"layout": "v", "memory_cap": 1}, "at least 2"),
        ({"costs": pv.Costs([1, 2, 3])}, "forward for 3 stages"),
        ({"costs": 2}, "must be a pv.Costs"),
        ({"memory_cap": "3"}, "whole number or None"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        pv.builder(**options)


def test_two_copies_of_a_lesson_in_one_folder_have_a_game_each(tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path))

    def store(notebook, run):
        monkeypatch.setenv("JPY_SESSION_NAME", str(tmp_path / notebook))
        return GameStore({"header": {"msg_id": run}, "metadata": {"cellId": "cell-06"}}, "2 × 4")

    game = Game(["0F0"], None, False, at=1)
    store("mine.ipynb", "first").keep(game)
    assert store("fresh.ipynb", "second").game is None
    assert store("mine.ipynb", "third").game == game
