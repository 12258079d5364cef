"""Finds which of many regions a new one overlaps, without comparing it with each.

Two regions overlap if they share an index in every dim. So each dim is cut wherever a region
starts or stops, and each piece notes the regions that lie on it, as the bits of an int:

    rows     0 [a b] 4 [c] 8          a = rows 0:4, columns 0:2
    columns  0 [a c] 2 [b c] 6        b = rows 0:4, columns 2:6
                                      c = rows 4:8, columns 0:6

Rows 1:3 meet {a, b} and columns 3:5 meet {b, c}, so that box overlaps b. A shard of a grid lies on
one piece of each dim, and a ragged one on a few.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from functools import reduce
from operator import or_

from meshstore_core.regions import Region, Runs
from meshstore_core.schema import Tile


class _Dim:
    __slots__ = ("_masks", "_starts")

    def __init__(self) -> None:
        self._starts = [0]  # of each piece; the last has no end
        self._masks = [0]

    def meeting(self, runs: Runs) -> int:
        starts, mask = self._starts, 0
        for start, stop in runs:
            pieces = self._masks[bisect_right(starts, start) - 1 : bisect_left(starts, stop)]
            mask = reduce(or_, pieces, mask)
        return mask

    def add(self, runs: Runs, bit: int) -> None:
        masks = self._masks
        for start, stop in runs:
            for piece in range(self._cut(start), self._cut(stop)):
                masks[piece] |= bit

    def _cut(self, index: int) -> int:
        """The piece that starts at `index`, made by splitting one if need be."""
        piece = bisect_left(self._starts, index)
        if piece == len(self._starts) or self._starts[piece] != index:
            self._starts.insert(piece, index)
            self._masks.insert(piece, self._masks[piece - 1])
        return piece


class OverlapIndex:
    """The tiles of one tensor. Those of different Partial terms never overlap."""

    __slots__ = ("_dims", "_regions", "_terms")

    def __init__(self, ndim: int, tiles: Iterable[Tile]) -> None:
        self._dims = [_Dim() for _ in range(ndim)]
        self._terms: dict[int, int] = {}
        self._regions: list[Region] = []
        for tile in tiles:
            self.add(tile)

    def add(self, tile: Tile) -> None:
        bit = 1 << len(self._regions)
        self._regions.append(tile.region)
        self._terms[tile.term] = self._terms.get(tile.term, 0) | bit
        for dim, runs in zip(self._dims, tile.region, strict=True):
            dim.add(runs, bit)

    def find(self, tile: Tile) -> Region | None:
        """A region that shares an element with `tile`, if there is one."""
        mask = self._terms.get(tile.term, 0)
        for dim, runs in zip(self._dims, tile.region, strict=True):
            mask &= dim.meeting(runs)
            if not mask:
                break
        return self._regions[mask.bit_length() - 1] if mask else None
