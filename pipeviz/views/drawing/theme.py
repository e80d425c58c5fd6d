"""The one palette of files and widgets. Shapes name a role, and a theme gives it a colour.

Blue and orange belong to portals alone. A letter, an outline or a pattern always repeats what a
colour says, for grey print and for colour-blind readers.
"""

from collections.abc import Mapping
from typing import Literal

from pipeviz.schedules.kinds import KINDS, Kind

Theme = Mapping[str, str]
Pattern = Literal["stripes", "squares", "dots", "bars"]

# These three share their letter widths, so a label measured once fits on every system.
FONTS = ("Arial", "Helvetica", "Liberation Sans")
FADED = 0.25  # the opacity of what has not happened yet

_LIGHT_AND_DARK = {
    "background": ("#ffffff", "#14171c"),
    "panel": ("#f3f5f8", "#1e232b"),
    "grid": ("#e3e7ed", "#2c333e"),
    "ink": ("#1c2330", "#e8ebf0"),
    "muted": ("#5f6979", "#9da7b6"),
    "data": ("#464f5e", "#b9c1cd"),
    "phony": ("#c2337f", "#f27ab8"),
    "failure": ("#cf222e", "#ff6b6b"),
    "critical": ("#e0a800", "#ffd84d"),
    "blue": ("#1f74e0", "#58a6ff"),
    "orange": ("#ec7f13", "#ffa447"),
    "on_orange": ("#2b1500", "#2b1500"),
    "held": ("#cfe3fb", "#1b3c66"),
    "forward": ("#12906b", "#35bd92"),
    "on_forward": ("#ffffff", "#06231a"),
    "operator": ("#dcf2ea", "#16352d"),
    "recompute": ("#dcf2ea", "#16352d"),
    "on_recompute": ("#123328", "#dcf2ea"),
    "recompute_pattern": ("#8fd0b9", "#27705a"),
    "backward": ("#6f4fc2", "#7f62d8"),
    "on_backward": ("#ffffff", "#ffffff"),
    "backward_input": ("#4f349b", "#6045b8"),
    "on_backward_input": ("#ffffff", "#ffffff"),
    "backward_weight": ("#cbbcf2", "#d5c9f7"),
    "on_backward_weight": ("#2a1a59", "#2a1a59"),
    "update": ("#2b3342", "#e8ebf0"),
    "on_update": ("#ffffff", "#14171c"),
    "stale": ("#ffe58f", "#5c4a12"),
    "memory": ("#c5ccd7", "#444d5c"),
    "parameters": ("#c5ccd7", "#444d5c"),
    "activations": ("#74c7ac", "#27886a"),
    "checkpoint_inputs": ("#dcf2ea", "#16352d"),
    "checkpoint_inputs_pattern": ("#4fb596", "#2a9c78"),
    "skips": ("#bcd8fa", "#1b3c66"),
    "skips_pattern": ("#1f74e0", "#58a6ff"),
    "in_transit": ("#f6d5e6", "#4d2239"),
    "in_transit_pattern": ("#c2337f", "#f27ab8"),
}

THEMES: dict[str, Theme] = {
    "light": {role: light for role, (light, _) in _LIGHT_AND_DARK.items()},
    "dark": {role: dark for role, (_, dark) in _LIGHT_AND_DARK.items()},
}

# For a page that switches themes by itself: it defines these variables from `THEMES`.
CSS_VARIABLES: Theme = {role: f"var(--pv-{role})" for role in _LIGHT_AND_DARK}

# A fill with one of these roles is overlaid with a pattern, in the colour "<role>_pattern".
PATTERNS: dict[str, Pattern] = {
    "recompute": "stripes",
    "checkpoint_inputs": "squares",
    "skips": "dots",
    "in_transit": "bars",
}
# Each pattern as an SVG path on a square tile, and the weight of its lines.
TILE = 8
TILES = {
    "stripes": ("M-2 2l4-4M0 8l8-8M6 10l4-4", 1.6),
    "squares": ("M4 0v8M0 4h8", 1),
    "dots": ("M2 2h.01M6 6h.01", 2),
    "bars": ("M2 0v8M6 0v8", 0.8),
}

# A task's fill; its label has the colour "on_<role>".
TASK_ROLES: dict[Kind, str] = {kind: rule.name for kind, rule in KINDS.items()}


def theme_named(name: str) -> Theme:
    """The colours of the "light" or the "dark" theme."""
    if name not in THEMES:
        raise ValueError(f"theme must be 'light' or 'dark', not {name!r}")
    return THEMES[name]
