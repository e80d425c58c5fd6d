"""Files shaped like the profiler's, with known times. tests/distributed reads real ones."""

import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeviz as pv

AUTOGRAD = "autograd::engine::evaluate_function: AddmmBackward0"


def span(name, start, end, cat=None, **args):
    cat = cat or ("cpu_op" if "::" in name else "user_annotation")
    return {"ph": "X", "cat": cat, "name": name, "ts": start, "dur": end - start, "args": args}


def profile(rank, spans, world_size=2, base=1_790_000_000 * 10**9, **job):
    return {
        "distributedInfo": {"rank": rank, "world_size": world_size, **job},
        "baseTimeNanoseconds": base,
        "traceEvents": [{"ph": "M", "name": "process_name"}, *spans],
    }


FIRST = [
    span("PP:0F0", 0, 100),
    span("PP:0SEND_F0", 100, 105),
    span("PP:0RECV_B0", 105, 110),
    span("gloo:recv", 107, 450),
    span("PP:0B0", 110, 650),
]
SECOND = [
    span("PP:1RECV_F0", 0, 5),
    span("gloo:recv", 2, 120),
    span("PP:1F0", 5, 220),
    span("PP:1B0", 230, 430),
]
TRUTH = {"0F0": (0, 100), "1F0": (120, 220), "1B0": (230, 430), "0B0": (450, 650)}


def later(spans, by):
    return [{**each, "ts": each["ts"] + by} for each in spans]


def times(trace):
    return {
        str(task.action): (round(task.start * 1e6), round(task.end * 1e6))
        for task in trace.tasks("measured")
    }


@pytest.fixture
def load(tmp_path):
    def load(*documents):
        paths = [tmp_path / f"file{number}.json" for number in range(len(documents))]
        for path, document in zip(paths, documents, strict=True):
            path.write_text(json.dumps(document))
        return pv.load(paths)

    return load


def test_the_wait_for_a_receive_is_idle_time(load):
    trace = load(profile(1, SECOND), profile(0, FIRST))
    assert times(trace) == TRUTH
    assert trace.summary("measured").bubble_fraction == pytest.approx(1 - 600 / 1300)
    assert [stage.rank for stage in trace.run.stages] == [0, 1]


def test_without_receive_events_a_task_starts_when_its_sender_ends(load):
    bare = [[each for each in spans if "PP:" in each["name"]] for spans in (FIRST, SECOND)]
    trace = load(profile(0, bare[0]), profile(1, bare[1]))
    assert times(trace) == TRUTH | {"1F0": (100, 220), "0B0": (430, 650)}


def test_each_file_counts_from_its_own_base_time(load):
    assert (
        times(load(profile(0, FIRST, base=10**9), profile(1, later(SECOND, 1e6), base=0))) == TRUTH
    )


def test_a_clock_that_is_seconds_ahead_is_brought_back(load):
    trace = load(profile(0, FIRST), profile(1, later(SECOND, 5e6)))
    assert times(trace) == TRUTH | {"1F0": (140, 240), "1B0": (250, 450)}


def test_each_step_is_a_pass(load):
    trace = load(profile(0, FIRST + later(FIRST, 900)), profile(1, SECOND + later(SECOND, 900)))
    assert [times(step) for step in trace.passes] == [TRUTH, TRUTH]


def test_a_pair_is_two_tasks_with_the_second_wait_between_them(load):
    first = [
        span("PP:0F0", 0, 10),
        span("PP:0RECV_B0", 10, 12),
        span("gloo:recv", 11, 70),
        span("PP:(0F1;0B0)OVERLAP_F_B", 12, 90),
        span("aten::linear", 13, 22),
        span(AUTOGRAD, 72, 88),
        span("PP:0B1", 110, 130),
    ]
    second = [
        span("PP:1F0", 10, 20),
        span("PP:1B0", 20, 65),
        span("PP:1F1", 65, 75),
        span("PP:1B1", 75, 100),
    ]
    found = times(load(profile(0, first), profile(1, second)))
    assert (found["0F1"], found["0B0"]) == ((12, 22), (70, 90))


def test_on_a_gpu_a_task_is_the_kernels_that_it_launched(load):
    spans = [
        span("PP:0F0", 0, 10),
        span("PP:0F0", 0, 900, "gpu_user_annotation"),
        span("PP:0B0", 10, 20),
    ]
    kernels = [(1, "ncclDevKernel", 2, 95), (2, "gemm", 100, 200), (12, "gemm", 500, 800)]
    for at, name, start, end in kernels:
        spans.append(span("cudaLaunchKernel", at, at + 1, "cuda_runtime", correlation=at))
        spans.append(span(name, start, end, "kernel", correlation=at))
    assert times(load(profile(0, spans, world_size=1))) == {"0F0": (0, 100), "0B0": (400, 700)}


def test_one_pipeline_of_a_larger_job_loads(load):
    job = {"world_size": 4, "pg_config": [{"ranks": [0, 1, 2, 3]}, {"ranks": [1, 3]}]}
    assert times(load(profile(1, FIRST, **job), profile(3, SECOND, **job))) == TRUTH


GPIPE_HEAD = [span("Forward 0", 0, 10), span("c10d::send", 8, 9)]
BACKWARDS = [span("PP:1B0", 0, 10), span("PP:1F0", 10, 20)]


@pytest.mark.parametrize(
    ("documents", "cause"),
    [
        ([profile(0, [span("aten::mm", 0, 1)])], "no pipeline spans.*Schedule1F1B"),
        ([profile(0, FIRST)], r"2 ranks.*only \[0\]"),
        ([profile(0, FIRST), profile(0, FIRST)], "two of these files come from rank 0"),
        ([profile(0, FIRST), profile(1, FIRST)], "stage 0 runs in two"),
        ([profile(0, GPIPE_HEAD), profile(1, GPIPE_HEAD)], "several pipelines"),
        ([{"traceEvents": SECOND}], "no file holds stage 0"),
        ([profile(0, FIRST + later(FIRST, 900)), profile(1, SECOND)], "different numbers of steps"),
        ([profile(0, FIRST), profile(1, BACKWARDS)], "before what it needs"),
        ([profile(0, [span("PP:0F999999999", 0, 1)], 1)], "0F0 is missing"),
        ([profile(0, [span("PP:999999999F0", 0, 1)], 1)], "no file holds stage 0"),
        ([profile(0, [span("PP:0F0", 5, 1)], 1)], "not a sound.*dur"),
        ([{"traceEvents": "many"}], "not a sound"),
    ],
)
def test_files_that_are_not_one_job_are_named(load, documents, cause):
    with pytest.raises(ValueError, match=rf"file0\.json.*{cause}"):
        load(*documents)


NAMES = ["PP:0F1", "PP:1W0", "PP:(1F0;1B0)OVERLAP_F_B", "Forward 0", "gloo:recv", AUTOGRAD]
VALUES = st.sampled_from([None, True, -1, 0, 1, 300, 1e300, 10**30, [], {}, [1], "kernel", *NAMES])


@settings(max_examples=400)
@given(st.data())
def test_a_damaged_profile_gives_a_sound_trace_or_one_message(load, data):
    documents = copy.deepcopy([profile(0, FIRST), profile(1, SECOND)])
    parts = [p for d in documents for p in (d, d["distributedInfo"], *d["traceEvents"])]
    for _ in range(data.draw(st.integers(1, 3))):
        part = parts[data.draw(st.integers(0, len(parts) - 1))]
        part[data.draw(st.sampled_from(sorted(part)))] = data.draw(VALUES)
    try:
        trace = load(*documents)
    except ValueError as error:
        assert "file" in str(error) and ".json" in str(error)
    else:
        for axis in ("clock", "measured", "projected"):
            assert all(0 <= task.start <= task.end for task in trace.tasks(axis))
            assert 0 <= trace.summary(axis).bubble_fraction <= 1
