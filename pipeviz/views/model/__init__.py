"""The cut: a row for each stage with its blocks, and between the rows what crosses."""

from collections.abc import Sequence
from functools import partial

from pipeviz.trace.cut import Block, Crossing, Cut
from pipeviz.trace.wording import counted, format_bytes, format_work
from pipeviz.views.drawing.geometry import moved
from pipeviz.views.drawing.lettering import in_lines, shortened, text_width
from pipeviz.views.drawing.page import MARGIN, WIDTH, Key, Page, fill_key
from pipeviz.views.drawing.shapes import Box, Drawing, Shape, Text
from pipeviz.views.looks import line, line_key
from pipeviz.views.marks import mark
from pipeviz.views.model.blocks import block_shapes
from pipeviz.views.model.figures import bytes_of, listing, tensor_name, with_bytes, work_of
from pipeviz.views.model.skips import Skips

_BLOCKS = MARGIN + 74  # where the blocks begin, after the stage's name
_BAR, _COLUMN = 62, 150  # the longest bar, and a bar with its figure
_PADDING, _LINE = 5, 15
_WIDTH_PER_STAGE, _WIDEST = 135, 1380  # a taller picture is wider too, to suit a slide
_MOST_TENSORS = 8
_FEW_STAGES = 8  # with more, a block gets one line and not two


def model_drawing(cut: Cut) -> Drawing:
    """The shapes of `plot_model`."""
    stages = [[each for each in cut.blocks if each.stage == j] for j in range(len(cut.devices))]
    work = [work_of(blocks) or 0 for blocks in stages] if work_of(cut.blocks) is not None else []
    compact = len(stages) > _FEW_STAGES
    skips = Skips([each for each in cut.crossings if each.is_skip])
    rows_width = max(min(_WIDTH_PER_STAGE * len(stages), _WIDEST - skips.width), WIDTH)
    right = rows_width - MARGIN  # where a row ends; the skips run further right
    page = Page(rows_width + skips.width, f"{cut.model} · {counted(len(stages), 'stage')}")
    page.heading(_subtitle(cut), _imbalance(work))

    weights_at = right - _COLUMN * (2 if work else 1)
    work_at = weights_at + _COLUMN
    titles = {"blocks, in the order that they run": _BLOCKS, "weights": weights_at}
    titles |= {"work of a forward": work_at} if work else {}
    page.shapes += [Text(x, page.y + 6, title, "muted", 11) for title, x in titles.items()]
    page.y += 16

    middles = []
    for stage, blocks in enumerate(stages):
        if stage:
            _add_boundary(page, cut.crossings, stage, right, compact)
        boxes, height = block_shapes(blocks, weights_at - _BLOCKS - 14, compact)
        row = max(height + (_PADDING if compact else 2 * _PADDING), skips.height(stage))
        middles.append(y := page.y + row / 2)
        page.shapes.append(Box(MARGIN, page.y, right - MARGIN, row, "panel", "grid", radius=6))
        page.shapes += _stage_name(cut, stage, y, compact)
        page.shapes += moved(boxes, _BLOCKS, y - height / 2)
        weights = cut.stage_weight_bytes
        page.shapes += _bar(
            weights_at, y, weights, stage, "parameters", format_bytes(weights[stage])
        )
        if work:
            page.shapes += _bar(work_at, y, work, stage, "forward", format_work(work[stage]))
        page.y += row
    page.shapes += skips.shapes(right, middles)

    page.y += 10
    page.legend(_keys(cut))
    for note in _notes(cut, has_work=bool(work)):
        page.note(note)
    return page.drawing()


def _subtitle(cut: Cut) -> str:
    parts = [counted(len(cut.blocks), "block")]
    if len(set(cut.devices)) == 1:
        parts.append(f"on {cut.devices[0].replace('cpu', 'CPU')}")
    if cut.rows is not None:
        parts.append(f"work and bytes for a batch of {counted(cut.rows, 'row')}")
    return " · ".join(parts)


def _imbalance(work: Sequence[int]) -> str:
    """The stage with the most work sets the pace of a pipeline."""
    if len(work) < 2 or not sum(work):
        return ""
    ratio = max(work) * len(work) / sum(work)
    if ratio < 1.005:
        return "the stages share the work evenly"
    return f"stage {work.index(max(work))} has the most work: {ratio:.2f} × the mean"


def _stage_name(cut: Cut, stage: int, y: float, compact: bool) -> list[Shape]:
    x, name, device = MARGIN + 10, f"stage {stage}", cut.devices[stage]
    if len(set(cut.devices)) == 1:
        return [Text(x, y, name, bold=True)]
    apart, size = (5.5, 9) if compact else (7, 10)
    below = Text(x, y + apart, shortened(device, _BLOCKS - x - 4, size), "muted", size)
    return [Text(x, y - apart, name, size=size + 2, bold=True), below]


def _bar(x: float, y: float, values: Sequence[int], at: int, fill: str, label: str) -> list[Shape]:
    """One stage's value as a bar, on the scale of all stages, and in words."""
    length = _BAR * values[at] / (max(values) or 1)
    return [
        Box(x, y - 6, max(length, 1), 12, fill, radius=2, tip=f"stage {at}: {label}"),
        Text(x + length + 5, y, label, size=11),
    ]


def _add_boundary(
    page: Page, crossings: Sequence[Crossing], stage: int, right: float, compact: bool
) -> None:
    """The gap above a stage: an arrow with what it is handed, and the sum of the skips."""
    here = [each for each in crossings if each.source < stage <= each.destination]
    direct = [each for each in here if not each.is_skip]
    skips = [each for each in here if each.is_skip]
    height = 20 if compact else 26
    x, y, end = float(_BLOCKS), page.y + height / 2, right - 8
    if skips:
        words = with_bytes(f"and {counted(len(skips), 'skip')}", bytes_of(skips))
        page.shapes.append(Text(end, y, words, "blue", 11, "end", tip=listing(skips)))
        end -= text_width(words, 11) + 16
    if (total := bytes_of(direct)) is not None:
        page.shapes.append(Text(x, y, format_bytes(total), size=11, bold=True))
        x += text_width(format_bytes(total), 11, bold=True) + 10
    if direct:
        lines = _tensor_lines(direct, end - x)
        for at, words in enumerate(lines):
            page.shapes.append(Text(x, y + _LINE * at, words, "muted", 11, tip=listing(direct)))
        height += _LINE * (len(lines) - 1)
        top, bottom = (MARGIN + 32, page.y + 2), (MARGIN + 32, page.y + height - 2)
        page.shapes += line("data", (top, top, bottom, bottom))
    page.y += height


def _tensor_lines(crossings: Sequence[Crossing], width: float) -> list[str]:
    """The tensors, the largest first. One alone needs no size, as the sum stands before it."""
    ranked = sorted(crossings, key=lambda each: -(each.bytes or 0))
    shown, rest = ranked[:_MOST_TENSORS], ranked[_MOST_TENSORS:]
    parts = [with_bytes(tensor_name(each), each.bytes if ranked[1:] else None) for each in shown]
    if rest:
        parts.append(with_bytes(f"{len(rest)} more", bytes_of(rest)))
    width_of = partial(text_width, size=11)
    return list(map(" · ".join, in_lines(parts, width_of, width, width_of(" · "))))


def _keys(cut: Cut) -> list[Key]:
    keys = []
    if len({bool(block.weight_bytes) for block in cut.blocks}) > 1:
        keys.append(fill_key("operator", "has weights", "forward"))
        keys.append(fill_key("background", "has none", "memory"))
    if any(not each.is_skip for each in cut.crossings):
        keys.append(line_key("data", "copied to the next stage"))
    if any(each.is_skip for each in cut.crossings):
        keys.append(Key(mark("portal_blue", 0, 0), "a skip enters its portal"))
        keys.append(Key(mark("portal_orange", 0, 0), "a skip leaves its portal"))
    return keys


def _notes(cut: Cut, has_work: bool) -> list[str]:
    notes = []
    if tied := _ties(cut.blocks):
        more = f", and {len(tied) - 3} more" if len(tied) > 3 else ""
        notes.append(
            f"Tied weights count on each stage that uses them: {', '.join(tied[:3])}{more}."
        )
    if not has_work:
        notes.append("To see work and bytes, give a batch: pv.plot_model(pipe, batch).")
    return notes


def _ties(blocks: Sequence[Block]) -> list[str]:
    tied = (each for each in blocks if each.tied_to not in (None, each.name))
    return list(dict.fromkeys(f"{each.name} with {each.tied_to}" for each in tied))
