"""Listens to one pipeline call, or to the hand-made code outside any, and yields a `Run`."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from pipeviz.engine import torch_internals
from pipeviz.engine.graph.plumbing import Gradient
from pipeviz.engine.graph.recomputation import Recomputation
from pipeviz.engine.graph.tagging import Tag, tag_of
from pipeviz.engine.microbatch import MicroBatch
from pipeviz.engine.partition.partition import Partition
from pipeviz.engine.recording import describe
from pipeviz.engine.recording.capture import GraphCapture
from pipeviz.engine.recording.describe import error_text, tensor_details
from pipeviz.engine.recording.entries import Entry
from pipeviz.engine.recording.failures import with_failure
from pipeviz.engine.recording.ledger import Ledger
from pipeviz.engine.recording.stage_clocks import StageClocks
from pipeviz.engine.recording.visits import VisitLog
from pipeviz.engine.runtime.observer import NOBODY, Observer, Report
from pipeviz.engine.runtime.settings import Settings
from pipeviz.engine.runtime.task_id import TaskId, assigned, current_task
from pipeviz.engine.torch_internals import Node
from pipeviz.schedules.actions import Action
from pipeviz.schedules.kinds import KINDS, Kind
from pipeviz.schedules.schedule import Schedule
from pipeviz.trace.axes import with_clocks
from pipeviz.trace.events import EventKind
from pipeviz.trace.run import Run
from pipeviz.trace.visits import with_failed_node

if TYPE_CHECKING:
    from pipeviz.engine.recording.recording import Recording

_current_action: ContextVar[Action | None] = ContextVar("action", default=None)


class RunLog(Observer):
    """Workers report at the same time, so everything that they share is behind one lock."""

    def __init__(
        self,
        recording: "Recording",
        run: Run,
        stages: Iterable[nn.Module] = (),
        schedule: Schedule | None = None,
    ) -> None:
        self.recording, self._run = recording, run
        self.is_truncated = False
        self.lock = threading.RLock()
        self.ledger = Ledger(run, schedule)
        self._actions: dict[TaskId | None, Action] = {}  # the latest of `step`'s backward tasks
        self.visits = VisitLog(self._action_of)
        self._capture = GraphCapture(describe.parameter_homes(stages), visits=self.visits)
        self._clocks = StageClocks(run.stages)
        self._entries: list[Entry] = []
        self._failure: tuple[str, Entry | None] | None = None
        self._portal_numbers: dict[int, int] = {}
        self._failed_pass: tuple[list[int], slice] | None = None  # its roots and its visits
        self.ledger.parameters(stages)
        recording.when_over(self.visits.close)

    def run(self, origin: float, error: str | None) -> Run:
        """What has happened so far, timed from `origin`. `error` is what ended the recording."""
        with self.lock:
            failure = self._failure
            is_over = torch_internals.backward_pass_id() is None and not self.is_truncated
            cut_short = [e for e in self._entries if e.is_running and e.kind == "backward"]
            if failure is None and cut_short and is_over and self._run.in_lockstep:
                failure = error or "the backward pass raised an error", cut_short[0]
            events = {entry: entry.event(origin) for entry in self._entries}
            run = replace(
                self._run,
                events=tuple(sorted(events.values(), key=lambda event: event.start)),
                graph=self._capture.graph(),
                holdings=self.ledger.holdings(),
                truncated=self.is_truncated,
            )
        if failure:
            text, entry = failure
            event, layer = (events[entry], entry.layer) if entry else (None, None)
            run = with_failure(run, text, event, layer)
        if self._failed_pass:
            run = replace(run, graph=with_failed_node(run.graph, None, *self._failed_pass))
        return with_clocks(run)

    # ---- What the engine reports

    @contextmanager
    def pipeline(
        self, partition: Partition, settings: Settings, microbatches: int, schedule: Schedule | None
    ) -> Iterator[Observer]:
        if not self.recording.is_listening:
            yield NOBODY
            return
        run = describe.empty_run(partition, settings, microbatches, schedule)
        log = self.recording.add(RunLog(self.recording, run, partition.stages, schedule))
        self.recording.spend(log, len(log.ledger))  # one per parameter
        try:
            with self.recording.running_a_pipeline():
                yield log
        except BaseException as error:
            with log.lock:  # an interrupt finds tasks in mid-run
                running = [entry for entry in log._entries if entry.is_running]
                for entry in running:
                    log._stop(entry, error)
                log._failure = log._failure or (error_text(error), None)
            raise

    def began(self, batch: Iterable[Tensor]) -> None:
        self.ledger.borrowed(batch)

    @contextmanager
    def task(
        self, kind: Kind, task_id: TaskId | None, node: Node | None = None
    ) -> Iterator[Report]:
        if not self.recording.is_listening:
            yield Report()
            return
        watch = self.recording.backward_watch
        # A checkpoint inside a layer is no task of its own, but runs on some task's device.
        around = watch.running_task()
        inside = task_id or around or current_task.get() or (node and _task_of(node))
        watch.leave(around)
        # A second-order pass enters a task from the side, and only there finds it must recompute.
        interrupted = watch.task_of(task_id)
        index = None if node is None else self._capture.index(node)
        clock = self._clocks.of(inside)
        rule = KINDS[kind]
        entry = self._add(Entry(rule.name, rule.phase, task_id, [clock.mark()], index, clock=clock))
        action = None
        if task_id and rule.phase == "backward":
            action = self._actions[task_id] = Action(task_id.stage, kind, task_id.microbatch)
        try:
            with assigned(_current_action, action):
                yield _TaskReport(self, entry)
        except BaseException as error:
            self._stop(entry, error)
            raise
        self._stop(entry)
        if interrupted and task_id:
            interrupted.marks.clear()
            watch.enter(task_id, self._clocks.of(task_id), lambda: interrupted)

    def plumbing(
        self,
        kind: EventKind,
        node: Node | None,
        tensors: Sequence[Tensor],
        started: float,
        details: dict[str, Any],
        gradients: Callable[[], Sequence[Gradient]] | None = None,
    ) -> None:
        if not self.recording.is_listening:
            return
        task_id = current_task.get()
        marks = self._clocks.span(task_id, started)
        with self.lock:
            self.capture([node], task_id)
            index = None if node is None else self._capture.index(node)
            if kind == "recompute":  # it is reported when it runs, as a task
                return
            if "portal" in details:
                numbers = self._portal_numbers
                details["portal"] = numbers.setdefault(details["portal"], len(numbers))
            made = self._add(
                Entry(kind, "forward", task_id, marks, index, details | tensor_details(tensors))
            )
            if task_id and "skip" in details and kind == "portal_blue":
                self.ledger.stashed(task_id, details["portal"], details["skip"], tensors[0])
            if task_id and "skip" in details and kind == "portal_orange":
                self.ledger.popped(task_id, details["portal"])
        if node is not None:
            starts: list[float] = []
            node.register_prehook(partial(self._plumbing_starts, made, starts))
            node.register_hook(partial(self._plumbing_ends, made, starts, gradients))

    def handoff(self, source: Node, leaf: Node) -> None:
        if self.recording.is_listening:
            with self.lock:
                self.capture([source, leaf], _task_of(leaf))
                self._capture.hand_off(source, leaf)

    def ran(self, node: Node, given: Sequence[Gradient] = ()) -> None:
        if (index := self._capture.index(node)) is not None:
            self.visits.add(index, _current_action.get(), given)

    def finished(self, outputs: Iterable[Tensor]) -> None:
        if self.recording.is_listening:
            self.capture([output.grad_fn for output in outputs], None)

    def capture(self, roots: Iterable[Node | None], task_id: TaskId | None) -> None:
        """Add to the graph what leads to `roots`, with the memory that it holds."""
        with self.lock, torch_internals.unseen():
            if task_id and self._run.stages:
                self._capture.origin = task_id.origin
            known = len(self._capture)
            found = self._capture.add(roots, exits=not self._clocks.are_all_host)
            self.ledger.saved(found.saved)
            if self._run.in_lockstep:
                for tag, node in found.entrances:
                    node.register_prehook(partial(self._operator_starts, tag))
                for node in found.exits:
                    node.register_hook(self.recording.backward_watch.may_be_done)
            self.recording.spend(self, len(self._capture) - known)

    # ---- What autograd reports, through hooks

    @contextmanager
    def backward(self, roots: list[Node]) -> Iterator[None]:
        """Only as backward begins can we see what hand-made code did after its last plumbing."""
        index = self._capture.index
        is_ours = self._capture.is_reached_from(roots)
        if is_ours and self.recording.is_listening:
            self.capture(roots, None)
        since = len(self.visits)
        try:
            yield
        except Exception:
            if is_ours and not self._failed_pass:
                starts = [at for at in map(index, roots) if at is not None]
                self._failed_pass = starts, slice(since, len(self.visits))
            raise

    def _action_of(self, index: int) -> Action | None:
        return self._actions.get(self._capture.task_of(index))

    def _operator_starts(self, tag: Tag, received: Sequence[Gradient]) -> None:
        watch, task_id = self.recording.backward_watch, tag.task_id
        if task_id is None or not self.recording.is_listening:
            watch.leave(None)
            return

        def begin() -> Entry:
            self.ledger.retained[task_id] = torch_internals.backward_keeps_graph()
            details = tensor_details(received, "input_") | tensor_details([])
            return self._add(Entry("backward", "backward", task_id, [], None, details, clock=clock))

        clock = self._clocks.of(task_id)
        watch.enter(task_id, clock, begin).layer = tag.layer

    def _plumbing_starts(
        self, made: Entry, starts: list[float], received: Sequence[Gradient]
    ) -> None:
        if not self.recording.is_listening:
            self.recording.backward_watch.leave(None)
            return
        if made.kind == "checkpoint" and self._run.in_lockstep:
            self._operator_starts(Tag("checkpoint", made.task_id), received)  # the task begins here
        else:
            self.recording.backward_watch.leave(made.task_id)
        starts.append(perf_counter())

    def _plumbing_ends(
        self,
        made: Entry,
        starts: list[float],
        hidden: Callable[[], Sequence[Gradient]] | None,
        given: Sequence[Gradient],
        _: Sequence[Gradient],
    ) -> None:
        if not self.recording.is_listening:
            return
        marks = self._clocks.span(made.task_id, starts.pop())
        if hidden and all(gradient is None for gradient in given):
            given = hidden()
        details, task_id = made.details | tensor_details(given), made.task_id
        if "source" in details:
            details |= {"source": details["destination"], "destination": details["source"]}
        details.pop("lives", None)
        with self.lock:
            self._add(Entry(made.kind, "backward", task_id, marks, made.node, details))
            if task_id and made.kind == "copy":
                self.ledger.sent_back(task_id, given)
                if task := self.recording.backward_watch.task_of(task_id):
                    task.details |= tensor_details(given)
            if task_id and made.kind == "portal_copy" and "skip" in details:
                self.ledger.skip_sent_back(task_id, details["portal"], details["skip"], given[0])

    # ---- Entries

    def _add(self, entry: Entry) -> Entry:
        with self.lock:
            self._entries.append(entry)
            self._clocks.keep_in_order(entry)
            self.recording.spend(self, 1)
        return entry

    def _stop(self, entry: Entry, error: BaseException | None = None) -> None:
        with self.lock:
            if entry.is_running:
                entry.marks.append(entry.clock.mark())
                if error is not None and self._failure is None:
                    entry.layer = entry.task_id.layer if entry.task_id else None
                    self._failure = error_text(error), entry


def _task_of(node: Node) -> TaskId | None:
    return (tag_of(node) or Tag("op")).task_id


class _TaskReport(Report):
    def __init__(self, log: RunLog, entry: Entry) -> None:
        self._log, self._task_id, self._details = log, entry.task_id, entry.details

    def note(self, **details: Any) -> None:
        self._details |= {key: value for key, value in details.items() if value}

    def took(self, inputs: Iterable[Tensor | None]) -> None:
        self._details |= tensor_details(inputs, "input_")

    def gave(self, outputs: Iterable[Tensor | None]) -> None:
        self._details |= tensor_details(outputs)

    def built(
        self, inputs: MicroBatch, outputs: MicroBatch, kept: Recomputation[Any] | None
    ) -> None:
        assert self._task_id
        self.gave(outputs.contents)
        with self._log.lock:
            self._log.capture([tensor.grad_fn for tensor in outputs.contents], self._task_id)
            self._log.ledger.forward(self._task_id, inputs, outputs, kept)

    def put_off(self, gradients: Iterable[Tensor]) -> None:
        assert self._task_id
        with self._log.lock:
            self._log.ledger.put_off(self._task_id, gradients)

    def refilled(self, recomputation: Recomputation[Any]) -> None:
        self.took(recomputation.inputs)
        self.gave(slot.tensor for slot in recomputation.living_slots())
        if selection := recomputation.selection:
            self._details |= {"kept": dict(selection.kept), "rerun": dict(selection.rerun)}
        if self._task_id:
            with self._log.lock:
                self._log.ledger.recomputed(self._task_id, recomputation)
