import nbformat

import pipeviz as pv
from pipeviz.views.drawing.lettering import text_width
from pipeviz.views.drawing.shapes import Text
from tests.views import recordings
from tests.views.geometry import of_type

CELL = "import pipeviz as pv\npv.plot_timeline(pv.simulate(pv.Schedule.named('gpipe', 2, 2)))"
IMAGES = ".jp-OutputArea-output img"


def shown_images(page):
    page.wait_for_function(f"document.querySelector('{IMAGES}')?.naturalWidth > 0")
    return [image.get_attribute("src").split(",")[0] for image in page.locator(IMAGES).all()]


def test_a_picture_shows_once_in_a_running_notebook_and_in_an_untrusted_one(lab):
    path = lab.run(CELL)
    assert shown_images(lab.page) == ["data:image/svg+xml;base64"]
    lab.command("docmanager:save")
    notebook = nbformat.read(path, as_version=4)
    notebook.cells[0].source += " "  # no longer the notebook that was signed
    lab.open(notebook)
    assert shown_images(lab.page) == ["data:image/svg+xml;base64"]


def test_a_picture_shrinks_to_a_narrow_cell(lab):
    lab.page.set_viewport_size({"width": 700, "height": 1000})
    lab.run(CELL.replace("2, 2", "4, 8"))
    shown_images(lab.page)
    image = lab.page.locator(IMAGES)
    box = image.bounding_box()
    assert box["x"] + box["width"] <= 700 < image.evaluate("image => image.naturalWidth")


def test_a_browser_sets_no_label_wider_than_the_layout_measured(page):
    trace = recordings.with_every_technique()
    for picture in (pv.plot_timeline(trace), pv.plot_memory(trace), pv.plot_graph(trace, "ops")):
        page.set_content(picture.svg())
        widths = page.evaluate(
            "[...document.querySelectorAll('text')].map(text => text.getComputedTextLength())"
        )
        for text, width in zip(of_type(picture.drawing, Text), widths, strict=True):
            assert width <= 1.03 * text_width(text.text, text.size, text.bold) + 1, text.text
