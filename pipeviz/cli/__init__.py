"""The ``pipeviz`` command. Each subcommand imports what it needs, so `render` never loads torch."""

from typing import Any

import click

import pipeviz as pv
from pipeviz.cli import course, render
from pipeviz.console import print_any_character


class _Commands(click.Group):
    """Reports a bad file or value as one line, without a traceback."""

    def main(self, *args: Any, **options: Any) -> Any:
        print_any_character()
        return super().main(*args, **options)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly on it
        except OSError as error:
            named = error.filename and error.strerror
            message = f"{error.filename}: {error.strerror}" if named else str(error)
            raise click.ClickException(message) from None
        except ValueError as error:
            raise click.ClickException(str(error)) from None
        except ModuleNotFoundError as error:
            if error.name != "torch":
                raise
            from pipeviz.workshop.machine import NO_TORCH

            raise click.ClickException(NO_TORCH) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(pv.__version__, prog_name="pipeviz")
def main() -> None:
    """Run a real PyTorch pipeline, record what it did, and look at it."""


@main.command()
def check() -> None:
    """Try pipeviz on this machine, and print a report.

    It runs a small pipeline against the plain model on each kind of device, times it, starts two
    processes and draws. Paste the report into a bug report. The exit code is 1 after a fault.
    """
    from pipeviz.workshop import machine

    click.echo("\n".join(machine.versions()) + "\n")
    faults = []
    for finding in machine.findings():
        click.echo(str(finding))
        if finding.status == "FAULT":
            faults.append(finding.name)
    click.echo(f"\nFaults: {', '.join(faults) or 'none'}.")
    if faults:
        raise SystemExit(1)


for command in (course.demo, course.workshop, course.grade, course.site, render.render):
    main.add_command(command)
