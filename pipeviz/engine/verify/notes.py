"""Says what the runs could not show, so that "matches" is not taken for more than it is."""

from collections.abc import Iterator

from torch import nn

from pipeviz.engine.verify.closeness import Closeness, are_identical
from pipeviz.engine.verify.races import races
from pipeviz.engine.verify.report import Difference, few
from pipeviz.engine.verify.training import LOSS, Training, Values

_OF_BATCH_NORM = "running_mean", "running_var", "num_batches_tracked"  # read only in eval mode


def is_finite(values: Values) -> bool:
    """Whether an iteration's loss is a number, if it has one."""
    return (loss := values.get(LOSS)) is None or bool(loss.isfinite())


def notes(
    training: Training, expected: list[Values], closeness: Closeness, rows: list[Difference]
) -> Iterator[str]:
    """`expected` is the plain model's values, and `rows` the report's."""
    sandbox = training.sandbox
    if hidden := training.attributes.hidden:
        yield (
            f"Training changes {few(hidden)}, which verify can neither compare nor put back. "
            "A pipeline may do so once per micro-batch, or on another thread."
        )
    if all(row.ok for row in rows) and (moving := _moving_state(expected)):
        yield (
            f"Training moves {few(moving)} alike in every way, but a micro-batch may see a value "
            "that is on its way. If the model reads it only after a warm-up, check again then."
        )
    if racing := races(sandbox, training.attributes.names):
        yield (
            f"A layer sets {few(racing)} for a while, and another stage may read that meanwhile. "
            "Then the results are wrong now and then: pass parallel=False."
        )
    if hooked := [name for kind, name in expected[0] if kind == "hook calls"]:
        yield f"Hooks on these finished gradients were counted, and not run: {few(hooked)}."
    if not is_finite(expected[0]):
        yield f"The plain loss is {expected[0][LOSS]}, so next to nothing was checked."
    if (given := sandbox.batches.rows) < (chunks := sandbox.pipe.chunks):
        yield f"The batch has rows for only {given} of the {chunks} micro-batches."
    if not sandbox.model.training:
        yield "The model is in eval mode, so its training mode was not checked."
    elif resting := list(_in_eval_mode(sandbox.model)):
        yield f"These are in eval mode, and were checked only so: {few(resting)}."
    if closeness.is_coarse:
        yield f"In half precision, differences of up to {closeness.tolerance:.0%} pass as rounding."
    gradients = [
        (key[1], it) for each in expected for key, it in each.items() if key[0] == "gradient"
    ]
    learning = {name for name, it in gradients if it is None or it.to_dense().nan_to_num().any()}
    zero = dict.fromkeys(name for name, _ in gradients if name not in learning)
    if zero and is_finite(expected[0]):
        yield f"These got only zero or NaN gradients, which may hide a difference: {few(zero)}."


def _in_eval_mode(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """The outermost such layers. `from_pretrained` gives a model so."""
    for name, part in module.named_children():
        yield from _in_eval_mode(part, f"{prefix}{name}.") if part.training else [prefix + name]


def _moving_state(expected: list[Values]) -> list[str]:
    """What the second iteration leaves otherwise than the first."""
    first, second = expected[0], expected[:2][-1]
    return [
        name
        for (kind, name), old in first.items()
        if kind in ("buffer", "attribute") and not name.endswith(_OF_BATCH_NORM)
        if old is not None and (new := second.get((kind, name))) is not None
        if not are_identical(old, new)
    ]
