"""What is graded, and how one student's files become a row of marks."""

import math
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event

from pipeviz.puzzles import Puzzle
from pipeviz.schedules.schedule import Schedule
from pipeviz.workshop.exercises import exercises_of
from pipeviz.workshop.grading.process import Limits, run_checks
from pipeviz.workshop.grading.sheet import Mark, Row
from pipeviz.workshop.grading.submissions import Notebook, Submission, puzzle_named_in


@dataclass
class Assignment:
    """What is graded: these lessons, and these puzzles by name."""

    lessons: Sequence[Path]
    puzzles: Mapping[str, Puzzle]
    limits: Limits
    _cancelled: Event = field(default_factory=Event)

    @property
    def columns(self) -> list[str]:
        """One for each exercise, such as "09 balance", and one for each puzzle."""
        exercises = [column for lesson in self.lessons for column in _columns_of(lesson)]
        return exercises + [f"puzzle {name}" for name in self.puzzles]

    def grade(self, submissions: Sequence[Submission], jobs: int) -> Generator[Row, None, None]:
        """Each student's row, in order. `jobs` students are graded side by side."""
        with ThreadPoolExecutor(jobs) as pool:
            try:
                yield from pool.map(self._row, submissions)
            finally:
                self._cancelled.set()  # after Ctrl+C, no notebook may run on
                pool.shutdown(cancel_futures=True)

    def _row(self, submission: Submission) -> Row:
        row = Row(submission.student, notes=list(submission.notes))
        for lesson in self.lessons:
            self._grade_lesson(lesson, submission, row)
        for name, puzzle in self.puzzles.items():
            marks = [
                _judge(puzzle, file, content)
                for file, content in submission.tables.items()
                if puzzle_named_in(file, self.puzzles) in (name, None)
            ]
            for mark in sorted(marks, key=lambda mark: mark.makespan or math.inf):
                row.enter(f"puzzle {name}", mark)
        return row

    def _grade_lesson(self, lesson: Path, submission: Submission, row: Row) -> None:
        notebooks = [each for each in submission.notebooks if each.lesson == lesson]
        if len(notebooks) > 1:
            names = ", ".join(each.name for each in notebooks)
            row.notes.append(f"Several copies of one lesson, and the best answers count: {names}")
        for notebook in notebooks:
            if self._cancelled.is_set():
                return
            marks, notes = self._marks(notebook)
            row.notes += [f"{notebook.name}: {note}" for note in notes]
            for column, mark in zip(_columns_of(lesson), marks, strict=True):
                row.enter(column, mark)

    def _marks(self, notebook: Notebook) -> tuple[list[Mark], list[str]]:
        fault = notebook.fault
        if not fault:
            try:
                return run_checks(notebook, self.limits, self._cancelled)
            except (OSError, TypeError, KeyError) as error:  # it may have spoilt its own log
                fault = f"it could not be graded ({type(error).__name__}: {error})"
        return [Mark("error")] * len(exercises_of(notebook.lesson)), [fault]


def _columns_of(lesson: Path) -> list[str]:
    return [f"{lesson.name[:2]} {exercise.name}" for exercise in exercises_of(lesson)]


def _judge(puzzle: Puzzle, name: str, content: bytes) -> Mark:
    with TemporaryDirectory() as folder:  # it may have come from a zip file
        path = Path(folder, "answer.csv")
        path.write_bytes(content)
        try:
            schedule = Schedule.from_csv(path)
        except ValueError as error:
            return Mark("error", str(error).replace(str(path), name))
    judgement = puzzle.judge(schedule)
    if judgement.solved:
        return Mark("right", makespan=judgement.makespan)
    return Mark("wrong", f"{name}: {judgement.message}", judgement.makespan)
