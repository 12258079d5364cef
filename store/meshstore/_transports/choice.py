"""Which transport reaches a volume."""

import os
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
    is_wanted = preferred is TransportType.SharedMemory or _is_on("SHARED_MEMORY")
    if is_wanted and volume.endpoint.domain == host.domain():
        return TransportType.SharedMemory
    return TransportType.MonarchRPC


def _is_on(switch: str) -> bool:
    """TorchStore's switches, which only keep a transport from being picked automatically."""
    value = os.environ.get(f"TORCHSTORE_{switch}_ENABLED", "1")
    return value.strip().lower() not in ("0", "false", "no", "off")


async def open_transport(kind: TransportType, volume: VolumeInfo, link: Link) -> Transport:
    if kind is TransportType.SharedMemory:
        return await SharedMemory.open(volume, link)
    # Importing Monarch sets an environment variable, so only those who use it pay.
    transport: Transport = import_module(".monarch_rpc", __package__).MonarchRPC(volume, link)
    return transport
