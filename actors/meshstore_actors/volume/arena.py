"""The arena: decides where in a volume's memory each put goes, and when that place may be reused.

Clients map a volume's memory and copy to and from it directly, which raises two problems. The
volume cannot see those copies, so it could hand out bytes that a reader is still using. And
touching a fresh page costs more than copying into it, so a training loop should keep writing to
pages that it has used before.

An *extent* is one allocation, cut from a single sparse address range. The invariant is that an
extent never moves, and that its range is reused only when it is both freed and released. The
controller *frees* it when no version needs it any more. Each client that copies to or from it has a
*hold* on it through a lease, and *releases* that afterwards. The two can come in either order.

A new extent takes the smallest hole that fits. Freed pages stay resident, or *warm*, so in a steady
loop a put lands on the pages of the version before last. Say each version takes 100 MiB, and a slow
reader holds version 1 for a while:

    event                           range (MiB)   used   resident
    version 1 is put                0:100         100    100
    version 2 is put                100:200       200    200
    version 1 is freed, but held                  200    200
    version 3 is put                200:300       300    300
    the reader releases version 1                 200    300
    version 2 is freed                            100    300
    version 4 is put                0:100         200    300        no page is faulted in

As extents cannot move, free room may end up scattered. So the address range is four times the
capacity, and it is the memory that moves: the pages under holes go back to the system, and a large
extent gets new pages further along the range. `capacity` limits the bytes in extents, and resident
memory stays within `capacity + SLACK`.

This file only keeps the books, and does no I/O. `pool.py` faults pages in and returns them.
"""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator

from msgspec import Struct

from meshstore_core.errors import NotFoundError, StoreFullError
from meshstore_core.host import RANGE_PER_CAPACITY
from meshstore_core.memory import PAGE, SMALL_PAGE, Range
from meshstore_core.schema import aligned

# Resident memory may exceed the capacity by this much, as extents use some pages only in part.
SLACK = 16 * PAGE


class Extent(Struct, gc=False):
    """One allocation. Its range is reused once it is `freed` and has no `holds`."""

    offset: int
    size: int
    holds: int = 1
    freed: bool = False


class Arena:
    """Allocates extents, and tracks which pages under them are resident."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        # Address space is free, so holes between extents need not make a put fail.
        self.size = aligned(RANGE_PER_CAPACITY * capacity, PAGE) + SLACK
        self.used = 0
        self.extents: dict[int, Extent] = {}
        self._last_id = 0
        self.residency = Residency(self.size)
        self._holes: list[tuple[int, int]] = []  # (size, offset), sorted
        self._hole_at: dict[int, int] = {}  # each hole's size, by its offset
        self._hole_until: dict[int, int] = {}  # each hole's offset, by its end
        self._unswept: set[tuple[int, int]] = set()  # holes that may lie on resident small pages
        self._add_hole(0, self.size)

    @property
    def resident(self) -> int:
        return self.residency.nbytes

    def allocate(self, sizes: list[int]) -> list[int]:
        """Make all the extents or none, and return their ids. Each starts with one hold."""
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
                raise self.scattered(total)
            for size in run:
                self._last_id += 1
                self.extents[self._last_id] = Extent(offset, size)
                offset += size
            self.used += sum(run)
        return list(range(first, self._last_id + 1))

    def hold(self, ids: list[int]) -> None:
        for extent in [self.find(extent_id) for extent_id in ids]:
            extent.holds += 1

    def release(self, ids: Iterable[int]) -> None:
        for extent_id in ids:
            extent = self.extents[extent_id]
            extent.holds -= 1
            if extent.freed and not extent.holds:
                self._reclaim(extent_id)

    def free(self, ids: Iterable[int]) -> None:
        for extent_id in ids:
            if extent := self.extents.get(extent_id):
                extent.freed = True
                if not extent.holds:
                    self._reclaim(extent_id)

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
        """Return the ranges that some extents occupy, with neighbours merged."""
        ranges: list[Range] = []
        start = stop = self.extents[ids[0]].offset
        for extent in map(self.extents.__getitem__, ids):
            if extent.offset != stop:
                ranges.append((start, stop - start))
                start = extent.offset
            stop = extent.offset + extent.size
        return [*ranges, (start, stop - start)]

    # A client puts "<the volume> has " in front of these messages.
    def full(self, wanted: int) -> StoreFullError:
        """Return the error for `wanted` more bytes that would exceed the capacity."""
        if wanted > self.capacity:
            return StoreFullError(
                f"no room for {wanted:,} bytes, which is more than its whole capacity of "
                f"{self.capacity:,}. Raise capacity=, or spread the data over more volumes."
            )
        return StoreFullError(
            f"no room for {wanted:,} bytes: {self.used:,} of its capacity of {self.capacity:,} "
            "are in use, by stored versions and by puts under way. An overwrite needs room for "
            "the old and the new version. Raise capacity=, delete keys that you no longer need, "
            "or lower keep= where it is above 1."
        )

    def scattered(self, wanted: int) -> StoreFullError:
        """Return the error for `wanted` bytes that are within the capacity but fit no hole."""
        return StoreFullError(
            f"no room for {wanted:,} bytes: what is free of its capacity of {self.capacity:,} lies "
            "in small gaps between stored values. Raise capacity=, or delete keys that you no "
            "longer need."
        )

    def stuck(self, wanted: int) -> StoreFullError:
        """As `scattered`, for a system that does not take back the memory under holes."""
        return StoreFullError(
            f"no room for {wanted:,} bytes: what is free of its capacity of {self.capacity:,} lies "
            "between stored values, and its system does not take that memory back (MADV_REMOVE "
            "fails, as under gVisor). Raise capacity=, or delete keys that you no longer need."
        )

    def warm(self, ranges: Iterable[Range]) -> list[Range]:
        """Count the pages under `ranges` as resident, and return those that were not."""
        cold = []
        for pages in ranges:
            for missing in self.residency.missing(*pages):
                self.residency.mark(*missing, is_resident=True)
                cold.append(missing)
        return cold

    def cool(self, target: int) -> list[Range]:
        """Give up unused huge pages, largest holes first, until `target` bytes are resident."""
        idle: list[Range] = []
        for size, offset in reversed(self._holes):
            if size < PAGE or self.resident <= target:
                break
            idle += self._give_up(offset, size, PAGE, target)
        return idle

    def sweep(self, target: int) -> list[Range]:
        """As `cool`, for unused small pages. This splits huge pages, so it is the last resort."""
        idle: list[Range] = []
        for size, offset in sorted(self._unswept, reverse=True):
            idle += self._give_up(offset, size, SMALL_PAGE, target)
            if self.resident <= target:
                break
            self._unswept.remove((size, offset))
        return idle

    def _give_up(self, offset: int, size: int, page: int, target: int) -> list[Range]:
        """Give up pages that lie wholly in a hole, from its end, as its start is reused first."""
        first, idle = aligned(offset, page), []
        inside = max((offset + size) // page * page - first, 0)
        for start, length in reversed(self.residency.parts(first, inside, is_resident=True)):
            if self.resident <= target:
                break
            taken = min(length, aligned(self.resident - target, PAGE))
            idle.append((start + length - taken, taken))
            self.residency.mark(*idle[-1], is_resident=False)
        return idle

    def _take(self, size: int) -> int | None:
        """Cut `size` bytes from the smallest hole that has them, and return their offset."""
        index = bisect_left(self._holes, (size, 0))
        if index == len(self._holes):
            return None
        hole_size, offset = self._holes[index]
        self._remove_hole(offset)
        if hole_size > size:
            self._add_hole(offset + size, hole_size - size)
        return offset

    def _reclaim(self, extent_id: int) -> None:
        """Turn an extent into a hole, merged with the holes on either side."""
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
        if size >= SMALL_PAGE:
            self._unswept.add((size, offset))

    def _remove_hole(self, offset: int) -> int:
        size = self._hole_at.pop(offset)
        del self._hole_until[offset + size]
        self._unswept.discard((size, offset))
        del self._holes[bisect_left(self._holes, (size, offset))]
        return size


_ABSENT, _RESIDENT, _SPLIT = range(3)
_SMALL_PAGES = PAGE // SMALL_PAGE


class Residency:
    """Tracks which parts of the address range have memory behind them.

    Memory normally comes and goes in huge pages, which are fast. But one small value keeps a whole
    huge page alive, so after many deletes a volume could be nearly empty and still hold all its
    memory. Such a page can be *split*: its unused small pages are returned, and from then on they
    are counted one by one, until the page is whole or empty again.
    """

    def __init__(self, size: int) -> None:
        self.nbytes = 0
        self._pages = bytearray(size // PAGE)  # the state of each huge page
        self._split: dict[int, bytearray] = {}  # and of each small page of those that are split

    def missing(self, offset: int, size: int) -> list[Range]:
        """Return what to fault in to make a range resident, as huge pages where possible."""
        end = offset + size
        first, stop = offset // PAGE, aligned(end, PAGE) // PAGE
        absent = [(a * PAGE, (b - a) * PAGE) for a, b in _runs(self._pages, _ABSENT, first, stop)]
        for page in self._split_pages(first, stop):
            low, high = max(offset, page * PAGE), min(end, (page + 1) * PAGE)
            if high - low == PAGE:  # nothing else lives there, so it can be a huge page again
                absent.append((low, PAGE))
            else:
                low -= low % SMALL_PAGE
                absent += self.parts(low, aligned(high - low, SMALL_PAGE), is_resident=False)
        return absent

    def parts(self, offset: int, size: int, *, is_resident: bool) -> list[Range]:
        """The parts of a range of small pages that are resident, or that are not, in order."""
        state, end = _RESIDENT if is_resident else _ABSENT, offset + size
        first, stop = offset // PAGE, aligned(end, PAGE) // PAGE
        runs = [(a * PAGE, b * PAGE) for a, b in _runs(self._pages, state, first, stop)]
        for page in self._split_pages(first, stop):
            runs += [
                (page * PAGE + a * SMALL_PAGE, page * PAGE + b * SMALL_PAGE)
                for a, b in _runs(self._split[page], state, 0, _SMALL_PAGES)
            ]
        clipped = ((max(low, offset), min(high, end)) for low, high in sorted(runs))
        return [(low, high - low) for low, high in clipped if low < high]

    def mark(self, offset: int, size: int, *, is_resident: bool) -> None:
        """Record that a range of small pages is resident, or is not."""
        state, end = _RESIDENT if is_resident else _ABSENT, offset + size
        changed = sum(nbytes for _, nbytes in self.parts(offset, size, is_resident=not is_resident))
        self.nbytes += changed if is_resident else -changed
        while offset < end:
            page, lead = divmod(offset, PAGE)
            if not lead and (count := (end - offset) // PAGE):
                for pages in self._split_pages(page, page + count):
                    del self._split[pages]
                self._pages[page : page + count] = bytes([state]) * count
                offset += count * PAGE
            else:
                length = min(end - offset, PAGE - lead)
                self._mark_small(page, lead // SMALL_PAGE, length // SMALL_PAGE, state)
                offset += length

    def _mark_small(self, page: int, first: int, count: int, state: int) -> None:
        small = self._split.pop(page, None) or bytearray([self._pages[page]]) * _SMALL_PAGES
        small[first : first + count] = bytes([state]) * count
        if small.count(state) == _SMALL_PAGES:
            self._pages[page] = state
        else:
            self._pages[page], self._split[page] = _SPLIT, small

    def _split_pages(self, first: int, stop: int) -> list[int]:
        if not self._split:
            return []
        return [page for run in _runs(self._pages, _SPLIT, first, stop) for page in range(*run)]


def _runs(states: bytearray, state: int, first: int, stop: int) -> Iterator[tuple[int, int]]:
    """Where each run of `state` starts and stops, within `states[first:stop]`."""
    while (start := states.find(state, first, stop)) >= 0:
        first = stop
        for other in (_ABSENT, _RESIDENT, _SPLIT):
            if other != state and (position := states.find(other, start, first)) >= 0:
                first = position
        yield start, first
