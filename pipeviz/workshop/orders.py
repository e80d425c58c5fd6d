"""Autograd may run a graph in any order that respects its edges. This counts those orders."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TypeVar

from pipeviz.schedules.actions import Action
from pipeviz.trace.trace import Trace

Node = TypeVar("Node")
# For each backward task, all those that the graph makes it wait for.
Waits = dict[Action, frozenset[Action]]


def count_backward_orders(trace: Trace) -> int:
    """In how many orders autograd may run the backward tasks of a small recorded `pipe(x)`."""
    tasks = {
        index: node.backward_task
        for index, node in enumerate(trace.graph.nodes)
        if node.kind == "op" and node.backward_task
    }
    edges = [(edge.source, edge.target) for edge in trace.graph.edges if edge.kind != "portal"]
    return count_orders(backward_waits(edges, tasks))


def backward_waits(edges: Iterable[tuple[Node, Node]], tasks: Mapping[Node, Action]) -> Waits:
    """Edges point the way of the forward pass, so a task waits for all that its nodes lead to."""
    onward = defaultdict(list)
    for source, target in edges:
        onward[source].append(target)
    waits = {}
    for task in set(tasks.values()):
        reached, stack = set(), [node for node in tasks if tasks[node] == task]
        while stack:
            if (node := stack.pop()) not in reached:
                reached.add(node)
                stack += onward[node]
        waits[task] = frozenset(tasks[node] for node in reached if node in tasks) - {task}
    return waits


def count_orders(waits: Waits) -> int:
    """In how many orders the tasks can run, each after those that it waits for."""

    @functools.cache
    def ways_on_from(done: frozenset[Action]) -> int:
        ready = [task for task in waits if task not in done and waits[task] <= done]
        return sum(ways_on_from(done | {task}) for task in ready) if ready else 1

    return ways_on_from(frozenset())
