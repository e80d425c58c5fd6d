import pytest

import pipeviz as pv
from pipeviz.trace.axes import AXES
from pipeviz.trace.memory import KINDS
from pipeviz.trace.wording import format_bytes
from pipeviz.views.drawing.shapes import Path
from tests.trace.helpers import holding, measured
from tests.views import recordings
from tests.views.geometry import assert_tidy, bounds, of_type, words
from tests.views.recordings import recorded, simulated


def areas(drawing):
    return [path for path in of_type(drawing, Path) if path.fill in KINDS]


def test_kinds_are_stacked_to_scale_and_the_peak_is_named():
    holdings = (
        holding("parameters", 0, 0, 5000),
        holding("checkpoint_inputs", 0, 1, 1024, "0F0 start", "0B0 end"),
        holding("activations", 0, 2, 3072, "0B0 start", "0B0 end"),
    )
    drawing = pv.plot_memory(measured(("0F0", 0, 1), ("0B0", 1, 2), holdings=holdings)).drawing
    assert_tidy(drawing)
    inputs, activations = map(bounds, areas(drawing))
    assert activations[3] == pytest.approx(inputs[1])
    assert activations[3] - activations[1] == pytest.approx(3 * (inputs[3] - inputs[1]))
    rises_at = min(x for x, y in areas(drawing)[1].points if y == activations[1])
    assert rises_at == pytest.approx(drawing.scale.x(1))
    text = words(drawing)
    assert "4 KiB at clock 1 3 KiB saved activations 1 KiB checkpoint inputs" in text
    assert "most activations: t2, 3 KiB" in text
    assert "params 4.88 KiB" in text


@pytest.mark.parametrize("axis", AXES)
@pytest.mark.parametrize("schedule", [None, "zb_h1"])
def test_a_real_run_names_each_ranks_peak(axis, schedule):
    trace = recorded(schedule=schedule)
    drawing = pv.plot_memory(trace, axis).drawing
    assert_tidy(drawing)
    assert {path.fill for path in areas(drawing)} >= {"checkpoint_inputs", "activations", "skips"}
    for peak in trace.summary(axis).peak_bytes:
        assert f"{format_bytes(peak)} at " in words(drawing)


def test_a_simulation_shows_micro_batches_on_one_scale():
    drawing = pv.plot_memory(simulated("1f1b", 4, 8)).drawing
    heights = [bottom - top for _, top, _, bottom in map(bounds, areas(drawing))]
    assert [height / heights[-1] for height in heights] == pytest.approx([4, 3, 2, 1])
    assert "This trace has no bytes" in words(drawing)


def test_a_spike_narrower_than_a_pixel_keeps_its_height():
    tasks = ("0F0", 0, 1), ("0F1", 500, 500.01), ("0B1", 500.01, 500.02), ("0B0", 999, 1000)
    holdings = (
        holding("activations", 0, 1, 100, "0F0 start", "0B0 end"),
        holding("activations", 0, 2, 900, "0F1 start", "0B1 end"),
    )
    (area,) = areas(pv.plot_memory(measured(*tasks, holdings=holdings), "measured").drawing)
    top, usual, floor = sorted({y for _, y in area.points})
    assert floor - top == pytest.approx(10 * (floor - usual))


@pytest.mark.parametrize(
    "trace",
    [
        lambda: recorded(8, 4, ()),
        lambda: recorded(12, 2, ()),
        lambda: recorded(1, 1, ()),
        lambda: recorded(4, 4, schedule="zb_v"),
        lambda: simulated("interleaved", 16, 32),
        lambda: simulated("1f1b", 32, 256),
        lambda: simulated("gpipe", 100, 2),
        lambda: recordings.forward_only(grad=False),
        recordings.failed,
        recordings.handmade,
        pv.Trace,
    ],
)
def test_every_kind_and_size_of_run_is_tidy(trace):
    for view in (pv.plot_memory, pv.plot_timeline, pv.plot_portals):
        assert_tidy(view(trace()).drawing)


def test_two_pictures_can_share_a_scale():
    def height(size, **options):
        held = holding("activations", 0, 2, size, "0F0 start", "0B0 end")
        trace = measured(("0F0", 0, 1), ("0B0", 1, 2), holdings=(held,))
        _, top, _, bottom = bounds(*areas(pv.plot_memory(trace, **options).drawing))
        return bottom - top

    assert height(1000, up_to=4000) == pytest.approx(height(4000) / 4)
    assert height(4000, up_to=1000) == height(4000)
    with pytest.raises(ValueError, match="up_to must be a number of bytes"):
        height(1000, up_to="1 GiB")
