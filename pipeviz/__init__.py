"""pipeviz: run a real PyTorch pipeline, record what it did, and look at it.

Names load on first use, so that opening and drawing a saved trace never imports torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from pipeviz.engine import (
        Chunk,
        GPipe,
        NoChunk,
        Pipe,
        WithDevice,
        is_checkpointing,
        is_recomputing,
        release,
    )
    from pipeviz.engine.balance import balance_by_size, balance_by_time
    from pipeviz.engine.checkpoint import checkpoint
    from pipeviz.engine.dependency import fork, join
    from pipeviz.engine.pipeline import pipeline
    from pipeviz.engine.recording import record
    from pipeviz.engine.recording.marked import task
    from pipeviz.engine.skip import Namespace, pop, skippable, stash, verify_skippables
    from pipeviz.engine.skip.portal import Portal
    from pipeviz.engine.stream import default_stream
    from pipeviz.engine.verify import verify
    from pipeviz.live.graphs import plot_graph
    from pipeviz.live.model import plot_model
    from pipeviz.live.playground import playground
    from pipeviz.planning import Hardware, plan
    from pipeviz.schedules.cycles import clock_cycles
    from pipeviz.schedules.schedule import Schedule
    from pipeviz.searching import search
    from pipeviz.trace.costs import Costs
    from pipeviz.trace.files import load
    from pipeviz.trace.simulation import simulate
    from pipeviz.trace.trace import Trace
    from pipeviz.views.builder import builder
    from pipeviz.views.comparison import compare
    from pipeviz.views.explorer import explore
    from pipeviz.views.frontier import plot_frontier
    from pipeviz.views.memory import plot_memory
    from pipeviz.views.portals import plot_portals
    from pipeviz.views.timeline import plot_timeline

_EXPORTS = {
    "schedules.cycles": ("clock_cycles",),
    "schedules.schedule": ("Schedule",),
    "trace.costs": ("Costs",),
    "trace.files": ("load",),
    "searching": ("search",),
    "trace.simulation": ("simulate",),
    "trace.trace": ("Trace",),
    "engine.balance": ("balance_by_size", "balance_by_time"),
    "engine.checkpoint": ("checkpoint",),
    "engine.dependency": ("fork", "join"),
    "engine": (
        "Chunk",
        "GPipe",
        "NoChunk",
        "Pipe",
        "WithDevice",
        "is_checkpointing",
        "is_recomputing",
        "release",
    ),
    "engine.pipeline": ("pipeline",),
    "engine.recording": ("record",),
    "engine.recording.marked": ("task",),
    "engine.skip": ("Namespace", "pop", "skippable", "stash", "verify_skippables"),
    "engine.skip.portal": ("Portal",),
    "engine.stream": ("default_stream",),
    "engine.verify": ("verify",),
    "views.builder": ("builder",),
    "views.comparison": ("compare",),
    "views.explorer": ("explore",),
    "views.frontier": ("plot_frontier",),
    "views.memory": ("plot_memory",),
    "views.portals": ("plot_portals",),
    "views.timeline": ("plot_timeline",),
    "planning": ("Hardware", "plan"),
    "live.graphs": ("plot_graph",),
    "live.model": ("plot_model",),
    "live.playground": ("playground",),
}

__all__ = [
    "Chunk",
    "Costs",
    "GPipe",
    "Hardware",
    "Namespace",
    "NoChunk",
    "Pipe",
    "Portal",
    "Schedule",
    "Trace",
    "WithDevice",
    "balance_by_size",
    "balance_by_time",
    "builder",
    "checkpoint",
    "clock_cycles",
    "compare",
    "default_stream",
    "explore",
    "fork",
    "is_checkpointing",
    "is_recomputing",
    "join",
    "load",
    "pipeline",
    "plan",
    "playground",
    "plot_frontier",
    "plot_graph",
    "plot_memory",
    "plot_model",
    "plot_portals",
    "plot_timeline",
    "pop",
    "record",
    "release",
    "search",
    "simulate",
    "skippable",
    "stash",
    "task",
    "verify",
    "verify_skippables",
]


def __getattr__(name: str) -> Any:
    if name in ("engine", "distributed"):
        return import_module(f"pipeviz.{name}")
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(import_module(f"pipeviz.{module}"), name)
    raise AttributeError(f"module 'pipeviz' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
