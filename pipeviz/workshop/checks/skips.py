"""Lesson 07: portals by hand, skips in a model, and the copies that portals save."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, interpolate

import pipeviz as pv
from pipeviz.engine.skip.layers import Skippable
from pipeviz.engine.skip.store import use_store
from pipeviz.views.drawing.picture import Picture
from pipeviz.workshop import models
from pipeviz.workshop.checks.running import expect_close, record_backward, with_commas
from pipeviz.workshop.checks.verdict import (
    Mistake,
    StillOpen,
    Verdict,
    exercise,
    refuse_blanks,
    returned,
    whole_number,
)


@exercise(
    "The cell above makes a portal and uses both its ends. The phony is the only edge that tells "
    "backward to go on from orange to blue."
)
def portal(function: Callable[[Tensor, Callable[[Tensor], Tensor]], Tensor]) -> Verdict:
    """`function(x, middle)` must give `middle(x) + x`, the second `x` by way of a portal."""
    x = torch.tensor([1.0, 2.0, 3.0], requires_grad=True)
    before_middle: set[str] = set()

    def middle(main: Tensor) -> Tensor:
        if not main.numel():
            raise Mistake("`middle` needs `x` itself. A phony is empty, and is only for `orange`.")
        before_middle.update(event.kind for event in trace.events)
        return main * 10

    with pv.record() as trace:
        output = returned(function(x, middle))
        expect_close("With a `middle` that multiplies by 10, the output", output, 11 * x)
        output.sum().backward()
    in_forward = [event for event in trace.events if event.phase == "forward"]
    made = {event.kind for event in in_forward}
    if not {"portal_blue", "portal_orange"} <= made:
        raise Mistake("The value is right, but `x` did not go in at blue and come out at orange.")
    if "portal_blue" not in before_middle or "portal_orange" in before_middle:
        raise Mistake(
            "The value is right, but `x` was not inside the portal while `middle` ran. "
            "Call `blue` before `middle`, and `orange` after it."
        )
    picture = pv.plot_graph(trace)
    try:
        expect_close("The gradient of `x`", x.grad, torch.full_like(x, 11))
    except Mistake as mistake:
        raise Mistake(
            f"{mistake} Backward cannot get from orange to blue: orange needs blue's phony.",
            picture,
        ) from None
    run_back = {event.kind for event in trace.events if event.phase == "backward"}
    if not {"portal_blue", "portal_orange"} <= run_back:
        raise Mistake("The portal is not used: add what `orange` returns, not `x`.", picture)
    lives = {e.details["portal"]: e.details["lives"] for e in in_forward if "lives" in e.details}
    if left := max(lives.values()):
        raise Mistake(
            f"Value and gradient are right, but the portal has {left} of its lives left after "
            "orange, so it never lets go of its tensor: a leak. Give it no more than it will spend."
        )
    return Verdict("right", "The tensor went through the portal, and its gradient back.", picture)


@exercise(
    "Do for `Down` and `Up` what `Early` and `Late` do at the top of this lesson: a "
    "`@pv.skippable(...)` above the class, and a `yield` in its forward. Then isolate `down1` and "
    "`up1` in one namespace, and `down2` and `up2` in another."
)
def unet_skips(model: nn.Sequential) -> Verdict:
    """Each of down1, down2, up2, up1 must hand its skip to its partner, in a pipeline too."""
    if not any(isinstance(layer, Skippable) for layer in model):
        raise StillOpen("No layer is `@pv.skippable` yet. Fill each `...`, and run the cell again.")
    _expect_pairs(*model)
    pipe = pv.GPipe(model, [1, 1, 1, 1], devices="cpu", chunks=2, checkpoint="never")
    x, y = models.unet_batch(rows=4, size=8)
    down1, down2, up2, up1 = (next(layer.children()) for layer in model)
    skip1 = down1(x).relu()
    skip2 = down2(avg_pool2d(skip1, 2)).relu()
    middle = up2(interpolate(avg_pool2d(skip2, 2), scale_factor=2) + skip2)
    expected = up1(interpolate(middle, scale_factor=2) + skip1)

    with use_store({}):  # an answer that fails halfway leaves no stashed tensor behind
        expect_close("The output", model(x), expected)
    model.zero_grad()
    trace = record_backward(pipe, x, y)
    (gradient,) = torch.autograd.grad((expected - y).square().mean(), list(down1.parameters())[:1])
    expect_close("The gradient of down1", next(down1.parameters()).grad, gradient)
    return Verdict("right", "Both skips reach their partners, by portal.", pv.plot_portals(trace))


def _expect_pairs(down1: Any, down2: Any, up2: Any, up1: Any) -> None:
    if not getattr(down1, "stashable_names", ()):
        raise Mistake("`Down` does not declare what it stashes, in a `@pv.skippable` above it.")
    if not getattr(up1, "poppable_names", ()):
        raise Mistake("`Up` does not declare what it pops, in a `@pv.skippable` above it.")
    stashed = [{each.skip_key(name) for name in each.stashable_names} for each in (down1, down2)]
    popped = [{each.skip_key(name) for name in each.poppable_names} for each in (up1, up2)]
    if stashed[0] == stashed[1]:
        raise Mistake("Both pairs use one name in one namespace: isolate each pair in its own.")
    if stashed == popped[::-1]:
        raise Mistake("The pairs are crossed: `down1` stashes for `up2`, and `down2` for `up1`.")
    if stashed != popped and set(down1.stashable_names) == set(up1.poppable_names):
        raise Mistake("A `Down` and its `Up` are in different namespaces, so they never meet.")


_COPIES_HINT = (
    "Without a portal, a skip is copied at every boundary between the stage that stashes it and "
    "the stage that pops it. With one, it is copied once. Each micro-batch has its own skips."
)
_MICROBATCHES = 4


@exercise(_COPIES_HINT)
def copies_saved_per_skip(saved: Mapping[str, int]) -> Verdict:
    """`saved` must say, for the layer that stashes each skip, how many copies its portal saves."""
    if not isinstance(saved, Mapping):
        raise Mistake('Give a number for each skip, as in `saved["down1"] = ...`.')
    refuse_blanks(*saved.values())
    carried, direct, picture = _count_copies()
    for layer in carried:
        answer = whole_number(saved.get(layer), least=0)
        if fault := _miscount(answer, carried[layer], direct[layer]):
            raise Mistake(f"`{layer}`: {fault} Here are one micro-batch's skips:", picture)
    return Verdict(
        "right",
        f"{with_commas(carried.values())} copies without portals, {with_commas(direct.values())} "
        "with. The longer a skip, the more its portal saves. Backward saves as many again.",
    )


@exercise(_COPIES_HINT)
def copies_saved(copies: int) -> Verdict:
    """Like `copies_saved_per_skip`, for all skips together. Older copies of the lesson call it."""
    answer = whole_number(copies, least=0)
    carried, direct, picture = _count_copies()
    if fault := _miscount(answer, carried.total(), direct.total()):
        raise Mistake(f"{fault} Here are one micro-batch's skips:", picture)
    return Verdict(
        "right",
        f"{carried.total()} copies without portals, {direct.total()} with: the longest skip saves "
        "the most, and the shortest none. Backward saves as many again.",
    )


def _miscount(answer: int, carried: int, direct: int) -> str | None:
    saved = carried - direct
    known_mistakes = {
        2 * saved: "Count the forward pass only.",
        direct: "That is how many copies a portal still makes, not how many it saves.",
        carried // _MICROBATCHES: "That is one micro-batch's copies without portals.",
        carried: "That is how many copies there are without portals. A portal makes some too.",
        saved // _MICROBATCHES: "That is what one micro-batch saves, and there are more.",
        saved: None,
    }
    otherwise = "Count the boundaries that a skip crosses, and not the stages that it touches."
    return known_mistakes.get(answer, otherwise)


@functools.cache
def _count_copies() -> tuple[Counter[str], Counter[str], Picture]:
    """The forward copies of each layer's skip, without portals and with them, in real runs."""
    traces = []
    for without in ["portals"], []:
        settings: dict[str, Any] = {"checkpoint": "never", "without": without}
        pipe = pv.GPipe(models.unet(3), [2] * 4, devices="cpu", chunks=_MICROBATCHES, **settings)
        traces.append(record_backward(pipe, *models.unet_batch(rows=4)))
    return _copies(traces[0]), _copies(traces[1]), pv.plot_portals(traces[1], microbatch=0)


def _copies(trace: pv.Trace) -> Counter[str]:
    """The skips share a name, so their numbers of channels tell them apart."""
    layers = {8: "down1", 16: "down2", 32: "down3"}
    copies = Counter(dict.fromkeys(layers.values(), 0))
    for event in trace.events:
        if event.phase == "forward" and event.kind in ("copy", "portal_copy"):
            shapes = event.details["shapes"]
            # A plain copy moves the stage's output first, and then the skips that ride along.
            skips = shapes[1:] if event.kind == "copy" else shapes
            copies.update(layers[shape[1]] for shape in skips)
    return copies
