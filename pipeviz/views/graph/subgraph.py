"""The part of a graph that `stage=` and `microbatch=` ask for, and the tasks in it."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral

from pipeviz.trace.graph import Edge, Node
from pipeviz.trace.run import Run
from pipeviz.views.captions import numbered

Choice = int | Iterable[int] | None
Cell = tuple[int, int]  # a task's stage and micro-batch


@dataclass(frozen=True)
class Subgraph:
    """Chosen stages and micro-batches, with their nodes by index and the edges among those."""

    stages: list[int]
    microbatches: list[int]
    nodes: dict[int, Node]
    edges: list[Edge]
    caption: str  # empty if it is the whole graph


def cell_of(node: Node) -> Cell | None:
    """The task that made a node; None for a parameter, and outside a pipeline."""
    if node.stage is None or node.microbatch is None:
        return None
    return node.stage, node.microbatch


def forward_of(cell: Cell) -> str:
    """The name by which shapes know a task: its forward action, such as "2F5"."""
    return f"{cell[0]}F{cell[1]}"


def subgraph_of(run: Run, stage: Choice, microbatch: Choice) -> Subgraph:
    """The nodes of the chosen tasks with the parameters that they use; all, if none is chosen."""
    nodes, edges = dict(enumerate(run.graph.nodes)), list(run.graph.edges)
    cells = {cell for node in nodes.values() if (cell := cell_of(node))}
    cells |= {(action.stage, action.microbatch) for e in run.events if (action := e.action)}
    stages = chosen("stage", stage, {cell[0] for cell in cells})
    microbatches = chosen("microbatch", microbatch, {cell[1] for cell in cells})
    captions = [numbered("stage", stages)] if stage is not None else []
    captions += [numbered("micro-batch", microbatches)] if microbatch is not None else []
    if captions:
        cells = {(j, i) for j in stages for i in microbatches}
        kept = {index for index, node in nodes.items() if cell_of(node) in cells}
        kept |= {
            source
            for source, target, _ in edges
            if target in kept and nodes[source].kind == "leaf" and not cell_of(nodes[source])
        }
        nodes = {index: node for index, node in nodes.items() if index in kept}
        edges = [edge for edge in edges if edge.source in kept and edge.target in kept]
    return Subgraph(stages, microbatches, nodes, edges, ", ".join(captions))


def chosen(name: str, choice: Choice, present: set[int]) -> list[int]:
    """The numbers that the argument `name` chooses among those `present`, in order."""
    if choice is None:
        return sorted(present)
    if not present:
        raise ValueError(f"this graph was not made by a pipeline, so leave out {name}=")
    numbers: list[int] = []
    for number in choice if isinstance(choice, Iterable) else [choice]:
        if not isinstance(number, Integral) or number not in present:
            raise ValueError(
                f"{name} must be a number from {min(present)} to {max(present)}, or several "
                f"such numbers, not {choice!r}"
            )
        numbers.append(int(number))
    if not numbers:
        raise ValueError(f"{name}={choice!r} chooses nothing; leave it out to see all")
    return sorted(set(numbers))


def clusters(subgraph: Subgraph) -> dict[Cell | None, list[int]]:
    """The nodes of each task. A parameter goes with the task that uses it, if only one does."""
    users = defaultdict(set)
    for source, target, _ in subgraph.edges:
        users[source].add(cell_of(subgraph.nodes[target]))
    found = defaultdict(list)
    for index, node in subgraph.nodes.items():
        parameter = node.kind == "leaf" and node.stage is not None and not cell_of(node)
        only_user = parameter and len(users[index]) == 1
        found[next(iter(users[index])) if only_user else cell_of(node)].append(index)
    return dict(sorted(found.items(), key=lambda item: item[0] or ()))
