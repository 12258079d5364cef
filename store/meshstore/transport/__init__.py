"""The ways that bytes travel between a client and a volume."""

from enum import Enum

__all__ = ["TransportType"]


class TransportType(Enum):
    """`Unset` picks `SharedMemory` for a volume on this host, and `Stream` for any other.

    The rest are used only where a strategy names them. `NIXL` and `MonarchRDMA` fall back to
    `Stream`, with one warning, where they fail. The last three are TorchStore's names.
    """

    Unset = "Unset"
    SharedMemory = "SharedMemory"
    Stream = "Stream"
    NIXL = "NIXL"
    MonarchRDMA = "MonarchRDMA"
    MonarchRPC = "MonarchRPC"
    Gloo = Stream
    TorchComms = MonarchRDMA
    TorchCommsRDMA = MonarchRDMA
