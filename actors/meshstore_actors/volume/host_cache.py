"""The host cache: bytes from other hosts' volumes, fetched once for all the readers on this host.

Eight readers on one host often want the same weights, and those should cross the network only once.
So a reader asks the volume on its own host for each batch of its copy plan, and then copies from
shared memory. The volume that stores the bytes is their *origin*.

Each batch becomes a cache entry, with its bytes end to end in an extent of this volume. Readers
with the same plan share entries. A new entry is filled in the first of these ways that applies:

1. From the same batch of the previous version, and the origin's list of changes.
2. From another host's cache, the *supplier*, if no entry here overlaps it and that host answers.
3. From the entries here that overlap it, and from the origin for the rest.

An extent never changes, so an entry is never stale. It stays until its origin drops one of its
extents, or this volume needs the room.

`HostCache` is the side that fetches, and `Origin` is the side that stores.
"""

import asyncio
import contextlib
import time
from collections.abc import Iterable
from typing import NamedTuple

import xxhash
from msgspec import msgpack

from meshstore_core import memory
from meshstore_core.caches import BoundedCache
from meshstore_core.copying.engine import copy
from meshstore_core.copying.plan import CopyPlan, Rows, Selection, Span, contiguous
from meshstore_core.errors import NotFoundError, StoreError
from meshstore_core.messages.records import VolumeInfo
from meshstore_core.messages.to_volume import Alive, Changes, Compare, Locate, Located, Mirror
from meshstore_core.net.batches import Range, gather
from meshstore_core.net.leases import Lease
from meshstore_core.workers import in_thread, together

from .peers import Peers
from .pool import HeldExtents, Pool

MIN_SHARED_WIDTH = 256  # a narrower run takes longer to look for than to fetch again
REMEMBERED_BYTES = 32 << 20
MIN_SHARED_BYTES = 64 << 10  # a smaller batch is not worth the extra hop through a supplier
MAX_CHANGED_SHARE = 0.2  # beyond this, the changes are not much smaller than the bytes
COMPARED_BYTES = 4 << 20  # in one `Compare` request
SWEEP_SECONDS = 1.0
# The origin has the same bytes, so a silent supplier is given up long before the store's timeout.
PROBE_SECONDS = 0.25
SILENT_SECONDS = 2.0
AVOID_SECONDS = 30.0

_OFFSET_BITS = 44  # a buffer's number and an offset in it, as one number

_Bounds = dict[int, tuple[int, int]]  # by buffer: the start and stop of the bytes that are used


class CachedBatch(NamedTuple):
    """Identifies a batch: its origin, the origin's extents, and the rows that select from them."""

    volume: int
    extents: tuple[int, ...]
    digest: bytes  # of the rows

    @classmethod
    def of(cls, volume: int, extents: Iterable[int], rows: Rows) -> "CachedBatch":
        return cls(volume, tuple(extents), xxhash.xxh3_128_digest(msgpack.encode(rows)))


class Overlap(NamedTuple):
    plan: CopyPlan  # from one batch's packed bytes to the other's
    ranges: list[Range]  # the ranges of the target that the plan fills


class Overlaps:
    """Finds which bytes two batches have in common.

    The answer depends on the batches' rows and not on their extents, so it is worked out in the
    first step of a run and remembered for the others.
    """

    def __init__(self) -> None:
        self._bounds = BoundedCache[bytes, _Bounds](REMEMBERED_BYTES)
        self._shared = BoundedCache[tuple[object, ...], Overlap](REMEMBERED_BYTES)

    def bounds(self, batch: CachedBatch, rows: Rows) -> _Bounds:
        """Return the range that a batch uses of each extent. Batches overlap only if these do."""
        bounds = self._bounds.get(batch.digest)
        if bounds is None:
            bounds = _bounds(rows)
            self._bounds.put(batch.digest, bounds, 300 + 200 * len(bounds))
        return bounds

    def shared(
        self, cached: CachedBatch, held_rows: Rows, wanted: CachedBatch, wanted_rows: Rows
    ) -> Overlap:
        """Return how to copy the common bytes from a cached batch to a wanted one."""
        numbers = {extent: number for number, extent in enumerate(wanted.extents)}
        buffers = [numbers.get(extent, -1) for extent in cached.extents]
        key = cached.digest, wanted.digest, *buffers
        overlap = self._shared.get(key)
        if overlap is None:
            overlap = _shared(held_rows, buffers, wanted_rows)
            self._shared.put(key, overlap, 1500 + 8 * len(key) + 250 * len(overlap.ranges))
        return overlap


def gaps(filled: Iterable[Range], nbytes: int) -> list[Range]:
    """Return the ranges of `0:nbytes` that `filled` leaves out."""
    sources, reached = [], 0
    for start, stop in [*sorted(filled), (nbytes, nbytes)]:
        if start > reached:
            sources.append((reached, start))
        reached = max(reached, stop)
    return sources


def _bounds(rows: Rows) -> _Bounds:
    import numpy as np

    from meshstore_core.copying.arrays import wide_runs

    runs = wide_runs(rows, MIN_SHARED_WIDTH)
    first = np.flatnonzero(np.diff(runs.buffer, prepend=-1))  # rows are sorted by extent
    low = np.minimum.reduceat(runs.offset, first).tolist()
    high = np.maximum.reduceat(runs.offset + runs.length, first).tolist()
    return dict(zip(runs.buffer[first].tolist(), zip(low, high, strict=True), strict=True))


def _shared(held_rows: Rows, buffers: list[int], wanted_rows: Rows) -> Overlap:
    import numpy as np

    from meshstore_core.copying.arrays import intersect, selection, table, wide_runs

    cached_runs, wanted = (wide_runs(rows, MIN_SHARED_WIDTH) for rows in (held_rows, wanted_rows))
    start = (np.array(buffers)[cached_runs.buffer] << _OFFSET_BITS) + cached_runs.offset
    order = np.argsort(start)
    start, stop = start[order], (start + cached_runs.length)[order]
    # A batch may hold some bytes twice, as for tied tensors. One of the copies will do.
    is_first = start >= np.concatenate(([0], np.maximum.accumulate(stop)))[:-1].clip(0)
    order, start, stop = order[is_first], start[is_first], stop[is_first]

    own = (wanted.buffer << _OFFSET_BITS) + wanted.offset
    ours, theirs, begin, length = intersect(own, own + wanted.length, start, stop)
    source = cached_runs.position[order[theirs]] + begin - start[theirs]
    target = wanted.position[ours] + begin - own[ours]
    plan = CopyPlan(*(selection(table(0, 1, offset, length)) for offset in (source, target)))
    return Overlap(plan, list(zip(target.tolist(), (target + length).tolist(), strict=True)))


class _CacheEntry:
    """One cached batch. Its bytes are in `extent` once the task `filled` is done."""

    def __init__(self, batch: CachedBatch, rows: Rows, extent: int) -> None:
        self.batch = batch
        self.rows = rows
        self.extent = extent
        self.nbytes = rows.stop - rows.start
        self.overlaps: list[tuple[_CacheEntry, Overlap]] = []  # earlier batches, until filled
        self.filled: asyncio.Task[None]


class HostCache:
    """This volume's cache of other volumes' bytes."""

    def __init__(self, pool: Pool, peers: Peers) -> None:
        self.nbytes = 0
        self._pool = pool
        self._peers = peers
        self._overlaps = Overlaps()
        self._entries: dict[CachedBatch, _CacheEntry] = {}  # least recently used first
        # By origin and extent: the entries that use it, and between which of its bytes.
        self._users: dict[tuple[int, int], dict[_CacheEntry, Range]] = {}
        self._sweepers: dict[int, tuple[asyncio.Task[None], asyncio.Event]] = {}  # by origin
        self._avoided: dict[int, float] = {}  # suppliers that fell silent, and until when

    def mirror(self, request: Mirror) -> tuple[HeldExtents, asyncio.Task[None]]:
        """Find or start a batch's entry. Return its extent, held, and the task that fills it."""
        batch = CachedBatch.of(request.origin.id, request.extents, request.rows)
        entry = self._entries.get(batch)
        # Other hosts must not wait for an entry that is itself waiting for entries here, or the
        # waits could form a cycle.
        if not request.may_fetch and (entry is None or entry.overlaps):
            raise NotFoundError("the batch is not in this cache")
        entry = entry or self._new_entry(request, batch)
        self._entries[batch] = self._entries.pop(batch)
        return HeldExtents.take(self._pool, [entry.extent]), entry.filled

    def extents(self) -> set[int]:
        return {entry.extent for entry in self._entries.values()}

    def evict(self, nbytes: int) -> bool:
        """Drop entries that nobody is reading, to make room. False if there are none."""
        before, extents = self.nbytes, self._pool.arena.extents
        for entry in list(self._entries.values()):
            if before - self.nbytes < nbytes and not extents[entry.extent].holds:
                self._drop(entry)
        return self.nbytes < before

    def _new_entry(self, request: Mirror, batch: CachedBatch) -> _CacheEntry:
        origin, rows = request.origin, request.rows
        bounds = {
            (origin.id, batch.extents[buffer]): used
            for buffer, used in self._overlaps.bounds(batch, rows).items()
        }
        [extent], cold = self._pool.allocate([rows.stop - rows.start])
        entry = self._entries[batch] = _CacheEntry(batch, rows, extent)
        self.nbytes += self._pool.arena.extents[extent].size
        entry.overlaps = self._overlapping(entry, bounds)
        is_new_version = self._users.keys().isdisjoint(bounds)
        for source, used in bounds.items():
            self._users.setdefault(source, {})[entry] = used
        entry.filled = asyncio.create_task(self._fill(entry, origin, cold))
        entry.filled.add_done_callback(lambda task: task.cancelled() or task.exception())
        if origin.id not in self._sweepers:
            due = asyncio.Event()
            self._sweepers[origin.id] = asyncio.create_task(self._sweep(origin, due)), due
        # Sweep at once, so that this version can reuse the warm pages of an old one's entries.
        elif is_new_version:
            self._sweepers[origin.id][1].set()
        return entry

    def _overlapping(
        self, entry: _CacheEntry, bounds: dict[tuple[int, int], Range]
    ) -> list[tuple[_CacheEntry, Overlap]]:
        near = {
            other: None
            for source, (start, stop) in bounds.items()
            for other, (other_start, other_stop) in self._users.get(source, {}).items()
            if start < other_stop and other_start < stop
        }
        shared = self._overlaps.shared
        overlaps = [
            (neighbour, shared(neighbour.batch, neighbour.rows, entry.batch, entry.rows))
            for neighbour in near
        ]
        return [(other, overlap) for other, overlap in overlaps if overlap.ranges]

    def _drop(self, entry: _CacheEntry) -> None:
        if self._entries.get(entry.batch) is entry:
            del self._entries[entry.batch]
            self.nbytes -= self._pool.arena.extents[entry.extent].size
            for extent in entry.batch.extents:
                users = self._users.get((entry.batch.volume, extent), {})
                if users.pop(entry, None) and not users:
                    del self._users[entry.batch.volume, extent]
            self._pool.arena.free([entry.extent])

    async def _sweep(self, origin: VolumeInfo, due: asyncio.Event) -> None:
        """Keep dropping the entries whose extents the origin no longer has."""
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(due.wait(), SWEEP_SECONDS)
            due.clear()
            entries = [
                cached for batch, cached in self._entries.items() if batch.volume == origin.id
            ]
            if not entries:
                del self._sweepers[origin.id]
                return
            used, alive = (
                {extent_id for cached in entries for extent_id in cached.batch.extents},
                set[int](),
            )
            with contextlib.suppress(StoreError):
                alive = set(await (await self._peers.link(origin)).call(Alive(list(used))))
            for entry in entries:
                if not alive.issuperset(entry.batch.extents):
                    self._drop(entry)

    # Filling an entry

    async def _fill(self, entry: _CacheEntry, origin: VolumeInfo, cold: list[memory.Range]) -> None:
        batch, extents = entry.batch, list(entry.batch.extents)
        with HeldExtents(self._pool, [entry.extent]) as held:
            try:
                if cold:
                    await self._pool.fault_in(cold)
                into = held.first_bytes(entry.nbytes)
                async with self._peers.holding(origin, extents) as lease:
                    request = Locate(extents, batch.digest, entry.nbytes, self._peers.own)
                    reply = await lease.link.call(request)
                    base = self._entries.get(batch._replace(extents=tuple(reply.bases or ())))
                    if base is not None and base.filled.done():
                        return await self._patch(lease, base, into)
                    supplier = None if entry.overlaps else reply.supplier
                    if supplier is None or not await self._borrow(supplier, origin, entry, into):
                        missing = gaps(await self._copy_overlaps(entry, into), entry.nbytes)
                        await self._peers.read(lease, entry.rows, into, missing)
            except BaseException:
                self._drop(entry)
                raise
            finally:
                entry.overlaps = []

    async def _copy_overlaps(self, entry: _CacheEntry, into: Span) -> list[Range]:
        """Copy what earlier entries have of this one, and return the ranges that were filled."""
        filled: list[Range] = []
        for other, (plan, ranges) in entry.overlaps:
            await asyncio.wait([other.filled])
            if self._entries.get(other.batch) is other:  # it neither failed nor was dropped
                with HeldExtents.take(self._pool, [other.extent]) as held:
                    await copy(Span(plan.source, held.buffers), Span(plan.target, into.buffers))
                filled += ranges
        return filled

    async def _borrow(
        self, supplier: VolumeInfo, origin: VolumeInfo, entry: _CacheEntry, into: Span
    ) -> bool:
        """Fill an entry from another host's cache. False if that lacks it or does not answer."""
        if time.monotonic() < self._avoided.get(supplier.id, 0):
            return False
        copied = asyncio.Event()

        async def fetch() -> None:
            lease, extents = Lease(await self._peers.link(supplier)), list(entry.batch.extents)
            try:
                await lease.link.call(Mirror(lease.id, origin, extents, entry.rows, False))
                await self._peers.read(lease, contiguous(into.nbytes).rows(0, into.nbytes), into)
            finally:
                lease.release()
            copied.set()

        with contextlib.suppress(StoreError, TimeoutError):
            await together(fetch(), self._watch(supplier, copied))
        return copied.is_set()

    async def _watch(self, supplier: VolumeInfo, copied: asyncio.Event) -> None:
        """Raise once the supplier is silent. One that is waiting for its bytes still answers."""
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(copied.wait(), PROBE_SECONDS)
            if copied.is_set():
                return
            try:
                async with asyncio.timeout(SILENT_SECONDS):
                    await (await self._peers.link(supplier)).call(Alive([]))
            except (StoreError, TimeoutError):
                now = time.monotonic()
                self._avoided = {
                    volume_id: until for volume_id, until in self._avoided.items() if until > now
                }
                self._avoided[supplier.id] = now + AVOID_SECONDS
                raise

    async def _patch(self, lease: Lease, base: _CacheEntry, into: Span) -> None:
        """Fill an entry from the same batch of the previous version, and the changes to it."""
        with HeldExtents.take(self._pool, [base.extent]) as held:
            await copy(held.first_bytes(into.nbytes), into)
        source = Selection(base.rows.cells, base.rows.columns)
        for start in range(0, into.nbytes, COMPARED_BYTES):
            part = into.part(start, min(start + COMPARED_BYTES, into.nbytes))
            rows = source.rows(base.rows.start + start, base.rows.start + start + part.nbytes)
            changes = await lease.link.call(Compare(lease.id, rows))
            self._peers.received_bytes += changes.nbytes if changes else 0
            if changes is None or not await in_thread(apply_changes, _packed(part), changes):
                await self._peers.read(lease, rows, part)


class Origin:
    """What a volume does for the host caches that copy its extents.

    It tells each cache which other cache to fetch from. For a put with `delta`, it also keeps the
    previous version's extent, the *base*, and reports what changed since.
    """

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._bases: dict[int, int] = {}  # for an extent put with `delta`, the one before it
        # By a batch's first extent, then by the batch: the hosts in the order that they came.
        self._copiers: dict[int, dict[tuple[bytes | int, ...], list[VolumeInfo]]] = {}

    def keep_base(self, extent: int, base: int) -> None:
        if base in self._pool.arena.extents:
            self._pool.arena.hold([base])
            self._bases[extent] = base

    def forget(self, extents: list[int]) -> None:
        if self._bases or self._copiers:
            for extent in extents:
                self._copiers.pop(extent, None)
                if extent in self._bases:
                    self._pool.arena.release([self._bases.pop(extent)])

    def drop_bases(self) -> bool:
        """Release all bases to make room, and say if there were any. Readers then fetch in full."""
        bases, self._bases = self._bases, {}
        self._pool.arena.release(bases.values())
        return bool(bases)

    def locate(self, request: Locate) -> Located:
        """Tell a cache where to get a batch.

        Only the first host to ask reads it from here. The n-th is sent to host n // 2, so that the
        copies spread as a binary tree.
        """
        first, supplier = request.extents[0], None
        if request.nbytes >= MIN_SHARED_BYTES and not self._pool.arena.find(first).freed:
            batches = self._copiers.setdefault(first, {})
            earlier = batches.setdefault((request.digest, *request.extents), [])
            # A host that asks again is given no supplier, as that supplier could be waiting for
            # this very host.
            if request.asker not in earlier:
                earlier.append(request.asker)
                supplier = earlier[len(earlier) // 2 - 1] if len(earlier) > 1 else None
        return Located(self._bases_of(request.extents), supplier)

    async def changes(self, extents: list[int], rows: Rows) -> Changes | None:
        """Return what changed since the base, or None if there is no base or too much changed."""
        if (bases := self._bases_of(extents)) is None:
            return None
        with (
            HeldExtents.take(self._pool, bases) as old,
            HeldExtents.take(self._pool, extents) as new,
        ):
            return await in_thread(_compare, rows.span(old.buffers), rows.span(new.buffers))

    def _bases_of(self, extents: list[int]) -> list[int] | None:
        bases = [self._bases.get(extent, 0) for extent in extents]
        return bases if all(bases) else None


def _compare(old: Span, new: Span) -> Changes | None:
    return find_changes(_packed(old), _packed(new))


def _packed(span: Span) -> memoryview:
    """Return a span's bytes end to end. They are copied unless they are one run already."""
    import numpy  # unlike a bytearray, its memory is not cleared first

    return span.window() or gather([span], numpy.empty(span.nbytes, "u1").data)


def find_changes(old: memoryview, new: memoryview) -> Changes | None:
    """Return the positions and values of the 2-byte words that differ, or None if too many do.

    Each changed bf16 element costs 6 bytes, so with 1% changed the result is a 33rd of the whole.
    """
    import numpy

    words = len(new) // 2
    before, after = (numpy.frombuffer(data, "<u2", words) for data in (old, new))
    positions = numpy.flatnonzero(before != after)
    if len(positions) > MAX_CHANGED_SHARE * words:
        return None
    values = after[positions].tobytes() + bytes(new[2 * words :])  # and an odd last byte
    return Changes(positions.astype("<u4").tobytes(), values, xxhash.xxh3_128_digest(new))


def apply_changes(data: memoryview, changes: Changes) -> bool:
    """Apply changes in place, and return whether the result has the new version's digest."""
    import numpy

    words = len(data) // 2
    positions = numpy.frombuffer(changes.positions, "<u4")
    values = numpy.frombuffer(changes.values, "<u2", len(positions))
    numpy.frombuffer(data, "<u2", words)[positions] = values
    data[2 * words :] = changes.values[2 * len(positions) :]
    return xxhash.xxh3_128_digest(data) == changes.digest
