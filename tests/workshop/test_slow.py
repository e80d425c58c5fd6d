import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

import pipeviz as pv
from pipeviz.workshop.slow import Slow


@pytest.mark.parametrize("schedule", [None, "1f1b"])
def test_all_of_its_sleep_lies_inside_the_measured_tasks(schedule):
    model, x = nn.Sequential(Slow(10), Slow(10)), torch.ones(2, 1)
    pipe = pv.GPipe(model, [1, 1], devices="cpu", chunks=2, checkpoint="never")
    with pv.record() as trace:
        if schedule:
            pipe.step(x, x, mse_loss, schedule)
        else:
            mse_loss(pipe(x), x).backward()

    tasks = trace.tasks("measured")
    at_least = {"F": 0.009, "B": 0.019}
    assert len(tasks) == 8
    assert [task for task in tasks if task.end - task.start < at_least[task.action.kind]] == []
