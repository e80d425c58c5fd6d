"""Gathers what the graph and the events say about each forward task, for the grid's blocks."""

from dataclasses import dataclass, field

from pipeviz.schedules.actions import is_checkpointed
from pipeviz.trace.graph import Edge, Node
from pipeviz.trace.run import Run
from pipeviz.views.graph.subgraph import Cell, Subgraph, cell_of, forward_of
from pipeviz.views.marks import PORTALS, marks_by_task


@dataclass
class TaskGraph:
    """One task's nodes and inner edges. It has a `clock` where its column does not tell it."""

    cell: Cell
    nodes: dict[int, Node] = field(default_factory=dict)
    edges: list[Edge] = field(default_factory=list)
    checkpointed: bool = False
    failed: bool = False
    badges: list[str] = field(default_factory=list)
    clock: int | None = None

    @property
    def name(self) -> str:
        """The forward action, such as "2F5"."""
        return forward_of(self.cell)

    @property
    def look(self) -> str:
        """Which look the task's layers have."""
        return "absent" if not self.nodes else "checkpointed" if self.checkpointed else "op"

    @property
    def tip(self) -> str:
        """A line for the pointer."""
        return f"stage {self.cell[0]}, micro-batch {self.cell[1]}: {len(self.nodes)} nodes"


def task_graphs(run: Run, subgraph: Subgraph) -> list[TaskGraph]:
    """Every task in the subgraph that ran or has a node, by stage and then by micro-batch."""
    tasks: dict[Cell, TaskGraph] = {}

    def task_at(cell: Cell) -> TaskGraph:
        return tasks.get(cell) or tasks.setdefault(cell, TaskGraph(cell))

    for index, node in subgraph.nodes.items():
        if cell := cell_of(node):
            task_at(cell).nodes[index] = node
            tasks[cell].checkpointed |= node.kind == "recompute"
    for edge in dict.fromkeys(subgraph.edges):
        cell = cell_of(subgraph.nodes[edge.source])
        if cell and edge.target in tasks[cell].nodes:
            tasks[cell].edges.append(edge)

    stages, microbatches = set(subgraph.stages), set(subgraph.microbatches)
    for event in run.events:
        action = event.action
        if action and action.stage in stages and action.microbatch in microbatches:
            task = task_at((action.stage, action.microbatch))
            task.checkpointed |= bool(event.details.get("checkpointed"))
            task.checkpointed |= action.rule.phase == "recompute"
            if "early" in event.details and "early" not in task.badges:
                task.badges.append("early")
            if action.kind == "F" and (run.has_handoffs or run.is_marked):
                task.clock = event.clock

    for (stage, microbatch, _), names in marks_by_task(run).items():
        if stage is not None and microbatch is not None and (stage, microbatch) in tasks:
            badges = tasks[stage, microbatch].badges
            badges += [name for name in names if name not in (*PORTALS, *badges)]
    failed = run.failure and run.failure.action
    if failed and (failed.stage, failed.microbatch) in tasks:
        task = tasks[failed.stage, failed.microbatch]
        mode = str(run.settings.get("checkpoint"))  # it may have failed before its checkpoint node
        task.failed = True
        task.checkpointed = is_checkpointed(mode, failed.microbatch, run.microbatches)
    # `step` makes a task's leaves ahead of time, so a task that never ran may have some.
    ran = {(event.stage, event.microbatch) for event in run.events}
    return [tasks[cell] for cell in sorted(tasks) if cell in ran or not run.has_handoffs]
