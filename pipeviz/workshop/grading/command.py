"""Finds the submissions, grades them while it shows each result, and writes the sheet."""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import click

from pipeviz.disk import encodable, replacing
from pipeviz.puzzles import LADDER, Puzzle, find_puzzle
from pipeviz.trace.wording import counted
from pipeviz.workshop.grading.assignment import Assignment
from pipeviz.workshop.grading.process import Limits
from pipeviz.workshop.grading.sheet import as_csv
from pipeviz.workshop.grading.submissions import find_submissions
from pipeviz.workshop.lessons import lessons_numbered


def grade_class(
    directory: Path,
    output: Path,
    lesson_numbers: Sequence[int],
    puzzle_names: Sequence[str],
    limits: Limits,
    jobs: int,
) -> None:
    """Write a row for each student in `directory` to `output`."""
    if output.suffix.lower() != ".csv":
        raise ValueError(f"the grades are a CSV: give a name that ends in .csv, not {output.name}")
    puzzles = dict(map(_named_puzzle, puzzle_names))
    submissions = find_submissions(directory, puzzles, ignore=output)
    handed_in = {each.lesson for submission in submissions for each in submission.notebooks}
    assignment = Assignment(lessons_numbered(lesson_numbers) or sorted(handed_in), puzzles, limits)
    if not (submissions and assignment.columns):
        raise ValueError(
            f"{directory} holds no copy of a lesson. Give the folder that holds the students' "
            "folders or files; for schedule CSVs, name their puzzle with --puzzle"
        )
    if assignment.lessons and not find_spec("torch"):
        raise ModuleNotFoundError(name="torch")

    click.echo(f"Grading {counted(len(submissions), 'student')}. This runs their code.")
    rows = []
    with replacing(output) as scratch, closing(assignment.grade(submissions, jobs)) as graded:
        scratch.touch()  # if it cannot be written, say so now and not in an hour
        for row in graded:
            rows.append(row)
            counts = Counter(row.mark(column).status for column in assignment.columns)
            said = ", ".join(f"{count} {status}" for status, count in counts.most_common())
            remark = " (see notes)" if row.notes else ""
            click.echo(encodable(f"  {row.student}: {said}{remark}"))
        scratch.write_bytes(encodable(as_csv(rows, assignment.columns)).encode())
    click.echo(f"Wrote {output}")


def _named_puzzle(given: str) -> tuple[str, Puzzle]:
    """A puzzle, with the name under which its page downloads an answer."""
    puzzle = find_puzzle(given)
    rungs = (name for name, rung in LADDER.items() if rung.puzzle is puzzle)
    return next(rungs, Path(given).stem), puzzle
