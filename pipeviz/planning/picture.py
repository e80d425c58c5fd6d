"""A plan as a picture: each schedule's time and memory, and the ranks of the best one."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from pipeviz.planning.options import Option, RankMemory
from pipeviz.schedules.named import schedule_title
from pipeviz.trace.wording import format_bytes, format_time
from pipeviz.views.drawing.lettering import text_width
from pipeviz.views.drawing.page import MARGIN, WIDTH, Key, Page, fill_key
from pipeviz.views.drawing.shapes import Box, Drawing, Path, Shape, Text

if TYPE_CHECKING:
    from pipeviz.planning.result import Plan

_FILLS = {
    "weights": "data",
    "gradients": "backward",
    "optimizer": "backward_weight",
    "activations": "activations",
}
_ROW = 22
_TIME, _MEMORY, _RIGHT = (250, 440), (520, 800), WIDTH - MARGIN  # columns, in pixels


def plan_drawing(plan: "Plan") -> Drawing:
    """The plan picture's shapes."""
    page, options = Page(WIDTH, plan.title), plan.shortlist()
    page.heading(plan.subtitle)
    page.note(plan.headline, "ink" if plan.best else "failure")
    page.y += 12
    headings = {MARGIN: "schedule", 150: "checkpoint", _TIME[0]: "time of a step"}
    headings[_MEMORY[0]] = "memory on the fullest rank"
    page.shapes += [Text(x, page.y + 8, text, "muted") for x, text in headings.items()]
    page.y += _ROW

    # One huge bar would flatten the rest, so the scale ends at three times what is usual.
    needs = [max(option.peak_bytes) for option in options]
    capacity = plan.hardware.memory
    most = min(max(needs), 3 * max(capacity, min(needs)))
    shows_capacity = capacity <= 3 * most
    most = max(most, capacity) if shows_capacity else most
    top, slowest = page.y, max(option.seconds for option in options)
    for option in options:
        page.shapes += _row(option, option is plan.best, page.y, slowest, most)
        page.y += _ROW
    keys = [
        fill_key(fill, name.replace("optimizer", "optimizer state"))
        for name, fill in _FILLS.items()
    ]
    if shows_capacity:
        x = _MEMORY[0] + (_MEMORY[1] - _MEMORY[0]) * capacity / most
        page.shapes.append(Path(((x, top - 2), (x, page.y + 2)), "failure", dash="dashed"))
        line = Path(((-9, 0), (9, 0)), "failure", dash="dashed")
        keys.append(Key([line], f"a device’s {format_bytes(capacity)}"))

    shown = plan.best or options[0]
    heading = f"Each rank under {schedule_title(shown.schedule)}, at its peak"
    page.shapes.append(Text(MARGIN, page.y + 24, heading, size=13, bold=True))
    page.shapes += _ranks(shown, page.y + 48, capacity if shows_capacity else 0)
    page.y += 194
    page.legend(keys)
    page.note(" ".join(plan.notes))
    return page.drawing()


def _row(option: Option, is_best: bool, top: float, slowest: float, most: float) -> Iterator[Shape]:
    y, ink = top + _ROW / 2, "ink" if option.fits else "muted"
    if is_best:
        yield Box(MARGIN - 6, top, _RIGHT - MARGIN + 12, _ROW, "panel", radius=4)
    yield Text(MARGIN, y, schedule_title(option.schedule), ink, bold=is_best)
    yield Text(150, y, option.checkpoint, ink, bold=is_best)
    length = (_TIME[1] - _TIME[0]) * option.seconds / (slowest or 1)
    yield Box(_TIME[0], y - 6, length, 12, "forward" if option.fits else "memory", radius=2)
    yield Text(_TIME[0] + length + 6, y, format_time(option.seconds, "seconds"), ink, bold=is_best)

    fullest, room = max(option.memory, key=sum), _MEMORY[1] - _MEMORY[0]
    for fill, start, end, tip in _parts(fullest, room / most):
        if start < room:
            yield Box(_MEMORY[0] + start, y - 6, min(end, room) - start, 12, fill, tip=tip)
    if sum(fullest) > most:
        x = _MEMORY[1] - 12
        yield Path(((x - 3, y + 7), (x + 3, y - 7)), "background", weight=3)
    size = format_bytes(sum(fullest))
    yield Text(_RIGHT, y, size, ink if option.fits else "failure", anchor="end", bold=is_best)


def _ranks(option: Option, top: float, capacity: float) -> Iterator[Shape]:
    """A column for each rank."""
    ranks, floor, height = len(option.memory), top + 104, 102
    pitch = min((_RIGHT - MARGIN) / ranks, 110)
    per_byte = height / (max(*option.peak_bytes, capacity) or 1)
    labels = list(map(format_bytes, option.peak_bytes))
    has_labels = all(text_width(label, 11) + 8 < pitch for label in [*labels, f"rank {ranks}"])
    for rank, memory in enumerate(option.memory):
        x = MARGIN + pitch * (rank + 0.5)
        for fill, start, end, tip in _parts(memory, per_byte):
            yield Box(x - 0.35 * pitch, floor - end, 0.7 * pitch, end - start, fill, tip=tip)
        if has_labels:
            yield Text(x, floor + 11, f"rank {rank}", "muted", 11, "middle")
            yield Text(x, floor + 26, labels[rank], size=11, anchor="middle")
        elif rank % (1 + int(24 / pitch)) == 0:
            yield Text(x, floor + 11, str(rank), "muted", 11, "middle", stands_for="index")
    if capacity:
        y = floor - capacity * per_byte
        yield Path(((MARGIN, y), (_RIGHT, y)), "failure", dash="dashed")
    if capacity >= max(option.peak_bytes) > 0:  # else the columns would cover it
        yield Text(_RIGHT, top - 8, f"a device has {format_bytes(capacity)}", "failure", 11, "end")


def _parts(memory: RankMemory, per_byte: float) -> Iterator[tuple[str, float, float, str]]:
    """The fill, the start, the end and the tip of each part of a stacked bar."""
    start = 0.0
    for name, size in memory._asdict().items():
        end = start + size * per_byte
        if size:
            yield _FILLS[name], start, end, f"{name}: {format_bytes(size)}"
        start = end
