"""`ts.view`: tensors that lie in a volume's own memory, so that nothing is copied.

Each extent that is viewed gets a private (copy-on-write) mapping, so that writes to a view stay in
this process. Such a mapping would still show later writes to the arena. So the extent is leased
until the last tensor over the mapping is gone.
"""

import os
import weakref
from math import prod

import numpy as np
import torch
from numpy.typing import NDArray

from meshstore._tensors.client import bridge, forks
from meshstore._tensors.client.volumes import VolumeConnections, volumes_of
from meshstore._tensors.transports.shared_memory import SharedMemory
from meshstore._tensors.values.dtypes import stored_dtype
from meshstore_core.errors import NotFoundError
from meshstore_core.memory import Mapping
from meshstore_core.messages.records import ExtentRef
from meshstore_core.messages.to_volume import Hold
from meshstore_core.net.leases import Lease
from meshstore_core.net.link import BrokenLinkError
from meshstore_core.planner.contents import Found

from .snapshot import Snapshot
from .source import HeldVersion


async def view_tensors(
    snapshot: Snapshot, version: HeldVersion, entries: set[Found]
) -> dict[Found, torch.Tensor]:
    """Return views of those entries that are stored in one piece, on this host.

    The caller copies the other entries as usual.
    """
    extents: dict[ExtentRef, NDArray[np.uint8] | None] = {}
    route, locations = snapshot.route(version)
    views = {}
    for entry in entries:
        group, shards = entry.info.group, entry.info.shards[0]
        if group.layout.partial or len(shards.regions) != 1:
            continue
        holder = route.nearest(shards.holders[0])
        location = locations[holder.part]
        if location not in extents:
            size = version.manifest.stored[holder.part].nbytes
            extents[location] = await _map(snapshot, location, size)
        extent = extents[location]
        if extent is not None:
            start = holder.offset + entry.slot * holder.pitch
            # Through NumPy, so that each view has a storage of its own size for `torch.save`.
            flat = torch.from_numpy(extent[start:][: prod(group.layout.shape) * group.itemsize])
            views[entry] = flat.view(stored_dtype(group)).view(group.layout.shape)
    return views


async def _map(snapshot: Snapshot, location: ExtentRef, size: int) -> NDArray[np.uint8] | None:
    """Lease an extent and map it. Return None if it is not in memory that this process can map."""
    volumes = volumes_of(snapshot.connection)
    volume = snapshot.connection.volumes.get(location.volume)
    if volume is None or volume.endpoint.domain != volumes.domain:
        return None
    try:
        transport = await volumes.transport(volume)
    except BrokenLinkError:
        return None  # the ordinary read that follows finds a replica, or raises
    if not isinstance(transport, SharedMemory):
        return None
    lease = Lease(transport.link)
    volumes.open_view(lease.link)
    try:
        [offset] = (await lease.link.call(Hold(lease.id, [location.extent]))).offsets
        mapping = Mapping(transport.fd, offset, size, private=True)
    except BaseException as error:
        _release(volumes, lease)
        if isinstance(error, BrokenLinkError | NotFoundError):
            return None
        raise
    weakref.finalize(mapping, _on_unmapped, os.getpid(), volumes, lease).atexit = False
    forks.viewed[mapping] = transport.link
    return np.asarray(mapping)


def _on_unmapped(owner: int, volumes: VolumeConnections, lease: Lease) -> None:
    if os.getpid() == owner:  # a forked child shares the socket, but the lease is its parent's
        bridge.post(_release, volumes, lease)


def _release(volumes: VolumeConnections, lease: Lease) -> None:
    lease.release()
    volumes.close_view(lease.link)
