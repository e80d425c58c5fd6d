"""Finds the layer behind a difference, by making the plain run and the one that differs again.

Forward, it is the first layer whose output differs. If all outputs agree, it is the first layer in
backward that gets the right gradient and hands on a wrong one.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pipeviz.engine import torch_internals
from pipeviz.engine.fidelity.state.contents import Contents
from pipeviz.engine.fidelity.state.undoing import random_streams
from pipeviz.engine.verify.calls import Calls, LayerCall, Tensors, hooked
from pipeviz.engine.verify.closeness import Closeness
from pipeviz.engine.verify.gradients import weights_of
from pipeviz.engine.verify.report import Difference
from pipeviz.engine.verify.training import Training, Way

_STRAY = (
    "trains `{}`, which is not among the pipe's parameters: an optimizer would miss it, and "
    "state_dict would not save it. Make it an attribute of the layer, as an nn.Parameter"
)
_MIXES_ROWS = (
    "gives a row a result that depends on the other rows (or on whether its input needs a "
    "gradient, or shares memory with another)"
)
_CHANGES_STATE = "has state that its forward changes once per micro-batch: `{}`"
_OTHER_INPUT = (
    "is the first to get another input than in the plain model, so the cause is in the code that "
    "runs just before it"
)
_OTHER_GRADIENT = (
    "gives the right output but another gradient: its backward adds or scales something once per "
    "micro-batch, its recompute sees other state than its forward did, it mixes the rows in a "
    "branch that is too faint to show in the output, or a summed loss has a penalty on its weights"
)
_LOSS_DOES_NOT_ADD_UP = (
    "The layers agree, but the micro-batches' losses do not add up to the batch's. step needs a "
    "loss that is a mean or a sum over the rows, with reduction= to match, and no term such as a "
    "weight penalty beside a sum."
)
_LOSS_READS_MORE = (
    "The output agrees, so loss_fn reads something else that does not, such as a value that a "
    "layer keeps from its last forward, an input that a layer changes in place, or a random number."
)
_BY_KIND = {  # where all the rows that differ are of one kind
    "hook calls": "A hook on the finished gradient of `{}` runs more or less often than in the "
    "plain model. A reentrant checkpoint runs it once per micro-batch: pass use_reentrant=False.",
    "in eval": "Training agrees, but eval() then reads a value that a layer has kept from one "
    "micro-batch, or runs code that mixes the rows: `{}` differs.",
    "batch": "The plain model fills in `{}`, but the pipeline fills in a copy. Return the value.",
}
_ERRATIC = (
    "A second run raised ({}), so the result depends on timing, or on state that verify cannot put "
    "back. Try parallel=False."
)
_ONLY_ATTRIBUTES = " The results agree so far, so this does no harm if it only feeds a log."
_STATE = "buffer", "weight", "attribute"


class Blame(NamedTuple):
    """A layer's name and a sentence, as far as they are known."""

    layer: str | None
    reason: str | None


def blame(
    training: Training,
    way: Way,
    iteration: int,
    wrong: Sequence[Difference],
    strays: Sequence[Difference],
    closeness: Closeness,
) -> Blame:
    """Explain the `wrong` rows of one iteration of one way, or else the stray weights."""
    try:
        evidence = _Evidence(training, way, iteration, closeness)
    except Exception as error:
        return Blame(None, _ERRATIC.format(f"{type(error).__name__}: {error}".splitlines()[0]))
    if not wrong:
        return evidence.stray(strays[0].name)
    if lost := [row.name for row in wrong if row.name in evidence.lost_weights]:
        return Blame(None, f"The pipe lacks the model's {', '.join(dict.fromkeys(lost))}.")
    state = [row.name for row in wrong if row.kind in _STATE]
    found = evidence.forward(state)
    if wrong[0].kind in _BY_KIND and all(row.kind == wrong[0].kind for row in wrong):
        return Blame(found and found.layer, _BY_KIND[wrong[0].kind].format(wrong[0].name))
    is_harmless_so_far = all(row.kind == "attribute" for row in wrong)
    if state and (not found or (is_harmless_so_far and state[0] not in str(found.reason))):
        found = Blame(None, f"`{state[0]}` is updated once per micro-batch, not per batch.")
    if found:
        return Blame(found.layer, f"{found.reason}{_ONLY_ATTRIBUTES * is_harmless_so_far}")
    outputs = [row.name for row in wrong if row.kind == "output"]
    if outputs == ["loss"]:
        return Blame(None, _LOSS_READS_MORE if way == training.lockstep else _LOSS_DOES_NOT_ADD_UP)
    if outputs:
        return Blame(None, f"No layer's output explains it, but `{outputs[0]}` differs.")
    return evidence.backward({row.name for row in wrong if row.kind == "gradient"})


class _Evidence:
    """The layers' calls in both runs."""

    def __init__(self, training: Training, way: Way, iteration: int, closeness: Closeness) -> None:
        self._training, self._closeness = training, closeness
        pipe, model = training.sandbox.pipe, training.sandbox.model
        self._names = {module: name for name, module in model.named_modules()}
        layers = {layer for stage in pipe.partitions for layer in stage.children()}
        layers &= self._names.keys()
        in_pipe = {id(each) for each in weights_of(pipe)} | dict(pipe.named_parameters()).keys()
        self.lost_weights = {
            name for name, each in model.named_parameters() if not {name, id(each)} & in_pipe
        }

        self._suspects: dict[nn.Module, str] = {}
        self._stateful: set[nn.Module] = set()
        self._plain, self._piped = Calls(), Calls()
        suspecting = self._finding_suspects(layers, pipe.devices)
        runs: list[tuple[Way, Calls, AbstractContextManager[None]]] = [
            (training.plain, self._plain, suspecting),
            (way, self._piped, nullcontext()),
        ]
        for each, calls, also in runs:
            iterations = training.iterations(each)
            with also:
                list(islice(iterations, iteration))
                with calls.watching(layers):
                    next(iterations)

    def stray(self, name: str) -> Blame:
        """The first layer that reads a weight which is not the pipe's."""
        for call in self._plain.all:
            if name in map(self._training.name_of, call.weights):
                return self._on(call.layer, _STRAY.format(name))
        return Blame(None, f"The model {_STRAY.format(name)}.")

    def forward(self, wrong_state: list[str]) -> Blame | None:
        """The first layer whose output or state differs."""
        for call in self._plain.all:
            agrees = self._agree(call, attrgetter("outputs"))
            prefix = f"{self._names[call.layer]}."
            own_state = [
                name for name in wrong_state if name.removeprefix("len(").startswith(prefix)
            ]
            if agrees and not own_state:
                continue
            if agrees is False and self._agree(call, attrgetter("inputs")) is False:
                return self._on(call.layer, _OTHER_INPUT)
            if suspect := self._suspect_in(call.layer):
                return suspect
            if own_state:
                return self._on(call.layer, _CHANGES_STATE.format(own_state[0]))
            if agrees is False:
                keeps = ", or on state that its forward changes" * (call.layer in self._stateful)
                return self._on(call.layer, _MIXES_ROWS + keeps)
        return None

    def backward(self, wrong_gradients: set[str]) -> Blame:
        """The last layer that gets the right gradient, and gives a wrong one."""
        calls = self._plain.all
        is_wrong = {call: self._agree(call, attrgetter("gradients")) is False for call in calls}
        for call in reversed(calls):
            if is_wrong[call]:
                after = f"the code after layer {self._names[call.layer]}"
                return Blame(None, f"The gradient first differs in loss_fn, or in {after}.")
            # A reentrant checkpoint keeps a layer's weights out of the graph.
            weights = map(self._training.name_of, call.weights or call.layer.parameters())
            gives_wrong = any(is_wrong[source] for source in call.sources)
            gives_wrong |= call is calls[0] and any(n.startswith("input") for n in wrong_gradients)
            if gives_wrong or not wrong_gradients.isdisjoint(weights):
                return self._suspect_in(call.layer) or self._on(call.layer, _OTHER_GRADIENT)
        return Blame(None, "The gradients differ only for weights that no layer reads.")

    def _suspect_in(self, layer: nn.Module) -> Blame | None:
        inside = set(layer.modules())
        return next((self._on(*it) for it in self._suspects.items() if it[0] in inside), None)

    def _on(self, module: nn.Module, reason: str) -> Blame:
        name = self._names[module]
        return Blame(name, f"Layer {name} ({type(module).__name__}) {reason}.")

    def _agree(self, call: LayerCall, part: Callable[[LayerCall], Tensors]) -> bool | None:
        """Whether the micro-batches' tensors make up the plain call's; None if that is unknown."""
        same_layer = [each for each in self._plain.all if each.layer is call.layer]
        piped = self._piped.by_microbatch(call.layer)
        if not piped or any(len(calls) != len(same_layer) for calls in piped):
            return None
        parts = [part(calls[same_layer.index(call)]) for calls in piped]
        answers = {
            self._make_up([each[path] for each in parts], whole)
            if all(path in each for each in parts)
            else None
            for path, whole in part(call).items()
        }
        return False if False in answers else None if None in answers else True

    def _make_up(self, pieces: list[Tensor], whole: Tensor) -> bool | None:
        if any(each.is_nested or each.dim() != whole.dim() for each in (whole, *pieces)):
            return None
        cut = {at for each in pieces for at in range(each.dim()) if each.size(at) != whole.size(at)}
        if len(cut) > 1:
            return None
        joined = [torch.cat(pieces, *cut)] if cut else pieces
        return all(self._closeness.compare("", "", each, whole).ok for each in joined)

    @contextmanager
    def _finding_suspects(
        self, layers: set[nn.Module], devices: Sequence[torch.device]
    ) -> Iterator[None]:
        """Note, in the order they end, the modules that micro-batching is known to change."""
        streams = random_streams(devices)
        starts: list[tuple[list[Any], list[Tensor], Contents]] = []

        def before(module: nn.Module, _: Any) -> None:
            buffers = [buffer.clone() for buffer in module.buffers()]
            attributes = Contents([module] if module in layers else [])
            starts.append(([stream.read() for stream in streams], buffers, attributes))

        def after(module: nn.Module, _: Any) -> None:
            states, buffers, attributes = starts.pop()
            suspect = partial(self._suspects.setdefault, module)
            if torch_internals.is_batch_norm(module) and (module.training or not buffers):
                suspect("normalises each micro-batch by that micro-batch's own mean and variance")
            elif not all(s.same(s.read(), old) for s, old in zip(streams, states, strict=True)):
                suspect("draws random numbers, and each task draws its own")
            elif not all(map(self._is_unchanged, buffers, module.buffers())):
                suspect("updates its buffers or weights once per micro-batch, not per batch")
            if not attributes.holds():
                self._stateful.add(module)

        with ExitStack() as hooks:
            for module in {each for layer in layers for each in layer.modules()}:
                hooks.enter_context(hooked(module, before, after))
            yield

    def _is_unchanged(self, before: Tensor, after: Tensor) -> bool:
        return self._closeness.compare("", "", after, before).error == 0
