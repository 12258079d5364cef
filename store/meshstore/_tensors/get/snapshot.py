"""Looks up the versions that a get reads, and copies from them through `client/volumes.py`.

Entering a `Snapshot` asks the controller for each key's version. The controller answers for all
keys at one moment, and keeps those versions until the snapshot is closed, so that a get never mixes
the bytes of two versions.

To copy from them:

1. `_plan` picks the nearest replica of each part, and has the planner make one copy plan for each
   volume. A plan has no addresses or extents in it, so it is cached and serves later versions.
2. `fetch` runs the volumes' plans concurrently. If a volume fails, it asks the controller where
   the parts now are, and plans again, until the store's timeout.

The bytes of a small value come inline, with the controller's answer. To the planner they lie in one
more volume, `_INLINE`. A snapshot that has all its bytes holds nothing in the store and needs no
socket, so it is read on the caller's thread. `try_shortcut` even looks it up from there.
"""

import asyncio
import time
from collections.abc import Sequence
from itertools import chain
from operator import attrgetter
from typing import Self

import numpy as np
import xxhash
from msgspec import Struct

from meshstore._tensors.client import bridge
from meshstore._tensors.client.connection import RETRY_SECONDS, Connection, new_ticket
from meshstore._tensors.client.following import check_pins
from meshstore._tensors.client.shortcut import MAX_SHORTCUT_KEYS
from meshstore._tensors.client.stores import connection_to, has_restarted, with_shortcut
from meshstore._tensors.client.volumes import volumes_of
from meshstore_core import host
from meshstore_core.caches import BoundedCache
from meshstore_core.copying.engine import copy
from meshstore_core.copying.plan import Buffers, Span
from meshstore_core.errors import DataLostError, NotFoundError, StoreError, UnknownSchemaError
from meshstore_core.messages.records import ExtentRef, PartInfo, VersionInfo
from meshstore_core.messages.to_controller import Done, Lookup, Peek
from meshstore_core.net.link import BrokenLinkError
from meshstore_core.planner import reads as planner
from meshstore_core.planner.contents import Contents
from meshstore_core.planner.reads import ReadPlan, Route, VolumePlan
from meshstore_core.schema import label
from meshstore_core.workers import together

from .source import HeldVersion, Source, TensorRead, Wanted, wanted_by

CACHED_BYTES = 64 << 20  # for contents, and as much again for plans

# The cost of reading from a volume: on this host, on another, failed during this get, or gone.
_NEAR, _FAR, _SUSPECT, _OUT_OF_REACH = range(4)
# These replace the volume's id in a plan, for a part whose volume is gone or that has no copy left.
_DOWN, _LOST = -1, -2
_INLINE = 1 << 62  # stands for a volume's id too, and is above them all
_INLINE_LOCATIONS = (ExtentRef(_INLINE, 0),)
MAX_LARGE_KEYS = 4096

# For each target buffer the read that it belongs to, and each volume's plan with its extents.
_Plans = tuple[list[int], list[tuple[VolumePlan, list[int]]]]

_volume = attrgetter("volume")
_facts = attrgetter("version", "entry.info.number", "entry.slot", "region", "strides")
_contents = BoundedCache[tuple[PartInfo, ...], Contents](CACHED_BYTES)
_plans = BoundedCache[object, ReadPlan](CACHED_BYTES)
_large_keys: set[str] = set()  # the first keys of gets for which the shortcut was a wasted trip
# Picks among equally near replicas. It differs between hosts, which spreads the load. The ranks of
# one host pick alike, so that they share what their host has cached.
_SPREAD = xxhash.xxh32_intdigest(host.domain().encode())


class OvertakenError(NotFoundError):
    """The hold on a version ended with a broken connection, and the version was then dropped."""


class _Geometry(Struct, frozen=True, cache_hash=True, gc=False):
    """A key for the plan cache: all that a plan depends on in some reads."""

    values: tuple[object, ...]


class Prepared:
    """Reads in the planner's form, with the addresses of their buffers.

    It refers to no tensor and no version, so it can be kept and run again for a later version.
    """

    def __init__(
        self, wanted: Sequence[Wanted], numbers: dict[HeldVersion, int], places: bytes
    ) -> None:
        """`places` has the address and size of each read's buffer, in the order of `wanted`.

        The dict `numbers` is filled with the index by which the reads refer to each version.
        """
        self.reads = [
            planner.RegionRead(numbers.setdefault(version, len(numbers)), entry, region, strides)
            for version, entry, region, strides in wanted
        ]
        self.geometry = _Geometry(tuple(chain.from_iterable(map(_facts, self.reads))))
        self._places = places

    def buffers(self, order: list[int], owner: object) -> Buffers:
        """Return the target buffers in a plan's order. `owner` keeps their memory alive."""
        if len(self.reads) == 1:
            return Buffers(self._places, owner)
        return Buffers(np.frombuffer(self._places, np.int64).reshape(-1, 2)[order].tobytes(), owner)


class Snapshot(Source):
    """Holds some keys' versions in a store for the length of an `async with` block.

    Attributes:
        last_copy: The reads of the last copy, for a get that repeats.
    """

    def __init__(self, store_name: str, keys: list[str], version: int | None) -> None:
        super().__init__()
        self.last_copy: Prepared | None = None
        self._started = time.monotonic()
        self._store_name = store_name
        self._lookup = Lookup(new_ticket(), keys, version, is_done_if_inline=True)
        self._connection: Connection | None = None
        self._is_closed = False
        self._suspects: set[int] = set()  # the volumes from which a read has failed

    async def __aenter__(self) -> Self:
        try:
            if not self.candidates:  # a restore looks at the version before its get does
                await bridge.run(self._open())
        except BaseException:
            self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the versions, without waiting for the controller."""
        if self._connection is not None and not self._is_closed:
            self._is_closed = True
            if self.is_in_memory and self._connection.settings.metrics_port is None:
                return
            seconds = time.monotonic() - self._started if self.candidates else None
            bridge.post(self._connection.tell, Done(self._lookup.ticket, seconds))

    @property
    def connection(self) -> Connection:
        assert self._connection is not None
        return self._connection

    def check_readable(self, reads: list[TensorRead]) -> None:
        if any(map(has_lost_parts, {read.version for read in reads})):
            self.plan_once(wanted_by(reads))

    # Holding the versions

    def try_shortcut(self) -> bool:
        """Look small values up from the calling thread. Return whether that has opened them."""
        keys, version = self._lookup.keys, self._lookup.version
        if not 0 < len(keys) <= MAX_SHORTCUT_KEYS or keys[0] in _large_keys:
            return False
        connection = with_shortcut(self._store_name)
        if connection is None or connection.shortcut is None:
            return False
        if version is not None and has_restarted(connection.address.name):
            return False  # `check_pins` must see it
        manifests = connection.shortcut.ask(Peek(keys, version))
        if manifests is None:
            if len(_large_keys) >= MAX_LARGE_KEYS:
                _large_keys.clear()
            _large_keys.add(keys[0])
            return False
        contents = {}
        for manifest in chain.from_iterable(manifests):
            cached = _contents.get(manifest.sources)
            if cached is None:
                return False
            contents[manifest.sources] = cached
        self._connection = connection
        self.allow_pickle |= connection.address.own.allow_pickle
        self.candidates = _held(manifests, contents)
        self.is_in_memory = True
        return True

    async def _open(self) -> None:
        """Look up and hold the versions, and fetch the schemas that this process lacks."""
        self._connection = connection = await connection_to(self._store_name)
        self.allow_pickle |= connection.address.own.allow_pickle
        if self._lookup.version is not None:
            check_pins(connection, self._lookup.keys, self._lookup.version)
        manifests = await connection.call(self._lookup)
        is_inline = bool(manifests) and _are_inline(manifests)
        if is_inline:
            _large_keys.discard(self._lookup.keys[0])
            connection.want_shortcut()
        else:
            await connection.freshen_volumes()
        sources = {manifest.sources for manifest in chain.from_iterable(manifests)}
        contents, unknown = {}, []
        for parts in sources:
            cached = _contents.get(parts)
            if cached is None:
                unknown.append(parts)
            else:
                contents[parts] = cached
        if unknown:
            digests = {part.schema for part in chain.from_iterable(unknown)}
            try:
                schemas = await connection.schemas(digests)
            except UnknownSchemaError:  # the controller restarted, and the version is gone
                return await self._open()
            for parts in unknown:
                new = Contents(parts, schemas)
                contents[parts] = _contents.put(parts, new, new.nbytes)
        self.candidates = _held(manifests, contents)
        self.is_in_memory = is_inline

    async def _refresh(self) -> None:
        """Ask again where the held versions' parts are, after a read has failed."""
        await self.connection.refresh_volumes()
        manifests = await self.connection.call(self._lookup)
        for before, now in zip(self.candidates, manifests, strict=True):
            current = {
                (manifest.key, manifest.generation, manifest.version): manifest for manifest in now
            }
            for version in before:
                old = version.manifest
                if (old.key, old.generation, old.version) not in current:
                    raise OvertakenError(
                        f"{label(old.key)}: version {old.version} was dropped while the connection "
                        "to the store was down. To keep a version for longer, hold it with "
                        "ts.pin, or put with a larger keep=."
                    )
                version.manifest = current[old.key, old.generation, old.version]

    # Reading

    async def _copy(self, wanted: Sequence[Wanted], buffers: Buffers, term: int = 0) -> None:
        versions: dict[HeldVersion, int] = {}
        self.last_copy = Prepared(wanted, versions, buffers.places)
        await self.fetch(self.last_copy, list(versions), buffers, term)

    async def fetch(
        self, reads: Prepared, versions: list[HeldVersion], owner: object, term: int = 0
    ) -> None:
        """Plan and copy into memory that `owner` keeps alive. If a volume fails, plan again.

        Unless all bytes are inline, await it on the client's loop.
        """
        deadline = None
        while True:
            try:
                order, plans = self._plan(reads, versions, term)
                buffers = reads.buffers(order, owner)
                self.has_written = True
                if plans[-1][0].volume == _INLINE:
                    await _copy_inline(plans.pop()[0], versions, buffers)
                if plans:
                    await together(*[self._fetch_from(*plan, buffers) for plan in plans])
                return
            except DataLostError:
                raise
            except (BrokenLinkError, NotFoundError):
                if deadline is not None:
                    if asyncio.get_running_loop().time() > deadline:
                        raise
                    await asyncio.sleep(RETRY_SECONDS)
                deadline = deadline or self.connection.deadline()
            await self._refresh()

    async def _fetch_from(self, planned: VolumePlan, extents: list[int], buffers: Buffers) -> None:
        """Run one volume's plan. If it fails, later plans prefer other replicas."""
        connection, (source, target) = self.connection, planned.plan
        try:
            volume = connection.volumes.get(planned.volume)
            if volume is None:
                raise BrokenLinkError("a volume that holds it was lost")
            await volumes_of(connection).read(volume, extents, source, Span(target, buffers))
        except StoreError:
            self._suspects.add(planned.volume)
            raise

    # Planning. Unless all bytes are inline, it runs on the client's loop only.

    def plan_once(self, wanted: Sequence[Wanted]) -> _Plans:
        """Plan some reads without running them. Raises if any of their bytes cannot be read."""
        versions: dict[HeldVersion, int] = {}
        return self._plan(Prepared(wanted, versions, b""), list(versions), 0)

    def _plan(self, reads: Prepared, versions: list[HeldVersion], term: int) -> _Plans:
        """Return each volume's plan, from the cache if possible, with the extents to read."""
        locations = list(map(self._nearest, versions))
        routes = []
        distinct: dict[tuple[Contents, tuple[int, ...]], Route] = {}  # a batch's are mostly equal
        for version, nearest in zip(versions, locations, strict=True):
            volumes = tuple(map(_volume, nearest))
            route = distinct.get((version.contents, volumes))
            if route is None:
                route = distinct[version.contents, volumes] = self._route(version.contents, volumes)
            routes.append(route)
        key = reads.geometry, term, tuple([route.places for route in routes])
        plan = _plans.get(key)
        if plan is None:
            plan = planner.plan_reads(routes, reads.reads, term)
            _plans.put(key, plan, plan.nbytes + 8 * sum(len(route.places) for route in routes))
        plans = []
        for planned in plan.volumes:
            if planned.volume in (_LOST, _DOWN):
                raise _unreadable(versions[planned.parts[0][0]], planned.volume)
            extents = [locations[index][part].extent for index, part in planned.parts]
            plans.append((planned, extents))
        return plan.order, plans

    def route(self, version: HeldVersion) -> tuple[Route, Sequence[ExtentRef]]:
        """Return the planner's route for a version, and the nearest extent of each part."""
        locations = self._nearest(version)
        return self._route(version.contents, tuple(map(_volume, locations))), locations

    def _nearest(self, version: HeldVersion) -> Sequence[ExtentRef]:
        """Return the nearest copy of each of a version's parts."""
        parts = version.manifest.stored
        if len(parts) == 1 and len(parts[0].locations) == 1:
            return parts[0].locations
        if parts[0].inline is not None:  # such a version has only one part
            return _INLINE_LOCATIONS
        return [self._pick(part.locations) for part in parts]

    def _pick(self, copies: tuple[ExtentRef, ...]) -> ExtentRef:
        if len(copies) == 1:
            return copies[0]
        if not copies:
            return ExtentRef(_LOST, 0)
        least = min(self._cost(extent.volume) for extent in copies)
        nearest = [extent for extent in copies if self._cost(extent.volume) == least]
        return nearest[_SPREAD % len(nearest)]

    def _route(self, contents: Contents, volumes: tuple[int, ...]) -> Route:
        places = {volume: self._place(volume) for volume in set(volumes)}
        return Route(contents, tuple(map(places.__getitem__, volumes)), _SPREAD)

    def _place(self, volume: int) -> tuple[int, int]:
        """Return a volume's cost and id, as a `Route` lists them."""
        if volume == _LOST:
            return _OUT_OF_REACH + 1, _LOST
        if volume == _INLINE:
            return _NEAR, _INLINE
        cost = self._cost(volume)
        return cost, _DOWN if cost == _OUT_OF_REACH else volume

    def _cost(self, volume: int) -> int:
        info = self.connection.volumes.get(volume)
        if info is None:
            return _OUT_OF_REACH
        if volume in self._suspects:
            return _SUSPECT
        return _NEAR if info.endpoint.domain == host.domain() else _FAR


def has_lost_parts(version: HeldVersion) -> bool:
    return any(stored.is_lost for stored in version.manifest.stored)


def _held(
    manifests: list[list[VersionInfo]], contents: dict[tuple[PartInfo, ...], Contents]
) -> list[list[HeldVersion]]:
    candidates = []
    for versions in manifests:
        of_key = []
        for manifest in versions:
            of_key.append(HeldVersion(manifest, contents[manifest.sources]))
        candidates.append(of_key)
    return candidates


def _are_inline(manifests: list[list[VersionInfo]]) -> bool:
    for versions in manifests:
        for manifest in versions:
            if manifest.stored[0].inline is None:
                return False
    return True


async def _copy_inline(planned: VolumePlan, versions: list[HeldVersion], buffers: Buffers) -> None:
    """Run the plan for the parts whose bytes came with their manifests."""
    arrays = []
    for index, part in planned.parts:
        inline = versions[index].manifest.stored[part].inline
        assert inline is not None
        arrays.append(inline.data)
    source, target = planned.plan
    await copy(Span(source, Buffers.of(arrays)), Span(target, buffers))


def _unreadable(version: HeldVersion, volume: int) -> StoreError:
    manifest = version.manifest
    what = label(manifest.key)
    if volume == _DOWN:
        return BrokenLinkError(f"{what}: no volume that holds it can be reached")
    return DataLostError(
        f"{what}: version {manifest.version} was lost with its volume. Put it again. A store "
        "that is started with ts.initialize(replicas=2) keeps a second copy."
    )
