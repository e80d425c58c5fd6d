"""A page for each named schedule: its explorer, its figures and its paper."""

from typing import NamedTuple

from pipeviz.schedules.named import RECIPES
from pipeviz.schedules.schedule import Schedule
from pipeviz.trace.simulation import simulate
from pipeviz.trace.summary import Summary
from pipeviz.views.display import mimebundle
from pipeviz.views.drawing.theme import TASK_ROLES
from pipeviz.workshop.site.pages import Entry, Files, Site
from pipeviz.workshop.site.papers import IDEAS
from pipeviz.workshop.site.prose import highlighted

_SHOWN = (4, 8)  # ranks and micro-batches
_SIZES = ((2, 4), (4, 8), (4, 16), (8, 16), (8, 32))
_LAYOUTS = {
    "line": "One stage on each rank",
    "loop": "Several stages on each rank, in a loop",
    "v": "Two stages on each rank, in a V",
    "mirror": "Two copies of the model",
}


class Sketch(NamedTuple):
    """A schedule as a small picture without words, for cards and the front page.

    Its `boxes` are (start, length, rank, colour role, micro-batch).
    """

    summary: Summary
    ranks: int
    boxes: list[tuple[float, float, int, str, int]]


def named_sketch(name: str, ranks: int, microbatches: int) -> Sketch:
    """The simulation of a named schedule. The `sketch` macro in web/parts.html draws it."""
    trace = simulate(Schedule.named(name, ranks, microbatches))
    boxes = [
        (task.start, task.end - task.start, task.rank, TASK_ROLES[kind], microbatch)
        for task in trace.tasks()
        for _, kind, microbatch in [task.action]
    ]
    return Sketch(trace.summary(), ranks, boxes)


def _entry(name: str) -> Entry:
    idea, _ = IDEAS[name]
    return Entry(f"schedules/{name}.html", RECIPES[name].title, about=idea)


def entries() -> list[Entry]:
    """The named schedules in order."""
    return list(map(_entry, RECIPES))


def pages(site: Site) -> Files:
    """The gallery of the schedules, and a page for each."""
    found = Files()
    families: dict[str, list[tuple[Entry, Sketch]]] = {}
    for name, recipe in RECIPES.items():
        entry, (ranks, microbatches) = _entry(name), _SHOWN
        family = _LAYOUTS[recipe.layout]
        families.setdefault(family, []).append((entry, named_sketch(name, *_SHOWN)))
        code = (
            "import pipeviz as pv\n\n"
            f'schedule = pv.Schedule.named("{name}", ranks={ranks}, microbatches={microbatches})\n'
            "pv.explore(pv.simulate(schedule))"
        )
        found |= site.page(
            entry.address,
            "schedule",
            entry.title,
            family=family,
            paper=IDEAS[name][1],
            explorer=mimebundle(simulate(Schedule.named(name, *_SHOWN)))["text/html"],
            figures={each: simulate(Schedule.named(name, *each)).summary() for each in _SIZES},
            code=highlighted(code, "python"),
        )
    values = {"families": families, "shown": _SHOWN}
    return found | site.page("schedules/index.html", "schedules", "Schedules", **values)
