"""`trace.diagnose()`: where a step's time goes, and what would shorten it.

causes.py    splits the time, by replaying the recorded order with other durations
what_if.py   predicts the time and the memory of the same job, set up another way
layers.py    guesses each layer's time, so that the cut can move
advice.py    the changes that are tried
"""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from pipeviz.disk import PathLike
from pipeviz.trace.diagnosis.advice import Advice, advise, can_try_changes
from pipeviz.trace.diagnosis.causes import CAUSES, Steps
from pipeviz.trace.run import Run
from pipeviz.trace.wording import counted, format_time, listed, run_title

_NOTABLY_SLOWER = 1.1
_NOTABLE_SHARE = 0.005  # of a step
_NOT_TRIED = (
    "No other cut or schedule was tried. That takes passes of one training step each, with the "
    "tasks of all ranks."
)


class Diagnosis:
    """Why a step takes as long as it does. It prints, and displays as a bar and a table.

    `seconds` has the time of each cause, per step and rank, and they add up to `step_seconds`.
    A cause can be negative: uneven times may happen to fit together well. `cause` is the
    largest other than work. A simulation in clocks has clocks for seconds; `unit` says which.
    """

    def __init__(self, runs: Sequence[Run]) -> None:
        self._steps = steps = Steps(runs)
        self.unit, self.seconds = steps.unit, steps.split()
        self.step_seconds = sum(self.seconds.values())
        self.cause = max(list(CAUSES)[1:], key=self.seconds.__getitem__)
        self.stage_seconds = steps.work_by_stage()
        self.slowest_stage = self.stage_seconds.index(max(self.stage_seconds))

    @cached_property
    def advice(self) -> tuple[Advice, ...]:
        """Changes that would help, best first. Each is predicted alone, from the job as it is."""
        return advise(self._steps, self.seconds)

    @property
    def notes(self) -> tuple[str, ...]:
        """What the figures rest on, and what they leave out."""
        notes = list(self._steps.notes())
        if min(map(self.share, ("uneven_stages", "uneven_microbatches"))) <= -_NOTABLE_SHARE:
            notes.append("A negative cause saves time: uneven tasks happened to fit together well.")
        if not can_try_changes(self._steps):
            notes.append(_NOT_TRIED)
        for assumption in dict.fromkeys(advice.assumes for advice in self.advice if advice.assumes):
            numbers = [n for n, it in enumerate(self.advice, 1) if it.assumes == assumption]
            subject = "Change {} assumes" if len(numbers) == 1 else "Changes {} assume"
            notes.append(f"{subject.format(listed(numbers))} {assumption}.")
        return tuple(notes)

    @property
    def title(self) -> str:
        """What was run."""
        return run_title(self._steps.run)

    @property
    def slow_stage_ratio(self) -> float | None:
        """The slowest stage's work against the mean of the others', if that is worth a word."""
        slowest, others = max(self.stage_seconds), sorted(self.stage_seconds)[:-1]
        ratio = slowest * len(others) / sum(others) if any(others) else 0
        return ratio if ratio >= _NOTABLY_SLOWER else None

    @property
    def headline(self) -> str:
        """The finding, in two or three sentences."""
        idle = 1 - self.share("work")
        text = f"A step takes {self.time(self.step_seconds)}, and ranks idle for {idle:.0%} of it."
        if self.share(self.cause) >= _NOTABLE_SHARE:
            text += f" The largest cause is {CAUSES[self.cause].phrase}."
        if ratio := self.slow_stage_ratio:
            text += f" Stage {self.slowest_stage} works {ratio:.1f} times as long as the others."
        return text

    def share(self, cause: str) -> float:
        """A cause's part of the step."""
        return self.seconds[cause] / self.step_seconds if self.step_seconds else 0.0

    def time(self, seconds: float) -> str:
        """A time in words, in this diagnosis's unit."""
        if abs(seconds) <= 1e-9 * self.step_seconds:
            return "0"
        return ("−" if seconds < 0 else "") + format_time(abs(seconds), self.unit)

    def save(self, path: PathLike, **options: Any) -> Path:
        """Write its picture as SVG, PNG or PDF. It takes `theme`, `title` and `number_from`."""
        from pipeviz.views.diagnosis import plot_diagnosis

        return plot_diagnosis(self, **options).save(path)

    def cells(self, cause: str) -> tuple[str, str]:
        """A cause's time and share, for a table."""
        if cause == "between_steps" and not (self._steps.gaps or self._steps.run.is_simulated):
            return "unknown", ""
        percent = f"{round(100 * self.share(cause))}%"
        return self.time(self.seconds[cause]), percent.replace("-", "−")

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> dict[str, Any]:
        from pipeviz.views.diagnosis import plot_diagnosis

        return {
            "text/plain": repr(self),
            **plot_diagnosis(self)._repr_mimebundle_(include, exclude),
        }

    def __repr__(self) -> str:
        lines = [f"{self.title}, {counted(len(self._steps.passes), 'pass')}", self.headline, ""]
        for name, cause in CAUSES.items():
            time, share = self.cells(name)
            lines.append(f"  {cause.title:<22}{time:>13}{share:>6}".rstrip())
        lines.append(
            "\nWhat would help, best first:" if self.advice else "\nNo change that was tried helps."
        )
        lines += [
            f"  {number}. {advice.sentence} Predicted: {self.time(advice.seconds)} a step, "
            f"with {advice.memory_in_words}."
            for number, advice in enumerate(self.advice, 1)
        ]
        return "\n".join([*lines, "", *self.notes]).rstrip()
