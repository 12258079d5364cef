"""A volume's share of a save: it gathers stretches of one file, hashes them and writes them."""

import contextlib
import mmap
import os

from meshstore_core.digests import block_hashes
from meshstore_core.disk import write_at
from meshstore_core.errors import InvalidValueError, StoreError
from meshstore_core.messages.records import VolumeInfo
from meshstore_core.messages.spans import Scrap, Stretch
from meshstore_core.messages.to_volume import Export
from meshstore_core.strides import packed_strides
from meshstore_core.workers import in_thread, together

from .peers import Peers
from .pool import Pool
from .rows import copy_rows

MAX_EXPORT_BYTES = 32 << 20


async def export(request: Export, pool: Pool, peers: Peers) -> list[list[bytes]]:
    scraps = [scrap for stretch in request.stretches for scrap in stretch.scraps]
    sizes = sum(each.nbytes for each in request.stretches), sum(s.span.nbytes for s in scraps)
    if not sizes[0] == sizes[1] <= MAX_EXPORT_BYTES:
        raise InvalidValueError(f"an export is at most {MAX_EXPORT_BYTES} bytes, all covered")
    own = list({scrap.span.extent for scrap in scraps if scrap.volume == peers.own_id})
    pool.arena.hold(own)
    try:
        sources = {s: pool.window(s.span) for s in scraps if s.volume == peers.own_id}
        await together(*(_fetch(peers, peer, scraps, sources) for peer in request.peers))
        return await in_thread(_write, request, sources, peers.own_id)
    except OSError as error:
        # The caller then writes the file itself: this host may not share its file system.
        raise StoreError(f"cannot write {request.path}: {error}") from None
    finally:
        pool.arena.release(own)


async def _fetch(
    peers: Peers, peer: VolumeInfo, scraps: list[Scrap], sources: dict[Scrap, memoryview]
) -> None:
    theirs = [scrap for scrap in scraps if scrap.volume == peer.id]
    fetched = _scratch(sum(scrap.span.nbytes for scrap in theirs))
    await peers.fetch(peer, [scrap.span for scrap in theirs], fetched)
    for scrap in theirs:
        sources[scrap], fetched = fetched[: scrap.span.nbytes], fetched[scrap.span.nbytes :]


def _write(request: Export, sources: dict[Scrap, memoryview], own_id: int) -> list[list[bytes]]:
    fd = os.open(request.path, os.O_WRONLY)
    try:
        write_at(fd, memoryview(request.header), 0)
        hashes = []
        for stretch in request.stretches:
            data = _assemble(stretch, sources, own_id)
            hashes.append(block_hashes(data))
            write_at(fd, data, stretch.offset)
        if request.sync:
            os.fsync(fd)
        return hashes
    finally:
        os.close(fd)


def _assemble(stretch: Stretch, sources: dict[Scrap, memoryview], own_id: int) -> memoryview:
    if len(stretch.scraps) == 1 and not stretch.scraps[0].span.shape:
        return sources[stretch.scraps[0]]
    data = _scratch(stretch.nbytes)
    for scrap in stretch.scraps:
        span = scrap.span
        strides = span.strides if scrap.volume == own_id else packed_strides(span.shape, span.width)
        copy_rows(span, data[scrap.offset :], scrap.strides, sources[scrap], strides)
    return data


def _scratch(size: int) -> memoryview:
    """A large buffer gets a mapping of its own, in huge pages, which goes back when it dies."""
    if size < 1 << 20:
        return memoryview(bytearray(size))
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)
