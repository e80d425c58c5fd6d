"""Asks Graphviz where boxes and edges go, in another process and with a time limit.

Graphviz cannot be interrupted, holds the interpreter's lock, and may report trouble on stderr
alone. So it never runs in this process, and its answer is checked.
"""

import json
import shutil
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

_TIME_LIMIT = 30  # seconds


def run_graphviz(source: str) -> dict[str, Any]:
    """Lay out a DOT graph, and return Graphviz's JSON."""
    complaints = []
    for command in _commands():
        try:
            done = subprocess.run(
                command,
                input=source.encode(),
                capture_output=True,
                timeout=_TIME_LIMIT,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise ValueError(
                f"Graphviz did not lay out this graph within {_TIME_LIMIT} s; choose a part with "
                'stage= and microbatch=, use detail="plumbing", or save it as .dot'
            ) from None
        with suppress(ValueError):  # it is not JSON
            layout = json.loads(done.stdout)
            if done.returncode == 0 and isinstance(layout, dict) and "bb" in layout:
                return layout
        complaints += done.stderr.decode(errors="replace").strip().splitlines()[-1:]
    raise ValueError(
        'detail="ops" needs Graphviz, which '
        + (f"failed here ({'; '.join(complaints)})" if complaints else "was not found")
        + ". Run `pip install pygraphviz`, or install Graphviz so that `dot` is on PATH. "
        'detail="tasks", detail="plumbing" and saving as .dot work without it.'
    )


def _commands() -> list[list[str]]:
    commands = []
    if find_spec("pygraphviz"):
        # This file is the script; -P keeps its neighbours from shadowing other modules.
        commands.append([sys.executable, "-P", str(Path(__file__))])
    if dot := shutil.which("dot"):
        commands.append([dot, "-Tjson0"])
    return commands


if __name__ == "__main__":
    import pygraphviz

    graph = pygraphviz.AGraph(string=sys.stdin.read())
    sys.stdout.buffer.write(graph.draw(format="json0", prog="dot"))
