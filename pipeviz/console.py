"""Text for a console: characters that it cannot show, as is usual on Windows, and progress."""

import codecs
import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

_QUIET_SECONDS = 2
_BAR_CELLS = 25

_HANDLER = "pipeviz.plain"
# The typography that pipeviz prints, in ASCII.
_PLAIN = {"×": "x", "÷": "/", "−": "-", "–": "-", "·": "|", "…": "...", "µ": "u", "→": "->"}
_PLAIN |= {"‘": "'", "’": "'", "“": '"', "”": '"'}


def _plainly(error: UnicodeError) -> tuple[str, int]:
    if not isinstance(error, UnicodeEncodeError):
        raise error
    unfit = error.object[error.start : error.end]
    return "".join(_PLAIN.get(each) or ascii(each)[1:-1] for each in unfit), error.end


codecs.register_error(_HANDLER, _plainly)


def print_any_character() -> None:
    """From now on, let the standard streams write a look-alike or an escape instead of failing."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=_HANDLER)


def printable(text: str) -> str:
    """The same for one text, where the streams are the user's and must stay as they are."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, _HANDLER).decode(encoding)


@contextmanager
def progress_bar(title: str, wanted: bool = True) -> Iterator[Callable[[float], None]]:
    """A function to call with the share that is done. Work that ends soon shows no bar."""
    # A notebook would show the error stream in red.
    stream = sys.stdout if "ipykernel" in sys.modules else sys.stderr
    began, shown = monotonic(), ""

    def report(share: float) -> None:
        nonlocal shown
        if wanted and monotonic() - began >= _QUIET_SECONDS:
            cells = int(share * _BAR_CELLS)
            line = f"{title} [{'#' * cells:-<{_BAR_CELLS}}] {cells / _BAR_CELLS:.0%}"
            if line != shown:
                shown = line
                print(f"\r{line}", end="", file=stream, flush=True)

    try:
        yield report
    finally:
        if shown:
            print(f"\r{' ' * len(shown)}\r", end="", file=stream, flush=True)
