"""Draws shapes with matplotlib: for PNG and PDF files, and on an Axes of the user's own.

It never touches pyplot, so it opens no window and leaves no figure behind.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache
from io import BytesIO
from itertools import compress, groupby
from typing import Any

import matplotlib
from matplotlib.artist import Artist
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.collections import PathCollection
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, fontManager
from matplotlib.path import Path as Outline
from matplotlib.text import Text as Label
from matplotlib.textpath import text_to_path
from matplotlib.transforms import Affine2D, Transform
from msgspec.structs import replace
from PIL import Image

from pipeviz.views.drawing.geometry import rounded
from pipeviz.views.drawing.lettering import BASELINE, printable
from pipeviz.views.drawing.shapes import DASHES, Box, Drawing, Path, Point, Shape, Text
from pipeviz.views.drawing.theme import FONTS, PATTERNS, Theme

PIXELS_PER_INCH = 96
POINTS_PER_PIXEL = 72 / PIXELS_PER_INCH
_HATCHES = {"stripes": "////", "squares": "++", "dots": "...", "bars": "||||"}
_ALIGNMENTS = {"start": "left", "middle": "center", "end": "right"}


def render(drawing: Drawing, theme: Theme, file_format: str, scale: float = 1) -> bytes:
    """The drawing as a "png" or "pdf" file; a PNG has `scale` dots for each pixel."""
    if file_format == "pdf":
        return pdf_pages([drawing], theme)
    file = BytesIO()
    _save(drawing, theme, file, "png", scale)
    return file.getvalue()


def pdf_pages(drawings: Iterable[Drawing], theme: Theme) -> bytes:
    """One PDF, with a page for each drawing. Its text stays text."""
    file = BytesIO()
    with (
        matplotlib.rc_context({"pdf.fonttype": 42}),
        PdfPages(file, metadata={"CreationDate": None}) as pages,
    ):
        for drawing in drawings:
            _save(drawing, theme, pages, "pdf", 1)
    return file.getvalue()


def _save(drawing: Drawing, theme: Theme, file: Any, file_format: str, scale: float) -> None:
    # The user's own style must not crop the page.
    with matplotlib.rc_context({"savefig.bbox": "standard"}):
        _figure(drawing, theme, scale).savefig(
            file, format=file_format, dpi="figure", facecolor=theme["background"], transparent=False
        )


def animation_frame(drawing: Drawing, theme: Theme, scale: float) -> Image.Image:
    """The drawing as an image. Setting text is slow, so frames share their labels as outlines."""
    texts = [shape for shape in drawing.shapes if isinstance(shape, Text)]
    others = tuple(shape for shape in drawing.shapes if not isinstance(shape, Text))
    figure = _figure(replace(drawing, shapes=others), theme, scale)
    colours = [to_rgba(theme[text.fill], text.opacity) for text in texts]
    letters = PathCollection([*map(_lettered, texts)], facecolors=colours, linewidths=0, snap=False)
    figure.axes[0].add_collection(letters, autolim=False)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    pixels = bytes(canvas.buffer_rgba())
    return Image.frombytes("RGBA", canvas.get_width_height(), pixels).convert("RGB")


def _figure(drawing: Drawing, theme: Theme, scale: float) -> Figure:
    inches = drawing.width / PIXELS_PER_INCH, drawing.height / PIXELS_PER_INCH
    figure = Figure(inches, dpi=PIXELS_PER_INCH * scale, facecolor=theme["background"])
    figure.set_layout_engine("none")
    ax = figure.add_axes((0, 0, 1, 1), xlim=(0, drawing.width), ylim=(drawing.height, 0))
    ax.set_axis_off()
    for artist in artists(drawing.shapes, theme, ax.transData):
        ax.add_artist(artist)
    return figure


def _lettered(text: Text) -> Outline:
    """The outline of a text's letters, in its place."""
    outline, width = _letters(printable(text.text), text.bold)
    size = text.size * _font()[1] / text_to_path.FONT_SCALE
    left = text.x - width * size * {"start": 0, "middle": 0.5, "end": 1}[text.anchor]
    place = Affine2D().scale(size, -size).translate(left, text.y + BASELINE * text.size)
    return outline.transformed(place)


@lru_cache(maxsize=1024)
def _letters(words: str, bold: bool) -> tuple[Outline, float]:
    weight = "bold" if bold else "normal"
    font = FontProperties(family=_font()[0], weight=weight, size=text_to_path.FONT_SCALE)
    width, _, _ = text_to_path.get_text_width_height_descent(words, font, ismath=False)
    vertices, codes = text_to_path.get_text_path(font, words)
    return Outline(vertices, codes), width


def artists(shapes: Sequence[Shape], theme: Theme, transform: Transform) -> Iterator[Artist]:
    """The shapes for matplotlib, with all text on top; `transform` places their pixels."""
    outlined = [shape for shape in shapes if isinstance(shape, Box | Path)]
    # One collection draws thousands of shapes at once, but it can have only one pattern.
    for role, group in groupby(outlined, lambda shape: shape.fill in PATTERNS and shape.fill):
        for collection in _collections(list(group), theme, role or None):
            collection.set_transform(transform)
            yield collection
    families, narrowing = _font()
    for text in shapes:
        if isinstance(text, Text):
            yield Label(
                text.x,
                text.y + BASELINE * text.size,
                printable(text.text),
                transform=transform,
                color=theme[text.fill],
                alpha=text.opacity,
                family=families,
                size=text.size * narrowing * POINTS_PER_PIXEL,
                weight="bold" if text.bold else "normal",
                ha=_ALIGNMENTS[text.anchor],
                va="baseline",
                parse_math=False,
                usetex=False,
            )


@cache
def _font() -> tuple[list[str], float]:
    """The font families, and a factor on the size that keeps labels as narrow as measured."""
    installed = {font.name for font in fontManager.ttflist}
    found = [name for name in FONTS if name in installed][:1]
    return [*found, "DejaVu Sans"], 1 if found else 0.86


def _collections(
    shapes: list[Box | Path], theme: Theme, patterned: str | None
) -> Iterable[PathCollection]:
    def colours(roles: Iterable[str | None]) -> list[tuple[float, float, float, float]]:
        return [
            to_rgba(theme[role], shape.opacity) if role else (0, 0, 0, 0)
            for role, shape in zip(roles, shapes, strict=True)
        ]

    outlines = [_outline(shape) for shape in shapes]
    fills = colours(shape.fill for shape in shapes)
    if patterned:  # the ground, then the pattern, and last the outline
        yield PathCollection(outlines, facecolors=fills, linewidths=0, snap=False)
        for opacity in {shape.opacity for shape in shapes}:
            yield PathCollection(
                list(compress(outlines, (shape.opacity == opacity for shape in shapes))),
                facecolors="none",
                edgecolors=to_rgba(theme[f"{patterned}_pattern"], opacity),
                linewidths=0,
                hatch=_HATCHES[PATTERNS[patterned]],
            )
    yield PathCollection(
        outlines,
        facecolors="none" if patterned else fills,
        edgecolors=colours(shape.stroke for shape in shapes),
        linewidths=[shape.weight * POINTS_PER_PIXEL if shape.stroke else 0 for shape in shapes],
        linestyles=[_line_style(shape) for shape in shapes],
        capstyle="round",
        joinstyle="round",
        snap=False,
    )


def _line_style(shape: Box | Path) -> tuple[float, tuple[float, ...] | None]:
    # matplotlib measures dashes in line widths.
    return 0, tuple(length / shape.weight for length in DASHES[shape.dash]) or None


def _outline(shape: Box | Path) -> Outline:
    points: Sequence[Point]
    if isinstance(shape, Path):
        points, curved, closed = shape.points, shape.curved, shape.fill is not None
    else:
        points, curved, closed = _around(shape), shape.radius > 0, True
    codes = [Outline.MOVETO] + [Outline.CURVE4 if curved else Outline.LINETO] * (len(points) - 1)
    if closed:
        return Outline([*points, points[0]], [*codes, Outline.CLOSEPOLY])
    return Outline(points, codes)


def _around(box: Box) -> Sequence[Point]:
    left, top, right, bottom = box.x, box.y, box.x + box.width, box.y + box.height
    corners = [(right, top), (right, bottom), (left, bottom), (left, top)]
    if not box.radius:
        return corners
    start = ((left + right) / 2, top)
    return rounded([start, *corners, start], min(box.radius, box.width / 2, box.height / 2))
