"""A volume's connections to other volumes, for replicas, the host cache and checkpoints."""

import asyncio
import os
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, closing

from meshstore_core.copying.plan import Rows, Selection, Span
from meshstore_core.messages.records import Endpoint, VolumeInfo
from meshstore_core.messages.to_controller import ListVolumes
from meshstore_core.messages.to_volume import Hold, ReadBytes
from meshstore_core.net.batches import Range, pull
from meshstore_core.net.leases import Lease
from meshstore_core.net.link import BrokenLinkError, Link


class Peers:
    def __init__(self, secret: bytes, timeout: float) -> None:
        self.own_id = int.from_bytes(os.urandom(6))
        self.own: VolumeInfo
        self.received_bytes = 0
        self._secret = secret
        self._timeout = timeout
        self._links: dict[int, Link] = {}
        self._opening: defaultdict[int, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._controller: Endpoint | None = None
        self._members: dict[int, VolumeInfo] = {}
        self._listing = asyncio.Lock()

    def keep_to_members_of(self, controller: Endpoint) -> None:
        """Dial only where the controller says that a volume is. A client could name any address."""
        self._controller = controller

    async def link(self, peer: VolumeInfo) -> Link:
        async with self._opening[peer.id]:
            if peer.id not in self._links or self._links[peer.id].closed:
                endpoint = await self._endpoint_of(peer)
                self._links[peer.id] = await self._dial(f"volume {peer.rank}", endpoint)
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

    async def _endpoint_of(self, peer: VolumeInfo) -> Endpoint:
        if self._controller is None:
            return peer.endpoint
        async with self._listing:
            if peer.id not in self._members:
                with closing(await self._dial("the controller", self._controller)) as link:
                    volumes = await link.call(ListVolumes(0))
                self._members |= {volume.id: volume for volume in volumes or ()}
        if peer.id not in self._members:
            raise BrokenLinkError(f"volume {peer.rank} is down, or does not belong to this store")
        return self._members[peer.id].endpoint

    async def _dial(self, name: str, endpoint: Endpoint) -> Link:
        return await Link.open(name, endpoint, self._secret, self._timeout)
