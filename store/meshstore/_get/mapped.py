"""Serves many small reads of one version from this host's volumes, on the caller's own thread.

A read normally goes to the client's loop, leases its extents from a volume, and copies on a worker
thread. Those six changes of thread take longer than copying a few megabytes. With `ts.weights`, an
inference engine asks for thousands of tensors one after another, so here the version's extents are
leased once. Each read then needs only its plan, which is cached, and the copy itself.
"""

import os
from dataclasses import dataclass

import torch

from meshstore_core.caches import BoundedCache
from meshstore_core.copying.engine import copy_now, method_for
from meshstore_core.copying.plan import Buffers, Span
from meshstore_core.errors import NotFoundError
from meshstore_core.messages.to_volume import Hold
from meshstore_core.net.leases import Lease
from meshstore_core.net.link import BrokenLinkError
from meshstore_core.planner import reads as planner

from .._client.volumes import volumes_of
from .._transports.shared_memory import SharedMemory
from .._values.shares import memory_of
from .snapshot import CACHED_BYTES, Snapshot
from .source import HeldVersion, TensorRead

_plans = BoundedCache[object, planner.ReadPlan](CACHED_BYTES)


@dataclass
class _Leased:
    """One volume's extents of the version."""

    lease: Lease
    memory: Buffers
    places: dict[int, bytes]  # each part's address and size, as `Buffers` has them
    read_bytes: int = 0


class MappedVersion:
    """A version whose extents on this host stay leased and mapped.

    Create, `open` and `close` it on the client's loop. `read` works from any thread.
    """

    def __init__(self, snapshot: Snapshot, held: HeldVersion) -> None:
        self._snapshot = snapshot
        self._owner = os.getpid()  # a forked child shares the sockets, but not the leases
        self._route, self._locations = snapshot.route(held)
        self._volumes: dict[int, _Leased] = {}

    async def open(self) -> None:
        """Lease the version's extents in each volume whose memory this process can map."""
        connection, volumes = self._snapshot.connection, volumes_of(self._snapshot.connection)
        parts: dict[int, list[int]] = {}
        for part, location in enumerate(self._locations):
            parts.setdefault(location.volume, []).append(part)
        for volume in map(connection.volumes.get, parts):
            if volume is None or volume.endpoint.domain != volumes.domain:
                continue
            try:
                with volumes.while_up(volume):
                    if isinstance(transport := await volumes.transport(volume), SharedMemory):
                        self._volumes[volume.id] = await self._lease(transport, parts[volume.id])
            except (BrokenLinkError, NotFoundError):
                continue  # an ordinary read finds a replica, or says why there is none

    def close(self) -> None:
        while self._volumes and os.getpid() == self._owner:
            _, leased = self._volumes.popitem()
            leased.lease.release(read_bytes=leased.read_bytes)

    def read(self, reads: list[TensorRead]) -> bool:
        """Fill CPU tensors of the stored dtype. Return False if `Snapshot.read` must do it."""
        is_partial = any(read.entry.info.group.layout.partial for read in reads)
        if not self._volumes or is_partial or os.getpid() != self._owner:
            return False
        plan = self._plan(reads)
        sources = [(each, self._volumes.get(each.volume)) for each in plan.volumes]
        if not all(leased for _, leased in sources):
            return False
        targets = memory_of([reads[index].tensor for index in plan.order])
        for (_, parts, (source, target)), leased in sources:
            assert leased is not None
            places = b"".join([leased.places[part] for _, part in parts])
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
        places = {part: memory.places[16 * at : 16 * (at + 1)] for at, part in enumerate(parts)}
        return _Leased(lease, memory, places)

    def _plan(self, reads: list[TensorRead]) -> planner.ReadPlan:
        wanted = [(read.entry, read.region, read.tensor.stride()) for read in reads]
        # The key has the entries' numbers, so that the cache keeps no version's contents alive.
        key = self._route.places, *[(e.info.number, e.slot, *rest) for e, *rest in wanted]
        if (plan := _plans.get(key)) is None:
            plan = planner.plan_reads(
                [self._route], [planner.RegionRead(0, *each) for each in wanted]
            )
            _plans.put(key, plan, plan.nbytes)
        return plan
