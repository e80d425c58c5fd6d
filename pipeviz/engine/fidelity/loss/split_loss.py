"""The loss of a batch, taken one micro-batch at a time.

A mean over the batch is not the mean of the micro-batches' means unless they are all one size: each
must count in proportion to its rows. A cross-entropy is a mean over labels, and is first made one
over rows (`label_counts.py`).
"""

import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from pipeviz.engine.fidelity.loss.label_counts import CrossEntropies, LabelCounts
from pipeviz.engine.fidelity.loss.look_ahead import LookAhead, Rehearse, on_device_of
from pipeviz.engine.fidelity.rows.layout import sequences_in
from pipeviz.engine.fidelity.state.contents import Contents
from pipeviz.engine.fidelity.state.variables import places_beyond
from pipeviz.engine.microbatch import Batch
from pipeviz.engine.nested import fill, leaves, tensors_in
from pipeviz.engine.torch_internals import Node

LossFunction = Callable[[Any, Any], Tensor]

_OWN_PADDING = (
    "An output has another length in each micro-batch, so a loss that averages over that length "
    "is not the plain model's. Give pad_packed_sequence a total_length=."
)


class SplitLoss:
    """Gives each micro-batch's share of the full batch's loss."""

    def __init__(
        self, loss_fn: LossFunction, reduction: str, target: Any, sizes: list[int]
    ) -> None:
        if not callable(loss_fn):
            raise TypeError(
                f"step takes (x, target, loss_fn), but loss_fn is a {type(loss_fn).__name__}. "
                "Pass several inputs as one tuple or dict."
            )
        if reduction not in ("mean", "sum"):
            raise ValueError(f"reduction must be 'mean' or 'sum', not {reduction!r}")
        own = _own_reduction(loss_fn)
        if own is not None and own.replace("batchmean", "mean") != reduction:
            raise ValueError(
                f"loss_fn has reduction={own!r}, but step has reduction={reduction!r}. Make both "
                "'mean' or both 'sum'."
            )
        rows = sum(sizes)
        targets = Batch(target, "the target", rows)
        if targets.rows != rows:
            raise ValueError(
                f"the input has {rows} rows, but the target has {targets.rows}. Keep the batch "
                "dimension first, or name it with pipeviz.Chunk(tensor, dim)."
            )
        self.targets = targets.scatter(sizes)
        self._loss_fn, self._sizes, self._layout = loss_fn, sizes, targets.layout
        lists = dict(sequences_in(targets.template, rows))
        unsure = targets.layout.unsure
        plain = [path for path in unsure if not tensors_in(fill(lists[path], targets.tensors))]
        self._with_whole_lists = targets.keeping_whole(plain) if plain else None
        self._reduction, self._constant_losses = reduction, 0
        self._row_shapes: dict[int, list[int]] = {}  # by a tensor's place in the output
        self.known_joins: Mapping[str, str] = {}  # the model's own means and sums, by path
        may_count = reduction == "mean" and len(sizes) > 1
        self._counts = LabelCounts(sizes) if may_count else None
        self._weights = [size / rows if reduction == "mean" and rows else 1.0 for size in sizes]

    def share(self, microbatch: int, output: Any, rehearse: Rehearse | None = None) -> Tensor:
        """The part of the loss that comes from this micro-batch's output."""
        try:
            return self._share(microbatch, output, rehearse)
        except Exception as error:
            # A list in the target may be as long as the batch by chance, and hold a weight for
            # each feature. So if the first loss fails, try again with such lists left whole.
            if (whole := self._with_whole_lists) is None:
                raise
            for target, other in zip(self.targets, whole.scatter(self._sizes), strict=True):
                target.template = other.template
            self._layout = whole.layout
            try:
                return self._share(microbatch, output, rehearse)
            except Exception:
                raise error from None
        finally:
            self._with_whole_lists = None

    def _share(self, microbatch: int, output: Any, rehearse: Rehearse | None) -> Tensor:
        self._warn_of_own_padding(output, self._sizes[microbatch])
        arguments = output, on_device_of(output, self.targets[microbatch])
        if self._counts is None or _has_no_labels(self._loss_fn):
            loss = self._loss_fn(*arguments)
        else:
            rows = self._sizes[microbatch]
            ahead = LookAhead(self._loss_fn, arguments, rows, self.targets, self._layout, rehearse)
            answer = partial(self._counts.answer, microbatch, ahead.total)
            means = CrossEntropies(answer, ahead.tape, self._counts.products_by_count)
            loss = means.call(self._loss_fn, *arguments)
            self._counts.finish(microbatch)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise ValueError(f"loss_fn must return a tensor of one number, not {got}: reduce it")
        for path, join in self.known_joins.items():
            if join != self._reduction and leaves(output)[path] is loss:
                raise ValueError(
                    f"the model's loss is a {join} over the rows, but step has "
                    f"reduction={self._reduction!r}. Pass reduction={join!r}."
                )
        self._constant_losses += not loss.requires_grad
        if self._constant_losses == len(self._sizes):
            raise RuntimeError(
                "the loss needs no gradient, so there is nothing to train: every layer is frozen, "
                "or loss_fn detaches the output."
            )
        share = (loss.reshape(()) if loss.dim() else loss) * self._weights[microbatch]
        # Such as `torch.tensor(0.)` for rows with nothing to find. Its backward goes nowhere.
        return share if share.requires_grad else share.requires_grad_().clone()

    def weights(self) -> Iterator[Tensor]:
        """The tensors that `loss_fn` holds or names, and that a backward could reach."""
        yield from (each for each in self._reached() if isinstance(each, Tensor) and each.is_leaf)

    def modules(self) -> list[nn.Module]:
        """The modules that `loss_fn` holds or names."""
        return [each for each in self._reached() if issubclass(type(each), nn.Module)]

    def _reached(self) -> list[Any]:
        return Contents([self._loss_fn], extension=places_beyond).objects

    def _warn_of_own_padding(self, output: Any, rows: int) -> None:
        for at, tensor in enumerate(tensors_in(output)):
            shape = [] if tensor.is_nested else list(tensor.shape)
            if tensor.requires_grad and len(shape) > 2 and shape[:2].count(rows) == 1:
                shape.remove(rows)
                if self._row_shapes.setdefault(at, shape) != shape:
                    warnings.warn(_OWN_PADDING, stacklevel=2)

    def check_graph(self, nodes: Iterable[Node], stage: int, microbatch: int) -> None:
        """Raise a ValueError if a task's layers take a mean that cannot be split by rows."""
        if self._counts:
            self._counts.check_unseen(nodes, stage, microbatch)


def _has_no_labels(loss_fn: LossFunction) -> bool:
    """The usual losses for regression, which need not be watched."""
    return loss_fn in (functional.mse_loss, functional.l1_loss) or type(loss_fn) is nn.MSELoss


def _own_reduction(loss_fn: LossFunction) -> str | None:
    """What the function says of itself: as an attribute, or as an argument's default."""
    own = getattr(loss_fn, "reduction", None)
    with suppress(ValueError, TypeError, KeyError):  # it has no signature, or no such argument
        own = own or inspect.signature(loss_fn).parameters["reduction"].default
    return own if isinstance(own, str) else None
