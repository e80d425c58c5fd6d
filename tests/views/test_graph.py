import shutil
import sys
from collections import Counter

import pygraphviz
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from IPython.core.formatters import DisplayFormatter

import pipeviz as pv
from pipeviz import plot_graph
from pipeviz.trace.graph import Edge, Graph, Node
from pipeviz.trace.run import Run, Stage
from pipeviz.views.drawing.shapes import Box, Path, Text
from pipeviz.views.graph import DETAILS, layout_process
from tests.views import recordings
from tests.views.geometry import (
    HOSTILE,
    assert_tidy,
    bodies,
    bounds,
    curves_through,
    of_type,
    overlapping,
    svg_texts,
    words,
)
from tests.views.recordings import recorded

NESTED = (("a", 0, 3), ("b", 0, 3), ("c", 1, 3), ("d", 1, 2))


def edge_curves(drawing):
    return [path for path in of_type(drawing, Path) if path.curved and path.ref and path.ref.edge]


def node_boxes(drawing):
    """The boxes of single or folded nodes; ports are smaller, and sit on a task's box."""
    return [box for box in of_type(drawing, Box) if box.ref and box.ref.nodes and box.height > 15]


def assert_readable(drawing):
    assert_tidy(drawing)
    assert overlapping(node_boxes(drawing)) == []
    assert curves_through(edge_curves(drawing), node_boxes(drawing)) == set()


def assert_every_edge_joins_its_boxes(drawing, graph):
    box_of = {index: box for box in node_boxes(drawing) for index in box.ref.nodes}
    expected = {
        (box_of[source], box_of[target], kind)
        for source, target, kind in graph.edges
        if source in box_of and target in box_of and box_of[source] != box_of[target]
    }
    pieces = {}
    for path in edge_curves(drawing):
        pieces.setdefault(path.ref, []).extend(path.points)
    assert {(box_of[ref.nodes[0]], box_of[ref.nodes[1]], ref.edge) for ref in pieces} == expected
    for ref, points in pieces.items():
        for index, (x, y) in zip(ref.nodes, (points[0], points[-1]), strict=True):
            left, top, right, bottom = bounds(box_of[index])
            assert left - 8 <= x <= right + 8 and top - 8 <= y <= bottom + 8


def test_tasks_stand_on_the_stage_by_clock_grid():
    drawing = plot_graph(recorded()).drawing
    label = {text.text: text for text in of_type(drawing, Text)}
    boxes = {box.ref.task: box for box in bodies(drawing)}
    assert set(boxes) == {f"{j}F{i}" for j in range(3) for i in range(4)}
    for name, box in boxes.items():
        stage, microbatch = int(name[0]), int(name[2])
        assert box.x + box.width / 2 == label[f"clock {stage + microbatch}"].x
        assert box.y < label[f"stage {stage}"].y < box.y + box.height
        assert box.fill == ("forward" if microbatch == 3 else "recompute")


def test_tasks_show_data_order_and_skip_edges_each_in_its_own_line():
    curves = edge_curves(plot_graph(recorded()).drawing)
    assert {(path.ref.source, path.ref.task, path.dash) for path in curves} == (
        {(f"{j}F{i}", f"{j + 1}F{i}", "solid") for j in range(2) for i in range(4)}
        | {(f"{j}F{i}", f"{j}F{i + 1}", "dashed") for j in range(3) for i in range(3)}
        | {(f"0F{i}", f"2F{i}", "dotted") for i in range(4)}
    )


@st.composite
def runs(draw):
    stages = draw(st.integers(1, 5))
    pairs = [(a, b) for a in range(stages) for b in range(a + 1, stages)]
    chosen = draw(st.lists(st.sampled_from(pairs), max_size=4)) if pairs else []
    return recorded(
        stages,
        draw(st.integers(1, 4)),
        tuple((f"skip{number}", *pair) for number, pair in enumerate(chosen)),
        draw(st.sampled_from([None, None, "1f1b", "zb_h1"])),
        checkpoint=draw(st.sampled_from(["always", "except_last", "never"])),
    )


@settings(max_examples=25)
@given(runs())
def test_any_run_is_readable_and_its_plumbing_complete(trace):
    assert_readable(plot_graph(trace, "tasks").drawing)
    drawing = plot_graph(trace, "plumbing").drawing
    assert_readable(drawing)
    assert_every_edge_joins_its_boxes(drawing, trace.graph)
    in_tasks = [i for i, node in enumerate(trace.graph.nodes) if node.microbatch is not None]
    assert sorted(i for box in node_boxes(drawing) for i in box.ref.nodes) == in_tasks
    alone = {box.ref.nodes[0] for box in node_boxes(drawing) if len(box.ref.nodes) == 1}
    assert alone >= {index for index in in_tasks if trace.graph.nodes[index].kind != "op"}


def test_eight_stages_by_thirty_two_micro_batches_are_still_tidy():
    drawing = plot_graph(recorded(8, 32, (("far", 0, 7), ("near", 2, 5)))).drawing
    assert_readable(drawing)
    assert len(bodies(drawing)) == 256
    assert drawing.width < 2600


@pytest.mark.parametrize("trace", [lambda: recorded(4, 2, NESTED), recordings.handmade])
def test_ops_draw_every_node_and_edge(trace):
    drawing, graph = plot_graph(trace(), "ops").drawing, trace().graph
    assert_tidy(drawing)
    assert sorted(box.ref.nodes[0] for box in node_boxes(drawing)) == list(range(len(graph.nodes)))
    assert overlapping(node_boxes(drawing)) == []
    assert_every_edge_joins_its_boxes(drawing, graph)


def test_ops_put_micro_batches_in_order():
    boxes = sorted(bodies(plot_graph(recorded(), "ops", stage=0).drawing), key=lambda box: box.x)
    assert [box.ref.task for box in boxes] == ["0F0", "0F1", "0F2", "0F3"]


def test_ops_of_one_task_name_its_parameters_shapes_and_saved_tensors():
    text = words(plot_graph(recorded(), "ops", stage=1, microbatch=3).drawing)
    for expected in (
        "1.0.weight",
        "float32 [2, 4]",
        "saved mat1: [2, 4]",
        "stage 1, micro-batch 3",
    ):
        assert expected in text
    assert "2.weight" not in text
    assert "dropped mat1" in words(plot_graph(recorded(), "ops", stage=1, microbatch=0).drawing)


@pytest.mark.parametrize("detail", ["tasks", "plumbing"])
def test_a_window_keeps_the_skip_between_the_stages_that_it_shows(detail):
    drawing = plot_graph(recorded(), detail, stage=[2, 0], microbatch=range(1, 3)).drawing
    assert_readable(drawing)
    assert {box.ref.task for box in bodies(drawing)} == {"0F1", "0F2", "2F1", "2F2"}
    skips = {path.ref.task for path in edge_curves(drawing) if path.ref.edge == "portal"}
    assert skips == {"2F1", "2F2"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"detail": "all"}, "'modules', 'tasks', 'plumbing' or 'ops'"),
        ({"stage": 3}, "from 0 to 2"),
        ({"microbatch": "1"}, "from 0 to 3"),
        ({"microbatch": range(10**12)}, "from 0 to 3"),
        ({"stage": []}, "chooses nothing"),
    ],
)
def test_bad_arguments_say_what_would_work(arguments, message):
    with pytest.raises(ValueError, match=message):
        plot_graph(recorded(), **arguments)


def test_a_step_shows_separate_pieces_with_their_real_clocks():
    trace = recorded(schedule="1f1b")
    drawing = plot_graph(trace).drawing
    kinds = Counter(ref.edge for ref in {path.ref for path in edge_curves(drawing)})
    assert kinds == {"handoff": 8, "portal": 4}
    clocks = {t.ref.task: t.text for t in of_type(drawing, Text) if t.text.startswith("clock")}
    forwards = [task for task in trace.tasks() if task.action.kind == "F"]
    assert clocks == {str(task.action): f"clock {task.start:g}" for task in forwards}


def test_switched_off_techniques_are_missing_from_the_picture_and_named():
    drawing = plot_graph(recorded(without=("dependencies", "portals"))).drawing
    assert {path.ref.edge for path in edge_curves(drawing)} == {"data"}
    assert "Without dependencies" in words(drawing)
    assert "a skip rides along" in words(drawing)


@pytest.mark.parametrize("detail", ["tasks", "plumbing"])
def test_badges_sit_on_the_stage_that_used_each_technique(detail):
    drawing = plot_graph(recordings.with_every_technique(), detail).drawing
    assert_tidy(drawing)
    badges = {(t.ref.task, t.text) for t in of_type(drawing, Text) if t.ref and len(t.text) == 1}
    assert {badge for badge in badges if badge[0].endswith("F0")} == {
        *[("0F0", "r"), ("1F0", "c"), ("2F0", "n")],
        *[("0F0", "k"), ("1F0", "k"), ("2F0", "k")],
    }


@pytest.mark.parametrize("detail", DETAILS)
def test_failed_empty_and_gradient_free_runs_say_so(detail):
    failed = plot_graph(recordings.failed(), detail).drawing
    assert_tidy(failed)
    assert "Failed in 1F2" in words(failed)
    assert "no_grad" in words(plot_graph(recordings.forward_only(grad=False), detail).drawing)
    assert "Nothing was recorded" in words(plot_graph(pv.Trace(), detail).drawing)
    with pytest.raises(ValueError, match="a simulation runs no tensors"):
        plot_graph(pv.simulate(pv.Schedule([["0F0", "0B0"]])), detail)


def test_the_failing_task_is_marked():
    boxes = of_type(plot_graph(recordings.failed()).drawing, Box)
    assert [box.ref.task for box in boxes if box.fill == "failure" and box.ref] == ["1F2"]


@pytest.fixture
def no_graphviz(monkeypatch):
    monkeypatch.setattr(layout_process, "find_spec", lambda name: None)
    monkeypatch.setattr(shutil, "which", lambda name: None)


@pytest.mark.parametrize("detail", [None, "tasks", "plumbing"])
def test_hand_made_code_is_drawn_without_graphviz(detail, no_graphviz):
    trace = recordings.handmade()
    drawing = plot_graph(trace, detail).drawing
    assert_readable(drawing)
    assert_every_edge_joins_its_boxes(drawing, trace.graph)
    assert {"Fork", "Join", "PortalBlue", "PortalOrange"} <= set(words(drawing).split())


@settings(max_examples=60)
@given(st.data())
def test_any_hand_made_graph_folds_into_boxes_that_only_point_down(data):
    kinds = data.draw(
        st.lists(st.sampled_from(["op", "op", "fork", "join"]), min_size=2, max_size=14)
    )
    pairs = st.sampled_from([(a, b) for b in range(len(kinds)) for a in range(b)])
    edges = data.draw(st.lists(st.tuples(pairs, st.sampled_from(["data", "phony"])), max_size=20))
    graph = Graph(
        tuple(Node("MulBackward0", kind) for kind in kinds),
        tuple(Edge(*pair, kind) for pair, kind in edges),
    )
    drawing = plot_graph(pv.Trace([Run("handmade", graph=graph)])).drawing
    assert_readable(drawing)
    assert_every_edge_joins_its_boxes(drawing, graph)
    assert all(path.points[0][1] < path.points[-1][1] for path in edge_curves(drawing))


def test_dot_has_every_node_and_edge_and_needs_no_layout(tmp_path, no_graphviz):
    trace = recorded()
    picture = plot_graph(trace, "ops")
    read = pygraphviz.AGraph(str(picture.save(tmp_path / "graph.dot")))
    assert len(read.nodes()) == len(trace.graph.nodes)
    assert Counter(map(tuple, read.edges())) == Counter(
        (f"n{source}", f"n{target}") for source, target, _ in trace.graph.edges
    )
    with pytest.raises(ValueError, match="pip install pygraphviz"):
        picture.save(tmp_path / "graph.svg")
    assert "pip install pygraphviz" in DisplayFormatter().format(picture)[0]["text/plain"]


def test_names_stay_text_in_every_detail_and_in_dot(tmp_path):
    trace = recordings.record(recordings.model_with(2, [(name, 0, 1) for name in HOSTILE]), 1)
    assert set(HOSTILE) <= set(svg_texts(plot_graph(trace, "ops").svg()))
    assert "Blue <b>" in svg_texts(plot_graph(trace, "plumbing").svg())
    source = plot_graph(trace).save(tmp_path / "graph.dot")
    by_graphviz = pygraphviz.AGraph(str(source)).draw(format="svg", prog="dot")
    assert set(HOSTILE) <= set(svg_texts(by_graphviz))


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("import time; time.sleep(60)", "did not lay out this graph within"),
        ("import sys; print('{\"bb\": '); print('bad label', file=sys.stderr)", "bad label"),
    ],
)
def test_a_graphviz_that_hangs_or_only_complains_is_an_error(monkeypatch, script, message):
    monkeypatch.setattr(layout_process, "_TIME_LIMIT", 0.2 if "sleep" in script else 60)
    monkeypatch.setattr(layout_process, "_commands", lambda: [[sys.executable, "-c", script]])
    with pytest.raises(ValueError, match=message):
        plot_graph(recordings.handmade(), "ops").svg()


def test_the_next_graphviz_serves_when_one_cannot_start(monkeypatch):
    working = layout_process._commands()[0]
    broken = [sys.executable, "-c", "raise ImportError('libX11')"]
    monkeypatch.setattr(layout_process, "_commands", lambda: [broken, working])
    assert "ForkBackward" in words(plot_graph(recordings.handmade(), "ops").drawing)


@pytest.mark.parametrize("detail", ["tasks", "plumbing", "ops"])
def test_a_huge_graph_asks_for_a_window_and_draws_one(detail):
    nodes = tuple(Node("MulBackward0", "op", j, i) for j in range(16) for i in range(256))
    stages = tuple(map(Stage, range(16)))
    trace = pv.Trace([Run("autograd", "gpipe", stages, 256, graph=Graph(nodes))])
    with pytest.raises(ValueError, match=r"4,096 .* too many.*stage="):
        plot_graph(trace, detail).svg()
    assert len(bodies(plot_graph(trace, detail, stage=3, microbatch=range(5)).drawing)) == 5


def test_a_folded_box_names_its_operators_in_the_order_that_they_ran():
    output = (torch.ones(2, requires_grad=True) * 2).exp().sum()
    texts = [text.text for text in of_type(plot_graph(output, "plumbing").drawing, Text)]
    assert "Mul, Exp, Sum" in texts
