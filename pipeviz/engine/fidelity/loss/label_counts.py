"""Makes each cross-entropy in `loss_fn` divide by what the whole batch counts.

A micro-batch with a quarter of the rows divides by a quarter of the batch's count. Its
cross-entropy is then a mean over rows like any other, and can be added to other terms. Code that
logs it, or multiplies it by the micro-batch's own count, gets the micro-batch's own mean.
"""

import inspect
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from functools import lru_cache, partial
from itertools import islice
from types import CodeType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pipeviz.engine.fidelity.loss.cross_entropy import (
    FUNCTIONS,
    MeanOverLabels,
    is_mean_node,
    is_of_one_row,
    saved_count,
)
from pipeviz.engine.fidelity.loss.label_tape import LabelTape
from pipeviz.engine.graph.walk import walk
from pipeviz.engine.torch_internals import Node

_SEEN = "pipeviz.counted"
# Their backward would make the call again, as it is written.
_CHECKPOINTS = {"torch.autograd.function", "torch.utils.checkpoint", "pipeviz.engine.checkpoint"}
_READS = {"item", "__float__", "tolist"}
_PRODUCTS = {"mul", "mul_", "__mul__", "__rmul__", "__imul__"}

Stack = tuple[tuple[str, Hashable], ...]  # a module, and a place in its source


class Site(NamedTuple):
    """Tells one cross-entropy in `loss_fn` from another, also if a micro-batch skips one."""

    stack: Stack  # the calls that lead to it, innermost first
    repeat: int


Counts = dict[Site, float]
Foresee = Callable[[Site, MeanOverLabels], float | None]  # see `LookAhead.total`
# Gives what stands in for a mean, and the factor that turns it into the micro-batch's own.
Answer = Callable[[Site, MeanOverLabels], tuple[Tensor, float]]


class CrossEntropies(TorchFunctionMode):
    """Calls a loss function, and lets `answer` stand in for each of its means over labels."""

    def __init__(
        self,
        answer: Answer,
        tape: LabelTape | None = None,
        by_count: dict[Stack, bool] | None = None,
    ) -> None:
        super().__init__()
        self._answer: Any = answer
        self._tape, self._repeats = tape, Counter[Hashable]()
        # For each result: the factor that gives the micro-batch's own mean, and its own count.
        self._to_own: dict[Node, tuple[float, float]] = {}
        # For each product of a result, in all micro-batches so far: whether it was by that count.
        self._by_count = {} if by_count is None else by_count

    def call(self, loss_fn: Callable[..., Any], *args: Any) -> Any:
        if inspect.isfunction(loss_fn) and hasattr(loss_fn, "get_compiler_config"):
            loss_fn = torch.compiler.disable(loss_fn)  # compiled code would hide its labels
        try:
            with self:
                return loss_fn(*args)
        finally:  # a checkpoint in `loss_fn` may keep this mode, and enter it again in backward
            self._answer = self._tape = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling():
            return self._run(func, args, kwargs)
        if func in FUNCTIONS and kwargs.get("reduction", "mean") == "mean":
            return torch.compiler.disable(self._leave_compiled_code)(func, args, kwargs)
        return func(*args, **kwargs)

    def _leave_compiled_code(self, func: Any, args: Any, kwargs: Any) -> Any:
        if self._tape:
            self._tape.has_gaps = True
        return self._run(func, args, kwargs)

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        if self._answer and (mean := MeanOverLabels.of(func, args, kwargs)):
            stack = _stack()
            self._repeats[stack] += 1
            result, to_own = self._answer(Site(stack, self._repeats[stack]), mean)
            if result.grad_fn:
                self._to_own[result.grad_fn] = to_own, float(mean.count())
        else:
            result = func(*(self._with_own_means(func, args) if self._to_own else args), **kwargs)
        if self._tape:
            self._tape.note(func, args, kwargs, result)
        return result

    def _with_own_means(self, func: Any, args: Any) -> Any:
        """The arguments, with the rescaling undone if this is `loss.item()` or `loss * count`."""
        name = getattr(func, "__name__", "")
        for at, each in enumerate(args if name in _READS or name in _PRODUCTS else ()):
            factor, count = self._to_own.get(getattr(each, "grad_fn", None), (1, 0))
            if count and (name in _READS or self._is_by_count(args, factor, count)) and factor != 1:
                return [*args[:at], each * factor, *args[at + 1 :]]
        return args

    def _is_by_count(self, args: Any, factor: float, count: float) -> bool:
        """A weight may equal one micro-batch's count by chance. A count equals every one's."""
        is_equal, place = any(self._is_count(each, count) for each in args), _stack()
        if is_equal and factor == 1:  # both readings give the same
            return True
        if self._by_count.setdefault(place, is_equal) and not is_equal:
            raise ValueError(
                "loss_fn multiplies a cross-entropy by a number that is its count of labels in one "
                "micro-batch and not in another. If that is a weight, write it as a Python float."
            )
        return self._by_count[place]

    def _is_count(self, factor: Any, count: float) -> bool:
        is_number = not isinstance(factor, Tensor) or factor.numel() == 1
        is_from_target = self._tape is not None and self._tape.is_count(factor)
        return is_from_target and is_number and math.isclose(float(factor), count, rel_tol=1e-5)


def _stack() -> Stack:
    stack, frame = [], inspect.currentframe()
    while frame and frame.f_code is not CrossEntropies.call.__code__:
        place = _place(frame.f_code, frame.f_lasti)
        stack.append((frame.f_globals.get("__name__", ""), place))
        frame = frame.f_back
    return tuple(stack)


@lru_cache(maxsize=256)
def _place(code: CodeType, offset: int) -> Hashable:
    """Line and column. The offset itself moves when Python optimises a call that it often makes."""
    return next(islice(code.co_positions(), offset // 2, None))


class LabelCounts:
    """What the cross-entropies of one step count: as foreseen, and as it turns out."""

    def __init__(self, sizes: list[int]) -> None:
        self._sizes, self._shares = sizes, [size / sum(sizes) for size in sizes]
        self._totals: dict[Site, float | None] = {}
        self._unforeseen: set[Site] = set()
        self._found: dict[int, Counts] = defaultdict(dict)
        self._class_weights: dict[Site, Tensor] = {}
        self.products_by_count: dict[Stack, bool] = {}
        self._totals_if_even: dict[Hashable, list[float]] = {}

    def answer(
        self, i: int, foresee: Foresee, site: Site, mean: MeanOverLabels
    ) -> tuple[Tensor, float]:
        """The cross-entropy of micro-batch `i`, as a mean over rows. See `Answer`."""
        if site not in self._totals:
            self._totals[site] = None
            try:
                self._totals[site] = foresee(site, mean)
            except LookupError:
                self._unforeseen.add(site)
        total, count = self._totals[site], float(mean.count())
        self._found[i][site] = count
        if site in self._unforeseen:
            self._expect_even(site, i, [count], "whose labels do not come from step's target")
        if total is not None:
            self._check_class_weights(site, mean.arguments["weight"])
        if total is None or math.isclose(count, total * self._shares[i]):
            result = mean.function(**mean.arguments)
            scores = mean.arguments["input"].grad_fn
            for node in walk([result.grad_fn], lambda node: node is not scores):
                node.metadata[_SEEN] = True
            return result, 1
        if any(module in _CHECKPOINTS for module, _ in site.stack):
            _refuse("inside an autograd.Function or a checkpoint")
        share = total * self._shares[i]
        return mean.divided_by(share), share / count if count else 1

    def finish(self, i: int) -> None:
        """After a micro-batch's loss. After the last one, check what was foreseen."""
        self._found.setdefault(i, {})
        if len(self._found) == len(self._shares):
            for site, total in self._totals.items():
                found = sum(counts.get(site, 0) for counts in self._found.values())
                if total is not None and not math.isclose(found, total):
                    _refuse(f"whose labels count {found:g}, where {total:g} was foreseen")

    def check_unseen(self, nodes: Iterable[Node], stage: int, i: int) -> None:
        """Check the cross-entropies of a task that `answer` has not seen, such as a layer's."""
        means = [node for node in nodes if is_mean_node(node) and _SEEN not in node.metadata]
        if len(means) % self._sizes[i] == 0 and all(map(is_of_one_row, means)):
            means = []
        self._expect_even(stage, i, list(map(saved_count, means)), "in a layer or in a script")

    def _expect_even(self, key: Hashable, i: int, counts: list[float], what: str) -> None:
        """A mean over labels is one over rows if each micro-batch counts the same per row."""
        totals = [count / self._shares[i] for count in counts]
        first = self._totals_if_even.setdefault(key, totals)
        is_close = partial(math.isclose, rel_tol=1e-5)
        if len(totals) != len(first) or not all(map(is_close, totals, first)):
            _refuse(what)

    def _check_class_weights(self, site: Site, weights: Tensor | None) -> None:
        if weights is not None:
            first = self._class_weights.setdefault(site, weights)
            if first is not weights and not torch.equal(first, weights):
                raise ValueError(
                    "loss_fn gives its cross-entropy other class weights for each micro-batch. "
                    "Work them out before step, from the whole batch."
                )


def counts_of(loss_fn: Callable[..., Any], *args: Any) -> Counts:
    """What each cross-entropy of this call counts."""
    counts: Counts = {}

    def note(site: Site, mean: MeanOverLabels) -> tuple[Tensor, float]:
        counts[site] = float(mean.count())
        return mean.function(**mean.arguments), 1

    CrossEntropies(note).call(loss_fn, *args)
    return counts


def _refuse(what: str) -> NoReturn:
    raise ValueError(
        f"the loss has a cross-entropy {what}. It takes a mean over labels, and with padding or "
        "class weights the micro-batches' means do not add up to the batch's. Call it in loss_fn, "
        "on labels from the target, which it must not change in place; or use reduction='sum' in "
        "it and in step, and divide by the batch's count yourself."
    )
