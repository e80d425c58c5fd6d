"""Cuts a tape into one program per stage.

A value that the next stage uses crosses the boundary, in the main lane. An activation that only a
later stage uses is a skip, and goes through a portal. Masks, positions and labels stay in the main
lane all the way, as they have no gradient to send back.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from pipeviz.engine.nested import Hole, map_leaves
from pipeviz.engine.partition.partition import SkipRoute
from pipeviz.engine.partition.watching.errors import CannotCut
from pipeviz.engine.partition.watching.reads import needed_steps
from pipeviz.engine.partition.watching.tape import Depends, ModuleCall, Step, Tape
from pipeviz.engine.skip.namespace import Namespace, SkipKey


class Skip(NamedTuple):
    value: int
    key: SkipKey
    route: SkipRoute


class Instruction(NamedTuple):
    """A step, its arguments for this stage's device, and the values that it uses last."""

    step: Step
    arguments: Any
    frees: list[int]
    position: int  # on the tape


@dataclass(eq=False)
class Program:
    """One stage's stretch of a tape."""

    tape: Tape
    blocks: list[ModuleCall] = field(default_factory=list)
    takes: list[int] = field(default_factory=list)
    pops: list[Skip] = field(default_factory=list)
    constants: list[int] = field(default_factory=list)
    instructions: list[Instruction] = field(default_factory=list)
    stashes: list[Skip] = field(default_factory=list)
    output: Any = None  # the main lane, or what the model returns, with a Hole for each value
    gives: list[int] = field(default_factory=list)


def cut_tape(
    tape: Tape, stage_of_call: dict[ModuleCall, int], devices: Sequence[torch.device]
) -> list[Program]:
    """Each stage's program, given the stage of each call of a module."""
    boundaries = Boundaries(tape)
    stage_of_step = boundaries.stage_of_steps(stage_of_call)
    programs = [Program(tape) for _ in devices]
    for call in filter(tape.blocks.__contains__, stage_of_call):
        programs[stage_of_call[call]].blocks.append(call)
    steps: list[list[int]] = [[] for _ in devices]
    uses: dict[int, set[int]] = {number: {0} for number in range(tape.inputs)}  # stages, by value
    for index in boundaries.needed:
        step, stage = tape.steps[index], stage_of_step[index]
        steps[stage].append(index)
        for number in (*step.takes, *step.gives):
            uses.setdefault(number, set()).add(stage)
    for number in tape.returns:
        uses.setdefault(number, set()).add(len(devices) - 1)

    programs[0].takes = list(range(tape.inputs))
    for number, stages in sorted(uses.items()):
        if number in tape.constants:
            for stage in stages:
                programs[stage].constants.append(number)
        else:
            for source, destination in itertools.pairwise(sorted(stages)):
                _route(programs, number, SkipRoute(source, destination))
    for program, own, device in zip(programs, steps, devices, strict=True):
        program.output = tuple(map(Hole, program.gives))
        if program is programs[-1]:
            program.output, program.gives = tape.output, list(tape.returns)
        program.instructions = _instructions(program, own, device, devices)
    return programs


def _route(programs: list[Program], number: int, route: SkipRoute) -> None:
    """Take a value from one stage that has it to the next one that uses it."""
    source, destination = route
    value = programs[source].tape.values[number]
    if destination > source + 1 and value.is_float and Depends.ACTIVATION in value.depends:
        taken = {skip.key.name for skip in programs[source].stashes if skip.route == route}
        names = (value.name + (f" ({count + 1})" if count else "") for count in itertools.count())
        name = next(name for name in names if name not in taken)
        skip = Skip(number, SkipKey(_namespace(route), name), route)
        programs[source].stashes.append(skip)
        programs[destination].pops.append(skip)
    else:
        for stage in range(source, destination):
            programs[stage].gives.append(number)
            programs[stage + 1].takes.append(number)


@functools.cache
def _namespace(route: SkipRoute) -> Namespace:
    """A skip that is used on several stages is a new skip from each to the next."""
    return Namespace()


def _instructions(
    program: Program, steps: list[int], device: torch.device, devices: Sequence[torch.device]
) -> list[Instruction]:
    def on_this_device(leaf: Any, _: str) -> Any:
        return device if isinstance(leaf, torch.device) and leaf in devices else leaf

    tape, instructions = program.tape, []
    used_later = {*program.gives, *(skip.value for skip in program.stashes)}
    for index in reversed(steps):
        step = tape.steps[index]
        frees = sorted({*step.takes, *step.gives} - used_later)
        used_later.update(step.takes)
        arguments = map_leaves(on_this_device, step.arguments)
        instructions.append(Instruction(step, arguments, frees, index))
    return instructions[::-1]


class Boundaries:
    """Where exactly, in the glue between two blocks, one stage ends and the next begins.

    A boundary lies just before a step, and has that step's number.
    """

    def __init__(self, tape: Tape) -> None:
        self._tape, self.needed = tape, needed_steps(tape)
        self._uses: dict[int, list[int]] = defaultdict(list)  # the steps that take each value
        for index in self.needed:
            for number in tape.steps[index].takes:
                self._uses[number].append(index)
        for number in tape.returns:
            self._uses[number].append(len(tape.steps))
        self.forbidden = self._find_forbidden()

    def stage_of_steps(self, stages: dict[ModuleCall, int]) -> list[int]:
        """The stage of each step, given the stage of each call of a module."""
        tape, current = self._tape, 0
        found = [0] * len(tape.steps)
        earliest = 0
        for call, stage in stages.items():
            if stage > current:
                start = earliest = self._narrowest(earliest, tape.calls[call])
                found[start:], current = [stage] * (len(found) - start), stage
            if call in tape.blocks:
                earliest = tape.calls[call] + 1
        return found

    def _narrowest(self, earliest: int, latest: int) -> int:
        """The boundary that the fewest bytes cross: pooling stays behind, upsampling goes ahead."""
        steps, first = self._tape.steps, latest
        while first > earliest and not steps[first - 1].work:  # work stays where it was counted
            first -= 1
        possible = [index for index in range(latest, first - 1, -1) if index not in self.forbidden]
        if not possible:
            raise CannotCut(
                "a stage cannot start there, as forward changes a tensor in place that the stages "
                "on both sides would share",
                self.forbidden[latest].line,
                "Make that line work out of place, or choose another place with cut=.",
            )
        return min(possible, key=lambda boundary: self._bytes_across(boundary, latest))

    def _bytes_across(self, boundary: int, latest: int) -> int:
        """A skip that the moved glue uses would stop at the next stage, so it counts twice."""
        total = 0
        for number, uses in self._uses.items():
            if number not in self._tape.constants and self._crosses(number, boundary):
                stops = uses[-1] >= latest and any(boundary <= use < latest for use in uses)
                total += self._tape.values[number].bytes * (2 if stops else 1)
        return total

    def _crosses(self, number: int, boundary: int) -> bool:
        return self._tape.values[number].step < boundary <= self._uses[number][-1]

    def _find_forbidden(self) -> dict[int, Step]:
        """The boundaries that cannot be, each with the write in place that is the reason.

        A tensor and its view cross as two tensors, and then a write to one misses the other. A
        weight or a buffer does not cross, so a stage that writes to it must be its only user.
        """
        tape, forbidden = self._tape, dict[int, Step]()
        writes = {memory: index for index in self.needed for memory in tape.steps[index].changes}
        for memory, last_write in writes.items():
            numbers = [number for number in self._uses if tape.values[number].memory == memory]
            if any(number in tape.constants for number in numbers):
                used = [index for number in numbers for index in self._uses[number]]
                spanned = list(range(min(used) + 1, max(used) + 1))
            else:
                first = min((tape.values[number].step for number in numbers), default=last_write)
                between = range(first + 1, last_write + 1)
                spanned = [at for at in between if sum(self._crosses(n, at) for n in numbers) > 1]
            forbidden |= dict.fromkeys(spanned, tape.steps[last_write])
        return forbidden
