"""Which volume takes a client's puts. Gets go to wherever the bytes are."""

import os
import socket
import sys
from collections.abc import Sequence

from meshstore_core import host
from meshstore_core.errors import InvalidTypeError, InvalidValueError
from meshstore_core.messages.records import VolumeInfo

from ._process import mesh_place
from .transport import TransportType

__all__ = ["ControllerStorageVolumes", "HostStrategy", "LocalRankStrategy", "TorchStoreStrategy"]


class TorchStoreStrategy:
    """As it is, places like `LocalRankStrategy`.

    A subclass may override the two classmethods: a client then puts to the volume whose id
    equals its own.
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
        """Called once for each volume, in an actor on its host with its rank."""
        return str(sys.modules["monarch.actor"].current_rank().rank)

    @classmethod
    def get_client_id(cls) -> str:
        """Called in the client's process at each put."""
        return str(_client_rank())

    def _overrides(self, method: str) -> bool:
        owner = next(base for base in type(self).__mro__ if method in vars(base))
        return owner.__module__ != __name__

    def _select(self, volumes: Sequence[VolumeInfo]) -> VolumeInfo:
        if not (self._overrides("get_client_id") or self._overrides("get_volume_id")):
            return self._place(volumes)
        wanted = str(self.get_client_id())
        matching = [volume for volume in volumes if volume.name == wanted]
        if not matching:
            raise InvalidValueError(
                f"{type(self).__name__}.get_client_id() gave {wanted!r}, but the volumes' ids "
                f"are {sorted({volume.name for volume in volumes})}; make it return one of them"
            )
        return matching[_client_rank() % len(matching)]

    def _place(self, volumes: Sequence[VolumeInfo]) -> VolumeInfo:
        rank, here = _client_rank(), host.domain()
        by_rank = volumes[rank % len(volumes)]
        if by_rank.endpoint.domain == here:
            return by_rank
        local = [volume for volume in volumes if volume.endpoint.domain == here]
        return local[rank % len(local)] if local else by_rank


class LocalRankStrategy(TorchStoreStrategy):
    """The volume of the client's rank, wrapping around; one on its host if there is any."""


class HostStrategy(TorchStoreStrategy):
    """A volume on the client's host; one chosen by rank where the host has none, or several."""

    @classmethod
    def get_volume_id(cls) -> str:
        return socket.gethostname()

    @classmethod
    def get_client_id(cls) -> str:
        return socket.gethostname()


class ControllerStorageVolumes(TorchStoreStrategy):
    """Every client puts to the first volume."""

    @classmethod
    def get_volume_id(cls) -> str:
        return "0"

    @classmethod
    def get_client_id(cls) -> str:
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
    # Not `get_rank()`, which is symbolic under LocalTensorMode from torch 2.14 on.
    group = distributed.group.WORLD if distributed else None
    return 0 if group is None else int(group.rank())
