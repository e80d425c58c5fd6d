"""Which weights a task uses, what an update does, and why a gradient can be stale."""

from collections.abc import Sequence

from pipeviz.trace.axes import Task
from pipeviz.trace.run import Run
from pipeviz.trace.versions import newest_versions, version_of
from pipeviz.trace.wording import counted

_RULES = {
    "flush": "It waits until every rank has ended the step: that is the flush.",
    "local": "It does not wait for the other stages to end the step (the optimizer bypass).",
    "stash": "There is no flush, so older versions stay stashed for the micro-batches in flight.",
    "2bw": "There is no flush. The next step still uses the version before, so two are kept.",
}


class WeightsExplainer:
    """Sentences about weight versions. Tasks go by their position, as in `TaskExplainer`."""

    def __init__(self, run: Run, tasks: Sequence[Task]) -> None:
        self._run, self._tasks = run, tasks
        self._newest = newest_versions(tasks)
        self._of_forward = {
            (task.action.stage, task.action.microbatch): version_of(task)
            for task in tasks
            if task.action.rule.takes_memory
        }

    def update(self, position: int) -> str:
        """What an update does."""
        task, old = self._tasks[position], self._newest[position]
        parts = [
            "The optimizer applies the gradients that have come in since its last turn, and turns "
            f"version {old} of the weights into version {version_of(task) or old + 1}.",
            _RULES.get(self._run.settings.get("update", ""), ""),
        ]
        if len(self._run.stages[task.action.stage].ranks) > 1 and not self._run.is_marked:
            parts.append("The copies of this stage add up their gradients first, and stay equal.")
        return " ".join(filter(None, parts))

    def version(self, position: int) -> str:
        """Which version any other task uses, and what follows from that."""
        task, newest = self._tasks[position], self._newest[position]
        (stage, _, microbatch), version = task.action, version_of(task)
        if version is None:
            return ""
        uses = f"It uses version {version} of the weights"
        of_forward = self._of_forward.get((stage, microbatch))
        if of_forward not in (None, version):
            return (
                f"{uses}, but its forward used version {of_forward}. Mixing two versions gives "
                "the true gradient of neither: that is what stashing prevents."
            )
        if version >= newest:
            return f"{uses}, the newest."
        if task.action.rule.takes_memory:
            return f"{uses}, although version {newest} exists: its gradient will be stale."
        return (
            f"{uses}, as its forward did, but the newest is version {newest}. Its gradient is "
            f"stale by {counted(newest - version, 'update')}: it will change weights that it was "
            "not computed with."
        )
