"""A `Snapshot` for many small reads, which it serves from this host's volumes without waiting.

A read normally goes to the client's loop, leases its extents from a volume, and copies on a worker
thread. Those six changes of thread take longer than copying a few megabytes. With `ts.weights`, an
inference engine asks for thousands of tensors one after another, so here the version's extents are
leased once. Each read then needs only its plan and the copy itself. Tensors of one layout lie
side by side, so one cached plan serves them all.
"""

import os
from dataclasses import dataclass

import torch

from meshstore._tensors.client import bridge
from meshstore._tensors.client.volumes import volumes_of
from meshstore._tensors.transports.shared_memory import SharedMemory
from meshstore._tensors.transports.staging import Streams, is_direct
from meshstore._tensors.values.dtypes import stored_dtype
from meshstore._tensors.values.shares import memory_of
from meshstore_core.caches import BoundedCache
from meshstore_core.copying.engine import copy_now, method_for
from meshstore_core.copying.plan import Buffers, Span
from meshstore_core.errors import NotFoundError
from meshstore_core.messages.to_volume import Hold
from meshstore_core.net.leases import Lease
from meshstore_core.net.link import BrokenLinkError
from meshstore_core.planner import reads as planner
from meshstore_core.planner.contents import Found

from .snapshot import CACHED_BYTES, Snapshot
from .source import TensorRead

# Up to this size, a cast or a copy to a GPU goes through one temporary tensor. That is finished
# sooner than the ring of staging buffers could start.
SMALL_BYTES = 4 << 20

_plans = BoundedCache[object, planner.ReadPlan](CACHED_BYTES)


@dataclass
class _Leased:
    """One volume's extents of the version."""

    lease: Lease
    memory: Buffers
    places: dict[int, tuple[int, int]]  # each part's address and size
    read_bytes: int = 0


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
            staged = []
            for read in reads:
                values = torch.empty(read.tensor.shape, dtype=dtype, device="cpu")
                staged.append(TensorRead(read.version, read.entry, read.region, values))
            if self._copy_now(staged):
                for read, temporary in zip(reads, staged, strict=True):
                    read.tensor.copy_(temporary.tensor)
                return
        bridge.block(self.read(reads, Streams(read.tensor for read in reads)))

    async def _open(self) -> None:
        """Also lease the version's extents in each volume whose memory this process can map."""
        await super()._open()
        self._mapped_route, self._locations = self.route(self.candidates[0][0])
        volumes = volumes_of(self.connection)
        parts: dict[int, list[int]] = {}
        for part, location in enumerate(self._locations):
            parts.setdefault(location.volume, []).append(part)
        for volume in map(self.connection.volumes.get, parts.keys() - self._volumes.keys()):
            if volume is None or volume.endpoint.domain != volumes.domain:
                continue
            try:
                with volumes.while_up(volume):
                    transport = await volumes.transport(volume)
                    if isinstance(transport, SharedMemory):
                        self._volumes[volume.id] = await self._lease(transport, parts[volume.id])
            except (BrokenLinkError, NotFoundError):
                continue  # an ordinary read finds a replica, or says why there is none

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
                address, size = leased.places[part]
                shift = 0 if pitches is None else entry.slot * pitches[part]
                places += address + shift, size - shift
            span = Span(source, Buffers(places, leased.memory.owner, leased.memory.guard))
            copy_now(span, Span(target, targets), method_for(span.nbytes), torch.get_num_threads())
            if leased.lease.link.closed:  # the volume may have given up its memory meanwhile
                return False
            leased.read_bytes += span.nbytes
        return True

    async def _lease(self, transport: SharedMemory, parts: list[int]) -> _Leased:
        lease = Lease(transport.link)
        try:
            wanted = Hold(lease.id, [self._locations[part].extent for part in parts])
            memory = lease.memory(transport.arena, await lease.link.call(wanted))
        except BaseException:
            lease.release()
            raise
        numbers = memoryview(memory.places).cast("q")
        places = zip(numbers[::2], numbers[1::2], strict=True)
        return _Leased(lease, memory, dict(zip(parts, places, strict=True)))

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
