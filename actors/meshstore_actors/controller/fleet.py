"""The controller's connections to the volumes."""

import asyncio
import contextlib
from collections.abc import Callable

from ..net.link import Link
from ..protocol.errors import StoreError
from ..protocol.messages import Free, Ping
from ..protocol.records import Address, VolumeInfo, VolumeUsage

PULSE_SECONDS = 0.5


class Fleet:
    def __init__(self, address: Address, on_unclaimed: Callable[[int, list[int]], None]) -> None:
        self._address = address
        self._on_unclaimed = on_unclaimed
        self._links: dict[int, Link] = {}
        self._watchers: dict[int, asyncio.Task[None]] = {}

    async def add(self, volume: VolumeInfo) -> None:
        self._links[volume.id] = await Link.open(
            f"volume {volume.rank}", volume.endpoint, self._address.secret, self._address.timeout
        )
        self._watchers[volume.id] = asyncio.create_task(self._watch(volume.id))

    def free(self, extents_by_volume: dict[int, list[int]]) -> None:
        for volume, extents in extents_by_volume.items():
            self._links[volume].tell(Free(extents))

    async def usage(self) -> list[VolumeUsage]:
        """As of now: a ping queues behind the frees that were sent before it."""
        usage = await asyncio.gather(*map(self._ping, self._links))
        return sorted(usage, key=lambda volume: volume.rank)

    async def _ping(self, volume: int) -> VolumeUsage:
        pulse = await self._links[volume].call(Ping())
        if pulse.unclaimed:
            self._on_unclaimed(volume, pulse.unclaimed)
        return pulse.usage

    async def _watch(self, volume: int) -> None:
        while True:
            await asyncio.sleep(PULSE_SECONDS)
            with contextlib.suppress(StoreError):
                await self._ping(volume)
