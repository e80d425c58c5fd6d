"""How runs, axes and quantities are put in words, so that the text and every view agree."""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

from pipeviz.schedules.actions import Action
from pipeviz.schedules.kinds import KINDS, Kind
from pipeviz.schedules.named import schedule_title
from pipeviz.trace.axes import check_axis
from pipeviz.trace.costs import Costs, duration
from pipeviz.trace.run import Run

BUBBLE_DEFINITION = "idle time ÷ total time"
_UPDATE_RULES = {
    "flush": "updates after a flush",
    "local": "each rank updates when it is done (optimizer bypass)",
    "stash": "updates after each backward, with weight stashing (PipeDream)",
    "2bw": "updates once per step, with two versions (PipeDream-2BW)",
}


class Axis(NamedTuple):
    """What to call an axis, whether its times are clocks or seconds, and what it assumes."""

    name: str
    unit: Literal["clocks", "seconds"]
    assumptions: str


def describe_axis(run: Run, axis: str) -> Axis:
    """What `axis` means for this run. For a simulation, every axis is the "simulated" one."""
    check_axis(axis)
    if run.is_simulated:
        assumptions = f"Simulated with {_costs_text(run)}. {run.costs.basis}".strip()
        return Axis("simulated", run.costs.unit, assumptions)
    if axis == "clock":
        return Axis(axis, "clocks", f"Recorded order, assumed costs: {_costs_text(run)}.")
    if axis == "measured":
        return Axis(axis, "seconds", "Measured starts and durations.")
    assumptions = "Measured durations, replayed as if each rank had its own device; transfers free."
    return Axis(axis, "seconds", assumptions)


def _costs_text(run: Run) -> str:
    costs = run.costs

    def of_kind(kind: Kind) -> str:
        each = [duration(costs, Action(stage, kind, 0)) for stage in range(len(run.stages) or 1)]
        low, high = format_cost(min(each), costs), format_cost(max(each), costs)
        return f"{kind} = {low}" if low == high else f"{kind} = {low} to {high}"

    present = {event.kind for event in run.events}
    parts = [of_kind(kind) for kind, rule in KINDS.items() if rule.name in present]
    if run.pairs and costs.overlapped is not None:
        parts.append(f"F&B = {format_cost(costs.overlapped, costs)}")
    return ", ".join([*parts, transfer_text(costs)])


def transfer_text(costs: Costs) -> str:
    """What a transfer takes: "transfer = 0.5", or "transfers free"."""
    if not costs.transfer:
        return "transfers free"
    return f"transfer = {format_cost(costs.transfer, costs)}"


def run_title(run: Run) -> str:
    """A heading, such as "1F1B · 4 stages × 8 micro-batches"."""
    if not run.stages:
        if run.source not in ("tensor", "model"):
            return "Outside a pipeline"
        return f"Autograd graph of {run.settings.get('model', '')}".removesuffix(" of ")
    stages = counted(len(run.stages), "stage")
    if run.ranks != len(run.stages):
        stages += f" on {counted(run.ranks, 'rank')}"
    microbatches = run.microbatches_per_step
    if run.is_marked:  # its numbers need not begin at 0
        microbatches = len({event.microbatch for event in run.events})
    sizes = [stages, counted(microbatches, "micro-batch")]
    if run.steps > 1:
        sizes.append(counted(run.steps, "step"))
    return f"{schedule_title(run.schedule)} · {' × '.join(sizes)}"


def run_subtitle(run: Run) -> str:
    """Where a run came from and how it was set up, such as "recorded on CPU · no checkpointing"."""
    devices = sorted({stage.device.split(":")[0].upper() for stage in run.stages} - {""})
    on = f" on {' and '.join(devices)}" if devices else ""
    processes = run.settings.get("processes")
    in_processes = f" in {counted(processes, 'process')}" if processes else ""
    origin = {
        "simulated": "simulated",
        "tensor": "read from a tensor",
        "distributed": f"recorded from {counted(run.ranks, 'process')}{on}",
        "marked": f"marked with pv.task{on}{in_processes}",
        "profiler": "read from profiler files",
    }.get(run.source, f"recorded{on}")
    checkpoint = {
        "always": "checkpoint all",
        "except_last": "checkpoint all but the last",
        "never": "no checkpointing",
    }.get(str(run.settings.get("checkpoint")))
    without = run.settings.get("without")
    parts = [
        origin,
        run.replicas > 1 and f"{run.replicas} copies of the model",
        _UPDATE_RULES.get(run.settings.get("update", "")),
        checkpoint,
        without and f"without {', '.join(without)}",
        run.settings.get("parallel") is False and "one task at a time",
        run.truncated and "recording cut short",
        run.failure and ("deadlocked" if run.stuck else "failed"),
    ]
    return " · ".join(part for part in parts if isinstance(part, str) and part)


def counted(number: int, noun: str) -> str:
    """A number with its noun: "1 stage", "4 micro-batches"."""
    ending = "" if number == 1 else "es" if noun.endswith(("ch", "s")) else "s"
    return f"{number:,} {noun}{ending}"


def listed(items: Iterable[object]) -> str:
    """Items as "a, b and c"."""
    *others, last = map(str, items)
    return f"{', '.join(others)} and {last}" if others else last


def in_columns(
    table: Sequence[Sequence[str]], justify: Callable[[str, int], str] = str.ljust
) -> list[str]:
    """A line for each row of a table, with the cells one below the other."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(justify, row, widths)).rstrip() for row in table]


def time_scale(span: float, unit: str) -> tuple[float, str]:
    """What to multiply times by to show a span of this length, and the unit that they then have."""
    if unit == "clocks":
        return 1, "clocks"
    return (1, "s") if span >= 1 else (1e3, "ms") if span >= 1e-3 or span == 0 else (1e6, "µs")


def format_time(time: float, unit: str) -> str:
    """A time with its unit: "21 clocks", "1.25 ms"."""
    if unit == "clocks":
        return f"{time:,.2f}".rstrip("0").rstrip(".") + (" clock" if time == 1 else " clocks")
    factor, name = time_scale(time, unit)
    return f"{_three_digits(time * factor)} {name}"


def format_cost(time: float, costs: Costs) -> str:
    """A time in the unit of these costs. Clocks are a bare number: "2", "1.25 ms"."""
    return format_time(time, "seconds") if costs.unit == "seconds" else f"{time:.4g}"


def format_bytes(size: float) -> str:
    """A size in binary units: "512 B", "1.5 MiB"."""
    for name in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{_three_digits(size)} {name}"
        size /= 1024
    return f"{_three_digits(size)} TiB"


def format_work(operations: float) -> str:
    """Floating-point operations in decimal units: "512 FLOP", "1.5 GFLOP"."""
    return in_thousands(operations, ("", "k", "M", "G", "T", "P", "E")) + "FLOP"


def in_thousands(number: float, names: Sequence[str]) -> str:
    """Three digits and the name of their power of 1,000: "6.74 billion", or "6.74 G"."""
    for name in names[:-1]:
        if number < 999.5:
            return f"{number:.3g} {name}"
        number = number / 1000
    return f"{number:.3g} {names[-1]}"


def _three_digits(number: float) -> str:
    return f"{number:.0f}" if number >= 100 else f"{number:.3g}"
