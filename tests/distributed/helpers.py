"""Starting two processes takes seconds, so each test file sends all its cases to one pair."""

import pickle
import sys
import traceback

import cloudpickle
import torch
from torch import nn

from pipeviz.distributed import pickling
from pipeviz.distributed.processes import on_processes


def on_one_pair(cases):
    """Run each case on both ranks. Gives both ranks' answers, by the name of the case."""

    pickled = {name: pickling.dumps(case) for name, case in cases.items()}  # they share no model

    def work():
        answers = {}
        for name, case in pickled.items():
            try:
                answers[name] = pickle.loads(case)()
            except Exception as error:
                raise RuntimeError(f"case {name!r}: {traceback.format_exc()}") from error
        return answers

    by_rank = on_processes(work, 2, timeout=300)
    return {name: [answers[name] for answers in by_rank] for name in cases}


def as_if_in_a_notebook(module_name):
    """Send a test module's classes and functions by value: no other process can import it."""
    cloudpickle.register_pickle_by_value(sys.modules[module_name])


def mlp(layers=4, width=6):
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(layers))
    return nn.Sequential(*blocks).double()


def batch(rows=8, width=6):
    generator = torch.Generator().manual_seed(1)
    return tuple(torch.randn(rows, width, dtype=torch.double, generator=generator) for _ in "xy")


def plain(model, x, target, loss_fn, spread=False):
    """The unsplit model's loss and gradients."""
    loss = loss_fn(model(**x) if spread else model(x), target)
    trainable = {name: each for name, each in model.named_parameters() if each.requires_grad}
    gradients = torch.autograd.grad(loss, list(trainable.values()), allow_unused=True)
    found = zip(trainable, gradients, strict=True)
    return loss.detach(), {name: gradient for name, gradient in found if gradient is not None}


def recorded_rows(trace):
    rows = [[] for _ in range(trace.run.ranks)]
    for task in trace.tasks("measured"):
        rows[task.rank].append(task.action)
    return tuple(map(tuple, rows))
