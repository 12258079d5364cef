"""Reads another host's bytes through a volume on this host, which caches them.

The ranks of one host often want the same bytes. For each batch, the reader sends the local volume a
`Mirror` request, with that batch's rows of the plan. The volume fetches the bytes unless it has
them already, and leases them to the reader, packed in one extent. So they cross the network once.
"""

from array import array

from meshstore_core.copying.plan import BUFFER, Rows, Selection, Span
from meshstore_core.messages.records import VolumeInfo
from meshstore_core.messages.to_volume import Mirror
from meshstore_core.net.leases import Lease
from meshstore_core.workers import together

from .base import Transport

BATCH_BYTES = 8 << 20  # the copy out of the cache overlaps the next batch's transfer
IN_FLIGHT = 3
# Extra seconds to wait, so that the cache's own timeout fires first: its error names the origin.
PATIENCE = 1.0


async def read_through(
    cache: Transport, origin: VolumeInfo, extents: list[int], source: Selection, target: Span
) -> None:
    """Run a plan from `origin`'s extents, by way of the volume that `cache` reaches."""
    starts = range(0, target.nbytes, BATCH_BYTES)
    remaining = iter(starts)

    async def worker() -> None:
        for start in remaining:
            stop, lease = min(start + BATCH_BYTES, target.nbytes), Lease(cache.link)
            request = Mirror(lease.id, origin, *_own_extents(extents, source.rows(start, stop)))
            try:
                cached = await cache.link.call(request, patience=PATIENCE)
                await cache.read_packed(lease, cached, target.part(start, stop))
            finally:
                lease.release(read_bytes=stop - start)

    await together(*(worker() for _ in starts[:IN_FLIGHT]))


def _own_extents(extents: list[int], rows: Rows) -> tuple[list[int], Rows]:
    """Return the range of extents that some rows use, and the rows renumbered for that range."""
    cells, column = array("q", rows.cells), slice(BUFFER, None, rows.columns)
    first, last = cells[BUFFER], cells[BUFFER - rows.columns]  # the rows are sorted by extent
    cells[column] = array("q", [buffer - first for buffer in cells[column]])
    return extents[first : last + 1], rows._replace(cells=cells.tobytes())
