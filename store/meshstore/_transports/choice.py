"""Which transport reaches a volume."""

from importlib import import_module

from meshstore_actors import host
from meshstore_actors.net.link import Link
from meshstore_actors.protocol.records import VolumeInfo

from ..transport import TransportType
from .base import Transport
from .shared_memory import SharedMemory


def choose(preferred: TransportType, volume: VolumeInfo) -> TransportType:
    if preferred not in (TransportType.Unset, TransportType.SharedMemory):
        return preferred
    if volume.endpoint.domain == host.domain():
        return TransportType.SharedMemory
    return TransportType.MonarchRPC


async def open_transport(kind: TransportType, volume: VolumeInfo, link: Link) -> Transport:
    if kind is TransportType.SharedMemory:
        return await SharedMemory.open(volume, link)
    # Importing Monarch sets an environment variable, so only those who use it pay.
    transport: Transport = import_module(".monarch_rpc", __package__).MonarchRPC(volume, link)
    return transport
