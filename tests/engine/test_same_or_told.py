"""Code that micro-batches could change without a word: it stays right, or the user is told."""

import copy
import functools
import sys
import warnings
from contextlib import ExitStack
from types import ModuleType, SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

import pipeviz as pv
from tests.engine.helpers import (
    Fn,
    assert_same,
    each_way,
    gradients,
    linear,
    mlp,
    pipeline,
    rows,
    train,
)
from tests.engine.test_verify_state import With

# ---- Losses


@pytest.mark.parametrize(("counts", "is_refused"), [((2, 1, 4), True), ((1, 2, 4), False)])
def test_a_weight_that_equals_one_micro_batchs_count(counts, is_refused):
    def loss_fn(output, labels):
        assert int((labels >= 0).sum()) > 0
        return cross_entropy(output, labels) * 2

    labels = torch.tensor([1 if at < count else -100 for count in counts for at in range(4)])
    model, x = mlp(), rows(12)
    step = functools.partial(pipeline(model, chunks=3).step, x, labels, loss_fn)
    if is_refused:
        with pytest.raises(ValueError, match="write it as a Python float"):
            step()
    else:
        assert_same(step(), loss_fn(model(x), labels))


@pytest.mark.parametrize("way", ["1f1b", "zb_h1"])
@pytest.mark.parametrize("zero", [0, 0.0, [0.0]])
def test_a_micro_batch_with_a_constant_loss(way, zero):
    def loss_fn(output, target):
        found = target[:, 0] > 0
        return (output - target)[found].square().sum() if found.any() else torch.tensor(zero)

    plain, x, y = mlp(), rows(), rows().abs()
    pipe = pipeline(copy.deepcopy(plain))
    y[:2] = -1
    assert_same(pipe.step(x, y, loss_fn, way, reduction="sum"), train(plain, x, y, None, loss_fn))
    assert_same(gradients(pipe), gradients(plain))


def test_a_step_that_raises_leaves_the_weights_of_a_checkpointed_loss_alone():
    def loss_fn(output, target):
        if target.isnan().any():
            raise KeyError
        return mse_loss(checkpoint(head, output, use_reentrant=True), target)

    head, model, x, y = linear(), mlp(), rows(), rows()
    with pytest.raises(KeyError):
        pipeline(model).step(x, torch.cat([y[:-1], y[-1:] * torch.nan]), loss_fn)
    assert head.weight.grad is None
    pipeline(model).step(x, y, loss_fn)
    assert_same(head.weight.grad, *torch.autograd.grad(mse_loss(head(model(x)), y), head.weight))


def test_an_output_that_each_micro_batch_pads_to_its_own_length():
    def padded(batch, **options):
        packed = pack_padded_sequence(*batch, batch_first=True, enforce_sorted=False)
        return pad_packed_sequence(packed, batch_first=True, **options)[0]

    def step(**options):
        model = nn.Sequential(Fn(functools.partial(padded, **options)), nn.Linear(4, 4))
        batch = torch.randn(4, 5, 4), torch.tensor([5, 1, 3, 3])
        pipeline(model, chunks=2).step(batch, None, lambda output, _: output.mean())

    with pytest.warns(UserWarning, match="total_length"):
        step()
    with warnings.catch_warnings(action="error"):
        step(total_length=5)


def test_a_first_target_whose_list_can_be_read_in_two_ways():
    def loss_fn(output, boxes):
        return sum(mse_loss(row, each.mean(0)) for row, each in zip(output, boxes)) / len(output)  # noqa: B905

    model, x, boxes = mlp(), rows(2), [rows(2), rows(2)]
    with pytest.warns(UserWarning, match="as many entries as the batch has rows"):
        pipeline(model).step(x, boxes, loss_fn)
    with warnings.catch_warnings(action="error"):
        assert_same(pipeline(model).step(x, pv.Chunk(boxes), loss_fn), loss_fn(model(x), boxes))


def test_weights_in_a_target_stay_whole_on_a_last_batch_of_their_length():
    def loss_fn(output, target):
        y, weights = target
        return sum(weight * mse_loss(output[:, at], y[:, at]) for at, weight in enumerate(weights))

    model = mlp()
    pipe = pipeline(model)
    for count in (8, 2):
        x, target = rows(count), (rows(count), (0.3, 0.7))
        assert_same(pipe.step(x, target, loss_fn), loss_fn(model(x), target))


# ---- Probes and recomputes


def test_a_switch_that_changes_the_outputs_layout():
    layer = With(lambda it, x: x.transpose(0, 1) if it.time_first else x, time_first=False)
    model, x = nn.Sequential(linear(), layer), rows(16).view(8, 2, 4)
    pipe = pipeline(model)
    for layer.time_first in (False, True):
        assert_same(pipe(x), model(x))


@pytest.mark.parametrize("size", [4, 100_000])
@pytest.mark.parametrize("write", [lambda it: it.data.add_(1), lambda it: it.data[:2].mul_(2)])
def test_a_probe_leaves_no_mark_on_a_weight_or_a_closure(size, write):
    def forward(self, x):
        write(self.weight)
        counts.rows += len(x)
        return x.mean()

    counts, expected = SimpleNamespace(rows=0), torch.ones(size)
    layer = With(forward, weight=nn.Parameter(torch.ones(size)))
    pipeline(nn.Sequential(linear(), layer), checkpoint="never")(rows())
    for _ in range(4):
        write(expected)
    assert counts.rows == 8 and torch.equal(layer.weight, expected)


def test_a_probe_passes_over_a_lazy_layer_that_is_not_in_use():
    head = nn.LazyLinear(2)
    model = nn.Sequential(linear(), Fn(lambda x: x.mean(0) if x.dim() == 2 else head(x)))
    assert_same(pipeline(model)(x := rows()), model(x))
    assert_same(pv.pipeline(model, x, stages=2, chunks=4, devices="cpu")(x), model(x))
    assert pv.verify(pipeline(model), x, None, lambda output, _: output.sum()).ok
    assert pv.balance_by_size(2, model, x) == [1, 1] and head.has_uninitialized_params()
    assert head(torch.ones(3)).shape == (2,)


def test_a_probe_does_not_copy_a_data_set_that_a_layer_names():
    class Data(torch.Tensor):
        def clone(self):
            raise AssertionError("the data set was copied")

    def forward(self, x):
        self.counts[-1] += len(x)
        return x.mean(0) / len(samples)

    samples = [(torch.zeros(4).as_subclass(Data), label) for label in range(200)]
    layer = With(forward, counts=[torch.zeros(()) for _ in range(200)])
    pipeline(nn.Sequential(linear(), layer), checkpoint="never")(rows())
    assert layer.counts[-1] == 8


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_measuring_leaves_an_embedding_with_a_largest_norm_as_it_was(kind):
    model = nn.Sequential(kind(9, 4, max_norm=0.1), nn.Linear(4, 4))
    before = copy.deepcopy(model.state_dict())
    pv.balance_by_time(2, model, torch.arange(8).view(4, 2), timeout=0)
    assert_same(model.state_dict(), before)


@pytest.mark.parametrize("kind", [nn.LazyLinear, nn.LazyBatchNorm1d])
def test_a_lazy_layer_in_use_is_refused_where_its_first_run_would_stay(kind):
    model = nn.Sequential(nn.Identity(), kind(2))
    with pytest.raises(RuntimeError, match="not initialised"):
        pv.balance_by_size(2, model, rows())
    with pytest.raises(RuntimeError, match="not initialised"):
        pv.verify(pipeline(mlp()), rows(), rows(), lambda output, _: model(output).sum())


@each_way
@pytest.mark.parametrize("is_partial", [False, True])
def test_a_recompute_leaves_no_mark_on_a_hooks_object(way, is_partial):
    class Counter:
        rows = 0

        def count(self, layer, args, output):
            self.rows += len(output)

    model, counter = mlp(), Counter()
    hook = functools.partial(Counter.count, counter) if is_partial else counter.count
    model[1].register_forward_hook(hook)
    train(pipeline(model, checkpoint="always"), rows(), rows(), way)
    assert counter.rows == 8


@each_way
@pytest.mark.parametrize("by_name", [False, True])
def test_a_recompute_leaves_no_mark_on_a_tensor_in_a_partial(way, by_name):
    def count(*args, total=None):
        (total if by_name else args[0]).add_(len(args[-1]))

    model, total = mlp(), torch.zeros(())
    hook = functools.partial(count, total=total) if by_name else functools.partial(count, total)
    model[1].register_forward_hook(hook)
    train(pipeline(model, checkpoint="always"), rows(), rows(), way)
    assert total == 8


@each_way
def test_a_hooks_object_may_hold_a_data_set(way):
    class Data(torch.Tensor):
        def clone(self):
            raise AssertionError("the data set was copied")

    class Trainer:
        def keep(self, layer, args, output):
            self.outputs["layer"].append(output.detach())
            self.large[0] += len(output)

    model, trainer = mlp(), Trainer()
    trainer.outputs, trainer.large = {"layer": [None] * 98}, torch.zeros(100_000)
    trainer.images = torch.zeros(100_000).as_subclass(Data)
    trainer.samples = [(torch.zeros(4).as_subclass(Data), label) for label in range(200)]
    trainer.unused = nn.LazyLinear(2)
    model[1].register_forward_hook(trainer.keep)
    train(pipeline(model, checkpoint="always"), x := rows(), rows(), way)
    assert trainer.large[0] == 8
    assert_same(torch.cat(trainer.outputs["layer"][98:]), model[:2](x))


@each_way
def test_a_recompute_adds_no_hook_to_a_weight(way):
    def doubling(self, x):
        if self.handle:
            self.handle.remove()
        self.handle = self.inner.weight.register_hook(lambda gradient: 2 * gradient)
        return self.inner(x)

    plain = nn.Sequential(linear(), With(doubling, inner=linear(), handle=None))
    pipe, x, y = pipeline(copy.deepcopy(plain), checkpoint="always"), rows(), rows()
    train(pipe, x, y, way), train(plain, x, y)
    assert_same(gradients(pipe), gradients(plain))


def test_verify_sees_what_eval_reads_of_the_last_micro_batch():
    def centres(self, x):
        if self.training:
            self.centre = x.detach().mean(0)
        return x if self.training else x - self.centre

    pipe = pipeline(nn.Sequential(linear(), With(centres, centre=None)))
    report = pv.verify(pipe, rows(), rows(), mse_loss)
    assert not report.ok and "eval() then reads" in report.reason and pipe[1].training


@pytest.mark.parametrize("source", ["hook", "global hook", "patch", "loss", "function", "input"])
def test_noise_beside_torchs_simplest_layers_is_the_same_in_every_mode(source, monkeypatch):
    def noisy(x):
        return x * torch.rand_like(x)

    class Noisy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, *given):
            result = super().__torch_function__(function, *given)
            return noisy(result) if function is torch.tanh else result

    def gradients_under(mode):
        torch.manual_seed(0)
        model, loss_fn = mlp(), mse_loss
        with ExitStack() as hooks:
            if source == "hook":
                model[1][0].register_forward_hook(lambda *given: noisy(given[2]))
            if source == "global hook":
                register = nn.modules.module.register_module_forward_hook
                hooks.enter_context(
                    register(lambda it, _, y: noisy(y) if type(it) is nn.Tanh else y)
                )
            if source == "loss":
                loss_fn = lambda output, y: mse_loss(noisy(output), y)  # noqa: E731
            x = rows().as_subclass(Noisy) if source == "input" else rows()
            pipeline(model, checkpoint=mode).step(x, rows(), loss_fn)
        return gradients(model)

    if source == "patch":
        monkeypatch.setattr(nn.Tanh, "forward", lambda _, x: noisy(x))
    if source == "function":
        monkeypatch.setattr(torch, "tanh", noisy)
    assert_same(gradients_under("always"), gradients_under("never"))


@pytest.mark.parametrize("on_class", [False, True])
def test_a_patched_layer_of_torchs_may_keep_state(on_class, monkeypatch):
    name = "forward" if on_class else "_conv_forward"
    original = getattr(nn.Conv1d, name)

    @functools.wraps(original)
    def growing(self, *args):
        self.calls = getattr(self, "calls", 0) + 1
        return original(self, *args) * self.calls

    def gradients_under(mode):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv1d(1, 1, 1, dtype=torch.float64), nn.Tanh())
        if not on_class:
            setattr(model[0], name, functools.partial(growing, model[0]))
        pipeline(model, [2], checkpoint=mode)(rows()[:, None]).sum().backward()
        assert model[0].calls == 4
        return gradients(model)

    if on_class:
        monkeypatch.setattr(nn.Conv1d, name, growing)
    assert_same(gradients_under("always"), gradients_under("never"))


# ---- What stages share, and what they are given


@each_way
def test_a_mask_that_one_stage_leaves_for_another(way):
    def leave(self, x):
        self.shared.mask = x > 0
        return x

    shared = SimpleNamespace(mask=None)
    use = With(lambda it, x: x * it.shared.mask, shared=shared)
    pipe = pipeline(nn.Sequential(With(leave, shared=shared), linear(), use), checkpoint="never")
    with pytest.warns(UserWarning, match="leaves a tensor as `mask`"):
        train(pipe, rows(), rows(), way)


@pytest.mark.parametrize("is_handed_on", [False, True])
def test_a_write_into_the_batch_that_is_lost(is_handed_on):
    def writes(batch):
        batch["doubled"] = 2 * batch["x"]
        return batch if is_handed_on else batch["x"]

    with warnings.catch_warnings(record=True, action="always") as given:
        pipeline(nn.Sequential(Fn(writes), nn.Identity()))({"x": rows()})
    assert any("writes into a dict" in str(each.message) for each in given) != is_handed_on


# ---- pv.pipeline


class Net(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.body, self.finish = mlp(2), finish

    def forward(self, x, *more):
        return self.finish(self.body(x), *more)


def reloaded(_):
    def finish(x):
        return x

    return finish, lambda: setattr(finish, "__code__", (lambda x: 2 * x).__code__)


def cached(_):
    config = functools.cache(lambda: SimpleNamespace(scale=1))
    return lambda x: x * config().scale, lambda: setattr(config(), "scale", 2)


def on_a_function(_):
    def finish(x):
        return x * finish.scale

    finish.scale = 1
    return finish, lambda: setattr(finish, "scale", 2)


def imported(monkeypatch):
    def finish(x):
        import own_settings

        return x * own_settings.scale

    monkeypatch.setitem(sys.modules, "own_settings", settings := ModuleType("own_settings"))
    settings.scale = 1
    return finish, lambda: setattr(settings, "scale", 2)


@pytest.mark.parametrize("make", [reloaded, cached, on_a_function, imported])
def test_a_tape_does_not_outlive_a_change(make, monkeypatch):
    finish, change = make(monkeypatch)
    model, x = Net(finish), rows()
    pipe = pv.pipeline(model, x, 2, devices="cpu", chunks=2)
    before = pipe(x)
    change()
    assert_same(pipe(x), 2 * before)


@pytest.mark.parametrize(
    "finish",
    [
        lambda h, mask: h.square().mean(1).topk(len(h) // 2).values.mean(),
        lambda h, mask: sum(row.sum() * on for row, on in zip(h, mask, strict=True)) / mask.sum(),
    ],
)
def test_a_models_own_loss_that_ranks_or_loops_over_the_rows(finish):
    x, full = rows().cumsum(0), torch.ones(8)
    pipe = pv.pipeline(Net(finish), (x, full), 2, devices="cpu", chunks=4)
    with pytest.raises(ValueError, match="no sum or mean over the rows"):
        for mask in (full, torch.tensor([1.0, 0, 1, 1, 1, 1, 1, 1])):
            pipe.step((x, mask), None, lambda loss, _: loss)
