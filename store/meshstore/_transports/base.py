"""What every transport does, and `Stream`, which needs nothing but the volume's connection."""

from abc import ABC, abstractmethod

from meshstore_core.copying.plan import Rows, Selection, Span, contiguous
from meshstore_core.messages.records import VolumeInfo
from meshstore_core.messages.to_volume import Extents, Hold, ReadBytes, WriteBytes
from meshstore_core.net.batches import SOCKET_PACE, pull, push
from meshstore_core.net.leases import Lease
from meshstore_core.net.link import Link


class Transport(ABC):
    """Reaches one volume. The buffers of a selection there are the extents of a lease.

    Once a method has returned or raised, it no longer changes any tensor.
    """

    def __init__(self, volume: VolumeInfo, link: Link) -> None:
        self.volume = volume
        self.link = link

    async def hold_and_read(self, extents: list[int], source: Selection, target: Span) -> None:
        lease = Lease(self.link)
        try:
            await self.read(lease, await self.link.call(Hold(lease.id, extents)), source, target)
        finally:
            lease.release(read_bytes=target.nbytes)

    async def read_packed(self, lease: Lease, extents: Extents, target: Span) -> None:
        """From one extent, in which the target's bytes lie end to end."""
        await self.read(lease, extents, contiguous(target.nbytes), target)

    @abstractmethod
    async def read(self, lease: Lease, extents: Extents, source: Selection, target: Span) -> None:
        pass

    @abstractmethod
    async def write(self, lease: Lease, extents: Extents, source: Span, target: Selection) -> None:
        pass


class Stream(Transport):
    """Bytes on the volume's own connection, a batch at a time. Monarch's transports only carry
    the batches in another way."""

    pace = SOCKET_PACE

    async def read(self, lease: Lease, extents: Extents, source: Selection, target: Span) -> None:
        await pull(lambda *batch: self.fetch(lease.id, *batch), source, target, self.pace)

    async def write(self, lease: Lease, extents: Extents, source: Span, target: Selection) -> None:
        await push(lambda *batch: self.send(lease.id, *batch), source, target, self.pace)

    async def fetch(self, lease: int, rows: list[Rows], into: memoryview) -> None:
        await self.link.call(ReadBytes(lease, rows), into=into)

    async def send(self, lease: int, rows: Rows, payload: memoryview) -> None:
        await self.link.call(WriteBytes(lease, rows), [payload])
