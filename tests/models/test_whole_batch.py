"""What a forward does with the batch as a whole: its losses, its summaries and its state."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.engine.helpers import Fn, assert_same, rows
from tests.models.helpers import Net, assert_like_plain, checked, cut


def body(self, x):
    return self.c(self.b(self.a(x)))


def itself(output, _):
    return output


def masked_batch(count=7):
    mask = (rows(count) > 0).double()
    mask[:2] = 0
    return rows(count), mask


def accumulates(self, x, mask):
    loss = (body(self, x).square() * mask).sum()
    loss /= mask.sum().clamp(min=1)
    return loss


MEANS = {
    "a masked mean": lambda self, x, mask: (body(self, x).square() * mask).sum() / mask.sum(),
    "a count as a float": lambda self, x, mask: (body(self, x) * mask).sum() / mask.sum().item(),
    "a count as an int": lambda self, x, mask: (
        (body(self, x) * mask).sum() / int(mask.long().sum())
    ),
    "beside a plain mean": lambda self, x, mask: (
        0.3 * ((h := body(self, x)) * mask).sum() / (mask.sum() + 1e-8) - h.abs().mean()
    ),
    "a sum over the number of rows": lambda self, x, mask: (
        functional.mse_loss(body(self, x), mask, reduction="sum") / len(x)
    ),
    "with a penalty": lambda self, x, mask: (
        (body(self, x).sum(1) + self.a.weight.square().sum()).mean() + self.b.weight.norm()
    ),
    "in place": accumulates,
    "of shape (1,)": lambda self, x, mask: (body(self, x) / len(x)).sum().view(1),
    "each row over their number": lambda self, x, mask: (body(self, x) / len(x)).sum(),
    "a count that the model makes": lambda self, x, mask: (
        (h := body(self, x)).square().sum() / ((h > 0).sum() + 1)
    ),
}


@pytest.mark.parametrize("name", MEANS)
def test_a_mean_that_the_model_writes_out_is_the_batchs(name):
    plain = copy.deepcopy(model := Net(MEANS[name]))
    pipe = cut(model, masked_batch())
    for batch in (masked_batch(), masked_batch(), masked_batch(8)):
        assert_like_plain(pipe, plain, batch, itself)


@pytest.mark.parametrize(
    ("forward", "line"),
    [
        (lambda self, x, mask: body(self, x)[mask > 0].mean(), r"mask > 0"),
        (lambda self, x, mask: functional.mse_loss(body(self, x), mask).sqrt(), "sqrt"),
        (lambda self, x, mask: (h := body(self, x)).sum() / h.abs().sum(), r"h\.abs"),
        (lambda self, x, mask: body(self, x).std(), "std"),
        (lambda self, x, mask: (body(self, x) - x.roll(1, 0)).square().mean(), "roll"),
        (lambda self, x, mask: body(self, x).mean() + self.a.bias.norm() / len(x), "norm"),
        (lambda self, x, mask: functional.mse_loss(body(self, x), x, weight=mask), "weight"),
        (lambda self, x, mask: (body(self, x).mean(0) * (x.T @ x)).sum(), r"x\.T"),
    ],
)
def test_a_loss_that_does_not_add_up_is_refused(forward, line):
    model, batch = Net(forward), masked_batch()
    with pytest.raises(ValueError, match=f"(?s)no sum or mean.*{line}"):
        cut(model, batch).step(batch, None, itself)
    assert all(weight.grad is None for weight in model.parameters())


def test_such_a_number_may_be_returned_beside_the_loss():
    model = Net(lambda self, x: (loss := body(self, x).square().mean(), loss.exp()))
    assert_like_plain(
        cut(model, rows()), copy.deepcopy(model), rows(), lambda o, _: o[0], ways=["1f1b"]
    )


MIXING = {
    "h @ h.T": lambda self, h: functional.cross_entropy(h @ h.T, torch.arange(len(h))),
    "h.abs().max()": lambda self, h: h / h.abs().max(),
    "h.mean(0)": lambda self, h: h + 0 * h.mean(0),
    "h.std(0)": lambda self, h: h / h.std(0) if self.training else h,
    "/ len(h)": lambda self, h: (torch.randn_like(h) * h / len(h)).sum(),
    "arange": lambda self, h: (h, torch.arange(len(h))),
    "h.cumsum(0)": lambda self, h: h.cumsum(0).view(-1, 2),
}


@pytest.mark.parametrize("line", MIXING)
def test_mixing_is_found_whatever_the_numbers_are(line):
    model = Net(lambda self, x: MIXING[line](self, body(self, x)))
    with pytest.raises(ValueError, match="other rows") as raised:
        cut(model, rows())(rows())
    assert line in str(raised.value).partition("lambda self, h")[2]


def test_rows_may_be_flattened_behind_time():
    model = Net(lambda self, x: body(self, x).transpose(0, 1).reshape(-1, 4))
    x = rows(24).view(8, 3, 4)
    assert_like_plain(cut(model, x), copy.deepcopy(model), x, lambda o, _: o.mean(), ways=["1f1b"])


def test_squeeze_leaves_a_micro_batch_its_one_row():
    checked(Net(lambda self, x: body(self, x)[:, :1].squeeze()), rows(5), rows(4))


def test_a_range_up_to_the_longest_length_is_the_batchs():
    def forward(self, x, lengths):
        return body(self, x) * (torch.arange(lengths.max()) < lengths[:, None]).double().mean(
            1, True
        )

    checked(Net(forward), (rows(), torch.arange(1, 9)), (rows(), torch.randint(1, 5, (8,))))


def counts_in_place(self, x):
    self.steps += 1
    return body(self, x) * self.steps * (2 if self.steps > 2 else 1)


def moves_a_teacher(self, x):
    h = self.a(x)
    self.b.weight.data = 0.9 * self.b.weight.data + 0.1 * self.a.weight.data
    return self.c(self.b(h))


def clamps_a_weight(self, x):
    with torch.no_grad():
        self.a.bias.clamp_(-0.1, 0.1)
    return body(self, x) * self.a.bias


@pytest.mark.parametrize("forward", [counts_in_place, moves_a_teacher, clamps_a_weight])
def test_an_update_in_place_happens_once_per_call(forward):
    pipe, plain = checked(Net(forward, steps=nn.Buffer(torch.zeros(()))), checkpoint="always")
    assert_same(pipe.state_dict(), plain.state_dict())


def moves_a_weight_after_using_it(self, x):
    output = body(self, x)
    self.c.weight.data.mul_(0.9)
    return output


def adds_up_the_batches(self, x):
    self.steps += x.sum()
    return body(self, x)


@pytest.mark.parametrize(
    ("forward", "line"), [(moves_a_weight_after_using_it, "0.9"), (adds_up_the_batches, "x.sum")]
)
def test_an_update_that_cannot_come_first_is_refused(forward, line):
    model = Net(forward, steps=nn.Buffer(torch.zeros(())))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=f"(?s)in place.*{line}"):
        cut(model, rows())(rows())
    assert_same(model.state_dict(), before)


def test_a_state_for_each_row_is_refused_and_not_dropped():
    def forward(self, x):
        if self.hidden is None or len(self.hidden) != len(x):
            self.hidden = torch.zeros_like(x)
        self.hidden = (output := body(self, x + self.hidden)).detach()
        return output

    pipe = cut(Net(forward, hidden=None), rows())
    pipe(rows())
    with pytest.raises(ValueError, match=r"(?s)x \+ self.hidden.*as an argument"):
        pipe(rows())


def test_a_size_that_is_written_out_names_its_line():
    with pytest.raises(ValueError, match=r"(?s)not on a micro-batch.*view\(8, 4\)"):
        cut(Net(lambda self, x: body(self, x.view(8, 4))), rows())(rows())


def test_a_summed_loss_says_which_reduction_step_needs():
    model, x = Net(lambda self, x: functional.mse_loss(body(self, x), x, reduction="sum")), rows()
    pipe = cut(model, x)
    with pytest.raises(ValueError, match="Pass reduction='sum'"):
        pipe.step(x, None, itself)
    assert_same([pipe(x), pipe.step(x, None, itself, reduction="sum")], [model(x)] * 2)


def test_a_random_loss_is_joined_as_the_tape_says():
    def forward(self, x):
        errors = (body(self, x) + torch.randn_like(x)).square()
        return errors, errors.mean(), errors.sum(), errors.sum() / len(x), errors.mean() * len(x)

    errors, *joined = cut(Net(forward), rows())(rows(7))
    assert_same(joined, [errors.mean(), errors.sum(), errors.sum() / 7, errors.mean() * 7])


class Leaky(nn.Module):
    level = 0

    def forward(self, x):
        self.level = 0.5 * self.level + x
        return self.level


def test_glue_that_resets_a_block_to_what_it_is():
    def forward(self, x):
        self.leaky.level = 0
        return self.c(self.b(sum(self.leaky(self.a(x)) for _ in range(3))))

    model = Net(forward, leaky=Leaky())
    model.leaky.level = 0
    checked(model)


def test_what_a_block_keeps_is_trained_on_only_if_it_is_the_same_for_any_rows():
    class Encoder(nn.Linear):
        def forward(self, x):
            self.kl, self.size = (h := super().forward(x)).square().mean(), self.weight.norm()
            return h

    model = Net(body, a=Encoder(4, 4).double())
    pipe = cut(model, rows(), checkpoint="never")
    (pipe(rows()).sum() + model.a.size).backward()
    with pytest.raises(ValueError, match=r"(?s)Encoder\.kl.*def forward.*Return that"):
        (pipe(rows()).sum() + model.a.kl).backward()


@pytest.mark.parametrize("own_generator", [False, True])
def test_a_coin_falls_as_in_the_plain_model(own_generator):
    def forward(self, x):
        is_heads = torch.rand(1, generator=self.generator) < self.a.bias.mean().sigmoid()
        return body(self, x) * (1 if is_heads else -1)

    model, x = Net(forward, generator=torch.Generator() if own_generator else None), rows()
    runs = []
    for net in (copy.deepcopy(model), cut(model, x)):
        torch.manual_seed(1)
        runs.append([net(x) for _ in range(12)])
    assert_same(*runs)
    assert len({output.sum().item() for output in runs[0]}) == 2


def test_a_masked_mean_in_a_module_of_its_own():
    criterion = Fn(lambda output, mask: (output.square() * mask).sum() / mask.sum())
    model = Net(lambda self, x, mask: self.criterion(body(self, x), mask), criterion=criterion)
    assert_like_plain(cut(model, masked_batch()), copy.deepcopy(model), masked_batch(), itself)


def test_a_path_that_only_a_later_micro_batch_takes_is_tried():
    def forward(self, x):
        h = body(self, x)
        if max(x[:, 0].tolist()) > 0:
            h = h.sin() + 1
        return h

    pipe, x = checked(Net(forward), rows().abs())[0], -rows().abs()
    x[0, 0] = 1
    with pytest.raises(ValueError, match=r"(?s)other rows.*tolist"):
        pipe(x)


def freezes_a_block(self, x):
    h = self.a(x)
    self.b.requires_grad_(False)
    h = self.b(h)
    self.b.requires_grad_(True)
    return self.c(h)


@pytest.mark.parametrize(
    "forward",
    [freezes_a_block, lambda self, x: self.c(self.b(self.a(x.as_subclass(torch.Tensor))))],
)
def test_what_no_operator_shows_is_refused(forward):
    with pytest.raises(ValueError, match=r"requires_grad_|as_subclass"):
        cut(Net(forward), rows())(rows())


def test_a_loss_that_only_training_takes_is_tried_and_eval_is_never_called():
    class Merges(Net):
        def train(self, mode=True):
            raise AssertionError("an adapter would be merged into its weight here")

    def forward(self, x):
        self.calls += 1
        return (body(self, x) / len(x)).sum() if self.training else x

    model = Merges(forward, calls=0)
    assert_like_plain(cut(model, rows()), copy.deepcopy(model), rows(), itself)


class Spans(nn.Module):
    def __init__(self, combine):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
        self.combine = combine

    def forward(self, x, starts, ends):
        scores = self.blocks[1](self.blocks[0](x))
        losses = map(functional.cross_entropy, (scores, -scores), (starts, ends))
        loss = self.combine(*losses, scores)
        return {"loss": loss, "time_first": scores.t()}


def spans():
    labels = torch.randint(4, (2, 16))
    labels[0, :5] = labels[1, 9:] = -100
    return torch.randn(16, 4), *labels


@pytest.mark.parametrize(
    "combine", [lambda a, b, _: (a + b) / 2, lambda a, b, scores: a + scores.square().mean()]
)
def test_a_models_own_loss_needs_no_probe(combine):
    model, batch, seen = Spans(combine), spans(), []
    model.blocks[0].register_forward_hook(lambda *_: seen.append(torch.is_grad_enabled()))
    pipe = cut(model, batch, stages=2)
    pipe(*batch)
    seen.clear()
    outputs = pipe(*batch), model(*batch)
    assert seen == [True] * 5
    torch.testing.assert_close(*outputs)
    found = (torch.autograd.grad(each["loss"], model.parameters()) for each in outputs)
    torch.testing.assert_close(*found)


def test_a_loss_that_is_no_mean_over_rows_is_refused():
    batch = spans()
    pipe = cut(Spans(lambda a, b, _: a * b), batch, stages=2)
    with pytest.raises(ValueError, match=r"(?s)output\['loss'\].*cannot be joined.*a \* b"):
        pipe(*batch)
