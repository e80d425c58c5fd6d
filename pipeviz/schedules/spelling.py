"""What one cell can say, in a file or in a row written in Python.

2F5    F5    (0F7;7B3)OVERLAP_F_B    2SEND_F5    2UNSHARD    None
"""

import re
from collections.abc import Iterable
from typing import NamedTuple, cast

from pipeviz.schedules.actions import Action, Pair
from pipeviz.schedules.checks import MAX_ACTIONS
from pipeviz.schedules.kinds import Kind

_MAX_DIGITS = len(str(MAX_ACTIONS - 1))
_SHOWN = 40  # characters of a cell that a message repeats

_ACTION = re.compile(r"([0-9]+)([FRBIW])([0-9]+)")
# Pictures leave the stage out where it is the rank.
_WORK = re.compile(r"(?:([0-9]+)\s*|(?=[FBIW]+[0-9]))(BW|[FBIWR])\s*([0-9]+)")
_ADDED = re.compile(r"R[0-9]+|[0-9]*U[0-9]*")  # as pictures label them
_PAIR = re.compile(r"\(([^;()]*);([^;()]*)\)\s*OVERLAP[_ ]F[_ ]B")
_COMMUNICATION = re.compile(
    r"([0-9]{1,9})\s*(?:WAIT[_ ])?(?:(?:SEND|RECV)[_ ][FB]\s*([0-9]{1,9})|UNSHARD|RESHARD"
    r"|REDUCE[_ ]GRAD)"
)
_IDLE = "NONE"  # how PyTorch prints a clock in which a rank does nothing


class Cell(NamedTuple):
    """Text, and its row and column in a file, counted from 1 as a spreadsheet does."""

    row: int
    column: int
    text: str

    def __str__(self) -> str:
        return f"row {self.row}, column {self.column} ({quoted(self.text)})"


class Spelled(NamedTuple):
    """An action as its cell spells it. Without a `stage`, it is for the stage of its rank."""

    stage: int | None
    letters: str
    microbatch: int
    cell: Cell


class Row:
    """The work in a row of cells. A ValueError names the first cell that makes no sense."""

    def __init__(self, cells: Iterable[Cell]) -> None:
        self.work: list[Spelled] = []
        # The first cell of communication that names each stage, and each micro-batch.
        self._stages: dict[int, Cell] = {}
        self._microbatches: dict[int, Cell] = {}
        for cell in cells:
            text = cell.text.upper()
            if match := _COMMUNICATION.fullmatch(text):
                self._stages.setdefault(int(match[1]), cell)
                if match[2]:
                    self._microbatches.setdefault(int(match[2]), cell)
            elif pair := _PAIR.fullmatch(text):
                self.work += [_spelled(half.strip(), cell) for half in pair.groups()]
            elif text != _IDLE:
                self.work.append(_spelled(text, cell))

    def check_communication(self, rank: int) -> None:
        """Sends, receives and sharding follow from the work, so they must be about that work."""
        stages = {rank if each.stage is None else each.stage for each in self.work}
        if idle := self._stages.keys() - stages:
            cell = self._stages[min(idle)]
            raise ValueError(f"{cell} is for a stage that does no work in this row")
        if unseen := self._microbatches.keys() - {each.microbatch for each in self.work}:
            cell = self._microbatches[min(unseen)]
            raise ValueError(f"{cell} is for a micro-batch that this row never works on")


class Sheet:
    """The actions of each rank, the cell that each came from, and the overlapped pairs.

    `meaning` translates the letters of an older dialect.
    """

    def __init__(self, rows: Iterable[Row], meaning: dict[str, Kind]) -> None:
        self.rows: list[list[Action]] = []
        self.cells: list[list[Cell]] = []
        self.pairs: list[Pair] = []
        for rank, row in enumerate(rows):
            actions: list[Action] = []
            cells: list[Cell] = []
            for stage, letters, microbatch, cell in row.work:
                kind = meaning.get(letters, cast(Kind, letters))
                actions.append(Action(rank if stage is None else stage, kind, microbatch))
                if cells and cells[-1] is cell:
                    self.pairs.append((actions[-2], actions[-1]))
                cells.append(cell)
            self.rows.append(actions)
            self.cells.append(cells)


def parse_action(text: str) -> Action:
    """Read ``2F5``, exactly as an action prints: a stage, a kind and a micro-batch."""
    if not (match := _ACTION.fullmatch(text)):
        raise ValueError(
            f"{quoted(text)} is not an action: write a stage, one of F, B, I and W, "
            "and a micro-batch, as in 2F5"
        )
    stage, kind, microbatch = match.groups()
    _check_range(match, quoted(text))
    return Action(int(stage), cast(Kind, kind), int(microbatch))


def looks_like_action(text: str) -> bool:
    """Whether upper-case text is work, a pair or communication."""
    return any(pattern.fullmatch(text) for pattern in (_WORK, _PAIR, _COMMUNICATION))


def quoted(text: str) -> str:
    """What a user wrote, short enough for a message."""
    return repr(text if len(text) <= _SHOWN else text[:_SHOWN] + "…")


def _spelled(text: str, cell: Cell) -> Spelled:
    if match := _WORK.fullmatch(text):
        _check_range(match, cell)
        stage, letters, microbatch = match.groups()
        return Spelled(int(stage) if stage else None, letters, int(microbatch), cell)
    if _ADDED.fullmatch(text):
        raise ValueError(
            f"{cell} is not an action that rows hold: leave out recomputes (R) and updates (U), "
            "which checkpoint= and steps= add"
        )
    raise ValueError(
        f"{cell} is not an action. A cell holds one, such as 2F5 (stage 2, forward, micro-batch 5; "
        "also B, I and W), F5 for the stage of its rank, 2SEND_F5 or (0F7;7B3)OVERLAP_F_B"
    )


def _check_range(action: re.Match[str], where: Cell | str) -> None:
    if max(map(len, action.groups(""))) > _MAX_DIGITS:
        raise ValueError(
            f"{where} is out of range: a schedule holds at most {MAX_ACTIONS:,} actions"
        )
