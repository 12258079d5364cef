"""The put path: number the part, write its bytes into a volume, commit with one message."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

import torch

from meshstore_actors.net.link import BrokenLinkError
from meshstore_actors.protocol import messages as m
from meshstore_actors.protocol.errors import StoreFullError, UnavailableError, UnknownSchemaError
from meshstore_actors.protocol.messages import Reply, Request
from meshstore_actors.protocol.records import Location, Stored, VolumeInfo
from meshstore_actors.protocol.regions import Shape
from meshstore_actors.protocol.schema import Schema
from meshstore_actors.protocol.strides import packed_strides
from meshstore_actors.workers import together

from .._transports.base import Transport
from .._transports.pieces import Piece
from . import bridge
from .connection import RETRY_SECONDS, Connection
from .stores import connection_to, find
from .volumes import volumes_of

ABORT_SECONDS = 2.0
EAGER_SCHEMA_BYTES = 4096  # a larger schema is sent only if the controller asks, as few ranks must
MAX_SENT_SCHEMAS = 65_536
MAX_DELTA_BASES = 65_536


class Block(NamedTuple):
    """A local tensor, and where it goes in its value's extent."""

    offset: int
    dtype: torch.dtype
    shape: Shape
    tensor: torch.Tensor


class Outgoing(NamedTuple):
    """This rank's share of one value."""

    item: m.Item
    schema: Schema
    blocks: list[Block]
    nbytes: int
    # For a value too large to have at hand: further blocks, each lot valid until the next is asked.
    feed: Callable[[], AsyncIterator[list[Block]]] | None = None
    volume: int | None = None  # a rank among the volumes, in place of the strategy's choice
    delta: bool = False


_Begun = asyncio.Task[tuple[Connection, list[bool]]]


async def put(store_name: str, ticket: int, request: m.Put, values: list[Outgoing]) -> list[int]:
    """May be awaited from any loop, like `abort`."""
    begun: list[_Begun] = []
    if request.lane is not None or request.version is not None:
        # A task of its own: a cancelled part must still be counted, or the next takes its place.
        bridge.post(lambda: begun.append(bridge.spawn(_begin(store_name, ticket, request, values))))
    return await bridge.run(_put(store_name, ticket, request, values, begun))


async def abort(store_name: str, notices: list[m.Abort]) -> None:
    """Notices take their turn among the rank's parts, even if the caller has stopped waiting."""
    sending: list[asyncio.Task[None]] = []
    bridge.post(lambda: sending.extend(bridge.spawn(_abort(store_name, each)) for each in notices))
    await bridge.run(asyncio.wait(sending, timeout=ABORT_SECONDS), cancellable=False)


async def _begin(
    store_name: str, ticket: int, request: m.Put, values: list[Outgoing]
) -> tuple[Connection, list[bool]]:
    connection = await find(store_name)
    async with connection.begin_order:  # a rank's n-th call must be counted n-th
        numbered = await _call_with_schemas(connection, m.Begin(ticket, request), request, values)
    return connection, numbered.wanted


async def _put(
    store_name: str, ticket: int, request: m.Put, values: list[Outgoing], begun: list[_Begun]
) -> list[int]:
    if begun:
        connection, wanted = await asyncio.shield(begun[0])
    else:
        connection, wanted = await connection_to(store_name), [True] * len(values)
    chosen = [value for value, is_wanted in zip(values, wanted, strict=True) if is_wanted]
    upload = _Upload(
        connection, ticket, request.writer.rank, [value for value in chosen if value.nbytes]
    )
    try:
        locations = iter(await upload.write())
        stored = [
            Stored(value.nbytes, next(locations) if value.nbytes else ()) if is_wanted else None
            for value, is_wanted in zip(values, wanted, strict=True)
        ]
    except BaseException:
        upload.release(discard=True)
        raise
    try:
        if not begun:
            commit = m.Commit(ticket, stored, request)
            versions = await _call_with_schemas(connection, commit, request, values)
        else:
            versions = await connection.call(m.Commit(ticket, stored))
    finally:
        upload.release(discard=False)  # if the commit failed, the controller collects the bytes
    if connection.lives:  # these numbers are now known in the key's present life
        for value, version in zip(values, versions, strict=True):
            connection.lives.pop((value.item.key, version), None)
    return versions


async def _abort(store_name: str, notice: m.Abort) -> None:
    with contextlib.suppress(UnavailableError):  # where no store runs there is nothing to undo
        connection = await find(store_name)
        async with connection.begin_order:
            await connection.notify(notice, ABORT_SECONDS)


async def _call_with_schemas(
    connection: Connection, request: Request[Reply], put: m.Put, values: list[Outgoing]
) -> Reply:
    schemas = {value.schema.digest: value.schema.encoded for value in values}
    sent = connection.sent_schemas
    if len(sent) > MAX_SENT_SCHEMAS:
        sent.clear()
    put.definitions = [
        encoded
        for digest, encoded in schemas.items()
        if digest not in sent and len(encoded) <= EAGER_SCHEMA_BYTES
    ]
    sent.update(schemas)
    try:
        return await connection.call(request)
    except UnknownSchemaError:
        put.definitions = list(schemas.values())
        return await connection.call(request)


class _Upload:
    """One put's extents, in each volume that takes a copy."""

    def __init__(
        self, connection: Connection, ticket: int, rank: int, values: list[Outgoing]
    ) -> None:
        self._rank = rank
        self._connection = connection
        self._ticket = ticket
        self._values = values
        self._transports: list[Transport] = []
        self._held: dict[int, m.Held] = {}  # by volume

    async def write(self) -> list[tuple[Location, ...]]:
        """Write every value to every replica's volume. If one dies, start over on the living."""
        if not self._values:
            return []
        connection, deadline = self._connection, None
        await connection.freshen_volumes()
        while True:
            try:
                return await self._write_once()
            except BrokenLinkError:
                self.release(discard=True)
                deadline = deadline or connection.deadline()
                if asyncio.get_running_loop().time() > deadline:
                    raise
                await asyncio.sleep(RETRY_SECONDS)
                await connection.refresh_volumes()

    def release(self, discard: bool) -> None:
        while self._transports:
            self._transports.pop().link.tell(m.Release(self._ticket, discard))

    async def _write_once(self) -> list[tuple[Location, ...]]:
        volumes = list(self._connection.volumes.values())
        targets = volumes_of(self._connection).for_writing(volumes, self._values[0].volume)
        await together(*map(self._allocate, targets))
        await self._write_blocks([value.blocks for value in self._values])
        for index, value in enumerate(self._values):
            if value.feed is not None:
                async for blocks in value.feed():
                    await self._write_blocks([[]] * index + [blocks])
        if self._values[0].delta:
            self._remember_bases(targets)
        copies = [[Location(to.id, each) for each in self._held[to.id].extents] for to in targets]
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
            for value, extent in zip(self._values, self._held[volume.id].extents, strict=True):
                bases[value.item.key, self._rank, volume.id] = value.schema.digest, extent

    async def _write_blocks(self, by_value: list[list[Block]]) -> None:
        async def write_to(transport: Transport) -> None:
            held = self._held[transport.volume.id]
            pieces = [
                Piece(extent, at, packed_strides(shape, dtype.itemsize), dtype, shape, tensor, ())
                for extent, blocks in zip(held.extents, by_value, strict=False)
                for at, dtype, shape, tensor in blocks
            ]
            await transport.write(pieces, dict(zip(held.extents, held.offsets, strict=True)))

        await together(*map(write_to, self._transports))

    async def _allocate(self, volume: VolumeInfo) -> None:
        transport = await volumes_of(self._connection).transport(volume)
        self._transports.append(transport)
        request = m.Allocate(self._ticket, [value.nbytes for value in self._values])
        if self._values[0].delta:
            request.bases = [self._base(value, volume) for value in self._values]
        # Faulting in fresh memory is progress too; no host does it slower than 100 MB/s.
        patience = sum(request.sizes) / 100e6
        try:
            self._held[volume.id] = await transport.link.call(request, patience=patience)
            return
        except StoreFullError:
            await self._connection.call(m.Usage())  # lets frees that are on their way arrive
        try:
            self._held[volume.id] = await transport.link.call(request, patience=patience)
        except StoreFullError as error:
            raise StoreFullError(f"{transport.link.peer} has {error}") from None
