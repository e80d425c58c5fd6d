"""Checks the ranks of a profiled job against each other, and makes one run of each step."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise

from pipeviz.schedules.actions import Action, prerequisites
from pipeviz.schedules.kinds import KINDS, Kind
from pipeviz.schedules.schedule import name_of_rows
from pipeviz.schedules.timing import time_actions
from pipeviz.trace.axes import with_clocks
from pipeviz.trace.events import Event, task_event
from pipeviz.trace.profiles.chrome import Document, Profile, Work
from pipeviz.trace.profiles.lanes import Lane
from pipeviz.trace.profiles.named_spans import (
    KNOWN_SPANS,
    find_lanes,
    likeliest_names,
    read_lanes,
)
from pipeviz.trace.profiles.pipelining import read_profile
from pipeviz.trace.ranks import align_clocks, in_order_of_start, shifted
from pipeviz.trace.run import Run, Stage

_ROUNDING = 1e-5  # seconds; files give their times in whole microseconds
_NO_SPANS = (
    "this file has no pipeline spans that pipeviz knows. Say which are the tasks, as in "
    'pv.load(path, spans={{"forward_step": "F", "backward_step": "B"}}), or with '
    "--span forward_step=F on the command line. {likeliest} "
    "torch.distributed.pipelining names its own, if the profiler has ProfilerActivity.CPU and is "
    "active during schedule.step; Schedule1F1B writes none: record that using "
    "`with pipeviz.distributed.record(schedule) as trace:`"
)


def read_job(
    files: Sequence[tuple[str, Document]], spans: Mapping[str, Kind] | None, replica: int
) -> list[Run]:
    """One run per step, from the names and contents of a job's files, in any order."""
    profiles, lanes = [], []
    for name, document in files:
        with _naming(name):
            if spans is None and (profile := read_profile(document)):
                profiles.append(profile)
            elif found := find_lanes(document, spans or KNOWN_SPANS):
                lanes += found
            elif spans:
                raise ValueError(
                    f"no span is called {' or '.join(spans)}. {_suggest_names(document)}"
                )
            else:
                raise ValueError(_NO_SPANS.format(likeliest=_suggest_names(document)))
    with _naming(", ".join(name for name, _ in files)):
        if profiles and lanes:
            raise ValueError("these files have different spans, so they are not of one job")
        if lanes:
            _check_all_were_found(spans or {}, lanes)
            return _runs(read_lanes(lanes, replica))
        if replica:
            raise ValueError("PyTorch writes a file per rank: load those of the replica you want")
        return _runs(_in_rank_order(profiles))


@contextmanager
def _naming(files: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{files}: {error}") from None


def _suggest_names(document: Document) -> str:
    names = [f"{name[:80]!r} ({count:,} times)" for name, count in likeliest_names(document)]
    return f"Its likeliest span names are {', '.join(names)}." if names else "It has no spans."


def _check_all_were_found(spans: Mapping[str, Kind], lanes: Sequence[Lane]) -> None:
    """A misspelt backward would otherwise give a job of forwards."""
    found = {task.kind for lane in lanes for task in lane.tasks}
    for phase in ("forward", "backward"):
        names = [name for name, kind in spans.items() if KINDS[kind].phase == phase]
        if names and not any(KINDS[kind].phase == phase for kind in found):
            raise ValueError(
                f"no span outside another task is called {' or '.join(names)}. "
                + _suggest_names(lanes[0].document)
            )


def _in_rank_order(profiles: list[Profile]) -> list[Profile]:
    """Sort the files, and make sure that they are all of one pipeline and nothing else."""
    ranks = sorted(profile.rank for profile in profiles if profile.rank is not None)
    if len(ranks) < len(profiles):
        return profiles
    if doubled := [rank for rank, after in pairwise(ranks) if rank == after]:
        raise ValueError(f"two of these files come from rank {doubled[0]}; give one for each rank")
    world = profiles[0].world_size
    if world and len(ranks) != world and ranks not in profiles[0].groups:
        raise ValueError(
            f"the job had {world} ranks, and these files cover only {ranks}; "
            "load the files of all ranks of one pipeline together"
        )
    if sum(profile.begins_a_gpipe for profile in profiles) > 1:
        raise ValueError("these files hold several pipelines; give the ranks of one of them")
    return sorted(profiles, key=lambda profile: profile.rank or 0)


def _runs(profiles: list[Profile]) -> list[Run]:
    counts = [len(profile.steps) for profile in profiles]
    if min(counts) != max(counts):
        raise ValueError(
            f"these files hold different numbers of steps ({counts}); "
            "profile the same steps on every rank"
        )
    earliest = min(profiles, key=lambda profile: profile.base + profile.steps[0][0].start * 1000)

    def event(rank: int, work: Work) -> Event:
        offset = (profiles[rank].base - earliest.base) / 1000 - earliest.steps[0][0].start
        # GPipe's spans name no stage: it has one on each rank, in order.
        action = Action(rank if work.stage is None else work.stage, work.kind, work.microbatch)
        return task_event(action, (work.start + offset) / 1e6, (work.end + offset) / 1e6)

    runs = []
    numbers = profiles[0].step_numbers
    for at, steps in enumerate(zip(*(profile.steps for profile in profiles), strict=True)):
        # `schedule.eval` goes through its backward actions too, and does nothing in them.
        evaluating = all(profile.has_operators for profile in profiles) and not any(
            work.ran_autograd for step in steps for work in step
        )
        phases = ("forward",) if evaluating else ("forward", "recompute", "backward")
        rows = [
            [event(rank, work) for work in step if KINDS[work.kind].phase in phases]
            for rank, step in enumerate(steps)
        ]
        actions = [[event.action for event in row if event.action] for row in rows]
        stages = _stages(actions, [profile.device for profile in profiles])
        if all(profile.shows_waits for profile in profiles):
            rows = align_clocks(rows)
        elif numbers:
            rows = _on_one_clock(rows)
        run = Run(
            "profiler",
            schedule="gpipe" if steps[0][0].stage is None else name_of_rows(actions),
            stages=stages,
            microbatches=_microbatches(actions),
            settings={"step": numbers[at], "notes": list(profiles[0].notes)} if numbers else {},
            events=in_order_of_start(_after_their_inputs(rows, actions)),
        )
        runs.append(with_clocks(run))
    return runs


def _stages(actions: list[list[Action]], devices: list[str]) -> tuple[Stage, ...]:
    rank_of: dict[int, int] = {}
    for rank, row in enumerate(actions):
        if not row:
            raise ValueError("a step of one rank has no forward pass; profile whole steps")
        for action in row:
            if rank_of.setdefault(action.stage, rank) != rank:
                raise ValueError(
                    f"stage {action.stage} runs in two of these files; "
                    "give the ranks of one pipeline, without its data-parallel copies"
                )
    for stage in range(len(rank_of)):
        if stage not in rank_of:
            raise ValueError(f"no file holds stage {stage}; load the files of all ranks together")
    return tuple(Stage(rank, devices[rank]) for _, rank in sorted(rank_of.items()))


def _microbatches(actions: list[list[Action]]) -> int:
    """How many micro-batches there are, once it is clear that every stage saw each of them."""
    present = {action for row in actions for action in row}
    count = max(action.microbatch for action in present) + 1
    for stage in range(max(action.stage for action in present) + 1):
        for microbatch in range(count):
            if (forward := Action(stage, "F", microbatch)) not in present:
                raise ValueError(
                    f"{forward} is missing from a step; profile whole steps of one job"
                )
    return count


def _on_one_clock(rows: list[list[Event]]) -> list[list[Event]]:
    """Align the clocks of ranks whose spans may, or may not, begin with the wait for an input."""
    if _respect_inputs(aligned := align_clocks(rows)):
        return aligned
    # They do begin with it. Still, the last bit of each is work, which needs that input.
    last_bit = min(event.end - event.start for row in rows for event in row) / 20
    ends = [[replace(event, start=event.end - last_bit) for event in row] for row in rows]
    if not _respect_inputs(aligned := align_clocks(ends)):
        raise ValueError(
            "on any clock, some task ends before the one that feeds it, so these ranks are not one "
            "pipeline. Leave out its data-parallel and tensor-parallel copies"
        )
    moved = [after[0].end - before[0].end for before, after in zip(ends, aligned, strict=True)]
    return [[shifted(event, by) for event in row] for row, by in zip(rows, moved, strict=True)]


def _respect_inputs(rows: list[list[Event]]) -> bool:
    tasks = {event.action: event for row in rows for event in row if event.action}
    return all(
        tasks[need].end <= event.start + _ROUNDING
        for action, event in tasks.items()
        for need in prerequisites(action, tasks)
        if need.stage != action.stage
    )


def _after_their_inputs(rows: list[list[Event]], actions: list[list[Action]]) -> list[list[Event]]:
    """Where a file does not show the wait for a receive, it lasted until the sender was done."""
    possible = time_actions(actions)
    if stuck := next((action for row in actions for action in row if action not in possible), None):
        raise ValueError(f"{stuck} comes before what it needs, so these are not files of one job")
    ends = {event.action: event.end for row in rows for event in row if event.action}

    def waited(event: Event, action: Action) -> Event:
        ready = max((ends[need] for need in prerequisites(action, ends)), default=event.start)
        return replace(event, start=min(max(event.start, ready), event.end))

    return [list(map(waited, events, row)) for events, row in zip(rows, actions, strict=True)]
