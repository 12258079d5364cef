"""The controller's connections to the volumes, and which of them answer.

A silent volume is only *down*: nobody is sent to it, and it keeps its bytes for when its link
mends. It is *lost* when its process is known to be gone.
"""

import asyncio
from collections.abc import Callable
from functools import partial

from meshstore_core import host
from meshstore_core.errors import StoreError
from meshstore_core.messages.records import Address, VolumeInfo, VolumeUsage
from meshstore_core.messages.to_volume import Free, Ping
from meshstore_core.net.link import BrokenLinkError, Link

from ..catalog.extents import ExtentTable
from ..catalog.state import Event, Fence, Lose, Silence

PULSE_SECONDS = 0.5
# Counted in pulses, not seconds, so that a stall of the controller's own blames nobody.
DOWN_AFTER_PULSES = 6
REMOTE_REFUSALS = 30  # from another host, a few may be a firewall's


class VolumeMonitor:
    def __init__(
        self, address: Address, placement: ExtentTable, apply: Callable[[Event], None]
    ) -> None:
        self.down = placement.down  # changed by events only, as versions wait on it
        self.changed = asyncio.Event()  # set when copies may need rebuilding
        self.links: dict[int, Link] = {}
        self._address = address
        self._placement = placement
        self._apply = apply
        self._watchers: dict[int, asyncio.Task[None]] = {}
        self._silence: dict[int, int] = {}  # pulses since each volume last answered

    def start(self) -> None:
        self._clock = asyncio.create_task(self._count_pulses())
        for volume in self._placement.volumes.values():
            self.watch(volume, None)

    def up(self) -> list[VolumeInfo]:
        volumes = (each for each in self._placement.volumes.values() if each.id not in self.down)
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
        """What misses a volume is found by the audit when it is reached again."""
        for volume, extents in extents_by_volume.items():
            if link := self.links.get(volume):
                link.tell(Free(extents))

    async def usage(self) -> list[VolumeUsage]:
        """As of now, since a ping queues behind earlier frees; without volumes that are down."""
        found = await asyncio.gather(*(self._usage_of(volume.id) for volume in self.up()))
        return [usage for usage in found if usage is not None]

    async def _usage_of(self, volume: int) -> VolumeUsage | None:
        while volume in self._watchers and volume not in self.down:
            if (link := self.links.get(volume)) and not link.closed:
                # Not cancelled when it is late: its reply may carry extents to collect.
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
            link.close()  # and so audit it again
            raise
        if volume in self._watchers:
            self._silence[volume] = 0
            if volume in self.down:
                self._apply(Silence(volume, is_down=False))
                self.changed.set()
            if orphans := self._placement.orphans(volume, pulse.unclaimed):
                self._apply(Fence(volume, orphans))
        return pulse.usage

    async def _watch(self, volume: VolumeInfo, link: Link | None) -> None:
        refusals = 0
        while True:
            try:
                link = self.links[volume.id] = link or await self.dial(volume)
                refusals, closed = 0, asyncio.get_running_loop().create_future()
                link.on_close.append(partial(closed.set_result, None))
                await self._ping(volume.id, link, audit=True)
                while True:
                    await asyncio.wait([closed], timeout=PULSE_SECONDS)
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
