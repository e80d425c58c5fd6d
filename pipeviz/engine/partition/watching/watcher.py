"""Runs a model's real forward for its tape. This file sees its modules, and `glue.py` the rest."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from pipeviz.engine import torch_internals
from pipeviz.engine.fidelity.state.contents import Contents
from pipeviz.engine.fidelity.state.undoing import python_generators
from pipeviz.engine.fidelity.state.variables import variables_of
from pipeviz.engine.fidelity.state.writes import GivenBatch
from pipeviz.engine.nested import fill, flatten, tensors_in
from pipeviz.engine.partition.devices import placed
from pipeviz.engine.partition.watching.arguments import bound_arguments, without_cache
from pipeviz.engine.partition.watching.blocks import Blocks, Isolation, has_parts
from pipeviz.engine.partition.watching.errors import CannotCut, Line, first_line_of
from pipeviz.engine.partition.watching.glue import GlueWatcher
from pipeviz.engine.partition.watching.intercepting import intercepting
from pipeviz.engine.partition.watching.operators import leaving_no_mark
from pipeviz.engine.partition.watching.programs import Program
from pipeviz.engine.partition.watching.reads import Answers, steps_to_check
from pipeviz.engine.partition.watching.tape import Depends, Step, Tape, objects_in
from pipeviz.engine.partition.watching.updates import mark_early_updates
from pipeviz.engine.partition.watching.writer import TapeWriter


@dataclass(eq=False)
class Watched:
    """A tape, and what goes with it."""

    tape: Tape
    # What must give the same results for the tape to serve another batch.
    checks: list[Step] = field(default_factory=list)
    # The state that the glue's own Python left, if it changed any. No replay would do that again.
    effects: Contents | None = None
    draws_in_python: bool = False
    stored: dict[Tensor, int] = field(default_factory=dict)  # the values among those effects
    left_on_blocks: dict[tuple[nn.Module, str], Tensor] = field(default_factory=dict)
    programs: list[Program] = field(default_factory=list)  # the tape, cut into stages


def watch(
    model: nn.Module,
    blocks: Blocks,
    devices: Sequence[torch.device],
    inputs: Any,
    told: Answers | None = None,
) -> Watched:
    """Watch a forward; and again, with more blocks opened, until the rest stand alone.

    `inputs` are `(args, kwargs)`. `told` answers the glue's reads, if the whole batch has decided.
    """
    if torch_internals.under_function_transform():
        raise TypeError(
            "pipeviz.pipeline cannot watch a forward inside torch.func. Transform "
            "the model itself, which has the same weights, or use torch.autograd.grad on the pipe."
        )
    with_variables = False
    while True:
        isolation = Isolation(model, blocks.of(model), with_variables=with_variables)
        watched = _watch_once(model, isolation, devices, inputs, told)
        if stuck := isolation.must_open & blocks.opened:
            raise CannotCut(
                f"{min(stuck)} is TorchScript, and shares more than tensors with the rest",
                first_line_of(model),
                "Hand it tensors only, or use it without torch.jit.",
            )
        if isolation.must_open:
            blocks = blocks.opening(*isolation.must_open)
        elif watched.effects and not with_variables:  # a block may read what was changed
            with_variables = True
        else:
            break
    tape = watched.tape
    for path, leaf in objects_in(tape.output).items():
        raise CannotCut(
            f"forward returns a {type(leaf).__name__}{path and f' at {path}'}, and the "
            "micro-batches' cannot be joined into one",
            first_line_of(model),
            "Return its tensors instead. For a key-value cache, leave out use_cache=True.",
        )
    mark_early_updates(tape)
    watched.checks = tape.leading_to(steps_to_check(tape, was_told=told is not None))
    return watched


def _watch_once(
    model: nn.Module,
    isolation: Isolation,
    devices: Sequence[torch.device],
    inputs: Any,
    told: Answers | None,
) -> Watched:
    def state_of_glue() -> Contents:
        return Contents([model, *python_generators()], isolation.blocks.values(), variables_of)

    before, generators = state_of_glue(), Contents(python_generators())
    with leaving_no_mark(model, inputs):
        watcher = _Watcher(model, isolation, devices, inputs)
        try:
            tape = watcher.run(told)
        except Exception as error:
            error.add_note("Raised while pipeviz watched the model's forward for its steps.")
            raise
        watched = Watched(tape, left_on_blocks=isolation.left_on_blocks())
        if watcher.ran_hooks or not before.holds():
            watched.effects, watched.draws_in_python = state_of_glue(), not generators.holds()
            watched.stored = watcher.numbers_of(watched.effects.objects)
        if isolation.changed_themselves and not isolation.must_open:
            # Glue that resets a block shows only in a second forward, when there is a change.
            again = Isolation(model, isolation.is_whole, with_variables=False)
            with suppress(Exception):
                _Watcher(model, again, devices, inputs).run(told)
            isolation.must_open |= again.must_open
    return watched


class _Watcher:
    """One run of a forward, on copies of the inputs."""

    def __init__(
        self, model: nn.Module, isolation: Isolation, devices: Sequence[torch.device], inputs: Any
    ) -> None:
        tensors, self._template = flatten(inputs)
        self._inputs = fill(self._template, [each.to(devices[0], copy=True) for each in tensors])
        self._model, self._isolation = model, isolation
        self._names = {module: name for name, module in model.named_modules()}
        self._writer = TapeWriter(model, self._inputs, isolation, devices)
        trainable: list[Tensor] = [weight for weight in model.parameters() if weight.requires_grad]
        self._weights = trainable or [torch.zeros((), requires_grad=True)]
        self.ran_hooks = False  # of opened modules: they are glue too

    def run(self, told: Answers | None) -> Tape:
        glue, (args, kwargs) = GlueWatcher(self._writer, told), self._inputs
        batch = GivenBatch(self._inputs, self._template)
        with intercepting(self._model, self._on_module, glue.on_function), glue.watching():
            output = self._model(*args, **kwargs)
        batch.warn_of_lost_writes(output)
        self._isolation.check_all()
        self._writer.check_origins(output, first_line_of(self._model))
        tape = self._writer.tape
        tape.output, tape.returns = self._writer.template(output)
        return tape

    def numbers_of(self, objects: Iterable[Any]) -> dict[Tensor, int]:
        """Which of these objects are tensors that the forward made, and their numbers."""
        made = [it for it in objects if isinstance(it, Tensor) and self._writer.value_of(it)]
        return dict(zip(made, self._writer.template(made)[1], strict=True))

    def _on_module(self, module: nn.Module, call: Any, args: Any, kwargs: Any) -> Any:
        name = self._names.get(module)
        # A module that is not the model's is plain glue; a class's `__call__` may call its base's.
        if self._writer.is_in_step or name is None or name in self._writer.inside[-1:]:
            return call(*args, **kwargs)
        is_whole = self._isolation.is_whole[name]
        self._writer.enter(name, is_block=is_whole or bool(name and not has_parts(module)))
        run = self._call_block if is_whole else self._call_opened
        return run(name, module, call, args, without_cache(module, args, kwargs))

    def _call_opened(self, name: str, module: nn.Module, call: Any, args: Any, kwargs: Any) -> Any:
        if torch_internals.has_backward_hooks(module):
            raise CannotCut(
                f"{name or 'the model'} has a backward hook, but no single stage runs it whole",
                first_line_of(module),
                "Register the hook on one of its blocks, or on a weight.",
            )
        self.ran_hooks |= torch_internals.has_call_hooks(module)
        first_step = len(self._writer.tape.steps)
        self._writer.inside.append(name)
        try:
            output = call(*args, **kwargs)
        finally:
            self._writer.inside.pop()
        if name:
            self._writer.name_outputs(name, first_step, tensors_in(output))
        return output

    def _call_block(self, name: str, block: nn.Module, call: Any, args: Any, kwargs: Any) -> Any:
        writer, isolation = self._writer, self._isolation
        with writer.step(block, args, kwargs, block=name) as (step, activity):
            writer.name_masks((bound_arguments(block, args, kwargs) or {}) | kwargs)
            args, kwargs = placed(block, (args, kwargs), writer.devices)
            with isolation.checking(name, (args, kwargs), writer.value_of):
                output = call(*args, **kwargs)
            if Depends.DATA_FOR_SIZE in activity.adds and name in isolation.changed_themselves:
                writer.tape.has_hidden_reads = True  # it may keep what it has read on `self`
            if objects_in(output):  # such as a distribution
                isolation.must_open.add(name)
                return output

            originals, template = flatten(output)
            if originals and _is_users_loss(block, originals):
                isolation.must_open.add(name)  # to see what it divides by
            if next(block.parameters(), None) is not None:
                activity.adds |= Depends.ACTIVATION
            elif _needs_gradient((args, kwargs)) and not _needs_gradient(originals):
                activity.removes |= Depends.ACTIVATION  # such as positions, made to fit its input
            # New tensors, also where the block returned its input: next time it might not.
            fresh = [self._without_graph(each, step.line) for each in originals]
            writer.finish(step, output := fill(template, fresh), activity)
            for original, tensor in zip(originals, fresh, strict=True):
                writer.same_as(original, tensor)  # a hook may have kept it for the glue
            return output

    def _without_graph(self, tensor: Tensor, line: Line) -> Tensor:
        """Gradients are on, so that forward behaves as usual. But no activations should be kept."""
        if not tensor.requires_grad or not torch.is_grad_enabled():
            return tensor.detach()
        return _DroppedGraph.apply([tensor.detach()], line, *self._weights)


class _DroppedGraph(torch.autograd.Function):
    """Stands for a block's graph. Backward gets here only if the forward stored its result."""

    @staticmethod
    def forward(data: list[Tensor], line: Line, *weights: Tensor) -> Tensor:
        return data[0]

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.line = inputs[1]

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise CannotCut(
            "the loss uses a tensor that forward stored on a module, or that a hook kept, and its "
            "gradient would pass by the pipeline. It comes from this line",
            ctx.line,
            "Return that tensor from forward, and take it from the output.",
        )


def _is_users_loss(block: nn.Module, outputs: list[Tensor]) -> bool:
    is_loss = all(not each.dim() for each in outputs) and _needs_gradient(outputs)
    return is_loss and not type(block).__module__.startswith("torch.")


def _needs_gradient(value: Any) -> bool:
    return any(tensor.requires_grad for tensor in tensors_in(value))
