"""Lessons 08 to 10: the learner's schedules and balances, run on real tensors."""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, takewhile
from typing import Any

import torch
from torch import nn
from torch.nn.functional import mse_loss

import pipeviz as pv
from pipeviz.schedules.splitting import best_split
from pipeviz.workshop.checks.running import record_schedule, stage_times, with_commas
from pipeviz.workshop.checks.verdict import (
    Mistake,
    StillOpen,
    Verdict,
    describe_error,
    exercise,
    returned,
    whole_number,
)

Row = Callable[[int, int, int], Any]


@exercise(
    "The last rank needs no warm-up: its first backward can follow its first forward. Each rank "
    "before it has time for one forward more. No rank can do more than there are micro-batches."
)
def warm_up(row: Row) -> Verdict:
    """`row(rank, ranks, microbatches)` must be as fast as GPipe, holding ranks − rank at most."""
    if all(str(list(returned(row(rank, 4, 8)))[1]) == f"{rank}B0" for rank in range(4)):
        raise StillOpen("No rank has a warm-up yet. Write it, and run the cell again.")
    traces: list[pv.Trace] = []
    for ranks, microbatches in [(4, 8), (3, 5), (4, 2)]:
        size = f"With {ranks} ranks and {microbatches} micro-batches"
        try:
            schedule = pv.Schedule([row(rank, ranks, microbatches) for rank in range(ranks)])
        except Exception as error:
            why = ""
            if isinstance(error, IndexError) and microbatches < ranks:
                why = "A warm-up cannot have more forwards than there are micro-batches. "
            elif "deadlock" in str(error):
                why = "A rank warms up for longer than the one that feeds it. "
            raise Mistake(f"{why}{size}, your schedule {describe_error(error)}") from None
        _expect_size(schedule, ranks, ranks, microbatches)
        clocks = 3 * (microbatches + ranks - 1)
        peaks = [min(ranks - rank, microbatches) for rank in range(ranks)]
        why = _warm_up_fault(schedule, peaks)
        if why and traces:
            why = f"It works at the first size, but must follow from `ranks` and `rank`. {why}"
        traces.append(_run_within(schedule, clocks, peaks, size, why))
    return _passed(traces[0])


def _warm_up_fault(schedule: pv.Schedule, peaks: Sequence[int]) -> str:
    for rank, (row, peak) in enumerate(zip(schedule.rows, peaks, strict=True)):
        forwards = len(list(takewhile(lambda action: action.rule.phase == "forward", row)))
        if forwards < peak:
            return f"Rank {rank}'s warm-up is too short: it waits idle for its first gradient."
        if forwards == peak + 1:
            return (
                f"Rank {rank}'s warm-up is too long: the loop below it begins with a forward too."
            )
        if forwards > peak:
            return f"Rank {rank}'s warm-up is too long: it goes on when a backward could start."
    return ""


@exercise(
    "Keep the order of the Fs and Is, and a list of the Ws that are owed. Each W owed keeps a "
    "micro-batch in flight. How many can each rank owe, given what it holds under 1F1B?"
)
def filled_bubble(rows: Any) -> Verdict:
    """A schedule, or its rows, must do 4 stages × 8 micro-batches in 27 clocks, holding 4."""
    if not isinstance(rows, pv.Schedule):
        try:
            rows = pv.Schedule([returned(row) for row in rows])
        except ValueError as error:
            lost = re.search(r"missing \d+W", str(error))
            why = " The Ws that are still owed at the end must run too." if lost else ""
            raise Mistake(f"That is no schedule yet: {error}.{why}") from None
    _expect_size(rows, stages=4, ranks=4, microbatches=8)
    return _passed(_run_within(rows, 27, [4] * 4, "On real tensors", _delay_fault(rows)))


def _delay_fault(schedule: pv.Schedule) -> str:
    """What is wrong with how far the ranks put off their Ws, if the schedule fails."""
    steps = [[{"I": 1, "W": -1}.get(action.kind, 0) for action in row] for row in schedule.rows]
    owed = [max(accumulate(row)) - 1 for row in steps]
    if max(owed) < 0:
        return "No B is split into I and W."
    if max(owed) == 0:
        return "Each W still follows its I at once, so none is put off."
    if min(owed) == schedule.microbatches - 1:
        return "All the Ws come last, so they fill no bubble, and no micro-batch is freed early."
    if len(set(owed)) == 1:
        return "Every rank puts off equally many Ws, but they do not have equal room for that."
    if owed[0] > owed[-1]:
        return "The early ranks put off the most Ws, but they have the least room for that."
    return f"Your ranks put off up to {with_commas(owed)} Ws."


@exercise(
    "`schedule.rank_of_stage` tells where each stage is. A loop ends on the last rank; a V comes "
    "back to the first. The table above has the peaks."
)
def two_stages_per_rank(schedule: Any) -> Verdict:
    """A schedule, or its name, must do 8 stages in 51 clocks, holding 8, and end where it began."""
    if isinstance(schedule, str):
        schedule = pv.Schedule.named(schedule, ranks=4, microbatches=8)
    elif not isinstance(schedule, pv.Schedule):
        schedule = pv.Schedule(schedule)
    if schedule.stages == schedule.ranks:
        raise Mistake(
            "That schedule cuts the model into one stage for each rank, and the exercise into two."
        )
    _expect_size(schedule, stages=8, ranks=4, microbatches=8)
    first, *_, last = schedule.rank_of_stage
    if first != last:
        raise Mistake(
            f"The first stage is on rank {first} and the last on rank {last}, so the two would "
            "have to exchange the gradient of the weight that they share.",
            pv.plot_timeline(pv.simulate(schedule)),
        )
    return _passed(_run_within(schedule, 51, [8] * 4, "On real tensors"))


def _expect_size(schedule: pv.Schedule, stages: int, ranks: int, microbatches: int) -> None:
    if (schedule.stages, schedule.ranks, schedule.microbatches) != (stages, ranks, microbatches):
        raise Mistake(
            f"The exercise has {stages} stages on {ranks} ranks and {microbatches} micro-batches; "
            f"your schedule has {schedule.stages} on {schedule.ranks} and {schedule.microbatches}."
        )


def _run_within(
    schedule: pv.Schedule, clocks: int, peaks: Sequence[int], case: str, why: str = ""
) -> pv.Trace:
    trace = record_schedule(schedule)
    summary = trace.summary()
    if summary.makespan > clocks:
        raise Mistake(
            f"{case}, it takes {summary.makespan:g} clocks, and {clocks} are possible. {why}",
            pv.plot_timeline(trace),
        )
    if any(held > peak for held, peak in zip(summary.peak_in_flight, peaks, strict=True)):
        raise Mistake(
            f"{case}, it is fast enough, but the ranks hold up to "
            f"{with_commas(summary.peak_in_flight)} micro-batches in flight, and "
            f"{with_commas(peaks)} will do. {why}",
            pv.plot_timeline(trace),
        )
    return trace


def _passed(trace: pv.Trace) -> Verdict:
    summary = trace.summary()
    return Verdict(
        "right",
        f"{summary.makespan:g} clocks on real tensors, with at most "
        f"{with_commas(summary.peak_in_flight)} micro-batches in flight.",
        pv.plot_timeline(trace),
    )


@exercise(
    "The slowest stage sets the pace. Divide the total time by 4, and cut so that no stage gets "
    "much more than that."
)
def balance(model: nn.Sequential, layers_per_stage: Iterable[int]) -> Verdict:
    """On 4 stages under 1F1B, this balance of `Slow` layers must be within 5 % of the best."""
    given = list(layers_per_stage) if isinstance(layers_per_stage, Iterable) else []
    counts = [whole_number(count, least=1) for count in given] if len(given) == 4 else []
    if sum(counts) != len(model):
        raise Mistake(
            f"Give a list of how many layers each of the 4 stages gets, which adds up to "
            f"{len(model)}: not where to cut, and not milliseconds."
        )
    pipe = pv.GPipe(model, counts, devices="cpu", chunks=8, checkpoint="never")
    with pv.record() as trace:
        pipe.step(torch.ones(8, 1), torch.ones(8, 1), mse_loss, "1f1b")
    # The verdict goes by the layers' own delays, so that a busy machine cannot change it.
    delays: list[Any] = [layer.milliseconds for layer in model]
    excess = _step_time(delays, pipe.balance) / _step_time(delays, best_split(delays, 4)) - 1
    standing = f"{excess:.1%} longer than" if excess > 0 else "as short as"
    times, picture = stage_times(delays, pipe.balance), pv.plot_timeline(trace, "measured")
    outcome = (
        f"Your stages take {with_commas(times)} ms forward, which makes a step {standing} with "
        "the best split."
    )
    if excess > 0.05:
        slowest = f"Stage {times.index(max(times))} has too much, and the others wait for it."
        raise Mistake(f"{outcome} {slowest} This is how it really ran:", picture)
    return Verdict("right", f"{outcome} This is how it really ran:", picture)


def _step_time(delays: Sequence[float], layers_per_stage: Sequence[int]) -> float:
    times = stage_times(delays, layers_per_stage)
    costs = pv.Costs(forward=times, backward_input=times, backward_weight=times)
    return pv.simulate(pv.Schedule.named("1f1b", 4, 8), costs).summary().makespan
