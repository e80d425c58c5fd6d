"""Records a `torch.distributed.pipelining` job: each rank its own tasks, merged on rank 0."""

import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from torch.distributed.pipelining.schedules import PipelineScheduleMulti, PipelineScheduleSingle

from pipeviz.distributed.mailbox import Mailbox
from pipeviz.distributed.torch_internals import stages_of
from pipeviz.distributed.watcher import Watcher
from pipeviz.trace.axes import with_clocks
from pipeviz.trace.file_format import MAX_EVENTS, decode_runs, encode_runs
from pipeviz.trace.ranks import align_clocks, in_order_of_start, shifted
from pipeviz.trace.run import Run
from pipeviz.trace.trace import Trace

# After an error on rank 0 the others are usually stuck until it exits, so it hardly waits.
_SECONDS_AFTER_AN_ERROR = 1.0


class _Report(NamedTuple):
    """One rank's steps, timed from `origin`: nanoseconds since 1970, by its own clock."""

    origin: int
    runs: Sequence[Run]

    def encode(self) -> bytes:
        return b"%d %b" % (self.origin, encode_runs(self.runs))

    @classmethod
    def decode(cls, message: bytes) -> "_Report":
        origin, runs = message.split(b" ", 1)
        return cls(int(origin), decode_runs(runs))


@contextmanager
def record(schedule: Any, *, limit: int = 1_000_000, timeout: float = 30) -> Iterator[Trace]:
    """Record every step of one of PyTorch's pipeline schedules, one pass each.

    Every rank of the pipeline enters the block. After it, the trace of the pipeline's rank 0 holds
    all ranks on one clock; any other rank's holds its own tasks. No rank waits for another, except
    that rank 0 gives the rest `timeout` seconds to report, then warns and goes on without them.

    The ranks share `limit` events evenly. Past that, recording stops with a warning.
    """
    if not isinstance(schedule, PipelineScheduleSingle | PipelineScheduleMulti):
        raise TypeError(
            "record takes a schedule of torch.distributed.pipelining, such as Schedule1F1B(...), "
            f"not a {type(schedule).__name__}; pipeviz.distributed.to_torch makes one of a "
            "pv.Schedule"
        )
    if not (isinstance(limit, int) and 1 <= limit <= MAX_EVENTS):
        raise ValueError(f"limit must be a whole number from 1 to {MAX_EVENTS:,}, not {limit!r}")
    if not timeout >= 0:
        raise ValueError(f"timeout must be 0 or more seconds, not {timeout!r}")
    stage = stages_of(schedule)[0]
    rank, ranks = stage.group_rank, stage.group_size
    mailbox = Mailbox(stage.group, rank)
    watcher = Watcher(schedule, max(1, limit // ranks))
    trace = Trace()
    trace._follow(watcher.runs)
    try:
        with watcher.watching():
            yield trace
    except BaseException:
        timeout = min(timeout, _SECONDS_AFTER_AN_ERROR)
        raise
    finally:
        deadline = time.monotonic() + timeout
        watcher.catch_up(deadline)
        own = _Report(watcher.origin, watcher.runs())
        runs = _merged(own, *_exchange(own, mailbox, rank, ranks, deadline))
        trace._follow(lambda: runs)
        trace._settle()


def _exchange(
    own: _Report, mailbox: Mailbox, rank: int, ranks: int, deadline: float
) -> list[_Report | None]:
    """On rank 0, the other ranks' reports, with None for each that did not come."""
    messages: list[bytes | None] = [None] * (ranks - 1) if rank == 0 else []
    try:
        if rank > 0:
            mailbox.post(own.encode())
        for position in range(len(messages)):
            messages[position] = mailbox.collect(position + 1, deadline)
    except RuntimeError as error:
        # The store has gone with the process that held it. The job will report that by itself.
        _warn(f"rank {rank} could not reach the job's store, so the trace lacks ranks: {error}")
    else:
        if silent := [at for at, message in enumerate(messages, 1) if message is None]:
            _warn(
                f"ranks {silent} did not report in time, so the trace lacks their tasks. Either "
                "they failed, or never entered record(), or need a larger timeout="
            )
    return [_Report.decode(message) if message else None for message in messages]


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=5)


def _merged(own: _Report, *others: _Report | None) -> list[Run]:
    """One run per step. Where a rank's record ends early at its limit, so do all."""
    reports = [own, *filter(None, others)]
    limits = [len(report.runs) for report in reports if report.runs and report.runs[-1].truncated]
    steps = min(limits) if limits else max(len(report.runs) for report in reports)
    runs = []
    for step in range(steps):
        present = [report for report in reports if step < len(report.runs)]
        parts = [report.runs[step] for report in present]
        rows = [
            [shifted(event, (report.origin - own.origin) / 1e9) for event in part.events]
            for report, part in zip(present, parts, strict=True)
        ]
        # A rank that fails in a task takes the others with it; their errors follow from its own.
        failures = sorted(filter(None, (p.failure for p in parts)), key=lambda f: f.action is None)
        run = replace(
            parts[0],
            stages=tuple(  # only a stage's own rank knows its device and its layers
                max(views, key=lambda stage: stage.device)
                for views in zip(*(part.stages for part in parts), strict=True)
            ),
            events=in_order_of_start(align_clocks(rows)),
            failure=next(iter(failures), None),
            truncated=len(parts) <= len(others) or any(part.truncated for part in parts),
        )
        runs.append(with_clocks(run))
    return runs
