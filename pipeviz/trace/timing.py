"""Times the rows of a run under given costs, with the waits that its pairs and updates add."""

from collections.abc import Iterable
from functools import partial

from pipeviz.schedules.actions import Action, Rows
from pipeviz.schedules.timing import Span, Waits, time_actions, waits_of_pairs, waits_of_updates
from pipeviz.trace.costs import Costs, duration
from pipeviz.trace.run import Run


def rows_of(run: Run, actions: Iterable[Action]) -> list[list[Action]]:
    """These actions of the run, by rank and in the order given."""
    rows: list[list[Action]] = [[] for _ in range(run.ranks)]
    for action in actions:
        rows[run.rank_of(action.stage, action.microbatch)].append(action)
    return rows


def pairs_are_blocks(run: Run) -> bool:
    """Whether a pair is timed as one block, as DeepSeek runs it, or as its halves, as PyTorch does.

    PyTorch has no time of its own for a pair, and cannot run two copies of a stage.
    """
    return bool(run.pairs) and (run.costs.overlapped is not None or run.replicas > 1)


def extra_waits(run: Run, actions: Iterable[Action]) -> Waits:
    """What the run's actions, listed in each rank's order, wait for beyond their own inputs."""
    update, as_blocks = run.settings.get("update"), pairs_are_blocks(run)
    if not (as_blocks or update):
        return {}
    rows = rows_of(run, actions)
    waits = waits_of_pairs(rows, run.pairs) if as_blocks else {}
    if update in ("flush", "local"):
        waits |= waits_of_updates(rows, flush=update == "flush")
    return waits


def time_rows(run: Run, rows: Rows, costs: Costs) -> dict[Action, Span]:
    """When each action starts and ends. `run` gives the ranks, the pairs and the update rule."""
    halves = _times_of_halves(run, costs)

    def time(action: Action) -> float:
        return halves[action] if action in halves else duration(costs, action)

    def transfer(sender: Action, receiver: Action) -> float:
        ranks = {run.rank_of(each.stage, each.microbatch) for each in (sender, receiver)}
        return costs.transfer if len(ranks) > 1 and not receiver.rule.changes_weights else 0

    also = extra_waits(run, (action for row in rows for action in row))
    cost = time if halves else partial(duration, costs)
    return time_actions(rows, cost, transfer if costs.transfer else None, also)


def _times_of_halves(run: Run, costs: Costs) -> dict[Action, float]:
    """Two halves share their pair's time as they would share the time of one after the other."""
    times: dict[Action, float] = {}
    if costs.overlapped is not None:
        for first, second in run.pairs:
            both = duration(costs, first) + duration(costs, second)
            # A share in 64ths has no rounding error, so the two add up to the pair's exact time.
            share = round(64 * duration(costs, first) / both) / 64 if both else 0.5
            times[first], times[second] = share * costs.overlapped, (1 - share) * costs.overlapped
    return times
