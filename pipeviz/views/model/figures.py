"""The sums and names of the cut's picture. A sum is None if no batch is known."""

from collections.abc import Sequence

from pipeviz.trace.cut import Block, Crossing
from pipeviz.trace.wording import format_bytes
from pipeviz.views.drawing.lettering import shortened_name

_WIDEST_NAME = 170


def work_of(blocks: Sequence[Block]) -> int | None:
    """The floating-point operations of these blocks together."""
    known = [block.work for block in blocks if block.work is not None]
    return sum(known) if known else None


def bytes_of(crossings: Sequence[Crossing]) -> int | None:
    """The size of these tensors together."""
    known = [crossing.bytes for crossing in crossings if crossing.bytes is not None]
    return sum(known) if known else None


def tensor_name(crossing: Crossing) -> str:
    """What to call a tensor. In a Sequential, the layer that made it may have only a number."""
    name = crossing.name
    return f"from layer {name}" if name.isdigit() else shortened_name(name, _WIDEST_NAME, 11)


def with_bytes(name: str, size: int | None) -> str:
    """A name with a size, if that is known: "mask (4 KiB)"."""
    return name if size is None else f"{name} ({format_bytes(size)})"


def listing(crossings: Sequence[Crossing]) -> str:
    """A line for each tensor, to show under a pointer."""
    return "\n".join(
        f"{with_bytes(each.name, each.bytes)}: stage {each.source} to stage {each.destination}"
        for each in crossings
    )
