"""The ways that bytes travel between a client and a volume."""

from enum import Enum

__all__ = ["TransportType"]


class TransportType(Enum):
    """`Unset` picks the fastest that reaches each volume. The last three are TorchStore's names."""

    Unset = "Unset"
    SharedMemory = "SharedMemory"
    Stream = "Stream"
    MonarchRDMA = "MonarchRDMA"
    MonarchRPC = "MonarchRPC"
    Gloo = Stream
    TorchComms = MonarchRDMA
    TorchCommsRDMA = MonarchRDMA
