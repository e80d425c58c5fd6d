"""Where stashed tensors lie until they are popped: one dict per thread, or a task's own."""

import threading

from torch import Tensor

from pipeviz.engine.skip.namespace import SkipKey

Store = dict[SkipKey, Tensor | None]

_local = threading.local()


def current_store() -> Store:
    return vars(_local).setdefault("store", {})


class use_store:
    """Make `store` this thread's for the length of a block."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def __enter__(self) -> Store:
        self._outer, _local.store = current_store(), self._store
        return self._store

    def __exit__(self, *error: object) -> None:
        _local.store = self._outer
