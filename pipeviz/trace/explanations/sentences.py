"""A sentence is a template with a few holes, so that a hundred thousand tasks share a few hundred.

The holes are ``{microbatch}`` and, for the one other task that a sentence may name, ``{other}``
("B3 on stage 1"), ``{other_microbatch}`` and ``{other_end}``. The explorer fills in the same four.
"""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from pipeviz.schedules.actions import Action
from pipeviz.trace.axes import Task
from pipeviz.trace.events import Event
from pipeviz.trace.graph import Graph, TensorInfo
from pipeviz.trace.run import Run
from pipeviz.trace.wording import counted, format_time, listed

_MAX_TENSORS = 3  # different ones; more are only counted


class Sentence(NamedTuple):
    """A template, and what goes into its holes."""

    template: str
    microbatch: int | None = None
    other: Task | None = None

    def text(self, unit: str = "clocks") -> str:
        """The finished sentence, with times in "clocks" or "seconds"."""
        if self.other is None:
            return self.template.format(microbatch=self.microbatch)
        return self.template.format(
            microbatch=self.microbatch,
            other=task_name(self.other.action),
            other_microbatch=self.other.action.microbatch,
            other_end=moment(self.other.end, unit),
        )


class Explanation(NamedTuple):
    """What happened, in a few words, and why."""

    headline: Sentence
    reason: Sentence


def moment(time: float, unit: str) -> str:
    """A point in time: "clock 11", "1.25 ms"."""
    amount = format_time(time, unit)
    return f"clock {amount.split()[0]}" if unit == "clocks" else amount


def literal(text: object) -> str:
    """Text from a user, made safe for a template: its braces are not holes."""
    return str(text).replace("{", "{{").replace("}", "}}")


def task_name(action: Action) -> str:
    """A task as a sentence names it: "B3 on stage 1"."""
    return f"{action.kind}{action.microbatch} on stage {action.stage}"


def skips_named(names: Iterable[str]) -> str:
    """Skips for a template: "“a” and “b”". Namespaces let several share a name."""
    counts = Counter(names).items()
    phrases = (f"“{name}”" if n == 1 else f"{n} skips named “{name}”" for name, n in counts)
    return literal(listed(phrases))


def lives_left(lives: int) -> str:
    """What a portal has: "1 life left", "2 lives left"."""
    return "1 life left" if lives == 1 else f"{lives} lives left"


def name_ending(name: str) -> str:
    """A weight's name; of a long one only its last two parts, such as "…q_proj.weight"."""
    parts = name.split(".")
    return "…" + ".".join(parts[-2:]) if len(name) > 24 and len(parts) > 2 else name


def event_name(event: Event, graph: Graph | None = None) -> str:
    """What to call an event: "fork", "blue portal"; in a plain model, "Mul" and "MulBackward0"."""
    if graph and event.kind == "node" and event.node is not None:
        node = graph.nodes[event.node]
        if node.kind == "leaf":
            return name_ending(node.label or "leaf")
        return node.name if event.phase == "backward" else re.sub(r"Backward\d*$", "", node.name)
    portals = {"portal_blue": "blue portal", "portal_orange": "orange portal"}
    return portals.get(event.kind) or event.kind.replace("_", " ")


def rank_names(run: Run) -> list[str]:
    """What to call each rank: "stage 2" while every rank is just its stage, else "rank 2"."""
    plain = all(stage.ranks == (index,) for index, stage in enumerate(run.stages))
    return [f"{'stage' if plain else 'rank'} {rank}" for rank in range(run.ranks)]


def tensors_of(event: Event, *, given: bool = False) -> list[TensorInfo]:
    """The tensors that an event hands on, or those that it was `given`."""
    details = event.details
    dtypes = details.get("input_dtypes", []) if given else details.get("dtypes", [])
    shapes = details.get("input_shapes", []) if given else details.get("shapes", [])
    return list(map(TensorInfo, dtypes, map(tuple, shapes)))


def tensors_named(tensors: Iterable[TensorInfo]) -> str:
    """Such as "2 × float32 [4, 8]"; many are only counted."""
    counts = Counter(map(str, tensors))
    if len(counts) > _MAX_TENSORS:
        return counted(counts.total(), "tensor")
    return ", ".join(f"{count} × {name}" if count > 1 else name for name, count in counts.items())
