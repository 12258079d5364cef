"""Reads another host's bytes through a volume on this one, which fetches them once for all."""

from array import array

from meshstore_core.copying.plan import BUFFER, Rows, Selection, Span
from meshstore_core.messages.records import VolumeInfo
from meshstore_core.messages.to_volume import Mirror
from meshstore_core.net.leases import Lease
from meshstore_core.workers import together

from .base import Transport

BATCH_BYTES = 8 << 20  # the copy out of the cache overlaps the next batch's transfer
IN_FLIGHT = 3
PATIENCE = 1.0  # the cache has the same deadline for the origin, and a better error


async def read_through(
    cache: Transport, origin: VolumeInfo, extents: list[int], source: Selection, target: Span
) -> None:
    starts = range(0, target.nbytes, BATCH_BYTES)
    remaining = iter(starts)

    async def worker() -> None:
        for start in remaining:
            stop, lease = min(start + BATCH_BYTES, target.nbytes), Lease(cache.link)
            request = Mirror(lease.id, origin, *_own_extents(extents, source.rows(start, stop)))
            try:
                held = await cache.link.call(request, patience=PATIENCE)
                await cache.read_packed(lease, held, target.part(start, stop))
            finally:
                lease.release(read_bytes=stop - start)

    await together(*(worker() for _ in starts[:IN_FLIGHT]))


def _own_extents(extents: list[int], rows: Rows) -> tuple[list[int], Rows]:
    """Only the extents that some rows use, and the rows with those numbered from 0."""
    cells, column = array("q", rows.cells), slice(BUFFER, None, rows.columns)
    first, last = cells[BUFFER], cells[BUFFER - rows.columns]  # a plan's rows go by extent
    cells[column] = array("q", [buffer - first for buffer in cells[column]])
    return extents[first : last + 1], rows._replace(cells=cells.tobytes())
