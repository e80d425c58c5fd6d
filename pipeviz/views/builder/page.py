"""The builder as HTML that needs no Python: a saved puzzle, or a notebook's saved output."""

from hashlib import sha256
from typing import Any

import msgspec

from pipeviz.puzzles import Puzzle
from pipeviz.puzzles.files import puzzle_tag
from pipeviz.views.builder.game import Game
from pipeviz.views.builder.picture import board_drawing
from pipeviz.views.builder.rules import rules_of
from pipeviz.views.bundle import standalone
from pipeviz.views.drawing.svg import static_image

DOWNLOAD = "“download CSV” saves your schedule."


def place(
    key: str | None, closing: str, file: str = "schedule", in_url: bool = False
) -> dict[str, Any]:
    """Where a page keeps its game, what it says at the end, and what it calls a download."""
    return {"key": key, "in_url": in_url, "file": file, "closing": closing}


def set_puzzle_html(puzzle: Puzzle, name: str, game: Game | None = None, hints: bool = True) -> str:
    """A puzzle whose rules are fixed. It keeps its game in its URL, and `find_puzzle` reads it."""
    game = game or Game([], puzzle.memory_cap, puzzle.split_backward)
    tag = puzzle_tag(puzzle)
    key = sha256(repr((name, tag, game)).encode(errors="replace")).hexdigest()[:20]
    traits = {
        "_rules": rules_of(puzzle, is_set=True, hints=hints),
        "_game": msgspec.to_builtins(game),
        "_place": place(key, DOWNLOAD, name, in_url=True),
        "_hinted": False,
    }
    picture = static_image(board_drawing(puzzle, puzzle.draft(game.moves), puzzle.par))
    return tag + standalone("builder", traits, f"{picture}<p>Playing needs JavaScript.</p>")
