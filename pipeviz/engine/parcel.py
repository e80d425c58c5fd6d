"""A parcel is one micro-batch on its way from stage to stage, with the skips that go with it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from pipeviz.engine.nested import fill
from pipeviz.engine.skip.namespace import SkipKey


@dataclass(slots=True)
class Parcel:
    """The main lane's value, taken apart, and the skip tensors in hand."""

    template: Any
    tensors: list[Tensor]
    # Indices of tensors that every micro-batch has in full, such as a broadcast mask.
    whole: frozenset[int] = frozenset()
    skips: dict[SkipKey, Tensor | None] = field(default_factory=dict)

    @property
    def value(self) -> Any:
        """The main lane's value, as a layer sees it."""
        return fill(self.template, self.tensors)

    @property
    def contents(self) -> list[Tensor]:
        """Every tensor: the main lane's, then the skips."""
        if not self.skips:
            return self.tensors
        return self.tensors + [skip for skip in self.skips.values() if skip is not None]

    def holding(self, contents: Iterable[Any]) -> "Parcel":
        """The same parcel around other tensors, given in the order of `contents`."""
        if not self.skips:
            return Parcel(self.template, list(contents), self.whole, {})
        supply = iter(contents)
        tensors = [next(supply) for _ in self.tensors]
        skips = {key: None if skip is None else next(supply) for key, skip in self.skips.items()}
        return Parcel(self.template, tensors, self.whole, skips)

    def emptied(self) -> "Parcel":
        """The parcel's shape alone: it keeps no tensor alive, and `holding` refills it."""
        return self.holding([True] * len(self.contents))
