"""Finds where regions overlap, for thousands of regions at once.

A *piece* is a box of elements that a source region and a target region share. Regions are
products of runs, so they are intersected one dim at a time, and the pieces are the product of
each dim's *segments*.

Say a tensor has 4 columns. Writer 0 holds its rows 0:3 and writer 1 its rows 3:6, and a reader
wants rows 2:5 of columns 2:4. Then there are two pieces:

    source   corner in the source   corner in the target   shape
    0        (2, 2)                 (0, 0)                 (1, 2)
    1        (0, 2)                 (1, 0)                 (2, 2)

Corners count within each side's local tensor, which is its runs laid end to end.
"""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from ..copying.arrays import Ints, expand, intersect
from ..regions import Region


class Pieces(NamedTuple):
    """Arrays with a row for each piece, by ascending source, and a column for each dim."""

    source: Ints  # the index of the piece's source region
    source_corner: Ints
    source_shape: Ints  # of the source's whole local tensor
    target_corner: Ints
    shape: Ints

    def source_strides(self, itemsize: Ints | int) -> Ints:
        """Return each source's strides in bytes, given that it is contiguous."""
        inner = np.ones_like(self.source_shape)
        inner[:, :-1] = np.cumprod(self.source_shape[:, :0:-1], axis=1)[:, ::-1]
        inner *= np.reshape(itemsize, (-1, 1))
        return inner


class _DimRuns(NamedTuple):
    """One dim's runs of many regions, region after region."""

    region: Ints
    start: Ints
    stop: Ints
    local: Ints  # where the run starts in its region's local tensor
    lengths: Ints  # for each region, of all its runs together


class _Segments(NamedTuple):
    """The overlaps of sources and targets along one dim."""

    counts: Ints  # for each source; the next three arrays have that many rows for it
    source_start: Ints
    target_start: Ints
    length: Ints
    source_lengths: Ints


def find_pieces(
    sources: Sequence[Region], targets: Sequence[Region], target_of: Ints | None = None
) -> Pieces:
    """Intersect each source with its target: `targets[target_of[n]]`, or the only one.

    All regions have the same number of dims.
    """
    dims = _segments_by_dim(sources, targets, target_of)
    source, picks = np.arange(len(sources)), list[Ints]()
    for segments in dims:
        first = np.cumsum(segments.counts) - segments.counts
        parent, segment = expand(first[source], segments.counts[source])
        source, picks = source[parent], [*(pick[parent] for pick in picks), segment]
    columns = np.empty((4, len(source), len(dims)), np.int64)
    for dim, (segments, pick) in enumerate(zip(dims, picks, strict=True)):
        columns[:, :, dim] = (
            segments.source_start[pick],
            segments.source_lengths[source],
            segments.target_start[pick],
            segments.length[pick],
        )
    return Pieces(source, *columns)


def overlapping(sources: Sequence[Region], target: Region) -> list[int]:
    """Return which sources overlap the target, without listing their pieces."""
    has_piece = np.ones(len(sources), bool)
    for segments in _segments_by_dim(sources, [target], None):
        has_piece &= segments.counts > 0
    indices: list[int] = np.flatnonzero(has_piece).tolist()
    return indices


def _segments_by_dim(
    sources: Sequence[Region], targets: Sequence[Region], target_of: Ints | None
) -> list[_Segments]:
    target_of = np.zeros(len(sources), np.int64) if target_of is None else target_of
    return [
        _segments(_runs(sources, dim), _runs(targets, dim), target_of)
        for dim in range(len(targets[0]))
    ]


def _runs(regions: Sequence[Region], dim: int) -> _DimRuns:
    runs = [region[dim] for region in regions]
    counts = np.fromiter(map(len, runs), np.int64, len(runs))
    bounds = np.fromiter(chain.from_iterable(chain.from_iterable(runs)), np.int64)
    start, stop = bounds[::2], bounds[1::2]
    before = np.concatenate(([0], np.cumsum(stop - start)))  # each run, over all regions
    ends = np.cumsum(counts)
    region, origin = np.repeat(np.arange(len(runs)), counts), before[ends - counts]
    return _DimRuns(region, start, stop, before[:-1] - origin[region], before[ends] - origin)


def _segments(sources: _DimRuns, targets: _DimRuns, target_of: Ints) -> _Segments:
    # Shift each target to a range of its own on one number line, so that one search serves them
    # all.
    limit = np.zeros(len(targets.lengths), np.int64)
    np.maximum.at(limit, targets.region, targets.stop)
    shift, own = np.cumsum(limit) - limit, target_of[sources.region]
    ours, theirs, start, length = intersect(
        np.minimum(sources.start, limit[own]) + shift[own],
        np.minimum(sources.stop, limit[own]) + shift[own],
        targets.start + shift[targets.region],
        targets.stop + shift[targets.region],
    )
    source, start = sources.region[ours], start - shift[own[ours]]
    source_start = sources.local[ours] + start - sources.start[ours]
    target_start = targets.local[theirs] + start - targets.start[theirs]

    # Merge segments that are neighbours in both local tensors, as they are when both sides are
    # interleaved in the same way.
    is_first = np.ones(len(source), bool)
    is_first[1:] = (
        (source[1:] != source[:-1])
        | (source_start[1:] != (source_start + length)[:-1])
        | (target_start[1:] != (target_start + length)[:-1])
    )
    first = np.flatnonzero(is_first)
    counts = np.bincount(source[first], minlength=len(sources.lengths))
    merged = np.add.reduceat(length, first)
    return _Segments(counts, source_start[first], target_start[first], merged, sources.lengths)
