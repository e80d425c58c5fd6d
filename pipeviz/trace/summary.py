"""The figures of one run on one axis, and a run as text."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from pipeviz.trace.analysis import Gap, find_waits
from pipeviz.trace.axes import Task
from pipeviz.trace.bulk import collector_paused
from pipeviz.trace.marked.notes import marked_notes
from pipeviz.trace.memory import byte_curves, in_flight_curves
from pipeviz.trace.run import Failure, Run
from pipeviz.trace.versions import versions_kept
from pipeviz.trace.wording import (
    BUBBLE_DEFINITION,
    Axis,
    counted,
    describe_axis,
    format_bytes,
    format_time,
    in_columns,
    run_subtitle,
    run_title,
)

_RANKS_PRINTED = 16


@dataclass(frozen=True, repr=False)
class Summary:
    """How long a run took, how idle its ranks were and why, and how much they held.

    `makespan` is in `axis.unit`, and `bubble_fraction` is idle time ÷ total time. By rank:
    `utilization` is the share of the makespan spent working, `peak_in_flight` counts micro-batches
    (once per stage), and `peak_bytes` leaves out parameters. It is None where no bytes were
    recorded, and in a simulation whose costs give none.
    `peak_versions` is the most versions of one stage's weights that a rank keeps.
    """

    axis: Axis
    makespan: float
    bubble_fraction: float
    utilization: tuple[float, ...]
    peak_in_flight: tuple[float, ...]
    peak_bytes: tuple[int, ...] | None
    critical_path: tuple[Task, ...]
    gaps: tuple[Gap, ...]
    peak_versions: tuple[int, ...] = ()

    def __repr__(self) -> str:
        if not self.critical_path:
            return "No pipeline tasks were recorded."
        columns = {
            "rank": [str(rank) for rank in range(len(self.utilization))],
            "busy": [f"{use:.1%}" for use in self.utilization],
            "peak in flight": [f"{peak:g}" for peak in self.peak_in_flight],
        }
        if self.peak_bytes:
            columns["peak memory"] = [format_bytes(peak) for peak in self.peak_bytes]
        if max(self.peak_versions, default=1) > 1:
            columns["weight versions"] = [str(peak) for peak in self.peak_versions]
        table = [list(columns), *zip(*columns.values(), strict=True)][: 1 + _RANKS_PRINTED]
        lines = [
            f"{format_time(self.makespan, self.axis.unit)} · "
            f"bubble fraction {self.bubble_fraction:.1%} ({BUBBLE_DEFINITION})",
            self.axis.assumptions,
            *in_columns(table, str.rjust),
        ]
        if len(self.utilization) > _RANKS_PRINTED:
            lines.append(f"… and {counted(len(self.utilization) - _RANKS_PRINTED, 'more rank')}")
        return "\n".join(lines)


@collector_paused()
def summarise(run: Run, axis: str, tasks: Sequence[Task]) -> Summary:
    """The summary of `tasks`, which are the run's tasks on `axis`."""
    gaps, critical_path = find_waits(run, axis, tasks)
    makespan = critical_path[-1].end if critical_path else 0
    busy = [makespan] * run.ranks
    for gap in gaps:
        busy[gap.rank] -= gap.end - gap.start
    if axis == "measured" and (run.in_lockstep or run.is_marked):
        # Autograd may run another stage's nodes in the middle of a backward task.
        working: list[float] = [0] * run.ranks
        for task in tasks:
            working[task.rank] += task.event.busy
        busy = list(map(min, busy, working))
    total = makespan * run.ranks
    return Summary(
        describe_axis(run, axis),
        makespan,
        bubble_fraction=(total - sum(busy)) / total if total else 0.0,
        utilization=tuple(time / makespan if makespan else 0.0 for time in busy),
        peak_in_flight=tuple(curve.peak for curve in in_flight_curves(run, tasks)),
        peak_bytes=tuple(curve.peak for curve in byte_curves(run, tasks)) if run.holdings else None,
        critical_path=critical_path,
        gaps=gaps,
        peak_versions=tuple(max(kept.values(), default=0) for kept in versions_kept(run, tasks)),
    )


def describe_failure(failure: Failure) -> str:
    """One line: where a run failed, and with what."""
    where = ""
    if action := failure.action:
        where = f" in {action} (stage {action.stage}, micro-batch {action.microbatch}"
        where += f", layer {failure.layer})" if failure.layer else ")"
    elif failure.layer:
        where = f" in module {failure.layer}"
    return f"Failed{where}: {failure.error}"


def describe_run(run: Run, summary: Summary) -> str:
    """A few lines that say what a run was, what is in its record, and how it went."""
    lines = [f"{run_title(run)} ({run_subtitle(run)})"]
    if run.failure:
        lines.append(describe_failure(run.failure))
    lines += marked_notes(run)
    lines += run.settings.get("notes", ())
    if summary.critical_path:
        lines.append(repr(summary))
    if run.source == "model":
        phases = Counter(event.phase for event in run.events)
        lines.append(f"Steps: {phases['forward']:,} in forward, {phases['backward']:,} in backward")
    elif kinds := Counter(event.kind for event in run.events):
        lines.append("Events: " + ", ".join(f"{n:,} {kind}" for kind, n in kinds.items()))
    if summary.critical_path and not any(event.phase == "backward" for event in run.events):
        lines.append("No backward pass was recorded.")
    if run.graph.nodes:
        lines.append(f"Autograd graph: {counted(len(run.graph.nodes), 'node')}")
    return "\n".join(lines)
