"""What a schedule would do, given costs: a trace like any other, with no model and no torch."""

import json
from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
from typing import Any

from pipeviz.schedules.actions import (
    Action,
    Pair,
    Rows,
    check_checkpoint_mode,
    is_checkpointed,
    with_recomputes,
)
from pipeviz.schedules.checks import positive, ranks_by_stage
from pipeviz.schedules.deadlock import DeadlockError
from pipeviz.schedules.schedule import Schedule
from pipeviz.schedules.steps import check_update_rule, weight_versions, with_updates
from pipeviz.trace.bulk import collector_paused
from pipeviz.trace.costs import Costs, bytes_of, check_costs, fitted
from pipeviz.trace.details import Details
from pipeviz.trace.events import Event, task_event
from pipeviz.trace.run import Failure, Holding, HoldingKind, Moment, Run, stages_of
from pipeviz.trace.timing import time_rows
from pipeviz.trace.trace import Trace


@collector_paused()
def simulate(
    schedule: Schedule | DeadlockError,
    costs: Costs | None = None,
    checkpoint: str = "never",
    steps: int = 1,
    update: str = "flush",
) -> Trace:
    """Time a schedule, with F = I = W = 1, B = 2 and free transfers unless `costs` says otherwise.

    `checkpoint` ("never", "except_last" or "always") adds a recompute before each backward that
    needs one. The trace is labelled simulated, and shows these costs on all three axes.

    `steps` runs it several times. `update` says when a rank updates its weights: "flush" when every
    rank has ended the step, "local" when it has itself, "stash" after each backward (PipeDream),
    "2bw" once per step with no flush. Given the error of a deadlock, it times the rows until then.
    """
    if not isinstance(schedule, Schedule | DeadlockError):
        raise TypeError(
            f"simulate takes a Schedule, not {schedule!r:.40}: "
            "make one with pv.Schedule.named('1f1b', ranks=4, microbatches=8) or pv.Schedule(rows)"
        )
    costs = check_costs(costs)
    check_checkpoint_mode(checkpoint)
    check_update_rule(update)
    steps = positive("steps", steps)
    costs = fitted(costs, len(ranks_by_stage(schedule.rows)))
    # Through JSON, so that a saved simulation loads equal: tuples become lists.
    settings = {"checkpoint": checkpoint, "costs": json.loads(json.dumps(asdict(costs)))}

    if isinstance(schedule, DeadlockError):  # it never gets to a second step
        run = _timed(schedule.name, schedule.rows, schedule.pairs, costs, settings)
        return Trace([replace(run, failure=Failure(str(schedule)))])
    if steps == 1 and update == "flush" and not costs.optimizer:  # an update would show nothing
        run = _timed(schedule.name, schedule.rows, schedule.pairs, costs, settings)
    else:
        settings |= {"steps": steps, "update": update}
        run = _timed(schedule.name, *with_updates(schedule, steps, update), costs, settings)
    if run.stuck:
        raise ValueError(
            "with Costs(overlapped=...) a pair starts only when both halves can, and then "
            f"{run.stuck[0]} never does: leave it out, or choose other pairs"
        )
    return Trace([run])


def _timed(
    name: str, rows: Rows, pairs: Sequence[Pair], costs: Costs, settings: dict[str, Any]
) -> Run:
    microbatches = 1 + max(action.microbatch for row in rows for action in row)
    run = Run("simulated", name, stages_of(rows), microbatches, settings, pairs=tuple(pairs))
    checkpoint, per_step = settings["checkpoint"], run.microbatches_per_step

    rows = [with_recomputes(row, checkpoint, per_step) for row in rows]
    versions = weight_versions(rows, settings["update"], per_step) if "update" in settings else {}
    spans = time_rows(run, rows, costs)

    def event(action: Action) -> Event:
        span = spans[action]
        details: Details = {}
        if is_checkpointed(checkpoint, action.microbatch, per_step) and action.rule.takes_memory:
            details["checkpointed"] = True
        if versions:
            details["version"] = versions[action]
        clock = int(span[0]) if costs.unit == "clocks" else None
        return task_event(action, *span, clock, **details)

    return replace(
        run,
        events=tuple(map(event, sorted(spans, key=lambda action: spans[action][0]))),
        holdings=_holdings(spans, costs),
        stuck=tuple(action for row in rows for action in row if action not in spans),
    )


def _holdings(actions: Collection[Action], costs: Costs) -> tuple[Holding, ...]:
    """What these actions hold, if `costs` has bytes. A recording measures the same things.

    plain           F ━━━━━━━━ activations ━━━━━━━━ I ─── what is left ─── W
    checkpointed    F ── inputs ── R ━ activations ━ I ─── what is left ─── W
    """
    if costs.activation_bytes is None:
        return ()
    holdings: list[Holding] = []
    for stage in sorted({action.stage for action in actions}):
        size = bytes_of(costs, "parameter_bytes", stage)
        holdings.append(Holding("parameters", stage, None, len(holdings), size, "weights"))

    def hold(kind: HoldingKind, size: int, since: Action, until: Moment) -> None:
        stage, _, microbatch = since
        label = f"stage {stage}" if kind == "activations" else "input"
        storage, start = len(holdings), Moment(since, "start")
        holdings.append(Holding(kind, stage, microbatch, storage, size, label, start, until))

    for made in (action for action in actions if action.rule.takes_memory):
        stage, _, microbatch = made
        recompute, backward, inputs, weights = (
            Action(stage, kind, microbatch) for kind in ("R", "B", "I", "W")
        )
        if recompute in actions:
            kept = bytes_of(costs, "checkpoint_bytes", stage)
            hold("checkpoint_inputs", kept, made, Moment(recompute, "start"))
            made = recompute
        size = bytes_of(costs, "activation_bytes", stage)
        if backward in actions:
            hold("activations", size, made, Moment(backward, "end"))
        else:
            left = bytes_of(costs, "after_input_bytes", stage)
            hold("activations", size - left, made, Moment(inputs, "end"))
            hold("activations", left, made, Moment(weights, "end"))
    return tuple(holding for holding in holdings if holding.bytes)
