"""Turns an order into times: all work starts as early as its rank and its inputs allow.

Overlapped pairs and flushes need no timing of their own. They only give some actions more to wait
for, so one `replay` times everything.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from pipeviz.schedules.actions import Action, Pair, Rows, prerequisites

Span = tuple[float, float]
Waits = dict[Action, list[Action]]  # what some actions wait for beyond their prerequisites
Work = TypeVar("Work", bound=Hashable)


def replay(
    rows: Sequence[Sequence[Work]],
    needs: Callable[[Work], Iterable[Work]],
    duration: Callable[[Work], float],
    transfer: Callable[[Work, Work], float] | None = None,
) -> dict[Work, Span]:
    """The (start, end) of all the work in `rows`, in an order that one thread could run it in.

    `transfer(sender, receiver)` delays what one piece of work hands to another. Work that is
    stuck in a deadlock is left out.
    """
    spans: dict[Work, Span] = {}
    done = [0] * len(rows)
    free_at: list[float] = [0] * len(rows)
    waiting_for: dict[Work, list[int]] = {}

    def advance(rank: int) -> None:
        row = rows[rank]
        while done[rank] < len(row):
            work, start = row[done[rank]], free_at[rank]
            for need in needs(work):
                span = spans.get(need)
                if span is None:
                    waiting_for.setdefault(need, []).append(rank)
                    return
                start = max(start, span[1] + transfer(need, work) if transfer else span[1])
            free_at[rank] = start + duration(work)
            spans[work] = (start, free_at[rank])
            done[rank] += 1
            movable.extend(waiting_for.pop(work, ()))

    movable = list(reversed(range(len(rows))))
    while movable:
        advance(movable.pop())
    return spans


def time_actions(
    rows: Rows,
    duration: Callable[[Action], float] = lambda action: action.rule.clocks,
    transfer: Callable[[Action, Action], float] | None = None,
    also: Waits | None = None,
) -> dict[Action, Span]:
    """`replay` for the rows of a schedule; in clocks, unless `duration` says otherwise."""
    present = {action for row in rows for action in row}

    def needs(action: Action) -> list[Action]:
        inputs = prerequisites(action, present)
        return inputs + also.get(action, []) if also else inputs

    return replay(rows, needs, duration, transfer)


def waits_of_pairs(rows: Rows, pairs: Iterable[Pair]) -> Waits:
    """Time each pair as one block: it starts with both inputs, and ends with both results."""
    place = {action: (row, at) for row in rows for at, action in enumerate(row)}
    block_of: dict[Action, Sequence[Action]] = {}
    for first, second in pairs:
        if first in place and second in place:
            (row, begin), (_, end) = place[first], place[second]
            block = row[begin : end + 1]  # a recompute may stand between the halves
            block_of |= dict.fromkeys(block, block)

    waits: Waits = {}
    for action in place:
        block = block_of.get(action, [action])
        if action == block[0]:
            inputs = (need for each in block for need in prerequisites(each, place))
            ends = (block_of.get(need, [need])[-1] for need in inputs if need not in block)
            own = prerequisites(action, place)
            if more := [end for end in ends if end not in own]:
                waits[action] = more
    return waits


def waits_of_updates(rows: Rows, *, flush: bool) -> Waits:
    """An update waits for the other copies of its stage, and under a `flush` for every rank."""
    updates: dict[tuple[int, int | None], list[Action]] = defaultdict(list)
    last_work: dict[tuple[int, int | None], dict[Action, None]] = defaultdict(dict)
    for row in rows:
        steps_done: Counter[int] = Counter()
        latest = None
        for action in row:
            if not action.rule.changes_weights:
                latest = action
            elif latest:
                group = steps_done[action.stage], None if flush else action.stage
                steps_done[action.stage] += 1
                updates[group].append(action)
                last_work[group][latest] = None
    return {each: list(last_work[group]) for group, members in updates.items() for each in members}
