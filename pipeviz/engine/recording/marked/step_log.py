"""What is known of each step of another engine, and the `Run` that it comes to."""

import hashlib
import platform
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

import torch

from pipeviz.engine import torch_internals
from pipeviz.engine.graph.walk import leaf_of, walk
from pipeviz.engine.recording.capture import GraphCapture
from pipeviz.engine.recording.entries import Entry
from pipeviz.engine.recording.marked.layers import LayerNames
from pipeviz.engine.recording.timer import HOST, Clock
from pipeviz.engine.recording.visits import VisitLog
from pipeviz.engine.torch_internals import Node
from pipeviz.schedules.actions import Action
from pipeviz.schedules.checks import MAX_ACTIONS
from pipeviz.schedules.kinds import Kind
from pipeviz.trace.axes import with_clocks
from pipeviz.trace.graph import Graph
from pipeviz.trace.marked.early import with_early_tasks_noted
from pipeviz.trace.marked.placing import placed, with_handoffs, with_stages
from pipeviz.trace.run import Failure, Run, Stage
from pipeviz.trace.visits import with_failed_node

if TYPE_CHECKING:
    from pipeviz.engine.recording.recording import Recording

_MADE = "pipeviz.made"


@dataclass(eq=False)
class Cell:
    """One stage's work on one micro-batch, through all its tasks."""

    log: "StepLog"
    stage: int
    microbatch: int
    rank: int
    device: torch.device | None = None
    clock: Clock = HOST
    version: int = 0  # of the weights that its graph was made with
    has_nodes: bool = False
    marked_backward: Action | None = None  # the B, I or W that is running under a mark
    inferred: dict[Kind, Entry] = field(default_factory=dict)  # its latest tasks with no mark
    nodes_run: set[int] = field(default_factory=set)  # in those tasks

    def action(self, kind: Kind) -> Action:
        return Action(self.stage, kind, self.microbatch)


class Made(NamedTuple):
    """The note on a node that was made inside a task."""

    cell: Cell
    layer: str | None


def made_of(node: Node) -> Made | None:
    return node.metadata.get(_MADE)


def note_made(node: Node, made: Made) -> bool:
    """Put the note on a node. False if it has one."""
    made.cell.has_nodes = True
    return node.metadata.setdefault(_MADE, made) is made


class StepLog:
    """One step. All threads hold `lock` while they write here."""

    def __init__(
        self,
        recording: "Recording",
        lock: threading.RLock,
        marked_backward: Callable[[], Action | None],
    ) -> None:
        self.is_truncated = False
        self.backward_has_raised = False
        self.actions: set[Action] = set()
        self.in_backward: set[int] = set()  # the micro-batches that have got that far
        self.names = LayerNames(recording.model)
        self.visits = VisitLog(self._task_that_runs)
        self._recording, self._lock, self._marked_backward = recording, lock, marked_backward
        self._cells: dict[tuple[int, int], Cell] = {}
        self._size = 0, 0  # stages and micro-batches
        self._entries: dict[Entry, Action] = {}
        self._failure: Failure | None = None
        self._parameters: dict[int, tuple[str, int]] = {}
        self._capture = GraphCapture(self._parameters, whole=True, visits=self.visits)
        self._made: dict[int, Made] = {}
        self._to_time_of_day = time.time() - time.perf_counter()

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def cell(self, action: Action, rank: int | None) -> Cell:
        """The cell of a task. All its tasks have the rank of the first."""
        stage, _, microbatch = action
        if (stage, microbatch) not in self._cells:
            stages, microbatches = max(self._size[0], stage + 1), max(self._size[1], microbatch + 1)
            if stages * microbatches > MAX_ACTIONS:
                raise ValueError(
                    f"task {action} would make this step {stages:,} stages × {microbatches:,} "
                    f"micro-batches, and the limit is {MAX_ACTIONS:,} in all: number the "
                    "micro-batches from 0 in each step"
                )
            self._size = stages, microbatches
            own_rank = stage if rank is None else rank
            self._cells[stage, microbatch] = Cell(self, stage, microbatch, own_rank)
        cell = self._cells[stage, microbatch]
        if rank not in (None, cell.rank):
            raise ValueError(
                f"task {action} has rank={rank}, but stage {stage} has micro-batch {microbatch} on "
                f"rank {cell.rank}. Give the same rank= to all its tasks for that micro-batch"
            )
        return cell

    def add(self, action: Action, clock: Clock, **details: object) -> Entry:
        """A new task, which has not begun yet."""
        entry = Entry(action.rule.name, action.rule.phase, None, [], details=details, clock=clock)
        self._entries[entry] = action
        self.actions.add(action)
        if action.rule.takes_gradient:
            self.in_backward.add(action.microbatch)
        self._recording.spend(self, 1)
        return entry

    def fail(self, entry: Entry, error: str, layer: str | None) -> None:
        entry.details["error"] = error
        self._failure = self._failure or Failure(error, self._entries[entry], layer)

    def capture(self, roots: Sequence[Node], made_by: Callable[[Node], Made | None]) -> None:
        """Add to the graph what leads to `roots`."""
        new = walk(roots, lambda node: self._capture.index(node) is None)
        notes = {node: made for node in new if (made := made_by(node)) and made.cell.log is self}
        for node, made in notes.items():
            for source, _ in node.next_functions:
                if source is not None and (leaf := leaf_of(source)) is not None:
                    # Ids are used again, so an old one must not stay.
                    self._parameters.pop(id(leaf), None)
                    if home := self.names.home_of(leaf, made.cell.stage):
                        self._parameters[id(leaf)] = home
        with torch_internals.unseen():
            self._capture.add(roots)
        for node, made in notes.items():
            if (index := self._capture.index(node)) is not None:
                self._made[index] = made
        self._recording.spend(self, len(new))

    def _task_that_runs(self, index: int) -> Action | None:
        made = self._made.get(index)
        action = made.cell.marked_backward if made else self._marked_backward()
        return action if action in self.actions else None

    def _with_all_visits(self, graph: Graph) -> Graph:
        """A node that ran under no mark is part of its own B. One that raised has a visit too."""
        visits = (
            v._replace(task=v.task or graph.nodes[v.node].backward_task) for v in graph.visits
        )
        graph = replace(graph, visits=tuple(visits))
        failed = self._failure and self._failure.action
        if not failed or not self.backward_has_raised:
            return graph
        return with_failed_node(graph, failed._replace(kind="B") if failed.kind == "R" else failed)

    def run(self, origin: float, error: str | None) -> Run:
        """What has happened so far, timed from `origin`."""
        with self._lock:
            events = [
                replace(entry.event(origin), stage=action.stage, microbatch=action.microbatch)
                for entry, action in self._entries.items()
                if entry.marks
            ]
            made = {at: ((c.stage, c.microbatch), layer) for at, (c, layer) in self._made.items()}
            graph, cells = self._capture.graph(), dict(self._cells)
            described = {
                stage: Stage(cell.rank, str(cell.device or ""), tuple(self.names.layers[stage]))
                for (stage, _), cell in reversed(cells.items())
            }
        if not events:  # its first task was refused
            return Run("handmade")
        graph = self._with_all_visits(with_handoffs(placed(graph, made)))
        if not any(event.details.get("version") for event in events):
            for event in events:
                event.details.pop("version", None)
        run = Run(
            "marked",
            "Own engine",
            settings={
                "began": origin + self._to_time_of_day,
                "counter": origin,
                "machine": _machine(),
            },
            events=tuple(sorted(events, key=lambda event: event.start)),
            graph=graph,
            failure=self._failure,
            truncated=self.is_truncated,
        )
        run = with_stages(run, {at: cell.rank for at, cell in cells.items()}, described)
        return with_clocks(with_early_tasks_noted(run))


def _machine() -> str:
    """The same for all processes that share a clock. A hash, as traces get passed on."""
    return hashlib.sha256(platform.node().encode(errors="replace")).hexdigest()[:8]


class Steps:
    """The logs of a recording's steps, and the step that each copy of a stage has got to.

    Nobody says where a step ends. It shows when a stage runs the same forward again. Each stage
    moves on by itself, so one may begin a step while another still ends the last.
    """

    def __init__(self, new_log: Callable[[], StepLog]) -> None:
        self._new_log = new_log
        self._logs: list[StepLog] = []
        self._reached: dict[tuple[int, int | None], int] = {}  # by stage and rank

    def log_for(self, action: Action, rank: int | None) -> StepLog:
        """The step that a task belongs to, which may be a new one."""
        if action.kind != "F" and (log := self._with_forward_of(action, rank)):
            return log
        at = self._reached.get((action.stage, rank), 0)
        while at < len(self._logs) and not self._has_room(at, action):
            at += 1
        if at == len(self._logs):
            self._logs.append(self._new_log())
        self._reached[action.stage, rank] = at
        return self._logs[at]

    def has_run(self, action: Action) -> bool:
        return any(action in log.actions for log in reversed(self._logs))

    def _with_forward_of(self, action: Action, rank: int | None) -> StepLog | None:
        """The step of the latest such forward, unless that is done with and the stage moved on."""
        forward = action._replace(kind="F")
        for at in reversed(range(len(self._logs))):
            if forward in (log := self._logs[at]).actions:
                has_moved_on = at < self._reached.get((action.stage, rank), 0)
                return None if has_moved_on and action in log.actions else log
        return None

    def _has_room(self, at: int, action: Action) -> bool:
        log, is_latest = self._logs[at], at == len(self._logs) - 1
        is_over = log.has_failed or action.microbatch in log.in_backward
        return action not in log.actions and (is_latest or not is_over)
