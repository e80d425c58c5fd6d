"""The explorer's "ops" view: a page for each fold that a reader can open, drawn ahead of time.

Folds that look alike share a page, and so do tasks. A page's shapes name places in its fold; a
root lists the node that is at each place for one task.
"""

from collections import defaultdict, deque
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from pipeviz.trace.graph import Graph
from pipeviz.trace.run import Run
from pipeviz.trace.trace import Trace
from pipeviz.views.drawing.shapes import Drawing
from pipeviz.views.drawing.svg import to_svg
from pipeviz.views.drawing.theme import CSS_VARIABLES
from pipeviz.views.graph.modules import layout_of, with_calls
from pipeviz.views.graph.modules.labels import relative
from pipeviz.views.graph.modules.layout import Canvas
from pipeviz.views.graph.modules.tree import Fold, ModuleTree
from pipeviz.views.graph.subgraph import Cell, cell_of, forward_of, subgraph_of

_MAX_GROUPS = 48  # of equal tasks
_MAX_PAGES = 400
_MARGIN = 12


def folded_graphs(trace: Trace) -> dict[str, Any] | None:
    """Each task's graph, by its forward action; in a run without tasks, the whole graph as ""."""
    run = trace.run
    if not run.graph.nodes:
        return None
    pages, roots = _Pages(), dict[str, tuple[int | None, list[int]]]()
    if not trace.tasks():
        model = run.settings.get("model", "")
        tree = ModuleTree(with_calls(run), subgraph_of(run, None, None), model, pages.signatures)
        roots[""] = pages.number(tree, tree.root), tree.nodes
    else:
        groups = _tasks_alike(run)
        graph = with_calls(run, {node for group in groups[:_MAX_GROUPS] for node in group[0][1]})
        roots = {forward_of(cell): (None, []) for group in groups for cell, _ in group}
        for group in groups[:_MAX_GROUPS]:
            roots |= _shared_root(run, graph, group, pages)
    return {"pages": pages.drawn(), "roots": roots}


def _shared_root(
    run: Run, graph: Graph, group: list[tuple[Cell, list[int]]], pages: "_Pages"
) -> dict[str, tuple[int | None, list[int]]]:
    """The first task is folded. The others put their own nodes in its nodes' places."""
    tree = ModuleTree(graph, subgraph_of(run, *group[0][0]), signatures=pages.signatures)
    page, place = pages.number(tree, tree.root), {node: at for at, node in enumerate(group[0][1])}
    return {forward_of(cell): (page, [own[place[n]] for n in tree.nodes]) for cell, own in group}


class _Pages:
    """Outer folds are drawn first, so that a graph past the limit loses only its inner ones."""

    def __init__(self) -> None:
        self.signatures: dict[Hashable, int] = {}
        self._contents: dict[Fold, int] = {}
        self._known: dict[Hashable, int] = {}
        self._numbers: dict[int, int] = {}
        self._waiting: deque[tuple[ModuleTree, Fold]] = deque()

    def number(self, tree: ModuleTree, fold: Fold) -> int | None:
        content = self._content(tree, fold)
        if content not in self._numbers and len(self._numbers) < _MAX_PAGES:
            self._numbers[content] = len(self._numbers)
            self._waiting.append((tree, fold))
        return self._numbers.get(content)

    def drawn(self) -> list[dict[str, Any]]:
        pages = []
        while self._waiting:
            pages.append(self._page(*self._waiting.popleft()))
        return pages

    def _page(self, tree: ModuleTree, fold: Fold) -> dict[str, Any]:
        layout, canvas = layout_of(tree, fold), Canvas(fold.start)
        layout.draw(canvas, _MARGIN, _MARGIN)
        size = layout.width + 2 * _MARGIN, layout.height + 2 * _MARGIN

        def submodule(inner: Fold) -> dict[str, Any]:
            start = inner.start - fold.start
            name = inner.kind == "module" and (relative(inner.name, fold.name) or inner.type)
            name = name or f"nodes {start + 1}–{start + inner.size}"
            page = self.number(tree, inner)
            return {"name": name, "page": page, "offset": start, "size": inner.size}

        return {
            "svg": to_svg(Drawing(*size, tuple(canvas.shapes), "Autograd graph"), CSS_VARIABLES),
            "opens": [list(map(submodule, copies)) for copies in canvas.opens],
        }

    def _content(self, tree: ModuleTree, fold: Fold) -> int:
        """A number that folds share if they have the same signature, and the same names inside."""
        if fold not in self._contents:
            key = fold.signature, tuple(self._part(tree, part, fold.name) for part in fold.parts)
            self._contents[fold] = self._known.setdefault(key, len(self._known))
        return self._contents[fold]

    def _part(self, tree: ModuleTree, part: Fold, outer: str) -> Hashable:
        label = tree.node_at(part.start).label if part.kind == "node" else None
        return relative(part.name, outer), relative(label or "", outer), self._content(tree, part)


def _tasks_alike(run: Run) -> list[list[tuple[Cell, list[int]]]]:
    """Each task's nodes with its parameters, in groups that differ only in their micro-batch."""
    nodes = run.graph.nodes
    cells = [cell_of(node) for node in nodes]
    places: dict[Cell, dict[int, int]] = defaultdict(dict)
    for index, cell in enumerate(cells):
        if cell:
            places[cell][index] = len(places[cell])
    edges = defaultdict(list)
    for source, target, kind in run.graph.edges:
        cell = cells[target]
        if cell and (cells[source] == cell or (not cells[source] and nodes[source].kind == "leaf")):
            place = places[cell].setdefault(source, len(places[cell]))
            edges[cell].append((place, places[cell][target], kind))
    groups = defaultdict(list)
    for cell, members in places.items():
        boxes = tuple(replace(nodes[at], microbatch=None, number=None) for at in members)
        groups[boxes, frozenset(edges[cell])].append((cell, list(members)))
    return list(groups.values())
