"""Lesson 04: the learner's graph must allow GPipe's backward orders, all of them and no other."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import pipeviz as pv
from pipeviz.engine.graph.walk import walk
from pipeviz.schedules.actions import Action
from pipeviz.views.drawing.picture import Picture
from pipeviz.workshop.checks.running import expect_close, with_commas
from pipeviz.workshop.checks.verdict import Mistake, StillOpen, Verdict, exercise, returned
from pipeviz.workshop.orders import Waits, backward_waits, count_orders

Forward = Callable[[list[Callable[[Tensor], Tensor]], list[Tensor]], Any]


@exercise(
    "Just before micro-batch i enters a stage, `xs[i - 1]` is what the same stage made of the "
    "micro-batch before, if there is one. Which of the two must wait in backward? Fork that one. "
    "Both calls return a new tensor: put it in the old one's place in `xs`."
)
def backward_order(forward: Forward) -> Verdict:
    """The graph of `forward(stages, microbatches)` must order each stage from last to first."""
    for stages, microbatches in [(3, 4), (2, 2), (4, 3)]:
        waits = _waits_in_graph(forward, stages, microbatches)
        size = f"On {stages} stages with {microbatches} micro-batches"
        for task in sorted(waits):
            later = task._replace(microbatch=task.microbatch + 1)
            if later in waits and later not in waits[task]:
                order = _order_with_earliest(task, waits)
                raise Mistake(
                    f"{_why_unordered(waits)} {size}, your graph allows {count_orders(waits):,} "
                    f"orders. In this one {task} runs before {later}: {with_commas(order)}.",
                    _timeline(order, stages, microbatches),
                )
        for task in sorted(waits):
            for other in sorted(waits[task]):
                if other.stage < task.stage or other.microbatch < task.microbatch:
                    why = (
                        f"{size}, you make {task} wait for {other}. GPipe lets those two run side "
                        "by side, so that edge only makes a stage idle."
                    )
                    if (other.microbatch, task.microbatch) == (0, microbatches - 1):
                        why += " Micro-batch 0 has none before it, and `xs[-1]` is the last."
                    raise Mistake(why)
    orders = count_orders(_waits_in_graph(forward, 3, 4))
    return Verdict(
        "right",
        f"On 3 stages with 4 micro-batches your graph allows {orders} orders, like the engine's. "
        "In each, every stage goes from its last micro-batch to its first.",
    )


def _why_unordered(waits: Waits) -> str:
    steps = {other.microbatch - task.microbatch for task in waits for other in waits[task]} - {0}
    if not steps:
        return (
            "No edge leads from one micro-batch to another. `pv.join` changes nothing in place: "
            "the stage must get the tensor that it returns."
        )
    if max(steps) < 0:
        return "Fork and join are the wrong way round: what is joined runs first in backward."
    return "Some micro-batches are linked, but not each with the one before it on every stage."


def _waits_in_graph(forward: Forward, stages: int, microbatches: int) -> Waits:
    weights = [torch.randn(2, requires_grad=True) for _ in range(stages)]
    # Micro-batch i has i + 1 rows, so a stage can tell which one it is given.
    inputs = [torch.randn(i + 1, 2, requires_grad=True) for i in range(microbatches)]
    tasks: dict[Any, Action] = {}

    def run_stage(stage: int, x: Tensor) -> Tensor:
        output = x * weights[stage]
        tasks[output.grad_fn] = Action(stage, "B", len(x) - 1)
        return output

    calls: list[Any] = [partial(run_stage, stage) for stage in range(stages)]
    with pv.record() as trace:
        output = torch.cat(list(returned(forward(calls, list(inputs)))))
    if not any(event.kind in ("fork", "join") for event in trace.events):
        raise StillOpen("There is no fork or join yet. Add them, and run the cell again.")
    expect_close("The output", output, torch.cat(inputs) * torch.stack(weights).prod(0))
    nodes = walk([output.grad_fn])
    if lost := [task for node, task in tasks.items() if node not in nodes]:
        raise Mistake(f"No gradient can reach {lost[0]}: it is cut off from the outputs.")
    edges = [(source, node) for node in nodes for source, _ in node.next_functions]
    return backward_waits(edges, tasks)


def _order_with_earliest(task: Action, waits: Waits) -> list[Action]:
    """A legal order with `task` as early as it can be."""
    first = waits[task] | {task}
    return sorted(waits, key=lambda each: (each not in first, len(waits[each]), each))


def _timeline(order: list[Action], stages: int, microbatches: int) -> Picture:
    rows = [
        [Action(stage, "F", i) for i in range(microbatches)]
        + [task for task in order if task.stage == stage]
        for stage in range(stages)
    ]
    return pv.plot_timeline(pv.simulate(pv.Schedule(rows, name="An order that your graph allows")))
