"""Whatever a forward does between its blocks gets the model's answer, or an error with the line."""

import copy
import ctypes
import random
import weakref
from dataclasses import dataclass
from types import SimpleNamespace

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

import pipeviz as pv
from tests.engine.helpers import Fn, Pop, Stash, assert_same, gradients, linear, rows
from tests.models.helpers import Net, assert_like_plain, checked, cut


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.scale * gradient, None


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x**3

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]  # not the true slope, so a replay must call it


reverse = Reverse.apply


def fills_a_tensor(self, x):
    out = torch.zeros_like(x)
    out[:, :2] = self.a(x)[:, :2]
    out[:, 2:] += self.b(x)[:, 2:]
    return self.c(out) + out


def writes_through_a_view(self, x):
    h = self.b(self.a(x))
    h[:, 0].mul_(3)
    return self.c(h)


def without_gradients(self, x):
    h = self.a(x)
    with torch.no_grad():
        teacher = reverse(self.b(h), 2) * self.a.weight.sum()
    return self.c(h + teacher)


def in_autocast(self, x):
    h = self.b(self.a(x)).float()
    with torch.autocast("cpu", torch.bfloat16):
        h = h.detach() @ torch.full((4, 4), 0.3)
    return self.c(h.double())


def through_numpy(self, x):
    return self.c(self.b(self.a(x)) * torch.from_numpy(numpy.sign(x.numpy())))


def writes_to_a_literal(self, x):
    shift = torch.tensor([1.0, 2, 3, 4]).mul_(2)
    return self.c(self.b(self.a(x) + shift) + shift)


def counts_rows(self, x):
    h = self.a(x).view(len(x), 2, 2).transpose(1, 2).reshape(x.shape[0], -1)
    return self.c(torch.stack([self.b(row) for row in h]))


GLUE = {
    "a residual": lambda self, x: self.c(self.b(self.a(x)).relu()) + x,
    "weights of its own": lambda self, x: self.c(self.b(self.a(x) @ self.c.weight.T) + self.a.bias),
    "a block twice": lambda self, x: self.a(self.c(self.b(self.a(x)))),
    "forward called by name": lambda self, x: self.c(self.b(self.a(self.b.forward(x)))),
    "a Function": lambda self, x: self.c(Reverse.apply(self.b(self.a(x)), 0.5)),
    "a Function under another name": lambda self, x: self.c(self.b(reverse(self.a(x), 3))),
    "a Function without ctx": lambda self, x: self.c(Cube.apply(self.b(self.a(x)))),
    "in place": lambda self, x: self.c(self.b(self.a(x).mul_(2)).add_(x)),
    "a tensor hook": lambda self, x: self.c(
        (h := self.b(self.a(x)), h.register_hook(lambda gradient: gradient * 2))[0]
    ),
    "torch's checkpoint": lambda self, x: self.c(
        checkpoint(self.b, self.a(x), use_reentrant=False)
    ),
    "a reentrant checkpoint": lambda self, x: self.c(
        checkpoint(self.b, self.a(x), use_reentrant=True)
    ),
    "a module made on the way": lambda self, x: self.c(nn.Softmax(1)(self.b(self.a(x)))),
    **{
        function.__name__: function
        for function in (
            *(fills_a_tensor, writes_through_a_view, without_gradients, in_autocast),
            *(through_numpy, writes_to_a_literal, counts_rows),
        )
    },
}


@pytest.mark.parametrize("name", GLUE)
def test_glue_is_replayed(name):
    checked(Net(GLUE[name]))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_function_in_the_glue():
    def swish(x):
        return x * x.sigmoid()

    scripted = torch.jit.script(swish)
    with torch.jit.optimized_execution(False):
        checked(Net(lambda self, x: self.c(scripted(self.b(self.a(x))))))


# ---- Glue that reads data


def takes_a_branch(self, x):
    h = self.b(self.a(x))
    return self.c(h if x.sum() > 0 else h.sin())


def reads_an_activation(self, x):
    h = self.b(self.a(x))
    return self.c(h / h.abs().max().item() if h.mean().item() > 0 else h.cos())


def loops_over_the_rows(self, x):
    h = self.b(self.a(x))
    return self.c(torch.stack([row * 2 if x[at, 0] > 0 else row for at, row in enumerate(h)]))


def takes_a_list(self, x):
    h, keeps = self.b(self.a(x)), (x > 0).sum(1).tolist()
    return self.c(torch.stack([row * keep for row, keep in zip(h, keeps, strict=True)]))


def selects_rows(self, x):
    h, chosen = self.a(x), x[:, 0] > 0
    picked = self.b(h[chosen])
    extra = torch.zeros_like(h).masked_scatter(chosen[:, None], picked.view(len(picked), 4))
    return self.c(h + extra)


def counts_chosen_rows(self, x):
    h, order = self.a(x), x[:, 0].argsort()
    count = int((x[:, 0] < 0).sum())
    return self.c(torch.cat([self.b(h[order][:count]), h[order][count:]])[order.argsort()])


@pytest.mark.parametrize(
    "forward",
    [
        takes_a_branch,
        reads_an_activation,
        loops_over_the_rows,
        takes_a_list,
        selects_rows,
        counts_chosen_rows,
    ],
)
def test_reads_take_the_plain_models_path_in_every_batch(forward):
    x = rows()
    checked(Net(forward), x, -x, x.abs(), -x.abs(), rows(5), x)


def test_a_length_is_the_whole_batchs():
    def trims(self, x, lengths):
        return self.c(self.b(self.a(x[:, : lengths.max()]))).mean(1)

    x = rows(8 * 6).view(8, 6, 4)
    checked(Net(trims), *((x, torch.randint(1, most, (8,))) for most in (7, 4, 3)))


def test_a_packed_lstm_after_dropout():
    def packs(self, x, lengths):
        packed = pack_padded_sequence(self.drop(self.a(x)), lengths, True, enforce_sorted=False)
        padded, _ = pad_packed_sequence(self.lstm(packed)[0], batch_first=True)
        return self.c(padded.view(-1, padded.size(1), 4).sum(1))

    model = Net(packs, drop=nn.Dropout(1e-12), lstm=nn.LSTM(4, 4).double())
    x = rows(8 * 6).view(8, 6, 4)
    checked(model, *((x, torch.randint(1, 7, (8,))) for _ in range(3)), cut=["lstm", "c"])


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(linear() for _ in range(4))

    def forward(self, x):
        out = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            if (chosen := x.argmax(1) == index).any():
                out[chosen] = expert(x[chosen])
        return out


def test_a_mixture_of_experts_stays_whole():
    model = Net(lambda self, x: self.c(self.mix(self.a(x))), mix=Experts())
    pipe, _ = checked(model, stages=3)
    assert list(pipe) == [model.a, model.mix, model.c]


def test_a_read_after_dropout_names_its_line():
    def forward(self, x):
        h = self.b(functional.dropout(self.a(x)))
        return self.c(h * h.sum().item())

    with pytest.raises(ValueError, match=r"(?s)test_glue.py.*h\.sum\(\)\.item\(\).*nn.Module"):
        cut(Net(forward), rows())(rows())


@pytest.mark.parametrize(
    ("seed", "draw"),
    [
        (torch.manual_seed, lambda: torch.rand([])),
        (random.seed, random.random),
        (numpy.random.seed, numpy.random.rand),
    ],
    ids=["torch", "python", "numpy"],
)
def test_layer_drop_drops_what_the_plain_model_drops(seed, draw):
    def forward(self, x):
        for layer in self.layers:
            x = x if draw() < 0.4 else layer(x)
        return self.c(x)

    model, x = Net(forward, layers=nn.ModuleList(linear() for _ in range(5))), rows()
    pipe = cut(model, x, stages=3)
    seed(1)
    expected = [model(x) for _ in range(8)]
    seed(1)
    assert_same([pipe(x) for _ in range(8)], expected)
    assert len({output.sum().item() for output in expected}) > 4


def test_noise_in_the_glue_is_new_each_time_and_repeats_in_a_recompute():
    model = Net(lambda self, x: self.c(self.b(self.a(x) * torch.randn(x.shape)).tanh()))
    found, x = [], rows(1).expand(8, 4)
    for mode in ("always", "never"):
        pipe = cut(copy.deepcopy(model), x, checkpoint=mode)
        torch.manual_seed(1)
        (output := pipe(x)).sum().backward()
        assert len(torch.cat([output, pipe(x)]).unique(dim=0)) == 16
        found.append(gradients(pipe))
    assert_same(*found)


# ---- What the watched run fixed

SCALE, SETTINGS = 1.0, {"scale": 1.0}


def test_every_later_change_is_followed(monkeypatch):
    in_closure = 1.0

    def forward(self, x):
        scale = self.temperature * self.config.sizes[0] * SCALE * SETTINGS["scale"] * in_closure
        h = self.b(self.a(x)) * scale * getattr(type(self), "of_class", 1) * self.array[0]
        return self.c(h if self.training else -h.to(self.a.weight.dtype))

    class Mine(Net):
        of_class = 1.0

    def change_closure():
        nonlocal in_closure
        in_closure = 5.0

    config, x = SimpleNamespace(sizes=[1.0]), rows()
    model = Mine(forward, temperature=1.0, config=config, array=numpy.ones(1))
    pipe, seen = cut(model, x), set()
    for change in (
        lambda: None,
        lambda: setattr(model, "temperature", 2.0),
        lambda: config.sizes.insert(0, 3.0),
        lambda: monkeypatch.setitem(globals(), "SCALE", 7.0),
        lambda: monkeypatch.setitem(SETTINGS, "scale", 0.1),
        change_closure,
        lambda: setattr(Mine, "of_class", 0.3),
        lambda: model.array.fill(0.2),
        model.eval,
        lambda: setattr(model, "b", linear()),
        lambda: setattr(pipe, "c", linear()),
    ):
        change()
        assert_same(pipe(x), model(x))
        seen.add(model(x).sum().item())
    assert len(seen) == 11
    assert pipe.partitions[1].b is model.b
    torch.testing.assert_close(pipe.float()(x.float()), model(x.float()))
    with torch.autocast("cpu"):
        assert pipe(x.float()).dtype == torch.bfloat16


def test_a_forward_that_counts_its_calls_counts_batches():
    def warms_up(self, x):
        self.calls += 1
        self.average = 0.5 * self.average + x.mean()
        return self.c(self.b(self.a(x)) * self.calls)

    model = Net(warms_up, calls=0)
    model.register_buffer("average", torch.zeros(()))
    _, plain = checked(model)
    assert model.calls == plain.calls == 6
    assert_same(model.average, plain.average)


def test_a_mask_that_forward_makes_once():
    def forward(self, x):
        if self.mask is None:
            self.mask = torch.ones(4).cumsum(0)
        return self.c(self.b(self.a(x)) * self.mask)

    checked(Net(forward, mask=None))


# ---- Blocks that share more than tensors


class Remembers(nn.Linear):
    def forward(self, x, cache):
        cache.seen.append(super().forward(x))
        return sum(cache.seen)


class Cache:
    def __init__(self):
        self.seen = []


class Penalised(nn.Linear):
    scale = 1

    def forward(self, x):
        self.penalty = super().forward(x).square()
        return self.penalty.sqrt() * self.scale


def shares_a_cache(self, x):
    cache = Cache()
    return self.c(self.b(self.a(x, cache), cache))


def sets_an_attribute(self, x):
    self.b.scale = self.a(x).sigmoid()
    h = self.b(x)
    self.b.scale = 1
    return self.c(h)


SHARING = {
    "a cache": lambda: Net(shares_a_cache, a=Remembers(4, 4), b=Remembers(4, 4)),
    "an attribute that glue reads": lambda: Net(
        lambda self, x: self.c(self.b(self.a(x))) + self.a.penalty, a=Penalised(4, 4)
    ),
    "an attribute that glue sets": lambda: Net(sets_an_attribute, b=Penalised(4, 4)),
    "a distribution": lambda: Net(
        lambda self, x: self.c(self.b(self.normal(self.a(x)).log_prob(x))),
        normal=Fn(lambda mean: torch.distributions.Normal(mean, 1, validate_args=False)),
    ),
    "a closure": lambda: Net(
        lambda self, x: self.c(self.b(self.use(lambda: x * 2) + self.a(x))), use=Fn(lambda f: f())
    ),
    "a stash": lambda: Net(
        lambda self, x: self.pop(self.c(self.b(self.stash(self.a(x))))), stash=Stash(), pop=Pop()
    ),
}


@pytest.mark.parametrize("name", SHARING)
def test_blocks_that_share_more_than_tensors(name):
    checked(SHARING[name]().double())


def test_a_block_that_sometimes_returns_its_input():
    lazy = Fn(lambda x: x if x[0, 0] > 0 else x * x[:, :1].gt(0).logical_not().add(1))
    model = Net(lambda self, x: self.c(self.b(self.a(self.lazy(x))) + x), lazy=lazy)
    checked(model, rows().abs(), -rows().abs())


def test_a_stored_tensor_can_be_looked_at_but_not_trained_on():
    def forward(self, x):
        self.code = self.b(self.a(x))
        return self.c(self.code)

    model, x = Net(forward), rows()
    output = cut(model, x)(x)
    assert_same(model.code, model.b(model.a(x)))
    with pytest.raises(ValueError, match=r"(?s)self.code = .*Return that tensor"):
        torch.autograd.grad(output.sum() + model.code.sum(), model.a.weight)


def test_hooks_run_on_blocks_and_on_opened_modules():
    model = Net(lambda self, x: self.c(self.body(x)), body=nn.Sequential(linear(), linear()))
    x, on_block, on_body = rows(), [], []
    model.body[0].register_forward_hook(lambda _, args, out: on_block.append(len(out)))
    model.body.register_forward_hook(lambda _, args, out: on_body.append(len(out)) or out * 2)
    model.register_forward_pre_hook(lambda _, args: args[0] + 1)
    pipe = cut(model, x, cut=["body.1"])
    assert on_block == on_body == []
    output = pipe(x)
    assert (on_block, on_body) == ([2, 2, 2, 2], [8])
    assert_same(output, model(x))


# ---- What cannot be cut


def shares_a_view(self, x):
    h = self.a(x)
    left = h[:, :2]
    left += self.b(self.a(x))[:, :2]
    return self.c(h)


def takes_a_gradient(self, x):
    h = self.a(x)
    return self.c(torch.autograd.grad(self.b(h).sum(), h, create_graph=True)[0])


def defines_a_function(self, x):
    class Round(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.round())
        backward = staticmethod(lambda ctx, gradient: gradient)

    return self.c(Round.apply(self.b(self.a(x))))


def hooks_with_a_mask(self, x):
    h = self.a(x)
    h.register_hook(lambda gradient: gradient * (x > 0))
    return self.c(self.b(h))


def writes_through_numpy(self, x):
    x.numpy()[:, 0] = 0
    return self.c(self.b(self.a(x)))


def returns_an_object(self, x):
    return torch.distributions.Normal(self.c(self.b(self.a(x))), 1)


@pytest.mark.parametrize(
    ("forward", "line"),
    [
        (shares_a_view, r"left \+= .*out of place"),
        (takes_a_gradient, "torch.autograd.grad.*nn.Module"),
        (defines_a_function, "x.round().*nn.Module"),
        (hooks_with_a_mask, "register_hook.*nn.Module"),
        (writes_through_numpy, r"x\.numpy.*nn.Module"),
        (returns_an_object, "Normal.*def forward.*Return its tensors"),
    ],
)
def test_the_error_names_the_line_and_the_way_out(forward, line):
    with pytest.raises(ValueError, match=f"(?s){line}"):
        cut(Net(forward), rows())


def test_an_automatic_cut_keeps_a_view_with_its_tensor():
    pipe, _ = checked(Net(shares_a_view), stages=2)
    assert pipe.balance == [3, 1]


def test_a_backward_hook_on_an_opened_module_is_refused():
    model = Net(GLUE["a residual"])
    pipe = cut(model, rows())
    model.register_full_backward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="backward hook"):
        pipe(rows())


def test_a_dataclass_comes_out():
    @dataclass
    class Output:
        hidden: torch.Tensor
        logits: torch.Tensor
        note: str = "done"

    model = Net(lambda self, x: Output(h := self.a(x), self.c(self.b(h))))
    plain, x = copy.deepcopy(model), rows()

    def same(found, expected):
        strip = lambda v: {**v, "note": None} if isinstance(v, dict) and "note" in v else v  # noqa: E731
        assert_same(strip(found), strip(expected))

    pipe = cut(model, x)
    assert_like_plain(pipe, plain, x, lambda out, _: (out.hidden * out.logits).mean(), same=same)
    assert pipe(x).note == "done"


def test_a_global_that_forward_changes_after_a_block_read_it(monkeypatch):
    def forward(self, x):
        global SCALE
        output = self.c(self.b(self.scaled(self.a(x))))
        SCALE *= 2
        return output

    model, x = Net(forward, scaled=Fn(lambda x: x * SCALE)), rows()
    monkeypatch.setitem(globals(), "SCALE", 1.0)
    expected = [model(x), model(x)]
    monkeypatch.setitem(globals(), "SCALE", 1.0)
    pipe = cut(model, x)
    assert_same([pipe(x), pipe(x)], expected)


@pytest.mark.parametrize("kept", [True, False], ids=["kept", "returned"])
def test_a_number_that_a_block_reads_for_the_glue(kept):
    class Sorts(nn.Module):
        def forward(self, x):
            count = int((x[:, 0] < 0).sum())
            if kept:
                self.count = count
            return x[:, 0].argsort(), None if kept else count

    def forward(self, x):
        order, count = self.sorts(x)
        count, h = self.sorts.count if kept else count, self.a(x)[order]
        return self.c(torch.cat([self.b(h[:count]), h[count:]])[order.argsort()])

    checked(Net(forward, sorts=Sorts()))


@pytest.mark.parametrize(
    ("mix", "line"),
    [
        (lambda h: h - h.mean(0), r"h - h.mean\(0\)"),
        (lambda h: h / len(h), r"h / len\(h\)"),
        (lambda h: h.T.softmax(1).T, "softmax"),
        (lambda h: h.cumsum(0), "cumsum"),
    ],
)
def test_glue_that_mixes_the_rows_is_refused(mix, line):
    model = Net(lambda self, x: self.c(self.b(mix(self.drop(self.a(x))))), drop=nn.Dropout())
    pipe = cut(model, rows())
    for _ in range(2):
        with pytest.raises(ValueError, match=f"(?s)other rows.*{line}"):
            pipe(rows())
    assert model.training
    pipe.chunks = 1
    assert_same(pipe.eval()(x := rows()), model(x))


def test_a_sequence_first_model_is_told_of_chunk():
    model = Net(lambda self, x: self.c(self.b(self.a(x))[0]), b=nn.GRU(4, 4).double())
    x = rows(6 * 8).view(6, 8, 4)
    with pytest.warns(UserWarning, match=r"b gives a row.*Chunk"):
        cut(model, x)(x)
    assert_same(cut(model, pv.Chunk(x, 1))(pv.Chunk(x, 1)), model(x))


def test_a_value_behind_a_weak_reference_is_followed():
    trainer, x = Cache(), rows()
    model = Net(lambda self, x: self.c(self.b(self.a(x))) * len(self.trainer.seen))
    model.trainer = weakref.proxy(trainer)
    pipe = cut(model, x)
    for step in range(3):
        trainer.seen.append(step)
        assert_same(pipe(x), model(x))


def test_a_weights_attribute_and_a_value_in_c_are_followed():
    def forward(self, x):
        return self.c(self.b(self.a(x) * getattr(self.a.weight, "scale", 1))) + self.shift[0]

    for shift in [0], bytearray(1), (ctypes.c_int * 1)():
        model, x = Net(forward), rows()
        model.shift = shift
        pipe = cut(model, x)
        for step in range(3):
            assert_same(pipe(x), model(x))
            model.a.weight.scale = step + 2
            assert_same(pipe(x), model(x))
            shift[0] += 1


def test_a_path_behind_an_exception_is_not_kept():
    def forward(self, x):
        h = self.b(self.a(x))
        try:
            torch.linalg.cholesky(x[:, :1, None])
        except RuntimeError:
            h = -h
        return self.c(h)

    checked(Net(forward), -rows().abs(), rows().abs())
