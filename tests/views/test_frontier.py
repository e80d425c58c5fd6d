"""The picture of makespan against memory cap, read back from its shapes."""

from itertools import pairwise

import pytest

import pipeviz as pv
from pipeviz.searching.frontier import find_frontier
from pipeviz.searching.setting import Setting
from pipeviz.views.drawing.shapes import Box, Path, Text
from tests.views.geometry import assert_tidy, bounds, of_type, overlapping, svg_texts, words


def middle(shape):
    left, top, right, bottom = bounds(shape)
    return (left + right) / 2, (top + bottom) / 2


def read(drawing):
    """The dots and the diamonds as (memory, makespan), by the numbers on the axes."""
    numbers = [text for text in of_type(drawing, Text) if text.text.isdigit()]
    across = [(text.x, int(text.text)) for text in numbers if text.anchor == "middle"]
    up = [(text.y, int(text.text)) for text in numbers if text.anchor == "end"]
    axis = max(text.y for text in numbers)

    def value(position, ticks):
        (one, first), (other, second) = ticks[:2]
        on_a_tick = [number for at, number in ticks if at == pytest.approx(position)]
        return [*on_a_tick, first + (position - one) * (second - first) / (other - one)][0]

    def points(shapes):
        inside = [(x, y) for x, y in map(middle, shapes) if y < axis]
        return sorted((round(value(x, across), 6), round(value(y, up), 6)) for x, y in inside)

    dots = [box for box in of_type(drawing, Box) if box.stroke == "forward"]
    return points(dots), points(path for path in of_type(drawing, Path) if path.fill == "backward")


@pytest.mark.parametrize(
    ("layout", "ranks", "microbatches", "names"),
    [
        ("line", 3, 12, ["gpipe", "1f1b", "zb_h1", "zb_h2"]),
        ("loop", 2, 4, ["interleaved", "looped_bfs", "interleaved_zb"]),
        ("v", 2, 4, ["zb_v", "dualpipe_v", "v_half", "v_min"]),
    ],
)
def test_the_points_are_those_of_search_and_simulate(layout, ranks, microbatches, names):
    costs = pv.Costs(3, 4, 2, transfer=1)
    drawing = pv.plot_frontier(ranks, microbatches, costs, layout=layout).drawing
    dots, diamonds = read(drawing)
    schedules = [pv.Schedule.named(name, ranks, microbatches) for name in names]
    summaries = [pv.simulate(schedule, costs).summary() for schedule in schedules]
    assert diamonds == sorted({(max(each.peak_in_flight), each.makespan) for each in summaries})
    assert len(dots) >= 2
    for cap, makespan in dots:
        found = pv.search(ranks, microbatches, costs, memory_cap=cap, layout=layout)
        assert makespan == found.makespan
    assert_tidy(drawing)


BYTES = pv.Costs(
    0.02, 0.02, 0.01, 1e-3, unit="seconds", activation_bytes=3e8, after_input_bytes=1e8
)


@pytest.mark.parametrize(
    ("size", "costs", "layout"),
    [
        ((1, 1), None, "line"),
        ((1, 3), None, "v"),
        ((4, 1), None, "loop"),
        ((8, 32), None, "v"),
        ((3, 40), BYTES, "loop"),
        ((2, 4), pv.Costs(0, 0, 0), "line"),
        ((2, 9), pv.Costs(1e9, 3e9, 1e9, activation_bytes=[700, 30]), "line"),
        ((3, 6), pv.Costs(overlapped=2, optimizer=1), "v"),
    ],
)
def test_no_label_covers_another_or_a_point(size, costs, layout):
    drawing = pv.plot_frontier(*size, costs, layout=layout, effort=0.01).drawing
    assert_tidy(drawing)
    names = [text for text in of_type(drawing, Text) if text.bold]
    for diamond in (path for path in of_type(drawing, Path) if path.fill == "backward"):
        assert overlapping([*names, diamond]) == []


def test_it_names_its_units_and_takes_a_title():
    picture = pv.plot_frontier(3, 4, BYTES, title="What <memory> buys", theme="dark", effort=0.1)
    assert "What <memory> buys" in svg_texts(picture.svg())
    for phrase in ("makespan, in ms", "in GiB", "leaves out the weights", "ZB-H1", "F = 20 ms"):
        assert phrase in words(picture.drawing)


def test_caps_are_searched_all_the_way_to_the_largest_named_schedule_nearby():
    costs = pv.Costs(2, 2, 1, transfer=0.2, activation_bytes=16, after_input_bytes=4)
    found = find_frontier(Setting(6, 12, costs, "line", None), 0.05, lambda share: None)
    caps = [point.cap for point in found.searched if point.cap <= found.widest]
    assert max(high - low for low, high in pairwise(caps)) <= 16
