"""The interface of a transport, and the two default ones: `SharedMemory` and `Stream`."""

import os
import socket
import weakref
from abc import ABC, abstractmethod
from array import array

import torch

from meshstore_core.copying.engine import copy, method_for
from meshstore_core.copying.plan import BUFFER, Rows, Selection, Span, contiguous
from meshstore_core.memory import Mapping
from meshstore_core.messages.records import VolumeInfo
from meshstore_core.messages.to_volume import Extents, Hold, Mirror, ReadBytes, WriteBytes
from meshstore_core.net import sockets
from meshstore_core.net.batches import SOCKET_PACE, pull, push
from meshstore_core.net.leases import Lease
from meshstore_core.net.link import BrokenLinkError, Link
from meshstore_core.workers import in_thread, run_concurrently

CACHE_BATCH_BYTES = 8 << 20  # the copy out of the cache overlaps the next batch's transfer
CACHE_BATCHES_IN_FLIGHT = 3
# Extra seconds to wait, so that the cache's own timeout fires first: its error names the origin.
CACHE_PATIENCE = 1.0


class Transport(ABC):
    """Moves bytes to and from one volume.

    The two sides of a copy plan are passed separately. The volume's side is a `Selection`, whose
    buffers are the leased extents, in order. This process's side is a `Span`: a selection with the
    addresses of its buffers.

    Once a method has returned or raised, it no longer changes any tensor.
    """

    def __init__(self, volume: VolumeInfo, link: Link) -> None:
        self.volume = volume
        self.link = link

    async def hold_and_read(self, extents: list[int], source: Selection, target: Span) -> None:
        """Lease some extents, read from them, and release them."""
        lease = Lease(self.link)
        try:
            await self.read(lease, await self.link.call(Hold(lease.id, extents)), source, target)
        finally:
            lease.release(read_bytes=target.nbytes)

    async def read_through(
        self, origin: VolumeInfo, extents: list[int], source: Selection, target: Span
    ) -> None:
        """Run a plan from another host's volume, by way of this one, which caches the bytes.

        The ranks of one host often want the same bytes. For each batch, the reader sends the local
        volume a `Mirror` request, with that batch's rows of the plan. The volume fetches the bytes
        unless it has them already, and leases them to the reader, packed in one extent. So they
        cross the network once.
        """

        async def read_batch(start: int) -> None:
            stop = min(start + CACHE_BATCH_BYTES, target.nbytes)
            lease = Lease(self.link)
            request = Mirror(lease.id, origin, *_own_extents(extents, source.rows(start, stop)))
            try:
                cached = await self.link.call(request, patience=CACHE_PATIENCE)
                await self.read(lease, cached, contiguous(stop - start), target.part(start, stop))
            finally:
                lease.release(read_bytes=stop - start)

        starts = range(0, target.nbytes, CACHE_BATCH_BYTES)
        await run_concurrently(read_batch, starts, min(len(starts), CACHE_BATCHES_IN_FLIGHT))

    @abstractmethod
    async def read(self, lease: Lease, extents: Extents, source: Selection, target: Span) -> None:
        """Copy the bytes that `source` selects in the leased extents to `target`."""

    @abstractmethod
    async def write(self, lease: Lease, extents: Extents, source: Span, target: Selection) -> None:
        """Copy `source` to the bytes that `target` selects in the leased extents."""


class Stream(Transport):
    """Sends the bytes over the socket to the volume, one batch at a time.

    With each batch go the rows of the volume's side of the plan, so the volume gathers or scatters
    the bytes itself. The Monarch transports override `fetch` and `send`, which carry one batch.
    """

    pace = SOCKET_PACE

    async def read(self, lease: Lease, extents: Extents, source: Selection, target: Span) -> None:
        await pull(lambda *batch: self.fetch(lease.id, *batch), source, target, self.pace)

    async def write(self, lease: Lease, extents: Extents, source: Span, target: Selection) -> None:
        await push(lambda *batch: self.send(lease.id, *batch), source, target, self.pace)

    async def fetch(self, lease: int, rows: list[Rows], into: memoryview) -> None:
        await self.link.call(ReadBytes(lease, rows), into=into)

    async def send(self, lease: int, rows: Rows, payload: memoryview) -> None:
        await self.link.call(WriteBytes(lease, rows), [payload])


class SharedMemory(Transport):
    """For a volume on this host: copies directly between its memory and the tensors.

    The volume passes the file descriptor of its arena over a Unix socket, and this process maps it
    once. After that only lease requests use the socket. The bytes are copied once, by this
    process's threads, and the volume does no work for them.
    """

    def __init__(self, volume: VolumeInfo, link: Link, fd: int) -> None:
        super().__init__(volume, link)
        self.fd = fd
        weakref.finalize(self, os.close, fd).atexit = False
        self.arena = Mapping(fd, 0, volume.arena_bytes)

    @classmethod
    async def open(cls, volume: VolumeInfo, link: Link) -> "SharedMemory":
        return cls(volume, link, await in_thread(_receive_memory, volume, link))

    async def read(self, lease: Lease, extents: Extents, source: Selection, target: Span) -> None:
        await self._copy(Span(source, lease.memory(self.arena, extents)), target)

    async def write(self, lease: Lease, extents: Extents, source: Span, target: Selection) -> None:
        await self._copy(source, Span(target, lease.memory(self.arena, extents)))

    async def _copy(self, source: Span, target: Span) -> None:
        await copy(source, target, method_for(source.nbytes), torch.get_num_threads())
        # A store that has stopped frees its memory even if it is leased, so the copy may be
        # invalid.
        if self.link.closed:
            raise self.link.broken()


def _receive_memory(volume: VolumeInfo, link: Link) -> int:
    """Fetch the file descriptor of the volume's arena."""
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(link.timeout)
            connection.connect(sockets.memory_socket(volume.endpoint.unix))
            sockets.check_own_user(connection)
            connection.sendall(link.proof(b"memory", b""))
            _, fds, _, _ = socket.recv_fds(connection, 1, 1)
            if not fds:
                raise OSError(
                    "no file descriptor arrived; this process may be at its limit of open files "
                    "(ulimit -n)"
                )
    except OSError as error:
        raise BrokenLinkError(f"cannot map the memory of volume {volume.rank}: {error}") from None
    os.set_inheritable(fds[0], False)
    return fds[0]


def _own_extents(extents: list[int], rows: Rows) -> tuple[list[int], Rows]:
    """Return the range of extents that some rows use, and the rows renumbered for that range."""
    cells, column = array("q", rows.cells), slice(BUFFER, None, rows.columns)
    first, last = cells[BUFFER], cells[BUFFER - rows.columns]  # the rows are sorted by extent
    cells[column] = array("q", [buffer - first for buffer in cells[column]])
    return extents[first : last + 1], rows._replace(cells=cells.tobytes())
