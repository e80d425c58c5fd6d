"""What a forward does with numbers that sum up the whole batch, such as a loss or a count.

A micro-batch's tape is laid beside the whole batch's. A value has rows if its two shapes differ,
and a step that takes the rows away is a *reduction*. The micro-batches' sums and means add up to
the batch's. Any other reduction does not, and no reduction may go back into the rows.
"""

import math
from enum import Enum, auto
from typing import Any

from pipeviz.engine.partition.watching.errors import OTHER_DIMENSION, CannotCut, Line
from pipeviz.engine.partition.watching.reads import needed_steps
from pipeviz.engine.partition.watching.tape import Depends, Step, Tape

_SUMS = {"sum", "nansum", "count_nonzero"}
_OTHER_REDUCTIONS = {"max", "min", "amax", "amin", "median", "quantile", "logsumexp", "prod"}
_OTHER_REDUCTIONS |= {"std", "var", "std_mean", "var_mean", "norm", "linalg_vector_norm", "nanmean"}
_ALONG_A_DIMENSION = {"stack", "cat", "sum", "mean"}
_ADDITIONS = {"add", "radd", "iadd", "sub", "rsub", "isub", "neg"} | _ALONG_A_DIMENSION
_CONVERSIONS = {"to", "type_as", "float", "double", "clone", "contiguous", "detach", "getitem"}
_CONVERSIONS |= {"view", "reshape", "squeeze", "unsqueeze", "flatten"}
_PRODUCTS, _QUOTIENTS = {"mul", "rmul", "imul"}, {"div", "truediv", "itruediv"}


class Kind(Enum):
    ROWS = auto()
    FIXED = auto()  # it does not depend on the batch
    MEAN = auto()  # over the rows; or a weighted sum of such means and of fixed values
    SUM = auto()  # over the rows; or a weighted sum of such sums
    COUNT = auto()  # a sum over the inputs alone, such as the number of tokens that are no padding
    OTHER = auto()  # a reduction that does not add up
    UNKNOWN = auto()  # what a block made of the rows


def mixes_rows(line: Line) -> CannotCut:
    return CannotCut(
        "forward gives a row a result that depends on the other rows, so micro-batches would "
        "change the answer",
        line,
        f"{OTHER_DIMENSION} To do this within each micro-batch, move it into a small nn.Module of "
        "its own; to do it on the whole batch, take it out of forward.",
    )


def are_alike(first: Tape, second: Tape) -> bool:
    """Whether two tapes have the same steps. They do not if forward loops over the rows."""
    functions = ([step.function for step in tape.steps] for tape in (first, second))
    return len(first.values) == len(second.values) and next(functions) == next(functions)


def is_mean(step: Step) -> bool:
    """Whether a step is a mean or one of torch's losses, and divides by the size of its input."""
    return step.name == "mean" or _reduction_argument(step) in ("mean", "batchmean")


class Reductions:
    """Goes through a micro-batch's tape, which has `share` of the rows of the `whole` batch."""

    def __init__(self, whole: Tape, part: Tape, share: float) -> None:
        self._whole, self._part, self._share = whole, part, share
        self._kinds: dict[int, Kind] = {}
        self._began: dict[int, Line] = {}  # of each reduction: where the rows were taken away
        self.divisions: list[int] = []  # the steps that divide a sum by a count
        for index in needed_steps(part):
            for number in part.steps[index].gives:
                self._kinds[number] = kind = self._kind_of_result(index, number)
                if kind in (Kind.MEAN, Kind.SUM, Kind.COUNT, Kind.OTHER):
                    self._began[number] = self._origin(part.steps[index], kind)

    def joins(self) -> dict[int, str]:
        """The returned values that are a "mean" or a "sum" over the rows."""
        kinds = ((number, self._kind(number)) for number in self._part.returns)
        return {at: kind.name.lower() for at, kind in kinds if kind in (Kind.MEAN, Kind.SUM)}

    def unjoinable(self) -> dict[int, Line]:
        """The returned values that do not add up, each with the line that made it so."""
        return {at: self._began[at] for at in self._part.returns if self._kind(at) is Kind.OTHER}

    def _kind_of_result(self, index: int, number: int) -> Kind:
        step = self._part.steps[index]
        name, kinds = step.name, [self._kind(each) for each in step.takes]
        if self._has_rows(number):
            self._check_rows(step, name, number)
            return Kind.ROWS
        if name.startswith("new_"):
            return Kind.FIXED
        if Kind.ROWS in kinds and name != "type_as":
            return self._kind_of_reduction(index, name)
        varying: list[Kind] = [kind for kind in kinds if kind not in (Kind.FIXED, Kind.ROWS)]
        if not varying:
            return Kind.FIXED
        if name in _QUOTIENTS and kinds[0] is Kind.SUM and self._divides_by_count(index):
            self.divisions.append(index)
            return Kind.MEAN
        if Kind.OTHER in varying:
            return Kind.OTHER
        if set(varying) == {Kind.COUNT}:
            return Kind.COUNT
        is_product = name in _PRODUCTS | _QUOTIENTS and set(varying) != {Kind.UNKNOWN}
        if step.is_block or (Kind.UNKNOWN in varying and not is_product):
            return Kind.UNKNOWN
        if name in _PRODUCTS or (name in _QUOTIENTS and kinds[0] is not Kind.FIXED):
            return self._kind_of_product(index, name, varying)
        is_linear = name in _ADDITIONS | _CONVERSIONS and len(set(varying)) == 1
        # A constant in a sum would count once for each micro-batch.
        adds_constant = name in _ADDITIONS and self._adds_constant(step)
        is_spoiled = varying[0] is Kind.SUM and adds_constant and name not in _ALONG_A_DIMENSION
        return varying[0] if is_linear and not is_spoiled else Kind.OTHER

    def _kind_of_reduction(self, index: int, name: str) -> Kind:
        step = self._part.steps[index]
        is_weighted = name in ("mse_loss", "l1_loss", "huber_loss") and len(step.takes) > 2
        if is_weighted or any(each in self._began for each in step.takes):
            return Kind.OTHER  # its weights come from all the rows
        if step.labels:
            return Kind.MEAN
        if is_mean(step):
            # A mean over `x[mask]` is no mean over the rows, unless each row has as many.
            mine, full = (tape.values[step.takes[0]].shape for tape in (self._part, self._whole))
            is_even = math.isclose(math.prod(mine), math.prod(full) * self._share)
            return Kind.MEAN if is_even else Kind.OTHER
        if name in _SUMS:
            needs_blocks = any(each.is_block for each in self._part.leading_to([index]))
            return Kind.SUM if needs_blocks or Depends.RANDOM in step.depends else Kind.COUNT
        if _reduction_argument(step) == "sum":
            return Kind.SUM
        is_float = self._part.values[step.gives[0]].is_float
        return Kind.OTHER if name in _OTHER_REDUCTIONS and is_float else Kind.UNKNOWN

    def _kind_of_product(self, index: int, name: str, varying: list[Kind]) -> Kind:
        """A factor that grows with the rows, as `len(x)` does, makes a sum of a mean."""
        mine, full = (_number_in(tape.steps[index]) for tape in (self._part, self._whole))
        if len(varying) == 1 and mine == full:
            return varying[0]
        if len(varying) > 1 or not mine or not full:
            return Kind.OTHER
        growth = full / mine if name in _PRODUCTS else mine / full
        if varying[0] is Kind.SUM and math.isclose(growth, self._share):
            return Kind.MEAN
        is_sum = varying[0] is Kind.MEAN and math.isclose(growth, 1 / self._share)
        return Kind.SUM if is_sum else Kind.OTHER

    def _check_rows(self, step: Step, name: str, number: int) -> None:
        reduced = [each for each in step.takes if each in self._began]
        if reduced and not (name == "add" and not self._part.values[reduced[0]].shape):
            raise mixes_rows(self._began[reduced[0]])  # but a penalty may join each row's loss
        # As `/ len(x)` on random rows. If they are not random, `mixing.py` compares the numbers.
        is_random_product = name in _PRODUCTS | _QUOTIENTS and Depends.RANDOM in step.depends
        of_whole = self._whole.steps[self._part.values[number].step]
        if is_random_product and _number_in(step) != _number_in(of_whole):
            raise mixes_rows(step.line)
        value, full_shape = self._part.values[number], self._whole.values[number].shape
        is_activation = Depends.ACTIVATION in value.depends and not step.is_block
        if is_activation and Depends.DATA_FOR_SIZE not in value.depends:
            sizes = zip(value.shape, full_shape, strict=False)
            with_rows = sum(math.isclose(mine, full * self._share) for mine, full in sizes if mine)
            if with_rows > 1 and len(value.shape) == len(full_shape):  # as in `x @ x.T`
                raise mixes_rows(step.line)

    def _divides_by_count(self, index: int) -> bool:
        """As `/ mask.sum()` does, with or without `.item()`."""
        takes = self._part.steps[index].takes
        if len(takes) == 2:
            count = self._part.values[takes[1]]
            return takes[1] in self._began and not count.shape and not count.needs_grad
        tapes = self._part, self._whole
        divisors = [_number_in(tape.steps[index]) for tape in tapes]
        return any(
            [tape.steps[at].result for tape in tapes] == divisors
            for at, step in enumerate(self._part.steps[:index])
            if step.is_read
            and Depends.COUNTING in step.depends
            and type(step.result) in (int, float)
        )

    def _adds_constant(self, step: Step) -> bool:
        fixed = (self._part.values[n] for n in step.takes if self._kind(n) is Kind.FIXED)
        return bool(_number_in(step)) or any(Depends.ACTIVATION in it.depends for it in fixed)

    def _origin(self, step: Step, kind: Kind) -> Line:
        earlier = (self._began[each] for each in step.takes if self._kind(each) is kind)
        return next(earlier, step.line)

    def _kind(self, number: int) -> Kind:
        return self._kinds.get(number) or (Kind.ROWS if self._has_rows(number) else Kind.FIXED)

    def _has_rows(self, number: int) -> bool:
        return self._part.values[number].shape != self._whole.values[number].shape


def _reduction_argument(step: Step) -> Any:
    """The `reduction` of one of torch's losses, as a function or as a module."""
    if not str(getattr(step.function, "__module__", "")).startswith("torch."):
        return None
    return getattr(step.function, "reduction", step.arguments[1].get("reduction"))


def _number_in(step: Step) -> Any:
    """The first plain number among a step's arguments, such as the 2 in `x / 2`."""
    return next((each for each in step.arguments[0] if isinstance(each, int | float)), None)
