"""Finds a value that stages share, and that a layer sets for a while and then restores.

Another stage may read it meanwhile. That depends on timing, so a few runs can all be right by luck.
"""

from collections import Counter
from contextlib import suppress
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from pipeviz.engine.fidelity.state.contents import Contents, Items, Place, places_of
from pipeviz.engine.fidelity.state.switches import SWITCHES
from pipeviz.engine.fidelity.state.undoing import python_generators
from pipeviz.engine.fidelity.state.variables import variables_of
from pipeviz.engine.partition.watching.operators import uncompiled
from pipeviz.engine.verify.sandbox import Sandbox

_MOST_ITEMS = 1000  # they are compared at every operator

Watched = dict[Any, tuple[str, Place, Any]]  # each with its name, and its value at the start


def races(sandbox: Sandbox, names: dict[int, str]) -> list[str]:
    """The names of such values, from two plain forwards."""
    pipe = sandbox.pipe
    if not pipe.parallel or len(pipe.devices) < 2:
        return []
    with suppress(Exception):  # a value that each layer sets for itself comes round from then on
        sandbox.plain(sandbox.batches.make()[0])
    by_stage = [_reached(stage, pipe, names) for stage in pipe.partitions]
    holders = Counter(key for each in by_stage for key in each)
    shared = {key: it for each in by_stage for key, it in each.items() if holders[key] > 1}
    generators = (place for each in python_generators() for place in places_of(each)[:1])
    for place in (*SWITCHES, *(it._replace(name="a global generator") for it in generators)):
        shared[place] = place.name, place, place.read()
    x, watch = sandbox.batches.make()[0], _AtEachOperator(shared)
    with suppress(Exception), watch, uncompiled():  # it may be unable to run again
        sandbox.plain(x)
    restored = watch.changed - _changed(shared)
    sandbox.marks.undo()
    return sorted({shared[key][0] for key in restored})


def _reached(stage: nn.Module, pipe: nn.Module, names: dict[int, str]) -> Watched:
    """Two functions have a place each for one variable, so a variable goes by its name."""
    contents = Contents(stage.children(), stop_at=[pipe], extension=variables_of)
    return {
        place.name or id(owner): (place.name or names.get(id(owner), "a shared object"), place, old)
        for owner in contents.objects
        for place, old in contents.readings.get(id(owner), ())
        if place.name or (type(old) is Items and len(old) <= _MOST_ITEMS)
    }


def _changed(watched: Watched) -> set[Any]:
    return {key for key, (_, place, old) in watched.items() if not place.same(place.read(), old)}


class _AtEachOperator(TorchFunctionMode):
    def __init__(self, watched: Watched) -> None:
        super().__init__()
        self._watched, self.changed = watched, set[Any]()

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.changed |= _changed(self._watched)
        return function(*args, **kwargs or {})
