"""Rows that get stuck: who waits for whom, in words and as a cycle."""

from collections.abc import Callable, Sequence

from pipeviz.schedules.actions import Action, Pair, Rows, prerequisites
from pipeviz.schedules.timing import Waits


class DeadlockError(ValueError):
    """Rows that cannot run to their end. `pv.plot_timeline(error)` draws how far they get."""

    rows: Rows = ()
    pairs: Sequence[Pair] = ()
    name: str = "custom"


def blocked_by(left: Rows, also: Waits) -> dict[Action, list[Action]]:
    """For the first action that each rank has `left`, those that it needs and that never ran."""
    stuck = {action for row in left for action in row}
    return {
        row[0]: prerequisites(row[0], stuck) + [a for a in also.get(row[0], ()) if a in stuck]
        for row in left
        if row
    }


def find_cycle(left: Rows, also: Waits) -> list[tuple[Action, Action]]:
    """Ranks that wait for each other in a circle: each one's next action, and what that needs.

    Other ranks may be stuck too, but only because these are.
    """
    blocked = blocked_by(left, also)
    first_in_row = {action: row[0] for row in left for action in row}
    path: dict[Action, Action] = {}
    action = next(iter(blocked), None)
    while action is not None and blocked[action] and action not in path:
        path[action] = blocked[action][0]
        action = first_in_row[path[action]]
    return list(path.items())[list(path).index(action) :] if action in path else []


def describe_waits(left: Rows, also: Waits, where: Callable[[Action], str]) -> list[str]:
    """One phrase for each rank that is stuck. Those in the cycle, the cause, come first."""
    rank_of = {action: rank for rank, row in enumerate(left) for action in row}

    def why_it_never_comes(need: Action, waiting: Action) -> str:
        owner = rank_of[need]
        if owner == rank_of[waiting]:
            return f"{need}, which comes later in the same row"
        if left[owner][0] == need:
            return f"{need}, which is stuck too"
        return f"{need}, which comes after {left[owner][0]} on rank {owner}"

    cycle = dict(find_cycle(left, also))
    blocked = sorted(blocked_by(left, also).items(), key=lambda item: item[0] not in cycle)
    return [
        f"{action} ({where(action)}) waits for "
        + " and for ".join(why_it_never_comes(need, action) for need in needs)
        for action, needs in blocked
    ]
