"""Kinds of layer that people really write."""

import copy
import gc
import random
import threading
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import pipeviz as pv
from tests.engine.helpers import (
    Fn,
    assert_same,
    assert_trains_like_plain,
    each_mode,
    each_way,
    gradients,
    linear,
    mlp,
    pipeline,
    rows,
    squared_error,
    train,
)


def assert_like_plain_micro_batches(model, way, **options):
    plain, x, y = copy.deepcopy(model), rows(), rows()
    with pv.record():
        train(pipeline(model, **options), x, y, way)
    squared_error(torch.cat([plain(part) for part in x.chunk(4)]), y).backward()
    assert_same([gradients(model), model.state_dict()], [gradients(plain), plain.state_dict()])


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
@each_mode
@each_way
def test_scripted_and_traced_layers(mode, way):
    with warnings.catch_warnings(action="ignore"):
        norm = nn.Sequential(linear(), nn.BatchNorm1d(4, dtype=torch.float64), nn.Tanh())
        model = nn.Sequential(torch.jit.trace(mlp(1), rows()), torch.jit.script(norm), linear())
    before, x, y = copy.deepcopy(model.state_dict()), rows(), rows()
    with pv.record():
        train(pipeline(model, checkpoint=mode), x, y, way)
    results = [gradients(model), copy.deepcopy(model.state_dict())]
    model.zero_grad()
    model.load_state_dict(before)
    squared_error(torch.cat([model(part) for part in x.chunk(4)]), y).backward()
    assert_same(results, [gradients(model), model.state_dict()])
    assert pv.verify(pv.Pipe(model.eval(), chunks=2), x, y, squared_error)


@pytest.mark.parametrize("way", [None, "1f1b", "zb_h1"])
def test_compiled_layers(way):
    model, x, y = mlp(2), rows(), rows()
    train(model, x, y)
    expected = gradients(model)
    model.zero_grad()
    compiled = nn.Sequential(*(torch.compile(layer, backend="aot_eager") for layer in model))
    compiled(x)  # on this thread first, as the manual advises for torch 2.11
    train(pipeline(compiled, chunks=2, checkpoint="never"), x, y, "1f1b")  # donates its buffers
    model.zero_grad()
    train(pipeline(compiled, chunks=2), x, y, way)
    assert_same(gradients(model), expected)


@pytest.mark.filterwarnings("ignore")  # torch.compile names all that it cannot trace
def test_a_compiled_pipe():
    model, x, y = mlp(2), rows(), rows()
    plain = copy.deepcopy(model)
    train(torch.compile(pipeline(model, chunks=2), backend="aot_eager"), x, y)
    train(plain, x, y)
    assert_same(gradients(model), gradients(plain))


@each_way
def test_an_output_that_was_made_inside_torch_func(way):
    def hidden_of(x):
        hidden = []
        torch.func.grad(lambda x: hidden.append(x.tanh()) or hidden[0].sum())(x)
        return hidden[0]

    model = nn.Sequential(linear(), Fn(hidden_of), linear())
    assert_trains_like_plain(model, [2, 1], way, checkpoint="never")


class Doubling(torch.Tensor):
    """A subclass that changes what a layer computes."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return 2 * result if func is functional.linear else result


@each_mode
@each_way
@pytest.mark.parametrize("first", [linear, nn.Tanh])
def test_a_tensor_subclass_reaches_every_layer(first, mode, way):
    model = nn.Sequential(first(), linear(), nn.Tanh(), linear())
    assert_trains_like_plain(model, [3, 1], way, rows().as_subclass(Doubling), checkpoint=mode)


@each_mode
def test_a_hook_on_the_first_stage_sees_data_that_needs_no_gradient(mode):
    pipe, seen = pipeline(mlp(2), checkpoint=mode), set()
    pipe.partitions[0].register_forward_pre_hook(lambda _, args: seen.add(args[0].requires_grad))
    train(pipe, rows(), rows())
    assert seen == {False}


@each_mode
@each_way
def test_a_packed_sequence_crosses_a_boundary(mode, way):
    pack = Fn(lambda x: pack_padded_sequence(x[:, :, None], [4] * len(x), batch_first=True))
    unpack = Fn(lambda pair: pad_packed_sequence(pair[0], batch_first=True)[0].sum(-1))
    model = nn.Sequential(linear(), pack, nn.GRU(1, 2, dtype=torch.float64), unpack)
    assert_trains_like_plain(model, [2, 1, 1], way, checkpoint=mode)


class Force(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy = nn.Sequential(linear(), nn.Tanh())

    def forward(self, x):
        return torch.autograd.grad(self.energy(x).sum(), x, create_graph=True)[0].sin()


@each_mode
@each_way
def test_a_layer_may_ask_for_a_gradient_in_its_forward(mode, way):
    assert_trains_like_plain(
        nn.Sequential(linear(), Force(), Force()), [1, 2], way, checkpoint=mode
    )


class Codebook(nn.Module):
    """Updates a table from its input, through `.data`, and uses it."""

    def __init__(self, size, as_parameter):
        super().__init__()
        table = torch.ones(size, dtype=torch.float64)
        self.table = nn.Parameter(table, False) if as_parameter else nn.Buffer(table)

    def forward(self, x):
        self.table.data.mul_(0.9).add_(x.detach().mean())
        return (x + self.table[:4]).sin()


@each_mode
@each_way
@pytest.mark.parametrize(("size", "as_parameter"), [(4, True), (100_000, False)])
def test_a_table_that_the_forward_updates(size, as_parameter, mode, way):
    model = nn.Sequential(linear(), Codebook(size, as_parameter), linear())
    assert_like_plain_micro_batches(model, way, checkpoint=mode)


class Remembering(nn.Module):
    def forward(self, x):
        self.last = (x.exp(), {"side": x.sin().square().mean()})
        return x.tanh()


@each_mode
@each_way
def test_a_layer_that_keeps_its_outputs_leaks_nothing(mode, way):
    pipe, memory = pipeline(nn.Sequential(linear(), Remembering(), linear()), checkpoint=mode), []
    pipe[1].register_forward_hook(lambda layer, *_: memory.append(weakref.ref(layer.last[0])))
    for _ in range(3):
        train(pipe, rows(), rows(), way)
    assert sum(tensor() is not None for tensor in memory) == 1
    layer = weakref.ref(pipe[1])
    del pipe
    gc.collect()
    assert layer() is None


# Not both at once: the attribute is gone while another thread recomputes its layer.
@pytest.mark.parametrize("options", [{"checkpoint": "never"}, {"parallel": False}], ids=str)
def test_step_refuses_a_loss_that_reads_an_earlier_stages_attribute(options):
    model = nn.Sequential(linear(), Remembering(), linear())

    def loss_fn(output, target):
        return squared_error(output, target) + model[1].last[1]["side"]

    with pytest.raises(RuntimeError, match=r"stage 0 made.*stash and pop"):
        train(pipeline(model, [2, 1], **options), rows(), rows(), "1f1b", loss_fn)


def test_a_custom_module_on_two_stages_keeps_them_on_one_thread():
    shared = Remembering()
    with pv.record() as trace:
        pipeline(nn.Sequential(shared, shared))(rows())
    assert {event.thread for event in trace.events} == {threading.current_thread().name}


def test_two_callers_lose_no_batch_norm_update():
    norm = nn.BatchNorm1d(4, dtype=torch.float64)
    pipe = pipeline(nn.Sequential(linear(), norm), [2], checkpoint="always")
    work = lambda: [train(pipe, rows(), rows()) for _ in range(10)]  # noqa: E731
    threads = [threading.Thread(target=work) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert norm.num_batches_tracked == 2 * 10 * 4


def test_a_small_patch_of_foreign_randomness_is_noticed():
    draw = random.Random(0)

    def cutout(x):
        keep = torch.ones_like(x)
        keep[:, draw.randrange(100, 4000)] = 0
        return x * keep

    for _ in range(10):
        output = pipeline(nn.Sequential(Fn(cutout)))(rows(8, 4096, requires_grad=True))
        with pytest.raises(RuntimeError, match="did not repeat the forward"):
            output.sum().backward()


@each_mode
def test_freezing_a_critic_for_the_forward_only(mode):
    results, model, x = [], mlp(), rows(requires_grad=True)
    for runner in (pipeline(model, checkpoint=mode), model):
        loss = runner.requires_grad_(False)(x).sum()
        runner.requires_grad_(True)
        results.append(torch.autograd.grad(loss, x))
    assert_same(*results)
    assert all(weight.requires_grad for weight in model.parameters())


def test_the_choice_of_attention_kernel_reaches_the_recompute():
    attend = Fn(lambda x: functional.scaled_dot_product_attention(*[x.reshape(-1, 1, 2, 2)] * 3))
    model, x = nn.Sequential(attend), rows(requires_grad=True)
    with sdpa_kernel(SDPBackend.MATH):
        losses = pipeline(model)(x).sum(), model(x).sum()
    assert_same(*(torch.autograd.grad(loss, x) for loss in losses))


def test_step_runs_backward_outside_autocast():
    class Island(nn.Linear):
        def forward(self, x):
            with torch.autocast("cpu", enabled=False):
                return super().forward(x)

    model, x = nn.Sequential(Island(4, 4), Island(4, 4)), torch.randn(8, 4)
    plain = copy.deepcopy(model)
    with torch.autocast("cpu", torch.bfloat16):
        train(pipeline(model), x, x, "zb_h1")
    train(plain, x, x)
    torch.testing.assert_close(gradients(model), gradients(plain))


def test_step_refuses_what_it_would_skip():
    pipe, labels = pipeline(mlp()), torch.randint(4, (8,))
    pipe.register_forward_hook(lambda module, args, output: 2 * output)
    with pytest.raises(TypeError, match="step would skip them"):
        pipe.step(rows(), labels, nn.CrossEntropyLoss())


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@each_way
def test_a_script_is_not_rewritten_between_a_forward_and_its_recompute(way):
    class Block(nn.Sequential):
        """A new class, which TorchScript has not warmed up."""

    with warnings.catch_warnings(action="ignore"):
        model = nn.Sequential(linear(), torch.jit.script(Block(linear(), nn.GELU())), linear())
    pipe, x, y = pipeline(model, [2, 1]), rows(), rows()
    for _ in range(4):
        pipe.zero_grad()
        train(pipe, x, y, way)
    expected = torch.autograd.grad(squared_error(model(x), y), list(model.parameters()))
    assert_same(tuple(gradients(model).values()), expected)
