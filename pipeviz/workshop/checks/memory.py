"""Lesson 05: fit the lesson's GPT under a cap, in bytes that a real run held."""

import re
from typing import Any

import pipeviz as pv
from pipeviz.workshop import models
from pipeviz.workshop.checks.running import record_backward, with_commas
from pipeviz.workshop.checks.verdict import Mistake, Verdict, exercise, whole_number

CAP_KIB, MOST_CLOCKS = 600, 30
POLICY_CAP_KIB = 2000
_LINEARS = {
    "aten.addmm.default": "Each Linear with a bias",
    "aten.mm.default": "The last Linear, which has no bias,",
}
_EXPENSIVE = re.compile(r"mm\.|attention")  # attention multiplies matrices too


@exercise(
    "With checkpointing, a stage holds the activations of one micro-batch at a time, so smaller "
    "micro-batches lower the peak. But each one more adds clocks, each with its overhead."
)
def byte_cap(chunks: int, checkpoint: str) -> Verdict:
    """These settings must keep every rank under the cap, without taking too many clocks."""
    trace = _run(chunks=whole_number(chunks, least=1), checkpoint=checkpoint)
    if checkpoint == "never":
        why = "With no checkpoint, a stage holds the whole batch's activations, however it is cut."
    else:
        why = "One micro-batch's activations are still too large."
    peak, clocks = _peak_under(CAP_KIB, trace, why), trace.summary().makespan
    if clocks > MOST_CLOCKS:
        raise Mistake(
            f"It fits, in {peak:,.0f} KiB, but takes {clocks:g} clocks; {MOST_CLOCKS} are allowed. "
            "The micro-batches are smaller than they need to be, and each adds its tasks.",
            pv.plot_timeline(trace),
        )
    return Verdict("right", f"The fullest rank holds {peak:,.0f} KiB, in {clocks:g} clocks.")


@exercise(
    "A Linear with a bias and one without run different operators. Look for both in the list "
    "above, and write them as `aten.name.default`."
)
def selective_policy(policy: Any) -> Verdict:
    """`policy` must keep every Linear's matrix product, and nothing that is cheap to compute."""
    trace = _run(chunks=4, checkpoint="always", recompute_policy=[] if policy is None else policy)
    kept = {name for event in trace.events for name in event.details.get("kept", {})}
    rerun = {name for event in trace.events for name in event.details.get("rerun", {})}
    if repeated := rerun & _LINEARS.keys():
        if len(repeated) == 1:
            raise Mistake(f"{_LINEARS[repeated.pop()]} still multiplies twice.")
        if not kept:
            raise Mistake(
                "Your policy keeps nothing: it names no operator that runs here. A Linear does not "
                "run as `linear` or `matmul`, but as operators from the list above."
            )
        raise Mistake(
            "Every Linear still multiplies twice. The policy lists the operators whose results "
            "are kept, and not those that run again."
        )
    if cheap := sorted(name for name in kept if not _EXPENSIVE.search(name)):
        names = with_commas(f"`{name}`" for name in cheap[:3])
        raise Mistake(
            f"You also keep the results of {names}{' and more' if len(cheap) > 3 else ''}. That is "
            "no matrix product: it is cheap to compute again, so keeping it only costs memory.",
            pv.plot_memory(trace),
        )
    peak = _peak_under(POLICY_CAP_KIB, trace, "The policy keeps too much.")
    return Verdict(
        "right",
        f"No Linear multiplies twice, and the fullest rank holds {peak:,.0f} KiB.",
        pv.plot_memory(trace),
    )


def _run(**settings: Any) -> pv.Trace:
    pipe = pv.GPipe(models.gpt(dropout=0.1), [2, 2, 2], devices="cpu", **settings)
    return record_backward(pipe, *models.gpt_batch(rows=32), models.gpt_loss)


def _peak_under(cap: int, trace: pv.Trace, why: str) -> float:
    peaks = trace.summary().peak_bytes or ()
    if (peak := max(peaks) / 1024) > cap:
        raise Mistake(
            f"Rank {peaks.index(max(peaks))} holds {peak:,.0f} KiB; the cap is {cap:,} KiB. {why}",
            pv.plot_memory(trace),
        )
    return peak
