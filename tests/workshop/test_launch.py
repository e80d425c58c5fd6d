import os
import shutil
import sys

import nbformat
import pytest
from click.testing import CliRunner

from pipeviz.cli import main
from pipeviz.workshop.lessons import lesson_files, student_copy

NAMES = [path.name for path in lesson_files()]


def workshop(*arguments):
    result = CliRunner().invoke(main, ["workshop", *map(str, arguments)])
    assert result.exit_code == 0, result.output
    return result.output


def test_marked_code_becomes_a_blank_and_the_rest_stays(tmp_path):
    source = (
        "def f():\n    # BEGIN SOLUTION: first\n    a = 1\n\n    b = 2\n    # END SOLUTION\n"
        "    c = 3\n    # BEGIN SOLUTION: second\n    return c\n    # END SOLUTION\n"
        'd["e"] = g(h=4)  # SOLUTION: a number'
    )
    path = tmp_path / "lesson.ipynb"
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)]), path)
    assert student_copy(path).cells[0].source == (
        "def f():\n    ...  # YOUR CODE: first\n    c = 3\n    ...  # YOUR CODE: second\n"
        'd["e"] = ...  # YOUR ANSWER: a number'
    )


def test_it_writes_what_is_missing_and_never_over_anyones_work(tmp_path):
    folder = tmp_path / "new földer" / "class"
    assert f"Wrote {len(NAMES)} notebooks" in workshop(folder, "--no-launch")
    assert sorted(os.listdir(folder)) == NAMES
    fresh = (folder / NAMES[3]).read_bytes()
    (folder / NAMES[1]).write_text("my work")
    (folder / NAMES[3]).unlink()

    output = workshop(folder, "--no-launch")
    assert "Wrote 1 notebook " in output and f"Kept {len(NAMES) - 1}" in output
    assert (folder / NAMES[1]).read_text() == "my work"
    assert (folder / NAMES[3]).read_bytes() == fresh


def test_solutions_lie_beside_the_student_copies_and_link_to_each_other(tmp_path):
    workshop(tmp_path, "--no-launch")
    workshop(tmp_path, "--no-launch", "--solutions")
    assert len(os.listdir(tmp_path)) == 2 * len(NAMES)
    solution = (tmp_path / "01_microbatches_solution.ipynb").read_text("utf-8")
    assert "microbatches = 27" in solution and "(02_clock_cycles_solution.ipynb)" in solution
    assert "microbatches = ..." in (tmp_path / "01_microbatches.ipynb").read_text("utf-8")


@pytest.mark.parametrize(("flags", "launches"), [([], 1), (["--no-launch"], 0)])
def test_jupyterlab_opens_on_the_tour_unless_told_not_to(tmp_path, monkeypatch, flags, launches):
    calls = []
    monkeypatch.setattr("jupyterlab.labapp.LabApp.launch_instance", lambda argv: calls.append(argv))
    workshop(tmp_path, *flags)
    folder, tour = f"--ServerApp.root_dir={tmp_path.resolve()}", "/lab/tree/00_tour.ipynb"
    assert calls == [[folder, f"--LabApp.default_url={tour}"]] * launches


def test_if_jupyterlab_refuses_to_start_it_says_how_to_go_on(tmp_path, monkeypatch):
    monkeypatch.setattr("jupyterlab.labapp.LabApp.launch_instance", lambda argv: sys.exit(1))
    result = CliRunner().invoke(main, ["workshop", str(tmp_path)])
    assert result.exit_code == 1
    assert f'-m jupyterlab "{tmp_path.resolve()}"' in result.output


def test_it_shows_what_is_finished_and_opens_the_first_lesson_that_is_not(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr("jupyterlab.labapp.LabApp.launch_instance", lambda argv: calls.extend(argv))
    workshop(tmp_path, "--no-launch")
    for number in 0, 1, 3:
        shutil.copy(lesson_files()[number], tmp_path)
    half_done = tmp_path / NAMES[3]
    half_done.write_bytes(half_done.read_bytes().replace("✓ Right. L".encode(), b"Not yet. L"))
    (tmp_path / NAMES[4]).write_text("[]")

    lines = [" ".join(line.split()) for line in workshop(tmp_path).splitlines()]
    assert lines[2:7] == [
        "✓ 00_tour 1 of 1 right",
        "✓ 01_microbatches 1 of 1 right",
        "○ 02_clock_cycles 0 of 1 right",
        "○ 03_same_training 1 of 4 right",
        "○ 04_fork_and_join cannot be read",
    ]
    assert calls[-1].endswith(NAMES[2])
    for path in lesson_files():
        shutil.copy(path, tmp_path)
    assert "Every lesson is finished" in workshop(tmp_path, "--no-launch")
