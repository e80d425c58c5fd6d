"""`pipeviz workshop`: hand out the lessons, never over anyone's work, and open JupyterLab."""

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path

import click
import nbformat

from pipeviz.disk import write_atomically
from pipeviz.trace.wording import counted
from pipeviz.workshop.catch_up import kernels_catch_up
from pipeviz.workshop.exercises import exercises_of
from pipeviz.workshop.lessons import lesson_files, solution_copy, solution_name, student_copy


def start_workshop(directory: Path, *, solutions: bool, launch: bool) -> None:
    """Write the lessons that `directory` lacks and, if `launch`, open the first unfinished."""
    directory = directory.expanduser().resolve()
    make_copy = solution_copy if solutions else student_copy
    sources = {
        directory / (solution_name(source.name) if solutions else source.name): source
        for source in lesson_files()
    }
    missing = [path for path in sources if not os.path.lexists(path)]
    for path in missing:
        write_atomically(path, nbformat.writes(make_copy(sources[path])) + "\n")

    click.echo(f"Wrote {counted(len(missing), 'notebook')} to {directory}")
    if kept := len(sources) - len(missing):
        click.echo(f"Kept {kept} already there. For a fresh copy of one, rename it and run again.")
    first = next(iter(sources)) if solutions or not kept else _show_progress(sources)
    if launch:
        click.echo("Starting JupyterLab. To stop it, press Ctrl+C twice.")
        _run_jupyterlab(first)
    else:
        click.echo(f"{'Go on' if kept and not solutions else 'Begin'} with {first.name}")


def _show_progress(lessons: Mapping[Path, Path]) -> Path:
    """Print a line for each copy of a lesson. Returns the first that is not finished."""
    unfinished = []
    for copy, lesson in lessons.items():
        right, total = _count_right(copy, lesson), len(exercises_of(lesson))
        state = "cannot be read" if right is None else f"{right} of {total} right"
        click.echo(f"  {'✓' if right == total else '○'} {copy.stem:26} {state}")
        if right != total:
            unfinished.append(copy)
    if not unfinished:
        click.echo("Every lesson is finished.")
    return unfinished[0] if unfinished else list(lessons)[-1]


def _count_right(copy: Path, lesson: Path) -> int | None:
    """How many of its checks said "Right" when the notebook was last saved."""
    try:
        cells = json.loads(copy.read_bytes())["cells"]
        prose = "\n".join("".join(cell["source"]) for cell in cells)
        passed = [
            "".join(cell["source"])
            for cell in cells
            for output in cell.get("outputs", [])
            if "".join(output.get("data", {}).get("text/plain", "")).startswith("✓ Right.")
        ]
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
    calls = (each.as_asked_in(prose).call.partition("(")[0] for each in exercises_of(lesson))
    return sum(any(f"{call}(" in source for source in passed) for call in calls)


def _run_jupyterlab(notebook: Path) -> None:
    # In this process, so that it answers Ctrl+C itself and its kernels have this pipeviz.
    from jupyterlab.labapp import LabApp

    options = [
        f"--ServerApp.root_dir={notebook.parent}",
        f"--LabApp.default_url=/lab/tree/{notebook.name}",
    ]
    try:
        with kernels_catch_up():
            LabApp.launch_instance(argv=options)
    except SystemExit as stop:
        if stop.code:  # it has said why, and may have named an option that only it takes
            raise click.ClickException(
                "JupyterLab did not start. To give it options, start it yourself:\n"
                f'  "{sys.executable}" -m jupyterlab "{notebook.parent}"'
            ) from None
