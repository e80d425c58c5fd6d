"""What each rank holds over time: real bytes where they were recorded, micro-batches always.

Holdings begin and end at the edges of tasks, so one record gives a curve on every axis.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from math import inf
from typing import Literal, get_args

from pipeviz.trace.axes import Task
from pipeviz.trace.run import Holding, HoldingKind, Moment, Run
from pipeviz.trace.versions import versions_kept

_PRECEDENCE: tuple[HoldingKind, ...] = get_args(HoldingKind)
# The kinds that a curve in bytes is split into; parameters stand beside it.
KINDS = _PRECEDENCE[1:]

# From when, until when, and what.
_Stay = tuple[float, float, Holding]


@dataclass(frozen=True)
class Curve:
    """One rank's memory, in steps: `totals[k]` holds from `times[k]` until the next time.

    `times` begins at 0, and the last step lasts to the end of the run. `levels` splits `totals` by
    kind: those of `KINDS` in bytes, or just "in_flight". `parameters` is in bytes, and in neither;
    it counts every copy and version of the weights that the rank keeps.
    `held_at_peak` has one holding per storage, largest first; micro-batches have none.
    """

    rank: int
    unit: Literal["bytes", "micro-batches"]
    times: tuple[float, ...]
    totals: tuple[int, ...]
    levels: dict[str, tuple[int, ...]]
    parameters: int = 0
    held_at_peak: tuple[Holding, ...] = ()

    @property
    def peak(self) -> int:
        """The most that is held at once."""
        return max(self.totals)

    @property
    def peak_time(self) -> float:
        """When the peak is first reached."""
        return self.times[self.totals.index(self.peak)]

    def at(self, time: float) -> int:
        """What is held at a time."""
        return self.totals[max(bisect_right(self.times, time) - 1, 0)]


def memory_curves(run: Run, tasks: Sequence[Task]) -> tuple[Curve, ...]:
    """A curve per rank on the axis of `tasks`: bytes if the run has them, else micro-batches."""
    return byte_curves(run, tasks) if run.holdings else in_flight_curves(run, tasks)


def in_flight_curves(run: Run, tasks: Sequence[Task]) -> tuple[Curve, ...]:
    """Per rank, the micro-batches between the start of their F and the end of their B or W."""
    ends = {
        (task.action.stage, task.action.microbatch): task.end
        for task in tasks
        if task.action.rule.frees_memory
    }
    # Without a backward task, a forward is either still waiting for one, or never kept anything
    # (a frozen stage, or no_grad).
    unfinished = run.failure or run.truncated or (not ends and run.graph.nodes)
    changes: list[dict[float, int]] = [defaultdict(int, {0: 0}) for _ in range(run.ranks)]
    for action, rank, start, end, _ in tasks:
        if action.rule.takes_memory:
            until = ends.get((action.stage, action.microbatch), inf if unfinished else end)
            changes[rank][start] += 1
            changes[rank][until] -= 1

    def curve(rank: int) -> Curve:
        times = tuple(sorted(changes[rank].keys() - {inf}))
        totals = tuple(accumulate(changes[rank][time] for time in times))
        return Curve(rank, "micro-batches", times, totals, {"in_flight": totals})

    return tuple(map(curve, range(run.ranks)))


def byte_curves(run: Run, tasks: Sequence[Task]) -> tuple[Curve, ...]:
    """Per rank, the bytes that it holds, each storage counted once."""
    stays: list[list[_Stay]] = [[] for _ in range(run.ranks)]
    for stay in holding_spans(run, tasks):
        stage, microbatch = stay[2].stage, stay[2].microbatch
        ranks = run.stages[stage].ranks if microbatch is None else [run.rank_of(stage, microbatch)]
        for rank in ranks:
            stays[rank].append(stay)
    versions = versions_kept(run, tasks)
    return tuple(_byte_curve(rank, own, versions[rank]) for rank, own in enumerate(stays))


def holding_spans(run: Run, tasks: Sequence[Task]) -> Iterator[_Stay]:
    """Each holding with its times on the axis of `tasks`; `inf` if it outlived the run."""
    first = {task.action: task for task in reversed(tasks)}
    last = {task.action: task for task in tasks}

    def time(moment: Moment, task: Task | None) -> float:
        return inf if task is None else task.start if moment.edge == "start" else task.end

    for holding in run.holdings:
        since, until = holding.since, holding.until
        start = time(since, first.get(since.action)) if since else 0
        end = time(until, last.get(until.action)) if until else inf
        if start < end:
            yield start, end, holding


def _byte_curve(rank: int, stays: list[_Stay], versions: dict[int, int]) -> Curve:
    weights = (held for _, _, held in stays if held.kind == "parameters")
    parameters = {held.storage: held.bytes * versions[held.stage] for held in weights}
    stays = [stay for stay in stays if stay[2].storage not in parameters]
    size: dict[int, int] = defaultdict(int)
    changes: list[tuple[float, int, int, int]] = []
    for start, end, held in stays:
        size[held.storage] = max(size[held.storage], held.bytes)
        changes.append((start, held.storage, KINDS.index(held.kind), +1))
        if end < inf:
            changes.append((end, held.storage, KINDS.index(held.kind), -1))

    # Per storage, how many holdings of each kind it has. It counts under the first that has any.
    reasons: dict[int, list[int]] = defaultdict(lambda: [0] * len(KINDS))
    level = [0] * len(KINDS)

    def count(storage: int, sign: int) -> None:
        kind = next((kind for kind, holders in enumerate(reasons[storage]) if holders), None)
        if kind is not None:
            level[kind] += sign * size[storage]

    steps: dict[float, tuple[int, ...]] = {0: tuple(level)}
    for time, at_once in groupby(sorted(changes), key=lambda change: change[0]):
        for _, storage, kind, change in at_once:
            count(storage, -1)
            reasons[storage][kind] += change
            count(storage, +1)
        steps[time] = tuple(level)

    peak_time = max(steps, key=lambda time: sum(steps[time]))
    return Curve(
        rank,
        "bytes",
        times=tuple(steps),
        totals=tuple(map(sum, steps.values())),
        levels=dict(zip(KINDS, zip(*steps.values(), strict=True), strict=True)),
        parameters=sum(parameters.values()),
        held_at_peak=_once_each(held for start, end, held in stays if start <= peak_time < end),
    )


def _once_each(holdings: Iterable[Holding]) -> tuple[Holding, ...]:
    by_storage: dict[int, Holding] = {}
    for held in sorted(holdings, key=lambda held: _PRECEDENCE.index(held.kind)):
        by_storage.setdefault(held.storage, held)
    return tuple(sorted(by_storage.values(), key=lambda held: -held.bytes))
