"""Keeps the controller's connections to the volumes, and tracks which of them answer.

Each volume is pinged twice a second, and one such interval is a *pulse*. A volume that misses more
than six is *down*: no client is sent to it, but its bytes are expected to come back with its link.
A volume is *lost* only when its process is known to be gone, because its host refuses the
connection or the supervisor has replaced it.

A ping's reply also lists the extents that writers have released, and those that were never
committed are then freed. The first ping on each connection is an *audit*, which asks for all the
volume's extents, since frees may have been missed while there was no connection.
"""

import asyncio
from collections.abc import Callable

from msgspec.structs import replace

from meshstore_core import host
from meshstore_core.errors import StoreError
from meshstore_core.messages.records import Address, VolumeInfo, VolumeUsage
from meshstore_core.messages.to_volume import Free, Ping
from meshstore_core.net.link import BrokenLinkError, Link

from ..catalog.extents import ExtentTable
from ..catalog.state import Event, Fence, Lose, Silence

PULSE_SECONDS = 0.5
# This counts pulses and not seconds, so that no volume is marked down because the controller itself
# stalled.
DOWN_AFTER_PULSES = 6
REMOTE_REFUSALS = 30  # a few refusals from another host may come from a firewall


class VolumeMonitor:
    def __init__(
        self, address: Address, extent_table: ExtentTable, apply: Callable[[Event], None]
    ) -> None:
        # Only events may change this set, because pending versions depend on it.
        self.down = extent_table.down
        self.changed = asyncio.Event()  # set when copies may need rebuilding
        self.links: dict[int, Link] = {}
        self._address = address
        self._extent_table = extent_table
        self._apply = apply
        self._watchers: dict[int, asyncio.Task[None]] = {}
        self._silence: dict[int, int] = {}  # pulses since each volume last answered

    def start(self) -> None:
        self._clock = asyncio.create_task(self._count_pulses())
        for volume in self._extent_table.volumes.values():
            self.watch(volume, None)

    def up(self) -> list[VolumeInfo]:
        """Return the volumes that answer, by rank."""
        volumes = (
            volume for volume in self._extent_table.volumes.values() if volume.id not in self.down
        )
        return sorted(volumes, key=lambda volume: volume.rank)

    async def dial(self, volume: VolumeInfo) -> Link:
        address = self._address
        return await Link.open(
            f"volume {volume.rank}", volume.endpoint, address.secret, address.timeout
        )

    def watch(self, volume: VolumeInfo, link: Link | None) -> None:
        self._silence[volume.id] = 0
        self._watchers[volume.id] = asyncio.create_task(self._watch(volume, link))
        if link is not None:
            self.links[volume.id] = link
        self.changed.set()

    def lose(self, volume: int) -> None:
        if volume in self._watchers:
            self._apply(Lose(volume))
            self._watchers.pop(volume).cancel()
            del self._silence[volume]
            if link := self.links.pop(volume, None):
                link.close()
            self.changed.set()

    def free(self, extents_by_volume: dict[int, list[int]]) -> None:
        """Tell volumes to free extents. If one has no connection, its next audit catches up."""
        for volume, extents in extents_by_volume.items():
            if link := self.links.get(volume):
                link.tell(Free(extents))

    async def usage(self) -> list[VolumeUsage]:
        """Return the usage of each volume that is up.

        The figures include all earlier frees, because a ping queues behind them.
        """
        answers = await asyncio.gather(*(self._usage_of(volume.id) for volume in self.up()))
        return [usage for usage in answers if usage is not None]

    async def _usage_of(self, volume: int) -> VolumeUsage | None:
        while volume in self._watchers and volume not in self.down:
            if (link := self.links.get(volume)) and not link.closed:
                # A late ping is not cancelled, as its reply may list extents to be freed.
                ping = asyncio.create_task(self._ping(volume, link))
                ping.add_done_callback(lambda task: task.cancelled() or task.exception())
                while not ping.done() and volume not in self.down:
                    await asyncio.wait([ping], timeout=PULSE_SECONDS)
                if ping.done() and not ping.exception():
                    return ping.result()
            await asyncio.sleep(PULSE_SECONDS / 10)
        return None

    async def _ping(self, volume: int, link: Link, audit: bool = False) -> VolumeUsage:
        try:
            pulse = await link.call(Ping(audit))
        except StoreError:
            link.close()  # the next connection starts with an audit
            raise
        if volume in self._watchers:
            self._silence[volume] = 0
            if volume in self.down:
                self._apply(Silence(volume, is_down=False))
                self.changed.set()
            if orphans := self._extent_table.orphans(volume, pulse.unclaimed):
                self._apply(Fence(volume, orphans))
        inline_bytes = self._extent_table.inline_bytes[pulse.usage.rank]
        return replace(pulse.usage, used_bytes=pulse.usage.used_bytes + inline_bytes)

    async def _watch(self, volume: VolumeInfo, link: Link | None) -> None:
        """Ping a volume and reconnect to it, until it is lost."""
        refusals = 0
        while True:
            try:
                link = self.links[volume.id] = link or await self.dial(volume)
                refusals = 0
                await self._ping(volume.id, link, audit=True)
                while True:
                    await link.wait_closed(PULSE_SECONDS)
                    await self._ping(volume.id, link)
            except StoreError as error:
                is_refusal = isinstance(error, BrokenLinkError) and error.is_refusal
                refusals = refusals + 1 if is_refusal else 0
            is_local = volume.endpoint.domain == host.domain()
            if refusals >= (2 if is_local else REMOTE_REFUSALS):
                return self.lose(volume.id)
            link = None
            await asyncio.sleep(PULSE_SECONDS / 10 if is_local else PULSE_SECONDS)

    async def _count_pulses(self) -> None:
        while True:
            await asyncio.sleep(PULSE_SECONDS)
            for volume in self._silence:
                self._silence[volume] += 1
                if self._silence[volume] > DOWN_AFTER_PULSES and volume not in self.down:
                    self._apply(Silence(volume, is_down=True))
                    self.changed.set()
