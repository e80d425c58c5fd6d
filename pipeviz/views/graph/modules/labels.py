"""What the box of a node, or of a closed module, says and how it looks."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from pipeviz.trace.graph import Node
from pipeviz.trace.saved_memory import saved_bytes
from pipeviz.trace.wording import counted, format_bytes
from pipeviz.views.drawing.lettering import name_range, shortened, shortened_name, text_width
from pipeviz.views.drawing.shapes import Box, Ref, Shape, Text
from pipeviz.views.graph.modules.tree import Fold, ModuleTree
from pipeviz.views.graph.style import look_of, node_lines
from pipeviz.views.looks import LOOKS

_NAME, _DETAIL = 12, 11  # font sizes
_HEIGHT, _SECOND_LINE = 24, 13
_PADDING, _SPACE = 10, 9
_WIDEST = 260  # of one phrase
_STACKING = 3  # from a repeat's box to each copy that shows behind it


class Phrase(NamedTuple):
    """Some words on a line."""

    text: str
    size: float = _DETAIL
    bold: bool = False


def relative(name: str, parent: str) -> str:
    """A module's name as seen from inside another."""
    return "" if name == parent else name.removeprefix(f"{parent}.")


def title(copies: Sequence[Fold], parents: Sequence[str]) -> list[Phrase]:
    """The name, class and count of a module. `parents` has each copy's surrounding module."""
    fold, name, count = copies[0], "", ""
    first, last = fold.copies[0], fold.copies[-1]
    if first.kind != "section":
        start = relative(first.name, parents[0])
        if fold.kind == "repeat":
            name = name_range(start, relative(last.name, parents[0]))
        elif (end := relative(copies[-1].name, parents[-1])) != start:
            name = f"{start} … {end}"
        else:
            name = start
    if fold.kind == "repeat":
        count = f"× {len(fold.parts)}" + " side by side" * fold.side_by_side
    phrases = [
        Phrase(shortened_name(name, _WIDEST, _NAME, bold=True), _NAME, bold=True),
        Phrase(shortened(first.type, _WIDEST, _NAME), _NAME, bold=not name),
        Phrase(count, _NAME + 1, bold=True),
    ]
    return [phrase for phrase in phrases if phrase.text]


def line_of(phrases: Sequence[Phrase], x: float, y: float, fill: str, ref: Ref) -> list[Shape]:
    """The phrases side by side, from `x` on."""
    shapes: list[Shape] = []
    for text, size, bold in phrases:
        shapes.append(Text(x, y, text, fill, size, bold=bold, ref=ref))
        x += text_width(text, size, bold) + _SPACE
    return shapes


def width_of(phrases: Sequence[Phrase]) -> float:
    return sum(text_width(*phrase) + _SPACE for phrase in phrases) - _SPACE


def copies_behind(fold: Fold, box: Box, ref: Ref) -> list[Shape]:
    """Two more boxes, which make a repeat's box or frame look like a stack."""
    steps = (2 * _STACKING, _STACKING) if fold.kind == "repeat" else ()
    return [replace(box, x=box.x + by, y=box.y - by, fill="background", ref=ref) for by in steps]


class Label:
    """The box of a fold that is not open. `copies` are all the folds that it stands for."""

    def __init__(self, tree: ModuleTree, copies: Sequence[Fold], parents: Sequence[str]) -> None:
        fold = self._fold = copies[0]
        self._tree, self._second = tree, list[Phrase]()
        if fold.kind == "node":
            self._of_node(tree.node_at(fold.start), title(copies, parents), parents[0])
        else:
            self._of_module(title(copies, parents))
        self.width = max(width_of(self._first), width_of(self._second)) + 2 * _PADDING
        self.height = _HEIGHT + _SECOND_LINE * bool(self._second)

    def shapes(self, x: float, y: float, ref: Ref) -> list[Shape]:
        """The box around (x, y)."""
        look = LOOKS[self.look]
        box = look.box(x, y, self.width, self.height)
        shapes = copies_behind(self._fold, box, ref)
        shapes.append(replace(box, ref=replace(ref, role="box"), tip=self.tip))
        if self._fold.kind != "node":  # a viewer fills this as the gradient goes through
            bar = Box(box.x + 3, box.y + box.height - 4.5, box.width - 6, 3, radius=1.5)
            shapes.append(replace(bar, ref=replace(ref, role="progress")))
        top, ref = box.y + _HEIGHT / 2, replace(ref, role="label")
        for row, phrases in enumerate((self._first, self._second)):
            left = x - width_of(phrases) / 2
            shapes += line_of(phrases, left, top + _SECOND_LINE * row, look.text, ref)
        return shapes

    def _of_node(self, node: Node, module: list[Phrase], parent: str) -> None:
        name, *details = node_lines(node)
        if node.kind == "leaf":
            is_phony = any(0 in tensor.shape for tensor in node.outputs)
            name = relative(node.label, parent) if node.label else "phony" if is_phony else "leaf"
            name = shortened_name(name or "leaf", _WIDEST, _NAME, bold=True)
        self.look = look_of(node)
        self.tip = "\n".join([name, *(line for line in details if not line.startswith("in "))])
        own = Phrase(shortened(name, _WIDEST, _NAME, bold=True), _NAME, bold=True)
        self._first = [*(Phrase(phrase.text, _NAME) for phrase in module[:1]), own, *_shape(node)]
        if node.label and node.kind != "leaf":
            self._first.insert(1, Phrase(shortened(node.label, _WIDEST, _DETAIL)))
        if node.saved:
            verb = "dropped" if self.look == "dropped" else "saves"
            names = list(dict.fromkeys(saved.name for saved in node.saved))
            what = ", ".join(names) if len(names) <= 2 else counted(len(node.saved), "tensor")
            size = saved_bytes(self._tree.graph, [self._tree.nodes[self._fold.start]])
            self._second = [Phrase(f"{verb} {what}" + f" · {format_bytes(size)}" * bool(size))]

    def _of_module(self, phrases: list[Phrase]) -> None:
        fold, tree = self._fold, self._tree
        nodes = list(map(tree.node_at, fold.places))
        if (each := fold.copies[0]).kind in ("section", "node"):
            what = nodes[0].name if each.kind == "node" else counted(each.size, "node")
            phrases = [Phrase(shortened(what, _WIDEST, _NAME), _NAME, bold=True), *phrases]
        is_dropped = any(saved.dropped for node in nodes for saved in node.saved)
        self.look = "checkpointed" if is_dropped else "module"
        self.tip = counted(fold.size, "node")
        self._first = [*phrases, *_shape(nodes[-1])]
        if size := saved_bytes(tree.graph, (tree.nodes[at] for at in fold.places)):
            self._first.append(Phrase(f"saves {format_bytes(size)}"))


def _shape(node: Node) -> list[Phrase]:
    """The shape of its first output that has one."""
    shapes = (tensor.shape for tensor in node.outputs if tensor.shape and 0 not in tensor.shape)
    return [Phrase(shortened(str(list(shape)), _WIDEST, _DETAIL)) for shape in shapes][:1]
