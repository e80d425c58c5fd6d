import gc
import pickle
import threading
import weakref
from collections import Counter
from contextlib import nullcontext
from itertools import pairwise

import pytest
import torch
from torch import nn

import pipeviz as pv
from tests.engine.helpers import (
    Fn,
    backward_hook,
    each_mode,
    each_way,
    gradients,
    linear,
    mlp,
    pipeline,
    rows,
    skip_model,
    train,
)


def recorded(pipe, way=None):
    with pv.record() as trace:
        train(pipe, rows(), rows(), way)
    return trace


@pytest.mark.parametrize(("mode", "clocks"), [("never", 18), ("except_last", 21), ("always", 22)])
@pytest.mark.parametrize(
    "model", [mlp, lambda: nn.Sequential(linear(), nn.Identity(), nn.Identity())]
)
def test_three_stages_and_four_micro_batches(model, mode, clocks):
    trace = recorded(pipeline(model(), checkpoint=mode))
    assert trace.summary().makespan == clocks
    for task in trace.tasks():
        assert task.event.clock == task.start
        if task.action.kind == "F":
            assert task.start == task.action.stage + task.action.microbatch


def test_what_an_event_says():
    trace = recorded(pipeline(skip_model(), [2, 2, 2]))
    for event in trace.events:
        assert 0 <= event.start <= event.end
        assert None not in (event.stage, event.microbatch, event.clock, event.thread)
        assert event.details["bytes"] == sum(
            8 * torch.Size(s).numel() for s in event.details["shapes"]
        )
    forward = [event for event in trace.events if event.kind == "forward"]
    assert {(e.stage, e.thread) for e in forward} == {(j, f"pipeviz stage {j}") for j in range(3)}
    assert forward[0].details["input_shapes"] == [[2, 4]]
    assert forward[0].details["shapes"] == [[2, 4], [2, 4]]  # the main lane and the skip
    assert [e.details.get("checkpointed") for e in forward if e.stage == 1] == [True] * 3 + [None]

    skip = [e for e in trace.events if e.kind.startswith("portal") and e.microbatch == 0]
    assert [(e.kind[7:], e.phase, e.stage, e.details.get("lives")) for e in skip] == [
        ("blue", "forward", 0, 1),
        ("copy", "forward", 2, 1),
        ("orange", "forward", 2, 0),
        ("orange", "backward", 2, None),
        ("copy", "backward", 2, None),
        ("blue", "backward", 0, None),
    ]
    assert {(e.details["skip"], e.details["bytes"]) for e in skip} == {("skip", 64)}


def test_backward_tasks_follow_each_other_and_cover_their_work():
    inside = []
    layers = [
        nn.Sequential(linear(), backward_hook(lambda: inside.append(len(trace.events))))
        for _ in range(3)
    ]
    with pv.record() as trace:
        train(pipeline(nn.Sequential(*layers)), rows(), rows())
    backward = [task for task in trace.tasks("measured") if task.action.kind != "F"]
    assert len(backward) == 12 + 9
    assert all(first.end <= second.start for first, second in pairwise(backward))
    assert [trace.events[count - 1].kind in ("backward", "checkpoint") for count in inside] == [
        True
    ] * 12
    assert trace.failure is None


def test_the_graph_knows_parameters_layers_and_saved_tensors():
    graph = recorded(pipeline(skip_model(), [2, 2, 2])).graph
    leaves = {(node.label, node.stage) for node in graph.nodes if node.kind == "leaf"}
    assert leaves == {
        (f"{layer}.{name}", layer // 2) for layer in (0, 2, 5) for name in ("weight", "bias")
    }
    tanh = sorted((n for n in graph.nodes if n.name == "TanhBackward0"), key=lambda n: n.microbatch)
    assert {(n.stage, n.layer, str(n.saved[0].tensor)) for n in tanh} == {
        (1, "3", "float64 [2, 4]")
    }
    assert [node.saved[0].dropped for node in tanh] == [True, True, True, False]
    ends = Counter(
        (edge.kind, graph.nodes[edge.source].kind, graph.nodes[edge.target].kind)
        for edge in graph.edges
        if edge.kind != "data"
    )
    assert ends == {
        ("portal", "portal_blue", "portal_orange"): 4,
        ("phony", "portal_blue", "portal_copy"): 4,
        ("phony", "portal_copy", "portal_orange"): 4,
        ("phony", "fork", "join"): 9,
        ("phony", "fork", "recompute"): 9,
        ("phony", "recompute", "join"): 9,
    }


def test_steps_graph_is_separate_pieces_joined_by_handoffs():
    graph = recorded(pipeline(skip_model(), [2, 2, 2]), "1f1b").graph
    crossing = Counter()
    for edge in graph.edges:
        source, target = graph.nodes[edge.source], graph.nodes[edge.target]
        if source.microbatch is not None and source.stage != target.stage:
            crossing[edge.kind, source.stage, target.stage] += 1
    assert crossing == {
        ("handoff", 0, 1): 4,
        ("handoff", 1, 2): 4,
        ("handoff", 0, 2): 4,
        ("portal", 0, 2): 4,
    }


def test_hand_made_plumbing():
    a, b = torch.rand(3, requires_grad=True), torch.rand(3, requires_grad=True)
    with pv.record() as trace:
        portal = pv.Portal(b, 2)
        main, phony = pv.fork(pv.join(a, portal.blue()))
        loss = (2 * pv.checkpoint(torch.sin, main) + portal.orange(phony)).sum()
        pv.release(main)
        loss.backward()
    made = [event.kind for event in trace.events if event.phase == "forward"]
    assert made == [
        "portal_blue",
        "join",
        "fork",
        "checkpoint",
        "fork",
        "join",
        "portal_orange",
        "release",
    ]
    assert Counter(e.kind for e in trace.events if e.phase == "backward") == Counter(made[:-1])
    assert [event.kind for event in trace.events if event.phase == "recompute"] == ["recompute"]
    assert "SumBackward0" in {node.name for node in trace.graph.nodes}
    assert trace.tasks() == ()


def test_passes():
    first, second = pipeline(mlp(3)), pipeline(mlp(2), chunks=2)
    with pv.record() as outer:
        middle = first(rows())
        with pv.record() as inner:
            loss = second(middle).sum()
        loss.backward()
    assert [each.summary().makespan for each in outer.passes] == [21, 10]
    assert outer.summary().makespan == 10
    assert {task.action.kind for task in inner.tasks()} == {"F"}
    assert len(outer.events) == sum(len(each.events) for each in outer.passes)


def test_nothing_is_recorded_after_the_block_or_from_other_threads():
    pipe = pipeline(mlp())
    with pv.record() as trace:
        loss = pipe(rows()).sum()
        other = threading.Thread(target=pipe, args=[rows()])
        other.start()
        other.join()
    before = trace.events
    loss.backward()
    assert trace.events == before
    assert len(trace.passes) == 1


def test_under_no_grad_there_are_tasks_and_no_graph():
    with pv.record() as trace, torch.no_grad():
        pipeline(skip_model(), [2, 2, 2])(rows())
    assert (trace.summary().makespan, trace.graph.nodes) == (6, ())


@each_way
def test_a_trace_is_plain_data(way, tmp_path):
    trace = recorded(pipeline(skip_model(), [2, 2, 2]), way)
    assert b"torch." not in pickle.dumps(trace.events + trace.graph.nodes + trace.run.holdings)
    trace.save(tmp_path / "run.json")
    assert (
        pv.load(tmp_path / "run.json").runs == pickle.loads(pickle.dumps(trace)).runs == trace.runs
    )


@each_way
@pytest.mark.parametrize(
    ("phase", "kind"), [("forward", "F"), ("recompute", "R"), ("backward", "B")]
)
@pytest.mark.parametrize("caught_inside", [False, True])
def test_a_failure_is_marked_at_its_task(phase, kind, way, caught_inside):
    def forward(x):
        def fail_if(now):
            if now == phase and x[0, 0] == 1:
                raise ArithmeticError("boom")

        fail_if("recompute" if pv.is_recomputing() else "forward")
        return backward_hook(lambda: fail_if("backward"))(x)

    x = torch.arange(4.0).reshape(4, 1).requires_grad_()
    pipe = pipeline(nn.Sequential(nn.Identity(), Fn(forward), nn.Identity()))
    catch = pytest.raises(ArithmeticError)
    with (
        nullcontext() if caught_inside else catch,
        pv.record() as trace,
        catch if caught_inside else nullcontext(),
    ):
        train(pipe, x, x.detach(), way)
    expected = f"1{'I' if (kind, way) == ('B', 'zb_h1') else kind}1"
    assert str(trace.failure.action) == expected
    assert [str(e.action) for e in trace.events if "error" in e.details] == [expected]
    assert "boom" in trace.failure.error or caught_inside
    assert expected in str(trace)
    assert all(trace.summary(axis).makespan > 0 for axis in ("clock", "measured", "projected"))


def test_past_the_limit_recording_stops_and_training_goes_on():
    pipe, losses = pipeline(mlp()), []
    with (
        pytest.warns(UserWarning, match="stopped recording after 400") as warned,
        pv.record(limit=400) as trace,
    ):
        for _ in range(5):
            losses.append(train(pipe, rows(), rows()))
    assert (len(losses), len(warned), trace.failure) == (5, 1, None)
    assert [run.truncated for run in trace.runs] == [False, True]
    assert trace.summary().makespan > 0


def test_an_inner_block_counts_against_the_outer_limit():
    with pytest.warns(UserWarning, match="after 100"), pv.record(limit=100) as outer:
        recorded(pipeline(mlp()))
    assert outer.run.truncated
    assert len(outer.events) < 100


@each_mode
@each_way
def test_recording_is_neutral(mode, way):
    def run(context):
        memory, alive = [], []

        def spy(x):
            memory.append(weakref.ref(x.untyped_storage()))
            count = lambda: alive.append([storage() is not None for storage in memory])  # noqa: E731
            count()
            return backward_hook(count)(x)

        torch.manual_seed(1)
        model = skip_model().insert(1, Fn(spy)).insert(4, nn.Dropout()).insert(6, Fn(spy))
        with context as trace:
            loss = train(
                pipeline(model, [3, 4, 2], checkpoint=mode, parallel=False), rows(), rows(), way
            )
            alive.append([storage() is not None for storage in memory])
        return [loss, gradients(model), torch.rand(2)], alive, trace

    gc.disable()
    try:
        (results, alive, _), (expected, expected_alive, _) = run(pv.record()), run(nullcontext())
    finally:
        gc.enable()
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
    assert alive == expected_alive
    assert not any(alive[-1])


def test_recording_keeps_the_check_for_in_place_changes():
    pipe = pipeline(nn.Sequential(linear(), Fn(lambda x: x.sigmoid().add_(1))), checkpoint="never")
    with pytest.raises(RuntimeError, match="modified by an inplace"), pv.record() as trace:
        train(pipe, rows(), rows())
    assert (str(trace.failure.action), trace.failure.layer) == ("1B3", "1")


def test_recording_holds_no_tensor_that_a_function_closes_over():
    def scaled(factor):
        class Scale(torch.autograd.Function):
            forward = backward = staticmethod(lambda ctx, tensor: tensor * factor)

        return Fn(Scale.apply)

    factor = torch.tensor(2.0)
    reference = weakref.ref(factor)
    with pv.record() as trace:
        pipeline(nn.Sequential(linear(), scaled(factor)), [1, 1])(rows()).sum().backward()
    assert "ScaleBackward" in {node.name for node in trace.run.graph.nodes}
    del factor
    gc.collect()
    gc.collect()
    assert reference() is None
