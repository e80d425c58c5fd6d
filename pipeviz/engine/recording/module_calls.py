"""Tells which call of which module made a node.

Each thread numbers its nodes as it makes them. So it is enough to note the thread's count when a
call begins and when it ends.
"""

import threading
from bisect import bisect_right
from dataclasses import dataclass, field

from pipeviz.engine import torch_internals
from pipeviz.trace.graph import Call


@dataclass
class _Thread:
    """`calls[i]` made the nodes from `numbers[i]` on. Those below `settled` have been captured."""

    settled: int = field(default_factory=torch_internals.next_node_number)
    open: list[int] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)
    calls: list[int | None] = field(default_factory=list)

    def note(self) -> None:
        """From now on, nodes are made by the innermost open call."""
        self.numbers.append(torch_internals.next_node_number())
        self.calls.append(self.open[-1] if self.open else None)


class ModuleCalls:
    """The calls of one recorded pass. `home` is the thread that the recording began on."""

    def __init__(self, home: threading.Thread) -> None:
        self.calls: list[Call] = []
        self._home = home
        self._threads: dict[threading.Thread, _Thread] = {}  # an id may be used again

    @property
    def any_open(self) -> bool:
        """Whether any thread is inside a module."""
        return any(thread.open for thread in self._threads.values())

    def begin(self, name: str, type_name: str) -> None:
        thread = self._thread()
        parent = thread.open[-1] if thread.open else self._waiting_call()
        in_backward = torch_internals.backward_pass_id() is not None
        thread.open.append(len(self.calls))
        self.calls.append(Call(name, type_name, parent, in_backward))
        thread.note()

    def end(self) -> None:
        thread = self._thread()
        thread.open.pop()
        thread.note()

    def makers(self, numbers: list[int]) -> list[int | None]:
        """The call that made each of the nodes which this thread has just captured."""
        thread, now = self._thread(), torch_internals.next_node_number()
        # Another thread's node may have any number. Ours lie between the last capture and now.
        first = thread.settled if len(self._threads) > 1 else 0
        thread.settled, otherwise = now, self._waiting_call()

        def maker(number: int) -> int | None:
            place = bisect_right(thread.numbers, number)
            call = thread.calls[place - 1] if place and first <= number < now else None
            return otherwise if call is None else call

        return list(map(maker, numbers))

    def _thread(self) -> _Thread:
        key = threading.current_thread()
        return self._threads.get(key) or self._threads.setdefault(key, _Thread())

    def _waiting_call(self) -> int | None:
        """What another thread does is part of the call in which the home thread waits for it."""
        home = self._threads.get(self._home)
        return home.open[-1] if home and home.open and home is not self._thread() else None
