"""Who has which bytes of a volume's memory. No I/O: the caller faults pages in and returns them.

Extents are cut from one sparse address range, best fit first, so a put lands on the warm pages of
the version before last. An extent's range is reused only once it is freed and nobody holds it.
"""

from bisect import bisect_left, insort
from collections.abc import Iterable

from msgspec import Struct

from meshstore_core.errors import NotFoundError, StoreFullError
from meshstore_core.memory import PAGE, Range
from meshstore_core.schema import aligned

SLACK = 16 * PAGE  # resident beyond the capacity, for pages that extents use in part


class Extent(Struct, gc=False):
    offset: int
    size: int
    holds: int = 1
    freed: bool = False


class Arena:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        # Address space is free, so holes between extents need not make a put fail.
        self.size = aligned(4 * capacity, PAGE) + SLACK
        self.used = 0
        self.resident = 0
        self.extents: dict[int, Extent] = {}
        self._last_id = 0
        self._is_resident = bytearray(self.size // PAGE)
        self._holes: list[tuple[int, int]] = []  # (size, offset), sorted
        self._hole_at: dict[int, int] = {}
        self._hole_until: dict[int, int] = {}
        self._add_hole(0, self.size)

    def allocate(self, sizes: list[int]) -> list[int]:
        """New extents with one hold each; all of them or none."""
        sizes = [aligned(size) for size in sizes]
        total = sum(sizes)
        if self.used + total > self.capacity:
            raise self.full(total)
        first = self._last_id + 1
        # A batch of small values takes one hole, and so costs one search.
        runs = [sizes] if total <= 8 * PAGE else [[size] for size in sizes]
        for run in runs:
            offset = self._take(sum(run))
            if offset is None:
                self.discard(range(first, self._last_id + 1))
                raise self.full(total)
            for size in run:
                self._last_id += 1
                self.extents[self._last_id] = Extent(offset, size)
                offset += size
            self.used += sum(run)
        return list(range(first, self._last_id + 1))

    def hold(self, ids: list[int]) -> None:
        for extent in [self.find(each) for each in ids]:
            extent.holds += 1

    def release(self, ids: Iterable[int]) -> None:
        for each in ids:
            extent = self.extents[each]
            extent.holds -= 1
            if extent.freed and not extent.holds:
                self._reclaim(each)

    def free(self, ids: Iterable[int]) -> None:
        for each in ids:
            if extent := self.extents.get(each):
                extent.freed = True
                if not extent.holds:
                    self._reclaim(each)

    def discard(self, ids: Iterable[int]) -> None:
        """Undo `allocate`."""
        ids = list(ids)
        self.free(ids)
        self.release(ids)

    def find(self, extent_id: int) -> Extent:
        try:
            return self.extents[extent_id]
        except KeyError:
            raise NotFoundError(f"extent {extent_id} is gone") from None

    def ranges(self, ids: list[int]) -> list[Range]:
        """Where extents lie, with neighbours merged."""
        ranges: list[Range] = []
        start = stop = self.extents[ids[0]].offset
        for extent in map(self.extents.__getitem__, ids):
            if extent.offset != stop:
                ranges.append((start, stop - start))
                start = extent.offset
            stop = extent.offset + extent.size
        return [*ranges, (start, stop - start)]

    def full(self, wanted: int) -> StoreFullError:
        return StoreFullError(
            f"no room for {wanted:,} bytes: {self.used:,} of its capacity of {self.capacity:,} "
            "are in use. An overwrite needs room for the old and the new version; delete keys, "
            "lower keep=, or raise capacity=."
        )

    def warm(self, ranges: Iterable[Range]) -> list[Range]:
        """Count the pages under `ranges` as resident, and return those that were not."""
        cold = []
        for offset, size in ranges:
            first, stop = offset // PAGE, aligned(offset + size, PAGE) // PAGE
            while (start := self._is_resident.find(0, first, stop)) >= 0:
                first = self._is_resident.find(1, start, stop)
                first = stop if first < 0 else first
                cold.append(self._mark(start, first, 1))
        return cold

    def cool(self, target: int) -> list[Range]:
        """Give up unused pages, from the largest holes' ends, until `target` bytes are resident."""
        idle: list[Range] = []
        for size, offset in reversed(self._holes):
            if size < PAGE or self.resident <= target:
                break
            first, stop = aligned(offset, PAGE) // PAGE, (offset + size) // PAGE
            while self.resident > target and (last := self._is_resident.rfind(1, first, stop)) >= 0:
                excess = aligned(self.resident - target, PAGE) // PAGE
                run_start = self._is_resident.rfind(0, first, last) + 1
                stop = max(first, run_start, last + 1 - excess)
                idle.append(self._mark(stop, last + 1, 0))
        return idle

    def _mark(self, first: int, stop: int, is_resident: int) -> Range:
        self._is_resident[first:stop] = bytes([is_resident]) * (stop - first)
        size = (stop - first) * PAGE
        self.resident += size if is_resident else -size
        return first * PAGE, size

    def _take(self, size: int) -> int | None:
        index = bisect_left(self._holes, (size, 0))
        if index == len(self._holes):
            return None
        hole_size, offset = self._holes[index]
        self._remove_hole(offset)
        if hole_size > size:
            self._add_hole(offset + size, hole_size - size)
        return offset

    def _reclaim(self, extent_id: int) -> None:
        extent = self.extents.pop(extent_id)
        self.used -= extent.size
        start, stop = extent.offset, extent.offset + extent.size
        if stop in self._hole_at:
            stop += self._remove_hole(stop)
        if start in self._hole_until:
            start = self._hole_until[start]
            self._remove_hole(start)
        self._add_hole(start, stop - start)

    def _add_hole(self, offset: int, size: int) -> None:
        insort(self._holes, (size, offset))
        self._hole_at[offset] = size
        self._hole_until[offset + size] = offset

    def _remove_hole(self, offset: int) -> int:
        size = self._hole_at.pop(offset)
        del self._hole_until[offset + size]
        del self._holes[bisect_left(self._holes, (size, offset))]
        return size
