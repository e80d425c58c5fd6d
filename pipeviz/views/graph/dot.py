"""The graph as a DOT file, for other programs."""

from pipeviz.views.drawing.lettering import printable
from pipeviz.views.drawing.theme import FONTS, Theme
from pipeviz.views.graph.style import look_of, node_lines
from pipeviz.views.graph.subgraph import Subgraph, clusters, forward_of
from pipeviz.views.looks import LINES, LOOKS

# Graphviz reads backslashes and entities as markup, even between quotes.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def to_dot(subgraph: Subgraph, theme: Theme) -> str:
    """Every node and every edge, in Graphviz's language."""
    font = f'fontname={FONTS[0]} fontsize=11 fontcolor="{theme["ink"]}"'
    lines = [
        f'graph [bgcolor="{theme["background"]}" color="{theme["memory"]}" {font}]',
        f'node [shape=box style="rounded,filled" {font}]',
    ]
    for cell, members in clusters(subgraph).items():
        if cell:
            lines.append(f'subgraph cluster_{cell[0]}_{cell[1]} {{ label="task {forward_of(cell)}"')
        for index in members:
            node = subgraph.nodes[index]
            label = "".join(
                f"{printable(line).translate(_ESCAPES)}\\n" for line in node_lines(node)
            )
            fill, stroke, text = (theme[role] for role in LOOKS[look_of(node)][:3])
            colours = f'fillcolor="{fill}" color="{stroke}" fontcolor="{text}"'
            lines.append(f'n{index} [label="{label}" {colours}]')
        if cell:
            lines.append("}")
    for source, target, kind in subgraph.edges:
        stroke, weight, dash, _ = LINES[kind]
        look = f'color="{theme[stroke]}" penwidth={weight} style={dash}'
        lines.append(f"n{source} -> n{target} [{look}]")
    return "digraph autograd {\n" + "".join(f"\t{line}\n" for line in lines) + "}\n"
