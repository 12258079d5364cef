"""Puts real memory behind the arena.

Pages are faulted in before a writer is given its extent, on several threads and as huge pages,
which is much faster than having the writer fault them in one by one. Pages that no extent uses stay
resident for the next put, up to twice the bytes in use. The rest go back to the system after a few
idle seconds. A put that the host has no memory for is refused with `StoreFullError`, so that the
kernel need not kill a process.
"""

import asyncio
import os
from collections import deque
from collections.abc import Callable
from functools import cached_property

from meshstore_core import host
from meshstore_core.copying.plan import Buffers, Span, contiguous
from meshstore_core.errors import InvalidValueError, StoreFullError
from meshstore_core.memory import PAGE, Range, SharedFile
from meshstore_core.messages.to_volume import Extents
from meshstore_core.workers import run_in_threads

from .arena import SLACK, Arena

IDLE_SECONDS = 2
FAULT_BYTES = 8 * PAGE
MAX_FAULT_THREADS = 8
HEADROOM = 128 << 20  # the store leaves this much of the host's memory free
GIVE_BACK_BYTES = 32 * PAGE  # at a time, so that requests are served in between


class Pool:
    """An arena and its shared memory.

    `reserve` bytes are faulted in at the start and stay resident. When an allocation does not fit,
    `make_room(nbytes)` is called to drop cached data, and returns whether it dropped any.
    """

    def __init__(self, capacity: int, reserve: int, make_room: Callable[[int], bool]) -> None:
        self._make_room = make_room
        self.arena = Arena(capacity)
        self.file = SharedFile(self.arena.size)
        self._reserve = reserve
        # The most bytes that were in use in each of the last few seconds.
        self._peaks = deque([0], maxlen=IDLE_SECONDS + 1)
        self._faulting = 0

    async def start(self) -> None:
        if self._reserve > self.arena.capacity:
            raise InvalidValueError(
                f"reserve={self._reserve:,} is more than a volume's capacity of "
                f"{self.arena.capacity:,} bytes; lower it, or raise capacity="
            )
        await self.fault_in(self._afford(self.arena.warm([(0, self._reserve)])))
        self._trimmer = asyncio.create_task(self._trim_forever())

    def allocate(self, sizes: list[int]) -> tuple[list[int], list[Range]]:
        """Make extents. Return their ids, and the pages to `fault_in` before they are written."""
        while True:
            try:
                return self._allocate(sizes)
            except StoreFullError:
                # No cached copy is given up for a put that could never fit.
                if sum(sizes) > self.arena.capacity or not self._make_room(sum(sizes)):
                    raise

    def _allocate(self, sizes: list[int]) -> tuple[list[int], list[Range]]:
        if min(sizes, default=0) <= 0:
            raise InvalidValueError("cannot allocate an empty extent")
        arena = self.arena
        ids = arena.allocate(sizes)
        claimed = arena.warm(arena.ranges(ids))
        try:
            cold = self._afford(claimed, sum(sizes))
        except StoreFullError:
            arena.discard(ids)
            for span in claimed:
                arena.residency.mark(*span, is_resident=False)
            self.file.give_back(claimed)
            raise
        self._peaks[-1] = max(self._peaks[-1], arena.used)
        return ids, cold

    async def fault_in(self, cold: list[Range]) -> None:
        """Back the pages that `allocate` returned with memory, off the event loop."""
        self._faulting += 1
        try:
            parts = [
                [(start, min(FAULT_BYTES, offset + size - start))]
                for offset, size in cold
                for start in range(offset, offset + size, FAULT_BYTES)
            ]
            threads = min(len(parts), len(os.sched_getaffinity(0)), MAX_FAULT_THREADS)
            await run_in_threads(self.file.fault_in, parts, max(threads, 1))
        except OSError as error:
            raise StoreFullError(
                f"no room, as its host is out of memory ({error}). Free memory on that host, or "
                "spread the data over more hosts."
            ) from None
        finally:
            self._faulting -= 1
            # To make room, another put may have given up the unused parts of these pages while they
            # were being faulted in.
            self._give_back(self._parts(cold, is_resident=False))

    def close(self) -> None:
        """Return all memory that no view still holds."""
        self._trimmer.cancel()
        self.arena.free(list(self.arena.extents))
        self._give_back(self.arena.cool(0))

    def _afford(self, cold: list[Range], nbytes: int = 0) -> list[Range]:
        """Return unused memory until both the capacity and the host have room for `cold`, or raise.

        `cold` lists the pages that new extents of `nbytes` need, and they already count as
        resident. The result is what to fault in. That is less than `cold` if the unused ends of
        those same pages had to be given up.
        """
        if not cold:
            return cold
        arena, limit = self.arena, self.arena.capacity + SLACK
        was_taken = self._shrink(limit)
        if arena.resident > limit:
            raise arena.scattered(nbytes) if was_taken else arena.stuck(nbytes)
        wanted = sum(size for _, size in cold)
        lacking = wanted - self._available(wanted)
        if 0 < lacking <= arena.resident - max(arena.used, wanted):
            self._shrink(arena.resident - lacking)
        cold = self._parts(cold, is_resident=True)
        wanted = sum(size for _, size in cold)
        if lacking > 0 and wanted > (available := self._available(wanted)):
            can_delete = arena.used - nbytes >= wanted - available
            raise StoreFullError(
                f"no room for {wanted:,} more bytes: its host has {max(available, 0):,} to spare. "
                "Free memory on that host, or spread the data over more hosts."
                + (" Deleting keys that you no longer need also makes room." if can_delete else "")
            )
        return cold

    def _shrink(self, target: int) -> bool:
        """Return unused pages until `target` bytes are resident. False if the system refuses."""
        if not self._give_back(self.arena.cool(target)):
            return False
        # Return more than is needed, so that the next small puts need not search the holes again.
        is_over = self.arena.resident > target
        return self._give_back(self.arena.sweep(target - SLACK // 2) if is_over else [])

    def _give_back(self, idle: list[Range]) -> bool:
        """Return pages to the system. False if it refuses some, which count as resident again."""
        kept = self.file.give_back(idle)
        for span in kept:
            self.arena.residency.mark(*span, is_resident=True)
        return not kept

    def _available(self, wanted: int) -> int:
        """Return how many more bytes the host can spare."""
        # The host's figure does not yet show pages that earlier puts are still faulting in.
        promised = self.arena.resident - wanted - os.fstat(self.file.fd).st_blocks * 512
        return host.available_memory() - HEADROOM - max(promised, 0)

    def _parts(self, ranges: list[Range], *, is_resident: bool) -> list[Range]:
        parts = self.arena.residency.parts
        return [part for span in ranges for part in parts(*span, is_resident=is_resident)]

    async def _trim_forever(self) -> None:
        while True:
            await asyncio.sleep(1)
            while not self._faulting and (idle := self._idle_pages()) and self._give_back(idle):
                await asyncio.sleep(0)
            self._peaks.append(self.arena.used)

    def _idle_pages(self) -> list[Range]:
        # Keep twice the stored bytes resident, because the next version will need as much again.
        target = max(self._reserve, 2 * self.arena.used, *self._peaks)
        return self.arena.cool(max(target + PAGE - 1, self.arena.resident - GIVE_BACK_BYTES))


class HeldExtents:
    """Extents that cannot be reused until `release`, or until the end of a `with` block.

    The constructor takes over holds that the caller already has, as after `allocate`. `take` adds
    new ones.
    """

    def __init__(self, pool: Pool, ids: list[int]) -> None:
        self.ids = ids
        self._pool = pool

    @classmethod
    def take(cls, pool: Pool, ids: list[int]) -> "HeldExtents":
        pool.arena.hold(ids)
        return cls(pool, ids)

    def describe(self) -> Extents:
        extents = list(map(self._pool.arena.extents.__getitem__, self.ids))
        return Extents(
            self.ids, [extent.offset for extent in extents], [extent.size for extent in extents]
        )

    @cached_property
    def buffers(self) -> Buffers:
        """The extents as the buffers of a copy plan, numbered in the order of `ids`."""
        described = self.describe()
        return Buffers.within(
            self._pool.file.bytes, zip(described.offsets, described.sizes, strict=True)
        )

    def first_bytes(self, nbytes: int) -> Span:
        """Return the first `nbytes` of the first extent, as one end of a copy."""
        return Span(contiguous(nbytes), self.buffers)

    def release(self) -> None:
        self._pool.arena.release(self.ids)

    def __enter__(self) -> "HeldExtents":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
