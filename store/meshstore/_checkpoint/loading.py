"""From a checkpoint to the store: one put for each volume, fed through a bounded buffer.

Large tensors are cut by rows over all volumes, and the others go whole to the emptiest. No part
commits until every digest has been checked, against the very bytes that were stored.
"""

import asyncio
import heapq
import os
from collections.abc import AsyncGenerator, Iterator
from functools import partial
from itertools import cycle
from math import prod

import numpy as np
import torch
from msgspec import msgpack

from meshstore_core.digests import BLOCK, block_hashes, tensor_digest
from meshstore_core.messages.records import MeshRanks, Writer
from meshstore_core.messages.to_controller import Abort, Item, Put
from meshstore_core.regions import Layout, Step
from meshstore_core.schema import Entry, Group, Kind, Schema, entry_name
from meshstore_core.workers import in_thread, together

from .._client import bridge
from .._client.connection import new_ticket
from .._client.stores import connection_to
from .._put import commit as client
from .._put.upload import Outgoing, Shard
from .model import Checkpoint, Tensor
from .plain_values import to_pickle
from .writing import Progress

LOT_BYTES = 2 * BLOCK
MAX_READERS = 4
MIN_CUT_BYTES = 1 << 20


async def load_checkpoint(
    checkpoint: Checkpoint,
    store_name: str,
    key: str,
    version: int | None,
    keep: int,
    allow_pickle: bool,
    progress: Progress,
) -> int:
    """On the client's loop."""
    connection = await connection_to(store_name)
    volumes = len(connection.volumes)
    load = await in_thread(_Load, checkpoint, max(volumes, 1), allow_pickle, progress)
    job, numbers = f"load-{os.urandom(8).hex()}", []
    parts = load.parts(key)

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


class _Load:
    def __init__(
        self, checkpoint: Checkpoint, volumes: int, allow_pickle: bool, progress: Progress
    ) -> None:
        self.volumes = volumes
        self._progress = progress
        self._check_unchanged = checkpoint.check_unchanged
        self._names = {i.value: entry_name(i.path) for i in checkpoint.items if i.kind is None}
        self._groups: dict[tuple[str, Layout, int], list[Tensor]] = {}
        self._schema, self._objects = self._describe(checkpoint, allow_pickle)
        self._hashes: dict[tuple[Tensor, int], list[bytes]] = {}  # by first block
        self._unread: set[int] = set()
        self._checked = asyncio.Event()
        self._readers = asyncio.Semaphore(MAX_READERS)

    def parts(self, key: str) -> dict[int, Outgoing]:
        """By volume. Mesh `n` is volume `n` alone, and the last mesh is all of them."""
        count, parts = self.volumes, {}
        meshes = (*(MeshRanks((), n) for n in range(count)), MeshRanks((count,), 0, (1,)))
        for rank in range(count):
            coordinates = (*(() if n == rank else None for n in range(count)), (rank,))
            nbytes = self._schema.packing(coordinates).tensor_bytes
            shards = []
            if not rank and self._objects:  # readers take objects from the lowest rank
                shards.append(_shard(nbytes, memoryview(self._objects)))
                nbytes += len(self._objects)
            if nbytes or not rank:
                item = Item(key, self._schema.digest, coordinates, meshes)
                parts[rank] = Outgoing(
                    item, self._schema, shards, nbytes, partial(self._feed, rank, item), rank
                )
        self._unread = {rank for rank, part in parts.items() if part.nbytes}
        return parts

    def _describe(self, checkpoint: Checkpoint, allow_pickle: bool) -> tuple[Schema, bytearray]:
        places = self._place(checkpoint.tensors)
        entries, pickles = [], list[bytes]()
        for path, kind, value in checkpoint.items:
            if kind is None:
                entries.append(Entry(path, *places[value]))
                continue
            entries.append(Entry(path, int(kind), len(pickles) if kind is Kind.OBJECT else 0))
            if kind is Kind.OBJECT:
                what = f"{checkpoint.files[0]}: entry {entry_name(path)!r}"
                pickles.append(to_pickle(value, what, allow_pickle))
        groups = [
            Group(dtype, tensors[0].itemsize, layout, mesh, len(tensors))
            for (dtype, layout, mesh), tensors in self._groups.items()
        ]
        return Schema(entries, groups), bytearray(msgpack.encode(pickles) if pickles else b"")

    def _place(self, tensors: list[Tensor]) -> dict[Tensor, tuple[int, int]]:
        """Each tensor's group and slot."""
        count = self.volumes
        large = max(sum(each.nbytes for each in tensors) // (4 * count), MIN_CUT_BYTES)
        emptiest = [(0, rank) for rank in range(count)]
        for tensor in tensors:
            if count > 1 and tensor.nbytes > large and tensor.shape[0] >= count:
                layout, mesh = Layout(tensor.shape, (count,), (Step(0, 0),)), count
            else:
                used, mesh = emptiest[0]
                heapq.heapreplace(emptiest, (used + tensor.nbytes, mesh))
                layout = Layout(tensor.shape)
            self._groups.setdefault((tensor.dtype, layout, mesh), []).append(tensor)
        groups = enumerate(self._groups.values())
        return {each: (group, slot) for group, found in groups for slot, each in enumerate(found)}

    async def _feed(self, rank: int, item: Item) -> AsyncGenerator[list[Shard], None]:
        async with self._readers:
            lots = self._lots(item)
            reading = bridge.spawn(in_thread(next, lots, None))
            try:
                while lot := await reading:  # the next lot is read while this one is stored
                    reading = bridge.spawn(in_thread(next, lots, None))
                    yield lot
                    self._progress(sum(len(shard.tensor) for shard in lot))
            finally:
                await asyncio.wait([reading])
        self._unread.discard(rank)
        if not self._unread:
            self._check_digests()
            self._check_unchanged()
            self._checked.set()
        await self._checked.wait()

    def _lots(self, item: Item) -> Iterator[list[Shard]]:
        buffers = cycle([np.empty(LOT_BYTES, np.uint8).data for _ in range(2)])
        lot: list[Shard] = []
        room = next(buffers)
        for tensor, start, stop, offset in self._shares(item):
            read = tensor.reader()
            # Digests go by whole blocks, so a share is read from block to block.
            first, last = start, stop
            if tensor.digest is not None:
                first, last = start - start % BLOCK, min(stop + -stop % BLOCK, tensor.nbytes)
            for at in range(first, last, LOT_BYTES):
                size = min(LOT_BYTES, last - at)
                if size > len(room):
                    yield lot
                    lot, room = [], next(buffers)
                data, room = room[:size], room[size + -size % 64 :]
                read(at, data)
                self._record(tensor, at, data)
                lead = max(start - at, 0)
                lot.append(_shard(offset + at + lead - start, data[lead : stop - at]))
        if lot:
            yield lot

    def _shares(self, item: Item) -> Iterator[tuple[Tensor, int, int, int]]:
        """The byte range of each tensor that a volume gets, and its offset in the extent."""
        tiles = self._schema.packing(item.coordinates).tiles
        for tile, tensors in zip(tiles, self._groups.values(), strict=True):
            for slot, tensor in enumerate(tensors if tile else ()):
                assert tile is not None
                row = tile.region[0][0][0] if tensor.shape else 0
                start = row * prod(tensor.shape[1:]) * tensor.itemsize
                stop = start + tile.numel * tensor.itemsize
                yield tensor, start, stop, tile.offset + slot * tile.pitch

    def _record(self, tensor: Tensor, at: int, data: memoryview) -> None:
        if tensor.digest is not None:
            for index, found in enumerate(block_hashes(data), at // BLOCK):
                # Two shares may read one block. If they saw different bytes, both count, and fail.
                seen = self._hashes.setdefault((tensor, index), [found])
                if found not in seen:
                    seen.append(found)

    def _check_digests(self) -> None:
        for tensor, name in self._names.items():
            if tensor.digest is not None:
                blocks = range(-(-tensor.nbytes // BLOCK))
                hashes = (each for index in blocks for each in self._hashes[tensor, index])
                tensor.check_digest(tensor_digest(hashes), name)


def _shard(offset: int, data: memoryview) -> Shard:
    return Shard(offset, torch.uint8, torch.frombuffer(data, dtype=torch.uint8))
