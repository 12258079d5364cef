"""Answers a volume's requests.

A client takes a *lease* on extents while it writes, reads or views them. The lease ends with a
`Release`, or when the connection closes. So a frozen client keeps its memory, in case it wakes up
and goes on copying, while a dead client's memory can be reused.

A volume does not know whether a written extent was committed. Unless the writer says that it never
tried, only the controller may free it. The volume lists such *unclaimed* extents in its reply to
the next `Ping`, and the controller frees those that no version uses.
"""

import asyncio
import contextlib
import hmac
import os
import socket
from typing import NamedTuple

from meshstore_core.copying.engine import copy_now
from meshstore_core.copying.plan import Rows, Selection, Span
from meshstore_core.errors import InvalidValueError, NotFoundError
from meshstore_core.memory import Range
from meshstore_core.messages.files import FileRequest
from meshstore_core.messages.records import Endpoint, VolumeUsage
from meshstore_core.messages.to_volume import (
    Alive,
    Allocate,
    Changes,
    Compare,
    CopyExtents,
    Expose,
    Exposed,
    Extents,
    Free,
    GetActor,
    Heartbeat,
    Hold,
    Locate,
    Mirror,
    Ping,
    ReadBytes,
    Release,
    ReturnMemory,
    VolumeRequest,
    WriteBytes,
)
from meshstore_core.net import sockets
from meshstore_core.net.batches import to_send
from meshstore_core.net.frames import HANDSHAKE_SECONDS, MAX_PAYLOAD, PROOF, MalformedError, proof
from meshstore_core.net.server import Listener, Payload, Server
from meshstore_core.net.spares import borrow

from .files import Files
from .host_cache import HostCache, Origin
from .nixl_reads import NixlReads
from .peers import Peers
from .pool import HeldExtents, Pool


class _GrantedLease(NamedTuple):
    held: HeldExtents
    is_writable: bool


class VolumeService:
    """The state that all of a volume's connections share."""

    def __init__(
        self, rank: int, secret: bytes, capacity: int, reserve: int, timeout: float
    ) -> None:
        self.rank = rank
        self.pool = Pool(capacity, reserve, self._make_room)
        self.peers = Peers(secret, timeout)
        self.origin = Origin(self.pool)
        self.exposure = NixlReads(self.pool)
        self.cache = HostCache(self.pool, self.peers)
        self.server = Server(VolumeRequest, lambda: _VolumeHandler(self), secret)
        # `Volume.start` sets these two only for a transport that needs them. Each is a way around
        # our own sockets.
        self.reference = b""  # the pickled Monarch actor
        self.may_expose = False
        self.leases: dict[int, _GrantedLease] = {}
        self.unclaimed: list[int] = []
        self.written_bytes = 0
        self.read_bytes = 0
        self.sent_bytes = 0
        self.received_bytes = 0

    async def start(self) -> Endpoint:
        await self.pool.start()
        name = sockets.new_unix_name()
        listening = socket.socket(socket.AF_UNIX)
        listening.bind(sockets.memory_socket(name))
        listening.listen(socket.SOMAXCONN)
        self._memory_listener = Listener(listening, self._share_memory)
        return await self.server.listen(name)

    def vacate(self) -> None:
        """Return the memory to the system, as the store is stopping."""
        self.origin.drop_bases()
        self.pool.close()

    def read(self, lease: int, rows: list[Rows]) -> list[memoryview]:
        """Return the bytes that `rows` select from a lease's extents, ready to send."""
        buffers = self._lease(lease).held.buffers
        spans = [side.span(buffers) for side in rows]
        size = _checked_size(sum(span.nbytes for span in spans))
        self.sent_bytes += size
        return to_send(spans)

    async def expose(self, lease: int, nbytes: int) -> Exposed:
        if not self.may_expose:
            raise InvalidValueError("this store was not started with NIXL")
        exposed = await self.exposure.expose(self._lease(lease).held.ids, self.peers.own.endpoint)
        self.sent_bytes += nbytes
        return exposed

    def writable(self, lease: int, rows: Rows, size: int) -> Span:
        """Return where a payload of `size` bytes goes in the extents of a put's lease."""
        held, is_writable = self._lease(lease)
        if not is_writable:
            raise InvalidValueError("only the extents of a put in progress are writable")
        span = rows.span(held.buffers)
        if span.nbytes != size:
            raise InvalidValueError("the payload does not fit its rows")
        self.received_bytes += size
        return span

    def pulse(self, audit: bool) -> Heartbeat:
        """Answer a `Ping`. An audit lists each extent that is neither being written nor cached."""
        arena = self.pool.arena
        if audit:
            writing = {
                extent_id
                for granted in self.leases.values()
                if granted.is_writable
                for extent_id in granted.held.ids
            }
            self.unclaimed = list(arena.extents.keys() - writing - self.cache.extents())
        unclaimed = [extent_id for extent_id in self.unclaimed if extent_id in arena.extents]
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
        return Heartbeat(
            usage, [extent_id for extent_id in unclaimed if not arena.extents[extent_id].freed]
        )

    async def changes(self, lease: int, rows: Rows) -> Changes | None:
        _checked_size(rows.stop - rows.start)
        changes = await self.origin.changes(self._lease(lease).held.ids, rows)
        self.sent_bytes += changes.nbytes if changes else 0
        return changes

    def _lease(self, lease: int) -> _GrantedLease:
        if lease not in self.leases:
            raise NotFoundError("the extents are gone, or their lease has ended")
        return self.leases[lease]

    def _make_room(self, nbytes: int) -> bool:
        return self.cache.evict(nbytes) or self.origin.drop_bases()

    async def _share_memory(self, connection: socket.socket) -> None:
        """Send the arena's file descriptor to a process of the same user that has the secret.

        The user alone would not do, as containers may share one. No nonce is needed, since nobody
        can listen in on a Unix socket.
        """
        expected = proof(self.server.secret, self.server.name, b"memory")
        with connection, contextlib.suppress(OSError):
            if not sockets.is_own_user(connection):
                return
            connection.setblocking(False)
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                given = await asyncio.get_running_loop().sock_recv(connection, PROOF)
            if hmac.compare_digest(given, expected):
                socket.send_fds(connection, [b"m"], [self.pool.file.fd])


class _VolumeHandler:
    """Serves one connection, and ends its leases when it closes."""

    def __init__(self, service: VolumeService) -> None:
        self._service = service
        self._pool = service.pool
        self._leases: set[int] = set()
        self._files = Files(service.pool, service.peers, self._writable)
        self._to_scatter: tuple[Span, Span] | None = None  # a payload, and where its bytes go

    def receive(self, request: VolumeRequest, size: int) -> list[memoryview]:
        if not isinstance(request, WriteBytes):
            if size:
                raise MalformedError
            return []
        # Only a lease of this connection is sure to last while the payload arrives.
        if request.lease not in self._leases:
            raise MalformedError
        target = self._service.writable(request.lease, request.rows, size)
        if not (window := target.window()):
            window = borrow(size)
            self._to_scatter = Span.of(window), target
        return [window]

    def handle(self, request: VolumeRequest, encoded: memoryview) -> object:
        service = self._service
        match request:
            case Allocate(lease, sizes, bases):
                self._check_unused(lease)
                ids, cold = self._pool.allocate(sizes)
                held = self._grant(lease, HeldExtents(self._pool, ids), is_writable=True)
                service.written_bytes += sum(sizes)
                for extent, base in zip(held.ids, bases, strict=False):
                    service.origin.keep_base(extent, base)
                return self._when_warm(cold, held.describe()) if cold else held.describe()
            case Hold(lease, ids):
                self._check_unused(lease)
                return self._grant(lease, HeldExtents.take(self._pool, ids)).describe()
            case Release(lease, discard, read_bytes):
                service.read_bytes += read_bytes
                self._release(lease, discard)
            case ReadBytes(lease, rows):
                return Payload(service.read(lease, rows))
            case Expose(lease, nbytes):
                return service.expose(lease, nbytes)
            case WriteBytes() if self._to_scatter:
                spans, self._to_scatter = self._to_scatter, None
                copy_now(*spans)
            case GetActor():
                return service.reference
            case Mirror(lease):
                self._check_unused(lease)
                held, filled = service.cache.mirror(request)
                return _once_filled(filled, self._grant(lease, held).describe())
            case Locate():
                return service.origin.locate(request)
            case Compare(lease, rows):
                return service.changes(lease, rows)
            case Alive(ids):
                return [extent_id for extent_id in ids if extent_id in self._pool.arena.extents]
            case Free(ids):
                service.origin.forget(ids)
                self._pool.arena.free(ids)
            case Ping(audit):
                return service.pulse(audit)
            case CopyExtents():
                return self._copy_extents(request)
            case ReturnMemory():
                service.vacate()
            case _ if isinstance(request, FileRequest):
                return self._files.handle(request)
        return None

    def close(self) -> None:
        self._files.close()
        for lease in list(self._leases):
            self._release(lease, discard=False)

    def _writable(self, lease: int) -> list[int]:
        if lease not in self._leases or not self._service.leases[lease].is_writable:
            raise NotFoundError("only the extents of a put in progress are writable")
        return self._service.leases[lease].held.ids

    def _check_unused(self, lease: int) -> None:
        if lease in self._service.leases:
            raise InvalidValueError(f"lease {lease} is in use")

    def _grant(self, lease: int, held: HeldExtents, is_writable: bool = False) -> HeldExtents:
        self._service.leases[lease] = _GrantedLease(held, is_writable)
        self._leases.add(lease)
        return held

    async def _copy_extents(self, request: CopyExtents) -> list[bool]:
        peers = self._service.peers
        # Take another hold, as the caller may release its lease while bytes are still arriving.
        with HeldExtents.take(self._pool, self._writable(request.lease)) as held:
            link = await peers.link(request.source)
            alive = set(await link.call(Alive(request.extents)))
            extents, sources, targets = list[int](), [], []
            for index, (extent, size) in enumerate(
                zip(request.extents, request.sizes, strict=True)
            ):
                if extent in alive:
                    sources.append((len(extents), 1, 0, size))
                    targets.append((index, 1, 0, size))
                    extents.append(extent)
            source, target = Selection.of(sources), Span(Selection.of(targets), held.buffers)
            async with peers.holding(request.source, extents) as lease:
                await peers.read(lease, source.rows(0, source.nbytes), target)
        return [extent in alive for extent in request.extents]

    async def _when_warm(self, cold: list[Range], extents: Extents) -> Extents:
        await self._pool.fault_in(cold)
        return extents

    def _release(self, lease: int, discard: bool) -> None:
        if lease not in self._leases:
            return  # the request for it failed
        self._leases.remove(lease)
        held, is_writable = self._service.leases.pop(lease)
        if is_writable and discard:
            self._service.origin.forget(held.ids)
            self._pool.arena.free(held.ids)
        elif is_writable:
            self._service.unclaimed += held.ids
        held.release()


def _checked_size(nbytes: int) -> int:
    if nbytes > MAX_PAYLOAD:
        raise InvalidValueError(f"one request takes at most {MAX_PAYLOAD} bytes")
    return nbytes


async def _once_filled(filled: asyncio.Task[None], extents: Extents) -> Extents:
    await asyncio.shield(filled)  # other readers wait for it too
    return extents
