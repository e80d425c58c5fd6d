"""A run is everything known about one pipeline call. Every view is computed from one."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from pipeviz.schedules.actions import Action, Pair, Rows
from pipeviz.trace.costs import Costs
from pipeviz.trace.events import Event
from pipeviz.trace.graph import Graph

Source = Literal[
    "autograd",  # pipe(x), with autograd ordering the backward pass
    "step",  # pipe.step, under a schedule
    "handmade",  # fork, join, portals and checkpoints outside any pipeline: no stages, no tasks
    "model",  # a plain model, node by node: no stages, no tasks
    "tensor",  # only a graph, read off a tensor that nobody recorded: no events
    "marked",  # anyone's engine, with pv.task around its tasks
    "simulated",
    "distributed",  # a torch.distributed.pipelining job
    "profiler",  # read from torch.profiler files
]

# In order of precedence: a storage that a rank holds for two reasons counts under the first.
HoldingKind = Literal["parameters", "checkpoint_inputs", "activations", "skips", "in_transit"]

# How much of one layer's inside is described.
MAX_SUBMODULES = 2000
MAX_DEPTH = 16


@dataclass(frozen=True, slots=True)
class Layer:
    """A module: its name, its class, its repr, the source of its forward, and its submodules.

    A stage's layers have their full names in the model, such as "transformer.h.0". A child has
    only the last part of its name, such as "attn", and is left out of its parent's `text`.
    """

    name: str
    type: str
    text: str = ""
    source: str = ""
    children: tuple["Layer", ...] = ()


@dataclass(frozen=True, slots=True)
class Stage:
    """A run of consecutive layers, and where it ran.

    `glue` has the modules whose own forward runs between the layers; the model's name is "".
    A stage that lies on several ranks has `rank_by_microbatch`; `rank` is then that of the first.
    """

    rank: int
    device: str = ""
    layers: tuple[Layer, ...] = ()
    glue: tuple[Layer, ...] = ()
    rank_by_microbatch: tuple[int, ...] = ()

    @property
    def ranks(self) -> tuple[int, ...]:
        """Every rank that holds a copy of its weights."""
        return tuple(dict.fromkeys((self.rank, *self.rank_by_microbatch)))


def stages_of(rows: Rows) -> tuple[Stage, ...]:
    """Where the rows of a schedule put each stage."""
    ranks: dict[int, dict[int, int]] = {}
    for rank, row in enumerate(rows):
        for stage, _, microbatch in row:
            ranks.setdefault(stage, {})[microbatch] = rank
    each = (tuple(rank for _, rank in sorted(own.items())) for _, own in sorted(ranks.items()))
    return tuple(Stage(own[0], rank_by_microbatch=own if len(set(own)) > 1 else ()) for own in each)


class Moment(NamedTuple):
    """The start or the end of a task. Unlike a time, it means the same on every axis."""

    action: Action
    edge: Literal["start", "end"]


@dataclass(frozen=True, slots=True)
class Holding:
    """A stage kept a storage alive from one moment to another.

    Holdings with the same `storage` number are the same memory. `since` is None for what was
    there before the run; `until` is None, or names a task that never ran, for what outlived it.
    """

    kind: HoldingKind
    stage: int
    microbatch: int | None
    storage: int
    bytes: int
    label: str
    since: Moment | None = None
    until: Moment | None = None


@dataclass(frozen=True, slots=True)
class Failure:
    """What a run raised and, where it was inside a task, which task and layer."""

    error: str
    action: Action | None = None
    layer: str | None = None


@dataclass(frozen=True)
class Run:
    """One pipeline call, with the backward passes that went through it.

    `schedule` is the schedule's name ("gpipe" under autograd, "custom" for hand-written rows).
    `events` are in order of their start. `settings` holds JSON values only; the engine reports
    ``checkpoint``, ``parallel``, ``inplace``, ``without``, ``deferred_batch_norm`` and
    ``recompute_policy``. `truncated` says that the recording reached its limit during this run.
    `pairs` are the tasks that its schedule overlaps. `stuck` has what a deadlock kept from running,
    in the order of each rank's row.
    """

    source: Source
    schedule: str = ""
    stages: tuple[Stage, ...] = ()
    microbatches: int = 0
    settings: dict[str, Any] = field(default_factory=dict)
    events: tuple[Event, ...] = ()
    graph: Graph = field(default_factory=Graph)
    holdings: tuple[Holding, ...] = ()
    failure: Failure | None = None
    truncated: bool = False
    pairs: tuple[Pair, ...] = ()
    stuck: tuple[Action, ...] = ()

    @cached_property
    def ranks(self) -> int:
        """How many workers or devices the stages are spread over."""
        return max((rank for stage in self.stages for rank in stage.ranks), default=-1) + 1

    @cached_property
    def replicas(self) -> int:
        """The most ranks that one stage lies on."""
        return max((len(stage.ranks) for stage in self.stages), default=1)

    @property
    def steps(self) -> int:
        """How many training steps its micro-batches are numbered through."""
        return int(self.settings.get("steps", 1))

    @property
    def microbatches_per_step(self) -> int:
        """How many micro-batches one batch is cut into."""
        return max(self.microbatches // self.steps, 1)

    @cached_property
    def costs(self) -> Costs:
        """What a simulation was given. Any other run has the defaults, as on the clock axis."""
        return Costs(**self.settings.get("costs", {})) if self.is_simulated else Costs()

    @property
    def actions(self) -> list[Action]:
        """The action of each task, in order of their start."""
        return [action for event in self.events if (action := event.action)]

    def rank_of(self, stage: int, microbatch: int) -> int:
        """The rank that ran a stage's tasks for a micro-batch."""
        own = self.stages[stage]
        return own.rank_by_microbatch[microbatch] if own.rank_by_microbatch else own.rank

    @property
    def is_simulated(self) -> bool:
        """Whether its times come from costs, and not from a clock."""
        return self.source == "simulated"

    @property
    def is_marked(self) -> bool:
        """Whether an engine that is not ours ran it, so that we know only what `pv.task` saw."""
        return self.source == "marked"

    @property
    def in_lockstep(self) -> bool:
        """Whether forward went clock by clock, and autograd ordered the backward pass."""
        return self.source == "autograd"

    @property
    def has_handoffs(self) -> bool:
        """Whether the engine cut the graph between tasks, and carried the tensors across."""
        return self.source == "step"

    @property
    def usual_axis(self) -> str:
        """The axis to open on. People bring a real job for its times, not for its order."""
        return "measured" if self.across_processes else "clock"

    @property
    def across_processes(self) -> bool:
        """Whether each rank was a process of its own."""
        return self.source in ("distributed", "profiler") or "processes" in self.settings
