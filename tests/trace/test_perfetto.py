import json
from collections import defaultdict
from itertools import pairwise

import pytest

import pipeviz as pv
from pipeviz.schedules.actions import Action
from pipeviz.trace.events import task_event
from pipeviz.trace.run import Run, Stage
from tests.trace.helpers import holding, measured


@pytest.fixture
def export(tmp_path):
    def export(trace, **options):
        trace.to_perfetto(tmp_path / "run.json", **options)
        records = defaultdict(list)
        for record in json.loads((tmp_path / "run.json").read_text())["traceEvents"]:
            records[record["ph"]].append(record)
        return records

    return export


def track(record):
    return record["pid"], record["tid"]


def test_each_rank_has_a_named_track_with_its_row(export):
    schedule = pv.Schedule.named("zb_v", 2, 4)
    records = export(pv.simulate(schedule))
    names = {r["pid"]: r["args"]["name"] for r in records["M"] if r["name"] == "process_name"}
    rows = defaultdict(list)
    for record in records["X"]:
        rows[names[record["pid"]]].append(record["name"])
    assert rows == {f"rank {r}": list(map(str, row)) for r, row in enumerate(schedule.rows)}
    assert len({track(record) for record in records["X"]}) == 2
    assert max(record["ts"] + record["dur"] for record in records["X"]) == 25_000


def test_arrows_join_each_task_to_the_one_that_it_feeds(export):
    records = export(pv.simulate(pv.Schedule.named("1f1b", 2, 2)))

    def around(end):
        (name,) = [
            r["name"]
            for r in records["X"]
            if track(r) == track(end) and r["ts"] <= end["ts"] < r["ts"] + r["dur"]
        ]
        return name

    heads = {record["id"]: record for record in records["f"]}
    arrows = {(around(tail), around(heads[tail["id"]])) for tail in records["s"]}
    assert arrows == {("0F0", "1F0"), ("0F1", "1F1"), ("1B0", "0B0"), ("1B1", "0B1")}
    assert all(tail["ts"] <= heads[tail["id"]]["ts"] for tail in records["s"])


def test_counters_show_micro_batches_in_flight_where_bytes_are_unknown(export):
    peaks = defaultdict(int)
    for record in export(pv.simulate(pv.Schedule.named("1f1b", 4, 8)))["C"]:
        peaks[record["pid"]] = max(peaks[record["pid"]], record["args"]["in_flight"])
    assert list(peaks.values()) == [4, 3, 2, 1]


def test_counters_show_bytes_where_they_were_recorded(export):
    held = holding("activations", 0, 1, 640, "0F0 end", "0B0 end")
    records = export(measured(("0F0", 0, 0.001), ("0B0", 0.002, 0.004), holdings=(held,)))
    steps = [(record["ts"], record["args"]["activations"]) for record in records["C"]]
    assert steps == [(0, 0), (1000, 640), (4000, 0)]


def test_tasks_that_overlap_never_share_a_track(export):
    trace = measured(
        *[("0F0", 0, 0.0010004), ("0F1", 0.0010004, 0.002)],
        *[("0B1", 0.002, 0.005), ("0B0", 0.004, 0.006)],
    )
    tracks = defaultdict(list)
    for record in export(trace)["X"]:
        tracks[track(record)].append(record)
    assert sorted(map(len, tracks.values())) == [1, 3]
    assert all(a["ts"] + a["dur"] <= b["ts"] for row in tracks.values() for a, b in pairwise(row))
    assert [record["dur"] for record in export(trace, axis="clock")["X"]] == [1e3, 1e3, 2e3, 2e3]


def test_a_trace_without_tasks_is_refused(export):
    with pytest.raises(ValueError, match="no pipeline tasks"):
        export(pv.Trace())


def test_an_error_that_is_not_unicode(tmp_path):
    event = task_event(Action(0, "F", 0), 0, 1, error="no file \udcff")
    pv.Trace([Run("step", "", (Stage(0),), 1, events=(event,))]).to_perfetto(tmp_path / "p.json")
    assert b"no file ?" in (tmp_path / "p.json").read_bytes()


def test_loading_an_export_says_what_to_load_instead(export, tmp_path):
    export(pv.simulate(pv.Schedule.named("1f1b", 2, 2)))
    with pytest.raises(ValueError, match=r"run\.json.*export for Perfetto.*trace\.save"):
        pv.load(tmp_path / "run.json")
