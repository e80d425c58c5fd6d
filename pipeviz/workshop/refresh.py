"""Runs the committed lessons again, and stores their outputs as text and small PNG pictures.

python -m pipeviz.workshop.refresh          # all of them
python -m pipeviz.workshop.refresh 04 07    # only these
"""

import io
import sys
from base64 import b64encode
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from tempfile import TemporaryDirectory
from typing import Any

import nbformat
from jupyter_client.manager import KernelManager
from nbclient import NotebookClient
from nbformat import NotebookNode
from traitlets import TraitError

from pipeviz.disk import write_atomically
from pipeviz.workshop.lessons import lesson_files, lessons_numbered, read_lesson

_PICTURE_SCALE = 1.4
_PICTURE_COLOURS = 40


@contextmanager
def shared_kernel() -> Iterator[KernelManager]:
    """One kernel in an empty folder. Lessons that share it import torch only once."""
    with TemporaryDirectory() as folder:
        kernel = KernelManager(client_class="jupyter_client.AsyncKernelClient")
        with suppress(TraitError):  # where ZeroMQ cannot encrypt
            kernel.transport_encryption = "auto"
        kernel.start_kernel(cwd=folder)
        try:
            yield kernel
        finally:
            kernel.shutdown_kernel(now=True)


def run_notebook(notebook: NotebookNode, kernel: KernelManager, prologue: str = "") -> None:
    """Fill in the notebook's outputs, starting from an empty namespace. An error is raised."""
    client = NotebookClient(
        notebook, km=kernel, store_widget_state=False, record_timing=False, coalesce_streams=True
    )
    notebook.cells.insert(0, nbformat.v4.new_code_cell(f"%reset -f\n{prologue}"))
    try:
        client.execute()
    finally:
        del notebook.cells[0]
        if client.kc:
            client.kc.stop_channels()


def show_stills(shell: Any) -> None:
    """Make an IPython shell show pictures, traces and our widgets as PNG."""
    from PIL import Image

    from pipeviz.trace.diagnosis import Diagnosis
    from pipeviz.trace.trace import Trace
    from pipeviz.views.diagnosis import plot_diagnosis
    from pipeviz.views.display import still
    from pipeviz.views.drawing.picture import Picture
    from pipeviz.views.static_fallback import LiveView

    def show_picture(picture: Picture) -> None:
        image = Image.open(io.BytesIO(picture.png(_PICTURE_SCALE))).convert("RGB")
        png = io.BytesIO()
        image.quantize(_PICTURE_COLOURS, Image.Quantize.FASTOCTREE).save(png, "PNG", optimize=True)
        shell.display_pub.publish(
            {"image/png": b64encode(png.getvalue()).decode(), "text/plain": picture.drawing.title},
            {"image/png": {"width": round(image.width / _PICTURE_SCALE)}},
        )

    hooks = shell.display_formatter.ipython_display_formatter
    hooks.for_type(Picture, show_picture)
    hooks.for_type(Trace, lambda trace: show_picture(Picture(still(trace, trace.run.usual_axis))))
    hooks.for_type(Diagnosis, lambda diagnosis: show_picture(plot_diagnosis(diagnosis)))
    hooks.for_type_by_name(
        "pipeviz.planning.result", "Plan", lambda plan: show_picture(plan.picture())
    )
    hooks.for_type(LiveView, lambda view: show_picture(Picture(view.drawing)))


def refresh(numbers: Sequence[str]) -> None:
    """Run the lessons with these numbers, or all, and write each back with its new outputs."""
    prologue = "from pipeviz.workshop.refresh import show_stills; show_stills(get_ipython())"
    paths = lessons_numbered(numbers) or lesson_files()
    with shared_kernel() as kernel:
        for path in paths:
            notebook = read_lesson(path)
            run_notebook(notebook, kernel, prologue)
            code_cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
            for count, cell in enumerate(code_cells, start=1):
                for numbered in (cell, *cell.outputs):
                    if "execution_count" in numbered:
                        numbered.execution_count = count
            write_atomically(path, nbformat.writes(notebook) + "\n")
            print(f"{path.name}: {path.stat().st_size // 1024} KiB")


if __name__ == "__main__":
    refresh(sys.argv[1:])
