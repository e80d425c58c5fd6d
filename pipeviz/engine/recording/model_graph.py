"""The graph of a plain model, with its leaves' names and the memory that its nodes keep."""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from pipeviz.engine import torch_internals
from pipeviz.engine.recording.capture import GraphCapture
from pipeviz.engine.recording.visits import VisitLog
from pipeviz.trace.graph import Graph, Saved, Storage
from pipeviz.trace.guessed_calls import with_guessed_calls

Named = nn.Module | Mapping[str, Tensor]


class Names:
    """What a module, or a mapping of names to tensors, calls its modules and tensors."""

    def __init__(self, named: Named, argument: str) -> None:
        is_mapping = isinstance(named, Mapping) and all(
            isinstance(name, str) and isinstance(tensor, Tensor) for name, tensor in named.items()
        )
        if not is_mapping and not isinstance(named, nn.Module):
            raise TypeError(
                f"{argument}= takes an nn.Module, or a dict from names to tensors such as "
                f"dict(net.named_parameters()), but it was given this {type(named).__name__}"
            )
        self._named = named
        modules = named.named_modules() if isinstance(named, nn.Module) else ()
        self.modules = {id(module): (name, module) for name, module in modules}

    def tensors(self) -> list[tuple[str, Tensor]]:
        """Read anew each time: a lazy module gets its weights in its first forward."""
        if isinstance(self._named, nn.Module):
            return [*self._named.named_parameters(), *self._named.named_buffers()]
        return list(self._named.items())

    def types(self) -> dict[str, str]:
        """The class of each module, by its name."""
        return {name: type(module).__name__ for name, module in self.modules.values()}


class ModelGraph:
    """A capture that also notes which storage each saved tensor lies in."""

    def __init__(self, names: Names, visits: VisitLog | None = None) -> None:
        self._names, self._types = names, names.types()
        self._labels: dict[int, tuple[str, int | None]] = {}
        self.capture = GraphCapture(self._labels, whole=True, visits=visits)
        # Storages are told apart by their weak references: each has one, and it outlives them.
        self._numbers: dict[int, int] = {}
        self._references: list[weakref.ref[Any]] = []
        self._storages: list[Storage] = []
        self._saved: dict[int, list[int | None]] = {}  # by node

    def add(self, roots: Iterable[torch_internals.Node | None]) -> list[torch_internals.Node]:
        """Capture what leads to `roots`, and return the nodes that are new."""
        roots = [root for root in roots if root is not None and self.capture.index(root) is None]
        if not roots:
            return []
        with torch_internals.unseen():
            for name, tensor in self._names.tensors():
                if id(tensor) not in self._labels and not nn.parameter.is_lazy(tensor):
                    self._labels[id(tensor)] = name, None
                    self._storage_of(tensor, owner=name)
            first, found = len(self.capture), self.capture.add(roots)
            for index, node in enumerate(found.nodes, first):
                if saved := torch_internals.saved_by(node):
                    self._saved[index] = [
                        self._storage_of(value)
                        for _, value in saved
                        if isinstance(value, Tensor) and not value.is_nested
                    ]
        return found.nodes

    def graph(self, *, guess_calls: bool, makers: Sequence[int | None] = ()) -> Graph:
        """Everything so far, as plain data. `makers` has the call that made each node, if known."""
        graph, nodes = self.capture.graph(), []
        for index, node in enumerate(graph.nodes):
            if node.kind != "leaf":
                storages = iter(self._saved.get(index, ()))
                saved = tuple(
                    Saved(name, tensor, dropped, None if dropped else next(storages, None))
                    for name, tensor, dropped, _ in node.saved
                )
                node = replace(node, saved=saved, call=makers[index] if makers else None)
            nodes.append(node)
        graph = replace(graph, nodes=tuple(nodes), storages=tuple(self._storages))
        return with_guessed_calls(graph, self._types) if guess_calls else graph

    def _storage_of(self, tensor: Tensor, owner: str | None = None) -> int | None:
        try:
            storage = tensor.untyped_storage()
        except (RuntimeError, NotImplementedError):  # sparse, or a wrapper with none of its own
            return None
        reference = weakref.ref(storage)
        if id(reference) not in self._numbers:
            self._numbers[id(reference)] = len(self._storages)
            self._references.append(reference)
            self._storages.append(Storage(storage.nbytes(), owner))
        return self._numbers[id(reference)]
