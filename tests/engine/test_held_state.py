"""Whatever a layer holds, a recompute sees it as the forward did, and leaves no mark."""

import _thread
import copy
import gc
import random
import threading
import weakref
from collections import deque
from dataclasses import dataclass, field
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import pipeviz as pv
from tests.engine.helpers import (
    Fn,
    assert_same,
    each_mode,
    each_way,
    gradients,
    linear,
    pipeline,
    rows,
    squared_error,
    train,
)

PATIENCE = 30  # seconds; only a broken engine waits this long


@dataclass
class Notes:
    calls: int = 0
    items: list = field(default_factory=list)
    last: object = None


class Holding(nn.Module):
    """Its output depends on what it holds, and `update` changes that and returns a number."""

    def __init__(self, held, update):
        super().__init__()
        self.inner, self.held, self.update = linear(), held, update

    def forward(self, x):
        return (self.inner(x) * self.update(self.held, x.detach().mean())).sin()


def count(notes, _):
    notes.calls += 1
    return notes.calls


def replace(held, value):
    held["last"] = Notes(last=(held["last"].last[0] + value,))
    return held["last"].last[0]


def one():
    return torch.ones((), dtype=torch.float64)


HELD = {
    "list": (list, lambda held, value: held.append(value) or sum(held)),
    "window": (partial(deque, maxlen=2), lambda held, value: held.append(value) or sum(held)),
    "set": (set, lambda held, _: held.add(len(held)) or len(held)),
    "cache": (dict, lambda held, value: held.setdefault("first", value.exp())),
    "object": (Notes, count),
    "deep object": (lambda: {"a": [(Notes(),)]}, lambda held, _: count(held["a"][0][0], _)),
    "replaced object": (lambda: {"last": Notes(last=(one(),))}, replace),
    "tensor in place": (lambda: [(one(),)], lambda held, value: held[0][0].add_(value) + 0),
    "through data": (lambda: [one()], lambda held, value: held[0].data.add_(value) + 0),
    "large tensor": (lambda: [one().repeat(70_000)], lambda held, v: held[0].add_(v)[0] + 0),
    "hidden module": (
        lambda: [nn.utils.parametrizations.spectral_norm(linear()).requires_grad_(False)],
        lambda held, _: held[0].weight.sum(),
    ),
    "python's random": (partial(random.Random, 0), lambda held, _: held.random()),
    "generator that it reseeds": (
        torch.Generator,
        lambda held, _: torch.rand((), generator=held.manual_seed(held.initial_seed() + 1)),
    ),
}


@each_way
@pytest.mark.parametrize("mode", ["always", "except_last"])
@pytest.mark.parametrize("kind", HELD)
def test_two_steps_equal_the_plain_micro_batches(kind, mode, way):
    make, update = HELD[kind]
    model = nn.Sequential(linear(), Holding(make(), update), Holding(make(), update))
    plain = copy.deepcopy(model)
    pipe = pipeline(model, checkpoint=mode)
    for x, y in ((rows(), rows()), (rows(), rows())):
        train(pipe, x, y, way)
        squared_error(torch.cat([plain(part) for part in x.chunk(4)]), y).backward()
        assert_same(gradients(model), gradients(plain))
    assert_same(model(x), plain(x))  # so both hold the same


class Router(nn.Linear):
    def __init__(self, notes):
        super().__init__(4, 4, dtype=torch.float64)
        self.notes = notes

    def forward(self, x):
        y = super().forward(x).tanh()
        self.notes.items.append(y.square().sum())
        self.notes.last = Notes(last=y)
        return y


@each_mode
def test_auxiliary_losses_count_once(mode):
    notes = Notes()
    model = nn.Sequential(Router(notes), Router(notes), linear())
    plain = copy.deepcopy(model)
    for runner, held in ((pipeline(model, checkpoint=mode), notes), (plain, plain[0].notes)):
        torch.manual_seed(1)
        for _ in range(2):
            output = runner(rows())
            penalty = sum(held.items)
            held.items.clear()
            (output.sum() + penalty).backward()
    assert_same(gradients(model), gradients(plain))
    assert notes.items == []


@pytest.mark.parametrize("schedule", ["1f1b", "zb_h1"])
def test_other_stages_and_the_loss_lose_nothing_of_a_shared_list(schedule):
    notes, nap = Notes(), threading.Event()

    def loss_fn(output, target):
        notes.items.append("loss")
        return squared_error(output, target)

    slow = Fn(lambda x: nap.wait(0.002) or x)  # others would run during each recompute
    model = nn.Sequential(*(nn.Sequential(Router(notes), copy.copy(slow)) for _ in range(3)))
    with pv.record() as trace:
        train(pipeline(model, chunks=8, checkpoint="always"), rows(), rows(), schedule, loss_fn)
    assert (len(notes.items), notes.items.count("loss")) == (4 * 8, 8)
    assert len({event.thread for event in trace.events if event.kind == "recompute"}) == 3


@pytest.mark.parametrize("backward", ["none", "retained", "whole", "step"])
def test_no_old_graph_stays_alive(backward):
    notes, memory = Notes(), []
    spy = Fn(lambda x: memory.append(weakref.ref(x.untyped_storage())) or x.sin())
    model = nn.Sequential(linear(), Router(notes), spy, Holding(notes, lambda *_: 1))
    pipe = pipeline(model, [3, 1])
    gc.disable()
    try:
        for _ in range(3):
            if backward == "step":
                train(pipe, rows(), rows(), "1f1b")
            elif backward == "none":
                pipe(rows())
            else:
                pipe(rows()).sum().backward(retain_graph=backward == "retained")
            notes.items, notes.last = [], None
            assert not any(storage() for storage in memory)
    finally:
        gc.enable()


def test_a_layer_may_refer_to_a_trainer_whose_other_network_moves_on():
    critic = linear()
    model = nn.Sequential(Holding({"critic": critic}, lambda *_: 1), linear())
    plain, x = copy.deepcopy(model), rows()
    loss = pipeline(model, checkpoint="always")(x).sum()
    critic.weight.detach().add_(1)
    torch.autograd.backward([loss, plain(x).sum()])
    assert_same(gradients(model), gradients(plain))


@each_way
def test_an_object_in_nochunk_is_changed_once_per_micro_batch(way):
    model, notes = nn.Sequential(Fn(lambda pair: pair[0] * count(pair[1], None)), linear()), Notes()
    x = rows(requires_grad=True)
    train(pipeline(model, [2], checkpoint="always"), [x, pv.NoChunk(notes)], rows(), way)
    assert notes.calls == 4


@each_mode
@each_way
@pytest.mark.parametrize("cached", ["forward", "both", "backward"])
def test_cached_parametrizations(cached, mode, way):
    model = nn.Sequential(*(parametrizations.weight_norm(linear()) for _ in range(3)))
    results, x, y = [], rows(), rows()
    for runner in (pipeline(model, [1, 2], checkpoint=mode), model):
        if cached == "both" or (way and runner is not model):
            with parametrize.cached():
                train(runner, x, y, None if runner is model else way)
        elif cached == "forward":
            with parametrize.cached():
                loss = squared_error(runner(x), y)
            loss.backward()
        else:
            loss = squared_error(runner(x), y)
            with parametrize.cached():
                loss.backward()
        results.append(gradients(model))
        model.zero_grad()
    assert_same(*results)


# ---- Objects that are handed to pv.checkpoint


def advance(layer, notes, penalties):
    notes.calls += 1
    notes.last = (layer(notes.last) * notes.calls).tanh()
    penalties.append(notes.last.square().sum())
    return notes


@pytest.mark.parametrize("how", ["arguments", "partial", "in a tuple"])
def test_objects_handed_to_checkpoint(how):
    def checkpointed(*args):
        if how == "partial":
            return pv.checkpoint(partial(advance, *args))
        if how == "in a tuple":
            return pv.checkpoint(lambda packed: advance(*packed), args)
        return pv.checkpoint(advance, *args)

    model, x, results = nn.Sequential(linear(), linear(), linear()), rows(), []
    for call in (checkpointed, advance):
        notes, penalties = Notes(last=x), []
        for layer in model:
            call(layer, notes, penalties)
        last = notes.last
        (last.sum() + sum(penalties)).backward()
        assert (notes.calls, len(penalties), notes.last is last) == (3, 3, True)
        results.append(gradients(model))
        model.zero_grad()
    assert_same(*results)


def test_a_checkpoint_keeps_no_graph_alive_through_its_arguments():
    notes, penalties = Notes(last=rows()), []
    pv.checkpoint(advance, linear(), notes, penalties)
    memory = weakref.ref(notes.last.untyped_storage())
    del notes, penalties
    assert memory() is None


# ---- Interrupts


@pytest.mark.parametrize("layers", ["stateless", "stateful", "stateful and slow"])
def test_what_the_user_changes_after_an_interrupt_stays(layers, interruptible):
    may_finish, stuck_in = threading.Event(), []

    def stuck(x):
        if pv.is_recomputing() and not stuck_in:
            stuck_in.append(threading.current_thread())
            _thread.interrupt_main()
            may_finish.wait(0.2 if layers == "stateful" else PATIENCE)
        return x

    notes, norm = Notes(), nn.BatchNorm1d(4, dtype=torch.float64)
    middle = [linear()] if layers == "stateless" else [Router(notes), norm]
    model = nn.Sequential(linear(), *middle, Fn(stuck), nn.Dropout())
    pipe = pipeline(model, [len(model)], checkpoint="always")
    with pytest.raises(KeyboardInterrupt):
        train(pipe, rows(), rows(), "gpipe")
    assert len(notes.items) == norm.num_batches_tracked == (0 if layers == "stateless" else 4)

    pipe.eval()
    notes.items.append("mine")
    norm.reset_running_stats()
    may_finish.set()
    stuck_in[0].join(PATIENCE)
    assert not stuck_in[0].is_alive()
    assert not any(layer.training for layer in model)
    assert (notes.items[-1], norm.num_batches_tracked) == ("mine", 0)


class Constraining(nn.Sequential):
    def forward(self, x):
        if not parametrize.is_parametrized(self[0]):
            parametrize.register_parametrization(self[0], "weight", nn.Tanh())
        return super().forward(x)


def test_a_parametrization_that_the_first_forward_adds():
    model = nn.Sequential(Constraining(linear()), linear())
    plain, pipe = copy.deepcopy(model), pipeline(model)
    for x, y in ((rows(), rows()), (rows(), rows())):
        for runner in (pipe, plain):
            squared_error(runner(x), y).backward()
        assert_same(gradients(model), gradients(plain))
    assert_same(model(x), plain(x))


def test_step_refuses_such_a_parametrization_once():
    """Adding it writes to the weight, which later recomputes need."""
    pipe = pipeline(nn.Sequential(Constraining(linear()), linear()))
    with pytest.raises(RuntimeError, match="run the model once first"):
        pipe.step(rows(), rows(), squared_error)
    assert pipe.step(rows(), rows(), squared_error).isfinite()
