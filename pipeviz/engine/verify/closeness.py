"""Tells a difference from rounding. Sums that are taken in another order round differently."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.backends import mha

from pipeviz.engine.fidelity.rows.joins import usual_size
from pipeviz.engine.verify.report import Difference

Floor = float | Tensor  # the least size that an error is judged beside: for all rows, or for each
_LEEWAY = 30  # for a small gradient, whose parts may have cancelled in part


class Closeness:
    """Values agree if they share about 60 % of the digits of the coarsest dtype in the run."""

    def __init__(self, dtypes: Iterable[torch.dtype]) -> None:
        coarsest = max((torch.finfo(dtype).eps for dtype in dtypes), default=0.0)
        self.rounding = min(coarsest, torch.finfo(torch.bfloat16).eps)
        self.tolerance = _tolerance_for(self.rounding)
        self.starts: dict[tuple[str, str], Tensor | None] = {}  # of the state, by kind and name

    @property
    def is_coarse(self) -> bool:
        """Whether the run is in half precision."""
        return self.tolerance > 0.01

    def compare(
        self, kind: str, name: str, piped: Tensor | None, plain: Tensor | None, floor: Floor = 0
    ) -> Difference:
        """One row of the report. Errors are judged against the plain value's size, or `floor`."""
        if piped is None or plain is None:
            agree = piped is None and plain is None
            return Difference(kind, name, 0.0 if agree else math.inf, largest(plain), agree)
        first, second, scale = _numbers(piped), _numbers(plain), largest(plain)
        if (first.shape, piped.dtype, piped.layout) != (second.shape, plain.dtype, plain.layout):
            return Difference(kind, name, math.inf, scale, False)
        if torch.equal(first, second):
            return Difference(kind, name, 0.0, scale, True)
        gaps = _gaps(first, second)
        least: Any = floor if isinstance(floor, Tensor) else max(scale, floor)
        sizes = second.abs().nan_to_num(0, 0).clamp(min=least)
        allowed = self._tolerance(kind, plain) * sizes
        start = self.starts.get((kind, name))
        if (
            start is not None
            and start.shape == plain.shape
            and allowed.any()
            and not self.is_coarse
        ):
            # State may be large and move slowly, so it is also judged beside how far it has moved.
            moved = self._tolerance(kind, plain) * largest(second - _numbers(start))
            allowed = allowed.minimum(moved + 16 * torch.finfo(plain.dtype).eps * sizes)
        agree = bool((gaps <= allowed).all())
        return Difference(kind, name, gaps.max().item(), scale, agree)

    def floor(self, gradient: Tensor | None, again: Tensor | None, otherwise: float) -> Floor:
        """A gradient that should be zero is all rounding, and is judged beside `otherwise`.

        A small real one is not, as Adam makes it as large as any. It is real if other rounding
        gives it `again`. The same holds for each row of a matrix, such as a rare token's.
        """
        whole = self.compare("", "", again, gradient)
        if gradient is None or again is None or not (whole.ok and whole.scale):
            return otherwise
        least = max(whole.scale, min(otherwise, _LEEWAY * whole.scale))
        if gradient.dim() < 2 or self.is_coarse:
            return least
        first, second, within = _numbers(gradient), _numbers(again), [*range(1, gradient.dim())]
        sizes, gaps = (it.amax(within, keepdim=True) for it in (first.abs(), _gaps(first, second)))
        return (_LEEWAY * sizes).clamp(max=least).where(gaps < self.tolerance * sizes, least)

    def _tolerance(self, kind: str, value: Tensor) -> float:
        if not (value.is_floating_point() or value.is_complex()):
            return 0
        eps = torch.finfo(value.dtype).eps
        # A weight is no sum over rows, and a forward may move it by little, as in a moving average.
        return 8 * eps if kind == "weight" else max(self.tolerance, _tolerance_for(eps))


def are_identical(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors have exactly the same numbers."""
    if first.is_meta or second.is_meta:
        return True
    with suppress(RuntimeError):  # the quick way, for dense tensors on one device
        if first.equal(second):
            return True
    first, second = _numbers(first), _numbers(second)
    return first.shape == second.shape and not _gaps(first, second).any()


def _tolerance_for(eps: float) -> float:
    return 2 * math.pow(eps, 0.6)


def largest(tensor: Tensor | None) -> float:
    """The size of a tensor's largest element, apart from a mask's fill."""
    return 0.0 if tensor is None else usual_size(_numbers(tensor))


def _gaps(first: Tensor, second: Tensor) -> Tensor:
    """An infinity or a NaN agrees with its like, and is infinitely far from anything else."""
    same = (first == second) | (first.isnan() & second.isnan())
    return (first - second).abs().masked_fill(same, 0).nan_to_num(math.inf, math.inf)


def _numbers(tensor: Tensor) -> Tensor:
    tensor = (tensor.dequantize() if tensor.is_quantized else tensor).detach().cpu()
    tensor = tensor.to_padded_tensor(0) if tensor.is_nested else tensor.to_dense()
    if tensor.is_complex():
        return tensor.to(torch.cdouble)
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 8 else tensor.double()


@contextmanager
def without_fast_path() -> Iterator[None]:
    """In eval mode, torch's attention layers have a way of their own, which skips padding."""
    with ExitStack() as undo:
        undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        yield


@contextmanager
def without_tf32() -> Iterator[None]:
    """It keeps only three digits."""
    cudnn: Any = torch.backends.cudnn
    mkldnn: Any = torch.backends.mkldnn
    operators = [cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul]
    operators += [mkldnn.conv, mkldnn.rnn, mkldnn.matmul]
    with ExitStack() as undo:
        for each in operators:
            undo.callback(_set_precision, each, each.fp32_precision)
        # torch has older switches too. Reading one raises unless it agrees with the newer ones.
        with suppress(RuntimeError):
            if cudnn.allow_tf32:
                undo.callback(setattr, cudnn, "allow_tf32", True)
                cudnn.allow_tf32 = False
        with suppress(RuntimeError):
            if (precision := torch.get_float32_matmul_precision()) != "highest":
                undo.callback(torch.set_float32_matmul_precision, precision)
                torch.set_float32_matmul_precision("highest")
        for each in operators:
            if each.fp32_precision != "none":
                _set_precision(each, "ieee")
        yield


def _set_precision(operator: Any, precision: str) -> None:
    if operator.fp32_precision != precision:
        operator.fp32_precision = precision
