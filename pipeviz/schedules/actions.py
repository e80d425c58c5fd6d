"""An action is one piece of work: a stage, a kind and a micro-batch, spelled ``2F5``."""

from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from pipeviz.schedules.kinds import KINDS, Kind, KindRule

CHECKPOINT_MODES = ("always", "except_last", "never")


class Action(NamedTuple):
    """What one stage does for one micro-batch; ``str()`` spells it as PyTorch does."""

    stage: int
    kind: Kind
    microbatch: int

    @property
    def rule(self) -> KindRule:
        """Its kind's row in the table of kinds."""
        return KINDS[self.kind]

    def __str__(self) -> str:
        return f"{self.stage}{self.kind}{self.microbatch}"


Rows = Sequence[Sequence[Action]]  # one row of actions per rank
# Two neighbours in a row that overlap: one computes while the other communicates.
Pair = tuple[Action, Action]


def prerequisites(action: Action, present: Container[Action]) -> list[Action]:
    """The actions among `present` that must end before `action` can start."""
    stage, kind, microbatch = action
    needs = KINDS[kind].waits_for
    return [need for at, what in needs if (need := Action(stage + at, what, microbatch)) in present]


def check_checkpoint_mode(mode: str) -> str:
    """Return `mode`, or raise a ValueError that lists the modes there are."""
    if mode not in CHECKPOINT_MODES:
        raise ValueError(f"checkpoint must be 'always', 'except_last' or 'never', not {mode!r}")
    return mode


def is_checkpointed(mode: str, microbatch: int, microbatches: int) -> bool:
    """Whether a checkpoint mode drops this micro-batch's activations in the forward pass.

    One step has `microbatches`. Those of later steps are numbered on.
    """
    return mode == "always" or (mode == "except_last" and (microbatch + 1) % microbatches != 0)


def with_recomputes(row: Iterable[Action], mode: str, microbatches: int) -> list[Action]:
    """A rank's actions, with an R directly before each B or I that needs one."""
    actions = []
    for action in row:
        if action.rule.takes_gradient and is_checkpointed(mode, action.microbatch, microbatches):
            actions.append(Action(action.stage, "R", action.microbatch))
        actions.append(action)
    return actions
