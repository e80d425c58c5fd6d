"""A good next move in a draft: finish it in several ways, and take the first move of the best.

No way ever steps into a dead end, so hints lead to the end whenever it can be reached.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pipeviz.schedules.actions import Action
from pipeviz.schedules.draft import Draft
from pipeviz.schedules.kinds import Kind
from pipeviz.schedules.schedule import Schedule

# A draft may split a backward that its guide does whole, or the other way round. So where a guide
# has the kind on the left, any of those on the right follows it.
_FOLLOWED_BY: dict[Kind, tuple[Kind, ...]] = {"B": ("B", "I", "W"), "I": ("B", "I")}


class Hint(NamedTuple):
    """A next move, and the makespan of a schedule that is known to follow from it."""

    action: Action
    makespan: float


class Way(NamedTuple):
    """A way to play: follow `rows` where possible, else start whatever can start earliest.

    Of moves that can start at the same time, the kind that comes first in `preferred` wins.
    """

    preferred: str
    rows: Sequence[Sequence[Action]] = ()


def ways_to_play(guides: Iterable[Schedule]) -> list[Way]:
    """Backward first, forward first, and the order of each of `guides`."""

    def to_follow(row: Sequence[Action]) -> list[Action]:
        return [
            action._replace(kind=kind)
            for action in row
            for kind in _FOLLOWED_BY.get(action.kind, [action.kind])
        ]

    guided = (Way("BIFW", [to_follow(row) for row in guide.rows]) for guide in guides)
    return [Way("BIFW"), Way("FBIW"), *guided]


def find_hint(draft: Draft, split: bool, guides: Iterable[Schedule]) -> Hint | None:
    """A good next move. None if the draft is finished, or if no moves can finish it."""
    if not draft.open or not can_finish(draft):
        return None
    ends = (_played_out(draft, split, way) for way in ways_to_play(guides))
    best = min(ends, key=lambda end: (end.makespan, sum(end.peak_in_flight)))
    return Hint(list(best.spans)[len(draft.spans)], best.makespan)


def can_finish(draft: Draft) -> bool:
    """Whether any moves lead to the end within the memory cap.

    A micro-batch frees nothing until all its forwards are done, and after that it needs no more
    memory. So it is enough to finish them one at a time, each time one whose forwards all fit.
    This is Dijkstra's banker's algorithm.
    """
    if draft.memory_cap is None:
        return True
    ranks = range(len(draft.in_flight))
    room = [draft.memory_cap - held for held in draft.in_flight]
    # By micro-batch and rank: the memory that it will still take, and all that it will then free.
    takes = [[0 for _ in ranks] for _ in range(draft.microbatches)]
    frees = [[0 for _ in ranks] for _ in range(draft.microbatches)]
    for action in draft.to_do(split=True):
        takes[action.microbatch][draft.rank_of(action)] += action.rule.takes_memory
        frees[action.microbatch][draft.rank_of(action)] += action.rule.frees_memory
    left = set(range(draft.microbatches))
    while fitting := {i for i in left if all(takes[i][rank] <= room[rank] for rank in ranks)}:
        left -= fitting
        room = [room[r] + sum(frees[i][r] - takes[i][r] for i in fitting) for r in ranks]
    return not left


def _played_out(draft: Draft, split: bool, way: Way) -> Draft:
    draft = draft.copy()
    to_do = dict.fromkeys(draft.to_do(split))

    def urgency(action: Action) -> tuple[bool, float, int, int]:
        preference = way.preferred.index(action.kind)
        return action not in heads, draft.start_of(action), preference, action.microbatch

    def is_safe(action: Action) -> bool:
        if draft.memory_cap is None or not action.rule.takes_memory:
            return True
        after = draft.copy()
        after.place(action)
        return can_finish(after)

    while to_do:
        heads = {next((action for action in row if action in to_do), None) for row in way.rows}
        move = next(filter(is_safe, sorted(filter(draft.is_ready, to_do), key=urgency)))
        draft.place(move)
        del to_do[move]
    return draft
