"""Copies the bytes of one put into a volume, and into further volumes for its replicas.

`Upload.write` picks the volumes, and has each allocate one extent for each value, under a lease. It
then builds a copy plan from the tensors to those extents, and each volume's transport runs it. CPU
tensors of the stored dtype are copied straight from their own memory, whatever their strides. The
others go through `transports/staging.py`.

The controller learns of the extents only from the commit, which `commit.py` sends next.

Small values need no extent. `write_inline` runs the same plan into buffers of this process, which
then travel in the commit.
"""

import time
from collections.abc import Awaitable, Callable
from functools import lru_cache
from itertools import compress
from typing import NamedTuple

import torch
from msgspec import Struct

from meshstore._tensors.client.connection import Connection
from meshstore._tensors.client.volumes import volumes_of
from meshstore._tensors.dtensor.tensors import memory_of
from meshstore._tensors.transports.base import Transport
from meshstore._tensors.transports.staging import Box, Streams, is_direct, stage
from meshstore_core.copying.engine import copy_now
from meshstore_core.copying.plan import Buffers, Selection, Span, block
from meshstore_core.errors import StoreFullError
from meshstore_core.messages.records import ExtentRef, Inline, StoredBytes, VolumeInfo
from meshstore_core.messages.to_controller import GetUsage, PutItem
from meshstore_core.messages.to_volume import Allocate, Extents
from meshstore_core.net.leases import Lease
from meshstore_core.regions import distance, packed_strides
from meshstore_core.schema import Schema
from meshstore_core.workers import together

from .replicas import Compared

MAX_DELTA_BASES = 65_536
# A larger batch costs less through a volume than through the controller's socket and journal.
INLINE_PUT_BYTES = 64 << 10
INLINE_PAUSE_SECONDS = 1.0


class Shard(Struct, gc=False):
    """A local tensor, its byte offset in its value's extent, and the dtype that it is stored in.

    Like every record that is made once for each tensor, it is hidden from the garbage collector
    (`gc=False`). Thousands of tracked objects would trigger full collections, which take 0.2 s in a
    process that has imported torch.
    """

    offset: int
    dtype: torch.dtype
    tensor: torch.Tensor


class Outgoing(Struct, gc=False):
    """One value as this rank puts it: what the controller is told, and the shards to copy."""

    item: PutItem
    schema: Schema
    shards: list[Shard]
    nbytes: int
    # A checkpoint load has no tensors for most of its bytes, so it gives this function to fill the
    # extents. Such a value must be the only one in its put.
    feed: "Callable[[list[LeasedCopy]], Awaitable[None]] | None" = None
    volume: int | None = None  # the index of a volume to use, in place of the strategy's choice
    delta: bool = False  # whether other hosts may fetch it as changes to the previous version
    streams: Streams | None = None  # needed where a shard is on a GPU
    compared: Compared | None = None  # what other ranks may put too


class LeasedCopy(NamedTuple):
    """The put's extents in one volume, one for each value."""

    transport: Transport
    lease: Lease
    extents: Extents


class Upload:
    """Writes one put's values to the volumes. Call `release` after every `write`.

    `wanted` says, for each value, whether the controller needs its bytes.
    """

    def __init__(
        self, connection: Connection, rank: int, values: list[Outgoing], wanted: list[bool]
    ) -> None:
        self._rank = rank
        self._connection = connection
        self._volumes = volumes_of(connection)
        self._offered, self._wanted = values, wanted
        self._values = [value for value in compress(values, wanted) if value.nbytes]
        self._leases: list[Lease] = []
        self._copies: dict[int, LeasedCopy] = {}  # by volume
        self._inline: Buffers | None = None

    @property
    def fits_inline(self) -> bool:
        """Whether the values are small enough for the controller, as far as this process knows."""
        total, limit = 0, self._volumes.inline_limit
        for value in self._values:
            total += value.nbytes
            if value.nbytes > limit or total > INLINE_PUT_BYTES:
                return False
            if value.feed is not None or value.volume is not None or value.delta:
                return False
        is_due = time.monotonic() > self._volumes.inline_due
        return total > 0 and is_due and bool(self._connection.volumes)

    @property
    def needs_staging(self) -> bool:
        shards = (shard for value in self._values for shard in value.shards)
        return not all(is_direct(shard.tensor, shard.dtype) for shard in shards)

    def pause_inline(self) -> None:
        """Send small values to the volumes for a while, as the controller has refused one."""
        self._volumes.inline_due = time.monotonic() + INLINE_PAUSE_SECONDS

    async def write_inline(self) -> list[StoredBytes | None]:
        """Copy the values into buffers for the commit. Only with staging does this ever wait."""
        rank = self._volumes.inline_rank()
        buffers = [bytearray(value.nbytes) for value in self._values]
        self._inline = Buffers.of(buffers)
        try:
            await self._write_shards()
        finally:
            self._inline = None
        filled = iter(buffers)
        stored: list[StoredBytes | None] = []
        for value in self._offered:
            inline = Inline(rank, next(filled)) if value.nbytes else None
            stored.append(StoredBytes(value.nbytes, (), inline))
        return stored

    async def write(self) -> list[StoredBytes | None]:
        """Copy the values, and return where each one is stored, or None if it was not wanted."""
        written = iter(await self._write_values() if self._values else ())
        stored: list[StoredBytes | None] = []
        for value, is_wanted in zip(self._offered, self._wanted, strict=True):
            if not is_wanted:
                stored.append(None)
            elif value.nbytes:
                stored.append(StoredBytes(value.nbytes, next(written)))
            else:
                stored.append(StoredBytes(0, ()))
        return stored

    def release(self, discard: bool) -> None:
        """End the leases. With `discard`, the volumes also free the extents."""
        self._copies.clear()
        while self._leases:
            self._leases.pop().release(discard=discard)

    async def _write_values(self) -> list[tuple[ExtentRef, ...]]:
        """Allocate and fill the extents. Return, for each value, its extent in each volume."""
        await self._connection.freshen_volumes()
        volumes = list(self._connection.volumes.values())
        targets = self._volumes.for_writing(volumes, self._values[0].volume)
        with self._volumes.while_up(*targets):
            await together(*map(self._allocate, targets))
            await self._write_shards()
            feed = self._values[0].feed
            if feed is not None:
                await feed([self._copies[volume.id] for volume in targets])
        extents = {volume.id: self._copies[volume.id].extents.ids for volume in targets}
        if self._values[0].delta:
            self._remember_bases(extents)
        copies = [[ExtentRef(volume, extent) for extent in ids] for volume, ids in extents.items()]
        return list(zip(*copies, strict=True))

    async def _write_shards(self) -> None:
        """Build and run the copy plan, which packs each tensor's elements at its shard's offset.

        A row of either table is a buffer's number, a count of buffers, a byte offset, and then the
        runs of bytes from there. `meshstore_core/copying/plan.py` has the format.
        """
        tensors: list[torch.Tensor] = []
        sources: list[tuple[int, ...]] = []
        targets: list[tuple[int, ...]] = []
        staged = []
        for extent, value in enumerate(self._values):
            for shard in value.shards:
                tensor = shard.tensor
                if is_direct(tensor, shard.dtype):
                    runs = block(tensor.shape, tensor.stride(), shard.dtype.itemsize)
                    _add_row(sources, len(tensors), (0, *runs))
                    _add_row(targets, extent, (shard.offset, tensor.nbytes, 1, 0))
                    tensors.append(tensor)
                else:
                    staged.append((extent, shard))
        if tensors:
            await self._send(Span(_selection(sources), memory_of(tensors)), _selection(targets))
        if staged:
            await self._write_staged(staged)

    async def _write_staged(self, staged: list[tuple[int, Shard]]) -> None:
        """Copy the shards that are on a GPU or need a cast, one staging buffer at a time."""

        async def move(batch: list[Box], buffers: Buffers) -> None:
            targets = []
            for box in batch:
                extent, shard = staged[box.tensor]
                strides = packed_strides(shard.tensor.shape, shard.dtype.itemsize)
                targets.append(
                    (extent, 1, shard.offset + distance(box.corner, strides), box.nbytes)
                )
            source = Selection.of([(n, 1, 0, box.nbytes) for n, box in enumerate(batch)])
            await self._send(Span(source, buffers), Selection.of(targets))

        tensors = [(shard.tensor, shard.dtype) for _, shard in staged]
        await stage(tensors, move, self._values[0].streams or Streams(()), into_tensors=False)

    async def _send(self, source: Span, target: Selection) -> None:
        if self._inline is not None:
            copy_now(source, Span(target, self._inline))
            return
        copies = self._copies.values()
        await together(*[by.write(lease, extents, source, target) for by, lease, extents in copies])

    async def _allocate(self, volume: VolumeInfo) -> None:
        transport = await self._volumes.transport(volume)
        lease = Lease(transport.link)
        self._leases.append(lease)
        request = Allocate(lease.id, [value.nbytes for value in self._values])
        if self._values[0].delta:
            request.bases = [self._base(value, volume) for value in self._values]
        # Allow extra time for the volume to fault in new pages, at 100 MB/s or better.
        patience = sum(request.sizes) / 100e6
        try:
            extents = await transport.link.call(request, patience=patience)
        except StoreFullError:
            # The controller may be about to free old versions. Those frees reach the volume before
            # this request is answered.
            await self._connection.call(GetUsage())
            try:
                extents = await transport.link.call(request, patience=patience)
            except StoreFullError as error:
                raise StoreFullError(f"{transport.link.peer} has {error}") from None
        self._copies[volume.id] = LeasedCopy(transport, lease, extents)

    def _base(self, value: Outgoing, volume: VolumeInfo) -> int:
        """For `delta=True`: the extent of this rank's last put of the key, or 0 if none fits."""
        bases = self._volumes.delta_bases
        digest, extent = bases.get((value.item.key, self._rank, volume.id), (b"", 0))
        return extent if digest == value.schema.digest else 0

    def _remember_bases(self, extents: dict[int, list[int]]) -> None:
        bases = self._volumes.delta_bases
        if len(bases) > MAX_DELTA_BASES:
            bases.clear()
        for volume, ids in extents.items():
            for value, extent in zip(self._values, ids, strict=True):
                bases[value.item.key, self._rank, volume] = value.schema.digest, extent


def _add_row(rows: list[tuple[int, ...]], buffer: int, runs: tuple[int, ...]) -> None:
    """Select some runs of a buffer. If the buffers before it have the same, they share a row."""
    if rows:
        last = rows[-1]
        if last[0] + last[1] == buffer and last[2:] == runs:
            rows[-1] = (last[0], last[1] + 1, *runs)
            return
    rows.append((buffer, 1, *runs))


def _selection(rows: list[tuple[int, ...]]) -> Selection:
    return _one_row(rows[0]) if len(rows) == 1 else Selection.of(rows)


@lru_cache(maxsize=1024)
def _one_row(row: tuple[int, ...]) -> Selection:
    return Selection.of([row])
