"""The marks of a class, and the CSV that holds them."""

import csv
import io
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

# From best to worst. docs/grading.md says what each means.
Status = Literal["right", "wrong", "open", "timeout", "error", "missing"]

_LONGEST_NOTE, _LONGEST_CELL = 400, 30_000  # a spreadsheet's cell holds 32,767 characters
# What a spreadsheet would take for a formula, a number, a date or a truth value.
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_NOT_TEXT = re.compile(rf"[\W\d]|(true|false)$|{_MONTH}[-/ .]*\d[-/ ,\d]*$", re.IGNORECASE)


class Mark(NamedTuple):
    status: Status
    reason: str = ""
    makespan: float | None = None  # of a schedule that keeps its puzzle's rules


@dataclass
class Row:
    student: str
    marks: dict[str, Mark] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def enter(self, column: str, mark: Mark) -> None:
        """Write a mark down, unless the column has a better one."""
        marks = [self.marks.get(column, mark), mark]
        self.marks[column] = min(marks, key=lambda each: get_args(Status).index(each.status))

    def mark(self, column: str) -> Mark:
        return self.marks.get(column, Mark("missing"))

    @property
    def right(self) -> int:
        return sum(mark.status == "right" for mark in self.marks.values())


def as_csv(rows: Sequence[Row], columns: Sequence[str]) -> str:
    """The sheet. It begins with the mark by which Excel knows UTF-8."""
    text = io.StringIO()
    writer = csv.writer(text)
    puzzles = [column for column in columns if column.startswith("puzzle ")]
    timed = [f"{column} makespan" for column in puzzles]
    writer.writerow(["student", "right", "out of", *columns, *timed, "notes"])
    for row in rows:
        marks = {column: row.mark(column) for column in columns}
        reasons = [f"{column}: {mark.reason}" for column, mark in marks.items() if mark.reason]
        notes = " | ".join(map(_one_line, row.notes + reasons))[:_LONGEST_CELL]
        writer.writerow(
            [
                _as_text(row.student),
                row.right,
                len(columns),
                *(mark.status for mark in marks.values()),
                *(marks[each].makespan and f"{marks[each].makespan:g}" for each in puzzles),
                _as_text(notes),
            ]
        )
    return "\N{BYTE ORDER MARK}" + text.getvalue()


def _one_line(note: str) -> str:
    return textwrap.shorten(re.sub(r"[\0-\x1f]", " ", note), _LONGEST_NOTE, placeholder=" …")


def _as_text(text: str) -> str:
    """An apostrophe keeps "=1+1" from being run, and "007" from becoming 7."""
    return f"'{text}" if _NOT_TEXT.match(text) else text
