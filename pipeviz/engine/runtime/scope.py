"""Everything that stands around a task, behind one `with`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from torch import Tensor

from pipeviz.engine import stream as streams
from pipeviz.engine.fidelity.randomness.task_rng import TaskRng
from pipeviz.engine.graph.tagging import NodeTagger, current_tagger, enter_layer
from pipeviz.engine.runtime.call import Call
from pipeviz.engine.runtime.observer import Report
from pipeviz.engine.runtime.task_id import TaskId, assigned, current_task, noting_errors
from pipeviz.schedules.kinds import Kind


class TaskScope(NamedTuple):
    """What a running task has at hand."""

    report: Report
    rng: TaskRng
    tagger: NodeTagger


@contextmanager
def task_scope(call: Call, task_id: TaskId, inputs: Sequence[Tensor]) -> Iterator[TaskScope]:
    """Run a block as a forward task: on its stream, under the guards, and observed."""
    tagger = NodeTagger(task_id, inputs)
    with (
        assigned(current_task, task_id),
        assigned(current_tagger, tagger),
        streams.use_stream(call.compute_streams[task_id.stage]),
        call.guards.around(task_id) as rng,
        call.as_recomputes_run(),
        call.observer.task("F", task_id) as report,
        noting_errors(task_id, "forward"),
    ):
        report.took(inputs)
        try:
            yield TaskScope(report, rng, tagger)
        finally:
            tagger.close()


@contextmanager
def backward_scope(call: Call, task_id: TaskId, kind: Kind) -> Iterator[Report]:
    """Run a block as one of `step`'s backward tasks."""
    enter_layer(task_id, None)
    with (
        call.guards.around_backward(task_id),
        call.observer.task(kind, task_id) as report,
        noting_errors(task_id, "backward"),
        call.context.for_backward(),
    ):
        yield report
