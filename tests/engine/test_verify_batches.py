"""Models that are right on one batch by luck, and the batches that `verify` makes from it."""

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import pipeviz as pv
from tests.engine.helpers import Fn, assert_same, linear, pipeline, rows
from tests.engine.test_verify_state import With, around, logs, verdicts, wrong


def after(function, x, target, loss_fn=mse_loss):
    return pv.verify(pipeline(nn.Sequential(Fn(function), linear())), x, target, loss_fn)


@pytest.mark.parametrize("dtype", [torch.bool, torch.long, torch.float64])
@pytest.mark.parametrize("shape", [(8,), (8, 4)])
def test_a_masked_mean_while_all_rows_are_masked_alike(dtype, shape):
    def masked_mean(output, mask):
        return (output.square().view(*mask.shape, -1).mean(-1) * mask).sum() / mask.sum().clamp(1)

    mask = torch.ones(shape, dtype=dtype)
    mask.view(8, -1)[:, 3:] = 0
    report = after(torch.tanh, rows(), mask, masked_mean)
    assert verdicts(report) == ["matches", "differs", "differs"] and "a mask" in report.reason
    assert mask.view(8, -1)[:, :3].all()


@pytest.mark.parametrize("count", [8, 1])
def test_the_first_rows_task_for_all_rows(count):
    batch = rows(), torch.zeros(count, dtype=torch.long)
    report = after(lambda it: it[0] * (1 + it[1][0]), batch, rows())
    assert (report.ok, report.layer) == ((False, "0") if count == 8 else (True, None))


@pytest.mark.parametrize("total_length", [None, 3])
def test_padding_to_each_micro_batchs_longest_row(total_length):
    def pooled(batch):
        packed = pack_padded_sequence(*batch)  # the lengths must stay sorted
        return pad_packed_sequence(packed, total_length=total_length)[0].mean(0)

    batch = pv.Chunk(rows(24).view(3, 8, 4), dim=1), torch.full((8,), 3)
    report = after(pooled, batch, rows())
    assert report.ok == bool(total_length) and not report.notes


def test_a_fault_that_needs_a_micro_batch_of_one_row():
    report = around(Fn(lambda x: x if len(x) == 1 else x.tanh()))
    assert report.layer == "1" and "on a batch of 5 rows" in report.reason


def test_a_batch_that_the_plain_model_cannot_take_gets_a_note():
    report = around(Fn(lambda x: x.view(-1, 2, 4).flip(1).flatten(0, 1)))
    assert report.ok and "Nothing was checked on a batch of 5 rows" in report.notes[0]


def test_a_fault_that_needs_another_order():
    ascending = rows().sort(0).values
    report = after(lambda x: x.cummax(0).values, ascending, rows())
    assert report.layer == "0" and "another order" in report.reason


def test_lists_with_an_entry_for_each_row_keep_to_their_rows():
    def check(batch):
        assert batch["x"][:, 0].tolist() == batch["firsts"]
        return batch["x"]

    def loss_fn(output, boxes):
        return mse_loss(output, torch.stack([each.mean(0) for each in boxes]))

    x, boxes = rows(), [rows(at + 2) for at in range(8)]
    batch = {"x": x, "firsts": x[:, 0].tolist()}
    report = after(check, batch, boxes, loss_fn)
    assert report.ok and verdicts(report) == ["matches"] * 3 and not report.notes
    assert_same(batch["firsts"], x[:, 0].tolist())


def test_a_refusal_of_another_batch_is_told_and_not_raised():
    report = around(Fn(lambda x: x.squeeze().transpose(0, 1).T))
    assert report.ok and verdicts(report) == ["refuses"] * 3
    assert "pipe(x) refuses to run it on a batch of 5 rows" in str(report).splitlines()[0]


def test_a_branch_behind_many_weights_that_start_at_zero():
    gates = nn.ParameterList(torch.zeros(4, dtype=torch.float64) for _ in range(4))
    layer = With(lambda it, x: x + it.gates[0] * it.gates[1] * it.gates[2] * x.mean(0), gates=gates)
    assert not around(layer)


def test_the_padding_that_torchs_encoder_zeroes_in_eval_mode_is_told():
    layer = nn.TransformerEncoderLayer(4, 2, 4, dropout=0, batch_first=True)
    model = nn.TransformerEncoder(layer, 2)
    x, padding = torch.randn(4, 3, 4), torch.arange(3) > torch.tensor([[0], [1], [2], [1]])
    batch = {"src": x, "src_key_padding_mask": padding}
    report = pv.verify(pv.pipeline(model, batch, 2, chunks=2, devices="cpu"), batch, x, mse_loss)
    assert report.ok and logs(report) == ["torch's fast path in eval mode: output"]
    assert torch.backends.mha.get_fastpath_enabled()


def test_a_model_that_samples_in_eval_gets_a_note():
    report = around(With(lambda it, x: x if it.training else x + torch.randn_like(x)))
    assert report.ok and len(report.notes) == 1 and "its output is random" in report.notes[0]


def test_code_that_mixes_the_rows_only_in_eval():
    layer = With(lambda it, x: x if it.training else x - x.mean(0))
    report = around(layer)
    assert (wrong(report), report.layer) == ([("in eval", "output")], "1") and layer.training


def test_eval_mode_is_entered_in_the_layers_own_way():
    class Switched(nn.Module):
        centres = False

        def train(self, mode=True):
            self.centres = not mode
            return super().train(mode)

        def forward(self, x):
            return x - x.mean(0) if self.centres else x

    report = around(layer := Switched())
    assert wrong(report) == [("in eval", "output")] and not layer.centres and not report.notes


def test_a_buffer_that_only_eval_mode_updates():
    def calibrate(it, x):
        if not it.training:
            it.level.lerp_(x.mean(), 0.1)
        return x

    assert wrong(around(With(calibrate, level=nn.Buffer(torch.zeros(()))))) == [
        ("buffer", "1.level")
    ]


def test_a_penalty_that_is_zero_at_the_start_beside_a_summed_loss():
    model = nn.Sequential(linear(), linear()).float()
    start = model[0].weight.detach().clone()

    def loss_fn(output, target):
        return (output - target).square().sum() + (model[0].weight - start).square().sum()

    report = pv.verify(pipeline(model), rows().float(), rows().float(), loss_fn)
    assert verdicts(report) == ["matches", "differs", "differs"] and "penalty" in report.reason


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", ["policy gradient", "distillation"])
def test_a_loss_that_cancels_to_nothing_raises_no_alarm(kind, seed):
    torch.manual_seed(seed)
    model, x = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 8)), torch.randn(8, 8)
    advantage, old = torch.randn(8, 1), model(x).log_softmax(-1).detach()

    def loss_fn(output, target):
        gap = output.log_softmax(-1) - target[0]
        return -(
            gap.exp() * target[1] if kind == "policy gradient" else target[0].exp() * gap
        ).mean()

    assert pv.verify(pipeline(model), x, (old, advantage - advantage.mean()), loss_fn)


@pytest.mark.parametrize("at", range(0, 16, 3))
def test_one_short_row_gets_a_micro_batch_of_its_own(at):
    def pooled(batch):
        packed = pack_padded_sequence(*batch, batch_first=True, enforce_sorted=False)
        return pad_packed_sequence(packed, batch_first=True)[0].mean(1)

    lengths = torch.full((16,), 3).index_fill(0, torch.tensor(at), 2)
    report = after(pooled, (rows(48).view(16, 3, 4), lengths), rows(16))
    assert report.layer == "0" and "on a batch of 5 rows" in report.reason


def test_a_mask_is_padded_beside_ids_that_cannot_be():
    def masked_mean(output, mask):
        return (output.square() * mask).sum() / mask.sum()

    batch, table = (rows(), torch.zeros(8, dtype=torch.long)), rows(1)
    report = after(lambda it: it[0] + table[it[1]], batch, torch.ones(8, 4), masked_mean)
    assert verdicts(report) == ["matches", "differs", "differs"]
    report = after(lambda it: it[0] + table[it[1]], batch, rows())
    assert (
        report.ok and "Nothing was checked on a batch of 5 rows that are padded" in report.notes[0]
    )
