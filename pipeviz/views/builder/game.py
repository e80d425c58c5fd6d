"""All that a player has done, as it travels between the page, Python and the disk."""

from msgspec import Struct

from pipeviz.schedules.actions import Action
from pipeviz.schedules.spelling import parse_action

# In a log: here the player started again. Undoing it brings the moves before it back.
RESTART = "-"


class Game(Struct, frozen=True):
    """The moves and the settings. `at` is when a player last changed them, in milliseconds."""

    log: list[str]
    cap: int | None
    split: bool
    at: int = 0

    @property
    def moves(self) -> list[Action]:
        """The moves on the board: those since the player last started again."""
        since = " ".join(self.log).rpartition(RESTART)[2]
        return list(map(parse_action, since.split()))
