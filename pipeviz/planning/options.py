"""Simulates each schedule and checkpoint mode on the counted stages."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache, partial
from itertools import count
from math import inf
from typing import Literal, NamedTuple

from pipeviz.planning.counting import Counts, Memory
from pipeviz.planning.stages import StageCounts, bytes_by_place, cut_into, work_by_place
from pipeviz.schedules.actions import CHECKPOINT_MODES, Action, is_checkpointed
from pipeviz.schedules.kinds import Kind
from pipeviz.schedules.schedule import Schedule, named_schedules
from pipeviz.trace.costs import Costs
from pipeviz.trace.memory import byte_curves
from pipeviz.trace.run import Holding, HoldingKind, Moment
from pipeviz.trace.simulation import simulate
from pipeviz.trace.trace import Trace
from pipeviz.trace.wording import format_work

# The bytes of state for a weight. torch's own optimizers keep theirs in the weight's dtype.
OPTIMIZERS: dict[str, Callable[[Memory], int]] = {
    "adam": lambda weight: 2 * weight.bytes,
    "mixed_adam": lambda weight: (8 if weight.bytes == 4 * weight.numbers else 12) * weight.numbers,
    "momentum": lambda weight: weight.bytes,
    "sgd": lambda weight: 0,
}


@dataclass(frozen=True)
class Hardware:
    """One device: the `flops` that it sustains per second, and its `memory` in bytes.

    `bandwidth` is the bytes per second between neighbours.
    """

    flops: float
    memory: float
    bandwidth: float = inf

    def __post_init__(self) -> None:
        for name in (each.name for each in fields(self)):
            value = getattr(self, name)
            if isinstance(value, bool | str) or not hasattr(value, "__float__"):
                raise TypeError(f"{name} must be a number, such as 80e9, not {value!r:.40}")
            if not value > 0 or (name == "flops" and value == inf):
                raise ValueError(f"{name} must be a number above 0, not {value!r}")


class RankMemory(NamedTuple):
    """The bytes on one rank at its peak."""

    weights: int
    gradients: int
    optimizer: int
    activations: int


@dataclass(frozen=True)
class Option:
    """One way to run the job. `cut` names where each later stage starts, for `pv.pipeline`."""

    schedule: str
    checkpoint: str
    cut: list[str]
    seconds: float
    fits: bool
    memory: tuple[RankMemory, ...] = field(repr=False)
    trace: Trace = field(repr=False)

    @property
    def peak_bytes(self) -> tuple[int, ...]:
        """Everything that each rank holds at its peak."""
        return tuple(map(sum, self.memory))


@dataclass(frozen=True)
class Job:
    """A counted model, on so many ranks of some hardware."""

    counts: Counts
    ranks: int
    hardware: Hardware
    optimizer: str

    def options(self) -> tuple[Option, ...]:
        """The options, fastest first. If none fits, the model is also cut for even memory."""
        options = self._options(work_by_place(self.counts))
        if not any(option.fits for option in options):
            leaner = self._options(bytes_by_place(self.counts, self._bytes_for))
            cuts = [option.cut for option in options]
            options += [option for option in leaner if option.cut not in cuts]
        # Times that differ only by rounding are equal, and then less memory is better.
        options.sort(key=lambda option: (float(f"{option.seconds:.9g}"), max(option.peak_bytes)))
        return tuple(options)

    def can_fit(self) -> bool:
        """Whether an option that needs little fits: 1F1B, with every micro-batch checkpointed."""
        cut = self._cut(work_by_place(self.counts), self.ranks)
        # More micro-batches than this do not raise its peak.
        schedule = Schedule.named("1f1b", self.ranks, min(self.counts.microbatches, self.ranks + 2))
        return cut is not None and self._option(cut, schedule, "always").fits

    def _bytes_for(self, weight: Memory) -> int:
        """A weight itself, its gradient and its optimizer's state."""
        for_training = weight.bytes + OPTIMIZERS[self.optimizer](weight)
        return weight.bytes + (for_training if weight.has_gradient else 0)

    def _cut(self, sizes: list[int], stages: int) -> list[StageCounts] | None:
        # Blocks are opened so that each rank has a stage, but not so that it has several.
        return cut_into(self.counts, sizes, stages, splits_blocks=stages == self.ranks)

    def _options(self, sizes: list[int]) -> list[Option]:
        """Every named schedule that has one copy of the model, under every checkpoint mode."""
        cut_for = cache(partial(self._cut, sizes))
        if cut_for(self.ranks) is None:
            raise ValueError(
                f"this model cannot be cut into {self.ranks} stages, as each starts at a call of a "
                "submodule: plan for fewer ranks"
            )
        return [
            self._option(cut, schedule, mode)
            for schedule in named_schedules(self.ranks, self.counts.microbatches)
            if schedule.replicas == 1 and (cut := cut_for(schedule.stages))
            for mode in CHECKPOINT_MODES
        ]

    def _option(self, cut: list[StageCounts], schedule: Schedule, checkpoint: str) -> Option:
        run = simulate(schedule, self._costs(cut), checkpoint).run
        described = zip(run.stages, cut, strict=True)
        run = replace(
            run,
            stages=tuple(replace(stage, layers=own.layers) for stage, own in described),
            holdings=tuple(_holdings(cut, schedule, checkpoint)),
        )
        tasks, memory = Trace([run]).tasks(), []
        for row, curve in zip(schedule.rows, byte_curves(run, tasks), strict=True):
            own = {action.stage for action in row}
            trained = {it for stage in own for it in cut[stage].weights if it.has_gradient}
            state = sum(map(OPTIMIZERS[self.optimizer], trained))
            gradients = sum(weight.bytes for weight in trained)
            memory.append(RankMemory(curve.parameters, gradients, state, curve.peak))
        return Option(
            schedule.name,
            checkpoint,
            cut=[stage.layers[0].name for stage in cut[1:]],
            seconds=max(task.end for task in tasks),
            fits=max(map(sum, memory)) <= self.hardware.memory,
            memory=tuple(memory),
            trace=Trace([run]),
        )

    def _costs(self, cut: list[StageCounts]) -> Costs:
        flops = self.hardware.flops
        return Costs(
            # A task that took no time at all would hold no memory.
            forward=[max(stage.forward, 1) / flops for stage in cut],
            backward_input=[stage.backward_input / flops for stage in cut],
            backward_weight=[stage.backward_weight / flops for stage in cut],
            transfer=max(stage.outputs.total() for stage in cut) / self.hardware.bandwidth,
            unit="seconds",
            basis=f"An estimate, from counted work at {format_work(flops)}/s.",
        )


def _holdings(stages: Sequence[StageCounts], schedule: Schedule, mode: str) -> Iterator[Holding]:
    """What the engine would hold, and from when to when. `recording/ledger.py` has it for real."""
    numbers = count()
    storages = {weight: next(numbers) for stage in stages for weight in stage.weights}
    for j, stage in enumerate(stages):
        for weight in stage.weights:
            yield Holding("parameters", j, None, storages[weight], weight.bytes, "weights")
    split = {(j, i) for row in schedule.rows for j, kind, i in row if kind == "I"}

    def of_task(j: int, i: int) -> Iterator[tuple[HoldingKind, str, int, Moment, Moment]]:
        def at(kind: Kind, edge: Literal["start", "end"], stage: int = j) -> Moment:
            is_whole = kind in ("I", "W") and (stage, i) not in split
            return Moment(Action(stage, "B" if is_whole else kind, i), edge)

        own, drops = stages[j], is_checkpointed(mode, i, schedule.microbatches)
        if drops:
            yield "checkpoint_inputs", "input", own.inputs, at("F", "start"), at("R", "end")
        elif j > 0:
            yield "in_transit", "input", own.inputs, at("F", "start"), at("F", "end")
        made = at("R" if drops else "F", "start")
        yield "activations", f"stage {j}", own.saved, made, at("W", "end")
        of_loss = own.saved_by_loss - (0 if drops else own.saved_by_both)
        yield "activations", "loss", of_loss, at("F", "start"), at("W", "end")
        if (j, i) in split:
            kept = own.kept_for_weights
            yield "activations", "gradient kept for W", kept, at("I", "end"), at("W", "end")
        for k, size in own.outputs.items():
            kind: HoldingKind = "in_transit" if k == j + 1 else "skips"
            size -= 0 if drops else own.saved_outputs[k]
            yield kind, "output", size, at("F", "end"), at("F", "start", k)
            yield kind, "gradient", own.gradients[k], at("I", "end", k), at("I", "end")

    for j in range(len(stages)):
        for i in range(schedule.microbatches):
            for kind, label, size, since, until in of_task(j, i):
                if size:
                    yield Holding(kind, j, i, next(numbers), size, label, since, until)
