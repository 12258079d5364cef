"""A volume's memory stays within its capacity and its host's, and a refusal says what helps."""

import asyncio
import os
import random
from mmap import MADV_REMOVE

import pytest

import meshstore as ts
from meshstore_actors.volume.arena import SLACK
from meshstore_actors.volume.pool import HEADROOM, Pool
from meshstore_core import host, memory
from meshstore_core.memory import PAGE, SMALL_PAGE

KIB, MIB = 1 << 10, 1 << 20


def backed(fd):
    """The memory that the kernel has behind a volume."""
    return os.stat(fd).st_blocks * 512


class Contents:
    """A pool whose extents are each filled with one byte."""

    def __init__(self, capacity):
        self.pool = Pool(capacity, 0, lambda _: False)
        self.offsets = {}

    async def put(self, sizes):
        ids, cold = self.pool.allocate(sizes)
        self.offsets.update({each: self.pool.arena.find(each).offset for each in ids})
        await self.pool.fault_in(cold)
        for each in ids:
            self.window(each)[:] = self.expected(each)
        return ids

    def delete(self, rng, share):
        ids = rng.sample(sorted(self.offsets), int(len(self.offsets) * share))
        self.pool.arena.discard(ids)
        for each in ids:
            del self.offsets[each]

    def window(self, each):
        return self.pool.file.bytes[self.offsets[each] :][: self.pool.arena.find(each).size]

    def expected(self, each):
        return bytes([each % 255 + 1]) * self.pool.arena.find(each).size

    def check(self):
        arena = self.pool.arena
        assert backed(self.pool.file.fd) == arena.resident <= arena.capacity + SLACK
        for each, offset in self.offsets.items():
            assert arena.find(each).offset == offset
            assert self.window(each).tobytes() == self.expected(each)


@pytest.fixture
def contents():
    made = Contents(96 * MIB)
    yield made
    made.pool.file.give_back([(0, made.pool.arena.size)])
    os.close(made.pool.file.fd)


async def test_memory_stays_within_the_capacity_and_values_stay_whole(contents):
    rng, arena, was_split = random.Random(1), contents.pool.arena, False
    for most in [300 * KIB, 5 * MIB, 100 * KIB, 24 * MIB, 1 * MIB, 9 * MIB]:
        room, batches = arena.capacity - arena.used, [[], [], []]
        while (size := rng.randrange(most // 2, most, 64)) <= room:
            rng.choice(batches).append(size)
            room -= size
        await asyncio.gather(*(contents.put(sizes) for sizes in batches if sizes))
        contents.check()
        was_split |= arena.resident % PAGE != 0
        contents.delete(rng, 0.75)
    assert was_split
    contents.delete(rng, 1)
    contents.pool.file.give_back(arena.cool(0))
    assert backed(contents.pool.file.fd) == arena.resident == 0


async def test_gaps_smaller_than_a_page_are_named_in_the_refusal(contents):
    ids = await contents.put([SMALL_PAGE // 2] * (160 * MIB // SMALL_PAGE))
    contents.pool.arena.discard(ids[::2])
    for each in ids[::2]:
        del contents.offsets[each]
    with pytest.raises(ts.StoreFullError, match="small gaps"):
        await contents.put([56 * MIB])
    contents.check()


async def test_memory_that_the_system_does_not_take_back_still_counts(contents, monkeypatch):
    """As under gVisor, whose madvise refuses MADV_REMOVE."""
    pool, madvise = contents.pool, memory._libc.madvise
    with monkeypatch.context() as gvisor:
        gvisor.setattr(
            memory._libc, "madvise", lambda *call: -1 if call[2] == MADV_REMOVE else madvise(*call)
        )
        first, _ = await contents.put([60 * MIB, 30 * MIB])
        pool.arena.discard([first])
        del contents.offsets[first]
        with pytest.raises(ts.StoreFullError, match="gVisor"):
            await contents.put([64 * MIB])
        contents.check()
        await contents.put([60 * MIB])
        contents.delete(random.Random(0), 1)
        await pool.start()
        pool.close()
        assert backed(pool.file.fd) == pool.arena.resident == 90 * MIB


async def test_unused_memory_is_returned_before_the_host_is_called_full(contents, monkeypatch):
    fd = contents.pool.file.fd
    monkeypatch.setattr(host, "available_memory", lambda: HEADROOM + 40 * MIB - backed(fd))
    with pytest.raises(ts.StoreFullError, match="its host has") as raised:
        await contents.put([48 * MIB])
    assert "keys" not in str(raised.value)
    await contents.put([256 * KIB] * 128)
    contents.delete(random.Random(2), 0.75)
    await contents.put([24 * MIB])
    contents.check()
    assert backed(fd) <= 40 * MIB


async def test_puts_at_one_moment_cannot_share_the_hosts_last_memory(monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: HEADROOM + 24 * MIB)
    pool = Pool(64 * MIB, 0, lambda _: False)
    _, cold = pool.allocate([16 * MIB])
    with pytest.raises(ts.StoreFullError, match="its host has"):
        pool.allocate([16 * MIB])
    assert pool.arena.used == 16 * MIB
    await pool.fault_in(cold)  # from here on, the host's own figure includes them
    pool.allocate([16 * MIB])
    assert pool.arena.used == 32 * MIB
