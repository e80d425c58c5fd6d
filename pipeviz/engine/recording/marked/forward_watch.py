"""Looks into the marked forwards: which nodes each one makes, in which layer, on which device."""

import threading
from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pipeviz.engine import stream as streams
from pipeviz.engine import torch_internals
from pipeviz.engine.nested import tensors_in
from pipeviz.engine.recording.marked.new_nodes import NewNodes, enclosing_function
from pipeviz.engine.recording.marked.running import Running, RunningTasks
from pipeviz.engine.recording.marked.step_log import Made, made_of, note_made
from pipeviz.engine.recording.module_hooks import hooking_all_modules
from pipeviz.engine.recording.timer import Clock, clock_of
from pipeviz.engine.torch_internals import Node

# In eval mode these have a fused path, which torch does not take while a mode watches.
_FUSED = nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention


@dataclass
class _Forward:
    """Where a task that builds a graph has got to."""

    task: Running
    new_nodes: NewNodes
    has_met_weights: bool = False
    outermost: nn.Module | None = None  # the module that it has called itself, and is in
    layers: dict[int, str] = field(default_factory=dict)  # the names of that module's, by id
    layers_called: int = 0
    first_of_layer: int = 0  # the number of the layer's first node
    fused: nn.Module | None = None  # the module that it is in, if that has a fused path
    without_modes: ExitStack = field(default_factory=ExitStack)  # closed when that module ends


class ForwardWatch(TorchFunctionMode):
    """Notes on each new node where it was made, and shows it to `on_new_node`."""

    def __init__(
        self,
        running: RunningTasks,
        lock: threading.RLock,
        on_new_node: Callable[[Node, Made], None],
    ) -> None:
        super().__init__()
        self._running, self._lock, self._on_new_node = running, lock, on_new_node
        self._forwards: dict[Running | None, _Forward] = {}
        self._clocks: dict[tuple[torch.device, object], Clock] = {}
        # The node numbers of each task, while all run on the thread that opened the recording.
        self._thread = threading.get_ident()
        self._spans: list[tuple[range, Made]] | None = []

    def hooking_modules(self) -> AbstractContextManager[None]:
        return hooking_all_modules(self._module_starts, self._module_ends)

    def begin(self, task: Running) -> None:
        if function := enclosing_function():
            self._claim(task, function)
        self._forwards[task] = _Forward(task, NewNodes(partial(self._claim, task)))
        self.__enter__()

    def end(self, task: Running) -> None:
        """A task has ended. Nothing happens unless it was given to `begin`."""
        if (forward := self._forwards.pop(task, None)) is None:
            return
        forward.without_modes.close()
        self.__exit__(None, None, None)
        if task.thread != self._thread:
            self._spans = None
        elif self._spans is not None:
            numbers = range(forward.new_nodes.first_number, torch_internals.next_node_number())
            self._spans.append((numbers, Made(task.cell, None)))
        with torch_internals.unseen():
            outputs = forward.new_nodes.outputs()
        task.cell.log.capture(outputs, self.made_by)

    def made_by(self, node: Node) -> Made | None:
        """Where a node was made. Compiled code hides its operators, so its number has to tell."""
        if made_of(node) is None and (spans := self._spans):
            number = torch_internals.node_number(node)
            at = bisect_right(spans, number, key=lambda span: span[0].stop)
            if at < len(spans) and number in spans[at][0] and note_made(node, spans[at][1]):
                self._on_new_node(node, spans[at][1])
        return made_of(node)

    def _claim(self, task: Running, node: Node) -> None:
        if note_made(node, made := Made(task.cell, task.layer)):
            self._on_new_node(node, made)

    def _current(self) -> _Forward | None:
        if torch.compiler.is_compiling():
            return None
        return self._forwards.get(self._running.innermost())

    # ---- Operators

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not (forward := self._current()) or getattr(func, "__name__", "") == "__get__":
            return func(*args, **kwargs)
        inputs = tensors_in((*args, *kwargs.values()))
        with torch_internals.unseen():
            self._find_device(forward, inputs)
            first = forward.new_nodes.before(inputs)
        result = func(*args, **kwargs)
        # `x[i] = y` returns nothing, but gives x a new node.
        results = inputs[:1] if result is None else tensors_in(result)
        with torch_internals.unseen():
            forward.new_nodes.after(first, inputs, results)
        return result

    def _find_device(self, forward: _Forward, inputs: Sequence[Tensor]) -> None:
        """A task runs where its weights are. Its input may still be on another device."""
        if inputs and not forward.has_met_weights:
            weights = [each for each in inputs if isinstance(each, nn.Parameter)]
            forward.has_met_weights = bool(weights)
            if weights or forward.task.cell.device is None:
                self._time_on(forward.task, (weights or inputs)[0].device)

    def _time_on(self, task: Running, device: torch.device) -> None:
        """From now on, time the cell's tasks by this device."""
        cell = task.cell
        cell.device = device
        if streams.is_accelerator(device):
            with self._lock:
                key = device, streams.current_stream(device)
                clock = self._clocks.get(key) or self._clocks.setdefault(key, clock_of(device))
                if clock is not cell.clock:
                    cell.clock = task.entry.clock = clock
                    task.entry.marks[-1] = clock.mark()

    # ---- Modules

    def _module_starts(self, module: nn.Module, args: Any) -> None:
        if not (forward := self._current()):
            return
        cell = forward.task.cell
        with torch_internals.unseen():
            if forward.outermost is None:
                with self._lock:
                    names = cell.log.names.of_call(module, cell.stage, forward.layers_called)
                forward.outermost, forward.layers = module, names
                forward.layers_called += len(names)
            if id(module) in forward.layers:
                forward.first_of_layer = forward.new_nodes.before(tensors_in(args))
                forward.task.layer = forward.layers[id(module)]
        is_fused = isinstance(module, _FUSED) and not module.training and forward.fused is None
        if is_fused and all(mode is self for mode in torch_internals.function_modes()):
            # Leave its operators unwatched. Its nodes are found when its layer ends.
            forward.without_modes.enter_context(torch_internals.only_function_modes([]))
            forward.fused = module
            self._find_device(forward, list(module.parameters()))

    def _module_ends(self, module: nn.Module, args: Any, output: Any) -> None:
        if not (forward := self._current()):
            return
        if module is forward.fused:
            forward.without_modes.close()
            forward.fused = None
        if id(module) in forward.layers:
            with torch_internals.unseen():
                inputs, results = tensors_in(args), tensors_in(output)
                forward.new_nodes.after(forward.first_of_layer, inputs, results)
            forward.task.layer = None
        if module is forward.outermost:
            forward.outermost = None
