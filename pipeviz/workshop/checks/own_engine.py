"""Lesson 13: each check puts the learner's part into `minigpipe`, and trains a model with it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

import pipeviz as pv
from pipeviz.schedules.actions import Action
from pipeviz.trace.marked.notes import early_note
from pipeviz.trace.wording import counted
from pipeviz.workshop import minigpipe
from pipeviz.workshop.checks.running import expect_close, with_commas
from pipeviz.workshop.checks.verdict import Mistake, StillOpen, Verdict, exercise, returned
from pipeviz.workshop.models import mlp, mlp_batch

Function = type[torch.autograd.Function]

_STAGES, _CHUNKS = 3, 4


@exercise(
    "Two lines: a `with pv.task(...)` that names the stage, the kind and the micro-batch, and in "
    "it the call of the stage. Its result takes the old tensor's place in `xs`."
)
def marked_loop(forward: Callable[[list[Any], list[Tensor]], Sequence[Tensor]]) -> Verdict:
    """`forward(stages, microbatches)` must run every task inside its own mark."""
    model, (x, y) = mlp(_STAGES), mlp_batch()
    with pv.record() as trace:
        output = torch.cat(list(returned(forward(list(model), list(x.chunk(_CHUNKS))))))
        if output.requires_grad:
            mse_loss(output, y).backward()
    ran = {task.action for task in trace.tasks()}
    if not ran and not output.requires_grad:
        raise StillOpen("No stage has run yet. Fill in the loop, and run the cell again.")
    if not ran:
        raise Mistake("The stages ran, but no task was marked. `pv.task` works only after `with`.")
    if not output.requires_grad:
        raise Mistake("The micro-batches come back as they went in. Keep each result in `xs`.")
    expect_close("The output", output, model(x))

    picture = pv.plot_timeline(trace)
    wanted = {Action(j, "F", i) for j in range(_STAGES) for i in range(_CHUNKS)}
    if {Action(i, "F", j) for j, _, i in wanted} <= ran:
        raise Mistake(
            f"There are {_STAGES} stages, but your marks name {_CHUNKS}. `pv.task` takes the stage "
            "first, and the micro-batch last.",
            picture,
        )
    if len(trace.passes) > 1:
        raise Mistake("Several tasks have the same mark. Each needs its own stage and micro-batch.")
    if missing := sorted(wanted - ran):
        raise Mistake(f'No task is marked as {missing[0]}. A forward\'s kind is `"F"`.', picture)
    if not {action._replace(kind="B") for action in wanted} <= ran:
        raise Mistake("Your marks are empty: call the stage inside the `with` block.", picture)
    if note := early_note(trace.run):
        raise Mistake(note, picture)
    return Verdict("right", "Your loop gives the model's output, and this is how it ran.", picture)


@exercise(
    "Fork has one input, so its backward returns one thing. Join has two, and the phony needs no "
    "gradient. No value changes anywhere."
)
def own_fork_and_join(fork: Function, join: Function) -> Verdict:
    """They must pass values and gradients on, and tie each task to the next by a phony."""
    fork, join = _checked(fork), _checked(join)
    x = torch.randn(2, 3, requires_grad=True)
    forked = fork.apply(x)
    if not isinstance(forked, tuple) or len(forked) != 2:
        raise Mistake("Fork's `forward` must return two tensors: `x`, and then the phony.")
    if forked[0].numel() == 0:
        raise Mistake("Fork's `forward` returns the phony first. It comes second.")
    expect_close("Fork's first output", forked[0], x)
    if not isinstance(forked[1], Tensor) or forked[1].numel():
        raise Mistake("Fork's second output is no phony. A phony is a tensor with no elements.")
    joined = join.apply(x, forked[1])
    if not isinstance(joined, Tensor):
        raise Mistake("Join's `forward` must return one tensor. The phony ends there.")
    expect_close("Join's output", joined, x)
    for name, output in [("Fork", forked[0]), ("Join", joined)]:
        given = torch.randn_like(x)
        (passed,) = torch.autograd.grad(output, x, given, retain_graph=True, allow_unused=True)
        if passed is None or not torch.allclose(passed, given):
            raise Mistake(f"{name}'s `backward` must give `x` the gradient that it got, unchanged.")

    trace = _train(mlp(_STAGES), _gpipe(), "", Fork=fork, Join=join)
    return Verdict(
        "right",
        "The gradients are the plain model's, and your phonies are the dashed edges.",
        pv.plot_graph(trace),
    )


@exercise(
    "In one `with`: the mark, autograd on, and the fork of the random numbers. In there, set their "
    "state and compute `y`. Going backward from `y` fills the weights' `.grad`, and that of `x`."
)
def own_recompute(recompute: Function) -> Verdict:
    """It must give the gradients of a run without it, with dropout too, and mark its R."""
    recompute, engine = _checked(recompute), _gpipe(checkpoint=True)
    lost = "Call `backward` on the new output, and return the gradient that arrives at `x`."
    with _explaining("does not require grad", "Autograd was off, so the second run made no graph."):
        trace = _train(mlp(_STAGES), engine, lost, Recompute=recompute)

    model = nn.Sequential(*(nn.Sequential(stage, nn.Dropout()) for stage in mlp(_STAGES)))
    x, y = mlp_batch()

    def with_dropout(part: Function) -> tuple[Tensor, Tensor]:
        torch.default_generator.manual_seed(1)
        model.zero_grad()
        with patch.object(minigpipe, "Recompute", part):
            engine(model, x, y)
        return _gradients(model), torch.get_rng_state()

    got, state = with_dropout(recompute)
    expected, right_state = with_dropout(minigpipe.Recompute)
    if not torch.allclose(got, expected, atol=1e-6):
        raise Mistake(
            "With dropout the gradients are wrong: the second run drew another mask. Take the "
            "random numbers back to where `forward` found them."
        )
    if not torch.equal(state, right_state):
        raise Mistake(
            "The gradients are right, but the random numbers stay where your recompute left them, "
            "so the next step would draw old masks again. Put them right afterwards."
        )
    wanted = {Action(j, "R", i) for j in range(_STAGES) for i in range(_CHUNKS - 1)}
    marked = {action for action in trace.run.actions if action.rule.phase == "recompute"}
    if len(trace.passes) > 1 or marked != wanted:
        raise Mistake(
            'The gradients are right, but the second run is not marked as the `"R"` of its stage '
            "and micro-batch. `pv.task` takes the stage first."
        )
    return Verdict(
        "right",
        "The gradients are right, with dropout too. The last micro-batch needs no recompute.",
        pv.plot_timeline(trace),
    )


@exercise(
    "Backward comes to Orange first, which has the gradient but no edge to send it along. Blue "
    "comes later. Both `forward`s have two inputs, and of all four only `x` needs a gradient."
)
def own_portal(blue: Function, orange: Function) -> Verdict:
    """A skip's gradient must reach the stage that made the tensor."""
    blue, orange = _checked(blue), _checked(orange)
    x, given = torch.randn(2, 3, requires_grad=True), torch.randn(2, 3)
    portal: minigpipe.Portal = []
    with _explaining("empty list", "Blue finds the portal empty. Orange must put the gradient in."):
        orange.apply(blue.apply(x, portal), portal).backward(given)
    if x.grad is None or not torch.allclose(x.grad, given):
        raise Mistake("The gradient that Orange got does not reach `x`. Blue must return it.")
    if portal:
        raise Mistake("The gradient stays in the portal, and holds its memory. Take it out.")

    model = mlp(_STAGES)
    trace = _train(
        model,
        _gpipe(skips={0: 2}),
        "",
        plain=lambda x: model[2](model[1](early := model[0](x)) + early),
        Blue=blue,
        Orange=orange,
    )
    return Verdict(
        "right",
        "Here a skip goes from stage 0 to stage 2 through your portal. Autograd sees only its "
        "phony, and the gradients are right.",
        pv.plot_graph(trace),
    )


@exercise(
    "`detach()` cuts a tensor off its graph, and `requires_grad_()` makes autograd collect its "
    "gradient. `backward` takes the gradient of a tensor that is no loss as its argument."
)
def own_cut(forward_task: Callable[..., Any], backward_task: Callable[..., Any]) -> Verdict:
    """Each task must have a graph of its own, and hand its input's gradient back."""
    stage, received = nn.Linear(3, 3), torch.randn(2, 3, requires_grad=True).sin()
    ends = returned(forward_task(stage, received))
    if not isinstance(ends, tuple) or len(ends) != 2:
        raise Mistake("`forward_task` must return two tensors: `x`, and then `y`.")
    x, y = ends
    if not x.is_leaf:
        raise Mistake("`x` is no leaf, so backward would run on into the stage before.")
    if not x.requires_grad:
        raise Mistake("`x` does not require a gradient, so the stage before would get none.")
    expect_close("`y`", y, stage(received))
    if torch.autograd.grad(y.sum(), x, retain_graph=True, allow_unused=True)[0] is None:
        raise Mistake("`y` does not come from `x`. The stage must run on the new leaf.")

    given = torch.randn(2, 3)
    with _explaining("scalar outputs", "`y` is no loss, so `backward` needs its gradient."):
        sent = backward_task(x, y, given)
    if sent is None and x.grad is not None:
        raise Mistake("`backward_task` must return the gradient that has arrived at `x`.")
    if not torch.allclose(returned(sent), given @ stage.weight):
        raise Mistake("That is not the gradient of `x`. Go backward from `y`, with `gradient`.")

    def one_f_one_b(model: Any, x: Tensor, y: Tensor) -> None:
        minigpipe.one_f_one_b(model, x, y, mse_loss, 2 * _STAGES)

    lost = "`torch.autograd.grad` fills no `.grad`, but `backward` does."
    parts = {"forward_task": forward_task, "backward_task": backward_task}
    trace = _train(mlp(_STAGES), one_f_one_b, lost, **parts)
    return Verdict(
        "right",
        "The gradients are the plain model's, and the stages hold at most "
        f"{with_commas(trace.summary().peak_in_flight)} micro-batches.",
        pv.plot_timeline(trace),
    )


def _gpipe(**options: Any) -> Callable[[Any, Tensor, Tensor], None]:
    def step(model: Any, x: Tensor, y: Tensor) -> None:
        mse_loss(minigpipe.gpipe(model, x, _CHUNKS, **options), y).backward()

    return step


def _train(
    model: nn.Sequential,
    engine: Callable[[Any, Tensor, Tensor], None],
    advice: str,
    plain: Callable[[Tensor], Tensor] | None = None,
    **parts: Any,
) -> pv.Trace:
    """One step with the learner's `parts`. A Mistake, unless it gives the plain gradients."""
    x, y = mlp_batch()
    mse_loss((plain or model)(x), y).backward()
    expected = _gradients(model)
    model.zero_grad()
    with patch.multiple(minigpipe, **parts), pv.record() as trace:
        engine(model, x, y)
    if not torch.allclose(_gradients(model), expected, atol=1e-6):
        raise Mistake(f"The weights do not get the plain model's gradients. {advice}".strip())
    return trace


def _gradients(model: nn.Module) -> Tensor:
    found = (torch.zeros_like(w) if w.grad is None else w.grad for w in model.parameters())
    return torch.cat([gradient.flatten() for gradient in found])


@contextmanager
def _explaining(words: str, mistake: str) -> Iterator[None]:
    """Say what an error means here, if it has these words."""
    try:
        yield
    except (RuntimeError, IndexError) as error:
        if words not in str(error):
            raise
        raise Mistake(mistake) from None


def _checked(function: Function) -> Function:
    """The same node, but it ends the check where a method is empty or its gradients do not fit."""
    name = function.__name__

    def forward(ctx: Any, *inputs: Any) -> Any:
        ctx.input_shapes = [getattr(each, "shape", None) for each in inputs]
        return returned(function.forward(ctx, *inputs))

    def backward(ctx: Any, *gradients: Any) -> Any:
        given, shapes = returned(function.backward(ctx, *gradients)), ctx.input_shapes
        given = given if isinstance(given, tuple) else (given,)
        if len(given) < len(shapes) or any(each is not None for each in given[len(shapes) :]):
            raise Mistake(
                f"{name} has {counted(len(shapes), 'input')}, but its `backward` returns "
                f"{counted(len(given), 'value')}. Return a gradient or `None` for each input."
            )
        for gradient, shape in zip(given, shapes, strict=False):
            if isinstance(gradient, Tensor) and gradient.shape != shape:
                raise Mistake(
                    f"{name}'s `backward` returns a gradient for an input that it does not fit. "
                    "They go in the order of the inputs, and only `x` gets that of `x`."
                )
        return given

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(name, (torch.autograd.Function,), methods)
