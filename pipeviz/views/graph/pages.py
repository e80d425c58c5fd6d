"""Puts each detail of the graph on a page, with its row names, its legend and its notes."""

from dataclasses import replace

from pipeviz.trace.run import Run
from pipeviz.trace.saved_memory import saved_bytes
from pipeviz.trace.wording import counted, format_bytes
from pipeviz.views.captions import add_remarks, numbered, page_for
from pipeviz.views.drawing.geometry import moved
from pipeviz.views.drawing.lettering import name_range, shortened_name, text_width
from pipeviz.views.drawing.page import MARGIN, Page, notice
from pipeviz.views.drawing.shapes import Box, Drawing, Shape, Text
from pipeviz.views.graph.grid import Block, Grid, links_by_cell, links_in
from pipeviz.views.graph.modules import modules_block
from pipeviz.views.graph.ops import ops_block
from pipeviz.views.graph.plumbing import handmade_block, plumbing_block
from pipeviz.views.graph.style import edge_keys
from pipeviz.views.graph.subgraph import Subgraph, cell_of
from pipeviz.views.graph.task_graphs import TaskGraph, task_graphs
from pipeviz.views.graph.tasks import task_block, task_keys, task_links, task_size
from pipeviz.views.looks import look_keys
from pipeviz.views.marks import mark_keys

_MAX_TASKS = {"tasks": 2048, "plumbing": 512}
_NARROWEST, _NAMES = 560, 100
_DIRECTION_NOTE = "Arrows follow the forward pass; gradients flow against them."
_STEP_NOTE = (
    "Each task is a separate graph: step hands its output to the next stage as a new leaf, "
    "and brings that leaf’s gradient back. The schedule keeps the order, not fork and join."
)
_GUESSED_NOTE = "Modules are inferred from their weights; pv.record(model=…) sees them all."
_CUT_NOTE = (
    "The engine cut the graph between the stages. A handoff is drawn where a task’s new leaf has "
    "the shape of the previous stage’s output."
)
_NO_JOINS_NOTE = "Stage 0 has no joins: it takes only integers, and these cannot carry a gradient."


def graph_page(
    run: Run,
    detail: str,
    subgraph: Subgraph,
    module: str | None = None,
    heading: bool = True,
    narrow: bool = False,
) -> Drawing:
    """The subgraph in one detail; without tasks, "tasks" is the same as "plumbing"."""
    tasks = task_graphs(run, subgraph)
    if tasks and detail in _MAX_TASKS:
        return _grid_page(run, detail, subgraph, tasks, heading, narrow)
    if not subgraph.nodes:
        return notice("No autograd graph", _why_no_nodes(run))
    if detail == "ops":
        block = ops_block(run.graph, subgraph)
    elif detail == "modules":
        block = modules_block(run, subgraph, module)
        parts = filter(None, [subgraph.caption, module and f"inside {module}"])
        subgraph = replace(subgraph, caption=", ".join(parts) or _totals(run))
    else:
        block = handmade_block(run.graph, subgraph.nodes, subgraph.edges)
    return _block_page(run, subgraph, block, heading, detail)


def _totals(run: Run) -> str:
    size = saved_bytes(run.graph, range(len(run.graph.nodes)))
    return counted(len(run.graph.nodes), "node") + f" · {format_bytes(size)} saved" * bool(size)


def _why_no_nodes(run: Run) -> str:
    if run.failure:
        return "The call failed before this part of the graph was recorded."
    if run.events:
        return "Autograd made no node here: nothing needed a gradient, or it ran under no_grad."
    return "Nothing was recorded. Call a pipeline, fork, join or a portal inside pv.record()."


def _page(run: Run, subgraph: Subgraph, width: float, heading: bool) -> Page:
    return page_for(run, max(width, _NARROWEST), "Autograd graph", subgraph.caption, heading)


def _block_page(run: Run, subgraph: Subgraph, block: Block, heading: bool, detail: str) -> Drawing:
    page = _page(run, subgraph, block.right - block.left + 2 * MARGIN, heading)
    centre = (page.width - block.right - block.left) / 2
    page.shapes += moved(block.shapes, centre, page.y + 6 - block.top)
    page.y += block.bottom - block.top + 22
    keys = edge_keys(run.graph, subgraph.edges) + look_keys(block.looks - {"op"})
    has_failed = any(isinstance(each, Box) and each.fill == "failure" for each in block.shapes)
    page.legend(keys + mark_keys(["failure"] * has_failed))
    page.note(_DIRECTION_NOTE)
    if detail == "modules" and run.graph.calls and run.graph.calls_are_guessed:
        page.note(_GUESSED_NOTE)
    add_remarks(page, run)
    return page.drawing()


def _grid_page(
    run: Run, detail: str, subgraph: Subgraph, tasks: list[TaskGraph], heading: bool, narrow: bool
) -> Drawing:
    if len(tasks) > _MAX_TASKS[detail]:
        raise ValueError(
            f"{len(tasks):,} tasks are too many to read in detail={detail!r} (the limit is "
            f"{_MAX_TASKS[detail]:,}); choose a part, such as stage=range(4), microbatch=range(8), "
            "or save the whole as .dot"
        )
    every_link = links_in(subgraph, {task.cell for task in tasks})
    links = [link for link in every_link if link.sideways or link.downwards]
    off_grid = len(every_link) - len(links)
    if detail == "tasks":
        links = task_links(links)
        at = links_by_cell(links)
        size = task_size(tasks, narrow)
        blocks = {task.cell: task_block(task, at[task.cell], size) for task in tasks}
        grid = Grid(blocks, links, size.gutter, size.channel)
        edges, keys = [link.edge for link in links], task_keys(tasks, links)
        frames = []
    else:
        at = links_by_cell(links)
        blocks = {task.cell: plumbing_block(run.graph, task, at[task.cell]) for task in tasks}
        widest = max(block.right - block.left for block in blocks.values())
        grid = Grid(blocks, links, gutter=44, channel=max(48, 0.45 * widest))
        edges, keys = subgraph.edges, []
        frames = [Box(*grid.frame(cell), "panel", radius=8) for cell in blocks]

    page = _page(run, subgraph, _NAMES + grid.right + MARGIN + 10, heading)
    # Under `step`, the schedule says when a task runs, so its column does not.
    clocks = _clock_names(grid) if not (run.has_handoffs or run.is_marked) else []
    top = page.y + (30 if clocks else 14)
    page.shapes += moved(frames + grid.shapes(run.graph) + clocks, _NAMES, top)
    page.shapes += moved(_stage_names(run, grid), MARGIN, top)
    page.y = top + grid.bottom + 22
    page.legend(
        look_keys({look for block in blocks.values() for look in block.looks}, run.is_marked)
        + keys
        + edge_keys(run.graph, edges)
        + mark_keys(badge for task in tasks for badge in task.badges)
        + mark_keys("failure" for task in tasks if task.failed)
    )
    page.note(_DIRECTION_NOTE if subgraph.nodes else _why_no_nodes(run))
    if run.has_handoffs:
        page.note(_STEP_NOTE)
    elif run.is_marked and any(edge.kind == "handoff" for edge in subgraph.edges):
        page.note(_CUT_NOTE)
    elif _lacks_first_joins(run, subgraph):
        page.note(_NO_JOINS_NOTE)
    hidden = sum(
        node.kind not in ("op", "leaf") and not cell_of(node) for node in subgraph.nodes.values()
    )
    for number, what in ((hidden, "plumbing node"), (off_grid, "edge")):
        if number:
            page.note(f'Off the grid, and shown only by detail="ops": {counted(number, what)}.')
    add_remarks(page, run)
    return page.drawing()


def _lacks_first_joins(run: Run, subgraph: Subgraph) -> bool:
    """Whether integer inputs leave stage 0 without the phony edges that later stages have."""
    joined = {node.stage for node in subgraph.nodes.values() if node.label == "order"}
    if not joined or 0 in joined or 0 not in subgraph.stages:
        return False
    first = next((event for event in run.events if event.kind == "forward"), None)
    dtypes = first.details.get("input_dtypes") if first else None
    return bool(dtypes and all("int" in dtype or dtype == "bool" for dtype in dtypes))


def _clock_names(grid: Grid) -> list[Shape]:
    return [
        Text(x, -22, f"clock {clock}", "muted", 11, "middle") for clock, x in grid.columns.items()
    ]


def _stage_names(run: Run, grid: Grid) -> list[Shape]:
    shapes: list[Shape] = []
    for number, y in grid.rows.items():
        stage = run.stages[number] if number < len(run.stages) else None
        below: list[str] = []
        if stage and (run.ranks < len(run.stages) or len(stage.ranks) > 1):
            below = [numbered("rank", sorted(stage.ranks))]
        elif stage and stage.layers:
            below = _layer_lines(stage.layers[0].name, stage.layers[-1].name)
        top = y - 6 * len(below)
        shapes.append(Text(0, top, f"stage {number}", bold=True))
        shapes += [Text(0, top + 14 + 12 * at, line, "muted", 10) for at, line in enumerate(below)]
    return shapes


def _layer_lines(first: str, last: str) -> list[str]:
    """A stage's first and last layer, on one line if they fit, or else on two."""
    room, names = _NAMES - MARGIN - 12, name_range(first, last)
    for line in (f"{'layer' if first == last else 'layers'} {names}", names):
        if text_width(line, 10) <= room:
            return [line]
    if first == last:
        return [shortened_name(first, room, 10)]
    after = shortened_name(last, room - text_width("to ", 10), 10)
    return [shortened_name(first, room, 10), f"to {after}"]
