"""State in places that are hard to look into: `verify` compares it, or else names it."""

import array
import contextvars
import functools
import logging
import threading
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.quasirandom import SobolEngine

import pipeviz as pv
from tests.engine.helpers import Fn, linear, mlp, pipeline, rows
from tests.engine.test_verify_state import With, around, logs, wrong


def warm_up(state, x):
    state.steps += 1
    return x if state.steps < 10**6 else 2 * x


def in_a_cached_function():
    place = functools.cache(lambda: SimpleNamespace(steps=0))
    return lambda x: warm_up(place(), x)


def in_a_weak_dict():
    place = weakref.WeakKeyDictionary({nn.Module: SimpleNamespace(steps=0)})
    return lambda x: warm_up(place[nn.Module], x)


def in_a_librarys_object():
    place = SobolEngine(1)
    return lambda x: x + 0 * place.draw()


def in_an_array():
    place = array.array("d", [0])
    return lambda x: place.__setitem__(0, place[0] + 1) or x


def in_a_threads_locals():
    place = threading.local()
    return lambda x: setattr(place, "loss", x.square().mean()) or x


def in_a_context_variable():
    place = contextvars.ContextVar("loss")
    return lambda x: place.set(x.square().mean()) and x


def in_a_long_dict():
    place = dict.fromkeys(range(20_000), 0.0)
    return lambda x: place.update({7: place[7] + 1}) or x


@pytest.mark.parametrize(
    "make",
    [
        in_a_cached_function,
        in_a_weak_dict,
        in_a_librarys_object,
        in_an_array,
        in_a_threads_locals,
        in_a_context_variable,
        in_a_long_dict,
    ],
)
def test_what_cannot_be_compared_is_named(make):
    report = around(Fn(make()))
    assert "Training changes `place`" in report.notes[0]
    assert str(report).splitlines()[0].endswith("Mind the note below.")


def test_what_is_only_read_or_filled_once_is_not_named():
    table, engine = functools.cache(lambda width: torch.ones(width)), SobolEngine(1)
    data, logger = list(range(20_000)), logging.getLogger(__name__)

    def forward(x):
        logger.warning("%s %s", engine.dimension, data[3])
        return x * table(x.size(1))

    report = around(Fn(forward))
    assert report.ok and not report.notes


def test_a_counter_in_a_singleton():
    class Singleton(type):
        made = {}  # noqa: RUF012

        def __call__(cls):
            return Singleton.made.setdefault(cls, super().__call__())

    class Run(metaclass=Singleton):
        steps = 0

    Run()
    assert not around(Fn(lambda x: warm_up(Run(), x))) and Run().steps == 0


class Average:
    value = 0

    def __call__(self, x):
        self.value = 0.9 * self.value + 0.1 * x.detach().mean()


class AverageModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.value = nn.Buffer(torch.zeros((), dtype=torch.float64))

    def forward(self, x):
        self.value.lerp_(x.detach().mean(), 0.1)


@pytest.mark.parametrize("kind", [Average, AverageModule])
def test_state_in_a_callable_that_the_first_forward_makes(kind):
    def forward(it, x):
        it.made.setdefault("average", kind())(x)
        return x

    assert wrong(around(With(forward, made={}))) == [("attribute", "1.made['average'].value")]


def test_the_members_of_a_set():
    def forward(it, x):
        it.last = {x.sum().item()}
        return x

    assert logs(around(With(forward))) == ["1.last"]


def test_the_reduction_that_step_needs_is_told_unless_it_was_given():
    def summed(output, target):
        return (output - target).square().sum()

    pipe = pipeline(mlp())
    report = pv.verify(pipe, rows(), rows(), summed)
    assert report.ok and "only with reduction='sum'" in report.notes[0]
    assert not pv.verify(pipe, rows(), rows(), summed, reduction="sum").notes


def test_hooks_that_are_not_run_are_told():
    layer = linear()
    layer.bias.register_post_accumulate_grad_hook(lambda _: None)
    assert "counted, and not run: `1.bias`" in around(layer).notes[0]
