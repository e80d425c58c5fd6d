"""Makespan against memory cap: the searched schedules as a curve, the named ones as points."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import log

from pipeviz.console import progress_bar
from pipeviz.searching.frontier import Frontier, find_frontier
from pipeviz.searching.setting import Setting
from pipeviz.trace.costs import Costs
from pipeviz.trace.wording import counted, format_time, time_scale
from pipeviz.views.charts import ticks
from pipeviz.views.drawing.geometry import diamond, disc
from pipeviz.views.drawing.lettering import text_width
from pipeviz.views.drawing.page import MARGIN, WIDTH, Key, Page, fill_key
from pipeviz.views.drawing.picture import Picture
from pipeviz.views.drawing.shapes import Box, Drawing, Path, Point, Shape, Text
from pipeviz.views.drawing.theme import theme_named
from pipeviz.views.labelling import Labelling

_HEIGHT = 360
_LABEL = 13  # the size of a schedule's name
_ROOM_FOR_LABELS = 130  # after the last point
_SLOT = 110  # for each point beyond the break in the memory axis
_LAYOUTS = {"line": "in a line", "loop": "in a loop", "v": "in a V"}


def plot_frontier(
    ranks: int,
    microbatches: int,
    costs: Costs | None = None,
    *,
    layout: str = "line",
    stages_per_rank: int | None = None,
    effort: float = 1,
    progress: bool = True,
    title: str | None = None,
    theme: str = "light",
) -> Picture:
    """Draw the makespan that `search` reaches under each memory cap, and the named schedules.

    The arguments are those of `search`, which runs about a dozen times.
    """
    labelling = Labelling(title)
    theme_named(theme)  # a mistake in these two should not show only after the long wait
    setting = Setting(ranks, microbatches, costs, layout, stages_per_rank)
    with progress_bar("Searching", progress) as report:
        frontier = find_frontier(setting, effort, report)
    return Picture(labelling.drawing(frontier_drawing(setting, frontier)), theme)


def frontier_drawing(setting: Setting, frontier: Frontier) -> Drawing:
    """The frontier picture's shapes."""
    stages, unit = setting.uncapped.stages, setting.costs.unit
    fastest = min(frontier.searched, key=lambda point: point.makespan)
    page = Page(WIDTH, "Makespan against memory cap")
    page.heading(
        f"{counted(stages, 'stage')} {_LAYOUTS[setting.layout]} on {counted(setting.ranks, 'rank')}"
        f" × {counted(setting.microbatches, 'micro-batch')} · simulated · no checkpointing",
        f"fastest: {format_time(fastest.makespan, unit)}, within {setting.amount(fastest.cap)}",
    )
    plot = _Plot(setting, frontier, top=page.y + 26)
    page.shapes += [plot.out_of_reach(), *plot.axes(), *plot.curve(), *plot.named()]
    page.y = plot.bottom + 56
    page.legend(_keys(plot.has_unproven))
    counts = "A micro-batch counts once for each stage that holds it."
    if setting.in_bytes:
        counts = "Memory leaves out the weights."
    page.note(f"{frontier.assumptions} {counts}")
    return page.drawing()


def _keys(has_unproven: bool) -> Iterator[Key]:
    line = Path(((-11, 0), (11, 0)), "forward", weight=2.5)
    yield Key([line, _dot(0, 0, is_optimal=True)], "searched, optimal")
    if has_unproven:
        yield Key([line, _dot(0, 0, is_optimal=False)], "searched, best found")
    yield Key([_marker(0, 0)], "named schedule")
    yield fill_key("grid", "below the lower bound: no schedule can be here")


def _dot(x: float, y: float, is_optimal: bool) -> Box:
    return disc(x, y, 4, "forward" if is_optimal else "background", "forward", weight=1.8)


def _marker(x: float, y: float) -> Path:
    return diamond(x, y, 8, "backward", "background")


class _Plot:
    """The area between the axes, and all that is drawn on it."""

    def __init__(self, setting: Setting, frontier: Frontier, top: float) -> None:
        self.setting, self.frontier = setting, frontier
        self.top, self.bottom = top, top + _HEIGHT
        self.high = frontier.slowest or 1
        lowest = min(frontier.work, frontier.floor)
        self.low = max(0, lowest - 0.1 * (self.high - lowest))
        factor, self.time_unit = time_scale(self.high, setting.costs.unit)
        whole = setting.costs.unit == "clocks" and self.high - self.low >= 3
        numbers = ticks(self.low * factor, self.high * factor, _HEIGHT, whole)
        self.time_ticks = [(value / factor, label) for value, label in numbers]
        self.left = MARGIN + 10 + max(text_width(label, 12) for _, label in numbers)
        self.right = WIDTH - MARGIN
        self.far = [point.cap for point in frontier.searched if point.cap > frontier.widest]
        self.break_at = self.right - _ROOM_FOR_LABELS - _SLOT * len(self.far)
        self.shown = [point for point in frontier.searched if point.makespan <= self.high]
        self.has_unproven = any(point.makespan > point.lower_bound for point in self.shown)

    def at(self, memory: float, time: float) -> Point:
        """The position of a point."""
        x = self.left + memory / self.frontier.widest * (self.break_at - self.left)
        if memory in self.far:
            x = self.break_at + _SLOT * (1 + self.far.index(int(memory)))
        return x, self.bottom - (time - self.low) / (self.high - self.low) * _HEIGHT

    def axes(self) -> Iterator[Shape]:
        """The grid, the numbers and names of both axes, and the line of no idle time."""
        left, right, bottom = self.left, self.right, self.bottom
        unit = "seconds" if self.time_unit == "s" else self.time_unit
        yield Text(MARGIN, self.top - 18, f"makespan, in {unit}", size=_LABEL)
        for time, label in self.time_ticks:
            _, y = self.at(0, time)
            yield Path(((left, y), (right, y)), "muted", weight=0.5, opacity=0.35)
            yield Text(left - 8, y, label, "muted", anchor="end")

        widest, factor, name = self.frontier.widest, 1, "micro-batches in flight"
        if self.setting.in_bytes:
            power = min(int(log(widest, 1024)), 4)
            factor, name = 1024**power, ("bytes", "KiB", "MiB", "GiB", "TiB")[power]
        numbers = ticks(0, widest / factor, self.break_at - left, whole=factor == 1)
        marked = [(value * factor, label) for value, label in numbers]
        marked += [(cap, f"{round(cap / factor, 1):,g}") for cap in self.far]
        yield Path(((left, self.top), (left, bottom), (right, bottom)), "muted")
        for memory, label in marked:
            x, _ = self.at(memory, 0)
            yield Path(((x, bottom), (x, bottom + 4)), "muted")
            yield Text(x, bottom + 15, label, "muted", anchor="middle")
        title = f"memory cap of each rank, in {name}"
        yield Text((left + right) / 2, bottom + 36, title, size=_LABEL, anchor="middle")
        for slot in range(len(self.far)):
            x = self.break_at + _SLOT * (slot + 0.5)
            for dx in (-3, 3):  # the sign for a break in an axis
                slash = (x + dx - 3, bottom + 6), (x + dx + 3, bottom - 6)
                yield Path(slash, "muted", weight=1.3)

        _, y = self.at(0, self.frontier.work)
        yield Path(((left, y), (right, y)), "muted", dash="dashed")
        yield Text(left + 8, y + 12, "the busiest rank’s work, with no idle time", "muted")

    def out_of_reach(self) -> Path:
        """The area below the lower bounds."""
        edge = [self.at(cap, bound) for cap, bound in self.frontier.bounds]
        edge = self._from_the_top([*edge, (self.right, self.at(0, self.frontier.floor)[1])])
        corners = [(self.right, self.bottom), (self.left, self.bottom), (self.left, self.top)]
        return Path((*corners, (edge[0][0], self.top), *edge), fill="grid")

    def curve(self) -> Iterator[Shape]:
        """The searched schedules."""
        points = [self.at(point.cap, point.makespan) for point in self.frontier.searched]
        line = self._from_the_top([*points, (self.right, points[-1][1])])
        yield Path(tuple(line), "forward", weight=2.5)
        for cap, makespan, bound in self.shown:
            yield _dot(*self.at(cap, makespan), is_optimal=makespan == bound)

    def named(self) -> Iterator[Shape]:
        """The named schedules, each with its name as near as there is room."""
        titles: dict[Point, list[str]] = {}
        for title, peak, makespan in self.frontier.named:
            x, y = self.at(peak, makespan)
            titles.setdefault((x, round(y, 6)), []).append(title)
        taken = [Box(x - 8, y - 8, 16, 16) for x, y in titles]
        # The curve falls to the right, so above a point and to its right it is never in the way.
        for (x, y), together in sorted(titles.items(), key=lambda item: (-item[0][1], -item[0][0])):
            text = ", ".join(together)
            width = text_width(text, _LABEL, bold=True)
            label = Box(min(x + 9, self.right - width), y - 24, width, 16)
            while any(_touch(label, other) for other in taken):
                label = Box(label.x, label.y - 3, width, 16)
            taken.append(label)
            if label.y < y - 30:
                yield Path(((x, y), (x, label.y + 8), (x + 5, label.y + 8)), "backward")
            yield Text(label.x, label.y + 8, text, size=_LABEL, bold=True)
        yield from (_marker(x, y) for x, y in titles)

    def _from_the_top(self, line: Sequence[Point]) -> list[Point]:
        """A falling line, without the part of it that lies above the plot."""
        for number, ((x0, y0), (x1, y1)) in enumerate(pairwise(line), 1):
            if y0 < self.top <= y1:
                return [(x0 + (x1 - x0) * (self.top - y0) / (y1 - y0), self.top), *line[number:]]
        return list(line)


def _touch(one: Box, other: Box) -> bool:
    across = one.x < other.x + other.width + 4 and other.x < one.x + one.width + 4
    return across and one.y < other.y + other.height and other.y < one.y + one.height
