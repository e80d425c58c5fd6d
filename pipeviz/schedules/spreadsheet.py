"""Turns a file that a program wrote, a spreadsheet saved or a person typed into cells.

Nothing here knows what an action means. Cells keep their place, so that errors can point at them.
"""

import codecs
import csv
import io
import re
import unicodedata
from collections.abc import Iterator

from pipeviz.schedules.spelling import Cell

_DELIMITERS = ",;\t|"
# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_INVISIBLE = re.compile("[\ufeff\u200b-\u200f\u2060\x1a]")
_QUOTES = "\"'‘’“”"
_SAMPLE = 2**20  # characters from which the delimiter is told

# The brackets of a pair, as in "(0F1;3B0)", and a character to stand in for its semicolon.
_BRACKETS = re.compile(r"\( *([\dFBIW]\w{1,20}) *[;,\t|] *([\dFBIW]\w{1,20}) *\)")
_HIDDEN = "\ue000"
# Titles may contain any punctuation, so only a delimiter that follows an action counts.
_AFTER_ACTION = re.compile(rf"(?:[A-Za-z] ?\d+|_[Bb])[ {_QUOTES}]*([{_DELIMITERS}])")
# A first line such as "sep=;".
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t]*$', re.IGNORECASE | re.MULTILINE)
# Markdown's fences, and "#" to the end of its line. "rank #2" is no comment.
_COMMENT = re.compile(r"^```.*|(?:^|(?<=[ \t]))#(?!\d).*", re.MULTILINE)
# The "]," between two printed lists.
_NEXT_LIST = re.compile(r"\] *,(?= *(?:\d+ *: *)?\[)")
_LIST_BRACKETS = re.compile(r"[][{}]")
_WORD_AND_NUMBER = re.compile(r"^([A-Za-z]+) +(?=\d+\b)")


def read_cells(data: bytes, most: int) -> Iterator[Cell]:
    """The cells that hold something, one at a time; `most` counts blank ones too."""
    text = _decode(data).replace("\r\n", "\n").replace("\r", "\n")
    too_many = ValueError(f"the file has more than {most:,} cells, which is the limit")
    if text.count("\n") > most:
        raise too_many
    if len(text) - len(text.encode("ascii", "ignore")) > most:
        raise ValueError(f"the file has more than {most:,} characters that no action contains")
    text = _INVISIBLE.sub("", unicodedata.normalize("NFKC", text))
    if "#" in text or "```" in text:
        text = _COMMENT.sub("", text)
    if "[" in text:  # rows that Python printed as lists, perhaps all on one line
        text = _LIST_BRACKETS.sub("", _NEXT_LIST.sub("\n", text))
    if hint := _EXCEL_HINT.match(text):
        delimiter, text = hint[1], text[hint.end() :]
    else:
        delimiter = _delimiter(_with_pairs_whole(text[:_SAMPLE]))
    if text.count(delimiter) + text.count("\n") > most:
        raise too_many

    lines: Iterator[str] = map(_with_pairs_whole, io.StringIO(text))
    if delimiter == " ":
        lines = (_WORD_AND_NUMBER.sub(r"\1", line) for line in lines)  # "rank 0" is one cell
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for row, fields in enumerate(reader, 1):
            for column, field in enumerate(fields, 1):
                if field and (tidy := _tidy(field)):
                    yield Cell(row, column, tidy)
    except csv.Error as error:
        raise ValueError(f"row {reader.line_num} is not CSV: {error}") from None


def _with_pairs_whole(text: str) -> str:
    """The brackets of an overlapped pair hold a semicolon that does not end the cell: hide it."""
    return _BRACKETS.sub(rf"(\1{_HIDDEN}\2)", text) if "(" in text else text


def _decode(data: bytes) -> str:
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise ValueError("this is a workbook or an archive; save the sheet as CSV")
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if data.startswith(mark)), None)
    if encoding is None and b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        text = data.decode(encoding or "utf-8")
    except UnicodeDecodeError:
        if encoding:
            raise ValueError(f"its {encoding.upper()} text is damaged or cut short") from None
        # Actions are ASCII in every code page, so at worst a title comes out wrong.
        text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise ValueError("this is not a text file, so it cannot be a schedule CSV")
    return text


def _delimiter(text: str) -> str:
    found = _AFTER_ACTION.findall(text)
    if found:
        return max(_DELIMITERS, key=found.count)
    return " " if re.search(r"[A-Za-z]\d+ +\(?(?:\d+[A-Za-z]|[FBIWfbiw]\d|None)", text) else ","


def _tidy(field: str) -> str:
    # ="0F0" and '0F0 are how spreadsheets are told that a cell is text.
    return field.replace(_HIDDEN, ";").strip().removeprefix("=").strip(_QUOTES).strip()
