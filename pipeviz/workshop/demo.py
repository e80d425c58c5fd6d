"""`pipeviz demo`: train a small U-Net as a pipeline, and write down everything there is to see."""

import shutil
import sys
from pathlib import Path
from typing import Any

import click
import torch
from torch.nn.functional import mse_loss

import pipeviz as pv
from pipeviz.workshop.models import UNet, unet_batch

_STEPS = 8


def run_demo(directory: Path) -> None:
    """Train for a few steps, write the last one's trace and pictures, and say where they are."""
    directory = directory.expanduser().resolve()
    directory.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    example, _ = unet_batch(rows=32, size=32)
    pipe = pv.pipeline(UNet(depth=3), example, stages=3, devices="cpu", chunks=4)
    trace = _train(pipe)
    click.echo(f"\n{trace.summary()!r}\n\nIn {directory}:")

    files: dict[str, tuple[str, Any]] = {
        "explorer.html": ("the last step, to play and to click on", pv.explore(trace)),
        "trace.json": ("its record, for pv.load and `pipeviz render`", trace),
        "model.svg": ("how the U-Net was cut into stages", pv.plot_model(pipe)),
        "timeline.svg": ("who ran at which clock", pv.plot_timeline(trace)),
        "timeline.png": ("the same, for a slide", pv.plot_timeline(trace)),
        "measured.svg": ("the same tasks in real time", pv.plot_timeline(trace, "measured")),
        "graph.svg": ("the autograd graph, a box per task", pv.plot_graph(trace, "tasks")),
        "plumbing.svg": ("every fork, join, copy and portal", pv.plot_graph(trace, "plumbing")),
        "memory.svg": ("the bytes that each stage held", pv.plot_memory(trace)),
        "portals.svg": ("how the skips crossed the stages", pv.plot_portals(trace)),
    }
    for name, (meaning, view) in files.items():
        view.save(directory / name)
        click.echo(f"  {name:<14} {meaning}")
    try:
        pv.plot_graph(trace, "ops", stage=0, microbatch=0).save(directory / "operators.svg")
        click.echo(f"  {'operators.svg':<14} every operator of one task")
    except ValueError as error:  # the one picture that needs Graphviz
        click.echo(f"Left out operators.svg: {error}")
    click.echo(f"\nOpen this in a browser: {(directory / 'explorer.html').as_uri()}")
    # The README runs pipeviz out of a virtual environment that it does not activate.
    command = "pipeviz" if shutil.which("pipeviz") else f'"{sys.executable}" -m pipeviz'
    click.echo(f"For the lessons, run: {command} workshop")


def _train(pipe: pv.GPipe) -> pv.Trace:
    """The last step's trace."""
    optimizer = torch.optim.Adam(pipe.parameters(), lr=0.02)
    click.echo("Training a U-Net to remove noise, on 3 stages with 4 micro-batches.")
    for step in range(1, _STEPS + 1):
        noisy, clean = unet_batch(rows=32, size=32, seed=step)
        optimizer.zero_grad()
        with pv.record() as trace:
            loss = mse_loss(pipe(noisy), clean)
            loss.backward()
        optimizer.step()
        click.echo(f"  step {step}  loss {loss.item():.4f}")
    return trace
