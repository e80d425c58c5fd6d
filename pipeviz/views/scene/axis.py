"""The part of a scene that changes with the time axis: times, reasons, bubbles and memory."""

from typing import Any

from pipeviz.trace.analysis import links_of
from pipeviz.trace.axes import Task
from pipeviz.trace.explanations import TaskExplainer, explain_gap, explain_plumbing, explain_run
from pipeviz.trace.explanations.nodes import NodeExplainer
from pipeviz.trace.explanations.sentences import rank_names
from pipeviz.trace.memory import memory_curves
from pipeviz.trace.node_times import made_times, timed_visits
from pipeviz.trace.playback import Playback, counts_clocks, end_time, stops
from pipeviz.trace.trace import Trace
from pipeviz.trace.wording import format_time
from pipeviz.views.labelling import Labelling
from pipeviz.views.scene.diagrams import time_diagrams
from pipeviz.views.scene.events import Table
from pipeviz.views.scene.timeline import overlay_columns

_PER_EVENT = ("start", "end", "headline", "reason", "other", "wait", "blocker", "needs")


def axis_columns(
    trace: Trace,
    axis: str,
    playback: Playback,
    nodes: NodeExplainer | None,
    sentences: Table,
    labelling: Labelling,
) -> dict[str, Any]:
    """Columns by event, by gap and by node. Tasks appear as the indices of their events."""
    run, tasks, summary = trace.run, trace.tasks(axis), trace.summary(axis)
    unit = summary.axis.unit

    def index(task: Task | None) -> int | None:
        return None if task is None else playback.index[id(task.event)]

    indices = [playback.index[id(task.event)] for task in tasks]
    times = playback.event_times(axis, tasks)
    rows: list[tuple[Any, ...]] = [()] * len(run.events)
    explainer = TaskExplainer(run, axis, tasks, summary.gaps)
    for position, task in enumerate(tasks):
        (headline, reason), wait = explainer.explain(position), explainer.wait(position)
        rows[indices[position]] = (
            *(task.start, task.end, sentences[headline.template]),
            *(sentences[reason.template], index(reason.other)),
            *(sentences[wait.template], index(wait.other)),
            [indices[need] for need in explainer.needs[position]],
        )
    for at, event in enumerate(run.events):
        if not rows[at]:
            told = (
                nodes.explain(at)
                if nodes and event.kind == "node"
                else explain_plumbing(run, event)
            )
            words = (sentences[each.template] for each in told)
            rows[at] = (times[at], times[at], *words, None, None, None, [])

    names, gaps = rank_names(run), summary.gaps
    explained = [explain_gap(run, gap, names[gap.rank]) for gap in gaps]
    links = links_of(run, tasks, gaps)
    overview = nodes.overview() if nodes else explain_run(run, summary)
    figures = format_time(summary.makespan, unit), f"{summary.bubble_fraction:.1%}"
    end = end_time(trace, axis)
    return {
        "unit": unit if tasks else "steps",
        "makespan": end,
        "stops": stops(tasks, unit) if tasks else list(range(int(end) + 1)),
        "clocked": counts_clocks(tasks, unit),
        "assumptions": summary.axis.assumptions,
        "figures": figures if tasks else None,
        "overview": {
            "headline": overview.headline.text(),
            "reason": labelling.text(overview.reason.text()),
        },
        "utilization": summary.utilization,
        "tasks": indices,
        "critical": list(map(index, summary.critical_path)),
        "at": times,
        **{name: [row[column] for row in rows] for column, name in enumerate(_PER_EVENT)},
        "made": made_times(run, times),
        "visited": [each.time for each in timed_visits(run, tasks, times)],
        "gaps": {
            "rank": [gap.rank for gap in gaps],
            "start": [gap.start for gap in gaps],
            "end": [gap.end for gap in gaps],
            "next": [index(gap.next) for gap in gaps],
            "other": [index(gap.waited_for) for gap in gaps],
            "cause": [index(link.cause) for link in links],
            "earlier": [link.earlier for link in links],
            "headline": [sentences[headline.template] for headline, _ in explained],
            "reason": [sentences[reason.template] for _, reason in explained],
        },
        "memory": [
            {"times": curve.times, "totals": curve.totals, "peak": curve.peak}
            for curve in memory_curves(run, tasks)
        ],
        "diagrams": time_diagrams(trace, axis, labelling),
        **overlay_columns(playback, tasks),
    }
