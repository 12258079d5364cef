"""Tensors over a volume's own memory.

Each viewed extent gets a private mapping, so that writes stay in this process. Such a mapping
still shows later writes to the arena, so the volume holds the extent until the mapping is gone.
"""

import os
import weakref

import numpy as np
import torch
from numpy.typing import NDArray

from meshstore_core.errors import NotFoundError
from meshstore_core.memory import Mapping
from meshstore_core.messages.records import Location
from meshstore_core.messages.to_volume import Hold, Release
from meshstore_core.net.link import BrokenLinkError
from meshstore_core.regions import whole_region

from .._client import bridge, forks
from .._client.connection import new_ticket
from .._client.volumes import Volumes, volumes_of
from .._transports.shared_memory import SharedMemory
from .contents import Found
from .snapshot import Held, Snapshot


async def view_tensors(
    snapshot: Snapshot, held: Held, entries: set[Found]
) -> dict[Found, torch.Tensor]:
    """Views of those entries that lie whole, in one piece, in memory that this process shares."""
    extents: dict[Location, NDArray[np.uint8] | None] = {}
    views = {}
    for entry in entries:
        cohort = entry.cohort
        shape = cohort.group.layout.shape
        terms = cohort.plan(whole_region(shape))
        if cohort.group.layout.partial or len(terms[0]) != 1:
            continue
        holder, location = snapshot.nearest(held, terms[0][0].holders)
        if location not in extents:
            size = held.manifest.stored[holder.part].nbytes
            extents[location] = await _map(snapshot, location, size)
        if (extent := extents[location]) is not None:
            start = holder.offset + entry.slots[holder.member] * holder.pitch
            size = torch.Size(shape).numel() * cohort.dtype.itemsize
            # Through NumPy, so that each view has a storage of its own size for `torch.save`.
            flat = torch.from_numpy(extent[start : start + size])
            views[entry] = flat.view(cohort.dtype).view(shape)
    return views


async def _map(snapshot: Snapshot, location: Location, size: int) -> NDArray[np.uint8] | None:
    volumes, ticket = volumes_of(snapshot.connection), new_ticket()
    volume = snapshot.connection.volumes[location.volume]
    if volume.endpoint.domain != volumes.domain:
        return None
    try:
        transport = await volumes.transport(volume)
    except BrokenLinkError:
        return None  # the copy that follows finds a replica, or says why there is none
    if not isinstance(transport, SharedMemory):
        return None
    volumes.open_view(transport.link)
    try:
        [offset] = (await transport.link.call(Hold(ticket, [location.extent]))).offsets
        mapping = Mapping(transport.fd, offset, size, private=True)
    except BaseException as error:
        _release(volumes, transport, ticket)
        if isinstance(error, BrokenLinkError | NotFoundError):
            return None
        raise
    weakref.finalize(mapping, _on_unmapped, os.getpid(), volumes, transport, ticket).atexit = False
    forks.viewed[mapping] = transport.link
    return np.asarray(mapping)


def _on_unmapped(owner: int, volumes: Volumes, transport: SharedMemory, ticket: int) -> None:
    if os.getpid() == owner:  # a forked child shares the socket, but the hold is its parent's
        bridge.post(_release, volumes, transport, ticket)


def _release(volumes: Volumes, transport: SharedMemory, ticket: int) -> None:
    transport.link.tell(Release(ticket))
    volumes.close_view(transport.link)
