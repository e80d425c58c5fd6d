"""Trial runs of a pipe that leave no mark. `verify` and the playground share them.

They run the user's own objects, and undo the effects afterwards. A copy of the model would not do:
a loss with a weight penalty, or a layer with a closure, would still reach the original.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from pipeviz.engine import torch_internals
from pipeviz.engine.fidelity.loss.split_loss import LossFunction
from pipeviz.engine.fidelity.state import switches
from pipeviz.engine.fidelity.state.contents import Contents
from pipeviz.engine.fidelity.state.snapshot import refuse_lazy
from pipeviz.engine.fidelity.state.variables import places_beyond
from pipeviz.engine.gpipe import GPipe
from pipeviz.engine.graph.walk import leaf_of, walk
from pipeviz.engine.marks import Chunk, NoChunk, without_marks
from pipeviz.engine.nested import leaves, map_tensors, tensors_in
from pipeviz.engine.partition.devices import AcrossDevices
from pipeviz.engine.partition.watching.operators import uncompiled
from pipeviz.engine.runtime.observer import NOBODY, current_observer
from pipeviz.engine.runtime.task_id import assigned
from pipeviz.engine.runtime.workers import wait_for_interrupted_work
from pipeviz.engine.skip.store import use_store
from pipeviz.engine.verify.batches import GIVEN, Batches, Round
from pipeviz.engine.verify.callbacks import meeting_callbacks
from pipeviz.engine.verify.gradients import TrainingMarks, weights_of
from pipeviz.engine.verify.names import part_names, variable_names
from pipeviz.engine.verify.sums import Sums


@contextmanager
def sandboxed(
    pipe: GPipe, x: Any, target: Any, loss_fn: LossFunction, model: nn.Module | None = None
) -> Iterator["Sandbox"]:
    """Whatever the block does to the model, the loss or the batch is undone when it ends."""
    own = [*pipe.children(), *weights_of(pipe), *pipe.buffers(), pipe._model, pipe._sequential]
    refuse_lazy(own)
    roots = {"loss_fn": loss_fn, "model": model, "layers": own, "batch": without_marks((x, target))}
    marks = TrainingMarks(roots.values(), pipe.devices, stop_at=[pipe])
    names = {key: it for name, root in roots.items() for key, it in part_names(root, name).items()}
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        assigned(current_observer, NOBODY),
        use_store({}),
        switches.set_to(switches.reading(switches.SWITCHES)),
        marks,
    ):
        try:
            named = set(map(id, Contents([loss_fn], [pipe], places_beyond).objects))
            batches = Batches(pipe, x, target, marks, named)
            yield Sandbox(pipe, batches, loss_fn, model, marks, names)
        finally:
            wait_for_interrupted_work()  # or a layer would leave its mark afterwards


class Sandbox:
    """A pipe, its plain model and a batch. One plain forward first shows what they use."""

    def __init__(
        self,
        pipe: GPipe,
        batches: Batches,
        loss_fn: LossFunction,
        model: nn.Module | None,
        marks: TrainingMarks,
        names: dict[int, str],
    ) -> None:
        self.pipe, self.batches, self.loss_fn, self.marks = pipe, batches, loss_fn, marks
        models = model, pipe._model, pipe._sequential, pipe
        self.model = next(each for each in models if each is not None)

        scout = _Scout(marks)
        x, target, _ = batches.make()
        with scout, uncompiled(), meeting_callbacks(marks.contents.objects, marks.add):
            output = self.plain(x)
        scout.follow(output)
        self.read_by_layers = scout.read.copy()  # as opposed to the loss
        callbacks = meeting_callbacks(marks.contents.objects, marks.add)
        with scout, uncompiled(), Sums() as sums, callbacks:
            loss = self.loss(output, target)
        self.names = variable_names(marks.contents) | names | part_names(self.model, "")  # by id
        self._note_weights_behind((output, loss))
        # Of the results that a gradient can pass through. A copy for a log does not count.
        nodes = walk(each.grad_fn for each in tensors_in((output, loss)))
        self.dtypes = {scout.dtypes[node] for node in nodes if node in scout.dtypes}
        self.joins_older_graph = scout.met_older_graph
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise ValueError(f"loss_fn must return a tensor of one number, not {loss!r:.60}")
        self._plain_loss, self.loss_rounding = loss.item(), sums.rounding_of(loss)
        marks.undo()

    def piped(self, x: Any) -> Any:
        """The pipeline's output."""
        # Past a subclass's own forward, which the stages alone could not be compared with.
        return GPipe.forward(self.pipe, x) if self.pipe._model is None else self.pipe._call(x)

    def plain(self, x: Any) -> Any:
        """The plain model's output: the whole batch at once, on this thread, with no plumbing."""
        pipe = self.pipe
        x = _moved(_unmarked(x), pipe.devices[0])
        if self.model is pipe:
            with use_store({}) as skips:
                for stage, device in zip(pipe.partitions, pipe.devices, strict=True):
                    skips.update(_moved(skips, device))
                    x = stage(_moved(x, device))
            return x
        args, kwargs = ((x,), {}) if pipe._model is None else pipe._inputs(x)
        with AcrossDevices(pipe.devices) if len(set(pipe.devices)) > 1 else nullcontext():
            return self.model(*args, **kwargs)

    def loss(self, output: Any, target: Any) -> Tensor:
        """The whole batch's loss. As in `step`, the target goes to where the output is."""
        target = _unmarked(target)
        for tensor in tensors_in(output)[:1]:
            target = _moved(target, tensor.device)
        return self.loss_fn(output, target)

    def backward(self, loss: Tensor) -> None:
        """`loss.backward()`, which spares a graph that the user built before."""
        self._note_weights_behind(loss)
        if loss.requires_grad:
            loss.backward(retain_graph=self.joins_older_graph)

    def reduction(self, make_pipe: Callable[[], GPipe]) -> str:
        """Whether the loss is a "mean" or a "sum": which of the two gives `step` the plain loss."""
        errors, round, plain = {}, GIVEN, self._plain_loss
        if abs(plain) < 1000 * self.loss_rounding:  # its rows cancel, so take only one of them
            with suppress(Exception):
                x, target, _ = self.batches.make(alike := Round(rows=[0] * self.batches.rows))
                round, plain = alike, self.loss(self.plain(x), target).item()
        for reduction in ("mean", "sum"):
            self.marks.undo()
            pipe, (x, target, _) = make_pipe(), self.batches.make(round)
            try:
                loss = pipe.step(x, target, self.loss_fn, reduction=reduction)
                errors[reduction] = abs(loss.item() - plain)
            except Exception:  # it names the other reduction; or the real run will raise it again
                continue
            finally:
                self.marks.undo()
            if errors[reduction] <= abs(loss.item()) / 100:
                return reduction
        # Dropout keeps both from fitting exactly, and a sum must then fit far better.
        is_sum = "sum" in errors and errors["sum"] < errors.get("mean", float("inf")) / 2
        return "sum" if is_sum else "mean"

    def _note_weights_behind(self, value: Any) -> None:
        for node in walk(tensor.grad_fn for tensor in tensors_in(value)):
            if (leaf := leaf_of(node)) is not None:
                self.marks.note(leaf)


class _Scout(TorchFunctionMode):
    """Notes each tensor that a run did not make itself, just before its first use."""

    def __init__(self, marks: TrainingMarks) -> None:
        super().__init__()
        self.read: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self.dtypes: dict[Any, torch.dtype] = {}  # of the results, by their autograd nodes
        self.met_older_graph = False
        self._marks, self._made = marks, WeakIdKeyDictionary()
        self._first_node = torch_internals.next_node_number()

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in tensors_in((args, kwargs)):
            self._meet(tensor)
        result = function(*args, **kwargs or {})
        for tensor in tensors_in(result):
            if tensor not in self.read:
                self._made[tensor] = True
            if torch.is_grad_enabled() and tensor.grad_fn:
                self.dtypes[tensor.grad_fn] = tensor.dtype
        return result

    def follow(self, value: Any) -> None:
        """Meet the weights behind a value too. Scripted code reads them unseen."""
        for node in walk((tensor.grad_fn for tensor in tensors_in(value)), self._is_new):
            if (leaf := leaf_of(node)) is not None:
                self._meet(leaf)

    def _meet(self, tensor: Tensor) -> None:
        is_known = tensor in self._made or tensor in self.read
        if is_known or torch_internals.under_function_transform():  # its tensors are wrappers
            return
        self.read[tensor] = True
        self._marks.note(tensor)
        if tensor.grad_fn and not self._is_new(tensor.grad_fn):
            self.met_older_graph = True

    def _is_new(self, node: Any) -> bool:
        return leaf_of(node) is not None or torch_internals.node_number(node) >= self._first_node


def _unmarked(value: Any) -> Any:
    """The very containers, if it can be: a forward may write into a dict that the loss reads."""
    has_marks = any(isinstance(leaf, Chunk | NoChunk) for leaf in leaves(value).values())
    return without_marks(value) if has_marks else value


def _moved(value: Any, device: torch.device) -> Any:
    if all(tensor.device == device for tensor in tensors_in(value)):
        return value
    return map_tensors(partial(Tensor.to, device=device), value)
