"""Several training steps in a row: where the updates go, and which weights each task uses.

    flush, local    F0 F1 B0 B1 U  F2 F3 B2 B3 U       the pipeline drains after each step
    stash           F0 F1 B0 U F2 B1 U F3 B2 U B3 U    it never drains (PipeDream)
    2bw             F0 F1 B0 F2 B1 U F3 B2 B3 U        the same, with one update per step

Micro-batches are numbered on through the steps. The first weights are version 0.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress

from pipeviz.schedules import orders
from pipeviz.schedules.actions import Action, Pair, Rows
from pipeviz.schedules.checks import check_size
from pipeviz.schedules.named import RECIPES
from pipeviz.schedules.schedule import Schedule

UPDATE_RULES = ("flush", "local", "stash", "2bw")


def check_update_rule(update: str) -> None:
    """Raise a ValueError that lists the rules there are, unless `update` is one."""
    if update not in UPDATE_RULES:
        raise ValueError(f"update must be 'flush', 'local', 'stash' or '2bw', not {update!r:.40}")


def with_updates(schedule: Schedule, steps: int, update: str) -> tuple[Rows, Sequence[Pair]]:
    """The rows and the pairs of `steps` steps, with a U wherever a stage updates its weights."""
    check_size(steps * sum(map(len, schedule.rows)))
    size = schedule.microbatches
    if update in ("flush", "local"):
        ended = [(*row, *_updates_after(row)) for row in schedule.rows]
        return _repeated(ended, schedule.pairs, size, steps)
    if schedule.replicas > 1:
        raise ValueError(
            f"update={update!r} keeps versions of one copy of each stage, but this schedule has "
            f"{schedule.replicas} copies, which must update together: use 'flush' or 'local'"
        )
    longer = _without_draining(schedule, steps)
    rows, pairs = (
        (longer.rows, longer.pairs)
        if longer
        else _repeated(schedule.rows, schedule.pairs, size, steps)
    )
    every = 1 if update == "stash" else size
    return [list(_updating(row, every)) for row in rows], pairs


def weight_versions(rows: Rows, update: str, microbatches: int) -> dict[Action, int]:
    """The version that each task uses, or that an update makes. A step has `microbatches`."""
    versions: dict[Action, int] = {}
    for row in rows:
        newest: Counter[int] = Counter()
        for action in row:
            stage, _, microbatch = action
            if action.rule.changes_weights:
                newest[stage] += 1
                versions[action] = newest[stage]
            elif not action.rule.takes_memory:  # a backward uses the weights that its forward did
                versions[action] = versions[Action(stage, "F", microbatch)]
            elif update != "2bw":
                versions[action] = newest[stage]
            else:
                versions[action] = max(microbatch // microbatches - 1, 0)
                if versions[action] > newest[stage]:
                    raise ValueError(
                        f"update='2bw' needs more micro-batches in a step than {microbatches}: "
                        f"{action} would start before its version {versions[action]} of the "
                        "weights is made. Give a step as many as a stage holds in flight"
                    )
    return versions


def _updates_after(row: Sequence[Action]) -> list[Action]:
    last = {action.stage: action.microbatch for action in sorted(row) if action.rule.takes_memory}
    return [Action(stage, "U", microbatch) for stage, microbatch in last.items()]


def _repeated(
    rows: Rows, pairs: Sequence[Pair], microbatches: int, steps: int
) -> tuple[Rows, list[Pair]]:
    def later(action: Action, step: int) -> Action:
        return Action(action.stage, action.kind, action.microbatch + step * microbatches)

    return (
        [[later(action, step) for step in range(steps) for action in row] for row in rows],
        [(later(one, step), later(other, step)) for step in range(steps) for one, other in pairs],
    )


def _without_draining(schedule: Schedule, steps: int) -> Schedule | None:
    """The same named schedule, kept in its steady state through all the steps; None if it has none.

    It is known by its rows, so that one that was typed or read from a file behaves the same.
    """
    ranks, size, held = schedule.ranks, schedule.microbatches, schedule.stages // schedule.ranks
    steady = [name for name, recipe in RECIPES.items() if recipe.write_row is not orders.gpipe]
    for name in sorted(steady, key=lambda name: name != schedule.name):
        with suppress(ValueError):  # it does not come in this size
            if Schedule.named(name, ranks, size, held) == schedule:
                return Schedule.named(name, ranks, steps * size, held)
    return None


def _updating(row: Sequence[Action], every: int) -> Iterator[Action]:
    """The row, with an update whenever a stage has the gradients of `every` micro-batches."""
    done: Counter[tuple[int, int]] = Counter()
    for action in row:
        yield action
        if action.rule.frees_memory:
            stage, group = action.stage, action.microbatch // every
            done[stage, group] += 1
            if done[stage, group] == every:
                yield Action(stage, "U", (group + 1) * every - 1)
