"""Folds a graph into a tree of module calls, and finds the blocks that repeat.

The tree lists the nodes in one row, so a fold is a range of places in that row. A weight has a
place in each call that uses it. Two folds with the same `signature` have equal nodes and edges at
equal distances from their start, so one picture serves both.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby, pairwise
from math import ceil
from operator import eq
from typing import Literal, NamedTuple

from pipeviz.trace.graph import EdgeKind, Graph, Node
from pipeviz.views.graph.subgraph import Subgraph, cell_of, forward_of

_MAX_PARTS = 120  # of one fold; more are put into sections
_MAX_PIPELINE_PARTS = 600  # its micro-batches lie side by side, and sections would cut across them
_SECTION = 24
_LONGEST_PERIOD = 1000


@dataclass(eq=False)
class Fold:
    """One node, one call of a module, a section of a call, or a repeat of one of these."""

    kind: Literal["node", "module", "section", "repeat"]
    name: str = ""  # a module's full name; a section has its module's
    type: str = ""
    parts: list["Fold"] = field(default_factory=list)
    start: int = 0
    size: int = 1
    signature: int = -1
    side_by_side: bool = False  # the copies do not feed each other

    @property
    def places(self) -> range:
        return range(self.start, self.start + self.size)

    @property
    def copies(self) -> list["Fold"]:
        """The copies of a repeat. Any other fold is its only copy."""
        return self.parts if self.kind == "repeat" else [self]

    def below(self) -> Iterator["Fold"]:
        """This fold and all that are inside it, outer ones first."""
        waiting = [self]
        while waiting:
            yield (fold := waiting.pop())
            waiting += reversed(fold.parts)


class PartEdge(NamedTuple):
    """An edge between two places, which lie in the parts `start` and `end`; None is outside."""

    start: int | None
    end: int | None
    source: int
    target: int
    kind: EdgeKind


class ModuleTree:
    """`nodes` has the node at each place, and `sources` the edges that end there.

    `model` is the class of the whole model, if that is known. Trees can share their `signatures`.
    """

    def __init__(
        self,
        graph: Graph,
        subgraph: Subgraph,
        model: str = "",
        signatures: dict[Hashable, int] | None = None,
    ) -> None:
        self.graph = graph
        self.nodes: list[int] = []
        self._signatures = {} if signatures is None else signatures
        has_phonies = any(edge.kind == "phony" for edge in subgraph.edges)
        self._max_parts = _MAX_PIPELINE_PARTS if has_phonies else _MAX_PARTS
        self._edges_into = defaultdict(list)
        for source, target, kind in dict.fromkeys(subgraph.edges):
            self._edges_into[target].append((source, kind))
        self._fold_of: dict[int, Fold] = {}  # each operator's fold
        self._leaf_copies: dict[tuple[int, int], Fold] = {}  # by leaf and user
        self._node_of: dict[Fold, int] = {}
        self.edges_around_parts = cache(self._edges_around_parts)

        root = self._by_call(subgraph)
        models = [
            part for part in root.parts if part.parts and not part.name and part.type == model
        ]
        if len(models) == 1:  # a frame around nearly everything would only take room
            at = root.parts.index(models[0])
            root.parts[at : at + 1] = models[0].parts
        self._place(root)
        self.sources: list[list[tuple[int, EdgeKind]]] = [[] for _ in self.nodes]
        self.targets: list[list[int]] = [[] for _ in self.nodes]
        for target, fold in self._fold_of.items():
            for source, kind in self._edges_into[target]:
                start = (self._fold_of.get(source) or self._leaf_copies[source, target]).start
                self.sources[fold.start].append((start, kind))
                self.targets[start].append(fold.start)
        self.root = self._folded(root, is_root=True)

    def node_at(self, place: int) -> Node:
        return self.graph.nodes[self.nodes[place]]

    def feeds(self, earlier: Fold, later: Fold) -> bool:
        """Whether an edge leads from one fold into the other."""
        return any(to in later.places for at in reversed(earlier.places) for to in self.targets[at])

    def _edges_around_parts(self, fold: Fold) -> list[PartEdge]:
        """The edges that enter or leave a part of the fold."""
        part_at = {at: number for number, part in enumerate(fold.parts) for at in part.places}
        edges = []
        for at, part in part_at.items():
            for source, kind in self.sources[at]:
                if (start := part_at.get(source)) != part:
                    edges.append(PartEdge(start, part, source, at, kind))
            for target in self.targets[at]:
                if target not in part_at:
                    kind = next(kind for source, kind in self.sources[target] if source == at)
                    edges.append(PartEdge(part, None, at, target, kind))
        return edges

    def _by_call(self, subgraph: Subgraph) -> Fold:
        graph, root = self.graph, Fold("module")
        cells = {cell for node in subgraph.nodes.values() if (cell := cell_of(node))}
        scopes: dict[Hashable, Fold] = {}
        order: dict[Fold, int] = {}

        def scope(call: int | None, outer: Fold) -> Fold:
            chain = []
            while call is not None and call not in scopes:
                chain.append(call)
                call = graph.calls[call].parent
            fold = outer if call is None else scopes[call]
            for each in reversed(chain):
                name, type_name, _, again = graph.calls[each]
                scopes[each] = Fold("module", name, f"{type_name} (again)" if again else type_name)
                fold.parts.append(fold := scopes[each])
            return fold

        def add_node(index: int, owner: Fold) -> Fold:
            owner.parts.append(fold := Fold("node"))
            self._node_of[fold], order[fold] = index, len(order)
            return fold

        # A named leaf is drawn in each call that uses it, and a phony one beside each user.
        copies: dict[Hashable, Fold] = {}
        for index in (index for index in graph.forward_order if index in subgraph.nodes):
            node, outer = graph.nodes[index], root
            if (cell := cell_of(node)) and len(cells) > 1:
                if cell not in scopes:
                    scopes[cell] = Fold("module", "", f"task {forward_of(cell)}")
                    root.parts.append(scopes[cell])
                outer = scopes[cell]
            sources = [(at, graph.nodes[at], kind) for at, kind in self._edges_into[index]]
            for source, leaf, kind in sources:
                is_input = leaf.kind == "leaf" and not leaf.label and kind == "data"
                if is_input and source not in self._fold_of:
                    self._fold_of[source] = add_node(source, outer)
            owner = scope(node.call, outer)
            for source, leaf, kind in sources:
                if leaf.kind == "leaf" and source not in self._fold_of:
                    key = source, owner, kind == "phony" and index
                    copies[key] = copies.get(key) or add_node(source, owner)
                    self._leaf_copies[source, index] = copies[key]
            self._fold_of[index] = add_node(index, owner)
        for index in subgraph.nodes.keys() - set(self._node_of.values()):
            self._fold_of[index] = add_node(index, root)
        # Each thread numbers its nodes from 0, so calls are ordered by their last node.
        for fold in reversed(list(root.below())):
            if fold.parts:
                fold.parts.sort(key=order.__getitem__)
                order[fold] = order[fold.parts[-1]]
        return root

    def _place(self, fold: Fold) -> None:
        fold.start = len(self.nodes)
        if fold.kind == "node":
            self.nodes.append(self._node_of[fold])
        for part in fold.parts:
            self._place(part)
        fold.size = len(self.nodes) - fold.start

    def _folded(self, fold: Fold, is_root: bool = False) -> Fold:
        """The fold with its repeats found. A module with a add_node part is just that part."""
        if fold.kind == "node":
            return self._signed(fold)
        parts = [self._folded(part) for part in fold.parts]
        fold.parts = self._grouped(parts, fold.name)
        if len(fold.parts) == 1 and not (is_root and fold.parts[0].kind != "module"):
            (part,) = fold.parts
            if part.kind == "node" and not part.type:
                part.name, part.type = fold.name, fold.type
            if not fold.type.startswith("task ") and (fold.name or not is_root):
                return part
        return self._signed(fold)

    def _grouped(self, parts: list[Fold], name: str) -> list[Fold]:
        grouped, done = [], 0
        for start, period, count in _periods([part.signature for part in parts]):
            grouped += parts[done:start]
            done = start + period * count
            chunks = [parts[at : at + period] for at in range(start, done, period)]
            copies = [chunk[0] if period == 1 else self._section(chunk, name) for chunk in chunks]
            for _, alike in groupby(copies, lambda copy: copy.signature):
                grouped += self._repeat(list(alike), period > 1)
        grouped += parts[done:]
        if len(grouped) <= self._max_parts:
            return grouped
        length = max(_SECTION, ceil(len(grouped) / _SECTION))
        return [self._section(grouped[at:][:length], name) for at in range(0, len(grouped), length)]

    def _section(self, parts: list[Fold], name: str) -> Fold:
        size = sum(part.size for part in parts)
        section = Fold("section", name, "", self._grouped(parts, name), parts[0].start, size)
        return self._signed(section)

    def _repeat(self, copies: list[Fold], are_sections: bool) -> list[Fold]:
        """One fold for all the copies, if that makes the picture simpler."""
        first, count = copies[0], len(copies)
        is_chain = all(self.feeds(*pair) for pair in pairwise(copies))
        if is_chain and first.kind == "module":
            is_worth_it = count >= 2
        else:
            is_worth_it = count >= (3 if is_chain else 4) and first.size * count >= 8
        if not is_worth_it:
            return [part for copy in copies for part in (copy.parts if are_sections else [copy])]
        size = first.size * count
        repeat = Fold("repeat", first.name, first.type, copies, first.start, size)
        repeat.side_by_side = not is_chain
        return [self._signed(repeat)]

    def _signed(self, fold: Fold) -> Fold:
        places, outside = fold.places, dict[int, int]()
        edges, exits = [], []
        for offset, at in enumerate(places):
            for source, kind in self.sources[at]:
                if source in places:
                    edges.append((offset, source - fold.start, kind))
                else:  # sources outside count -1, -2 and so on, in the order of their first use
                    edges.append((offset, -outside.setdefault(source, len(outside) + 1), kind))
            targets = self.targets[at]
            if not targets or min(targets) < places.start or max(targets) >= places.stop:
                exits.append(offset)
        inside: Hashable = tuple((part.signature, part.type) for part in fold.parts)
        if fold.kind == "node":
            node, storages = self.node_at(fold.start), self.graph.storages
            saved = tuple(
                (*each[:3], each.storage is not None and storages[each.storage].bytes)
                for each in node.saved
            )
            inside = node.name, node.kind, node.kind != "leaf" and node.label, node.outputs, saved
        key = fold.kind, fold.type, inside, tuple(edges), tuple(exits)
        fold.signature = self._signatures.setdefault(key, len(self._signatures))
        return fold


def _periods(signatures: Sequence[int]) -> list[tuple[int, int, int]]:
    """The start, period and count of the longest repetitions that do not overlap, by start."""
    latest: dict[int, int] = {}
    distances = set()
    for at, signature in enumerate(signatures):
        distances.add(at - latest.get(signature, at))
        latest[signature] = at
    if len(latest) == len(signatures):  # all differ, as in most modules
        return []
    found = []
    for period in (distance for distance in distances if 0 < distance <= _LONGEST_PERIOD):
        start = 0
        for same, run in groupby(map(eq, signatures, signatures[period:])):
            length = len(list(run))
            if same and length >= period:
                found.append((start, period, length // period + 1))
            start += length
    chosen, taken = [], set[int]()
    for start, period, count in sorted(found, key=lambda it: (it[1] * (1 - it[2]), it[1], it[0])):
        if taken.isdisjoint(places := range(start, start + period * count)):
            taken.update(places)
            chosen.append((start, period, count))
    return sorted(chosen)
