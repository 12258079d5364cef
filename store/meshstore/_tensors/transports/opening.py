"""Sets up the chosen transport on a link to a volume, and falls back to `Stream` if RDMA fails."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from meshstore._process import monarch_scheme, open_monarch
from meshstore.transport import TransportType
from meshstore_core import host, nixl
from meshstore_core.copying.plan import Selection, Span
from meshstore_core.errors import InvalidValueError, NotFoundError, StoreError, UnavailableError
from meshstore_core.messages.records import VolumeInfo
from meshstore_core.messages.to_volume import Alive, Extents, GetActor
from meshstore_core.net.leases import Lease
from meshstore_core.net.link import Link

from .base import SharedMemory, Stream, Transport
from .by_monarch import MonarchRDMA, MonarchRPC
from .choice import choose, without_rdma
from .one_sided import OneSided

logger = logging.getLogger("meshstore")

ANSWER_SECONDS = 2.0  # for a volume to show that it is alive, after a transfer has failed

_warned: set[TransportType] = set()


async def open_transport(
    kind: TransportType, volume: VolumeInfo, link: Link, may_use_monarch: bool = False
) -> Transport:
    """Return a transport of this kind over `link`, or `Stream` if that kind cannot be used."""
    if kind is TransportType.SharedMemory:
        return await SharedMemory.open(volume, link)
    if kind is TransportType.Stream:
        return Stream(volume, link)
    if kind is TransportType.NIXL and nixl.installed_build() is None:
        give_up(kind, volume, UnavailableError(nixl.NOT_INSTALLED))
        return Stream(volume, link)
    if kind is TransportType.NIXL:
        other = await open_transport(choose(TransportType.Unset, volume), volume, link)
        return WithFallback(kind, OneSided(other))
    if not may_use_monarch:
        reason = "its messages are pickles, which need ts.connect(allow_pickle=True)"
        give_up(kind, volume, UnavailableError(reason))
        return Stream(volume, link)
    reference = await link.call(GetActor())
    if kind is TransportType.MonarchRPC:
        _reach_by_monarch(kind, volume, link)
        return MonarchRPC(volume, link, reference)
    try:
        _reach_by_monarch(kind, volume, link)
        return WithFallback(kind, MonarchRDMA(volume, link, reference))
    except (StoreError, ImportError) as error:
        give_up(kind, volume, error)
        return Stream(volume, link)


def _reach_by_monarch(kind: TransportType, volume: VolumeInfo, link: Link) -> None:
    """Make sure that Monarch can reach the volume, or raise.

    A call across hosts would hang unless Monarch listens on the network at both ends.
    """
    is_near, tcp = volume.endpoint.domain == host.domain(), volume.endpoint.tcp
    # Do this for a local volume too, as Monarch's first call fixes its scheme for all later ones.
    if tcp and volume.monarch_scheme != "ipc" and monarch_scheme() is None:
        own = tcp if is_near else link.transport.get_extra_info("sockname")
        open_monarch(volume.monarch_scheme, own[0])
    if is_near:
        return
    if volume.monarch_scheme == "ipc" or monarch_scheme() != volume.monarch_scheme:
        raise UnavailableError(
            f"{kind.name} cannot reach {link.peer}: Monarch speaks {volume.monarch_scheme} there "
            f"and {monarch_scheme() or 'ipc'} here. Enable tcp on both sides or tls on both, or "
            "use TransportType.Stream."
        )


class WithFallback(Transport):
    """Uses an RDMA transport until it fails, and `Stream` from then on, with one warning.

    RDMA needs drivers, devices, limits and firewall rules at both ends, so it can fail where the
    socket works. But a transfer also fails when its volume dies or freezes, which is no reason to
    give up RDMA. So the transport is blamed only if the volume still answers on its socket.
    """

    def __init__(self, kind: TransportType, rdma: Transport) -> None:
        super().__init__(rdma.volume, rdma.link)
        self._kind = kind
        self._rdma = rdma
        self._stream = Stream(rdma.volume, rdma.link)

    async def read(self, lease: Lease, extents: Extents, source: Selection, target: Span) -> None:
        if not await self._by_rdma(self._rdma.read, lease, extents, source, target):
            await self._stream.read(lease, extents, source, target)

    async def write(self, lease: Lease, extents: Extents, source: Span, target: Selection) -> None:
        if not await self._by_rdma(self._rdma.write, lease, extents, source, target):
            await self._stream.write(lease, extents, source, target)

    async def _by_rdma(self, move: Callable[..., Awaitable[None]], *args: Any) -> bool:
        """Try the transfer. Return False if `Stream` must redo all of it."""
        if self.volume.id in without_rdma:
            return False
        try:
            await move(*args)
        except (InvalidValueError, NotFoundError):
            raise  # the request was wrong, on any transport
        except Exception as error:
            if not await self._is_answering():
                raise
            give_up(self._kind, self.volume, error)
            return False
        return True

    async def _is_answering(self) -> bool:
        try:
            async with asyncio.timeout(min(ANSWER_SECONDS, self.link.timeout)):
                await self.link.call(Alive([]))
        except (StoreError, TimeoutError):
            return False
        return True


def give_up(kind: TransportType, volume: VolumeInfo, error: Exception) -> None:
    """Log a failure, and use `Stream` for this volume from now on."""
    without_rdma.add(volume.id)
    # Logged, since a `warnings` filter could turn a get that goes on to succeed into an error.
    logger.log(
        logging.DEBUG if kind in _warned else logging.WARNING,
        "%s cannot reach volume %d on %s, so Stream is used in its place: %s. "
        "`meshstore doctor` says what each host can use, and ts.usage() what reaches each volume.",
        kind.name,
        volume.rank,
        volume.host,
        str(error).rstrip(".") or repr(error),
    )
    _warned.add(kind)
