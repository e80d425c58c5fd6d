"""How each kind of node and each kind of edge looks, wherever one is drawn."""

from collections.abc import Container
from math import dist
from typing import NamedTuple

from pipeviz.views.drawing.geometry import ARROW, arrowhead, between, halves
from pipeviz.views.drawing.page import Key
from pipeviz.views.drawing.shapes import Box, Dash, Path, Point, Shape


class Look(NamedTuple):
    """The colours and the outline of a node's box."""

    fill: str
    stroke: str
    text: str
    radius: float = 4
    weight: float = 1
    dash: Dash = "solid"

    def box(self, x: float, y: float, width: float, height: float) -> Box:
        """A box in this look, around (x, y)."""
        outline = self.stroke, self.radius, self.weight, self.dash
        return Box(x - width / 2, y - height / 2, width, height, self.fill, *outline)


LOOKS = {
    "op": Look("forward", "forward", "on_forward"),
    "module": Look("forward", "forward", "on_forward"),
    "checkpointed": Look("recompute", "forward", "on_recompute"),
    "operator": Look("operator", "forward", "on_recompute"),
    "dropped": Look("background", "forward", "ink", weight=1.3, dash="dashed"),
    "absent": Look("background", "muted", "ink", dash="dashed"),
    "leaf": Look("background", "muted", "ink", radius=10),
    "fork": Look("phony", "phony", "background"),
    "join": Look("background", "phony", "phony", weight=1.4),
    "copy": Look("background", "memory", "ink"),
    "wait": Look("background", "memory", "ink"),
    "checkpoint": Look("background", "forward", "ink", weight=1.4),
    "recompute": Look("recompute", "forward", "on_recompute"),
    "portal_blue": Look("background", "blue", "ink", radius=10, weight=2.2),
    "portal_copy": Look("background", "blue", "ink", radius=10),
    "portal_orange": Look("background", "orange", "ink", radius=10, weight=2.2),
}

_LOOK_LABELS = {
    "op": "keeps its activations",
    "module": "module, folded",
    "checkpointed": "checkpointed",
    "operator": "operator",
    "dropped": "saved tensors dropped, to be recomputed",
    "absent": "ran, but left no node in the graph",
    "leaf": "leaf: a gradient ends here",
}


def look_keys(looks: Container[str], is_marked: bool = False) -> list[Key]:
    """The legend's entries for those of these looks that their own label does not explain."""
    # What another engine keeps is not known.
    labels = _LOOK_LABELS | ({"op": "no recompute seen"} if is_marked else {})
    return [
        Key([LOOKS[look].box(0, 0, 18, 12)], label)
        for look, label in labels.items()
        if look in looks
    ]


# Colour, weight, dash, and what the legend calls it.
LINES: dict[str, tuple[str, float, Dash, str]] = {
    "data": ("data", 1.3, "solid", "data"),
    "phony": ("phony", 1.3, "dashed", "phony edge: only order"),
    "portal": ("orange", 2.2, "dotted", "skip, hidden from autograd"),
    "handoff": ("memory", 4, "solid", "handed over outside autograd"),
    "gradient": ("backward", 1.8, "solid", "its gradient"),
}


def line(kind: str, curve: tuple[Point, ...], goes_on: bool = False) -> list[Shape]:
    """A line along a curve. Unless it `goes_on`, it ends in an arrowhead, or turns orange."""
    stroke, weight, dash, _ = LINES[kind]
    if goes_on:
        colour = "blue" if kind == "portal" else stroke
        return [Path(curve, colour, curved=True, weight=weight, dash=dash)]
    if kind == "portal":
        return [
            Path(half, colour, curved=True, weight=weight, dash=dash)
            for half, colour in zip(halves(curve), ("blue", "orange"), strict=True)
        ]
    tip = curve[-1]
    behind = next((point for point in reversed(curve) if dist(point, tip) > 0.5), curve[0])
    head = arrowhead(behind, tip, "data" if kind == "handoff" else stroke)
    # The line stops inside the arrowhead, or its round end would blunt the tip.
    share = min(1, (ARROW - 1) / (dist(behind, tip) or 1))
    end = between(tip, behind, share)
    body = tuple(end if dist(point, tip) <= 0.5 else point for point in curve)
    return [Path(body, stroke, curved=True, weight=weight, dash=dash), head]


def line_key(kind: str, label: str = "") -> Key:
    """The legend's entry for a kind of line."""
    return Key(line(kind, ((-10, 0), (-4, 0), (4, 0), (10, 0))), label or LINES[kind][3])
