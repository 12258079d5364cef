"""Extents that something is using, as the buffers of a copy plan."""

from functools import cached_property

from meshstore_core.copying.plan import Buffers, Span, contiguous
from meshstore_core.messages.to_volume import Extents

from .pool import Pool


class Held:
    """Extents on which the caller has one hold each. `with` ends those holds."""

    def __init__(self, pool: Pool, ids: list[int]) -> None:
        self.ids = ids
        self._pool = pool

    @classmethod
    def take(cls, pool: Pool, ids: list[int]) -> "Held":
        pool.arena.hold(ids)
        return cls(pool, ids)

    def describe(self) -> Extents:
        extents = list(map(self._pool.arena.extents.__getitem__, self.ids))
        return Extents(self.ids, [each.offset for each in extents], [each.size for each in extents])

    @cached_property
    def buffers(self) -> Buffers:
        found = self.describe()
        return Buffers.within(self._pool.file.bytes, zip(found.offsets, found.sizes, strict=True))

    def first_bytes(self, nbytes: int) -> Span:
        """Of the first extent."""
        return Span(contiguous(nbytes), self.buffers)

    def release(self) -> None:
        self._pool.arena.release(self.ids)

    def __enter__(self) -> "Held":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
