"""Sets up the chosen transport on a connection to a volume."""

from meshstore_core import host
from meshstore_core.errors import UnavailableError
from meshstore_core.messages.records import VolumeInfo
from meshstore_core.net.link import Link

from .._process import monarch_scheme, open_monarch
from ..transport import TransportType
from .base import Stream, Transport
from .by_monarch import MonarchRDMA, MonarchRPC
from .shared_memory import SharedMemory


async def open_transport(kind: TransportType, volume: VolumeInfo, link: Link) -> Transport:
    if kind is TransportType.SharedMemory:
        return await SharedMemory.open(volume, link)
    if kind is TransportType.Stream:
        return Stream(volume, link)
    _reach_by_monarch(kind, volume, link)
    return (MonarchRDMA if kind is TransportType.MonarchRDMA else MonarchRPC)(volume, link)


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
