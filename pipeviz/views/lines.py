"""How each kind of line looks: data is solid, a phony edge dashed, a portal's path dotted."""

from math import dist

from pipeviz.views.drawing.geometry import ARROW, arrowhead, halves
from pipeviz.views.drawing.page import Key
from pipeviz.views.drawing.shapes import Dash, Path, Point, Shape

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
    end = tip[0] + (behind[0] - tip[0]) * share, tip[1] + (behind[1] - tip[1]) * share
    body = tuple(end if dist(point, tip) <= 0.5 else point for point in curve)
    return [Path(body, stroke, curved=True, weight=weight, dash=dash), head]


def line_key(kind: str, label: str = "") -> Key:
    """The legend's entry for a kind of line."""
    return Key(line(kind, ((-10, 0), (-4, 0), (4, 0), (10, 0))), label or LINES[kind][3])
