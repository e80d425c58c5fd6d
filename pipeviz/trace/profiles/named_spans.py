"""Finds the tasks in any framework's trace, given which names its spans have.

A span seldom says more than its name. So its rank, its step and its micro-batch come from its
arguments if it has them, and else from where and when it ran.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from pipeviz.schedules.kinds import KINDS, Kind
from pipeviz.trace.profiles.chrome import (
    Document,
    Kernels,
    Profile,
    Span,
    Work,
    spans_of,
    timed_events,
)
from pipeviz.trace.profiles.lanes import (
    Lane,
    TaskSpan,
    group_into_lanes,
    in_rank_order,
    replicas_of,
)
from pipeviz.trace.profiles.steps import whole_steps
from pipeviz.trace.wording import counted

# The spans of ByteDance's timelines, and of Megatron's timers.
KNOWN_SPANS: dict[str, Kind] = {"forward-compute": "F", "backward-compute": "B"}

_KINDS: tuple[Kind, ...] = ("F", "B", "I", "W", "R")
_STEP = ("step", "iteration", "iter")
_MICROBATCH = ("mb_id", "microbatch", "microbatch_id", "micro_batch", "micro_batch_id", "mb")
_CHUNK = ("model_chunk", "model_chunk_id", "vp_stage")
_NAMES_SUGGESTED = 8
_LAST_NUMBER = re.compile(r"[0-9]{1,9}(?=\W*$)")


def check_spans(spans: Any) -> dict[str, Kind]:
    """The user's `spans=`, or an error that shows how to write it."""
    example = 'such as {"forward_step": "F", "backward_step": "B"}'
    if not isinstance(spans, Mapping) or not all(isinstance(name, str) for name in spans):
        raise TypeError(f"spans maps the names of spans to kinds of task, {example}")
    kinds = {text: kind for kind in _KINDS for text in (kind.lower(), KINDS[kind].name)}
    for name, kind in spans.items():
        if str(kind).lower() not in kinds:
            raise ValueError(
                f"spans gives {name!r} the kind {kind!r}: use F, B, I, W or R, {example}"
            )
    checked = {name: kinds[kind.lower()] for name, kind in spans.items()}
    if "F" not in checked.values():
        raise ValueError(f"spans must name the forward's span, {example}")
    if "W" in checked.values() and "I" not in checked.values():  # Zero Bubble's paper calls I "B"
        return {name: "I" if kind == "B" else kind for name, kind in checked.items()}
    return checked


def find_lanes(document: Document, spans: Mapping[str, Kind]) -> list[Lane]:
    """Each device of a file that ran such spans."""

    @cache
    def kind_of(name: str) -> Kind | None:
        function = name.rpartition(": ")[2]  # of a Python frame: "schedules.py(262): forward_step"
        patterns = {each.replace("[", "[[]"): kind for each, kind in spans.items()}
        fitting = (p for p in patterns if fnmatchcase(name, p) or fnmatchcase(function, p))
        return spans.get(name) or patterns.get(next(fitting, ""))

    def matters(event: dict[str, Any]) -> bool:
        if event.get("cat") == "gpu_user_annotation":  # an echo of the host's span
            return False
        return event.get("cat") in Kernels.CATEGORIES or bool(kind_of(str(event.get("name"))))

    found = spans_of(filter(matters, timed_events(document.trace_events)))
    tasks = [TaskSpan(span, kind) for span in found if (kind := kind_of(span.name))]
    return group_into_lanes(document, tasks, found)


def read_lanes(lanes: list[Lane], replica: int) -> list[Profile]:
    """The profiles of one replica's ranks, in the pipeline's order."""
    replicas = replicas_of(lanes)
    if replica not in replicas:
        there = ", ".join(map(str, sorted(replicas)))
        raise ValueError(f"there is no replica {replica}; replica= can be {there}")
    steps = whole_steps(replicas[replica], lambda lane, at: _argument(lane.tasks[at].span, _STEP))
    lanes = in_rank_order({lane: own[0].span for lane, own in steps[min(steps)].items()})
    left_out = sum(len(lane.tasks) for lane in lanes)
    left_out -= sum(len(own) for step in steps.values() for own in step.values())
    notes = []
    if len(replicas) > 1:
        notes.append(f"This is replica {replica} of {len(replicas)}.")
    if left_out:
        notes.append(f"Left out: {counted(left_out, 'span')} outside any whole step.")
    if len(lanes) == 1:
        notes.append("The file shows one rank. If the pipeline had more, load them together.")
    if all(task.is_forward for task in lanes[0].tasks):
        notes.append("No span is a backward, so its time shows as idle.")
    return [
        Profile(
            rank=rank,
            base=lane.document.base_time_nanoseconds,
            device="cuda" if lane.kernels else "",
            steps=[_work(lane, step[lane], rank, len(lanes)) for step in steps.values()],
            shows_waits=bool(lane.kernels),
            step_numbers=tuple(steps),
            notes=tuple(notes),
        )
        for rank, lane in enumerate(lanes)
    ]


def _work(lane: Lane, tasks: Sequence[TaskSpan], rank: int, ranks: int) -> list[Work]:
    work, counts = [], Counter[tuple[int, Kind]]()
    given = _microbatch_numbers(tasks)
    # The file's own numbers may count from 1, or on through the steps.
    first = min((number for number in given if number is not None), default=0)
    for (span, kind), number in zip(tasks, given, strict=True):
        stage = _argument(span, ("stage", "stage_id"))
        stage = (_argument(span, _CHUNK) or 0) * ranks + rank if stage is None else stage
        in_order = counts[stage, kind]
        if KINDS[kind].phase == "recompute":  # it belongs to the backward that follows it
            in_order = counts[stage, "B"] + counts[stage, "I"]
        counts[stage, kind] += 1
        microbatch = in_order if number is None else number - first
        work.append(Work(stage, kind, microbatch, *lane.kernels.timed(span.ts, span.end)))
    for (stage, kind, microbatch), times in Counter(each[:3] for each in work).most_common(1):
        if times > 1:
            raise ValueError(
                f"{stage}{kind}{microbatch} occurs {times} times in one step. If a rank has "
                "several stages, its spans need the argument stage or model_chunk"
            )
    return work


def _microbatch_numbers(tasks: Sequence[TaskSpan]) -> list[int | None]:
    """From the arguments, or from names such as "backward 3" if those tell all tasks apart."""
    given = [_argument(span, _MICROBATCH) for span, _ in tasks]
    named = [it and int(it[0]) for it in (_LAST_NUMBER.search(span.name) for span, _ in tasks)]
    distinct = {(kind, number) for (_, kind), number in zip(tasks, named, strict=True)}
    forwards = {number for task, number in zip(tasks, named, strict=True) if task.is_forward}
    names_tell = len(distinct) == len(tasks) and set(named) == forwards and None not in named
    return named if names_tell and set(given) == {None} else given


def _argument(span: Span, names: Iterable[str]) -> int | None:
    """The first of these arguments that is a number; -1 stands for none."""
    values = (str(span.args[name]) for name in names if name in span.args)
    return next((int(value) for value in values if re.fullmatch(r"[0-9]{1,15}", value)), None)


def likeliest_names(document: Document) -> list[tuple[str, int]]:
    """The repeated, long or well-named spans that may be tasks, and how often each occurs."""
    times: dict[str, float] = defaultdict(float)
    occurs: Counter[str] = Counter()
    for event in timed_events(document.trace_events):
        name, duration = str(event.get("name")), event.get("dur")
        is_operator = event.get("cat") in ("cpu_op", "gpu_user_annotation", *Kernels.CATEGORIES)
        if not is_operator and isinstance(duration, int | float):
            name = _LAST_NUMBER.sub("*", name.rpartition(": ")[2])
            times[name] += duration
            occurs[name] += 1

    def likelihood(name: str) -> tuple[bool, bool, float]:
        names_a_pass = bool(re.search("forward|backward|fwd|bwd", name, re.I))
        names_a_transfer = bool(re.search("send|recv", name, re.I))
        return occurs[name] > 1, names_a_pass and not names_a_transfer, times[name]

    best = sorted(occurs, key=likelihood, reverse=True)[:_NAMES_SUGGESTED]
    return [(name, occurs[name]) for name in best]
