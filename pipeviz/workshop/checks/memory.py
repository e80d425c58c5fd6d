"""Lesson 05: fit the lesson's GPT under a cap, in bytes that a real run held."""

from collections import Counter
from typing import Any

import pipeviz as pv
from pipeviz.workshop import models
from pipeviz.workshop.checks.running import listed, record_backward
from pipeviz.workshop.checks.verdict import Mistake, Verdict, exercise, whole_number

CAP_KIB, MOST_CLOCKS = 600, 30
POLICY_CAP_KIB = 2000
_MATRIX_PRODUCTS = ("aten.addmm.default", "aten.mm.default")


@exercise(
    "With checkpointing, a stage holds the activations of one micro-batch at a time, so smaller "
    "micro-batches lower the peak. But each one more adds clocks, each with its overhead."
)
def byte_cap(chunks: int, checkpoint: str) -> Verdict:
    """These settings must keep every rank under the cap, without taking too many clocks."""
    trace = _run(chunks=whole_number(chunks, least=1), checkpoint=checkpoint)
    peak, clocks = _peak_under(CAP_KIB, trace), trace.summary().makespan
    if clocks > MOST_CLOCKS:
        raise Mistake(
            f"It fits, in {peak:,.0f} KiB, but takes {clocks:g} clocks; {MOST_CLOCKS} are allowed.",
            pv.plot_timeline(trace),
        )
    return Verdict("right", f"The fullest rank holds {peak:,.0f} KiB, in {clocks:g} clocks.")


@exercise(
    "A Linear with a bias runs `torch.ops.aten.addmm.default`, and one without runs another "
    "operator. List those two, and nothing else that is large."
)
def selective_policy(policy: Any) -> Verdict:
    """Under `policy`, no Linear may multiply twice, and every rank must stay under the cap."""
    trace = _run(chunks=4, checkpoint="always", recompute_policy=[] if policy is None else policy)
    rerun: Counter[str] = Counter()
    for event in trace.events:
        rerun.update(event.details.get("rerun", {}))
    if repeated := [f"`{name}` {rerun[name]} times" for name in _MATRIX_PRODUCTS if rerun[name]]:
        raise Mistake(f"The recomputes still multiply matrices: {listed(repeated)}.")
    peak = _peak_under(POLICY_CAP_KIB, trace)
    return Verdict(
        "right",
        f"No Linear multiplies twice, and the fullest rank holds {peak:,.0f} KiB.",
        pv.plot_memory(trace),
    )


def _run(**settings: Any) -> pv.Trace:
    pipe = pv.GPipe(models.gpt(dropout=0.1), [2, 2, 2], devices="cpu", **settings)
    return record_backward(pipe, *models.gpt_batch(rows=32), models.gpt_loss)


def _peak_under(cap: int, trace: pv.Trace) -> float:
    peaks = trace.summary().peak_bytes or ()
    if (peak := max(peaks) / 1024) > cap:
        raise Mistake(
            f"Rank {peaks.index(max(peaks))} holds {peak:,.0f} KiB; the cap is {cap:,} KiB.",
            pv.plot_memory(trace),
        )
    return peak
