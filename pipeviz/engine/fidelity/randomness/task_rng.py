"""Random numbers that depend neither on thread timing nor on being drawn for the second time.

Stages run side by side, so they cannot share the global generator: who draws first is a race, and
rewinding it for a recompute would make other threads repeat their draws. Instead each random
operator gets a generator of its own, seeded by

    (one draw from the global generator, stage, micro-batch, the operator's count in the task)

A recompute counts from the same start, and so gets the same dropout masks.

There is one fallback, for a layer that handles the global generator itself and for a device or a
torch on which operators cannot be served: from there on the task has the global generators to
itself, seeded in the same way. Such tasks run one at a time.
"""

import functools
import hashlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from pipeviz.engine import torch_internals
from pipeviz.engine.fidelity.randomness import global_generators
from pipeviz.engine.fidelity.randomness.global_generators import (
    States,
    default_generator,
    exclusively,
)
from pipeviz.engine.torch_internals import Operator

_AT_ONCE = -1  # in place of a count: the bookmark was made after the task had fallen back


class _OnThisThread(threading.local):
    rng: "TaskRng | None" = None


_local = _OnThisThread()
_setting_up = threading.Lock()


class Seed:
    """One call's draw from the global generator. A model with no randomness never makes it."""

    def __init__(self) -> None:
        self._value: int | None = None
        self._is_drawn = False

    def draw(self) -> None:
        """Move the global generator on, so that the next call gets another seed."""
        if not self._is_drawn:
            with exclusively():
                if not self._is_drawn:
                    value = _random_number(None)
                    self._value, self._is_drawn = self._value or value, True

    def mixed_with(self, *parts: object) -> int:
        """A seed for these parts. Before `draw`, hold the global generators to ask for one."""
        if self._value is None:
            self._value = _random_number(torch.default_generator.clone_state())
        digest = hashlib.blake2b(repr((self._value, parts)).encode(), digest_size=7).digest()
        return int.from_bytes(digest)


class _InnerSeed(Seed):
    """For a pipeline that is a layer of another: its seed is one of the outer task's draws."""

    def __init__(self, outer: Seed, *parts: object) -> None:
        self._outer, self._parts = outer, parts

    def draw(self) -> None:
        self._outer.draw()

    def mixed_with(self, *parts: object) -> int:
        return self._outer.mixed_with(*self._parts, *parts)


def new_seed() -> Seed:
    """The seed of a call that begins now. If the call is repeated in a recompute, so is it."""
    outer = current_rng()
    if outer and outer.seed and not outer.is_on_global:
        outer.count += 1
        return _InnerSeed(outer.seed, *outer.task, outer.count)
    if outer:
        outer.fall_back()
    return Seed()


class TaskRng:
    """The random numbers of one task. Without a seed, they are the global generator's next ones."""

    def __init__(
        self,
        seed: Seed | None = None,
        task: tuple[object, ...] = (),
        devices: Iterable[torch.device] = (),
    ) -> None:
        self.seed, self.task, self.devices = seed, task, frozenset(devices)
        self.count, self.is_needed = 0, True
        self.is_on_global = self.has_fallen_back = False
        self._is_replay = False
        self._states: dict[int, Tensor] = {}  # of generators that are not ours, by count
        self._fell_back_at: dict[int, States] = {}  # where the global ones stood, by count
        self._enclosing: Callable[[], torch.Generator | None] | None = None
        self._at_end = ExitStack()

    def bookmark(self) -> "TaskRng":
        """A copy that will repeat what this one draws from now on."""
        copy = TaskRng(self.seed, self.task, self.devices)
        copy.count, copy._states, copy._is_replay = self.count, self._states, True
        copy._fell_back_at, copy.is_needed = self._fell_back_at, self.is_needed
        if self.is_on_global:
            copy._fell_back_at = {_AT_ONCE: global_generators.states_of(self.devices)}
        return copy

    def afresh(self) -> "TaskRng":
        """A copy that repeats nothing: what a recompute gets without random replay."""
        return TaskRng(self.seed, (*self.task, "afresh"), self.devices)

    def active(self) -> AbstractContextManager[None]:
        """Serve this thread's random operators."""
        return self._serving() if self.is_needed and current_rng() is not self else nullcontext()

    @contextmanager
    def _serving(self) -> Iterator[None]:
        can_serve = _set_up(self.devices)
        outer, _local.rng = _local.rng, self
        try:
            with self._at_end, torch_internals.intercepting() if can_serve else nullcontext():
                if not can_serve or _AT_ONCE in self._fell_back_at:
                    self.fall_back()
                yield
        finally:
            _local.rng = outer

    def fall_back(self) -> None:
        """Draw from the global generators until the task ends, and keep other tasks off them."""
        if self.is_on_global:
            return
        self.is_on_global = self.has_fallen_back = True
        start = self._fell_back_at.get(_AT_ONCE) or self._fell_back_at.get(self.count)
        if start is None and self.seed is None:  # no pipeline: they are the caller's to use
            self._fell_back_at[self.count] = global_generators.states_of(self.devices)
            return
        self.hold_global_generators()
        self._at_end.enter_context(self._borrowing(start or self._seeded_states()))

    def hold_global_generators(self) -> None:
        """Keep other tasks off the global generators until this one ends."""
        self._at_end.enter_context(exclusively())

    def give_back(self) -> None:
        """Let go of the global generators before the task has ended."""
        self._at_end.close()
        self.is_on_global = False

    def serve(self, call: "_RandomCall") -> Any:
        if self._enclosing:  # `rand` calls `uniform_`: one draw, not two
            return call.run_with(self._enclosing() if call.takes_generator else None)
        default = default_generator(call.device)
        if default is None:
            self.devices |= {call.device}
            self.fall_back()
        self.count += 1
        own = call.generator
        own = None if own is None or global_generators.is_default(own) else own
        if default is None or (self.is_on_global and own is None):
            return call.run_with(None)
        with self._generator(own or default, None if own else self.seed) as generator:
            if call.takes_generator or call.draws_through_others:
                self._enclosing = generator
                return call.run_with(generator() if call.takes_generator else None)
            self._enclosing = lambda: None
            with _lent_to(default, generator()):
                return call.run_with(None)

    @contextmanager
    def _generator(
        self, shared: torch.Generator, seed: Seed | None
    ) -> Iterator[Callable[[], torch.Generator]]:
        """This operator's generator, made on demand: not every suspect operator really draws."""
        is_replay = self.count in self._states
        own: torch.Generator | None = None

        def generator() -> torch.Generator:
            nonlocal own
            if own is None:
                own = torch.Generator(shared.device)
                if seed:
                    seed.draw()
                    own.manual_seed(seed.mixed_with(*self.task, self.count))
                else:
                    own.set_state(self._states.setdefault(self.count, shared.get_state()))
            return own

        try:
            yield generator
        finally:
            self._enclosing = None
        if not is_replay and self.count in self._states:
            with exclusively(), torch_internals.unseen():
                # Move the real generator on as the draw would have, but never back.
                if torch.equal(shared.get_state(), self._states[self.count]):
                    shared.set_state(generator().get_state())

    def _seeded_states(self) -> States:
        assert self.seed
        return {
            device: torch.Generator(device)
            .manual_seed(self.seed.mixed_with(*self.task, self.count, device.type))
            .get_state()
            for device in global_generators.states_of(self.devices)
        }

    @contextmanager
    def _borrowing(self, states: States) -> Iterator[None]:
        with global_generators.standing_at(states):
            yield
            has_drawn = not self._is_replay and global_generators.have_moved(states)
        if has_drawn and self.seed:
            self.seed.draw()


def current_rng() -> TaskRng | None:
    """The random numbers that serve this thread."""
    return _local.rng


class _RandomCall:
    """One call of an operator that may draw."""

    def __init__(
        self, operator: Operator, run: Callable[..., Any], args: Sequence[Any], kwargs: Any
    ) -> None:
        self._run, self._args, self._kwargs = run, args, kwargs
        self._names = names = _argument_names(operator)
        arguments = dict(zip(names, args, strict=False), **kwargs)
        self.device = _device_of(args, kwargs)
        self.takes_generator = "generator" in names
        self.generator: torch.Generator | None = arguments.get("generator")
        # Attention and recurrent kernels draw only for their dropout.
        rate = "dropout_p" if "dropout_p" in names else "dropout"
        self.is_idle = self.device.type == "meta" or (rate in names and not arguments.get(rate))

    @property
    def draws_through_others(self) -> bool:
        """On the CPU, operators without a generator call ones with, unless a mode hides that."""
        modes = torch_internals.dispatch_modes()
        ours = all(isinstance(mode, torch_internals.OperatorMode) for mode in modes)
        return self.device.type == "cpu" and ours

    def run_with(self, generator: torch.Generator | None) -> Any:
        if generator is None:
            return self._run(*self._args, **self._kwargs)
        before = self._args[: self._names.index("generator")]
        return self._run(*before, **self._kwargs | {"generator": generator})


def _device_of(args: Sequence[Any], kwargs: Any) -> torch.device:
    if device := kwargs.get("device"):
        return torch.device(device)
    for value in args:
        if isinstance(value, Tensor):
            return value.device
    return torch.device("cpu")


@functools.cache
def _argument_names(operator: Operator) -> list[str]:
    return [argument.name for argument in torch_internals.schema(operator).arguments]


@functools.cache
def _set_up(devices: frozenset[torch.device]) -> bool:
    """Make torch tell us of draws and of uses of the generators' state. False if it cannot."""
    with _setting_up:
        for device_type in {"cpu", *(device.type for device in devices)}:
            global_generators.announce_state_functions(device_type, _before_state_function)
        return _interception() is not None


@functools.cache
def _interception() -> object | None:
    return torch_internals.intercept_random_operators(_on_random_operator)


def _on_random_operator(operator: Operator, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    rng, call = current_rng(), _RandomCall(operator, run, args, kwargs)
    if rng is None or call.is_idle or torch_internals.is_compiling_here():
        return call.run_with(None)
    return rng.serve(call)


def _before_state_function() -> None:
    if (rng := current_rng()) is None:
        return
    # The compiler saves and restores the state too. Whether it has to run must change no mask.
    rng.hold_global_generators() if torch_internals.is_compiling_here() else rng.fall_back()


def _random_number(generator: torch.Generator | None) -> int:
    with torch_internals.unseen(), torch_internals.not_intercepting():
        return int(torch.randint(1 << 62, (), generator=generator, device="cpu"))


@contextmanager
def _lent_to(default: torch.Generator, generator: torch.Generator) -> Iterator[None]:
    """For fused kernels that take no generator: let the device's own one stand in for ours."""
    with exclusively():
        own_state = default.get_state()
        default.set_state(generator.get_state())
        try:
            yield
        finally:
            generator.set_state(default.get_state())
            default.set_state(own_state)
