"""The process that grades one notebook. It runs the student's cells, and calls our checks itself.

Nothing that the notebook says about its checks is used: not its calls, and not its outputs.
"""

import ast
import ctypes
import json
import linecache
import os
import re
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil
from IPython.core.inputtransformer2 import TransformerManager

from pipeviz.workshop import checks
from pipeviz.workshop.checks.verdict import describe_error
from pipeviz.workshop.exercises import Exercise, check_called_by, names_defined
from pipeviz.workshop.grading.originals import Originals
from pipeviz.workshop.grading.sheet import Mark

Namespace = dict[str, Any]
_PR_SET_CHILD_SUBREAPER = 36


class Grader:
    """Checks an answer after each cell that defines it, and at the end. Once right, it stays so."""

    def __init__(self, exercises: Sequence[Exercise], log: Callable[..., None]) -> None:
        self.log = log
        self.unsolved = list(exercises)
        self.given = {each.name: _given_values(each) for each in exercises}
        self.originals = Originals()
        # Pickle and dataclasses look for a notebook's classes in `__main__`.
        main = sys.modules["__main__"] = ModuleType("__main__")
        self.namespace = vars(main)
        self.namespace.update(get_ipython=lambda: _Shell(self.namespace), display=print)
        self.checked_since_last_cell: set[str] = set()

    def grade(self, cells: Sequence[str]) -> None:
        errors: dict[int, BaseException] = {}
        waiting = dict(enumerate(cells, start=1))
        # A cell that stands above what it needs gets another turn, as long as that helps.
        while waiting:
            for number, source in waiting.items():
                errors.pop(number, None)
                if self.unsolved and (error := self._run(number, source)):
                    errors[number] = error
            again = {n: cells[n - 1] for n in errors if isinstance(errors[n], NameError)}
            waiting = again if len(again) < len(waiting) else {}

        for exercise in list(self.unsolved):
            if not self._is_answered(exercise):
                self.log(exercise=exercise.name, mark=_why_unanswered(exercise, cells, errors))
            elif exercise.name not in self.checked_since_last_cell:
                self._check(exercise)

    def _run(self, number: int, source: str) -> BaseException | None:
        self.log(running=f"in code cell {number}")
        self.checked_since_last_cell.clear()
        before = dict(self.namespace)
        try:
            defined = run_cell(source, self.namespace, f"<code cell {number}>")
        except BaseException as error:  # `exit()` too
            return error
        defined |= self.namespace.keys() - before.keys()  # as by a magic
        for exercise in list(self.unsolved):
            if defined & set(exercise.answers) and self._is_answered(exercise):
                self._check(exercise)
        return None

    def _is_answered(self, exercise: Exercise) -> bool:
        return all(name in self.namespace for name in exercise.answers)

    def _check(self, exercise: Exercise) -> None:
        self.log(running=f"in the answer to {exercise.name}")
        self.checked_since_last_cell.add(exercise.name)
        if replaced := self.originals.restore():
            self.log(note=f"it changed pipeviz, which was undone: {', '.join(replaced[:3])}")
        answers = {name: self.namespace[name] for name in exercise.answers}
        try:
            verdict = eval(exercise.call, self.given[exercise.name] | answers | {"checks": checks})
            mark = Mark(verdict.status, verdict.message if verdict.status == "wrong" else "")
        except BaseException as error:
            mark = Mark("wrong", f"The answer {describe_error(error)}")
        self.log(exercise=exercise.name, mark=mark)
        if mark.status == "right":
            self.unsolved.remove(exercise)


def run_cell(source: str, namespace: Namespace, name: str = "<cell>") -> set[str]:
    """Run a cell without its calls of checks. Returns the names that it defines."""
    source = TransformerManager().transform_cell(source)
    try:
        tree = ast.parse(source, name)
    except SyntaxError:  # a mangled call of a check must not cost the answer above it
        source = re.split(r"(?m)^checks\b", source)[0]
        tree = ast.parse(source, name)
    tree.body = [statement for statement in tree.body if not check_called_by(statement)]
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    exec(compile(tree, name, "exec"), namespace)
    return names_defined(source)


def _given_values(exercise: Exercise) -> Namespace:
    """What the check takes besides the answer, from our cells and not from the student's."""
    namespace = {"__name__": "lesson"}
    for cell in exercise.given_cells:
        run_cell(cell, namespace)
    return namespace


def _why_unanswered(
    exercise: Exercise, cells: Sequence[str], errors: dict[int, BaseException]
) -> Mark:
    for number, error in errors.items():
        if set(exercise.answers) & set(re.findall(r"\w+", cells[number - 1])):
            return Mark("error", f"Code cell {number} {describe_error(error)}")
    return Mark("missing", f"No cell defines {', '.join(exercise.answers)}.")


class _Shell:
    """Stands in for IPython. Magics that wrap code run it; `%pip`, `!` and the rest do nothing."""

    def __init__(self, namespace: Namespace) -> None:
        self.namespace = namespace

    def run_cell_magic(self, magic: str, line: str, cell: str) -> None:
        if magic in ("time", "capture"):
            run_cell(cell, self.namespace)

    def run_line_magic(self, magic: str, line: str) -> None:
        self.run_cell_magic(magic, "", line)

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *args, **kwargs: None


def _end(after: psutil.Process | None = None) -> None:
    """End this process and its children, whatever threads the notebook has left running."""
    if after:
        after.wait()
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    os._exit(0)


def main(job_file: str, log_file: str) -> None:
    # If `pipeviz grade` itself is killed, an endless notebook must not outlive it.
    threading.Thread(target=_end, args=[psutil.Process().parent()], daemon=True).start()
    if sys.platform == "linux":  # a grandchild whose parent ends becomes our child, and is found
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    job = json.loads(Path(job_file).read_text())
    with open(log_file, "a") as file:

        def log(**entry: Any) -> None:
            file.write(json.dumps(entry) + "\n")
            file.flush()

        try:
            grader = Grader([Exercise(**each) for each in job["exercises"]], log)
            sys.path.append(job["modules"])
            sys.dont_write_bytecode = True
            grader.grade(job["cells"])
            log(finished=True)
        except Exception as error:
            log(note=f"grading {describe_error(error)}")
    _end()


if __name__ == "__main__":
    main(*sys.argv[1:])
