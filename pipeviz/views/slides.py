"""A run as a series of pictures, one per clock: files for a lecture, or the frames of a GIF."""

from collections.abc import Iterator
from io import BytesIO
from math import ceil
from pathlib import Path

from pipeviz.disk import write_atomically
from pipeviz.trace.explanations import Explanation, TaskExplainer, explain_gap, explain_run
from pipeviz.trace.explanations.sentences import moment, rank_names
from pipeviz.trace.playback import counts_clocks, stops
from pipeviz.trace.trace import Trace
from pipeviz.views.cursor import graph_at, timeline_at
from pipeviz.views.drawing.lettering import shortened, text_width
from pipeviz.views.drawing.page import MARGIN, WIDTH, stacked
from pipeviz.views.drawing.picture import Picture
from pipeviz.views.drawing.shapes import Drawing, Shape, Text
from pipeviz.views.drawing.theme import theme_named
from pipeviz.views.graph import graph_drawing
from pipeviz.views.labelling import PLAIN, Labelling
from pipeviz.views.timeline import Span, timeline_drawing

_MAX_SLIDES = 1000
_OTHER_FORMATS = (".pptx", ".ppt", ".key", ".odp", ".svg", ".png", ".gif", ".html", ".zip")
_MAX_FRAMES = 60  # a longer run's GIF skips clocks evenly
_CAPTIONED_RANKS = 8
_WIDEST_GRAPH = 1200
_GRAPH_TASKS = 64
_LINE = 19
_GIF_SCALE = 1.25
_FRAME_MS, _LONGEST_GIF_MS, _LAST_FRAME_MS = 700, 24_000, 2500


class Slides:
    """The timeline, what each rank is doing and why, and the graph where it is small enough."""

    def __init__(
        self, trace: Trace, axis: str, window: Span | None = None, labelling: Labelling = PLAIN
    ) -> None:
        self._labelling = labelling
        self._run, self._tasks, self._summary = trace.run, trace.tasks(axis), trace.summary(axis)
        if not self._tasks:
            raise ValueError(
                "this trace has no pipeline tasks, and so no clocks to make slides of; "
                "save it as .html, or draw it with pv.plot_graph(trace)"
            )
        self._unit = self._summary.axis.unit
        self._explainer = TaskExplainer(self._run, axis, self._tasks, self._summary.gaps)
        self._graphs = []
        if self._run.graph.nodes and len(self._run.stages) * self._run.microbatches <= _GRAPH_TASKS:
            graph = graph_drawing(trace, "tasks", heading=False)
            self._graphs = [graph] if graph.width <= _WIDEST_GRAPH else []
        width = max([WIDTH, *(graph.width for graph in self._graphs)])
        self._timeline = timeline_drawing(trace, axis, width, window)
        assert self._timeline.scale is not None
        start, end = self._timeline.scale.start, self._timeline.scale.end
        self._times = [time for time in stops(self._tasks, self._unit) if start <= time < end]

    def at(self, time: float) -> Drawing:
        """The run at one time; from its end on, the whole of it."""
        timeline, graphs = self._timeline, self._graphs
        if time < self._summary.makespan:
            timeline = timeline_at(timeline, self._tasks, time)
            graphs = [graph_at(each, self._tasks, time) for each in graphs]
        return self._labelling.drawing(stacked([timeline, self._caption(max(time, 0)), *graphs]))

    def save(self, path: Path, theme: str) -> list[Path]:
        """Write a slide per clock, and then the whole run: as one PDF, or as SVGs in a folder."""
        if len(self._times) > _MAX_SLIDES:
            raise ValueError(
                f"this run would make {len(self._times):,} slides, and the limit is "
                f"{_MAX_SLIDES:,}; choose a span of it with window=(start, end)"
            )
        colours, suffix = theme_named(theme), path.suffix.lower()
        slides = map(self.at, [*self._times, self._summary.makespan])
        if suffix == ".pdf":
            from pipeviz.views.drawing.artists import pdf_pages  # it imports matplotlib

            if path.is_dir():
                raise ValueError(f"{path} is a folder: remove it, or give the PDF another name")
            write_atomically(path, pdf_pages(slides, colours))
            return [path]
        if suffix in _OTHER_FORMATS and not path.is_dir():
            raise ValueError(
                f"cannot save slides as {path.name!r}: give a name that ends in .pdf, or a folder "
                "for one SVG per clock"
            )
        # The names sort in the slides' order.
        clocked = counts_clocks(self._tasks, self._unit)
        names = [
            f"clock-{int(time):04}" if clocked else f"at-{number:04}"
            for number, time in enumerate(self._times)
        ]
        return [
            Picture(slide, theme).save(path / f"{name}.svg")
            for slide, name in zip(slides, [*names, "whole-run"], strict=True)
        ]

    def gif(self, theme: str) -> bytes:
        """The slides as an animation that loops, and pauses on the whole run."""
        # These are slow to import, and only this format needs them.
        from PIL import Image

        from pipeviz.views.drawing.artists import animation_frame

        times = self._times[:: ceil(len(self._times) / _MAX_FRAMES) or 1]

        def frame(time: float) -> Image.Image:
            picture = animation_frame(self.at(time), theme_named(theme), _GIF_SCALE)
            indexed = picture.quantize(192, Image.Quantize.FASTOCTREE)
            # That method is quick but averages, and a background must match the page around it.
            palette, paper = bytearray(indexed.getpalette() or ()), 3 * indexed.tobytes()[0]
            palette[paper : paper + 3] = picture.crop((0, 0, 1, 1)).tobytes()
            indexed.putpalette(palette)
            return indexed

        first, *others = map(frame, [*times, self._summary.makespan])
        pace = min(_FRAME_MS, _LONGEST_GIF_MS // (len(times) or 1))
        durations = [pace] * len(times) + [_LAST_FRAME_MS]
        file = BytesIO()
        first.save(file, "GIF", save_all=True, append_images=others, duration=durations, loop=0)
        return file.getvalue()

    def _caption(self, time: float) -> Drawing:
        """A line for each rank. It has one height at all times, so that slides line up."""
        width, ranks = self._timeline.width, self._run.ranks
        lines = ranks if ranks <= _CAPTIONED_RANKS else 1
        if time >= self._summary.makespan:
            title, explained = "The end", [explain_run(self._run, self._summary)]
        else:
            title = moment(time, self._unit).capitalize()
            explained = list(self._doing(time)) if ranks <= _CAPTIONED_RANKS else []
        shapes: list[Shape] = [Text(MARGIN, 10, title, size=15, bold=True)]
        for row, (headline, reason) in enumerate(explained[:lines]):
            words, y = headline.text(self._unit) + ".", 32 + row * _LINE
            x = MARGIN + text_width(words, 13) + 6
            why = reason.text(self._unit)
            while text_width(why, 12) > width - MARGIN - x and ". " in why:
                why = why.rpartition(". ")[0] + "."
            shapes.append(Text(MARGIN, y, words, size=13))
            shapes.append(Text(x, y, shortened(why, width - MARGIN - x, 12), "muted"))
        return Drawing(width, 26 + lines * _LINE, tuple(shapes))

    def _doing(self, time: float) -> Iterator[Explanation]:
        now = {
            task.rank: self._explainer.explain(position)
            for position, task in enumerate(self._tasks)
            if task.start <= time < task.end
        }
        names = rank_names(self._run)
        for gap in self._summary.gaps:
            if gap.start <= time < gap.end:
                now[gap.rank] = explain_gap(self._run, gap, names[gap.rank])
        return (now[rank] for rank in sorted(now))
