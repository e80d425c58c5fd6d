"""What memory buys: the search's result under a range of caps, beside the named schedules.

The *knee* is the cap from which more memory no longer lowers the lower bound.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import accumulate
from math import ceil, gcd, inf
from typing import NamedTuple

from pipeviz.schedules.named import schedule_title
from pipeviz.searching import search_once
from pipeviz.searching.setting import Setting
from pipeviz.searching.solution import is_less
from pipeviz.trace.run import Run
from pipeviz.trace.simulation import simulate
from pipeviz.trace.wording import describe_axis

_SEARCHES = 12  # before the knee; a few more follow it, and one at each named schedule's peak
_BEYOND_KNEE = 6
_BOUNDS = 150


class Searched(NamedTuple):
    """The fastest that was found within a cap, and a time before which none can end."""

    cap: int
    makespan: float
    lower_bound: float


class Named(NamedTuple):
    """A named schedule, with the most that any of its ranks holds."""

    title: str
    peak: int
    makespan: float


class Frontier(NamedTuple):
    """The points, and the part of the plane that is worth a look."""

    searched: list[Searched]
    named: list[Named]
    bounds: list[tuple[int, float]]  # the lower bound, at more caps than were searched
    work: float  # of the busiest rank
    floor: float  # the lower bound with no cap
    slowest: float  # tight caps are many times slower than this, and would flatten all the rest
    widest: int  # only a schedule that keeps all its micro-batches holds more than this
    assumptions: str


def find_frontier(setting: Setting, effort: float, report: Callable[[float], None]) -> Frontier:
    """Search under the caps at which the makespan changes most."""
    problem = setting.uncapped
    runs = [simulate(schedule, setting.costs).run for schedule, _ in setting.named]
    named = [
        Named(schedule_title(run.schedule), max(map(problem.peak, rows)), _makespan(run))
        for run, (_, rows) in zip(runs, setting.named, strict=True)
    ]
    work = max(sum(map(problem.time.__getitem__, row)) for row in setting.named[0][1])
    floor = setting.lower_bound(None)
    slowest = max(point.makespan for point in named)
    slowest += max(0.6 * (slowest - work), 0.04 * slowest)

    # The bounds say where to look.
    unit = gcd(*(lane.memory for lane in problem.lanes))
    possible = range(max(setting.least_caps), max(problem.caps) + 1, unit)

    def first_within(time: float) -> int:
        return bisect_left(
            possible, True, key=lambda cap: not is_less(time, setting.lower_bound(cap))
        )

    low, knee = first_within(slowest), first_within(floor)
    near = [point.peak for point in named if point.peak <= 2.2 * possible[knee]]
    widest = max([min(ceil(1.25 * possible[knee] / unit) * unit, possible[-1]), *near])
    stride = max(1, ceil((knee - low) / _SEARCHES))
    caps = {*possible[max(low - stride, 0) : knee : stride], possible[knee], widest}
    caps |= {*possible[knee : knee + 3 * stride : stride], *(point.peak for point in named)}
    # The search may need much more memory than the bound does to reach its best.
    beyond = range(possible[knee], widest, unit)
    caps |= {*beyond[:: max(stride, ceil(len(beyond) / _BEYOND_KNEE))]}
    caps = {cap for cap in caps if cap <= widest or any(point.peak == cap for point in named)}
    searched = _search_each(setting, sorted(caps), floor, effort, report)
    finer = possible[max(low - stride, 0) : knee : max(1, ceil((knee - low + stride) / _BOUNDS))]
    # The run with the most kinds of task names all the costs.
    richest = max(runs, key=lambda run: len({event.kind for event in run.events}))
    assumptions = describe_axis(richest, "clock").assumptions
    return Frontier(
        searched,
        named,
        _bounds(setting, finer, searched),
        work,
        floor,
        slowest,
        widest,
        assumptions,
    )


def _makespan(run: Run) -> float:
    return max(event.end for event in run.events)


def _bounds(
    setting: Setting, caps: Sequence[int], searched: Sequence[Searched]
) -> list[tuple[int, float]]:
    """The bounds at these caps and at the searched ones. A bound holds for lower caps too."""
    bounds = {cap: setting.lower_bound(cap) for cap in caps}
    bounds |= {point.cap: point.lower_bound for point in searched}
    falling = sorted(bounds, reverse=True)
    return sorted(zip(falling, accumulate(map(bounds.__getitem__, falling), max), strict=True))


def _search_each(
    setting: Setting,
    caps: Sequence[int],
    floor: float,
    effort: float,
    report: Callable[[float], None],
) -> list[Searched]:
    points: list[Searched] = []
    fastest = inf  # what fits one cap fits all larger ones

    def report_one(share: float) -> None:
        report((len(points) + share) / len(caps))

    for cap in caps:
        bound = floor
        if is_less(floor, fastest):
            found = search_once(setting, cap, effort, report_one)
            fastest, bound = min(fastest, found.makespan), found.lower_bound
        points.append(Searched(cap, fastest, bound if is_less(bound, fastest) else fastest))
    return points
