"""The autograd graph as a picture, in four details: tasks, plumbing, modules and operators."""

from collections.abc import Callable, Container
from functools import cached_property
from typing import Any

from pipeviz.trace.run import Run
from pipeviz.trace.trace import Trace
from pipeviz.trace.wording import run_title
from pipeviz.views.drawing.picture import Picture
from pipeviz.views.drawing.shapes import Drawing
from pipeviz.views.drawing.theme import theme_named
from pipeviz.views.graph.dot import to_dot
from pipeviz.views.graph.pages import graph_page
from pipeviz.views.graph.subgraph import Choice, Subgraph, subgraph_of
from pipeviz.views.labelling import Labelling

DETAILS = ("tasks", "plumbing", "modules", "ops")

_NO_GRAPH = {
    "simulated": "a simulation runs no tensors",
    "distributed": "each process of a distributed job keeps its own",
    "profiler": "profiler files hold only times",
}


def graph_drawing(
    trace: Trace,
    detail: str | None = None,
    microbatch: Choice = None,
    heading: bool = True,
    narrow: bool = False,
) -> Drawing:
    """The graph's shapes. `narrow` keeps the boxes of "tasks" small, for part of a column."""
    run, subgraph = trace.run, subgraph_of(trace.run, None, microbatch)
    return graph_page(run, _detail(run, detail), subgraph, heading=heading, narrow=narrow)


def _detail(run: Run, detail: str | None) -> str:
    if detail is not None and detail not in DETAILS:
        raise ValueError(f"detail must be 'modules', 'tasks', 'plumbing' or 'ops', not {detail!r}")
    if run.source in _NO_GRAPH and not run.graph.nodes:
        raise ValueError(
            f"this trace has no autograd graph, because {_NO_GRAPH[run.source]}; to see one, "
            "record pipe(x) or pipe.step(...) with pv.record()"
        )
    return detail or (
        "tasks" if run.stages else "plumbing" if run.source == "handmade" else "modules"
    )


class GraphPicture(Picture):
    """Lays the graph out only when it is looked at, so that a ".dot" file never waits for that."""

    def __init__(
        self,
        run: Run,
        detail: str | None,
        subgraph: Subgraph,
        module: str | None,
        theme: str,
        labelling: Labelling,
    ) -> None:
        if module is not None and detail not in (None, "modules"):
            raise ValueError(f"module= opens a module of detail='modules', so leave out {detail!r}")
        self._detail = _detail(run, detail if module is None else "modules")
        self._run, self._subgraph, self._module = run, subgraph, module
        self._theme, self._labelling = theme_named(theme), labelling

    @cached_property
    def drawing(self) -> Drawing:
        page = graph_page(self._run, self._detail, self._subgraph, self._module)
        return self._labelling.drawing(page)

    def _formats(self) -> dict[str, Callable[[], bytes]]:
        return super()._formats() | {".dot": lambda: to_dot(self._subgraph, self._theme).encode()}

    def _repr_mimebundle_(
        self, include: Container[str] | None = None, exclude: Container[str] | None = None
    ) -> dict[str, Any]:
        try:
            return super()._repr_mimebundle_(include, exclude)
        except ValueError as error:
            # The message says what to do; a traceback through the notebook's display would not.
            return {"text/plain": f"Cannot draw this graph: {error}"}

    def __repr__(self) -> str:
        return f"<Picture: autograd graph ({self._detail}) · {run_title(self._run)}>"
