"""Lessons 00 to 02: who waits for whom, for how long, and who runs when."""

import re
from collections.abc import Callable
from itertools import islice, product
from typing import Any

import pipeviz as pv
from pipeviz.schedules.spelling import parse_action
from pipeviz.trace.wording import counted
from pipeviz.views.display import still
from pipeviz.views.drawing.picture import Picture
from pipeviz.workshop.checks.running import record_schedule
from pipeviz.workshop.checks.verdict import (
    Mistake,
    Verdict,
    exercise,
    returned,
    whole_number,
)

_MOST_MICROBATCHES = 200
# Where the usual mistakes with the formula lead.
_KNOWN_MISTAKES = {
    28: "“At most” allows exactly 10%.",
    30: "Did you divide the idle time by the work? Divide by the total, idle time included.",
    **dict.fromkeys([36, 37, 40], "Did you count p turns of waiting? A stage waits for p − 1."),
}


@exercise(
    "In the explorer, click the long gap in the top row and read the panel beside the graph. "
    "Or look for the task that ends just as the gap does."
)
def bubble_cause(trace: pv.Trace, task: str) -> Verdict:
    """`task`, such as "2F1", must be what rank 0's longest bubble waited for."""
    gaps = [gap for gap in trace.summary().gaps if gap.rank == 0]
    gap = max(gaps, key=lambda gap: gap.end - gap.start)
    assert gap.next and gap.waited_for
    # The explorer spells 2F1 as "F1 on stage 2".
    name = re.sub(r"(\w+)ONSTAGE(\d+)", r"\2\1", str(task).upper().replace(" ", ""))
    try:
        action = parse_action(name)
        (named,) = (each for each in trace.tasks() if each.action == action)
    except ValueError:
        raise Mistake(
            f"This run has no task `{task}`. Give the stage, F or B, and the micro-batch, in "
            'quotes: `"2F1"` is the box F1 in the row of stage 2.'
        ) from None
    if named == gap.waited_for:
        return Verdict(
            "right",
            f"{gap.next.action} needs the gradient that {action} makes, and that is ready only at "
            f"clock {gap.end:g}.",
        )
    if named == gap.next:
        fault = f"{action} is the task that does the waiting. Which task makes what it needs?"
    elif named.rank == gap.rank:
        fault = f"{action} is on the stage that waits. What it waits for comes from another stage."
    elif named.end == gap.end:
        fault = f"{action} does end then, but {gap.next.action} needs nothing from it."
    else:
        fault = f"{action} ends at clock {named.end:g}, but the bubble ends at clock {gap.end:g}."
        if action.microbatch != gap.next.action.microbatch:
            fault += f" And {gap.next.action} is the work of another micro-batch."
        else:
            fault += " It is the right micro-batch: follow it on, to the end of the bubble."
    raise Mistake(fault, pv.plot_timeline(trace))


@exercise(
    "With m micro-batches on p stages, the bubble fraction is (p − 1) ÷ (m + p − 1). "
    "Put in p = 4, and solve for at most 0.1."
)
def fewest_microbatches(microbatches: int) -> Verdict:
    """`microbatches` must be the fewest that leave 4 stages idle for at most 10 % of the time."""
    count = whole_number(microbatches, least=1)
    if count > _MOST_MICROBATCHES:
        raise Mistake(f"Far fewer than {count} will do.")
    trace = record_schedule(pv.Schedule.named("gpipe", 4, count))
    idle, picture = trace.summary().bubble_fraction, Picture(still(trace, "clock"))
    outcome = f"With {counted(count, 'micro-batch')} the stages are idle for {idle:.2%} of the time"
    if idle > 0.1:
        raise Mistake(f"{outcome}, which is more than 10%.", picture)
    with_fewer = pv.simulate(pv.Schedule.named("gpipe", 4, count - 1)).summary().bubble_fraction
    if with_fewer <= 0.1:
        why = _KNOWN_MISTAKES.get(count, "")
        raise Mistake(f"{outcome}. That is enough, but fewer are enough too. {why}", picture)
    return Verdict("right", f"{outcome}; with one fewer, for {with_fewer:.2%}.", picture)


@exercise(
    "At clock k, stage j works on micro-batch k − j, if there is such a micro-batch. The last "
    "clock is the one at which the last micro-batch meets the last stage."
)
def clock_cycles(function: Callable[[int, int], Any]) -> Verdict:
    """`function(microbatches, stages)` must give each clock's pairs, in any order within it."""
    sizes = sorted(product(range(1, 7), repeat=2), key=sum)
    # A small size with a full clock makes the clearest counterexample.
    for microbatches, stages in [(3, 2), *sizes]:
        clocks = islice(returned(function(microbatches, stages)), microbatches * stages + 2)
        got = [_pairs(clock) for clock in clocks]
        if fault := _first_fault(got, microbatches, stages):
            if not _first_fault(
                [[pair[::-1] for pair in each] for each in got], microbatches, stages
            ):
                fault = "Your pairs are (stage, micro-batch). Turn each of them round."
            schedule = pv.Schedule.named("gpipe", stages, microbatches)
            raise Mistake(
                f"`clock_cycles({microbatches}, {stages})` gives `{got}`.\n{fault}",
                pv.plot_timeline(pv.simulate(schedule), window=(0, microbatches + stages - 1)),
            )
    return Verdict(
        "right", f"At {len(sizes)} sizes, every task runs once, and as soon as its input is ready."
    )


def _pairs(clock: Any) -> list[tuple[int, int]]:
    try:
        return [(int(microbatch), int(stage)) for microbatch, stage in islice(clock, 100)]
    except (TypeError, ValueError):
        raise Mistake(
            f"A clock is a list of pairs, such as `[(1, 0), (0, 1)]`, not `{clock!r:.60}`. "
            "Give one such list for each clock: not single pairs, and no `return` inside the loop."
        ) from None


def _first_fault(clocks: list[list[tuple[int, int]]], microbatches: int, stages: int) -> str | None:
    """Play the clocks through, and say what first goes wrong."""
    to_do = set(product(range(microbatches), range(stages)))
    for time, clock in enumerate(clocks):
        ready = {(i, j) for i, j in to_do if not {(i - 1, j), (i, j - 1)} & to_do}
        for i, j in clock:
            task = f"At clock {time}, micro-batch {i} on stage {j}"
            if not (0 <= i < microbatches and 0 <= j < stages):
                return (
                    f"{task} does not exist: there are only micro-batches 0 to {microbatches - 1} "
                    f"and stages 0 to {stages - 1}. Not every stage has work at every clock."
                )
            if (i, j) not in to_do:
                return f"{task} runs a second time."
            if (i, j) not in ready:
                return f"{task} is too early: its input or its stage is not ready."
            to_do.remove((i, j))
        if left_waiting := ready & to_do:
            i, j = min(left_waiting)
            return f"At clock {time}, stage {j} is idle, though micro-batch {i} is ready for it."
        if not clock:
            return f"Clock {time} is empty: all the work was done before it."
    if to_do:
        i, j = min(to_do)
        return f"It stops too soon: micro-batch {i} never gets to stage {j}. Add more clocks."
    return None
