"""What makes rows of actions a schedule. Every fault is found here, before anything runs."""

import operator
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

from pipeviz.schedules.actions import Action, Pair, Rows
from pipeviz.schedules.deadlock import DeadlockError, describe_waits
from pipeviz.schedules.kinds import KINDS, SCHEDULED_KINDS
from pipeviz.schedules.timing import time_actions, waits_of_pairs

MAX_ACTIONS = 1_000_000
MAX_STAGES = 4096

# Turns (rank, position in its row) into words: a file has its own rows and columns.
Locate = Callable[[int, int], str]

_HALVES = set(KINDS["B"].halves)
_MOST_LISTED = 8


def positive(what: str, value: Any) -> int:
    """Return `value` as an int, or raise if it is not a whole number of at least 1."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be a whole number, not {value!r}")
    if value < 1:
        raise ValueError(f"{what} must be at least 1, not {value}")
    return operator.index(value)


def check_size(actions: int, stages: int = 0) -> None:
    """Refuse a schedule that is too large, before it is built."""
    if actions > MAX_ACTIONS:
        raise ValueError(f"a schedule holds at most {MAX_ACTIONS:,} actions, not {actions:,}")
    if stages > MAX_STAGES:
        raise ValueError(f"a schedule holds at most {MAX_STAGES:,} stages, not {stages:,}")


def check_rows(rows: Rows, locate: Locate, replicas: int, pairs: Sequence[Pair]) -> None:
    """Raise a ValueError for a misplaced, doubled or missing action, or for a deadlock.

    A stage may lie on up to `replicas` ranks.
    """
    check_size(sum(map(len, rows)))
    if not any(rows):
        raise ValueError("a schedule needs one row of actions per rank, such as [['0F0', '0B0']]")
    places = _place_each_once(rows, locate, replicas)
    _check_complete(places, locate)
    check_size(len(places), stages=1 + max(places).stage)
    _check_no_deadlock(rows, pairs, lambda action: locate(*places[action]))


def ranks_by_stage(rows: Rows) -> dict[int, list[int]]:
    """The ranks that hold a copy of each stage."""
    ranks: dict[int, list[int]] = {}
    for rank, row in enumerate(rows):
        for stage in {action.stage for action in row}:
            ranks.setdefault(stage, []).append(rank)
    return ranks


def count_replicas(rows: Rows) -> int:
    """The most ranks that one stage lies on."""
    return max(map(len, ranks_by_stage(rows).values()))


def _place_each_once(rows: Rows, locate: Locate, replicas: int) -> dict[Action, tuple[int, int]]:
    places: dict[Action, tuple[int, int]] = {}
    copies: dict[int, dict[int, Action]] = {}  # by stage and rank, the first action there
    first_of_microbatch: dict[tuple[int, int], tuple[int, Action]] = {}
    for rank, row in enumerate(rows):
        if not row:
            raise ValueError(f"rank {rank} has no actions: remove its row, or give it a stage")
        for position, action in enumerate(row):
            stage, _, microbatch = action
            copies.setdefault(stage, {}).setdefault(rank, action)
            home, first = first_of_microbatch.setdefault((stage, microbatch), (rank, action))
            if action in places:
                fault = f"is doubled: it is already at {locate(*places[action])}"
            elif not action.rule.is_scheduled:
                fault = "is a recompute, which the checkpoint mode adds: rows hold F, B, I and W"
            elif len(copies[stage]) > replicas:
                fault = f"is misplaced: {_too_many_copies(stage, copies[stage], replicas)}"
            elif home != rank:
                fault = (
                    f"is misplaced: {first} is on rank {home}, and a micro-batch's backward needs "
                    "the activations that its forward left on that rank"
                )
            else:
                places[action] = (rank, position)
                continue
            raise ValueError(f"{action} ({locate(rank, position)}) {fault}")
    return places


def _too_many_copies(stage: int, first_on_rank: dict[int, Action], replicas: int) -> str:
    earlier = list(first_on_rank.items())[:replicas]
    where = _listed([f"on rank {rank}, where {first} is" for rank, first in earlier], ", and ")
    if replicas > 1:
        return f"replicas={replicas} allows a stage no more ranks, and stage {stage} is {where}"
    return (
        f"a stage lives on one rank, and stage {stage} is {where}. "
        "If you mean two copies of the model, pass replicas=2"
    )


def _check_complete(places: dict[Action, tuple[int, int]], locate: Locate) -> None:
    for action, place in places.items():
        if action.kind in _HALVES and (full := action._replace(kind="B")) in places:
            raise ValueError(
                f"{action} ({locate(*place)}) doubles the work of {full} "
                f"({locate(*places[full])}): B = I + W, so write either B, or I and W. "
                "What the Zero Bubble paper calls B is I here"
            )
    last_stage = max(places, key=lambda action: action.stage)
    last_microbatch = max(places, key=lambda action: action.microbatch)

    def missing() -> Iterator[str]:
        for stage in range(last_stage.stage + 1):
            for microbatch in range(last_microbatch.microbatch + 1):
                kinds = {kind for kind in SCHEDULED_KINDS if (stage, kind, microbatch) in places}
                needed = "FIW" if kinds & _HALVES else "FB"
                yield from (f"{stage}{kind}{microbatch}" for kind in needed if kind not in kinds)

    if all(action.microbatch for action in places) and last_microbatch.microbatch > 1:
        first = min(places)._replace(kind="F", microbatch=0)
        raise ValueError(
            f"the schedule is missing {first}: micro-batches are numbered from 0. Subtract 1 from "
            "each, and draw the schedule with number_from=1"
        )
    if absent := list(islice(missing(), _MOST_LISTED + 1)):
        raise ValueError(
            f"the schedule is missing {_listed(absent, ', ')}: every stage needs, for every "
            f"micro-batch, an F and then either a B, or an I and a W. The last stage is that of "
            f"{last_stage} ({locate(*places[last_stage])}), and the last micro-batch that of "
            f"{last_microbatch} ({locate(*places[last_microbatch])})"
        )


def _check_no_deadlock(rows: Rows, pairs: Sequence[Pair], where: Callable[[Action], str]) -> None:
    also = waits_of_pairs(rows, pairs) if pairs and count_replicas(rows) > 1 else {}
    ran = time_actions(rows, also=also)
    if len(ran) == sum(map(len, rows)):
        return
    left = [[action for action in row if action not in ran] for row in rows]
    stuck = describe_waits(left, also, where)
    error = DeadlockError(f"the schedule deadlocks: {_listed(stuck, '; ')}")
    error.rows, error.pairs = rows, pairs
    error.add_note(
        "To see where it sticks: pv.plot_timeline(error). In a notebook, the last error is "
        "sys.last_value."
    )
    raise error


def _listed(items: list[str], separator: str) -> str:
    return separator.join(items[:_MOST_LISTED]) + (" and more" if len(items) > _MOST_LISTED else "")
