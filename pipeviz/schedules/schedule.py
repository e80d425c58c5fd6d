"""A schedule is data: one row of actions per rank. The simulator and the engine both read it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Self

from pipeviz.disk import PathLike, encodable
from pipeviz.schedules.actions import Action, Pair, Rows
from pipeviz.schedules.checks import check_rows, count_replicas, positive, ranks_by_stage
from pipeviz.schedules.csv import read_rows, write_rows
from pipeviz.schedules.deadlock import DeadlockError
from pipeviz.schedules.named import (
    RECIPES,
    default_stages_per_rank,
    known_name,
    named_pairs,
    named_rows,
)
from pipeviz.schedules.spelling import Cell, Sheet
from pipeviz.schedules.typed import position_of, read_typed


class Schedule:
    """Which rank does what, in which order. It cannot be changed, and is known to run to its end.

    ``Schedule([["0F0", "0B0"], ["1F0", "1B0"]])`` has one row per rank; a row may also be one
    string, ``"0F0 0B0"`` or ``"F0 B0"``, or what PyTorch holds or prints. A missing, doubled or
    misplaced action, or a deadlock, is a ValueError. `replicas=2` lets a stage lie on two ranks.
    `name` titles its pictures. Two schedules are equal if their rows are.
    """

    _writes_pairs = True

    def __init__(
        self,
        rows: Iterable[Iterable[Any]] | Mapping[int, Iterable[Any]] | str,
        *,
        name: str = "custom",
        replicas: int = 1,
    ) -> None:
        sheet = read_typed(rows)
        _check(sheet, position_of, str(name), replicas)
        self._rows, self._name = tuple(map(tuple, sheet.rows)), str(name)
        self._pairs = tuple(sheet.pairs)

    @classmethod
    def named(
        cls, name: str, ranks: int, microbatches: int, stages_per_rank: int | None = None
    ) -> "Schedule":
        """A published schedule. A size that it does not allow is a ValueError naming the nearest.

        One stage per rank: "gpipe", "1f1b", "zb_h1", "zb_h2". Two, or `stages_per_rank`:
        "interleaved", "looped_bfs", "interleaved_zb". Two, in a V: "zb_v", "dualpipe_v",
        "v_half", "v_min". Two copies of the model, in opposite directions: "chimera", "dualpipe".
        """
        # These rows are legal by construction, so a large schedule need not pay for the checks.
        name = known_name(name)
        rows = named_rows(name, ranks, microbatches, stages_per_rank)
        schedule = cls._unchecked(rows, name, named_pairs(name, rows))
        # With one copy, PyTorch runs a pair as its halves anyway, and early versions know no pairs.
        schedule._writes_pairs = bool(schedule.pairs) and schedule.replicas > 1
        return schedule

    @classmethod
    def from_csv(cls, path: PathLike, *, replicas: int | None = None) -> "Schedule":
        """Read PyTorch's schedule CSV. A fault is a ValueError naming the file and the cell.

        A file that has every stage on two ranks needs no `replicas`: that is no typing error.
        """
        sheet = read_rows(path)
        if replicas is None:
            copies = [len(ranks) for ranks in ranks_by_stage(sheet.rows).values()]
            replicas = 2 if len(copies) > 1 and set(copies) == {2} else 1
        name = encodable(Path(path).stem)
        try:
            _check(sheet, str, name, replicas)
        except ValueError as error:
            error.args = (f"{path}: {error}",)
            raise
        return cls._unchecked(sheet.rows, name, sheet.pairs)

    @classmethod
    def _unchecked(cls, rows: Rows, name: str, pairs: Iterable[Pair] = ()) -> Self:
        """A schedule of rows that are known to be legal."""
        schedule = cls.__new__(cls)
        schedule._rows, schedule._name = tuple(map(tuple, rows)), name
        schedule._pairs = tuple(pairs)
        return schedule

    def to_csv(
        self, path: PathLike, *, communication: bool = False, dialect: str = "current"
    ) -> None:
        """Write PyTorch's schedule CSV, with sends and receives if `communication` is set.

        `dialect="old"` spells the full backward BW and the input gradient B, as early versions did.
        """
        pairs = self._pairs if self._writes_pairs else ()
        write_rows(self._rows, path, pairs=pairs, communication=communication, dialect=dialect)

    @property
    def rows(self) -> tuple[tuple[Action, ...], ...]:
        """The actions of each rank, in order."""
        return self._rows

    @property
    def name(self) -> str:
        """The name that it was made from or given; "custom" otherwise."""
        return self._name

    @property
    def ranks(self) -> int:
        """How many workers or devices it needs."""
        return len(self._rows)

    @property
    def stages(self) -> int:
        """How many stages the model must have."""
        return len(self.rank_of_stage)

    @property
    def pairs(self) -> tuple[Pair, ...]:
        """The neighbours in a row that overlap, such as a forward and a backward of DualPipe."""
        return self._pairs

    @cached_property
    def microbatches(self) -> int:
        """How many micro-batches the batch is split into."""
        return 1 + max(action.microbatch for row in self._rows for action in row)

    @cached_property
    def replicas(self) -> int:
        """The most ranks that one stage lies on."""
        return count_replicas(self._rows)

    @cached_property
    def rank_of_stage(self) -> tuple[int, ...]:
        """The rank that holds each stage. Of several copies, it is that of micro-batch 0."""
        owner = {s: rank for rank, row in enumerate(self._rows) for s, _, m in row if m == 0}
        return tuple(owner[stage] for stage in range(len(owner)))

    def __eq__(self, other: object) -> bool:
        return self._rows == other._rows if isinstance(other, Schedule) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._rows)

    def __str__(self) -> str:
        width = len(str(self.ranks - 1))
        return "\n".join(
            f"rank {rank:>{width}}: {' '.join(map(str, row))}"
            for rank, row in enumerate(self._rows)
        )

    def __repr__(self) -> str:
        heading = (
            f"Schedule {self._name!r}: ranks={self.ranks}, stages={self.stages}, "
            f"microbatches={self.microbatches}"
        ) + (f", replicas={self.replicas}" if self.replicas > 1 else "")
        if sum(map(len, self._rows)) > 400:
            return f"<{heading}; print() it for the rows>"
        return f"<{heading}\n{self}>"


def _check(sheet: Sheet, describe: Callable[[Cell], str], name: str, replicas: int) -> None:
    def where(rank: int, index: int) -> str:
        return describe(sheet.cells[rank][index])

    try:
        check_rows(sheet.rows, where, positive("replicas", replicas), sheet.pairs)
    except DeadlockError as error:
        error.name = name
        raise


def named_schedules(
    ranks: int, microbatches: int, stages_per_rank: int | None = None, layout: str | None = None
) -> Iterator[Schedule]:
    """Every named schedule that exists in this size, and with this layout if one is given."""
    for name, recipe in RECIPES.items():
        if layout in (None, recipe.layout):
            with suppress(ValueError):
                yield Schedule.named(name, ranks, microbatches, stages_per_rank)


def name_of_rows(rows: Rows) -> str:
    """The name of the schedule that a job with these rows ran; "custom" if it has none."""
    return _name(tuple(tuple(each for each in row if each.rule.is_scheduled) for row in rows))


@lru_cache(maxsize=4)  # the steps of a job have the same rows
def _name(rows: tuple[tuple[Action, ...], ...]) -> str:
    held = len({action.stage for action in rows[0]})
    microbatches = 1 + max(action.microbatch for action in rows[0])
    same = (each for each in named_schedules(len(rows), microbatches, held) if each.rows == rows)
    return next((each.name for each in same), "custom")


def schedule_for(schedule: Schedule | str, stages: int, microbatches: int) -> Schedule:
    """The schedule that a name means for a model of `stages` stages; a Schedule, if it fits."""
    if isinstance(schedule, Schedule):
        if (schedule.stages, schedule.microbatches) != (stages, microbatches):
            raise ValueError(
                f"the schedule is for {schedule.stages} stages and {schedule.microbatches} "
                f"micro-batches, but here are {stages} stages and {microbatches} micro-batches"
            )
        return schedule
    if not isinstance(schedule, str):
        raise TypeError(
            f"schedule must be a name such as '1f1b' or a pv.Schedule, not {schedule!r:.40}"
        )
    name = known_name(schedule)
    held = default_stages_per_rank(name)
    ranks, left_over = divmod(stages, held)
    if left_over:
        nearest = " or ".join(str(held * near) for near in (ranks, ranks + 1) if near)
        raise ValueError(
            f"{name} puts {held} stages on each rank, so a model of {stages} does not fit; "
            f"the nearest that work: {nearest} stages"
        )
    return Schedule.named(name, ranks, microbatches)
