"""A recorded stage's time, shared among its layers, so that they can be grouped anew."""

from collections import defaultdict
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

from pipeviz.trace.diagnosis.what_if import Amounts, Setup
from pipeviz.trace.run import Layer, Run

_MOST_LAYERS = 500  # to search for a cut among


class TimedLayer(NamedTuple):
    """A layer, with a guess at its time."""

    name: str
    stage: int
    share: float  # of its stage
    seconds: float


def regrouped(layers: list[TimedLayer], balance: list[int], amounts: Amounts) -> Amounts:
    """The stages' amounts, once each stage has as many layers as `balance` says."""
    of_layers = [amounts[layer.stage] * layer.share for layer in layers]
    return [sum(of_layers[start:end]) for start, end in pairwise(accumulate(balance, initial=0))]


def cut_in_words(layers: list[TimedLayer], balance: list[int]) -> str:
    """The argument that gives this cut: of `GPipe` for a Sequential, else of `pipeline`."""
    names = [layers[edge].name for edge in accumulate(balance[:-1])]
    return f"balance={balance}" if all(map(str.isdigit, names)) else f"cut={names}"


def timed_layers(run: Run, now: Setup) -> list[TimedLayer]:
    """The layers that the record names, each with a guess at its time, as layers are not timed.

    One that other stages have too is no slower than there. So if the last stage is slow, and only
    it has the head, the time is the head's.
    """
    stages, work = run.stages, now.work()
    counts = [len(stage.layers) for stage in stages]
    if not all(counts) or sum(counts) > _MOST_LAYERS:
        return []
    seen: dict[Layer, dict[int, float]] = defaultdict(dict)  # the even shares, by stage
    for number, stage in enumerate(stages):
        for layer in stage.layers:
            seen[replace(layer, name="")][number] = work[number] / len(stage.layers)
    layers = []
    for number, stage in enumerate(stages):
        elsewhere = [seen[replace(layer, name="")] for layer in stage.layers]
        known = [min(each.values()) if len(each) > 1 else None for each in elsewhere]
        rest = (work[number] - sum(filter(None, known))) / max(known.count(None), 1)
        times = [max(rest, 0) if time is None else time for time in known]
        for layer, time in zip(stage.layers, times, strict=True):
            share = time / sum(times) if any(times) else 1 / len(times)
            layers.append(TimedLayer(layer.name, number, share, share * work[number]))
    return layers


def balance_like(layers: list[TimedLayer], work: Amounts) -> list[int]:
    """The cut between layers that comes nearest to giving each stage so much work."""
    totals, edges = list(accumulate((layer.seconds for layer in layers), initial=0.0)), [0]
    for stage, wanted in enumerate(accumulate(work[:-1]), 1):
        possible = range(edges[-1] + 1, len(layers) - len(work) + stage + 1)
        edges.append(min((abs(totals[edge] - wanted), edge) for edge in possible)[1])
    return [end - start for start, end in pairwise([*edges, len(layers)])]
