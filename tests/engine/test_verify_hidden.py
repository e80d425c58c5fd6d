"""State in places that are hard to look into: `verify` compares it, or else names it."""

import array
import contextvars
import functools
import io
import itertools
import logging
import random
import threading
import time
import weakref
from collections import deque
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrize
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


@pytest.mark.parametrize("order", [("train", "test"), ("test", "train")])
def test_two_modules_of_one_class_in_a_dict(order):
    meters = {name: AverageModule() for name in order}
    report = around(Fn(lambda x: meters["train"](x) or x))
    assert wrong(report) == [("buffer", "meters['train'].value")]


def test_a_variable_that_only_a_special_method_names():
    steps = 0

    class Scope:
        def __enter__(self):
            nonlocal steps
            steps += 1
            return 1 if steps < 10**6 else 2

        def __exit__(self, *error):
            pass

    def forward(x):
        with Scope() as factor:
            return factor * x

    assert wrong(around(Fn(forward))) == [("attribute", "Scope.__enter__.steps")] and steps == 0


@pytest.mark.parametrize(
    ("balance", "parallel", "is_race"),
    [([1, 2], True, True), ([1, 2], False, False), ([2, 1], True, False)],
)
def test_a_flag_that_two_stages_set_and_restore(balance, parallel, is_race):
    flags = {"adapter": True}

    def forward(x):
        flags["adapter"] = False
        reference = x.tanh()
        flags["adapter"] = True
        return x - reference

    model = nn.Sequential(Fn(forward), Fn(forward), linear())
    report = pv.verify(pipeline(model, balance, parallel=parallel), rows(), rows(), nn.MSELoss())
    assert ["A layer sets `flags`" in note for note in report.notes] == [True] * is_race


def test_a_slow_average_of_weights_that_the_first_forward_makes():
    def forward(it, x):
        weight = it.linear.weight.detach()
        it.shadow = weight.clone() if it.shadow is None else it.shadow.lerp(weight, 1e-4)
        return it.linear(x) + x @ it.shadow

    report = around(With(forward, linear=linear(), shadow=None), dtype=torch.float32)
    assert wrong(report) == [("attribute", "1.shadow")]


def test_state_with_noise_in_its_last_digits_is_not_taken_for_a_clock():
    digits = io.BytesIO(random.Random(0).randbytes(10_000))  # a file, which verify cannot rewind

    def forward(it, x):
        noise = 1 + 1e-15 * digits.read(1)[0]
        it.average = (0.9 * it.average + 0.1 * x.detach().mean(0)) * noise
        it.last = x.detach().mean(0) * noise
        return x

    report = around(With(forward, average=torch.zeros(4)))
    assert wrong(report) == [("attribute", "1.average")] and logs(report) == ["1.last"]


def test_a_large_count_in_half_precision():
    assert wrong(around(With(warm_up, steps=500), dtype=torch.bfloat16)) == [
        ("attribute", "1.steps")
    ]


@pytest.mark.parametrize("count", [np.zeros(2)[::-1], np.zeros(2, dtype=object)])
def test_a_count_in_an_array_that_torch_cannot_take_as_it_is(count):
    def forward(it, x):
        it.count[0] += 1
        return x if it.count[0] < 10**6 else 2 * x

    assert wrong(around(With(forward, count=count))) == [("attribute", "1.count")]


def test_a_gradient_that_a_forward_gives_to_a_frozen_weight():
    def forward(it, x):
        it.weight.grad = x.detach().mean(0)
        return x

    layer = With(forward, weight=nn.Parameter(rows(1)[0], requires_grad=False))
    assert wrong(around(layer)) == [("gradient", "1.weight")] and layer.weight.grad is None


def test_gradients_that_are_all_nan_get_a_note():
    report = around(Fn(lambda x: x + (0 * x).sqrt()))
    assert report.ok and "NaN gradients" in report.notes[0]


def test_a_parametrization_that_the_first_forward_adds_is_taken_back():
    def forward(it, x):
        if not parametrize.is_parametrized(it.linear):
            parametrize.register_parametrization(it.linear, "weight", nn.Tanh())
        return it.linear(x)

    layer = With(forward, linear=linear())
    pipe = pipeline(nn.Sequential(linear(), layer), checkpoint="never")
    assert pv.verify(pipe, rows(), rows(), nn.MSELoss()) and type(layer.linear) is nn.Linear


class Settings(dict):
    __getattr__ = dict.__getitem__


class Picture:
    __array_interface__ = None


@pytest.mark.parametrize("kind", [Settings, Picture])
def test_an_object_that_answers_questions_oddly(kind):
    held = kind()
    assert around(With(lambda it, x: x, held=held)) and around(Fn(lambda x: (held, x)[1]))


@pytest.mark.parametrize("base", [dict, list, deque])
def test_an_attribute_of_a_containers_subclass(base):
    history = type("History", (base,), {})()
    history.steps = 0
    assert wrong(around(Fn(lambda x: warm_up(history, x)))) == [("attribute", "history.steps")]


class WarmUp(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps = 1000

    def forward(self, x):
        self.steps += 1
        return x if self.steps < 10**6 else 2 * x


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore")
def test_a_count_in_a_scripted_layer():
    layer = torch.jit.script(WarmUp())
    assert wrong(around(layer)) == [("attribute", "1.steps")] and layer.steps == 1000
    pipeline(nn.Sequential(linear(), layer), checkpoint="always")(rows()).sum().backward()
    assert layer.steps == 1004  # the recomputes do not count


def test_a_warm_up_that_counts_rows_is_named():
    def forward(it, x):
        it.seen += len(x)
        return x if it.seen < 10**6 else x / it.seen

    report = around(With(forward, seen=0))
    assert report.ok and "Training moves `1.seen`" in report.notes[0]


def test_an_output_that_lacks_entries_in_eval_mode():
    def forward(it, x):
        return x if it.training else x[:, : 1 + len(x) // 4].argsort(1).tolist()

    report = pv.verify(
        pipeline(nn.Sequential(linear(), With(forward))), rows(), rows(), nn.MSELoss()
    )
    assert not report
    assert any(row.kind == "in eval" and row.error == float("inf") for row in report.rows)


def test_a_run_that_differs_and_then_raises_is_reported():
    def raise_in_the_rerun(*_):
        raise RuntimeError("out of luck")

    layer = Fn(lambda x: x - x.mean(0))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pipeviz.engine.verify.calls.Calls.watching", raise_in_the_rerun)
        report = around(layer)
    assert not report and "out of luck" in report.reason


def test_a_layer_that_chooses_its_attention_kernel():
    def attend(x):
        with sdpa_kernel(SDPBackend.MATH):
            time.sleep(0.002)  # the other stages enter their blocks meanwhile
            return x.tanh()

    pipe = pipeline(nn.Sequential(linear(), Fn(attend), Fn(attend), Fn(attend)))
    for _ in range(5):
        pipe.step(rows(), rows(), nn.MSELoss())
        assert torch.backends.cuda.flash_sdp_enabled()
    assert "`sdpa_kernel`" in pv.verify(pipe, rows(), rows(), nn.MSELoss()).notes[0]


def test_a_switch_of_torchs_that_a_layer_sets_is_taken_back():
    def forward(x):
        torch.backends.cudnn.benchmark = True
        return x

    assert around(Fn(forward)) and not torch.backends.cudnn.benchmark


@pytest.mark.filterwarnings("ignore")
def test_a_compressed_sparse_weight_is_put_back():
    weight = nn.Parameter(torch.randn(4, 4).relu().to_sparse_csr())
    before = weight.detach().to_dense()
    layer = With(lambda it, x: torch.sparse.mm(it.weight, x.T).T, weight=weight)
    pv.verify(pipeline(nn.Sequential(layer)), rows().float(), rows().float(), nn.MSELoss())
    assert torch.equal(layer.weight.detach().to_dense(), before)


@pytest.mark.parametrize("how", ["context", "numpy"])
def test_a_value_that_each_layer_sets_for_itself(how):
    context = SimpleNamespace(scale=None)

    def forward(it, x):
        if how == "context":
            context.scale = it.scale
            return x.tanh() * context.scale
        state = np.random.get_state()
        np.random.seed(it.scale)
        x = x * np.random.rand()
        np.random.set_state(state)
        return x

    model = nn.Sequential(linear(), With(forward, scale=1), With(forward, scale=2))
    report = pv.verify(pipeline(model, checkpoint="never"), rows(), rows(), nn.MSELoss())
    assert any("A layer sets" in note for note in report.notes)


def test_a_backbone_in_eval_mode_is_named():
    report = around(nn.Sequential(nn.Sequential(linear(), nn.Dropout()).eval(), linear()))
    assert report.ok and report.notes == (
        "These are in eval mode, and were checked only so: `1.0`.",
    )


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_a_read_only_target_with_missing_values(tmp_path):
    np.save(tmp_path / "labels.npy", rows().fill_diagonal_(torch.nan).numpy())
    y = torch.from_numpy(np.load(tmp_path / "labels.npy", mmap_mode="r"))

    def loss_fn(output, target):
        return ((output - target.nan_to_num()) * target.isfinite()).square().mean()

    assert pv.verify(pipeline(mlp()), rows(), y, loss_fn)


def test_a_buffer_that_torch_cannot_compare():
    layer = Fn(torch.tanh)
    layer.register_buffer("packed", torch.ones(4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2))
    model, x = nn.Sequential(linear(), layer), rows()
    pipeline(model)(x).sum().backward()
    expected = torch.autograd.grad(model(x).sum(), model[0].weight)
    torch.testing.assert_close(model[0].weight.grad, expected[0])


def test_a_rare_event_that_draws_as_much_as_a_pipe_does():
    def forward(x):
        return 2 * x if torch.rand(1, dtype=torch.float64) < 1e-9 else x

    assert logs(around(Fn(forward))) == ["random streams"]


@pytest.mark.parametrize("method", [random.Random(1).random, itertools.count().__next__])
def test_a_generator_that_is_held_by_its_method(method):
    report = around(With(lambda it, x: x if it.draw() >= 0 else -x, draw=method))
    assert ("attribute", "1.draw") in wrong(report)


def test_rows_that_come_in_pairs():
    def loss_fn(output, _):
        return (output[0::2] - output[1::2]).square().mean()

    report = pv.verify(pipeline(mlp(), chunks=3), rows()[:6], None, loss_fn)
    assert not report and "if your rows come in groups" in report.reason


def test_state_in_a_librarys_closure():
    library = {"__name__": "json.hooks"}  # by its name, a part of the standard library
    exec("def counting(seen): return lambda *_: seen.append(1)", library)
    layer = linear()
    layer.register_forward_hook(library["counting"]([]))
    assert "Training changes `seen`" in around(layer).notes[0]


def test_what_a_global_hook_keeps():
    kept = {}

    def keep(layer, _, output):
        if isinstance(layer, nn.Tanh):
            kept["penalty"] = output.abs().mean()

    with nn.modules.module.register_module_forward_hook(keep):
        assert wrong(around(nn.Tanh())) == [("attribute", "kept['penalty']")] and not kept


def test_a_function_that_was_patched_into_a_librarys_class(monkeypatch):
    state = SimpleNamespace(steps=0)
    monkeypatch.setattr(nn.Softsign, "forward", lambda _, x: warm_up(state, x))
    assert wrong(around(nn.Softsign())) == [("attribute", "state.steps")] and state.steps == 0


def test_a_layer_that_makes_its_input_need_a_gradient():
    def forces(x):
        return torch.autograd.grad(x.requires_grad_().sin().sum(), x, create_graph=True)[0]

    x = rows()
    assert pv.verify(pipeline(nn.Sequential(Fn(forces), linear())), x, rows(), nn.MSELoss())
    assert not x.requires_grad


def test_a_batch_in_read_only_mappings():
    batch = MappingProxyType({"parts": [MappingProxyType({"x": rows()})]})
    for layer, is_right in ((nn.Tanh(), True), (nn.Softmax(0), False)):
        model = nn.Sequential(Fn(lambda it: it["parts"][0]["x"]), layer, linear())
        assert pv.verify(pipeline(model), batch, rows(), nn.MSELoss()).ok is is_right
