"""Bytes on the volume's own connection: from its arena into the destination, and back."""

from meshstore_core.messages.spans import Span
from meshstore_core.messages.to_volume import Read, Write

from .packed import Packed


class Stream(Packed):
    async def fetch(self, spans: list[Span], into: memoryview) -> None:
        await self.link.call(Read(spans), into=into)

    async def send(self, spans: list[Span], payload: memoryview) -> None:
        await self.link.call(Write(spans), [payload])
