"""Lesson 11: a job on two processes, and a model that the learner brings."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

import pipeviz as pv
from pipeviz.trace.wording import counted
from pipeviz.views.drawing.picture import Picture
from pipeviz.workshop.checks.running import Loss, expect_close, plain_step
from pipeviz.workshop.checks.verdict import Mistake, Verdict, exercise, returned
from pipeviz.workshop.models import gpt_loss

Experiment = tuple[pv.GPipe, Any, Any, Loss]  # a pipe, a batch, its targets and a loss


@exercise(
    "Call `pv.distributed.run` as above, with the same model and batch, and a schedule from "
    "lesson 10. `balance` has a number for each stage, and a rank may hold one stage or two."
)
def two_processes(model: nn.Sequential, x: Any, y: Any, run_job: Callable[[], Any]) -> Verdict:
    """`run_job()` must take a step on two processes, rightly, and idle less than 1F1B."""
    result = returned(run_job())
    trace = getattr(result, "trace", None)
    if trace is None or trace.run.source != "distributed":
        raise Mistake("Return all that `pv.distributed.run` returns: trace, loss and gradients.")
    if trace.run.ranks != 2:
        stages, each = len(trace.run.stages), len(trace.run.stages) // trace.run.ranks
        raise Mistake(
            f"This schedule gives each process {counted(each, 'stage')}, so your "
            f"{counted(stages, 'stage')} ran on {trace.run.ranks} and not on 2. Cut the model into "
            f"{2 * each} stages with `balance`."
        )
    loss, gradients = plain_step(model, x, y, gpt_loss)
    try:
        expect_close("The loss", result.loss, loss)
        for name, gradient in gradients.items():
            expect_close(f"The gradient of {name}", result.gradients.get(name), gradient)
    except Mistake as mistake:
        raise Mistake(f"{mistake} Use `model`, `x`, `y` and the loss from above.") from None

    idle = trace.summary().bubble_fraction
    baseline = pv.simulate(pv.Schedule.named("1f1b", 2, trace.run.microbatches))
    outcome = (
        f"The plain model's loss and gradients, with {idle:.1%} idle clocks; 1F1B has "
        f"{baseline.summary().bubble_fraction:.1%} with as many micro-batches."
    )
    if idle >= baseline.summary().bubble_fraction:
        if trace.run.microbatches == 1:
            why = "One micro-batch leaves nothing to overlap."
        else:
            why = (
                "That is no smaller. Another order of the same Fs and Bs only moves the bubble, "
                "and more micro-batches help 1F1B just as much. What made it shrink in lesson 10?"
            )
        raise Mistake(f"{outcome} {why}", pv.plot_timeline(trace))
    return Verdict("right", outcome, pv.plot_timeline(trace))


_ROW_BY_ROW = (
    "Dropout and BatchNorm differ in micro-batches: call `pipe.eval()` to compare the rest."
)


@exercise(f"Make your model and a batch, and call `pv.pipeline` on the two. {_ROW_BY_ROW}")
def own_class(build: Callable[[], Experiment]) -> Verdict:
    """`build()` must give a pipeline that equals the `forward` of the learner's own class."""
    pipe, x, y, loss_fn = _experiment(build, "the pipe from `pv.pipeline`")
    if pipe._model is None:
        raise Mistake(
            "This pipe was made from a list of layers, so there is no class to compare it with. "
            "Such a list loses what `forward` does between the layers. Use `pv.pipeline`."
        )
    return _equals_its_model(pipe, x, y, loss_fn, pv.plot_model(pipe, x))


@exercise(
    "List the layers in an `nn.Sequential`, and let `pv.balance_by_size(2, model, x)` cut it. "
    + _ROW_BY_ROW
)
def own_model(build: Callable[[], Experiment]) -> Verdict:
    """Like `own_class`, but a Sequential's `GPipe` will do. Older copies of the lesson call it."""
    return _equals_its_model(*_experiment(build, "a `pv.GPipe`"))


def _experiment(build: Callable[[], Experiment], pipe_wanted: str) -> Experiment:
    built = returned(build())
    if not (isinstance(built, Sequence) and len(built) == 4 and isinstance(built[0], pv.GPipe)):
        raise Mistake(
            f"Return four things: {pipe_wanted}, a batch, its targets and a loss function."
        )
    if isinstance(loss_fn := built[3], type):
        raise Mistake(f"`{loss_fn.__name__}` is a class. Return `{loss_fn.__name__}()`.")
    return built


def _equals_its_model(
    pipe: pv.GPipe, x: Any, y: Any, loss_fn: Loss, cut: Picture | None = None
) -> Verdict:
    """If it does, the verdict shows `cut`, or without one the timeline."""
    plain = "the plain model" if pipe._model is None else f"your `{type(pipe._model).__name__}`"
    comparison = pv.verify(pipe, x, y, loss_fn)
    if not comparison:
        first = next(row for row in comparison.rows if not row.ok)
        raise Mistake(
            f"The {first.kind} `{first.name}` differs from that of {plain} by up to "
            f"{first.error:.2g}. {comparison.reason or ''}"
        )
    weights = [weight for weight in pipe.parameters() if weight.requires_grad]
    with pv.record() as trace:  # not backward(), which would add to the learner's `.grad`
        torch.autograd.grad(loss_fn(pipe._call(x), y), weights, allow_unused=True)
    if len(trace.run.stages) < 2 or trace.run.microbatches < 2:
        raise Mistake(
            "Nothing overlaps yet: use 2 or more stages, and 2 or more `chunks`.",
            pv.plot_timeline(trace),
        )
    outcome = f"All {len(comparison.rows)} outputs, gradients and buffers match those of {plain}."
    if cut:
        return Verdict("right", f"{outcome} It was cut like this:", cut)
    return Verdict(
        "right",
        f"{outcome} With a device for each stage, it would run like this:",
        pv.plot_timeline(trace, "projected"),
    )
