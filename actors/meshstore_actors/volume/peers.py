"""A volume's connections to other volumes, for replicas, the host cache and checkpoints."""

import asyncio
import os
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

from meshstore_core.copying.plan import Rows, Selection, Span
from meshstore_core.messages.records import VolumeInfo
from meshstore_core.messages.to_volume import Hold, ReadBytes
from meshstore_core.net.batches import Range, pull
from meshstore_core.net.leases import Lease
from meshstore_core.net.link import Link


class Peers:
    def __init__(self, secret: bytes, timeout: float) -> None:
        self.own_id = int.from_bytes(os.urandom(6))
        self.own: VolumeInfo
        self.received_bytes = 0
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
    async def holding(self, peer: VolumeInfo, extents: list[int]) -> AsyncIterator[Lease]:
        """Lease some of a peer's extents for reading."""
        lease = Lease(await self.link(peer))
        try:
            # No need to wait for the reply: if this fails, so does each read under the lease.
            lease.link.tell(Hold(lease.id, extents))
            yield lease
        finally:
            lease.release()

    async def read(
        self, lease: Lease, source: Rows, target: Span, ranges: Iterable[Range] | None = None
    ) -> None:
        """Fill `target`, or some ranges of it, from a peer's leased extents."""

        async def fetch(rows: list[Rows], into: memoryview) -> None:
            await lease.link.call(ReadBytes(lease.id, rows), into=into)
            self.received_bytes += len(into)

        selection = Selection(source.cells, source.columns)
        await pull(fetch, selection, target, ranges=ranges, start=source.start)
