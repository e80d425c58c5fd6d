"""A recompute must see the layers as their forward saw them, and must leave no mark on them.

Between the two, other micro-batches have updated BatchNorm's statistics or added to a list, and the
user may have called `eval()` or removed a hook. A snapshot brings the old state back for a moment.
If a weight has changed, there is no copy of it, and the recompute refuses.
"""

from collections.abc import Container, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from pipeviz.engine import torch_internals
from pipeviz.engine.fidelity.randomness import global_generators
from pipeviz.engine.fidelity.state.contents import Contents, Items, Place, attribute
from pipeviz.engine.fidelity.state.old_contents import OldContents, is_plain_tuple
from pipeviz.engine.fidelity.state.old_tensor import SMALL, OldTensor, is_weight
from pipeviz.engine.fidelity.state.turns import Rewinds, current_rewinds

# A hook's object may be a trainer, whose data set must not be copied for every forward.
LONGEST_BOUND = 100


class Snapshot:
    """What some objects and tensors were like just before a forward."""

    def __init__(self, *roots: Any, rewinds: Rewinds | None = None) -> None:
        self._rewinds = rewinds or current_rewinds.get() or Rewinds()
        self._contents: Contents | None = Contents([], extension=places_held)
        self._old: OldContents | None = None  # takes over from the contents after the forward
        self._forward_writes = False
        self.has_scripts = False
        self.is_pure = False  # the forward is known to change nothing
        # All by id.
        self._tensors: dict[int, OldTensor] = {}
        self._replaceable: dict[int, OldTensor] = {}  # those that sit somewhere, but no weights
        self._modules: set[int] = set()  # the roots and their submodules
        self._buffers: set[int] = set()
        self._bound: set[int] = set()  # what only a hook's own object leads to
        self._used: set[int] = set()  # what sits directly on the modules, or was seen to be read
        for root in roots:
            self.add(root)

    def add(self, root: Any) -> None:
        """Note all that an object holds, at any depth: for a module, its hooks too."""
        assert self._contents is not None
        if isinstance(root, Tensor):  # it sits nowhere, so no copy could take its place
            self.watch(root)
            return
        if is_plain_tuple(root):
            for item in root:
                self.add(item)
            return
        found = self._contents.add([root])
        refuse_lazy(found)
        self._note(found)
        self._add_bound(list(_bound_to(found)))
        if isinstance(root, nn.Module) and id(root) not in self._modules:
            modules = list(root.modules())
            self._modules.update(map(id, modules))
            self._buffers.update(map(id, root.buffers() if self._replaceable else ()))
            for module in modules:
                for _, reading in self._contents.readings.get(id(module), ()):
                    self._used.update(map(id, reading if type(reading) is Items else [reading]))

    def _add_bound(self, roots: list[Any]) -> None:
        assert self._contents is not None
        found = self._contents.add(roots, LONGEST_BOUND)
        self._bound.update(map(id, found))
        large = (it for it in initialised_tensors(found) if it.numel() > SMALL and it.is_leaf)
        self._note(found, uncopied={*map(id, large), *map(id, roots)})  # a root sits nowhere

    def _note(self, found: list[Any], uncopied: Container[int] = ()) -> None:
        self.has_scripts |= any(isinstance(each, torch.jit.ScriptModule) for each in found)
        for tensor in initialised_tensors(found):
            copy = not (is_weight(tensor) or id(tensor) in uncopied)
            self._tensors[id(tensor)] = old = OldTensor(tensor, copy=copy)
            if copy:
                self._replaceable[id(tensor)] = old

    def watch(self, tensor: Tensor) -> None:
        """Note a tensor that the forward reads."""
        self._used.add(id(tensor))
        known = self._tensors.get(id(tensor))
        if known is None or known.reference() is not tensor:
            self._tensors[id(tensor)] = OldTensor(tensor, copy=False)

    def settle(self) -> None:
        """After the forward: see what it changed, and let go of what is not needed."""
        if self.is_pure:
            return
        for key, old in list(self._tensors.items()):
            if old.reference() is None:  # the forward made it
                del self._tensors[key]
            old.settle()
        if (contents := self._contents) is not None:
            self._forward_writes = not contents.holds()
            self._old = self._old or OldContents(contents, self._replaceable)
            # The contents are quick to compare. Those of most layers can never lead to a graph.
            only_buffers = all(
                key in self._buffers and not getattr(old.reference(), "requires_grad", True)
                for key, old in self._replaceable.items()
            )
            if self._forward_writes or self._old.describes_containers or not only_buffers:
                self._contents = None

    def still_holds(self) -> bool:
        """Whether a new snapshot would be the same. A buffer is copied for every forward."""
        if self._contents is None or self._replaceable or not self._contents.holds():
            return False
        return not any(map(OldTensor.differs, self._tensors.values()))

    def changed(self) -> Tensor | None:
        """A tensor whose old values are needed, and lost.

        One that is deep in an object may never be used, like a trainer's other network. On the CPU
        the comparison of the outputs will tell.
        """
        for key, old in self._tensors.items():
            if old.is_lost and (key in self._used or not old.data.is_cpu):
                return old.data
        return None

    def restored(self) -> AbstractContextManager[None]:
        """Put the old state back, with copies of what changes; then return to the present."""
        return self._unless_same() if self.is_pure else self._rewound()

    @contextmanager
    def _unless_same(self) -> Iterator[None]:
        with self._rewinds:
            to_mend = any(map(OldTensor.needs_mending, self._tensors.values()))
            with self._rewound() if to_mend or not self.still_holds() else nullcontext():
                yield

    @contextmanager
    def _rewound(self) -> Iterator[None]:
        rewinds, undo = self._rewinds, ExitStack()
        if (old := self._old) is None:  # the forward is still running, or it is pure
            assert self._contents is not None
            old = OldContents(self._contents, self._replaceable)
        with rewinds, ExitStack() as alone:
            tensors = {key: each.reference() for key, each in self._replaceable.items()}
            stale = {key for key in tensors if self._needs_stand_in(key)}
            to_mend = list(filter(OldTensor.needs_mending, self._tensors.values()))
            is_alone = bool(self._forward_writes or to_mend or stale - self._buffers)
            if not is_alone:
                present = self._present(old)
                is_alone = present is not self._contents and bool(old.changes(present, tensors))
            if is_alone:
                alone.enter_context(rewinds.alone())
                present = self._present(old)
            # With other tasks running, only the modules themselves are ours to write to.
            only = None if is_alone else self._modules
            try:
                with rewinds.opening(undo, writes=self._forward_writes or bool(stale)):
                    undo.callback(present.put_back, only)
                    tensors |= {key: self._replaceable[key].stand_in() for key in stale}
                    changes = old.changes(present, tensors) if stale or is_alone else ()
                    for key, place, value in changes:
                        if only is None or key in only:
                            place.write(value)
                    for each in to_mend:
                        each.mend(undo)
                yield
            finally:
                rewinds.close(undo)

    def _present(self, old: OldContents) -> Contents:
        if self._contents is not None and self._contents.holds():
            return self._contents
        survivors = list(old.survivors())
        held = (each for each in survivors if id(each) not in self._bound)
        present = Contents(held, extension=places_held)
        present.add(survivors, LONGEST_BOUND)
        return present

    def _needs_stand_in(self, key: int) -> bool:
        old = self._replaceable[key]
        if old.reference() is None:
            return True
        may_differ_unseen = key in self._used and not old.is_compared
        return old.copy is not None and (may_differ_unseen or old.differs())


def initialised_tensors(objects: Iterable[Any]) -> list[Tensor]:
    """The tensors among these objects that have values."""
    return [each for each in objects if isinstance(each, Tensor) and not is_lazy(each)]


def refuse_lazy(objects: Iterable[Any]) -> None:
    """A lazy layer's first run can be neither repeated nor undone."""
    if any(isinstance(each, Tensor) and is_lazy(each) for each in objects):
        raise RuntimeError("a lazy layer is not initialised yet: run the model once first")


def _bound_to(objects: Iterable[Any]) -> Iterator[Any]:
    """What the methods and partials among these objects bring along."""
    for item in objects:
        if isinstance(item, MethodType):
            yield item.__self__
        elif isinstance(item, partial):
            parts = item.func, *item.args, item.keywords
            yield from (*parts, *_bound_to(parts))


def places_held(item: Any) -> Iterable[Place]:
    """What a layer holds beyond attributes: its class, a generator's state, a weight's cache."""
    if isinstance(item, torch.Generator) and not global_generators.is_default(item):
        return [Place(item.get_state, item.set_state, torch.equal)]
    if isinstance(item, nn.utils.parametrize.ParametrizationList):
        return [Place(lambda: nn.utils.parametrize, lambda _: None)]
    if isinstance(item, nn.Module):  # a parametrization changes its layer's class
        return [Place(partial(type, item), partial(setattr, item, "__class__"))]
    if item is nn.utils.parametrize:  # what `parametrize.cached()` keeps
        return [attribute(item, name) for name in torch_internals.PARAMETRIZE_CACHE]
    return ()
