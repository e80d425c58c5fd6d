"""`pv.pipeline`: its arguments, its cut, and the pipe that it returns."""

import copy
import gc
import io
import random
import weakref
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.nn import functional

import pipeviz as pv
from pipeviz.engine.partition.devices import keeping_ties_together
from tests.engine.helpers import assert_same, linear, rows, skip_model, squared_error
from tests.models.helpers import Net, assert_like_plain, checked, cut, skips_of


class Tower(nn.Module):
    def __init__(self, widths=(4, 4, 4, 4, 4)):
        super().__init__()
        self.stem = linear()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 4)).double()
            for width in widths
        )
        self.shift = nn.Parameter(rows(1))

    def forward(self, x, scale=1.0, *, mode="sum"):
        h = first = self.stem(x)
        for layer in self.layers:
            h = layer(h) * scale
        return h + first + self.shift if mode == "sum" else h


def names(pipe):
    return [[name for name, _ in stage.named_children()] for stage in pipe.partitions]


def test_the_cut_balances_counted_work():
    pipe = cut(Tower([40, 4, 4, 30, 42]), rows(), stages=3)
    assert names(pipe) == [["stem", "layers.0"], ["layers.1", "layers.2", "layers.3"], ["layers.4"]]
    assert pipe.balance == [2, 3, 1]
    assert [block.work for block in pipe._cut().blocks[:2]] == [2 * 8 * 4 * 4, 2 * 2 * 8 * 4 * 40]


@pytest.mark.parametrize(
    ("layer", "shape", "work"),
    [
        (nn.Conv2d(4, 6, 3, groups=2), (2, 4, 5, 5), 2 * (2 * 6 * 3 * 3) * (2 * 3 * 3)),
        (nn.ConvTranspose2d(4, 6, 2, 2), (2, 4, 5, 5), 2 * (2 * 4 * 5 * 5) * (6 * 2 * 2)),
        (nn.LSTM(4, 6, batch_first=True), (2, 5, 4), 2 * (2 * 5) * (4 * 6) * (4 + 6)),
        (
            nn.TransformerEncoderLayer(4, 2, 6, dropout=0, batch_first=True),
            (2, 5, 4),
            2 * (2 * 5) * (4 * 4 * 4 + 2 * 5 * 4 + 2 * 4 * 6),
        ),
    ],
    ids=["convolution", "transposed", "lstm", "attention"],
)
def test_work_is_the_closed_form_with_and_without_fused_kernels(layer, shape, work):
    model, x = nn.Sequential(layer), torch.randn(shape)
    assert cut(model, x, stages=1)._cut().blocks[0].work == work
    math = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
    with math, torch.backends.mkldnn.flags(enabled=False):
        assert cut(model, x, stages=1)._cut().blocks[0].work == work


def test_names_start_the_stages_and_a_long_skip_takes_a_portal():
    pipe, _ = checked(Tower(), cut=["layers.1", "layers.2.1"])
    assert names(pipe)[:2] == [["stem", "layers.0"], ["layers.1", "layers.2.0"]]
    assert skips_of(pipe) == [("stem", 0, 2)]
    summary = pipe._cut(rows(6))
    assert [crossing.bytes for crossing in summary.crossings] == [6 * 4 * 8] * 3
    assert sum(summary.stage_weight_bytes) == sum(each.nbytes for each in pipe.parameters())


def test_too_few_or_too_large_blocks_are_opened():
    assert len(cut(Tower([4]), rows(), stages=4).partitions) == 4
    halves = nn.Sequential(Tower(), linear())
    assert "0.layers.0" in names(checked(halves, stages=3)[0])[0]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"cut": ["layer.2"]}, ValueError, "Did you mean 'layers.2'.*layers.0, layers.1, "),
        ({"cut": ["stem"]}, ValueError, "needs no name"),
        ({"cut": ["layers.3", "layers.1"]}, ValueError, "in the order"),
        ({"cut": ["layers.1", "layers.1"]}, ValueError, "each place once"),
        ({"cut": [2, 3]}, TypeError, "module names"),
        ({"cut": ["layers.1"], "stages": 3}, ValueError, "makes 2 stages"),
        ({}, TypeError, "stages=4"),
        ({"stages": 0}, ValueError, "1 or more"),
        ({"stages": 17}, ValueError, r"(?s)16 stages at most.*def forward"),
        ({"balance": [3, 3]}, TypeError, "GPipe"),
        ({"stages": 2, "checkpoint": "often"}, ValueError, "except_last"),
    ],
)
def test_wrong_arguments_name_the_fix(options, error, message):
    with pytest.raises(error, match=message):
        pv.pipeline(Tower(), rows(), **options)


def test_what_is_no_model_or_not_ready_is_refused():
    with pytest.raises(TypeError, match=r"nn\.Module"):
        pv.pipeline(lambda x: x, rows(), stages=1)
    with pytest.raises(ValueError, match="call it once"):
        pv.pipeline(nn.Sequential(nn.LazyLinear(2)), rows(), stages=1)
    with pytest.raises(RuntimeError, match="watched the model's forward"):
        pv.pipeline(Tower(), rows(width=3), stages=2)


def test_arguments_are_the_models_own():
    x = rows()
    checked(
        Tower(), x, (x, 2.0), (x, x), {"x": x, "mode": "last"}, {"scale": x, "x": x[:1]}, stages=3
    )


def test_a_dict_is_one_argument_for_a_forward_that_takes_one():
    class TakesDict(Tower):
        def forward(self, batch):
            return super().forward(batch["image"])

    model, batch = TakesDict(), {"image": rows(), "unused": rows()}
    pipe, y = cut(model, batch, stages=2), rows()
    assert_same(pipe.step(batch, y, squared_error), squared_error(model(batch), y).detach())
    assert_same(pipe(batch), model(batch))


def test_an_input_gets_its_gradient():
    model, x = Tower(), rows(requires_grad=True)
    (expected,) = torch.autograd.grad(model(x).sum(), x)
    cut(model, rows(), stages=3).step(x, None, lambda out, _: out.sum(), reduction="sum")
    assert_same(x.grad, expected)


def test_a_sequential_with_skippable_layers():
    assert skips_of(checked(skip_model(), cut=["2", "4"])[0]) == [("0", 0, 2)]


@pytest.mark.parametrize("in_a_block", [False, True])
def test_the_models_own_cross_entropies_keep_their_counts(in_a_block):
    def forward(self, x, labels):
        logits = self.c(h := self.b(self.a(x)))
        second = functional.cross_entropy(h, labels.clamp(0), ignore_index=2)
        return (self.loss if in_a_block else self.loss.forward)(logits, labels) + second + h.mean()

    weights = torch.tensor([9.0, 1, 2, 1], dtype=torch.float64)
    model = Net(forward, loss=nn.CrossEntropyLoss(weights, label_smoothing=0.1))
    plain, x = copy.deepcopy(model), rows(7)
    pipe = cut(model, (x, torch.zeros(7, dtype=torch.long)))
    for labels in ([-100, -100, 0, 1, 2, 2, 3], [0, 0, 1, -100, 2, 3, 3]):
        assert_like_plain(pipe, plain, (x, torch.tensor(labels)), lambda loss, _: loss)


def test_the_pipe_is_the_model():
    model = Tower().eval()
    pipe = cut(model, rows(), stages=2)
    assert isinstance(pipe, pv.GPipe) and not pipe.training
    assert dict(pipe.named_parameters()) == dict(model.named_parameters())
    assert pipe.train() is pipe and model.training and model.layers[0].training
    assert (len(pipe), pipe[0], pipe[-1]) == (6, model.stem, model.layers[4])
    pipe.load_state_dict((other := Tower()).state_dict())
    assert_same(model.state_dict(), other.state_dict())
    assert pipe._repr_mimebundle_() == pv.plot_model(pipe)._repr_mimebundle_()


def test_a_layer_may_have_the_name_of_a_setting():
    names = ["balance", "chunks", "devices", "step"]
    checked(nn.Sequential(OrderedDict((name, linear()) for name in names)), stages=2)


def test_copies_and_pickles_are_separate_working_pipelines():
    pipe, x = cut(Tower(), rows(), stages=3), rows()
    expected = pipe(x)
    torch.save(pipe, file := io.BytesIO())
    copies = [copy.deepcopy(pipe), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    nn.init.zeros_(pipe.stem.weight)
    for each in copies:
        assert_same(each(x), expected)


def test_watching_leaves_no_mark():
    log = []

    class Restless(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(5, 4, max_norm=0.1)
            self.norm, self.noise, self.seen = nn.BatchNorm1d(4), torch.Generator(), []
            self.register_buffer("totals", torch.zeros(2, 2))

        def forward(self, x):
            log.append(random.random())
            self.seen.append(x.add_(1))
            self.totals += 1
            self.norm.weight.grad = torch.ones(4, dtype=x.dtype)
            h = self.norm(x) + self.table(torch.arange(5)).sum(0)
            return functional.dropout(h) + torch.rand(4, generator=self.noise)

    model, x = nn.Sequential(linear(), Restless().double(), linear()), rows()

    def state():
        streams = torch.get_rng_state(), model[1].noise.get_state(), random.getstate()[1]
        return copy.deepcopy([model.state_dict(), x, *streams])

    before, call = state(), nn.Module.__call__
    cut(model, x, stages=2)
    assert_same(state(), before)
    assert log == model[1].seen == [] and nn.Module.__call__ is call
    assert all(weight.grad is None for weight in model.parameters())


def test_a_tape_serves_again_and_keeps_no_tensor(capsys):
    def forward(self, x):
        print("watched")
        return self.c(self.b(self.a(x)))

    pipe, x = cut(Net(forward), rows()), rows()
    pipe(x)
    assert capsys.readouterr().out
    optimizer = torch.optim.SGD(pipe.parameters(), 0.1)
    for _ in range(3):
        pipe.step(x, x, squared_error)
        optimizer.step()
    assert capsys.readouterr().out == ""
    reference = weakref.ref(x)
    del x
    gc.collect()
    assert reference() is None


def test_an_error_in_a_block_names_the_users_module():
    model = Tower()
    pipe = cut(model, rows(), cut=["layers.2"], checkpoint="always")
    model.layers[3].register_forward_hook(lambda *_: 1 / 0 if pv.is_recomputing() else None)
    with pytest.raises(ZeroDivisionError, match=r"stage 1, micro-batch 0, layer layers\.3"):
        pipe.step(rows(), rows(), squared_error)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_it_runs_and_is_cut_without_gradients(context):
    model, x = Tower(), rows()
    with context():
        pipe = cut(model, rows(), stages=3)
        assert_same(pipe(x), model(x))
    assert_like_plain(pipe, copy.deepcopy(model), x)


def test_a_compiled_model():
    model, x = Tower(), rows()
    model.layers[1].compile(backend="eager")
    assert_same(cut(torch.compile(model, backend="eager"), x, stages=3)(x), model(x))


def test_attributes_are_the_models_and_a_pipe_can_be_cut_again():
    model, x = Net(lambda self, x: self.c(self.b(self.a(x))) / self.warmth, warmth=1.0), rows()
    pipe = cut(cut(model, x), x, stages=2)
    pipe.warmth, pipe.chunks = 5.0, 2
    assert pipe.warmth == model.warmth == 5.0 and not hasattr(model, "chunks")
    assert_same(pipe(x), model(x))


def test_errors_about_the_batch_use_the_arguments_names():
    with pytest.raises(ValueError, match="x has 8, scale has 5"):
        cut(Tower(), (rows(), rows(5)), stages=2)
    with pytest.raises(TypeError, match="unexpected keyword argument 'y'"):
        cut(Tower(), {"x": rows(), "y": rows()}, stages=2)


def test_by_default_all_stages_that_are_tied_share_a_device():
    first, second, alone = linear(), linear(), linear()
    stages = [first, second, alone, nn.Sequential(first, second)]
    assert keeping_ties_together(stages, ["a", "b", "c", "d"]) == ["a", "a", "c", "a"]
