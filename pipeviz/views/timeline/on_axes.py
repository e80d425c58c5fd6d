"""A timeline on a matplotlib Axes of the user's own, with time as x and the rank as y."""

from math import ceil
from typing import Any

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, MaxNLocator
from matplotlib.transforms import Affine2D

from pipeviz.trace.explanations.sentences import rank_names
from pipeviz.trace.trace import Trace
from pipeviz.trace.wording import run_title, time_scale
from pipeviz.views.captions import axis_note, main_figures
from pipeviz.views.drawing.artists import HATCHES, PIXELS_PER_INCH, draw
from pipeviz.views.drawing.lettering import text_width, wrapped
from pipeviz.views.drawing.page import Key
from pipeviz.views.drawing.shapes import Box, Path, TimeScale
from pipeviz.views.drawing.theme import PATTERNS, TASK_ROLES, Theme
from pipeviz.views.labelling import Labelling
from pipeviz.views.marks import is_badge, letter, meaning
from pipeviz.views.timeline.lanes import KIND_NAMES, Lanes
from pipeviz.views.timeline.overlays import VERSION_ROW, has_versions

_LEGEND_LINE = 19  # pixels
_MOST_NAMES = 16


def draw_on_axes(
    ax: Axes, trace: Trace, axis: str, span: tuple[float, float], theme: Theme, labelling: Labelling
) -> None:
    """Draw the tasks, with ticks, a title and a legend that the user can restyle."""
    if not isinstance(ax, Axes):
        raise TypeError(f"ax must be one matplotlib Axes, not {type(ax).__name__}")
    run, tasks, summary = trace.run, trace.tasks(axis), trace.summary(axis)
    width, height = (size / ax.figure.dpi * PIXELS_PER_INCH for size in ax.bbox.size)
    scale = TimeScale(*span, 0, width, 0, height)

    def lanes_above(legend_lines: int) -> tuple[Lanes, float]:
        pitch = max(height - _LEGEND_LINE * legend_lines - 8, height / 2) / run.ranks
        versions = pitch >= 2.5 * VERSION_ROW and has_versions(tasks)
        lane = (0.55 if run.costs.transfer else 0.8) * (pitch - VERSION_ROW * versions)
        tops = [
            (rank + 0.5) * pitch - (lane + VERSION_ROW * versions) / 2 for rank in range(run.ranks)
        ]
        return Lanes(
            run, tasks, scale, tops, lane, versions=versions, transfer=run.costs.transfer
        ), pitch

    # The legend gets a band of its own below the lanes, so that it covers nothing.
    handles = _handles(lanes_above(1)[0], theme)
    widest = max((text_width(handle.get_label(), 12) for handle in handles), default=0)
    columns = max(1, int(width / (widest + 40)))
    assumptions = wrapped(axis_note(summary.axis), width - 16, 12.5)
    lanes, pitch = lanes_above(ceil(len(handles) / columns) + len(assumptions))
    to_data = Affine2D().scale((span[1] - span[0]) / width, 1 / pitch).translate(span[0], -0.5)
    draw(ax, list(labelling.shapes(lanes.shapes)), theme, to_data + ax.transData)
    ax.set(xlim=span, ylim=(height / pitch - 0.5, -0.5), facecolor=theme["background"])
    legend = ax.legend(
        handles=handles,
        title="\n".join(assumptions),
        title_fontsize=8,
        alignment="left",
        loc="lower left",
        ncols=columns,
        frameon=False,
        fontsize=8,
        labelcolor=theme["ink"],
        borderaxespad=0,
        handlelength=1.4,
        columnspacing=1,
    )
    legend.get_title().set_color(theme["muted"])

    named = range(0, run.ranks, ceil(run.ranks / _MOST_NAMES))
    ax.set_yticks(named, [labelling.text(rank_names(run)[rank]) for rank in named])
    factor, unit = time_scale(span[1], summary.axis.unit)
    ax.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=unit == "clocks"))
    ax.xaxis.set_major_formatter(FuncFormatter(lambda time, _: f"{time * factor:g}"))
    ax.set_xlabel(f"time ({unit})")
    parts = run_title(run), main_figures(summary)
    one_line = text_width(" · ".join(parts), 15) <= width
    usual = (" · " if one_line else "\n").join(parts)
    ax.set_title(
        usual if labelling.title is None else labelling.title, fontsize=10, parse_math=False
    )


def _handles(lanes: Lanes, theme: Theme) -> list[Any]:
    handles: list[Any] = []
    for kind in lanes.kinds:
        role = TASK_ROLES[kind]
        hatch = HATCHES[PATTERNS[role]] if role in PATTERNS else None
        fill, lines = theme[role], theme.get(f"{role}_pattern", "none")
        handles.append(
            Patch(facecolor=fill, edgecolor=lines, hatch=hatch, lw=0, label=KIND_NAMES[kind])
        )
    handles += [_handle(key, theme) for key in lanes.extra_keys]
    signs = [
        (f"${letter(name)}$", "ink", meaning(name))
        if is_badge(name)
        else ("o", name.removeprefix("portal_"), meaning(name))
        for name in sorted(lanes.marks)
    ]
    for marker, role, label in signs + [("X", "failure", "failed here")] * lanes.failed:
        handles.append(Line2D([], [], ls="", marker=marker, color=theme[role], label=label))
    return handles


def _handle(key: Key, theme: Theme) -> Any:
    """The nearest that a matplotlib legend has to one of our keys: a line, or a patch."""
    if isinstance(line := key.sample[0], Path):
        return Line2D([], [], color=theme[line.stroke or "ink"], lw=1, label=key.label)
    boxes = [shape for shape in key.sample if isinstance(shape, Box)]
    fill, rim = boxes[-1].fill, boxes[-1].stroke or boxes[0].fill or "ink"
    return Patch(facecolor=theme[fill] if fill else "none", edgecolor=theme[rim], label=key.label)
