"""V-Half and V-Min: V schedules that hold much less than 1F1B (Qi et al. 2024).

A building block says at which clock each task of one micro-batch runs. Each micro-batch repeats
it six clocks after the one before, because a rank has six tasks for each. The shorter the block,
the sooner a micro-batch leaves, and the fewer are in flight.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate, count, takewhile

from pipeviz.schedules.actions import Action, prerequisites

_PERIOD = 6


def v_half(rank: int, ranks: int, stages: Sequence[int], microbatches: int) -> list[Action]:
    """Two clocks from rank to rank on the way down: about half of 1F1B's memory."""
    return list(_rows(ranks, microbatches, down=2)[rank])


def v_min(rank: int, ranks: int, stages: Sequence[int], microbatches: int) -> list[Action]:
    """One clock from rank to rank, the least there can be: about a third of 1F1B's memory."""
    return list(_rows(ranks, microbatches, down=1)[rank])


@lru_cache(maxsize=1)  # the rows are made together, and asked for one by one
def _rows(ranks: int, microbatches: int, down: int) -> list[list[Action]]:
    return _squeeze([_repeat(block, microbatches) for block in _block(ranks, down)])


def _block(ranks: int, down: int) -> list[dict[Action, int]]:
    """By rank, the clocks of the forwards and the input gradients of micro-batch 0."""
    stages = range(2 * ranks)
    journey = [Action(stage, "F", 0) for stage in stages]
    journey += [Action(stage, "I", 0) for stage in reversed(stages)]
    forward = [down] * (ranks - 1) + [1] * ranks
    backward = [down] * ranks + [1] * (ranks - 1)
    # The backward pass begins as soon as it can without putting two tasks in one clock.
    for pause in count(1):
        blocks: list[dict[Action, int]] = [{} for _ in range(ranks)]
        clocks = accumulate([0, *forward, pause, *backward])
        for action, clock in zip(journey, clocks, strict=True):
            blocks[min(action.stage, stages[-1] - action.stage)][action] = clock
        if all(len({clock % _PERIOD for clock in own.values()}) == len(own) for own in blocks):
            break
    return blocks


def _repeat(block: dict[Action, int], microbatches: int) -> list[Action]:
    """One rank's block for every micro-batch, with each W in the first free clock after its I."""
    taken = {
        clock + _PERIOD * index: Action(stage, kind, index)
        for (stage, kind, _), clock in block.items()
        for index in range(microbatches)
    }
    row: list[Action] = []
    owed: deque[Action] = deque()
    for clock in range(max(taken) + 1):
        if action := taken.get(clock):
            row.append(action)
            if action.kind == "I":
                owed.append(Action(action.stage, "W", action.microbatch))
        elif owed:
            row.append(owed.popleft())
    return [*row, *owed]


def _squeeze(rows: list[list[Action]]) -> list[list[Action]]:
    """Run the rows clock by clock. A rank that would be idle takes a later task, if one fits."""
    cap = max(max(_in_flight(row)) for row in rows)
    ranks = [_Rank(row, room=cap) for row in rows]
    to_do = {action for row in rows for action in row}
    while to_do:
        to_do.difference_update([rank.take(to_do) for rank in ranks])
    return [rank.taken for rank in ranks]


def _in_flight(actions: Iterable[Action]) -> Iterable[int]:
    return accumulate((action.rule.in_flight_change for action in actions), initial=0)


class _Rank:
    """A row being squeezed. Tasks of one stage and kind keep their order, in one queue."""

    def __init__(self, row: list[Action], room: int) -> None:
        self.taken: list[Action] = []
        self._left, self._room = deque(row), room
        self._queues: dict[tuple[int, str], deque[tuple[int, Action]]] = defaultdict(deque)
        for position, action in enumerate(row):
            self._queues[action.stage, action.kind].append((position, action))
        self._first_forwards = self._queues[row[0].stage, "F"]

    def take(self, to_do: set[Action]) -> Action | None:
        """Run the first task that is ready and fits; None if there is none."""
        options = [action for _, action in sorted(q[0] for q in self._queues.values() if q)]
        if not self._first_forwards:  # cool-down: no rank waits for a W, so the Ws go last
            options.sort(key=lambda action: action.rule.is_put_off)
        for action in options:
            if not prerequisites(action, to_do) and self._fits(action):
                self._queues[action.stage, action.kind].popleft()
                self._left.remove(action)
                self._room -= action.rule.in_flight_change
                self.taken.append(action)
                return action
        return None

    def _fits(self, action: Action) -> bool:
        """A forward must leave room for all the tasks that it overtakes."""
        if not action.rule.takes_memory:
            return True
        overtaken = takewhile(action.__ne__, self._left)
        return all(held < self._room for held in _in_flight(overtaken))
