"""Several runs under each other on one time axis, with a table of their figures."""

from collections.abc import Sequence
from math import ceil
from statistics import median

from pipeviz.trace.comparison import Comparison, Entry, compare_traces
from pipeviz.trace.trace import Trace
from pipeviz.trace.wording import (
    BUBBLE_DEFINITION,
    counted,
    format_bytes,
    format_time,
    in_columns,
    run_subtitle,
)
from pipeviz.views.captions import axis_note, failure_note
from pipeviz.views.charts import LABELS, RULER, ruler
from pipeviz.views.drawing.lettering import shortened, text_width
from pipeviz.views.drawing.page import MARGIN, Page
from pipeviz.views.drawing.picture import Picture
from pipeviz.views.drawing.shapes import Box, Drawing, Path, Text, TimeScale
from pipeviz.views.labelling import Labelling
from pipeviz.views.timeline.lanes import FOLDED_NOTE, Lanes, kind_keys, lane_names, width_for
from pipeviz.views.timeline.overlays import LaneFrame

Table = list[list[str]]

_COLUMN = 58  # of the figures beside each lane
_LONGEST_LABEL = 230
_WIDEST = 2800


def compare(
    *traces: Trace,
    axis: str | None = None,
    labels: Sequence[str] | None = None,
    same_batch: bool = True,
    theme: str = "light",
    title: str | None = None,
    number_from: int = 0,
) -> Picture:
    """Draw traces on one time axis, with a table of their figures; `print` gives it as text.

    All are scaled to the same model and the same batch, however finely they cut these, and a note
    says so. With `same_batch=False`, more micro-batches make a larger batch. `axis` is "clock",
    but "measured" for real jobs, and "projected" beside a simulation in seconds.
    """
    if len(traces) == 1 and isinstance(traces[0], list | tuple):
        traces = tuple(traces[0])
    comparison = compare_traces(traces, axis, labels, same_batch=same_batch)
    labelling = Labelling(title, number_from, traces, names=labels or ())
    return _ComparisonPicture(comparison, theme, labelling)


class _ComparisonPicture(Picture):
    def __init__(self, comparison: Comparison, theme: str, labelling: Labelling) -> None:
        self._table = [list(map(labelling.text, row)) for row in _table(comparison)]
        self._notes = comparison.notes
        super().__init__(labelling.drawing(comparison_drawing(comparison)), theme)

    def __repr__(self) -> str:
        rows = in_columns(self._table)
        return "\n".join([*rows, f"The bubble fraction is {BUBBLE_DEFINITION}.", *self._notes])


def _table(comparison: Comparison) -> Table:
    entries, unit = comparison.entries, comparison.unit
    summaries = [entry.summary for entry in entries]
    columns = {
        "": [entry.label for entry in entries],
        "makespan": [format_time(each.makespan, unit) for each in summaries],
        "bubble": [f"{each.bubble_fraction:.1%}" for each in summaries],
        "busy": [
            _range(f"{min(s.utilization):.0%}", f"{max(s.utilization):.0%}") for s in summaries
        ],
        "peak in flight": [f"{max(each.peak_in_flight):.4g}" for each in summaries],
        "peak memory": [
            format_bytes(max(s.peak_bytes)) if s.peak_bytes else "–" for s in summaries
        ],
        "weight copies": [str(_weight_copies(entry)) for entry in entries],
        "critical path": [counted(len(each.critical_path), "task") for each in summaries],
        "longest wait": [_longest_wait(entry, unit) for entry in entries],
    }
    if not any(each.peak_bytes for each in summaries):
        del columns["peak memory"]
    if set(columns["weight copies"]) == {"1"}:
        del columns["weight copies"]
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def _weight_copies(entry: Entry) -> int:
    """The most copies of one stage's weights: on several ranks, or as several versions."""
    return entry.trace.run.replicas * max(entry.summary.peak_versions, default=1)


def _range(low: str, high: str) -> str:
    return low if low == high else f"{low}–{high}"


def _longest_wait(entry: Entry, unit: str) -> str:
    waits = [
        (gap.end - gap.start, f"{gap.next.action} for {gap.waited_for.action}")
        for gap in entry.summary.gaps
        if gap.next and gap.waited_for
    ]
    time, who = max(waits, key=lambda wait: wait[0], default=(0, ""))
    return f"{format_time(time, unit)}: {who}" if who else "none"


def comparison_drawing(comparison: Comparison, width: float | None = None) -> Drawing:
    """The comparison's shapes. Without a `width`, it grows with the number of tasks."""
    entries, table = comparison.entries, _table(comparison)
    table = [[shortened(row[0], _LONGEST_LABEL, 12, bold=True), *row[1:]] for row in table]
    widths = [
        max(text_width(cell, 12, bold=True) for cell in column) + 14
        for column in zip(*table, strict=True)
    ]
    has_bytes = any(entry.summary.peak_bytes for entry in entries)
    headers = ["busy", "in flight", "memory"] if has_bytes else ["busy", "in flight"]
    end = max(entry.summary.makespan for entry in entries) or 1
    figures = MARGIN + _COLUMN * len(headers) + 4
    width = max(width or _width(entries, end, LABELS + figures), sum(widths) + 2 * MARGIN)
    title = " against ".join(entry.label for entry in entries)
    page = Page(width, title if len(entries) <= 2 else f"{len(entries)} runs on one time axis")
    page.heading(f"The bubble fraction is {BUBBLE_DEFINITION}.")

    right = width - figures
    top = page.y = page.y + RULER
    behind = len(page.shapes)
    drawn = [
        _add_entry(page, entry, TimeScale(0, end, LABELS, right, top, top)) for entry in entries
    ]
    keys = kind_keys({kind for lanes in drawn for kind in lanes.kinds})
    keys += [key for lanes in drawn for key in lanes.keys]
    scale = TimeScale(0, end, LABELS, right, top, page.y - 8)
    page.shapes[behind:behind] = ruler(scale, comparison.unit)
    for place, header in enumerate(headers, 1):
        page.shapes.append(
            Text(right + 4 + _COLUMN * place, top - RULER / 2, header, "muted", 11, "end")
        )

    page.legend({key.label: key for key in keys}.values())
    _add_table(page, table, widths)
    assumptions: dict[str, list[str]] = {}
    for entry in entries:
        assumptions.setdefault(axis_note(entry.summary.axis), []).append(entry.label)
    for note, names in assumptions.items():
        page.note(f"{'; '.join(names)}: {note}" if len(assumptions) > 1 else note)
    for note in comparison.notes:
        page.note(note)
    if any(lanes.folded for lanes in drawn):
        page.note(FOLDED_NOTE)
    for entry in entries:
        if failure := entry.trace.run.failure:
            page.note(f"{entry.label}: {failure_note(failure)}", "failure")
    return page.drawing(scale)


def _width(entries: Sequence[Entry], end: float, margins: float) -> float:
    """As for a timeline, or wider if the forward tasks can then show their micro-batches."""
    usual = width_for(max(len(entry.tasks) / entry.trace.run.ranks for entry in entries))
    wanted = [usual]
    for entry in entries:
        forward = median([t.end - t.start for t in entry.tasks if t.action.kind == "F"] or [0])
        if forward:
            number = text_width(str(entry.trace.run.microbatches), 7) + 2
            wanted.append(ceil(margins + number * end / forward))
    return max(width for width in wanted if width <= _WIDEST)


def _add_entry(page: Page, entry: Entry, scale: TimeScale) -> Lanes:
    """A trace's name, its lanes with each rank's figures beside them, and a line where it ends."""
    run, summary = entry.trace.run, entry.summary
    label = shortened(entry.label, page.width / 3, 13, bold=True)
    x = MARGIN + text_width(label, 13, bold=True) + 10
    steps = f" × {counted(run.steps, 'step')}" if run.steps > 1 else ""
    size = counted(run.microbatches_per_step, "micro-batch") + steps
    about = run_subtitle(run) if size in label else f"{size} · {run_subtitle(run)}"
    page.shapes += [
        Box(0, page.y + 2, page.width, 20, "background"),  # the grid stops for the name
        Text(MARGIN, page.y + 12, label, size=13, bold=True),
        Text(x, page.y + 12.5, shortened(about, page.width - MARGIN - x, 11), "muted", 11),
    ]
    height, gap = (28, 2) if run.ranks <= 8 else (max(2, min(13, 320 / run.ranks)), 1)
    pitch = (1.5 if entry.transfer else 1) * height + gap  # sends need room between the lanes
    tops = [page.y + 26 + rank * pitch for rank in range(run.ranks)]
    frame = LaneFrame(scale, tops, height)
    lanes = Lanes(run, entry.tasks, frame, plain=True, transfer=entry.transfer)
    page.shapes += lane_names(run, frame) + lanes.shapes
    x = scale.x(summary.makespan) + 1
    page.shapes.append(Path(((x, tops[0]), (x, tops[-1] + height)), "ink", weight=1.5))
    for rank, top in enumerate(tops if height >= 12 else ()):
        figures = [f"{summary.utilization[rank]:.0%}", f"{summary.peak_in_flight[rank]:.4g}"]
        figures += [format_bytes(summary.peak_bytes[rank])] if summary.peak_bytes else []
        for place, figure in enumerate(figures, 1):
            x = scale.right + 4 + _COLUMN * place
            page.shapes.append(Text(x, top + height / 2, figure, size=11, anchor="end"))
    page.y = tops[-1] + height + 12
    return lanes


def _add_table(page: Page, table: Table, widths: Sequence[float]) -> None:
    spare = min(60, (page.width - 2 * MARGIN - sum(widths)) / len(widths))
    right = MARGIN + sum(widths) + spare * len(widths)
    page.y += 4
    for number, (label, *cells) in enumerate(table):
        y, x = page.y + 11, MARGIN + widths[0] + spare
        page.shapes += [Text(MARGIN, y, label, bold=True)] if label else []
        for cell, width in zip(cells, widths[1:], strict=True):
            x += width + spare
            page.shapes.append(Text(x, y, cell, "ink" if number else "muted", anchor="end"))
        page.y += 22
        page.shapes.append(Path(((MARGIN, page.y), (right, page.y)), "grid" if number else "muted"))
    page.y += 10
