"""What a timeline draws around its boxes: updates, alarms, weight versions, pairs and sends."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from msgspec.structs import replace

from pipeviz.trace.axes import Send, Task, sends_among
from pipeviz.trace.run import Run
from pipeviz.trace.versions import newest_versions, version_of
from pipeviz.views.drawing.geometry import arrow, tagged
from pipeviz.views.drawing.lettering import text_width
from pipeviz.views.drawing.page import Key
from pipeviz.views.drawing.shapes import Box, Point, Ref, Shape, Text, TimeScale
from pipeviz.views.marks import mark, mark_keys, meaning

VERSION_ROW = 15  # the room that versions take below a lane
UPDATE_BAR = 3  # the width of an update that takes little or no time


class LaneFrame(NamedTuple):
    """Where the lanes are: time runs along `scale`, and each rank has a top."""

    scale: TimeScale
    tops: Sequence[float]
    height: float

    def shows(self, start: float, end: float) -> bool:
        """Whether some of a span of time is in view."""
        return end > self.scale.start and start < self.scale.end

    def box(self, rank: int, start: float, end: float) -> Box:
        """The rectangle that a span of time takes in a rank's lane."""
        left = self.scale.x(start)
        return Box(left, self.tops[rank], self.scale.x(end) - left, self.height)


class Overlay(NamedTuple):
    """Shapes, and the legend's entries that they need."""

    shapes: list[Shape]
    keys: list[Key]


def update_bar(task: Task, frame: LaneFrame) -> Box:
    """An update that is too short for a box. It sticks out of its lane, so that it is seen."""
    middle, name = frame.scale.x((task.start + task.end) / 2), str(task.action)
    left, top = middle - UPDATE_BAR / 2, frame.tops[task.rank]
    over = min(2, frame.height / 12)
    size = UPDATE_BAR, frame.height + 2 * over
    return Box(left, top - over, *size, "update", radius=1, ref=Ref(name, body=True), tip=name)


def alarms(name: str, tasks: Iterable[Task], frame: LaneFrame) -> Overlay:
    """A red outline on each task, and on its corner the mark "early" or "failure"."""
    shapes: list[Shape] = []
    for action, rank, start, end, _ in tasks:
        box = replace(frame.box(rank, start, end), stroke="failure", radius=4, weight=2.5)
        x = min(box.x + box.width, frame.scale.right - 7)  # an Axes would cut it in half
        shapes += tagged([box, *mark(name, x, box.y)], Ref(str(action)), meaning(name))
    return Overlay(shapes, mark_keys([name] if shapes else []))


# ---- Weight versions


def has_versions(tasks: Sequence[Task]) -> bool:
    """Whether any work comes after an update: it uses newer weights than the first, or is stale."""
    if all(version_of(task) is None for task in tasks):
        return False
    return any(span.version or span.is_stale for span in version_spans(tasks))


class VersionSpan(NamedTuple):
    """From `start` to `end`, a rank's tasks use one version of the weights."""

    rank: int
    start: float
    end: float
    version: int
    is_stale: bool


def version_spans(tasks: Sequence[Task]) -> list[VersionSpan]:
    """Every span, by rank and then by time."""
    by_task = [
        VersionSpan(task.rank, task.start, task.end, version, version < newest)
        for task, newest in zip(tasks, newest_versions(tasks), strict=True)
        if (version := version_of(task)) is not None and not task.action.rule.changes_weights
    ]
    groups = groupby(sorted(by_task), lambda each: (each.rank, each.version, each.is_stale))
    spans = (list(members) for _, members in groups)
    return [members[0]._replace(end=members[-1].end) for members in spans]


def version_rows(tasks: Sequence[Task], frame: LaneFrame) -> Overlay:
    """Below each lane, a tag for every run of tasks that use one version of the weights."""
    shapes: list[Shape] = []
    keys: dict[bool, Key] = {}
    for rank, start, end, version, is_stale in version_spans(tasks):
        if frame.shows(start, end):
            left, right = frame.scale.x(start), frame.scale.x(end)
            shapes += _tag(left, right, frame.tops[rank] + frame.height + 3, version, is_stale)
            keys[is_stale] = VERSION_KEYS[is_stale]
    return Overlay(shapes, [keys[is_stale] for is_stale in sorted(keys)])


def _tag(left: float, right: float, top: float, version: int, is_stale: bool) -> Iterator[Shape]:
    gap = min(1.5, (right - left) / 8)
    fill, tip = "stale" if is_stale else "panel", f"version {version} of the weights"
    yield Box(left + gap / 2, top, right - left - gap, 12, fill, "memory", 3, 0.6, tip=tip)
    forms = [(f"version {version}", 9, 60), (f"v{version}", 9, 2), (str(version), 8, 0.5)]
    for text, size, padding in forms:
        if text_width(text, size) + padding <= right - left - gap:
            yield Text((left + right) / 2, top + 6, text, "ink", size, "middle", tip=tip)
            return


VERSION_KEYS = {
    False: Key(list(_tag(-9, 9, -6, 1, False)), "version of the weights used"),
    True: Key(list(_tag(-9, 9, -6, 0, True)), "stale: a newer one exists"),
}


# ---- Pairs


def pair_outlines(run: Run, tasks: Sequence[Task], frame: LaneFrame) -> Overlay:
    """One outline around the two halves of each overlapped pair."""
    by_action = {task.action: task for task in tasks} if run.pairs else {}
    shapes: list[Shape] = []
    for first, second in run.pairs:
        one, other = by_action.get(first), by_action.get(second)
        if one and other and frame.shows(one.start, other.end):
            outline = _outline(frame.box(one.rank, one.start, other.end))
            shapes.append(replace(outline, tip=f"{first} and {second} overlap"))
    return Overlay(shapes, [PAIR_KEY] if shapes else [])


def _outline(box: Box) -> Box:
    weight, inset = min(2, box.height / 8), min(1, box.width / 8)
    return Box(box.x + inset, box.y, box.width - 2 * inset, box.height, None, "ink", 3, weight)


_HALVES = Box(-9, -6, 7, 12, "forward"), Box(-2, -6, 11, 12, "backward")
PAIR_KEY = Key([*_HALVES, _outline(Box(-9, -6, 18, 12))], "overlapped pair")


# ---- Sends


def send_arrows(run: Run, tasks: Sequence[Task], transfer: float, frame: LaneFrame) -> Overlay:
    """An arrow for each tensor, from where and when it leaves to where and when it arrives."""
    shapes: list[Shape] = []
    keys: dict[str, Key] = {}
    for send in sends_among(run, tasks, transfer):
        if frame.scale.start <= send.start and send.end <= frame.scale.end:
            role = send_role(send)
            tip = f"{_SENT[role]} from {send.sender.action} to {send.receiver.action}"
            # One that passes behind other lanes is faint, so that it does not seem to be theirs.
            opacity = 1 if abs(send.sender.rank - send.receiver.rank) == 1 else 0.4
            shaft, head = arrow(*_ends_of(send, frame), role, 1.2)
            shapes += [replace(shaft, tip=tip, opacity=opacity), head]
            keys[role] = SEND_KEYS[role]
    return Overlay(shapes, [keys[role] for role in sorted(keys, reverse=True)])


def send_role(send: Send) -> str:
    """The colour of a send's arrow."""
    return "backward" if send.sender.action.rule.takes_gradient else "forward"


def _ends_of(send: Send, frame: LaneFrame) -> tuple[Point, Point]:
    """The arrow joins those edges of the two lanes that face each other."""
    goes_down = send.sender.rank < send.receiver.rank
    leaves = frame.tops[send.sender.rank] + frame.height * goes_down
    arrives = frame.tops[send.receiver.rank] + frame.height * (not goes_down)
    return (frame.scale.x(send.start), leaves), (frame.scale.x(send.end), arrives)


_SENT = {"forward": "activation", "backward": "gradient"}
SEND_KEYS = {
    role: Key(arrow((-8, 0), (9, 0), role, 1.2), f"{what} on its way")
    for role, what in _SENT.items()
}
