"""Reads rows as people type them in Python, and as PyTorch holds and prints them.

["0F0", "0B0"]    "F0 B0"    "Rank 0: [0F0, None, 0SEND_F0, 0B0]"    {0: [...], 1: [...]}
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from pipeviz.schedules.spelling import Cell, Row, Sheet, looks_like_action, quoted

_RANK = r"(?:rank|stage|device|gpu|worker|p)\s*([0-9]+)\]?\s*:?"
# What may stand before a row: "rank 0:", "[rank0]:" or "{0:".
_LABEL = re.compile(rf"\s*[{{\[]?\s*(?:{_RANK}|([0-9]+)\s*:)", re.I)
# A pair in its brackets, or else a word between spaces and punctuation.
_CELL = re.compile(r"\([^()]*\)\w*|[^\s,|\[\]{}'\"]+")
_FILLER = re.compile(r"[-_.·…>→]*")  # what people put between cells, or where a rank is idle
_END_OF_LIST = re.compile(r"\](?!:)\s*,?")  # "[rank0]:" is a label
_COLUMN = re.compile(r"Rank [0-9]+")  # a heading of PyTorch's table of steps


class _TypedCell(Cell):
    """Its row is a rank and its column a position, both counted from 0 as Python does."""

    def __str__(self) -> str:
        return f"{position_of(self)}: {quoted(self.text)}"


def position_of(cell: Cell) -> str:
    """Where an action was typed. Idle cells and communication have positions too."""
    return f"rank {cell.row}, position {cell.column}"


def read_typed(rows: Any) -> Sheet:
    """Read a list of rows, a dict of them by rank, or all of them in one text."""
    return Sheet((_read_row(rank, row) for rank, row in enumerate(_by_rank(rows))), {"BW": "B"})


def _by_rank(rows: Any) -> list[Any]:
    if isinstance(rows, str) and any(map(looks_like_action, _CELL.findall(rows.upper()))):
        rows = _rows_of_text(rows)
    if isinstance(rows, Mapping) and all(str(rank).isdecimal() for rank in rows):
        return _in_order(list(map(int, rows)), list(rows.values()))  # JSON makes its keys strings
    if isinstance(rows, str | bytes | Mapping) or not isinstance(rows, Iterable):
        raise TypeError(
            f"Schedule takes a list with one row of actions per rank, not {rows!r:.40}; "
            "for a published one, use Schedule.named(name, ranks, microbatches)"
        )
    rows = list(rows)
    labels = [_LABEL.match(row) if isinstance(row, str) else None for row in rows]
    if not any(labels):
        return rows
    return _in_order(
        [int(label[1] or label[2]) if label else at for at, label in enumerate(labels)],
        [row[label.end() :] if label else row for row, label in zip(rows, labels, strict=True)],
    )


def _in_order(labels: list[int], rows: list[Any]) -> list[Any]:
    if sorted(labels) not in (list(range(len(rows))), list(range(1, len(rows) + 1))):
        raise ValueError(
            f"the rows are labelled {labels!r:.60}: label the {len(rows)} rows "
            f"0 to {len(rows) - 1}, each once, or label none"
        )
    return [row for _, row in sorted(zip(labels, rows, strict=True))]


def _rows_of_text(text: str) -> list[str]:
    """A row is a list in brackets, a column of PyTorch's table of steps, or else a line."""
    lines = [line for line in text.splitlines() if line.strip()]
    if len(lines) > 1 and lines[1].lstrip().startswith("Step "):
        return _columns(lines)
    parts = _END_OF_LIST.split(text) if _END_OF_LIST.search(text) else lines
    return [part for part in parts if _CELL.search(part)]


def _columns(lines: list[str]) -> list[str]:
    """Idle cells are blank, so only its place on the line tells whose a cell is."""
    starts = [title.start() for title in _COLUMN.finditer(lines[0])] or [0]
    columns: list[list[str]] = [[] for _ in starts]
    for line in lines[1:]:
        line = line.partition("<--")[0]  # where PyTorch points at an error
        first = line.find(":") + 2
        for cell in _CELL.finditer(line, first):
            offsets = [abs(start - starts[0] + first - cell.start()) for start in starts]
            columns[offsets.index(min(offsets))].append(cell[0])
    return [" ".join(column) for column in columns]


def _read_row(rank: int, row: Any) -> Row:
    # An action, ours or PyTorch's, is a named tuple: it could pass for a row.
    if hasattr(row, "_fields") or not isinstance(row, Iterable):
        raise TypeError(f"the row of rank {rank} must be a list of actions, not {row!r:.40}")
    # Reading an Action from its text checks its fields too.
    texts = _CELL.findall(row) if isinstance(row, str) else map(str, row)
    cells = (_TypedCell(rank, position, text) for position, text in enumerate(texts))
    found = Row(cell for cell in cells if not _FILLER.fullmatch(cell.text))
    found.check_communication(rank)
    return found
