"""What each kind of work costs: the one thing that a simulation needs beside its schedule."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, Literal

from pipeviz.schedules.actions import Action

if TYPE_CHECKING:
    from pipeviz.trace.trace import Trace

Cost = float | Sequence[float]

_MAX_COST = 1e11
_MAX_BYTES = 1e15

# The times that may differ from stage to stage. All the sizes may.
PER_STAGE = ("forward", "backward_input", "backward_weight", "recompute", "optimizer")
SIZES = ("activation_bytes", "after_input_bytes", "checkpoint_bytes", "parameter_bytes")


@dataclass(frozen=True)
class Costs:
    """How long each kind of task takes, as one number or as one per stage.

    A full backward costs `backward_input` + `backward_weight`, and a recompute as much as the
    forward unless `recompute` is given. `transfer` is one number: how long a tensor takes to reach
    another rank, while both ranks are free to work. `unit` is "clocks" or "seconds".

    With `activation_bytes`, what a forward keeps for one micro-batch, a simulation has its memory
    in bytes. `after_input_bytes` of them are left after I, until W: all, unless it is given. A
    checkpointed forward keeps only `checkpoint_bytes`. `parameter_bytes` are a stage's weights.

    `optimizer` is one update of a stage's weights. `overlapped` is the papers' F&B: one number, the
    time of a forward and a backward that a schedule pairs. Unless it is given, that is F + B.

    `basis` says what costs from a run assume. Such costs fit any number of stages.
    """

    forward: Cost = 1
    backward_input: Cost = 1
    backward_weight: Cost = 1
    transfer: float = 0
    recompute: Cost | None = None
    unit: Literal["clocks", "seconds"] = "clocks"
    activation_bytes: Cost | None = None
    after_input_bytes: Cost | None = None
    checkpoint_bytes: Cost | None = None
    parameter_bytes: Cost | None = None
    optimizer: Cost = 0
    overlapped: float | None = None
    basis: str = field(default="", compare=False, kw_only=True)

    def __post_init__(self) -> None:
        for name in PER_STAGE:
            if name != "recompute" or self.recompute is not None:
                object.__setattr__(self, name, _cost(name, getattr(self, name)))
        object.__setattr__(self, "transfer", _number("transfer", self.transfer, "one number"))
        if self.overlapped is not None:
            overlapped = _number("overlapped", self.overlapped, "one number")
            object.__setattr__(self, "overlapped", overlapped)
        if self.unit not in ("clocks", "seconds"):
            raise ValueError(f"unit must be 'clocks' or 'seconds', not {self.unit!r}")
        for name in SIZES:
            if getattr(self, name) is not None:
                object.__setattr__(self, name, _cost(name, getattr(self, name), _bytes))
        _check_sizes(self)

    @classmethod
    def from_trace(
        cls, trace: "Trace", *, stages: int | None = None, microbatches: int | None = None
    ) -> "Costs":
        """The median working time of each kind of task on each stage, over passes like the last.

        Where a run did not split its backward, I and W get half each. Transfers are measured if
        ranks were processes or had devices of their own. A simulation gives back its own costs.

        `stages` cuts the same model, and `microbatches` the same batch, into another number.
        """
        from pipeviz.trace.measured_costs import costs_of  # it builds on this file

        return costs_of(trace, stages, microbatches)


def check_costs(costs: Costs | None) -> Costs:
    """The costs that a user gave, or the default ones."""
    if not isinstance(costs, Costs | None):
        raise TypeError(f"costs must be a pv.Costs, not {costs!r:.40}")
    return costs or Costs()


def duration(costs: Costs, action: Action) -> float:
    """How long an action takes."""
    return sum(cost_of(costs, name, action.stage) for name in action.rule.costs)


def cost_of(costs: Costs, name: str, stage: int) -> float:
    """One field of the costs, on one stage."""
    cost = getattr(costs, name)
    if name == "recompute" and cost is None:
        cost = costs.forward
    return cost if isinstance(cost, int | float) else cost[stage]


def bytes_of(costs: Costs, name: str, stage: int) -> int:
    """One of the `SIZES`, on one stage."""
    if getattr(costs, name) is None:
        return bytes_of(costs, "activation_bytes", stage) if name == "after_input_bytes" else 0
    return int(cost_of(costs, name, stage))


def stages_given(costs: Costs, names: Iterable[str] = PER_STAGE + SIZES) -> int | None:
    """For how many stages these fields are listed; None if each is one number."""
    each = (getattr(costs, name) for name in names)
    return next((len(cost) for cost in each if isinstance(cost, tuple)), None)


def check_stage_count(costs: Costs, stages: int) -> None:
    """Raise a ValueError if costs given per stage are for another number of stages."""
    for name in PER_STAGE + SIZES:
        cost = getattr(costs, name)
        if isinstance(cost, tuple) and len(cost) != stages:
            raise ValueError(
                f"the costs give {name} for {len(cost)} stages, but the schedule has {stages}: "
                "give one number or one per stage, or choose ranks so that "
                f"ranks × stages per rank = {len(cost)}. Costs.from_trace(trace, stages={stages}) "
                "carries a trace's costs over"
            )


def fitted(costs: Costs, stages: int) -> Costs:
    """The costs for a schedule with so many stages. Those from a run carry over to it."""
    if costs.basis and (old := stages_given(costs)):
        costs = for_stages(costs, old, stages)
    check_stage_count(costs, stages)
    return costs


def for_stages(costs: Costs, old: int, new: int) -> Costs:
    """The costs of the same model, cut into `new` stages in place of `old`."""
    if old == new:
        return costs

    def change(cost: Cost) -> Cost:
        return cost * old / new if isinstance(cost, int | float) else spread(cost, new)

    assumption = f"For {new} stages, each of the {old} is taken to have its work spread evenly."
    return _changed(costs, (*PER_STAGE, *SIZES, "overlapped"), change, assumption)


def for_microbatches(costs: Costs, old: int, new: int) -> Costs:
    """The costs of the same batch, cut into `new` micro-batches in place of `old`."""
    if old == new:
        return costs
    assumption = (
        f"For the same batch in {new} micro-batches, not {old}, a task’s time is taken to be in "
        "proportion to its rows."
    )
    of_weights = {"optimizer", "parameter_bytes"}
    names = {*PER_STAGE, *SIZES, "overlapped", "transfer"} - of_weights
    return _changed(costs, names, partial(scaled, by=old / new), assumption)


def scaled(cost: Any, by: float) -> Any:
    """One cost, or one per stage, times a factor. A cost that is not given stays None."""
    if isinstance(cost, Sequence):
        return [by * each for each in cost]
    return cost and by * cost


def spread(amounts: Sequence[float], parts: int) -> list[float]:
    """The same total in so many parts, if each amount lies evenly along its own piece.

    `spread([2, 6], 4)` is `[1, 1, 3, 3]`, and `spread([2, 6], 1)` is `[8]`.
    """
    totals = list(accumulate(amounts, initial=0.0))

    def up_to(edge: int) -> float:
        whole, rest = divmod(edge * len(amounts), parts)
        return totals[whole] + (amounts[whole] * rest / parts if rest else 0)

    return [max(0.0, end - start) for start, end in pairwise(map(up_to, range(parts + 1)))]


def _changed(
    costs: Costs, names: Iterable[str], change: Callable[[Cost], Cost], assumption: str
) -> Costs:
    values: dict[str, Any] = {}
    for name in names:
        if (cost := getattr(costs, name)) is not None:
            values[name] = cost = change(cost)
            if name in SIZES:
                values[name] = round(cost) if isinstance(cost, int | float) else [*map(round, cost)]
    return replace(costs, **values, basis=f"{costs.basis} {assumption}".strip())


def _check_sizes(costs: Costs) -> None:
    given = {name: size for name in SIZES if (size := getattr(costs, name)) is not None}
    if not given:
        return
    if costs.activation_bytes is None:
        raise ValueError(
            f"{next(iter(given))} needs activation_bytes too: what a forward keeps for backward"
        )
    counts = {name: len(size) for name, size in given.items() if isinstance(size, tuple)}
    if len(set(counts.values())) > 1:
        listed = ", but ".join(f"{name} for {count} stages" for name, count in counts.items())
        raise ValueError(f"the costs give {listed}: give one number, or one per stage")
    stages = range(max(counts.values(), default=1))
    if not any(bytes_of(costs, "activation_bytes", stage) for stage in stages):
        raise ValueError(
            "activation_bytes is 0 on every stage: leave it out to count micro-batches"
        )
    for stage in stages:
        whole = bytes_of(costs, "activation_bytes", stage)
        if (left := bytes_of(costs, "after_input_bytes", stage)) > whole:
            raise ValueError(
                "after_input_bytes is the part of activation_bytes that is left after I, so it "
                f"cannot be larger: on stage {stage} that is {left:,} of {whole:,}"
            )


def check_number(name: str, value: Any, expected: str = "a number") -> float:
    """Return `value` as an int or a float, or raise a TypeError."""
    is_scalar = hasattr(value, "__float__") and getattr(value, "ndim", 0) == 0
    if isinstance(value, bool) or not is_scalar:
        raise TypeError(f"{name} must be {expected}, not {value!r:.40}")
    return value if isinstance(value, int) else float(value)


def _number(name: str, value: Any, expected: str, most: float = _MAX_COST) -> float:
    if not 0 <= (number := check_number(name, value, expected)) <= most:
        raise ValueError(f"{name} must be between 0 and {most:g}, not {value!r:.40}")
    return number


def _bytes(name: str, value: Any, expected: str) -> int:
    size = _number(name, value, expected, _MAX_BYTES)
    # Rounding a third of a megabyte is harmless. Rounding 0.37 would lose what was meant.
    if abs(round(size) - size) > size / 1000:
        raise ValueError(
            f"{name} must be a whole number of bytes, not {size:g}; to give shares, scale all "
            "the sizes up, as in activation_bytes=1000, after_input_bytes=370"
        )
    return round(size)


def _cost(name: str, value: Any, read: Callable[[str, Any, str], float] = _number) -> Cost:
    expected = "a number, or a list with one per stage"
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | dict | set):
        return tuple(read(name, entry, expected) for entry in value)
    return read(name, value, expected)
