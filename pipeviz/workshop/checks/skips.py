"""Lesson 07: portals by hand, skips in a model, and the copies that portals save."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, interpolate

import pipeviz as pv
from pipeviz.engine.skip.layers import Skippable
from pipeviz.engine.skip.store import use_store
from pipeviz.workshop import models
from pipeviz.workshop.checks.running import expect_close, record_backward
from pipeviz.workshop.checks.verdict import (
    Mistake,
    StillOpen,
    Verdict,
    exercise,
    returned,
    whole_number,
)


@exercise(
    "A `pv.Portal` needs a life for `blue()` and one for `orange(phony)`. Hand blue's phony to "
    "orange: it is the only edge that tells backward to go on from orange to blue."
)
def portal(function: Callable[[Tensor, Callable[[Tensor], Tensor]], Tensor]) -> Verdict:
    """`function(x, middle)` must give `middle(x) + x`, the second `x` by way of a portal."""
    x = torch.tensor([1.0, 2.0, 3.0], requires_grad=True)
    before_middle: set[str] = set()

    def middle(main: Tensor) -> Tensor:
        before_middle.update(event.kind for event in trace.events)
        return main * 10

    with pv.record() as trace:
        output = returned(function(x, middle))
        expect_close("With a `middle` that multiplies by 10, the output", output, 11 * x)
        output.sum().backward()
    made = {event.kind for event in trace.events}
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
        raise Mistake(f"{mistake} Backward must pass orange, and then blue.", picture) from None
    run_back = {event.kind for event in trace.events if event.phase == "backward"}
    if not {"portal_blue", "portal_orange"} <= run_back:
        raise Mistake("The portal is not used: add what `orange` returns, not `x`.", picture)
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


@exercise(
    "Without a portal, a skip is copied at every boundary between the stage that stashes it and "
    "the stage that pops it. With one, it is copied once. Each micro-batch has its own skips."
)
def copies_saved(copies: int) -> Verdict:
    """`copies` must be how many forward copies of skips portals save, in a deep U-Net."""
    answer, traces = whole_number(copies, least=0), []
    for without in ["portals"], []:
        settings: dict[str, Any] = {"chunks": 4, "checkpoint": "never", "without": without}
        pipe = pv.GPipe(models.unet(depth=3), [2, 2, 2, 2], devices="cpu", **settings)
        traces.append(record_backward(pipe, *models.unet_batch(rows=4)))
    carried, direct = map(_copies_of_skips, traces)
    if answer != carried - direct:
        raise Mistake(
            f"With portals, the forward pass copies a skip {direct} times. Without them it is "
            f"{'more' if answer < carried - direct else 'fewer'} than {direct} + {answer}. "
            "Here are one micro-batch's skips:",
            pv.plot_portals(traces[-1], microbatch=0),
        )
    return Verdict(
        "right",
        f"{carried} copies without portals, {direct} with. Backward saves as many again.",
    )


def _copies_of_skips(trace: pv.Trace) -> int:
    return sum(
        1 if event.kind == "portal_copy" else len(event.details.get("carried", []))
        for event in trace.events
        if event.phase == "forward" and event.kind in ("copy", "portal_copy")
    )
