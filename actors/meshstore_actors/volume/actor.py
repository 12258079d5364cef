"""The volume's Monarch actor."""

import os
import pickle
import socket

from monarch.actor import Actor
from msgspec import Struct

from .. import host
from ..actor import guarded_endpoint, monarch_interface
from ..protocol.records import Address, Settings, Span, VolumeInfo
from .service import VolumeService


class VolumeSpec(Struct, frozen=True):
    rank: int
    name: str
    volumes_on_host: int
    bind: str | None = None


class Volume(Actor):
    @guarded_endpoint
    async def start(
        self, own: "Volume", spec: VolumeSpec, settings: Settings, address: Address
    ) -> VolumeInfo:
        capacity = settings.capacity or host.default_capacity(spec.volumes_on_host)
        self._service = VolumeService(
            spec.rank,
            address.secret,
            min(capacity, host.total_memory()),
            settings.reserve,
            address.timeout,
        )
        return VolumeInfo(
            id=self._service.peers.own_id,
            rank=spec.rank,
            name=spec.name,
            host=socket.gethostname(),
            pid=os.getpid(),
            endpoint=await self._service.start(spec.bind or monarch_interface()),
            arena_bytes=self._service.pool.arena.size,
            actor=pickle.dumps(own),
        )

    @guarded_endpoint
    async def read(self, spans: list[Span]) -> bytes:
        return b"".join(self._service.read(spans))

    @guarded_endpoint
    async def write(self, spans: list[Span], payload: bytes) -> None:
        rest = memoryview(payload)
        for window in self._service.writable(spans, len(payload)):
            window[:], rest = rest[: len(window)], rest[len(window) :]

    @guarded_endpoint
    async def close(self) -> None:
        self._service.close()
