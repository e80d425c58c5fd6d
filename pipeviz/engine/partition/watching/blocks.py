"""Which modules are blocks, and which are opened, so that their own forward is glue.

A block is opened if it is too large for an even cut, or if it does not stand alone. It can be
called again on another stage only if it takes and gives nothing but tensors. One that shares a
cache with its neighbours, or whose attributes the glue sets, must be watched from the inside.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pipeviz.engine.fidelity.state.contents import Contents
from pipeviz.engine.fidelity.state.variables import variables_of
from pipeviz.engine.partition.watching.arguments import hugging_face_config
from pipeviz.engine.partition.watching.tape import objects_in
from pipeviz.engine.skip.layers import Skippable

_LISTS = nn.ModuleList, nn.ModuleDict, nn.Sequential
_TOO_HEAVY = 1.5  # times a stage's fair share of the work


@dataclass(frozen=True)
class Blocks:
    """The elements of a model's lists are blocks, and so is any other module that holds no list.

    `opened` and `closed` name the exceptions.
    """

    opened: frozenset[str] = frozenset()
    closed: frozenset[str] = frozenset()

    def opening(self, *names: str) -> "Blocks":
        return Blocks(self.opened.union(names), self.closed)

    def closing(self, *names: str) -> "Blocks":
        return Blocks(self.opened, self.closed.union(names))

    def of(self, model: nn.Module) -> dict[str, bool]:
        """For each of the model's modules, by name, whether it stays whole when glue calls it."""
        is_whole = {"": False}
        for parent_name, parent in model.named_modules():
            for name, module in parent.named_children():
                name = f"{parent_name}.{name}".lstrip(".")
                is_whole[name] = self._stays_whole(name, module, parent)
        return is_whole

    def _stays_whole(self, name: str, module: nn.Module, parent: nn.Module) -> bool:
        if isinstance(module, torch.jit.ScriptModule):
            return True
        if name in self.opened or isinstance(module, nn.ModuleList | nn.ModuleDict):
            return False
        if any(isinstance(part, Skippable) for part in module.modules()):
            return False  # seen from inside, a stash and its pop are just a variable
        return name in self.closed or isinstance(parent, _LISTS) or not any(_lists_in(module))


def _lists_in(module: nn.Module) -> Iterator[nn.Module]:
    # A parametrized weight keeps its functions in a list, and is no place to cut.
    lists = (part for name, part in module.named_modules() if "parametrizations" not in name)
    return (part for part in lists if isinstance(part, _LISTS))


def outermost(model: nn.Module, is_whole: dict[str, bool]) -> dict[str, nn.Module]:
    """The modules that stay whole and lie in no other that does, by name."""
    return {
        name: module
        for name, module in model.named_modules()
        if is_whole[name] and not any(map(is_whole.get, parents_of(name)))
    }


def parents_of(name: str) -> list[str]:
    """The names of the modules that hold this one, other than the model."""
    parts = name.split(".")
    return [".".join(parts[:end]) for end in range(1, len(parts))]


def too_large(
    blocks: Sequence[tuple[str, nn.Module, int]], fair_share: float, *, needs_more: bool
) -> list[str]:
    """Of these blocks, each with its name and its work, those that would make any cut uneven.

    If there is none and the cut `needs_more` places to start a stage, the largest.
    """
    largest_first = sorted(blocks, key=lambda block: -block[2])
    can_open = [
        (name, work > _TOO_HEAVY * fair_share and _holds_blocks(module))
        for name, module, work in largest_first
        if has_parts(module) and not isinstance(module, torch.jit.ScriptModule)
    ]
    heavy = [name for name, is_heavy in can_open if is_heavy]
    return [name for name, _ in can_open[:1]] if needs_more and not heavy else heavy


def has_parts(module: nn.Module) -> bool:
    return next(module.children(), None) is not None


def _holds_blocks(module: nn.Module) -> bool:
    """Whether a module has a list of several parts that have parts of their own."""
    return any(sum(map(has_parts, each.children())) > 1 for each in _lists_in(module))


class Isolation:
    """Finds the blocks that do not stand alone during one watch, and gathers them in `must_open`.

    `with_variables` also follows the globals and closures of a block's code.
    """

    def __init__(
        self, model: nn.Module, is_whole: dict[str, bool], *, with_variables: bool
    ) -> None:
        self.is_whole = is_whole
        self.must_open: set[str] = set()
        self.blocks = outermost(model, is_whole)
        self.changed_themselves: set[str] = set()
        self._extension = variables_of if with_variables else None
        # A model writes its kind of loss into its config. Its blocks hold that, but never read it.
        configs = map(hugging_face_config, model.modules())
        self._ignored = [model, *(config for config in configs if config is not None)]
        self._states = {name: self._state_of(name) for name in self.blocks}

    @contextmanager
    def checking(
        self, name: str, arguments: Any, is_of_run: Callable[[Tensor], Any]
    ) -> Iterator[None]:
        """Check one call of a block. `is_of_run` knows the tensors of the watched run."""
        given = Contents([arguments], extension=variables_of)
        gets_modules = any(isinstance(each, nn.Module) for each in objects_in(arguments).values())
        if self._has_changed(name) or gets_modules or hides_tensors(arguments, is_of_run):
            self.must_open.add(name)
        yield
        if not given.holds():
            self.must_open.add(name)
        if self._has_changed(name):  # it may change itself
            self._states[name] = self._state_of(name)
            self.changed_themselves.add(name)

    def check_all(self) -> None:
        """At the end: the blocks that something else has changed since they ran."""
        self.must_open.update(filter(self._has_changed, self._states))

    def left_on_blocks(self) -> dict[tuple[nn.Module, str], Tensor]:
        """The tensors with a graph that the blocks keep as attributes, by module and name."""
        modules = (part for name in self.changed_themselves for part in self.blocks[name].modules())
        return {
            (module, name): value.detach()
            for module in modules
            for name, value in vars(module).items()
            if isinstance(value, Tensor) and value.grad_fn
        }

    def _state_of(self, name: str) -> Contents:
        return Contents([self.blocks[name]], self._ignored, self._extension)

    def _has_changed(self, name: str) -> bool:
        return name in self._states and not self._states[name].holds()


def hides_tensors(arguments: Any, is_of_run: Callable[[Tensor], Any]) -> bool:
    """Whether an object or a closure among the arguments holds a tensor of the watched run."""
    inside = Contents(objects_in(arguments).values(), extension=variables_of).objects
    return any(isinstance(each, Tensor) and is_of_run(each) for each in inside)
