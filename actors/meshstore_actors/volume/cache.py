"""The host cache: blocks of other hosts' extents, fetched once for all the readers on this host.

An extent never changes, so a cached block is never stale. Blocks that are fetched together lie
end to end in a lot, which stays until its origin drops the extent or the volume needs the room.
"""

import asyncio
import contextlib
from collections.abc import Iterator
from itertools import groupby
from operator import sub

from meshstore_core.errors import NotFoundError, StoreError
from meshstore_core.messages.records import VolumeInfo
from meshstore_core.messages.spans import Block, Span, span_of
from meshstore_core.messages.to_volume import (
    Alive,
    Compare,
    Fragment,
    Locate,
    Mirror,
    Read,
    Release,
)
from meshstore_core.net.link import Link
from meshstore_core.regions import Shape
from meshstore_core.strides import distance, packed_strides, rows
from meshstore_core.workers import in_thread

from .blocks import block_span, common, without
from .deltas import apply_changes
from .peers import Peers, batches
from .pool import Pool
from .rows import copy_rows

SWEEP_SECONDS = 1.0
MAX_SEARCHED = 1024  # blocks of one local tensor; beyond that, only equal blocks are shared

_Source = tuple[int, int]  # a volume and its extent


class _Lot:
    def __init__(self, source: _Source, extent: int, blocks: list[Block]) -> None:
        self.source = source
        self.extent = extent
        self.blocks = blocks
        self.filled: asyncio.Task[None]


_Place = tuple[_Lot, int]  # a lot, and a block's offset in it
_Found = tuple[Block, Block, _Place]  # a part, of a cached block, at a place


class HostCache:
    def __init__(self, pool: Pool, peers: Peers) -> None:
        self.nbytes = 0
        self._pool = pool
        self._peers = peers
        self._lots: dict[_Lot, None] = {}  # least recently used first
        self._places: dict[tuple[int, int, int], dict[Block, _Place]] = {}  # by local tensor
        self._sweepers: dict[int, tuple[asyncio.Task[None], asyncio.Event]] = {}  # by origin

    def mirror(self, request: Mirror) -> tuple[list[list[Fragment]], list[_Lot]]:
        """Where each block will be once the lots are filled. The caller must release the lots."""
        found, missing = [], dict[int, dict[Block, None]]()
        held: list[_Lot] = []
        try:
            for block in request.blocks:
                parts, rest = self._cover(request.origin.id, block)
                if rest and not request.may_fetch:
                    raise NotFoundError("the block is not in this cache")
                if rest:
                    # One request may overlap itself; then both get their own copy.
                    missing.setdefault(block.extent, {}).update(dict.fromkeys(rest))
                found.append((parts, rest))
            self._hold({lot: None for parts, _ in found for _, _, (lot, _) in parts}, held)
            for blocks in missing.values():
                self._hold({self._new_lot(request.origin, list(blocks)): None}, held)
        except BaseException:
            self._pool.arena.release(lot.extent for lot in held)
            raise
        for parts, rest in found:
            parts += [(b, b, self._places[request.origin.id, b.extent, b.origin][b]) for b in rest]
        return [[self._fragment(*part) for part in parts] for parts, _ in found], held

    def extents(self) -> set[int]:
        return {lot.extent for lot in self._lots}

    def evict(self, nbytes: int) -> bool:
        """Drop lots that nobody is reading, to make room. False if there are none."""
        before, extents = self.nbytes, self._pool.arena.extents
        for lot in list(self._lots):
            if before - self.nbytes < nbytes and not extents[lot.extent].holds:
                self._drop(lot)
        return self.nbytes < before

    def _hold(self, lots: dict[_Lot, None], held: list[_Lot]) -> None:
        self._pool.arena.hold([lot.extent for lot in lots])
        held += lots
        for lot in lots:
            self._lots[lot] = self._lots.pop(lot)

    def _cover(self, volume: int, block: Block) -> tuple[list[_Found], list[Block]]:
        """The parts of a block that are here, and the rest."""
        places = self._places.get((volume, block.extent, block.origin), {})
        if block in places:
            return [(block, block, places[block])], []
        found, rest = [], [block]
        for cached, place in places.items() if len(places) <= MAX_SEARCHED else ():
            for each in list(rest):
                if (part := common(each, cached)) is not None:
                    found.append((part, cached, place))
                    rest.remove(each)
                    rest += without(each, part)
        return found, rest

    def _fragment(self, part: Block, cached: Block, place: _Place) -> Fragment:
        lot, offset = place
        strides = packed_strides(cached.shape, cached.itemsize)
        offset += _distance(cached, part, strides)
        base = self._pool.arena.extents[lot.extent].offset
        return Fragment(lot.extent, base, offset, strides, part.start, part.shape)

    def _new_lot(self, origin: VolumeInfo, blocks: list[Block]) -> _Lot:
        [extent], cold = self._pool.allocate([sum(block.nbytes for block in blocks)])
        lot, offset = _Lot((origin.id, blocks[0].extent), extent, blocks), 0
        is_new_source = (*lot.source, blocks[0].origin) not in self._places
        self._lots[lot] = None
        self.nbytes += self._pool.arena.extents[extent].size
        for block in blocks:
            self._places.setdefault((*lot.source, block.origin), {})[block] = lot, offset
            offset += block.nbytes
        lot.filled = asyncio.create_task(self._fill(lot, origin, cold))
        lot.filled.add_done_callback(lambda task: task.cancelled() or task.exception())
        if origin.id not in self._sweepers:
            due = asyncio.Event()
            self._sweepers[origin.id] = asyncio.create_task(self._sweep(origin, due)), due
        elif is_new_source:  # a new version: the last one's lots can be its warm memory
            self._sweepers[origin.id][1].set()
        return lot

    def _drop(self, lot: _Lot) -> None:
        if lot in self._lots:
            del self._lots[lot]
            self.nbytes -= self._pool.arena.extents[lot.extent].size
            for block in lot.blocks:
                places = self._places[*lot.source, block.origin]
                del places[block]
                if not places:
                    del self._places[*lot.source, block.origin]
            self._pool.arena.free([lot.extent])

    async def _sweep(self, origin: VolumeInfo, due: asyncio.Event) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(due.wait(), SWEEP_SECONDS)
            due.clear()
            lots = [lot for lot in self._lots if lot.source[0] == origin.id]
            if not lots:
                del self._sweepers[origin.id]
                return
            alive: set[int] = set()
            with contextlib.suppress(StoreError):
                link = await self._peers.link(origin)
                alive = set(await link.call(Alive(list({lot.source[1] for lot in lots}))))
            for lot in lots:
                if lot.source[1] not in alive:
                    self._drop(lot)

    # Filling a lot

    async def _fill(self, lot: _Lot, origin: VolumeInfo, cold: list[tuple[int, int]]) -> None:
        try:
            if cold:
                await self._pool.fault_in(cold)
            async with self._peers.holding(origin, {lot.source[1]}) as link:
                base, suppliers = await link.call(
                    Locate(lot.source[1], lot.blocks, self._peers.own)
                )
                rest = self._pool.window(Span(lot.extent, 0, sum(b.nbytes for b in lot.blocks)))
                for supplier, run in groupby(
                    zip(suppliers, lot.blocks, strict=True), lambda p: p[0]
                ):
                    blocks = [block for _, block in run]
                    size = sum(block.nbytes for block in blocks)
                    into, rest = rest[:size], rest[size:]
                    if base is not None and await self._patch(link, origin.id, base, blocks, into):
                        continue
                    if supplier is None or not await self._borrow(supplier, origin, blocks, into):
                        await self._peers.read(link, list(map(block_span, blocks)), into)
        except BaseException:
            self._drop(lot)
            raise
        finally:
            self._pool.arena.release([lot.extent])

    async def _borrow(
        self, supplier: VolumeInfo, origin: VolumeInfo, blocks: list[Block], into: memoryview
    ) -> bool:
        """From another host's cache, if it still has each block in one piece."""
        with contextlib.suppress(StoreError):
            link, ticket = await self._peers.link(supplier), self._peers.new_ticket()
            try:
                found = await link.call(Mirror(ticket, origin, blocks, may_fetch=False))
                if all(len(fragments) == 1 for fragments in found):
                    spans = [_span(one, b.itemsize) for [one], b in zip(found, blocks, strict=True)]
                    await self._peers.read(link, spans, into)
                    return True
            finally:
                link.tell(Release(ticket))
        return False

    async def _patch(
        self, link: Link, volume: int, base: int, blocks: list[Block], into: memoryview
    ) -> bool:
        """From the previous version's blocks, if they are all here, and the origin's changes."""
        covers = [self._cover(volume, block._replace(extent=base)) for block in blocks]
        lots = {lot for parts, _ in covers for _, _, (lot, _) in parts}
        if any(rest for _, rest in covers) or not all(lot.filled.done() for lot in lots):
            return False
        extents = [lot.extent for lot in lots]
        self._pool.arena.hold(extents)
        try:
            await in_thread(_copy_all, list(self._copies(blocks, covers, into)))
        finally:
            self._pool.arena.release(extents)
        for spans, window in batches(list(map(block_span, blocks)), into):
            changes = await link.call(Compare(spans))
            self._peers.received_bytes += changes.nbytes if changes else 0
            if changes is None or not await in_thread(apply_changes, window, changes):
                await link.call(Read(spans), into=window)
                self._peers.received_bytes += len(window)
        return True

    def _copies(
        self, blocks: list[Block], covers: list[tuple[list[_Found], list[Block]]], into: memoryview
    ) -> Iterator[tuple[Span, memoryview, Shape, memoryview, Shape]]:
        for block, (parts, _) in zip(blocks, covers, strict=True):
            strides = packed_strides(block.shape, block.itemsize)
            for found in parts:
                old = self._fragment(*found)
                width, shape, theirs, ours = rows(old.shape, block.itemsize, old.strides, strides)
                span = Span(old.extent, old.offset, width, shape, theirs)
                target = into[_distance(block, found[0], strides) :]
                yield span, target, ours, self._pool.window(span), theirs
            into = into[block.nbytes :]


def _copy_all(copies: list[tuple[Span, memoryview, Shape, memoryview, Shape]]) -> None:
    for copy in copies:
        copy_rows(*copy)


def _distance(block: Block, part: Block, strides: Shape) -> int:
    """From a packed block's first byte to that of a part of it."""
    return distance(map(sub, part.start, block.start), strides)


def _span(fragment: Fragment, itemsize: int) -> Span:
    return span_of(fragment.extent, fragment.offset, fragment.shape, fragment.strides, itemsize)
