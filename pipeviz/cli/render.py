"""``pipeviz render``: from files to a picture or a page."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import click

import pipeviz as pv
from pipeviz.disk import write_atomically
from pipeviz.schedules.actions import CHECKPOINT_MODES
from pipeviz.schedules.deadlock import DeadlockError
from pipeviz.trace.axes import AXES
from pipeviz.trace.file_format import read_file
from pipeviz.trace.files import trace_of
from pipeviz.trace.trace import Trace

# Each view, and the options that it takes beside those of all.
_VIEWS = {
    "timeline": ("axis", "window"),
    "graph": ("detail", "stage", "microbatch"),
    "memory": ("axis",),
    "portals": ("axis",),
    "diagnosis": (),
    "compare": ("axis",),
    "explorer": ("axis",),
}
_FOR_ALL = ("theme", "title", "number_from")
_OUTPUT_SUFFIXES = (".svg", ".png", ".pdf", ".html", ".dot", ".gif")
_SCHEDULE_SUFFIXES = (".csv", ".tsv", ".txt")


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=Path)
@click.option(
    "-o",
    "--output",
    metavar="OUT",
    required=True,
    type=Path,
    help="The file to write: .svg, .png, .pdf or .html (.dot for a graph, .gif for the explorer).",
)
@click.option(
    "--view",
    type=click.Choice(list(_VIEWS)),
    help="Default: compare for several runs, the explorer for .html and .gif, else the timeline.",
)
@click.option(
    "--axis",
    type=click.Choice(AXES),
    help="The time axis. Default: measured for a real job, else clock.",
)
@click.option("--window", type=(float, float), metavar="START END", help="Part of a timeline.")
@click.option(
    "--detail",
    type=click.Choice(["tasks", "plumbing", "modules", "ops"]),
    help="How much a graph shows.",
)
@click.option("--stage", type=int, multiple=True, help="Graph only this stage; may repeat.")
@click.option("--microbatch", type=int, multiple=True, help="The same, for a micro-batch.")
@click.option("--pass", "number", type=int, help="Which pass, from 0. Default: the last.")
@click.option(
    "--checkpoint",
    type=click.Choice(CHECKPOINT_MODES),
    help="The mode to simulate a CSV with. Default: never.",
)
@click.option(
    "--span",
    "spans",
    metavar="NAME=KIND",
    multiple=True,
    help="A Chrome trace's span that is a task, as in forward_step=F; may repeat.",
)
@click.option("--replica", type=int, default=0, help="Which data-parallel copy of a job to read.")
@click.option("--title", help="A heading in place of the usual one.")
@click.option("--number-from", type=click.IntRange(0, 1), help="1 counts as the papers do.")
@click.option("--theme", type=click.Choice(["light", "dark"]), help="Default: light.")
def render(
    files: tuple[Path, ...],
    output: Path,
    view: str | None,
    number: int | None,
    checkpoint: str | None,
    spans: tuple[str, ...],
    replica: int,
    **options: Any,
) -> None:
    """Draw a trace, a schedule CSV, or a job's profiler files.

    A CSV is simulated with F = I = W = 1 and B = 2. Several traces or CSVs are compared.
    """
    if output.exists() and any(file.exists() and output.samefile(file) for file in files):
        raise click.UsageError(f"{output} is one of the files to read; choose another OUT")
    if output.suffix.lower() not in _OUTPUT_SUFFIXES:
        raise click.UsageError(f"OUT must end in one of {', '.join(_OUTPUT_SUFFIXES)}")
    if not all("=" in span for span in spans):
        raise click.UsageError("--span takes a name and a kind, as in --span forward_step=F")
    kinds = dict(span.rsplit("=", 1) for span in spans) or None
    found = _read(files, checkpoint, kinds, replica)
    traces = {name: _pass(name, trace, number) for name, trace in found.items()}
    options = {name: value for name, value in options.items() if value}
    view = view or _usual_view(list(traces.values()), output, options)
    if view != "compare" and len(traces) > 1:
        raise click.UsageError(f"the {view} view shows one run, but these files hold {len(traces)}")
    if unfit := [f"--{name}" for name in options if name not in _VIEWS[view] + _FOR_ALL]:
        raise click.UsageError(f"{unfit[0]} does not apply to the {view} view; choose with --view")

    try:
        _save(view, traces, output, options)
    except ValueError as error:
        raise ValueError(f"{', '.join(map(str, files))}: {error}") from None
    if any(map(_is_schedule, files)):
        for run in (trace.run for trace in traces.values()):
            if run.stuck and run.failure:  # a script that checks schedules must still see a fault
                raise ValueError(
                    f"{run.failure.error}\nWrote {output}, which shows where it sticks."
                )
    trace, *others = traces.values()
    if view == "diagnosis":
        click.echo(f"{trace.diagnose()}\n")
    elif trace.run.across_processes and not others:
        with suppress(ValueError):  # no step ran to its end
            click.echo(f"{trace.diagnose().headline} --view diagnosis says what would help.")
    click.echo(f"Wrote {output}")


def _read(
    files: tuple[Path, ...], checkpoint: str | None, spans: dict[str, str] | None, replica: int
) -> dict[str, Trace]:
    """The traces in the files, by label. All the profiler files together make one."""
    traces, profiles = {}, []
    if checkpoint and not any(map(_is_schedule, files)):
        raise click.UsageError("--checkpoint applies only to a schedule CSV")
    for file in files:
        label = str(file) if [other.stem for other in files].count(file.stem) > 1 else file.stem
        if _is_schedule(file):
            traces[label] = pv.simulate(_schedule_in(file), None, checkpoint or "never")
        elif (contents := read_file(file)).runs is None:
            profiles.append(contents)
        else:
            traces[label] = trace_of([contents], spans, replica)
    return traces | ({"the profiled job": trace_of(profiles, spans, replica)} if profiles else {})


def _schedule_in(file: Path) -> pv.Schedule | DeadlockError:
    """Rows that deadlock can still be drawn, up to where they stick."""
    try:
        return pv.Schedule.from_csv(file)
    except DeadlockError as error:
        return error


def _usual_view(traces: list[Trace], output: Path, options: dict[str, Any]) -> str:
    suffix, run = output.suffix.lower(), traces[0].run
    if len(traces) > 1:
        return "compare"
    if suffix == ".dot" or options.keys() & {"detail", "stage", "microbatch"}:
        return "graph"
    if suffix == ".gif" or (suffix == ".html" and not run.stuck):
        return "explorer"
    # Hand-made code has a graph, but no tasks.
    return "graph" if run.graph.nodes and not run.stages else "timeline"


def _is_schedule(file: Path) -> bool:
    return Path(file.name.lower().removesuffix(".gz")).suffix in _SCHEDULE_SUFFIXES


def _pass(name: str, trace: Trace, number: int | None) -> Trace:
    passes = trace.passes
    if number is not None and not -len(passes) <= number < len(passes):
        raise ValueError(f"{name} has no pass {number}: it has {len(passes)}, counted from 0")
    return trace if number is None else passes[number]


def _save(view: str, traces: dict[str, Trace], output: Path, options: dict[str, Any]) -> None:
    from pipeviz.views.bundle import web_page
    from pipeviz.views.diagnosis import plot_diagnosis

    trace = next(iter(traces.values()))
    if view == "explorer":
        theme = options.pop("theme", "light")
        pv.explore(trace, **options).save(output, theme=theme)
        return
    if view == "compare":
        picture = pv.compare(*traces.values(), labels=list(traces), **options)
    elif view == "diagnosis":
        picture = plot_diagnosis(trace.diagnose(), **options)
    else:
        picture = getattr(pv, f"plot_{view}")(trace, **options)
    if output.suffix.lower() == ".html":
        write_atomically(output, web_page(picture.drawing.title, picture.svg()))
    else:
        picture.save(output)
