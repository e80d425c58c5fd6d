"""Takes costs from the measured times of a run: `Costs.from_trace`."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from statistics import median
from typing import TYPE_CHECKING

from pipeviz.schedules.checks import positive
from pipeviz.trace.analysis import find_waits
from pipeviz.trace.axes import tasks_on
from pipeviz.trace.costs import Costs, for_microbatches, for_stages, scaled, stages_given
from pipeviz.trace.run import Run

if TYPE_CHECKING:
    from pipeviz.trace.trace import Trace


def costs_of(trace: "Trace", stages: int | None, microbatches: int | None) -> Costs:
    """`Costs.from_trace`."""
    if not hasattr(trace, "runs"):
        raise TypeError(f"Costs.from_trace takes a Trace, not {type(trace).__name__}")
    last = trace.run
    costs = last.costs if last.is_simulated else _measured(trace)
    if not costs.basis and stages_given(costs):
        costs = replace(
            costs, basis=f"The costs are those of a run with {len(last.stages)} stages."
        )
    if stages is not None:
        costs = for_stages(costs, len(last.stages), positive("stages", stages))
    if microbatches is not None:
        new = positive("microbatches", microbatches)
        costs = for_microbatches(costs, last.microbatches_per_step, new)
    return costs


def _measured(trace: "Trace") -> Costs:
    last = trace.run
    alike = [
        run
        for run in trace.runs
        if (run.stages, run.microbatches) == (last.stages, last.microbatches)
    ]
    typical = _typical_times(alike)
    stages = range(len(last.stages))
    _check_enough_was_timed(typical.keys(), stages, alike)
    kinds = {kind for _, kind in typical}

    def by_stage(kind: str, otherwise: Sequence[float]) -> list[float]:
        return [typical.get((stage, kind), otherwise[stage]) for stage in stages]

    nothing = [0] * len(stages)  # a frozen stage has no backward task at all
    forward, half = by_stage("F", nothing), scaled(by_stage("B", nothing), by=0.5)
    return Costs(
        forward=forward,
        backward_input=by_stage("I", half),
        backward_weight=by_stage("W", half),
        transfer=_typical_transfer(alike),
        recompute=by_stage("R", forward) if "R" in kinds else None,
        unit="seconds",
        optimizer=by_stage("U", nothing) if "U" in kinds else 0,
    )


def _typical_times(runs: Iterable[Run]) -> dict[tuple[int, str], float]:
    """The median working time by stage and kind, of the tasks that finished."""
    times: dict[tuple[int, str], list[float]] = defaultdict(list)
    for run in runs:
        for event in run.events:
            if (action := event.action) and "error" not in event.details:
                times[action.stage, action.kind].append(event.busy)
    return {key: median(values) for key, values in times.items()}


def _typical_transfer(runs: Sequence[Run]) -> float:
    """How much later a task starts after an input from another rank than after any other task."""
    last = runs[-1]
    if not last.across_processes and len({stage.device for stage in last.stages}) == 1:
        return 0  # no tensor had to move
    after_input, otherwise = delays(runs)
    return max(0, median(after_input) - max(0, median(otherwise)))


def delays(runs: Iterable[Run]) -> tuple[list[float], list[float]]:
    """How late tasks started: after an input from another rank, and after their own rank's task."""
    after_input, otherwise = [], []
    for run in runs:
        tasks = tasks_on(run, "measured")
        gaps = {id(gap.next): gap for gap in find_waits(run, "measured", tasks).gaps}
        for task in tasks:
            gap = gaps.get(id(task))
            if gap is None:
                otherwise.append(0.0)
            elif gap.cause == "input" and gap.waited_for:
                after_input.append(gap.end - gap.waited_for.end)
            elif gap.cause == "overhead":
                otherwise.append(gap.end - gap.start)
    return after_input or [0], otherwise or [0]


def _check_enough_was_timed(
    timed: Collection[tuple[int, str]], stages: range, runs: Iterable[Run]
) -> None:
    if not stages or any((stage, "F") not in timed for stage in stages):
        raise ValueError(
            "this trace has no finished forward task on some stage, so it gives no costs: "
            "record a whole pipe.step(...), or pipe(x) and backward()"
        )
    lacking = [stage for stage in stages if (stage, "B") not in timed and (stage, "W") not in timed]
    # Only a backward pass that ran to its end shows that a stage has no backward work.
    whole = (run for run in runs if not (run.failure or run.truncated))
    if lacking and not any(event.phase == "backward" for run in whole for event in run.events):
        raise ValueError(
            f"this trace has no backward pass through stage {lacking[0]}, so it gives no backward "
            "costs: record a whole one, with backward() inside the `with pv.record()` block"
        )
