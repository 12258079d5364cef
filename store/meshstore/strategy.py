"""Strategies, which pick the volume that takes a client's puts.

Pass an instance as the `strategy` of `initialize` or `initialize_spmd`. A strategy does not affect
gets, which read from wherever the bytes are.
"""

import os
import socket
import sys
from collections.abc import Sequence

from meshstore._process import mesh_place
from meshstore.transport import TransportType
from meshstore_core import host
from meshstore_core.errors import InvalidTypeError, InvalidValueError
from meshstore_core.messages.records import VolumeInfo

__all__ = ["ControllerStorageVolumes", "HostStrategy", "LocalRankStrategy", "TorchStoreStrategy"]


class TorchStoreStrategy:
    """The base class of the strategies, which pick the volume that takes each client's puts.

    Used as it is, it behaves like `LocalRankStrategy`. For a rule of your own, subclass it and
    override `get_volume_id`, `get_client_id` or both. A client then puts to the volume whose id
    equals its own. If several volumes have that id, its rank decides. If none has, the put raises
    `InvalidValueError`. Such a rule holds in the job that starts the store. Code is never sent to
    a process that joins with `connect`, which follows the rule of the built-in base class.

    Args:
        default_transport_type: How all clients of the store move bytes to and from the volumes. By
            default each picks the fastest way that reaches each volume.

    Raises:
        InvalidTypeError: `default_transport_type` is not a `TransportType`.

    Example:
        >>> class SecondVolume(ts.TorchStoreStrategy):
        ...     @classmethod
        ...     def get_client_id(cls):
        ...         return "1"
        >>> await ts.initialize(num_storage_volumes=2, strategy=SecondVolume())
        >>> _ = await ts.put("weight", torch.ones(2))
        >>> (await ts.stat("weight")).shards[0].volume
        1
        >>> await ts.shutdown()
    """

    def __init__(self, default_transport_type: TransportType = TransportType.Unset) -> None:
        if not isinstance(default_transport_type, TransportType):
            raise InvalidTypeError(
                "default_transport_type must be a TransportType, such as "
                f"TransportType.SharedMemory; got {default_transport_type!r}"
            )
        self.default_transport_type = default_transport_type

    @classmethod
    def get_volume_id(cls) -> str:
        """Name a volume. It is called once for each, in an actor with the volume's host and rank.

        Returns:
            The volume's id; by default its rank, as text.
        """
        return str(sys.modules["monarch.actor"].current_rank().rank)

    @classmethod
    def get_client_id(cls) -> str:
        """Name the volume that this process puts to. It is called in the client at each put.

        Returns:
            The id of a volume; by default this process's rank, as text.
        """
        return str(_client_rank())

    def _has_custom_ids(self) -> bool:
        """Whether a class outside this module supplies `get_volume_id` or `get_client_id`."""
        for method in "get_volume_id", "get_client_id":
            owner = next(base for base in type(self).__mro__ if method in vars(base))
            if owner.__module__ != __name__:
                return True
        return False

    def _select(self, volumes: Sequence[VolumeInfo]) -> VolumeInfo:
        """The volume for this process's next put."""
        if not self._has_custom_ids():
            return self._place(volumes)
        wanted = str(self.get_client_id())
        matching = [volume for volume in volumes if volume.name == wanted]
        if not matching:
            raise InvalidValueError(
                f"{type(self).__name__}.get_client_id() returned {wanted!r}, but the volumes' ids "
                f"are {sorted({volume.name for volume in volumes})}; make it return one of them"
            )
        return matching[_client_rank() % len(matching)]

    def _place(self, volumes: Sequence[VolumeInfo]) -> VolumeInfo:
        """The built-in rule, for strategies that do not match ids."""
        rank, here = _client_rank(), host.domain()
        by_rank = volumes[rank % len(volumes)]
        if by_rank.endpoint.domain == here:
            return by_rank
        local = [volume for volume in volumes if volume.endpoint.domain == here]
        return local[rank % len(local)] if local else by_rank


class LocalRankStrategy(TorchStoreStrategy):
    """Each client puts to the volume of its own rank. This is the default strategy.

    If there are more ranks than volumes, the ranks wrap around. If that volume is on another host
    and the client's host has volumes, it uses one of those instead. The rank is the first that
    exists of `RANK`, `LOCAL_RANK`, the Monarch actor's rank and the process group's rank, and
    otherwise 0.

    Args:
        default_transport_type: How bytes travel; by default the fastest way to each volume.

    Example:
        >>> strategy = ts.LocalRankStrategy()  # pass it to `initialize` or `initialize_spmd`
        >>> strategy.get_client_id()
        '0'
    """


class HostStrategy(TorchStoreStrategy):
    """Each client puts to a volume on its own host.

    Where the host has several volumes or none, the client's rank decides, as for
    `LocalRankStrategy`. With this strategy `initialize_spmd` starts one volume for each node, not
    one for each rank.

    Args:
        default_transport_type: How bytes travel; by default the fastest way to each volume.

    Example:
        >>> import socket
        >>> strategy = ts.HostStrategy()  # pass it to `initialize` or `initialize_spmd`
        >>> strategy.get_client_id() == socket.gethostname()
        True
    """

    @classmethod
    def get_volume_id(cls) -> str:
        """Return the name of the volume's host."""
        return socket.gethostname()

    @classmethod
    def get_client_id(cls) -> str:
        """Return the name of the client's host."""
        return socket.gethostname()


class ControllerStorageVolumes(TorchStoreStrategy):
    """Every client puts to the first volume.

    With this strategy `initialize_spmd` starts only that volume, on the node of rank 0.

    Args:
        default_transport_type: How bytes travel; by default the fastest way to each volume.

    Example:
        >>> strategy = ts.ControllerStorageVolumes()  # pass it to `initialize` or `initialize_spmd`
        >>> strategy.get_client_id()
        '0'
    """

    @classmethod
    def get_volume_id(cls) -> str:
        """Return `"0"` for every volume."""
        return "0"

    @classmethod
    def get_client_id(cls) -> str:
        """Return `"0"` for every client."""
        return "0"

    def _place(self, volumes: Sequence[VolumeInfo]) -> VolumeInfo:
        return volumes[0]


def _client_rank() -> int:
    for variable in ("RANK", "LOCAL_RANK"):
        if (value := os.environ.get(variable, "").strip()).isdecimal():
            return int(value)
    if place := mesh_place():
        return place.rank
    distributed = sys.modules.get("torch.distributed")
    # From torch 2.14 on, `get_rank()` is symbolic under LocalTensorMode, so ask the group itself.
    group = distributed.group.WORLD if distributed else None
    return 0 if group is None else int(group.rank())
