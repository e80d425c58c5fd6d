"""A plan against a recorded run of the same model, and against closed forms."""

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

import pipeviz as pv
from pipeviz.trace.memory import byte_curves
from tests.models import hugging_face
from tests.views.geometry import assert_tidy

ROOMY = pv.Hardware(flops=1e9, memory=1e12, bandwidth=1e9)


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)

    def forward(self, x):
        return F.relu(x + self.norm(self.conv(x)))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 3, 1)
        self.down = nn.ModuleList(Residual(8) for _ in range(3))
        self.up = nn.ModuleList(Residual(8) for _ in range(3))

    def forward(self, x):
        x, skips = self.stem(x), []
        for block in self.down:
            skips.append(x := block(x))
        for block in self.up:
            x = block(x + skips.pop())
        return self.head(x)


def text(name):
    def job():
        batch = hugging_face.text_batch((16,) * 8)
        return hugging_face.MODELS[name], batch, None, None

    return job


def images():
    return UNet, torch.randn(8, 3, 12, 12), torch.randn(8, 3, 12, 12), F.mse_loss


JOBS = {"llama": text("llama"), "gpt2": text("gpt2"), "t5": text("t5"), "unet": images}
TRIED = [("1f1b", "never"), ("gpipe", "always"), ("zb_h1", "except_last"), ("zb_v", "never")]


@pytest.mark.parametrize("name", JOBS)
def test_bytes_are_those_of_a_recorded_run(name):
    make, batch, target, loss_fn = JOBS[name]()
    plan = pv.plan(
        make, batch, ranks=2, microbatches=4, hardware=ROOMY, target=target, loss_fn=loss_fn
    )
    options = {(option.schedule, option.checkpoint): option for option in plan.options}
    for option in map(options.get, TRIED):
        pipe = pv.pipeline(make(), batch, cut=option.cut, chunks=4, checkpoint=option.checkpoint)
        with pv.record() as trace:
            pipe.step(batch, target, loss_fn or hugging_face.own_loss, option.schedule)
        planned = tuple(rank.activations for rank in option.memory)
        assert option.trace.summary().peak_bytes == planned
        if name == "unet":  # how many of its large skips are under way depends on the tasks' times
            planned = [curve.peak for curve in byte_curves(option.trace.run, trace.tasks())]
        assert planned == pytest.approx(trace.summary().peak_bytes, rel=0.05), option
        for rank, memory in enumerate(option.memory):
            own = (h for h in trace.run.holdings if trace.run.stages[h.stage].rank == rank)
            weights = {h.storage: h.bytes for h in own if h.kind == "parameters"}
            assert memory.weights == pytest.approx(sum(weights.values()), rel=0.01)


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("adam", torch.optim.Adam),
        ("momentum", lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9)),
        ("sgd", torch.optim.SGD),
    ],
)
def test_gradients_and_state_are_those_of_torchs_optimizers(name, make):
    model, x = (
        nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 4)).bfloat16(),
        torch.ones(2, 8).bfloat16(),
    )
    model[0].weight.requires_grad_(False)
    (memory,) = pv.plan(
        model, x, ranks=1, microbatches=1, hardware=ROOMY, optimizer=name
    ).best.memory
    assert all(weight.grad is None for weight in model.parameters())
    model(x).sum().backward()
    (optimizer := make(model.parameters())).step()
    state = [each for own in optimizer.state.values() for each in own.values() if each.dim()]
    assert memory.optimizer == sum(each.nbytes for each in state)
    assert memory.gradients == sum(p.grad.nbytes for p in model.parameters() if p.requires_grad)


def llama(layers, width, inner, vocabulary):
    sizes = {"hidden_size": width, "intermediate_size": inner, "vocab_size": vocabulary}
    return hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=layers, **sizes)).bfloat16()


def test_a_model_far_beyond_this_machine_has_the_closed_forms_flops():
    layers, width, inner, vocabulary, rows, length = 4, 2**17, 2**19, 50_000, 8, 2048
    ids, stream = torch.zeros(rows, length, dtype=torch.long), torch.get_rng_state()
    plan = pv.plan(
        lambda: llama(layers, width, inner, vocabulary),
        {"input_ids": ids, "labels": ids},
        ranks=2,
        microbatches=4,
        hardware=pv.Hardware(flops=1e15, memory=1e15),
        optimizer="mixed_adam",
    )
    in_products = layers * (4 * width**2 + 3 * width * inner) + vocabulary * width
    flops = rows * length * (6 * in_products + 12 * layers * length * width)
    assert plan.flops == pytest.approx(flops, rel=1e-6)
    assert plan.parameters > 1e12
    assert sum(each.optimizer for each in plan.best.memory) == 12 * plan.parameters
    assert [each.seconds for each in plan.options] == pytest.approx(
        sorted(each.seconds for each in plan.options)
    )
    gpipe = next(it for it in plan.options if (it.schedule, it.checkpoint) == ("gpipe", "never"))
    assert gpipe.seconds == pytest.approx(flops / 1e15 / 2 * (4 + 1) / 4, rel=0.01)
    assert torch.equal(stream, torch.get_rng_state())


def test_convolutions_count_as_in_torchs_own_counter():
    from torch.utils.flop_counter import FlopCounterMode

    make, x, y, loss_fn = images()
    with FlopCounterMode(display=False) as counter:
        loss_fn(make()(x), y).backward()
    assert (
        pv.plan(make, x, ranks=2, microbatches=2, hardware=ROOMY).flops == counter.get_total_flops()
    )


def test_what_is_said_to_fit_does():
    def plan(ranks=2, microbatches=2, memory=510_000, optimizer="adam"):
        def make():
            return nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(8)))

        hardware, sizes = pv.Hardware(1e9, memory), {"ranks": ranks, "microbatches": microbatches}
        return pv.plan(make, torch.zeros(320, 64), hardware=hardware, optimizer=optimizer, **sizes)

    tight = plan()
    assert tight.best is None and "Nothing fits. It would fit with" in str(tight)
    ranks, microbatches, optimizer, _ = (remedy.split()[0] for remedy in tight.would_fit)
    assert plan(ranks=int(ranks)).best and plan(microbatches=int(microbatches)).best
    assert optimizer == "an" and plan(optimizer="sgd").best
    assert_tidy(tight.picture().drawing)
    least = min(max(option.peak_bytes) for option in tight.options)
    assert plan(memory=least).best and not plan(memory=least - 1).best


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(16, 4)
        self.experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(4))

    def forward(self, x):
        weight, chosen = self.router(x).softmax(-1).topk(2)
        out = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows, slot = torch.where(chosen == number)
            out.index_add_(0, rows, expert(x[rows]) * weight[rows, slot, None])
        return out


def test_routing_is_taken_as_even_and_other_reads_name_their_line():
    x = torch.randn(32, 16, requires_grad=True)
    sizes = {"ranks": 2, "microbatches": 2, "hardware": ROOMY}
    plan = pv.plan(lambda: nn.Sequential(Experts(), Experts()), x, **sizes)
    assert plan.flops == 2 * 6 * 32 * (16 * 4 + 2 * 16 * 16)
    assert "taken as even" in str(plan)

    class Reader(nn.Linear):
        def forward(self, x):
            return x if super().forward(x).sum() > 0 else -x

    with pytest.raises(ValueError, match=r"(?s)depend on its weights.*sum\(\) > 0"):
        pv.plan(lambda: nn.Sequential(Reader(16, 16), Reader(16, 16)), x, **sizes)


def test_heavy_weights_that_do_little_work_are_spread_if_they_must_be():
    def make():
        linears = (nn.Linear(512, 512) for _ in range(4))
        convolutions = (nn.Conv2d(8, 8, 31, padding=15) for _ in range(4))
        return nn.Sequential(*linears, nn.Unflatten(1, (8, 8, 8)), *convolutions)

    sizes = {"ranks": 2, "microbatches": 2}
    plan = pv.plan(make, torch.zeros(2, 512), hardware=pv.Hardware(1e9, 13e6), **sizes)
    fitting = {each.cut[0]: each.fits for each in plan.options if each.schedule == "1f1b"}
    assert fitting == {"7": False, "2": True}


def test_experts_and_a_model_that_checkpoints_itself():
    def plan(make):
        return pv.plan(make, hugging_face.text_batch(), ranks=2, microbatches=2, hardware=ROOMY)

    def checkpointing():
        (model := hugging_face.MODELS["llama"]()).gradient_checkpointing_enable()
        return model

    plain, own = plan(hugging_face.MODELS["llama"]), plan(checkpointing)
    assert own.flops == plain.flops and "checkpoints its own layers" in str(own)
    router, expert = 6 * 48 * 4 * 16 * 4, 6 * 48 * 4 * 3 * 16 * 32
    assert plan(hugging_face.MODELS["mixtral"]).flops == plain.flops + router + expert


def test_a_model_on_the_meta_device_is_planned_alike():
    with torch.device("meta"):
        meta = UNet()
    x = torch.zeros(4, 3, 8, 8)
    plans = [pv.plan(it, x, ranks=2, microbatches=2, hardware=ROOMY) for it in (meta, UNet)]
    assert str(plans[0]) == str(plans[1])
    assert "estimate" in str(plans[0]) and "tensor and data parallelism" in str(plans[0])


def test_every_option_is_a_trace_that_saves_and_opens(tmp_path):
    plan = pv.plan(UNet, torch.zeros(4, 3, 8, 8), ranks=2, microbatches=4, hardware=ROOMY)
    assert_tidy(plan.picture(title="U-Net", number_from=1).drawing)
    for option in plan.options:
        option.trace.save(tmp_path / "option.json")
        assert pv.load(tmp_path / "option.json").summary().makespan == option.seconds
    assert "An estimate" in plan.best.trace.summary().axis.assumptions
    assert pv.explore(plan.best.trace).save(tmp_path / "best.html").exists()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"ranks": 99}, ValueError, "fewer ranks"),
        ({"microbatches": 9}, ValueError, "has 4 rows, too few for 9"),
        ({"optimizer": "lion"}, ValueError, "one of adam"),
        ({"hardware": "A100"}, TypeError, r"pv\.Hardware\(flops="),
        ({"model": lambda: None}, TypeError, "must return an nn.Module"),
        ({"target": torch.zeros(4)}, TypeError, "loss_fn"),
    ],
)
def test_bad_arguments_name_the_fix(change, error, message):
    good = {"model": UNet, "ranks": 2, "microbatches": 2, "hardware": ROOMY}
    with pytest.raises(error, match=message):
        pv.plan(batch=torch.zeros(4, 3, 8, 8), **good | change)
    with pytest.raises(ValueError, match="memory must be a number above 0"):
        pv.Hardware(1e12, 0, 1)
