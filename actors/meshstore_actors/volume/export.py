"""A volume's share of a save: it gathers a batch of one file, hashes it and writes it."""

import os

from meshstore_core.copying.engine import copy
from meshstore_core.copying.plan import Buffers
from meshstore_core.digests import block_hashes
from meshstore_core.disk import write_at
from meshstore_core.errors import InvalidValueError, StoreError
from meshstore_core.memory import scratch
from meshstore_core.messages.to_volume import Export, Gather
from meshstore_core.workers import in_thread, together

from .holds import Held
from .peers import Peers
from .pool import Pool

MAX_EXPORT_BYTES = 32 << 20


async def export(request: Export, pool: Pool, peers: Peers) -> list[list[bytes]]:
    nbytes = sum(request.sections)
    gathered = sum(each.target.stop - each.target.start for each in request.gathers)
    if not nbytes == gathered <= MAX_EXPORT_BYTES:
        raise InvalidValueError(f"an export is at most {MAX_EXPORT_BYTES} bytes, all covered")

    async def gather(each: Gather) -> None:
        target = each.target.span(windows)
        if each.volume.id == peers.own_id:
            return await copy(each.source.span(own.buffers), target)
        async with peers.holding(each.volume, each.extents) as lease:
            await peers.read(lease, each.source, target)

    here = [each for each in request.gathers if each.volume.id == peers.own_id]
    with Held.take(pool, here[0].extents if here else []) as own:
        data = None
        if here and len(request.gathers) == len(request.windows) == 1:
            data = here[0].source.span(own.buffers).window()  # it may already lie as in the file
        if data is None:
            data = scratch(nbytes)
            windows = Buffers.within(data, request.windows)
            await together(*map(gather, request.gathers))
        try:
            return await in_thread(_write, request, data)
        except OSError as error:
            # The caller then writes the file itself: this host may not share its file system.
            raise StoreError(f"cannot write {request.path}: {error}") from None


def _write(request: Export, data: memoryview) -> list[list[bytes]]:
    fd = os.open(request.path, os.O_WRONLY)
    try:
        write_at(fd, memoryview(request.header), 0)
        write_at(fd, data, request.offset)
        if request.sync:
            os.fsync(fd)
    finally:
        os.close(fd)
    hashes = []
    for size in request.sections:
        hashes.append(block_hashes(data[:size]))
        data = data[size:]
    return hashes
