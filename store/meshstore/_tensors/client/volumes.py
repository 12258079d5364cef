"""This process's connections to a store's volumes.

`VolumeConnections` opens one transport to each volume, at first use. It also decides which volumes
a put writes to (`for_writing`), and whether a read from another host goes through a volume on this
host, which then fetches the bytes once for all of the host's ranks (`read`).
"""

import asyncio
import logging
import os
import pickle
import time
from collections import defaultdict
from contextlib import suppress
from typing import cast
from weakref import WeakKeyDictionary, proxy

from meshstore._tensors.transports.base import Transport
from meshstore._tensors.transports.choice import choose
from meshstore._tensors.transports.opening import open_transport
from meshstore.strategy import ControllerStorageVolumes, LocalRankStrategy, TorchStoreStrategy
from meshstore.transport import TransportType
from meshstore_core import host
from meshstore_core.copying.plan import Selection, Span
from meshstore_core.errors import StoreError, StoreFullError, UnavailableError
from meshstore_core.messages.records import VolumeInfo, next_replica
from meshstore_core.net.link import BrokenLinkError, Link

from . import bridge
from .connection import VOLUMES_SECONDS, Connection
from .stores import is_foreign

logger = logging.getLogger("meshstore")

WATCH_SECONDS = 0.5
INLINE_VALUE_BYTES = 16 << 10  # up to this size, a value may be kept by the controller


class VolumeConnections:
    """The transports to one store's volumes. Get it from `volumes_of`, on the client's loop."""

    def __init__(self, connection: Connection) -> None:
        self.domain = host.domain()
        # By key, rank and volume: the schema and the extent of the last put with `delta=True`.
        self.delta_bases: dict[tuple[str, int, int], tuple[bytes, int]] = {}
        self._connection = proxy(connection)
        self._in_use: set[_WhileUp] = set()
        self._watcher: asyncio.Task[None] | None = None
        self._address = connection.address
        self._settings = connection.settings
        # A store that names a transport sends every byte by it.
        is_named = self._settings.transport != TransportType.Unset.name
        is_off = os.environ.get("MESHSTORE_INLINE") == "0"
        self.inline_limit = 0 if is_named or is_off else INLINE_VALUE_BYTES
        self.inline_due = 0.0  # no value is sent inline before then, as the controller was full
        self._inline_rank = 0
        self._inline_rank_due = 0.0
        self._strategy: TorchStoreStrategy | None = None
        self._transports: dict[int, Transport] = {}
        self._opening: defaultdict[int, asyncio.Lock] = defaultdict(asyncio.Lock)
        connection.on_close.append(self._close)

    def for_writing(self, volumes: list[VolumeInfo], index: int | None) -> list[VolumeInfo]:
        """Return the volumes for a put: the first, then its replicas, on other hosts if possible.

        The strategy picks the first, unless `index` names it.
        """
        if not volumes:
            raise BrokenLinkError("the store has no volume left")
        self._strategy = self._strategy or self._load_strategy()
        first = self._strategy._select(volumes) if index is None else volumes[index % len(volumes)]
        chosen = [first]
        while len(chosen) < min(self._settings.replicas, len(volumes)):
            chosen.append(next_replica(chosen, volumes))
        return chosen

    def _load_strategy(self) -> TorchStoreStrategy:
        """Return the strategy. A custom one is code, so only the job that has it uses it."""
        if self._address.own.strategy:
            custom: TorchStoreStrategy = pickle.loads(self._address.own.strategy)
            return custom
        if self._settings.puts_to_first_volume:
            return ControllerStorageVolumes()
        return LocalRankStrategy()

    def inline_rank(self) -> int:
        """Return the rank of the volume that small values count against. Any thread may call it.

        Asking the strategy would take a tenth of a small put, so its answer serves for a while.
        """
        now = time.monotonic()
        if now > self._inline_rank_due:
            volumes = list(self._connection.volumes.values())
            self._inline_rank = self.for_writing(volumes, None)[0].rank
            self._inline_rank_due = now + VOLUMES_SECONDS
        return self._inline_rank

    async def transport(self, volume: VolumeInfo) -> Transport:
        """Return the transport to a volume, and open it if there is none or its link has closed."""
        transport = self._transports.get(volume.id)
        if transport is None or transport.link.closed:
            async with self._opening[volume.id]:
                transport = self._transports.get(volume.id)
                if transport is None or transport.link.closed:
                    transport = await self._open(volume)
        return transport

    async def read(
        self, volume: VolumeInfo, extents: list[int], source: Selection, target: Span
    ) -> None:
        """Run a copy plan from some extents of a volume, through this host's cache if possible."""
        if (cache := self._cache_for(volume)) is not None:
            try:
                with self.while_up(volume, cache):
                    transport = await self.transport(cache)
                    return await transport.read_through(volume, extents, source, target)
            except (StoreFullError, UnavailableError) as error:
                logger.debug("reading past this host's cache: %s", error)
        with self.while_up(volume):
            await (await self.transport(volume)).hold_and_read(extents, source, target)

    def while_up(self, *volumes: VolumeInfo) -> "_WhileUp":
        """Return a `with` block that raises as soon as the controller drops one of these volumes.

        Without it, a transfer with a frozen volume would wait for the store's whole timeout.
        """
        if self._watcher is None:
            self._watcher = bridge.spawn(self._watch())
        return _WhileUp(volumes, self._in_use)

    async def _watch(self) -> None:
        """While a `while_up` block is slow, poll the controller for the volumes that are up."""
        try:
            while True:
                earlier = set(self._in_use)
                await asyncio.sleep(WATCH_SECONDS)
                if not self._in_use:
                    return
                if earlier.isdisjoint(self._in_use):
                    continue
                with suppress(StoreError):
                    await self._connection.refresh_volumes()
                for block in self._in_use:
                    if not all(volume.id in self._connection.volumes for volume in block.volumes):
                        block.end()
        finally:
            self._watcher = None

    def _cache_for(self, origin: VolumeInfo) -> VolumeInfo | None:
        """Return the volume on this host that caches `origin`'s bytes, or None to read directly.

        All ranks of a host pick the same one. Only reads by `Stream` from another host are cached.
        """
        if origin.endpoint.domain == self.domain or self._kind(origin) is not TransportType.Stream:
            return None
        local = [
            volume
            for volume in self._connection.volumes.values()
            if volume.endpoint.domain == self.domain
        ]
        return local[origin.rank % len(local)] if local else None

    def _kind(self, volume: VolumeInfo) -> TransportType:
        return choose(TransportType(self._settings.transport), volume)

    async def _open(self, volume: VolumeInfo) -> Transport:
        address = self._address
        peer = f"volume {volume.rank} on {volume.host}"
        link = await Link.open(peer, volume.endpoint, address.secret, address.timeout)
        try:
            kind = self._kind(volume)
            transport = await open_transport(kind, volume, link, self._may_use_monarch())
        except BaseException:
            link.close()
            raise
        logger.debug("reaching %s by %s", peer, kind.name)
        self._transports[volume.id] = transport
        # Dropping the transport unmaps a stopped volume's memory.
        link.on_close.append(lambda: self._drop(volume.id, link))
        return transport

    def _may_use_monarch(self) -> bool:
        """Whether to trust the volumes with Monarch's transports, whose messages are pickles."""
        return self._address.own.allow_pickle or not is_foreign(self._address.name)

    def _drop(self, volume: int, link: Link) -> None:
        if volume in self._transports and self._transports[volume].link is link:
            del self._transports[volume]

    def _close(self) -> None:
        for transport in list(self._transports.values()):
            transport.link.close()


class _WhileUp:
    """A `with` block that another task can interrupt. It is a cheaper `asyncio.timeout`."""

    def __init__(self, volumes: tuple[VolumeInfo, ...], in_use: set["_WhileUp"]) -> None:
        self.volumes = volumes
        self._in_use = in_use
        self._task = cast(asyncio.Task[object], asyncio.current_task())
        self._earlier_cancels = self._task.cancelling()
        self._was_ended = False

    def end(self) -> None:
        if not self._was_ended:
            self._was_ended = True
            self._task.cancel()

    def __enter__(self) -> None:
        self._in_use.add(self)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._in_use.remove(self)
        is_ours = self._was_ended and self._task.uncancel() <= self._earlier_cancels
        if is_ours and kind is asyncio.CancelledError:
            first = self.volumes[0]
            raise BrokenLinkError(f"volume {first.rank} on {first.host} is down") from None


_by_connection: WeakKeyDictionary[Connection, VolumeConnections] = WeakKeyDictionary()


def volumes_of(connection: Connection) -> VolumeConnections:
    """Return the connections to the volumes of a connection's store."""
    volumes = _by_connection.get(connection)
    if volumes is None:
        volumes = _by_connection.setdefault(connection, VolumeConnections(connection))
    return volumes
