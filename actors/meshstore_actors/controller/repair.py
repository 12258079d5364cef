"""Rebuilds copies, volume to volume, until everything has as many as `replicas` asks for."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable

from msgspec.structs import replace

from meshstore_core.errors import StoreError
from meshstore_core.messages.records import Location, Stored, VolumeInfo, next_replica
from meshstore_core.messages.to_volume import Replicate
from meshstore_core.net.leases import Lease

from ..catalog.placement import Placement
from ..catalog.state import Copied, Event
from .fleet import Fleet

logger = logging.getLogger(__name__)

RETRY_SECONDS = 1.0
LOT_BYTES = 256 << 20
LOT_EXTENTS = 4096
SLOWEST_LINK = 10e6  # bytes a second


_Job = tuple[int, Stored]  # the extent to copy, and the part that it holds


async def repair_forever(
    fleet: Fleet, placement: Placement, replicas: int, apply: Callable[[Event], None]
) -> None:
    while True:
        await fleet.changed.wait()
        fleet.changed.clear()
        volumes = {volume.id: volume for volume in fleet.up()}
        jobs = await _find_jobs(placement, volumes, min(replicas, len(volumes)))
        copying = [
            _copy(fleet, placement, volumes[source], volumes[target], found, apply)
            for (source, target), found in jobs.items()
        ]
        if copying:
            fleet.changed.set()  # look again: some may need a third copy, or fail
            if not all(await asyncio.gather(*copying)):
                await asyncio.sleep(RETRY_SECONDS)


async def _find_jobs(
    placement: Placement, volumes: dict[int, VolumeInfo], wanted: int
) -> dict[tuple[int, int], list[_Job]]:
    jobs, everyone = defaultdict(list), list(volumes.values())
    targets: dict[tuple[int, ...], int] = {}
    for volume in volumes:
        for count, (extent, stored) in enumerate(placement.extents_in(volume)):
            holders = tuple(at.volume for at in stored.locations if at.volume in volumes)
            if len(holders) < wanted and holders[:1] == (volume,):
                if holders not in targets:
                    targets[holders] = next_replica(
                        [volumes[each] for each in holders], everyone
                    ).id
                jobs[volume, targets[holders]].append((extent, stored))
            if not count % 10_000:
                await asyncio.sleep(0)
    return jobs


async def _copy(
    fleet: Fleet,
    placement: Placement,
    source: VolumeInfo,
    target: VolumeInfo,
    jobs: list[_Job],
    apply: Callable[[Event], None],
) -> bool:
    while jobs:
        extents, sizes, total = list[int](), [], 0
        while jobs and total < LOT_BYTES and len(extents) < LOT_EXTENTS:
            extent, stored = jobs.pop()
            if placement.holds(Location(source.id, extent)):
                extents.append(extent)
                sizes.append(stored.nbytes)
                total += stored.nbytes
        link = fleet.links.get(target.id)
        if link is None:
            return False
        if not extents:
            continue
        lease = Lease(link)
        try:
            request = Replicate(lease.id, replace(source, actor=b""), extents, sizes)
            copying = asyncio.create_task(link.call(request, patience=total / SLOWEST_LINK))
            while not (await asyncio.wait([copying], timeout=RETRY_SECONDS))[0]:
                if fleet.down & {source.id, target.id}:
                    copying.cancel()
                    return False
            pairs = zip(extents, copying.result(), strict=True)
            apply(Copied([(Location(source.id, a), Location(target.id, b)) for a, b in pairs if b]))
        except StoreError as error:
            logger.info("volume %d took no copies from %d: %s", target.rank, source.rank, error)
            return False
        finally:
            lease.release()
    return True
