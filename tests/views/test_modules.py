"""The graph folded by module."""

import json
import pathlib
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import combinations

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import pipeviz as pv
from pipeviz.engine.recording.unrecorded import run_behind
from pipeviz.trace.graph import Call, Edge, Graph, Node
from pipeviz.trace.run import Run
from pipeviz.trace.saved_memory import SavedMemory
from pipeviz.views.drawing.shapes import Box, Path
from pipeviz.views.graph.modules import with_calls
from tests.engine.test_model_recording import blocks, recorded
from tests.views import recordings
from tests.views.geometry import (
    assert_tidy,
    bounds,
    curves_through,
    of_type,
    overlapping,
    points_along,
    words,
)
from tests.views.test_graph import edge_curves


def boxes_in(drawing):
    return [box for box in of_type(drawing, Box) if box.ref and box.ref.role == "box"]


def assert_complete(drawing, graph):
    """Every node is in a box, every edge between two boxes is in a line, and nothing collides."""
    boxes = boxes_in(drawing)
    assert_tidy(drawing)
    assert overlapping(boxes) == [] and curves_through(edge_curves(drawing), boxes) == set()
    assert {node for box in boxes for node in box.ref.nodes} == set(range(len(graph.nodes)))
    ends = [path.ref.nodes for path in edge_curves(drawing)]
    assert {
        (a, b) for each in ends for a, b in zip(each[::2], each[1::2], strict=True) if a != b
    } <= {edge[:2] for edge in graph.edges}
    touched = {node for each in ends for node in each}
    for source, target, _ in graph.edges:
        assert target in touched or any({source, target} <= {*box.ref.nodes} for box in boxes)


@cache
def real(name):
    if name == "llama":
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=16, num_hidden_layers=32, **sizes)
        model, x = transformers.LlamaForCausalLM(config), torch.randint(16, (1, 4))
        return model, lambda: model(x, labels=x).loss
    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[4, 8, 16, 32], depths=[2] * 4, layer_type="basic"
    )
    model = transformers.ResNetForImageClassification(config)
    return model, lambda: model(torch.randn(2, 3, 32, 32)).logits.sum()


@pytest.mark.parametrize(
    ("name", "expected"), [("llama", "layers.0–31"), ("resnet", "ResNetStage")]
)
def test_a_real_model_fits_one_screen_recorded_or_not(name, expected):
    model, loss = real(name)
    with pv.record(model=model) as trace:
        loss().backward()
    seen, guessed = pv.plot_graph(trace).drawing, pv.plot_graph(loss(), params=model).drawing
    for drawing, graph in (seen, trace.graph), (guessed, run_behind(loss()).graph):
        assert drawing.width <= 900 and drawing.height <= 850
        assert_complete(drawing, graph)
        assert name == "resnet" or "× 32" in words(drawing)
    assert expected in words(seen) and "inferred" in words(guessed)


def test_without_any_names_repeats_still_fold():
    drawing = pv.plot_graph(real("llama")[1]()).drawing
    assert drawing.height < 2000 and "× 3" in words(drawing)


def test_only_blocks_that_are_alike_fold_together():
    model = blocks(7)
    model[4].mlp[1] = nn.ReLU()
    text = words(pv.plot_graph(recorded(model)).drawing)
    assert "1–3" in text and "5–7" in text and text.count("× 3") == 2


def test_a_mapping_names_the_leaves_as_for_torchviz():
    layer = nn.Linear(2, 3)
    x = torch.ones(5, 2, requires_grad=True)
    picture = pv.plot_graph(layer(x).sum(), params={**dict(layer.named_parameters()), "x": x})
    assert {"weight", "bias", "x", "AddmmBackward0"} <= set(words(picture.drawing).split())


def test_module_opens_one_part_or_says_which_there_are():
    trace = recorded(blocks(3))
    assert "GeluBackward0" in words(pv.plot_graph(trace, module="2.mlp").drawing)
    with pytest.raises(ValueError, match=r"no module '2\.mpl'.* 2\.mlp"):
        pv.plot_graph(trace, module="2.mpl").svg()
    with pytest.raises(TypeError, match="a trace has its names already"):
        pv.plot_graph(trace, params=blocks(1))


def test_a_pipelines_task_folds_its_layers():
    trace = recordings.record(blocks(8)[:-1], 2, balance=[1, 8])
    drawing = pv.plot_graph(trace, "modules", stage=1, microbatch=1).drawing
    assert "1–8 Block × 8" in words(drawing)
    assert_complete(pv.plot_graph(trace, "modules").drawing, trace.graph)


@settings(max_examples=40)
@given(st.data())
def test_any_graph_in_any_modules_is_drawn_whole(data):
    size = data.draw(st.integers(2, 14))
    pairs = st.sampled_from(list(combinations(range(size), 2)))
    edges = data.draw(st.lists(st.tuples(pairs, st.sampled_from(["data", "phony"])), max_size=18))
    calls = Call("a", "A"), Call("a.b", "B", 0), Call("c", "A"), Call("c.b", "B", 2)
    homes = data.draw(st.lists(st.sampled_from([None, 0, 1, 2, 3]), min_size=size, max_size=size))
    nodes = tuple(Node("MulBackward0", "op", number=at, call=call) for at, call in enumerate(homes))
    graph = Graph(nodes, tuple(Edge(*pair, kind) for pair, kind in edges), calls=calls)
    assert_complete(pv.plot_graph(pv.Trace([Run("tensor", graph=graph)])).drawing, graph)


def test_tasks_on_threads_are_not_folded_into_a_circle():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(6)))

    def engine(x):
        for layer in model:
            with ThreadPoolExecutor(1) as worker:
                x = worker.submit(layer, x).result().sin().cos().exp()
        return x

    trace = recorded(model, engine)
    drawing = pv.plot_graph(trace).drawing
    assert_complete(drawing, trace.graph)
    assert "side by side" not in words(drawing)
    assert all(path.points[0][1] < path.points[-1][1] for path in edge_curves(drawing))


def crossings(drawing):
    """The pairs of edges that change sides on their way down."""
    lines = [{round(y / 4): x for x, y in points_along(path)} for path in edge_curves(drawing)]
    gaps = ([a[y] - b[y] for y in a.keys() & b.keys()] for a, b in combinations(lines, 2))
    return sum(min(each) < -2 and max(each) > 2 for each in gaps if each)


def two_lanes():
    b, a = (torch.ones(2, requires_grad=True).sin() for _ in range(2))
    a, phony = pv.fork(a)
    return a + pv.join(b, phony)


def through_a_portal():
    x = torch.ones(2, requires_grad=True).exp()
    portal = pv.Portal(x, tensor_life=2)
    main, phony = pv.fork(pv.join(x, portal.blue()).sin())
    return main.cos() + portal.orange(phony)


@pytest.mark.parametrize("code", [two_lanes, through_a_portal])
def test_no_edges_cross_around_fork_and_join(code):
    with pv.record() as trace:
        code().sum().backward()
    assert crossings(pv.plot_graph(trace).drawing) == 0


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("visits", [[999]], "visit 0 names a node"),
        ("calls", [["a", "A", 0]], "does not come before it"),
        ("storages", [], "a storage that is not there"),
    ],
)
def test_a_model_comes_back_from_a_file_unless_its_parts_disagree(tmp_path, key, value, message):
    trace, path = recorded(blocks(1)), tmp_path / "run.json"
    trace.save(path)
    assert pv.load(path).runs == trace.runs
    document = json.loads(path.read_bytes())
    document["runs"][0]["graph"][key] = value
    path.write_text(json.dumps(document))
    with pytest.raises(ValueError, match=message):
        pv.load(path)


def test_a_plain_model_has_a_memory_picture_and_a_timeline():
    trace = recorded(blocks(1))
    for picture in pv.plot_memory(trace), pv.plot_timeline(trace):
        assert_tidy(picture.drawing)
    assert "peak " in words(pv.plot_memory(trace).drawing)
    assert "GeluBackward0" in words(pv.plot_timeline(trace).drawing)


def test_a_plain_models_memory_takes_a_shared_scale_too():
    trace = recorded(blocks(1))

    def height(**options):
        drawing = pv.plot_memory(trace, **options).drawing
        (area,) = (shape for shape in of_type(drawing, Path) if shape.fill == "activations")
        return bounds(area)[3] - bounds(area)[1]

    assert height(up_to=4 * max(SavedMemory(trace.run).held)) == pytest.approx(height() / 4)


class Recurrent(nn.Module):
    def __init__(self, steps, stacks):
        super().__init__()
        self.cell, self.steps, self.stacks = nn.RNNCell(4, 4), steps, stacks

    def forward(self, x):
        states = [None]
        for _ in range(self.steps):
            states.append(self.cell(x, states[-1]))
        return torch.stack(states[1:]) if self.stacks else states[1:]


@pytest.mark.parametrize("stacks", [True, False])
def test_a_loop_has_as_many_lines_however_often_it_runs(stacks):
    def lines(steps):
        model = Recurrent(steps, stacks)
        trace = recorded(model, model if stacks else lambda x: torch.stack(model(x)))
        drawing = pv.plot_graph(trace).drawing
        assert_complete(drawing, trace.graph)
        return len(edge_curves(drawing))

    assert lines(20) == lines(6)


def test_a_layer_in_the_last_releases_trace_is_one_module():
    old = pv.load(pathlib.Path(__file__).parents[1] / "trace" / "version_1.json")
    operators = [node for run in old.runs for node in with_calls(run).nodes if node.layer]
    assert "TBackward0" in {node.name for node in operators}
    for run in old.runs:
        homes = {(n.stage, n.microbatch, n.layer, n.call) for n in with_calls(run).nodes if n.layer}
        assert len(homes) == len({home[:3] for home in homes})
