"""The ways in which bytes travel between a client and a volume."""

from enum import Enum

__all__ = ["TransportType"]


class TransportType(Enum):
    """How bytes travel between a client and a volume.

    A strategy's `default_transport_type` sets it for a whole store, and `usage` shows which one
    reaches each volume. `NIXL` and `MonarchRDMA` are used only if you name them. If one of them
    fails, `Stream` takes over, with one warning.

    Attributes:
        Unset: The default: `SharedMemory` for a volume on the client's host, and `Stream` for
            others.
        SharedMemory: The client copies straight into and out of the volume's memory. Volumes on
            other hosts are still reached by `Stream`.
        Stream: meshstore's own sockets, which use TCP between hosts.
        NIXL: RDMA through the NIXL library.
        MonarchRDMA: RDMA through Monarch.
        MonarchRPC: Monarch's actor messages. It is the slowest.
        Gloo: TorchStore's name for `Stream`.
        TorchComms: TorchStore's name for `MonarchRDMA`.
        TorchCommsRDMA: Another of TorchStore's names for `MonarchRDMA`.

    Example:
        >>> strategy = ts.LocalRankStrategy(ts.TransportType.Stream)  # pass it to `initialize`
        >>> strategy.default_transport_type.name
        'Stream'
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
