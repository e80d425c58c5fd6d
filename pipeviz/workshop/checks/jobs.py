"""Lesson 15: choose among a plan's options, and mend a slow job."""

from collections.abc import Sequence
from typing import Any

import pipeviz as pv
from pipeviz.planning.result import Plan
from pipeviz.schedules.actions import CHECKPOINT_MODES
from pipeviz.schedules.named import known_name
from pipeviz.schedules.schedule import schedule_for
from pipeviz.trace.wording import format_bytes, format_time
from pipeviz.workshop.checks.running import stage_times
from pipeviz.workshop.checks.verdict import Mistake, Verdict, exercise, whole_number

SMALLER_DEVICE = 24 * 2**30
RANKS, ROWS, MOST_MICROBATCHES, SPEED_UP = 4, 16, 8, 2.25


@exercise("Go through `plan.options`, fastest first. `max(option.peak_bytes)` is the fullest rank.")
def smaller_devices(plan: Plan, choice: Any) -> Verdict:
    """Is this the fastest of the plan's options that fits a smaller device?"""
    is_pair = isinstance(choice, tuple | list) and len(choice) == 2
    if hasattr(choice, "checkpoint"):
        choice = choice.schedule, choice.checkpoint
    elif not is_pair or choice[1] not in CHECKPOINT_MODES:
        raise Mistake('Give a schedule and then a checkpoint mode, such as `("gpipe", "always")`.')
    wanted = known_name(choice[0]), choice[1]
    chosen = next((it for it in plan.options if (it.schedule, it.checkpoint) == wanted), None)
    if chosen is None:
        raise Mistake(f"`{choice[0]}` is not among the plan's options.")
    peak, time = max(chosen.peak_bytes), format_time(chosen.seconds, "seconds")
    if peak > SMALLER_DEVICE:
        raise Mistake(
            f"Rank {chosen.peak_bytes.index(peak)} needs {format_bytes(peak)}. Every rank must "
            "fit, with its weights, gradients and optimizer state too."
        )
    fastest = min(it.seconds for it in plan.options if max(it.peak_bytes) <= SMALLER_DEVICE)
    if chosen.seconds > 1.001 * fastest:
        raise Mistake(
            f"It fits, and takes {time}, but a faster one fits too. The picture shows one mode for "
            "each schedule; `plan.options` has them all."
        )
    return Verdict("right", f"{time} a step, in {format_bytes(peak)}.")


@exercise(
    "Make the change that the diagnosis puts first, record the job again, and diagnose it again. "
    "One change is not enough."
)
def mended_job(model: Sequence[Any], balance: Any, chunks: Any, schedule: Any) -> Verdict:
    """Is the job fast enough now? It goes by the layers' delays, not by a clock."""
    chunks = whole_number(chunks, 1)
    if chunks > MOST_MICROBATCHES or ROWS % chunks:
        raise Mistake(f"Use at most {MOST_MICROBATCHES} equal micro-batches of the {ROWS} rows.")
    if not isinstance(balance, list | tuple):
        raise Mistake("`balance` is a list: the number of layers in each stage.")
    balance = [whole_number(count, 1) for count in balance]
    if sum(balance) != len(model):
        raise Mistake(f"`balance` has {sum(balance)} layers, but the model has {len(model)}.")
    after = _simulated(model, balance, chunks, schedule)
    if after.run.ranks != RANKS:
        raise Mistake(f"That takes {after.run.ranks} ranks, and you have {RANKS}.")
    before = _simulated(model, [len(model) // RANKS] * RANKS, 2, "gpipe")
    speed_up = before.summary().makespan / after.summary().makespan
    picture = pv.plot_timeline(after)
    if speed_up < SPEED_UP:
        diagnosis = after.diagnose()
        left = "the schedule’s own bubble"
        if diagnosis.cause == "uneven_stages":
            left = f"waiting for stage {diagnosis.slowest_stage}"
        raise Mistake(
            f"It is {speed_up:.2f} times as fast. Most of the idle time that is left is {left}.",
            picture,
        )
    return Verdict("right", f"It is {speed_up:.1f} times as fast, on the same devices.", picture)


def _simulated(model: Sequence[Any], balance: list[int], chunks: int, schedule: Any) -> pv.Trace:
    delays = [layer.milliseconds / 1000 * ROWS / chunks for layer in model]
    times = stage_times(delays, balance)
    costs = pv.Costs(times, times, times, unit="seconds")
    return pv.simulate(schedule_for(schedule, len(balance), chunks), costs)
