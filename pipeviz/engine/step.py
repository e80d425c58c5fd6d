"""`pipe.step`: forward and backward in the order of a schedule, one worker per rank.

Autograd runs one graph on one thread, in an order of its own. So the graph is cut between the
tasks, and this file carries tensors and gradients across the cuts:

    stage j     ... ──▶ output's place in the graph ╮  Link  ╭ leaf ──▶ Copy ──▶ ...     stage j+1

The sender keeps only the place, so its output is freed as soon as the receiver is done with it.
"""

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from pipeviz.engine import stream as streams
from pipeviz.engine import torch_internals
from pipeviz.engine.accumulation import Totals
from pipeviz.engine.backward import Backward, Seeded
from pipeviz.engine.call import Call, calling
from pipeviz.engine.loss import LossFunction, SplitLoss
from pipeviz.engine.microbatch import Batch
from pipeviz.engine.parcel import Parcel
from pipeviz.engine.place import Place, Tag, noting_errors, set_tag, tag_of
from pipeviz.engine.plumbing import Gradient
from pipeviz.engine.recomputation import Recomputation
from pipeviz.engine.releasing import drop_data
from pipeviz.engine.task import ForwardTask, Portals
from pipeviz.schedules.actions import Action, prerequisites
from pipeviz.schedules.schedule import Schedule, schedule_for
from pipeviz.schedules.timing import time_actions

if TYPE_CHECKING:
    from pipeviz.engine.gpipe import GPipe


def run_step(
    pipe: "GPipe",
    batch: Batch,
    target: Any,
    loss_fn: LossFunction,
    schedule: str | Schedule,
    reduction: str,
) -> Tensor:
    """What `GPipe.step` does."""
    if not torch.is_grad_enabled():
        raise RuntimeError("step computes gradients, which are switched off; call pipe(x) instead")
    sizes = batch.even_sizes(pipe.chunks)
    loss = SplitLoss(loss_fn, reduction, target, sizes)
    schedule = schedule_for(schedule, len(pipe.balance), len(sizes))

    with calling(pipe, len(sizes), schedule) as call:
        call.observer.began(batch.tensors + loss.targets[0].tensors)
        with Totals(schedule.stages) as totals:
            tasks = _Tasks(call, batch.scatter(sizes), loss, totals)
            _follow(schedule, call, tasks)
        totals.deliver(_arrived(tasks.from_caller))
    return torch.stack(tasks.losses).sum()


def _follow(schedule: Schedule, call: Call, tasks: "_Tasks") -> None:
    """Let each rank work through its row, waiting only for what an action needs."""
    actions = {action for row in schedule.rows for action in row}
    done: set[Action] = set()
    progress = threading.Condition()
    is_stopping = False

    @contextmanager
    def stopping_all_on_error() -> Iterator[None]:
        nonlocal is_stopping
        try:
            yield
        except BaseException:
            with progress:
                is_stopping = True
                progress.notify_all()
            raise

    @stopping_all_on_error()
    def work_through(row: Sequence[Action]) -> None:
        for action in row:
            if action.kind in "BI" and not is_stopping:
                tasks.recompute(action)  # while the gradient is still on its way
            needs = prerequisites(action, actions)
            with progress:
                while not (is_stopping or done.issuperset(needs)):
                    progress.wait()
            if is_stopping:
                return
            tasks.run(action)
            with progress:
                done.add(action)
                progress.notify_all()

    with call.workers(schedule.rank_of_stage) as workers, stopping_all_on_error():
        # Alone, the calling thread takes all the rows, in an order that never has to wait.
        rows = schedule.rows if call.is_parallel else [list(time_actions(schedule.rows))]
        jobs = (partial(call.context.run, partial(work_through, row)) for row in rows)
        workers.run(dict(enumerate(jobs)))


class _Link:
    """One tensor across a cut in the graph, and later its gradient on the way back."""

    def __init__(self, tensor: Tensor, receiver: Place) -> None:
        self.sender = get_gradient_edge(tensor)
        self.leaf = tensor.detach().requires_grad_()
        self.receiver = torch_internals.leaf_edge(self.leaf)
        self.gradient: Gradient = None
        self.is_between_stages = True
        set_tag(self.receiver.node, Tag("leaf", receiver, label="input"))


def _arrived(links: Sequence[_Link]) -> Seeded:
    return [(link.sender, link.gradient) for link in links if link.gradient is not None]


def _refuse_shortcuts(backward: Backward, place: Place) -> None:
    for tag in map(tag_of, backward.nodes):
        other = tag.place if tag else None
        if tag is None or other is None or other.origin is not place.origin:
            continue
        if other.stage != place.stage or (
            tag.kind != "op" and other.microbatch != place.microbatch
        ):
            raise RuntimeError(
                f"this task uses a tensor that stage {other.stage} made for micro-batch "
                f"{other.microbatch} and left on a layer or in a variable, where others "
                "overwrite it. Hand it on in the layer's output, or with stash and pop."
            )


class _Flight:
    """What a stage holds for a micro-batch between its F and its B or W."""

    place: Place
    backward: Backward | None = None
    recomputation: Recomputation[Parcel] | None = None

    def __init__(self) -> None:
        self.incoming: list[_Link] = []
        self.outgoing: list[_Link] = []
        self.seeds: Seeded = []  # roots that need not wait: the loss, and blue portals


class _Tasks:
    """Carries out the actions. The schedule's dependencies keep two threads off the same data."""

    def __init__(self, call: Call, parcels: list[Parcel], loss: SplitLoss, totals: Totals) -> None:
        self.call, self.loss, self.totals, self.parcels = call, loss, totals, parcels
        self.portals: list[Portals] = [{} for _ in parcels]
        self.flights: dict[tuple[int, int], _Flight] = defaultdict(_Flight)
        self.losses: list[Any] = [None] * len(parcels)
        # The input and the target may have graphs of their own, which are run once, at the end.
        self.from_caller: list[_Link] = []
        for microbatch, parcel in enumerate(parcels):
            parcels[microbatch] = self._cut(parcel, 0, microbatch, self.from_caller)
            last, target = len(call.stages) - 1, loss.targets[microbatch]
            loss.targets[microbatch] = self._cut(target, last, microbatch, self.from_caller)
        for link in self.from_caller:
            link.is_between_stages = False

    def run(self, action: Action) -> None:
        with streams.use_stream(self.call.compute_streams[action.stage]):
            (self._forward if action.kind == "F" else self._backward)(action)

    def recompute(self, action: Action) -> None:
        if recomputation := self.flights[action.stage, action.microbatch].recomputation:
            with streams.use_stream(self.call.compute_streams[action.stage]):
                recomputation.recompute(for_good=True)

    def _forward(self, action: Action) -> None:
        stage, _, microbatch = action
        flight, portals = self.flights[stage, microbatch], self.portals[microbatch]
        is_last = stage == len(self.call.stages) - 1
        task = ForwardTask(self.call, stage, microbatch, self.parcels[microbatch])
        self.parcels[microbatch] = task.parcel.emptied()
        task.receive(portals)
        for link in flight.incoming:
            if link.is_between_stages:
                drop_data(link.leaf)  # Copy has the data now
        task.compute(partial(self.loss.share, microbatch) if is_last else None)
        task.send(portals)
        flight.place, flight.recomputation = task.place, task.recomputation

        if is_last:
            (loss,) = task.parcel.tensors
            self.losses[microbatch] = loss.detach()
            flight.seeds.append((get_gradient_edge(loss), torch.ones_like(loss)))
            return
        self.parcels[microbatch] = self._cut(task.parcel, stage + 1, microbatch, flight.outgoing)
        for key, (portal, phony, origin) in portals.items():
            if origin == stage and phony.requires_grad:
                link = self._link(phony, self.call.popped_at[key], microbatch)
                portals[key] = portal, link.leaf, origin
                flight.seeds.append((link.sender, phony.detach()))

    def _backward(self, action: Action) -> None:
        stage, kind, microbatch = action
        flight = self.flights[stage, microbatch]
        flight.place.enter_layer(None)
        with (
            self.call.observer.task(kind, flight.place) as report,
            noting_errors(flight.place, "backward"),
            self.call.context.for_backward(),
        ):
            backward = flight.backward
            if backward is None:
                outputs = _arrived(flight.outgoing) + flight.seeds
                backward = Backward(outputs, [link.receiver for link in flight.incoming])
                _refuse_shortcuts(backward, flight.place)
                self.totals.hold_hooks(backward.weights)
                report.took(seed for _, seed in outputs)
            of_inputs: Sequence[Gradient] = []
            of_weights: Sequence[Gradient] = []
            if kind == "B":
                of_inputs, of_weights = backward.full()
            elif kind == "I":
                of_inputs, flight.backward = backward.of_inputs(), backward
                report.put_off(backward.kept())
            else:
                of_weights = backward.of_weights()
            report.gave(of_weights if kind == "W" else of_inputs)
            for link, gradient in zip(flight.incoming, of_inputs, strict=False):
                link.gradient = gradient
            flight.incoming, flight.outgoing = [], []
            if kind != "I":
                self.totals.add(stage, backward.weights, of_weights)
                del self.flights[stage, microbatch]  # and with it the graph and its activations

    def _cut(self, parcel: Parcel, stage: int, microbatch: int, links: list[_Link]) -> Parcel:
        """The parcel as `stage` will get it; its links are added to the sender's `links`."""

        def cut(tensor: Tensor) -> Tensor:
            links.append(self._link(tensor, stage, microbatch))
            return links[-1].leaf

        return parcel.holding(cut(each) if each.requires_grad else each for each in parcel.contents)

    def _link(self, tensor: Tensor, stage: int, microbatch: int) -> _Link:
        link = _Link(tensor, Place(self.call.origin, stage, microbatch))
        self.flights[stage, microbatch].incoming.append(link)
        self.call.observer.handoff(link.sender.node, link.receiver.node)
        return link
