"""PyTorch's schedule CSV: one row per rank, one action per cell.

    0F0,0SEND_F0,,(0F1;3B0)OVERLAP_F_B,...

Blank cells are padding. Communication follows from the rest, so it is checked and left out. An
older dialect spells our B as ``BW`` and our I as ``B``.
"""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, islice
from typing import NamedTuple

from pipeviz.disk import PathLike, read_limited, write_atomically
from pipeviz.schedules.actions import Action, Pair, Rows
from pipeviz.schedules.checks import MAX_ACTIONS, MAX_STAGES, check_size, count_replicas
from pipeviz.schedules.communication import with_communication
from pipeviz.schedules.kinds import Kind
from pipeviz.schedules.spelling import Cell, Row, Sheet, Spelled, looks_like_action
from pipeviz.schedules.spreadsheet import read_cells

MAX_BYTES = 64 * 2**20
MAX_CELLS = 4 * MAX_ACTIONS
MAX_TITLE_CELLS = 50_000

_DIALECTS: dict[str, dict[Kind, str]] = {"current": {}, "old": {"B": "BW", "I": "B"}}
# A kind's letter between two digits: enough to count the actions before reading them.
_ROUGH_ACTION = re.compile(rb"[FBIWfbiw](?<=[0-9].)[Ww]?[0-9]")
# "2", "rank 2" or "GPU 2: 0F0": its number, and what follows a colon.
_LABEL = re.compile(
    r"(?:(?:PP[ _]?)?RANK|R|GPU|DEVICE|WORKER|STAGE|PP?)?[ _#:-]*([0-9]{1,6})\s*(?::\s*(.*))?"
)
# Perhaps an action with a typing error, as "0X0". But "1F1B" and "4x8" are not meant as actions.
_LIKE_AN_ACTION = re.compile(r"\b[0-9]+(?!x)[A-Za-z_]+[0-9](?![Bb]\b)")


class _Line(NamedTuple):
    """One row of the file. `label` is the number in a first cell such as "rank 2"."""

    first: Cell
    label: int | None
    row: Row


def read_rows(path: PathLike) -> Sheet:
    """Read either dialect. A ValueError names the file and the cell at fault."""
    data = read_limited(path, MAX_BYTES)
    try:
        # Counting is far quicker than reading. Without its zero bytes, UTF-16 looks like ASCII.
        check_size(_ROUGH_ACTION.subn(b"", data.replace(b"\0", b""))[1])
        rows = _in_rank_order(_read_lines(read_cells(data, MAX_CELLS)))
        return Sheet(rows, _meaning([each for row in rows for each in row.work]))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def write_rows(
    rows: Rows,
    path: PathLike,
    *,
    pairs: Sequence[Pair] = (),
    communication: bool = False,
    dialect: str = "current",
) -> None:
    """Write what PyTorch loads: its "compute_only" format, or "compute_comms" if asked."""
    if dialect not in _DIALECTS:
        raise ValueError(f"dialect must be 'current' or 'old', not {dialect!r}")
    first_halves = {first for first, _ in pairs}

    def cells(row: Iterable[Action | str]) -> Iterator[str]:
        first_half = None
        for item in row:
            if isinstance(item, str):
                # A send between the two halves of a pair makes them two cells.
                yield from filter(None, (first_half, item))
                first_half = None
                continue
            text = f"{item.stage}{_DIALECTS[dialect].get(item.kind, item.kind)}{item.microbatch}"
            if first_half:
                yield f"({first_half};{text})OVERLAP_F_B"
                first_half = None
            elif item in first_halves:
                first_half = text
            else:
                yield text

    output = io.StringIO()
    blocks = pairs if count_replicas(rows) > 1 else ()
    spelled = with_communication(rows, blocks) if communication else rows
    csv.writer(output).writerows(map(cells, spelled))
    write_atomically(path, output.getvalue())


def _read_lines(cells: Iterable[Cell]) -> list[_Line]:
    """The rows below the titles. Cells are judged as they come, so junk is refused early."""
    lines: list[_Line] = []
    seen: dict[str, Cell] = {}
    room_for_titles = MAX_TITLE_CELLS
    for _, row in groupby(cells, key=lambda cell: cell.row):
        start = list(islice(row, MAX_TITLE_CELLS + 1))
        if lines or not _is_title(start):
            label, rest = _without_label(start)
            lines.append(_Line(start[0], label, Row(_each_once(chain(rest, row), seen))))  # noqa: B031
        elif (room_for_titles := room_for_titles - len(start)) < 0:
            raise ValueError(
                f"none of the first {MAX_TITLE_CELLS:,} cells holds an action such as 0F0, "
                "so this is not a schedule CSV"
            )
        if len(lines) > MAX_STAGES:
            raise ValueError(f"a schedule holds at most {MAX_STAGES:,} stages, and so as many rows")
    if not lines:
        raise ValueError("no row holds actions such as 0F0, so this is not a schedule CSV")
    return lines


def _is_title(row: list[Cell]) -> bool:
    """Whether a row at the top holds words, as opposed to actions with typing errors in them."""
    if any(looks_like_action(cell.text.upper()) for cell in _without_label(row)[1]):
        return False
    return sum(len(_LIKE_AN_ACTION.findall(cell.text)) for cell in row) < 2


def _without_label(row: list[Cell]) -> tuple[int | None, list[Cell]]:
    """The number in a label such as "rank 2", and the rest of its row."""
    match = _LABEL.fullmatch(row[0].text.upper())
    if not match:
        return None, row
    same_cell = [row[0]._replace(text=match[2].strip("'\""))] if match[2] else []
    return int(match[1]), same_cell + row[1:]


def _each_once(cells: Iterable[Cell], seen: dict[str, Cell]) -> Iterator[Cell]:
    """Refuse a doubled cell at once, so that a file of one repeated cell is not read to its end."""
    for cell in cells:
        text = cell.text.upper()
        # A cell without a stage, such as F0, may come once in each row.
        key = text if text.lstrip("( ")[:1].isdigit() else f"{text} in row {cell.row}"
        may_repeat = text.endswith(("SHARD", "GRAD", "NONE"))
        if not may_repeat and seen.setdefault(key, cell) is not cell:
            raise ValueError(f"{cell} is doubled: it is already at {seen[key]}")
        yield cell


def _in_rank_order(lines: list[_Line]) -> list[Row]:
    """The rows, in the order that their labels give."""
    labels = [line.label for line in lines if line.label is not None]
    lowest = 1 if min(labels, default=0) == 1 and len(labels) == len(lines) else 0
    by_rank: dict[int, Row] = {}
    for position, (first, label, row) in enumerate(lines):
        rank = position if label is None else label - lowest
        row.check_communication(rank)
        if not row.work:
            raise ValueError(f"{first} labels a row that has no actions")
        if rank in by_rank or rank >= len(lines):
            raise ValueError(
                f"{first} begins a row whose rank is unclear: "
                f"label the {len(lines)} rows 0 to {len(lines) - 1}, each once, or label none"
            )
        by_rank[rank] = row
    return [by_rank[rank] for rank in range(len(lines))]


def _meaning(entries: list[Spelled]) -> dict[str, Kind]:
    """How to translate this file's letters; a ValueError if it could be in either dialect."""
    first = {entry.letters: entry for entry in reversed(entries)}
    if "I" in first and "BW" in first:
        raise ValueError(
            f"{first['BW'].cell} is in the old dialect and {first['I'].cell} in the current one, "
            "so a B could be either the full backward or the input gradient; write BW as B"
        )
    if "I" in first or not ("BW" in first or ("W" in first and "B" in first)):
        return {}
    if "BW" not in first:
        split = {(entry.stage, entry.microbatch) for entry in entries if entry.letters == "W"}
        for entry in entries:
            if entry.letters == "B" and (entry.stage, entry.microbatch) not in split:
                raise ValueError(
                    f"{entry.cell} is ambiguous. With a W at {first['W'].cell} and no I anywhere, "
                    "B is the old dialect's input gradient, but this one has no W. "
                    "Write B for a full backward, and I and W for its halves"
                )
    return {old: kind for kind, old in _DIALECTS["old"].items()}
