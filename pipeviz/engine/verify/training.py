"""A few iterations of training in one way, and the values that each iteration leaves.

One would not do: it may be right by luck, or leave state that spoils the next.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from pipeviz.engine.fidelity.randomness.global_generators import have_moved, states_of
from pipeviz.engine.fidelity.state.undoing import random_streams
from pipeviz.engine.partition.watching.arguments import hugging_face_config
from pipeviz.engine.verify import moves
from pipeviz.engine.verify.attributes import STREAMS, Attributes
from pipeviz.engine.verify.batches import Round, by_path
from pipeviz.engine.verify.closeness import without_fast_path
from pipeviz.engine.verify.gradients import weights_of
from pipeviz.engine.verify.sandbox import Sandbox
from pipeviz.schedules.schedule import Schedule

LOSS = "output", "loss"
OTHER_SCALE = 0.7390851  # any number that is far from a simple fraction

Values = dict[tuple[str, str], Tensor | None]  # by kind and name
# Runs forward and backward on an input and a target. Gives the outputs, by name.
Way = Callable[[Any, Any], dict[str, Any]]


class Training:
    """Every way starts from the same state, and gets the same update between its iterations."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox, self.attributes = sandbox, Attributes(sandbox)
        pipe, model = sandbox.pipe, sandbox.model
        self._names = {id(each): name for name, each in _named_tensors(model)}
        owned = {id(each) for each in (*weights_of(pipe), *weights_of(model))}
        # The other leaves that may get a gradient: the loss's own, globals, closures.
        self.others: dict[str, Tensor] = {}
        for leaf in sandbox.marks.leaves():
            if id(leaf) not in owned and id(leaf) not in sandbox.batches.named:
                name = sandbox.names.get(id(leaf), f"a tensor of shape {tuple(leaf.shape)}")
                while name in self._names.values():
                    name += "'"
                self.others[name], self._names[id(leaf)] = leaf, name
        reached = [it for it in sandbox.marks.contents.objects if issubclass(type(it), nn.Module)]
        own = {*pipe.modules(), *model.modules()}
        self._other_modules: dict[str, nn.Module] = {}  # such as the loss
        for module in (each for each in reached if each not in own):
            name = self.attributes.names.get(id(module), type(module).__name__)
            name += f"#{len(self._other_modules)}" * (name in self._other_modules)
            self._other_modules[name] = module
        self._other_weights = {  # such as a teacher's, which the loss may move
            name: weight
            for prefix, module in self._other_modules.items()
            for name, weight in module.named_parameters(prefix, recurse=False)
            if id(weight) not in owned and not weight.is_meta and not is_lazy(weight)
        }
        self.rounds: list[Round] = []

    def plain(self, x: Any, target: Any) -> dict[str, Any]:
        """The way that the others are held to."""
        return self._backward(self.sandbox.plain(x), target)

    def lockstep(self, x: Any, target: Any) -> dict[str, Any]:
        """`pipe(x)`, and `backward()`."""
        return self._backward(self.sandbox.piped(x), target)

    def step(self, schedule: Schedule | str, reduction: str, x: Any, target: Any) -> dict[str, Any]:
        """`pipe.step`."""
        pipe, loss_fn = self.sandbox.pipe, self.sandbox.loss_fn
        return {"loss": pipe.step(x, target, loss_fn, schedule, reduction=reduction).reshape(())}

    def iterations(self, way: Way) -> Iterator[Values]:
        """The values after each of the `rounds`, good until the next."""
        self.sandbox.marks.undo()
        module = self.sandbox.model if self._is_plain(way) else self.sandbox.pipe
        return (
            self._evaluated(way) if round.is_eval else self._iteration(way, module, at)
            for at, round in enumerate(self.rounds)
        )

    def rounding_otherwise(self, x: Any, target: Any) -> dict[str, Any]:
        """The plain way, with each weight off in its last digits, and the loss scaled."""
        with torch.no_grad():
            for weight in weights_of(self.sandbox.model):
                if weight.requires_grad and weight.is_floating_point():
                    weight *= 1 + torch.finfo(weight.dtype).eps
        loss = self.sandbox.loss(self.sandbox.plain(x), target) * OTHER_SCALE
        self.sandbox.backward(loss)
        return {"loss": loss.detach().reshape(())}

    def nudged(self, share: float, x: Any, target: Any) -> dict[str, Any]:
        """The plain way, after each weight has been nudged up or down."""
        for name, weight in self.sandbox.model.named_parameters():
            if weight.dtype in self.sandbox.dtypes and weight.layout == torch.strided:
                moves.nudge(weight.detach(), name, share)
        return self.plain(x, target)

    def may_lack(self, way: Way) -> list[str]:
        """The kinds of value that a way need not give in full: no key-value cache is filled."""
        has_cache = any(map(hugging_face_config, self.sandbox.model.modules()))
        return ["in eval"] * has_cache + ["output"] * (way != self.lockstep)

    def name_of(self, weight: Tensor) -> str:
        """The plain model's name for a weight, or else its variable's."""
        return self._names.get(id(weight), "")

    def _is_plain(self, way: Way) -> bool:
        return getattr(way, "func", way) in (self.plain, self.rounding_otherwise, self.nudged)

    def _iteration(self, way: Way, module: nn.Module, at: int) -> Values:
        if at:  # the second iteration adds to the gradients, and the third starts anew
            self._update(module, is_large=at > 1)
        batches = self.sandbox.batches
        x, target, inputs = batches.make(self.rounds[at])
        generators = states_of(self.sandbox.pipe.devices)
        values = _values("output", way(x, target))
        if not self._is_plain(way) and have_moved(generators):  # maybe as far, but for a seed
            values |= _values("log", {STREAMS: "a seed"})
        weights = self._by_name(module.named_parameters())
        learning = {name: each for name, each in weights.items() if each.requires_grad}
        learning |= {
            name: it for name, it in (weights | self.others).items() if it.grad is not None
        }
        values |= {("gradient", name): each.grad for name, each in (learning | inputs).items()}
        hook_calls = {name: self.sandbox.marks.hook_calls(it) for name, it in learning.items()}
        values |= _values("hook calls", {name: n for name, n in hook_calls.items() if n})
        values |= self.state(module) | _values("weight", self._other_weights | weights)
        # What a forward writes into its batch, the caller may read, or pass in again.
        for path, part in (by_path("input", x) | by_path("target", target)).items():
            values |= _values("batch" if batches.was_blank(path) else "log", {path: part})
        return values

    def _evaluated(self, way: Way) -> Values:
        """The output in eval mode, which has code of its own, and may read what training left."""
        sandbox = self.sandbox
        is_copy = not set(weights_of(sandbox.model)) <= set(weights_of(sandbox.pipe))
        is_piped = way != self.plain and (is_copy or way == self.lockstep)  # step has no output
        run = sandbox.piped if is_piped else sandbox.plain
        module = sandbox.pipe if is_piped else sandbox.model
        for each in (*sandbox.pipe.children(), sandbox.model):
            if each is not sandbox.pipe:  # `marks.undo()` ends it, for all but the pipe
                each.eval()
        before = [(each, each.read()) for each in random_streams(sandbox.pipe.devices)]
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            with without_fast_path():
                values = _values("in eval", by_path("output", run(sandbox.batches.make()[0])))
            if any(isinstance(each, nn.MultiheadAttention) for each in module.modules()):
                # It zeroes padded positions, which a loss mostly leaves out, and misreads a bias.
                fast = run(sandbox.batches.make()[0])
                values |= _values("log", by_path("torch's fast path in eval mode: output", fast))
        if way == self.plain and not all(it.same(it.read(), old) for it, old in before):
            raise ValueError("its output is random")
        return values | self.state(module)

    def _backward(self, output: Any, target: Any) -> dict[str, Any]:
        outputs = {
            name: leaf.detach().clone() if isinstance(leaf, Tensor) else leaf
            for name, leaf in by_path("output", output).items()
        }
        loss = self.sandbox.loss(output, target)
        self.sandbox.backward(loss)
        return outputs | {"loss": loss.detach().reshape(())}

    def state(self, model: nn.Module) -> Values:
        """The buffers, extra state and attributes of a model, and of all else that is in use."""
        state: dict[str, Any] = self._by_name(model.named_buffers())
        names, others = self.sandbox.names, self._other_modules
        for name, module in others.items():
            state |= module.named_buffers(name, recurse=False)
        for name, module in (*model.named_modules(), *others.items()):
            if type(module).get_extra_state is not nn.Module.get_extra_state:
                prefix = f"{names.get(id(module), name)}._extra_state"
                state |= by_path(prefix, module.get_extra_state())
        attributes = {key: _as_tensor(it) for key, it in self.attributes.values().items()}
        return _values("buffer", state) | attributes

    def _by_name(self, named: Iterator[tuple[str, Tensor]]) -> dict[str, Tensor]:
        return {self._names.get(id(tensor), name): tensor for name, tensor in named}

    def _update(self, module: nn.Module, *, is_large: bool) -> None:
        """Move every weight, so that a stale copy shows, and so does what a faint one hides."""
        others = {name: each for name, each in self.others.items() if each.grad is not None}
        with torch.no_grad():
            for name, weight in (others | self._by_name(module.named_parameters())).items():
                if weight.requires_grad and weight.layout == torch.strided:
                    moves.update(weight, name, is_large=is_large)
                weight.grad = None if is_large else weight.grad
        torch.clear_autocast_cache()


def _named_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [*module.named_parameters(), *module.named_buffers()]


def _values(kind: str, found: dict[str, Any]) -> Values:
    """Those that can be compared, as tensors."""
    tensors = {(kind, name): _as_tensor(it) for name, it in found.items()}
    return {key: it for key, it in tensors.items() if it is not None}


def _as_tensor(value: Any) -> Tensor | None:
    if isinstance(value, int) and value.bit_length() < 53:  # a count must agree exactly
        return torch.tensor(value)
    if isinstance(value, Number):
        with suppress(OverflowError):
            return torch.tensor(complex(value), dtype=torch.cdouble)  # type: ignore[call-overload]
    if isinstance(value, str):
        return torch.tensor(list(map(ord, value)))
    return value if isinstance(value, Tensor) and not is_lazy(value) else None
