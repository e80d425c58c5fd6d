"""torch's settings that hold for the whole process, and so for every stage at once.

Two threads that each set and restore one, as `with sdpa_kernel(...)` does, can leave it changed.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.backends import cuda, cudnn

from pipeviz.engine.fidelity.state.contents import Place, attribute

ATTENTION_KERNELS = [
    Place(getattr(cuda, f"{it}_enabled"), getattr(cuda, f"enable_{it}"), name="sdpa_kernel")
    for it in ("math_sdp", "flash_sdp", "mem_efficient_sdp", "cudnn_sdp")
]
SWITCHES = [
    *ATTENTION_KERNELS,
    *(
        attribute(cudnn, it)._replace(name=f"cudnn.{it}")
        for it in ("enabled", "benchmark", "deterministic")
    ),
    Place(torch.get_default_dtype, torch.set_default_dtype, name="set_default_dtype"),
]

Reading = dict[Place, Any]


def reading(switches: Iterable[Place]) -> Reading:
    return {each: each.read() for each in switches}


def stand_at(wanted: Reading) -> bool:
    return all(each.read() == value for each, value in wanted.items())


def put(wanted: Reading) -> None:
    for each, value in wanted.items():
        if each.read() != value:
            each.write(value)


@contextmanager
def set_to(wanted: Reading) -> Iterator[None]:
    """After this block, the switches stand as they stood before it."""
    before = reading(wanted)
    try:
        put(wanted)
        yield
    finally:
        put(before)
