"""Explains a plain model's graph node by node: what each saves, waits for, and why it is next."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from pipeviz.trace.explanations.sentences import (
    Explanation,
    Sentence,
    literal,
    name_ending,
    tensors_named,
)
from pipeviz.trace.graph import Saved
from pipeviz.trace.run import Run
from pipeviz.trace.saved_memory import SavedMemory, kept_storages
from pipeviz.trace.wording import counted, format_bytes, listed

_MAX_NAMES = 3
_MAX_SAVED = 8


class _Choice(NamedTuple):
    """What a node had waited for when autograd took it, and a few others that were ready too."""

    waited_for: list[int]
    others: list[int]
    other_count: int


class NodeExplainer:
    """For the events of the kind "node", which it knows by their index in the run."""

    def __init__(self, run: Run) -> None:
        self._run, self._graph = run, run.graph
        self._memory = SavedMemory(run)
        self._phonies = {edge[:2] for edge in run.graph.edges if edge.kind == "phony"}
        self._phonies -= {edge[:2] for edge in run.graph.edges if edge.kind == "data"}
        passes = defaultdict(list)
        for step, visit in self._memory.visits.items():
            passes[visit.backward_pass].append(step)
        self._choices: dict[int, _Choice] = {}
        for steps in passes.values():
            self._replay(steps)

    def overview(self) -> Explanation:
        """The run as a whole."""
        graph, held = self._graph, self._memory.held
        reason = (
            f"Forward made {counted(len(graph.nodes), 'node')}, which kept up to "
            f"{format_bytes(max(held))} for backward. "
        )
        ran = {visit.node for visit in graph.visits if not visit.failed}
        if graph.visits:
            reason += f"Backward ran {'all' if len(ran) == len(graph.nodes) else len(ran)} of them"
            reason += f", and left {format_bytes(held[-1])} saved." if held[-1] else "."
        else:
            reason += "No backward pass was recorded."
        headline = "The run failed" if self._run.failure else "The whole run"
        return Explanation(Sentence(headline), Sentence(reason))

    def name(self, node: int) -> str:
        """A leaf by its tensor, and any other node as autograd calls it."""
        own = self._graph.nodes[node]
        if own.kind != "leaf":
            return own.name
        if own.label:
            return name_ending(own.label)
        return " ".join(["the leaf", *(str(list(output.shape)) for output in own.outputs)])

    def explain(self, event: int) -> Explanation:
        """What happens at a step, and why."""
        node, step = self._run.events[event].node or 0, event + 1
        name, visit = self.name(node), self._memory.visits.get(step)
        if visit is None:
            headline, reason = f"Forward makes {name}", self._what_it_saves(node, step)
        elif visit.failed:
            error = self._run.events[event].details.get("error", "an error")
            headline = f"Backward fails at {name}"
            reason = [f"The gradient got this far, and no further. It raised {error}"]
        elif self._graph.nodes[node].kind == "leaf":
            headline = f"The gradient reaches {name}"
            reason = [
                self._waited_for(node, step),
                "It is added to .grad.",
                self._why_next(node, step),
            ]
        else:
            headline = f"Autograd runs {name}"
            reason = [
                self._waited_for(node, step),
                self._why_next(node, step),
                self._what_it_frees(node, step),
            ]
        text = " ".join(filter(None, reason))
        return Explanation(Sentence(literal(headline)), Sentence(literal(text)))

    def facts(self, event: int) -> Iterator[tuple[str, str]]:
        """The same step in figures."""
        index = self._run.events[event].node or 0
        graph, node = self._graph, self._graph.nodes[index]
        if node.kind == "leaf" and node.label:
            yield "name", node.label
        if node.call is not None:
            call = graph.calls[node.call]
            again = ", run again in backward" if call.in_backward else ""
            yield "module", f"{call.name} {call.type}{again}".strip()
        if node.outputs:
            yield "tensor" if node.kind == "leaf" else "output", tensors_named(node.outputs)
        for saved in node.saved[:_MAX_SAVED]:
            yield f"saved {saved.name}", f"{saved.tensor} · {self._when_freed(saved)}"
        if len(node.saved) > _MAX_SAVED:
            yield "saved", f"{len(node.saved) - _MAX_SAVED} more"
        if graph.users[index]:
            yield "waits for", self._names(graph.users[index])
        if graph.inputs[index]:
            yield "passes on to", self._names(graph.inputs[index])
        before, after = map(format_bytes, self._memory.held[event : event + 2])
        yield "graph holds", after if before == after else f"{after} ({before} just before)"

    def _replay(self, steps: Sequence[int]) -> None:
        """Follow autograd's list of ready nodes through one backward pass."""
        graph, visits = self._graph, [self._memory.visits[step] for step in steps]
        members = {visit.node for visit in visits}
        if visits[-1].failed:  # what it never got to was waiting too
            members.update(source for visit in visits for source in graph.given_by(visit))
        needs = {node: [user for user in graph.users[node] if user in members] for node in members}
        missing = {node: len(users) for node, users in needs.items()}
        ready = dict.fromkeys(node for node in sorted(members) if not missing[node])
        for step, visit in zip(steps, visits, strict=True):
            ready.pop(visit.node, None)
            newest = list(islice(reversed(ready), _MAX_NAMES))
            self._choices[step] = _Choice(needs[visit.node], newest, len(ready))
            for source in members.intersection(graph.inputs[visit.node]):
                missing[source] -= 1
                if not missing[source]:
                    ready[source] = None

    def _what_it_saves(self, node: int, step: int) -> list[str]:
        inputs, saved = self._graph.inputs[node], self._graph.nodes[node].saved
        job = (
            f"In backward it will pass the gradient on to {self._names(inputs)}." if inputs else ""
        )
        if not saved:
            return [job, "It saves no tensor for that."]
        added = self._memory.held[step] - self._memory.held[step - 1]
        cost = f"which keeps {format_bytes(added)} more alive" if added else "at no cost in memory"
        return [job, f"For that it saves {counted(len(saved), 'tensor')}, {cost}."]

    def _waited_for(self, node: int, step: int) -> str:
        waited_for = self._choices[step].waited_for
        if not waited_for:
            return "A backward pass starts here."
        phonies = [user for user in waited_for if (node, user) in self._phonies]
        givers = [user for user in waited_for if user not in phonies]
        sentences = []
        if len(givers) > 1:
            sentences.append(
                f"It had to wait for {len(givers)} gradients, from {self._names(givers)}."
            )
        elif givers:
            sentences.append(f"Its gradient came from {self._names(givers)}.")
        if phonies:
            sentences.append(f"A phony made it wait for {self._names(phonies)}.")
        return " ".join(sentences)

    def _why_next(self, node: int, step: int) -> str:
        nodes, choice = self._graph.nodes, self._choices[step]
        others, count = choice.others, choice.other_count
        if not others:
            return "No other node was ready."
        names = self._names(others) if count <= _MAX_NAMES else f"{count} other nodes"
        also = f"Ready too: {names}."
        if nodes[node].kind == "leaf":
            if all(nodes[other].kind == "leaf" for other in others):
                return f"{also} Among leaves, the order does not matter."
            return f"{also} Autograd takes leaves first."
        number = nodes[node].number or 0
        if any(nodes[at].kind == "leaf" or (nodes[at].number or 0) > number for at in others):
            return f"{also} Autograd keeps a separate list of ready nodes for each device."
        return f"{also} Autograd takes the one with the highest number: the last that forward made."

    def _what_it_frees(self, node: int, step: int) -> str:
        if not kept_storages(self._graph, [node]):
            return ""
        if self._memory.visits[step].kept:
            return "It keeps what it saved, because this pass retains the graph."
        if freed := self._memory.held[step - 1] - self._memory.held[step]:
            return f"Then it lets go of {format_bytes(freed)}."
        return "What it saved stays, because another node saved it too."

    def _when_freed(self, saved: Saved) -> str:
        if saved.dropped:
            return "dropped, to be recomputed"
        if saved.storage is None:
            return "of unknown size"
        size, owner = self._graph.storages[saved.storage]
        if owner:
            return f"{format_bytes(size)} · the model holds it anyway, as {name_ending(owner)}"
        step = self._memory.freed.get(saved.storage)
        if step is None:
            return f"{format_bytes(size)} · kept as long as the graph"
        last = self.name(self._memory.visits[step].node)
        return f"{format_bytes(size)} · freed at step {step}, after {last}"

    def _names(self, nodes: Iterable[int]) -> str:
        counts = Counter(map(self.name, nodes))
        names = [name if count == 1 else f"{count} × {name}" for name, count in counts.items()]
        if len(names) > _MAX_NAMES + 1:
            names[_MAX_NAMES:] = [f"{len(names) - _MAX_NAMES} more"]
        return listed(names)
