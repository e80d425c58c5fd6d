"""What the explorer's timeline draws on and around its boxes, as the static pictures do."""

from collections.abc import Sequence
from typing import Any

from pipeviz.schedules.kinds import KINDS
from pipeviz.trace.axes import Task, sends_among
from pipeviz.trace.playback import Playback
from pipeviz.trace.run import Run
from pipeviz.views.marks import by_end, mark, mark_keys, marks_by_task
from pipeviz.views.timeline.lanes import (
    SECOND_COPY_KEY,
    SECOND_STAGE_KEY,
    every_second_stage,
    is_on_second_copy,
    kind_keys,
)
from pipeviz.views.timeline.overlays import (
    PAIR_KEY,
    SEND_KEYS,
    VERSION_KEYS,
    has_versions,
    send_role,
    version_spans,
)


def marks_and_keys(run: Run) -> dict[str, Any]:
    """The names of each task's marks, the shapes of each mark, and the legend's entries."""
    by_task = marks_by_task(run)
    marks, names = {}, set()
    for index, event in enumerate(run.events if by_task or run.failure or run.is_marked else ()):
        own: list[str] = []
        if event.action and event.kind != "backward_weight":
            own += by_task.get((event.stage, event.microbatch, event.phase), ())
        if "early" in event.details:
            own.append("early")
        if event.action and "error" in event.details:
            own.append("failure")
        if own:
            marks[index] = dict(zip(("start", "end"), by_end(own, event.phase), strict=True))
            names.update(own)

    kinds = {event.kind for event in run.events}
    keys = kind_keys([letter for letter, rule in KINDS.items() if rule.name in kinds])
    return {
        "secondStages": sorted(every_second_stage(run)),
        "marks": marks,
        "markShapes": {name: mark(name, 0, 0) for name in sorted(names)},
        "keys": keys + mark_keys(names),
        "secondStageKey": SECOND_STAGE_KEY,
    }


def special_tasks(run: Run) -> dict[str, Any]:
    """The updates, the tasks on a second copy of the model, and the overlapped pairs."""
    actions = [(at, action) for at, event in enumerate(run.events) if (action := event.action)]
    index = {action: at for at, action in actions} if run.pairs else {}
    with_copies = actions if run.replicas > 1 else ()
    return {
        "updates": [at for at, action in actions if action.rule.changes_weights],
        "onSecondCopy": [at for at, action in with_copies if is_on_second_copy(run, action)],
        "pairs": [
            (index[first], index[second])
            for first, second in run.pairs
            if first in index and second in index
        ],
    }


def overlay_columns(playback: Playback, tasks: Sequence[Task]) -> dict[str, Any]:
    """The versions and the sends on the axis of `tasks`, and the legend's entries for overlays."""
    run = playback.run

    def index(task: Task) -> int:
        return playback.index[id(task.event)]

    versions = version_spans(tasks) if has_versions(tasks) else []
    sends = sends_among(run, tasks, run.costs.transfer)
    roles = set(map(send_role, sends))
    return {
        "versions": versions,
        "sends": [
            (index(it.sender), index(it.receiver), it.start, it.end, send_role(it)) for it in sends
        ],
        "versionKeys": [VERSION_KEYS[stale] for stale in sorted({it.is_stale for it in versions})],
        "keys": [SECOND_COPY_KEY] * (run.replicas > 1)
        + [PAIR_KEY] * bool(run.pairs)
        + [key for role, key in SEND_KEYS.items() if role in roles],
    }
