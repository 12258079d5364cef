"""What every transport does."""

from abc import ABC, abstractmethod

from meshstore_core.messages.records import VolumeInfo
from meshstore_core.net.link import Link

from .pieces import Piece


class Transport(ABC):
    """Reaches one volume. The caller holds the extents; `offsets` says where each is in the arena.

    Once `read` or `write` has returned or raised, it no longer changes any tensor.
    """

    def __init__(self, volume: VolumeInfo, link: Link) -> None:
        self.volume = volume
        self.link = link

    @abstractmethod
    async def read(self, pieces: list[Piece], offsets: dict[int, int]) -> None: ...

    @abstractmethod
    async def write(self, pieces: list[Piece], offsets: dict[int, int]) -> None: ...
