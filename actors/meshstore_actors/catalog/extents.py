"""Tracks the store's volumes, and which of their extents hold the catalog's parts.

A volume knows nothing of keys. This table is what connects its extents to versions, so it decides
when an extent is freed and what is lost when a volume dies.

A small value has no extent. Its bytes are *inline*: they lie in the catalog, and so in the journal,
and no volume's death loses them. They count against the capacity of the volume that would have held
them, which is named by its rank so that a replacement inherits them. That volume never hears of
them, so `check_room` keeps the sum of both kinds within its capacity.
"""

from collections import Counter
from collections.abc import Iterable

from meshstore_core.errors import StoreFullError
from meshstore_core.messages.records import ExtentRef, StoredBytes, VolumeInfo
from meshstore_core.schema import aligned

MAX_FENCED = 100_000
MAX_INLINE_BYTES = 32 << 20  # in the whole catalog; further small values go to the volumes


class ExtentTable:
    def __init__(self) -> None:
        self.volumes: dict[int, VolumeInfo] = {}
        self.down: set[int] = set()  # volumes that do not answer; their bytes are out of reach
        self.losses = 0
        self.revision = 0  # rises whenever stored bytes gain or lose a location
        self.inline_bytes: Counter[int] = Counter()  # by the rank of a volume
        self._all_inline_bytes = 0
        self._extent_bytes: dict[int, int] = {}  # by volume
        self._by_rank: dict[int, VolumeInfo] = {}
        self._extents: dict[int, dict[int, StoredBytes]] = {}
        self._fenced: dict[ExtentRef, None] = {}
        self._freed: dict[int, list[int]] = {}

    def join(self, volume: VolumeInfo) -> None:
        self.volumes[volume.id] = volume
        self._by_rank[volume.rank] = volume
        self._extents.setdefault(volume.id, {})
        self._extent_bytes.setdefault(volume.id, 0)

    def lose(self, volume: int) -> None:
        """Forget a dead volume, and remove its extents from every part's locations."""
        self.losses += 1
        del self.volumes[volume], self._extent_bytes[volume]
        self._by_rank = {info.rank: info for info in self.volumes.values()}
        self.down.discard(volume)
        self._freed.pop(volume, None)
        for stored in self._extents.pop(volume).values():
            stored.locations = tuple(place for place in stored.locations if place.volume != volume)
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
        usable = stored.locations
        for location in stored.locations:
            if location.volume not in self.volumes or (self._fenced and location in self._fenced):
                usable = tuple(other for other in usable if other != location)
        return usable

    def is_reachable(self, stored: StoredBytes) -> bool:
        return not stored.nbytes or any(place.volume not in self.down for place in stored.locations)

    def check_room(self, parts: Iterable[StoredBytes | None]) -> None:
        """Raise if these parts would not fit beside the inline bytes, or cannot be kept inline.

        Running gets delay frees, and are not in the journal. So the answer could differ in a
        replay, and must be asked for before a commit is applied, not while it is.
        """
        inline: dict[int, int] = {}  # by rank
        in_extents: dict[int, int] = {}  # by volume
        for stored in filter(None, parts):
            if stored.inline is not None:
                rank = stored.inline.volume_rank
                inline[rank] = inline.get(rank, 0) + aligned(stored.nbytes)
            elif self._all_inline_bytes:  # otherwise the volumes' own checks were enough
                for location in stored.locations:
                    earlier = in_extents.get(location.volume, 0)
                    in_extents[location.volume] = earlier + aligned(stored.nbytes)
        if self._all_inline_bytes + sum(inline.values()) > MAX_INLINE_BYTES:
            raise StoreFullError("the controller has no room for more small values")
        for rank, nbytes in inline.items():
            if rank not in self._by_rank:
                raise StoreFullError(f"volume {rank} is gone")
            self._check_capacity(self._by_rank[rank], nbytes)
        for volume_id, nbytes in in_extents.items():
            volume = self.volumes.get(volume_id)
            if volume is not None and self.inline_bytes[volume.rank]:
                self._check_capacity(volume, nbytes)

    def _check_capacity(self, volume: VolumeInfo, nbytes: int) -> None:
        used = self._extent_bytes[volume.id] + self.inline_bytes[volume.rank]
        if used + nbytes > volume.capacity:
            raise StoreFullError(
                f"volume {volume.rank} on {volume.host} has no room for {nbytes:,} bytes: {used:,} "
                f"of its capacity of {volume.capacity:,} are in use. An overwrite needs room for "
                "the old and the new version. Raise capacity=, delete keys that you no longer "
                "need, or lower keep= where it is above 1."
            )

    def claim(self, stored: StoredBytes) -> None:
        """Record that a committed part uses these extents, or these inline bytes."""
        nbytes = aligned(stored.nbytes)
        if stored.inline is not None:
            self.inline_bytes[stored.inline.volume_rank] += nbytes
            self._all_inline_bytes += nbytes
        for location in stored.locations:
            extents = self._extents[location.volume]
            if location.extent not in extents:
                self._extent_bytes[location.volume] += nbytes
            extents[location.extent] = stored

    def release(self, stored: StoredBytes) -> None:
        """Undo `claim`, and free the bytes."""
        if stored.inline is None:
            self.free(stored.locations)
            return
        nbytes = aligned(stored.nbytes)
        self.inline_bytes[stored.inline.volume_rank] -= nbytes
        self._all_inline_bytes -= nbytes
        stored.inline = None

    def free(self, locations: Iterable[ExtentRef]) -> None:
        for place in locations:
            if place.volume in self.volumes:
                stored = self._extents[place.volume].pop(place.extent, None)
                if stored is not None:
                    self._extent_bytes[place.volume] -= aligned(stored.nbytes)
                self._freed.setdefault(place.volume, []).append(place.extent)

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
