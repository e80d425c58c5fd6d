"""All that a player has done, and how it is found again when the notebook's cell runs again.

A game is kept in three places, because each survives something else:

- the browser's storage (`web/builder_storage.js`) takes moves while there is no kernel;
- a file in Jupyter's data folder has them for a new kernel, even if the notebook was not saved;
- the cell's output takes them along when the notebook is moved or handed in.
"""

import json
import os
import platform
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec

from pipeviz.disk import write_atomically
from pipeviz.schedules.actions import Action
from pipeviz.schedules.spelling import parse_action

# In a log: here the player started again. Undoing it brings the moves before it back.
_RESTART = "-"
_IN_OUTPUT = "pipeviz_game"
# Tells apart the equal builders that one run of one cell displays.
_displayed: Counter[tuple[str, str]] = Counter()


class Game(msgspec.Struct, frozen=True):
    """The moves and the settings. `at` is when a player last changed them, in milliseconds."""

    log: list[str]
    cap: int | None
    split: bool
    at: int = 0

    @property
    def moves(self) -> list[Action]:
        """The moves on the board: those since the player last started again."""
        since = " ".join(self.log).rpartition(_RESTART)[2]
        return list(map(parse_action, since.split()))


class _Saved(msgspec.Struct):
    opening: str  # which builder of its cell this is
    key: str  # its name in the browser's storage
    game: Game | None = None


class GameStore:
    """Keeps the game of a builder that the running cell displays.

    `setup` describes the builder as its code made it. Other code starts another game.
    """

    def __init__(self, request: dict[str, Any], setup: str) -> None:
        from jupyter_core.paths import jupyter_data_dir

        run = (request["header"]["msg_id"], setup)
        _displayed[run] += 1
        opening = _digest(setup, _displayed[run])
        # Jupyter's front ends name the cell. Elsewhere its code must do.
        self._cell_id: str | None = request.get("metadata", {}).get("cellId")
        cell = self._cell_id or request["content"].get("code")
        key = _digest(platform.node(), jupyter_data_dir(), _notebook(), cell, opening)
        self._file = Path(jupyter_data_dir(), "pipeviz", "games", f"{key}.json")
        found = [saved for saved in self._copies() if saved.opening == opening]
        self._saved = max(
            found,
            key=lambda saved: saved.game.at if saved.game else 0,
            default=_Saved(opening, key),
        )

    @property
    def key(self) -> str:
        """The game's name in the browser's storage."""
        return self._saved.key

    @property
    def game(self) -> Game | None:
        """The game as a player last left it. What code did since, that code will do again."""
        return self._saved.game

    @property
    def metadata(self) -> dict[str, Any]:
        """What to save with the cell's output."""
        return {_IN_OUTPUT: msgspec.to_builtins(self._saved)}

    def keep(self, game: Game) -> None:
        """Remember what a player did."""
        self._saved.game = game
        with suppress(OSError):  # the browser and the output still have it
            write_atomically(self._file, msgspec.json.encode(self._saved))

    def _copies(self) -> Iterator[_Saved]:
        # A copy that is missing or damaged must not keep the builder from opening.
        unreadable = (OSError, ValueError, LookupError, TypeError, msgspec.DecodeError)
        with suppress(*unreadable):
            yield msgspec.json.decode(self._file.read_bytes(), type=_Saved)
        with suppress(*unreadable):
            for cell in json.loads(_notebook().read_bytes())["cells"]:
                for output in cell["outputs"] if cell["id"] == self._cell_id else ():
                    if _IN_OUTPUT in output.get("metadata", {}):
                        yield msgspec.convert(output["metadata"][_IN_OUTPUT], _Saved)


def running_cell() -> dict[str, Any] | None:
    """The request that a notebook's kernel is carrying out; None outside a notebook."""
    from IPython.core.getipython import get_ipython

    kernel = getattr(get_ipython(), "kernel", None)
    request = kernel.get_parent() if hasattr(kernel, "get_parent") and kernel else None
    return request if request and "header" in request else None


def after_the_cell(work: Callable[[], object]) -> bool:
    """Do `work` once, when the running cell ends. False outside IPython, where none runs."""
    from IPython.core.getipython import get_ipython

    if (shell := get_ipython()) is None:
        return False
    events = shell.events

    def once(result: object) -> None:
        events.unregister("post_run_cell", once)
        work()

    events.register("post_run_cell", once)
    return True


def _notebook() -> Path:
    return Path(os.environ.get("JPY_SESSION_NAME") or "unknown.ipynb").absolute()


def _digest(*parts: object) -> str:
    return sha256(repr(parts).encode()).hexdigest()[:20]
