"""The tasks that are running now. A thread's time belongs to its innermost one.

So a recompute does not count towards the backward that it runs in:

    B  ━━━━┄┄┄┄┄┄┄━━━━━━━
    R      ━━━━━━━
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field

from pipeviz.engine.recording.entries import Entry
from pipeviz.engine.recording.marked.step_log import Cell
from pipeviz.schedules.actions import Action


@dataclass(eq=False)
class Running:
    """A marked task, or one node of a task that has no mark."""

    cell: Cell
    action: Action
    entry: Entry
    node: int | None = None  # a number for that node
    layer: str | None = None
    thread: int = field(default_factory=threading.get_ident)
    scope: ExitStack = field(default_factory=ExitStack)  # what ends with it


class RunningTasks:
    """A stack for each thread."""

    def __init__(self) -> None:
        self._stacks: dict[int, list[Running]] = {}

    def __iter__(self) -> Iterator[Running]:
        """All of them, each thread's from the inside out."""
        return iter([each for stack in self._stacks.values() for each in reversed(stack)])

    def here(self) -> list[Running]:
        """This thread's, from the outside in."""
        return self._stacks.get(threading.get_ident(), [])

    def innermost(self) -> Running | None:
        stack = self.here()
        return stack[-1] if stack else None

    def push(self, running: Running) -> None:
        stack = self._stacks.setdefault(running.thread, [])
        if stack:
            _set_working(stack[-1].entry, False)
        stack.append(running)
        _set_working(running.entry, True)

    def remove(self, running: Running) -> None:
        """It need not be the innermost: generators can take turns on one thread."""
        _set_working(running.entry, False)
        stack = self._stacks[running.thread]
        stack.remove(running)
        if stack:
            _set_working(stack[-1].entry, True)
        else:
            del self._stacks[running.thread]


def _set_working(entry: Entry, is_working: bool) -> None:
    if entry.is_running != is_working:
        entry.marks.append(entry.clock.mark())
