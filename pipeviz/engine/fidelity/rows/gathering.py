"""Joins the micro-batches' outputs into the one that the plain model would have given.

A shape of (2, 2, 16) does not say where the rows are, or whether there are any. So each part of the
output is joined on evidence (`evidence.py`), and what was found is remembered for the next call.
"""

import weakref
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from pipeviz.engine.containers import open_container
from pipeviz.engine.fidelity.gradients.rounding import keep_digits
from pipeviz.engine.fidelity.rows import evidence
from pipeviz.engine.fidelity.rows.joins import Join, Parts
from pipeviz.engine.fidelity.rows.layout import sequences_in
from pipeviz.engine.fidelity.rows.probe import NoEvidence, Probe
from pipeviz.engine.microbatch import Batch, MicroBatch
from pipeviz.engine.nested import leaves
from pipeviz.engine.partition.partition import Partition

# By a pipeline's stages, and then by their mode, the place in the output, and what is there.
_remembered: weakref.WeakKeyDictionary[nn.Module, dict[Any, Any]] = weakref.WeakKeyDictionary()


def gather(
    partition: Partition, batch: Batch, outputs: Sequence[MicroBatch], sizes: list[int]
) -> Any:
    """The output that the plain model would have given for this batch."""
    if len(outputs) == 1:
        return outputs[0].value
    memory = _remembered.setdefault(partition.stages, {})
    gathering = Gathering(Probe(partition, batch, sizes), memory, outputs)
    joined = gathering.join([output.value for output in outputs])
    keep_digits(partition.stages, joined, len(sizes))
    return joined


class Gathering:
    """Goes through the micro-batches' outputs side by side."""

    def __init__(
        self, probe: Probe, memory: dict[Any, Any], outputs: Sequence[MicroBatch] = ()
    ) -> None:
        self._probe, self._sizes, self._memory = probe, probe.sizes, memory
        # Inputs that the layers only passed on need no evidence.
        self._whole = {id(output.tensors[index]) for output in outputs for index in output.whole}
        self._rows = {id(output.tensors[index]) for output in outputs for index in output.passed}
        self._mode = _flags_of(probe.partition)
        self._joined: dict[tuple[int, ...], Tensor] = {}  # a tensor may be returned twice

    def join(self, parts: Sequence[Any], path: str = "") -> Any:
        first = parts[0]
        if all(isinstance(part, Tensor) for part in parts):
            if (key := tuple(map(id, parts))) not in self._joined:
                self._joined[key] = self._join_tensors(parts, path)
            return self._joined[key]
        if any(type(part) is not type(first) for part in parts):
            _refuse(path, "is not of the same type in each micro-batch")
        if type(first) is not int and all(part is first for part in parts):
            return first
        if self._is_per_row(parts, path):
            return type(first)(chain(*parts))
        opened = [each for each in map(open_container, parts) if each]
        if not opened:
            if any(part != first for part in parts) or self._counts_rows(first, path):
                _refuse(path, "is a plain value that depends on the micro-batch")
            return first
        if any(each.steps != opened[0].steps for each in opened):
            _refuse(path, "holds other entries in each micro-batch")
        columns = zip(opened[0].steps, *(each.parts for each in opened), strict=True)
        return opened[0].rebuild([self.join(column, path + step) for step, *column in columns])

    def _join_tensors(self, parts: Parts, path: str) -> Tensor:
        first, sizes = parts[0], self._sizes
        if all(id(part) in self._whole or part is first for part in parts):
            return first
        if first.is_nested or self._rows.issuperset(map(id, parts)):
            return torch.cat(list(parts))
        if known := self._probe.partition.joins().get(path):
            return Join("mean" if known == "mean" else "sum").of(parts, sizes)
        if any(part.dim() != first.dim() for part in parts):
            _refuse(path, "loses a dimension in some micro-batch, as one row does by squeeze()")
        key = self._mode, path, first.dim()
        join = self._memory.get(key)
        if join is None or not join.still_holds(parts, sizes):
            shown = evidence.from_shapes(parts, self._probe, path)
            join, *others = [shown] if shown else self._probed(parts, path, join)
            # Parts that are empty, or all alike, fit many joins, and say nothing of a later batch.
            # A selection from one micro-batch says nothing of the order among several.
            if not others and sum(part.numel() > 0 for part in parts) > (join.how == "selection"):
                self._memory[key] = join
        return join.of(parts, sizes)

    def _probed(self, parts: Parts, path: str, earlier: Join | None) -> list[Join]:
        found = f"has shape {tuple(parts[0].shape)} for a micro-batch of {self._sizes[0]} rows"
        try:
            ways = evidence.from_probe(parts, self._probe, path)
            why = "the whole batch gives neither the parts side by side, nor their mean or sum"
        except NoEvidence as error:
            ways = evidence.without_probe(parts, self._sizes)
            why = f"a run on the whole batch, to see where its rows are, failed ({error})"
        if earlier and earlier in ways:
            return [earlier]
        if ways == [Join("mean"), Join("sum")]:
            if not any(part.requires_grad for part in parts):
                return [Join("zero")]
            ways, why = [], "it is zero, so a mean over the rows cannot be told from a sum"
        origin = self._probe.partition.origin_of(path)
        return ways or _refuse(path, f"{found}, and {why}", origin)

    def _is_per_row(self, parts: Sequence[Any], path: str) -> bool:
        """Whether these are lists with an entry for each row, as opposed to (logits, hidden)."""
        if type(parts[0]) not in (list, tuple) or list(map(len, parts)) != self._sizes:
            return False
        if len(set(self._sizes)) > 1:
            return True
        key = self._mode, path, "list"
        if key not in self._memory:
            is_per_row = False
            columns = enumerate(zip(*parts, strict=True))
            if not any(self._has_rows(column, f"{path}[{at}]") for at, column in columns):
                with suppress(NoEvidence):
                    is_per_row = path in dict(sequences_in(self._probe.whole, sum(self._sizes)))
            self._memory[key] = is_per_row
        return bool(self._memory[key])

    def _has_rows(self, parts: Sequence[Any], path: str) -> bool:
        if self._rows.issuperset(map(id, parts)):
            return True
        are_tensors = all(isinstance(part, Tensor) and not part.is_nested for part in parts)
        return are_tensors and evidence.from_shapes(parts, self._probe, path) is not None

    def _counts_rows(self, value: Any, path: str) -> bool:
        """Whether a number that every micro-batch returned is a count, such as `len(x)`."""
        if type(value) not in (int, float):
            return False
        (rows, *others), key = set(self._sizes), (self._mode, path, "number")
        # A probe is worth it if the number looks like a count of rows, or is no constant.
        looks_like_one = bool(value) and not others and not value % rows
        if self._memory[key] != value if key in self._memory else looks_like_one:
            with suppress(NoEvidence):
                if leaves(self._probe.whole).get(path) != value:
                    return True
        self._memory[key] = value
        return False


def _flags_of(partition: Partition) -> tuple[bool, ...]:
    """`training`, and any switch on the user's own modules: it may change the output's layout."""
    glue = (each for stage in range(len(partition)) for each in partition.glue(stage).values())
    modules = chain(partition.stages.modules(), glue)
    own = (it for it in modules if not type(it).__module__.startswith(("torch.", "pipeviz.")))
    flags = (value for module in own for value in vars(module).values() if type(value) is bool)
    return partition.stages[-1].training, *flags


def _refuse(path: str, problem: str, origin: str | None = None) -> NoReturn:
    raise ValueError(
        f"output{path} {problem}. So the micro-batches cannot be joined. Return one row per input "
        "row, and reduce or reshape outside the pipeline."
        + (f" It comes from\n  {origin}" if origin else "")
    )
