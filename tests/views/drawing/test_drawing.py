import re
import subprocess
import sys
from io import BytesIO
from itertools import combinations
from pathlib import Path

import matplotlib
import pytest
from IPython.core.formatters import DisplayFormatter
from matplotlib.colors import to_rgb
from PIL import Image

import pipeviz as pv
from pipeviz.views.drawing.lettering import shortened, text_width, wrapped
from pipeviz.views.drawing.picture import Picture
from pipeviz.views.drawing.shapes import Box, Drawing, Text
from pipeviz.views.drawing.theme import THEMES
from tests.views.geometry import HOSTILE, svg_texts


@pytest.fixture
def picture():
    return pv.plot_timeline(pv.simulate(pv.Schedule.named("gpipe", ranks=2, microbatches=2)))


@pytest.mark.parametrize("font", ["Helvetica", "Helvetica-Bold"])
def test_measured_widths_cover_the_fonts_own(font):
    metrics = Path(matplotlib.get_data_path(), "fonts", "pdfcorefonts", f"{font}.afm").read_text()
    widths = {chr(int(c)): int(w) for c, w in re.findall(r"^C (\d+) ; WX (\d+)", metrics, re.M)}
    for text in ["F31", "7W12", "stage 0", "micro-batches in flight", "AddmmBackward0", "99.9%"]:
        real = sum(widths[letter] for letter in text) / 1000
        assert 0.99 * real <= text_width(text, 1, bold="Bold" in font) <= 1.1 * real


def test_long_text_is_cut_or_wrapped_to_its_room():
    assert shortened("short", 100, 12) == "short"
    assert text_width(cut := shortened("W" * 10_000, 100, 12), 12) <= 100
    assert cut.endswith("W…")
    lines = wrapped("one two three four five six", 60, 12)
    assert " ".join(lines) == "one two three four five six"
    assert max(text_width(line, 12) for line in lines) <= 60


def luminance(colour):
    linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in to_rgb(colour)]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05


def contrast(one, other):
    low, high = sorted([luminance(one), luminance(other)])
    return high / low


@pytest.mark.parametrize("theme", THEMES.values(), ids=THEMES)
def test_text_stands_out_and_task_colours_differ_in_grey(theme):
    pairs = [(role, role[3:]) for role in theme if role.startswith("on_")]
    pairs += [(role, "background") for role in ("ink", "muted", "phony", "failure")]
    for text, ground in pairs:
        assert contrast(theme[text], theme[ground]) >= 4, text
    for one, other in combinations(["forward", "backward", "backward_input", "backward_weight"], 2):
        assert contrast(theme[one], theme[other]) >= 1.4, (one, other)


def test_each_suffix_gives_its_format(picture, tmp_path):
    assert "F1" in svg_texts(picture.save(tmp_path / "new" / "a.svg").read_text(encoding="utf-8"))
    assert Image.open(picture.save(str(tmp_path / "a.PNG"))).size[0] == 2 * picture.drawing.width
    pdf = picture.save(tmp_path / "a.pdf").read_bytes()
    assert pdf.startswith(b"%PDF")
    assert b"/FontFile2" in pdf  # an embedded TrueType font, so the text can be selected


@pytest.mark.parametrize("name", ["a.jpg", "a", "a.dot"])
def test_an_unknown_suffix_names_the_known_ones_and_writes_nothing(picture, tmp_path, name):
    with pytest.raises(ValueError, match=r"must end in \.svg, \.png or \.pdf"):
        picture.save(tmp_path / name)
    assert list(tmp_path.iterdir()) == []


def test_an_unknown_theme_is_refused():
    with pytest.raises(ValueError, match="'light' or 'dark'"):
        Picture(Drawing(1, 1, ()), "solarized")


@pytest.mark.parametrize("theme", THEMES)
def test_a_png_has_shapes_where_the_drawing_has_them_whatever_the_users_style(theme):
    drawing = Drawing(100, 50, (Box(60, 10, 30, 10, "forward"),))
    style = {"savefig.bbox": "tight", "figure.autolayout": True, "savefig.transparent": True}
    with matplotlib.rc_context(style):
        before = dict(matplotlib.rcParams)
        image = Image.open(BytesIO(Picture(drawing, theme).png(scale=1))).convert("RGB")
        assert dict(matplotlib.rcParams) == before
    assert image.size == (100, 50)
    for point, role in [((61, 11), "forward"), ((88, 18), "forward"), ((75, 35), "background")]:
        assert "#" + bytes(image.getpixel(point)).hex() == THEMES[theme][role]


def test_a_huge_png_is_made_coarser():
    assert Image.open(BytesIO(Picture(Drawing(80_000, 100, ())).png())).size[0] <= 16_000


def test_names_stay_text(tmp_path):
    names = [*HOSTILE, "nul\0 and\nnewline \ud800"]
    texts = tuple(Text(5, 20 * row + 10, name, tip=name) for row, name in enumerate(names))
    picture = Picture(Drawing(200, 200, texts, title=" ".join(names)))
    assert svg_texts(picture.svg()) == [*HOSTILE, "nul  and newline  "]
    for name in ("a.svg", "a.png", "a.pdf"):  # as mathematics, "$\frac{" would raise
        assert picture.save(tmp_path / name).stat().st_size > 500


def test_a_notebook_gets_one_output_with_a_form_for_untrusted_viewers(picture):
    data, _ = DisplayFormatter().format(picture)
    assert set(data) == {"text/html", "image/png", "text/plain"}
    assert data["text/plain"] == "<Picture: GPipe · 2 stages × 2 micro-batches>"


def test_a_very_wide_picture_is_not_shrunk_to_the_cell():
    data, _ = DisplayFormatter().format(Picture(Drawing(3000, 100, [], title="wide")))
    assert set(data) == {"image/svg+xml", "image/png", "text/plain"}


def test_svg_needs_neither_torch_nor_matplotlib_and_png_needs_no_pyplot():
    script = """
import sys, pipeviz as pv
trace = pv.simulate(pv.Schedule.named("1f1b", ranks=2, microbatches=2))
pictures = [view(trace) for view in (pv.plot_timeline, pv.plot_memory, pv.plot_portals, pv.compare)]
[picture.svg() for picture in pictures]
assert not {"torch", "matplotlib"} & set(sys.modules)
pictures[0].png()
assert not {"torch", "matplotlib.pyplot"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
