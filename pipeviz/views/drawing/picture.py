"""What every plot function returns: a drawing that shows in a notebook and saves to a file."""

from base64 import b64encode
from collections.abc import Callable, Container
from math import sqrt
from pathlib import Path
from typing import Any

from pipeviz.disk import PathLike, write_atomically
from pipeviz.views.drawing.shapes import Drawing
from pipeviz.views.drawing.svg import static_image, to_svg
from pipeviz.views.drawing.theme import theme_named

# A larger PNG takes seconds and hundreds of megabytes, and few programs open it.
_MAX_DOTS = 24_000_000
_MAX_SIDE = 16_000
_PREVIEW_WIDTH = 1400


class Picture:
    """A static picture. It displays at the end of a notebook cell, and `save` writes it."""

    def __init__(self, drawing: Drawing, theme: str = "light") -> None:
        self._drawing = drawing
        self._theme = theme_named(theme)

    @property
    def drawing(self) -> Drawing:
        """The plain shapes that the picture is made of."""
        return self._drawing

    def svg(self) -> str:
        """The picture as SVG, with real text."""
        return to_svg(self.drawing, self._theme)

    def png(self, scale: float = 2) -> bytes:
        """The picture as PNG, with `scale` dots for each pixel, or fewer if it is very large."""
        if not scale > 0:
            raise ValueError(f"scale must be above 0, not {scale!r}")
        width, height = self.drawing.width, self.drawing.height
        largest = min(sqrt(_MAX_DOTS / (width * height)), _MAX_SIDE / max(width, height))
        return self._render("png", min(scale, largest))

    def save(self, path: PathLike) -> Path:
        """Write the picture in the format that the file's suffix names, and return its path."""
        path, formats = Path(path), self._formats()
        if path.suffix.lower() not in formats:
            *others, last = formats
            raise ValueError(
                f"cannot save this picture as {path.name!r}: "
                f"the name must end in {', '.join(others)} or {last}"
            )
        write_atomically(path, formats[path.suffix.lower()]())
        return path

    def _formats(self) -> dict[str, Callable[[], bytes]]:
        return {
            ".svg": lambda: self.svg().encode(),
            ".png": self.png,
            ".pdf": lambda: self._render("pdf"),
        }

    def _render(self, file_format: str, scale: float = 1) -> bytes:
        # Importing matplotlib takes longer than making most pictures, and SVG does without it.
        from pipeviz.views.drawing.artists import render

        return render(self.drawing, self._theme, file_format, scale)

    def _repr_mimebundle_(
        self, include: Container[str] | None = None, exclude: Container[str] | None = None
    ) -> dict[str, Any]:
        scale = min(1, _PREVIEW_WIDTH / self.drawing.width)
        makers = {"image/png": lambda: b64encode(self.png(scale)).decode()}
        if scale == 1:
            makers["text/html"] = lambda: static_image(self.drawing, self._theme)
        else:  # it would shrink past reading, and a bare SVG scrolls instead
            makers["image/svg+xml"] = self.svg
        return {
            kind: make()
            for kind, make in makers.items()
            if (not include or kind in include) and kind not in (exclude or ())
        }

    def __repr__(self) -> str:
        return f"<Picture: {self.drawing.title}>"
