"""The skips of a cut, beside its rows: out of one stage, down a track, and into a later one."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from pipeviz.trace.cut import Crossing
from pipeviz.trace.wording import counted
from pipeviz.views.drawing.geometry import rounded
from pipeviz.views.drawing.lettering import text_width
from pipeviz.views.drawing.shapes import Shape, Text
from pipeviz.views.looks import line
from pipeviz.views.marks import mark
from pipeviz.views.model.figures import bytes_of, listing, tensor_name, with_bytes

_PORT, _TRACK = 19, 13  # between two ends on a row, and between two tracks
_MOST_ALIKE = 3  # more skips than this between the same two stages share a line


class _Route(NamedTuple):
    """One line: a skip, or many between the same two stages."""

    label: str
    source: int
    destination: int
    tip: str


class Skips:
    """Lays out the skips so that nested ones do not cross: the longest runs furthest out."""

    def __init__(self, crossings: Sequence[Crossing]) -> None:
        # Of two skips between the same stages, the later one is the inner one, as in a U-Net.
        routes = _routes(crossings)[::-1]
        self._routes = sorted(routes, key=lambda route: route.destination - route.source)
        self._tracks = _tracks(self._routes)
        self._labels = max((text_width(route.label, 11) for route in routes), default=0) + 26
        self.width = self._labels + _TRACK * max(self._tracks) if routes else 0

    def _ports(self, stage: int) -> list[int]:
        """The routes that touch a stage, from the top: those that arrive, then those that leave."""
        inside_out = sorted(range(len(self._routes)), key=self._tracks.__getitem__)
        arriving = [at for at in inside_out if self._routes[at].destination == stage]
        return arriving + [at for at in inside_out[::-1] if self._routes[at].source == stage]

    def height(self, stage: int) -> float:
        """The height that a stage's row needs for the skips that begin or end there."""
        return _PORT * len(self._ports(stage))

    def shapes(self, edge: float, middles: Sequence[float]) -> list[Shape]:
        """The lines and their labels, for rows that end at `edge` and have these middles."""
        ports = [self._ports(stage) for stage in range(len(middles))]

        def y(at: int, stage: int) -> float:
            return middles[stage] + _PORT * (ports[stage].index(at) - (len(ports[stage]) - 1) / 2)

        shapes: list[Shape] = []
        for at, route in enumerate(self._routes):
            x = edge + self._labels + _TRACK * self._tracks[at]
            start, end = y(at, route.source), y(at, route.destination)
            own = [
                Text(edge + 12, start - 8.5, route.label, size=11),
                *line("portal", rounded([(edge, start), (x, start), (x, end), (edge, end)], 8)),
                *mark("portal_blue", edge, start, 7),
                *mark("portal_orange", edge, end, 7),
            ]
            shapes += [replace(shape, tip=route.tip) for shape in own]
        return shapes


def _routes(crossings: Sequence[Crossing]) -> list[_Route]:
    between: dict[tuple[int, int], list[Crossing]] = defaultdict(list)
    for crossing in crossings:
        between[crossing.source, crossing.destination].append(crossing)
    routes = []
    for stages, alike in between.items():
        for skips in [alike] if len(alike) > _MOST_ALIKE else [[each] for each in alike]:
            name = counted(len(skips), "skip") if skips[1:] else tensor_name(skips[0])
            routes.append(_Route(with_bytes(name, bytes_of(skips)), *stages, listing(skips)))
    return routes


def _tracks(routes: Sequence[_Route]) -> list[int]:
    """Each route runs just outside the earlier ones that it shares a boundary with."""
    tracks: list[int] = []
    for route in routes:
        beside = [
            track
            for other, track in zip(routes, tracks, strict=False)
            if other.source < route.destination and route.source < other.destination
        ]
        tracks.append(max(beside, default=-1) + 1)
    return tracks
