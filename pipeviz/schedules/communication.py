"""Spells out the sends, receives and sharding steps that a schedule leaves implicit.

Only PyTorch's files want them: everywhere else they follow from who needs what.
"""

from collections.abc import Sequence

from pipeviz.schedules.actions import Action, Pair, Rows
from pipeviz.schedules.checks import ranks_by_stage
from pipeviz.schedules.timing import time_actions, waits_of_pairs


def with_communication(rows: Rows, blocks: Sequence[Pair] = ()) -> list[list[Action | str]]:
    """Each rank's actions, with PyTorch's communication actions between them as text.

    Messages between two ranks are matched by their order alone. So all ranks are walked together
    in clock order, and a receive is written at the same moment as its send. Nothing comes between
    the halves of the pairs in `blocks`.
    """
    rank_of = {(s, m): rank for rank, row in enumerate(rows) for s, _, m in row}
    spans = time_actions(rows, also=waits_of_pairs(rows, blocks) if blocks else None)
    by_start = sorted(spans, key=lambda action: (spans[action][0], action))
    last_on_rank = {a for row in rows for a in {each.stage: each for each in row}.values()}
    second_of, seconds = dict(blocks), {second for _, second in blocks}

    written: list[list[Action | str]] = [[] for _ in rows]
    for stage, ranks in sorted(ranks_by_stage(rows).items()):
        for rank in ranks:
            written[rank].append(f"{stage}UNSHARD")
    for first in (action for action in by_start if action not in seconds):
        together = [first, second_of[first]] if first in second_of else [first]
        rank = rank_of[first.stage, first.microbatch]
        written[rank] += together
        for action in together:
            stage, _, microbatch = action
            peer, way = stage + action.rule.sends_to, "B" if action.rule.takes_gradient else "F"
            if (receiver := rank_of.get((peer, microbatch), rank)) != rank:
                written[rank].append(f"{stage}SEND_{way}{microbatch}")
                written[receiver].append(f"{peer}RECV_{way}{microbatch}")
            if action in last_on_rank:
                written[rank] += [f"{stage}REDUCE_GRAD", f"{stage}RESHARD"]
    return written
