"""The engine's speed against torchgpipe, and what recording costs."""

import copy
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from time import process_time

import torch
import torchgpipe
from torch import Tensor, nn
from torch.nn.functional import mse_loss

import pipeviz as pv
from benchmarks.bare import bare_1f1b, with_empty_hooks
from benchmarks.measuring import Figure, by_round, seconds, timings

STAGES, CHUNKS = 2, 8
MODES = ("never", "except_last")
COMPARISONS = (
    ("`step`", "two bare threads", 1.05),
    ("`step`", "torchgpipe", None),
    ("`step`", "the unsplit model", None),
    ("`pipe(x)`", "torchgpipe", 1.0),
    ("recorded `step`", "`step`", 1.08),
    ("recorded `pipe(x)`", "`pipe(x)`", 1.08),
    ("an empty hook on each node", "two bare threads", None),
)


def mlp(layers: int, width: int, rows: int) -> tuple[nn.Sequential, Tensor]:
    blocks = (nn.Sequential(nn.Linear(width, width), nn.ReLU()) for _ in range(layers))
    return nn.Sequential(*blocks), torch.randn(rows, width)


def transformer() -> tuple[nn.Sequential, Tensor]:
    blocks = (nn.TransformerEncoderLayer(128, 4, 512, 0.1, batch_first=True) for _ in range(4))
    return nn.Sequential(*blocks), torch.randn(32, 64, 128)


MODELS = {"MLP": partial(mlp, 8, 512, 1024), "transformer": transformer}
toy = partial(mlp, 4, 16, 32)


def cut(kind: type, model: nn.Sequential, mode: str) -> nn.Module:
    balance, devices = [len(model) // STAGES] * STAGES, ["cpu"] * STAGES
    return kind(copy.deepcopy(model), balance, devices=devices, chunks=CHUNKS, checkpoint=mode)


def by_backward(model: nn.Module, x: Tensor) -> None:
    model.zero_grad()
    mse_loss(model(x), x).backward()


def by_step(pipe: pv.GPipe, x: Tensor) -> None:
    pipe.zero_grad()
    pipe.step(x, x, mse_loss, "1f1b")


def recorded(work: Callable[[], None]) -> pv.Trace:
    with pv.record() as trace:
        work()
    return trace


def first_look(work: Callable[[], None]) -> float:
    """A trace is put together when it is first used, outside the training loop."""
    traces = [recorded(work) for _ in range(5)]
    return statistics.median(seconds(trace.summary) for trace in traces)


def against_peers(name: str, mode: str) -> Iterator[Figure]:
    model, x = MODELS[name]()
    ours, theirs = cut(pv.GPipe, model, mode), cut(torchgpipe.GPipe, model, mode)
    step, call = partial(by_step, ours, x), partial(by_backward, ours, x)
    contenders = {
        "`step`": step,
        "`pipe(x)`": call,
        "recorded `step`": partial(recorded, step),
        "recorded `pipe(x)`": partial(recorded, call),
        "torchgpipe": partial(by_backward, theirs, x),
        "the unsplit model": partial(by_backward, model, x),
    }
    if mode == "never":
        bare = partial(bare_1f1b, copy.deepcopy(model), x, CHUNKS)
        contenders["two bare threads"] = bare
        contenders["an empty hook on each node"] = partial(bare, with_empty_hooks)
    times = dict(zip(contenders, timings(*contenders.values(), rounds=40), strict=True))
    for work, against, goal in COMPARISONS:
        if against in times:
            result = by_round(times[work], times[against])
            yield Figure(f"{work}, {name}, `{mode}`", against, *result, goal)
    if mode == "except_last":
        yield Figure(f"first use of a trace, {name}", "", 1000 * first_look(call), unit=" ms")


def many_stages() -> Figure:
    """Twenty times the stages should cost about twenty times the CPU time."""

    def stepping(stages: int) -> Callable[[], None]:
        model, x = mlp(stages, 16, 32)
        pipe = pv.GPipe(model, [1] * stages, devices="cpu", chunks=CHUNKS, checkpoint="never")
        return partial(by_step, pipe, x)

    times = timings(stepping(160), stepping(8), rounds=15, clock=process_time)
    return Figure("CPU time of a parallel `step`, 160 stages", "8 stages", *by_round(*times), 25)


def measure() -> Iterator[Figure]:
    for name, mode in product(MODELS, MODES):
        yield from against_peers(name, mode)

    model, x = toy()
    for mode in MODES:
        pipes = (cut(kind, model, mode) for kind in (pv.GPipe, torchgpipe.GPipe))
        called, peer = timings(*(partial(by_backward, pipe, x) for pipe in pipes), rounds=200)
        yield Figure(f"`pipe(x)`, toy, `{mode}`", "torchgpipe", *by_round(called, peer), 1.25)
    yield many_stages()
