"""Finds out what a cross-entropy will count over the whole batch, when it is first called.

Under 1F1B a backward starts before the later outputs exist. If the labels come from the target,
those outputs are not needed. If they come out of the model, the forward pass is rehearsed.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from pipeviz.engine.fidelity.loss.cross_entropy import MeanOverLabels
from pipeviz.engine.fidelity.loss.label_counts import Counts, Site, counts_of
from pipeviz.engine.fidelity.loss.label_tape import LabelTape
from pipeviz.engine.fidelity.rows.layout import Rows, sequences_in
from pipeviz.engine.fidelity.state.undoing import left_as_found
from pipeviz.engine.microbatch import MicroBatch
from pipeviz.engine.nested import leaves, map_leaves, tensors_in

# Runs the model on a micro-batch, and returns what a function makes of the output.
Rehearse = Callable[[int, Callable[[Any], Any]], Any]


class LookAhead:
    """Serves one call of `loss_fn(output, target)`, which is on a micro-batch of `rows` rows."""

    def __init__(
        self,
        loss_fn: Callable[[Any, Any], Tensor],
        arguments: tuple[Any, Any],
        rows: int,
        targets: Sequence[MicroBatch],
        layout: Rows,
        rehearse: Rehearse | None,
    ) -> None:
        self._loss_fn, self._arguments, self._rows = loss_fn, arguments, rows
        self._targets, self._dims, self._rehearse = targets, layout.dims, rehearse
        output, target = arguments
        self._own = {path: leaf for path, leaf in leaves(target).items() if path in self._dims}
        in_lists = [leaf for path, leaf in leaves(target).items() if layout.is_in_list(path)]
        self.tape = LabelTape(self._own, unknown=tensors_in((output, in_lists)))

    def total(self, site: Site, mean: MeanOverLabels) -> float | None:
        """The batch's count; None for a mean within one row; a LookupError if it cannot be had."""
        labels = mean.arguments["target"]
        if self.tape.knows(labels):
            # It fails where the micro-batch's size was written out, as in `torch.zeros(rows)`.
            with suppress(RuntimeError, LookupError, ValueError), torch.no_grad():
                return self._from_target(labels, mean)
        elif not (self.tape.needs_model(labels) or self._may_come_through_python()):
            raise LookupError
        counts = self._rehearsed
        if self._is_in_loop_over_rows(site):
            return None
        return sum(each.get(site, 0) for each in counts)

    def _from_target(self, labels: Tensor, mean: MeanOverLabels) -> float | None:
        twice = self.tape.repeat(labels, self._joined([self._own] * 2))
        if twice.numel() == labels.numel() > 0:  # more rows give no more labels: `target[row]`
            return None
        whole = self._joined([leaves(target.value) for target in self._targets])
        return float(mean.count(self.tape.repeat(labels, whole)))

    def _joined(self, targets: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        return {
            path: torch.cat([each[path].to(self._own[path].device) for each in targets], dim)
            for path, dim in self._dims.items()
        }

    def _may_come_through_python(self) -> bool:
        has_numbers = any(type(leaf) is int for leaf in leaves(self._arguments).values())
        return has_numbers or self.tape.has_gaps

    @cached_property
    def _rehearsed(self) -> list[Counts]:
        if self._rehearse is None:
            raise LookupError
        return [self._rehearse(i, partial(self._count, it)) for i, it in enumerate(self._targets)]

    def _count(self, target: MicroBatch, output: Any) -> Counts:
        copies = target.holding(tensor.clone() for tensor in target.contents)
        return self._counts_of(output, on_device_of(output, copies))

    def _counts_of(self, output: Any, target: Any) -> Counts:
        with left_as_found(self._loss_fn):
            return counts_of(self._loss_fn, output, target)

    def _is_in_loop_over_rows(self, site: Site) -> bool:
        """Whether its line is run more often when every row is there twice."""
        most = max(sum(it.stack == site.stack for it in counts) for counts in self._rehearsed)
        if most == 1 < self._rows:
            return False
        return sum(each.stack == site.stack for each in self._counts_twice) > most

    @cached_property
    def _counts_twice(self) -> Counts:
        """What the loss counts if every row of this micro-batch is there twice."""
        found = sequences_in(self._arguments, self._rows)
        lists = {id(it) for _, it in found if type(it) is list or not tensors_in(it)}

        def twice(leaf: Any, _: str) -> Any:
            has_rows = isinstance(leaf, Tensor) and leaf.dim() and len(leaf) % self._rows == 0
            if has_rows:
                return torch.cat([leaf, leaf])
            return leaf * 2 if id(leaf) in lists else leaf

        def count(_: Any) -> Counts:
            with suppress(RuntimeError, LookupError, ValueError):
                return self._counts_of(*map_leaves(twice, self._arguments, closed=lists))
            return {}

        assert self._rehearse
        return self._rehearse(0, count)  # only to hold the other stages still meanwhile


def on_device_of(output: Any, target: MicroBatch) -> Any:
    """The target's value, moved to where the output is."""
    for tensor in tensors_in(output)[:1]:
        target = target.holding(each.to(tensor.device) for each in target.contents)
    return target.value
