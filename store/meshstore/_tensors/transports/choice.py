"""Picks the transport by which this process reaches a volume."""

import os

from meshstore._process import can_use_monarch
from meshstore.transport import TransportType
from meshstore_core import host, nixl
from meshstore_core.messages.records import VolumeInfo

without_rdma: set[int] = set()  # the ids of volumes that have fallen back to `Stream`


def choose(preferred: TransportType, volume: VolumeInfo) -> TransportType:
    """Return the transport for a volume, given the one that the store's strategy names.

    No RDMA transport has run on RDMA hardware yet, so each is used only where it is named.
    """
    if volume.id in without_rdma:
        return TransportType.Stream
    if preferred is TransportType.NIXL:
        return preferred if nixl.can_start() else TransportType.Stream
    if preferred in (TransportType.MonarchRDMA, TransportType.MonarchRPC):
        return preferred if can_use_monarch() else TransportType.Stream  # not after a fork
    if preferred is not TransportType.Stream and volume.endpoint.domain == host.domain():
        is_wanted = preferred is TransportType.SharedMemory or _allows_shared_memory()
        return TransportType.SharedMemory if is_wanted else TransportType.Stream
    return TransportType.Stream


def _allows_shared_memory() -> bool:
    """Read TorchStore's switch, which only stops shared memory from being picked by default."""
    value = os.environ.get("TORCHSTORE_SHARED_MEMORY_ENABLED", "1")
    return value.strip().lower() not in ("0", "false", "no", "off")
