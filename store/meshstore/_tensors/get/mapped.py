"""Reads that use this host's volumes in place, and so lease their extents beyond a single copy.

**`ts.weights`** has a `MappedSnapshot`. A read normally goes to the client's loop, leases its
extents from a volume, and copies on a worker thread. Those six changes of thread take longer than
copying a few megabytes. An inference engine asks for thousands of tensors one after another, so
here the version's extents are leased once. Each read then needs only its plan and the copy itself.
Tensors of one layout lie side by side, so one cached plan serves them all.

**`ts.view`** has `view_tensors`, which copies nothing. Each extent that is viewed gets a private
(copy-on-write) mapping, so that writes to a view stay in this process. Such a mapping would still
show later writes to the arena. So the extent is leased until the last tensor over the mapping is
gone, even if the link to the volume closes before that.
"""

import os
import weakref
from dataclasses import dataclass
from math import prod

import numpy as np
import torch
from numpy.typing import NDArray

from meshstore._tensors.client import bridge, forks
from meshstore._tensors.client.connection import Connection
from meshstore._tensors.client.volumes import volumes_of
from meshstore._tensors.dtensor.tensors import memory_of
from meshstore._tensors.transports.base import SharedMemory
from meshstore._tensors.transports.staging import Streams, is_direct
from meshstore._tensors.values.dtypes import stored_dtype
from meshstore_core.caches import BoundedCache
from meshstore_core.copying.engine import copy_now, method_for
from meshstore_core.copying.plan import Buffers, Span
from meshstore_core.errors import NotFoundError
from meshstore_core.memory import Mapping
from meshstore_core.messages.records import ExtentRef
from meshstore_core.messages.to_volume import Hold
from meshstore_core.net.leases import Lease
from meshstore_core.net.link import BrokenLinkError
from meshstore_core.planner import reads as planner
from meshstore_core.planner.contents import Found

from .snapshot import CACHED_BYTES, Snapshot
from .source import HeldVersion, TensorRead

# Up to this size, a cast or a copy to a GPU goes through one temporary tensor. That is finished
# sooner than the ring of staging buffers could start.
SMALL_BYTES = 4 << 20

_plans = BoundedCache[object, planner.ReadPlan](CACHED_BYTES)


@dataclass
class _Leased:
    """Some extents of one volume, in this process's mapping of its arena."""

    transport: SharedMemory
    lease: Lease
    memory: Buffers
    places: dict[int, tuple[int, int]]  # each extent's address and size
    read_bytes: int = 0


async def _lease(connection: Connection, volume_id: int, extents: list[int]) -> _Leased | None:
    """Lease some extents. Return None if they are not in memory that this process can map."""
    volumes = volumes_of(connection)
    volume = connection.volumes.get(volume_id)
    if volume is None or volume.endpoint.domain != volumes.domain:
        return None
    try:
        with volumes.while_up(volume):
            transport = await volumes.transport(volume)
            if not isinstance(transport, SharedMemory):
                return None
            lease = Lease(transport.link)
            try:
                held = await lease.link.call(Hold(lease.id, extents))
                memory = lease.memory(transport.arena, held)
            except BaseException:
                lease.release()
                raise
    except (BrokenLinkError, NotFoundError):
        return None  # an ordinary read finds a replica, or says why there is none
    numbers = memoryview(memory.places).cast("q")
    places = zip(numbers[::2], numbers[1::2], strict=True)
    return _Leased(transport, lease, memory, dict(zip(extents, places, strict=True)))


class MappedSnapshot(Snapshot):
    """A snapshot of one version, whose extents on this host stay leased and mapped."""

    def __init__(self, store_name: str, key: str, version: int) -> None:
        super().__init__(store_name, [key], version)
        self._owner = os.getpid()  # a forked child shares the sockets, but not the leases
        self._volumes: dict[int, _Leased] = {}

    def close(self) -> None:
        bridge.post(self._release)
        super().close()

    def read_now(self, reads: list[TensorRead]) -> None:
        """`read` as a blocking call, for regions of one entry and views of one tensor."""
        dtype = stored_dtype(reads[0].entry.info.group)
        if is_direct(reads[0].tensor, dtype):
            if self._copy_now(reads):
                return
        elif sum(read.tensor.numel() for read in reads) * dtype.itemsize <= SMALL_BYTES:
            staged = [read.into_temporary(dtype) for read in reads]
            if self._copy_now(staged):
                for read, temporary in zip(reads, staged, strict=True):
                    read.tensor.copy_(temporary.tensor)
                return
        bridge.block(self.read(reads, Streams(read.tensor for read in reads)))

    async def _open(self) -> None:
        """Also lease the version's extents in each volume whose memory this process can map."""
        await super()._open()
        self._mapped_route, self._locations = self.route(self.candidates[0][0])
        extents: dict[int, list[int]] = {}
        for location in self._locations:
            extents.setdefault(location.volume, []).append(location.extent)
        for volume in extents.keys() - self._volumes.keys():
            leased = await _lease(self.connection, volume, extents[volume])
            if leased is not None:
                self._volumes[volume] = leased

    def _release(self) -> None:
        while self._volumes and os.getpid() == self._owner:
            _, leased = self._volumes.popitem()
            leased.lease.release(read_bytes=leased.read_bytes)

    def _copy_now(self, reads: list[TensorRead]) -> bool:
        """Fill CPU tensors of the stored dtype. Return False if an ordinary read must do it."""
        entry = reads[0].entry
        if not self._volumes or entry.info.group.layout.partial or os.getpid() != self._owner:
            return False
        pitches = entry.info.pitches
        planned = entry if pitches is None else Found(entry.info, 0)
        plan = self._plan_for(planned, reads)
        if not all(volume_plan.volume in self._volumes for volume_plan in plan.volumes):
            return False
        targets = memory_of([reads[index].tensor for index in plan.order])
        for volume, parts, (source, target) in plan.volumes:
            leased, places = self._volumes[volume], list[int]()
            for _, part in parts:
                address, size = leased.places[self._locations[part].extent]
                shift = 0 if pitches is None else entry.slot * pitches[part]
                places += address + shift, size - shift
            span = Span(source, Buffers(places, leased.memory.owner, leased.memory.guard))
            copy_now(span, Span(target, targets), method_for(span.nbytes), torch.get_num_threads())
            if leased.lease.link.closed:  # the volume may have given up its memory meanwhile
                return False
            leased.read_bytes += span.nbytes
        return True

    def _plan_for(self, entry: Found, reads: list[TensorRead]) -> planner.ReadPlan:
        route, wanted = self._mapped_route, [(read.region, read.tensor.stride()) for read in reads]
        # The key has the entry's number, so that the cache keeps no version's contents alive.
        key = route.places, entry.info.number, entry.slot, *wanted
        plan = _plans.get(key)
        if plan is None:
            regions = [planner.RegionRead(0, entry, region, strides) for region, strides in wanted]
            plan = planner.plan_reads([route], regions)
            _plans.put(key, plan, plan.nbytes)
        return plan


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
            extents[location] = await _map(snapshot.connection, location)
        extent = extents[location]
        if extent is not None:
            start = holder.offset + entry.slot * holder.pitch
            # Through NumPy, so that each view has a storage of its own size for `torch.save`.
            flat = torch.from_numpy(extent[start:][: prod(group.layout.shape) * group.itemsize])
            views[entry] = flat.view(stored_dtype(group)).view(group.layout.shape)
    return views


async def _map(connection: Connection, location: ExtentRef) -> NDArray[np.uint8] | None:
    """Lease an extent and map it privately, if this process can."""
    leased = await _lease(connection, location.volume, [location.extent])
    if leased is None:
        return None
    transport, lease = leased.transport, leased.lease
    address, size = leased.places[location.extent]
    try:
        mapping = Mapping(transport.fd, address - transport.arena.address, size, private=True)
    except BaseException:
        lease.release()
        raise
    weakref.finalize(mapping, _on_unmapped, os.getpid(), lease).atexit = False
    forks.viewed[mapping] = lease.link
    return np.asarray(mapping)


def _on_unmapped(owner: int, lease: Lease) -> None:
    if os.getpid() == owner:  # a forked child shares the socket, but the lease is its parent's
        bridge.post(lease.release)
