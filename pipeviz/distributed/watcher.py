"""Notes the tasks of one rank, by standing in for the methods that PyTorch's schedules call.

A schedule waits for a receive before it calls a stage, so that wait is in no task: it is idle time.
"""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from pipeviz.distributed.torch_internals import (
    LOSS,
    STEP,
    handed_on,
    microbatches_of,
    original_error,
    stages_of,
)
from pipeviz.engine.partition.watching.intercepting import patch
from pipeviz.engine.recording import timer
from pipeviz.engine.recording.describe import describe_layer, error_text, tensor_details
from pipeviz.schedules.actions import Action
from pipeviz.trace.events import Event, task_event
from pipeviz.trace.run import Failure, Layer, Run, Stage

_OUR_NAMES = {
    "ScheduleGPipe": "gpipe",
    "Schedule1F1B": "1f1b",
    "ScheduleInterleaved1F1B": "interleaved",
    "ScheduleLoopedBFS": "looped_bfs",
    "ScheduleInterleavedZeroBubble": "interleaved_zb",
    "ScheduleZBVZeroBubble": "zb_v",
    "ScheduleDualPipeV": "dualpipe_v",
}


@dataclass(slots=True)
class _Task:
    action: Action
    start: timer.Mark
    end: timer.Mark
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(slots=True)
class _Step:
    tasks: list[_Task] = field(default_factory=list)
    failure: Failure | None = None


class Watcher:
    """What one of PyTorch's schedules does on this rank, up to `limit` tasks."""

    def __init__(self, schedule: Any, limit: int) -> None:
        self._schedule = schedule
        self._stages = stages_of(schedule)
        self._room = limit
        self._steps: list[_Step] = []
        self._current: _Step | None = None
        self._truncated = False
        self._clock = timer.clock_of(torch.device(self._stages[0].device))
        # The moment that the tasks are timed from: by the time of day, and by the timer.
        self.origin, self._zero = time.time_ns(), time.perf_counter()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Stand in for the schedule's and the stages' methods, and put them back afterwards."""
        stand_ins: list[tuple[Any, str, Callable[..., Any]]]
        stand_ins = [(self._schedule, STEP, self._step), (self._schedule, LOSS, self._loss)]
        for stage in self._stages:
            stand_ins += [
                (stage, "forward_one_chunk", partial(self._forward, stage)),
                (stage, "backward_one_chunk", partial(self._backward, stage)),
                (stage, "backward_weight_one_chunk", partial(self._backward_weight, stage)),
            ]
        with ExitStack() as undo:
            for owner, method, stand_in in stand_ins:
                patch(undo, owner, method, partial(stand_in, getattr(owner, method)))
            yield

    def catch_up(self, deadline: float) -> None:
        """Wait for the device, but not past `deadline`: it may be waiting for a rank that died."""
        now = self._clock.mark()
        while not timer.is_reached(now) and time.monotonic() < deadline:
            time.sleep(0.001)

    def runs(self) -> list[Run]:
        """One run per step, with those of this rank's tasks that its device has finished."""
        own = {stage.stage_index: stage for stage in self._stages}
        stages = tuple(
            Stage(rank, str(own[index].device), _layers(own[index].submod))
            if index in own
            else Stage(rank)
            for index, rank in sorted(self._stages[0].stage_index_to_group_rank.items())
        )
        own_name = getattr(self._schedule, "name", "custom")
        name = _OUR_NAMES.get(type(self._schedule).__name__, own_name)
        blank = Run("distributed", str(name), stages, microbatches_of(self._schedule))
        return [
            replace(
                blank,
                events=tuple(self._event(it) for it in step.tasks if timer.is_reached(it.end)),
                failure=step.failure,
                truncated=self._truncated and step is self._steps[-1],
            )
            for step in self._steps
        ]

    def _event(self, task: _Task) -> Event:
        start, end = (timer.seconds(mark) - self._zero for mark in (task.start, task.end))
        return task_event(task.action, start, end, **task.details)

    def _step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._truncated:
            return original(*args, **kwargs)
        step = self._current = _Step()
        self._steps.append(step)
        try:
            return original(*args, **kwargs)
        except BaseException as error:
            step.failure = step.failure or Failure(_text_of(error))
            raise
        finally:
            self._current = None

    def _forward(self, stage: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        microbatch = _argument("fwd_chunk_id", 0, args, kwargs)
        with self._task(Action(stage.stage_index, "F", microbatch)) as details:
            output = original(*args, **kwargs)
        details.update(tensor_details(handed_on(stage, output)))
        return output

    def _loss(self, original: Callable[..., Any], stage: Any, *args: Any, **kwargs: Any) -> Any:
        if not (stage.is_last and self._current and self._current.tasks):
            return original(stage, *args, **kwargs)
        # The loss is part of the last stage's forward, which has only just ended.
        with self._until_done(self._current, self._current.tasks[-1]):
            return original(stage, *args, **kwargs)

    def _backward(self, stage: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        microbatch = _argument("bwd_chunk_id", 0, args, kwargs)
        full = _argument("full_backward", 2, args, kwargs, default=True)
        action = Action(stage.stage_index, "B" if full else "I", microbatch)
        with self._task(action, is_real=stage.has_backward):
            return original(*args, **kwargs)

    def _backward_weight(
        self, stage: Any, original: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        microbatch = _argument("bwd_chunk_id", 0, args, kwargs)
        with self._task(Action(stage.stage_index, "W", microbatch), is_real=stage.has_backward):
            return original(*args, **kwargs)

    @contextmanager
    def _task(self, action: Action, is_real: bool = True) -> Iterator[dict[str, Any]]:
        """Time a task. `schedule.eval` calls the backward methods too, but they then do nothing."""
        if self._current and is_real and self._room == 0:
            self._stop()
        if not (self._current and is_real):
            yield {}
            return
        self._room -= 1
        now = self._clock.mark()
        task = _Task(action, now, now)
        self._current.tasks.append(task)
        with self._until_done(self._current, task):
            yield task.details

    @contextmanager
    def _until_done(self, step: _Step, task: _Task) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            task.details["error"] = _text_of(error)
            step.failure = Failure(task.details["error"], task.action)
            raise
        finally:
            task.end = self._clock.mark()

    def _stop(self) -> None:
        # Half a step misleads, so it is kept only if there is no whole one.
        if len(self._steps) > 1:
            self._steps.pop()
        self._current, self._truncated = None, True
        warnings.warn(
            "the recording reached its limit of events and has stopped; training goes on. "
            "Record fewer steps, or raise limit=",
            RuntimeWarning,
            stacklevel=1,
        )


def _layers(module: nn.Module) -> tuple[Layer, ...]:
    """The children that were not set to None for another rank to run; else the module itself."""
    layers = dict(module.named_children()) or {"0": module}
    return tuple(describe_layer(name, layer) for name, layer in layers.items())


def _argument(
    name: str, position: int, args: tuple[Any, ...], kwargs: dict[str, Any], default: Any = None
) -> Any:
    return args[position] if position < len(args) else kwargs.get(name, default)


def _text_of(error: BaseException) -> str:
    return error_text(original_error(error))
