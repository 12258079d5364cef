"""Turns the reads of one get into a copy plan for each volume.

A model has thousands of tensors and thousands of writers, and a column shard needs a piece from
every writer. Listing tensors times writers would take gigabytes. But a model has only a few dozen
layouts, and each writer keeps the tensors of one layout side by side, a fixed pitch apart. So:

1. Reads that want the same region of the same layout, with the same strides, are *alike*. Their
   pieces are found once.
2. Alike reads whose slots are evenly spaced form a *series*, and get consecutive buffer numbers.
3. A piece and a series make one row. In the source it repeats at the pitch, and in the target it
   repeats over the buffers.

The 23,424 `down_proj` tensors of a large MoE, from 1,024 writers, are 24 million pieces and 1,024
rows. Each wanted element is in exactly one row, because the regions of a version are equal or
disjoint, and of equal ones a single holder is picked.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from ..copying.arrays import Ints, expand, selection, stacked, table
from ..copying.plan import BUFFER, CopyPlan
from ..regions import Region, Shape
from .contents import Contents, EntryGroup, Found, Holder
from .pieces import find_pieces


class Route(Struct, frozen=True, cache_hash=True, gc=False):
    """Where a version can be read: its contents, and each part's nearest volume as (cost, id)."""

    contents: Contents
    places: tuple[tuple[int, int], ...]
    spread: int  # spreads readers over holders of equal cost

    def nearest(self, holders: list[Holder]) -> Holder:
        if len(holders) > 1:
            least = min(self.places[holder.part][0] for holder in holders)
            holders = [holder for holder in holders if self.places[holder.part][0] == least]
        return holders[self.spread % len(holders)]


class RegionRead(Struct, gc=False):
    """A region of a stored tensor, and the strides, in elements, of the buffer that it fills."""

    version: int  # an index into the routes
    entry: Found
    region: Region
    strides: Shape


class VolumePlan(NamedTuple):
    """What to copy from one volume."""

    volume: int
    parts: list[tuple[int, int]]  # for each source buffer, the version and the part in it
    plan: CopyPlan


class ReadPlan(NamedTuple):
    """The copy plans of some reads, one for each volume that they need."""

    order: list[int]  # for each target buffer, the read that fills it
    volumes: list[VolumePlan]

    @property
    def nbytes(self) -> int:
        """A rough size in bytes for the cache, including the key that it is cached under."""
        tables = sum(2 * len(side.cells) + 500 for read in self.volumes for side in read.plan)
        return tables + 200 * len(self.order) + sum(100 * len(read.parts) for read in self.volumes)


class _Alike(NamedTuple):
    route: Route
    entries: EntryGroup
    region: Region
    strides: Shape
    series: list[tuple[int, int, int, int, int]]  # version, first slot, step, first buffer, count


def plan_reads(routes: Sequence[Route], reads: Sequence[RegionRead], term: int = 0) -> ReadPlan:
    """Plan some reads. Where the stored tensors are Partial, plan only their term number `term`.

    There must be at least one read, and none of an empty region. The plan has no address or extent
    in it, so it serves every version that has the same routes.
    """
    indices_of: dict[tuple[Route, EntryGroup, Region, Shape], list[int]] = {}
    distinct: dict[Route, Route] = {}  # the keys of a batch mostly have equal routes
    routes = [distinct.setdefault(route, route) for route in routes]
    for index, read in enumerate(reads):
        key = routes[read.version], read.entry.info, read.region, read.strides
        indices_of.setdefault(key, []).append(index)

    order: list[int] = []
    by_dims: dict[int, list[_Alike]] = {}
    for key, indices in indices_of.items():
        indices.sort(key=lambda index: (reads[index].version, reads[index].entry.slot))
        alike = _Alike(*key, list(_series([reads[index] for index in indices], len(order))))
        by_dims.setdefault(len(alike.region), []).append(alike)
        order += indices

    origins, sources, targets = zip(
        *(_rows(alike, term) for alike in by_dims.values()), strict=True
    )
    return ReadPlan(order, _by_volume(np.concatenate(origins), stacked(sources), stacked(targets)))


def _series(reads: list[RegionRead], first_buffer: int) -> Iterator[tuple[int, int, int, int, int]]:
    """Split sorted reads into series: runs of one version whose slots are evenly spaced."""
    start = 0
    while start < len(reads):
        version, slot = reads[start].version, reads[start].entry.slot
        stop, step = start + 1, 0
        while stop < len(reads) and reads[stop].version == version:
            if stop == start + 1:
                step = reads[stop].entry.slot - slot
            elif reads[stop].entry.slot != slot + step * (stop - start):
                break
            stop += 1
        yield version, slot, step, first_buffer + start, stop - start
        start = stop


def _rows(alikes: list[_Alike], term: int) -> tuple[Ints, Ints, Ints]:
    """Build the table rows for reads that all have the same number of dims.

    Returns each row's volume, version and part; the source table; and the target table.
    """
    shards = [alike.entries.shards[term] for alike in alikes]
    regions = [region for of_entry in shards for region in of_entry.regions]
    holders = [holder for of_entry in shards for holder in of_entry.holders]
    alike_of = np.repeat(np.arange(len(alikes)), [len(of_entry.regions) for of_entry in shards])
    pieces = find_pieces(regions, [alike.region for alike in alikes], alike_of)

    used, choice = np.unique(pieces.source, return_inverse=True)
    chosen = []
    for source, alike in zip(used.tolist(), alike_of[used].tolist(), strict=True):
        route = alikes[alike].route
        holder = route.nearest(holders[source])
        chosen.append((route.places[holder.part][1], *holder))

    # From here on, each array has a row for each piece and series.
    counts = np.array([len(alike.series) for alike in alikes])
    owner = alike_of[pieces.source]
    piece, series = expand((np.cumsum(counts) - counts)[owner], counts[owner])
    volume, part, offset, pitch = np.array(chosen)[choice[piece]].T
    version, slot, step, buffer, repeats = np.array([s for a in alikes for s in a.series])[series].T
    itemsizes = np.array([alike.entries.group.itemsize for alike in alikes])[owner]
    itemsize, shape = itemsizes[piece], pieces.shape[piece]

    strides = pieces.source_strides(itemsizes)[piece]
    offset = offset + slot * pitch + (pieces.source_corner[piece] * strides).sum(axis=1)
    repeated = np.column_stack((repeats, shape)), np.column_stack((step * pitch, strides))
    source_table = table(0, 1, offset, itemsize, *repeated)

    strides = np.array([a.strides for a in alikes], np.int64)[owner[piece]] * itemsize[:, None]
    offset = (pieces.target_corner[piece] * strides).sum(axis=1)
    target_table = table(buffer, repeats, offset, itemsize, shape, strides)
    return np.column_stack((volume, version, part)), source_table, target_table


def _by_volume(origins: Ints, sources: Ints, targets: Ints) -> list[VolumePlan]:
    """Split the rows by volume, sort them by extent, and give each extent a buffer number."""
    order = np.lexsort(origins.T[::-1])
    origins, sources, targets = origins[order], sources[order], targets[order]
    is_new = np.ones(origins.shape, bool)
    is_new[1:] = origins[1:] != origins[:-1]
    is_new_extent, plans = np.logical_or.reduce(is_new, axis=1), []
    for start, stop in pairwise([*np.flatnonzero(is_new[:, 0]).tolist(), len(origins)]):
        firsts = is_new_extent[start:stop]
        sources[start:stop, BUFFER] = np.cumsum(firsts) - 1
        parts = [(version, part) for _, version, part in origins[start:stop][firsts].tolist()]
        plan = CopyPlan(selection(sources[start:stop]), selection(targets[start:stop]))
        plans.append(VolumePlan(int(origins[start, 0]), parts, plan))
    return plans
