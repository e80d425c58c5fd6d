"""The board as a picture, for where scripts do not run. It shows the moves, and no solution."""

from pipeviz.puzzles import Puzzle
from pipeviz.schedules.draft import Draft
from pipeviz.trace.wording import format_time
from pipeviz.views.builder.rules import costs_in_words, label_of, size_in_words
from pipeviz.views.charts import LABELS, RULER, ruler
from pipeviz.views.drawing.lettering import in_lines, text_width
from pipeviz.views.drawing.page import MARGIN, WIDTH, Page
from pipeviz.views.drawing.shapes import Box, Drawing, Text, TimeScale
from pipeviz.views.drawing.theme import TASK_ROLES

_ROW, _GAP, _CHOICE = 28, 5, 38


def board_drawing(puzzle: Puzzle, draft: Draft, clocks: float) -> Drawing:
    """The lanes, at least `clocks` long, and below them the actions that are left to place."""
    page = Page(WIDTH, "Build a schedule")
    to_do = draft.to_do(puzzle.split_backward)
    cap = f" · at most {draft.memory_cap} in flight on a rank" if draft.memory_cap else ""
    finished = f"finished in {format_time(draft.makespan, puzzle.costs.unit)}"
    progress = f"{len(draft.spans)} placed, {len(to_do)} to go" if to_do else finished
    page.heading(size_in_words(puzzle) + cap, progress)
    _add_lanes(page, draft, max(clocks, draft.makespan) or 1, puzzle.costs.unit)
    for stage in sorted({action.stage for action in to_do}):
        page.shapes.append(Text(MARGIN, page.y + _ROW / 2, f"stage {stage}", bold=True))
        own = (action for action in to_do if action.stage == stage)
        for line in in_lines(own, lambda _: _CHOICE, WIDTH - MARGIN - LABELS, gap=3):
            for column, action in enumerate(line):
                role = TASK_ROLES[action.kind] if draft.is_ready(action) else None
                x, ink = LABELS + column * (_CHOICE + 3), f"on_{role}" if role else "muted"
                middle = x + _CHOICE / 2, page.y + _ROW / 2
                page.shapes.append(Box(x, page.y, _CHOICE, _ROW, role, role or "memory", radius=5))
                page.shapes.append(Text(*middle, label_of(draft, action), ink, 11, "middle"))
            page.y += _ROW + _GAP
    page.y += _GAP
    page.note(costs_in_words(puzzle, may_split=True))
    return page.drawing()


def _add_lanes(page: Page, draft: Draft, end: float, unit: str) -> None:
    top = page.y + RULER
    tops = [top + rank * (_ROW + _GAP) for rank in range(len(draft.free_at))]
    scale = TimeScale(0, end, LABELS, WIDTH - MARGIN - 8, top, tops[-1] + _ROW)
    for rank, y in enumerate(tops):
        page.shapes.append(Text(MARGIN, y + _ROW / 2, f"rank {rank}", bold=True))
        page.shapes.append(Box(scale.left, y, scale.right - scale.left, _ROW, "panel"))
    page.shapes += ruler(scale, unit)

    def fits(size: int) -> bool:
        return all(
            text_width(label_of(draft, action), size) + 2 <= scale.x(stop) - scale.x(start)
            for action, (start, stop) in draft.spans.items()
            if stop > start
        )

    # One size for all, or some kinds would have labels and others none.
    size = next(filter(fits, (11, 10, 9, 8)), 8)
    for action, span in draft.spans.items():
        (left, right), y = map(scale.x, span), tops[draft.rank_of(action)]
        role, label = TASK_ROLES[action.kind], label_of(draft, action)
        page.shapes.append(Box(left, y, right - left, _ROW, role, "background", radius=4))
        if text_width(label, size) <= right - left:
            middle = (left + right) / 2
            page.shapes.append(Text(middle, y + _ROW / 2, label, f"on_{role}", size, "middle"))
    page.y = scale.bottom + 18
