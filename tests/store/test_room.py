"""Free room can be used, by puts and by repair, and a refusal says what would help."""

import asyncio
import os
import random
from mmap import MADV_REMOVE
from types import SimpleNamespace

import pytest
import torch

import meshstore as ts
from meshstore_actors.catalog.extents import ExtentTable
from meshstore_actors.controller import repair
from meshstore_actors.volume.arena import SLACK, Arena
from meshstore_actors.volume.pool import HEADROOM, Pool
from meshstore_core import host, memory
from meshstore_core.memory import PAGE, SMALL_PAGE
from meshstore_core.messages.records import Endpoint, ExtentRef, StoredBytes, VolumeInfo
from support.ranks import eventually
from support.victims import uses

KIB, MIB = 1 << 10, 1 << 20


def backed(fd):
    """The memory that the kernel has behind a volume."""
    return os.stat(fd).st_blocks * 512


async def test_room_between_scattered_values_takes_a_large_one(new_store):
    store = await new_store(1, capacity=512 * MIB)
    values = {str(n): torch.tensor(n, dtype=torch.int32).expand(64 * KIB) for n in range(2048)}
    await ts.put_batch(values, store)
    deleted = random.Random(0).sample(sorted(values), 1536)
    await ts.delete_batch(deleted, store_name=store)
    await uses(store, 128 * MIB)
    kept = sorted(values.keys() - deleted)
    large = torch.arange(75 * MIB, dtype=torch.int32)
    async with ts.view(kept[0], store_name=store) as viewed:
        await ts.put("large", large, store)
        assert torch.equal(viewed, values[kept[0]])
    assert (await ts.usage(store_name=store)).reserved_bytes <= 512 * MIB + SLACK
    assert torch.equal(await ts.get("large", store_name=store), large)
    found = await ts.get_batch(kept, store)
    assert all(torch.equal(found[name], values[name]) for name in kept)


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


async def test_what_could_never_fit_is_not_blamed_on_other_keys(new_store, any_store, tmp_path):
    store, state = await new_store(1, capacity=64 * MIB), {"w": torch.ones(20 * MIB)}
    await ts.put_state_dict(state, "state", any_store)
    await ts.save("state", tmp_path / "saved", store_name=any_store)
    for call in (
        lambda: ts.put_state_dict(state, "state", store),
        lambda: ts.load(tmp_path / "saved", "state", store_name=store),
    ):
        with pytest.raises(ts.StoreFullError, match=r"whole capacity.*Raise capacity=") as raised:
            await call()
        assert "keep" not in str(raised.value)
        assert "delete" not in str(raised.value).lower()


class Target:
    """The link to a volume, which takes copies into a real arena."""

    def __init__(self, capacity, faults):
        self.arena, self.faults = Arena(capacity), faults

    async def call(self, request, patience):
        if self.faults:
            self.faults -= 1
            raise ts.UnavailableError("it cannot reach the source")
        return self.arena.allocate(request.sizes)

    def tell(self, request):
        pass


@pytest.mark.parametrize(
    ("room", "faults", "expected"),
    [
        ([0, 8, 0], [0, 0, 0], [0, 8, 0]),
        ([0, 0, 8], [0, 0, 0], [0, 0, 8]),
        ([3, 3, 2], [0, 0, 0], [3, 3, 2]),  # none has room for all
        ([8, 8, 0], [-1, 0, 0], [0, 8, 0]),  # a fault that never passes
        ([8, 8, 8], [1, 0, 0], [8, 0, 0]),  # one that does
    ],
)
async def test_repair_goes_on_to_a_volume_with_room(monkeypatch, room, faults, expected):
    monkeypatch.setattr(repair, "RETRY_SECONDS", 0.001)
    placement = ExtentTable()
    for n in range(4):
        placement.join(VolumeInfo(n, n, "", "", 0, Endpoint(f"host-{n}", ""), 0))
    parts = [StoredBytes(MIB, (ExtentRef(0, extent),)) for extent in range(1, 9)]
    for part in parts:
        placement.claim(part)
    links = {n + 1: Target(room[n] * MIB, faults[n]) for n in range(3)}
    volumes = list(placement.volumes.values())
    fleet = SimpleNamespace(changed=asyncio.Event(), down=set(), links=links, up=lambda: volumes)

    def apply(event):
        for pair in event.pairs:
            placement.add_copy(*pair)

    fleet.changed.set()
    repairing = asyncio.create_task(repair.repair_forever(fleet, placement, 2, apply))
    try:
        await eventually(lambda: all(len(part.locations) == 2 for part in parts))
    finally:
        repairing.cancel()
    assert [link.arena.used // MIB for link in links.values()] == expected
