"""Each lesson has one source, its committed notebook. The copies that people get are made here.

In a code cell, comments mark what a student must write. In the student's copy it becomes `...`:

    # BEGIN SOLUTION: what to do
    any number of lines
    # END SOLUTION

    name = value  # SOLUTION: what to give
"""

import re
from collections.abc import Iterable
from pathlib import Path

import nbformat
from nbformat import NotebookNode

_BLOCK = re.compile(
    r"^(?P<indent> *)# BEGIN SOLUTION: (?P<task>.+)\n(?P<code>(?:.*\n)+?) *# END SOLUTION$",
    re.MULTILINE,
)
_VALUE = re.compile(r"^(?P<name>.+? = )(?P<code>.+?)  # SOLUTION: (?P<task>.+)$", re.MULTILINE)
_LINK = re.compile(r"(?<=\]\()\d\d_\w+\.ipynb(?=\))")


def lesson_files() -> list[Path]:
    """The lessons in order. A wheel has them inside this package, a checkout at its top."""
    here = Path(__file__).resolve().parent
    for folder in (here / "notebooks", here.parents[1] / "notebooks"):
        if files := sorted(folder.glob("[0-9][0-9]_*.ipynb")):
            return files
    raise FileNotFoundError(f"the lessons are missing from {here}: install pipeviz again")


def lessons_numbered(numbers: Iterable[int | str]) -> list[Path]:
    """The lessons with these numbers, such as 4 or "04", in order."""
    lessons = {path.name[:2]: path for path in lesson_files()}
    asked = {str(number).zfill(2) for number in numbers}
    if unknown := asked - lessons.keys():
        raise ValueError(f"there is no lesson {min(unknown)}: they go from 00 to {max(lessons)}")
    return [path for number, path in lessons.items() if number in asked]


def read_lesson(path: Path) -> NotebookNode:
    """A lesson as it is committed: with its solutions, their marks, and pictures."""
    return nbformat.read(path, as_version=4)


def student_copy(path: Path) -> NotebookNode:
    """The lesson with its exercises open, and no output to give a prediction away."""
    notebook = read_lesson(path)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            source = _BLOCK.sub(r"\g<indent>...  # YOUR CODE: \g<task>", cell.source)
            cell.source = _VALUE.sub(r"\g<name>...  # YOUR ANSWER: \g<task>", source)
            cell.outputs, cell.execution_count = [], None
    return notebook


def solution_copy(path: Path) -> NotebookNode:
    """The lesson as it is, but linking to the other solutions."""
    notebook = read_lesson(path)
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            cell.source = _LINK.sub(lambda link: solution_name(link[0]), cell.source)
    return notebook


def solution_name(name: str) -> str:
    """What a lesson's solution is called, so that it can lie beside the student's copy."""
    return name.replace(".ipynb", "_solution.ipynb")
