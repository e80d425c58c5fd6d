"""The explorer as a live widget, and the files that it saves."""

from math import isfinite
from pathlib import Path
from typing import Any

import anywidget
import traitlets

from pipeviz.disk import PathLike, write_atomically
from pipeviz.trace.axes import check_axis
from pipeviz.trace.playback import end_time
from pipeviz.trace.trace import Trace
from pipeviz.trace.wording import run_title
from pipeviz.views.bundle import stylesheet, web_page, widget_module
from pipeviz.views.captions import axis_for, run_of
from pipeviz.views.display import explorer_html, opening_traits, still
from pipeviz.views.drawing.picture import Picture
from pipeviz.views.labelling import Labelling
from pipeviz.views.scene import pack_scene, shown_passes
from pipeviz.views.slides import Slides
from pipeviz.views.static_fallback import LiveView

_SUFFIXES = (".html", ".gif", ".svg", ".png", ".pdf")


class Explorer(anywidget.AnyWidget):
    """A trace to step through. Its traits can be read, set, observed and linked.

    - `time`: the cursor, in the axis's clocks or seconds
    - `selection`: a task such as "2F5", "event 17" (an index into the pass's events), a bubble
      such as "idle before 0B3" or "idle at the end of rank 2", or "" for nothing. These names
      count from 0, whatever `number_from` shows
    - `axis`: "clock", "measured" or "projected"
    - `pass_index`: which of `trace.passes` shows
    - `trace`: set it to show another
    """

    _esm = widget_module("explorer")
    _css = stylesheet("explorer")

    time = traitlets.CFloat().tag(sync=True)
    selection = traitlets.Unicode().tag(sync=True)
    axis = traitlets.Unicode("clock").tag(sync=True)
    pass_index = traitlets.Int().tag(sync=True)
    trace = traitlets.Instance(Trace)
    _scene = traitlets.Unicode().tag(sync=True)

    def __init__(
        self, trace: Trace, axis: str, title: str | None = None, number_from: int = 0
    ) -> None:
        scene = pack_scene(trace, Labelling(title, number_from, [trace]))
        super().__init__(trace=trace, _scene=scene, **opening_traits(trace, axis))
        self._title, self._number_from = title, number_from
        self._passes = trace.passes or (trace,)
        self.observe(self._show_trace, "trace")
        self.observe(self._stay_at_the_end, ["axis", "pass_index"])

    @traitlets.validate("time")
    def _check_time(self, proposal: dict[str, Any]) -> float:
        if not isfinite(proposal["value"]):
            raise ValueError(f"time must be a finite number, not {proposal['value']}")
        return proposal["value"]

    @traitlets.validate("axis")
    def _check_axis(self, proposal: dict[str, Any]) -> str:
        return check_axis(proposal["value"])

    @traitlets.validate("pass_index")
    def _check_pass(self, proposal: dict[str, Any]) -> int:
        shown, index = shown_passes(self.trace), proposal["value"]
        if index < 0:  # from the end, as in a list
            index += shown[-1] + 1
        if index not in shown:
            raise ValueError(
                f"pass_index must be one of {shown}, not {proposal['value']}; "
                "for any other pass, use pv.explore(trace.passes[i])"
            )
        return index

    def _show_trace(self, change: dict[str, Any]) -> None:
        self._passes = self.trace.passes or (self.trace,)
        with self.hold_sync():
            self._scene = pack_scene(self.trace, self._labelling())
            for name, value in opening_traits(self.trace, self.axis).items():
                setattr(self, name, value)

    def _stay_at_the_end(self, change: dict[str, Any]) -> None:
        """A cursor at the end of one axis or pass belongs at the end of the next."""
        was = {"axis": self.axis, "pass_index": self.pass_index, change["name"]: change["old"]}
        before = self._passes[was["pass_index"] : was["pass_index"] + 1]
        if before and self.time == end_time(before[0], was["axis"]):
            self.time = end_time(self._pass, self.axis)

    @property
    def _pass(self) -> Trace:
        return self._passes[self.pass_index]

    def _labelling(self, title: str | None = None, number_from: int | None = None) -> Labelling:
        return Labelling(
            self._title if title is None else title,
            self._number_from if number_from is None else number_from,
            [self.trace],
        )

    def save(self, path: PathLike, *, theme: str = "light") -> Path:
        """Write a file in the format that its suffix names, and return its path.

        ".html" is the whole explorer as it stands now, in one file that works offline and follows
        its reader's theme. ".gif" plays the run. ".svg", ".png" and ".pdf" show it at `time`.
        """
        path = Path(path)
        suffix = path.suffix.lower()
        if suffix not in _SUFFIXES:
            raise ValueError(
                f"cannot save the explorer as {path.name!r}: the name must end in "
                f"{', '.join(_SUFFIXES)}; for a page per clock, use save_slides('deck.pdf')"
            )
        labelling = self._labelling()
        if suffix == ".html":
            traits = self.get_state(["_scene", "pass_index", "axis", "time", "selection"])
            body = explorer_html(self._pass, traits, labelling)
            write_atomically(path, web_page(self._title or run_title(self._pass.run), body))
        elif suffix == ".gif":
            write_atomically(path, Slides(self._pass, self.axis, None, labelling).gif(theme))
        else:
            Picture(Slides(self._pass, self.axis, None, labelling).at(self.time), theme).save(path)
        return path

    def save_slides(
        self,
        folder: PathLike,
        *,
        window: tuple[float, float] | None = None,
        theme: str = "light",
        title: str | None = None,
        number_from: int | None = None,
    ) -> list[Path]:
        """Write a slide per clock and one of the whole run, and return the files' paths.

        A name that ends in ".pdf" gives one PDF; any other is a folder for SVGs. `window=(start,
        end)` keeps to that span of the axis. `title` and `number_from` default to the explorer's.
        """
        slides = Slides(self._pass, self.axis, window, self._labelling(title, number_from))
        return slides.save(Path(folder), theme)

    def _ipython_display_(self, **_: Any) -> None:
        LiveView(self, still(self._pass, self.axis, self._labelling())).show()

    def __repr__(self) -> str:
        return f"<Explorer: {run_title(self._pass.run)}>"


def explore(
    trace: Trace, axis: str | None = None, *, title: str | None = None, number_from: int = 0
) -> Explorer:
    """The explorer as a live ipywidgets widget, with the traits `time`, `selection` and `axis`.

    It opens on the "clock" axis, or on "measured" for a real job. Its `save` writes an offline
    HTML file or an animated GIF, and `save_slides` a page per clock. `title` and `number_from` are
    as for `plot_timeline`, and hold for all that it saves.
    """
    return Explorer(trace, axis_for(run_of(trace, "explore"), axis), title, number_from)
