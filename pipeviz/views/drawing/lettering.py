"""How wide text is, without loading a font, so that layouts can keep labels apart."""

from functools import lru_cache
from unicodedata import east_asian_width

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


def wrapped(text: str, width: float, size: float, bold: bool = False) -> list[str]:
    """The text as lines no wider than `width`."""
    lines: list[str] = []
    for word in text.split():
        if lines and text_width(f"{lines[-1]} {word}", size, bold) <= width:
            lines[-1] += f" {word}"
        else:
            lines.append(shortened(word, width, size, bold))
    return lines
