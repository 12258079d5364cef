"""The volume's role.

It starts a `VolumeService`. Its `read` and `write` methods carry bytes for the `MonarchRPC`
transport, and those ending in `_by_rdma` for `MonarchRDMA`. Clients send all other requests over
the service's own sockets.
"""

import contextlib
import os
import socket
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from meshstore_core import host
from meshstore_core.copying.engine import copy_now
from meshstore_core.copying.plan import Rows, Span
from meshstore_core.messages.records import Address, Endpoint, Settings, VolumeInfo
from meshstore_core.net.interfaces import Interface

from ..fencing import fence
from ..role import Role
from .service import VolumeService

IDLE_RDMA_BUFFERS = 8


class VolumeSpec(Struct, frozen=True):
    """What one volume is told when it starts."""

    rank: int
    name: str | None
    volumes_on_host: int
    interface: Interface | None = None  # if None, the volume's own host decides
    allowed: tuple[str, ...] | None = None  # see `VolumeInfo.allowed`


class Volume(Role):
    async def start(self, address: Address, spec: VolumeSpec, settings: Settings) -> VolumeInfo:
        interface = self.own_interface(spec.interface)
        capacity = settings.capacity or host.default_capacity(spec.volumes_on_host)
        self._service = VolumeService(
            spec.rank,
            address.secret,
            min(capacity, host.total_memory()),
            settings.reserve,
            address.timeout,
        )
        self._rdma_memory: defaultdict[int, list[memoryview]] = defaultdict(list)
        endpoint, controller = await self._service.start(), address.controller
        if interface is not None:
            # On the controller's host, leave the controller's port free for it.
            is_beside = controller.domain == endpoint.domain
            spared = controller.tcp[1] if controller.tcp and is_beside else 0
            listening = interface.listen_on_free_port(spared)
            endpoint = self._service.server.open_to_hosts(
                listening, interface.advertise, controller.is_tls
            )
        self._service.peers.own = described = VolumeInfo(
            id=self._service.peers.own_id,
            rank=spec.rank,
            name=str(spec.rank) if spec.name is None else spec.name,
            host=socket.gethostname(),
            pid=os.getpid(),
            endpoint=endpoint,
            arena_bytes=self._service.pool.arena.size,
            monarch_scheme=self.monarch_scheme,
            capacity=self._service.pool.arena.capacity,
            allowed=spec.allowed,
        )
        if spec.allowed is not None:
            self._service.peers.keep_to_members_of(controller)
        if settings.needs_monarch:
            self._service.reference = self.reference
        self._service.may_expose = settings.transport == "NIXL"
        return described

    async def read(self, lease: int, rows: list[Rows]) -> bytes:
        return b"".join(self._service.read(lease, rows))

    async def write(self, lease: int, rows: Rows, payload: bytearray) -> None:
        copy_now(Span.of(memoryview(payload)), self._service.writable(lease, rows, len(payload)))

    async def read_by_rdma(self, lease: int, rows: list[Rows], buffer: Any) -> None:
        with self._registered(buffer.size()) as memory:
            rest = memory
            for part in self._service.read(lease, rows):
                rest[: len(part)], rest = part, rest[len(part) :]
            rest[:] = bytes(len(rest))  # do not send what an earlier read left here
            await buffer.write_from(memory)

    async def write_by_rdma(self, lease: int, rows: Rows, buffer: Any) -> None:
        with self._registered(buffer.size()) as memory:
            await buffer.read_into(memory)
            payload = memory[: rows.stop - rows.start]
            copy_now(Span.of(payload), self._service.writable(lease, rows, len(payload)))

    async def fence(self, address: Address, predecessor: Endpoint, pid: int) -> bool:
        """Check, from its own host, whether the volume that this one would replace is dead."""
        return await fence(predecessor, address.secret, pid)

    @contextlib.contextmanager
    def _registered(self, size: int) -> Iterator[memoryview]:
        """Lend a reused buffer, since Monarch registers each object for RDMA only once."""
        idle = self._rdma_memory[size]
        memory = idle.pop() if idle else memoryview(bytearray(size))
        yield memory
        if len(idle) < IDLE_RDMA_BUFFERS:
            idle.append(memory)
