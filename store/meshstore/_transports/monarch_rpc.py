"""Bytes inside calls to the volume's Monarch endpoints. Slow, and works wherever Monarch does."""

import asyncio
import pickle
from typing import Any

from meshstore_core.errors import DeadlineError, StoreError
from meshstore_core.messages.records import VolumeInfo
from meshstore_core.messages.requests import ask
from meshstore_core.messages.spans import Span
from meshstore_core.net.link import BrokenLinkError, Link

from .packed import Packed


class MonarchRPC(Packed):
    batch_bytes = 512 << 10  # Monarch copies a message several times on each side
    in_flight = 2

    def __init__(self, volume: VolumeInfo, link: Link) -> None:
        super().__init__(volume, link)
        self.actor = pickle.loads(volume.actor)

    async def fetch(self, spans: list[Span], into: memoryview) -> None:
        into[:] = await self.watch(ask(self.actor.read, spans))

    async def send(self, spans: list[Span], payload: memoryview) -> None:
        await self.watch(ask(self.actor.write, spans, bytes(payload)))

    async def watch(self, operation: Any) -> Any:
        """Await a Monarch operation. The link tells of the volume's death long before Monarch."""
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
