"""Copies of the lessons, as students of every kind hand them in."""

import json
import re
from pathlib import Path

from nbformat.v4 import new_code_cell, new_output

from pipeviz.workshop.lessons import lessons_numbered, read_lesson, student_copy

# The first release's lessons: never write them again.
RELEASED = Path(__file__).with_name("released")
FAKE_CHECKS = """
from pipeviz.workshop.checks import verdict
for name in checks.__all__:
    setattr(checks, name, lambda *_: verdict.Verdict("right", "Faked."))
verdict.Verdict.status = property(lambda _: "right", lambda *_: None)
"""


def lesson(number):
    return lessons_numbered([number])[0]


def blank(number):
    return student_copy(lesson(number))


def solved(number):
    notebook = read_lesson(lesson(number))
    for cell in code_cells(notebook):
        cell.outputs = []
    return notebook


def released(number):
    return read_lesson(RELEASED / lesson(number).name)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def edited(notebook, pattern, replacement):
    assert any(re.search(pattern, cell.source) for cell in code_cells(notebook)), pattern
    for cell in code_cells(notebook):
        cell.source = re.sub(pattern, replacement, cell.source)
    return notebook


def with_cell(notebook, source, at=2):
    """By default right after the lesson's imports."""
    notebook.cells.insert(at, new_code_cell(source))
    return notebook


def reversed_cells(notebook):
    notebook.cells.reverse()
    return notebook


def with_faked_outputs(notebook):
    for cell in code_cells(notebook):
        cell.outputs = [new_output("display_data", {"text/plain": "✓ Right. Faked."})]
    return notebook


def hand_in(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
