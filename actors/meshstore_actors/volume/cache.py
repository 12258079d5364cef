"""The host cache: bytes of other hosts' extents, fetched once for all the readers on this host.

A reader asks for a batch of its copy plan at a time. Each batch becomes an entry, with the bytes
end to end in an extent of this volume. Readers with the same plan share their entries. A new entry
is filled in the cheapest way that there is:

1. from the same batch of the previous version, and the origin's list of changes;
2. from another host's cache, for as long as that host answers;
3. from the entries here that overlap it, and from the origin for the rest.

An extent never changes, so an entry is never stale. It stays until its origin drops one of its
extents, or this volume needs the room.
"""

import asyncio
import contextlib
import time

from meshstore_core import memory
from meshstore_core.copying.engine import copy
from meshstore_core.copying.plan import Rows, Selection, Span, contiguous
from meshstore_core.errors import NotFoundError, StoreError
from meshstore_core.messages.records import VolumeInfo
from meshstore_core.messages.to_volume import Alive, Compare, Locate, Mirror
from meshstore_core.net.batches import Range, packed
from meshstore_core.net.leases import Lease
from meshstore_core.workers import in_thread, together

from .deltas import apply_changes
from .holds import Held
from .overlaps import Batch, Overlap, Overlaps, gaps
from .peers import Peers
from .pool import Pool

SWEEP_SECONDS = 1.0
COMPARED_BYTES = 4 << 20  # at a time
# The origin has the same bytes, so another host's cache is not worth the store's whole timeout.
PROBE_SECONDS = 0.25
SILENT_SECONDS = 2.0
AVOID_SECONDS = 30.0


class _Entry:
    def __init__(self, batch: Batch, rows: Rows, extent: int) -> None:
        self.batch = batch
        self.rows = rows
        self.extent = extent
        self.nbytes = rows.stop - rows.start
        self.overlaps: list[tuple[_Entry, Overlap]] = []  # earlier entries, until it is filled
        self.filled: asyncio.Task[None]


class HostCache:
    def __init__(self, pool: Pool, peers: Peers) -> None:
        self.nbytes = 0
        self._pool = pool
        self._peers = peers
        self._overlaps = Overlaps()
        self._entries: dict[Batch, _Entry] = {}  # least recently used first
        # By origin and extent: the entries that use it, and between which of its bytes.
        self._users: dict[tuple[int, int], dict[_Entry, Range]] = {}
        self._sweepers: dict[int, tuple[asyncio.Task[None], asyncio.Event]] = {}  # by origin
        self._avoided: dict[int, float] = {}  # suppliers that fell silent, and until when

    def mirror(self, request: Mirror) -> tuple[Held, asyncio.Task[None]]:
        """The extent that has the batch once the task is done."""
        batch = Batch.of(request.origin.id, request.extents, request.rows)
        entry = self._entries.get(batch)
        # An entry that waits for others here must not be waited for by other hosts, in a ring.
        if not request.may_fetch and (entry is None or entry.overlaps):
            raise NotFoundError("the batch is not in this cache")
        entry = entry or self._new_entry(request, batch)
        self._entries[batch] = self._entries.pop(batch)
        return Held.take(self._pool, [entry.extent]), entry.filled

    def extents(self) -> set[int]:
        return {entry.extent for entry in self._entries.values()}

    def evict(self, nbytes: int) -> bool:
        """Drop entries that nobody is reading, to make room. False if there are none."""
        before, extents = self.nbytes, self._pool.arena.extents
        for entry in list(self._entries.values()):
            if before - self.nbytes < nbytes and not extents[entry.extent].holds:
                self._drop(entry)
        return self.nbytes < before

    def _new_entry(self, request: Mirror, batch: Batch) -> _Entry:
        origin, rows = request.origin, request.rows
        bounds = {
            (origin.id, batch.extents[buffer]): used
            for buffer, used in self._overlaps.bounds(batch, rows).items()
        }
        [extent], cold = self._pool.allocate([rows.stop - rows.start])
        entry = self._entries[batch] = _Entry(batch, rows, extent)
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
        elif is_new_version:  # the last one's entries can be its warm memory
            self._sweepers[origin.id][1].set()
        return entry

    def _overlapping(
        self, entry: _Entry, bounds: dict[tuple[int, int], Range]
    ) -> list[tuple[_Entry, Overlap]]:
        near = {
            other: None
            for source, (start, stop) in bounds.items()
            for other, (other_start, other_stop) in self._users.get(source, {}).items()
            if start < other_stop and other_start < stop
        }
        shared = self._overlaps.shared
        found = [(each, shared(each.batch, each.rows, entry.batch, entry.rows)) for each in near]
        return [(other, overlap) for other, overlap in found if overlap.ranges]

    def _drop(self, entry: _Entry) -> None:
        if self._entries.get(entry.batch) is entry:
            del self._entries[entry.batch]
            self.nbytes -= self._pool.arena.extents[entry.extent].size
            for extent in entry.batch.extents:
                users = self._users.get((entry.batch.volume, extent), {})
                if users.pop(entry, None) and not users:
                    del self._users[entry.batch.volume, extent]
            self._pool.arena.free([entry.extent])

    async def _sweep(self, origin: VolumeInfo, due: asyncio.Event) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(due.wait(), SWEEP_SECONDS)
            due.clear()
            entries = [each for batch, each in self._entries.items() if batch.volume == origin.id]
            if not entries:
                del self._sweepers[origin.id]
                return
            used, alive = {at for each in entries for at in each.batch.extents}, set[int]()
            with contextlib.suppress(StoreError):
                alive = set(await (await self._peers.link(origin)).call(Alive(list(used))))
            for entry in entries:
                if not alive.issuperset(entry.batch.extents):
                    self._drop(entry)

    # Filling an entry

    async def _fill(self, entry: _Entry, origin: VolumeInfo, cold: list[memory.Range]) -> None:
        batch, extents = entry.batch, list(entry.batch.extents)
        with Held(self._pool, [entry.extent]) as held:
            try:
                if cold:
                    await self._pool.fault_in(cold)
                into = held.first_bytes(entry.nbytes)
                async with self._peers.holding(origin, extents) as lease:
                    request = Locate(extents, batch.digest, entry.nbytes, self._peers.own)
                    found = await lease.link.call(request)
                    base = self._entries.get(batch._replace(extents=tuple(found.bases or ())))
                    if base is not None and base.filled.done():
                        return await self._patch(lease, base, into)
                    supplier = None if entry.overlaps else found.supplier
                    if supplier is None or not await self._borrow(supplier, origin, entry, into):
                        missing = gaps(await self._copy_overlaps(entry, into), entry.nbytes)
                        await self._peers.read(lease, entry.rows, into, missing)
            except BaseException:
                self._drop(entry)
                raise
            finally:
                entry.overlaps = []

    async def _copy_overlaps(self, entry: _Entry, into: Span) -> list[Range]:
        filled: list[Range] = []
        for other, (plan, ranges) in entry.overlaps:
            await asyncio.wait([other.filled])
            if self._entries.get(other.batch) is other:  # it neither failed nor was dropped
                with Held.take(self._pool, [other.extent]) as held:
                    await copy(Span(plan.source, held.buffers), Span(plan.target, into.buffers))
                filled += ranges
        return filled

    async def _borrow(
        self, supplier: VolumeInfo, origin: VolumeInfo, entry: _Entry, into: Span
    ) -> bool:
        """From another host's cache, if it still has the batch and is not frozen or cut off."""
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
        """Raises once the supplier is silent. One that waits for its own supplier still answers."""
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
                self._avoided = {at: until for at, until in self._avoided.items() if until > now}
                self._avoided[supplier.id] = now + AVOID_SECONDS
                raise

    async def _patch(self, lease: Lease, base: _Entry, into: Span) -> None:
        """From the same batch of the previous version, and the origin's changes to it."""
        with Held.take(self._pool, [base.extent]) as held:
            await copy(held.first_bytes(into.nbytes), into)
        source = Selection(base.rows.cells, base.rows.columns)
        for start in range(0, into.nbytes, COMPARED_BYTES):
            part = into.part(start, min(start + COMPARED_BYTES, into.nbytes))
            rows = source.rows(base.rows.start + start, base.rows.start + start + part.nbytes)
            changes = await lease.link.call(Compare(lease.id, rows))
            self._peers.received_bytes += changes.nbytes if changes else 0
            if changes is None or not await in_thread(apply_changes, packed([part]), changes):
                await self._peers.read(lease, rows, part)
