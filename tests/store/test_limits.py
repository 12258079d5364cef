"""Each bound in `meshstore_core.limits`: a value at it works, and one past it is refused."""

import pytest
import torch
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import meshstore as ts
from meshstore._tensors.values import tree
from support.oracle import as_rank, make_mesh, numbered, place


async def test_a_key_is_measured_in_bytes(any_store):
    longest = "é" * 2048
    await ts.put(longest, 1, any_store)
    with pytest.raises(ts.InvalidValueError, match="4097 bytes; the limit is 4096"):
        await ts.put(longest + "k", 2, any_store)
    assert await ts.keys(store_name=any_store) == [longest]


async def test_nesting(any_store, key):
    value = torch.ones(2)
    for _ in range(64):
        value = {"in": value}
    await ts.put(key, value, any_store)
    with pytest.raises(ts.InvalidValueError, match=f"{key}.*64 deep.*Split it"):
        await ts.put(key, {"in": value}, any_store)
    found = await ts.get(key, store_name=any_store)
    for _ in range(64):
        found = found["in"]
    assert found.tolist() == [1, 1]


async def test_entries(any_store, key, monkeypatch):
    monkeypatch.setattr(tree, "MAX_ENTRIES", 1000)  # the real number takes seconds to reach
    most = [torch.ones(1)] * 999  # the list is an entry too
    await ts.put(key, most, any_store)
    with pytest.raises(ts.InvalidValueError, match=f"{key}.*1,000 entries.*Split it"):
        await ts.put(key, [*most, torch.ones(1)], any_store)
    assert len(await ts.get(key, store_name=any_store)) == 999


async def test_tensor_dims(any_store, key):
    tensor = numbered((2, *[1] * 30, 3))
    await ts.put(key, tensor, any_store)
    with pytest.raises(ts.InvalidValueError, match=f"{key}.*33 dims.*limit is 32"):
        await ts.put(key, tensor[None], any_store)
    assert torch.equal(await ts.get(key, store_name=any_store), tensor)


async def test_runs(any_store, key):
    def interleaved(runs):
        placements, shape = [_StridedShard(0, split_factor=runs)], (2 * runs,)
        return DTensor.from_local(
            torch.zeros(runs), make_mesh((2,)), placements, shape=shape, stride=(1,)
        )

    full = numbered((2 * 65_536,))
    await ts.put(key, full, any_store)
    with as_rank(1, 2):
        into = await ts.get(key, interleaved(65_536), store_name=any_store)
        assert torch.equal(into.to_local(), full[1::2])
        with pytest.raises(ts.InvalidValueError, match=f"{key}.*65536 runs.*plain Shard"):
            await ts.put(key, interleaved(65_537), any_store)


async def test_version_numbers(any_store, key):
    assert await ts.put(key, "last", any_store, version=2**62) == 2**62
    with pytest.raises(ts.InvalidValueError, match=rf"{key}.*2\*\*62"):
        await ts.put(key, "beyond", any_store, version=2**62 + 1)
    assert await ts.get(key, store_name=any_store, version=2**62) == "last"


async def test_pending_versions(any_store, key):
    async def put(rank, versions):
        with as_rank(rank, 2):
            shard = place(numbered((4,)), (2,), [Shard(0)])
            for version in versions:
                await ts.put(key, shard, any_store, version=version)

    await put(0, range(1, 17))
    with pytest.raises(ts.StoreFullError, match=rf"{key}.*16 pending.*ranks \[1\]"):
        await put(0, [17])
    await put(1, [1])
    await put(0, [17])
    found = await ts.stat(key, store_name=any_store)
    assert [each.version for each in found.pending] == list(range(2, 18))
