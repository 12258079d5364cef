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
from collections.abc import Awaitable, Callable, Iterable, Iterator
from functools import partial
from itertools import groupby
from typing import TypeVar

import torch

from meshstore._tensors.client import bridge
from meshstore._tensors.client.connection import new_ticket
from meshstore._tensors.client.stores import connection_to
from meshstore._tensors.put import commit
from meshstore._tensors.put.upload import Copy, Outgoing, Shard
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
from meshstore_core.workers import in_thread, together

from .delegating import NotDelegatedError, describe_for, patience, report_takeover
from .files import disk_errors
from .load_plan import FileRead, FileReads, LoadLayout, NeededChunk, Share, SharedBlock
from .model import Checkpoint, Elements, RawRange, span_of
from .writing import Progress

logger = logging.getLogger("meshstore")

Task = TypeVar("Task")

BATCH_BYTES = 2 * BLOCK  # for object storage, and for what the caller reads
# A volume reads a disk in larger batches, because each request costs as much as reading 4 MiB.
DISK_BATCH_BYTES = 8 * BLOCK
MAX_BATCH_TASKS = 1024
BATCHES_IN_FLIGHT = 4  # for each volume; four times as many from object storage
CALLERS_BATCHES = 4  # how many batches the caller holds in memory at a time


def _ignore(nbytes: int) -> None:
    pass


async def load_checkpoint(
    checkpoint: Checkpoint,
    store_name: str,
    key: str,
    version: int | None = None,
    keep: int = 1,
    allow_pickle: bool = False,
    progress: Progress = _ignore,
) -> int:
    """Put an opened checkpoint, or part of one, as one version of a key, and return its number.

    Raises:
        DamagedError: The bytes are not those that were saved.
        ReplacedError: A save replaced the checkpoint during the load. Open it again.
    """

    async def run() -> int:
        connection = await connection_to(store_name)
        volumes = max(len(connection.volumes), 1)
        placement = await in_thread(LoadLayout, checkpoint, volumes, allow_pickle)
        sources = await _locate_chunks(placement.sources, checkpoint.files[0])
        load = _Load(checkpoint, sources, connection.settings, progress)
        job, numbers, parts = f"load-{os.urandom(8).hex()}", [], load.parts(placement, key)

        async def put(rank: int, part: Outgoing) -> None:
            writer, ticket = Writer(job, rank), new_ticket()
            request = Put(writer, [part.item], (), version, keep, writers=len(parts))
            try:
                numbers.append(await commit.put(store_name, ticket, request, [part]))
            except BaseException:
                await commit.abort(store_name, [Abort(ticket, writer, [key], is_part=False)])
                raise

        try:
            await together(*(put(*each) for each in parts.items()))
        finally:
            commit.end_job(connection, job)
        return numbers[0][0]

    try:
        return await bridge.run(run())
    except (CheckpointError, DiskError):
        with contextlib.suppress(DiskError):  # the original error is more useful
            await in_thread(checkpoint.raise_if_replaced)
        raise


async def _locate_chunks(
    sources: list[NeededChunk], where: Location
) -> dict[NeededChunk, RawRange | None]:
    """Find where each chunk's bytes lie in its file. None means that torch must decode it."""
    found = {each: None if each.chunk.load else RawRange(each.chunk.offset) for each in sources}
    unknown = [(each, each.chunk.locate) for each in sources if each.chunk.locate]
    for at in range(0, len(unknown), 256):  # in steps, so that it can be cancelled
        chunks, calls = zip(*unknown[at : at + 256], strict=True)
        results = await in_thread(for_each, where, lambda locate: locate(), list(calls))
        found.update(zip(chunks, results, strict=True))
    return found


class _Load:
    """One load. It waits until every part has leased an extent, and then fills them all.

    The extents are filled together, in one `_Round`, because a checksum can span volumes.

    A put that loses a volume starts again, and comes back here with new extents. If the first round
    had not ended by then, it fails for all parts, and they all come back. After a round has
    succeeded, a part that starts again is filled alone.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        sources: dict[NeededChunk, RawRange | None],
        store: Settings,
        progress: Progress,
    ) -> None:
        self.checkpoint = checkpoint
        self.sources = sources
        self.store = store
        self.caller_slots = asyncio.Semaphore(CALLERS_BATCHES)
        self._progress = progress
        self._unfilled: set[int] = set()
        self._waiting: dict[int, Copy] = {}
        self._next: asyncio.Future[asyncio.Task[None]] = asyncio.Future()

    def parts(self, placement: LoadLayout, key: str) -> dict[int, Outgoing]:
        """Return the parts to put, by the rank of their volume."""
        schema, objects, parts = placement.schema, placement.objects, {}
        for rank in range(placement.volumes):
            coordinates = placement.coordinates(rank)
            nbytes, shards = schema.packing(coordinates).tensor_bytes, []
            if not rank and objects:  # readers take objects from the lowest rank
                blob = torch.frombuffer(objects, dtype=torch.uint8)
                shards.append(Shard(nbytes, torch.uint8, blob))
                nbytes += len(objects)
            if nbytes or not rank:
                item = PutItem(key, schema.digest, coordinates, placement.meshes)
                parts[rank] = Outgoing(
                    item, schema, shards, nbytes, partial(self._feed, rank), rank
                )
        self._unfilled = {rank for rank, part in parts.items() if part.nbytes}
        return parts

    async def fill_alone(self, rank: int, copy: Copy) -> None:
        """Fill and verify one extent without the help of other volumes."""
        await _Round(self, {rank: copy}, _ignore).run()

    async def _feed(self, rank: int, copies: list[Copy]) -> None:
        """Fill a part's extents. The put calls this where it would otherwise send data."""
        first, *replicas = copies
        await (self._join(rank, first) if self._unfilled else self.fill_alone(rank, first))
        await together(*(self._replicate(rank, first, each) for each in replicas))

    async def _join(self, rank: int, copy: Copy) -> None:
        """Add an extent to the next round and wait for it. The last part to join starts it."""
        started = self._next
        self._waiting[rank] = copy
        if self._waiting.keys() == self._unfilled:
            started.set_result(bridge.spawn(self._fill_all(self._waiting)))
            self._waiting, self._next = {}, asyncio.Future()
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

    async def _fill_all(self, copies: dict[int, Copy]) -> None:
        done = 0

        def count(nbytes: int) -> None:
            nonlocal done
            done += nbytes
            self._progress(nbytes)

        try:
            await _Round(self, copies, count).run()
        except (BrokenLinkError, asyncio.CancelledError):  # it may run again, so undo its progress
            if done:
                self._progress(-done)
            raise
        self._unfilled.clear()

    async def _replicate(self, rank: int, first: Copy, replica: Copy) -> None:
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

    def __init__(self, load: _Load, copies: dict[int, Copy], progress: Progress) -> None:
        self._load = load
        self._copies = copies
        self._progress = progress
        self._unable: set[int] = set()  # ranks whose volume could not read a file

    async def run(self) -> None:
        checkpoint = self._load.checkpoint
        plan = await in_thread(FileReads, self._load.sources, self._copies.keys())
        by_rank: dict[int, list[FileRead]] = {}
        for read in plan.reads:
            by_rank.setdefault(read.rank, []).append(read)
        limit, in_flight = DISK_BATCH_BYTES, BATCHES_IN_FLIGHT
        if checkpoint.files[0].is_remote:
            limit, in_flight = BATCH_BYTES, 4 * BATCHES_IN_FLIGHT
        decoded = _batches(plan.decoded, lambda each: each[0].nbytes)
        await together(
            *(
                _run_all(self._read, _by_file(reads, limit), in_flight)
                for reads in by_rank.values()
            ),
            _run_all(self._decode, decoded, CALLERS_BATCHES),
        )
        try:
            await _run_all(self._hash_shared, iter(plan.shared), 2 * len(self._copies))
        except StoreError as error:  # the volumes may be unable to reach each other
            logger.info("a shared block could not be hashed, so each volume reads alone: %s", error)
            return await together(*map(self._load.fill_alone, self._copies, self._copies.values()))
        await in_thread(plan.check)
        await in_thread(checkpoint.check_unchanged)

    async def _read(self, batch: list[FileRead]) -> None:
        """Have a volume read a batch. Once it has failed to, the caller reads for it."""
        rank, file = batch[0].rank, batch[0].verifier.source.chunk.file
        copy, pieces, checksums = self._copies[rank], [read.piece for read in batch], None
        if rank not in self._unable:
            checksums = await self._read_by_volume(copy, file, pieces)
        if checksums is None:
            self._unable.add(rank)
            checksums = []
            for few in _batches(pieces, lambda piece: piece.size):
                checksums += await self._read_by_caller(copy, file, few)
        for (_, piece, verifier), checksum in zip(batch, checksums, strict=True):
            if piece.check:
                verifier.found.append((piece.offset - verifier.raw.offset, piece.size, checksum))
        self._progress(sum(piece.kept for piece in pieces))

    async def _read_by_volume(
        self, copy: Copy, file: Location, pieces: list[Piece]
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

    async def _read_by_caller(self, copy: Copy, file: Location, pieces: list[Piece]) -> list[bytes]:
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
            loads = [source.chunk.load for source, _ in batch]
            arrays: list[Elements] = await in_thread(
                for_each, batch[0][0].chunk.file, lambda load: load(), loads
            )
            by_rank: dict[int, list[tuple[Elements, Share]]] = {}
            for array, (_, shares) in zip(arrays, batch, strict=True):
                for share in shares:
                    rows = array[share.rows] if array.ndim else array
                    by_rank.setdefault(share.rank, []).append((rows, share))
            for rank, found in by_rank.items():
                target = Selection.of([r for _, s in found for r in s.target(s.start, s.stop)])
                await _write(self._copies[rank], span_of([rows for rows, _ in found]), target)
                self._progress(target.nbytes)

    async def _hash_shared(self, shared: SharedBlock) -> None:
        """Have one volume gather a shared block from the extents that hold it, and hash it."""
        # Group by volume, because two ranks' extents share one while another volume is down.
        by_volume: dict[int, list[tuple[Copy, int, int, int]]] = {}
        nbytes = 0
        for rank, offset, size in shared.parts:
            copy = self._copies[rank]
            by_volume.setdefault(copy.transport.volume.id, []).append((copy, offset, size, nbytes))
            nbytes += size
        gathers = []
        for parts in by_volume.values():
            source = Selection.of([(n, 1, at, size) for n, (_, at, size, _) in enumerate(parts)])
            target = Selection.of([(0, 1, start, size) for _, _, size, start in parts])
            volume = parts[0][0].transport.volume
            extents = [copy.extents.ids[0] for copy, *_ in parts]
            gathers.append(
                Gather(volume, extents, *(s.rows(0, s.nbytes) for s in (source, target)))
            )
        link = self._copies[shared.parts[0][0]].transport.link
        [[found]] = await link.call(HashBatch(FileBatch([nbytes], [(0, nbytes)], gathers)))
        shared.verifier.found.append((shared.start, nbytes, found))


async def _write(copy: Copy, source: Span, target: Selection) -> None:
    await copy.transport.write(copy.lease, copy.extents, source, target)


async def _run_all(
    work: Callable[[Task], Awaitable[None]], tasks: Iterator[Task], count: int
) -> None:
    """Run `work` on every task, `count` at a time."""

    async def worker() -> None:
        for task in tasks:
            await work(task)

    await together(*(worker() for _ in range(count)))


def _by_file(reads: list[FileRead], limit: int) -> Iterator[list[FileRead]]:
    """Group reads into batches that each cover one file, in ascending order of offset."""

    def file_of(read: FileRead) -> str:
        return str(read.verifier.source.chunk.file)

    reads.sort(key=lambda read: (file_of(read), read.piece.offset))
    for _, of_one_file in groupby(reads, file_of):
        yield from _batches(of_one_file, lambda read: read.piece.size, limit)


def _batches(
    tasks: Iterable[Task], size_of: Callable[[Task], int], limit: int = BATCH_BYTES
) -> Iterator[list[Task]]:
    batch: list[Task] = []
    room = limit
    for task in tasks:
        if batch and (size_of(task) > room or len(batch) == MAX_BATCH_TASKS):
            yield batch
            batch, room = [], limit
        batch.append(task)
        room -= size_of(task)
    if batch:
        yield batch
