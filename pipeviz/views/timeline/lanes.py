"""Draws tasks as boxes along one lane per rank; too many to tell apart fold into shares of time."""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from math import inf
from operator import sub
from statistics import median

from msgspec.structs import replace

from pipeviz.schedules.actions import Action
from pipeviz.schedules.kinds import KINDS, Kind, Phase
from pipeviz.trace.axes import Task
from pipeviz.trace.explanations.sentences import rank_names
from pipeviz.trace.run import Run
from pipeviz.views.captions import numbered
from pipeviz.views.charts import LABELS, step_areas
from pipeviz.views.drawing.geometry import tagged
from pipeviz.views.drawing.lettering import shortened
from pipeviz.views.drawing.page import MARGIN, WIDTH, Key, fill_key
from pipeviz.views.drawing.shapes import Box, Ref, Shape, Text, TimeScale
from pipeviz.views.drawing.theme import PATTERNS, TASK_ROLES
from pipeviz.views.marks import MARK, by_end, mark, mark_keys, marks_by_task, meaning
from pipeviz.views.timeline.labels import Labels
from pipeviz.views.timeline.overlays import (
    UPDATE_BAR,
    VERSION_ROW,
    LaneFrame,
    Overlay,
    alarms,
    pair_outlines,
    send_arrows,
    update_bar,
    version_rows,
)

_WIDEST = 1800
_PER_TASK = 24  # pixels of width that each task of a rank would like, on average
FOLDED_NOTE = "Too many tasks to tell apart: each slice of a lane shows how its time was shared."
_THINNEST = 3  # pixels per task, below which a lane folds
_MOST_BOXES = 12_000
_SLICE = 4  # pixels of a folded lane that share one bar


def kind_keys(kinds: Container[Kind], *, bars: bool = True) -> list[Key]:
    """The legend's entries for these kinds of task. Updates are `bars`, or boxes like the rest."""
    bar = Box(-UPDATE_BAR / 2, -7, UPDATE_BAR, 14, "update", radius=1)
    labels = {kind: f"{kind} {rule.title}" for kind, rule in KINDS.items() if kind in kinds}
    return [
        Key([bar], label)
        if bars and KINDS[kind].changes_weights
        else fill_key(TASK_ROLES[kind], label)
        for kind, label in labels.items()
    ]


class Lanes:
    """The `shapes` and the legend's `keys` of the tasks in a frame; `plain` leaves out marks.

    With `versions`, there must be room below each lane for a row of weight versions. With a
    `transfer` time, there must be room between the lanes for the sends.
    """

    def __init__(
        self,
        run: Run,
        tasks: Sequence[Task],
        frame: LaneFrame,
        plain: bool = False,
        versions: bool = False,
        transfer: float = 0,
    ) -> None:
        scale = frame.scale
        shown = [task for task in tasks if task.end >= scale.start and task.start <= scale.end]
        bars = [task for task in shown if _is_bar(task, scale)]
        room = (scale.right - scale.left) * run.ranks
        present = {task.action.kind for task in shown}
        self.kinds = [kind for kind in KINDS if kind in present]
        self.folded = len(shown) - len(bars) > min(room / _THINNEST, _MOST_BOXES)
        self.shapes: list[Shape] = []
        self.keys = kind_keys(self.kinds, bars=bool(bars))
        if self.folded:
            self.shapes += _shares(shown, self.kinds, frame)
        else:
            with_versions = frame._replace(height=frame.height + VERSION_ROW * versions)
            sends = send_arrows(run, tasks, transfer, with_versions)
            self.shapes += sends.shapes  # they pass behind the boxes
            self._add(_boxes(run, shown, self.kinds, frame, plain))
            self._add(pair_outlines(run, tasks, frame))
            self._add(alarms("early", (it for it in shown if "early" in it.event.details), frame))
            if versions:
                self._add(version_rows(tasks, frame))
            self.keys += sends.keys
        if len(bars) <= room / (3 * UPDATE_BAR):  # more would hide the work
            self.shapes += [update_bar(task, frame) for task in bars]
        if run.failure:
            failed = [task for task in shown if task.action == run.failure.action]
            self._add(alarms("failure", failed[-1:], frame))

    def _add(self, overlay: Overlay) -> None:
        self.shapes += overlay.shapes
        self.keys += overlay.keys


def _boxes(
    run: Run, tasks: Sequence[Task], kinds: list[Kind], frame: LaneFrame, plain: bool
) -> Overlay:
    """Each task's box, with its label and its marks."""
    boxes = [(task, box) for task in tasks if (box := _box(task, frame))]
    # Patterned boxes go last and together, which lets matplotlib draw them at once.
    shapes: list[Shape] = [*sorted((box for _, box in boxes), key=lambda box: box.fill in PATTERNS)]
    forward_widths = [box.width for task, box in boxes if task.event.phase == "forward"]
    is_cramped = frame.height < 28 or median(forward_widths or [inf]) < MARK + 2
    marks = {} if plain or is_cramped else marks_by_task(run)
    underlined = every_second_stage(run) if frame.height >= 16 else set()
    label, drawn_marks, has_second_copy = Labels(run, kinds, frame.height), set[str](), False
    for (action, *_, event), box in _uncovered(boxes):
        ref, marked = Ref(str(action)), bool(marks) and box.width >= MARK + 2
        if action.stage in underlined:
            shapes.append(_underline(box, action.kind, ref))
        if is_on_second_copy(run, action) and box.width >= 4:
            shapes.append(_pale(box, ref))
            box, has_second_copy = replace(box, fill="background"), True
        shapes += label(action, box, ref, marked)
        if marked and not action.rule.is_put_off:
            names = marks.get((action.stage, action.microbatch, event.phase), [])
            names = names[: int((box.width - 2) // MARK)]
            drawn_marks.update(names)
            shapes += _marks(names, event.phase, box, ref)
    keys = [SECOND_STAGE_KEY] * bool(underlined) + [SECOND_COPY_KEY] * has_second_copy
    return Overlay(shapes, keys + mark_keys(drawn_marks))


def _uncovered(boxes: Sequence[tuple[Task, Box]]) -> Iterator[tuple[Task, Box]]:
    """The boxes that have room for a label: measured tasks may overlap, but labels must not."""
    free_from: dict[int, float] = defaultdict(float)
    # A recompute is drawn over the backward that called it, and may hide that one's middle.
    on_top = {
        (task.action.stage, task.action.microbatch): task
        for task, _ in boxes
        if task.event.phase == "recompute"
    }
    for task, box in boxes:
        over = on_top.get((task.action.stage, task.action.microbatch), task)
        is_hidden = over is not task and over.start < (task.start + task.end) / 2 < over.end
        if box.x >= free_from[task.rank] and not is_hidden:
            free_from[task.rank] = box.x + box.width
            yield task, box


def width_for(tasks_per_rank: float) -> float:
    """A picture's width: a notebook's column, or more if that lets the tasks be told apart."""
    wanted = LABELS + _PER_TASK * tasks_per_rank
    if wanted < 1.5 * WIDTH or wanted > 8 * _WIDEST:  # it fits, or it folds at any width
        return WIDTH
    return round(min(wanted, _WIDEST))


def lane_names(run: Run, frame: LaneFrame) -> list[Shape]:
    """Each lane's name at its left; when lanes are thinner than text, only every few."""
    shapes: list[Shape] = []
    height, room = frame.height, LABELS - 4 - MARGIN
    size, last = min(12, max(9, height)), -99.0
    for name, held, top in zip(rank_names(run), _stages_by_rank(run), frame.tops, strict=True):
        y, stages = top + height / 2, numbered("stage", held)
        if stages != name and height >= 24:
            shapes.append(Text(MARGIN, y - 6, name, bold=True))
            shapes.append(Text(MARGIN, y + 7, shortened(stages, room, 10), "muted", 10))
        elif y - last >= size + 1:
            shapes.append(Text(MARGIN, y, name, size=size, bold=True))
            last = y
    return shapes


def _is_bar(task: Task, scale: TimeScale) -> bool:
    if not task.action.rule.changes_weights:
        return False
    return scale.x(task.end) - scale.x(task.start) <= UPDATE_BAR


def _box(task: Task, frame: LaneFrame) -> Box | None:
    """None for an update's bar, and for a task that only touches the window."""
    left, right = frame.scale.x(task.start), frame.scale.x(task.end)
    if _is_bar(task, frame.scale) or (left == right and task.start < task.end):
        return None
    gap = min(1.5, (right - left) / 8)
    width = max(right - left - gap, 1)
    name, fill = str(task.action), TASK_ROLES[task.action.kind]
    if fill in PATTERNS and width < 4:  # without its stripes, the pale ground would not show
        fill = f"{fill}_pattern"
    place = left + gap / 2, frame.tops[task.rank], width, frame.height
    return Box(*place, fill, radius=min(4, width / 6), ref=Ref(name, body=True), tip=name)


def _stages_by_rank(run: Run) -> list[list[int]]:
    held: list[list[int]] = [[] for _ in range(run.ranks)]
    for number, stage in enumerate(run.stages):
        for rank in stage.ranks:
            held[rank].append(number)
    return held


def every_second_stage(run: Run) -> set[int]:
    """The stages whose tasks are underlined, to tell them from the others of their rank."""
    held = [0] * run.ranks  # of the first copy: a second has a look of its own
    second = set()
    for number, stage in enumerate(run.stages):
        if held[stage.rank] % 2:
            second.add(number)
        held[stage.rank] += 1
    return second


def is_on_second_copy(run: Run, action: Action) -> bool:
    """Whether a task uses another copy of its stage than micro-batch 0 does."""
    return run.rank_of(action.stage, action.microbatch) != run.stages[action.stage].rank


def _pale(box: Box, ref: Ref | None) -> Box:
    """Laid over a box, it leaves a rim in the box's colour, and a tint inside."""
    rim = min(1.5, box.width / 6, box.height / 6)
    inside = box.x + rim, box.y + rim, box.width - 2 * rim, box.height - 2 * rim
    return Box(*inside, "background", radius=max(box.radius - rim, 0), opacity=0.8, ref=ref)


def _underline(box: Box, kind: Kind, ref: Ref | None) -> Box:
    place = box.x + box.width / 6, box.y + box.height - 4, box.width * 2 / 3, 2
    return Box(*place, f"on_{TASK_ROLES[kind]}", opacity=0.8, ref=ref)


_SAMPLE = Box(-9, -6, 18, 12, "forward", radius=2)
SECOND_COPY_KEY = Key([_SAMPLE, _pale(_SAMPLE, None)], "second copy of the model")
SECOND_STAGE_KEY = Key([_SAMPLE, _underline(_SAMPLE, "F", None)], "every second stage of a rank")


def _marks(names: list[str], phase: Phase, box: Box, ref: Ref) -> Iterator[Shape]:
    """A row along the top of the box, each at that end of the task where it happens."""
    edges = (box.x + 1, +1), (box.x + box.width - 1, -1)
    for row, (edge, direction) in zip(by_end(names, phase), edges, strict=True):
        for place, name in enumerate(row):
            x = edge + direction * MARK * (place + 0.5)
            yield from tagged(mark(name, x, box.y + MARK / 2 + 1), ref, meaning(name))


def _shares(tasks: Sequence[Task], kinds: list[Kind], frame: LaneFrame) -> Iterator[Shape]:
    """For each slice of each lane, a bar of how its time was spent. What stays empty was idle."""
    scale, tops, height = frame
    slices = max(1, int((scale.right - scale.left) / _SLICE))
    width = (scale.right - scale.left) / slices
    per_time = slices / (scale.end - scale.start)
    spent: dict[tuple[int, Kind], list[float]] = defaultdict(lambda: [0.0] * (slices + 1))
    for action, rank, start, end, _ in tasks:
        begin = max((start - scale.start) * per_time, 0)
        finish = min((end - scale.start) * per_time, slices)
        shares = spent[rank, action.kind]
        if int(begin) == int(finish):  # most tasks lie inside one slice
            shares[int(begin)] += finish - begin
            continue
        for each in range(int(begin), int(finish) + 1):
            shares[each] += min(finish, each + 1) - max(begin, each)
    edges = [scale.left + each * width for each in range(slices + 1)]
    for rank, top in enumerate(tops):
        # Measured tasks may overlap, and must not overflow their lane.
        free, heights = [1.0] * slices, {}
        for kind in kinds:
            shares = list(map(min, spent[rank, kind], free))
            free = list(map(sub, free, shares))
            heights[TASK_ROLES[kind]] = [share * height for share in shares]
        yield from step_areas(edges, top + height, heights)
