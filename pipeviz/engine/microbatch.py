"""Cuts a mini-batch into micro-batches."""

import copy
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, Self

import torch
from torch import Tensor

from pipeviz.engine.fidelity.rows.layout import Rows, sequences_in
from pipeviz.engine.marks import NoChunk as NoChunk
from pipeviz.engine.marks import without_marks as without_marks
from pipeviz.engine.nested import Hole, fill, flatten, leaves, map_leaves
from pipeviz.engine.skip.namespace import SkipKey


@dataclass(slots=True)
class MicroBatch:
    """A micro-batch on its way: the main lane's value, taken apart, and the skips in hand."""

    template: Any
    tensors: list[Tensor]
    # Indices of tensors that every micro-batch has in full, such as a broadcast mask.
    whole: frozenset[int] = frozenset()
    skips: dict[SkipKey, Tensor | None] = field(default_factory=dict)
    # Indices of inputs that have the rows first, and that the layers so far have only passed on.
    passed: frozenset[int] = frozenset()

    @property
    def value(self) -> Any:
        """The main lane's value, as a layer sees it."""
        return fill(self.template, self.tensors)

    @property
    def contents(self) -> list[Tensor]:
        """Every tensor: the main lane's, then the skips."""
        if not self.skips:
            return self.tensors
        return self.tensors + [skip for skip in self.skips.values() if skip is not None]

    def holding(self, contents: Iterable[Any]) -> "MicroBatch":
        """The same micro-batch around other tensors, given in the order of `contents`."""
        if not self.skips:
            return MicroBatch(self.template, list(contents), self.whole, {}, self.passed)
        supply = iter(contents)
        tensors = [next(supply) for _ in self.tensors]
        skips = {key: None if skip is None else next(supply) for key, skip in self.skips.items()}
        return MicroBatch(self.template, tensors, self.whole, skips, self.passed)

    def find(self, indices: Iterable[int], among: list[Tensor]) -> frozenset[int]:
        """Where the tensors with these indices are in another list."""
        wanted = {id(self.tensors[index]) for index in indices}
        return frozenset(at for at, tensor in enumerate(among) if id(tensor) in wanted)

    def emptied(self) -> "MicroBatch":
        """The micro-batch's shape alone: it keeps no tensor alive, and `holding` refills it."""
        return self.holding([True] * len(self.contents))


class Batch:
    """A mini-batch, taken apart, with its rows counted."""

    def __init__(self, value: Any, name: str, expected_rows: int | None = None) -> None:
        self.layout = Rows(value, name, expected_rows)
        self.rows = self.layout.count
        self.tensors, self.template = flatten(self.layout.unmarked(value))
        self._place_tensors()

    def _place_tensors(self) -> None:
        holes = {at: leaf.index for at, leaf in leaves(self.template).items() if type(leaf) is Hole}
        # By a tensor's index: the dimension that it is cut along, or that it stays whole.
        self.dims = {holes[path]: dim for path, dim in self.layout.dims.items()}
        in_lists = {index for path, index in holes.items() if self.layout.is_in_list(path)}
        self.whole = frozenset(holes.values()) - self.dims.keys() - in_lists

    @classmethod
    def of_inputs(cls, inputs: Any) -> Self:
        """The batch that a pipeline is called with."""
        batch = cls(inputs, "the pipeline's arguments")
        if not batch.tensors:
            raise TypeError("a pipeline needs at least one tensor to cut into micro-batches")
        return batch

    def keeping_whole(self, lists: Collection[str]) -> Self:
        """The same batch, in which the lists at these paths are not cut."""
        batch = copy.copy(self)
        batch.layout = copy.copy(self.layout)
        batch.layout.lists = [path for path in self.layout.lists if path not in lists]
        batch._place_tensors()
        return batch

    def even_sizes(self, chunks: int) -> list[int]:
        """The rows of each micro-batch: at most `chunks` of them, as even as possible."""
        count = max(1, min(chunks, self.rows))
        size, larger = divmod(self.rows, count)
        return [size + 1] * larger + [size] * (count - larger)

    def scatter(self, sizes: list[int]) -> list[MicroBatch]:
        """The micro-batches, with so many rows each."""
        pieces = [
            _split(tensor, sizes, self.dims[index])
            if index in self.dims and len(sizes) > 1
            else [tensor] * len(sizes)
            for index, tensor in enumerate(self.tensors)
        ]
        passed = frozenset(index for index, dim in self.dims.items() if dim == 0)
        microbatches = [
            MicroBatch(self.template, [piece[i] for piece in pieces], self.whole, {}, passed)
            for i in range(len(sizes))
        ]
        if not self.layout.lists:
            return microbatches
        rows = [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
        return list(map(self._with_lists_cut, microbatches, rows))

    def _with_lists_cut(self, data: MicroBatch, rows: slice) -> MicroBatch:
        found = sequences_in(data.template, self.rows)
        lists = {id(entries) for path, entries in found if path in self.layout.lists}

        def cut(leaf: Any, _: str) -> Any:
            return leaf[rows] if id(leaf) in lists else leaf

        template = map_leaves(cut, data.template, closed=lists)
        tensors, template = flatten(fill(template, data.tensors), came_in=template)
        whole, passed = data.find(data.whole, tensors), data.find(data.passed, tensors)
        return MicroBatch(template, tensors, whole, {}, passed)


def _split(tensor: Tensor, sizes: list[int], dim: int) -> Sequence[Tensor]:
    if tensor.is_sparse:
        rows = torch.arange(sum(sizes), device=tensor.device).split(sizes)
        return [tensor.index_select(dim, each) for each in rows]
    try:
        return tensor.split(sizes, dim)
    except (RuntimeError, ValueError) as error:
        if tensor.layout == torch.strided:
            raise
        raise TypeError(
            f"torch cannot cut a {tensor.layout} tensor into micro-batches. Pass it dense, "
            "padded, or with to_sparse_coo(). If it has no rows, wrap it in pipeviz.NoChunk."
        ) from error
