"""A lesson's exercises, as its committed notebook states them.

An exercise is a cell with a solution, whose last statement is `checks.some_check(...)`. In that
call, the names that the cell defines are the student's answers. The other names are given by
earlier cells.
"""

import ast
import functools
import symtable
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pipeviz.workshop.lessons import read_lesson

# Exercises that were asked differently in the first release: words that only those copies have,
# and the check that they called.
_EARLIER_CHECKS = {
    "copies_saved_per_skip": ("How many fewer copies of skips does one", "copies_saved"),
    "own_class": ("that you care about as an `nn.Sequential`", "own_model"),
}


@dataclass(frozen=True)
class Exercise:
    name: str  # of its check
    call: str  # such as "checks.balance(model, balance)"
    answers: Sequence[str]  # ["balance"]
    given_cells: Sequence[str]  # the cells that make `model`

    def as_asked_in(self, prose: str) -> "Exercise":
        """The exercise as a student's copy with this text asks it."""
        words, check = _EARLIER_CHECKS.get(self.name, ("", ""))
        if words and words in prose:
            return replace(self, call=self.call.replace(self.name, check))
        return self


@functools.cache
def exercises_of(lesson: Path) -> tuple[Exercise, ...]:
    """The exercises of a committed lesson, in order."""
    cells = [cell.source for cell in read_lesson(lesson).cells if cell.cell_type == "code"]
    exercises = []
    for index, cell in enumerate(cells):
        if "SOLUTION" in cell:
            call = ast.parse(cell).body[-1]
            if not (name := check_called_by(call)):
                raise ValueError(f"{lesson.name}: an exercise's cell must end with `checks.…(…)`")
            used, own = names_used(call) - {"checks"}, names_defined(cell)
            given_cells = cells_that_make(used - own, cells[:index])
            exercises.append(Exercise(name, ast.unparse(call), sorted(used & own), given_cells))
    return tuple(exercises)


def check_called_by(statement: ast.stmt) -> str | None:
    """The check's name, if the statement is `checks.some_check(...)`."""
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(ast.Name("checks"), name))):
            return name
    return None


def names_defined(source: str) -> set[str]:
    """The global names that this code assigns, defines or imports."""
    symbols = symtable.symtable(source, "<cell>", "exec").get_symbols()
    return {each.get_name() for each in symbols if each.is_assigned() or each.is_imported()}


def names_used(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def cells_that_make(names: set[str], cells: Sequence[str]) -> list[str]:
    """The last cell that defines each name, and in turn those that these cells need."""
    needed: list[str] = []
    for cell in reversed(cells):
        if names & (defined := names_defined(cell)):
            needed.insert(0, cell)
            names = (names - defined) | names_used(ast.parse(cell))
    return needed
