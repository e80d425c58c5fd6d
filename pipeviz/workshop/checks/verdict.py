"""What a check says, and the frame that turns anything a learner's answer does into that."""

import functools
import operator
import re
import sysconfig
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any, Literal, ParamSpec, TypeVar

import torch

import pipeviz
from pipeviz.views.drawing.picture import Picture
from pipeviz.workshop.models import seeded

P = ParamSpec("P")
T = TypeVar("T")
Status = Literal["right", "wrong", "open"]

_LOOKS = {
    "right": ("✓ Right.", "#2e9e6b"),
    "wrong": ("✗ Not yet.", "#d1495b"),
    "open": ("○ Still open.", "#8a8f98"),
}
_LIBRARIES = [
    *(Path(module.__file__ or "").parent for module in (pipeviz, torch)),
    *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib")),
]


@dataclass(frozen=True, repr=False)
class Verdict:
    """True if the answer is right. Text between backticks shows as code."""

    status: Status
    message: str
    picture: Picture | None = None
    hint: str = ""

    def __bool__(self) -> bool:
        return self.status == "right"

    def __repr__(self) -> str:
        return f"{_LOOKS[self.status][0]} {self.message}" + (self.hint and f"\nHint: {self.hint}")

    def _ipython_display_(self) -> None:
        from IPython.display import display

        heading, colour = _LOOKS[self.status]
        html = f"<b>{heading}</b> {_as_html(self.message)}"
        if self.hint:
            # Folded away until the learner has tried.
            state = " open" if self.status == "wrong" else ""
            html += f"<details{state}><summary>Hint</summary>{_as_html(self.hint)}</details>"
        style = f"border-left: 4px solid {colour}; background: {colour}1a; padding: 6px 12px"
        box = f'<div style="{style}; line-height: 1.6">{html}</div>'
        display({"text/html": box, "text/plain": repr(self)}, raw=True)
        if self.picture:
            display(self.picture)


class Mistake(Exception):
    """Ends a check: what went wrong, and perhaps a picture of it."""

    def __init__(self, message: str, picture: Picture | None = None) -> None:
        super().__init__(message)
        self.picture = picture


class StillOpen(Exception):
    """Ends a check: nothing has been answered yet."""


def exercise(hint: str) -> Callable[[Callable[P, Verdict]], Callable[P, Verdict]]:
    """Make a check repeatable and quiet: its own random numbers, and a verdict for every error."""

    def decorate(check: Callable[P, Verdict]) -> Callable[P, Verdict]:
        @functools.wraps(check)
        def run(*args: P.args, **kwargs: P.kwargs) -> Verdict:
            try:
                refuse_blanks(*args, *kwargs.values())
                with seeded(), torch.enable_grad():
                    return check(*args, **kwargs)
            except StillOpen as blank:
                return Verdict("open", str(blank), hint=hint)
            except Mistake as mistake:
                return Verdict("wrong", str(mistake), mistake.picture, hint)
            except Exception as error:
                return Verdict("wrong", f"Running your answer {describe_error(error)}", hint=hint)

        return run

    return decorate


def refuse_blanks(*answers: object) -> None:
    """End the check if an answer is still `...`."""
    if any(answer is ... for answer in answers):
        raise StillOpen("Replace each `...` with your answer, and run the cell again.")


def returned(result: T | None) -> T:
    """What the learner's function returned; the check ends if that is nothing."""
    if result is None or result is ...:
        raise StillOpen("Your function returns nothing yet. Write it, and run the cell again.")
    return result


def whole_number(answer: Any, least: int) -> int:
    """The answer as an int, or a Mistake."""
    if isinstance(answer, float) and answer.is_integer():
        answer = int(answer)
    if not hasattr(answer, "__index__") or answer < least:
        quotes = " Write it with no quotes." if isinstance(answer, str) else ""
        raise Mistake(f"Give a whole number, {least} or more, not `{answer!r}`.{quotes}")
    return operator.index(answer)


def describe_error(error: BaseException) -> str:
    """An exception, and the last line of the learner's own code that it passed through."""
    own_lines = [
        frame.line
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.line and not any(map(Path(frame.filename).is_relative_to, _LIBRARIES))
    ]
    where = f" at `{own_lines[-1]}`" if own_lines else ""
    return f"raised {type(error).__name__}{where}: {error}"


def _as_html(text: str) -> str:
    return re.sub("`([^`]+)`", r"<code>\1</code>", escape(text)).replace("\n", "<br>")
