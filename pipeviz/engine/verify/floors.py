"""Finds how far rounding alone moves the plain model's loss and gradients, by running it again.

The answer is a floor for each: the least size that its error is judged beside.
"""

from contextlib import suppress
from functools import partial

from torch import Tensor

from pipeviz.engine.verify.closeness import Closeness, Floor, largest
from pipeviz.engine.verify.training import LOSS, OTHER_SCALE, Training, Values

Floors = dict[tuple[str, str], Floor]


def floors_of(training: Training, expected: list[Values], closeness: Closeness) -> list[Floors]:
    """For each iteration. `expected` is the plain model's values."""
    gradients = [[key for key in each if key[0] == "gradient"] for each in expected]
    sizes = (largest(it[key]) for it, keys in zip(expected, gradients, strict=True) for key in keys)
    top, noise = max(sizes, default=0) / 10, training.sandbox.loss_rounding
    floors: list[Floors] = [dict.fromkeys(keys, top) for keys in gradients]
    iterations = training.iterations(training.rounding_otherwise)
    with suppress(Exception):
        for floor, plain, other in zip(filter(None, floors), expected, iterations, strict=False):
            for key in (LOSS, *floor):
                again = None if (scaled := other.get(key)) is None else scaled / OTHER_SCALE
                if key == LOSS:
                    noise = max(noise, closeness.compare(*key, again, plain[key]).error)
                else:
                    floor[key] = closeness.floor(plain[key], again, top)
    # A loss can cancel to nothing too, as PPO's does, or a student's that starts as its teacher.
    of_loss = min(30 * noise / closeness.tolerance, 1) if closeness.tolerance else 0
    return [floor | {LOSS: of_loss} for floor in floors]


def raise_for_kinks(
    floors: list[Floors], training: Training, expected: list[Values], closeness: Closeness
) -> bool:
    """Raise the floors of the gradients that jump, and say whether any does.

    Rounding decides on which side of a ReLU's kink an input near zero falls, and so whether it gets
    a gradient. If the weights are nudged one way and then the other, it falls on both.
    """
    any_jumps, step = False, closeness.rounding * (2 if closeness.is_coarse else 32)
    for share in (step, -step):
        iterations = training.iterations(partial(training.nudged, share))
        with suppress(Exception):
            for floor, plain, other in zip(floors, expected, iterations, strict=True):
                for key, old in floor.items():
                    row = closeness.compare(*key, other.get(key), plain.get(key), old)
                    if key != LOSS and not row.ok:
                        any_jumps = True
                        floor[key] = _at_least(old, min(2 * row.error, row.scale / 2), closeness)
    return any_jumps


def _at_least(floor: Floor, allowed: float, closeness: Closeness) -> Floor:
    least = allowed / closeness.tolerance
    return floor.clamp(min=least) if isinstance(floor, Tensor) else max(floor, least)
