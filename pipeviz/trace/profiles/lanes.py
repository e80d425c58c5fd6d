"""Which devices a job's files show, and which of them form one pipeline, in which order."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from pipeviz.schedules.kinds import KINDS, Kind
from pipeviz.trace.profiles.chrome import Document, Id, Kernels, Span

# The number in names such as "pp2", "PP rank 2" and "stage [2]".
_NUMBER = r"[ _-]?(?:rank)?\D{0,2}(\d{1,9})"
_PIPELINE_RANK = re.compile(rf"\b(?:pp|pipeline|stage){_NUMBER}", re.I)
_TENSOR_RANK = re.compile(rf"\btp{_NUMBER}", re.I)
_REPLICA = re.compile(rf"\b(?:dp|replica){_NUMBER}", re.I)
_RANK = re.compile(rf"\b(?:rank|gpu){_NUMBER}", re.I)
_ALL_RANKS = "profile every rank of one pipeline, and load their files together"


class TaskSpan(NamedTuple):
    """A span that the user has named."""

    span: Span
    kind: Kind

    @property
    def is_forward(self) -> bool:
        """Whether it is a forward, and not part of a backward pass."""
        return KINDS[self.kind].phase == "forward"


@dataclass(eq=False)
class Lane:
    """The tasks of one device, and what the file calls it."""

    document: Document
    label: str
    process: Id
    kernels: Kernels
    tasks: list[TaskSpan] = field(default_factory=list)

    def number(self, pattern: re.Pattern[str]) -> int | None:
        """The number that its name gives for such a thing."""
        return int(found[1]) if (found := pattern.search(self.label)) else None

    def clock(self, span: Span) -> float:
        """When a span ended, on a clock that all files share if their machines' agree."""
        return self.document.base_time_nanoseconds / 1000 + span.end


def group_into_lanes(
    document: Document, tasks: Sequence[TaskSpan], spans: list[Span]
) -> list[Lane]:
    """Each device of a file that ran some of these tasks. `spans` has the GPU's too."""
    labels = _labels(document)
    # Backward may have a thread of its own. Threads are ranks only if several run forwards.
    run_forwards = {(task.span.pid, task.span.tid) for task in tasks if task.is_forward}
    threads = Counter(pid for pid, _ in run_forwards)
    lanes: dict[Any, Lane] = {}
    for task in tasks:
        pid, tid = task.span.pid, task.span.tid
        thread = labels.get(f"{pid} {tid}", str(tid))
        named = [it[0] for each in (_PIPELINE_RANK, _TENSOR_RANK) if (it := each.search(thread))]
        key = (pid, *named) if named else (pid, tid if threads[pid] > 1 else None)
        if key not in lanes:
            kernels = Kernels(spans, pid if len(threads) > 1 else None)
            lanes[key] = Lane(document, f"{thread}, {labels.get(str(pid), '')}", pid, kernels)
        own = lanes[key].tasks
        # A span inside another task's is part of that task, as a forward in a recompute is.
        if not own or task.span.ts + task.span.dur / 2 >= own[-1].span.end:
            own.append(task)
    return list(lanes.values())


def _labels(document: Document) -> dict[str, str]:
    """The names of the processes, by "pid", and of the threads, by "pid tid"."""
    labels = {}
    for event in document.trace_events:
        if event.get("ph") == "M" and isinstance(args := event.get("args"), dict):
            if event.get("name") == "process_name":
                labels[str(event.get("pid"))] = str(args.get("name"))
            elif event.get("name") == "thread_name":
                labels[f"{event.get('pid')} {event.get('tid')}"] = str(args.get("name"))
    return labels


def _numbers(lanes: Sequence[Lane], pattern: re.Pattern[str]) -> list[int | None]:
    """A number that all lanes share, as in "gpt pp4", is the job's and not a lane's."""
    numbers = [lane.number(pattern) for lane in lanes]
    return numbers if len(set(numbers)) > 1 else [None] * len(lanes)


def replicas_of(lanes: list[Lane]) -> dict[int, list[Lane]]:
    """The data-parallel copies of the pipeline, each stage by its first tensor-parallel part."""
    first_part = min(lane.number(_TENSOR_RANK) or 0 for lane in lanes)
    lanes = [lane for lane in lanes if (lane.number(_TENSOR_RANK) or 0) == first_part]
    lanes.sort(key=lambda lane: str(lane.process).zfill(20))
    copies: dict[int, list[Lane]] = defaultdict(list)
    seen: Counter[int | None] = Counter()
    names = zip(_numbers(lanes, _PIPELINE_RANK), _numbers(lanes, _REPLICA), strict=True)
    for lane, (rank, replica) in zip(lanes, names, strict=True):
        # Where replicas have no names, the second lane of a rank belongs to the second.
        copies[seen[rank] if replica is None else replica].append(lane)
        seen[rank] += rank is not None
    return copies


def in_rank_order(first_spans: dict[Lane, Span]) -> list[Lane]:
    """The lanes from the first stage to the last, given each one's first span of a step."""
    lanes = list(first_spans)
    world = lanes[0].document.distributed_info.world_size or len(lanes)
    if world % len(lanes) or world > len(lanes) == 1:
        raise ValueError(f"the job had {world} ranks, and here are {len(lanes)}: {_ALL_RANKS}")
    in_pipeline = _numbers(lanes, _PIPELINE_RANK)
    in_job = [lane.document.distributed_info.rank for lane in lanes]
    for numbers in (in_pipeline, in_job, _numbers(lanes, _RANK)):
        known = sorted({number for number in numbers if number is not None})
        if len(known) == len(lanes):
            strides = {after - before for before, after in pairwise(known)}
            if len(strides) > 1 or (numbers is in_pipeline and (known[0] > 1 or strides != {1})):
                raise ValueError(f"these are ranks {known}, so some are missing: {_ALL_RANKS}")
            return [lanes[numbers.index(number)] for number in known]
    # Each rank's first forward ends after that of the rank before.
    return sorted(lanes, key=lambda lane: lane.clock(first_spans[lane]))
