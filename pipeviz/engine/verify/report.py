"""What `pv.verify` returns, as text and as a notebook table."""

from collections.abc import Iterable
from dataclasses import dataclass
from html import escape
from typing import Literal, NamedTuple

from pipeviz.trace.wording import in_columns


class Difference(NamedTuple):
    """One output, gradient or buffer: the largest error, and the largest plain value beside it."""

    kind: str
    name: str
    error: float
    scale: float
    ok: bool


class Outcome(NamedTuple):
    """How one way of running the pipeline did. `detail` goes on from the verdict."""

    name: str
    verdict: Literal["matches", "differs", "refuses"]
    detail: str

    def __str__(self) -> str:
        return f"{self.name} {self.verdict}{self.detail}"


@dataclass(frozen=True, repr=False)
class Verification:
    """True if the pipelined and the plain model agree up to rounding.

    If not, `layer` names the first layer responsible and `reason` says why, where that is known.
    `ways` has the outcome of `pipe(x)` and of `step`, and `notes` says what went unchecked. Two
    things leave it true, and stand in its first line: a refusal, which gives no wrong number, and a
    row of the kind "log", which only your own code can read.
    """

    rows: tuple[Difference, ...]
    layer: str | None = None
    reason: str | None = None
    ways: tuple[Outcome, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether every row agrees, apart from the logs."""
        return all(row.ok or row.kind == "log" for row in self.rows)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        points = (f"- {each}" for each in (*self.ways, *self.notes))
        return "\n".join([self._verdict(), *points, *in_columns(self._table())])

    def _repr_html_(self) -> str:
        def line(cells: tuple[str, ...], tag: str, style: str = "") -> str:
            opening = f'<{tag} style="text-align: left;{style}">'
            return f"<tr>{''.join(f'{opening}{escape(cell)}</{tag}>' for cell in cells)}</tr>"

        heading, *table = self._table()
        body = "".join(
            line(cells, "td", "" if row.ok else "font-weight: bold")
            for row, cells in zip(self.rows, table, strict=True)
        )
        points = "".join(f"<li>{escape(str(each))}</li>" for each in (*self.ways, *self.notes))
        return (
            f"<p><b>{escape(self._verdict())}</b></p><ul>{points}</ul>"
            f"<table><thead>{line(heading, 'th')}</thead><tbody>{body}</tbody></table>"
        )

    def _verdict(self) -> str:
        wrong = [row.name for row in self.rows if not row.ok]
        if not self.ok:
            reason = self.reason or "No layer's output or buffers explain it."
            share = f"{len(wrong)} of {len(self.rows)} values"
            return f"The pipeline differs from the plain model in {share}. {reason}"
        buts = []
        if refusal := next((way for way in self.ways if way.verdict == "refuses"), None):
            who = "pipe(x)" if refusal is self.ways[0] else "step"
            buts.append(f"{who} refuses to run it{refusal.detail.partition(':')[0]}")
        if wrong:
            buts.append(
                f"it leaves other values in {few(wrong)}. If your training loop reads these, or "
                "passes them in again, it gets other numbers"
            )
        but = f", but {', and '.join(buts)}" * bool(buts)
        see = f" Mind the note{'s' * (len(self.notes) > 1)} below." * bool(self.notes)
        return f"The pipeline matches the plain model, up to rounding{but}.{see}"

    def _table(self) -> list[tuple[str, ...]]:
        rows = (
            (kind, name, f"{error:.1e}", f"{scale:.1e}", "ok" if ok else "differs")
            for kind, name, error, scale, ok in self.rows
        )
        return [("kind", "name", "largest error", "largest value", ""), *rows]


def few(names: Iterable[str]) -> str:
    """The first three names, and how many more there are."""
    quoted = [f"`{name}`" for name in names]
    return ", ".join(quoted[:3]) + f" and {len(quoted) - 3} more" * (len(quoted) > 3)
