"""Hears the marks of one recording from all threads, and finds the backwards that have none."""

import itertools
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING

from pipeviz.engine import torch_internals
from pipeviz.engine.graph.plumbing import Gradient
from pipeviz.engine.graph.tagging import tag_of
from pipeviz.engine.graph.walk import walk
from pipeviz.engine.recording.describe import error_text
from pipeviz.engine.recording.entries import Entry
from pipeviz.engine.recording.marked.forward_watch import ForwardWatch
from pipeviz.engine.recording.marked.running import Running, RunningTasks
from pipeviz.engine.recording.marked.step_log import Cell, Made, StepLog, Steps
from pipeviz.engine.runtime.task_id import assigned
from pipeviz.engine.torch_internals import Node
from pipeviz.schedules.actions import Action
from pipeviz.schedules.kinds import Kind

if TYPE_CHECKING:
    from pipeviz.engine.recording.recording import Recording

_own_marker: ContextVar["Marker | None"] = ContextVar("marker", default=None)
_open_markers: list["Marker"] = []


def current_marker() -> "Marker | None":
    """That of this thread's recording. A thread that has none joins the latest that is open."""
    own, open_ones = _own_marker.get(), _open_markers[:]
    return own if own in open_ones else open_ones[-1] if open_ones else None


@contextmanager
def hearing_marks(recording: "Recording") -> Iterator[None]:
    """Inside this block, `pv.task` reports to `recording`."""
    marker = Marker(recording)
    _open_markers.append(marker)
    try:
        with assigned(_own_marker, marker):
            yield
    finally:
        _open_markers.remove(marker)
        marker.close()


class Marker:
    """It costs nothing until the first mark."""

    def __init__(self, recording: "Recording") -> None:
        self._recording, self._lock = recording, threading.RLock()
        self._running = RunningTasks()
        self._steps = Steps(self._new_log)
        self._forwards = ForwardWatch(self._running, self._lock, self._hook)
        self._hooks: ExitStack | None = None
        self._is_closed = False
        self._updates: Counter[tuple[int, int]] = Counter()  # by stage and rank
        self._node_keys = itertools.count()
        self._last_error: tuple[int, str] | None = None

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._hooks:
                self._hooks.close()

    @property
    def _is_listening(self) -> bool:
        return self._recording.is_listening and not self._is_closed

    # ---- Marks

    def begin(self, action: Action, rank: int | None, version: int | None) -> Running | None:
        """A marked block begins. None if it is not recorded, or only repeats the mark around it."""
        with self._lock:
            if not self._is_listening:
                return None
            if action.kind == "F" and self._is_run_again(action):
                action = action._replace(kind="R")
            if (around := self._running.innermost()) and around.action == action:
                around.entry.details.pop("inferred", None)
                return None
            cell = self._steps.log_for(action, rank).cell(action, rank)
            task = Running(cell, action, self._new_entry(cell, action, version))
            if action.rule.phase == "backward":
                cell.marked_backward = action
            task.scope.enter_context(self._recording.running_a_pipeline())
            self._running.push(task)
            # A forward under no_grad leaves no graph. Then the recompute makes the only one.
            if action.kind == "F" or (action.kind == "R" and not cell.has_nodes):
                self._forwards.begin(task)
            return task

    def end(self, task: Running, error: BaseException | None) -> None:
        """A marked block ends, or one node of a task that has no mark."""
        with self._lock:
            self._running.remove(task)
            task.scope.close()
            if task.cell.marked_backward == task.action:
                task.cell.marked_backward = None
            if error is not None and not _is_normal_end(error):
                # The tasks around the one that raised only pass its error on.
                last, self._last_error = self._last_error, (id(error), error_text(error))
                if last != self._last_error:
                    task.cell.log.fail(task.entry, error_text(error), task.layer)
            self._forwards.end(task)

    def _is_run_again(self, forward: Action) -> bool:
        """Whether a checkpoint calls the marked code a second time, during backward."""
        around = self._running.innermost()
        if around and around.action != forward and around.action._replace(kind="F") == forward:
            return True
        return torch_internals.backward_pass_id() is not None and self._steps.has_run(forward)

    def _new_entry(self, cell: Cell, action: Action, version: int | None = None) -> Entry:
        self._last_error = None
        copy = cell.stage, cell.rank
        self._updates[copy] += action.rule.changes_weights
        if action.rule.phase in ("forward", "recompute"):
            cell.version = self._updates[copy] if version is None else version
        if version is None:  # autograd uses the weights that were saved with the graph
            version = self._updates[copy] if action.rule.changes_weights else cell.version
        return cell.log.add(action, cell.clock, version=version)

    def _new_log(self) -> StepLog:
        if self._hooks is None:
            self._hooks = ExitStack()
            self._hooks.enter_context(torch_internals.watching_backward(self._backward_pass))
            self._hooks.enter_context(self._forwards.hooking_modules())
        log = StepLog(self._recording, self._lock, self._marked_backward)
        self._hooks.callback(log.visits.close)
        self._recording.add(log)
        return log

    def _marked_backward(self) -> Action | None:
        """The marked B, I or W that this thread is in."""
        marked = (each.action for each in reversed(self._running.here()) if each.node is None)
        return next((action for action in marked if action.rule.phase == "backward"), None)

    # ---- Backward tasks without a mark

    @contextmanager
    def _backward_pass(self, roots: list[Node]) -> Iterator[None]:
        """Capture what lies behind the tasks, such as the loss, and see where an error stops."""
        logs: set[StepLog] = set()

        def is_outside_tasks(node: Node) -> bool:
            if made := self._forwards.made_by(node):
                logs.add(made.cell.log)
            return made is None

        with self._lock:
            before = set(self._running)
            walk(roots if self._is_listening else (), is_outside_tasks)
            for log in logs:
                log.capture(roots, self._forwards.made_by)
        try:
            yield
        except BaseException as error:
            with self._lock:
                for log in logs:
                    log.backward_has_raised = True
                for task in self._running:
                    is_on_gpu = not task.cell.clock.is_host  # autograd has its own thread for that
                    is_this_pass = is_on_gpu or task.thread == threading.get_ident()
                    if task.node is not None and task not in before and is_this_pass:
                        self.end(task, error)
            raise

    def _hook(self, node: Node, made: Made) -> None:
        tag, key = tag_of(node), next(self._node_keys)
        kind: Kind = "R" if tag and tag.kind == "recompute" else "B"  # pv.checkpoint's own node
        node.register_prehook(partial(self._node_starts, made, kind, key))
        node.register_hook(partial(self._node_ends, key))

    def _node_starts(self, made: Made, kind: Kind, key: int, received: Sequence[Gradient]) -> None:
        cell = made.cell
        # A node that only passes on a phony may run long before its task's gradient has come.
        has_gradient = any(each is not None and each.numel() for each in received)
        with self._lock:
            needs_no_task = kind == "B" and (cell.marked_backward or not has_gradient)
            if not self._is_listening or needs_no_task:
                return
            if key in cell.nodes_run:  # another backward pass, through a graph that was retained
                cell.nodes_run.clear()
                cell.inferred.clear()
            cell.nodes_run.add(key)
            if kind not in cell.inferred:
                cell.inferred[kind] = self._new_entry(cell, cell.action(kind))
                cell.inferred[kind].details["inferred"] = True
            task = Running(cell, cell.action(kind), cell.inferred[kind], key, made.layer)
            self._running.push(task)

    def _node_ends(self, key: int, *_: object) -> None:
        if (task := self._running.innermost()) and task.node == key:
            self.end(task, None)


def _is_normal_end(error: BaseException) -> bool:
    return isinstance(error, GeneratorExit) or torch_internals.ends_torchs_recompute(error)
