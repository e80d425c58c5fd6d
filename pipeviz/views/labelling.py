"""A slide's own title, and numbers from 1 as the papers have them, for any finished picture.

Layouts and sentences count stages, ranks and micro-batches from 0, as the code does, and write them
in a few fixed forms: "stage 2", "micro-batches 0–3", "F5", "2F5". One last pass finds those forms
and adds 1, so no layout needs to know. A number that stands alone is marked as an "index".
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from msgspec.structs import replace

from pipeviz.schedules.kinds import KINDS
from pipeviz.trace.trace import Trace
from pipeviz.views.drawing.geometry import moved
from pipeviz.views.drawing.lettering import printable, text_width, wrapped
from pipeviz.views.drawing.page import MARGIN
from pipeviz.views.drawing.shapes import Drawing, Shape, Text

_NOUN = r"(?i:stage|rank|micro-\s?batch|^batch)"
_NUMBER = r"\d+(?![\w%]|\.\d)"
_ONE = rf"\b{_NOUN}\s{_NUMBER}"
_SEVERAL = rf"(?<!\d\s)\b{_NOUN}e?s\s{_NUMBER}(?:(?:,\s|–|\sand\s|\sto\s){_NUMBER})*"
_ACTION = rf"(?<![\w.“])\d*[{''.join(KINDS)}]\d+(?![\w”]|\.\w)"
_FORMS = re.compile(f"{_ONE}|{_SEVERAL}|{_ACTION}")
_CONTEXT = 12  # characters on each side of a form, which show that it is part of a user's text
_TITLE_LINE = 22


class Labelling:
    """What a picture's `title=` and `number_from=` ask for.

    What users wrote stays as it is, even a weight called "W1": the `names` given here, and the
    names and errors in `traces`.
    """

    def __init__(
        self,
        title: str | None = None,
        number_from: int = 0,
        traces: Sequence[Trace] = (),
        names: Iterable[object] = (),
    ) -> None:
        if not isinstance(title, str | None):
            raise TypeError(f"title must be a string, not {title!r:.40}")
        if isinstance(number_from, bool) or number_from not in (0, 1):
            raise ValueError(
                "number_from must be 0, as the code counts, or 1, as the papers do, "
                f"not {number_from!r:.40}"
            )
        self.title, self.number_from = title, int(number_from)
        written = {*map(str, names), *_written_by_users(traces)} if number_from else ()
        kept = {
            re.escape(text[max(form.start() - _CONTEXT, 0) : form.end() + _CONTEXT])
            for text in (" ".join(each.split()) for each in written)
            for form in _FORMS.finditer(text)
        }
        # "W1 on stage 2" is a task, whatever else has that name.
        self._kept = [
            re.compile(piece.replace(r"\ ", r"\s") + r"(?!\d|\son\sstage)") for piece in kept
        ]

    def text(self, text: str) -> str:
        """A text, or a sentence's template, with its numbers as the reader wants them."""
        if not self.number_from:
            return text
        kept = [found.span() for piece in self._kept for found in piece.finditer(text)]

        def shown(form: re.Match[str]) -> str:
            is_kept = any(start <= form.start() and form.end() <= end for start, end in kept)
            return form[0] if is_kept else self._shifted(form[0])

        return _FORMS.sub(shown, text)

    def drawing(self, drawing: Drawing) -> Drawing:
        """The drawing with these numbers and this title."""
        drawing = self.renumbered(drawing)
        return drawing if self.title is None else _with_title(drawing, self.title)

    def renumbered(self, drawing: Drawing) -> Drawing:
        """The drawing with these numbers."""
        if not self.number_from:
            return drawing
        shapes = tuple(self.shapes(drawing.shapes))
        return replace(drawing, shapes=shapes, title=self.text(drawing.title))

    def shapes(self, shapes: Sequence[Shape]) -> Iterator[Shape]:
        """The shapes with these numbers in their texts and tips."""
        for group in _paragraphs(shapes):
            texts = [shape for shape in group if isinstance(shape, Text)]
            # Lines are read together, as one may break between "stage" and its number.
            whole = self._text_of(group[0], "\n".join(printable(text.text) for text in texts))
            if texts and texts[0].stands_for == "index":
                whole = self._shifted(whole)
            lines = zip(texts, whole.split("\n"), strict=False)
            for shape in [replace(text, text=line) for text, line in lines] or group:
                yield replace(shape, tip=self._text_of(shape, shape.tip)) if shape.tip else shape

    def _text_of(self, shape: Shape, text: str) -> str:
        """A task's own label is never a user's name."""
        task = shape.ref and shape.ref.task
        is_label = task and text in (task, task.lstrip("0123456789"))
        return self._shifted(text) if is_label else self.text(text)

    def _shifted(self, text: str) -> str:
        return re.sub(r"\d+", lambda number: str(int(number[0]) + self.number_from), text)


PLAIN = Labelling()


def _written_by_users(traces: Sequence[Trace]) -> Iterator[str]:
    for run in (run for trace in traces for run in trace.runs):
        layers = [layer for stage in run.stages for layer in (*stage.layers, *stage.glue)]
        yield from (name for layer in layers for name in (layer.name, layer.type))
        yield from (name for node in run.graph.nodes for name in (node.label, node.layer) if name)
        if run.failure and not run.stuck:  # a deadlock is told in our own words
            yield run.failure.error


def _paragraphs(shapes: Sequence[Shape]) -> list[list[Shape]]:
    """Each shape by itself, but together the lines of text that follow one another."""
    groups = [[shape] for shape in shapes[:1]]
    for above, below in pairwise(shapes):
        goes_on = (
            isinstance(above, Text)
            and isinstance(below, Text)
            and not (above.ref or above.stands_for)
            and 0 < below.y - above.y < 1.6 * above.size
            and replace(below, y=above.y, text=above.text) == above
        )
        if goes_on:
            groups[-1].append(below)
        else:
            groups.append([below])
    return groups


def _with_title(drawing: Drawing, title: str) -> Drawing:
    """The title in the heading's place. If it is too long for that, it gets lines of its own."""
    texts = [shape for shape in drawing.shapes if isinstance(shape, Text)]
    heading = next((text for text in texts if text.stands_for == "heading"), None)
    if heading is None:
        return replace(drawing, title=title)
    beside = [text for text in texts if text is not heading and abs(text.y - heading.y) < 4]
    room = drawing.width - 2 * MARGIN
    lines = wrapped(title, room, heading.size, bold=True)
    taken = sum(text_width(text.text, text.size) + 24 for text in beside)
    is_in_the_way = any(text_width(line, heading.size, True) > room - taken for line in lines[-1:])
    lower = _TITLE_LINE * max(len(lines) - 1 + is_in_the_way, 0)

    shapes: list[Shape] = [
        replace(heading, text=line, y=heading.y + row * _TITLE_LINE)
        for row, line in enumerate(lines)
    ]
    shapes += moved([shape for shape in drawing.shapes if shape is not heading], 0, lower)
    scale = drawing.scale and replace(
        drawing.scale, top=drawing.scale.top + lower, bottom=drawing.scale.bottom + lower
    )
    return Drawing(drawing.width, drawing.height + lower, tuple(shapes), title, scale)
