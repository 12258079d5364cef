"""Tracks the store's volumes, and which of their extents hold the catalog's parts.

A volume knows nothing of keys. This table is what connects its extents to versions, so it decides
when an extent is freed and what is lost when a volume dies.
"""

from collections.abc import Iterable

from meshstore_core.messages.records import ExtentRef, StoredBytes, VolumeInfo

MAX_FENCED = 100_000


class ExtentTable:
    def __init__(self) -> None:
        self.volumes: dict[int, VolumeInfo] = {}
        self.down: set[int] = set()  # volumes that do not answer; their bytes are out of reach
        self.losses = 0
        self.revision = 0  # rises whenever stored bytes gain or lose a location
        self._extents: dict[int, dict[int, StoredBytes]] = {}
        self._fenced: dict[ExtentRef, None] = {}
        self._freed: dict[int, list[int]] = {}

    def join(self, volume: VolumeInfo) -> None:
        self.volumes[volume.id] = volume
        self._extents.setdefault(volume.id, {})

    def lose(self, volume: int) -> None:
        """Forget a dead volume, and remove its extents from every part's locations."""
        self.losses += 1
        del self.volumes[volume]
        self.down.discard(volume)
        self._freed.pop(volume, None)
        for stored in self._extents.pop(volume).values():
            stored.locations = tuple(at for at in stored.locations if at.volume != volume)
        self.revision += 1

    def add_copy(self, original: ExtentRef, copy: ExtentRef) -> None:
        """Record a replica that `controller/repair.py` has made."""
        if not self.holds(original):  # dropped while it was being copied
            self.free([copy])
        elif copy.volume in self.volumes and copy not in self._fenced:
            stored = self._extents[original.volume][original.extent]
            stored.locations += (copy,)
            self.claim(stored)
            self.revision += 1

    def holds(self, location: ExtentRef) -> bool:
        return location.extent in self._extents.get(location.volume, ())

    def extents_in(self, volume: int) -> list[tuple[int, StoredBytes]]:
        return list(self._extents.get(volume, {}).items())

    def usable(self, stored: StoredBytes) -> tuple[ExtentRef, ...]:
        """Return the locations whose volume is still known and whose extent is not fenced."""
        return tuple(
            [
                location
                for location in stored.locations
                if location.volume in self.volumes and location not in self._fenced
            ]
        )

    def is_reachable(self, stored: StoredBytes) -> bool:
        return not stored.nbytes or any(at.volume not in self.down for at in stored.locations)

    def claim(self, stored: StoredBytes) -> None:
        """Record that a committed part uses these extents."""
        for at in stored.locations:
            self._extents[at.volume][at.extent] = stored

    def free(self, locations: Iterable[ExtentRef]) -> None:
        for at in locations:
            if at.volume in self.volumes:
                self._extents[at.volume].pop(at.extent, None)
                self._freed.setdefault(at.volume, []).append(at.extent)

    def orphans(self, volume: int, extents: list[int]) -> list[int]:
        """Of some extents whose writers have released them, return those never committed."""
        return [extent for extent in extents if extent not in self._extents[volume]]

    def fence(self, volume: int, extents: list[int]) -> None:
        """Free orphans, and remember them so that a commit still on its way is refused."""
        locations = [ExtentRef(volume, extent) for extent in extents]
        self.free(locations)
        self._fenced.update(dict.fromkeys(locations))
        if len(self._fenced) > 2 * MAX_FENCED:
            self._fenced = dict.fromkeys(list(self._fenced)[-MAX_FENCED:])

    def take_freed(self) -> dict[int, list[int]]:
        """Return, by volume, the extents that were freed since the last call."""
        freed, self._freed = self._freed, {}
        return freed
