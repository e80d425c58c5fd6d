"""A model with its cut: gives the engine a partition for each call."""

from collections.abc import Iterable
from functools import cache, partial
from typing import Any

from torch import nn

from pipeviz.engine.microbatch import Batch
from pipeviz.engine.nested import fill
from pipeviz.engine.partition.devices import Device, choose_devices, keeping_ties_together
from pipeviz.engine.partition.partition import Stages
from pipeviz.engine.partition.summary import summarise_programs
from pipeviz.engine.partition.watching.corrections import Corrections, Corrector
from pipeviz.engine.partition.watching.cutting import Request, choose_cut, stages_on
from pipeviz.engine.partition.watching.effects import RowStates, apply_effects, differing_by_rows
from pipeviz.engine.partition.watching.errors import (
    OTHER_DIMENSION,
    CannotCut,
    Line,
    first_line_of,
    line_of_error,
)
from pipeviz.engine.partition.watching.intercepting import one_watch_at_a_time
from pipeviz.engine.partition.watching.library import TapeLibrary
from pipeviz.engine.partition.watching.mixing import TriedJoins, compare_with_whole, returns_loss
from pipeviz.engine.partition.watching.programs import Program, cut_tape
from pipeviz.engine.partition.watching.reads import shared_answers
from pipeviz.engine.partition.watching.reductions import are_alike
from pipeviz.engine.partition.watching.stages import ModelStage, WatchedPartition, place_model
from pipeviz.engine.partition.watching.tape import Tape
from pipeviz.engine.partition.watching.updates import refuse_late_updates
from pipeviz.engine.partition.watching.watcher import Watched
from pipeviz.trace.cut import Cut


class CutModel:
    """The cut is made once. The tapes depend on each batch, and on the model's state."""

    def __init__(
        self,
        model: nn.Module,
        example: Batch,
        request: Request,
        devices: Device | Iterable[Device] | None,
    ) -> None:
        self.model, self.request = model, request
        count = len(request) + 1 if isinstance(request, tuple) else request
        self.devices = choose_devices(devices, count, model)
        self._own_stages = [ModelStage(model) for _ in range(count)]
        self.stages = Stages(self._own_stages)
        self._tried_lines: set[Line] = set()
        self._tried_joins: TriedJoins = {}
        self._row_states = RowStates()
        self.kept_by_blocks: list[tuple[nn.Module, str]] = []  # in the latest call
        home = next((weight.device for weight in model.parameters()), self.devices[0])
        blocks, tape, self._stage_of_call = choose_cut(model, _value(example), request, home)
        programs = self._cut_up(tape)
        if devices is None:
            self.devices = keeping_ties_together(self.stages, self.devices)
        self._summary = summarise_programs(model, programs, self.devices, example.rows)
        self.balance = [len(program.blocks) for program in programs]
        place_model(model, self.stages, self.devices)
        self._library = TapeLibrary(model, blocks, self.devices)

    def partition(self, batch: Batch, sizes: list[int]) -> WatchedPartition:
        """Find the whole batch's path through the model, and then each micro-batch's tape on it."""
        with one_watch_at_a_time:
            whole = self._whole(batch)
            parts = self._parts(whole, batch, sizes)
            corrections = self._corrections(whole, parts, batch, sizes)
            programs, in_one_piece = tuple(map(self._programs, parts)), self._programs(whole)
            self.kept_by_blocks = differing_by_rows(whole, parts[-1])
            apply_effects(whole, self.devices)
        routes = {skip.key: skip.route for own in programs for each in own for skip in each.stashes}
        return WatchedPartition(
            self.stages, tuple(self.devices), routes, programs, corrections, in_one_piece
        )

    def summary(self, batch: Batch | None) -> Cut:
        """The cut as plain data, for this batch or for the example."""
        if batch is None:
            return self._summary
        with one_watch_at_a_time:
            programs = self._programs(self._whole(batch))
        return summarise_programs(self.model, programs, self.devices, batch.rows)

    def _whole(self, batch: Batch) -> Watched:
        if self._library.forget_if_outdated():
            for stage in self._own_stages:
                stage.clear()
        return self._library.find(_value(batch))

    def _parts(self, whole: Watched, batch: Batch, sizes: list[int]) -> list[Watched]:
        if len(sizes) == 1:
            return [whole]
        refuse_late_updates(self.model, whole.tape)
        self._row_states.check(whole.tape)
        answers = shared_answers(whole.tape)
        try:
            parts = [self._library.find(each.value, answers) for each in batch.scatter(sizes)]
        except (RuntimeError, LookupError, AssertionError) as error:
            raise CannotCut(
                f"forward runs on all {batch.rows} rows, but not on a micro-batch ({error})",
                line_of_error(error) or first_line_of(self.model),
                "Take sizes from the input, and pass what each row has as an argument. "
                + OTHER_DIMENSION,
            ) from error
        self._row_states.note(whole, parts[0].tape)
        return parts

    def _corrections(
        self, whole: Watched, parts: list[Watched], batch: Batch, sizes: list[int]
    ) -> tuple[Corrections, ...]:
        if len(sizes) == 1:
            return (Corrections(),)
        run_ahead = partial(self._library.run_ahead, whole.tape, inputs=_value(batch))
        corrector = Corrector(whole.tape, run_ahead)
        correct = cache(lambda part, size: corrector.corrections(part.tape, size / batch.rows))
        corrections = tuple(map(correct, parts, sizes))
        self._look_for_mixing(whole, parts, batch, sizes)
        for part, own in zip(parts, corrections, strict=True):
            own.overrule_joins(self._tried_joins, part.tape)
        return corrections

    def _look_for_mixing(
        self, whole: Watched, parts: list[Watched], batch: Batch, sizes: list[int]
    ) -> None:
        """That costs several forwards, so it is done only for code that is new in some way."""
        lines, has_loss = {step.line for step in whole.tape.steps}, returns_loss(whole.tape)
        has_own_path = any(
            (not part.programs and part.checks) or not are_alike(whole.tape, part.tape)
            for part in set(parts)
            if has_loss or not part.programs  # a loss that loops over the rows: on every batch
        )
        if has_own_path or not lines <= self._tried_lines:
            # Four rows will do, except for a loss, or a path that only some micro-batches take.
            sample = sizes if has_own_path or has_loss else [min(2, batch.rows // 2)] * 2
            self._tried_joins |= compare_with_whole(self._library.empty_copy(), batch, sample)
            self._tried_lines |= lines

    def _programs(self, watched: Watched) -> list[Program]:
        if not watched.programs:
            watched.programs = self._cut_up(watched.tape)
            if len(set(self.devices)) > 1:  # the example may not have called all these blocks
                for stage, device in zip(self.stages, self.devices, strict=True):
                    for block in stage.children():
                        block.to(device)
        return watched.programs

    def _cut_up(self, tape: Tape) -> list[Program]:
        programs = cut_tape(tape, stages_on(tape, self._stage_of_call), self.devices)
        for stage, program in zip(self._own_stages, programs, strict=True):
            stage.take_in(program)
        return programs


def _value(batch: Batch) -> Any:
    return fill(batch.template, batch.tensors)
