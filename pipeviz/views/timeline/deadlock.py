"""Where a schedule sticks: the actions that never run, and the circle in which they wait."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial

from pipeviz.schedules.actions import Action
from pipeviz.schedules.deadlock import find_cycle
from pipeviz.trace.run import Run
from pipeviz.trace.timing import extra_waits, rows_of
from pipeviz.views.drawing.geometry import arrow, arrowhead
from pipeviz.views.drawing.lettering import text_width
from pipeviz.views.drawing.page import Key
from pipeviz.views.drawing.shapes import Box, Path, Shape, Text
from pipeviz.views.timeline.overlays import LaneFrame, Overlay

_GAP = 20  # between two boxes, with room for an arrow
_FOLLOWING = 3  # how many of a rank's actions are shown, if the cycle needs no later one
_red_arrow = partial(arrow, colour="failure", weight=1.8)


class Deadlock:
    """Dashed boxes after the end of each lane. They have no times, so all are one size."""

    def __init__(self, run: Run) -> None:
        left = rows_of(run, run.stuck)
        self._cycle = find_cycle(left, extra_waits(run, run.stuck))
        needed = {need for _, need in self._cycle}
        self._rows = [_shortened(row, needed) for row in left]
        # What stands in front of a needed action, in its row, is part of the cycle too.
        self._in_cycle = {
            earlier
            for row in self._rows
            for at, action in enumerate(row)
            if action in needed
            for earlier in filter(None, row[: at + 1])
        }
        self._box = max(text_width(str(action), 12, bold=True) for action in run.stuck) + 16
        self.width = (self._box + _GAP) * max(map(len, self._rows))

    def overlay(self, frame: LaneFrame) -> Overlay:
        """The boxes and the arrows, to the right of the frame's scale."""
        edge = frame.scale.right + 2
        shapes: list[Shape] = [
            Path(((edge, frame.scale.top), (edge, frame.scale.bottom)), "failure", dash="dashed")
        ]
        boxes: dict[Action, Box] = {}
        for row, top in zip(self._rows, frame.tops, strict=True):
            for column, action in enumerate(row):
                x = edge + _GAP / 2 + column * (self._box + _GAP)
                box = _untimed_box(x, top, self._box, frame.height, action in self._in_cycle)
                if action:
                    boxes[action] = box
                    shapes.append(box)
                if frame.height >= 12:
                    middle = x + self._box / 2, top + frame.height / 2
                    colour, text = box.stroke or "ink", str(action or "…")
                    shapes.append(Text(*middle, text, colour, 12, "middle", bold=True))
        for place, (waiting, needed) in enumerate(self._cycle):
            in_front = self._cycle[(place + 1) % len(self._cycle)][0]
            shapes += _waits_for(boxes[waiting], boxes[needed])
            shapes += _comes_after(boxes[needed], boxes[in_front], self._box + _GAP)
        keys = [
            Key([_untimed_box(-9, -6, 18, 12, False)], "never runs"),
            Key([_untimed_box(-9, -6, 18, 12, True)], "in the cycle"),
            Key(_red_arrow((-9, 0), (9, 0)), "waits for"),
        ]
        return Overlay(shapes, keys)


def _shortened(row: Sequence[Action], needed: Collection[Action]) -> list[Action | None]:
    """A rank's next few actions and the needed one. None stands for any that are left out."""
    shown: list[Action | None] = []
    for place, action in enumerate(row):
        if place < _FOLLOWING or action in needed:
            shown.append(action)
        elif shown[-1]:
            shown.append(None)
    return shown


def _untimed_box(x: float, y: float, width: float, height: float, in_cycle: bool) -> Box:
    if in_cycle:
        return Box(x, y, width, height, "background", "failure", 4, 2)
    return Box(x, y, width, height, "background", "muted", 4, 1, "dashed")


def _waits_for(waiting: Box, needed: Box) -> list[Shape]:
    """An arrow to another lane, or an arch above its own."""
    start_x, end_x = waiting.x + 0.65 * waiting.width, needed.x + 0.35 * needed.width
    if waiting.y == needed.y:
        peak = waiting.y - 18
        arch = (start_x, waiting.y), (start_x, peak), (end_x, peak), (end_x, needed.y)
        return [Path(arch, "failure", curved=True, weight=1.8), arrowhead(*arch[2:], "failure")]
    if waiting.y < needed.y:
        return _red_arrow(
            (start_x, waiting.y + waiting.height), (end_x + 0.3 * needed.width, needed.y)
        )
    return _red_arrow((start_x - 0.3 * waiting.width, waiting.y), (end_x, needed.y + needed.height))


def _comes_after(later: Box, first: Box, pitch: float) -> Iterator[Shape]:
    """On one rank, each action waits for the one before it."""
    y = later.y + later.height / 2
    for column in range(round((later.x - first.x) / pitch)):
        x = later.x - column * pitch
        yield from _red_arrow((x - 1, y), (x - _GAP + 1, y))
