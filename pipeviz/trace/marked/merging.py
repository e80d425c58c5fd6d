"""Makes one trace of those that the processes of one engine each saved."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from pipeviz.schedules.actions import Action
from pipeviz.trace.axes import with_clocks
from pipeviz.trace.consistency import check_run
from pipeviz.trace.events import Event
from pipeviz.trace.graph import Edge, Graph
from pipeviz.trace.marked.early import with_early_tasks_noted
from pipeviz.trace.marked.placing import with_handoffs, with_stages
from pipeviz.trace.ranks import align_clocks, in_order_of_start, shifted
from pipeviz.trace.run import Run

_MOST_DISAGREEMENT = 10  # seconds, between a machine's two clocks


class _Part(NamedTuple):
    """What one file has of one step."""

    file: str
    run: Run


def merge_traces(files: Sequence[tuple[str, Sequence[Run]]]) -> list[Run]:
    """One run per step, from each file's name and runs. The files' n-th steps belong together."""
    steps: dict[int, list[_Part]] = defaultdict(list)
    for name, runs in files:
        marked = [run for run in runs if run.is_marked and run.events]
        if not marked:
            raise ValueError(
                f"{name} is a whole trace, so load it by itself. Files load together only if each "
                "is one process's record of pv.task, or one rank's profiler file; pv.compare puts "
                "traces side by side"
            )
        for step, run in enumerate(marked):
            steps[step].append(_Part(name, run))
    began = min(part.run.settings.get("began", 0) for part in steps[0])
    return [_merged(sorted(parts, key=_first_task), began) for parts in steps.values()]


def _first_task(part: _Part) -> tuple[int, int]:
    """An order of the parts that does not depend on the order of the files."""
    return min(((stage, microbatch) for stage, _, microbatch in part.run.actions), default=(0, 0))


def _merged(parts: list[_Part], began: float) -> Run:
    _check_no_task_is_in_two(parts)
    runs = [part.run for part in parts]
    cells = [(run, action) for run in runs for action in run.actions]
    events = _on_one_clock(runs, began)
    # A process that fails in a task takes the others with it, and their errors only echo its own.
    failed_at = {event.action: event.end for event in events if "error" in event.details}
    failures = [run.failure for run in runs if run.failure]
    processes = sum(run.settings.get("processes", 1) for run in runs)
    own = runs[0].settings
    counter = own.get("counter", 0) - (own.get("began", began) - began)
    run = replace(
        runs[0],
        settings=own | {"began": began, "counter": counter, "processes": processes},
        events=events,
        graph=with_handoffs(_side_by_side([run.graph for run in runs])),
        failure=min(failures, key=lambda f: failed_at.get(f.action, float("inf")), default=None),
        truncated=any(run.truncated for run in runs),
    )
    run = with_stages(
        run,
        {(j, i): part.rank_of(j, i) for part, (j, _, i) in cells},
        {j: part.stages[j] for part, (j, _, _) in reversed(cells)},
    )
    try:
        check_run(run)
    except ValueError as error:
        names = " and ".join(part.file for part in parts)
        raise ValueError(f"{names} do not fit together: {error}") from None
    return with_clocks(with_early_tasks_noted(run))


def _check_no_task_is_in_two(parts: list[_Part]) -> None:
    homes: dict[Action, _Part] = {}
    for part in parts:
        for action in part.run.actions:
            # Each copy of a stage updates its own weights.
            if not action.rule.changes_weights and homes.setdefault(action, part) is not part:
                raise ValueError(
                    f"{homes[action].file} and {part.file} both have task {action}, so they are "
                    "not parts of one pipeline. Load one file for each process, with the stages "
                    "numbered through the whole pipeline; pv.compare puts traces side by side"
                )


def _on_one_clock(runs: list[Run], began: float) -> tuple[Event, ...]:
    """Processes on one machine share its clock. Those of several machines may need shifting."""
    by_machine: dict[str | None, list[Event]] = defaultdict(list)
    first_on: dict[str | None, Run] = {}
    for number, run in enumerate(runs):
        first = first_on.setdefault(machine := run.settings.get("machine"), run)
        later = first.settings.get("began", began) - began + _began_after(run, first)
        by_machine[machine] += [
            replace(shifted(event, later), thread=f"{event.thread} of process {number}", node=None)
            for event in run.events
        ]
    return in_order_of_start(align_clocks(list(by_machine.values())))


def _began_after(run: Run, first: Run) -> float:
    """How much later one recording began than another on its machine.

    The time of day is too coarse for that. The counter is exact, unless the machine has restarted.
    """
    roughly, exactly = (
        run.settings.get(clock, 0) - first.settings.get(clock, 0) for clock in ("began", "counter")
    )
    return float(exactly if abs(exactly - roughly) < _MOST_DISAGREEMENT else roughly)


def _side_by_side(graphs: list[Graph]) -> Graph:
    whole = Graph()
    for graph in graphs:
        first = len(whole.nodes)
        edges = (Edge(first + source, first + target, kind) for source, target, kind in graph.edges)
        visits = (
            visit._replace(
                node=first + visit.node, skipped=tuple(first + each for each in visit.skipped)
            )
            for visit in graph.visits
        )
        whole = Graph(whole.nodes + graph.nodes, (*whole.edges, *edges), (*whole.visits, *visits))
    return whole
