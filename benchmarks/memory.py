"""How time and memory grow with a trace, and how much memory a schedule saves a process."""

import statistics
import sys
import tempfile
import tracemalloc
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pipeviz as pv
from benchmarks.measuring import Figure, both, in_new_process, medians

_MIB = 2**20

# The growth of the process's peak resident memory over a step, after a tiny step has warmed it up.
_TRAIN = """
import pathlib, torch, pipeviz as pv
from pipeviz.workshop.models import mlp

def peak():  # not getrusage, whose figure a new process inherits from its parent
    return 1024 * int(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

pipe = pv.GPipe(mlp(64, 128), [16] * 4, devices="cpu", chunks=16, checkpoint={mode!r})
x = torch.randn(16 * 2048, 128)
pipe.step(x[:16], x[:16], torch.nn.functional.mse_loss, {schedule!r})
before = peak()
pipe.step(x, x, torch.nn.functional.mse_loss, {schedule!r})
print(peak() - before)
"""


def _round_trip(microbatches: int, path: Path) -> None:
    trace = pv.simulate(pv.Schedule.named("1f1b", 64, microbatches))
    trace.summary()
    trace.save(path)
    pv.load(path)


def scaling() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        sizes = [partial(_round_trip, count, Path(folder) / "run.json") for count in (1024, 102)]
        large, small = medians(*sizes, rounds=9, warm_up=1)
        peaks = []
        for work in sizes:
            tracemalloc.start()
            work()
            peaks.append(tracemalloc.get_traced_memory()[1] / _MIB)
            tracemalloc.stop()
    work, against = "simulate, analyse, save and load 131,072 tasks", "13,056 tasks"
    yield Figure(f"{work}: time", against, large / small, both(large, small), 12)
    yield Figure(f"{work}: memory", against, peaks[0] / peaks[1], _both_sizes(*peaks), 12)


def activations() -> Iterator[Figure]:
    def growth(schedule: str, mode: str) -> float:
        code = _TRAIN.format(schedule=schedule, mode=mode)
        return statistics.median(int(in_new_process(code)) for _ in range(3)) / _MIB

    plain = growth("gpipe", "never")
    for work, ours in (
        ("1F1B", growth("1f1b", "never")),
        ("GPipe with checkpointing", growth("gpipe", "except_last")),
    ):
        note = _both_sizes(ours, plain)
        yield Figure(f"peak process memory, {work}", "GPipe without", ours / plain, note, 0.4)


def _both_sizes(ours: float, theirs: float) -> str:
    return f"{ours:,.0f} MiB against {theirs:,.0f} MiB"


def measure() -> Iterator[Figure]:
    yield from scaling()
    if sys.platform == "linux":
        yield from activations()
