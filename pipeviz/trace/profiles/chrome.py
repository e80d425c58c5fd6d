"""Chrome's trace format, which torch.profiler and most training frameworks write."""

import json
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import msgspec

from pipeviz.schedules.kinds import Kind

RawEvent = dict[str, Any]
Id = int | str

# A text, as JSON allows it or else as it stands, up to the next key or the end of its object.
_ENDS_A_VALUE = r'(?=\s*(?:,\s*"[^"\n]{1,80}"\s*:|\}\s*(?:[,\]}]|$)))'
_TEXT = re.compile(
    rf'("[\w ]{{1,80}}"\s*:\s*)'
    rf'(?:"(?:[^"\\]|\\.)*+"{_ENDS_A_VALUE}|"(.{{0,4000}}?)"{_ENDS_A_VALUE})',
    re.S,
)
# An escape that JSON allows, or else a bare backslash.
_BACKSLASH = re.compile(r'(\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})|\\')


class Span(msgspec.Struct):
    """A stretch of time on one thread, in microseconds."""

    name: str
    ts: Annotated[float, msgspec.Meta(ge=-1e17, le=1e17)]
    dur: Annotated[float, msgspec.Meta(ge=0, le=1e17)]
    cat: str = ""
    pid: Id = 0
    tid: Id = 0
    args: dict[str, Any] = {}

    @property
    def end(self) -> float:
        return self.ts + self.dur


class _Group(msgspec.Struct):
    ranks: list[int] = []


class _Job(msgspec.Struct):
    rank: int | None = None
    world_size: int | None = None
    pg_config: list[_Group] = []


class Document(msgspec.Struct, rename="camel"):
    """One file. torch.profiler adds which rank wrote it, and when its clock began."""

    trace_events: list[RawEvent]
    distributed_info: _Job = msgspec.field(default_factory=_Job)
    base_time_nanoseconds: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)] = 0


class Work(NamedTuple):
    """One task, in microseconds after its file's base time. Without a stage, that is its rank."""

    stage: int | None
    kind: Kind
    microbatch: int
    start: float
    end: float
    ran_autograd: bool = True


@dataclass(frozen=True)
class Profile:
    """What a file says of one rank. `base` is in nanoseconds since 1970."""

    rank: int | None
    base: int
    device: str
    steps: list[list[Work]]
    shows_waits: bool  # whether its tasks begin after their input has arrived
    step_numbers: tuple[int, ...] = ()
    notes: tuple[str, ...] = ()
    world_size: int | None = None
    groups: tuple[list[int], ...] = ()
    has_operators: bool = False
    begins_a_gpipe: bool = False


class Track:
    """Spans of one sort, to be looked up by time."""

    def __init__(self, spans: Iterable[Span]) -> None:
        self.spans = sorted(spans, key=lambda span: span.ts)
        self._starts = [span.ts for span in self.spans]

    def between(self, start: float, end: float) -> list[Span]:
        """The spans that begin in this stretch."""
        return self.spans[bisect_left(self._starts, start) : bisect_left(self._starts, end)]


class Kernels:
    """On a GPU the host only queues work. A task's real time is that of the kernels it launched."""

    CATEGORIES = ("cuda_runtime", "cuda_driver", "kernel")

    def __init__(self, spans: list[Span], process: Id | None = None) -> None:
        """`process` is the host's, where a file has several."""
        launches = (span for span in spans if span.cat.startswith("cuda_"))
        self._launches = Track(span for span in launches if process in (None, span.pid))
        self._kernels: dict[str, list[Span]] = defaultdict(list)
        for span in spans:
            if span.cat == "kernel" and "nccl" not in span.name.lower():
                self._kernels[str(span.args.get("correlation"))].append(span)
        if process is not None and any(
            len({k.pid for k in own}) > 1 for own in self._kernels.values()
        ):
            raise ValueError(
                "this file merges several profiles whose kernels have the same numbers, so nothing "
                "tells which rank launched which. Load the ranks' own files together instead"
            )

    def __bool__(self) -> bool:
        return bool(self._kernels)

    def timed(self, start: float, end: float) -> tuple[float, float]:
        """When the kernels that were launched in this stretch ran; without any, the stretch."""
        launched = (
            str(call.args.get("correlation")) for call in self._launches.between(start, end)
        )
        if kernels := [kernel for key in launched for kernel in self._kernels.get(key, ())]:
            return min(kernel.ts for kernel in kernels), max(kernel.end for kernel in kernels)
        return start, end


def decode(data: bytes) -> Document | None:
    """The document in a file, or None if its JSON is not a Chrome trace."""
    try:
        content = msgspec.json.decode(data)
    except (msgspec.DecodeError, UnicodeError):
        content = json.loads(_repaired(data.decode(errors="replace")), strict=False)
    if isinstance(content, list) and any(isinstance(e, dict) and "ph" in e for e in content):
        content = {"traceEvents": content}
    if not isinstance(content, dict) or "traceEvents" not in content:
        return None
    return _converted(content, Document)


def _repaired(text: str) -> str:
    """Profilers write the names of Python's frames as they are, with no care for JSON's rules."""
    text = _TEXT.sub(lambda it: it[0] if it[2] is None else it[1] + json.dumps(it[2]), text)
    text = _BACKSLASH.sub(lambda it: it[1] or r"\\", text).strip()
    # The format lets a bare list stay open, so that a program that crashes leaves a usable file.
    if text.startswith("[") and not text.endswith("]"):
        text = text.removesuffix(",") + "]"
    return text


def timed_events(events: Iterable[RawEvent]) -> Iterator[RawEvent]:
    """The events that have a duration: complete ones, and pairs of a beginning and an end."""
    halves = []
    for event in events:
        if (phase := event.get("ph")) == "X":
            yield event | {"args": event.get("args") or {}}
        elif phase in ("B", "E", "b", "e") and isinstance(event.get("ts"), int | float):
            halves.append(event)
    begun: dict[str, list[RawEvent]] = defaultdict(list)
    for event in sorted(halves, key=lambda event: event["ts"]):
        stack = begun[f"{event.get('pid')} {event.get('tid')} {event.get('id')}"]
        if event["ph"] in "Bb":
            stack.append(event)
        elif stack:
            start = stack.pop()
            yield start | {"dur": event["ts"] - start["ts"], "args": start.get("args") or {}}


def spans_of(events: Iterable[RawEvent]) -> list[Span]:
    """These timed events, checked, by their start. Of two that start together, the outer first."""
    return sorted(_converted(list(events), list[Span]), key=lambda span: (span.ts, -span.dur))


def _converted(value: Any, shape: Any) -> Any:
    try:
        return msgspec.convert(value, shape, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"this is not a sound Chrome trace or profiler file: {error}") from None
