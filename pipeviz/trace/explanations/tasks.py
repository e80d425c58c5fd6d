"""What a task does, and what it had to wait for."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

from pipeviz.trace.analysis import Gap
from pipeviz.trace.axes import Task, dependencies
from pipeviz.trace.explanations.marked import explain_marked
from pipeviz.trace.explanations.sentences import Explanation, Sentence, literal, skips_named
from pipeviz.trace.explanations.weights import WeightsExplainer
from pipeviz.trace.graph import Graph
from pipeviz.trace.run import Run
from pipeviz.trace.wording import listed

_HEADLINES = {
    "F": "runs micro-batch {microbatch} forward",
    "R": "recomputes micro-batch {microbatch}",
    "B": "runs micro-batch {microbatch} backward",
    "I": "computes the input gradient of micro-batch {microbatch}",
    "W": "computes the weight gradients of micro-batch {microbatch}",
    "U": "updates its weights, after micro-batch {microbatch}",
}
_WAITS = {
    "transfer": "{other}, and then for the transfer of its result.",
    "lockstep": "{other}, the slowest task of the clock before.",
    "thread": "{other}, which had the thread that both run on.",
    "overhead": "{other}, and then for overhead outside any task.",
    "flush": "{other}, the last of the step’s work that this update has to wait for.",
    "pair": "{other}: the halves of an overlapped pair start together, and hand on together.",
}
_UNSPLIT = {
    "I": (
        "It takes {given} and does the whole backward, weights included. Its layers use torch’s "
        "own checkpoint or compiler, whose backward cannot be split."
    ),
    "W": (
        "I{{microbatch}} has done all the work, because this backward cannot be split. "
        "It only adds up the weight gradients, so it fills no bubble."
    ),
}
_PORTAL_VERBS = {
    "forward": {"portal_orange": "pops", "portal_blue": "stashes"},
    "backward": {"portal_blue": "gets the gradient of", "portal_orange": "returns the gradient of"},
}


class TaskExplainer:
    """Explains the tasks of one run, as they lie on one axis. Tasks go by their position there."""

    def __init__(self, run: Run, axis: str, tasks: Sequence[Task], gaps: Sequence[Gap]) -> None:
        self.run, self.axis, self.tasks = run, axis, tasks
        self.needs = dependencies(tasks)
        self._actions = set(run.actions) if run.is_marked else set()
        self._gap_before = {id(gap.next): gap for gap in gaps if gap.next}
        self._with_backward = {(a.stage, a.microbatch) for a, *_ in tasks if a.rule.takes_gradient}
        self._in_graph = {(node.stage, node.microbatch) for node in run.graph.nodes}
        self._without_weights = _stages_without_weights(run.graph)
        self._forked = {
            (node.stage, node.microbatch)
            for node in run.graph.nodes
            if node.kind == "fork" and node.label == "order"
        }
        self._skips: dict[tuple[int | None, int | None, str, str], list[str]] = defaultdict(list)
        for event in run.events:
            if skip := event.details.get("skip"):
                self._skips[event.stage, event.microbatch, event.phase, event.kind].append(skip)
        has_versions = any(
            task.action.rule.changes_weights or "version" in task.event.details for task in tasks
        )
        self._weights = WeightsExplainer(run, tasks) if has_versions else None
        self._partner = {a: b for pair in run.pairs for a, b in (pair, pair[::-1])}
        self._previous: list[Task | None] = []
        latest: dict[int, Task] = {}
        for task in tasks:
            self._previous.append(latest.get(task.rank))
            latest[task.rank] = task

    def explain(self, position: int) -> Explanation:
        """What the task does, and why."""
        task = self.tasks[position]
        stage, kind, microbatch = task.action
        headline, rule, other = _HEADLINES[kind], task.action.rule, None
        if failure := self._failure(task):
            headline, reason = f"fails in {kind}{{microbatch}}", failure
        elif self.run.is_marked and (not rule.changes_weights or "early" in task.event.details):
            reason = explain_marked(task, self._actions)
        elif self._weights and rule.changes_weights:
            reason = self._weights.update(position)
        elif rule.phase == "forward":
            reason = self._forward(task)
        elif rule.phase == "recompute":
            other = self._gradient_senders.get(position)
            reason = self._recompute(task, other)
        else:
            reason = " ".join([self._backward(task), *self._portals(task)])
            if rule.halves:
                reason += " After that, its activations have done their job."
        if not failure:
            reason = " ".join([reason, *self._weights_and_pairs(position)])
        return Explanation(
            Sentence(f"Stage {stage} {headline}", microbatch), Sentence(reason, microbatch, other)
        )

    def _weights_and_pairs(self, position: int) -> Iterator[str]:
        """Which weights the task uses, and what it overlaps with."""
        action, rank = self.tasks[position][:2]
        if action.rule.changes_weights:
            return
        if self._weights and (version := self._weights.version(position)):
            yield version
        if self.run.replicas > 1 and action.rule.takes_memory:
            yield f"This micro-batch takes the copy of the stage that is on rank {rank}."
        if partner := self._partner.get(action):
            yield (
                f"It is paired with the {partner.rule.title} of stage {partner.stage}: on a GPU, "
                "one of the two can compute while the other communicates."
            )

    def wait(self, position: int) -> Sentence:
        """What follows the words "Waited for". Its `other` is the task that held this one up."""
        task, previous = self.tasks[position], self._previous[position]
        gap = self._gap_before.get(id(task))
        blocker = gap.waited_for if gap else previous
        if blocker is None:
            template = "no other task: nothing has to come before it."
        elif gap and gap.cause != "input":
            template = _WAITS[gap.cause]
        elif any(self.tasks[need] is blocker for need in self.needs[position]):
            handed = {"forward": "output", "recompute": "activations"}.get(
                blocker.event.phase, "gradient"
            )
            own_forward = blocker.action.rule.takes_memory and not task.action.rule.takes_memory
            template = f"{{other}}, whose {'saved tensors' if own_forward else handed} it needs."
        elif self._ordered_by_phony(blocker, task):
            template = "{other}, through the phony edge F{microbatch} → F{other_microbatch}."
        else:
            template = "{other}: a rank runs one task at a time, and that one came first."
        return Sentence(template, task.action.microbatch, blocker)

    def _ordered_by_phony(self, blocker: Task, task: Task) -> bool:
        stage, _, microbatch = task.action
        forked = (stage, microbatch) in self._forked and task.event.phase != "forward"
        return forked and blocker.action == (stage, "B", microbatch + 1)

    def _failure(self, task: Task) -> str | None:
        failure, error = self.run.failure, task.event.details.get("error")
        if error is None:
            return None
        layer = failure.layer if failure and failure.action == task.action else None
        culprit = f"Layer {literal(layer)}" if layer else "It"
        after = "" if self.run.is_marked else " Nothing that needs its result ran."
        return f"{culprit} raised {literal(error).rstrip('.')}.{after}"

    def _forward(self, task: Task) -> str:
        (stage, _, microbatch), details = task.action, task.event.details
        source = f"the output of stage {stage - 1}" if stage else "one slice of the batch"
        if stage < len(self.run.stages) - 1:
            result = f"hand their result to stage {stage + 1}"
        elif self.run.has_handoffs:
            result = "give the model’s output and its loss"
        else:
            result = "give the model’s output"
        parts = [f"Its layers take {source} and {result}."]

        if details.get("checkpointed"):
            parts.append(f"It is checkpointed: it keeps {self._kept()}, and recomputes the rest.")
        elif (stage, microbatch) in self._with_backward:
            parts.append("It keeps its activations until the gradient comes back.")
            last = (microbatch + 1) % self.run.microbatches_per_step == 0
            if last and self.run.settings.get("checkpoint") == "except_last":
                why = ": its backward comes first anyway" if self.run.schedule == "gpipe" else ""
                parts.append(f"The last micro-batch is not checkpointed{why}.")
        elif (stage, microbatch) in self._in_graph:
            parts.append("It keeps its activations, but no backward task for it was recorded.")
        else:
            parts.append("No gradient comes back to it in this record.")

        parts += self._portals(task)
        if details.get("changed_inputs"):
            which = "a copy of its input" if details.get("copied_inputs") else "its input"
            parts.append(f"A layer changed {which} in place.")
        if deferred := details.get("deferred"):
            layers = f"{'layer' if len(deferred) == 1 else 'layers'} {literal(listed(deferred))}"
            parts.append(f"The BatchNorm statistics of {layers} wait for the whole batch.")
        return " ".join(parts)

    def _kept(self) -> str:
        chosen = " and what the policy chose" if self.run.settings.get("recompute_policy") else ""
        return f"only its input{chosen}"

    def _portals(self, task: Task) -> Iterator[str]:
        (stage, _, microbatch), phase = task.action, task.event.phase
        if not self._skips or task.action.rule.is_put_off:
            return
        for end, verb in _PORTAL_VERBS.get(phase, {}).items():
            if skips := self._skips.get((stage, microbatch, phase, end)):
                way = "a portal" if len(skips) == 1 else "portals"
                yield f"It {verb} {skips_named(skips)} through {way}."

    @cached_property
    def _gradient_senders(self) -> dict[int, Task]:
        """For each recompute, the next stage's task that sends the gradient it prepares for."""
        senders = {}
        for needs in self.needs:
            by_phase = {self.tasks[need].action.rule.phase: need for need in needs}
            if "recompute" in by_phase and "backward" in by_phase:
                senders[by_phase["recompute"]] = self.tasks[by_phase["backward"]]
        return senders

    def _recompute(self, task: Task, sender: Task | None) -> str:
        stage, details = task.action.stage, task.event.details
        parts = ["The layers run again,"]
        ahead = sender is not None and sender.end > task.start
        if sender is None:
            parts.append("so that the backward task has their activations.")
        elif ahead:
            parts.append(
                "so that their activations are ready when the gradient arrives "
                f"from stage {stage + 1} at {{other_end}}."
            )
        else:
            parts.append(f"for the gradient that stage {stage + 1} sent at {{other_end}}.")
        parts.append(f"Its forward had kept {self._kept()}.")
        on_cpu = self.run.in_lockstep and self.run.stages[stage].device.startswith("cpu")
        if on_cpu and sender and (ahead or self.axis == "measured"):
            parts.append(
                "On the CPU, backward() really starts it only once the gradient exists; "
                "CUDA streams and step() overlap it with the wait."
            )
        if kept := details.get("kept"):
            again = listed(details.get("rerun") or ["nothing"])
            sentence = f"The policy kept the results of {listed(kept)}; {again} ran again."
            parts.append(literal(sentence))
        if "rng_replay" in (self.run.settings.get("without") or ()):
            parts.append(
                "Random replay is off: dropout draws new masks, and its gradient is wrong."
            )
        return " ".join(parts)

    def _backward(self, task: Task) -> str:
        (stage, kind, microbatch), rule = task.action, task.action.rule
        if (stage + 1, microbatch) in self._with_backward:
            given = f"the gradient from stage {stage + 1}"
        else:
            last = stage == len(self.run.stages) - 1
            given = "the gradient of the loss" if last else "the gradient that reaches it"
        earlier = (stage - 1, microbatch)
        sends = earlier in self._with_backward or earlier in self._in_graph
        receiver = f"stage {stage - 1}"
        if not stage:
            sends, receiver = bool(task.event.details.get("bytes")), "the caller"
        if stage in self._without_weights:
            if rule.is_put_off:
                return "Its layers have no weights to train, so there is nothing to compute."
            onward = f"into the one that {receiver} needs" if sends else "and sends none on"
            verb = "turns" if sends else "takes"
            return f"It {verb} {given} {onward}. Its layers have no weights to train."
        if task.event.details.get("unsplit"):
            return _UNSPLIT[kind].format(given=given)
        if rule.is_put_off:
            return (
                "It finishes what I{microbatch} put off. No other stage waits for weight "
                "gradients, so this work can fill a bubble; the activations are held until it ends."
            )
        if rule.halves:
            onward = f" and one for its input, which goes on to {receiver}" if sends else ""
            return f"It turns {given} into gradients for its weights{onward}."
        if sends:
            now = f"It turns {given} into the one that {receiver} needs, and sends that at once."
        else:
            now = f"It takes {given}, but no earlier stage needs one, so there is little to do."
        return f"{now} The weight gradients are put off to W{{microbatch}}."


def _stages_without_weights(graph: Graph) -> set[int | None]:
    """The stages that are in the graph, but none of whose nodes uses a parameter."""
    nodes = graph.nodes
    parameters = {
        index
        for index, node in enumerate(nodes)
        if node.kind == "leaf" and node.stage is not None and node.microbatch is None
    }
    with_weights = {
        nodes[target].stage for source, target, _ in graph.edges if source in parameters
    }
    return {node.stage for node in nodes} - with_weights
