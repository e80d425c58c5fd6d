"""The user's batch, and others that are made from its rows.

A model can be right on one batch by luck: its micro-batches are of one size, or nothing is masked.
"""

import copy
from collections.abc import Sequence, Set
from contextlib import suppress
from functools import cached_property
from itertools import combinations
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipeviz.engine.containers import open_container
from pipeviz.engine.fidelity.rows.layout import Rows, sequences_in
from pipeviz.engine.fidelity.state.undoing import Marks
from pipeviz.engine.gpipe import GPipe
from pipeviz.engine.marks import Chunk, NoChunk, without_marks
from pipeviz.engine.microbatch import Batch
from pipeviz.engine.nested import leaves, tensors_in


class Round(NamedTuple):
    """What one iteration runs on. `when` says so in the report."""

    when: str = ""
    rows: Sequence[int] | None = None  # of the user's batch; None is the batch as it was given
    pads: Sequence[int] = ()  # the ids of the tensors to pad
    is_uneven: bool = False
    is_eval: bool = False


GIVEN = Round()


class Batches:
    """Makes a batch anew for each iteration, as a forward may change it."""

    def __init__(self, pipe: GPipe, x: Any, target: Any, marks: Marks, named: Set[int]) -> None:
        self._pipe, self._given, self._marks = pipe, (x, target), marks
        self.rows = Batch.of_inputs(pipe._inputs(x)).rows
        self._parts = by_path("input", x) | by_path("target", target)
        # A loss that names an input, to take a derivative by it, must be given that very one.
        self.named = named & {id(it) for it in tensors_in(x) if it.is_leaf and it.requires_grad}
        # Found now, as a forward may call `requires_grad_()` on its batch.
        self._copied = {
            id(it)
            for it in tensors_in(list(self._parts.values()))
            if it.requires_grad or it.is_inference()
        }
        self._has_data = {path: not _is_blank(part) for path, part in self._parts.items()}

    def was_blank(self, path: str) -> bool:
        """Whether the user passed in zeros or an empty container there, for a forward to fill."""
        path = path if path in self._has_data else path.rpartition("[")[0]
        return not any(has for each, has in self._has_data.items() if each.startswith(path))

    def rounds(self) -> list[list[Round]]:
        """For each iteration, the rounds to try until the plain model can run one."""
        rows, few = self.rows, self._pipe.chunks + 1
        order = torch.randperm(rows, generator=torch.Generator().manual_seed(rows)).tolist()
        second = " in the second iteration"
        shuffled = [Round(f"{second}, with the rows in another order", order), Round(second)]
        fullest, alike = self._by_fullness(), self._unpadded()
        picks = [fullest[at * (rows - 1) // (few - 1)] for at in range(few)]
        uneven = Round(f" on a batch of {few} rows", picks, is_uneven=True)
        padded = [
            uneven._replace(when=f"{uneven.when} that are padded unevenly", pads=each)
            for each in (alike, *combinations(alike, max(len(alike) - 1, 0)))
            if each
        ]
        # On a GPU, an index that is out of range in a made-up batch would break all later work.
        is_on_cpu = all(device.type == "cpu" for device in self._pipe.devices)
        third = [*padded, uneven] if is_on_cpu and rows >= few - 1 else []
        return [[GIVEN], shuffled, *[third] * bool(third), [Round(" in eval mode", is_eval=True)]]

    def make(self, round: Round = GIVEN) -> tuple[Any, Any, dict[str, Tensor]]:
        """The input and the target, and by name the leaves behind them.

        The given batch has the user's own tensors, as they may share memory. Only one that needs a
        gradient is a copy, which spares the graph behind it.
        """
        marked = [it.tensor for it in leaves(self._given).values() if isinstance(it, NoChunk)]
        # What is in a NoChunk may be state, and so lasts from one iteration to the next.
        stand_ins = {
            id(it): it for it in marked if self._copied.isdisjoint(map(id, tensors_in(it)))
        }
        behind = {}
        for path, leaf in self._parts.items():
            if id(leaf) in stand_ins:
                continue
            stand_ins[id(leaf)] = leaf
            if id(leaf) in self.named:
                behind[path], leaf.grad = leaf, None
            elif id(leaf) in self._copied:
                fresh = leaf.detach()
                if leaf.requires_grad:
                    behind[path] = fresh.requires_grad_()
                stand_ins[id(leaf)] = fresh.clone()  # a layer may work in place, unlike on a leaf
            elif isinstance(leaf, Tensor):
                self._marks.undo_tensor(leaf)
        for key, (whole, dim) in self._with_rows.items() if round.rows else ():
            if isinstance(whole, Tensor):
                rows = torch.tensor(round.rows, device=whole.device)
                stand_ins[key] = stand_ins[key].index_select(dim, rows)
                if key in round.pads:
                    _pad(stand_ins[key].movedim(dim, 0))
            else:
                entries = (_copy(whole[at], dict(stand_ins)) for at in round.rows or ())
                stand_ins[key] = type(whole)(entries)
        x, target = _copy(self._given, stand_ins)
        return x, target, behind

    @cached_property
    def _with_rows(self) -> dict[int, tuple[Any, int]]:
        """By id, the tensors and lists that the pipe cuts, each with the dimension of its rows."""
        inputs, target = self._pipe._inputs(self._given[0]), self._given[1]
        layouts = self._pipe._prepare(inputs)[1].layout, Rows(target, "the target", self.rows)
        found = {}
        for value, layout in zip((inputs, target), layouts, strict=True):
            parts = leaves(value) | dict(sequences_in(value, self.rows))
            for path, dim in (dict.fromkeys(layout.lists, 0) | layout.dims).items():
                part = parts[path].tensor if isinstance(parts[path], Chunk) else parts[path]
                found[id(part)] = part, dim
        return found

    def _unpadded(self) -> list[int]:
        with suppress(Exception):  # the runs will tell what is wrong with the batch
            return [key for key, each in self._with_rows.items() if _is_unpadded(*each)]
        return []

    def _by_fullness(self) -> list[int]:
        """The rows, from the longest to the most padded, by the first tensor that tells."""
        with suppress(Exception):
            for whole, dim in self._with_rows.values():
                if isinstance(whole, Tensor):
                    rows = whole.movedim(dim, 0).reshape(self.rows, -1)
                    is_length = whole.dim() == 1 and not whole.is_floating_point()
                    sizes = (rows if is_length else rows != 0).sum(1)
                    if sizes.min() < sizes.max():
                        return sizes.argsort(descending=True, stable=True).tolist()
        return list(range(self.rows))


def by_path(name: str, value: Any) -> dict[str, Any]:
    """All that a value holds, under names such as `input['mask']`."""
    return {name + path: leaf for path, leaf in leaves(without_marks(value)).items()}


def _copy(value: Any, stand_ins: dict[int, Any]) -> Any:
    """A deep copy around the stand-ins. `deepcopy` refuses read-only mappings, so they go first."""
    if id(value) not in stand_ins and (opened := open_container(value)):
        parts = [_copy(part, stand_ins) for part in opened.parts]
        if type(value) is MappingProxyType:
            stand_ins[id(value)] = opened.rebuild(parts)
    return copy.deepcopy(value, stand_ins)


def _is_blank(value: Any) -> bool:
    with suppress(RuntimeError):  # some layouts and dtypes cannot be asked
        return isinstance(value, Tensor) and not value.any()
    return False


def _is_unpadded(value: Any, dim: int) -> bool:
    """Whether this may be a mask, a length or an id that is the same in every row."""
    if (
        not isinstance(value, Tensor)
        or value.requires_grad
        or (value != value.narrow(dim, 0, 1)).any()
    ):
        return False
    found = set(value.unique().tolist())
    return found <= {0, 1} or (len(found) == 1 and not value.is_floating_point() and min(found) > 0)


def _pad(rows: Tensor) -> None:
    """In the later rows, change the end of a mask, or take one off a length."""
    end = rows[len(rows) // 2 :]
    end = end[..., end.size(-1) // 2 :] if end.dim() > 1 else end
    end.fill_(abs(int(end.max()) - 1))
