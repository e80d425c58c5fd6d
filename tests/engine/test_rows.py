"""What is cut into rows, and how the outputs are joined again."""

import copy
from array import array

import pytest
import torch
from torch import nn
from torch.nn import functional

import pipeviz as pv
from tests.engine.helpers import (
    Fn,
    assert_same,
    assert_trains_like_plain,
    each_mode,
    each_way,
    gradients,
    linear,
    pipeline,
    rows,
    train,
)

# In four micro-batches: of one row, of as many rows as there are features, of two, and uneven.
each_count = pytest.mark.parametrize("count", [4, 16, 8, 9])


def ending_in(function):
    return nn.Sequential(linear(), Fn(function))


def counted(model):
    calls = array("i")  # a probe would undo its additions to a list
    model[0].register_forward_hook(lambda _, args, output: calls.append(len(output)))
    return calls


JOINED = {
    "flattened": lambda x: x.reshape(-1),
    "flattened with the rows last": lambda x: x.t().reshape(-1),
    "rows in the middle of a flattened dimension": lambda x: torch.cat([x, -x]),
    "selected": lambda x: x[x[:, 0] > 0],
    "none selected": lambda x: (x, x[x[:, 0] > 99]),
    "empty": lambda x: (x, x[:, :0]),
    "transposed": torch.t,
    "expanded": lambda x: x.expand(4, -1, -1),
    "a mean": torch.mean,
    "a mean for each feature": lambda x: x.softmax(-1).mean(0),
    "a mean that keeps its dimension": lambda x: x.mean(0, keepdim=True),
    "a mean of each row": lambda x: x.mean(1),
    "stacked means": lambda x: torch.stack([x.mean(0), x.square().mean(0)]),
    "a sum": torch.sum,
    "a product over the rows": lambda x: x.t() @ x,
    "a count": lambda x: (x, (x > 0).sum()),
    "constants": lambda x: (x, torch.ones(4), torch.ones(2, 3), 4, "text"),
    "a list of rows": lambda x: list(x),
    "a list of numbers": lambda x: (x, x.argmax(1).tolist()),
}


@each_count
@pytest.mark.parametrize("name", JOINED)
def test_outputs_are_the_plain_models(name, count):
    model = ending_in(JOINED[name])
    pipe = pipeline(model)
    for x in (rows(count), rows(count)):  # the second time, from memory
        results = []
        for output in (pipe(x), model(x)):
            tensors = [output] if isinstance(output, torch.Tensor) else output
            floats = [each for each in tensors if getattr(each, "requires_grad", False)]
            loss = sum(each.square().cumsum(0).sum() for each in floats)
            kept = [each for each in tensors if not isinstance(each, str)]
            results.append([kept, torch.autograd.grad(loss, model[0].weight)])
        assert_same(*results)


REFUSED = {
    "a max": torch.max,
    "a max for each feature": lambda x: x.amax(0),
    "a norm": lambda x: x.norm(dim=0),
    "a mean over some rows": lambda x: x[x > 0].mean(),
    "each row against each": lambda x: x @ x.t(),
    "sorted": lambda x: x.flatten().sort().values,
    "indices": lambda x: (x > 0).nonzero(),
    "the number of rows": lambda x: (x, len(x)),
    "a shape": lambda x: (x, x.shape),
    "a number": lambda x: (x, x.mean().item()),
    "a mean or a sum": lambda x: (0 * x).sum(),
    "a random mean": lambda x: (x + torch.randn_like(x)).mean(),
}


@each_count
@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_joined_is_refused(name, count):
    with pytest.raises(ValueError, match="cannot be joined"):
        pipeline(ending_in(REFUSED[name]))(rows(count))


def test_a_mean_of_single_rows_without_a_graph():
    x, model = rows(4), nn.Sequential(Fn(lambda x: x.mean(0, keepdim=True)))
    assert_same(pipeline(model)(x), model(x))


def test_a_max_is_not_taken_for_a_mean_that_is_close():
    x = torch.tensor([100, 101, 102, 103], dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="cannot be joined"):
        pipeline(nn.Sequential(Fn(torch.max)))(x)


def test_a_mean_is_checked_on_every_batch():
    pipe, x = pipeline(nn.Sequential(Fn(lambda x, mask: x[mask].mean()))), rows()
    assert_same(pipe(x, torch.ones(8, dtype=torch.bool)), x.mean())
    with pytest.raises(ValueError, match="cannot be joined"):
        pipe(x, torch.arange(8) > 0)


def test_a_mean_behind_dropout_and_batch_norm_leaves_them_as_rows_would():
    norm = nn.BatchNorm1d(4, dtype=torch.float64)
    body = [linear(), norm, nn.Dropout(), Fn(lambda x: functional.dropout(x).square())]
    x, results = rows(10), []
    for last in (Fn(torch.mean), nn.Identity()):
        model = copy.deepcopy(nn.Sequential(*body, last))
        torch.manual_seed(0)
        loss = pipeline(model)(x).mean()
        loss.backward()
        results.append([loss, gradients(model), model.state_dict(), torch.rand(1)])
    assert_same(*results)


@pytest.mark.parametrize("batch_first", [True, False])
def test_a_hidden_state_with_as_many_layers_as_rows(batch_first):
    gru = nn.GRU(4, 2, num_layers=2, batch_first=batch_first, dtype=torch.float64)
    x = rows(16).view(8, 2, 4) if batch_first else rows(16).view(2, 8, 4)
    assert_same(pipeline(nn.Sequential(gru))(pv.Chunk(x, 0 if batch_first else 1)), gru(x))


@each_count
def test_a_mask_that_a_layer_worked_on_comes_out_once(count):
    model, value = nn.Sequential(Fn(lambda v: (v[0], 2 * v[1]))), (rows(count), rows(1))
    assert_same(pipeline(model)(value), model(value))


@pytest.mark.parametrize(
    ("last", "count", "probes"),
    [(nn.Tanh(), 16, 0), (Fn(torch.tanh), 8, 0), (Fn(torch.t), 9, 0), (Fn(torch.tanh), 16, 1)],
)
def test_a_probe_is_made_only_in_doubt_and_only_once(last, count, probes):
    model = nn.Sequential(linear(), last)
    calls, pipe = counted(model), pipeline(model)
    pipe(rows(count))
    pipe(rows(count))
    assert len(calls) == 8 + probes and calls.count(count) == probes


def test_a_model_that_cannot_be_probed_has_its_rows_first():
    x = rows(16)
    assert_same(pipeline(nn.Sequential(Fn(lambda x: x.view(4, 4) * 2)))(x), x * 2)
    with pytest.raises(ValueError, match=r"a run on the whole batch.* failed"):
        pipeline(nn.Sequential(Fn(lambda x: x.view(4, 4).mean())))(x)


# ---- Inputs


def pool(batch):
    return torch.stack([row[:length].mean(0) for row, length in zip(*batch, strict=False)])


@each_way
@pytest.mark.parametrize("kind", [list, tuple])
def test_a_list_with_an_entry_for_each_row(kind, way):
    x = rows(40).view(8, 5, 4), kind([5, 1, 2, 3, 4, 4, 1, 1])
    assert_trains_like_plain(nn.Sequential(Fn(pool), linear()), way=way, x=x, chunks=3)


@each_way
def test_a_list_that_is_as_long_by_chance(way):
    def scale(batch):
        x, scales, lengths = batch
        return x * torch.tensor(scales).sum() * torch.tensor(lengths)[:, None]

    x = rows(), [0.5, 1, 2, 3, 4, 5, 6, 7], [5, 1, 2, 3, 4, 4, 1, 1]
    assert_trains_like_plain(nn.Sequential(Fn(scale), linear()), way=way, x=x)


def test_a_list_is_probed_once_and_a_marked_one_never():
    x, lengths = rows(40).view(8, 5, 4), [5, 1, 2, 3, 4, 4, 1, 1]
    model = nn.Sequential(Fn(pool), linear())
    calls, pipe = counted(model), pipeline(model)
    assert_same(pipe((x, pv.Chunk(lengths))), pipe((x, lengths)))
    pipe((x, lengths[::-1]))
    assert len(calls) == 4 + (5 + 4) + 4


def test_a_list_that_stays_in_doubt_is_refused():
    pipe = pipeline(nn.Sequential(Fn(lambda x, sizes: x + sizes[0] * torch.rand_like(x))))
    with pytest.raises(ValueError, match=r"at \[1\].*pipeviz.Chunk"):
        pipe(rows(), list(range(1, 9)))


@pytest.mark.parametrize("count", [8, 9])
def test_ragged_lists_go_through_and_come_out_whole(count):
    boxes = [{"box": rows(1 + row % 3, requires_grad=True), "id": row} for row in range(count)]

    def add(x, boxes):
        return x + torch.stack([each["box"].sum(0) for each in boxes]), boxes

    x = rows(count)
    output = pipeline(nn.Sequential(Fn(add), nn.Identity()))(x, boxes)
    assert_same(output, add(x, boxes))
    output[0].sum().backward()
    assert all(each["box"].grad.eq(1).all() for each in boxes)


def test_targets_in_lists_and_on_another_dimension():
    def loss_fn(output, target):
        ragged = torch.stack([each.sum(0) for each in target["ragged"]])
        scales = torch.tensor([len(name) for name in target["names"]])[:, None]
        return (output * scales - ragged - target["steps"].sum(0)).square().mean()

    target = {
        "ragged": [rows(row) for row in range(10)],
        "names": tuple("x" * row for row in range(10)),
        "steps": rows(30).view(3, 10, 4),
    }
    model, x = nn.Sequential(linear(), linear()), rows(10)
    plain, marked = copy.deepcopy(model), target | {"steps": pv.Chunk(target["steps"], dim=-2)}
    expected = train(plain, x, target, None, loss_fn)
    assert_same(pipeline(model).step(x, marked, loss_fn), expected)
    assert_same(gradients(model), gradients(plain))


def test_padded_labels_with_time_first():
    def loss_fn(output, labels):
        return functional.cross_entropy(output.flatten(0, 1), labels.flatten())

    model, x, labels = nn.Sequential(linear(), linear()), rows(30), torch.randint(4, (3, 10))
    x, labels[1:, :4] = x.view(3, 10, 4), -100
    loss = pipeline(model).step(pv.Chunk(x, 1), pv.Chunk(labels, 1), loss_fn)
    assert_same(loss, loss_fn(model(x), labels))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda x: pv.Chunk(x, 2), ValueError, "dim=2"),
        (lambda x: pv.Chunk([1], 1), ValueError, "dim=1"),
        (lambda x: pv.Chunk(x, 1.0), TypeError, "whole number"),
        (lambda x: pv.Chunk({"x": x}), TypeError, "not a dict"),
        (lambda x: (x, pv.Chunk(x + 1, 1)), ValueError, "disagree"),
        (lambda x: (x, pv.Chunk([1, 2])), ValueError, "disagree"),
        (lambda x: (x, pv.NoChunk(x)), ValueError, "with and without"),
    ],
)
def test_bad_marks(make, error, message):
    with pytest.raises(error, match=message):
        pipeline(nn.Sequential(nn.Identity()))(make(rows()))


@pytest.mark.parametrize("reduce", [torch.sum, torch.mean])
def test_a_zero_does_not_settle_whether_it_is_a_mean_or_a_sum(reduce):
    model = nn.Sequential(nn.Identity(), Fn(lambda x: (2 * x, reduce(x.eq(0).double()))))
    pipe, calls = pipeline(model), counted(model)
    assert [pipe(rows())[1] for _ in range(2)] == [0, 0]
    assert calls.count(8) == 1  # a constant zero is not probed again
    padded = rows() * torch.tensor([1, 1, 1, 0])  # every micro-batch has as many zeros
    assert_same(pipe(padded), model(padded))


@pytest.mark.parametrize("fill", [-1e4, -1e9, torch.finfo(torch.float32).min])
def test_a_masks_fill_value_does_not_hide_how_an_output_is_joined(fill):
    def masked(function):
        return nn.Sequential(Fn(lambda x: function(x).masked_fill(torch.arange(4) == 3, fill)))

    x, model = torch.randn(8, 4), masked(lambda x: torch.cat([x, -x]))
    assert_same(pipeline(model)(x), model(x))
    with pytest.raises(ValueError, match="cannot be joined"):
        pipeline(masked(lambda x: x.median(0).values))(x)


def test_empty_parts_do_not_settle_how_an_output_is_joined():
    pipe = pipeline(nn.Sequential(Fn(lambda x: (x > 10).nonzero())))
    assert pipe(rows()).shape == (0, 2)
    with pytest.raises(ValueError, match="cannot be joined"):
        pipe(rows() + 10)


def test_a_squeezed_row_is_named():
    with pytest.raises(ValueError, match="squeeze"):
        pipeline(ending_in(torch.squeeze))(rows(5))


@pytest.mark.parametrize("count", [8, 7])
@pytest.mark.parametrize(("time_first", "probes"), [(True, 3), (False, 1)])
def test_flattened_tokens_of_changing_length(time_first, probes, count):
    model = ending_in(lambda x: (x.transpose(0, 1) if time_first else x).flatten(0, 1))
    plain, pipe, calls = copy.deepcopy(model), pipeline(model), counted(model)
    for length in (2, 4, 4, 6):
        x = torch.randn(count, length, 4).double()
        assert_same(pipe(x), plain(x))
    assert calls.count(count) == probes


@pytest.mark.parametrize("first", [lambda: torch.randn(8, 1, 4), lambda: torch.zeros(8, 3, 4)])
def test_a_batch_that_fits_any_order_does_not_settle_it(first):
    model = nn.Sequential(Fn(lambda x: x.transpose(0, 1).flatten(0, 1)))
    pipe = pipeline(model)
    for x in (first(), torch.randn(8, 3, 4)):
        assert_same(pipe(x), model(x))


def test_a_number_that_changes_between_calls_is_no_constant():
    pipe = pipeline(nn.Sequential(Fn(lambda x: (x, int(x.sum())))))
    assert pipe(torch.zeros(8))[1] == 0
    with pytest.raises(ValueError, match="depends on the micro-batch"):
        pipe(torch.tensor([1.0, 2] * 4))


@pytest.mark.parametrize("kind", [list, tuple])
def test_a_list_of_boxes_stays_per_row_whatever_their_number(kind):
    def loss_fn(output, boxes):
        pairs = zip(output, boxes, strict=False)
        return sum((row - each.mean(0)).square().mean() for row, each in pairs) / len(output)

    model = nn.Sequential(linear())
    pipe = pipeline(model)
    for counts in [(3, 4), (2, 2), (1, 2), (1, 1)]:
        x, boxes = rows(2), kind(map(rows, counts))
        assert_same(pipe.step(x, boxes, loss_fn), loss_fn(model(x), boxes).detach())


@pytest.mark.parametrize("weights", [[0.3, 0.7], (0.3, 0.7)])
def test_task_weights_stay_whole_in_a_last_batch_of_their_length(weights):
    def loss_fn(output, target):
        return sum(each * output[:, at].mean() for at, each in enumerate(target["weights"]))

    model = nn.Sequential(linear())
    pipe = pipeline(model)
    for x in (rows(8), rows(2)):
        target = {"rows": x, "weights": weights}
        assert_same(pipe.step(x, target, loss_fn), loss_fn(model(x), target).detach())


@each_mode
@each_way
def test_a_sparse_input_is_cut_into_rows(mode, way):
    model = nn.Sequential(linear(), linear())
    assert_trains_like_plain(model, way=way, x=rows().relu().to_sparse(), checkpoint=mode)


@pytest.mark.filterwarnings("ignore")
def test_a_layout_that_torch_cannot_cut_is_named():
    jagged = torch.nested.nested_tensor([rows()[:n] for n in range(1, 9)], layout=torch.jagged)
    for x in (rows().to_sparse_csr(), jagged):
        with pytest.raises(TypeError, match=f"cannot cut a {x.layout} tensor"):
            pipeline(nn.Sequential(linear()))(x)


def test_a_selection_from_one_micro_batch_is_not_remembered():
    pipe = pipeline(nn.Sequential(Fn(lambda batch: batch[0].T[batch[1].T])))
    x, first_row = rows(), torch.zeros(len(rows()), 4, dtype=torch.bool)
    first_row[0, 1:] = True
    assert_same(pipe((x, first_row)), x.T[first_row.T])
    with pytest.raises(ValueError, match="cannot be joined"):
        pipe((x, x > 0))
