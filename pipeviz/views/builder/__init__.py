"""The builder: click ready actions into place, and see how the result stands against the papers.

The rules are in `schedules/draft.py`. The page gets them as data and plays by itself, so it needs
no kernel. This widget follows the page's game, and can make moves in it.
"""

import dataclasses
from contextlib import suppress
from pathlib import Path
from typing import Any

import anywidget
import msgspec
import traitlets

from pipeviz.disk import PathLike, write_atomically
from pipeviz.puzzles import Puzzle
from pipeviz.schedules.actions import Action
from pipeviz.schedules.draft import Draft
from pipeviz.schedules.hints import find_hint
from pipeviz.schedules.schedule import Schedule
from pipeviz.schedules.spelling import parse_action
from pipeviz.trace.costs import Costs
from pipeviz.views.builder.game import Game, GameStore, after_the_cell, running_cell
from pipeviz.views.builder.page import place, set_puzzle_html
from pipeviz.views.builder.picture import board_drawing
from pipeviz.views.builder.rules import rules_of, size_in_words
from pipeviz.views.bundle import standalone, stylesheet, web_page, widget_module
from pipeviz.views.drawing.shapes import Drawing
from pipeviz.views.drawing.svg import static_image
from pipeviz.views.static_fallback import LiveView

_CLOSING = "Python has it as .schedule; after a restart, run the builder’s cell first."
_LATE_MOVES_NOTE = (
    "If the builder shows more moves, they were made without a kernel, and reach Python when no "
    "cell is running: run this cell again."
)


class Builder(anywidget.AnyWidget):
    """A schedule being built by hand. `memory_cap`, `split_backward` and `moves` are traits."""

    _esm = widget_module("builder")
    _css = stylesheet("builder")

    memory_cap = traitlets.Int(None, allow_none=True)
    split_backward = traitlets.Bool(False)
    moves = traitlets.Tuple(read_only=True)
    _rules = traitlets.Dict().tag(sync=True)
    _game = traitlets.Dict().tag(sync=True)
    _place = traitlets.Dict().tag(sync=True)
    _hinted = traitlets.Bool(False).tag(sync=True)

    def __init__(self, puzzle: Puzzle) -> None:
        self._puzzle, self._draft = puzzle, puzzle.draft()
        self._played = Game([], puzzle.memory_cap, puzzle.split_backward)
        self._store: GameStore | None = None
        self._views: list[LiveView] = []
        self._restored: set[Action] = set()
        self._views_are_stale = False
        super().__init__(
            _rules=rules_of(puzzle, is_set=False),
            _game=msgspec.to_builtins(self._played),
            _place=place(None, _CLOSING),
            memory_cap=puzzle.memory_cap,
            split_backward=puzzle.split_backward,
        )
        if request := running_cell():
            # Inside another widget, a builder is never told that it is displayed.
            after_the_cell(lambda: None if self._store else self._restore(request))

    @property
    def schedule(self) -> Schedule:
        """The finished schedule, for `step` or `simulate`; a ValueError until it is finished."""
        try:
            return self._draft.schedule()
        except ValueError as unfinished:
            if self._store:
                unfinished.add_note(_LATE_MOVES_NOTE)
            raise

    def place(self, *actions: Action | str) -> None:
        """Make moves, such as "0F0". An illegal one is a ValueError that gives the reason."""
        draft = self._draft.copy()
        try:
            for action in map(parse_action, map(str, actions)):
                # A notebook that runs again repeats the moves which its code made before.
                if action not in self._restored or action not in draft.spans:
                    draft.place(action)
                self._restored.discard(action)
        finally:
            added = list(draft.spans)[len(self._draft.spans) :]
            self._change(log=[*self._played.log, *map(str, added)])

    def undo(self) -> None:
        """Take back the last move, if there is one, or the last "start again"."""
        game = msgspec.structs.replace(self._played, log=self._played.log[:-1])
        # Moves that come back may have been made under a higher cap.
        peak = max(self._draft_of(game.moves, None).peak_in_flight)
        self._change(log=game.log, cap=game.cap and max(game.cap, peak))

    def hint(self) -> Action | None:
        """Point out a good next move, and return it; None if there is none."""
        hint = find_hint(self._draft, self.split_backward, self._puzzle.guides)
        self._hinted = True
        return hint.action if hint else None

    def save(self, path: PathLike, *, hints: bool = True, moves: bool = False) -> Path:
        """Write the puzzle as one HTML file that works offline, and return its path.

        The memory cap and `split_backward` become its rules. Its board is empty unless `moves`.
        Without `hints` it has no hint button, and holds no answer.
        """
        path = Path(path)
        if path.suffix.lower() not in (".html", ".htm"):
            raise ValueError(
                f"cannot save the builder as {path.name!r}: the name must end in .html; "
                "for a finished schedule, use .schedule.to_csv(path)"
            )
        puzzle = self._as_it_stands()
        if moves and any(action.kind == "I" for action in self._draft.spans):
            puzzle = dataclasses.replace(puzzle, split_backward=True)
        game = Game(list(self.moves) if moves else [], self.memory_cap, self.split_backward)
        body = set_puzzle_html(puzzle, path.stem, game, hints)
        write_atomically(path, web_page(f"Build a schedule: {size_in_words(puzzle)}", body))
        return path

    def _as_it_stands(self) -> Puzzle:
        settings: Any = {"memory_cap": self.memory_cap, "split_backward": self.split_backward}
        return dataclasses.replace(self._puzzle, **settings)

    def _draft_of(self, moves: list[Action], cap: int | None) -> Draft:
        return dataclasses.replace(self._puzzle, memory_cap=cap).draft(moves)

    def _change(self, **fields: Any) -> None:
        with self.hold_sync():
            self._hinted = False
            self._game = self._game | fields

    @traitlets.validate("memory_cap")
    def _check_cap(self, proposal: Any) -> int | None:
        cap = dataclasses.replace(self._puzzle, memory_cap=proposal["value"]).memory_cap
        if cap is not None and cap < (peak := max(self._draft.peak_in_flight)):
            raise ValueError(
                f"A cap of {cap} is too low: a rank has had {peak} in flight already. Undo first."
            )
        return cap

    @traitlets.observe("memory_cap", "split_backward")
    def _on_setting(self, change: Any) -> None:
        field = {"memory_cap": "cap", "split_backward": "split"}[change["name"]]
        if self._game[field] != change["new"]:
            self._change(**{field: change["new"]})

    @traitlets.observe("_game")
    def _on_game(self, change: Any) -> None:
        game = msgspec.convert(self._game, Game)
        self._draft = self._draft_of(game.moves, game.cap)
        by_player, self._played = game.at != self._played.at, game
        self.memory_cap, self.split_backward = game.cap, game.split
        if by_player and self._store:
            self._store.keep(game)
            self._update_views()
        elif self._views and not self._views_are_stale:
            # Code may make hundreds of moves, and one update will do for them all.
            self._views_are_stale = after_the_cell(self._update_views)
        self.set_trait("moves", tuple(map(str, self._draft.spans)))

    def _fallback(self) -> tuple[Drawing, str, dict[str, Any] | None]:
        """What the notebook saves: the same game as HTML, over a picture of the board."""
        longest = max((rival["makespan"] for rival in self._rules["rivals"]), default=0)
        drawing = board_drawing(self._as_it_stands(), self._draft, longest)
        traits = self.get_state(["_rules", "_game", "_place", "_hinted"])
        html = standalone("builder", traits, static_image(drawing))
        return drawing, html, self._store.metadata if self._store else None

    def _update_views(self) -> None:
        self._views_are_stale = False
        for view in self._views:
            view.update(*self._fallback())

    def _restore(self, request: dict[str, Any]) -> None:
        self._store = None
        store = GameStore(request, repr((self._puzzle, self._played)))
        self._place = place(store.key, _CLOSING)
        if store.game:
            with suppress(ValueError):  # a saved game that was edited into an illegal one
                self._restored = set(self._draft_of(store.game.moves, store.game.cap).spans)
                self._restored -= self._draft.spans.keys()
                self._change(**msgspec.to_builtins(store.game))
        self._store = store

    def _ipython_display_(self) -> None:
        if not self._views and (request := running_cell()):
            self._restore(request)
        self._views.append(LiveView(self, *self._fallback()).show())

    def __repr__(self) -> str:
        return f"<Builder: {size_in_words(self._puzzle)}, {len(self.moves)} placed>"


def builder(
    ranks: int = 2,
    microbatches: int = 4,
    *,
    memory_cap: int | None = None,
    split_backward: bool = False,
    layout: str = "line",
    costs: Costs | None = None,
) -> Builder:
    """A widget for building a schedule by hand; its `.schedule` is one that `step` runs.

    `memory_cap` limits the micro-batches in flight on a rank. `split_backward` offers I and W in
    place of B. `layout` is "line" (a stage per rank), or "loop" or "v" (two per rank). `costs`
    times the actions. Its `save` writes the puzzle as one HTML file that needs no Python.
    """
    costs = Costs() if costs is None else costs
    return Builder(Puzzle(ranks, microbatches, layout, costs, memory_cap, split_backward))
