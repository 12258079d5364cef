"""What a volume does for the host caches that copy its extents."""

from meshstore_core.errors import InvalidValueError, StoreError
from meshstore_core.messages.records import VolumeInfo
from meshstore_core.messages.spans import Block, Span
from meshstore_core.messages.to_volume import Changes, Located
from meshstore_core.net.frames import MAX_PAYLOAD
from meshstore_core.workers import in_thread

from .deltas import find_changes
from .pool import Pool
from .rows import packed

MIN_SHARED_BYTES = 64 << 10  # a smaller block is not worth the extra hop


class Origin:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._bases: dict[int, int] = {}  # for an extent put with `delta`, the one before it
        self._copiers: dict[int, dict[Block, list[VolumeInfo]]] = {}  # in the order they came

    def keep_base(self, extent: int, base: int) -> None:
        if base in self._pool.arena.extents:
            self._pool.arena.hold([base])
            self._bases[extent] = base

    def forget(self, extents: list[int]) -> None:
        if self._bases or self._copiers:
            for extent in extents:
                self._copiers.pop(extent, None)
                if extent in self._bases:
                    self._pool.arena.release([self._bases.pop(extent)])

    def drop_bases(self) -> bool:
        """To make room. Readers then fetch whole tensors."""
        bases, self._bases = self._bases, {}
        self._pool.arena.release(bases.values())
        return bool(bases)

    def locate(self, extent: int, blocks: list[Block], asker: VolumeInfo) -> Located:
        """The n-th host to want a block takes it from host n // 2, and only the first from here."""
        suppliers: list[VolumeInfo | None] = []
        copiers = (
            {} if self._pool.arena.find(extent).freed else self._copiers.setdefault(extent, {})
        )
        # A host that has lost a block may be the supplier of its own suppliers, who wait for it.
        is_repeat = any(asker in copiers.get(block, ()) for block in blocks)
        for block in blocks:
            earlier = copiers.setdefault(block, []) if block.nbytes >= MIN_SHARED_BYTES else []
            if asker not in earlier:
                earlier.append(asker)
            parent = (earlier.index(asker) + 1) // 2
            suppliers.append(earlier[parent - 1] if parent and not is_repeat else None)
        return Located(self._bases.get(extent), suppliers)

    async def changes(self, spans: list[Span]) -> Changes | None:
        """None where there is no base to compare with, or too much has changed."""
        if sum(span.nbytes for span in spans) > MAX_PAYLOAD:
            raise InvalidValueError(f"one comparison takes at most {MAX_PAYLOAD} bytes")
        before = [span._replace(extent=self._bases.get(span.extent, 0)) for span in spans]
        try:
            windows = [[self._pool.window(span) for span in each] for each in (before, spans)]
        except StoreError:
            return None
        extents = list({span.extent for span in before + spans})
        self._pool.arena.hold(extents)
        try:
            return await in_thread(_compare, spans, *windows)
        finally:
            self._pool.arena.release(extents)


def _compare(spans: list[Span], old: list[memoryview], new: list[memoryview]) -> Changes | None:
    def joined(windows: list[memoryview]) -> memoryview:
        parts = list(map(packed, spans, windows))
        return parts[0] if len(parts) == 1 else memoryview(b"".join(parts))

    return find_changes(joined(old), joined(new))
