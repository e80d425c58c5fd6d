"""A plan, as data and as a table."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeviz.disk import PathLike
from pipeviz.planning.options import Hardware, Option
from pipeviz.planning.picture import plan_drawing
from pipeviz.schedules.named import schedule_title
from pipeviz.trace.wording import (
    counted,
    format_bytes,
    format_time,
    format_work,
    in_columns,
    in_thousands,
)
from pipeviz.views.drawing.picture import Picture
from pipeviz.views.labelling import Labelling

_WORDS = "", "thousand", "million", "billion", "trillion"
_LEFT_OUT = (
    "This is an estimate. Time counts matrix products, convolutions and all of attention’s scores, "
    "at one speed. It leaves out tensor and data parallelism, the optimizer’s step, kernel "
    "launches, an operator’s temporary memory, and the allocator’s waste."
)


@dataclass(frozen=True, repr=False)
class Plan:
    """An estimate of a job. It prints as a table, and displays as a picture.

    `flops` are those of one step, without recomputes. `options` has the fastest first. If none
    fits, `would_fit` lists changes after which one does.
    """

    model: str
    parameters: int
    flops: float
    hardware: Hardware
    options: tuple[Option, ...]
    would_fit: tuple[str, ...]
    caveats: tuple[str, ...]
    optimizer: str

    @property
    def best(self) -> Option | None:
        """The fastest option that fits, or None."""
        return next((option for option in self.options if option.fits), None)

    @property
    def notes(self) -> tuple[str, ...]:
        """What the estimate assumes, and what it leaves out."""
        return (_LEFT_OUT, *self.caveats)

    @property
    def title(self) -> str:
        """What was planned."""
        run = self.options[0].trace.run
        sizes = f"{counted(run.ranks, 'rank')} × {counted(run.microbatches, 'micro-batch')}"
        return f"An estimate for {self.model} · {sizes}"

    @property
    def subtitle(self) -> str:
        """The model's size, and the hardware's."""
        return (
            f"{in_thousands(self.parameters, _WORDS)} parameters · "
            f"{format_work(self.flops)} a step · "
            f"{format_work(self.hardware.flops)}/s and "
            f"{format_bytes(self.hardware.memory)} a device · optimizer {self.optimizer}"
        )

    @property
    def headline(self) -> str:
        """The best option, or what would fit."""
        if (best := self.best) is None:
            return f"Nothing fits. It would fit with {'; or with '.join(self.would_fit)}."
        return (
            f"The fastest that fits is {schedule_title(best.schedule)} with "
            f"checkpoint={best.checkpoint!r}: {format_time(best.seconds, 'seconds')} a step, and "
            f"{format_bytes(max(best.peak_bytes))} on the fullest rank."
        )

    def shortlist(self) -> list[Option]:
        """For each schedule, its fastest option that fits, or else its smallest."""
        by_size = sorted(self.options, key=lambda option: max(option.peak_bytes))
        chosen: dict[str, Option] = {}
        for option in [*(each for each in self.options if each.fits), *by_size]:
            chosen.setdefault(option.schedule, option)
        return list(chosen.values())

    def picture(
        self, *, theme: str = "light", title: str | None = None, number_from: int = 0
    ) -> Picture:
        """What it displays as."""
        return Picture(Labelling(title, number_from).drawing(plan_drawing(self)), theme)

    def save(self, path: PathLike, **options: Any) -> Path:
        """Write its `picture` as SVG, PNG or PDF."""
        return self.picture(**options).save(path)

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> dict[str, Any]:
        return {"text/plain": repr(self), **self.picture()._repr_mimebundle_(include, exclude)}

    def __repr__(self) -> str:
        heading = "schedule checkpoint step peak weights gradients optimizer activations"
        table = [[*heading.split(), ""]]
        for option in self.shortlist():
            fullest = max(option.memory, key=sum)
            sizes = map(format_bytes, [sum(fullest), *fullest])
            time = format_time(option.seconds, "seconds")
            verdict = "" if option.fits else "too large"
            table.append([option.schedule, option.checkpoint, time, *sizes, verdict])
        lines = in_columns(table)
        rest = f"Memory is the fullest rank’s. All {len(self.options)} options are in .options."
        if self.best and self.best.cut:
            rest += f"\nThe best has cut={self.best.cut}."
        return "\n".join(
            [self.title, self.subtitle, self.headline, "", *lines, "", rest, *self.notes]
        )
