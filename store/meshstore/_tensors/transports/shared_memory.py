"""The transport for a volume on this host: copy directly between its memory and the tensors.

The volume passes the file descriptor of its arena over a Unix socket, and this process maps it
once. After that only lease requests use the socket. The bytes are copied once, by this process's
threads, and the volume does no work for them.
"""

import os
import socket
import weakref

import torch

from meshstore_core.copying.engine import copy, method_for
from meshstore_core.copying.plan import Selection, Span
from meshstore_core.memory import Mapping
from meshstore_core.messages.records import VolumeInfo
from meshstore_core.messages.to_volume import Extents
from meshstore_core.net import sockets
from meshstore_core.net.leases import Lease
from meshstore_core.net.link import BrokenLinkError, Link
from meshstore_core.workers import in_thread

from .base import Transport


class SharedMemory(Transport):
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
