"""The frame of every picture: a heading above, and the legend and the assumptions below.

Parts are put under each other, so that none can cover another.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from pipeviz.views.drawing.geometry import moved
from pipeviz.views.drawing.lettering import in_lines, shortened, text_width, wrapped
from pipeviz.views.drawing.shapes import Box, Drawing, Shape, Text, TimeScale

MARGIN = 16
WIDTH = 900  # a notebook's column
_SWATCH = 22  # the width of a legend's sample


class Key(NamedTuple):
    """One entry of a legend: a sample, drawn around (0, 0), and what it means."""

    sample: Sequence[Shape]
    label: str


def fill_key(fill: str, label: str, stroke: str | None = None) -> Key:
    """The legend's entry for a filled box."""
    return Key([Box(-9, -6, 18, 12, fill, stroke, radius=2)], label)


class Page:
    """Shapes collected from top to bottom; `y` is where the next part begins."""

    def __init__(self, width: float, title: str) -> None:
        self.width = width
        self.title = title
        self.y: float = MARGIN
        self.shapes: list[Shape] = []

    def heading(self, subtitle: str, figures: str = "") -> None:
        """The title, with the main figures at its right if they fit, and a line below."""
        room = self.width - 2 * MARGIN
        title = shortened(self.title, room, 16, bold=True)
        self.shapes.append(
            Text(MARGIN, self.y + 9, title, size=16, bold=True, stands_for="heading")
        )
        if figures and text_width(title, 16, bold=True) + text_width(figures, 13) + 24 < room:
            self.shapes.append(Text(MARGIN + room, self.y + 10, figures, size=13, anchor="end"))
        elif figures:
            subtitle = f"{figures} · {subtitle}"
        self.y += 22
        self.note(subtitle)
        self.y += 8

    def note(self, text: str, fill: str = "muted") -> None:
        """A paragraph, broken into lines."""
        for line in wrapped(text, self.width - 2 * MARGIN, 12):
            self.shapes.append(Text(MARGIN, self.y + 8, line, fill))
            self.y += 17

    def legend(self, keys: Iterable[Key]) -> None:
        """The keys side by side, on as many lines as they need."""
        room, indent = self.width - 2 * MARGIN, _SWATCH + 5
        keys = [Key(sample, shortened(label, room - indent, 12)) for sample, label in keys]
        for line in in_lines(keys, lambda key: indent + text_width(key.label, 12), room, gap=14):
            x: float = MARGIN
            for sample, label in line:
                self.shapes += moved(sample, x + _SWATCH / 2, self.y + 8)
                self.shapes.append(Text(x + indent, self.y + 8, label))
                x += indent + text_width(label, 12) + 14
            self.y += 20
        self.y += 2 if keys else 0

    def drawing(self, scale: TimeScale | None = None) -> Drawing:
        """The finished page."""
        return Drawing(self.width, self.y + MARGIN - 4, tuple(self.shapes), self.title, scale)


def notice(title: str, message: str) -> Drawing:
    """A picture of one sentence, for a run in which a view finds nothing to show."""
    page = Page(640, title)
    page.heading(message)
    return page.drawing()


def stacked(drawings: Sequence[Drawing]) -> Drawing:
    """Several drawings under each other, with the title and the time scale of the first."""
    shapes: list[Shape] = []
    height = 0.0
    for drawing in drawings:
        shapes += moved(drawing.shapes, 0, height)
        height += drawing.height
    width = max(drawing.width for drawing in drawings)
    return replace(drawings[0], width=width, height=height, shapes=tuple(shapes))
