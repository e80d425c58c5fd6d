"""Versions of the weights: how many a rank must keep, and how stale a gradient is."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import accumulate
from math import inf

from pipeviz.trace.axes import Task
from pipeviz.trace.run import Run


def version_of(task: Task) -> int | None:
    """The version that a task uses, or that an update makes. None in a run without updates."""
    return task.event.details.get("version")


def versions_kept(run: Run, tasks: Sequence[Task]) -> list[dict[int, int]]:
    """By rank, and for each stage on it, the most versions of its weights that it holds at once.

    A version lives from the update that makes it until the next one, or until its last use.
    """
    made: dict[tuple[int, int], dict[int, float]] = defaultdict(lambda: {0: 0})
    last_use: dict[tuple[int, int, int], float] = {}
    for task in tasks:
        if (version := version_of(task)) is None:
            continue
        if task.action.rule.changes_weights:
            made[task.rank, task.action.stage][version] = task.end
        else:
            last_use[task.rank, task.action.stage, version] = task.end

    def most(rank: int, stage: int) -> int:
        changes: dict[float, int] = defaultdict(int)
        for version, since in made[rank, stage].items():
            replaced = made[rank, stage].get(version + 1, inf)
            changes[since] += 1
            changes[max(replaced, last_use.get((rank, stage, version), 0))] -= 1
        return max(accumulate(changes[time] for time in sorted(changes)))

    kept: list[dict[int, int]] = [{} for _ in range(run.ranks)]
    for number, stage in enumerate(run.stages):
        for rank in stage.ranks:
            kept[rank][number] = most(rank, number)
    return kept


def newest_versions(tasks: Sequence[Task]) -> list[int]:
    """For each task, the newest version that its stage had on its rank when it began."""
    newest: Counter[tuple[int, int]] = Counter()
    found = []
    for task in tasks:
        found.append(newest[task.rank, task.action.stage])
        if task.action.rule.changes_weights:
            newest[task.rank, task.action.stage] = version_of(task) or found[-1] + 1
    return found
