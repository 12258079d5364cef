"""From a checkpoint to the store: one put for each volume, whose bytes that volume reads itself.

`load_plan` says who reads what. The caller reads only for a volume that cannot reach the files, and
what only torch can decode. No part commits until every checksum has been checked, and each is taken
from the very bytes that were stored.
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

from meshstore_core.copying.plan import Selection, Span
from meshstore_core.digests import BLOCK
from meshstore_core.errors import CheckpointError, DiskError, StoreError
from meshstore_core.memory import scratch
from meshstore_core.messages.files import FileBatch, Gather, HashBatch, Import, ImportCopy, Piece
from meshstore_core.messages.records import Writer
from meshstore_core.messages.to_controller import Abort, Put, PutItem
from meshstore_core.net.link import BrokenLinkError
from meshstore_core.storage import Location, for_each
from meshstore_core.storage.reading import end_to_end, placing, read_pieces
from meshstore_core.storage.sharing import patience, seal
from meshstore_core.workers import in_thread, together

from .._client import bridge
from .._client.connection import new_ticket
from .._client.stores import connection_to
from .._put import commit as client
from .._put.upload import Copy, Outgoing, Shard
from .files import disk_errors
from .load_plan import FileRead, FileReads, LoadLayout, NeededChunk, Share, SharedBlock
from .model import Checkpoint, Raw, Rows, span_of
from .writing import Progress

logger = logging.getLogger("meshstore")

Task = TypeVar("Task")

BATCH_BYTES = 2 * BLOCK
DISK_BATCH_BYTES = 8 * BLOCK  # for a volume, as each request costs as much as reading 4 MiB
MAX_BATCH_TASKS = 1024
BATCHES_IN_FLIGHT = 4  # for each volume; four times as many from object storage
CALLERS_BATCHES = 4  # that the caller holds at a time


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
    """Put an opened checkpoint, or part of one, as one version of a key. Returns its number.

    Raises:
        DamagedError: Its bytes are not those that were saved.
        ReplacedError: A save replaced it meanwhile. Open it again.
    """

    async def run() -> int:
        connection = await connection_to(store_name)
        volumes = max(len(connection.volumes), 1)
        placement = await in_thread(LoadLayout, checkpoint, volumes, allow_pickle)
        sources = await _located(placement.sources, checkpoint.files[0])
        load = _Load(checkpoint, sources, connection.address.secret, progress)
        job, numbers, parts = f"load-{os.urandom(8).hex()}", [], load.parts(placement, key)

        async def put(rank: int, part: Outgoing) -> None:
            writer, ticket = Writer(job, rank), new_ticket()
            request = Put(writer, [part.item], (), version, keep, writers=len(parts))
            try:
                numbers.append(await client.put(store_name, ticket, request, [part]))
            except BaseException:
                await client.abort(store_name, [Abort(ticket, writer, [key], is_part=False)])
                raise

        try:
            await together(*(put(*each) for each in parts.items()))
        finally:
            client.end_job(connection, job)
        return numbers[0][0]

    try:
        return await bridge.run(run())
    except (CheckpointError, DiskError):
        with contextlib.suppress(DiskError):  # the first error says more
            await in_thread(checkpoint.raise_if_replaced)
        raise


async def _located(sources: list[NeededChunk], where: Location) -> dict[NeededChunk, Raw | None]:
    found = {each: None if each.chunk.load else Raw(each.chunk.offset) for each in sources}
    unknown = [(each, each.chunk.locate) for each in sources if each.chunk.locate]
    for at in range(0, len(unknown), 256):  # so that it can be cancelled
        some, calls = zip(*unknown[at : at + 256], strict=True)
        results = await in_thread(for_each, where, lambda locate: locate(), list(calls))
        found.update(zip(some, results, strict=True))
    return found


class _Load:
    """Gathers the parts' extents as their puts lease them, and fills them all in one round.

    A put that loses a volume starts again, and comes here with new extents. If the first round had
    not ended, it fails for all parts, and all come again. After it, such a part is filled alone.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        sources: dict[NeededChunk, Raw | None],
        secret: bytes,
        progress: Progress,
    ) -> None:
        self.checkpoint = checkpoint
        self.sources = sources
        self.settings = seal(checkpoint.files[0], secret)
        self.callers_turn = asyncio.Semaphore(CALLERS_BATCHES)
        self._progress = progress
        self._unfilled: set[int] = set()
        self._waiting: dict[int, Copy] = {}
        self._next: asyncio.Future[asyncio.Task[None]] = asyncio.Future()

    def parts(self, placement: LoadLayout, key: str) -> dict[int, Outgoing]:
        """By volume."""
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
        await _Round(self, {rank: copy}, _ignore).run()

    async def _feed(self, rank: int, copies: list[Copy]) -> None:
        first, *replicas = copies
        await (self._join(rank, first) if self._unfilled else self.fill_alone(rank, first))
        await together(*(self._replicate(rank, first, each) for each in replicas))

    async def _join(self, rank: int, copy: Copy) -> None:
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
        except (BrokenLinkError, asyncio.CancelledError):  # it may be tried again
            if done:
                self._progress(-done)
            raise
        self._unfilled.clear()

    async def _replicate(self, rank: int, first: Copy, replica: Copy) -> None:
        source = first.transport.volume
        request = ImportCopy(replica.lease.id, source, first.extents.ids[0])
        seconds = patience(self.checkpoint.files[0], first.extents.sizes[0])
        if (await replica.transport.link.call(request, patience=seconds)).refusal:
            await self.fill_alone(rank, replica)


class _Round:
    """Fills some extents, by rank, and checks them."""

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
            *(_each(self._read, _by_file(reads, limit), in_flight) for reads in by_rank.values()),
            _each(self._decode, decoded, CALLERS_BATCHES),
        )
        try:
            await _each(self._hash_shared, iter(plan.shared), 2 * len(self._copies))
        except StoreError as error:  # as where the volumes cannot reach each other
            logger.info("each volume reads its shared blocks whole, as %s", error)
            return await together(*map(self._load.fill_alone, self._copies, self._copies.values()))
        await in_thread(plan.check)
        await in_thread(checkpoint.check_unchanged)

    async def _read(self, batch: list[FileRead]) -> None:
        rank, file = batch[0].rank, batch[0].proof.source.chunk.file
        copy, pieces, checksums = self._copies[rank], [read.piece for read in batch], None
        if rank not in self._unable:
            checksums = await self._read_there(copy, file, pieces)
        if checksums is None:
            self._unable.add(rank)
            checksums = []
            for some in _batches(pieces, lambda piece: piece.size):
                checksums += await self._read_here(copy, file, some)
        for (_, piece, proof), checksum in zip(batch, checksums, strict=True):
            if piece.check:
                proof.found.append((piece.offset - proof.raw.offset, piece.size, checksum))
        self._progress(sum(piece.kept for piece in pieces))

    async def _read_there(
        self, copy: Copy, file: Location, pieces: list[Piece]
    ) -> list[bytes] | None:
        """None only once the volume has said that it stopped, so that it writes nothing later."""
        stamp = self._load.checkpoint.stamps[file]
        assert stamp is not None
        request = Import(copy.lease.id, str(file), self._load.settings, stamp.tag, pieces)
        try:
            reply = await copy.transport.link.call(
                request, patience=patience(file, BATCHES_IN_FLIGHT * DISK_BATCH_BYTES)
            )
        except UnicodeError:  # no message can hold this path
            return None
        if reply.refusal:
            logger.info("reading %s here, as %s: %s", file, copy.transport.link.peer, reply.refusal)
            return None
        return reply.checksums

    async def _read_here(self, copy: Copy, file: Location, pieces: list[Piece]) -> list[bytes]:
        async with self._load.callers_turn:
            memory = scratch(sum(piece.size for piece in pieces))
            with disk_errors("read", file):
                buffers = end_to_end(pieces, memory)
                checksums = await in_thread(read_pieces, file, None, pieces, buffers)
            source, target = placing(pieces)
            if target.nbytes:
                await _write(copy, Span(source, Span.of(memory).buffers), target)
        return checksums

    async def _decode(self, batch: list[tuple[NeededChunk, list[Share]]]) -> None:
        async with self._load.callers_turn:
            loads = [source.chunk.load for source, _ in batch]
            arrays: list[Rows] = await in_thread(
                for_each, batch[0][0].chunk.file, lambda load: load(), loads
            )
            by_rank: dict[int, list[tuple[Rows, Share]]] = {}
            for array, (_, shares) in zip(arrays, batch, strict=True):
                for share in shares:
                    rows = array[share.rows] if array.ndim else array
                    by_rank.setdefault(share.rank, []).append((rows, share))
            for rank, found in by_rank.items():
                target = Selection.of([r for _, s in found for r in s.target(s.start, s.stop)])
                await _write(self._copies[rank], span_of([rows for rows, _ in found]), target)
                self._progress(target.nbytes)

    async def _hash_shared(self, shared: SharedBlock) -> None:
        # By volume, as two ranks lie in one where a volume is down.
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
        shared.proof.found.append((shared.start, nbytes, found))


async def _write(copy: Copy, source: Span, target: Selection) -> None:
    await copy.transport.write(copy.lease, copy.extents, source, target)


async def _each(work: Callable[[Task], Awaitable[None]], tasks: Iterator[Task], count: int) -> None:
    """Do the tasks, `count` at a time."""

    async def worker() -> None:
        for task in tasks:
            await work(task)

    await together(*(worker() for _ in range(count)))


def _by_file(reads: list[FileRead], limit: int) -> Iterator[list[FileRead]]:
    """Batches, each of one file and in its order."""

    def file_of(read: FileRead) -> str:
        return str(read.proof.source.chunk.file)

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
