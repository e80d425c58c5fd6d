import copy
import io
import pickle
import warnings
from collections import OrderedDict

import pytest
import torch
from torch import nn

import pipeviz as pv
from tests.engine.helpers import (
    Fn,
    Triple,
    assert_same,
    assert_trains_like_plain,
    backward_hook,
    each_mode,
    each_way,
    gradients,
    linear,
    mlp,
    node_counts,
    pipeline,
    rows,
    skip_model,
    train,
)


class OwnForward(nn.Sequential):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"balance": None}, "balance is missing"),
        ({"balance": [1, 1]}, "adds up to 2 layers, but the model has 3"),
        ({"balance": [0, 3]}, "at least one layer"),
        ({"balance": [-1, 4]}, "at least one layer"),
        ({"balance": [1.5, 1.5]}, "whole numbers"),
        ({"chunks": 0}, "chunks must be"),
        ({"chunks": 2.5}, "chunks must be"),
        ({"checkpoint": "sometimes"}, "'always', 'except_last' or 'never'"),
        ({"inplace": True}, "'copy' or 'error'"),
        ({"without": ["forks"]}, "can switch off"),
        ({"devices": "gpu"}, "cannot be used here"),
    ],
)
def test_bad_settings_name_the_cause(options, message):
    with pytest.raises(ValueError, match=message):
        pv.GPipe(mlp(), **{"balance": [1, 2]} | options)


def test_only_a_plain_sequential_is_taken():
    with pytest.raises(TypeError, match="not a Linear"):
        pv.GPipe(linear(), [1])
    with pytest.raises(TypeError, match="forward of its own"):
        pv.GPipe(OwnForward(linear()), [1])
    hooked = mlp()
    hooked.register_forward_hook(lambda *_: None)
    with pytest.raises(TypeError, match="has hooks"):
        pipeline(hooked)


def test_devices():
    cpu = torch.device("cpu")
    assert pv.GPipe(mlp(), [1, 2], devices=["cpu"] * 5).devices == [cpu, cpu]
    assert pv.GPipe(mlp(), [1, 2], devices=cpu).devices == [cpu, cpu]
    assert pv.GPipe(mlp(), [1, 2]).devices[0].type == (
        "cuda" if torch.cuda.is_available() else "cpu"
    )
    with pytest.raises(ValueError, match="2 stages need 2 devices") as caught:
        pv.GPipe(mlp(), [1, 2], devices=["cpu"])
    assert isinstance(caught.value, IndexError)


def test_a_weight_cannot_be_tied_across_devices():
    shared = linear()
    with pytest.raises(ValueError, match="one tensor"):
        pv.GPipe(nn.Sequential(shared, shared), [1, 1], devices=["cpu", "meta"])
    assert shared.weight.is_cpu


def test_it_casts_but_does_not_move():
    pipe = pipeline(mlp())
    for move in (pipe.cuda, pipe.cpu, lambda: pipe.to("cpu"), lambda: pipe.to(device=0)):
        with pytest.raises(TypeError, match="devices="):
            move()
    assert pipe.to(torch.float32)(torch.randn(4, 4)).dtype == torch.float32
    assert pipe.double()(rows()).dtype == torch.float64


def test_it_reads_like_the_sequential():
    model = mlp()
    pipe = pipeline(model, [1, 2], checkpoint="never")
    assert (len(pipe), list(pipe), pipe[0], pipe[-1]) == (3, list(model), model[0], model[2])
    assert (pipe.balance, pipe.chunks, pipe.checkpoint) == ([1, 2], 4, "never")
    for index in (3, -4):
        with pytest.raises(IndexError):
            pipe[index]
    assert [list(stage) for stage in pipe.partitions] == [[model[0]], [model[1], model[2]]]
    assert pipe.partitions() is pipe.partitions
    assert all(isinstance(stage, nn.Sequential) for stage in pipe.partitions)


def test_stage_hooks_fire_and_can_change_the_output():
    pipe, x = pipeline(mlp(), [1, 2]), rows()
    before = pipe(x)
    pipe.partitions[1].register_forward_hook(lambda stage, args, output: 2 * output)
    assert_same(pipe(x), 2 * before)


def test_a_replaced_layer_is_used():
    pipe, x = pipeline(nn.Sequential(OrderedDict(body=linear(), head=linear()))), rows()
    pipe.head = nn.Identity()
    assert_same(pipe(x), pipe.body(x))


def test_state_dict_is_the_plain_models_under_any_balance():
    model = nn.Sequential(OrderedDict(a=linear(), norm=nn.BatchNorm1d(4), chunks=linear()))
    model.register_buffer("steps", torch.tensor(7))
    for balance in ([3], [1, 2], [1, 1, 1]):
        pipe = pipeline(model, balance)
        assert list(pipe.state_dict()) == list(model.state_dict())
        assert dict(pipe.named_parameters()).keys() == dict(model.named_parameters()).keys()


def test_torchgpipe_checkpoints_load():
    @pv.skippable()
    class Wrapped(nn.Linear):
        pass

    pipe = pipeline(nn.Sequential(nn.Linear(1, 1, bias=False), Wrapped(1, 1, bias=False)))
    saved = {"partitions.0.0.weight": [[2.0]], "partitions.1.1.module.weight": [[3.0]]}
    saved["partitions.0.0.sum_squares"] = [0.0]
    pipe.load_state_dict({key: torch.tensor(value) for key, value in saved.items()})
    assert pipe(torch.ones(1, 1)).item() == 6


def test_copies_and_pickles_are_separate_working_pipelines():
    pipe, x = pipeline(mlp(), [1, 2]), rows()
    expected = pipe(x)
    file = io.BytesIO()
    torch.save(pipe, file)
    file.seek(0)
    twins = [
        copy.deepcopy(pipe),
        pickle.loads(pickle.dumps(pipe)),
        torch.load(file, weights_only=False),
    ]
    nn.init.zeros_(pipe[0][0].weight)
    for twin in twins:
        assert_same(twin(x), expected)
        assert twin.partitions[0][0] is twin[0]


@each_mode
@each_way
def test_tied_weights_and_repeated_layers(mode, way):
    shared, activation = linear(), nn.Tanh()
    model = nn.Sequential(shared, activation, linear(), activation, shared, shared)
    assert_trains_like_plain(model, [2, 2, 2], way, checkpoint=mode)


@pytest.mark.parametrize(
    ("count", "chunks", "sizes"),
    [(10, 4, [3, 3, 2, 2]), (6, 4, [2, 2, 1, 1]), (2, 4, [1, 1]), (0, 4, [0])],
)
def test_micro_batches_are_as_even_as_possible(count, chunks, sizes):
    seen = []
    pipe, x = (
        pipeline(nn.Sequential(Fn(lambda x: seen.append(len(x)) or x)), chunks=chunks),
        rows(count),
    )
    with warnings.catch_warnings(action="error"):
        assert_same(pipe(x), x)
    assert seen == sizes


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: (x,),
        lambda x: [x, None, 2.5],
        lambda x: {"a": (x, True)},
        lambda x: Triple(x, x, 1),
    ],
)
def test_containers_keep_their_type(wrap):
    value = wrap(rows())
    output = pipeline(nn.Sequential(nn.Identity(), nn.Identity()))(value)
    assert type(output) is type(value)
    assert_same(output, value)


def test_several_arguments_go_to_the_first_layer():
    a, b = rows(), rows()
    assert_same(pipeline(nn.Sequential(Fn(torch.sub), nn.Identity()))(a, b), a - b)


def test_other_objects_are_refused_by_place():
    pipe = pipeline(nn.Sequential(nn.Identity(), nn.Identity()))
    with pytest.raises(TypeError, match=r"arguments holds, at \[0\], a set"):
        pipe({"text"})
    with pytest.raises(TypeError, match=r"at \[0\]\[1\], a set"):
        pipe((rows(), {"text"}))
    with pytest.raises(TypeError, match="at least one tensor"):
        pipe(3)
    with pytest.raises(TypeError, match="output of stage 1 is a set"):
        pipeline(nn.Sequential(nn.Identity(), Fn(lambda x: {"text"})))(rows())
    with pytest.raises(TypeError, match=r"output of stage 0 holds, at \['k'\], a set"):
        pipeline(nn.Sequential(Fn(lambda x: {"x": x, "k": set()}), nn.Identity()))(rows())


@pytest.mark.parametrize("chunks", [2, 3, 8])
def test_a_broadcast_mask_stays_whole(chunks):
    model = nn.Sequential(Fn(lambda v: (v[0], v[1] * v[0], v[2])), nn.Identity())
    value = rows(1), rows(8), torch.tensor(2.0)
    assert_same(pipeline(model, chunks=chunks)(value), model(value))


def test_a_tensor_without_rows_needs_nochunk():
    pipe, x, square = (
        pipeline(nn.Sequential(Fn(torch.matmul))),
        rows(8),
        rows(4, requires_grad=True),
    )
    with pytest.raises(ValueError, match=r"\[0\] has 8, \[1\] has 4.*NoChunk"):
        pipe(x, square)
    pipe(x, pv.NoChunk(square)).sum().backward()
    assert_same(square.grad, torch.autograd.grad((x @ square).sum(), square)[0])


@pytest.mark.parametrize(("mode", "count"), [("always", 2), ("except_last", 1), ("never", 0)])
def test_checkpoint_nodes(mode, count):
    pipe = pipeline(mlp(1), chunks=2, checkpoint=mode)
    counts = node_counts(pipe(rows()))
    assert counts["CheckpointBackward"] == counts["RecomputeBackward"] == count
    assert not {"CheckpointBackward", "RecomputeBackward"} & node_counts(pipe.eval()(rows())).keys()


def test_except_last_means_the_last_actual_micro_batch():
    assert node_counts(pipeline(mlp(1), chunks=8)(rows(3)))["CheckpointBackward"] == 2


def test_the_graph_of_three_stages_and_four_micro_batches():
    counts = node_counts(pipeline(skip_model(), [2, 2, 2], checkpoint="never")(rows()))
    expected = {"Fork": 9, "Join": 9, "Copy": 8, "Wait": 16}
    expected |= {"PortalBlue": 4, "PortalCopy": 4, "PortalOrange": 4}
    assert {name: counts[f"{name}Backward"] for name in expected} == expected


def test_no_graph_under_no_grad():
    with torch.no_grad():
        assert pipeline(skip_model(), [2, 2, 2])(rows()).grad_fn is None


def test_token_ids_have_nothing_to_join():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4))
    counts = node_counts(pipeline(model, checkpoint="never")(torch.randint(5, (8,))))
    assert counts["ForkBackward"] == counts["JoinBackward"] == 3  # all on the second stage


@each_mode
@each_way
def test_preprocessing_sees_data_that_needs_no_gradient(mode, way):
    prepare = Fn(lambda x: torch.from_numpy(x.numpy() * 3) // 1)
    assert_trains_like_plain(
        nn.Sequential(prepare, linear(), linear()), [2, 1], way, checkpoint=mode
    )


@each_mode
def test_each_stage_runs_backward_from_the_last_micro_batch(mode):
    order = []

    def spy(stage):
        def forward(x):
            number = int(x[0, 0])
            return backward_hook(lambda: order.append((stage, number)))(x)

        return Fn(forward)

    x = torch.arange(4.0).reshape(4, 1).requires_grad_()
    pipeline(nn.Sequential(spy(0), spy(1), spy(2)), checkpoint=mode)(x).sum().backward()
    for stage in range(3):
        assert [number for at, number in order if at == stage] == [3, 2, 1, 0]


@each_mode
def test_serial_and_parallel_give_the_same_bits(mode):
    shared = linear()
    model = nn.Sequential(shared, nn.Dropout(), linear(), nn.Dropout(), shared)
    x, y, results = rows(), rows(), []
    for parallel in (True, False, True):
        torch.manual_seed(1)
        model.zero_grad()
        train(pipeline(model, [2, 2, 1], checkpoint=mode, parallel=parallel), x, y)
        results.append(gradients(model))
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)


@each_mode
def test_lazy_layers(mode):
    model = nn.Sequential(nn.LazyLinear(4, dtype=torch.float64), nn.Tanh(), linear())
    x, y = rows(), rows()
    train(pipeline(model, [2, 1], checkpoint=mode), x, y)
    found = gradients(model)
    model.zero_grad()
    train(model, x, y)
    assert_same(found, gradients(model))


@each_mode
def test_a_pipeline_inside_a_pipeline(mode):
    inner = pipeline(mlp(2), chunks=2, checkpoint=mode)
    plain = copy.deepcopy(nn.Sequential(linear(), nn.Sequential(*inner)))
    outer = pipeline(nn.Sequential(copy.deepcopy(plain[0]), inner), chunks=2, checkpoint=mode)
    x, y = rows(), rows()
    with pv.record():
        assert_same(train(outer, x, y), train(plain, x, y))
    assert_same(gradients(outer), gradients(plain))


def test_clock_cycles():
    assert list(pv.clock_cycles(3, 2)) == [[(0, 0)], [(1, 0), (0, 1)], [(2, 0), (1, 1)], [(2, 1)]]
    with pytest.raises(ValueError, match="at least 1"):
        list(pv.clock_cycles(0, 2))


class Masked(nn.Module):
    """Uses a float mask where it must need no gradient, and passes it on."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(5, 4, dtype=torch.float64)

    def forward(self, batch):
        assert not batch["mask"].requires_grad
        return self.embedding(batch["ids"]) * batch["mask"], batch["mask"]


@each_mode
@pytest.mark.parametrize("balance", [[2, 1], [1, 2]])
@pytest.mark.parametrize("mask_rows", [1, 8])
def test_a_float_mask_never_gets_the_join(mask_rows, balance, mode):
    class Next(nn.Linear):
        def forward(self, pair):
            assert not pair[1].requires_grad
            return super().forward(pair[0]), pair[1]

    model = nn.Sequential(Masked(), *(Next(4, 4, dtype=torch.float64) for _ in range(2)))
    batch = {"mask": rows(mask_rows), "ids": torch.randint(5, (8,))}
    output, expected = pipeline(model, balance, checkpoint=mode)(batch), model(batch)
    assert_same(output, expected)
    assert not output[1].requires_grad
    if mode == "never":  # a stage of only the embedding has nothing to join
        assert node_counts(output[0])["JoinBackward"] == (6 if balance[0] == 2 else 3)
    assert_same(
        *(torch.autograd.grad(it[0].sum(), model.parameters()) for it in (output, expected))
    )


class HeadOnly(nn.Sequential):
    was_evaluated = False

    def eval(self):
        self.was_evaluated = True
        return super().eval()

    def parameters(self, recurse=True):
        return self[-1].parameters(recurse)


@pytest.mark.parametrize("is_watched", [False, True])
def test_a_models_own_eval_and_parameters_are_the_pipes(is_watched):
    model = HeadOnly(linear(), linear())
    pipe = pv.pipeline(model, rows(), 2, devices="cpu", chunks=2) if is_watched else pipeline(model)
    assert pv.verify(pipe, rows(), rows(), nn.MSELoss()) and not model.was_evaluated
    assert set(pipe.parameters()) == {model[1].weight, model[1].bias}
    assert pipe.eval() is pipe and model.was_evaluated and not pipe.training


def test_the_sequential_follows_the_pipes_mode_and_may_have_a_train_of_its_own():
    model = mlp()
    assert not pipeline(model).eval().training and not model.training
    model.train = lambda mode=True: nn.Sequential.train(model, mode)[0].eval()
    assert pipeline(model).train().training and model.training and not model[0].training


def test_a_watch_inside_a_function_transform_is_refused():
    pipe = pv.pipeline(mlp(), rows(), 2, devices="cpu", chunks=2)
    with pytest.raises(TypeError, match="Transform the model itself"):
        torch.func.grad(lambda x: pipe(x).sum())(rows())
