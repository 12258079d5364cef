"""Loads an opened checkpoint into the store.

A load is an ordinary put with one part for each volume, except that the caller sends no tensor
data. It tells each volume which ranges of which files to read, following `load_plan`. The caller
reads data itself in only two cases: a volume cannot reach the files, or a chunk needs torch to
decode it.

No part commits until every checksum has been verified, and each checksum is computed from the same
bytes that were stored. So a damaged checkpoint never becomes a visible version.
"""

import asyncio
import contextlib
import logging
import os
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import groupby

import torch

from meshstore._tensors.client import bridge
from meshstore._tensors.client.connection import new_ticket
from meshstore._tensors.client.stores import connection_to
from meshstore._tensors.put import commit
from meshstore._tensors.put.upload import LeasedCopy, Outgoing, Shard
from meshstore_core.copying.plan import Selection, Span
from meshstore_core.digests import BLOCK
from meshstore_core.errors import CheckpointError, DiskError, StoreError
from meshstore_core.memory import scratch
from meshstore_core.messages.files import FileBatch, Gather, HashBatch, Import, Piece
from meshstore_core.messages.records import Settings, Writer
from meshstore_core.messages.to_controller import Abort, Put, PutItem
from meshstore_core.messages.to_volume import CopyExtents
from meshstore_core.net.link import BrokenLinkError
from meshstore_core.storage import Location, for_each
from meshstore_core.storage.reading import end_to_end, placing, read_pieces
from meshstore_core.workers import in_thread, run_concurrently, together

from .batching import Progress, Tally, batches
from .delegating import NotDelegatedError, describe_for, patience, report_takeover
from .files import disk_errors
from .load_plan import FileRead, FileReads, LoadLayout, NeededChunk, Share, SharedBlock
from .model import Checkpoint, Elements, span_of

logger = logging.getLogger("meshstore")

BATCH_BYTES = 2 * BLOCK  # for object storage, and for what the caller reads
# A volume reads a disk in larger batches, because each request costs as much as reading 4 MiB.
DISK_BATCH_BYTES = 8 * BLOCK
BATCHES_IN_FLIGHT = 4  # for each volume; four times as many from object storage
CALLERS_BATCHES = 4  # how many batches the caller holds in memory at a time


async def load_checkpoint(
    checkpoint: Checkpoint,
    store_name: str,
    key: str,
    version: int | None = None,
    keep: int = 1,
    allow_pickle: bool = False,
    progress: Progress | None = None,
) -> int:
    """Put an opened checkpoint, or part of one, as one version of a key, and return its number.

    Raises:
        DamagedError: The bytes are not those that were saved.
        ReplacedError: A save replaced the checkpoint during the load. Open it again.
    """

    async def run() -> int:
        connection = await connection_to(store_name)
        volumes = max(len(connection.volumes), 1)
        layout = await in_thread(LoadLayout, checkpoint, volumes, allow_pickle)
        await _locate_chunks(layout.chunks, checkpoint.files[0])
        parts = _Load(checkpoint, layout, connection.settings, progress).parts(key)
        job = f"load-{os.urandom(8).hex()}"
        numbers = []

        async def put(rank: int, part: Outgoing) -> None:
            writer = Writer(job, rank)
            ticket = new_ticket()
            request = Put(writer, [part.item], (), version, keep, writers=len(parts))
            try:
                numbers.append(await commit.put(store_name, ticket, request, [part]))
            except BaseException:
                await commit.abort(store_name, [Abort(ticket, writer, [key], is_part=False)])
                raise

        try:
            await together(*map(put, parts, parts.values()))
        finally:
            commit.end_job(connection, job)
        return numbers[0][0]

    try:
        return await bridge.run(run())
    except (CheckpointError, DiskError):
        with contextlib.suppress(DiskError):  # the original error is more useful
            await in_thread(checkpoint.raise_if_replaced)
        raise


async def _locate_chunks(chunks: list[NeededChunk], where: Location) -> None:
    """Look for the raw bytes of the chunks that torch would otherwise have to decode."""

    def locate(needed: NeededChunk) -> None:
        assert needed.chunk.locate is not None
        needed.raw = needed.chunk.locate()

    unknown = [needed for needed in chunks if needed.chunk.locate]
    for first in range(0, len(unknown), 256):  # in steps, so that it can be cancelled
        await in_thread(for_each, where, locate, unknown[first : first + 256])


class _Load:
    """One load. It waits until every part has leased an extent, and then fills them all.

    The extents are filled together, in one `_Round`, because a checksum can span volumes.

    A put that loses a volume starts again, and comes back here with new extents. If the first round
    had not ended by then, it fails for all parts, and they all come back. After a round has
    succeeded, a part that starts again is filled alone.
    """

    def __init__(
        self, checkpoint: Checkpoint, layout: LoadLayout, store: Settings, progress: Progress | None
    ) -> None:
        self.checkpoint = checkpoint
        self.layout = layout
        self.store = store
        self.caller_slots = asyncio.Semaphore(CALLERS_BATCHES)
        self._tally = Tally(progress)
        self._unfilled: set[int] = set()
        self._waiting: dict[int, LeasedCopy] = {}
        self._next: asyncio.Future[asyncio.Task[None]] = asyncio.Future()

    def parts(self, key: str) -> dict[int, Outgoing]:
        """Return the parts to put, by the rank of their volume."""
        layout = self.layout
        schema = layout.schema
        parts = {}
        for rank in range(layout.volumes):
            coordinates = layout.coordinates(rank)
            nbytes = schema.packing(coordinates).tensor_bytes
            shards = []
            if rank == 0 and layout.objects:  # readers take objects from the lowest rank
                blob = torch.frombuffer(layout.objects, dtype=torch.uint8)
                shards.append(Shard(nbytes, torch.uint8, blob))
                nbytes += len(layout.objects)
            if nbytes or rank == 0:
                item = PutItem(key, schema.digest, coordinates, layout.meshes)
                feed = partial(self._feed, rank)
                parts[rank] = Outgoing(item, schema, shards, nbytes, feed, rank)
        self._unfilled = {rank for rank, part in parts.items() if part.nbytes}
        return parts

    async def fill_alone(self, rank: int, copy: LeasedCopy) -> None:
        """Fill and verify one extent without the help of other volumes."""
        await _Round(self, {rank: copy}, Tally()).run()

    async def _feed(self, rank: int, copies: list[LeasedCopy]) -> None:
        """Fill a part's extents. The put calls this where it would otherwise send data."""
        first, *replicas = copies
        if self._unfilled:
            await self._join(rank, first)
        else:
            await self.fill_alone(rank, first)
        await together(*(self._replicate(rank, first, replica) for replica in replicas))

    async def _join(self, rank: int, copy: LeasedCopy) -> None:
        """Add an extent to the next round and wait for it. The last part to join starts it."""
        started = self._next
        self._waiting[rank] = copy
        if self._waiting.keys() == self._unfilled:
            started.set_result(bridge.spawn(self._fill_all(self._waiting)))
            self._waiting = {}
            self._next = asyncio.Future()
        try:
            await asyncio.wait([started])
            await asyncio.wait([started.result()])
        except asyncio.CancelledError:
            if not started.done():
                del self._waiting[rank]
                raise
            # The round must end before this part gives its lease back.
            started.result().cancel()
            while not started.result().done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([started.result()])
            raise
        if started.result().cancelled():
            raise BrokenLinkError("a volume was lost during the load")
        started.result().result()

    async def _fill_all(self, copies: dict[int, LeasedCopy]) -> None:
        try:
            await _Round(self, copies, self._tally).run()
        except (BrokenLinkError, asyncio.CancelledError):  # it may run again
            self._tally.undo()
            raise
        self._unfilled.clear()

    async def _replicate(self, rank: int, first: LeasedCopy, replica: LeasedCopy) -> None:
        """Fill a replica from the verified first copy, or from the files if that fails."""
        extents = first.extents
        request = CopyExtents(replica.lease.id, first.transport.volume, extents.ids, extents.sizes)
        seconds = patience(self.checkpoint.files[0], sum(extents.sizes))
        # A volume that answers too late copies the same bytes as we do, which does no harm.
        with contextlib.suppress(StoreError):
            if all(await replica.transport.link.call(request, patience=seconds)):
                return
        await self.fill_alone(rank, replica)


class _Round:
    """One attempt to fill some extents, given by rank, and to verify them."""

    def __init__(self, load: _Load, copies: dict[int, LeasedCopy], progress: Progress) -> None:
        self._load = load
        self._copies = copies
        self._progress = progress
        self._unable: set[int] = set()  # ranks whose volume could not read a file

    async def run(self) -> None:
        checkpoint = self._load.checkpoint
        plan = await in_thread(FileReads, self._load.layout.chunks, self._copies.keys())
        decoded = batches(plan.decoded, lambda pair: pair[0].nbytes, BATCH_BYTES)
        await together(
            *map(self._read_all, plan.reads, plan.reads.values()),
            run_concurrently(self._decode, decoded, CALLERS_BATCHES),
        )
        try:
            await run_concurrently(self._hash_shared, plan.shared, 2 * len(self._copies))
        except StoreError as error:  # the volumes may be unable to reach each other
            logger.info("a shared block could not be hashed, so each volume reads alone: %s", error)
            return await together(*map(self._load.fill_alone, self._copies, self._copies.values()))
        await in_thread(plan.check)
        await in_thread(checkpoint.check_unchanged)

    async def _read_all(self, rank: int, reads: list[FileRead]) -> None:
        limit = DISK_BATCH_BYTES
        in_flight = BATCHES_IN_FLIGHT
        if self._load.checkpoint.files[0].is_remote:
            limit = BATCH_BYTES
            in_flight *= 4
        await run_concurrently(partial(self._read, rank), _by_file(reads, limit), in_flight)

    async def _read(self, rank: int, batch: list[FileRead]) -> None:
        """Have a volume read a batch. Once it has failed to, the caller reads for it."""
        copy = self._copies[rank]
        file = batch[0].file
        pieces = [read.piece for read in batch]
        checksums = None
        if rank not in self._unable:
            checksums = await self._read_by_volume(copy, file, pieces)
        if checksums is None:
            self._unable.add(rank)
            checksums = []
            for few in batches(pieces, lambda piece: piece.size, BATCH_BYTES):
                checksums += await self._read_by_caller(copy, file, few)
        for (piece, verifier), checksum in zip(batch, checksums, strict=True):
            if piece.check:
                start = piece.offset - verifier.raw.offset
                verifier.checksums.append((start, piece.size, checksum))
        self._progress(sum(piece.kept for piece in pieces))

    async def _read_by_volume(
        self, copy: LeasedCopy, file: Location, pieces: list[Piece]
    ) -> list[bytes] | None:
        """Ask a volume to read pieces. Return their checksums, or None if it cannot.

        None means that the volume has stopped trying, so the caller can safely write those bytes.
        """
        stamp = self._load.checkpoint.stamps[file]
        assert stamp is not None
        link = copy.transport.link
        try:
            with disk_errors("read", file):
                name, settings = await describe_for(copy.transport, file, self._load.store)
        except NotDelegatedError as error:
            report_takeover(link.peer, "read", file, error)
            return None
        request = Import(copy.lease.id, name, settings, stamp.tag, pieces)
        seconds = patience(file, BATCHES_IN_FLIGHT * DISK_BATCH_BYTES)
        reply = await link.call(request, patience=seconds)
        if reply.refusal:
            report_takeover(link.peer, "read", file, reply.refusal)
            return None
        return reply.checksums

    async def _read_by_caller(
        self, copy: LeasedCopy, file: Location, pieces: list[Piece]
    ) -> list[bytes]:
        """Read pieces in this process, send them to the volume, and return their checksums."""
        async with self._load.caller_slots:
            memory = scratch(sum(piece.size for piece in pieces))
            with disk_errors("read", file):
                buffers = end_to_end(pieces, memory)
                checksums = await in_thread(read_pieces, file, None, pieces, buffers)
            source, target = placing(pieces)
            if target.nbytes:
                await _write(copy, Span(source, Span.of(memory).buffers), target)
        return checksums

    async def _decode(self, batch: list[tuple[NeededChunk, list[Share]]]) -> None:
        """Decode chunks with torch in this process, and send each volume its rows."""
        async with self._load.caller_slots:
            loads = [needed.chunk.load for needed, _ in batch]
            arrays: list[Elements] = await in_thread(
                for_each, batch[0][0].chunk.file, lambda load: load(), loads
            )
            sources: dict[int, list[Elements]] = defaultdict(list)  # both by rank
            places: dict[int, list[tuple[int, ...]]] = defaultdict(list)
            for array, (_, shares) in zip(arrays, batch, strict=True):
                for share in shares:
                    sources[share.rank].append(array[share.rows] if array.ndim else array)
                    places[share.rank] += share.target(share.start, share.stop)
            for rank in sources:
                target = Selection.of(places[rank])
                await _write(self._copies[rank], span_of(sources[rank]), target)
                self._progress(target.nbytes)

    async def _hash_shared(self, shared: SharedBlock) -> None:
        """Have one volume gather a shared block from the extents that hold it, and hash it."""
        # A volume takes one gather for its own extents, and has two while another is down.
        by_volume: dict[int, list[tuple[LeasedCopy, int, int, int]]] = defaultdict(list)
        nbytes = 0
        for rank, offset, size in shared.parts:
            copy = self._copies[rank]
            by_volume[copy.transport.volume.id].append((copy, offset, nbytes, size))
            nbytes += size
        gathers = list(map(_gather, by_volume.values()))
        link = self._copies[shared.parts[0][0]].transport.link
        [[block_hash]] = await link.call(HashBatch(FileBatch([nbytes], [(0, nbytes)], gathers)))
        shared.verifier.checksums.append((shared.start, nbytes, block_hash))


def _gather(parts: list[tuple[LeasedCopy, int, int, int]]) -> Gather:
    """Plan a gather from one volume. A part is an extent, an offset there, a target and a size."""
    extents: list[int] = []
    sources = []
    targets = []
    for copy, offset, start, size in parts:
        sources.append((len(extents), 1, offset, size))
        targets.append((0, 1, start, size))
        extents.append(copy.extents.ids[0])
    source, target = Selection.of(sources), Selection.of(targets)
    volume = parts[0][0].transport.volume
    return Gather(volume, extents, source.rows(0, source.nbytes), target.rows(0, target.nbytes))


async def _write(copy: LeasedCopy, source: Span, target: Selection) -> None:
    await copy.transport.write(copy.lease, copy.extents, source, target)


def _by_file(reads: list[FileRead], limit: int) -> Iterator[list[FileRead]]:
    """Group reads into batches that each cover one file, in ascending order of offset."""
    reads.sort(key=lambda read: (str(read.file), read.piece.offset))
    for _, of_one_file in groupby(reads, lambda read: str(read.file)):
        yield from batches(of_one_file, lambda read: read.piece.size, limit)
