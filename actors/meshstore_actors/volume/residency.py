"""Which parts of a volume's address range have memory behind them. No I/O.

Memory comes and goes in huge pages, which are fast. But one small value keeps a whole huge page
alive, so after many deletes a volume could be nearly empty and still hold all its memory. Such a
page can be *split*: its unused small pages are returned, and from then on they are counted one
by one, until the page is whole or empty again.
"""

from collections.abc import Iterator

from meshstore_core.memory import PAGE, SMALL_PAGE, Range
from meshstore_core.schema import aligned

_ABSENT, _RESIDENT, _SPLIT = range(3)
_SMALL_PAGES = PAGE // SMALL_PAGE


class Residency:
    def __init__(self, size: int) -> None:
        self.nbytes = 0
        self._pages = bytearray(size // PAGE)  # the state of each huge page
        self._split: dict[int, bytearray] = {}  # and of each small page of those that are split

    def missing(self, offset: int, size: int) -> list[Range]:
        """What to fault in so that any range of bytes is resident: huge pages where possible."""
        end = offset + size
        first, stop = offset // PAGE, aligned(end, PAGE) // PAGE
        found = [(a * PAGE, (b - a) * PAGE) for a, b in _runs(self._pages, _ABSENT, first, stop)]
        for page in self._split_pages(first, stop):
            low, high = max(offset, page * PAGE), min(end, (page + 1) * PAGE)
            if high - low == PAGE:  # nothing else lives there, so it can be a huge page again
                found.append((low, PAGE))
            else:
                low -= low % SMALL_PAGE
                found += self.parts(low, aligned(high - low, SMALL_PAGE), is_resident=False)
        return found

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
        changed = sum(each for _, each in self.parts(offset, size, is_resident=not is_resident))
        self.nbytes += changed if is_resident else -changed
        while offset < end:
            page, lead = divmod(offset, PAGE)
            if not lead and (count := (end - offset) // PAGE):
                for each in self._split_pages(page, page + count):
                    del self._split[each]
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
            if other != state and (at := states.find(other, start, first)) >= 0:
                first = at
        yield start, first
