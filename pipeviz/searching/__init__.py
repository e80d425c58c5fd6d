"""`pv.search`: a fast schedule for given costs, under a memory cap.

setting.py     checks what the user asks, and makes a problem of it
problem.py     the question as plain numbers; solution.py times an answer
solver.py      guesses (greedy.py), improves (tabu.py) and proves (bounds.py, exact.py)
frontier.py    searches under many caps, for `pv.plot_frontier`
"""

from collections.abc import Callable

from pipeviz.console import progress_bar
from pipeviz.schedules.schedule import Schedule
from pipeviz.searching.setting import MemoryCap, Setting
from pipeviz.searching.solution import is_less
from pipeviz.searching.solver import solve
from pipeviz.trace.bulk import collector_paused
from pipeviz.trace.costs import Costs, check_number
from pipeviz.trace.simulation import simulate
from pipeviz.trace.wording import format_time

# Up to so many stages × micro-batches, a search is repeated under each tighter cap that might help.
_NEVER_WORSE_WITH_MORE = 64


class SearchedSchedule(Schedule):
    """A schedule that `search` found, with its `makespan` under the costs that it was found for.

    No schedule of that layout within that cap ends before `lower_bound`.
    """

    makespan: float
    lower_bound: float
    _unit: str

    @property
    def gap(self) -> float:
        """The largest share of its time that another schedule could save; 0 if it is optimal."""
        return 1 - self.lower_bound / self.makespan if self.makespan else 0.0

    def __repr__(self) -> str:
        heading = super().__repr__()
        time, bound = (format_time(each, self._unit) for each in (self.makespan, self.lower_bound))
        if not self.gap:
            return f"{heading}\nIt takes {time}, which is optimal."
        saving = f"at most {max(self.gap, 0.0001):.2%} can be saved"
        return f"{heading}\nIt takes {time}. None takes under {bound}, so {saving}."


def search(
    ranks: int,
    microbatches: int,
    costs: Costs | None = None,
    *,
    memory_cap: MemoryCap = None,
    layout: str = "line",
    stages_per_rank: int | None = None,
    effort: float = 1,
    progress: bool = True,
) -> SearchedSchedule:
    """Find a fast schedule in which no rank holds more than `memory_cap`. It is always the same.

    The cap is one number, or one per rank. It counts micro-batches in flight, or bytes without the
    weights if `costs` has `activation_bytes`. `layout` is "line", "loop" or "v"; a loop has two
    stages per rank, or `stages_per_rank`. The result is never slower than a named schedule of that
    layout that fits, and has a `makespan`, a `lower_bound` and the `gap` between them. `effort`
    multiplies the work. A long search shows a bar, unless `progress` is False.
    """
    setting = Setting(ranks, microbatches, costs, layout, stages_per_rank)
    caps = [memory_cap]
    if setting.microbatches * setting.stages <= _NEVER_WORSE_WITH_MORE:
        caps += setting.caps_below(memory_cap)

    with progress_bar("Searching", progress) as report:

        def search_under(at: int) -> SearchedSchedule:
            return search_once(
                setting, caps[at], effort, lambda share: report((at + share) / len(caps))
            )

        # A search can be luckier under a tighter cap, and what fits that cap fits this one too.
        best = search_under(0)
        bound = best.lower_bound
        for at in range(1, len(caps)):
            if not is_less(max(bound, setting.lower_bound(caps[at])), best.makespan):
                break
            best = min(best, search_under(at), key=lambda found: found.makespan)
    best.lower_bound = bound if is_less(bound, best.makespan) else best.makespan
    return best


@collector_paused()
def search_once(
    setting: Setting, memory_cap: MemoryCap, effort: float, report: Callable[[float], None]
) -> SearchedSchedule:
    """One search, under one cap. `report` is told the share of the work that is done."""
    if not 0 < check_number("effort", effort) <= 1e6:
        raise ValueError(f"effort must be above 0 and at most a million, not {effort!r}")
    problem, costs = setting.problem(memory_cap), setting.costs
    rivals = [(schedule, rows) for schedule, rows in setting.named if problem.fits(rows)]
    solution, bound = solve(problem, [rows for _, rows in rivals], effort, report)

    found = SearchedSchedule._unchecked(problem.actions(solution.rows), "Searched schedule")
    found.makespan = solution.makespan + setting.update_time
    # The search makes no pairs, so a named schedule may win if its pairs save time.
    for rival, _ in rivals:
        if rival.pairs and costs.overlapped is not None:
            makespan = simulate(rival, costs).summary().makespan
            if makespan < found.makespan:
                found = SearchedSchedule._unchecked(rival.rows, rival.name, rival.pairs)
                found.makespan = makespan
    found.lower_bound = min(setting.bound_on_step(bound), found.makespan)
    found._unit = costs.unit
    return found
