"""What a task of another engine does. We know its kind and its times, and claim nothing more."""

from collections.abc import Container, Iterator

from pipeviz.schedules.actions import Action
from pipeviz.schedules.kinds import NEXT, OWN, PREVIOUS, Kind
from pipeviz.trace.axes import Task
from pipeviz.trace.explanations.sentences import literal

_ADVICE = {
    "before": "It ran before {need}, whose result it needs. Either the engine gave it an old or a "
    "missing tensor, or a pv.task has the wrong numbers.",
    "during": "It began before {need} had ended, whose result it needs. If one of the two sends or "
    "receives inside pv.task, move that out of the block, so that the wait shows as a bubble.",
    "without": "It needs the result of {need}, which is not in this record. Either that never "
    "ran, or it was not marked, or a pv.task has the wrong numbers.",
}


def explain_marked(task: Task, present: Container[Action]) -> str:
    """The reason for a marked task, as a template. `present` has all the run's actions."""
    details = task.event.details
    if early := details.get("early"):
        return _ADVICE[early].format(need=literal(details.get("early_for")))
    parts = list(_neighbours(task.action, present))
    if details.get("inferred"):
        parts.append("It has no pv.task: it is where autograd ran nodes that F{microbatch} made.")
    return " ".join(parts)


def _neighbours(action: Action, present: Container[Action]) -> Iterator[str]:
    """Which tasks an action needs, and which need it."""
    (stage, _, microbatch), rule = action, action.rule

    def has(offset: int, *kinds: Kind) -> bool:
        return any(Action(stage + offset, kind, microbatch) in present for kind in kinds)

    if rule.phase == "forward":
        yield f"It needs the output of stage {stage - 1}." if stage else "It needs no other task."
        if has(NEXT, "F"):
            yield f"Stage {stage + 1} needs its result."
        if has(OWN, "R"):
            yield "The engine runs it again later, as R{microbatch}."
        if not has(OWN, "B", "I"):
            yield "No backward task for it was recorded."
    elif rule.phase == "recompute":
        yield "The forward runs again, so that the backward task has its activations."
    elif rule.is_put_off:
        yield "It finishes what I{microbatch} put off. No other stage waits for it."
    else:
        given = f"stage {stage + 1}" if has(NEXT, "B", "I") else "outside the recorded tasks"
        yield f"It takes its gradient from {given}."
        if has(PREVIOUS, "B", "I"):
            yield f"Stage {stage - 1} needs the gradient that it makes."
        if has(OWN, "W"):
            yield "The weight gradients are put off to W{microbatch}."
