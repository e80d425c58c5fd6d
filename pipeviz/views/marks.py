"""Small signs on a task for what else it did: portals, releases, in-place copies, a failure.

The timeline and the graph share them, so that each sign has one look and one legend entry.
"""

from collections import defaultdict
from collections.abc import Iterable

from pipeviz.schedules.kinds import Phase
from pipeviz.trace.events import Event
from pipeviz.trace.run import Run
from pipeviz.views.drawing.geometry import disc
from pipeviz.views.drawing.page import Key
from pipeviz.views.drawing.shapes import Path, Shape, Text

Marks = dict[tuple[int | None, int | None, Phase], list[str]]

MARK = 12  # the room that one mark takes

_MEANINGS = {
    "portal_blue": "blue portal",
    "portal_orange": "orange portal",
    "changed_inputs": "changed its input in place, on a copy",
    "changed_original": "changed its input in place",
    "deferred": "BatchNorm statistics deferred",
    "kept": "kept some operators’ results",
    "carried": "a skip rides along in its copy",
    "release": "released a tensor",
    "early": "ran too soon",
    "failure": "failed here",
}
_LETTERS = {
    "changed_inputs": "c",
    "changed_original": "i",
    "deferred": "n",
    "kept": "k",
    "carried": "s",
    "release": "r",
}
PORTALS = ("portal_blue", "portal_orange")


def marks_by_task(run: Run) -> Marks:
    """The names of the marks for each (stage, micro-batch, phase)."""
    found: dict[tuple[int | None, int | None, Phase], set[str]] = defaultdict(set)
    for event in run.events:
        for name in _marks_of(event) if event.stage is not None else ():
            found[event.stage, event.microbatch, event.phase].add(name)
    return {task: _in_order(names) for task, names in found.items()}


def _marks_of(event: Event) -> Iterable[str]:
    if event.kind in PORTALS or event.kind == "release":
        yield event.kind
    if event.details.get("changed_inputs"):
        yield "changed_inputs" if event.details.get("copied_inputs") else "changed_original"
    yield from (name for name in ("deferred", "kept", "carried") if event.details.get(name))


def _in_order(names: set[str]) -> list[str]:
    return [name for name in _MEANINGS if name in names]


def by_end(names: Iterable[str], phase: Phase) -> tuple[list[str], list[str]]:
    """The marks for a task's start, and those for its end, each from that edge inwards.

    A skip comes in by the orange portal and leaves by the blue one. Its gradient does the reverse.
    """
    comes_in = "portal_blue" if phase == "backward" else "portal_orange"
    names = list(names)
    return [name for name in names if name == comes_in], [n for n in names if n != comes_in]


def mark(name: str, x: float, y: float, radius: float = 5.5) -> list[Shape]:
    """A mark around (x, y). The blue portal is a ring and the orange one is solid."""
    if name == "portal_blue":
        return [
            disc(x, y, radius, "blue", "background"),
            disc(x, y, 0.4 * radius, "background", "blue", weight=0.5),
        ]
    if name == "portal_orange":
        return [disc(x, y, radius, "orange", "background")]
    if name == "early":
        return [
            disc(x, y, 7, "failure", "background"),
            Path(((x, y - 3.8), (x, y + 0.8)), "background", weight=1.8),
            disc(x, y + 3.4, 1.1, "background", "background", weight=0),
        ]
    if name == "failure":
        return [
            disc(x, y, 7, "failure", "background"),
            Path(((x - 2.6, y - 2.6), (x + 2.6, y + 2.6)), "background", weight=1.8),
            Path(((x - 2.6, y + 2.6), (x + 2.6, y - 2.6)), "background", weight=1.8),
        ]
    return [
        disc(x, y, radius, "background", "data", weight=0.8),
        Text(x, y - 0.5, _LETTERS[name], size=8.5, anchor="middle", bold=True),
    ]


def meaning(name: str) -> str:
    """What a mark says, in a few words."""
    return _MEANINGS[name]


def mark_keys(names: Iterable[str]) -> list[Key]:
    """The legend's entries for these marks."""
    return [Key(mark(name, 0, 0), meaning(name)) for name in _in_order(set(names))]
