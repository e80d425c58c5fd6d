"""Where the stages lie. These are the layouts for four ranks, with the stages of each rank.

line     0      1      2      3
loop     0 4    1 5    2 6    3 7     or more rounds
v        0 7    1 6    2 5    3 4
mirror   0 3    1 2    2 1    3 0     two copies of the model, in opposite directions
"""

from collections.abc import Sequence
from typing import Literal

Layout = Literal["line", "loop", "v", "mirror"]


def check_layout(layout: str) -> None:
    """Raise a ValueError unless this is a layout with one copy of the model."""
    if layout not in ("line", "loop", "v"):
        raise ValueError(f"layout must be 'line', 'loop' or 'v', not {layout!r}")


def usual_stages_per_rank(layout: str) -> int:
    """How many stages of one copy of the model a rank holds. Only a loop may have more."""
    return 1 if layout in ("line", "mirror") else 2


def allows(layout: str, stages_per_rank: int) -> bool:
    """Whether a rank can hold so many stages of one copy."""
    usual = usual_stages_per_rank(layout)
    return stages_per_rank == usual or (layout == "loop" and stages_per_rank > usual)


def stages_on(layout: str, rank: int, ranks: int, stages_per_rank: int) -> Sequence[int]:
    """A rank's stages, in the order that a micro-batch meets them; in a mirror, copy by copy."""
    if layout == "v":
        return rank, 2 * ranks - 1 - rank
    if layout == "mirror":
        return rank, ranks - 1 - rank
    return range(rank, ranks * stages_per_rank, ranks)


def ranks_of_stages(layout: str, ranks: int, stages_per_rank: int) -> tuple[int, ...]:
    """The rank that holds each stage, in a layout with one copy."""
    held = (stages_on(layout, rank, ranks, stages_per_rank) for rank in range(ranks))
    rank_of = {stage: rank for rank, stages in enumerate(held) for stage in stages}
    return tuple(rank_of[stage] for stage in sorted(rank_of))
