"""A volume's connections to other volumes."""

import asyncio
import itertools
import os
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager

from ..net.link import Link
from ..protocol.records import VolumeInfo
from ..protocol.spans import Span
from ..protocol.to_volume import Hold, Read, Release
from ..workers import together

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
    batch: list[Span] = []
    size = 0
    for span in itertools.chain.from_iterable(map(_cut, spans)):
        if size + span.nbytes > BATCH_BYTES:
            yield batch, into[:size]
            batch, into, size = [], into[size:], 0
        batch.append(span)
        size += span.nbytes
    if batch:
        yield batch, into[:size]


def _cut(span: Span) -> Iterator[Span]:
    if span.nbytes <= BATCH_BYTES:
        yield span
    elif not span.shape:
        for at in range(0, span.width, BATCH_BYTES):
            yield Span(span.extent, span.offset + at, min(BATCH_BYTES, span.width - at))
    elif step := BATCH_BYTES // (span.nbytes // span.shape[0]):
        for at in range(0, span.shape[0], step):
            shape = (min(step, span.shape[0] - at), *span.shape[1:])
            yield span._replace(offset=span.offset + at * span.strides[0], shape=shape)
    else:
        for at in range(span.shape[0]):
            offset = span.offset + at * span.strides[0]
            yield from _cut(Span(span.extent, offset, span.width, span.shape[1:], span.strides[1:]))
