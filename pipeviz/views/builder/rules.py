"""A puzzle as the plain values that its page plays. `web/builder_data.d.ts` describes them."""

from typing import Any

from pipeviz.puzzles import Puzzle
from pipeviz.schedules.actions import Action
from pipeviz.schedules.draft import Draft, ruled_out_by, why_it_waits
from pipeviz.schedules.hints import ways_to_play
from pipeviz.schedules.kinds import Kind
from pipeviz.schedules.named import schedule_title
from pipeviz.schedules.schedule import Schedule
from pipeviz.trace.simulation import simulate
from pipeviz.trace.wording import BUBBLE_DEFINITION, counted, format_cost, transfer_text
from pipeviz.views.drawing.theme import TASK_ROLES


def rules_of(puzzle: Puzzle, *, is_set: bool, hints: bool = True) -> dict[str, Any]:
    """The actions, what each waits for, and the rivals' scores.

    The player of a set puzzle cannot change its cap or split a backward that it keeps whole.
    Without `hints`, no order of any schedule is among the values.
    """
    draft = puzzle.draft()
    rivals = [_rival(puzzle, rival, hints) for rival in puzzle.rivals]
    may_split = puzzle.split_backward or not is_set
    ways = ways_to_play(puzzle.guides) if hints else []
    notes = [costs_in_words(puzzle, may_split), f"Bubble: {BUBBLE_DEFINITION}."]
    notes += ["The dashed line is par, the time to reach."] * is_set
    return {
        "size": size_in_words(puzzle),
        "unit": puzzle.costs.unit,
        "footnote": " ".join(notes).replace(" = ", "\N{NO-BREAK SPACE}=\N{NO-BREAK SPACE}"),
        "ranks": puzzle.ranks,
        "microbatches": puzzle.microbatches,
        "rank_of_stage": list(puzzle.rank_of_stage),
        "actions": [_action(draft, action) for action in draft.open],
        "ways": [
            {"preferred": way.preferred, "rows": [list(map(str, row)) for row in way.rows]}
            for way in ways
        ],
        "rivals": [rival for rival in rivals if may_split or not rival["splits"]],
        "set": {"par": puzzle.par, "cap": puzzle.memory_cap, "split": may_split}
        if is_set
        else None,
    }


def size_in_words(puzzle: Puzzle) -> str:
    """Such as "4 stages in a V on 2 ranks × 4 micro-batches"."""
    stages = f"{len(puzzle.rank_of_stage)} stages"
    shape = {"line": "", "loop": f"{stages} in a loop on ", "v": f"{stages} in a V on "}
    sizes = counted(puzzle.ranks, "rank"), counted(puzzle.microbatches, "micro-batch")
    return shape[puzzle.layout] + " × ".join(sizes)


def costs_in_words(puzzle: Puzzle, may_split: bool) -> str:
    """A sentence that gives every cost, stage by stage where the stages differ."""
    draft, costs = puzzle.draft(), puzzle.costs

    def cost(kind: Kind) -> str:
        actions = [Action(stage, kind, 0) for stage in range(len(puzzle.rank_of_stage))]
        each = [format_cost(draft.duration(action), costs) for action in actions]
        value = each[0] if len(set(each)) == 1 else f"{', '.join(each)} by stage"
        return f"{actions[0].rule.title} {kind} = {value}"

    kinds: tuple[Kind, ...] = ("F", "B", "I", "W") if may_split else ("F", "B")
    return f"Assumed costs: {'; '.join(map(cost, kinds))}; {transfer_text(costs)}."


def label_of(draft: Draft, action: Action) -> str:
    """What an action's box says. Its stage is left out where its row tells that."""
    shares_a_rank = len(draft.rank_of_stage) > len(draft.free_at)
    return str(action) if shares_a_rank else f"{action.kind}{action.microbatch}"


def _action(draft: Draft, action: Action) -> dict[str, Any]:
    return action._asdict() | {
        "name": str(action),
        "label": label_of(draft, action),
        "rank": draft.rank_of(action),
        "role": TASK_ROLES[action.kind],
        "length": draft.duration(action),
        "memory": action.rule.in_flight_change,
        "needs": [
            {
                "name": str(need),
                "delay": draft.delay(need, action),
                "why": why_it_waits(action, need),
            }
            for need in draft.needs[action]
        ],
        "rules_out": list(map(str, ruled_out_by(action))),
        "purpose": _purpose(action, len(draft.rank_of_stage)),
    }


def _purpose(action: Action, stages: int) -> str:
    stage, kind, _ = action
    if kind == "F" and stage + 1 < stages:
        return f"it gives stage {stage + 1} work to do"
    if kind == "F":
        return "it reaches the loss, where the backward pass begins"
    if kind == "W":
        return "no other stage waits for a W, so it fills idle time, and it frees a micro-batch"
    if stage > 0:
        return f"stage {stage - 1} cannot go backward until it has this gradient"
    return "its gradient is there"


def _rival(puzzle: Puzzle, rival: Schedule, with_rows: bool) -> dict[str, Any]:
    summary = simulate(rival, puzzle.costs).summary()
    return {
        "name": schedule_title(rival.name),
        "makespan": summary.makespan,
        "idle": summary.bubble_fraction,
        "peak": max(summary.peak_in_flight),
        "splits": any(action.kind == "I" for row in rival.rows for action in row),
        "rows": [" ".join(map(str, row)) for row in rival.rows] if with_rows else [],
    }
