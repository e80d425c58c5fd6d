"""Puts another engine's tasks and graph on the grid. We know only the graph's shape.

[0F0] ─▶ Fork ─▶ Copy ─▶ [1F0]        The nodes in brackets were made inside a task. Those
          ┊                           between stay with the task before them, except that a
   x ──▶ Join ─▶ [0F1]                Join belongs to the task that it holds up.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from itertools import count

from pipeviz.trace.graph import Edge, Graph, Node, NodeKind, TensorInfo
from pipeviz.trace.ordering import topological
from pipeviz.trace.run import Run, Stage

Cell = tuple[int, int]  # a stage and a micro-batch

# These pass data on like any operator, so only their names tell what they are.
_BY_NAME: dict[str, NodeKind] = {"CopyBackward": "copy", "WaitBackward": "wait"}


def with_stages(run: Run, ranks: Mapping[Cell, int], described: Mapping[int, Stage]) -> Run:
    """The run with its size and its stages. Nobody declares them, so they follow from `ranks`."""
    by_stage: dict[int, dict[int, int]] = defaultdict(dict)
    for (stage, microbatch), rank in sorted(ranks.items()):
        by_stage[stage][microbatch] = rank
    microbatches = max(microbatch for _, microbatch in ranks) + 1
    # A stage with no task ran in another process, if at all. It gets a lane that has no tasks.
    used = set(ranks.values())
    spare = next(rank for rank in count() if rank not in used)

    def stage_at(number: int) -> Stage:
        own = by_stage.get(number)
        if not own:
            return Stage(spare if number in used else number)
        first, *others = dict.fromkeys(own.values())
        each = tuple(own.get(i, first) for i in range(microbatches)) if others else ()
        return replace(described.get(number, Stage(first)), rank=first, rank_by_microbatch=each)

    stages = tuple(map(stage_at, range(max(by_stage) + 1)))
    return replace(run, stages=stages, microbatches=microbatches)


def placed(graph: Graph, made_in: Mapping[int, tuple[Cell, str | None]]) -> Graph:
    """The graph with each node in its cell, and forks, joins and portals known as such.

    `made_in` has the cell and the layer of each node that was made inside a task.
    """
    shape = _Shape(graph, {index: cell for index, (cell, _) in made_in.items()})
    layers = {index: layer for index, (_, layer) in made_in.items()}
    nodes = tuple(shape.finished(index, layers.get(index)) for index in range(len(graph.nodes)))
    return replace(graph, nodes=nodes)


class _Shape:
    """Each node's neighbours by kind of edge, and the cell that follows from them."""

    def __init__(self, graph: Graph, cells: dict[int, Cell]) -> None:
        self._nodes, self._cells = graph.nodes, cells
        self._inputs: dict[tuple[int, str], list[int]] = defaultdict(list)
        self._users: dict[tuple[int, str], list[int]] = defaultdict(list)
        for source, target, kind in graph.edges:
            self._users[source, kind].append(target)
            if self._nodes[source].kind != "leaf":
                self._inputs[target, kind].append(source)
        self._between_tasks: set[int] = set()
        order = topological(range(len(self._nodes)), [edge[:2] for edge in graph.edges])
        self._place_the_rest([index for index in order if self._nodes[index].kind != "leaf"])

    def _place_the_rest(self, order: list[int]) -> None:
        """Give a cell to the nodes between the tasks. The loss, behind them all, gets none."""
        cells, ahead, between = self._cells, dict(self._cells), set(self._cells)
        for index in reversed(order):
            users = self._users[index, "data"]
            if index not in cells and (cell := _only({ahead.get(user) for user in users})):
                ahead[index] = cell
            has_phony = self._users[index, "phony"] or self._inputs[index, "phony"]
            if has_phony or between.intersection(users):
                between.add(index)
        for index in order:
            if index in cells or index not in between:
                continue
            cell = _only({cells.get(source) for source in self._inputs[index, "data"]})
            if tied := _only({cells.get(source) for source in self._inputs[index, "phony"]}):
                if not self._gives_data(index):
                    cell = tied
                elif cell != tied:
                    cell = ahead.get(index, cell)
            if cell:
                cells[index] = cell
                self._between_tasks.add(index)

    def finished(self, index: int, layer: str | None) -> Node:
        node = self._nodes[index]
        if node.kind == "leaf":
            return self._leaf(index)
        if (cell := self._cells.get(index)) is None:
            return node
        kind = self._kind(index) if node.kind == "op" else node.kind
        if kind == "op" and index in self._between_tasks and self._gives_data(index):
            kind = _BY_NAME.get(node.name, kind)
        tied = self._users[index, "phony"] + self._inputs[index, "phony"]
        orders = kind in ("fork", "join") and any(
            self._cells.get(other, cell)[1] != cell[1] for other in tied
        )
        label = "order" if orders else node.label
        return replace(node, kind=kind, stage=cell[0], microbatch=cell[1], layer=layer, label=label)

    def _leaf(self, index: int) -> Node:
        """A leaf that one task uses is that task's input. One that several use is a weight."""
        node = self._nodes[index]
        users = self._users[index, "data"] or self._users[index, "phony"]
        cells = {cell for user in users if (cell := self._cells.get(user))}
        if node.stage is not None or not cells:
            return node
        stage, microbatch = min(cells)
        if len(cells) == 1:
            return replace(node, stage=stage, microbatch=microbatch)
        return replace(node, stage=stage) if self._gives_data(index) else node

    def _kind(self, index: int) -> NodeKind:
        name = self._nodes[index].name
        if re.search(r"Backward\d+$|::", name):  # one of torch's own operators
            return "op"
        phonies, takes_data = self._inputs[index, "phony"], self._inputs[index, "data"]
        if not self._gives_data(index):
            if "recompute" in name.lower():
                return "recompute"
            return "portal_blue" if takes_data and not phonies else "op"
        if self._users[index, "phony"]:
            return "fork"
        if not phonies:
            return "op"
        own = self._cells[index][1]
        is_own_microbatch = all(self._cells.get(each, (0, None))[1] == own for each in phonies)
        return "portal_orange" if is_own_microbatch and not takes_data else "join"

    def _gives_data(self, index: int) -> bool:
        return any(0 not in output.shape for output in self._nodes[index].outputs)


def _only(cells: set[Cell | None]) -> Cell | None:
    known = cells - {None}
    return known.pop() if len(known) == 1 else None


def with_handoffs(graph: Graph) -> Graph:
    """Join up a graph that the engine cut between its stages, or that lay in several processes.

    A task's leaf stands for the output of the stage before, if that looks the same and has no user.
    """
    edges = [edge for edge in graph.edges if edge.kind != "handoff"]
    used = {edge.source for edge in edges if edge.kind == "data"}
    unused_outputs: dict[tuple[int, int, TensorInfo], list[int]] = defaultdict(list)
    leaves = []
    for index, node in enumerate(graph.nodes):
        if node.stage is None or node.microbatch is None:
            continue
        tensors = [output for output in node.outputs if 0 not in output.shape]
        if node.kind == "leaf":
            leaves += [(index, (node.stage - 1, node.microbatch, tensor)) for tensor in tensors]
        elif index not in used:
            for tensor in tensors:
                unused_outputs[node.stage, node.microbatch, tensor].append(index)
    edges += [
        Edge(unused_outputs[end].pop(), leaf, "handoff")
        for leaf, end in leaves
        if unused_outputs[end]
    ]
    return replace(graph, edges=tuple(edges))
