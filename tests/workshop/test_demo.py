import re
import sys

import pipeviz as pv
from pipeviz.workshop.demo import run_demo


def test_it_trains_and_names_every_file_that_it_writes(tmp_path, capsys):
    run_demo(tmp_path / "demo")
    output = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[-1] < losses[0] / 2

    written = {path.name for path in (tmp_path / "demo").iterdir()}
    assert written == set(re.findall(r"^  (\w+\.\w+) ", output, re.MULTILINE))
    assert {"explorer.html", "model.svg", "operators.svg", "portals.svg"} <= written
    assert str((tmp_path / "demo").resolve()) in output
    trace = pv.load(tmp_path / "demo" / "trace.json")
    assert trace.summary().makespan == 21
    assert any(event.kind == "portal_orange" for event in trace.events)
    assert trace.run.stages[0].glue[0].type == "UNet"


def test_it_works_without_graphviz_and_off_the_path(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("pipeviz.views.graph.layout_process._commands", list)
    run_demo(tmp_path)
    output = capsys.readouterr().out
    assert re.search("Left out operators.svg: .*Graphviz", output)
    assert not (tmp_path / "operators.svg").exists()
    assert (tmp_path / "explorer.html").exists() and (tmp_path / "plumbing.svg").exists()
    assert output.endswith(f'"{sys.executable}" -m pipeviz workshop\n')
