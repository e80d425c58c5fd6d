"""What each piece of plumbing does when it is made, and when autograd runs it in backward."""

from collections.abc import Callable

from pipeviz.trace.events import Event
from pipeviz.trace.explanations.sentences import (
    Explanation,
    Sentence,
    literal,
    lives_left,
    skips_named,
    tensors_named,
    tensors_of,
)
from pipeviz.trace.run import Run
from pipeviz.trace.wording import format_bytes

# A headline and a reason.
_Words = tuple[str, str]


def explain_plumbing(run: Run, event: Event) -> Explanation:
    """Explain an event that is not a pipeline's task."""
    headline, reason = _EXPLAINERS.get(event.kind, _outside_a_pipeline)(run, event)
    if error := event.details.get("error"):
        reason += f" It raised {literal(error)}"
    return Explanation(Sentence(headline), Sentence(reason, event.microbatch))


def portal_status(event: Event) -> tuple[str, str]:
    """What a portal holds after one of its events: a mark for a badge, and the same in words."""
    if event.phase == "backward":
        if event.kind == "portal_blue":
            return "", "has handed its gradient back"
        return "∇", "holds the skip’s gradient"
    lives = event.details.get("lives")
    if lives == 0:
        return "0", "has no lives left, and has let go of its tensor"
    tensor = tensors_named(tensors_of(event)) or "its tensor"
    if lives is None:
        return "•", f"holds {tensor}"
    return str(lives), f"holds {tensor}, with {lives_left(lives)}"


def _fork(run: Run, event: Event) -> _Words:
    purpose, backward = event.details.get("purpose"), event.phase == "backward"
    if purpose == "order" and event.microbatch is not None:
        later = event.microbatch + 1
        if backward:
            return "The fork lets this micro-batch’s backward begin", (
                f"Autograd could not run it before the phony came back from micro-batch {later}. "
                "That is what keeps this stage’s backward tasks in order."
            )
        return "A fork splits a phony off the output", (
            f"The phony is an empty tensor, for micro-batch {later} to join on this stage. In "
            f"backward, micro-batch {{microbatch}} must then wait here until B{later} is done."
        )
    if purpose == "recompute":
        if backward:
            return "The recompute lane meets the gradient", (
                "Autograd passes this fork only when both are there: the gradient, and the "
                "activations that the recompute made."
            )
        return "A fork opens the recompute lane", (
            "The Recompute node hangs on this phony, beside the main lane, so that in backward "
            "it comes ahead of the wait for the gradient."
        )
    if backward:
        return "The fork lets the gradient through", (
            "Autograd runs it only after everything that was joined to its phony, so what came "
            "before the fork had to wait for all of that."
        )
    return "A fork splits off a phony", (
        "The tensor goes on unchanged. The phony is empty and carries only order: in backward, "
        "whatever joins it runs before whatever made this tensor."
    )


def _join(run: Run, event: Event) -> _Words:
    purpose, backward = event.details.get("purpose"), event.phase == "backward"
    if purpose == "order" and event.microbatch is not None:
        earlier = event.microbatch - 1
        if backward:
            return f"The join sends the phony back to micro-batch {earlier}", (
                "The gradient has gone through this task’s layers. It moves on unchanged, and "
                f"the fork of micro-batch {earlier} on this stage is free to run."
            )
        return f"A join ties the input to micro-batch {earlier}", (
            f"The values do not change, but autograd now thinks that they depend on micro-batch "
            f"{earlier}. So this stage will run B{{microbatch}} before B{earlier}."
        )
    if purpose == "recompute":
        if backward:
            return "The join sets off the recompute", (
                "It passes the gradient down the main lane and an empty one down the phony lane, "
                "where the Recompute node is next."
            )
        return "A join closes the recompute lane", (
            "It ties the Recompute node to the task’s output. Autograd runs only what the loss "
            "depends on, and would otherwise never reach that node."
        )
    if backward:
        return "The join passes the gradient on", (
            "The tensor’s gradient goes through unchanged. The phony gets an empty one, which "
            "tells the node that made it that this side is done."
        )
    return "A join ties a tensor to a phony", (
        "The values do not change, but the tensor now depends on the phony, so backward must "
        "pass here before it can run the node that made the phony."
    )


def _route(event: Event) -> str:
    """Says which devices a copy connects, or that it has nothing to move."""
    source, destination = event.details.get("source"), event.details.get("destination")
    if not source or not destination:
        return ""
    if source == destination:
        return f" Both ends are on {literal(source)}, so no bytes have to move."
    size = event.details.get("bytes")
    moved = f"{format_bytes(size)} move" if isinstance(size, int) else "It moves"
    return f" {moved} between {literal(source)} and {literal(destination)}."


def _copy(run: Run, event: Event) -> _Words:
    before = f"stage {event.stage - 1}" if event.stage else "where it was"
    if event.phase == "backward":
        reason = f"The gradient takes the input’s way in reverse.{_route(event)}"
        return f"The gradient is copied back to {before}", reason
    reason = f"A stage computes on its own device, so its input goes there first.{_route(event)}"
    if carried := event.details.get("carried"):
        reason += f" Portals are off, so {skips_named(carried)} must ride along."
    return f"The input is copied from {before}", reason


def _wait(run: Run, event: Event) -> _Words:
    what = "a gradient" if event.phase == "backward" else "a tensor"
    reason = (
        "Copies and layers run on different streams. The wait keeps one from reading "
        f"{what} before the other has written it."
    )
    if event.stage is not None and run.stages[event.stage].device.startswith("cpu"):
        reason += " The CPU has no streams, so here it passes at once."
    return "One stream waits for another", reason


def _checkpoint(run: Run, event: Event) -> _Words:
    if event.phase == "backward":
        return "The gradient enters the checkpoint", (
            "The operators behind this node saved nothing in forward. They take what they need "
            "from the recompute."
        )
    return "A checkpoint keeps only the input", (
        "What the layers would have saved for backward was dropped. That saves memory now, and "
        "costs a second forward later."
    )


def _skip(event: Event) -> str:
    name = event.details.get("skip")
    return f"skip “{literal(name)}”" if name else "the tensor"


def _life_spent(event: Event) -> str:
    lives = event.details.get("lives")
    if lives is None:
        return ""
    if lives == 0:
        return " That spent the portal’s last life, so it lets go of the tensor."
    return f" That spent a life: the portal still has the tensor, with {lives_left(lives)}."


def _portal_blue(run: Run, event: Event) -> _Words:
    if event.phase == "backward":
        return f"The blue portal gives back the gradient of {_skip(event)}", (
            "The orange end left it in the portal. Here it enters the graph again, and flows to "
            "whatever made the tensor."
        )
    return f"The blue portal hides {_skip(event)}", (
        "From here autograd sees only an empty phony, so nothing between the two ends has to "
        f"carry the tensor.{_life_spent(event)}"
    )


def _portal_copy(run: Run, event: Event) -> _Words:
    if event.phase == "backward":
        reason = f"It goes straight to the blue end’s device.{_route(event)}"
        return f"The portal carries back the gradient of {_skip(event)}", reason
    reason = f"It goes straight to the orange end’s device, past any between.{_route(event)}"
    return f"The portal moves {_skip(event)}", reason


def _portal_orange(run: Run, event: Event) -> _Words:
    if event.phase == "backward":
        return f"The orange portal takes in the gradient of {_skip(event)}", (
            "No data edge leads from here to where the tensor was made. The gradient waits in "
            "the portal, and only an empty one follows the phony to the blue end."
        )
    return f"The orange portal gives out {_skip(event)}", (
        f"The tensor is back in the graph, where autograd can follow it.{_life_spent(event)}"
    )


def _release(run: Run, event: Event) -> _Words:
    return "A tensor is released", (
        "Its place in the graph stays, so backward still works. Its data is freed, unless "
        "autograd saved it for that."
    )


def _outside_a_pipeline(run: Run, event: Event) -> _Words:
    if event.kind == "recompute":
        return "A checkpointed function runs again", (
            "Its first run kept only the inputs, and backward now needs what was dropped."
        )
    return f"A {event.phase} pass runs", "It belongs to no stage or micro-batch of a pipeline."


_EXPLAINERS: dict[str, Callable[[Run, Event], _Words]] = {
    "fork": _fork,
    "join": _join,
    "copy": _copy,
    "wait": _wait,
    "checkpoint": _checkpoint,
    "portal_blue": _portal_blue,
    "portal_copy": _portal_copy,
    "portal_orange": _portal_orange,
    "release": _release,
}
