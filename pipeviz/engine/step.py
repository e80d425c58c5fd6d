"""`pipe.step`: forward and backward in the order of a schedule, one worker per rank.

Autograd runs one graph on one thread, in an order of its own. So the graph is cut between the
tasks, and each task runs its own piece of backward when the schedule says so:

    stage j     ... ──▶ output's place in the graph ╮  Link  ╭ leaf ──▶ Copy ──▶ ...     stage j+1

There is no Fork, Join or Recompute node here: the schedule itself gives the order.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from pipeviz.engine import stream as streams
from pipeviz.engine.fidelity.gradients.accumulation import Totals, skipping_hooks
from pipeviz.engine.fidelity.loss.model_in_loss import ModelInLoss
from pipeviz.engine.fidelity.loss.split_loss import SplitLoss
from pipeviz.engine.fidelity.rows.rehearsal import rehearse_within_step
from pipeviz.engine.graph.backward import Backward, Seeded
from pipeviz.engine.graph.links import Link, arrived, refuse_shortcuts
from pipeviz.engine.graph.recomputation import Recomputation
from pipeviz.engine.microbatch import MicroBatch
from pipeviz.engine.runtime.call import Call
from pipeviz.engine.runtime.observer import Report
from pipeviz.engine.runtime.progress import Progress
from pipeviz.engine.runtime.scope import backward_scope
from pipeviz.engine.runtime.task_id import TaskId
from pipeviz.engine.task import ForwardTask, Portals
from pipeviz.schedules.actions import Action, prerequisites
from pipeviz.schedules.schedule import Schedule


def run_step(
    call: Call, schedule: Schedule, microbatches: list[MicroBatch], loss: SplitLoss
) -> Tensor:
    """Let each rank work through its row, waiting only for what an action needs."""
    actions, progress = {action for row in schedule.rows for action in row}, Progress()

    def work_through(row: Sequence[Action]) -> None:
        with progress.stopping_all_on_error():
            for action in row:
                if action.rule.takes_gradient and not progress.is_stopping:
                    step.recompute(action)  # while the gradient is still on its way
                if not progress.wait_for(prerequisites(action, actions)):
                    return
                step.run(action)
                progress.finish(action)

    jobs = [partial(call.context.run, partial(work_through, row)) for row in call.rows(schedule)]
    totals = Totals(schedule.stages)
    step = _Step(call, microbatches, loss, totals)
    with call.workers("rank") as workers, progress.stopping_all_on_error():
        workers.run(dict(enumerate(jobs)))
    totals.deliver(arrived(step.from_caller), call.partition.stages.parameters())
    return torch.stack([step.losses[index] for index in range(len(microbatches))]).sum()


@dataclass
class InFlight:
    """What a stage holds for a micro-batch between its F and its B or W."""

    task_id: TaskId = field(init=False)
    incoming: list[Link] = field(default_factory=list)
    outgoing: list[Link] = field(default_factory=list)
    seeds: Seeded = field(default_factory=list)  # roots that need not wait: the loss, blue portals
    recomputation: Recomputation[MicroBatch] | None = None
    backward: Backward | None = None  # half done, between I and W


class _Step:
    """Carries out the actions. The schedule's dependencies keep two threads off the same data."""

    def __init__(
        self, call: Call, microbatches: list[MicroBatch], loss: SplitLoss, totals: Totals
    ) -> None:
        self.call, self.loss, self.totals, self.microbatches = call, loss, totals, microbatches
        self.last_stage = len(call.partition) - 1
        self.portals: list[Portals] = [{} for _ in microbatches]
        self.in_flight: dict[tuple[int, int], InFlight] = defaultdict(InFlight)
        self.losses: dict[int, Tensor] = {}
        self.rehearse = partial(rehearse_within_step, call, list(microbatches))
        self.model_in_loss = ModelInLoss(loss.modules(), list(call.partition.stages), call.guards)
        # The input and the target may have graphs of their own, which are run once, at the end.
        self.from_caller: list[Link] = []
        for i, target in enumerate(loss.targets):
            microbatches[i] = self._cut(microbatches[i], 0, i, self.from_caller)
            loss.targets[i] = self._cut(target, self.last_stage, i, self.from_caller)
        for link in self.from_caller:
            link.is_between_stages = False

    def run(self, action: Action) -> None:
        with self.call.on_streams(action):
            (self._forward if action.kind == "F" else self._backward)(action)

    def recompute(self, action: Action) -> None:
        j, _, i = action
        if recomputation := self.in_flight[j, i].recomputation:
            with streams.use_stream(self.call.compute_streams[j]):
                recomputation.recompute(for_good=True)

    def _forward(self, action: Action) -> None:
        j, _, i = action
        held, portals = self.in_flight[j, i], self.portals[i]
        task = ForwardTask(self.call, j, i, self.microbatches[i])
        self.microbatches[i] = task.data.emptied()

        with task.as_current():
            task.copy_inputs(portals)
            task.wait_for_inputs()
            for link in held.incoming:
                link.drop_data()  # Copy has it now
            task.compute(partial(self._loss, i) if j == self.last_stage else None)
            task.wait_for_outputs()
            outputs = task.send(portals)

        held.task_id, held.recomputation = task.id, task.recomputation
        if j == self.last_stage:
            (loss,) = outputs.tensors
            self.losses[i] = loss.detach()
            held.seeds.append((get_gradient_edge(loss), torch.ones_like(loss)))
        else:
            with streams.use_stream(self.call.copy_stream(j, i)):  # where the gradient will arrive
                self.microbatches[i] = self._cut(outputs, j + 1, i, held.outgoing)
            self._cut_portals(j, i)

    def _loss(self, i: int, output: Any) -> Tensor:
        with self.model_in_loss.guarding():
            return self.loss.share(i, output, self.rehearse)

    def _backward(self, action: Action) -> None:
        j, kind, i = action
        held = self.in_flight[j, i]
        with backward_scope(self.call, held.task_id, kind) as report:
            backward = held.backward or self._begin_backward(held, report)
            with skipping_hooks(backward.weights):
                if kind == "B":
                    of_inputs, of_weights = backward.full()
                elif kind == "I":
                    of_inputs, of_weights, held.backward = backward.of_inputs(), (), backward
                    report.put_off(backward.kept())
                else:
                    of_inputs, of_weights = (), backward.of_weights()
            report.note(unsplit=backward.is_unsplit)
            report.gave(of_weights if kind == "W" else of_inputs)

            for link, gradient in zip(held.incoming, of_inputs, strict=False):
                link.gradient = gradient
            held.incoming, held.outgoing = [], []
            if kind != "I":
                self.totals.add(j, backward.weights, of_weights)
                del self.in_flight[j, i]  # and with it the graph and its activations

    def _begin_backward(self, held: InFlight, report: Report) -> Backward:
        """The task's piece of the graph, from the gradients that have arrived to its inputs."""
        j, i = held.task_id.stage, held.task_id.microbatch
        outputs = arrived(held.outgoing) + held.seeds
        inputs = [link.receiver for link in held.incoming]
        own = self.call.partition.stages[j].parameters()
        of_loss = self.loss.weights() if j == self.last_stage else ()
        backward = Backward(outputs, inputs, chain(own, of_loss))
        refuse_shortcuts(backward.nodes, held.task_id)
        self.loss.check_graph(backward.nodes, j, i)
        report.took(seed for _, seed in outputs)
        return backward

    # ---- Cutting the graph

    def _cut(self, data: MicroBatch, j: int, i: int, links: list[Link]) -> MicroBatch:
        """The micro-batch as stage `j` will get it; its links are added to the sender's `links`."""

        def cut(tensor: Tensor) -> Tensor:
            links.append(self._link(tensor, j, i))
            return links[-1].leaf

        return data.holding(cut(each) if each.requires_grad else each for each in data.contents)

    def _cut_portals(self, j: int, i: int) -> None:
        """Cut the phony edges of the skips that begin at stage `j`."""
        for key, (portal, phony) in self.portals[i].items():
            source, destination = self.call.partition.routes[key]
            if source == j and phony.requires_grad:
                link = self._link(phony, destination, i)
                portal.spans_passes = True
                self.portals[i][key] = portal, link.leaf
                self.in_flight[j, i].seeds.append((link.sender, phony.detach()))

    def _link(self, tensor: Tensor, j: int, i: int) -> Link:
        link = Link(tensor, TaskId(self.call.origin, j, i))
        self.in_flight[j, i].incoming.append(link)
        self.call.observer.handoff(link.sender.node, link.receiver.node)
        return link
