"""Puts several traces on one time axis, one model and one batch, so that figures can be compared.

With the same cost per task, a schedule with twice the stages or twice the micro-batches does twice
the work. Its tasks are really half as large, so its costs and its micro-batches count half.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from pipeviz.schedules.named import schedule_title
from pipeviz.trace.axes import Task
from pipeviz.trace.costs import PER_STAGE, scaled, stages_given
from pipeviz.trace.summary import Summary, summarise
from pipeviz.trace.timing import rows_of, time_rows
from pipeviz.trace.trace import Trace
from pipeviz.trace.wording import counted, describe_axis, format_time

_SCALED = {0.5: "halved", 2: "doubled"}
_UPDATES = {"local": "bypass", "stash": "stashing", "2bw": "2BW"}


class Entry(NamedTuple):
    """One trace in a comparison. Draw `tasks` and report `summary`: both are in common sizes.

    `share` is the size of one of its stages, in stages of the common model. `transfer` is the time
    of one of its sends.
    """

    label: str
    trace: Trace
    share: float
    tasks: tuple[Task, ...]
    summary: Summary
    transfer: float


class Comparison(NamedTuple):
    """Traces on one axis, in one unit, and sentences that say what was done to get them there."""

    axis: str
    unit: str
    entries: tuple[Entry, ...]
    notes: tuple[str, ...]


def compare_traces(
    traces: Sequence[Trace],
    axis: str | None = None,
    labels: Sequence[str] | None = None,
    *,
    same_batch: bool = True,
    fixed: Trace | None = None,
) -> Comparison:
    """Compare in the largest stages and micro-batches that any of the traces has.

    The figures of a `fixed` trace are the same beside any other: the common sizes are then what one
    rank holds, and that trace's micro-batch.
    """
    if not traces:
        raise ValueError("compare needs at least one trace")
    for number, trace in enumerate(traces, 1):
        if not isinstance(trace, Trace):
            raise TypeError(
                f"compare takes traces, but number {number} is a {type(trace).__name__}; "
                "pv.simulate(schedule) turns a Schedule into one"
            )
        if not trace.tasks():
            raise ValueError(f"trace number {number} has no pipeline tasks to compare")
    labels = _labels(traces) if labels is None else labels
    if len(labels) != len(traces):
        raise ValueError(f"there are {len(traces)} traces but {len(labels)} labels")
    axis = _usual_axis(traces) if axis is None else axis
    units = {describe_axis(trace.run, axis).unit for trace in traces}
    if len(units) > 1:
        raise ValueError(
            f"on the {axis} axis some of these traces are in clocks and some in seconds: simulate "
            "with costs=pv.Costs.from_trace(trace) to compare in seconds, or with plain costs to "
            "compare on axis='clock'"
        )

    stages = 0 if fixed else min(len(trace.run.stages) for trace in traces)
    batch = min(trace.run.microbatches_per_step for trace in ([fixed] if fixed else traces))
    entries, notes = [], []
    for label, trace in zip(map(str, labels), traces, strict=True):
        run = trace.run
        of_model = max(stages, run.ranks) / len(run.stages)
        of_batch = batch / run.microbatches_per_step if same_batch else 1
        entry, remarks = _resized(label, trace, axis, of_model, of_batch)
        entries.append(entry)
        notes += remarks
    if len({round(entry.share * len(entry.trace.run.stages)) for entry in entries}) > 1 and (
        fixed or all(_has_one_cost_for_all_stages(trace, axis) for trace in traces)
    ):
        notes.append("Each rank does the same work here, so more ranks means a larger model.")
    if not same_batch and len({trace.run.microbatches_per_step for trace in traces}) > 1:
        notes.append("All micro-batches have one size here, so more of them means a larger batch.")
    if len({trace.run.steps for trace in traces}) > 1:
        steps = (f"{it.label} runs {counted(it.trace.run.steps, 'step')}" for it in entries)
        notes.append(f"The makespans are for different numbers of batches: {'; '.join(steps)}.")
    return Comparison(axis, units.pop(), tuple(entries), tuple(notes))


def _usual_axis(traces: Sequence[Trace]) -> str:
    """Real jobs are shown as measured, if every simulation beside them is in seconds too."""
    in_seconds = [trace.run.costs.unit == "seconds" for trace in traces if trace.run.is_simulated]
    if all(in_seconds) and any(trace.run.usual_axis == "measured" for trace in traces):
        return "measured"
    return "projected" if any(in_seconds) else "clock"


def _resized(
    label: str, trace: Trace, axis: str, of_model: float, of_batch: float
) -> tuple[Entry, list[str]]:
    """A trace whose stages and micro-batches are these shares of the common ones, and notes."""
    run, tasks, summary = trace.run, trace.tasks(axis), trace.summary(axis)
    # Costs by stage already say how large a stage is, and seconds how large a micro-batch is.
    model_costs = of_model if _has_one_cost_for_all_stages(trace, axis) else 1
    batch_costs = of_batch if summary.axis.unit == "clocks" else 1
    change = ""
    if (model_costs, batch_costs) != (1, 1):
        before, unit = summary.makespan, summary.axis.unit
        tasks = _retimed(trace, model_costs, batch_costs)
        summary = summarise(run, axis, tasks)
        change = (
            f" That makes {format_time(before, unit)} into {format_time(summary.makespan, unit)}."
        )
    in_flight = tuple(of_model * of_batch * peak for peak in summary.peak_in_flight)
    summary = replace(summary, peak_in_flight=in_flight)
    if run.is_simulated and summary.peak_bytes:
        by_stage = isinstance(trace.run.costs.activation_bytes, tuple)
        size = (1 if by_stage else of_model) * batch_costs
        summary = replace(summary, peak_bytes=tuple(round(size * b) for b in summary.peak_bytes))

    cuts = [
        (f"model into {counted(len(run.stages), 'stage')}", of_model, model_costs),
        (f"batch into {counted(run.microbatches_per_step, 'micro-batch')}", of_batch, batch_costs),
    ]
    notes = [
        f"{label} cuts the same {cut}, so its {'costs and ' if costs != 1 else ''}micro-batches in "
        f"flight are {_SCALED.get(share, f'multiplied by {share:.3g}')}."
        for cut, share, costs in cuts
        if share != 1
    ]
    if notes:
        notes[-1] += change
    return Entry(label, trace, of_model, tasks, summary, batch_costs * run.costs.transfer), notes


def _has_one_cost_for_all_stages(trace: Trace, axis: str) -> bool:
    if not trace.run.is_simulated:
        return axis == "clock"
    return stages_given(trace.run.costs, PER_STAGE) is None


def _retimed(trace: Trace, of_model: float, of_batch: float) -> tuple[Task, ...]:
    """The clock axis with smaller tasks.

    A tensor between stages shrinks only with its micro-batch, and an update only with its stage.
    """
    tasks, costs, share = trace.tasks(), trace.run.costs, of_model * of_batch
    if not costs.transfer and not costs.optimizer:
        return tuple(
            task._replace(start=task.start * share, end=task.end * share) for task in tasks
        )
    shares = dict.fromkeys((*PER_STAGE, "overlapped"), share)
    shares |= {"optimizer": of_model, "transfer": of_batch}
    smaller = replace(
        costs, **{name: scaled(getattr(costs, name), shares[name]) for name in shares}
    )
    spans = time_rows(trace.run, rows_of(trace.run, (task.action for task in tasks)), smaller)
    retimed = (Task(task.action, task.rank, *spans[task.action], task.event) for task in tasks)
    return tuple(sorted(retimed, key=lambda task: (task.start, task.rank)))


def _labels(traces: Sequence[Trace]) -> list[str]:
    """Each trace's schedule and, where schedules repeat, whatever tells the traces apart."""
    runs = [trace.run for trace in traces]
    labels = [schedule_title(run.schedule) for run in runs]
    for details in (
        ["simulated" if run.is_simulated else "recorded" for run in runs],
        [counted(run.ranks, "rank") for run in runs],
        [counted(run.microbatches_per_step, "micro-batch") for run in runs],
        [counted(run.steps, "step") for run in runs],
        [_UPDATES.get(run.settings.get("update", ""), "flush") for run in runs],
        [f"checkpoint {run.settings.get('checkpoint', 'never')}" for run in runs],
        [f"transfer {run.costs.transfer:.3g}" for run in runs],
        [f"number {number}" for number in range(1, len(runs) + 1)],
    ):
        seen: dict[str, set[str]] = {}
        for label, detail in zip(labels, details, strict=True):
            seen.setdefault(label, set()).add(detail)
        labels = [
            f"{label}, {detail}" if len(seen[label]) > 1 else label
            for label, detail in zip(labels, details, strict=True)
        ]
    return labels
