"""What a forward leaves behind: on the model, and in the random stream.

The plain model does that once per call, for all its rows. So the whole batch's effects are kept,
and a tensor that belongs to only some rows must not be used later.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from pipeviz.engine.partition.watching.errors import CannotCut, first_line_of, refusing_gradient
from pipeviz.engine.partition.watching.reads import run_ahead
from pipeviz.engine.partition.watching.reductions import are_alike
from pipeviz.engine.partition.watching.tape import Depends, Tape
from pipeviz.engine.partition.watching.watcher import Watched


def apply_effects(whole: Watched, devices: Sequence[torch.device]) -> None:
    """Do for real what the whole batch's forward did during its watch, which was undone."""
    tape = whole.tape
    if whole.effects:
        whole.effects.put_back()
    if updates := [index for index, step in enumerate(tape.steps) if step.runs_first]:
        run_ahead(tape, tape.leading_to(updates), [], devices)

    # Draws that chose the path, as in layer drop, were made on a copy of the random stream so far.
    draws = tape.leading_to(
        index
        for index, step in enumerate(tape.steps)
        if step.is_read and Depends.RANDOM in step.depends and Depends.BATCH not in step.depends
    )
    if any(step.is_block or (step.changes and step.depends) for step in draws):
        torch.rand(())  # to repeat these steps would leave a mark, so just move the stream on
    elif draws:
        run_ahead(tape, draws, [], devices)


class RowStates:
    """The tensors that earlier calls left on the model, with an entry for each row."""

    def __init__(self) -> None:
        self._tensors = WeakIdKeyDictionary()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return RowStates, ()

    def note(self, whole: Watched, part: Tape) -> None:
        """Note what the whole batch stored, if a micro-batch has it in another shape."""
        for tensor, number in whole.stored.items() if are_alike(whole.tape, part) else ():
            if whole.tape.values[number].shape != part.values[number].shape:
                self._tensors[tensor] = True

    def check(self, tape: Tape) -> None:
        """Refuse a forward that uses one of them."""
        carried = {number for number, tensor in tape.constants.items() if tensor in self._tensors}
        for step in tape.steps:
            if not carried.isdisjoint(step.takes):
                raise CannotCut(
                    "forward uses a state that its last call kept for each row, and that cannot be "
                    "cut into micro-batches",
                    step.line,
                    "Pass the state as an argument, and return the new one.",
                )


def differing_by_rows(whole: Watched, part: Watched) -> list[tuple[nn.Module, str]]:
    """The attributes in which blocks keep a tensor that depends on the rows, such as `self.kl`."""
    kept, theirs = whole.left_on_blocks, part.left_on_blocks
    return [at for at, tensor in kept.items() if not torch.equal(tensor, theirs.get(at, tensor))]


def forbid_training_on(module: nn.Module, name: str) -> None:
    """After `pipe(x)`, such an attribute is the last micro-batch's. It may still be looked at."""
    error = CannotCut(
        f"the loss uses {type(module).__name__}.{name}, which is only the last micro-batch's",
        first_line_of(module),
        "Return that tensor from forward, and take it from the output.",
    )
    if isinstance(kept := vars(module).get(name), Tensor):
        vars(module)[name] = refusing_gradient(error, kept)
