"""The changes that a diagnosis tries, one at a time, and how each is put in words."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

from pipeviz.schedules.named import RECIPES, schedule_title
from pipeviz.schedules.schedule import Schedule, name_of_rows, named_schedules
from pipeviz.schedules.splitting import best_split
from pipeviz.schedules.timing import time_actions
from pipeviz.trace.costs import scaled, spread
from pipeviz.trace.diagnosis.causes import Steps
from pipeviz.trace.diagnosis.layers import balance_like, cut_in_words, regrouped, timed_layers
from pipeviz.trace.diagnosis.what_if import Setup
from pipeviz.trace.run import Run
from pipeviz.trace.wording import counted, format_time

_WORTH_IT = 0.02  # of a step
_SAME_MEMORY = 1.02
_LAYERS_SHARE = "that a stage’s time is spread evenly over its layers"


@dataclass(frozen=True)
class Advice:
    """One change, with the `seconds` per step that a replay predicts for it.

    `memory` is the fullest rank's activations, as a multiple of today's. `change` says what kind
    of change it is. `schedule` and `balance` are what to run, where the change needs new ones.
    """

    change: str
    sentence: str
    seconds: float = 0
    memory: float = 1
    schedule: Schedule | None = None
    balance: tuple[int, ...] | None = None
    assumes: str = ""

    @property
    def memory_in_words(self) -> str:
        """Such as "1.8× the activations"."""
        if 1 / _SAME_MEMORY <= self.memory <= _SAME_MEMORY:
            return "the same memory"
        decimals = 0 if self.memory >= 10 else 1 if self.memory >= 1.1 else 2
        return f"{round(self.memory, decimals):g}× the activations"


Trial = tuple[Advice, Setup]


def advise(steps: Steps, seconds: Mapping[str, float]) -> tuple[Advice, ...]:
    """The changes that are worth making, best first."""
    found = list(_removing_each_cause(steps, seconds))
    if can_try_changes(steps):
        found += _replayed_changes(steps, seconds)
    found.sort(key=lambda advice: advice.seconds)
    if not steps.ranks_share_a_thread:
        return tuple(found)
    # A replay has a thread for each rank, so every other change comes on top of that one.
    later = [each for each in found if each.change != "overhead"]
    return (
        *(each for each in found if each.change == "overhead"),
        *(replace(it, sentence=f"Then {it.sentence[0].lower()}{it.sentence[1:]}") for it in later),
    )


def can_try_changes(steps: Steps) -> bool:
    """Whether a pass is one step of training, with each task once, and after what it needs."""
    step = steps.passes[-1]
    rows, actions = step.actions, {task.action for task in step.tasks}
    return (
        steps.run.steps == 1
        and all(rows)
        and any(action.rule.takes_gradient for action in actions)
        and all(action._replace(kind="F") in actions for action in actions)
        and len(time_actions(rows)) == len(step.tasks)
    )


def _replayed_changes(steps: Steps, seconds: Mapping[str, float]) -> list[Advice]:
    """Other cuts, numbers of micro-batches, checkpoint modes and schedules."""
    run, now, total = steps.run, Setup.of(steps), sum(seconds.values())
    before = total - seconds["overhead"] if steps.ranks_share_a_thread else total
    # What the replay does not explain is taken to stay as it is.
    unexplained, peak = before - now.seconds(), now.peak()

    def helpful(trials: Iterator[Trial]) -> list[Advice]:
        predicted = (
            replace(advice, seconds=setup.seconds() + unexplained, memory=setup.peak() / peak)
            for advice, setup in trials
        )
        return [each for each in predicted if each.seconds < before - _WORTH_IT * total]

    # The fastest schedule, and the fastest that needs no more memory.
    schedules = sorted(helpful(_schedules(run, now)), key=lambda it: (it.seconds, it.memory))
    no_larger = [each for each in schedules if each.memory <= _SAME_MEMORY]
    return [
        *helpful(_cuts(run, now))[:1],
        *helpful(_microbatch_counts(run, now)),
        *helpful(_without_checkpoints(now)),
        *dict.fromkeys(schedules[:1] + no_larger[:1]),
    ]


def _removing_each_cause(steps: Steps, seconds: Mapping[str, float]) -> Iterator[Advice]:
    """The causes that lie outside the pipeline's set-up. The most to gain is all of their time."""
    overhead = (
        "Cut the overhead: use a faster link or send less, and look for pauses between tasks "
        "(logging, garbage collection, a read of a GPU tensor)."
    )
    if steps.ranks_share_a_thread:
        overhead = "Let the ranks work at the same time, each on a thread and a device of its own."
        if steps.run.in_lockstep or steps.run.settings.get("parallel") is False:
            overhead += " pipe.step with parallel=True gives them threads."
    sentences = {
        "between_steps": (
            f"Remove the {format_time(max(seconds['between_steps'], 0), steps.unit)} between "
            "steps: load the next batch while this one trains, and time the optimizer."
        ),
        "uneven_microbatches": (
            "Make the micro-batches equal, such as by packing the same number of tokens into each."
        ),
        "overhead": overhead,
    }
    total = sum(seconds.values())
    for cause, sentence in sentences.items():
        if seconds[cause] > _WORTH_IT * total:
            gone = {cause, "overhead"} if steps.ranks_share_a_thread else {cause}
            yield Advice(cause, sentence, total - sum(map(seconds.__getitem__, gone)))


def _cuts(run: Run, now: Setup) -> Iterator[Trial]:
    """Between the layers that the record names. Failing that, wherever it would be even."""
    work = now.work()
    slowest = work.index(max(work))
    if layers := timed_layers(run, now):
        balance = best_split([layer.seconds for layer in layers], len(work))
        advice = Advice(
            "cut",
            f"Move the cut to take work off stage {slowest}: {cut_in_words(layers, balance)}.",
            balance=tuple(balance),
            assumes=f"{_LAYERS_SHARE}, and that no device is slow",
        )
        yield advice, now.with_stages_changed(partial(regrouped, layers, balance))
    if max(work):
        excess = 1 - fmean(work) / max(work)
        sentence = f"Move the cut, so that stage {slowest} gives {excess:.0%} of its work away."
        if layers:
            sentence += " That takes a cut inside one of its layers."
        assumes = "that the layers are small enough for that, and that no device is slow"
        yield (
            Advice("cut", sentence, assumes=assumes),
            now.with_stages_changed(lambda amounts: [fmean(amounts)] * len(amounts)),
        )


def _microbatch_counts(run: Run, now: Setup) -> Iterator[Trial]:
    """The same batch in twice as many, and in half as many, where its rows allow."""
    name = run.schedule if run.schedule in RECIPES else name_of_rows(now.rows)
    old, first = run.microbatches, next(event for event in run.events if event.action)
    shape = next(iter(first.details.get("input_shapes") or first.details.get("shapes") or ()), [])
    counts = [] if shape[:1] == [1] else [2 * old]  # one row cannot be cut
    if old % 2 == 0:
        counts.append(old // 2)
    for count in counts:
        with suppress(ValueError):  # it has no name, or does not come in this size
            schedule = Schedule.named(name, run.ranks, count, _stages_per_rank(now))
            sizes = scaled(spread(now.microbatches, count), by=count / old)
            setup = now.with_stages_changed(partial(scaled, by=old / count))
            advice = Advice(
                "microbatches",
                f"Cut the same batch into {counted(count, 'micro-batch')}, not {old}.",
                schedule=schedule,
                assumes="that a task’s time is in proportion to its rows",
            )
            yield advice, replace(setup, rows=schedule.rows, microbatches=sizes)


def _stages_per_rank(setup: Setup) -> int:
    return len({action.stage for action in setup.rows[0]})


def _schedules(run: Run, now: Setup) -> Iterator[Trial]:
    """Every named schedule for these ranks that has one copy of the model."""
    layers = timed_layers(run, now)
    for schedule in named_schedules(run.ranks, run.microbatches):
        stages, setup = schedule.stages, replace(now, rows=schedule.rows)
        has_too_few_layers = 0 < len(layers) < stages
        if schedule.replicas > 1 or has_too_few_layers:
            continue
        sentence = f"Use the {schedule_title(schedule.name)} schedule ({schedule.name!r})"
        balance, assumes = None, []
        if stages != len(run.stages):
            sentence += f", with the model in {stages} stages"
            if layers:
                balance = balance_like(layers, spread(now.work(), stages))
                sentence += f": {cut_in_words(layers, balance)}"
                setup = setup.with_stages_changed(partial(regrouped, layers, balance))
            else:
                setup = setup.with_stages_changed(partial(spread, parts=stages))
            assumes.append(_LAYERS_SHARE)
        if now.split_is_guessed and any(action.rule.is_put_off for action in schedule.rows[0]):
            assumes.append("that a backward splits into equal halves, I and W")
        advice = Advice(
            "schedule", f"{sentence}.", schedule=schedule, assumes=", and ".join(assumes)
        )
        yield replace(advice, balance=tuple(balance) if balance else None), setup


def _without_checkpoints(now: Setup) -> Iterator[Trial]:
    if now.checkpoint != "never":
        advice = Advice("checkpoint", "Stop recomputing, if memory allows: checkpoint='never'.")
        yield advice, replace(now, checkpoint="never")
