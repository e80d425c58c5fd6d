"""The `modules` detail: a graph folded by module, opened as far as fits one screen."""

from collections.abc import Hashable, Iterable, Iterator
from difflib import get_close_matches
from itertools import dropwhile, pairwise, takewhile

from msgspec.structs import replace

from pipeviz.trace.bulk import collector_paused
from pipeviz.trace.graph import Graph
from pipeviz.trace.guessed_calls import with_guessed_calls
from pipeviz.trace.run import Layer, Run
from pipeviz.views.drawing.geometry import tagged
from pipeviz.views.drawing.shapes import Box, Ref, Shape
from pipeviz.views.graph.grid import Block
from pipeviz.views.graph.modules.labels import Label
from pipeviz.views.graph.modules.layout import Boxes, Canvas, Frame, Layout
from pipeviz.views.graph.modules.tree import Fold, ModuleTree
from pipeviz.views.graph.subgraph import Subgraph
from pipeviz.views.marks import mark

_SCREEN_WIDTH, _SCREEN_HEIGHT = 860, 680
_FEW_NODES = 24  # a fold with no more shows every one, whatever room that takes
_MAX_TRIES = 12
_LEAST_GROWTH = 70  # of a picture when a part opens: a frame, and one more row


def with_calls(run: Run, nodes: set[int] | None = None) -> Graph:
    """The run's graph with its module calls. A pipeline's are guessed here, for some `nodes`."""
    if run.graph.calls:
        return run.graph

    def types(layer: Layer, outer: str = "") -> Iterator[tuple[str, str]]:
        yield (name := f"{outer}{layer.name}"), layer.type
        for child in layer.children:
            yield from types(child, f"{name}.")

    layers = (layer for stage in run.stages for layer in (*stage.glue, *stage.layers))
    known = dict(pair for layer in layers for pair in types(layer))
    return with_guessed_calls(run.graph, known, nodes)


def layout_of(tree: ModuleTree, fold: Fold) -> Layout:
    """Open the largest parts first, and stop at modules that hold only operators."""
    known: dict[Hashable, Label | Frame] = {}

    def with_open(parts: set[Fold]) -> Layout:
        return Layout(Boxes(tree, parts, known), [fold], [fold.name])

    if _drawn_size(fold) <= _FEW_NODES:
        return with_open({each for each in fold.below() if each.copies[0].kind != "node"})
    closed = _modules_in([fold])
    # One box that holds nearly everything would say nothing.
    opened = {it for it in closed if it.kind == "module" and it.size > 0.8 * fold.size}
    closed = [it for it in closed if it not in opened] + _modules_in(opened)
    layout = with_open(opened)
    for _ in range(_MAX_TRIES):
        if not closed:
            break
        largest = max(closed, key=lambda each: each.size)
        # Modules of one class open together, or the picture would suggest that they differ.
        alike = [part for part in closed if (part.kind, part.type) == (largest.kind, largest.type)]
        closed = [part for part in closed if part not in alike]
        stacked = 1 + sum(tree.feeds(*pair) for pair in pairwise(alike))
        if layout.height + _LEAST_GROWTH * stacked > _SCREEN_HEIGHT:
            continue  # it cannot fit, so a layout would be wasted
        trial = with_open({*opened, *alike})
        if trial.height <= _SCREEN_HEIGHT and trial.width <= _SCREEN_WIDTH:
            opened, layout = {*opened, *alike}, trial
            closed += _modules_in(alike)
    return layout


def _modules_in(folds: Iterable[Fold]) -> list[Fold]:
    """The parts of these folds that are worth opening: those that hold more than operators."""
    return [part for fold in folds for part in fold.copies[0].parts if _holds_modules(part)]


def _holds_modules(fold: Fold) -> bool:
    shown = fold.copies[0]
    return shown.kind == "section" or any(part.parts or part.type for part in shown.parts)


def _drawn_size(fold: Fold) -> int:
    """How many labels and frames it has when all of it is open."""
    return 1 + sum(map(_drawn_size, fold.copies[0].parts))


@collector_paused()
def modules_block(run: Run, subgraph: Subgraph, module: str | None) -> Block:
    """The subgraph, or the first call of one `module` in it."""
    tree = ModuleTree(with_calls(run, set(subgraph.nodes)), subgraph, run.settings.get("model", ""))
    fold = tree.root if module is None else _fold_named(tree, module)
    layout, canvas = layout_of(tree, fold), Canvas(start=0)
    layout.draw(canvas, 0, 0)
    shapes: list[Shape] = []
    marks: list[Shape] = []
    failed = run.graph.failed_node
    # A file has nothing to open or to animate, so only its boxes and edges keep their nodes.
    for shape in canvas.shapes:
        assert shape.ref
        role, edge = shape.ref.role, shape.ref.edge
        if edge or role == "box":
            nodes = tuple(tree.nodes[place] for place in shape.ref.nodes)
            shapes.append(replace(shape, ref=Ref(nodes=nodes, edge=edge, role=role)))
            if isinstance(shape, Box) and failed in nodes:
                marks += tagged(mark("failure", shape.x, shape.y), Ref(nodes=nodes))
        elif role != "progress":
            shapes.append(replace(shape, ref=None))
    return Block(shapes + marks, 0, layout.width + 6, -6, layout.height, canvas.looks)


def _fold_named(tree: ModuleTree, module: str) -> Fold:
    """The module's first call. A list of modules is never called, so its members stand for it."""

    def is_within(fold: Fold) -> bool:
        return all(f"{copy.name}.".startswith(f"{module}.") for copy in fold.copies)

    for outer in tree.root.below():
        from_the_first = dropwhile(lambda part: not is_within(part), outer.parts)
        if members := list(takewhile(is_within, from_the_first)):
            first = members[0]
            if first.kind == "module" and first.name == module:
                return first
            return Fold("module", module, "", members, first.start, sum(m.size for m in members))
    names = list(dict.fromkeys(call.name for call in tree.graph.calls if call.name))
    if not names:
        raise ValueError(
            "this graph knows no modules: pass params=net, or record it with pv.record(model=net)"
        )
    nearest = get_close_matches(str(module), names, cutoff=0)
    raise ValueError(f"no module {module!r} made a node here; some that did: {', '.join(nearest)}")
