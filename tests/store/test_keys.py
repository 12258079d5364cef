"""Listing, deleting and describing keys."""

import os

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard

import meshstore as ts
from support.oracle import as_rank, numbered, place

NAMES = ["", ".x", "v0", "v0.x", "v0/y", "v0.x.z", "v01", "v1.x", "a b\n\0", "é/*"]


@pytest.fixture
async def filled(any_store):
    await ts.put_batch({name: name for name in NAMES}, any_store)
    return any_store


async def test_any_string_is_a_key(filled):
    assert await ts.keys(store_name=filled) == sorted(NAMES)
    assert await ts.get_batch(NAMES, filled) == {name: name for name in NAMES}
    assert all([await ts.exists(name, filled) for name in NAMES])


@pytest.mark.parametrize(
    ("prefix", "pattern", "expected"),
    [
        ("", None, ["", ".x"]),
        ("v0", None, ["v0", "v0.x", "v0.x.z", "v0/y"]),
        ("v0.", None, ["v0.x", "v0.x.z"]),
        ("v0.x", None, ["v0.x", "v0.x.z"]),
        ("v", None, []),
        (None, "v?.x", ["v0.x", "v1.x"]),
        (None, "V*", []),
        ("v0", "*z", ["v0.x.z"]),
    ],
)
async def test_a_prefix_is_whole_parts_and_a_pattern_is_a_glob(filled, prefix, pattern, expected):
    assert await ts.keys(prefix, pattern=pattern, store_name=filled) == expected


async def test_delete_takes_one_key_and_raises_on_a_missing_one(filled):
    await ts.delete("v0", store_name=filled)
    assert await ts.keys("v0", store_name=filled) == ["v0.x", "v0.x.z", "v0/y"]
    assert not await ts.exists("v0", filled)
    for call in (ts.delete, ts.get, ts.stat):
        with pytest.raises(KeyError, match="'v0' is not in the store"):
            await call("v0", store_name=filled)


async def test_delete_batch_ignores_missing_and_repeated_keys(filled):
    await ts.delete_batch(iter(["absent", *NAMES[1:], NAMES[1]]), store_name=filled)
    assert await ts.keys(store_name=filled) == [""]


async def test_empty_batches_do_nothing(any_store):
    assert await ts.put_batch({}, any_store) == await ts.get_batch([], any_store) == {}
    await ts.delete_batch([], store_name=any_store)


async def test_get_batch_fills_some_and_makes_the_others(store):
    await ts.put_batch({"a": torch.ones(2), "b": torch.ones(3), "c": None}, store)
    into = torch.zeros(2)
    got = await ts.get_batch({"c": None, "a": into, "b": None}, store)
    assert list(got) == ["c", "a", "b"] and got["a"] is into
    assert (into.tolist(), got["b"].tolist(), got["c"]) == ([1] * 2, [1] * 3, None)


async def test_stat_of_whole_values(any_store, key):
    for _ in range(3):
        await ts.put(key, torch.ones(3, 5, dtype=torch.bfloat16), any_store, keep=2)
    stat = await ts.stat(key, store_name=any_store)
    assert (stat.kind, stat.version, stat.versions, stat.nbytes) == ("tensor", 3, [2, 3], 30)
    assert (stat.shape, stat.dtype, stat.layouts) == ((3, 5), torch.bfloat16, ["whole"])

    await ts.put(key, "text", any_store)
    stat = await ts.stat(key, store_name=any_store)
    assert (stat.kind, stat.shape, stat.dtype, stat.layouts) == ("object", None, None, [])


async def test_stat_follows_a_sharded_version_from_pending_to_complete(any_store, key):
    async def put(rank):
        with as_rank(rank, 4):
            await ts.put(key, place(numbered((4, 6)), (2, 2), [Replicate(), Shard(1)]), any_store)
        return await ts.stat(key, store_name=any_store)

    stat = await put(2)
    [pending] = stat.pending
    assert (stat.version, stat.versions, stat.kind) == (None, [], None)
    assert (pending.version, pending.writers, pending.missing) == (1, (2,), (1, 3))
    stat = await put(1)
    assert (stat.version, stat.pending, stat.writers, stat.nbytes) == (1, [], [1, 2], 96)
    assert (stat.shape, stat.layouts) == ((4, 6), ["2x2:R,S1"])


async def test_usage_counts_each_volumes_bytes(store, key, monkeypatch):
    for variable in ("RANK", "LOCAL_RANK"):
        monkeypatch.delenv(variable, raising=False)
    before, megabyte = await ts.usage(store_name=store), 1 << 20
    for rank in range(2):
        with as_rank(rank, 2):
            await ts.put(key, place(torch.ones(3, megabyte // 4), (2,), [Shard(0)]), store)
    usage = await ts.usage(store_name=store)
    pairs = zip(before.volumes, usage.volumes, strict=True)
    assert [round((b.used_bytes - a.used_bytes) / megabyte) for a, b in pairs] == [2, 1]
    assert [volume.rank for volume in usage.volumes] == [0, 1]
    assert len({os.getpid(), *(volume.pid for volume in usage.volumes)}) == 3
    assert usage.reserved_bytes >= usage.used_bytes >= 3 * megabyte


async def test_stat_lists_every_entry_although_their_names_collide(any_store, key):
    state = {"a.b": torch.ones(1), "a": {"b": torch.ones(2)}, 1: torch.ones(3), "1": "text"}
    await ts.put_state_dict(state, key, any_store)
    entries = (await ts.stat(key, store_name=any_store)).entries
    shapes = {name: entry and entry.shape for name, entry in entries.items()}
    assert shapes == {"a.b": (1,), "a.b~": (2,), "1": (3,), "1~": None}


async def test_stat_says_which_volume_holds_each_ranks_shard(new_store, monkeypatch):
    for variable in ("RANK", "LOCAL_RANK"):
        monkeypatch.delenv(variable, raising=False)
    store = await new_store(2, replicas=2)
    for rank in range(3):
        with as_rank(rank, 3):
            await ts.put("w", place(numbered((5, 16)), (3,), [Shard(0)]), store)
    assert (await ts.stat("w", store_name=store)).shards == [
        ts.ShardStat(rank=0, volume=0, nbytes=128, replicas=(1,)),
        ts.ShardStat(rank=1, volume=1, nbytes=128, replicas=(0,)),
        ts.ShardStat(rank=2, volume=0, nbytes=64, replicas=(1,)),
    ]


async def test_stat_describes_the_version_that_is_asked_for(any_store, key):
    for size in (1, 2, 3):
        await ts.put(key, torch.ones(size), any_store, keep=2)
    stat = await ts.stat(key, version=2, store_name=any_store)
    assert (stat.version, stat.versions, stat.shape) == (2, [2, 3], (2,))
    assert [shard.nbytes for shard in stat.shards] == [8]
    assert (await ts.stat(key, version=3, store_name=any_store)).shape == (3,)
    with pytest.raises(KeyError, match=r"has no version 1; it has \[2, 3\]"):
        await ts.stat(key, version=1, store_name=any_store)
    with pytest.raises(TypeError, match="version must be an int"):
        await ts.stat(key, version="2", store_name=any_store)
