"""How wide text is, without loading a font, and how to fit it into little room."""

from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from math import inf
from typing import TypeVar
from unicodedata import east_asian_width

T = TypeVar("T")

# From the middle of a line of text down to its baseline, as a share of the font size.
BASELINE = 0.35

# Arial's letter widths, in hundredths of the font size, rounded up into a few groups.
_GROUPS = {
    23: "'ijl‘’",
    28: " !,./:;I[\\]ft|",
    34: "()-`r{}·“”",
    50: '"*^Jcksvxyz',
    56: "#$0123456789?L_abdeghnopqu–",
    62: "+<=>FTZ~×−÷µ",
    67: "&ABEKPSVXY",
    73: "CDHNRUw",
    78: "GOQ",
    84: "Mm",
    95: "W%",
}
_WIDTHS = {letter: width / 100 for width, letters in _GROUPS.items() for letter in letters}
_BOLD_EXTRA = 0.056


@lru_cache(maxsize=4096)
def _width_at_size_one(text: str, bold: bool) -> float:
    extra = sum(not letter.isdigit() for letter in text) * _BOLD_EXTRA if bold else 0
    return sum(_WIDTHS.get(letter) or _unlisted_width(letter) for letter in printable(text)) + extra


def _unlisted_width(letter: str) -> float:
    return 1.25 if east_asian_width(letter) in "WF" else 1.02


def text_width(text: str, size: float, bold: bool = False) -> float:
    """The width of one line in pixels; it errs on the wide side."""
    return _width_at_size_one(text, bold) * size


def printable(text: str) -> str:
    """The text on one line, with a space for each character that XML or a font would refuse."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else " " for letter in text)


def shortened(text: str, width: float, size: float, bold: bool = False) -> str:
    """The text, cut with an ellipsis if it is wider than `width`."""
    if text_width(text, size, bold) <= width:
        return text
    text = text[: int(5 * width / size)]  # no letter is narrower than a fifth of the size
    while text and text_width(text + "…", size, bold) > width:
        text = text[:-1]
    return text.rstrip() + "…"


def in_lines(
    items: Iterable[T], width_of: Callable[[T], float], room: float, gap: float
) -> list[list[T]]:
    """The items side by side with a `gap` between them, on as many lines as they need."""
    lines: list[list[T]] = []
    used = inf
    for item in items:
        used += gap + (width := width_of(item))
        if used > room:
            lines.append([])
            used = width
        lines[-1].append(item)
    return lines


def wrapped(text: str, width: float, size: float, bold: bool = False) -> list[str]:
    """The text as lines no wider than `width`."""
    words = (shortened(word, width, size, bold) for word in text.split())
    width_of = partial(text_width, size=size, bold=bold)
    return list(map(" ".join, in_lines(words, width_of, width, width_of(" "))))


def name_range(first: str, last: str) -> str:
    """Consecutive modules by their ends: "transformer.h.0–3", "down1–middle", "wte – h.2"."""
    if first == last:
        return first
    (parent, _, _), (last_parent, _, end) = first.rpartition("."), last.rpartition(".")
    return f"{first}–{end}" if parent == last_parent else f"{first} – {last}"


def shortened_name(name: str, width: float, size: float, bold: bool = False) -> str:
    """The name, without its first parts if it is too wide: the end tells modules apart."""
    while text_width(name, size, bold) > width and "." in name:
        name = "…" + name.partition(".")[2]
    return shortened(name, width, size, bold)


def shortened_range(first: str, last: str, width: float, size: float, bold: bool = False) -> str:
    """`name_range` in `width` pixels, with something left of both ends."""
    while text_width(text := name_range(first, last), size, bold) > width:
        if " – " not in text:
            return shortened_name(text, width, size, bold)
        # The longer name gives up its first part, but a number alone would say nothing.
        longer = max(first, last, key=len)
        rest = longer.partition(".")[2]
        if not rest or rest.isdigit():
            half = (width - text_width(" – ", size, bold)) / 2
            return " – ".join(shortened_name(end, half, size, bold) for end in (first, last))
        first, last = (f"…{rest}", last) if longer == first else (first, f"…{rest}")
    return text
