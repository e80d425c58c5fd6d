"""`pv.record(model=...)`: listens to a model that runs outside any pipeline, on any thread."""

import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from pipeviz.engine import torch_internals
from pipeviz.engine.graph.reentrant import is_reentrant
from pipeviz.engine.graph.tagging import tag_of
from pipeviz.engine.graph.walk import leaf_of, walk
from pipeviz.engine.nested import tensors_in
from pipeviz.engine.partition.module import PartitionedModule
from pipeviz.engine.recording.describe import error_text
from pipeviz.engine.recording.marked.step_log import made_of
from pipeviz.engine.recording.model_graph import ModelGraph, Names
from pipeviz.engine.recording.module_calls import ModuleCalls
from pipeviz.engine.recording.module_hooks import hooking_all_modules
from pipeviz.engine.recording.visits import VisitLog
from pipeviz.engine.torch_internals import Node
from pipeviz.trace.events import Event
from pipeviz.trace.run import Failure, Run
from pipeviz.trace.visits import with_failed_node

if TYPE_CHECKING:
    from pipeviz.engine.recording.recording import Recording


@dataclass(eq=False)
class _Forward:
    """One call of the model. Only the nodes of its outputs hold it, so it dies with its graph."""

    outputs: set[int | None]


class ModelLog:
    """One pass: some forwards, and the backward passes through them."""

    def __init__(self, recording: "Recording", names: Names, home: threading.Thread) -> None:
        self.is_truncated = False
        self.calls, self.visits = ModuleCalls(home), VisitLog()
        self._recording, self._names = recording, names
        self._graph = ModelGraph(names, self.visits)
        self._makers: list[int | None] = []  # by node
        self._made: list[tuple[int, float]] = []  # each operator, and when it was captured
        self._unfinished = weakref.WeakSet[_Forward]()  # those that can still get a backward
        self._failure: tuple[str, float, list[int], slice] | None = None
        self._forward_failure: Failure | None = None
        recording.when_over(self.visits.close)

    @property
    def is_complete(self) -> bool:
        """Whether backward has been through every forward, so that the next one is a new pass."""
        has_run = bool(self.visits or self._failure)
        return has_run and not self._unfinished and not self.calls.any_open

    def knows(self, node: Node) -> bool:
        return self._graph.capture.index(node) is not None

    def capture(self, roots: Sequence[Node | None]) -> None:
        first, nodes = len(self._makers), self._graph.add(roots)
        numbers = list(map(torch_internals.node_number, nodes))
        self._makers += self.calls.makers(numbers)
        operators = (at for at, node in enumerate(nodes) if leaf_of(node) is None)
        now = perf_counter()
        self._made += [(first + at, now) for at in sorted(operators, key=numbers.__getitem__)]
        self._recording.spend(self, len(nodes))

    def forward_ended(self, roots: Sequence[Node]) -> None:
        self.capture(roots)
        self._unfinished.add(forward := _Forward(set(map(self._graph.capture.index, roots))))
        for root in roots:
            root.metadata[forward] = None

    def module_raised(self, name: str | None, error: BaseException) -> None:
        """The modules around it only pass the same error on."""
        if not self._forward_failure or self._forward_failure.error != error_text(error):
            self._forward_failure = Failure(error_text(error), layer=name)

    def backward_ended(self, roots: Sequence[Node], since: int, error: Exception | None) -> None:
        """A pass from `roots` has made the visits from number `since` on."""
        ran = {node for node, _ in self.visits.ended(since)}
        self._unfinished -= {forward for forward in self._unfinished if forward.outputs & ran}
        self._recording.spend(self, len(ran))
        if error and not self._failure:
            starts = [at for root in roots if (at := self._graph.capture.index(root)) is not None]
            span = slice(since, len(self.visits))
            self._failure = error_text(error), perf_counter(), starts, span

    def run(self, origin: float, error: str | None) -> Run:
        """What has happened so far, timed from `origin`."""
        calls = tuple(self.calls.calls)
        graph = self._graph.graph(guess_calls=not calls, makers=self._makers)
        if calls:
            graph = replace(graph, calls=calls)

        def event(node: int, time: float, phase: Any) -> Event:
            return Event("node", phase, None, None, time - origin, time - origin, node=node)

        events = [event(*made, "forward") for made in self._made]
        events += [event(*ended, "backward") for ended in self.visits.ended()]
        failure = self._forward_failure
        if failure and failure.error != error:  # it was caught
            failure = None
        if self._failure:
            text, time, roots, span = self._failure
            graph, layer = with_failed_node(graph, None, roots, span), None
            if (node := graph.failed_node) is not None:
                events.append(replace(event(node, time, "backward"), details={"error": text}))
                owner_of_weight = (graph.nodes[node].label or "").rpartition(".")[0]
                layer = graph.module_of(node) or owner_of_weight or None
            failure = Failure(text, layer=layer)
        return Run(
            "model",
            settings={"model": self._names.types().get("", "")},
            events=tuple(sorted(events, key=lambda each: each.start)),
            graph=graph,
            failure=failure,
            truncated=self.is_truncated,
        )


class ModelWatch:
    """Hears every module and every backward pass, and hands the model's to the right log."""

    def __init__(self, recording: "Recording", names: Names) -> None:
        self._recording, self._names = recording, names
        self._home, self._lock = threading.current_thread(), threading.RLock()
        self._log: ModelLog | None = None
        self._ran_without_graph = False  # as under a reentrant checkpoint, which hides the weights
        self._inside: dict[threading.Thread, list[nn.Module]] = {}  # the modules that each is in

    @contextmanager
    def watching(self) -> Iterator[None]:
        with (
            hooking_all_modules(self._module_begins, self._module_ends, also_on_error=True),
            torch_internals.watching_backward(self._backward),
        ):
            yield

    @property
    def _is_listening(self) -> bool:
        return self._recording.is_listening and not self._recording.pipelines_running

    def _module_begins(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling() or not self._is_listening:
            return
        known, thread = self._names.modules.get(id(module)), threading.current_thread()
        if not torch.is_grad_enabled():
            self._ran_without_graph |= bool(known)
            return
        # Of other modules, only one without parts counts, such as the loss.
        if not known and (thread != self._home or not self._log or list(module.children())):
            return
        in_backward = torch_internals.backward_pass_id() is not None
        is_pipelines_recompute = in_backward and not self._log
        if isinstance(module, PartitionedModule) or is_pipelines_recompute:
            return
        with self._lock:
            inside = self._inside.setdefault(thread, [])
            is_outermost = not inside and not in_backward
            log = self._current_log(may_begin=is_outermost and bool(known))
            if is_outermost:
                log.capture(_nodes_of(args))
            inside.append(module)
            log.calls.begin(known[0] if known else "", type(module).__name__)
            self._recording.spend(log, 1)

    def _module_ends(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if torch.compiler.is_compiling():
            return
        inside = self._inside.get(threading.current_thread())
        if not inside or inside[-1] is not module or not self._log:
            return
        with self._lock:
            inside.pop()
            self._log.calls.end()
            if torch_internals.backward_pass_id() is not None:
                return  # a recompute's nodes count only if a backward pass starts from them
            if output is None:  # it may have raised
                self._log.capture(_nodes_of(args))
                if error := sys.exception():
                    name, _ = self._names.modules.get(id(module), ("", None))
                    self._log.module_raised(name or None, error)
            elif not inside:
                self._log.forward_ended(_nodes_of(output))

    @contextmanager
    def _backward(self, roots: list[Node]) -> Iterator[None]:
        with self._lock:
            log = self._log_behind(roots) if self._is_listening else None
            if log:
                log.capture(roots)
        if not log:
            yield
            return
        since, error = len(log.visits), None
        try:
            yield
        except Exception as raised:
            error = raised
            raise
        finally:
            with self._lock:
                log.backward_ended(roots, since, error)
            del error  # its traceback holds this frame

    def _log_behind(self, roots: list[Node]) -> ModelLog | None:
        """The log that a backward pass belongs to; None if it has nothing to do with the model."""
        ours = {id(tensor) for _, tensor in self._names.tensors()}
        nodes, log = walk(roots), self._log
        if log and any(log.knows(node) and leaf_of(node) is None for node in nodes):
            return log
        if any(tag and tag.task_id for tag in map(tag_of, nodes)):  # a pipeline's log has it
            return None
        if any(map(made_of, nodes)):  # or that of a marked step
            return None
        is_hidden = self._ran_without_graph and any(map(is_reentrant, nodes))
        if is_hidden or any(id(leaf_of(node)) in ours for node in nodes):
            return self._current_log(may_begin=torch_internals.backward_pass_id() is None)
        return None

    def _current_log(self, may_begin: bool) -> ModelLog:
        if self._log is None or (may_begin and self._log.is_complete):
            if self._log:
                self._log.visits.close()
            self._log = ModelLog(self._recording, self._names, self._home)
            self._recording.add(self._log)
        return self._log


def _nodes_of(value: Any) -> list[Node]:
    with torch_internals.unseen():
        return [node for tensor in tensors_in(value) if (node := tensor.grad_fn) is not None]
