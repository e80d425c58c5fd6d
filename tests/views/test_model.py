import re
from itertools import combinations
from math import dist

import pytest

from pipeviz.trace.cut import Cut
from pipeviz.trace.wording import format_work
from pipeviz.views.drawing.lettering import name_range, shortened_name, shortened_range
from pipeviz.views.drawing.picture import Picture
from pipeviz.views.drawing.shapes import Box, Path, Text
from pipeviz.views.model import model_drawing
from tests.views.cuts import CUTS, MIB, cut_of
from tests.views.geometry import (
    HOSTILE,
    assert_tidy,
    bounds,
    curves_through,
    of_type,
    overlapping,
    points_along,
    svg_texts,
    words,
)

each_cut = pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS)
UNITS = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
UNITS |= {f"{prefix}FLOP": 1000**power for power, prefix in enumerate(["", *"kMGT"])}


def quantity(text, unit):
    found = re.search(rf"([\d.]+) (\w*{unit})\b", text)
    return float(found[1]) * UNITS[found[2]] if found else 0


def about(number):
    return pytest.approx(number, rel=0.006)  # three digits are shown


def rows(drawing):
    return [box for box in of_type(drawing, Box) if box.fill == "panel"]


def tiles(drawing):
    return [box for box in of_type(drawing, Box) if "parameter" in box.tip]


def inside(shapes, box):
    left, top, right, bottom = bounds(box)
    return [
        shape
        for shape in shapes
        if (at := bounds(shape))[0] >= left and at[1] >= top and at[2] <= right and at[3] <= bottom
    ]


def skip_lines(drawing):
    return [path for path in of_type(drawing, Path) if path.dash == "dotted"]


@each_cut
def test_nothing_overlaps_and_it_has_the_shape_of_a_slide(cut):
    drawing = model_drawing(cut)
    assert_tidy(drawing)
    assert overlapping(rows(drawing)) == overlapping(tiles(drawing)) == []
    assert drawing.height <= 0.65 * drawing.width <= 0.65 * 1400
    texts = of_type(drawing, Text)
    assert all(len(inside(texts, tile)) == 3 for tile in tiles(drawing))
    labels = [text for text in texts if text.x > bounds(rows(drawing)[0])[2]]
    assert curves_through(skip_lines(drawing), rows(drawing) + labels) == set()


@each_cut
def test_each_row_shows_its_blocks_in_order_with_their_true_weights_and_work(cut):
    drawing = model_drawing(cut)
    texts = of_type(drawing, Text)
    assert len(rows(drawing)) == len(cut.devices)
    for stage, row in enumerate(rows(drawing)):
        assert inside(texts, row)[0].text == f"stage {stage}"
        waiting = [block for block in cut.blocks if block.stage == stage]
        for tile in sorted(inside(tiles(drawing), row), key=lambda box: (box.y, box.x)):
            name, kind, figures = (text.text for text in inside(texts, tile))
            count = (
                int(found[1] or found[2])
                if (found := re.search(r"× (\d+)|(\d+) blocks", kind))
                else 1
            )
            own, waiting = waiting[:count], waiting[count:]
            assert name.endswith((own[-1].name.rpartition(".")[2], "…"))
            assert quantity(figures, "B") == about(sum(block.weight_bytes for block in own))
            assert quantity(figures, "FLOP") == about(sum(block.work or 0 for block in own))
        assert waiting == []


@each_cut
def test_the_bars_are_to_scale(cut):
    drawing = model_drawing(cut)
    work = [0] * len(cut.devices)
    for block in cut.blocks:
        work[block.stage] += block.work or 0
    for fill, unit, values in (
        ("parameters", "B", cut.stage_weight_bytes),
        ("forward", "FLOP", work),
    ):
        bars = [box for box in of_type(drawing, Box) if box.fill == fill]
        assert len(bars) == (len(values) if any(values) else 0)
        for bar, value in zip(bars, values, strict=False):
            longest = max(each.width for each in bars)
            assert bar.width == pytest.approx(longest * value / max(values), abs=1)
            beside = (t for t in of_type(drawing, Text) if t.x > bar.x and abs(t.y - bar.y - 6) < 1)
            assert quantity(min(beside, key=lambda text: text.x).text, unit) == about(value)


@each_cut
def test_each_boundary_says_how_many_bytes_cross_it(cut):
    drawing = model_drawing(cut)
    boxes = rows(drawing)
    for stage in range(1, len(boxes)):
        top, bottom, right = bounds(boxes[stage - 1])[3], boxes[stage].y, bounds(boxes[stage])[2]
        gap = [text for text in of_type(drawing, Text) if top < text.y < bottom and text.x < right]
        direct = [c.bytes or 0 for c in cut.crossings if not c.is_skip and c.destination == stage]
        skips = [c for c in cut.crossings if c.is_skip and c.source < stage <= c.destination]
        assert quantity(" ".join(t.text for t in gap if t.bold), "B") == about(sum(direct))
        blue = " ".join(text.text for text in gap if text.fill == "blue")
        assert quantity(blue, "B") == about(sum(skip.bytes or 0 for skip in skips))
        assert blue.startswith(f"and {len(skips)} skip") if skips else not blue


def test_all_of_six_tensors_are_named_with_their_sizes():
    shown = words(model_drawing(CUTS["six_tensors"]))
    for tensor in "labels (1 MiB)", "model.rotary_emb[0] (256 KiB)", "attention_mask (64 KiB)":
        assert shown.count(tensor) == 3
    many = cut_of("M", [[("a", "A", 1, 1)], [("b", "B", 1, 1)]], beside=[("m", MIB)] * 20)
    assert "13 more (13 MiB)" in words(model_drawing(many))


@pytest.mark.parametrize("name", ["unet", "t5", "long_names"])
def test_a_skip_runs_from_the_stage_that_makes_it_to_each_that_reads_it(name):
    drawing = model_drawing(CUTS[name])

    def stages(tip, fill):
        discs = [box for box in of_type(drawing, Box) if (box.tip, box.fill) == (tip, fill)]
        spans = list(enumerate(map(bounds, rows(drawing))))
        return [j for disc in discs for j, at in spans if at[1] < disc.y + disc.radius < at[3]]

    drawn = [
        (tip.split(" ")[0], source, destination)
        for tip in {path.tip for path in skip_lines(drawing)}
        for source in stages(tip, "blue")
        for destination in stages(tip, "orange")
    ]
    skips = [(c.name, c.source, c.destination) for c in CUTS[name].crossings if c.is_skip]
    assert sorted(drawn) == sorted(skips)


def test_nested_skips_never_cross():
    drawing = model_drawing(CUTS["unet"])
    assert "downs.0 (16 MiB)" in words(drawing)
    for one, other in combinations(skip_lines(drawing), 2):
        if one.tip != other.tip:
            points = list(points_along(other))
            assert min(dist(a, b) for a in points_along(one) for b in points) > 8


def test_it_points_out_the_slowest_stage_the_tied_head_and_a_missing_batch():
    shown = words(model_drawing(CUTS["gpt2"]))
    assert f"stage 3 has the most work: {79 / ((3 * 60 + 79) / 4):.2f} × the mean" in shown
    assert "147 MiB, tied" in shown
    assert "lm_head with transformer.wte" in shown
    bare = words(model_drawing(CUTS["without_a_batch"]))
    assert "FLOP" not in bare
    assert "pv.plot_model(pipe, batch)" in bare


def test_among_tiny_blocks_a_heavy_one_keeps_its_own_box():
    assert "31 Attention 15.6 KiB · 90 kFLOP" in words(model_drawing(CUTS["tiny_blocks"]))


def test_a_block_that_runs_twice_has_its_work_twice_and_its_weights_once():
    cut = cut_of("Albert", [[("layer", "AlbertLayer", 256, 1000)] * 12])
    assert "layer AlbertLayer × 12 1 KiB · 12 kFLOP" in words(model_drawing(cut))


def test_a_stage_without_blocks_or_weights_is_drawn():
    assert_tidy(model_drawing(Cut("Empty", ("cpu", "cpu"), (), (), (0, 0))))


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_any_name_is_plain_text_in_svg_and_png(theme):
    stages = [[(name, name, 1, 1)] for name in HOSTILE]
    picture = Picture(model_drawing(cut_of("<i>", stages, skips=[("$x", 0, 3, 1)])), theme)
    assert set(HOSTILE) <= set(svg_texts(picture.svg()))
    assert picture.png(0.5).startswith(b"\x89PNG")


def test_work_is_in_decimal_units():
    shown = [format_work(each) for each in (0, 999, 999_700, 15 * 10**8, 2 * 10**15)]
    assert shown == ["0 FLOP", "999 FLOP", "1 MFLOP", "1.5 GFLOP", "2 PFLOP"]


def test_a_dotted_name_keeps_the_end_that_tells_it_from_its_neighbours():
    assert name_range("transformer.h.8", "transformer.h.11") == "transformer.h.8–11"
    assert name_range("layer1.1", "layer2.0") == "layer1.1 – layer2.0"
    assert shortened_name("transformer.h.10", 50, 10) == "…h.10"
    assert shortened_range("transformer.h.8", "transformer.h.11", 60, 10) == "…h.8–11"
    assert shortened_range("transformer.wte", "transformer.h.1", 72, 10) == "…wte – …h.1"
