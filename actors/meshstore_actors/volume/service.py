"""Answers a volume's requests.

A connection holds extents while it writes, reads or views them, and lets go by `Release` or by
closing. So a frozen client keeps its range and a dead one does not. Only the controller frees an
extent that may have been committed; it learns from `Ping` whose writers have left.
"""

import asyncio
import contextlib
import os
import socket

from meshstore_core.errors import InvalidValueError
from meshstore_core.memory import Range
from meshstore_core.messages.records import Endpoint, VolumeUsage
from meshstore_core.messages.spans import Span
from meshstore_core.messages.to_volume import (
    Alive,
    Allocate,
    Changes,
    Compare,
    Export,
    Extents,
    Fragment,
    Free,
    Hold,
    Locate,
    Mirror,
    Ping,
    Pulse,
    Read,
    Release,
    Replicate,
    Vacate,
    VolumeRequest,
    Write,
)
from meshstore_core.net import sockets
from meshstore_core.net.frames import MAX_PAYLOAD, MalformedError
from meshstore_core.net.server import Payload, Server
from meshstore_core.workers import together

from .cache import HostCache
from .export import export
from .origin import Origin
from .peers import Peers
from .pool import Pool
from .rows import packed


class VolumeService:
    def __init__(
        self, rank: int, secret: bytes, capacity: int, reserve: int, timeout: float
    ) -> None:
        self.rank = rank
        self.pool = Pool(capacity, reserve, self._make_room)
        self.peers = Peers(secret, timeout)
        self.origin = Origin(self.pool)
        self.cache = HostCache(self.pool, self.peers)
        self.server = Server(VolumeRequest, lambda: _Client(self), secret)
        self.writing: dict[int, _Client] = {}  # by extent
        self.unclaimed: list[int] = []
        self.written_bytes = 0
        self.read_bytes = 0
        self.sent_bytes = 0
        self.received_bytes = 0

    async def start(self, bind: str | None) -> Endpoint:
        await self.pool.start()
        name = sockets.new_unix_name()
        self._memory_listener = socket.socket(socket.AF_UNIX)
        self._memory_listener.setblocking(False)
        self._memory_listener.bind(sockets.memory_socket(name))
        self._memory_listener.listen(socket.SOMAXCONN)
        asyncio.get_running_loop().add_reader(self._memory_listener, self._share_memory)
        return await self.server.listen(name, None if bind is None else (bind, 0))

    def vacate(self) -> None:
        self.origin.drop_bases()
        self.pool.close()

    def read(self, spans: list[Span]) -> list[memoryview]:
        windows = [self.pool.window(span) for span in spans]
        size = sum(span.nbytes for span in spans)
        if size > MAX_PAYLOAD:
            raise InvalidValueError(f"one read takes at most {MAX_PAYLOAD} bytes")
        self.sent_bytes += size
        return list(map(packed, spans, windows))

    def writable(self, spans: list[Span], size: int) -> list[memoryview]:
        if any(span.shape or span.extent not in self.writing for span in spans):
            raise InvalidValueError("only a contiguous span of an uncommitted extent is writable")
        windows = [self.pool.window(span) for span in spans]
        if sum(map(len, windows)) != size:
            raise InvalidValueError("the payload does not fit its spans")
        self.received_bytes += size
        return windows

    def pulse(self, audit: bool) -> Pulse:
        arena = self.pool.arena
        if audit:
            self.unclaimed = list(arena.extents.keys() - self.writing.keys() - self.cache.extents())
        unclaimed = [each for each in self.unclaimed if each in arena.extents]
        self.unclaimed = []
        usage = VolumeUsage(
            self.rank,
            socket.gethostname(),
            os.getpid(),
            arena.capacity,
            arena.used - self.cache.nbytes,
            self.cache.nbytes,
            arena.resident,
            self.written_bytes,
            self.read_bytes,
            self.sent_bytes,
            self.received_bytes + self.peers.received_bytes,
        )
        return Pulse(usage, [each for each in unclaimed if not arena.extents[each].freed])

    async def changes(self, spans: list[Span]) -> Changes | None:
        changes = await self.origin.changes(spans)
        self.sent_bytes += changes.nbytes if changes else 0
        return changes

    def _make_room(self, nbytes: int) -> bool:
        return self.cache.evict(nbytes) or self.origin.drop_bases()

    def _share_memory(self) -> None:
        with contextlib.suppress(OSError), self._memory_listener.accept()[0] as connection:
            if sockets.is_own_user(connection):
                socket.send_fds(connection, [b"m"], [self.pool.file.fd])


class _Client:
    def __init__(self, service: VolumeService) -> None:
        self._service = service
        self._arena = service.pool.arena
        self._reading: dict[int, list[int]] = {}  # extents by ticket
        self._writing: dict[int, list[int]] = {}

    def receive(self, request: VolumeRequest, size: int) -> list[memoryview]:
        if not isinstance(request, Write):
            if size:
                raise MalformedError
            return []
        # Its own hold keeps the range from being reused while the payload arrives.
        if any(self._service.writing.get(span.extent) is not self for span in request.spans):
            raise MalformedError
        return self._service.writable(request.spans, size)

    def handle(self, request: VolumeRequest, encoded: memoryview) -> object:
        match request:
            case Allocate(ticket, sizes, bases):
                ids, cold = self._allocate(ticket, sizes)
                self._service.written_bytes += sum(sizes)
                for extent, base in zip(ids, bases, strict=False):
                    self._service.origin.keep_base(extent, base)
                return self._when_warm(cold, self._held(ids)) if cold else self._held(ids)
            case Hold(ticket, ids):
                self._arena.hold(ids)
                self._reading.setdefault(ticket, []).extend(ids)
                return self._held(ids)
            case Release(ticket, discard, read_bytes):
                self._service.read_bytes += read_bytes
                self._release(ticket, discard)
            case Read(spans):
                return Payload(self._service.read(spans))
            case Export():
                return export(request, self._service.pool, self._service.peers)
            case Mirror(ticket):
                fragments, lots = self._service.cache.mirror(request)
                self._reading.setdefault(ticket, []).extend(lot.extent for lot in lots)
                return _once_filled([lot.filled for lot in lots], fragments)
            case Locate(extent, blocks, asker):
                return self._service.origin.locate(extent, blocks, asker)
            case Compare(spans):
                return self._service.changes(spans)
            case Alive(ids):
                return [each for each in ids if each in self._arena.extents]
            case Free(ids):
                self._service.origin.forget(ids)
                self._arena.free(ids)
            case Ping(audit):
                return self._service.pulse(audit)
            case Replicate():
                return self._replicate(request, *self._allocate(request.ticket, request.sizes))
            case Vacate():
                self._service.vacate()
        return None

    def close(self) -> None:
        for ticket in [*self._reading, *self._writing]:
            self._release(ticket, discard=False)

    def _allocate(self, ticket: int, sizes: list[int]) -> tuple[list[int], list[Range]]:
        self._release(ticket, discard=False)
        ids, cold = self._service.pool.allocate(sizes)
        self._writing[ticket] = ids
        self._service.writing.update(dict.fromkeys(ids, self))
        return ids, cold

    async def _replicate(self, request: Replicate, ids: list[int], cold: list[Range]) -> list[int]:
        pool, peers = self._service.pool, self._service.peers
        self._arena.hold(ids)  # the controller may let go while bytes are still arriving
        try:
            await pool.fault_in(cold)
            alive = await (await peers.link(request.source)).call(Alive(request.extents))
            copies = dict(zip(request.extents, zip(ids, request.sizes, strict=True), strict=True))
            async with peers.holding(request.source, set(alive)) as link:
                remaining = iter(alive)

                async def lane() -> None:
                    for extent in remaining:
                        copy, size = copies[extent]
                        await peers.read(
                            link, [Span(extent, 0, size)], pool.window(Span(copy, 0, size))
                        )

                await together(*(lane() for _ in range(4)))
        finally:
            self._arena.release(ids)
        copied = set(alive)
        return [copies[extent][0] if extent in copied else 0 for extent in request.extents]

    def _held(self, ids: list[int]) -> Extents:
        extents = self._arena.extents
        return Extents(ids, [extents[each].offset for each in ids], self._service.pool.file.epoch)

    async def _when_warm(self, cold: list[Range], held: Extents) -> Extents:
        await self._service.pool.fault_in(cold)
        return held

    def _release(self, ticket: int, discard: bool) -> None:
        self._arena.release(self._reading.pop(ticket, ()))
        written = self._writing.pop(ticket, [])
        for each in written:
            del self._service.writing[each]
        if discard:
            self._service.origin.forget(written)
            self._arena.discard(written)
        else:
            self._arena.release(written)
            self._service.unclaimed += written


async def _once_filled(
    fills: list[asyncio.Task[None]], fragments: list[list[Fragment]]
) -> list[list[Fragment]]:
    for fill in fills:
        await asyncio.shield(fill)  # other readers wait for it too
    return fragments
