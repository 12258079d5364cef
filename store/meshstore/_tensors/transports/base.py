"""The interface of a transport, and `Stream`, which needs only the socket to the volume."""

from abc import ABC, abstractmethod

from meshstore_core.copying.plan import Rows, Selection, Span, contiguous
from meshstore_core.messages.records import VolumeInfo
from meshstore_core.messages.to_volume import Extents, Hold, ReadBytes, WriteBytes
from meshstore_core.net.batches import SOCKET_PACE, pull, push
from meshstore_core.net.leases import Lease
from meshstore_core.net.link import Link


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

    async def read_packed(self, lease: Lease, extents: Extents, target: Span) -> None:
        """Read from a single extent, in which the target's bytes lie end to end."""
        await self.read(lease, extents, contiguous(target.nbytes), target)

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
