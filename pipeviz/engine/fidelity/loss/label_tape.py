"""Notes how `loss_fn` makes its labels from the target, to make the whole batch's the same way.

    target ──▶ [:, 1:] ──▶ flatten ──▶ labels

Only these few operations are repeated. `loss_fn` itself may log or count, so it is not run again.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipeviz.engine.fidelity.state.writes import memory_of, written_by
from pipeviz.engine.nested import leaves, map_tensors, tensors_in

_RESHAPES = Tensor.view, Tensor.reshape, torch.reshape
_READS = {"item", "tolist", "numpy", "__array__", "__int__", "__index__"}


class _Operation(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, Any]
    results: list[Tensor]


class LabelTape:
    """The operations of one `loss_fn` call that read the target, and not the model's output."""

    def __init__(self, target: Mapping[str, Tensor], unknown: Iterable[Tensor]) -> None:
        self._target = target
        self._operations: list[_Operation] = []
        self._known = set(map(id, target.values()))
        self._unknown = set(map(id, unknown))  # what cannot be had for another micro-batch
        self._sums: set[int] = set()  # the Python integers that were read from known tensors
        self.has_gaps = False  # whether values may have gone past the tape, as through Python

    def knows(self, tensor: Tensor) -> bool:
        """Whether the tensor follows from the target."""
        return id(tensor) in self._known and not self.needs_model(tensor)

    def is_count(self, factor: Any) -> bool:
        """Whether a factor is a sum over the target, as the number of labels is."""
        if isinstance(factor, Tensor):
            return self._is_sum(factor)
        return type(factor) is int and factor in self._sums

    def needs_model(self, tensor: Tensor) -> bool:
        """Whether the tensor was made from something that only a real run gives."""
        return id(tensor) in self._unknown

    def note(self, function: Callable[..., Any], args: Any, kwargs: Any, result: Any) -> None:
        """Take note of an operation that has just run."""
        name = getattr(function, "__name__", "")
        in_place = written_by(function, args, kwargs)
        results = in_place or tensors_in(result)
        self.has_gaps |= name in _READS
        if name in _READS and type(result) is int and self._is_sum(args[0]):
            self._sums.add(result)
        if not results:
            return
        used, made = set(map(id, tensors_in((args, kwargs)))), set(map(id, results))
        is_known = bool(used & self._known)
        # Repeating a change to a tensor of the user's, such as a counter, would leave a mark.
        changes_other = "out" in kwargs or (in_place and not made <= self._known)
        cannot_repeat = is_known and (changes_other or self._has_slice_from_data(args))
        if used & self._unknown or cannot_repeat:
            self._unknown |= made if in_place else made - used
        elif is_known:
            self._operations.append(_Operation(function, (args, kwargs), results))
            self._known |= made
            self._unknown -= made
        else:
            self._unknown -= made  # the id of a tensor that is gone may be used again

    def repeat(self, labels: Tensor, target: Mapping[str, Tensor]) -> Tensor:
        """What `labels` would have been for another target."""
        new = {id(self._target[path]): tensor.clone() for path, tensor in target.items()}
        for function, arguments, results in self._leading_to(labels):
            args, kwargs = map_tensors(lambda tensor: new.get(id(tensor), tensor), arguments)
            if function in _RESHAPES and results[0].numel() and results[0].dim():
                # As in `view(batch * time)`, the first size may have been written out.
                made: Any = args[0].reshape(-1, *results[0].shape[1:])
            elif function is Tensor.__getitem__ and args[0].dim():
                made = args[0][_with_open_end(args[1], len(arguments[0][0]))]
            else:
                made = function(*args, **kwargs)
            # A loop over rows has more results now; those of the first rows are enough.
            new.update(zip(map(id, results), tensors_in(made), strict=False))
        return new[id(labels)]

    def _is_sum(self, tensor: Tensor) -> bool:
        names = (getattr(each.function, "__name__", "") for each in self._leading_to(tensor))
        return self.knows(tensor) and not {"sum", "count_nonzero"}.isdisjoint(names)

    def _leading_to(self, labels: Tensor) -> list[_Operation]:
        """By memory, so that a change made through a view is found too."""
        needed, found = {_memory(labels)}, []
        for operation in reversed(self._operations):
            if not needed.isdisjoint(map(_memory, operation.results)):
                found.append(operation)
                needed.update(map(_memory, tensors_in(operation.arguments)))
        return found[::-1]

    def _has_slice_from_data(self, args: Any) -> bool:
        """Whether a slice may end where the data says, as in `[:, :lengths.max()]`."""
        slices = [leaf for leaf in leaves(args).values() if isinstance(leaf, slice)]
        if any(isinstance(end, Tensor) for each in slices for end in (each.start, each.stop)):
            return True
        return self.has_gaps and any(each.stop is not None and each.stop >= 0 for each in slices)


def _with_open_end(index: Any, rows: int) -> Any:
    """`[:rows]` takes all the rows, however many there are."""
    if isinstance(index, tuple) and index:
        return _with_open_end(index[0], rows), *index[1:]
    return slice(None) if isinstance(index, slice) and index == slice(rows) else index


def _memory(tensor: Tensor) -> int:
    return id(memory_of(tensor))
