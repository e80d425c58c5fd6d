"""Finds what was handed in: whose each file is, and which lesson each notebook is a copy of."""

import functools
import io
import json
import os
import re
import zipfile
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pipeviz.workshop.lessons import lesson_files, solution_name, student_copy

File = Path | zipfile.Path

_LARGEST_FILE = 200 * 2**20
_DEEPEST_FOLDER = 8
# Jupyter's backups, the Mac's leftovers, and a virtual environment with our solutions in it.
_IGNORED = re.compile(r"\..*|__MACOSX|__pycache__|site-packages")
# What learning platforms put around a student's name when they name a download.
_PLATFORMS = [
    re.compile(r"(.+_\d+)_assignsubmission_file.*"),  # Moodle
    re.compile(r".+_([^_]+)_attempt_\d{4}(?:-\d\d){5}.*"),  # Blackboard
    re.compile(r"\d+-\d+ - (.+?) - .+"),  # Brightspace
    re.compile(r"([^_]+)(?:_LATE|_late)?(_\d{3,})_\d{3,}_.+"),  # Canvas
]


@dataclass(frozen=True)
class Notebook:
    name: str
    lesson: Path
    code: list[str]  # cell by cell
    prose: str
    folder: Path | None  # where the student's own modules would be
    fault: str = ""  # why it could not be read


@dataclass
class Submission:
    student: str
    notebooks: list[Notebook] = field(default_factory=list)
    tables: dict[str, bytes] = field(default_factory=dict)  # CSV files, by name
    notes: list[str] = field(default_factory=list)


def find_submissions(
    directory: Path, puzzles: Collection[str] = (), ignore: Path | None = None
) -> list[Submission]:
    """One for each student. A folder is a student's; a loose file's name says whose it is."""
    folder = _opened(directory)
    match list(_entries(folder)):
        # A download often unpacks into one folder, with the class inside it.
        case [only] if only.is_dir():
            inside = _by_student(only, only.name, puzzles, ignore)
            if _is_a_class(inside):
                return inside
    return _by_student(folder, directory.resolve().stem, puzzles, ignore)


def _is_a_class(submissions: list[Submission]) -> bool:
    """Or one student's files? A student seldom hands in the same lesson three times."""
    copies = Counter(notebook.lesson for each in submissions for notebook in each.notebooks)
    return max([*copies.values(), sum(bool(each.tables) for each in submissions)]) > 2


def _by_student(
    folder: File, default_name: str, puzzles: Collection[str], ignore: Path | None
) -> list[Submission]:
    suffixes = (".ipynb", ".zip", ".csv") if puzzles else (".ipynb", ".zip")
    ignored = os.path.realpath(ignore) if ignore else None
    found: dict[str, Submission] = {}
    for entry in _entries(folder):
        if isinstance(entry, Path) and os.path.realpath(entry) == ignored:
            continue
        if entry.is_dir():
            student = _named_by_platform(entry.name) or entry.name
        elif entry.name.lower().endswith(suffixes) or _named_by_platform(entry.name):
            student = student_of(entry.name, puzzles) or default_name
        else:
            continue
        _collect(entry, entry.name, found.setdefault(student, Submission(student)))
    return sorted(found.values(), key=lambda each: each.student.casefold())


def student_of(file_name: str, puzzles: Collection[str] = ()) -> str:
    """The student's part of a file's name: "student_01" of "student_01_09_balance (1).ipynb"."""
    if student := _named_by_platform(file_name):
        return student
    stem, _, suffix = file_name.rpartition(".")
    if suffix.lower() == "csv":
        titles = [*map(re.escape, sorted(puzzles, key=len, reverse=True)), "schedule", "puzzle"]
    else:
        titles = [rf"{path.stem}(?:_solution)?" for path in lesson_files()] + [r"lesson[ _-]?\d+"]
    rest = _whole_word("|".join(titles)).sub("", stem).strip(" _-")
    # "(1)" marks a second copy. But with no name at all, only it tells two students apart.
    return re.sub(r"(?<=.)(?:\(\d+\)|-Copy\d+)$", "", rest).strip(" _-")


def puzzle_named_in(file_name: str, puzzles: Collection[str]) -> str | None:
    """The puzzle that a CSV's name ends with, as "tight-v (1).csv" does with "tight-v", not "v"."""
    ending = r"(?: ?\(\d+\)|-\d+)?\.csv$"
    named = (each for each in puzzles if _whole_word(re.escape(each) + ending).search(file_name))
    return max(named, key=len, default=None)


def _whole_word(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![^\W_])(?:{pattern})(?![^\W_])", re.IGNORECASE)


def _named_by_platform(name: str) -> str:
    matches = (pattern.fullmatch(name) for pattern in _PLATFORMS)
    return next(("".join(match.groups()) for match in matches if match), "")


def _opened(file: File) -> File:
    """A zip file is read as the folder that it holds."""
    if isinstance(file, Path) and file.is_dir():
        return file
    try:
        archive = file if isinstance(file, Path) and file.is_file() else io.BytesIO(_read(file))
        return zipfile.Path(zipfile.ZipFile(archive))
    except zipfile.BadZipFile:
        raise ValueError(f"{file.name} is neither a folder nor a zip file") from None


def _entries(folder: File) -> Iterator[File]:
    entries: list[File] = list(folder.iterdir())
    for entry in sorted(entries, key=lambda each: each.name):
        if not _IGNORED.fullmatch(entry.name):
            yield entry


def _collect(file: File, name: str, submission: Submission, depth: int = 0) -> None:
    """Add a file, or all that a folder holds. A file that cannot be read becomes a note."""
    suffix = Path(file.name).suffix.lower()
    try:
        if file.is_dir() or suffix == ".zip":
            for entry in _entries(file if file.is_dir() else _opened(file)):
                if depth < _DEEPEST_FOLDER:
                    inner = f"{name}/{entry.name}" if depth else entry.name
                    _collect(entry, inner, submission, depth + 1)
        elif suffix == ".csv":
            submission.tables[name] = _read(file)
        elif file.name in (solution_name(lesson.name) for lesson in lesson_files()):
            submission.notes.append(f"{name} is our solution, and was left out")
        elif suffix == ".ipynb":
            submission.notebooks.append(_notebook(file, name))
        elif not depth:
            submission.notes.append(f"{name} is not a notebook, a CSV or a zip file")
    except Exception as error:  # a damaged zip file can raise almost anything
        submission.notes.append(f"{name} was left out: {error}")


def _read(file: File) -> bytes:
    if not file.is_file():
        raise ValueError("it is not an ordinary file")
    with file.open("rb") as stream:
        content = stream.read(_LARGEST_FILE + 1)
    if len(content) > _LARGEST_FILE:
        raise ValueError(f"it is larger than {_LARGEST_FILE // 2**20} MiB")
    return content


def _notebook(file: File, name: str) -> Notebook:
    by_name = next((each for each in lesson_files() if each.stem in file.name.lower()), None)
    try:
        # Not by nbformat, which refuses small faults that do not matter here.
        cells = [(c["cell_type"], "".join(c["source"])) for c in json.loads(_read(file))["cells"]]
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        fault = f"it cannot be read as a notebook ({type(error).__name__}: {error})"
        if not by_name:
            raise ValueError(fault) from None
        return Notebook(name, by_name, [], "", None, fault)
    lesson = _lesson_with_lines("\n".join(source for _, source in cells)) or by_name
    if not lesson:
        raise ValueError("it is not one of the lessons")
    code = [source for kind, source in cells if kind == "code"]
    prose = "\n".join(source for kind, source in cells if kind != "code")
    folder = file.parent.resolve() if isinstance(file, Path) else None
    return Notebook(name, lesson, code, prose, folder)


def _lesson_with_lines(text: str) -> Path | None:
    """The lesson that most of these lines come from. Students rename their files."""
    lines = _lines(text)
    shared = Counter({lesson: len(lines & own) for lesson, own in _lines_of_lessons().items()})
    ((lesson, count),) = shared.most_common(1)
    return lesson if count >= 3 else None


@functools.cache
def _lines_of_lessons() -> dict[Path, set[str]]:
    """For each lesson, the lines that no other has."""
    lines = {
        lesson: _lines("\n".join(cell.source for cell in student_copy(lesson).cells))
        for lesson in lesson_files()
    }
    counts = Counter(line for each in lines.values() for line in each)
    return {lesson: {line for line in own if counts[line] == 1} for lesson, own in lines.items()}


def _lines(text: str) -> set[str]:
    return {line.strip() for line in text.splitlines() if len(line.strip()) > 20}
