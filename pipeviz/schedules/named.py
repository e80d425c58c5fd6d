"""The table of named schedules: where each puts its stages, and which sizes it allows."""

from collections.abc import Callable, Sequence
from difflib import get_close_matches
from itertools import count, islice
from typing import NamedTuple

from pipeviz.schedules import blocks, chimera, orders
from pipeviz.schedules.actions import Action, Pair, Rows
from pipeviz.schedules.checks import check_size, positive
from pipeviz.schedules.layouts import Layout, allows, stages_on, usual_stages_per_rank


class Recipe(NamedTuple):
    """How to make one named schedule. `objection` says what is wrong with a size, if anything."""

    title: str
    layout: Layout
    write_row: Callable[[int, int, Sequence[int], int], list[Action]]
    objection: Callable[[int, int], str | None] = lambda ranks, microbatches: None
    has_pairs: bool = False


def _equal_groups(ranks: int, microbatches: int) -> str | None:
    groups = orders.groups(ranks, microbatches)
    if microbatches % groups == 0:
        return None
    return f"would send {microbatches} micro-batches round {ranks} ranks in {groups} unequal groups"


def _two_per_rank(ranks: int, microbatches: int) -> str | None:
    if microbatches >= 2 * ranks:
        return None
    return f"needs at least twice as many micro-batches as ranks, not {microbatches} for {ranks}"


def _two_equal_halves(ranks: int, microbatches: int) -> str | None:
    if microbatches % 2:
        return f"sends half the micro-batches each way, and cannot halve {microbatches}"
    return _two_per_rank(ranks, microbatches)


RECIPES = {
    "gpipe": Recipe("GPipe", "line", orders.gpipe),
    "1f1b": Recipe("1F1B", "line", orders.one_f_one_b),
    "zb_h1": Recipe("ZB-H1", "line", orders.zb_h1),
    "zb_h2": Recipe("ZB-H2", "line", orders.zb_h2),
    "interleaved": Recipe("Interleaved 1F1B", "loop", orders.interleaved, _equal_groups),
    "looped_bfs": Recipe("Looped BFS", "loop", orders.gpipe),
    "interleaved_zb": Recipe("Interleaved ZB", "loop", orders.interleaved_zb, _equal_groups),
    "zb_v": Recipe("ZB-V", "v", orders.zb_v),
    "dualpipe_v": Recipe("DualPipeV", "v", orders.dualpipe_v, _two_per_rank, has_pairs=True),
    "v_half": Recipe("V-Half", "v", blocks.v_half),
    "v_min": Recipe("V-Min", "v", blocks.v_min),
    "chimera": Recipe("Chimera", "mirror", chimera.chimera),
    "dualpipe": Recipe("DualPipe", "mirror", orders.dualpipe, _two_equal_halves, has_pairs=True),
}


def schedule_title(name: str) -> str:
    """A schedule's name as papers and slides spell it."""
    if name in RECIPES:
        return RECIPES[name].title
    return "Custom schedule" if name in ("", "custom") else name


def known_name(name: str) -> str:
    """The key in `RECIPES` for a name in any case, or a ValueError that lists the names."""
    if not isinstance(name, str):
        raise TypeError(f"a schedule's name is a string such as '1f1b', not {name!r}")
    key = name.strip().lower().replace("-", "_")
    if key not in RECIPES:
        guess = "".join(f" (did you mean {near!r}?)" for near in get_close_matches(key, RECIPES, 1))
        raise ValueError(f"unknown schedule {name!r}{guess}; the names are {', '.join(RECIPES)}")
    return key


def default_stages_per_rank(name: str) -> int:
    """How many stages of one copy of the model a rank holds, unless the user says otherwise."""
    return usual_stages_per_rank(RECIPES[name].layout)


def named_rows(
    name: str, ranks: int, microbatches: int, stages_per_rank: int | None = None
) -> list[list[Action]]:
    """The rows of a schedule in `RECIPES`, or a ValueError naming the nearest sizes that work."""
    recipe = RECIPES[name]
    ranks, microbatches = positive("ranks", ranks), positive("microbatches", microbatches)
    held = _stages_per_rank(name, stages_per_rank)
    check_size(2 * ranks * held * microbatches, stages=ranks * held)
    if objection := objection_to_ranks(name, ranks):
        nearest = " or ".join(str(near) for near in (ranks - 1, ranks + 1) if near)
        raise ValueError(f"{name} {objection}; the nearest that work: {nearest} ranks")
    if objection := recipe.objection(ranks, microbatches):
        nearest = " or ".join(map(str, nearest_microbatches([name], ranks, microbatches)))
        raise ValueError(f"{name} {objection}; the nearest that work: {nearest} micro-batches")

    rows = [
        recipe.write_row(rank, ranks, stages_on(recipe.layout, rank, ranks, held), microbatches)
        for rank in range(ranks)
    ]
    check_size(sum(map(len, rows)))
    return rows


def named_pairs(name: str, rows: Rows) -> list[Pair]:
    """The overlapped pairs in the rows of a schedule in `RECIPES`."""
    if not RECIPES[name].has_pairs:
        return []
    return [pair for row in rows for pair in orders.pairs_in(row)]


def objection_to_ranks(name: str, ranks: int) -> str | None:
    """What is wrong with a number of ranks, if anything."""
    if RECIPES[name].layout == "mirror" and ranks % 2:
        return f"needs an even number of ranks, one for each stage, not {ranks}"
    return None


def nearest_microbatches(names: Sequence[str], ranks: int, microbatches: int) -> list[int]:
    """The closest counts that all these schedules allow, below (if there is one) and above."""

    def allowed(size: int) -> bool:
        return not any(RECIPES[name].objection(ranks, size) for name in names)

    below, above = range(microbatches, 0, -1), count(microbatches)
    return sorted({size for sizes in (below, above) for size in islice(filter(allowed, sizes), 1)})


def _stages_per_rank(name: str, asked: int | None) -> int:
    layout, usual = RECIPES[name].layout, default_stages_per_rank(name)
    held = usual if asked is None else positive("stages_per_rank", asked)
    if allows(layout, held):
        return held
    amount = f"{'at least' if layout == 'loop' else 'exactly'} {usual}"
    raise ValueError(
        f"{name} holds {amount} {'stage' if usual == 1 else 'stages'} per rank, not {held}; "
        f"the nearest that works is stages_per_rank={usual}"
    )
