"""`pipe(x)`: the forward pass in clock cycles, leaving a graph that schedules its own backward.

Data edges make a micro-batch's gradient go from the last stage to the first. A phony edge from each
task's Fork to the next task's Join makes a stage go from the last micro-batch to the first:

    stage 0   F0 ┄┄▶ F1 ┄┄▶ F2
                ╲      ╲      ╲
    stage 1      F0 ┄┄▶ F1 ┄┄▶ F2

So around each task stand the nodes that make autograd follow the schedule:

    Copy ─▶ Join ─▶ Wait ─▶ layers ─▶ Checkpoint ─▶ Wait ─▶ Recompute ─▶ Fork
"""

from functools import partial

from torch import Tensor

from pipeviz.engine.checkpoint import add_recompute
from pipeviz.engine.dependency import fork_all, join_all
from pipeviz.engine.graph.late_join import LateJoin, must_join_late
from pipeviz.engine.microbatch import MicroBatch
from pipeviz.engine.runtime.call import Call
from pipeviz.engine.task import ForwardTask, Portals
from pipeviz.schedules.cycles import clock_cycles


def run_in_lockstep(call: Call, microbatches: list[MicroBatch]) -> list[MicroBatch]:
    """Take every micro-batch `i` through every stage `j`."""
    stages = len(call.partition)
    portals: list[Portals] = [{} for _ in microbatches]
    phonies: list[Tensor | None] = [None] * stages  # from each stage's latest task

    with call.workers("stage") as workers:
        for clock in clock_cycles(len(microbatches), stages):
            tasks = {j: ForwardTask(call, j, i, microbatches[i]) for i, j in clock}
            for i, j in clock:
                with tasks[j].as_current():
                    tasks[j].copy_inputs(portals[i])
                    _join(tasks[j], phonies[j])
                    tasks[j].wait_for_inputs()

            workers.run({j: partial(call.context.run, task.compute) for j, task in tasks.items()})

            for i, j in clock:
                with tasks[j].as_current():
                    tasks[j].wait_for_outputs()
                    _recompute(tasks[j], phonies[j])
                    phonies[j] = _fork(tasks[j])
                    microbatches[i] = tasks[j].send(portals[i])
    return microbatches


def _join(task: ForwardTask, phony: Tensor | None) -> None:
    """In backward, the task that forked `phony` will wait for this one."""
    if phony is None:
        return
    if must_join_late(task.call, task.id.stage, task.tensors):
        task.layers.before_layer = LateJoin(task.call, task.id.stage, phony)
    else:
        task.tensors = join_all(task.tensors, phony, purpose="order")


def _fork(task: ForwardTask) -> Tensor | None:
    """A phony for the stage's next task to join, if there is one and it can."""
    is_last = task.id.microbatch == task.call.microbatches - 1
    if is_last or not task.took_floats or "dependencies" in task.call.without:
        return None
    task.tensors, phony = fork_all(task.tensors, purpose="order")
    return phony


def _recompute(task: ForwardTask, joined: Tensor | None) -> None:
    """In backward, a checkpointed task will first run its layers again."""
    if task.recomputation is None:
        return
    task.tensors = add_recompute(task.tensors, task.recomputation)
    if joined is not None and joined.grad_fn:
        # When backward reaches the earlier task, it is done with this one's activations.
        joined.grad_fn.register_prehook(task.recomputation.forgetter())
