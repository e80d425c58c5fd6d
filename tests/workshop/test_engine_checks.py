"""The checks of lessons 13 and 14 accept other right answers, and name each likely mistake."""

from contextlib import nullcontext

import torch

import pipeviz as pv
from pipeviz.workshop import checks, minigpipe
from tests.workshop.test_checks import RIGHT, cases, judged


def changed(function, **methods):
    """One of minigpipe's nodes, with another `forward` or `backward`."""
    return type(function.__name__, (function,), {k: staticmethod(m) for k, m in methods.items()})


def loop(mark=lambda j, i: pv.task(j, "F", i), inside=True, keep=True):
    def forward(stages, xs):
        for i in range(len(xs)):
            for j, stage in enumerate(stages):
                with mark(j, i):
                    y = stage(xs[i]) if inside else None
                y = y if inside else stage(xs[i])
                xs[i] = y if keep else xs[i]
        return xs

    return forward


@cases(
    (loop(), RIGHT),
    (loop(lambda j, i: pv.task(i, "F", j)), "takes the stage first"),
    (loop(lambda j, i: nullcontext()), "no task was marked"),
    (loop(lambda j, i: pv.task(j, "F", 0)), "the same mark"),
    (loop(lambda j, i: pv.task(j, "B", i)), "No task is marked as 0F0"),
    (loop(lambda j, i: pv.task(2 - j, "F", i)), "ran before"),
    (loop(inside=False), "marks are empty"),
    (loop(keep=False), "Keep each result"),
)
def test_marked_loop(answer, expected):
    judged(checks.marked_loop(answer), expected)


@cases(
    (({"forward": lambda ctx, x: (x.clone(), x.new_empty(0))}, {}), RIGHT),
    (({}, {"backward": lambda ctx, gradient: (gradient, torch.empty(0))}), RIGHT),
    (({"forward": lambda ctx, x: x.detach()}, {}), "must return two tensors"),
    (({"forward": lambda ctx, x: (torch.empty(0), x.detach())}, {}), "the phony first"),
    (({"forward": lambda ctx, x: (x.detach(), torch.zeros(1))}, {}), "is no phony"),
    (({"backward": lambda ctx, gradient, other: (gradient, other)}, {}), "Fork has 1 input"),
    (({"backward": lambda ctx, gradient, other: other}, {}), "does not fit"),
    (({"backward": lambda ctx, gradient, other: 2 * gradient}, {}), "gradient that it got"),
    (({}, {"backward": lambda ctx, gradient: gradient}), "Join has 2 inputs"),
    (({}, {"backward": lambda ctx, gradient: (None, gradient)}), "order of the inputs"),
    (({}, {"forward": lambda ctx, x, phony: (x.detach(), phony)}), "one tensor"),
)
def test_own_fork_and_join(answer, expected):
    fork, join = changed(minigpipe.Fork, **answer[0]), changed(minigpipe.Join, **answer[1])
    judged(checks.own_fork_and_join(fork, join), expected)


def recompute(kind="R", grad=True, fork=True, replay=True, fills=True, sends=True):
    def backward(ctx, gradient):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with (
            pv.task(ctx.j, kind, ctx.i) if kind else nullcontext(),
            torch.set_grad_enabled(grad),
            torch.random.fork_rng(devices=[], enabled=fork),
        ):
            if replay:
                torch.set_rng_state(ctx.random_state)
            y = ctx.stage(x)
        if fills:
            torch.autograd.backward(y, gradient)
        else:
            (x.grad,) = torch.autograd.grad(y, x, gradient)
        return x.grad if sends else gradient, *[None] * 4

    return changed(minigpipe.Recompute, backward=backward)


@cases(
    (recompute(), RIGHT),
    (recompute(grad=False), "Autograd was off"),
    (recompute(fills=False), "Call `backward`"),
    (recompute(sends=False), "return the gradient that arrives"),
    (recompute(replay=False), "another mask"),
    (recompute(fork=False), "Put them right afterwards"),
    (recompute(kind=None), "not marked"),
)
def test_own_recompute(answer, expected):
    judged(checks.own_recompute(answer), expected)


@cases(
    ((None, lambda ctx, gradient: (None, None)), "finds the portal empty"),
    ((None, lambda ctx, gradient: (gradient, None)), "does not fit"),
    ((lambda ctx, of_phony: (None, None), None), "Blue must return it"),
    ((lambda ctx, of_phony: (of_phony, None), None), "does not fit"),
    ((lambda ctx, of_phony: (ctx.portal[0], None), None), "stays in the portal"),
    ((lambda ctx, of_phony: ctx.portal.pop(), None), "Blue has 2 inputs"),
    ((lambda ctx, of_phony: (ctx.portal.pop(0), None), None), RIGHT),
)
def test_own_portal(answer, expected):
    ends = zip((minigpipe.Blue, minigpipe.Orange), answer, strict=True)
    ends = [changed(end, backward=backward or end.backward) for end, backward in ends]
    judged(checks.own_portal(*ends), expected)


def cut(leaf):
    return lambda stage, received: (x := leaf(received), stage(x))


@cases(
    ((cut(lambda x: x.detach().clone().requires_grad_()), None), RIGHT),
    ((cut(lambda x: x), None), "no leaf"),
    ((cut(torch.detach), None), "does not require a gradient"),
    ((lambda stage, x: (x.detach().requires_grad_(), stage(x)), None), "does not come from `x`"),
    ((lambda stage, x: stage(x), None), "two tensors"),
    ((None, lambda x, y, gradient: y.backward()), "needs its gradient"),
    ((None, lambda x, y, gradient: y.backward(gradient)), "must return the gradient"),
    ((None, lambda x, y, gradient: y.backward(gradient) or gradient), "not the gradient of `x`"),
    ((None, lambda x, y, gradient: torch.autograd.grad(y, x, gradient)[0]), "fills no `.grad`"),
)
def test_own_cut(answer, expected):
    tasks = answer[0] or minigpipe.forward_task, answer[1] or minigpipe.backward_task
    judged(checks.own_cut(*tasks), expected)


@cases(
    (lambda stage, stages: len(range(stage + 1, stages)), RIGHT),
    (lambda stage, stages: stage, "waits longest"),
    (lambda stage, stages: stages - stage, "own update too"),
    (lambda stage, stages: stages - 1, "not the same on all"),
    (lambda stage, stages: 3 - stage, "too high"),
)
def test_staleness(answer, expected):
    judged(checks.staleness(answer), expected)


@cases(
    (lambda i, m: max(i - m, 0) // m, RIGHT),
    (lambda i, m: i // m - 1, "no such version"),
    (lambda i, m: i // m, "only after that step has begun"),
    (lambda i, m: max(i - m, 0), "same version"),
    (lambda i, m: 0, "too old"),
)
def test_two_versions(answer, expected):
    judged(checks.two_versions(answer), expected)
