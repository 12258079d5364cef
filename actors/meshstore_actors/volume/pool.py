"""The arena with real memory behind it: faults pages in before a writer needs them, and returns
them when they lie idle."""

import asyncio
import os
from collections import deque
from collections.abc import Callable

from meshstore_core import host
from meshstore_core.errors import InvalidValueError, StoreFullError
from meshstore_core.memory import PAGE, Range, SharedFile
from meshstore_core.workers import run_in_threads

from .arena import SLACK, Arena

IDLE_SECONDS = 2
FAULT_BYTES = 8 * PAGE
MAX_FAULT_THREADS = 8
HEADROOM = 128 << 20  # of the host's memory, which the store never takes
GIVE_BACK_BYTES = 32 * PAGE  # at a time, so that requests are served in between


class Pool:
    def __init__(self, capacity: int, reserve: int, make_room: Callable[[int], bool]) -> None:
        self._make_room = make_room
        self.arena = Arena(capacity)
        self.file = SharedFile(self.arena.size)
        self._reserve = reserve
        self._peaks = deque([0], maxlen=IDLE_SECONDS + 1)  # of used bytes, by second
        self._faulting = 0

    async def start(self) -> None:
        if self._reserve > self.arena.capacity:
            raise InvalidValueError(
                f"reserve={self._reserve:,} is more than a volume's capacity of "
                f"{self.arena.capacity:,} bytes; lower it, or raise capacity="
            )
        await self.fault_in(self._warm([(0, self._reserve)]))
        self._trimmer = asyncio.create_task(self._trim_forever())

    def allocate(self, sizes: list[int]) -> tuple[list[int], list[Range]]:
        """New extents, and the pages to `fault_in` before they are written."""
        while True:
            try:
                return self._allocate(sizes)
            except StoreFullError:
                if not self._make_room(sum(sizes)):
                    raise

    def _allocate(self, sizes: list[int]) -> tuple[list[int], list[Range]]:
        if min(sizes, default=0) <= 0:
            raise InvalidValueError("extents must have bytes")
        arena, before = self.arena, self.arena.resident
        ids = arena.allocate(sizes)
        try:
            cold = self._warm(arena.ranges(ids))
        except StoreFullError:
            arena.discard(ids)
            self.file.give_back(arena.cool(before))
            raise
        self._peaks[-1] = max(self._peaks[-1], arena.used)
        return ids, cold

    async def fault_in(self, cold: list[Range]) -> None:
        self._faulting += 1
        try:
            parts = [
                [(at, min(FAULT_BYTES, offset + size - at))]
                for offset, size in cold
                for at in range(offset, offset + size, FAULT_BYTES)
            ]
            threads = min(len(parts), len(os.sched_getaffinity(0)), MAX_FAULT_THREADS)
            await run_in_threads(self.file.fault_in, parts, max(threads, 1))
        except OSError as error:
            raise StoreFullError(f"its host is out of memory ({error}); delete keys") from None
        finally:
            self._faulting -= 1

    def close(self) -> None:
        """Return all memory that no view still holds."""
        self._trimmer.cancel()
        self.arena.free(list(self.arena.extents))
        self.file.give_back(self.arena.cool(0))

    def _warm(self, ranges: list[Range]) -> list[Range]:
        arena = self.arena
        cold = arena.warm(ranges)
        if not cold:
            return cold
        wanted = sum(size for _, size in cold)
        self.file.give_back(arena.cool(arena.capacity + SLACK))
        if arena.resident > arena.capacity + SLACK:
            raise arena.full(wanted)
        # The host's figure does not yet show pages that earlier puts are still faulting in.
        promised = arena.resident - wanted - os.fstat(self.file.fd).st_blocks * 512
        available = host.available_memory() - HEADROOM - max(promised, 0)
        if wanted > available:
            raise StoreFullError(
                f"no room for {wanted:,} more bytes: its host has {max(available, 0):,} to spare. "
                "Delete keys, lower keep=, or free memory on that host."
            )
        return cold

    async def _trim_forever(self) -> None:
        while True:
            await asyncio.sleep(1)
            while not self._faulting and (idle := self._idle_pages()):
                self.file.give_back(idle)
                await asyncio.sleep(0)
            self._peaks.append(self.arena.used)

    def _idle_pages(self) -> list[Range]:
        # Twice what is stored stays warm: the next version of it will need as much again.
        target = max(self._reserve, 2 * self.arena.used, *self._peaks)
        return self.arena.cool(max(target + PAGE - 1, self.arena.resident - GIVE_BACK_BYTES))
