import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

import pipeviz as pv
from pipeviz.cli import main


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(Path(__file__).parent / "trace" / "version_1.json", "run.json")
    pv.Schedule.named("gpipe", 3, 4).to_csv("first.csv")
    pv.Schedule.named("zb_h1", 3, 4).to_csv("second.CSV")
    Path("cut.json").write_text('{"format": "pipeviz-trace", "ver')
    Path("huge.csv").write_text("0F0,0F999999999")


def pipeviz(arguments):
    return CliRunner().invoke(main, arguments.split(), catch_exceptions=False)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("first.csv -o a.svg", b"18 clocks"),
        ("first.csv --checkpoint except_last -o new/a.svg", b"21 clocks"),
        ("first.csv second.CSV -o a.svg", b"first against second"),
        ("first.csv -o a.png --window 2 9 --theme dark", b"\x89PNG"),
        ("first.csv -o a.pdf --view memory", b"%PDF"),
        ("first.csv -o a.html", b"<script>"),
        ("run.json -o a.svg", b"Failed in 0F0"),
        ("run.json -o a.svg --pass 2 --axis measured", b"Measured axis"),
        ("run.json -o a.html --pass 1 --view portals", b"<svg"),
        ("run.json -o a.svg --pass 1 --detail plumbing", b"Autograd graph"),
        ("run.json -o a.svg --pass 0", b"Fork"),
        ("run.json -o a.html --pass 1 --detail plumbing", b"<svg"),
        ("run.json -o a.dot --pass 1 --detail ops --stage 0 --microbatch 0", b"TanhBackward0"),
    ],
)
def test_render(arguments, expected):
    result = pipeviz(f"render {arguments}")
    assert result.exit_code == 0, result.output
    assert expected in Path(result.output.split()[-1]).read_bytes()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("missing.json -o a.svg", "missing.json: No such file"),
        ("cut.json -o a.svg", "cut.json: it is truncated"),
        ("huge.csv -o a.svg", "huge.csv: row 1, column 2"),
        ("first.csv -o a.svg --view graph", "first.csv: this trace has no autograd graph"),
        ("first.csv -o a.jpg", "OUT must end in one of .svg, .png, .pdf, .html"),
        ("first.csv -o a.gif --view memory", ".svg, .png or .pdf"),
        ("run.json -o a.svg --pass 4", "no pass 4"),
        ("run.json -o a.svg --view memory --detail ops", "--detail does not apply"),
        ("run.json -o a.svg --checkpoint always", "only to a schedule CSV"),
        ("run.json first.csv -o a.svg --view memory", "shows one run"),
        ("run.json -o run.json", "one of the files to read"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(arguments, expected):
    before = set(Path().iterdir())
    result = pipeviz(f"render {arguments}")
    assert result.exit_code in (1, 2)
    assert expected in result.output.splitlines()[-1]
    assert set(Path().iterdir()) == before


@pytest.mark.parametrize("encoding", ["cp1251", "cp1252", "cp437", "ascii", "utf-8"])
def test_no_character_is_too_much_for_the_output(encoding):
    environment = os.environ | {"PYTHONIOENCODING": f"{encoding}:strict"}
    for arguments, code in [("render first.csv -o 図é.svg", 0), ("render 図é.csv -o a.svg", 1)]:
        command = [sys.executable, "-m", "pipeviz", *arguments.split()]
        done = subprocess.run(command, capture_output=True, env=environment)
        assert (done.returncode, b"Traceback" in done.stderr) == (code, False)
        assert len((done.stdout + done.stderr).splitlines()) == 1


def test_the_summarys_signs_get_look_alikes(monkeypatch):
    def run_demo(_):
        print(repr(summary), "Привет caf\udce9")

    summary = pv.simulate(pv.Schedule.named("gpipe", 3, 4)).summary()
    monkeypatch.setitem(sys.modules, "pipeviz.workshop.demo", SimpleNamespace(run_demo=run_demo))
    output = CliRunner(charset="cp1251").invoke(main, ["demo"], catch_exceptions=False).output
    assert "÷" in repr(summary)
    plain = repr(summary).replace("÷", "/").replace("×", "x").replace("−", "-")
    assert output == f"{plain} Привет caf\\udce9\n"


def test_render_imports_no_torch():
    script = (
        "import runpy, sys\n"
        "sys.modules['torch'] = None\n"
        "for rest in ('a.html', 'a.png', 'a.svg --view graph', 'b.svg --view portals'):\n"
        "    sys.argv[1:] = f'render run.json --pass 1 -o {rest}'.split()\n"
        "    try:\n"
        "        runpy.run_module('pipeviz', run_name='__main__')\n"
        "    except SystemExit as end:\n"
        "        assert end.code == 0\n"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.count("Wrote") == 4, result.stderr
