"""A scene is all that the explorer shows of a trace, worked out here and packed for the browser.

It holds columns, not objects, and each distinct sentence once, so that 131,072 tasks stay small.
``web/scene.d.ts`` describes it.
"""

import gzip
from base64 import b64encode
from typing import Any

from pipeviz.trace.axes import AXES
from pipeviz.trace.bulk import collector_paused
from pipeviz.trace.explanations.nodes import NodeExplainer
from pipeviz.trace.explanations.sentences import rank_names
from pipeviz.trace.file_format import to_json
from pipeviz.trace.layer_table import LayerTable
from pipeviz.trace.marked.notes import marked_notes
from pipeviz.trace.playback import Playback
from pipeviz.trace.trace import Trace
from pipeviz.trace.wording import BUBBLE_DEFINITION, run_subtitle, run_title
from pipeviz.views.captions import failure_note
from pipeviz.views.drawing.theme import PATTERNS, TASK_ROLES, TILES
from pipeviz.views.labelling import PLAIN, Labelling
from pipeviz.views.scene.axis import axis_columns
from pipeviz.views.scene.diagrams import diagnosis_diagrams, graph_diagrams
from pipeviz.views.scene.events import Table, event_columns, portal_notes, visit_columns
from pipeviz.views.scene.modules import folded_graphs
from pipeviz.views.scene.timeline import marks_and_keys, special_tasks

# Earlier passes come along while there are at most this many, with this many events in all.
_MAX_PASSES = 8
_MAX_EVENTS = 12_000


@collector_paused()
def pack_scene(trace: Trace, labelling: Labelling = PLAIN) -> str:
    """The trace's scene as JSON, gzipped, in base 64."""
    count = max(len(trace.runs), 1)
    table = LayerTable()
    passes = [
        {
            "index": index,
            **_describe_pass(
                trace if index == count - 1 else Trace([trace.runs[index]]), table, labelling
            ),
        }
        for index in shown_passes(trace)
    ]
    scene = {
        "passes": passes,
        "passCount": count,
        "modules": list(table.rows),
        "sources": list(table.sources),
        "diagnosis": diagnosis_diagrams(trace, labelling),
        "opensOn": "diagnosis" if trace.run.across_processes else "tasks",
        "taskRoles": TASK_ROLES,
        "patterns": {role: TILES[pattern] for role, pattern in PATTERNS.items()},
        "bubbleDefinition": f"The bubble fraction: {BUBBLE_DEFINITION}",
    }
    return b64encode(gzip.compress(to_json(scene), compresslevel=5, mtime=0)).decode()


def shown_passes(trace: Trace) -> list[int]:
    """The passes that fit in a scene: the last, the latest that failed, and those before them."""
    runs = trace.runs
    if not runs:
        return [0]
    failed = [index for index, run in enumerate(runs) if run.failure]
    chosen = {len(runs) - 1, *failed[-1:]}
    for index in reversed(range(len(runs))):
        more = chosen | {index}
        if len(more) > _MAX_PASSES or sum(len(runs[at].events) for at in more) > _MAX_EVENTS:
            break
        chosen = more
    return sorted(chosen)


def _describe_pass(trace: Trace, table: LayerTable, labelling: Labelling) -> dict[str, Any]:
    run = trace.run
    playback, sentences, facts = Playback(run), Table(), Table()
    one_axis = run.is_simulated or not trace.tasks()
    nodes = NodeExplainer(run) if run.source == "model" else None
    events = event_columns(playback, nodes, sentences, facts)
    offered = ["clock"] if one_axis else AXES
    axes = {
        axis: axis_columns(trace, axis, playback, nodes, sentences, labelling) for axis in offered
    }
    return {
        "title": run_title(run) if labelling.title is None else labelling.title,
        "subtitle": run_subtitle(run),
        "numberFrom": labelling.number_from,
        "failure": run.failure and labelling.text(failure_note(run.failure)),
        "warnings": marked_notes(run),
        "rankNames": list(map(labelling.text, rank_names(run))) if trace.tasks() else [],
        "stages": [
            {
                "device": stage.device,
                "layers": table.add(stage.layers),
                "glue": table.add(stage.glue),
            }
            for stage in run.stages
        ],
        "memoryUnit": "bytes" if run.holdings else "micro-batches",
        "events": events,
        "portals": portal_notes(run, labelling),
        "axes": axes,
        "sentences": [labelling.text(str(template)) for template in sentences],
        "facts": list(facts),
        "diagrams": graph_diagrams(trace, labelling),
        "ops": folded_graphs(trace),
        "visits": visit_columns(playback, trace.tasks()),
        **marks_and_keys(run),
        **special_tasks(run),
    }
