"""Differences that are easy to miss: in state, in small numbers, and in shared memory."""

import copy
import enum
import itertools
import queue
import random
import threading
import time
import warnings
import weakref
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.checkpoint import checkpoint

import pipeviz as pv
from tests.engine.helpers import Fn, assert_same, linear, mlp, pipeline, rows


class With(nn.Module):
    """A layer that is `function(self, x)`, and has these attributes."""

    def __init__(self, function, **attributes):
        super().__init__()
        for name, value in {"function": function, **attributes}.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x)


def around(layer, loss_fn=mse_loss, dtype=torch.float64):
    pipe = pipeline(nn.Sequential(linear(), layer, linear()).to(dtype))
    return pv.verify(pipe, rows().to(dtype), rows().to(dtype), loss_fn)


def wrong(report):
    return [(row.kind, row.name) for row in report.rows if not row.ok and row.kind != "log"]


def logs(report):
    """Those that differ. The first line must name them."""
    names = [row.name for row in report.rows if not row.ok and row.kind == "log"]
    first_line = str(report).splitlines()[0]
    assert not report.ok or all(f"`{name}`" in first_line for name in names[:3])
    return names


def verdicts(report):
    return [way.verdict for way in report.ways]


# ---- State


def warms_up(self, x):
    self.steps += 1
    return x if self.steps < 500 else 2 * x


def centres_in_eval(self, x):
    if not self.training:
        return x - self.centre
    self.centre.lerp_(x.detach().mean(0), 0.1)
    return x


def anneals_in_a_dict(self, x):
    self.settings["heat"] *= 0.999999
    return x if self.settings["heat"] > 0.5 else 2 * x


def now_and_then(self, x):
    self.steps += 1
    return x if self.steps % 50 else 2 * x


def acts_in_backward(self, x):
    self.steps += 1
    factor = 1 if self.steps < 500 else 2
    return x * factor - x.detach() * (factor - 1)


@pytest.mark.parametrize(
    ("layer", "name"),
    [
        (With(warms_up, steps=0), "1.steps"),
        (With(warms_up, steps=torch.zeros(())), "1.steps"),
        (With(now_and_then, steps=100_001), "1.steps"),
        (With(acts_in_backward, steps=0), "1.steps"),
        (With(centres_in_eval, centre=rows()[0]), "1.centre"),
        (With(anneals_in_a_dict, settings={"heat": 1.0}), "1.settings['heat']"),
        (With(lambda it, x: warms_up(it.run, x), run=SimpleNamespace(steps=0)), "1.run.steps"),
    ],
)
def test_an_attribute_that_matters_later_is_compared(layer, name):
    before = float(getattr(layer, "steps", 0))
    report = around(layer)
    assert (wrong(report), report.layer) == ([("attribute", name)], "1")
    assert layer.training and getattr(layer, "steps", 0) == before


def test_so_is_a_variable_in_a_closure():
    steps = 0

    def late(x):
        nonlocal steps
        steps += 1
        return x if steps < 500 else 2 * x

    assert "once per micro-batch: `1.function.steps`" in around(Fn(late)).reason
    assert steps == 0


class Slotted:
    __slots__ = ("steps",)

    def __init__(self):
        self.steps = 0


class Phase(enum.Enum):
    OFF, ON = False, True


def add_one(array):
    array += 1


@pytest.mark.parametrize(
    ("make", "advance", "name"),
    [
        (lambda: (0,), lambda it: setattr(it, "held", (it.held[0] + 1,)), "1.held[0]"),
        (lambda: [0], lambda it: it.held.append(it.held.pop() + 1), "1.held[0]"),
        (Slotted, lambda it: setattr(it.held, "steps", it.held.steps + 1), "1.held.steps"),
        (lambda: deque(maxlen=100), lambda it: it.held.append(len(it.held) > 99), "len(1.held)"),
        (list, lambda it: it.held.append(len(it.held) > 99), "len(1.held)"),
        (lambda: "a", lambda it: setattr(it, "held", "ab"[it.held == "a"]), "1.held"),
        (lambda: Phase.ON, lambda it: setattr(it, "held", Phase(not it.held.value)), "1.held"),
        (lambda: None, lambda it: setattr(it, "held", None if it.held else object()), "1.held"),
        (lambda: abs, lambda it: setattr(it, "held", add_one if it.held is abs else abs), "1.held"),
        (lambda: np.float32(0), lambda it: setattr(it, "held", it.held + 1), "1.held"),
        (lambda: np.zeros(3), lambda it: add_one(it.held), "1.held"),
        (lambda: np.zeros(20_000), lambda it: add_one(it.held), "1.held"),
        (lambda: torch.full((), 1e5), lambda it: add_one(it.held), "1.held"),
        (
            lambda: torch.ones(0),
            lambda it: setattr(it, "held", torch.ones(len(it.held) + 1)),
            "1.held",
        ),
    ],
)
def test_state_is_found_wherever_it_is_kept(make, advance, name):
    layer = With(lambda it, x: (advance(it), x)[1], held=make())
    report = pv.verify(
        pipeline(nn.Sequential(linear(), layer), checkpoint="never"), rows(), rows(), mse_loss
    )
    assert (wrong(report), report.layer) == ([("attribute", name)], "1")
    assert repr(getattr(layer.held, "steps", layer.held)) == repr(getattr(make(), "steps", make()))


@pytest.mark.parametrize("per_call", [False, True])
def test_a_large_buffer_is_judged_by_how_far_it_moves(per_call):
    layer = With(lambda it, x: (it.seen.add_(1 if per_call else len(x)), x)[1])
    layer.register_buffer("seen", torch.tensor(1e5))
    assert wrong(around(layer, dtype=torch.float32)) == [("buffer", "1.seen")] * per_call


@pytest.mark.parametrize("momentum", [0, 0.004])
def test_the_weights_of_a_teacher_that_the_loss_moves_are_compared(momentum):
    def loss_fn(output, target):
        teacher.bias.lerp_(model[0].bias.detach(), momentum)
        return mse_loss(output, target)

    model = nn.Sequential(linear(), linear())
    teacher = copy.deepcopy(model[0]).requires_grad_(False)
    teacher.unloaded = nn.Linear(2, 2, device="meta")
    report = pv.verify(pipeline(model), rows(), rows(), loss_fn)
    assert wrong(report) == [("weight", "teacher.bias")] * bool(momentum)
    assert not momentum or "`teacher.bias` is updated once per micro-batch" in report.reason
    assert torch.equal(teacher.bias, model[0].bias)


def test_code_behind_a_later_step_does_not_run(tmp_path):
    class Saving(nn.Module):
        calls = 0

        def forward(self, x):
            type(self).calls += 1
            if self.calls > 100:
                (tmp_path / "saved").touch()
            return x

    class Derived(Saving):
        pass

    assert wrong(around(Derived())) == [("attribute", "Derived.calls")]
    assert "calls" not in vars(Derived) and Saving.calls == 0 and not list(tmp_path.iterdir())


def test_logs_and_caches_are_not_state():
    def keeps(self, x):
        self.seen += len(x)
        self.last, self.clock = x, time.perf_counter()
        self.log.append(x.sum().item())
        if self.ones is None or len(self.ones) != len(x):
            self.ones = torch.ones_like(x)
        return x * self.ones

    report = around(With(keeps, seen=0, log=[], ones=None))
    assert report.ok and sorted(logs(report)) == ["1.last", "1.ones", "len(1.log)"]


@pytest.mark.parametrize("is_read", [False, True])
def test_a_tally_is_a_log_unless_the_model_reads_it(is_read):
    class Tally(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls, self.by_size = 0, {"all": 0}

        def forward(self, x):
            self.calls += 1
            self.by_size["all"] += 1
            return x

    class WarmUp(Tally):
        def forward(self, x):
            return super().forward(x) * (2 if self.calls > 500 else 1)

    report = around(WarmUp() if is_read else Tally())
    assert wrong(report) == [("attribute", "1.calls")] * is_read
    assert ("1.calls" in logs(report)) != is_read


def test_a_count_that_a_special_method_reads_is_no_tally():
    class Clock:
        steps = 0

        def __bool__(self):
            return self.steps > 500

    def warms_up(self, x):
        self.clock.steps += 1
        return 2 * x if self.clock else x

    clock = Clock()
    clock.steps = 0
    assert wrong(around(With(warms_up, clock=clock))) == [("attribute", "1.clock.steps")]


@pytest.mark.parametrize("order", [1, -1])
def test_nor_is_one_that_is_read_under_another_name(order):
    def counts(self, x):
        self.shared["steps"] += 1
        return x

    state = {"steps": 0}
    reads = With(lambda it, x: 2 * x if it.clock["steps"] > 500 else x, clock=state)
    report = around(nn.Sequential(*[With(counts, shared=state), reads][::order]))
    assert [kind for kind, _ in wrong(report)] == ["attribute"]


@pytest.mark.parametrize("summary", [torch.mean, torch.max])
def test_an_average_that_starts_at_its_first_value(summary):
    def follows(self, x):
        now = summary(x).item()
        self.level = now if self.level is None else self.level + 0.1 * (now - self.level)
        return x

    assert wrong(around(With(follows, level=None))) == [("attribute", "1.level")]


@pytest.mark.parametrize("best", [min, max])
def test_the_best_value_so_far(best):
    def keeps(self, x):
        self.best = (best([x.mean().item(), *self.best[:1]]),)
        return x

    assert wrong(around(With(keeps, best=()))) == [("attribute", "1.best[0]")]


def counting_up():
    step = 0
    while True:
        yield (step := step + 1)


@pytest.mark.parametrize(
    "make",
    [itertools.count, counting_up, lambda: iter(range(999)), lambda: enumerate([0] * 999)],
)
def test_an_iterator_that_a_layer_advances(make):
    layer = With(lambda it, x: (next(it.steps), x)[1], steps=make(), idle=make())
    report = around(layer)
    assert (wrong(report), report.layer) == ([("attribute", "1.steps")], "1")


@pytest.mark.parametrize("is_read", [False, True])
def test_a_queue_is_a_log_unless_the_model_reads_it(is_read):
    def puts(self, x):
        self.sizes.put(len(x))
        return x

    def reads(self, x):
        return puts(self, x) * (2 if self.sizes.qsize() > 999 else 1)

    report = around(With(reads if is_read else puts, sizes=queue.Queue()))
    assert [row.name for row in report.rows if not row.ok] == ["len(1.sizes)"]
    assert report.ok != is_read


def test_a_list_that_only_the_training_loop_reads_is_a_log():
    class Recorder(nn.Module):
        def __init__(self):
            super().__init__()
            self.outputs, self.by_size = [], {}

        def forward(self, x):
            outputs = self.by_size.setdefault(len(x), torch.ones_like(x)) * x
            self.outputs.append(x.detach())
            return outputs

        def report(self):
            print(self.summary())

        def summary(self):
            return torch.cat(self.outputs)

    report = around(Recorder())
    assert report.ok and "len(1.outputs)" in logs(report)


@pytest.mark.parametrize("is_detached", [False, True])
def test_an_auxiliary_loss_that_a_layer_keeps_for_the_training_loop(is_detached):
    def routes(self, x):
        self.penalty = (x.detach() if is_detached else x).square().mean()
        return x

    def loss_fn(output, target):
        history["loss"].append(loss := mse_loss(output, {"loss": target}["loss"]))
        return loss

    history = {"loss": []}
    report = around(With(routes), loss_fn)
    assert wrong(report) == [("attribute", "1.penalty")] * (not is_detached)


@pytest.mark.parametrize(
    ("draw", "ok"),
    [
        (lambda _: torch.rand(()), True),
        (lambda _: np.random.rand(), True),
        (lambda it: it.own.random(), False),
    ],
)
def test_a_rare_event_that_does_not_come_is_told(draw, ok):
    report = around(With(lambda it, x: 0 * x if draw(it) < 1e-9 else x, own=random.Random(0)))
    assert wrong(report) == [("attribute", "1.own")] * (not ok)
    assert not ok or "random streams" in logs(report)[0]


@pytest.mark.parametrize("entries", [0, 3])
def test_a_window_of_losses_that_nothing_reads_is_a_log(entries):
    def loss_fn(output, target):
        loss = mse_loss(output, target)
        window.append(loss.item())
        return loss

    window = deque([0.5] * entries, maxlen=3)
    report = around(linear(), loss_fn)
    assert report.ok and len(logs(report)) == 1 and len(window) == entries


def test_an_input_in_a_no_chunk_is_no_stray_weight():
    batch = rows(), pv.NoChunk([rows(1, requires_grad=True)])
    pipe = pipeline(nn.Sequential(Fn(lambda it: it[0] * it[1][0]), linear()))
    report = pv.verify(pipe, batch, rows(), mse_loss)
    assert report.ok and report.rows[-1].name == "input[1][0]"


@pytest.mark.filterwarnings("ignore:The model writes into")
@pytest.mark.parametrize(
    ("make", "fill", "name"),
    [
        (dict, lambda cache, x: cache.update(last=x), "input[1]['last']"),
        (lambda: torch.zeros_like(rows()), torch.Tensor.copy_, "input[1]"),
    ],
)
def test_a_blank_part_of_the_batch_that_a_forward_fills(make, fill, name):
    layer = Fn(lambda batch: (fill(batch[1], batch[0]), batch[0])[1])
    report = pv.verify(pipeline(nn.Sequential(layer, linear())), (rows(), make()), rows(), mse_loss)
    assert wrong(report) == [("batch", name)] and "fills in a copy" in report.reason


def test_state_that_is_passed_in_with_the_batch():
    def remembers(batch):
        x, memory, counts = batch
        memory.copy_(x.detach())
        counts["steps"] += 1
        return x * (2 if counts["steps"] > 99 else 1)

    batch = rows(), rows(), pv.NoChunk({"steps": 0})
    report = pv.verify(pipeline(nn.Sequential(Fn(remembers), linear())), batch, rows(), mse_loss)
    assert [kind for kind, _ in wrong(report)] == ["attribute"] and "input[1]" in logs(report)
    assert batch[2].tensor == {"steps": 0}


def test_extra_state_is_compared():
    class Peak(nn.Module):
        peak = 0.0

        def forward(self, x):
            self.peak = x.max().item()
            return x

        def get_extra_state(self):
            return {"peak": self.peak, "format": "e4m3"}

    report = around(nn.Sequential(Fn(lambda x: x * len(x)), Peak(), Fn(lambda x: x / len(x))))
    assert wrong(report) == [("buffer", "1.1._extra_state['peak']")]


@pytest.mark.parametrize("name", ["loss_fn", "centred"])
def test_the_losss_buffers_are_compared(name):
    class Centred(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("centre", rows()[0])

        def forward(self, output, target):
            self.centre.lerp_(output.detach().mean(0), 0.1)
            return mse_loss(output, target)

    centred = Centred()
    report = around(linear(), centred if name == "loss_fn" else lambda *given: centred(*given))
    assert wrong(report) == [("buffer", f"{name}.centre")]
    assert verdicts(report) == ["matches", "differs", "differs"]


def test_a_weight_that_forward_moves_by_little():
    def follows(self, x):
        self.teacher.weight.data.lerp_(self.student.weight.data, 0.001)
        return self.student(x)

    student = linear()
    layer = With(follows, student=student, teacher=copy.deepcopy(student).requires_grad_(False))
    assert wrong(around(layer, dtype=torch.float32)) == [("weight", "1.teacher.weight")]


def test_a_weight_that_forward_only_keeps_in_bounds():
    def bounded(self, x):
        with torch.no_grad():
            self.inner.weight[0].clamp_(-0.1, 0.1)
        return x * self.inner.weight[0].clone()

    pipe = pipeline(nn.Sequential(With(bounded, inner=linear())), checkpoint="never")
    assert pv.verify(pipe, rows(), rows(), mse_loss)


# ---- Hooks on a finished gradient


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("on_node", [False, True])
def test_their_calls_are_counted_and_not_made(on_node, is_reentrant, tmp_path):
    layer = With(lambda it, x: checkpoint(it.inner, x, use_reentrant=is_reentrant), inner=linear())
    weight, log = layer.inner.weight, tmp_path / "log"
    node = torch.autograd.graph.get_gradient_edge(weight).node
    register = node.register_hook if on_node else weight.register_post_accumulate_grad_hook
    register(lambda *_: log.touch())

    report = around(layer)
    assert wrong(report) == [("hook calls", "1.inner.weight")] * is_reentrant
    assert ("use_reentrant=False" in str(report)) == is_reentrant and not log.exists()
    weight.sum().backward()
    assert log.exists()


def test_a_hook_on_several_gradients_is_not_run(tmp_path):
    layer, log = linear(), tmp_path / "log"
    torch.autograd.graph.register_multi_grad_hook(list(layer.parameters()), lambda _: log.touch())
    assert around(layer) and not log.exists()
    layer(rows()).sum().backward()
    assert log.exists()


# ---- Small and large numbers


@pytest.mark.parametrize("mixes", [False, True])
def test_a_faint_branch_is_judged_by_its_own_size(mixes):
    layer = With(lambda it, x: x + 1e-6 * it.inner(x - mixes * x.mean(0)), inner=linear())
    report = around(layer, dtype=torch.float32)
    assert wrong(report) == [("gradient", "1.inner.weight")] * mixes


def test_a_faint_batch_norm_is_named():
    norm = nn.BatchNorm1d(4, track_running_stats=False)
    report = around(With(lambda it, x: x + 1e-6 * it.norm(x), norm=norm), dtype=torch.float32)
    assert report.layer == "1.norm"


@pytest.mark.parametrize("seed", range(4))
def test_a_gradient_that_is_all_rounding_raises_no_alarm(seed):
    torch.manual_seed(seed)
    layer = With(lambda it, x: (x + it.shift).softmax(1), shift=nn.Parameter(torch.rand(())))
    assert around(layer, dtype=torch.float32)


@pytest.mark.parametrize("fill", [-1e4, -1e9, -torch.inf])
@pytest.mark.parametrize("mixes", [False, True])
def test_a_masks_fill_hides_no_error(fill, mixes):
    mask = torch.tensor([0, 0, 0, fill])
    pipe = pipeline(nn.Sequential(nn.Linear(4, 4), Fn(lambda x: x - mixes * x.mean(0) + mask)))
    report = pv.verify(pipe, torch.randn(8, 4), torch.arange(8) % 3, cross_entropy)
    assert (report.ok, report.layer) == ((False, "1") if mixes else (True, None))


# ---- The batch


@pytest.mark.parametrize(
    ("parts", "ok"),
    [
        (lambda data: (data, data), False),
        (lambda data: (data[:-1], data[1:]), False),
        (lambda data: (data, data.clone()), True),
    ],
)
def test_an_input_that_is_changed_in_place_and_is_also_the_target(parts, ok):
    data = rows()
    before, pipe = data.clone(), pipeline(nn.Sequential(Fn(lambda x: x.div_(2)), linear()))
    report = pv.verify(pipe, *parts(data), mse_loss)
    assert report.ok == ok and (ok or "changes in place" in report.reason)
    assert_same(data, before)


def test_a_gradient_penalty_on_the_input():
    def penalty(output, x):
        return torch.autograd.grad(output.sum(), x, create_graph=True)[0].square().mean()

    x = rows(requires_grad=True)
    report = pv.verify(pipeline(mlp()), x, x, penalty)
    assert report.ok and report.ways[0].verdict == "matches"


def test_an_attribute_of_the_input_reaches_only_the_plain_model():
    x = rows()
    x.scale = 2
    pipe = pipeline(nn.Sequential(Fn(lambda x: x * getattr(x, "scale", 1)), linear()))
    assert pv.verify(pipe, x, rows(), mse_loss).layer == "0"


def test_a_batch_from_inference_mode():
    pipe = pipeline(mlp())
    with torch.inference_mode():
        assert pv.verify(pipe, rows(), rows(), mse_loss)


# ---- The Sequential


@pytest.mark.parametrize("build", [pipeline, pv.Pipe])
@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.__setitem__(2, linear()),
        lambda model: model.__delitem__(0),
        lambda model: model.append(nn.Tanh()),
        lambda model: model.register_forward_hook(lambda *given: 2 * given[2]),
    ],
)
def test_a_later_change_to_the_sequential_is_reported(build, change):
    model = mlp()
    pipe = build(model)
    change(model)
    with pytest.warns(UserWarning, match="since this pipeline was built"):
        pipe.step(rows(), rows(), mse_loss)
    with pytest.warns(UserWarning, match="since this pipeline was built"):
        report = pv.verify(pipe, rows(), rows(), mse_loss)
    assert not report.ok and "since this pipeline was built" in report.reason


@pytest.mark.parametrize("also_in_the_model", [False, True])
def test_a_layer_that_was_replaced_in_the_pipe_is_not(also_in_the_model):
    model, head = mlp(), linear()
    pipe = pipeline(model)
    for each in [pipe, model] if also_in_the_model else [pipe]:
        each.add_module("2", head)
    with warnings.catch_warnings(action="error"):
        assert pv.verify(pipe, rows(), rows(), mse_loss)


def test_a_sequentials_own_train_is_followed():
    class Frozen(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)[1].eval()
            return self

    pipe = copy.deepcopy(pipeline(Frozen(linear(), nn.Dropout()))).eval().train()
    assert [each.training for each in (pipe, *pipe)] == [True, True, False]
    assert list(pipe.state_dict()) == ["0.weight", "0.bias"]
    assert pv.verify(pipe, rows(), rows(), mse_loss)


@pytest.mark.parametrize("adds", [0, 1])
def test_a_sequentials_own_call_is_what_the_pipe_is_held_to(adds):
    class Residual(nn.Sequential):
        def __call__(self, x):
            return super().__call__(x) + adds * x

    with pytest.warns(UserWarning, match="Residual has a __call__"):
        pipe = pipeline(Residual(linear(), linear()))
    assert pv.verify(pipe, rows(), rows(), mse_loss).ok == (not adds)


# ---- What the report says beside its verdict


@pytest.mark.parametrize(
    ("x", "words"),
    [
        (lambda: rows(), None),
        (lambda: rows() * torch.nan, "The plain loss is nan"),
        (lambda: rows(1), "only 1 of the 4 micro-batches"),
        (lambda: rows().bfloat16(), "up to 11% pass"),
    ],
)
def test_a_check_that_shows_little_says_so(x, words):
    x = x()
    report = pv.verify(pipeline(mlp().to(x.dtype)), x, torch.ones_like(x), mse_loss)
    assert report.ok and len(report.notes) == bool(words)
    assert not words or (words in str(report) and words in report._repr_html_())


def test_a_model_in_eval_mode_gets_a_note():
    report = pv.verify(
        pipeline(nn.Sequential(linear(), nn.Dropout())).eval(), rows(), rows(), mse_loss
    )
    assert report.ok and "training mode was not checked" in report.notes[0]


def test_a_weight_that_gets_only_zero_gradients_is_named():
    report = around(With(lambda it, x: x + 0 * it.inner(x), inner=linear()))
    assert report.ok and "a difference: `1.inner.weight`, `1.inner.bias`." in report.notes[0]


def test_the_state_of_a_hooks_object_is_compared():
    class Recorder:
        rows, rank = 0, 0.0

        def hook(self, layer, args, output):
            self.rows += len(output)
            self.kept = output.detach()
            output.register_hook(self.add_to_rank)

        def add_to_rank(self, gradient):
            self.rank += (gradient * self.kept).sum().item()

    layer = linear()
    layer.register_forward_hook(Recorder().hook)
    report = around(layer)
    assert wrong(report) == [("attribute", "Recorder.rank")] and logs(report) == ["Recorder.kept"]


def test_a_coarse_copy_for_a_log_does_not_widen_the_tolerance():
    def logs(self, x):
        self.last = x.bfloat16().detach()
        return x - 0.01 * x.mean(0)

    assert around(With(logs)).layer == "1"


def test_a_loss_with_one_dimension():
    assert around(linear(), lambda *given: torch.zeros(1) + mse_loss(*given))


def test_text_in_the_output_is_compared():
    pipe = pipeline(nn.Sequential(linear(), Fn(lambda x: (x, "many" if len(x) > 4 else "few"))))
    report = pv.verify(pipe, rows(), rows(), lambda output, y: mse_loss(output[0], y))
    assert wrong(report) == [("output", "output[1]")]


def test_a_weight_inside_a_reentrant_checkpoint_is_blamed_on_its_layer():
    layer = With(lambda it, x: checkpoint(it.inner, x, use_reentrant=True), inner=linear())
    layer.inner.weight.register_hook(lambda gradient: gradient.clamp(-1e-4, 1e-4))
    assert around(layer).layer == "1"


def test_no_mark_on_what_is_further_away():
    class Counting(torch.autograd.Function):
        calls = 0

        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            Counting.calls += 1
            weight.main_grad += 1
            return gradient

    def forward(self, x):
        global LAST
        LAST = x
        self.proxy.steps += 1
        self.reference().steps += 1
        return Counting.apply(self.inner(x))

    def loss_fn(output, target):
        loss_fn.calls += 1
        optimizer.step()
        scheduler.step()
        return mse_loss(output, target)

    trainers = [With(None, steps=0) for _ in range(2)]
    layer = With(forward, inner=linear(), reference=weakref.ref(trainers[0]))
    vars(layer)["proxy"] = weakref.proxy(trainers[1])
    weight, loss_fn.calls = layer.inner.weight, 0
    weight.main_grad = torch.zeros(())
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], 1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    around(layer, loss_fn)
    counts = Counting.calls, weight.main_grad, loss_fn.calls, scheduler.last_epoch
    assert not any(counts) and not any(each.steps for each in trainers)
    assert optimizer.param_groups[0]["lr"] == 1 and "LAST" not in globals()


def test_a_gradient_that_arrives_while_a_model_is_watched_stays():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = mlp(2)

        def forward(self, x):
            if not done.is_set():  # which nothing takes back
                thread = threading.Thread(target=lambda: self.body[0][0].bias.sum().backward())
                thread.start()
                thread.join()
                done.set()
            return self.body(x)

    done, model = threading.Event(), Net()
    pv.pipeline(model, rows(), 2, devices="cpu")
    assert model.body[0][0].bias.grad.tolist() == [1] * 4


@pytest.mark.parametrize("loss_reads_it", [False, True])
def test_a_forward_that_writes_into_its_batch(loss_reads_it):
    def reweights(batch):
        batch["weight"] = 2
        return batch["x"]

    def loss_fn(output, batch):
        return output.square().mean() * batch["weight"] ** loss_reads_it

    batch, pipe = {"x": rows(), "weight": 1}, pipeline(nn.Sequential(Fn(reweights), linear()))
    with pytest.warns(UserWarning, match="writes into a dict"):
        report = pv.verify(pipe, batch, batch, loss_fn)
    assert report.ok != loss_reads_it and "input['weight']" in logs(report)
    assert batch["weight"] == 1


def test_under_a_cache_of_parametrized_weights():
    with nn.utils.parametrize.cached():
        report = around(nn.utils.parametrizations.weight_norm(linear()))
    assert report.ok and report.ways[0].verdict == "matches"
