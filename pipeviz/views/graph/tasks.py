"""The `tasks` detail: one box per task, with its fork, join and portals as ports on its edge."""

from collections.abc import Sequence
from typing import NamedTuple

from pipeviz.trace.graph import Node
from pipeviz.views.drawing.geometry import diamond, disc, tagged
from pipeviz.views.drawing.lettering import text_width
from pipeviz.views.drawing.page import Key
from pipeviz.views.drawing.shapes import Box, Ref, Role, Shape, Text
from pipeviz.views.graph.grid import Block, Link
from pipeviz.views.graph.task_graphs import TaskGraph
from pipeviz.views.looks import LOOKS
from pipeviz.views.marks import MARK, PORTALS, mark, mark_keys, meaning

_PORT = 14  # between two portals on an edge of the box


class Size(NamedTuple):
    """The measures of a box, of its text and its diamonds, and of the room between boxes."""

    width: float
    height: float
    text: float
    diamond: float
    gutter: float
    channel: float


_LARGE = Size(width=76, height=42, text=13, diamond=6.5, gutter=52, channel=56)
_MEDIUM = Size(width=52, height=34, text=12, diamond=5.5, gutter=34, channel=44)
_SMALL = Size(width=34, height=26, text=10, diamond=3.5, gutter=20, channel=32)


def task_size(tasks: Sequence[TaskGraph], narrow: bool) -> Size:
    """One size for all boxes: smaller when there are many, and wide enough for every port."""
    columns = len({sum(task.cell) for task in tasks})
    size = _LARGE if columns <= (4 if narrow else 8) else _MEDIUM if columns <= 16 else _SMALL
    needs = [size.width]
    for task in tasks:
        needs += [
            text_width(f"F{task.cell[1]}", size.text, bold=True) + 2 * size.diamond + 4,
            _PORT * len(_portals(task, "portal_blue")) + 18,
            _PORT * len(_portals(task, "portal_orange")) + 12 + MARK * max(len(task.badges), 0.5),
        ]
    two_lines = size is _MEDIUM and any(task.clock is not None for task in tasks)
    return size._replace(width=max(needs), height=_LARGE.height if two_lines else size.height)


def task_links(links: list[Link]) -> list[Link]:
    """One link for all that two tasks exchange: each skip's hidden path, and one for the rest."""
    hidden = {link.edge.source for link in links if link.edge.kind == "portal"}
    kept = {}
    for link in links:
        if link.skip and link.edge.kind != "portal" and link.edge.source in hidden:
            continue
        which = link.edge.source if link.skip else None
        kept[link.source, link.target, link.edge.kind, which] = link
    return list(kept.values())


def task_block(task: TaskGraph, links: list[Link], size: Size) -> Block:
    """A task's box, with its ports."""
    right, bottom = size.width / 2, size.height / 2
    block = Block(_body(task, size), -right, right, -bottom, bottom, {task.look})

    def add(shapes: list[Shape], index: int, tip: str, role: Role = "") -> None:
        block.shapes += tagged(shapes, Ref(task.name, nodes=(index,), role=role), tip)

    ports = {}
    for kind, y in (("portal_orange", -bottom), ("portal_blue", bottom)):
        for place, (index, node) in enumerate(_portals(task, kind, links)):
            ports[index] = x, _ = -right + 10 + _PORT * place, y
            add(
                mark(kind, x, y, radius=min(5.5, size.diamond + 0.5)),
                index,
                f"{meaning(kind)} of skip “{node.label}”" if node.label else meaning(kind),
                "outlet" if kind == "portal_blue" else "inlet",
            )
    for index, node in task.nodes.items():
        if node.label == "order" and node.kind in ("fork", "join"):
            x, look = right if node.kind == "fork" else -right, LOOKS[node.kind]
            add([diamond(x, 0, size.diamond, look.fill, look.stroke)], index, node.kind)

    entry = max(0, -right + 8 + _PORT * len(_portals(task, "portal_orange")))
    outlet = max(right / 4, -right + 8 + _PORT * len(_portals(task, "portal_blue")))
    for link in links:
        leaves = link.source == task.cell
        if link.sideways:
            point = (right + size.diamond) * (1 if leaves else -1), 0.0
        elif leaves:
            point = ports.get(link.edge.source, (outlet, bottom))
        elif link.edge.kind == "handoff" and not link.skip:
            add([_leaf_port(entry, -bottom)], link.edge.target, "a new leaf: the graph is cut here")
            point = entry, -bottom - 4
        else:
            point = ports.get(link.edge.target, (entry, -bottom))
        block.waypoints[link] = [point]

    for place, name in enumerate(task.badges):
        badge = mark(name, right - 2 - MARK * place, -bottom)
        block.shapes += tagged(badge, Ref(task.name), meaning(name))
    if task.failed:
        block.shapes += tagged(mark("failure", right, bottom), Ref(task.name))
    return block


def _body(task: TaskGraph, size: Size) -> list[Shape]:
    look = LOOKS[task.look]
    box, colour = look.box(0, 0, size.width, size.height), look.text
    clock = f"clock {task.clock}"
    fits = task.clock is not None and size.height > 30 and text_width(clock, 10) < size.width - 4
    name = Text(0, -5 if fits else 0, f"F{task.cell[1]}", colour, size.text, "middle", bold=True)
    below = [Text(0, 8, clock, colour, 10, "middle")] if fits else []
    return [
        *tagged([box], Ref(task.name, nodes=tuple(task.nodes), body=True, role="box"), task.tip),
        *tagged([name], Ref(task.name, role="name"), task.tip),
        *tagged(below, Ref(task.name, role="clock"), task.tip),
    ]


def _leaf_port(x: float, y: float) -> Box:
    return disc(x, y, 4, "background", "data", weight=1.3)


def _portals(task: TaskGraph, kind: str, links: Sequence[Link] = ()) -> list[tuple[int, Node]]:
    """A task's blue or orange portals, in the order of their links."""
    order = {end: place for place, link in enumerate(links) for end in link.edge[:2]}
    found = [(index, node) for index, node in task.nodes.items() if node.kind == kind]
    return sorted(found, key=lambda portal: order.get(portal[0], -1))


def task_keys(tasks: Sequence[TaskGraph], links: Sequence[Link]) -> list[Key]:
    """The legend's entries for the ports."""
    keys = []
    kinds = {node.kind for task in tasks for node in task.nodes.values() if node.label == "order"}
    for kind in ("fork", "join"):
        if kind in kinds:
            keys.append(Key([diamond(0, 0, 6, LOOKS[kind].fill, LOOKS[kind].stroke)], kind))
    if not any(link.edge.kind == "portal" for link in links):  # else that line explains its ends
        ends = (node.kind for task in tasks for node in task.nodes.values())
        keys += mark_keys(end for end in ends if end in PORTALS)
    if any(link.edge.kind == "handoff" for link in links):
        keys.append(Key([_leaf_port(0, 0)], "new leaf: the graph is cut"))
    return keys
