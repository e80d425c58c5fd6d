"""A timeline on a matplotlib Axes of the user's own, with time as x and the rank as y."""

from math import ceil
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator
from matplotlib.transforms import Affine2D

from pipeviz.trace.explanations.sentences import rank_names
from pipeviz.trace.trace import Trace
from pipeviz.trace.wording import run_title, time_scale
from pipeviz.views.captions import axis_note, main_figures
from pipeviz.views.drawing.artists import PIXELS_PER_INCH, POINTS_PER_PIXEL, artists
from pipeviz.views.drawing.lettering import text_width, wrapped
from pipeviz.views.drawing.page import Key
from pipeviz.views.drawing.shapes import TimeScale
from pipeviz.views.drawing.theme import Theme
from pipeviz.views.labelling import Labelling
from pipeviz.views.timeline.lanes import Lanes
from pipeviz.views.timeline.overlays import VERSION_ROW, LaneFrame, has_versions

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
        frame = LaneFrame(scale, tops, lane)
        return Lanes(run, tasks, frame, versions=versions, transfer=run.costs.transfer), pitch

    # The legend gets a band of its own below the lanes, so that it covers nothing.
    keys = lanes_above(1)[0].keys
    widest = max((text_width(key.label, 12) for key in keys), default=0)
    columns = max(1, int(width / (widest + 40)))
    assumptions = wrapped(axis_note(summary.axis), width - 16, 12.5)
    lanes, pitch = lanes_above(ceil(len(keys) / columns) + len(assumptions))
    to_data = Affine2D().scale((span[1] - span[0]) / width, 1 / pitch).translate(span[0], -0.5)
    for artist in artists(list(labelling.shapes(lanes.shapes)), theme, to_data + ax.transData):
        ax.add_artist(artist)
    ax.set(xlim=span, ylim=(height / pitch - 0.5, -0.5), facecolor=theme["background"])
    handles: Any = keys
    legend = ax.legend(
        handles,
        [key.label for key in keys],
        handler_map={Key: _Samples(theme)},
        title="\n".join(assumptions),
        title_fontsize=8,
        alignment="left",
        loc="lower left",
        ncols=columns,
        frameon=False,
        fontsize=8,
        labelcolor=theme["ink"],
        borderaxespad=0,
        handlelength=1.8,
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


class _Samples(NamedTuple):
    """Draws our own keys in a matplotlib legend."""

    theme: Theme

    def legend_artist(self, legend: Any, key: Key, fontsize: float, box: Any) -> Any:
        place = Affine2D().scale(POINTS_PER_PIXEL, -POINTS_PER_PIXEL)
        place.translate(box.width / 2, box.height / 2)
        drawn = list(artists(key.sample, self.theme, place + box.get_transform()))
        for artist in drawn:
            box.add_artist(artist)
        return drawn[0]
