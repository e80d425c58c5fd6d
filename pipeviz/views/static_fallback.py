"""A widget needs its kernel. In a notebook reopened without it, a static picture stands in.

The picture is a second output, straight after the widget's. Style rules hide it while the widget
is on the page, and hide the widget's output ("model not found") while it is not. A viewer that
drops the rules drops widgets too, and so shows the picture alone.
"""

from typing import Any

from pipeviz.views.drawing.shapes import Drawing
from pipeviz.views.drawing.svg import static_image

_REMINDER = (
    "<div><small>A saved picture. To bring back the live view, run the cells above it first, "
    "and then this one.</small></div>"
)


class LiveView:
    """A widget and the picture that stands in for it, as one thing to display.

    Where scripts run, `html` may do better than the picture. `metadata` is saved with the output.
    """

    def __init__(
        self, widget: Any, drawing: Drawing, html: str = "", metadata: dict[str, Any] | None = None
    ) -> None:
        self.widget = widget
        self._output: Any = None
        self.update(drawing, html, metadata)

    def update(
        self, drawing: Drawing, html: str = "", metadata: dict[str, Any] | None = None
    ) -> None:
        """Change what stands in for the widget, in the notebook too."""
        self.drawing, self.html, self._metadata = drawing, html, metadata
        if self._output:
            self._output.update(self._fallback(), raw=True, metadata=metadata)

    def _fallback(self) -> dict[str, str]:
        live, fallback = f"pv-live-{self.widget.model_id}", f"pv-fallback-{self.widget.model_id}"
        cell_output = ".jp-OutputArea-child"
        content = self.html or static_image(self.drawing) + _REMINDER
        html = (
            f"<style>:has(.{live}) .{fallback},"
            f"{cell_output}:has(.{live})+{cell_output}:has(.{fallback}),"
            f"{cell_output}:not(:has(.{live})):has(+{cell_output} .{fallback})"
            "{display:none!important}</style>"
            f'<div class="{fallback}">{content}</div>'
        )
        return {"text/html": html, "text/plain": self.drawing.title}

    def show(self) -> "LiveView":
        """Display it. Call this in the widget's `_ipython_display_`."""
        from IPython.display import display

        display(self)
        return self

    def _ipython_display_(self) -> None:
        from IPython.display import display

        self.widget.add_class(f"pv-live-{self.widget.model_id}")
        view = {"version_major": 2, "version_minor": 0, "model_id": self.widget.model_id}
        display({"application/vnd.jupyter.widget-view+json": view, "text/plain": ""}, raw=True)
        self._output = display(self._fallback(), raw=True, metadata=self._metadata, display_id=True)
