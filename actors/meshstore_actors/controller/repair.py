"""Makes new replicas until every part has as many copies as `replicas` asks for.

The controller only gives the orders, and the bytes go from volume to volume. A copy goes where a
put would have placed it. If that volume has no room, the next best one is tried, and so on through
all of them again and again, since room may appear on any at any time.
"""

import asyncio
import logging
from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import compress

from meshstore_core.errors import StoreError, StoreFullError, UnavailableError
from meshstore_core.messages.records import ExtentRef, StoredBytes, VolumeInfo, next_replica
from meshstore_core.messages.to_volume import Allocate, CopyExtents
from meshstore_core.net.leases import Lease

from ..catalog.extents import ExtentTable
from ..catalog.state import Copied, Event
from .monitor import VolumeMonitor

logger = logging.getLogger(__name__)

RETRY_SECONDS = 1.0
BATCH_BYTES = 256 << 20
BATCH_EXTENTS = 4096
SLOWEST_LINK = 10e6  # bytes a second
# A target gets this many tries before the next is used. Its fault may pass, and the next best
# volume may be on a host that already has a copy.
TRIES = 3


_Original = tuple[int, StoredBytes]  # the extent to copy, and the part that it holds
_Route = tuple[tuple[int, ...], int]  # the volumes with a copy, its source first, and the target


async def repair_forever(
    monitor: VolumeMonitor, extent_table: ExtentTable, replicas: int, apply: Callable[[Event], None]
) -> None:
    """Whenever the volumes change, copy the parts that have too few replicas."""
    failures: Counter[_Route] = Counter()

    async def copy(
        route: _Route, originals: list[_Original], volumes: dict[int, VolumeInfo]
    ) -> bool:
        source, target = volumes[route[0][0]], volumes[route[1]]
        try:
            await _copy(monitor, extent_table, source, target, originals, apply)
        except StoreError as error:
            logger.info("cannot copy from volume %d to %d yet: %s", source.rank, target.rank, error)
            failures[route] += TRIES if isinstance(error, StoreFullError) else 1
            return False
        return True

    while True:
        await monitor.changed.wait()
        monitor.changed.clear()
        volumes = {volume.id: volume for volume in monitor.up()}
        originals = await _find_missing(
            extent_table, volumes, min(replicas, len(volumes)), failures
        )
        if not originals:
            failures.clear()
            continue
        monitor.changed.set()  # look again: some may need a third copy, or fail
        if not all(
            await asyncio.gather(*(copy(*original, volumes) for original in originals.items()))
        ):
            await asyncio.sleep(RETRY_SECONDS)


async def _find_missing(
    extent_table: ExtentTable,
    volumes: dict[int, VolumeInfo],
    wanted: int,
    failures: Counter[_Route],
) -> dict[_Route, list[_Original]]:
    originals = defaultdict(list)
    targets: dict[tuple[int, ...], int] = {}
    for volume in volumes:
        for count, (extent, stored) in enumerate(extent_table.extents_in(volume)):
            holders = tuple(place.volume for place in stored.locations if place.volume in volumes)
            if len(holders) < wanted and holders[:1] == (volume,):
                if holders not in targets:
                    targets[holders] = _choose_target(holders, volumes, failures)
                originals[holders, targets[holders]].append((extent, stored))
            if not count % 10_000:
                await asyncio.sleep(0)
    return originals


def _choose_target(
    holders: tuple[int, ...], volumes: dict[int, VolumeInfo], failures: Counter[_Route]
) -> int:
    """Return the best volume for a copy, among those that have failed least often."""
    turns = {other: failures[holders, other] // TRIES for other in volumes if other not in holders}
    least = min(turns.values())
    candidates = [volumes[other] for other, turn in turns.items() if turn == least]
    return next_replica([volumes[holder] for holder in holders], candidates).id


async def _copy(
    monitor: VolumeMonitor,
    extent_table: ExtentTable,
    source: VolumeInfo,
    target: VolumeInfo,
    originals: list[_Original],
    apply: Callable[[Event], None],
) -> None:
    """Copy all that fits. Raises `StoreFullError` if some did not."""
    # The smallest go first, so once the target refuses a single extent, it would refuse the rest.
    originals.sort(key=lambda original: original[1].nbytes, reverse=True)
    most = BATCH_EXTENTS
    while originals:
        batch, total = list[_Original](), 0
        while originals and total < BATCH_BYTES and len(batch) < most:
            extent, stored = originals.pop()
            if extent_table.holds(ExtentRef(source.id, extent)):
                batch.append((extent, stored))
                total += stored.nbytes
        try:
            if batch:
                await _copy_batch(monitor, source, target, batch, apply)
        except StoreFullError:
            if len(batch) == 1:
                raise
            originals += reversed(batch)
            most = len(batch) // 2


async def _copy_batch(
    monitor: VolumeMonitor,
    source: VolumeInfo,
    target: VolumeInfo,
    batch: list[_Original],
    apply: Callable[[Event], None],
) -> None:
    link = monitor.links.get(target.id)
    if link is None:
        raise UnavailableError("the target volume is not connected")
    extents, sizes = [extent for extent, _ in batch], [stored.nbytes for _, stored in batch]
    lease = Lease(link)

    async def copy() -> list[tuple[ExtentRef, ExtentRef]]:
        seconds = sum(sizes) / SLOWEST_LINK
        copies = await link.call(Allocate(lease.id, sizes), patience=seconds)
        existed = await link.call(CopyExtents(lease.id, source, extents, sizes), patience=seconds)
        pairs = compress(zip(extents, copies.ids, strict=True), existed)
        return [(ExtentRef(source.id, old), ExtentRef(target.id, new)) for old, new in pairs]

    try:
        copying = asyncio.create_task(copy())
        while not (await asyncio.wait([copying], timeout=RETRY_SECONDS))[0]:
            if monitor.down & {source.id, target.id}:
                copying.cancel()
                raise UnavailableError("the source or the target volume is down")
        apply(Copied(copying.result()))
    finally:
        lease.release()
