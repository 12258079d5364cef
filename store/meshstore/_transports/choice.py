"""Which transport reaches a volume."""

import os

from meshstore_core import host
from meshstore_core.messages.records import VolumeInfo

from .._process import can_use_monarch, monarch_scheme
from ..transport import TransportType


def choose(preferred: TransportType, volume: VolumeInfo) -> TransportType:
    if preferred not in (TransportType.Unset, TransportType.SharedMemory):
        # Monarch does not survive a fork.
        return preferred if can_use_monarch() else TransportType.Stream
    if volume.endpoint.domain == host.domain():
        is_wanted = preferred is TransportType.SharedMemory or _is_on("SHARED_MEMORY")
        return TransportType.SharedMemory if is_wanted else TransportType.Stream
    has_nics = volume.has_rdma and host.has_rdma() and _is_on("RDMA")
    if has_nics and volume.monarch_scheme != "ipc" and monarch_scheme() == volume.monarch_scheme:
        return TransportType.MonarchRDMA
    return TransportType.Stream


def _is_on(switch: str) -> bool:
    """TorchStore's switches, which only keep a transport from being picked automatically."""
    value = os.environ.get(f"TORCHSTORE_{switch}_ENABLED", "1")
    return value.strip().lower() not in ("0", "false", "no", "off")
