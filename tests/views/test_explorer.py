import gzip
import json
import subprocess
import sys
from base64 import b64decode
from io import BytesIO
from xml.etree import ElementTree

import ipywidgets
import pytest
from msgspec import structs
from PIL import Image, ImageChops

import pipeviz as pv
from pipeviz.views import slides
from pipeviz.views.cursor import graph_at
from pipeviz.views.drawing.artists import animation_frame
from pipeviz.views.drawing.picture import Picture
from pipeviz.views.drawing.shapes import Text
from pipeviz.views.drawing.theme import theme_named
from pipeviz.views.graph import graph_drawing
from pipeviz.views.scene import diagrams, pack_scene
from tests.trace.helpers import measured
from tests.views import recordings
from tests.views.geometry import of_type


def simulated(ranks=2, microbatches=2):
    return recordings.simulated("1f1b", ranks, microbatches)


def scene_of(trace):
    return json.loads(gzip.decompress(b64decode(pack_scene(trace))))


def words_in(path):
    return list(filter(str.strip, ElementTree.parse(path).getroot().itertext()))


def test_traits_link_to_other_widgets():
    explorer, slider = pv.explore(recordings.recorded()), ipywidgets.IntSlider()
    assert (explorer.time, explorer.selection, explorer.axis) == (21, "", "clock")
    ipywidgets.link((slider, "value"), (explorer, "time"))
    slider.value = 7
    assert explorer.time == 7
    explorer.time = 3.5
    assert slider.value == 3


def test_a_cursor_at_the_end_stays_there_on_another_axis_pass_or_trace():
    real = recordings.recorded()
    explorer = pv.explore(pv.Trace([simulated().run, real.run]))
    explorer.axis = "measured"
    assert explorer.time == real.summary("measured").makespan
    explorer.pass_index = 0
    assert explorer.time == 9
    explorer.pass_index, explorer.selection = -1, "0F0"
    explorer.trace = simulated(3, 3)
    assert (explorer.time, explorer.selection, explorer.pass_index) == (15, "", 0)


@pytest.mark.parametrize(
    ("trait", "value", "message"),
    [
        ("axis", "wall", "'clock', 'measured' or 'projected'"),
        ("time", float("nan"), "finite"),
        ("pass_index", 3, r"one of \[0\]"),
    ],
)
def test_a_bad_trait_is_refused_and_changes_nothing(trait, value, message):
    explorer = pv.explore(simulated())
    before = getattr(explorer, trait)
    with pytest.raises(ValueError, match=message):
        setattr(explorer, trait, value)
    assert getattr(explorer, trait) == before


def test_bad_arguments_say_what_to_do(tmp_path):
    with pytest.raises(TypeError, match=r"pv\.record"):
        pv.explore("run.json")
    with pytest.raises(ValueError, match=r"\.html, \.gif.*save_slides"):
        pv.explore(simulated()).save(tmp_path / "run.mp4")
    with pytest.raises(ValueError, match="no pipeline tasks"):
        pv.explore(recordings.handmade()).save(tmp_path / "run.gif")
    assert not list(tmp_path.iterdir())


def test_a_long_recording_brings_its_last_passes_and_the_one_that_failed():
    runs = [recordings.failed().run] + [simulated().run] * 30
    scene = scene_of(pv.Trace(runs))
    assert scene["passCount"] == 31
    assert [each["index"] for each in scene["passes"]] == [0, *range(24, 31)]


def test_tasks_of_one_look_share_an_operator_layout():
    trace = recordings.recorded(2, 8, skips=())
    ops = scene_of(trace)["passes"][0]["ops"]
    by_page = dict(ops["roots"].values())
    assert len(ops["roots"]) == 16 and len(by_page) == 6  # first, middle, last per stage
    for action, (page, nodes) in ops["roots"].items():
        own = [trace.graph.nodes[at] for at in nodes]
        assert [node.name for node in own] == [trace.graph.nodes[at].name for at in by_page[page]]
        assert {f"{n.stage}F{n.microbatch}" for n in own if n.kind != "leaf"} == {action}


def test_large_graphs_are_cut_to_a_window_that_says_so(monkeypatch):
    monkeypatch.setitem(diagrams._MAX_CELLS, "plumbing", 6)
    plumbing = scene_of(recordings.recorded())["passes"][0]["diagrams"]["plumbing"]
    assert "first 2 of 4 micro-batches" in plumbing["caption"]
    assert 'data-task="2F1"' in plumbing["svg"] and 'data-task="0F2"' not in plumbing["svg"]


def test_a_tasks_operators_need_no_graphviz(monkeypatch):
    monkeypatch.setattr("pipeviz.views.graph.layout_process._commands", list)
    shown = scene_of(recordings.recorded(2, 1, skips=(), checkpoint="always"))["passes"][0]
    assert "svg" in shown["diagrams"]["plumbing"]
    assert any("AddmmBackward0" in page["svg"] for page in shown["ops"]["pages"])


def test_sentences_do_not_multiply_with_the_tasks():
    few, many = (scene_of(simulated(4, count))["passes"][0]["sentences"] for count in (8, 200))
    assert len(many) == len(few)


def test_a_cell_output_is_small_and_repeats_exactly():
    bundle = recordings.recorded()._repr_mimebundle_()
    assert "21 clocks" in bundle["text/plain"] and len(bundle["text/html"]) < 250_000
    assert bundle == recordings.recorded()._repr_mimebundle_()
    assert list(pv.Trace()._repr_mimebundle_()) == ["text/plain"]


def test_a_huge_run_at_the_end_of_a_cell_is_only_a_picture(monkeypatch):
    monkeypatch.setattr("pipeviz.views.display._MAX_EVENTS", 4)
    html = simulated()._repr_mimebundle_()["text/html"]
    assert "<img" in html and "pv.explore(trace)" in html and "<script" not in html


def test_showing_a_trace_imports_no_heavy_library():
    code = (
        "import sys, pipeviz as pv;"
        "pv.simulate(pv.Schedule([['0F0', '0B0']]))._repr_mimebundle_();"
        "print({'torch', 'matplotlib', 'ipywidgets'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_slides_are_one_svg_per_clock_of_one_size(tmp_path):
    paths = pv.explore(recordings.recorded()).save_slides(tmp_path / "slides")
    assert paths == sorted(paths) == sorted((tmp_path / "slides").iterdir()) and len(paths) == 22
    assert len({ElementTree.parse(path).getroot().get("viewBox") for path in paths}) == 1
    assert {"Clock 10", "Stage 1 recomputes micro-batch 2."} <= set(words_in(paths[10]))
    assert "Stage 0 waits for a gradient." in words_in(paths[9])
    assert len({path.read_text(encoding="utf-8") for path in paths}) == 22


def test_too_many_slides_ask_for_a_window(tmp_path, monkeypatch):
    monkeypatch.setattr(slides, "_MAX_SLIDES", 5)
    explorer = pv.explore(simulated())
    with pytest.raises(ValueError, match="window="):
        explorer.save_slides(tmp_path)
    names = [path.stem for path in explorer.save_slides(tmp_path, window=(2, 4))]
    assert names == ["clock-0002", "clock-0003", "whole-run"]


def test_a_picture_shows_the_cursor_s_time(tmp_path):
    explorer = pv.explore(simulated())
    explorer.time = 2
    assert "Stage 1 runs micro-batch 0 backward." in words_in(explorer.save(tmp_path / "now.svg"))


@pytest.mark.parametrize(("limit", "frames"), [(60, 7), (3, 4)])
def test_a_gif_has_a_frame_per_clock_unless_those_are_too_many(
    tmp_path, monkeypatch, limit, frames
):
    monkeypatch.setattr(slides, "_MAX_FRAMES", limit)
    with Image.open(pv.explore(simulated(2, 1)).save(tmp_path / "run.gif", theme="dark")) as gif:
        assert (gif.format, gif.n_frames, gif.info["loop"]) == ("GIF", frames, 0)
        assert max(gif.convert("RGB").getpixel((0, 0))) < 40


def test_a_gif_frame_looks_like_the_png():
    drawing = slides.Slides(recordings.recorded(), "clock").at(10)
    with Image.open(BytesIO(Picture(drawing).png(scale=1))) as png:
        exact = png.convert("L").reduce(8)

    def difference(shapes):
        frame = animation_frame(structs.replace(drawing, shapes=shapes), theme_named("light"), 1)
        return ImageChops.difference(exact, frame.convert("L").reduce(8)).getextrema()[1]

    # Only a PNG's letters are snapped to its dots.
    wordless = tuple(shape for shape in drawing.shapes if not isinstance(shape, Text))
    blank = Text(9, 9, " ")
    assert difference((*drawing.shapes, blank)) < difference(wordless) / 2


def test_a_slide_names_a_box_after_the_task_that_runs_in_it():
    trace = recordings.recorded()
    graph = graph_at(graph_drawing(trace), trace.tasks(), 10)
    labels = {text.ref.task: text.text for text in of_type(graph, Text) if text.ref}
    assert [labels[name] for name in ("0F3", "1F2", "1F3", "2F2")] == ["B3", "R2", "F3", "B2"]


@pytest.mark.parametrize(
    ("source", "axis"), [("distributed", "measured"), ("profiler", "measured"), ("step", "clock")]
)
def test_a_real_job_opens_on_its_measured_times(source, axis):
    trace = measured(("0F0", 0, 2), ("0B0", 3, 7), source=source)
    assert pv.explore(trace).axis == axis and pv.explore(trace, "projected").axis == "projected"
    assert f'"axis": "{axis}"' in trace._repr_mimebundle_()["text/html"]
    for plot in pv.plot_timeline, pv.plot_memory, pv.plot_portals:
        assert plot(trace).svg() == plot(trace, axis).svg()
    assert pv.plot_timeline(trace).drawing.scale.end == (7 if axis == "measured" else 3)
    assert trace.summary().makespan == 3
