"""The fastest schedule by trying every order. It shares no code and no bound with the search."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import product
from random import Random

import pipeviz as pv


@dataclass
class Case:
    layout: str
    rank_of: list
    microbatches: int
    times: dict  # by kind, then by stage
    transfer: int
    whole: list
    left: list
    caps: list

    @classmethod
    def random(cls, layout, ranks, microbatches, seed):
        draw = Random(seed)
        down = list(range(ranks))
        rank_of = {"line": down, "loop": down * 2, "v": down + down[::-1]}[layout]
        times = {kind: [draw.randint(seed % 4 > 0, 9) for _ in rank_of] for kind in "FIW"}
        whole = [draw.randint(1, 4) if seed % 2 else 2 for _ in rank_of]
        left = [draw.randint(0, size) if seed % 2 else 2 for size in whole]
        least = [sum(w for w, at in zip(whole, rank_of, strict=True) if at == r) for r in down]
        caps = [size + draw.randint(1, max(1, size * (microbatches - 1) - 1)) for size in least]
        transfer = draw.choice([0, 1, 6])
        return cls(layout, rank_of, microbatches, times, transfer, whole, left, caps)

    @property
    def costs(self):
        sizes = {"activation_bytes": self.whole, "after_input_bytes": self.left}
        return pv.Costs(*self.times.values(), self.transfer, **sizes)

    def search(self):
        size = len(self.caps), self.microbatches
        return pv.search(*size, self.costs, memory_cap=self.caps, layout=self.layout)

    def change(self, stage, kind):
        whole, left = self.whole[stage], self.left[stage]
        return {"F": whole, "B": -whole, "I": left - whole, "W": -left}[kind]


def fastest(case, any_order=False):
    """With `any_order`, micro-batches may overtake each other, and a backward may be a full B."""
    stages, last = range(len(case.rank_of)), len(case.rank_of) - 1
    kinds = "FIWB" if any_order else "FIW"

    def moves(done):
        held = [0] * len(case.caps)
        for stage, kind, _ in done:
            held[case.rank_of[stage]] += case.change(stage, kind)
        for stage, kind, index in product(stages, kinds, range(case.microbatches)):
            parts = {(stage, part, index) for part in kind.replace("B", "IW")}
            need = {
                "F": (stage - 1, "F", index) if stage else None,
                "W": (stage, "I", index),
            }.get(kind, (stage + 1, "I", index) if stage < last else (stage, "F", index))
            rank = case.rank_of[stage]
            if (
                not parts & done
                and (need is None or need in done)
                and (any_order or index == 0 or (stage, kind, index - 1) in done)
                and held[rank] + case.change(stage, kind) <= case.caps[rank]
            ):
                yield rank, parts, need

    # By the set of tasks done: all the ways to have done them, as the times that still matter.
    # Those are when each rank is free, and when each micro-batch ended its latest F or I.
    levels = defaultdict(lambda: defaultdict(set))
    levels[0][frozenset()].add((0,) * (len(case.caps) + case.microbatches))
    total = 3 * len(stages) * case.microbatches
    for level in range(total):
        for done, ways in levels.pop(level, {}).items():
            kept = []
            for way in sorted(ways):
                if not any(all(a <= b for a, b in zip(k, way, strict=True)) for k in kept):
                    kept.append(way)
            for rank, parts, need in moves(done):
                _, kind, index = min(parts)
                slot = len(case.caps) + index
                travel = case.transfer * (need is not None and case.rank_of[need[0]] != rank)
                for way in kept:
                    after = list(way)
                    start = way[rank] if kind == "W" else max(way[rank], way[slot] + travel)
                    after[rank] = start + sum(case.times[part][at] for at, part, _ in parts)
                    if kind != "W":
                        after[slot] = after[rank]
                    levels[level + len(parts)][done | parts].add(tuple(after))
    return min(max(way) for ways in levels[total].values() for way in ways)
