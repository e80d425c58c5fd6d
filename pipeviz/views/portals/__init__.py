"""Where each skip tensor lives, how many lives its portal has left, and its gradient's way back."""

from collections import defaultdict
from collections.abc import Sequence

from pipeviz.trace.run import Run
from pipeviz.trace.trace import Trace
from pipeviz.trace.wording import counted, format_bytes, run_title
from pipeviz.views.captions import add_remarks, axis_for, axis_note, numbered, page_for, run_of
from pipeviz.views.charts import RULER, ruler
from pipeviz.views.drawing.lettering import shortened, shortened_name, text_width
from pipeviz.views.drawing.page import MARGIN, WIDTH, Key, Page, fill_key, notice
from pipeviz.views.drawing.picture import Picture
from pipeviz.views.drawing.shapes import Box, Drawing, Path, Text, TimeScale
from pipeviz.views.graph.subgraph import Choice, chosen
from pipeviz.views.labelling import Labelling
from pipeviz.views.looks import line_key
from pipeviz.views.portals.journeys import Journey, events_by_portal, journeys_of
from pipeviz.views.portals.rows import add_journey, add_steps, lives_disc
from pipeviz.views.timeline.lanes import kind_keys

_LEFT = 124
_ROWS = 12  # shown unless micro-batches are chosen
_MOST_ROWS = 200
_MOST_STEPS = 24


def plot_portals(
    trace: Trace,
    axis: str | None = None,
    *,
    microbatch: Choice = None,
    theme: str = "light",
    title: str | None = None,
    number_from: int = 0,
) -> Picture:
    """Draw each skip tensor's way through its portal, who holds it, and its gradient's way back.

    With many micro-batches it shows the first few and the last; `microbatch` chooses others.
    """
    axis = axis_for(run_of(trace, "plot_portals"), axis)
    drawing = portals_drawing(trace, axis, microbatch=microbatch)
    return Picture(Labelling(title, number_from, [trace]).drawing(drawing), theme)


def portals_drawing(
    trace: Trace,
    axis: str = "clock",
    width: float = WIDTH,
    heading: bool = True,
    microbatch: Choice = None,
) -> Drawing:
    """The portal picture's shapes: for each skip, one row per micro-batch."""
    run = trace.run
    journeys = journeys_of(run, trace.tasks(axis))
    drawn = {journey.portal for journey in journeys}
    others = {n: events for n, events in events_by_portal(run).items() if n not in drawn}
    if not journeys and not others:
        return notice(f"Portals · {run_title(run)}", _why_none(run))

    page = page_for(run, width, "Portals", heading=heading)
    shown = _shown(journeys, microbatch)
    scale = _add_skips(page, trace, axis, shown) if shown else None
    for place, (number, events) in enumerate(list(others.items())[:_ROWS], 1):
        skip, size = events[0].details.get("skip"), events[0].details.get("bytes")
        title = f"skip “{skip}”" if skip else f"portal {place}"
        _add_title(page, title, format_bytes(size) if size else "")
        add_steps(page, number, events[:_MOST_STEPS])

    page.y += 8
    page.legend(_keys(shown, through_portals=bool(others or drawn - {None})))
    if scale:
        page.note(axis_note(trace.summary(axis).axis))
    if len(shown) < len(journeys) and microbatch is None:
        page.note(
            f"{len(shown)} of {len(journeys):,} skip tensors; choose others with microbatch=."
        )
    if len(others) > _ROWS or any(len(events) > _MOST_STEPS for events in others.values()):
        page.note("There are more portal events than fit here: see trace.events.")
    add_remarks(page, run)
    return page.drawing(scale)


def _why_none(run: Run) -> str:
    if run.is_marked:
        return "pv.task does not see what another engine's portals hold. plot_graph has their ends."
    if run.source in ("simulated", "distributed", "profiler", "tensor"):
        return "This trace records no portals. Record pipe(x) or pipe.step(...) with pv.record()."
    return "No portal was used. A skip needs one only if stash and pop are on different stages."


def _shown(journeys: list[Journey], microbatch: Choice) -> list[Journey]:
    if not journeys:
        return []
    numbers = chosen("microbatch", microbatch, {journey.microbatch for journey in journeys})
    skips = len({(journey.skip, journey.stages, journey.occurrence) for journey in journeys})
    if microbatch is None and len(numbers) > (each := max(1, min(6, _ROWS // skips))):
        numbers = numbers[: each - 1] + numbers[-1:]
    wanted = set(numbers)
    shown = [journey for journey in journeys if journey.microbatch in wanted]
    if len(shown) > _MOST_ROWS and microbatch is not None and len(wanted) > 1:
        raise ValueError(
            f"{len(shown):,} skip tensors are too many to read in one picture (the limit is "
            f"{_MOST_ROWS}); choose fewer with microbatch="
        )
    return shown[:_MOST_ROWS]


def _add_skips(page: Page, trace: Trace, axis: str, journeys: Sequence[Journey]) -> TimeScale:
    by_skip = defaultdict(list)
    for journey in journeys:
        by_skip[journey.stages, journey.skip, journey.occurrence].append(journey)
    summary, behind = trace.summary(axis), len(page.shapes)
    top = page.y = page.y + RULER
    span = 0, summary.makespan or 1, _LEFT, page.width - MARGIN - 8
    for (stages, skip, _), rows in by_skip.items():
        name = shortened_name(skip, page.width / 3 - 50, 13, bold=True)
        _add_title(page, f"skip “{name}”", _route(stages, rows[0]))
        for place, journey in enumerate(sorted(rows, key=lambda journey: journey.microbatch)):
            if place:
                page.shapes.append(
                    Path(((MARGIN, page.y), (page.width - MARGIN, page.y)), "memory", weight=0.7)
                )
            page.y += 7
            add_journey(page, journey, TimeScale(*span, top, top))
            page.y += 7
    scale = TimeScale(*span, top, page.y)
    page.shapes[behind:behind] = ruler(scale, summary.axis.unit)
    return scale


def _route(stages: Sequence[int], journey: Journey) -> str:
    first, last = stages[0], stages[-1]
    parts = [f"from stage {first} to stage {last}"]
    if journey.portal is None:
        parts.append(f"no portal: {counted(len(stages) - 1, 'hop')}")
    elif last - first > 1:
        parts.append(f"never on {numbered('stage', range(first + 1, last))}")
    parts += [format_bytes(journey.bytes)] if journey.bytes else []
    parts += [f"{journey.lives[0] + 1} lives at first"] if journey.lives else []
    return " · ".join(parts)


def _add_title(page: Page, title: str, about: str) -> None:
    title = shortened(title, page.width / 3, 13, bold=True)
    x = MARGIN + 8 + text_width(title, 13, bold=True) + 8
    page.shapes += [
        Box(MARGIN, page.y, page.width - 2 * MARGIN, 24, "panel", radius=4),
        Text(MARGIN + 8, page.y + 12, title, size=13, bold=True),
        Text(x, page.y + 12, shortened(about, page.width - MARGIN - x, 12), "muted"),
    ]
    page.y += 24


def _keys(journeys: Sequence[Journey], through_portals: bool) -> list[Key]:
    keys = []
    if through_portals:
        keys += [
            Key(lives_disc("blue", 0, 0, 1), "blue portal, lives left"),
            Key(lives_disc("orange", 0, 0, 0), "orange portal, lives left"),
            line_key("portal", "in the portal"),
        ]
    if any(journey.portal is None for journey in journeys):
        keys.append(line_key("data", "copied to the next stage"))
    if any(journey.stays for journey in journeys):
        keys.append(fill_key("held", "the stage holds the tensor"))
    keys.append(line_key("gradient"))
    return keys + kind_keys({task.action.kind for each in journeys for task in each.tasks})
