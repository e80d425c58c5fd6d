"""Sorts each lane's tasks into steps, where the spans may not say which step they are in.

The first rank has some micro-batch in flight for the whole of a step. So a step begins where that
rank takes a micro-batch after holding as few as it ever will again:

    F F F B F B B B | F F F B F B B B
    1 2 3 2 3 2 1 0 | 1 2 3 2 3 2 1 0
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate

from pipeviz.schedules.kinds import KINDS
from pipeviz.trace.profiles.lanes import Lane, TaskSpan

Step = dict[Lane, list[TaskSpan]]
StepOf = Callable[[Lane, int], int | None]  # of a lane's task, by its position


def whole_steps(lanes: Sequence[Lane], named: StepOf) -> dict[int, Step]:
    """The steps that every lane has in full, by number. `named` is what a span itself says."""
    ways = [named]
    if any(named(lane, 0) is None for lane in lanes):
        starts = {lane: _step_starts(lane.tasks) for lane in lanes}
        fewest = min(map(len, starts.values()))
        firsts = [lane for lane in lanes if len(starts[lane]) <= fewest + 1]
        ways = [way(lane, starts[lane]) for lane in firsts for way in (_by_clock, _by_counting)]
    best = max((_split_into_steps(lanes, way) for way in ways), key=_size)
    if not best:
        found = "; ".join(
            ", ".join(f"{n} {kind}" for kind, n in Counter(k for _, k in lane.tasks).items())
            for lane in lanes[:8]
        )
        raise ValueError(
            "no step has a forward and a backward for each micro-batch on every rank (the ranks "
            f"have {found}). Profile whole steps, and name in spans= only those that run once per "
            "micro-batch"
        )
    return best


def _in_flight(tasks: Sequence[TaskSpan]) -> list[int]:
    return list(accumulate(KINDS[kind].in_flight_change for _, kind in tasks))


def _step_starts(tasks: Sequence[TaskSpan]) -> list[int]:
    held = _in_flight(tasks)
    least_from = list(accumulate(reversed(held), min))[::-1]
    return [
        at + 1
        for at in range(len(tasks) - 1)
        if KINDS[tasks[at].kind].frees_memory and held[at] <= least_from[at]
    ]


def _by_clock(first: Lane, starts: list[int]) -> StepOf:
    """Other ranks may begin a little early by their own clocks, but they end later."""
    spans = [first.tasks[at].span for at in starts]
    times = [first.clock(span) - span.dur for span in spans]
    return lambda lane, at: bisect_right(times, lane.clock(lane.tasks[at].span) - 1e-3)


def _by_counting(first: Lane, starts: list[int]) -> StepOf:
    """For clocks that disagree: each rank has as many tasks in a step as the first."""
    return lambda lane, at: bisect_right(starts, at)


def _split_into_steps(lanes: Sequence[Lane], step_of: StepOf) -> dict[int, Step]:
    steps: dict[int, Step] = defaultdict(lambda: {lane: [] for lane in lanes})
    for lane in lanes:
        for at, task in enumerate(lane.tasks):
            steps[step_of(lane, at) or 0][lane].append(task)
    trains = any(KINDS[kind].frees_memory for lane in lanes for _, kind in lane.tasks)
    whole = {number: steps[number] for number in sorted(steps) if _is_whole(steps[number], trains)}
    # Where a profile ends in the middle of a step, each F B of that step looks like one of its own.
    least = min(2, max(map(_microbatches, whole.values()), default=0))
    return {number: step for number, step in whole.items() if _microbatches(step) >= least}


def _is_whole(step: Step, trains: bool) -> bool:
    if len(set(map(_forwards, step.values()))) > 1:
        return False
    counts = map(_in_flight, step.values())
    return all(held and (not trains or min(held) == held[-1] == 0) for held in counts)


def _microbatches(step: Step) -> int:
    return _forwards(next(iter(step.values())))


def _forwards(tasks: Sequence[TaskSpan]) -> int:
    return sum(task.is_forward for task in tasks)


def _size(steps: dict[int, Step]) -> tuple[int, int]:
    return sum(map(_microbatches, steps.values())), len(steps)
