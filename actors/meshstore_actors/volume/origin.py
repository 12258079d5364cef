"""What a volume does for the host caches that copy its extents."""

from meshstore_core.copying.plan import Rows, Span
from meshstore_core.messages.records import VolumeInfo
from meshstore_core.messages.to_volume import Changes, Locate, Located
from meshstore_core.net.batches import packed
from meshstore_core.workers import in_thread

from .deltas import find_changes
from .holds import Held
from .pool import Pool

MIN_SHARED_BYTES = 64 << 10  # fewer are not worth the extra hop


class Origin:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._bases: dict[int, int] = {}  # for an extent put with `delta`, the one before it
        # By a batch's first extent, then by the batch: the hosts in the order that they came.
        self._copiers: dict[int, dict[tuple[bytes | int, ...], list[VolumeInfo]]] = {}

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

    def locate(self, request: Locate) -> Located:
        """The n-th host to want a batch takes it from host n // 2, and only the first from here."""
        first, supplier = request.extents[0], None
        if request.nbytes >= MIN_SHARED_BYTES and not self._pool.arena.find(first).freed:
            batches = self._copiers.setdefault(first, {})
            earlier = batches.setdefault((request.digest, *request.extents), [])
            # One that asks again may be the supplier of its own suppliers, who wait for it.
            if request.asker not in earlier:
                earlier.append(request.asker)
                supplier = earlier[len(earlier) // 2 - 1] if len(earlier) > 1 else None
        return Located(self._bases_of(request.extents), supplier)

    async def changes(self, extents: list[int], rows: Rows) -> Changes | None:
        """None where there is no base to compare with, or too much has changed."""
        if (bases := self._bases_of(extents)) is None:
            return None
        with Held.take(self._pool, bases) as old, Held.take(self._pool, extents) as new:
            return await in_thread(_compare, rows.span(old.buffers), rows.span(new.buffers))

    def _bases_of(self, extents: list[int]) -> list[int] | None:
        bases = [self._bases.get(extent, 0) for extent in extents]
        return bases if all(bases) else None


def _compare(old: Span, new: Span) -> Changes | None:
    return find_changes(packed([old]), packed([new]))
