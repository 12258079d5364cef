"""The transports that carry each batch by a Monarch call to the volume, or by Monarch's RDMA.

Leases and all other requests still use the socket to the volume.
"""

import asyncio
import mmap
import pickle
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from meshstore_core.copying.plan import Rows
from meshstore_core.errors import DeadlineError, StoreError
from meshstore_core.messages.records import VolumeInfo
from meshstore_core.messages.requests import ask
from meshstore_core.net.batches import Pace
from meshstore_core.net.link import BrokenLinkError, Link

from .base import Stream

MIN_BUFFER_BYTES = 4096

# Idle buffers, each as its memory and its `RDMABuffer`, by size. They serve all volumes, and only
# the client's loop touches them.
_idle: defaultdict[int, list[tuple[memoryview, Any]]] = defaultdict(list)


class MonarchRPC(Stream):
    """Carries the bytes inside calls to the volume actor. It is slow, but needs only Monarch."""

    pace = Pace(512 << 10, 2)  # Monarch copies a message several times on each side

    def __init__(self, volume: VolumeInfo, link: Link, reference: bytes) -> None:
        super().__init__(volume, link)
        self.actor = pickle.loads(reference)

    async def fetch(self, lease: int, rows: list[Rows], into: memoryview) -> None:
        into[:] = await self.watch(ask(self.actor.call, "read", lease, rows))

    async def send(self, lease: int, rows: Rows, payload: memoryview) -> None:
        await self.watch(ask(self.actor.call, "write", lease, rows, bytearray(payload)))

    async def watch(self, operation: Any) -> Any:
        """Await a Monarch operation, but give up if the link to the volume closes.

        The link shows that a volume has died long before Monarch does.
        """
        link = self.link
        if link.closed:
            operation.close()
            raise BrokenLinkError(f"the connection to {link.peer} broke")
        try:
            async with asyncio.timeout(link.timeout) as deadline:

                def expire() -> None:
                    if not deadline.expired():
                        deadline.reschedule(0)

                link.on_close.append(expire)
                try:
                    return await operation
                finally:
                    if expire in link.on_close:
                        link.on_close.remove(expire)
        except StoreError:
            raise
        except Exception as error:
            if isinstance(error, TimeoutError) and not link.closed:
                raise DeadlineError(f"{link.peer} did not answer for {link.timeout:g} s") from None
            raise BrokenLinkError(f"the call to {link.peer} failed: {error!r}") from None


class MonarchRDMA(MonarchRPC):
    """Carries the bytes by RDMA, between buffers that each side registers once.

    The volume starts each transfer, so no client is ever given access to the volume's memory.
    """

    pace = Pace(4 << 20, 3)

    async def fetch(self, lease: int, rows: list[Rows], into: memoryview) -> None:
        async with _registered(len(into)) as (memory, buffer):
            await self.watch(ask(self.actor.call, "read_by_rdma", lease, rows, buffer))
            into[:] = memory[: len(into)]

    async def send(self, lease: int, rows: Rows, payload: memoryview) -> None:
        async with _registered(len(payload)) as (memory, buffer):
            memory[: len(payload)] = payload
            await self.watch(ask(self.actor.call, "write_by_rdma", lease, rows, buffer))


@asynccontextmanager
async def _registered(needed: int) -> AsyncIterator[tuple[memoryview, Any]]:
    """Lend a registered buffer of at least `needed` bytes."""
    from monarch.rdma import RDMABuffer

    # Use the smallest power of two that fits, since a put transfers the whole buffer.
    size = max(MIN_BUFFER_BYTES, 1 << (needed - 1).bit_length())
    if _idle[size]:
        memory, buffer = _idle[size].pop()
    else:
        memory = memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))
        buffer = RDMABuffer(memory)
    try:
        yield memory, buffer
    except BaseException:
        buffer.drop()  # the volume may yet write to it, so it is never used again
        raise
    if len(_idle[size]) < 4 * MonarchRDMA.pace.in_flight:
        _idle[size].append((memory, buffer))
    else:
        buffer.drop()
