import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from IPython.core.formatters import DisplayFormatter
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

import pipeviz as pv
from pipeviz.trace.axes import AXES
from pipeviz.views.cursor import graph_at, timeline_at
from pipeviz.views.drawing.shapes import Box, Path, Text
from pipeviz.views.drawing.theme import THEMES
from pipeviz.views.graph import graph_drawing
from tests.schedules.helpers import legal_schedules
from tests.trace.helpers import measured
from tests.views import recordings
from tests.views.geometry import assert_tidy, bodies, bounds, of_type, overlapping, words
from tests.views.recordings import recorded, simulated


def assert_boxes_match_tasks(drawing, tasks):
    """Reads each box's times off the numbers on the ruler, as a reader would."""
    ticks = [t for t in of_type(drawing, Text) if t.y < drawing.scale.top and t.anchor == "middle"]
    unit = next(t.text for t in of_type(drawing, Text) if t.y == ticks[0].y)
    factor = {"clock": 1, "s": 1, "ms": 1e-3, "µs": 1e-6}[unit]
    first, last = (float(tick.text.replace(",", "")) * factor for tick in (ticks[0], ticks[-1]))

    def x(time):
        return ticks[0].x + (time - first) / (last - first) * (ticks[-1].x - ticks[0].x)

    boxes = {box.ref.task: box for box in bodies(drawing)}
    assert set(boxes) == {str(task.action) for task in tasks}
    rows = sorted({box.y for box in boxes.values()})
    for task in tasks:
        left, top, right, _ = bounds(boxes[str(task.action)])
        assert (left, right) == pytest.approx((x(task.start), x(task.end)), abs=1)
        assert rows.index(top) == task.rank


@pytest.mark.parametrize("axis", AXES)
def test_a_recorded_run_on_each_axis(axis):
    drawing = pv.plot_timeline(recorded(), axis).drawing
    assert_tidy(drawing)
    assert_boxes_match_tasks(drawing, recorded().tasks(axis))
    assert f"{axis.capitalize()} axis." in words(drawing)


def test_figures_and_assumptions_are_stated():
    text = words(pv.plot_timeline(recorded()).drawing)
    assert "21 clocks · idle 28.6% of total time" in text
    assert "F = 1, R = 1, B = 2, transfers free" in text


@settings(max_examples=40)
@given(legal_schedules(), st.sampled_from([0.05, 1, 7.5]), st.sampled_from(["never", "always"]))
def test_any_schedule_is_drawn_where_it_ran(schedule, forward, checkpoint):
    trace = pv.simulate(schedule, pv.Costs(forward=forward, transfer=0.5), checkpoint)
    drawing = pv.plot_timeline(trace).drawing
    assert_tidy(drawing)
    assert_boxes_match_tasks(drawing, trace.tasks())
    box_of = {box.ref.task: bounds(box) for box in bodies(drawing)}
    for text in of_type(drawing, Text):
        if text.ref:
            (left, top, right, bottom), inner = box_of[text.ref.task], bounds(text)
            assert left <= inner[0] and inner[2] <= right and top <= inner[1] and inner[3] <= bottom


@pytest.mark.parametrize("name", ["1f1b", "interleaved", "zb_v"])
def test_eight_ranks_by_thirty_two_micro_batches_keep_every_box(name):
    trace = simulated(name, 8, 32)
    drawing = pv.plot_timeline(trace).drawing
    assert_tidy(drawing)
    assert_boxes_match_tasks(drawing, trace.tasks())
    assert overlapping(bodies(drawing)) == []


def area(path):
    corners = zip(path.points, [*path.points[1:], path.points[0]], strict=True)
    return abs(sum(x0 * y1 - x1 * y0 for (x0, y0), (x1, y1) in corners)) / 2


def test_a_huge_run_folds_into_true_shares_and_a_window_unfolds_it():
    trace = simulated("1f1b", 32, 256)
    drawing = pv.plot_timeline(trace).drawing
    assert_tidy(drawing)
    assert len(drawing.shapes) < 300
    assert "window=(start, end)" in words(drawing)
    forward, backward = (
        sum(area(path) for path in of_type(drawing, Path) if path.fill == fill)
        for fill in ("forward", "backward")
    )
    assert backward / forward == pytest.approx(2)

    close = pv.plot_timeline(trace, window=(100, 130)).drawing
    assert_tidy(close)
    inside = {str(task.action) for task in trace.tasks() if task.end > 100 and task.start < 130}
    assert {box.ref.task for box in bodies(close)} == inside


@pytest.mark.parametrize(
    "window", [(5, 5), (9, 2), (50, 60), (0, float("nan")), 7, "ab", (1, 2, 3)]
)
def test_a_window_with_nothing_in_it_is_refused(window):
    with pytest.raises(ValueError, match="window"):
        pv.plot_timeline(recorded(), window=window)


@pytest.mark.parametrize("view", [pv.plot_timeline, pv.plot_memory, pv.plot_portals])
def test_wrong_arguments_name_the_fix(view):
    with pytest.raises(TypeError, match=r"not Schedule.*pv\.simulate"):
        view(pv.Schedule([["0F0", "0B0"]]))
    with pytest.raises(ValueError, match="'clock', 'measured' or 'projected'"):
        view(pv.Trace(), "wall")


def tips(drawing, tip):
    return {shape.ref.task for shape in drawing.shapes if shape.ref and tip in shape.tip}


def test_portals_are_marked_on_the_tasks_that_use_them():
    drawing = pv.plot_timeline(recorded()).drawing
    assert tips(drawing, "blue portal") == {f"0{kind}{i}" for kind in "FB" for i in range(4)}
    assert tips(drawing, "orange portal") == {f"2{kind}{i}" for kind in "FB" for i in range(4)}


def test_each_technique_is_marked_and_explained():
    drawing = pv.plot_timeline(recordings.with_every_technique()).drawing
    assert_tidy(drawing)
    assert tips(drawing, "released") >= {"0F0", "0F1", "0F2"}
    assert tips(drawing, "in place") == {"1F0", "1F1", "1F2"}
    assert tips(drawing, "BatchNorm") == {"2F0", "2F1", "2F2"}
    assert tips(drawing, "kept") == {f"{j}R{i}" for j in range(3) for i in range(2)}
    assert "Selective recomputation kept addmm, and ran again" in words(drawing)


@pytest.mark.filterwarnings("ignore:.*rng_replay")
@pytest.mark.parametrize(
    ("switch", "remark"),
    [("dependencies", "any order"), ("portals", "every stage"), ("rng_replay", "wrong on purpose")],
)
def test_each_switch_is_explained(switch, remark):
    assert remark in words(pv.plot_timeline(recorded(without=(switch,))).drawing)


def test_a_failure_is_marked_on_its_task_and_quoted():
    drawing = pv.plot_timeline(recordings.failed()).drawing
    assert_tidy(drawing)
    assert [box.ref.task for box in of_type(drawing, Box) if box.stroke == "failure"] == ["1F2"]
    assert "out of <b>luck</b>" in words(drawing)


def test_runs_without_backward_or_without_tasks_say_so():
    for grad in (True, False):
        assert "No backward pass" in words(pv.plot_timeline(recordings.forward_only(grad)).drawing)
    assert "pv.record()" in words(pv.plot_timeline(pv.Trace()).drawing)


def test_hand_made_code_shows_its_events_in_order():
    drawing = pv.plot_timeline(recordings.handmade()).drawing
    assert_tidy(drawing)
    assert "forward blue portal join fork orange portal backward orange portal" in words(drawing)


@pytest.mark.parametrize("source", ["distributed", "profiler"])
def test_overlapping_and_instant_tasks_of_a_job_are_all_drawn(source):
    tasks = ("0F0", 0, 1), ("0F1", 0.01, 1.01), ("1F0", 1, 1), ("1F1", 2, 3)
    trace = measured(*tasks, source=source)
    drawing = pv.plot_timeline(trace, "measured").drawing
    assert_tidy(drawing)
    assert_boxes_match_tasks(drawing, trace.tasks("measured"))


def test_a_run_that_takes_no_time_is_still_a_picture():
    trace = pv.simulate(pv.Schedule([["0F0", "0B0"]]), pv.Costs(0, 0, 0))
    for view in (pv.plot_timeline, pv.plot_memory, pv.compare):
        assert_tidy(view(trace).drawing)


def test_the_last_pass_is_the_one_shown():
    first, last = simulated("gpipe", 2, 2).run, simulated("1f1b", 3, 3).run
    assert pv.plot_timeline(pv.Trace([first, last])).drawing.title.startswith("1F1B")


def test_on_an_axes_x_is_time_and_y_is_the_rank():
    figure = Figure((9, 3))
    ax, canvas = figure.subplots(), FigureCanvasAgg(figure)
    picture = pv.plot_timeline(recorded(), ax=ax)
    canvas.draw()

    def colour_at(time, rank):
        x, y = ax.transData.transform((time, rank))
        pixels = canvas.buffer_rgba()
        return to_hex([pixels[int(figure.bbox.height - y), int(x), k] / 255 for k in range(3)])

    assert ax.get_xlim() == (0, 21)
    assert colour_at(0.5, 0.3) == THEMES["light"]["forward"]
    assert colour_at(7, 2.3) == THEMES["light"]["backward"]
    assert colour_at(7, 0) == THEMES["light"]["background"]
    assert [label.get_text() for label in ax.get_yticklabels()] == ["stage 0", "stage 1", "stage 2"]
    assert ax.get_legend().get_window_extent().y1 < ax.transData.transform((0, 2.4))[1]
    first = ax.get_legend().get_texts()[0].get_window_extent()
    sample = ax.transData.inverted().transform((first.x0 - 18, (first.y0 + first.y1) / 2))
    assert colour_at(*sample) == THEMES["light"]["forward"]
    assert DisplayFormatter().format(picture) == ({}, {})  # the figure already shows it


def test_ax_must_be_one_axes():
    with pytest.raises(TypeError, match="one matplotlib Axes, not ndarray"):
        pv.plot_timeline(recorded(), ax=Figure().subplots(2))


def test_a_cursor_fades_what_is_to_come_and_outlines_what_runs():
    trace = recorded()
    timeline = timeline_at(pv.plot_timeline(trace).drawing, trace.tasks(), 2)
    begun = {"0F0", "0F1", "0F2", "1F0", "1F1", "2F0"}
    assert {box.ref.task for box in bodies(timeline) if box.opacity == 1} == begun
    assert {box.ref.task for box in bodies(timeline) if box.stroke} == {"0F2", "1F1", "2F0"}

    graph = graph_at(graph_drawing(trace), trace.tasks(), 6.5)  # only 2B3 runs
    assert [box.ref.task for box in bodies(graph) if box.weight == 4] == ["2F3"]
