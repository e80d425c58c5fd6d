"""The stages of a watched model, and the partition that runs a call's tapes on them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from pipeviz.engine import torch_internals
from pipeviz.engine.nested import Hole, fill, flatten, leaves
from pipeviz.engine.partition.devices import move_to_devices
from pipeviz.engine.partition.partition import BeforeLayer, Partition, Stages
from pipeviz.engine.partition.watching.corrections import Corrections
from pipeviz.engine.partition.watching.errors import CannotCut
from pipeviz.engine.partition.watching.programs import Program
from pipeviz.engine.partition.watching.reads import difference
from pipeviz.engine.partition.watching.tape import UNNAMED, Tape
from pipeviz.engine.skip.store import current_store


@dataclass(eq=False)
class _Glue:
    """The names of the modules whose forward runs between a stage's blocks.

    The model is kept in here, and not on the stage, so that a recompute restores that stage alone.
    """

    model: nn.Module
    names: dict[str, None]


class ModelStage(nn.Module):
    """Holds a stage's blocks and the tensors that its glue reads, under the model's names."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._glue = _Glue(model, {})

    @property
    def glue(self) -> dict[str, nn.Module]:
        """The modules whose own forward runs between the blocks."""
        return {name: self._glue.model.get_submodule(name) for name in self._glue.names}

    def take_in(self, program: Program) -> None:
        """Hold whatever a program needs."""
        for step, *_ in program.instructions:
            if step.is_block:
                torch_internals.children(self)[step.module] = step.function
            else:
                self._glue.names[step.module] = None
        parameters, buffers = torch_internals.own_tensors(self)
        for number in program.constants:
            name, tensor = program.tape.values[number].name, program.tape.constants[number]
            if name != UNNAMED:
                (parameters if isinstance(tensor, nn.Parameter) else buffers)[name] = tensor

    def clear(self) -> None:
        """Forget everything: in the model, a module or a tensor may have been replaced."""
        tables = torch_internals.children(self), *torch_internals.own_tensors(self)
        for table in (self._glue.names, *tables):
            table.clear()

    def forward(
        self,
        inputs: Any,
        *,
        program: Program,
        corrections: Corrections,
        before_layer: BeforeLayer,
        device: torch.device,
    ) -> Any:
        """Run a program on a micro-batch's tensors, and return the stage's output."""
        tape, store, layer = program.tape, current_store(), None
        values: Any = {number: self._constant(tape, number, device) for number in program.constants}
        values |= zip(program.takes, flatten(inputs)[0], strict=True)
        values |= {skip.value: store.pop(skip.key) for skip in program.pops}
        for step, arguments, frees, position in program.instructions:
            args, kwargs = fill(arguments, values)
            if step.is_block:
                args, kwargs = before_layer(step.module, (args, kwargs))
            elif step.module != layer:
                before_layer(step.module or type(self._glue.model).__name__, ())
            layer = step.module
            result = corrections.corrected(position, step).run(args, kwargs)
            if found := difference(tape, step, result):
                problem = f"forward {found[0]}, and only the running pipeline could show that"
                raise CannotCut(problem, found[1])
            values.update(zip(step.gives, flatten(result)[0], strict=False))
            for number in frees:
                del values[number]
        store.update({skip.key: values[skip.value] for skip in program.stashes})
        if program.output is tape.output:
            values |= {at: correct(values[at]) for at, correct in corrections.outputs.items()}
        return fill(program.output, values)

    def _constant(self, tape: Tape, number: int, device: torch.device) -> Tensor:
        # By name, as a recompute puts its own copies of the buffers into the table.
        buffers = torch_internals.own_tensors(self)[1]
        tensor = buffers.get(tape.values[number].name, tape.constants[number])
        is_plain_number = tensor.is_cpu and not tensor.dim()  # every device takes it as it is
        return tensor if is_plain_number else tensor.to(device)


@dataclass(frozen=True)
class WatchedPartition(Partition):
    """By micro-batch: each stage's program, and the corrections to it."""

    programs: tuple[Sequence[Program], ...] = ()
    corrections: tuple[Corrections, ...] = ()
    whole: Sequence[Program] = ()  # for the batch in one piece

    def run(self, stage: int, microbatch: int, value: Any, before_layer: BeforeLayer) -> Any:
        return self.stages[stage](
            value,
            program=self.programs[microbatch][stage],
            corrections=self.corrections[microbatch],
            before_layer=before_layer,
            device=self.devices[stage],
        )

    def as_one(self) -> Partition:
        return replace(self, programs=(self.whole,), corrections=(Corrections(),))

    def whole_shapes(self) -> Mapping[str, tuple[int, ...]]:
        tape = self.whole[0].tape
        return {path: tape.values[number].shape for path, number in _returned(tape).items()}

    def joins(self) -> Mapping[str, str]:
        first, *others = (set(each.joins.items()) for each in self.corrections)
        agreed = dict(first.intersection(*others))
        returned = _returned(self.whole[0].tape).items()
        return {path: agreed[number] for path, number in returned if number in agreed}

    def origin_of(self, path: str) -> str | None:
        tape = self.whole[0].tape
        number = _returned(tape).get(path)
        step = None if number is None else tape.maker(number)
        return str(step.line) if step else None

    def first_to_see_inputs(self) -> None:
        return None


def _returned(tape: Tape) -> dict[str, int]:
    """The number of the value at each place in the output."""
    return {path: it.index for path, it in leaves(tape.output).items() if isinstance(it, Hole)}


def place_model(model: nn.Module, stages: Stages, devices: Sequence[torch.device]) -> None:
    """Move what each stage holds to its device, and what none holds yet to the first."""
    move_to_devices(stages, devices)
    in_blocks = {module for stage in stages for module in stage.modules()}
    # A stage only refers to the tensors that its glue reads, so the model must get the moved ones.
    moved = {
        name: tensor
        for stage in stages
        for table in torch_internals.own_tensors(stage)
        for name, tensor in table.items()
    }
    for prefix, module in model.named_modules():
        for table in () if module in in_blocks else torch_internals.own_tensors(module):
            for name, tensor in table.items():
                if (path := f"{prefix}.{name}".lstrip(".")) in moved:
                    table[name] = moved[path]
                elif tensor is not None and tensor.device not in devices:
                    table[name] = _moved(tensor, devices[0])


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    """As `Module.to` does it: a parameter stays the same object where the device allows."""
    if not isinstance(tensor, nn.Parameter):
        return tensor.to(device)
    return nn.ParameterList([tensor]).to(device)[0]
