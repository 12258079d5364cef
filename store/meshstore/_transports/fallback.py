"""Replaces an RDMA transport that fails by `Stream`, with one warning.

RDMA needs drivers, devices, limits and firewall rules at both ends, so it fails in many ways that
the volume's own connection does not. But a transfer also fails when its volume dies or freezes,
which is no reason to give up RDMA. The volume's connection tells the two apart: only if the volume
still answers there was the transport at fault.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from meshstore_core.copying.plan import Selection, Span
from meshstore_core.errors import InvalidValueError, NotFoundError, StoreError
from meshstore_core.messages.records import VolumeInfo
from meshstore_core.messages.to_volume import Alive, Extents
from meshstore_core.net.leases import Lease

from ..transport import TransportType
from .base import Stream, Transport
from .choice import without_rdma

logger = logging.getLogger("meshstore")

ANSWER_SECONDS = 2.0

_warned: set[TransportType] = set()


class WithFallback(Transport):
    def __init__(self, kind: TransportType, rdma: Transport) -> None:
        super().__init__(rdma.volume, rdma.link)
        self._kind = kind
        self._rdma = rdma
        self._stream = Stream(rdma.volume, rdma.link)

    async def read(self, lease: Lease, extents: Extents, source: Selection, target: Span) -> None:
        if not await self._by_rdma(self._rdma.read, lease, extents, source, target):
            await self._stream.read(lease, extents, source, target)

    async def write(self, lease: Lease, extents: Extents, source: Span, target: Selection) -> None:
        if not await self._by_rdma(self._rdma.write, lease, extents, source, target):
            await self._stream.write(lease, extents, source, target)

    async def _by_rdma(self, move: Callable[..., Awaitable[None]], *args: Any) -> bool:
        """False if `Stream` must move all the bytes, though some may have moved already."""
        if self.volume.id in without_rdma:
            return False
        try:
            await move(*args)
        except (InvalidValueError, NotFoundError):
            raise  # the request was wrong, on any transport
        except Exception as error:
            if not await self._is_answering():
                raise
            give_up(self._kind, self.volume, error)
            return False
        return True

    async def _is_answering(self) -> bool:
        try:
            async with asyncio.timeout(min(ANSWER_SECONDS, self.link.timeout)):
                await self.link.call(Alive([]))
        except (StoreError, TimeoutError):
            return False
        return True


def give_up(kind: TransportType, volume: VolumeInfo, error: Exception) -> None:
    """From now on this process reaches the volume by `Stream`."""
    without_rdma.add(volume.id)
    # Logged, since a `warnings` filter could turn a get that goes on to succeed into an error.
    logger.log(
        logging.DEBUG if kind in _warned else logging.WARNING,
        "%s cannot reach volume %d on %s, so Stream is used in its place: %s. "
        "`meshstore doctor` says what each host can use, and ts.usage() what reaches each volume.",
        kind.name,
        volume.rank,
        volume.host,
        str(error).rstrip(".") or repr(error),
    )
    _warned.add(kind)
