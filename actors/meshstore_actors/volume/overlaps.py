"""Which bytes two batches of the host cache have in common.

The answers depend on the batches' rows and not on their extents, so they are worked out in the
first step of a run and remembered for the others.
"""

from collections.abc import Iterable
from typing import NamedTuple

import xxhash
from msgspec import msgpack

from meshstore_core.caches import BoundedCache
from meshstore_core.copying.plan import Plan, Rows
from meshstore_core.net.batches import Range

MIN_SHARED_WIDTH = 256  # a narrower run takes longer to look for than to fetch again
REMEMBERED_BYTES = 32 << 20

_OFFSET_BITS = 44  # a buffer's number and an offset in it, as one number

_Bounds = dict[int, tuple[int, int]]  # by buffer: the first byte used, and past the last


class Batch(NamedTuple):
    """Some bytes of another volume's extents."""

    volume: int
    extents: tuple[int, ...]
    digest: bytes  # of the rows

    @classmethod
    def of(cls, volume: int, extents: Iterable[int], rows: Rows) -> "Batch":
        return cls(volume, tuple(extents), xxhash.xxh3_128_digest(msgpack.encode(rows)))


class Overlap(NamedTuple):
    plan: Plan  # from one batch's packed bytes to the other's
    ranges: list[Range]  # that it fills


class Overlaps:
    def __init__(self) -> None:
        self._bounds = BoundedCache[bytes, _Bounds](REMEMBERED_BYTES)
        self._shared = BoundedCache[tuple[object, ...], Overlap](REMEMBERED_BYTES)

    def bounds(self, batch: Batch, rows: Rows) -> _Bounds:
        """Batches can overlap only where these do."""
        found = self._bounds.get(batch.digest)
        if found is None:
            found = _bounds(rows)
            self._bounds.put(batch.digest, found, 300 + 200 * len(found))
        return found

    def shared(self, held: Batch, held_rows: Rows, wanted: Batch, wanted_rows: Rows) -> Overlap:
        """What a batch that the cache holds can give to one that is wanted."""
        numbers = {extent: number for number, extent in enumerate(wanted.extents)}
        buffers = [numbers.get(extent, -1) for extent in held.extents]
        key = held.digest, wanted.digest, *buffers
        found = self._shared.get(key)
        if found is None:
            found = _shared(held_rows, buffers, wanted_rows)
            self._shared.put(key, found, 1500 + 8 * len(key) + 250 * len(found.ranges))
        return found


def gaps(filled: Iterable[Range], nbytes: int) -> list[Range]:
    found, reached = [], 0
    for start, stop in [*sorted(filled), (nbytes, nbytes)]:
        if start > reached:
            found.append((reached, start))
        reached = max(reached, stop)
    return found


def _bounds(rows: Rows) -> _Bounds:
    import numpy as np

    from meshstore_core.copying.arrays import wide_runs

    runs = wide_runs(rows, MIN_SHARED_WIDTH)
    first = np.flatnonzero(np.diff(runs.buffer, prepend=-1))  # a plan's rows go by extent
    low = np.minimum.reduceat(runs.offset, first).tolist()
    high = np.maximum.reduceat(runs.offset + runs.length, first).tolist()
    return dict(zip(runs.buffer[first].tolist(), zip(low, high, strict=True), strict=True))


def _shared(held_rows: Rows, buffers: list[int], wanted_rows: Rows) -> Overlap:
    import numpy as np

    from meshstore_core.copying.arrays import intersect, selection, table, wide_runs

    held, wanted = (wide_runs(rows, MIN_SHARED_WIDTH) for rows in (held_rows, wanted_rows))
    start = (np.array(buffers)[held.buffer] << _OFFSET_BITS) + held.offset
    order = np.argsort(start)
    start, stop = start[order], (start + held.length)[order]
    # A batch may hold some bytes twice, as for tied tensors. One of the copies will do.
    is_first = start >= np.concatenate(([0], np.maximum.accumulate(stop)))[:-1].clip(0)
    order, start, stop = order[is_first], start[is_first], stop[is_first]

    own = (wanted.buffer << _OFFSET_BITS) + wanted.offset
    ours, theirs, begin, length = intersect(own, own + wanted.length, start, stop)
    source = held.position[order[theirs]] + begin - start[theirs]
    target = wanted.position[ours] + begin - own[ours]
    plan = Plan(*(selection(table(0, 1, offset, length)) for offset in (source, target)))
    return Overlap(plan, list(zip(target.tolist(), (target + length).tolist(), strict=True)))
