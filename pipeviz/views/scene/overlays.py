"""What the explorer's timeline draws around its boxes: updates, versions, pairs, copies, sends."""

from collections.abc import Sequence
from typing import Any

from pipeviz.trace.axes import Task, sends_among
from pipeviz.trace.playback import Playback
from pipeviz.trace.run import Run
from pipeviz.views.timeline.lanes import SECOND_COPY_KEY, is_on_second_copy
from pipeviz.views.timeline.overlays import (
    PAIR_KEY,
    SEND_KEYS,
    VERSION_KEYS,
    has_versions,
    send_role,
    version_stretches,
)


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
    run, index = playback.run, playback.index
    versions = version_stretches(tasks) if has_versions(tasks) else []
    sends = sends_among(run, tasks, run.costs.transfer)
    roles = set(map(send_role, sends))
    return {
        "versions": versions,
        "sends": [
            (
                index[id(it.sender.event)],
                index[id(it.receiver.event)],
                it.start,
                it.end,
                send_role(it),
            )
            for it in sends
        ],
        "versionKeys": [VERSION_KEYS[stale] for stale in sorted({it.is_stale for it in versions})],
        "keys": [SECOND_COPY_KEY] * (run.replicas > 1)
        + [PAIR_KEY] * bool(run.pairs)
        + [key for role, key in SEND_KEYS.items() if role in roles],
    }
