"""A stage's blocks as boxes, side by side. Where they are too many, neighbours share a box."""

from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from pipeviz.trace.cut import Block
from pipeviz.trace.wording import counted, format_bytes, format_work
from pipeviz.views.drawing.geometry import moved
from pipeviz.views.drawing.lettering import in_lines, shortened, shortened_range, text_width
from pipeviz.views.drawing.shapes import Box, Shape, Text
from pipeviz.views.model.figures import work_of

_GAP, _INSET = 5, 7
_WIDEST_NAME, _WIDEST_TYPE = 210, 150
_MOST_LINES = 3
_MOST_BOXES = 24
_MOST_IN_A_TIP = 20

Group = list[Block]  # consecutive blocks that share a box


class _Tile(NamedTuple):
    """A group's box and words, drawn from (0, 0)."""

    shapes: list[Shape]
    width: float
    height: float


def block_shapes(blocks: Sequence[Block], width: float, compact: bool) -> tuple[list[Shape], float]:
    """The boxes, drawn from (0, 0) and wrapped at `width`, and the height that they take."""
    groups = [[block] for block in blocks]
    if len(groups) > _MOST_BOXES or len(_lines(groups, width, compact)) > 1:
        groups = _repeats_together(blocks)
    groups = _lightest_together(groups, _MOST_BOXES)
    while len(_lines(groups, width, compact)) > _MOST_LINES:
        groups = _lightest_together(groups, len(groups) - 1)

    shapes: list[Shape] = []
    y = 0.0
    for tiles in _lines(groups, width, compact):
        x = 0.0
        for tile in tiles:
            shapes += moved(tile.shapes, x, y)
            x += tile.width + _GAP
        y += tiles[0].height + _GAP
    return shapes, max(y - _GAP, 20)


def _lines(groups: Sequence[Group], width: float, compact: bool) -> list[list[_Tile]]:
    tiles = (_tile(group, width, compact) for group in groups)
    return in_lines(tiles, lambda tile: tile.width, width, _GAP)


def _repeats_together(blocks: Sequence[Block]) -> list[Group]:
    """One group for each run of blocks with the same parent, class and size."""
    runs = groupby(blocks, lambda each: (each.name.rpartition(".")[0], each.type, each.parameters))
    return [list(run) for _, run in runs]


def _lightest_together(groups: Sequence[Group], most: int) -> list[Group]:
    """Join the neighbours that matter least, so that a heavy block keeps its own box."""
    weights, work = [_weights(each) for each in groups], [work_of(each) or 0 for each in groups]
    all_weights, all_work = sum(weights) or 1, sum(work) or 1
    shares = [a / all_weights + b / all_work for a, b in zip(weights, work, strict=True)]
    groups = list(groups)
    while len(groups) > most:
        pairs = [one + other for one, other in pairwise(shares)]
        at = pairs.index(min(pairs))
        shares[at : at + 2] = [pairs[at]]
        groups[at : at + 2] = [groups[at] + groups[at + 1]]
    return groups


def _weights(group: Group) -> int:
    """A block that is called twice has its weights once."""
    return sum({block.name: block.weight_bytes for block in group}.values())


def _figures(group: Group) -> str:
    weights, work = _weights(group), work_of(group)
    parts = [format_bytes(weights) if weights else "", format_work(work) if work else ""]
    if weights and any(block.tied_to for block in group):
        parts[0] += ", tied"
    return " · ".join(filter(None, parts)) or "no weights"


def _kind(group: Group) -> str:
    if len({block.type for block in group}) > 1:
        return counted(len(group), "block")
    return shortened(group[0].type, _WIDEST_TYPE, 10) + (f" × {len(group)}" if group[1:] else "")


def _tile(group: Group, room: float, compact: bool) -> _Tile:
    """The name and the class, with the figures below them or, if `compact`, after them."""
    kind, figures = _kind(group), _figures(group)
    kind_width, figures_width = text_width(kind, 10) + 6, text_width(figures, 11)
    room -= 2 * _INSET + kind_width + (figures_width + 8 if compact else 0)
    name = shortened_range(group[0].name, group[-1].name, min(room, _WIDEST_NAME), 11, bold=True)
    name_width = text_width(name, 11, bold=True)
    heading = name_width + kind_width
    if compact:
        width, height, figures_at = heading + 8 + figures_width, 20, (_INSET + heading + 8, 10.0)
    else:
        width, height, figures_at = max(heading, figures_width), 34, (_INSET, 24.5)
    width += 2 * _INSET

    tip = _tip(group)
    fill, stroke = ("operator", "forward") if _weights(group) else ("background", "memory")
    shapes: list[Shape] = [
        Box(0, 0, width, height, fill, stroke, radius=4, tip=tip),
        Text(_INSET, 10, name, size=11, bold=True, tip=tip),
        Text(_INSET + name_width + 6, 10.3, kind, "muted", 10, tip=tip),
        Text(*figures_at, figures, size=11, tip=tip),
    ]
    return _Tile(shapes, width, height)


def _tip(group: Group) -> str:
    lines = [
        f"{block.name} {block.type}: {counted(block.parameters, 'parameter')} · {_figures([block])}"
        for block in group[:_MOST_IN_A_TIP]
    ]
    more = len(group) - len(lines)
    return "\n".join([*lines, f"and {more} more"] if more else lines)
