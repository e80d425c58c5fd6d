"""Why a rank stood idle, and what all the idle time comes to."""

from pipeviz.trace.analysis import Gap
from pipeviz.trace.explanations.sentences import Explanation, Sentence, literal
from pipeviz.trace.explanations.unfinished import unfinished_work
from pipeviz.trace.run import Run
from pipeviz.trace.summary import Summary, describe_failure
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
        return unfinished_work(run, gap.rank) or ("stops", stopped)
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
