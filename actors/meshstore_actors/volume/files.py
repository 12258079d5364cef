"""A volume's share of saving or loading a checkpoint.

For a save, it gathers each batch of a file from its own and other volumes' extents, hashes it and
writes it. For a load, it reads pieces of files into an extent that the caller has leased, and
returns their checksums. The caller does whatever a volume cannot, so a save or a load still
succeeds if this host cannot reach the storage, or `storage/access.py` forbids it.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from meshstore_core.copying.engine import copy, copy_now
from meshstore_core.copying.plan import WIDTH, Buffers, Span
from meshstore_core.digests import block_hashes
from meshstore_core.errors import InvalidValueError, NotFoundError, StoreError
from meshstore_core.memory import scratch
from meshstore_core.messages.files import (
    BeginFile,
    EndFile,
    Export,
    FileBatch,
    FileRequest,
    Gather,
    HashBatch,
    Import,
    Imported,
    Piece,
)
from meshstore_core.storage.access import for_client
from meshstore_core.storage.reading import end_to_end, placing, read_pieces
from meshstore_core.storage.writing import OrderedWriter
from meshstore_core.workers import in_thread, together

from .peers import Peers
from .pool import HeldExtents, Pool

MAX_BATCH_BYTES = 32 << 20

_closing: set[asyncio.Task[None]] = set()


class Files:
    """Serves one connection's file requests. `writable` returns the extents of a put's lease."""

    def __init__(self, pool: Pool, peers: Peers, writable: Callable[[int], list[int]]) -> None:
        self._pool = pool
        self._peers = peers
        self._writable = writable
        self._writers: dict[int, OrderedWriter] = {}
        # One caller's reads may take half of the worker threads, so that a slow disk cannot hold up
        # all copies.
        self._reads = asyncio.Semaphore(len(os.sched_getaffinity(0)) + 1)

    def handle(self, request: FileRequest) -> Coroutine[Any, Any, object]:
        match request:
            case BeginFile():
                return self._begin(request)
            case Export():
                return self._export(request)
            case EndFile():
                return self._end(request)
            case Import():
                return self._import(request)
            case HashBatch():
                return self._hash(request.batch)

    def close(self) -> None:
        while self._writers:
            task = asyncio.create_task(self._writers.popitem()[1].close())
            _closing.add(task)
            task.add_done_callback(_closing.discard)

    # Saving

    async def _begin(self, request: BeginFile) -> None:
        if request.file in self._writers:
            raise InvalidValueError(f"file {request.file} is in use")
        file = for_client(request.path, request.settings, self._peers.own.allowed)
        self._writers[request.file] = OrderedWriter(file, request.size)
        with self._writing(request.file) as writer:
            await writer.write(0, memoryview(request.header))

    async def _export(self, request: Export) -> list[list[bytes]]:
        async with self._gathered(request.batch) as data:
            hashes = await in_thread(_hashes, request.batch.sections, data)
            with self._writing(request.file) as writer:
                await writer.write(request.offset, data)
        return hashes

    async def _end(self, request: EndFile) -> None:
        try:
            if request.keep:
                with self._writing(request.file) as writer:
                    await writer.finish()
        finally:
            if request.file in self._writers:
                await self._writers.pop(request.file).close()

    @contextmanager
    def _writing(self, file: int) -> Iterator[OrderedWriter]:
        if file not in self._writers:
            raise NotFoundError("the file is not open: its write was cancelled, or has ended")
        try:
            yield self._writers[file]
        except OSError as error:
            raise StoreError(f"the volume cannot write the file: {error}") from None

    # Loading

    async def _import(self, request: Import) -> Imported:
        sizes = [piece.size for piece in request.pieces]
        if min(sizes, default=0) <= 0 or sum(sizes) > MAX_BATCH_BYTES:
            raise InvalidValueError(
                f"an import takes 1 to {MAX_BATCH_BYTES:,} bytes, and no empty piece"
            )
        # Take another hold, as the caller may release its lease while a thread is still reading.
        with HeldExtents.take(self._pool, self._writable(request.lease)) as held:
            extent = held.describe()
            memory = self._pool.file.bytes[extent.offsets[0] :][: extent.sizes[0]]
            async with self._reads:
                try:
                    return Imported(await in_thread(self._read, request, memory))
                except (OSError, InvalidValueError) as error:
                    return Imported([], str(error))

    def _read(self, request: Import, extent: memoryview) -> list[bytes]:
        """Read the pieces: straight into the extent where possible, or else through a buffer."""
        file = for_client(request.path, request.settings, self._peers.own.allowed)
        places = [_place(piece, extent) for piece in request.pieces]
        others = [
            piece for piece, place in zip(request.pieces, places, strict=True) if place is None
        ]
        spare = scratch(sum(piece.size for piece in others))
        spares = iter(end_to_end(others, spare))
        buffers = [place or next(spares) for place in places]
        checksums = read_pieces(file, request.tag, request.pieces, buffers)
        if any(piece.kept for piece in others):
            source, target = placing(others)
            copy_now(Span(source, Span.of(spare).buffers), Span(target, Span.of(extent).buffers))
        return checksums

    async def _hash(self, batch: FileBatch) -> list[list[bytes]]:
        async with self._gathered(batch) as data:
            return await in_thread(_hashes, batch.sections, data)

    # Both

    @asynccontextmanager
    async def _gathered(self, batch: FileBatch) -> AsyncIterator[memoryview]:
        """Yield a batch's bytes end to end, fetching from other volumes what is not here."""
        nbytes, peers = sum(batch.sections), self._peers
        gathered = sum(source.target.stop - source.target.start for source in batch.gathers)
        if not nbytes == gathered <= MAX_BATCH_BYTES:
            raise InvalidValueError(
                f"a batch takes at most {MAX_BATCH_BYTES:,} bytes, and its gathers must fill it"
            )

        async def gather(source: Gather) -> None:
            target = source.target.span(windows)
            if source.volume.id == peers.own_id:
                return await copy(source.source.span(own.buffers), target)
            async with peers.holding(source.volume, source.extents) as lease:
                await peers.read(lease, source.source, target)

        here = [source for source in batch.gathers if source.volume.id == peers.own_id]
        with HeldExtents.take(self._pool, here[0].extents if here else []) as own:
            data = None
            if here and len(batch.gathers) == len(batch.windows) == 1:
                # If the bytes are one run in the arena, they need no copy.
                data = here[0].source.span(own.buffers).window()
            if data is None:
                data = scratch(nbytes)
                windows = Buffers.within(data, batch.windows)
                await together(*map(gather, batch.gathers))
            yield data


def _place(piece: Piece, extent: memoryview) -> memoryview | None:
    """Return where to read a piece directly, if all of it is kept and goes to one run."""
    match piece.target:
        case [[0, 1, offset, _] as row] if piece.size == piece.kept == row[WIDTH]:
            if 0 <= offset <= len(extent) - piece.size:
                return extent[offset : offset + piece.size]
    return None


def _hashes(sections: list[int], data: memoryview) -> list[list[bytes]]:
    hashes = []
    for size in sections:
        hashes.append(block_hashes(data[:size]))
        data = data[size:]
    return hashes
