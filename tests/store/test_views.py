"""`ts.view` shares the store's memory where it can, and always behaves like a copy."""

import gc
import io
import os
import threading
import warnings

import pytest
import torch
from torch.distributed.tensor import Shard
from torch.testing import assert_close

import meshstore as ts
from meshstore._tensors.client import bridge
from support.oracle import as_rank, numbered, place
from support.stores import used_bytes
from support.waiting import eventually

SIZE = 1 << 20


def is_shared(tensor):
    with open("/proc/self/maps") as maps:
        ranges = [line.split()[0].split("-") for line in maps if "memfd:meshstore" in line]
    return any(int(start, 16) <= tensor.data_ptr() < int(stop, 16) for start, stop in ranges)


async def churn(store, key):
    """Reuse whatever memory is free."""
    for _ in range(4):
        await ts.put(key, torch.full((SIZE,), -1.0), store)


async def test_a_view_is_no_copy_where_memory_is_shared(store, key):
    weight = numbered((3, 5)).t()
    tensors = {"w": weight, "half": numbered((3,), torch.bfloat16), "flag": torch.tensor(True)}
    tensors |= {"complex": numbered((2,), torch.complex128), "tied": weight}
    state = tensors | {"empty": torch.zeros(0, 2), "more": {"lr": 0.1}}
    await ts.put_state_dict(state, key, store)
    async with ts.view(key, store_name=store) as viewed:
        assert_close(viewed, state, rtol=0, atol=0)
        assert {is_shared(viewed[name]) for name in tensors} == {"SharedMemory" in store}
        assert viewed["w"] is viewed["tied"]
        torch.save(viewed, saved := io.BytesIO())
    assert_close(torch.load(io.BytesIO(saved.getvalue())), state)


async def test_entries_versions_and_objects_are_viewed(any_store, key):
    for step in (1, 2):
        await ts.put_state_dict({"a": {"w": torch.tensor([step])}}, key, any_store, keep=2)
    async with ts.view(key, entry="a.w", version=1, store_name=any_store) as viewed:
        assert viewed.item() == 1 and is_shared(viewed)
    async with ts.view(f"{key}/a", store_name=any_store) as viewed:
        assert viewed["w"].item() == 2 and is_shared(viewed["w"])
    await ts.put(key, "text", any_store)
    async with ts.view(key, store_name=any_store) as viewed:
        assert viewed == "text"
    with pytest.raises(KeyError, match="absent"):
        async with ts.view("absent", store_name=any_store):
            pytest.fail("viewed nothing")


async def test_a_tensor_in_several_shards_is_copied(any_store, key):
    full = numbered((4, 6))
    for rank in range(2):
        with as_rank(rank, 2):
            state = {"sharded": place(full, (2,), [Shard(1)]), "whole": full}
            state["one row"] = place(full[:1], (2,), [Shard(0)])
            await ts.put_state_dict(state, key, any_store)
    async with ts.view(key, store_name=any_store) as viewed:
        assert_close(viewed, {"sharded": full, "whole": full, "one row": full[:1]})
        assert [is_shared(each) for each in viewed.values()] == [False, True, True]


async def test_writes_stay_in_their_view(store, key):
    full = numbered((SIZE,))
    await ts.put(key, full, store)
    async with ts.view(key, store_name=store) as one, ts.view(key, store_name=store) as other:
        one.neg_()
        assert torch.equal(one, -full) and torch.equal(other, full)
        assert torch.equal(await ts.get(key, store_name=store), full)


async def test_a_kept_tensor_outlives_its_version_key_and_store(new_store, key):
    store, full = await new_store(), numbered((SIZE,))
    await ts.put(key, full, store)
    async with ts.view(key, store_name=store) as viewed:
        kept = viewed[1:]
    del viewed
    await churn(store, key)
    assert is_shared(kept) and torch.equal(kept, full[1:])
    await ts.delete(key, store_name=store)
    await churn(store, key)
    assert torch.equal(kept, full[1:])
    await ts.shutdown(store)
    assert torch.equal(kept, full[1:])


async def test_memory_returns_with_the_last_tensor(any_store, key):
    async def is_empty():
        return await used_bytes(any_store) == 0

    gc.collect()
    await eventually(is_empty)
    await ts.put_state_dict({"a": torch.ones(SIZE), "b": torch.ones(2)}, key, any_store)
    gc.disable()  # it must not take a collection
    try:
        async with ts.view(key, store_name=any_store) as viewed:
            kept = viewed["a"].numpy()
        del viewed
        await ts.delete(key, store_name=any_store)
        assert await used_bytes(any_store) >= kept.nbytes
        del kept
        await eventually(is_empty, 5)
    finally:
        gc.enable()


async def test_a_forked_child_cannot_release_its_parents_view(any_store, key):
    full = numbered((SIZE,))
    await ts.put(key, full, any_store)
    async with ts.view(key, store_name=any_store) as viewed:
        pass
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if not child:
        try:
            del viewed
            bridge.post(os._exit, 0)  # runs after whatever dropping the view has posted
            threading.Event().wait(10)  # that exit ends this wait
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    await churn(any_store, key)
    assert torch.equal(viewed, full)
