"""``python -m benchmarks [GROUP...]`` prints the figures as Markdown. Use an idle machine."""

import importlib
import os
import platform

import click
import torch

GROUPS = (
    *("engine", "shares", "cutting", "schedules", "search"),
    *("pictures", "memory", "frames", "jobs"),
)


@click.command()
@click.argument("groups", nargs=-1, type=click.Choice(GROUPS))
def main(groups: tuple[str, ...]) -> None:
    """Measure the chosen groups, or all."""
    system = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"
    click.echo(f"{system}, Python {platform.python_version()}, torch {torch.__version__}")
    for group in groups or GROUPS:
        try:
            module = importlib.import_module(f"benchmarks.{group}")
        except ModuleNotFoundError as error:
            advice = "pip install -e '.[benchmarks]'"
            raise click.ClickException(f"{error.name} is missing: {advice}") from None
        click.echo(f"\n{group}\n\n| Work | Against | Result | Goal | | Note |\n{'|---' * 6}|")
        for figure in module.measure():
            click.echo(figure)


main()
