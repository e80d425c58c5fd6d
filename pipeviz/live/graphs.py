"""`plot_graph` for traces and tensors: the views draw only traces, and the engine reads tensors."""

from collections.abc import Iterable
from typing import Any

from pipeviz.trace.trace import Trace
from pipeviz.views.drawing.picture import Picture
from pipeviz.views.graph import GraphPicture
from pipeviz.views.graph.subgraph import subgraph_of
from pipeviz.views.labelling import Labelling


def plot_graph(
    trace: Any,
    detail: str | None = None,
    *,
    stage: int | Iterable[int] | None = None,
    microbatch: int | Iterable[int] | None = None,
    params: Any = None,
    module: str | None = None,
    theme: str = "light",
    title: str | None = None,
    number_from: int = 0,
) -> Picture:
    """Draw the autograd graph of a trace, or of a tensor or a tuple, list or dict of tensors.

    `detail` is "tasks" (the default for a pipeline), "plumbing" (for recorded hand-made code),
    "modules" (for anything else) or "ops", with every node. `stage` and `microbatch` each choose
    one number or several. `params`, a module or a dict of named tensors, names a tensor's leaves
    and modules, and `module` opens one of those. The picture also saves as ".dot", unfolded.
    """
    if not isinstance(trace, Trace):
        from pipeviz.engine.recording.unrecorded import run_behind  # a trace needs no torch

        trace = Trace([run_behind(trace, params)])
    elif params is not None:
        raise TypeError(
            "params= names the leaves behind a tensor, but a trace has its names already: "
            "record it with pv.record(model=net)"
        )
    labelling = Labelling(title, number_from, [trace])
    subgraph = subgraph_of(trace.run, stage, microbatch)
    return GraphPicture(trace.run, detail, subgraph, module, theme, labelling)
