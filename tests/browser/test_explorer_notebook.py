"""The explorer in real JupyterLab: live, reopened, untrusted and converted."""

import nbformat
import pytest
from nbconvert import HTMLExporter
from playwright.sync_api import expect

from pipeviz.views.drawing.theme import THEMES
from tests.browser.explorer import Driver
from tests.views import recordings

LIVE = """
import ipywidgets
explorer, slider = pv.explore(trace), ipywidgets.FloatSlider(max=21)
ipywidgets.link((explorer, "time"), (slider, "value"))
explorer
"""


def pictures(page):
    """How many static pictures a reader really sees."""
    return page.locator('img[alt^="GPipe"]:visible').evaluate_all(
        "async (all) => (await Promise.all(all.map(image => image.decode()))).length"
    )


def test_a_notebook_from_its_first_run_to_its_reader(lab, watch, new_page, tmp_path):
    page = lab.page
    recordings.recorded().save(lab.server.notebooks / "run.json")
    path = lab.run("import pipeviz as pv\ntrace = pv.load('run.json')\ntrace", LIVE)
    plain, live = Driver(page, 0), Driver(page, 1)
    assert pictures(page) == 0

    # The two share a page, and only the live one talks to Python.
    live.click_timeline(10.5, rank=1)
    lab.wait_for("explorer.selection, slider.value", "('1R2', 10.0)")
    plain.expect(selection="", time=21)
    lab.evaluate("slider.value = 3; explorer.selection = '9F9'")
    live.expect(time=3)
    expect(live.panel).to_contain_text("nothing called “9F9”")
    live.click("measured")
    lab.wait_for("explorer.axis", "'measured'")
    lab.evaluate(
        "explorer.axis = 'clock'; explorer.trace = pv.simulate(pv.Schedule([['0F0', '0B0']]))"
    )
    live.expect(axis="clock", time=3, selection="")
    expect(live.root).to_contain_text("1 stage × 1 micro-batch")

    # Keys step the explorer, and none reaches the notebook as a command.
    plain.click_timeline(0.5, rank=0)
    for key in "ArrowRight", "ArrowDown", "ArrowDown", "b", "c":
        page.keyboard.press(key)
    plain.expect(time=1, selection="1F0")
    expect(page.locator(".jp-Notebook .jp-Cell")).to_have_count(2)
    page.keyboard.press("Escape")

    lab.use_theme("Dark")
    plain.settle()
    assert plain.colour_at(0.15, 0)[:3] == list(bytes.fromhex(THEMES["dark"]["forward"][1:]))
    lab.use_theme("Light")

    # Reopened with a new kernel: the plain output still works, and the live one is a picture.
    lab.command("docmanager:save")
    lab.shut_down_kernel()
    lab.reopen(path)
    Driver(page).click("next clock")
    Driver(page).expect(time=0)
    complaint = page.get_by_text("model not found")
    complaint.wait_for(state="attached")
    expect(complaint).to_be_hidden()
    watch.forgive("widget model not found")  # the widget manager logs this whatever we do
    assert pictures(page) == 1

    # Changed by someone else, and so untrusted.
    notebook = nbformat.read(path, as_version=4)
    notebook.cells[0].source += " # changed"
    lab.open(notebook)
    expect(page.locator('img[alt^="GPipe"]:visible')).to_have_count(2)
    assert pictures(page) == 2 and page.locator(".pv-explorer").count() == 0
    assert "pv-" not in page.locator(".jp-Notebook").inner_text()

    # Converted to HTML, with and without scripts. nbconvert's own page loads libraries from afar.
    html, _ = HTMLExporter(template_name="basic").from_notebook_node(notebook)
    (tmp_path / "converted.html").write_text(f'<meta charset="utf-8">{html}', encoding="utf-8")
    for scripts in True, False:
        reader = new_page(java_script_enabled=scripts)
        reader.goto((tmp_path / "converted.html").as_uri())
        expect(reader.locator(".pv-explorer")).to_have_count(int(scripts))
        expect(reader.locator('img[alt^="GPipe"]:visible')).to_have_count(2 - scripts)


def test_explorers_share_the_width_of_a_row(lab):
    lab.run(
        "import ipywidgets, pipeviz as pv\n"
        "trace = pv.simulate(pv.Schedule.named('1f1b', 2, 2))\n"
        "ipywidgets.HBox([pv.explore(trace), pv.explore(trace)])"
    )
    widths = [Driver(lab.page, nth).root.bounding_box()["width"] for nth in (0, 1)]
    row = lab.page.locator(".widget-hbox").bounding_box()["width"]
    assert widths == pytest.approx([row / 2] * 2, abs=5)
