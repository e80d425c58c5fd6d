"""What one step does underneath, in torch's own operators: its work, writes and random draws."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from pipeviz.engine import torch_internals
from pipeviz.engine.fidelity.state.undoing import left_as_found
from pipeviz.engine.fidelity.state.writes import memory_of
from pipeviz.engine.nested import tensors_in
from pipeviz.engine.partition.watching.tape import Depends, name_of
from pipeviz.engine.partition.work import work_of
from pipeviz.engine.runtime.observer import NOBODY, current_observer
from pipeviz.engine.runtime.task_id import assigned
from pipeviz.engine.skip.store import use_store
from pipeviz.engine.torch_internals import Operator

_COUNTS = {"sum", "cumsum", "count_nonzero", "bincount", "histc"}
_EXTREMES = {"max", "min", "amax", "amin"}
_SIZE_FROM_DATA = frozenset({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output})


@dataclass
class Activity:
    """The sum of a step's operators."""

    block: str | None = None  # if the step is one
    work: int = 0
    adds: Depends = Depends.NOTHING  # to what the step's results depend on
    removes: Depends = Depends.NOTHING
    written: list[Any] = field(default_factory=list)  # memory, as `memory_of` gives it

    def note(self, operator: Operator, args: Sequence[Any], kwargs: Any, output: Any) -> None:
        name, tags = name_of(operator), _tags_of(operator)
        self.work += work_of(name, args, output)
        if torch.Tag.nondeterministic_seeded in tags and _really_draws(operator, args, kwargs):
            self.adds |= Depends.RANDOM
        if _size_depends_on_data(name, tags, args):
            self.adds |= Depends.DATA_FOR_SIZE
        if name in _COUNTS:
            self.adds |= Depends.COUNTING
        if name in _EXTREMES:  # the largest of the rows' counts does not grow with the rows
            self.removes |= Depends.COUNTING


class OperatorLog(torch_internals.OperatorMode):
    """Adds each operator to `activity`, and at the end undoes all writes to older tensors.

    While `activity` is None, no step is running, and `between_steps` gets the operator instead.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.activity: Activity | None = Activity()
        self.between_steps: Callable[..., Any] | None = None
        self.makers = WeakIdKeyDictionary()  # of new memory: the block that made it, or None
        self._overwritten: list[tuple[Tensor, Tensor]] = []

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        self.between_steps = None
        while self._overwritten:
            tensor, values = self._overwritten.pop()
            if tensor.shape == values.shape:
                with torch_internals.unseen():  # or `left_as_found` would take this back in turn
                    tensor.data.copy_(values)

    def on_operator(self, operator: Operator, args: Any, kwargs: Any, run: Any, alias: Any) -> Any:
        if self.activity is None:
            assert self.between_steps
            again = partial(self.on_operator, operator, args, kwargs, run, alias)
            return self.between_steps(operator, args, kwargs, again)
        targets = _targets_of(operator, args, kwargs)
        for target in targets:
            self.activity.written.append(memory_of(target))
            if memory_of(target) not in self.makers:
                self._overwritten.append((alias(target), target.clone()))
        output = run()
        self.activity.note(operator, args, kwargs, output)
        # The argument of `lift_fresh` is what `torch.tensor(...)` has just made.
        given = [] if operator is torch.ops.aten.lift_fresh.default else tensors_in(args)
        old = {id(memory_of(tensor)) for tensor in given + targets}
        for memory in map(memory_of, tensors_in(output)):
            if id(memory) not in old:
                self.makers[memory] = self.activity.block
        return output


@contextmanager
def leaving_no_mark(model: nn.Module, inputs: Any = None) -> Iterator[None]:
    """Run a model outside the pipeline. Run it under an `OperatorLog`, which undoes its writes."""
    with (
        left_as_found(model, inputs),
        assigned(current_observer, NOBODY),
        use_store({}),
        uncompiled(),
    ):
        yield


def uncompiled() -> AbstractContextManager[Any]:
    """Compiled code would hide its operators."""
    has_compiler = torch_internals.has_compiler()
    return torch.compiler.set_stance("force_eager") if has_compiler else nullcontext()


@cache
def _tags_of(operator: Operator) -> frozenset[torch.Tag]:
    return frozenset(getattr(operator, "tags", ()))


@cache
def _written_arguments(operator: Operator) -> list[str]:
    if not hasattr(operator, "tags"):  # such as `torch.cond`, which has no schema
        return []
    return [each.name for each in torch_internals.schema(operator).arguments if each.is_write]


def _targets_of(operator: Operator, args: Sequence[Any], kwargs: Any) -> list[Tensor]:
    """The tensors that an operator writes to."""
    if not (names := _written_arguments(operator)):
        return []
    return tensors_in(list(map(arguments_by_name(operator, args, kwargs).get, names)))


def arguments_by_name(operator: Operator, args: Sequence[Any], kwargs: Any) -> dict[str, Any]:
    """All the arguments of one call of an operator, with the defaults."""
    defaults = _defaults_of(operator)
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


@cache
def _defaults_of(operator: Operator) -> dict[str, Any]:
    return {each.name: each.default_value for each in torch_internals.schema(operator).arguments}


def _really_draws(operator: Operator, args: Sequence[Any], kwargs: Any) -> bool:
    """Attention and recurrent layers are tagged as random, also where their dropout is off."""
    given = arguments_by_name(operator, args, kwargs)
    return all(given.get(name, True) for name in ("dropout_p", "dropout", "train"))


def _size_depends_on_data(name: str, tags: frozenset[torch.Tag], args: Sequence[Any]) -> bool:
    if name == "index":
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
    return name == "_pack_padded_sequence" or not tags.isdisjoint(_SIZE_FROM_DATA)
