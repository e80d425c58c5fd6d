"""Why a rank of a failed run stands idle to the end: what it had left to do, and lacked."""

from contextlib import suppress

from pipeviz.schedules.actions import Action, prerequisites
from pipeviz.schedules.kinds import KINDS
from pipeviz.schedules.schedule import Schedule
from pipeviz.trace.explanations.sentences import task_name
from pipeviz.trace.run import Run
from pipeviz.trace.timing import rows_of


def unfinished_work(run: Run, rank: int) -> tuple[str, str] | None:
    """The rank's state and the reason for it; None if it failed itself."""
    failed = run.failure.action if run.failure else None
    begun = set(run.actions)
    if failed and (failed not in begun or run.rank_of(failed.stage, failed.microbatch) == rank):
        return None
    culprit = task_name(failed) if failed else "the run"
    is_split = any(action.kind in KINDS["B"].halves for action in begun)
    rows, in_order = _planned_rows(run, is_split)
    left = [action for action in rows[rank] if action not in begun]
    if not left:
        return "has finished", f"All its tasks are done. Elsewhere, {culprit} fails."

    undone = {action for row in rows for action in row} - begun | ({failed} if failed else set())
    for action in left[:1] if in_order else left:
        lacks = [need for need in prerequisites(action, undone) if need.stage != action.stage]
        if lacks:
            subject = "Its next task" if in_order else "One of its remaining tasks"
            state, what = ("its input", "output of")
            if action.rule.takes_gradient:
                state, what = ("a gradient", "gradient from")
            return f"waits for {state}", (
                f"{subject}, {task_name(action)}, needs the {what} {task_name(lacks[0])}. "
                f"It never comes, because {'that task' if lacks[0] == failed else culprit} fails."
            )
    return "waits for its turn", (
        f"{task_name(left[0])} has all that it needs, but the engine had not come to it when "
        f"{culprit} failed."
    )


def _planned_rows(run: Run, split: bool) -> tuple[list[list[Action]], bool]:
    """What each rank was to run, and whether in that order: a trace has no rows, only a name."""
    if not run.in_lockstep:
        with suppress(ValueError):  # its rows were the user's own
            held = len(run.stages) // run.ranks
            named = Schedule.named(run.schedule, run.ranks, run.microbatches, stages_per_rank=held)
            return [list(row) for row in named.rows], True
    cells = [(j, i) for i in range(run.microbatches) for j in range(len(run.stages))]
    forwards = [Action(stage, "F", microbatch) for stage, microbatch in cells]
    backwards = [action._replace(kind="I" if split else "B") for action in forwards]
    if run.in_lockstep:
        backwards.reverse()
    return rows_of(run, forwards + backwards), run.in_lockstep
