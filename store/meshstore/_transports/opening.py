"""Sets up the chosen transport on a connection to a volume."""

from meshstore_core import host, nixl
from meshstore_core.errors import StoreError, UnavailableError
from meshstore_core.messages.records import VolumeInfo
from meshstore_core.messages.to_volume import Reference
from meshstore_core.net.link import Link

from .._process import monarch_scheme, open_monarch
from ..transport import TransportType
from .base import Stream, Transport
from .by_monarch import MonarchRDMA, MonarchRPC
from .choice import choose
from .fallback import WithFallback, give_up
from .one_sided import OneSided
from .shared_memory import SharedMemory


async def open_transport(kind: TransportType, volume: VolumeInfo, link: Link) -> Transport:
    if kind is TransportType.SharedMemory:
        return await SharedMemory.open(volume, link)
    if kind is TransportType.Stream:
        return Stream(volume, link)
    if refusal := _refusal(kind, volume):
        give_up(kind, volume, UnavailableError(refusal))
        return Stream(volume, link)
    if kind is TransportType.NIXL:
        other = await open_transport(choose(TransportType.Unset, volume), volume, link)
        return WithFallback(kind, OneSided(other))
    reference = await link.call(Reference())
    if kind is TransportType.MonarchRPC:
        _reach_by_monarch(kind, volume, link)
        return MonarchRPC(volume, link, reference)
    try:
        _reach_by_monarch(kind, volume, link)
        return WithFallback(kind, MonarchRDMA(volume, link, reference))
    except (StoreError, ImportError) as error:
        give_up(kind, volume, error)
        return Stream(volume, link)


def _refusal(kind: TransportType, volume: VolumeInfo) -> str | None:
    """Why a transport that bypasses our own sockets is not to be tried."""
    is_nixl, endpoint = kind is TransportType.NIXL, volume.endpoint
    is_encrypted = kind is TransportType.MonarchRPC and volume.monarch_scheme == "tls"
    # NIXL would open ports that admit anyone, even for a volume on this host.
    if endpoint.is_tls and not is_encrypted and (is_nixl or endpoint.domain != host.domain()):
        return f"the store uses TLS, and {kind.name} would send its bytes unencrypted"
    return nixl.NOT_INSTALLED if is_nixl and nixl.installed_build() is None else None


def _reach_by_monarch(kind: TransportType, volume: VolumeInfo, link: Link) -> None:
    """A call across hosts would hang unless Monarch listens on the network at both ends."""
    is_near, tcp = volume.endpoint.domain == host.domain(), volume.endpoint.tcp
    # For a volume on this host too: the first call settles the scheme for all later ones.
    if tcp and volume.monarch_scheme != "ipc" and monarch_scheme() is None:
        own = tcp if is_near else link.transport.get_extra_info("sockname")
        open_monarch(volume.monarch_scheme, own[0])
    if is_near:
        return
    if volume.monarch_scheme == "ipc" or monarch_scheme() != volume.monarch_scheme:
        raise UnavailableError(
            f"{kind.name} cannot reach {link.peer}: Monarch speaks {volume.monarch_scheme} there "
            f"and {monarch_scheme() or 'ipc'} here. Enable tcp or tls on both, or use Stream."
        )
