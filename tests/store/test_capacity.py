"""A store can use all of its capacity, and a put that does not fit says what would help."""

import random
import subprocess
import sys

import pytest
import torch

import meshstore as ts
from meshstore._tensors.put.put import PutOptions, put_values
from meshstore_actors.volume.arena import SLACK
from support.stores import uses

KIB, MIB = 1 << 10, 1 << 20


def filled(mib, byte):
    return torch.full((mib * MIB,), byte, dtype=torch.uint8)


async def test_full_volume_says_the_sizes_and_the_fix_and_keeps_its_values(new_store):
    store = await new_store(1, capacity=16 * MIB)
    await ts.put("kept", filled(10, 1), store)
    for batch in [{"kept": filled(10, 2)}, {"small": filled(1, 2), "new": filled(9, 2)}]:
        with pytest.raises(ts.StoreFullError) as raised:
            await ts.put_batch(batch, store)
        for words in (f"{10 * MIB:,}", f"{16 * MIB:,}", "capacity", "keep"):
            assert words in str(raised.value)
        assert await ts.keys(store_name=store) == ["kept"]
        assert torch.equal(await ts.get("kept", store_name=store), filled(10, 1))
        await uses(store, 10 * MIB)
    await ts.delete("kept", store_name=store)
    await ts.put("new", filled(16, 3), store)
    assert torch.equal(await ts.get("new", store_name=store), filled(16, 3))


async def test_caches_give_way_unless_they_are_pinned_or_being_put(new_store):
    store = await new_store(1, capacity=16 * MIB)
    for name in ("idle", "pinned", "pending"):
        await put_values(store, {name: filled(4, 1)}, PutOptions(1, 1, None, is_cache=True))
    await put_values(store, {"pending": 0}, PutOptions(2, 1, 2, is_cache=True))
    async with ts.pin("pinned", store_name=store):
        await ts.put("new", filled(6, 2), store)
        assert await ts.keys(store_name=store) == ["new", "pending", "pinned"]
        with pytest.raises(ts.StoreFullError):
            await ts.put("more", filled(4, 2), store)
    await ts.put("more", filled(4, 2), store)
    assert await ts.keys(store_name=store) == ["more", "new", "pending"]


ROUND_TRIP = """
import asyncio, shutil, torch, meshstore as ts
async def main():
    assert shutil.disk_usage("/dev/shm").total == 64 << 20
    await ts.initialize()
    value = torch.arange(24 << 20, dtype=torch.int32)
    await ts.put("key", value)
    assert torch.equal(await ts.get("key"), value)
    assert (await ts.usage()).volumes[0].transport == "SharedMemory"
    await ts.shutdown()
asyncio.run(main())
"""


def test_values_larger_than_dev_shm():
    script = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    small_shm = ["unshare", "-m", "sh", "-c", script, "sh"]
    if subprocess.run([*small_shm, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    assert subprocess.run([*small_shm, sys.executable, "-c", ROUND_TRIP]).returncode == 0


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
