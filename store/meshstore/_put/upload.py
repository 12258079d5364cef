"""Writes one put's bytes into the volumes that take a copy."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from itertools import compress

import torch
from msgspec import Struct

from meshstore_core.errors import StoreFullError
from meshstore_core.messages.records import Location, Stored, VolumeInfo
from meshstore_core.messages.to_controller import Item, Usage
from meshstore_core.messages.to_volume import Allocate, Extents, Release
from meshstore_core.regions import Shape
from meshstore_core.schema import Schema
from meshstore_core.strides import packed_strides
from meshstore_core.workers import together

from .._client.connection import Connection
from .._client.volumes import volumes_of
from .._transports.base import Transport
from .._transports.pieces import Piece

MAX_DELTA_BASES = 65_536


class Shard(Struct, gc=False):
    """A local tensor, and where it goes in its value's extent."""

    offset: int
    dtype: torch.dtype
    shape: Shape
    tensor: torch.Tensor


class Outgoing(Struct, gc=False):
    """This rank's share of one value."""

    item: Item
    schema: Schema
    shards: list[Shard]
    nbytes: int
    # For a value too large to have at hand: further shards, each lot valid until the next is asked.
    feed: Callable[[], AsyncGenerator[list[Shard], None]] | None = None
    volume: int | None = None  # a rank among the volumes, in place of the strategy's choice
    delta: bool = False


def _piece(extent: int, shard: Shard) -> Piece:
    strides = packed_strides(shard.shape, shard.dtype.itemsize)
    return Piece(extent, shard.offset, strides, shard.dtype, shard.shape, shard.tensor, ())


class Upload:
    """One put's extents, in each volume that takes a copy."""

    def __init__(
        self,
        connection: Connection,
        ticket: int,
        rank: int,
        values: list[Outgoing],
        wanted: list[bool],
    ) -> None:
        self._rank = rank
        self._connection = connection
        self._ticket = ticket
        self._offered, self._wanted = values, wanted
        self._values = [value for value in compress(values, wanted) if value.nbytes]
        self._transports: list[Transport] = []
        self._held: dict[int, Extents] = {}  # by volume

    async def write(self) -> list[Stored | None]:
        """Where each value's bytes now are, held until `release`; None for one not wanted."""
        written = iter(await self._write_values() if self._values else ())
        return [
            Stored(value.nbytes, next(written) if value.nbytes else ()) if is_wanted else None
            for value, is_wanted in zip(self._offered, self._wanted, strict=True)
        ]

    def release(self, discard: bool) -> None:
        while self._transports:
            self._transports.pop().link.tell(Release(self._ticket, discard))

    async def _write_values(self) -> list[tuple[Location, ...]]:
        await self._connection.freshen_volumes()
        volumes = list(self._connection.volumes.values())
        targets = volumes_of(self._connection).for_writing(volumes, self._values[0].volume)
        async with volumes_of(self._connection).while_up(*targets):
            await together(*map(self._allocate, targets))
            await self._write_shards([value.shards for value in self._values])
            for index, value in enumerate(self._values):
                if value.feed is not None:
                    async with aclosing(value.feed()) as feed:
                        async for shards in feed:
                            await self._write_shards([[]] * index + [shards])
        if self._values[0].delta:
            self._remember_bases(targets)
        copies = [[Location(to.id, each) for each in self._held[to.id].ids] for to in targets]
        return list(zip(*copies, strict=True))

    def _base(self, value: Outgoing, volume: VolumeInfo) -> int:
        """The extent of this rank's last put of the key, if it was laid out the same."""
        bases = volumes_of(self._connection).delta_bases
        digest, extent = bases.get((value.item.key, self._rank, volume.id), (b"", 0))
        return extent if digest == value.schema.digest else 0

    def _remember_bases(self, targets: list[VolumeInfo]) -> None:
        bases = volumes_of(self._connection).delta_bases
        if len(bases) > MAX_DELTA_BASES:
            bases.clear()
        for volume in targets:
            for value, extent in zip(self._values, self._held[volume.id].ids, strict=True):
                bases[value.item.key, self._rank, volume.id] = value.schema.digest, extent

    async def _write_shards(self, by_value: list[list[Shard]]) -> None:
        async def write_to(transport: Transport) -> None:
            held = self._held[transport.volume.id]
            pieces = [
                _piece(extent, shard)
                for extent, shards in zip(held.ids, by_value, strict=False)
                for shard in shards
            ]
            await transport.write(pieces, held.by_extent())

        await together(*map(write_to, self._transports))

    async def _allocate(self, volume: VolumeInfo) -> None:
        transport = await volumes_of(self._connection).transport(volume)
        self._transports.append(transport)
        request = Allocate(self._ticket, [value.nbytes for value in self._values])
        if self._values[0].delta:
            request.bases = [self._base(value, volume) for value in self._values]
        # Faulting in fresh memory is progress too; no host does it slower than 100 MB/s.
        patience = sum(request.sizes) / 100e6
        try:
            self._held[volume.id] = await transport.link.call(request, patience=patience)
            return
        except StoreFullError:
            await self._connection.call(Usage())  # lets frees that are on their way arrive
        try:
            self._held[volume.id] = await transport.link.call(request, patience=patience)
        except StoreFullError as error:
            raise StoreFullError(f"{transport.link.peer} has {error}") from None
