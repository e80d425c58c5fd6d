import base64
import io

import nbformat
from PIL import Image

from pipeviz.workshop import refresh

TRACE = "import pipeviz as pv\ntrace = pv.simulate(pv.Schedule.named('1f1b', 2, 2))\ntrace"


def test_traces_pictures_and_widgets_are_stored_as_png(tmp_path, monkeypatch):
    path = tmp_path / "00_lesson.ipynb"
    sources = [TRACE, "pv.plot_memory(trace)", "pv.explore(trace)", "pv.playground()"]
    cells = list(map(nbformat.v4.new_code_cell, sources))
    nbformat.write(nbformat.v4.new_notebook(cells=cells), path)
    monkeypatch.setattr(refresh, "lesson_files", lambda: [path])
    refresh.refresh([])

    notebook = nbformat.read(path, as_version=4)
    assert [cell.source for cell in notebook.cells] == sources
    assert [cell.execution_count for cell in notebook.cells] == [1, 2, 3, 4]
    outputs = [output for cell in notebook.cells for output in cell.outputs]
    for output in outputs:
        assert set(output.data) == {"image/png", "text/plain"}
        assert Image.open(io.BytesIO(base64.b64decode(output.data["image/png"]))).width > 800
    assert len(outputs) == 4
    assert "widgets" not in notebook.metadata
