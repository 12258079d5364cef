"""A volume's connections to other volumes."""

import asyncio
import itertools
import os
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager

from meshstore_core.messages.records import VolumeInfo
from meshstore_core.messages.spans import Span, span_of
from meshstore_core.messages.to_volume import Hold, Read, Release
from meshstore_core.net.link import Link
from meshstore_core.strides import cuts, distance, grouped
from meshstore_core.workers import together

BATCH_BYTES = 4 << 20
IN_FLIGHT = 3


class Peers:
    def __init__(self, secret: bytes, timeout: float) -> None:
        self.own_id = int.from_bytes(os.urandom(6))
        self.own: VolumeInfo
        self.received_bytes = 0
        self.new_ticket = itertools.count(1).__next__
        self._secret = secret
        self._timeout = timeout
        self._links: dict[int, Link] = {}
        self._opening: defaultdict[int, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def link(self, peer: VolumeInfo) -> Link:
        async with self._opening[peer.id]:
            if peer.id not in self._links or self._links[peer.id].closed:
                self._links[peer.id] = await Link.open(
                    f"volume {peer.rank}", peer.endpoint, self._secret, self._timeout
                )
            return self._links[peer.id]

    @asynccontextmanager
    async def holding(self, peer: VolumeInfo, extents: set[int]) -> AsyncIterator[Link]:
        link, ticket = await self.link(peer), self.new_ticket()
        try:
            await link.call(Hold(ticket, list(extents)))
            yield link
        finally:
            link.tell(Release(ticket))

    async def fetch(self, peer: VolumeInfo, spans: list[Span], into: memoryview) -> None:
        async with self.holding(peer, {span.extent for span in spans}) as link:
            await self.read(link, spans, into)

    async def read(self, link: Link, spans: list[Span], into: memoryview) -> None:
        """Receive held spans end to end. Once this ends, nothing more is written to `into`."""
        remaining = batches(spans, into)

        async def lane() -> None:
            for batch, window in remaining:
                await link.call(Read(batch), into=window)
                self.received_bytes += len(window)

        await together(*(lane() for _ in range(IN_FLIGHT if len(into) > BATCH_BYTES else 1)))


def batches(spans: list[Span], into: memoryview) -> Iterator[tuple[list[Span], memoryview]]:
    """Bounded runs of the spans, each with its window of `into`."""
    for batch in grouped(itertools.chain.from_iterable(map(_cut, spans)), BATCH_BYTES):
        size = sum(span.nbytes for span in batch)
        yield batch, into[:size]
        into = into[size:]


def _cut(span: Span) -> Iterator[Span]:
    if span.nbytes <= BATCH_BYTES:
        yield span
        return
    strides = (*span.strides, 1)  # as a block of single bytes
    for corner, shape in cuts((*span.shape, span.width), 1, BATCH_BYTES):
        yield span_of(span.extent, span.offset + distance(corner, strides), shape, strides, 1)
