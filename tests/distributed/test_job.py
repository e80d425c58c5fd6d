from collections import OrderedDict, namedtuple

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.nn.utils.parametrizations import orthogonal, weight_norm

import pipeviz as pv
from pipeviz.distributed.job import make_job
from pipeviz.trace.consistency import check_run
from tests.distributed.helpers import (
    as_if_in_a_notebook,
    batch,
    mlp,
    on_one_pair,
    plain,
    recorded_rows,
)
from tests.schedules.helpers import ONE_COPY, random_schedule

as_if_in_a_notebook(__name__)

# The last stage runs its forwards out of order, which PyTorch's runtime alone gets wrong.
BY_HAND = pv.Schedule(
    [
        "0F1 0F0 0F2 0F3 0B2 0I0 0B1 0W0 0B3",
        "1F2 1F0 1I2 1F1 1B0 1F3 1W2 1I1 1B3 1W1",
    ]
)
PADDED = torch.tensor([-100, -100, 1, 2, -100, 4, 5, 0])
Packet = namedtuple("Packet", "hidden extras")


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)

    def forward(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], dtype=x.dtype)
        return self.layer(x, mask, is_causal=True)


class SideOutput(nn.Module):
    """Hands on a weight's function that no input touches."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.full((6,), 0.5, dtype=torch.double))

    def forward(self, x):
        return x.sin(), self.scale.exp()


@pv.skippable(stash=["skip"])
class Down(nn.Module):
    def forward(self, x):
        yield pv.stash("skip", x)
        return x.cos()


@pv.skippable(pop=["skip"])
class Up(nn.Module):
    def forward(self, x):
        return x * (yield pv.pop("skip"))


class Tagged(torch.Tensor):
    pass


class Tag(nn.Module):
    """Hands on a weight of a subclass, as it is."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.full((6,), 0.5, dtype=torch.double).as_subclass(Tagged))

    def forward(self, x):
        return x * self.scale, self.scale


def tagged_product(pair):
    assert all(type(each) is Tagged for each in pair)
    return (pair[0] * pair[1]).as_subclass(torch.Tensor)


class Labelled(nn.Linear):
    def __init__(self):
        super().__init__(6, 6, dtype=torch.double)

    def forward(self, pair):
        return super().forward(pair[0]), pair[1]


def parametrized():
    first, second = (block[0] for block in mlp(2))
    recurrent = weight_norm(nn.GRU(6, 6, batch_first=True).double(), "weight_hh_l0")
    one_step = nn.Sequential(Apply(lambda x: x[:, None]), recurrent, Apply(lambda out: out[1][0]))
    return weight_norm(first), orthogonal(second), one_step


def case(model, balance, schedule, data=None, loss_fn=mse_loss, **options):
    return (model, *(data or batch()), loss_fn), dict(balance=balance, schedule=schedule, **options)


def gpt(schedule):
    torch.manual_seed(0)
    embed, head = nn.Embedding(11, 8), nn.Linear(8, 11, bias=False)
    head.weight = embed.weight
    model = nn.Sequential(OrderedDict(embed=embed, a=Block(), b=Block(), head=head)).double()
    ids = torch.randint(11, (8, 6))

    def loss_fn(logits, following):
        return cross_entropy(logits.flatten(0, 1), following.flatten())

    balance = [1] * 4 if schedule == "zb_v" else [2, 2]
    return case(model, balance, schedule, (ids[:, :-1], ids[:, 1:]), loss_fn)


def awkward_models(schedule):
    def between(*layers):
        first, last = mlp(2)
        return nn.Sequential(first, *layers, last)

    frozen = mlp()
    frozen[:2].requires_grad_(False)
    hooked = mlp()
    hooked[2][0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    twice = mlp()
    hidden = mlp(2)
    nested = between(
        Apply(lambda x: Packet(x, {"ids": x.argmax(1), "none": None, "k": [2.5, (x > 0,)]})),
        Apply(
            lambda p: p.hidden * p.extras["k"][1][0] * p.extras["k"][0] + p.extras["ids"][:, None]
        ),
    )
    sides = nn.Sequential(*mlp(2), SideOutput(), Apply(lambda pair: pair[0] * pair[1]))
    first_of_pair = Apply(lambda pair: pair[0])
    x, y = batch()
    return {
        "frozen first stage": case(frozen, [2, 2], schedule),
        "a hook on a weight": case(hooked, [2, 2], schedule),
        "a layer used three times": case(
            nn.Sequential(twice[0], twice[1], twice[1], twice[2], twice[1]), [2, 3], schedule
        ),
        "a weight reached through a closure": case(
            nn.Sequential(*hidden, Apply(lambda x: x @ hidden[0][0].weight)), [1, 2], schedule
        ),
        "containers, integers and constants": case(nested, [2, 2], schedule),
        "an output that skips the input": case(sides, [1, 2, 1], THREE[schedule]),
        "an output that goes unused two stages later": case(
            nn.Sequential(*mlp(1), SideOutput(), nn.Identity(), first_of_pair),
            [2, 1, 1],
            THREE[schedule],
        ),
        "an unused output whose slope is infinite": case(
            between(Apply(lambda x: (x, (x * 0).sqrt())), first_of_pair), [2, 2], schedule
        ),
        "a stage that detaches its input": case(between(Apply(torch.detach)), [1, 2], schedule),
        "in place on a stage's input": case(
            between(Apply(torch.sin), nn.ReLU(inplace=True)), [2, 2], schedule
        ),
        "in place on the batch": case(
            nn.Sequential(Apply(lambda x: x.clamp_(-9, 9)), *mlp(2)), [2, 1], schedule
        ),
        "transposed": case(between(Apply(torch.t), Apply(torch.t)), [2, 2], schedule),
        "a stage that does nothing": case(between(nn.Identity()), [1, 1, 1], THREE[schedule]),
        "a skip within a stage": case(between(Down(), Up()), [1, 3], schedule),
        "a skip to the next stage": case(between(Down(), Up()), [2, 2], schedule),
        "a skip past a stage": case(between(Down(), *mlp(1), Up()), [2, 1, 2], THREE[schedule]),
        "a skip of the batch itself": case(
            nn.Sequential(Down(), *mlp(2), Up()), [1, 2, 1], THREE[schedule]
        ),
        "parametrized layers": case(between(*parametrized()), [2, 3], schedule),
        "a tensor subclass": case(between(Tag(), Apply(tagged_product)), [2, 2], schedule),
        "padded labels": case(mlp(), [2, 2], schedule, (x, PADDED), cross_entropy),
        "padded labels that pass through the model": case(
            nn.Sequential(Labelled(), Labelled()),
            [1, 1],
            schedule,
            ((x, PADDED), None),
            lambda output, _: cross_entropy(*output),
        ),
        "a list that is as long as the batch by chance": case(
            nn.Sequential(Apply(lambda pair: pair[0] * pair[0].new_tensor(pair[1])), *mlp(2)),
            [2, 1],
            schedule,
            ((x[:6], [1.0, 2, 3, 4, 5, 6]), y[:6]),
            chunks=3,
        ),
        "summed loss": case(
            mlp(), [2, 2], schedule, loss_fn=nn.MSELoss(reduction="sum"), reduction="sum"
        ),
        "dicts in and out": case(
            nn.Sequential(Apply(lambda d: d["x"] * d["mask"]), *mlp(2), Apply(lambda x: {"y": x})),
            [2, 2],
            schedule,
            ({"x": x, "mask": x[:1]}, {"y": y}),
            lambda output, target: mse_loss(output["y"], target["y"]),
        ),
    }


# Three stages on two ranks, with full and with split backward.
THREE = {
    "1f1b": pv.Schedule(["0F0 0F1 2F0 2B0 2F1 2B1 0B0 0B1", "1F0 1F1 1B0 1B1"]),
    "zb_h1": pv.Schedule(["0F0 0F1 2F0 2I0 2F1 2I1 2W0 2W1 0B0 0B1", "1F0 1F1 1I0 1I1 1W0 1W1"]),
}


def all_cases():
    schedules = {name: pv.Schedule.named(name, 2, 4) for name in ONE_COPY}
    schedules["by hand"] = BY_HAND
    schedules |= {f"random {seed}": random_schedule(seed, 4, 4, ranks=2) for seed in range(12)}
    cases = {name: case(mlp(), [4 // s.stages] * s.stages, s) for name, s in schedules.items()}
    cases |= {f"gpt, {name}": gpt(name) for name in ("1f1b", "zb_h1", "zb_v")}
    for schedule in ("1f1b", "zb_h1"):
        cases |= {f"{name}, {schedule}": c for name, c in awkward_models(schedule).items()}
    return cases


CASES = all_cases()


@pytest.fixture(scope="module")
def results():
    jobs = {name: make_job(*args, **options) for name, (args, options) in CASES.items()}
    shares = on_one_pair({name: job.work for name, job in jobs.items()})
    return {name: (job.schedule, job.result(shares[name])) for name, job in jobs.items()}


@pytest.mark.parametrize("name", CASES)
def test_two_processes_give_the_plain_gradients_in_the_scheduled_order(results, name):
    schedule, (trace, loss, gradients) = results[name]
    torch.testing.assert_close((loss, gradients), plain(*CASES[name][0]))
    assert recorded_rows(trace) == schedule.rows
    check_run(trace.run)


def test_the_trace_names_the_schedule_and_every_ranks_layers(results):
    run = results["gpt, zb_v"][1].trace.run
    assert (run.source, run.schedule, run.microbatches) == ("distributed", "zb_v", 4)
    assert [(stage.rank, stage.layers[0].name, stage.layers[0].type) for stage in run.stages] == [
        (0, "embed", "Embedding"),
        (1, "a", "Block"),
        (1, "b", "Block"),
        (0, "head", "Linear"),
    ]


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"chunks": 3}, ValueError, "8 rows do not split evenly into 3.*6 or 9 rows"),
        ({"chunks": 16}, ValueError, "Give 16 rows"),
        ({"target": torch.zeros(4, 6)}, ValueError, "the target has 4"),
        ({"model": nn.Sequential(Up(), *mlp(2), Down())}, TypeError, "no earlier layer stashes"),
        ({"model": pv.GPipe(mlp(), [1, 3], devices="cpu")}, ValueError, "already cut"),
        ({"balance": None}, ValueError, "balance is missing"),
        ({"model": nn.Sequential(*mlp(3), nn.LazyLinear(6))}, ValueError, "layer 3 is lazy"),
        ({"model": nn.Linear(6, 6)}, TypeError, "nn.Sequential"),
        ({"balance": [1, 1]}, ValueError, "adds up to 2"),
        ({"schedule": BY_HAND, "chunks": 2}, ValueError, "4 micro-batches"),
        ({"loss_fn": nn.MSELoss(reduction="sum")}, ValueError, "reduction"),
        ({"reduction": "none"}, ValueError, "reduction"),
        ({"x": "text"}, TypeError, "at least one tensor"),
        ({"device": "tpu"}, ValueError, "'cpu' or 'cuda'"),
        ({"timeout": 0}, ValueError, "timeout"),
    ],
)
def test_what_cannot_work_is_refused_before_any_process_starts(monkeypatch, change, error, cause):
    monkeypatch.delattr("pipeviz.distributed.job.on_processes")
    x, target = batch()
    arguments = {"model": mlp(), "x": x, "target": target, "loss_fn": mse_loss, "balance": [2, 2]}
    with pytest.raises(error, match=cause):
        pv.distributed.run(**arguments | change)


def test_nccl_is_chosen_only_with_a_gpu_for_every_rank(monkeypatch):
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    arguments = mlp(), *batch(), mse_loss
    assert make_job(*arguments, [2, 2]).device == "cuda"
    assert make_job(*arguments, [1, 1, 2]).device == "cpu"
    with pytest.raises(ValueError, match="each of the 3 ranks"):
        make_job(*arguments, [1, 1, 2], device="cuda")


ALONE = pv.Schedule(["0F0 1F0 1B0 0B0 0F1 1F1 1B1 0B1"])


def alone(model, loss_fn=mse_loss, data=None):
    """Plan here and now; the function that this returns does the step, on one rank."""
    job = make_job(model, *(data or batch()), loss_fn, [len(model) - 1, 1], ALONE)
    return lambda: job.result([job.work()])


@pytest.mark.parametrize(
    ("boundary", "error", "cause"),
    [
        (lambda x: (x, {1}), TypeError, r"stage 0 holds, at \[1\], a set"),
        (lambda x: 3, TypeError, "must hold tensors"),
        (lambda x: (x.to_sparse(),), TypeError, "dense"),
        (lambda x: (x, x[x > x[0, 0]]), ValueError, "for micro-batch 1.*same shapes"),
        (lambda x: (x, x.sum().item()), ValueError, "for micro-batch 1.*plain numbers"),
    ],
)
def test_a_boundary_that_the_runtime_would_garble_is_an_error(one_rank, boundary, error, cause):
    with pytest.raises(error, match=cause):
        alone(nn.Sequential(*mlp(1), Apply(boundary), Apply(lambda value: value[0])))()


def test_a_loss_for_each_row_is_an_error(one_rank):
    with pytest.raises(ValueError, match="one number"):
        alone(mlp(2), lambda output, target: (output - target).sum(1))()


def test_a_layers_own_mean_over_padded_labels_is_an_error(one_rank):
    model = nn.Sequential(Labelled(), Apply(lambda pair: cross_entropy(*pair)))
    with pytest.raises(ValueError, match="cross-entropy in a layer"):
        alone(model, lambda loss, _: loss, ((batch()[0], PADDED), None))()


def test_finding_the_shapes_leaves_no_mark_on_a_layer(one_rank):
    norm = nn.BatchNorm1d(6).double()
    alone(nn.Sequential(norm, *mlp(1)))()
    assert norm.num_batches_tracked == 2


def test_the_callers_seed_decides_the_dropout(one_rank):
    def loss(seed):
        model = nn.Sequential(nn.Dropout(), *mlp(1))
        torch.manual_seed(seed)
        return alone(model)().loss

    assert loss(1) == loss(1) != loss(2)


def test_the_callers_autocast_reaches_the_layers(one_rank):
    with torch.autocast("cpu", torch.bfloat16):
        step = alone(mlp(2).float(), data=[each.float() for each in batch()])
    assert step().trace.events[0].details["dtypes"] == ["bfloat16"]
