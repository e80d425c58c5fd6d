"""Which worker serves which rank. Each has its own, unless two would get in each other's way."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from pipeviz.engine import stream as streams
from pipeviz.schedules.actions import Action, Rows
from pipeviz.schedules.checks import ranks_by_stage
from pipeviz.schedules.schedule import Schedule
from pipeviz.schedules.timing import time_actions


class Ranks(NamedTuple):
    """The worker of each rank, and how many of the workers compute on the CPU."""

    workers: list[int]
    on_cpu: int


def place_ranks(devices: Sequence[torch.device], schedule: Schedule | None) -> Ranks:
    """Ranks share a worker if they share a GPU or a stage. Without a schedule, a stage is a rank.

    A GPU would run their kernels one by one anyway. Fed by two threads, it would mix them, and no
    task's time could be told from another's. The copies of a stage are one module here, so its
    state and its gradients must see one task at a time.
    """
    if schedule and schedule.replicas > 1:
        by_stage = ranks_by_stage(schedule.rows)
        _check_copies_fit(by_stage, devices)
        placed = [(stage, rank) for stage, ranks in by_stage.items() for rank in ranks]
    else:
        placed = list(enumerate(schedule.rank_of_stage if schedule else range(len(devices))))

    workers = list(range(1 + max(rank for _, rank in placed)))
    first_user: dict[torch.device | int, int] = {}
    for stage, rank in placed:
        shared = devices[stage] if streams.is_accelerator(devices[stage]) else stage
        if (other := first_user.setdefault(shared, rank)) != rank:
            kept, merged = sorted([workers[rank], workers[other]])
            workers = [kept if worker == merged else worker for worker in workers]
    on_cpu = {workers[rank] for stage, rank in placed if devices[stage].type == "cpu"}
    return Ranks(workers, len(on_cpu))


def merged_rows(schedule: Schedule, worker_of_rank: Sequence[int] | None) -> Rows:
    """Each worker's row; with no workers, one row. No row waits for what comes later in itself."""
    if worker_of_rank is None and schedule.replicas == 1:
        return [list(time_actions(schedule.rows))]
    if worker_of_rank and len(set(worker_of_rank)) == schedule.ranks:
        return schedule.rows
    spans = time_actions(schedule.rows)
    merged: list[list[Action]] = [[] for _ in worker_of_rank or [0]]
    for rank, row in enumerate(schedule.rows):
        merged[worker_of_rank[rank] if worker_of_rank else 0] += row
    return [sorted(row, key=lambda action: (spans[action], action.microbatch)) for row in merged]


def _check_copies_fit(by_stage: dict[int, list[int]], devices: Sequence[torch.device]) -> None:
    first_copied = {
        rank: stage for stage, ranks in by_stage.items() for rank in ranks if len(ranks) > 1
    }
    for stage, ranks in sorted(by_stage.items()):
        for rank in ranks:
            if devices[other := first_copied.get(rank, stage)] != devices[stage]:
                raise ValueError(
                    f"step cannot place this schedule's two copies of the model: rank {rank} needs "
                    f"stage {stage} and a copy of stage {other} on one device, but step keeps each "
                    f"stage once, and these are on {devices[stage]} and {devices[other]}. Put them "
                    "on one device, time the schedule with pv.simulate, or choose one with a "
                    "single copy, such as 'dualpipe_v'"
                )
