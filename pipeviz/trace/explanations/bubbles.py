"""Why a rank stood idle, and what all the idle time comes to."""

from contextlib import suppress

from pipeviz.schedules.actions import Action, prerequisites
from pipeviz.schedules.kinds import KINDS
from pipeviz.schedules.schedule import Schedule
from pipeviz.trace.analysis import Gap
from pipeviz.trace.explanations.sentences import Explanation, Sentence, literal, task_name
from pipeviz.trace.run import Run
from pipeviz.trace.summary import Summary, describe_failure
from pipeviz.trace.timing import rows_of
from pipeviz.trace.wording import BUBBLE_DEFINITION, counted, format_time


def explain_gap(run: Run, gap: Gap, rank_name: str) -> Explanation:
    """The reason for one bubble. `rank_name` is what `rank_names` calls its rank."""
    if gap.next is None:
        state, reason, microbatch = *_after_last_task(run, gap), None
    else:
        stage, kind, microbatch = gap.next.action
        state, reason = _before_task(run, gap, f"{kind}{{microbatch}}")
        if rank_name != f"stage {stage}":
            reason = reason.replace("{microbatch},", f"{{microbatch}} on stage {stage},", 1)
    return Explanation(
        Sentence(f"{rank_name.capitalize()} {state}"), Sentence(reason, microbatch, gap.waited_for)
    )


def _after_last_task(run: Run, gap: Gap) -> tuple[str, str]:
    ends = "{other}, ends at {other_end}."
    if run.stuck:
        return "stops", f"The schedule deadlocks. The last task that can run, {ends}"
    if run.failure:
        stopped = f"The run failed, so it gets no more work. The last task that ran, {ends}"
        return _unfinished_work(run, gap.rank) or ("stops", stopped)
    if run.truncated:
        return "has no more on record", f"The recording reached its limit. Its last task, {ends}"
    return "has finished", f"The pipeline is draining: the pass goes on until its last task, {ends}"


def _before_task(run: Run, gap: Gap, name: str) -> tuple[str, str]:
    assert gap.next is not None
    forward = gap.next.action.rule.phase == "forward"
    subject = f"Its {'next' if gap.start else 'first'} task, {name},"
    needed = "the output of {other}" if forward else "the gradient from {other}"
    match gap.cause:
        case "input":
            assert gap.waited_for is not None
            reason = f"{subject} needs {needed}, which ends at {{other_end}}."
            if gap.end > gap.waited_for.end:
                simulated = run.is_simulated
                reason += f" The rest of the gap is {'the transfer' if simulated else 'overhead'}."
            if not gap.start:
                return "waits for the pipeline to fill", reason
            return f"waits for {'its input' if forward else 'a gradient'}", reason
        case "transfer":
            return "waits for a transfer", (
                f"{subject} needs {needed}. That left at {{other_end}} and is still on its way."
            )
        case "flush":
            everyone = run.settings.get("update") == "flush"
            return f"waits for {'the flush' if everyone else 'the other copy'}", (
                f"It may update its weights only when {'every rank' if everyone else 'every copy'} "
                "has ended the step. The last task of that, {other}, ends at {other_end}."
            )
        case "pair":
            return "waits for an overlapped pair", (
                f"{subject} waits for {{other}}, which ends at {{other_end}}. A pair starts only "
                "when both its halves have their inputs, and hands on both results at its end."
            )
        case "lockstep":
            return "waits for the next clock", (
                f"{subject} belongs to the next clock. The forward pass moves in lockstep, so "
                "that begins only when the slowest task of this one, {other}, ends at {other_end}."
            )
        case "thread":
            why = "With parallel=False, all tasks share one thread"
            if run.settings.get("parallel") is not False:
                why = "It shares a thread with other stages"
                if run.in_lockstep and not forward:
                    why = "On the CPU, backward() runs every stage on one thread"
            return "waits for the thread", (
                f"{subject} cannot start yet. {why}, and {{other}} has it until {{other_end}}."
            )
    since = ": {other} ended at {other_end}" if gap.waited_for else ""
    spent = "Python, handing tensors over, the operating system"
    if run.across_processes:
        spent = "sending and receiving between processes, and the runtime’s own steps"
    return "loses time to overhead", (
        f"{subject} is not waiting for another task{since}. The time goes to work outside "
        f"any task: {spent}."
    )


def explain_run(run: Run, summary: Summary) -> Explanation:
    """The run as a whole: how long it took, and how much of that was bubbles."""
    if not summary.critical_path:
        reason = (
            f"No pipeline task ran here. The record has {counted(len(run.events), 'event')} "
            f"and {counted(len(run.graph.nodes), 'autograd node')}."
        )
    else:
        idle = sum(1 - use for use in summary.utilization) * summary.makespan
        total, unit = summary.makespan * run.ranks, summary.axis.unit
        reason = (
            f"It takes {format_time(summary.makespan, unit)}. Over {counted(run.ranks, 'rank')} "
            f"that makes {format_time(total, unit)}, with {format_time(idle, unit)} idle: "
            f"a bubble fraction of {summary.bubble_fraction:.1%} ({BUBBLE_DEFINITION})."
        )
    if run.failure:
        failure = literal(describe_failure(run.failure))
        return Explanation(Sentence("The run failed"), Sentence(f"{reason} {failure}"))
    return Explanation(Sentence("The whole run"), Sentence(reason))


def _unfinished_work(run: Run, rank: int) -> tuple[str, str] | None:
    """What a rank of a failed run had left to do, and lacked; None if it failed itself."""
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
