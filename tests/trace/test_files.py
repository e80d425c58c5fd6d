import gzip
import json
import random
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeviz as pv
from pipeviz.trace import file_format
from pipeviz.trace.axes import AXES
from pipeviz.trace.run import Failure, Layer, Run, Stage
from pipeviz.views.display import mimebundle
from tests.schedules.helpers import legal_schedules

# A real recording: hand-made code, then pipe(x) with a skip, a zb_h1 step, and a call that failed.
# Every later release must read this file, so never write it again.
VERSION_1 = Path(__file__).with_name("version_1.json")
DATA = VERSION_1.read_bytes()
# The same goes for this one: an ordinary class with a skip, by pipe(x) and then by a zb_h1 step.
VERSION_2 = Path(__file__).with_name("version_2.json")
# And for this: a plain model, marked tasks, two copies, and simulated steps with stashed weights.
VERSION_2_MORE = Path(__file__).with_name("version_2_every_source.json")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my run.json"


def test_a_version_1_file_still_means_the_same():
    handmade, autograd, step, failed = pv.load(VERSION_1).passes
    assert [event.kind for event in handmade.events] == ["fork", "join", "join", "fork"]
    assert (autograd.summary().makespan, autograd.summary().peak_bytes) == (10, (160, 176))
    assert sum(edge.kind == "portal" for edge in autograd.graph.edges) == 2
    order = [str(task.action) for task in step.tasks() if task.rank == 1]
    assert order == ["1F0", "1R0", "1I0", "1F1", "1I1", "1W0", "1W1"]
    assert (str(failed.failure.action), failed.failure.layer) == ("0F0", "0")


def test_a_version_2_file_still_means_the_same():
    autograd, step = pv.load(VERSION_2).passes
    assert autograd.summary().makespan == 13
    assert sum(edge.kind == "portal" for edge in autograd.graph.edges) == 2
    assert autograd.run.stages == step.run.stages
    assert [len(stage.layers) for stage in step.run.stages] == [2, 1, 1]
    for number, layer in enumerate(layer for stage in step.run.stages for layer in stage.layers):
        assert (layer.name, layer.type) == (f"blocks.{number}", "Block")
        assert "self.linear(x).tanh()" in layer.source
        assert [(child.name, child.type) for child in layer.children] == [("linear", "Linear")]
    (glue,) = step.run.stages[2].glue
    assert (glue.name, glue.type) == ("", "Net") and "+ early" in glue.source


def test_the_other_sources_of_version_2_still_mean_the_same():
    model, marked, chimera, stashed = pv.load(VERSION_2_MORE).passes
    assert len(model.graph.visits) == 10 and not model.tasks()
    assert [str(task.action) for task in marked.tasks()][:4] == ["0F0", "1F0", "1B0", "0B0"]
    assert [str(task.action) for task in chimera.tasks() if task.rank == 0][:2] == ["0F0", "1F1"]
    assert (stashed.summary().peak_bytes, stashed.summary().peak_versions) == ((200, 100), (2, 1))


@pytest.mark.parametrize(
    "sample", [VERSION_1, VERSION_2, VERSION_2_MORE], ids=lambda path: path.stem
)
@pytest.mark.parametrize("name", ["run.json", "run.json.gz", "run"])
def test_a_recording_comes_back_equal(tmp_path, name, sample):
    trace = pv.load(sample)
    trace.save(str(tmp_path / name))
    assert pv.load([tmp_path / name]).runs == trace.runs
    assert (tmp_path / name).read_bytes().startswith(b"{") != name.endswith(".gz")


@settings(max_examples=25)
@given(legal_schedules(), st.floats(0, 1e9), st.sampled_from(["never", "always"]))
def test_a_simulation_comes_back_equal(path, schedule, cost, mode):
    trace = pv.simulate(schedule, pv.Costs([cost] * schedule.stages, transfer=0.1), mode)
    trace.save(path)
    assert pv.load(path).runs == trace.runs
    assert pv.load(path).summary() == trace.summary()


def test_a_models_layers_are_written_once_however_many_steps_there_are(path):
    one, other = (
        Run("step", stages=(Stage(0, "cpu", (Layer("0", "Big", source=letter * 10_000),)),))
        for letter in "ab"
    )
    pv.Trace([one, other] * 50).save(path)
    assert path.stat().st_size < 50_000
    assert pv.load(path).runs == (one, other) * 50


def test_a_class_has_its_source_written_once_wherever_it_is_used(path):
    inner = [Layer(name, "Linear", f"Linear({name})", "code of Linear") for name in "qkv"]
    blocks = [Layer(f"h.{n}", "Block", "", "code of Block", (*inner,)) for n in range(4)]
    glue = (Layer("", "Net", source="code of Net"),)
    run = Run(
        "step", stages=(Stage(0, "", (*blocks[:2],), glue), Stage(1, "", (*blocks[2:],), glue))
    )
    pv.Trace([run]).save(path)
    assert pv.load(path).run == run
    for words in "code of Linear", "code of Block", "code of Net", "Linear(q)":
        assert path.read_text().count(words) == 1


def test_version_1_keeps_its_layers_in_the_runs_or_points_to_an_earlier_run(path):
    document = json.loads(DATA)
    run = document["runs"][1]
    bare = run | {"stages": [stage | {"layers": []} for stage in run["stages"]]}
    document["runs"] = [run, bare, document["runs"][0]]
    path.write_text(json.dumps(document | {"same_layers": {"1": 0}}))
    written = [[tuple(layer.values()) for layer in stage["layers"]] for stage in run["stages"]]
    assert "def forward" in written[0][0][3]
    for loaded in pv.load(path).runs[:2]:
        assert written == [
            [(layer.name, layer.type, layer.text, layer.source) for layer in stage.layers]
            for stage in loaded.stages
        ]
    for wrong in ({"1": 1}, {"100": 0}, {"2": -1}, {"2": 0}):
        path.write_text(json.dumps(document | {"same_layers": wrong}))
        with pytest.raises(ValueError, match=r"my run\.json: it is inconsistent"):
            pv.load(path)


def test_an_empty_trace_and_text_that_is_not_unicode(path):
    pv.Trace().save(path)
    assert pv.load(path).runs == ()
    pv.Trace([Run("handmade", failure=Failure("no file é\udcff"))]).save(path)
    assert pv.load(path).failure.error == "no file é?"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_file_that_went_through_an_editor(path, encoding):
    document = json.loads(DATA) | {"comment": "fields of the future are ignored"}
    text = json.dumps(document, indent=2, sort_keys=True).replace("\n", "\r\n")
    path.write_bytes(f"\r\n{text}".encode(encoding))
    assert pv.load(path).runs == pv.load(VERSION_1).runs


def edited(where, value):
    """The sample with one value replaced; `where` is a path from its second run."""
    document = json.loads(DATA)
    *parents, last = (int(key) if key.isdigit() else key for key in where.split("."))
    container = document["runs"][1]
    for key in parents:
        container = container[key]
    container[last] = value
    return json.dumps(document).encode()


def with_modules(*children, stages=({"layers": [0]},), source=0):
    """A file of one stage, and a module for each of these lists of children."""
    modules = [{"name": "a", "type": "A", "source": source, "children": each} for each in children]
    runs = [{"source": "step", "stages": [{"rank": 0}]}]
    heading = {"format": "pipeviz-trace", "version": 2, "runs": runs, "sources": [""]}
    return json.dumps(heading | {"modules": modules, "stage_layers": {0: stages}}).encode()


BAD = {
    "it is empty": b" \n",
    "truncated or damaged": DATA[:-100],
    "truncated gzip": gzip.compress(DATA)[:-100],
    "damaged: ": DATA.replace(b"Linear", b"\xff\xfe"),
    "neither a pipeviz trace": b'{"cells": []}',
    "nor a torch.profiler file": b"\x80\x04\x95 a pickle",
    "version 3, newer.*upgrade": b'{"format": "pipeviz-trace", "version": 3, "runs": 0}',
    "version is None": b'{"format": "pipeviz-trace"}',
    "missing required field `runs`": b'{"format": "pipeviz-trace", "version": 1}',
    "it is nested too deeply": b'{"a":' * 1_000_000,
    "settings are nested too deeply": edited("settings.x", json.loads("[" * 40 + "]" * 40)),
    r"runs\[1\].events\[0\].kind": edited("events.0.kind", "sideways"),
    "in run 1, event 0 names stage 7": edited("events.0.stage", 7),
    "names micro-batch -1": edited("events.0.microbatch", -1),
    "ends before it starts": edited("events.0.end", -1),
    "starts before the event listed ahead": edited("events.3.start", 0),
    "time beyond": edited("events.0.end", 1e300),
    "names node 999": edited("events.0.node", 999),
    "details of event 0.*shapes": edited("events.0.details.shapes", "wide"),
    "ranks of the stages": edited("stages.1.rank", 999_999_999),
    "5,000 stages": edited("stages", [{"rank": 0}] * 5000),
    "stages × micro-batches": edited("microbatches", 999_999_999),
    "edge 0 joins": edited("graph.edges.0", [0, 999, "data"]),
    "cycle": edited("graph.edges.0", [0, 0, "data"]),
    "holding 0 has an impossible size": edited("holdings.0.bytes", -1),
    "the failure names stage 2": edited("failure", {"error": "", "action": [2, "F", 0]}),
    "costs are wrong": edited("settings.costs", {"forward": [1]}),
    "names a module that is not there": with_modules([], stages=[{"glue": [-1]}]),
    "stages that run 0 does not have": with_modules([], stages=[{}, {}]),
    "module 0 names source 1": with_modules([], source=1),
    "module 1 has a child that does not come before": with_modules([], [1]),
    "module 10 holds too much": with_modules([], *([n, n] for n in range(60))),
    "module 17 holds too much": with_modules([], *([n] for n in range(60))),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_file_gets_one_message_that_names_it(path, message):
    path.write_bytes(BAD[message])
    with pytest.raises(ValueError, match=f"my run.json.*{message}") as caught:
        pv.load(path)
    assert type(caught.value) is ValueError and "\n" not in str(caught.value)


@pytest.mark.parametrize(("limit", "message"), [("MAX_EVENTS", "events"), ("MAX_BYTES", "large")])
def test_limits_hold_both_ways_and_a_refused_save_keeps_the_old_file(
    path, monkeypatch, limit, message
):
    trace = pv.load(VERSION_1)
    path.write_text("old")
    monkeypatch.setattr(file_format, limit, 10)
    with pytest.raises(ValueError, match=message):
        pv.load(VERSION_1)
    with pytest.raises(ValueError, match="passes"):
        trace.save(path)
    assert path.read_text() == "old"


def test_mistaken_calls(tmp_path):
    with pytest.raises(FileNotFoundError):
        pv.load(tmp_path / "missing.json")
    with pytest.raises(ValueError, match="no files"):
        pv.load([])
    with pytest.raises(TypeError, match="paths"):
        pv.load(0)
    with pytest.raises(ValueError, match="load it by itself"):
        pv.load(VERSION_1, VERSION_1)
    with pytest.raises(ValueError, match=r"pv\.explore"):
        pv.Trace().save(tmp_path / "run.html")
    pv.Schedule.named("gpipe", 2, 2).to_csv(tmp_path / "a.csv")
    with pytest.raises(ValueError, match="from_csv"):
        pv.load(tmp_path / "a.csv")


@given(st.integers(0, len(DATA) - 1), st.integers(0, 9), st.binary(max_size=4))
def test_damaged_bytes_load_or_are_refused(path, start, removed, inserted):
    path.write_bytes(DATA[:start] + inserted + DATA[start + removed :])
    try:
        assert len(pv.load(path).runs) <= 4
    except ValueError as error:
        assert path.name in str(error)


ODD_VALUES = [None, True, 0, 1, -1, 2, 0.5, 1e-300, 1e17, 2**62, "", "</script>$x\0", [], {}]


def places(value):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key
        yield from places(value[key])


def mutate(run, rng):
    """Drop a value, or replace it with an odd one or with one from the same field elsewhere."""
    by_field = {}
    for container, key in places(run):
        by_field.setdefault(key, []).append((container, key))
    alike = rng.choice(list(by_field.values()))
    (container, key), (other, _) = rng.choice(alike), rng.choice(alike)
    match rng.randrange(3):
        case 0:
            del container[key]
        case 1:
            container[key] = rng.choice(ODD_VALUES)
        case 2:
            container[key] = json.loads(json.dumps(other[key]))


def loadable_mutant(seed, path):
    """A run of the sample after many random edits, each kept only if the file still loads."""
    rng = random.Random(seed)
    document = json.loads(DATA)
    text = json.dumps(
        document | {"runs": [rng.choice(document["runs"][:3] * 2 + document["runs"])]}
    )
    for _ in range(25):
        document = json.loads(text)
        mutate(document["runs"][0], rng)
        path.write_text(json.dumps(document))
        with suppress(ValueError):
            pv.load(path)
            text = path.read_text()
    path.write_text(text)
    return pv.load(path)


@pytest.mark.parametrize("seed", range(25))
def test_whatever_loads_can_be_shown_by_every_view(path, seed):
    trace = loadable_mutant(seed, path)
    assert str(trace) and "text/html" in mimebundle(trace)
    if trace.tasks():
        trace.to_perfetto(path)
        assert "<svg" in pv.compare(trace, trace).svg()
    for axis in AXES:
        for plot in (pv.plot_timeline, pv.plot_memory, pv.plot_portals):
            assert "<svg" in plot(trace, axis).svg()
    if trace.graph.nodes:
        for detail in ("tasks", "plumbing"):
            assert "<svg" in pv.plot_graph(trace, detail).svg()
        pv.plot_graph(trace, "ops").save(path.with_suffix(".dot"))
