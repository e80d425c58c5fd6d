import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import pipeviz as pv
from pipeviz.workshop import models
from pipeviz.workshop.slow import Slow

TASKS = {
    "mlp": (lambda: models.mlp(3), models.mlp_batch, mse_loss),
    "unet": (models.unet, models.unet_batch, mse_loss),
    "UNet": (models.UNet, models.unet_batch, mse_loss),
    "resnet": (lambda: models.resnet(1), models.resnet_batch, cross_entropy),
    "gpt": (lambda: models.gpt(2, dropout=0.1, tied=True), models.gpt_batch, models.gpt_loss),
}


@pytest.mark.parametrize("name", TASKS)
def test_each_model_learns_its_task_and_not_only_its_batch(name):
    build, batch, loss_fn = TASKS[name]
    torch.manual_seed(0)
    model = build()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    unseen_x, unseen_y = batch(seed=1000)
    before = loss_fn(model(unseen_x), unseen_y).item()
    for seed in range(40):
        x, y = batch(seed=seed)
        optimizer.zero_grad()
        loss_fn(model(x), y).backward()
        optimizer.step()
    assert loss_fn(model(unseen_x), unseen_y).item() < 0.7 * before


def test_every_skip_of_the_unet_goes_through_a_portal():
    model = models.unet(depth=3)
    pipe = pv.GPipe(model, models.even_balance(model, 2), devices="cpu")
    with pv.record() as trace:
        pipe(models.unet_batch(2)[0])
    assert sum(event.kind == "portal_blue" for event in trace.events) == 3


def test_the_gpt_sees_neither_the_future_nor_masked_tokens():
    model = models.gpt()
    ids = torch.arange(8)[None]
    mask = ids != 2
    changed = torch.tensor([[0, 1, 20, 3, 4, 5, 6, 20]])
    same = torch.isclose(model((ids, mask)), model((changed, mask))).all(-1)[0]
    assert same.tolist() == [True, True, False, True, True, True, True, False]


def test_even_balance():
    assert models.even_balance(range(10), 4) == [3, 3, 2, 2]


@pytest.mark.parametrize("schedule", [None, "1f1b"])
def test_all_of_a_slow_layers_sleep_lies_inside_the_measured_tasks(schedule):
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
