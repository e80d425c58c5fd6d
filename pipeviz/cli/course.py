"""The commands of a class: the demo, the workshop, its grading and its site."""

import os
from importlib.util import find_spec
from pathlib import Path

import click

from pipeviz.trace.wording import counted

_FOLDER = click.Path(file_okay=False, path_type=Path)
_POSITIVE = click.FloatRange(min=0, min_open=True)


@click.command()
@click.argument("directory", metavar="[DIR]", type=_FOLDER, default="pipeviz-demo")
def demo(directory: Path) -> None:
    """Train a small U-Net, and write its trace and pictures.

    They go to DIR, by default pipeviz-demo.
    """
    from pipeviz.workshop.demo import run_demo

    run_demo(directory)


@click.command()
@click.argument("directory", metavar="[DIR]", type=_FOLDER, default="pipeviz-workshop")
@click.option("--solutions", is_flag=True, help="Write the notebooks with their solutions.")
@click.option("--no-launch", is_flag=True, help="Only write them; do not open JupyterLab.")
def workshop(directory: Path, solutions: bool, no_launch: bool) -> None:
    """Write the workshop's notebooks, and open JupyterLab.

    They go to DIR, by default pipeviz-workshop. Notebooks that are already there are kept: it shows
    which are finished, and opens the first that is not.
    """
    from pipeviz.workshop.launch import start_workshop

    start_workshop(directory, solutions=solutions, launch=not no_launch)


@click.command()
@click.argument("directory", metavar="DIR", type=click.Path(exists=True, path_type=Path))
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    default="grades.csv",
    show_default=True,
    help="The CSV to write.",
)
@click.option(
    "--lesson",
    "numbers",
    metavar="NN",
    type=int,
    multiple=True,
    help="Grade this lesson; may be repeated. By default, all that anyone handed in.",
)
@click.option(
    "--puzzle",
    "puzzle_names",
    metavar="PUZZLE",
    multiple=True,
    help="Grade schedule CSVs against a puzzle: its name, or its saved page. May be repeated.",
)
@click.option(
    "--timeout",
    metavar="SECONDS",
    type=_POSITIVE,
    default=180,
    show_default=True,
    help="The time that one notebook may take.",
)
@click.option(
    "--memory",
    metavar="GIB",
    type=_POSITIVE,
    default=4,
    show_default=True,
    help="The memory that one notebook may take.",
)
@click.option(
    "--jobs",
    metavar="N",
    type=click.IntRange(min=1),
    default=min(4, (os.cpu_count() or 1) // 2 or 1),
    help="How many notebooks run at a time. By default half the cores, and at most 4.",
)
def grade(
    directory: Path,
    output: Path,
    numbers: tuple[int, ...],
    puzzle_names: tuple[str, ...],
    timeout: float,
    memory: float,
    jobs: int,
) -> None:
    """Grade a class's notebooks and schedules.

    DIR is a folder or a zip file. It has a folder for each student, or files with the students'
    names in theirs. The CSV gets a row for each student, with each exercise's verdict.

    This runs the students' code, with your rights. Use a container or an account of its own.
    """
    from pipeviz.workshop.grading.command import grade_class
    from pipeviz.workshop.grading.process import Limits

    grade_class(directory, output, numbers, puzzle_names, Limits(timeout, memory), jobs)


@click.command()
@click.argument("directory", metavar="[DIR]", type=_FOLDER, default="pipeviz-site")
@click.option("--solutions", is_flag=True, help="Show the exercises' solutions.")
@click.option("--lessons", metavar="NUMBERS", help='Only these lessons, such as 00,08, or "none".')
def site(directory: Path, solutions: bool, lessons: str | None) -> None:
    """Write the course as web pages that need no install.

    They go to DIR, by default pipeviz-site: the lessons, the puzzles, the named schedules and the
    manual. Every lesson is run, which takes a few minutes. Files of your own in DIR are kept.
    """
    from pipeviz.workshop.lessons import lesson_files, lessons_numbered
    from pipeviz.workshop.site import write_site

    paths = lesson_files()
    if lessons is not None:
        paths = lessons_numbered(set(lessons.lower().replace(",", " ").split()) - {"none"})
    if paths and find_spec("torch") is None:
        raise click.ClickException(
            "the lessons need torch, which is not installed. For the rest, add --lessons none"
        )
    written = write_site(directory, paths, solutions=solutions, report=click.echo)
    folder = directory.expanduser().resolve()
    click.echo(f"Wrote {counted(len(written.files), 'file')}. Open {folder / 'index.html'}")
    if written.kept:
        click.echo(
            f"Kept {counted(len(written.kept), 'file')} that you made or changed, and that may be "
            f"out of date or show solutions: {', '.join(written.kept)}. "
            "For a fresh copy of one, rename it and run again."
        )
