"""Actors and real gloo ranks, calling in from processes of their own."""

import asyncio
import ctypes
import os
import threading
from functools import partial

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import meshstore as ts
from support.oracle import numbered
from support.processes import mapped_arenas, memory_kib
from support.ranks import own_rank
from support.strategies import Mirrored
from support.waiting import eventually


def sharded(full, placement):
    return distribute_tensor(full, init_device_mesh("cpu", (3,)), [placement], src_data_rank=None)


async def put_rows(store, key, step):
    return await ts.put(key, sharded(numbered((7, 5)) + step, Shard(0)), store)


async def put_slice(store, key, step, size=4, writers=2):
    rank = own_rank()
    spec = ts.TensorSlice((rank * size,), (rank,), (writers * size,), (size,), (writers,))
    return await ts.put(key, torch.full((size,), float(step)), store, tensor_slice_spec=spec)


async def get_value(store, key):
    return await ts.get(key, store_name=store)


async def test_gloo_ranks_reshard_without_collectives(ranks, store, key):
    async def reshard():
        mesh = init_device_mesh("cpu", (3,))
        term = DTensor.from_local(torch.full((4,), own_rank() + 1.0), mesh, [Partial()])
        rows, columns = sharded(numbered((7, 5)), Shard(0)), sharded(torch.zeros(7, 5), Shard(1))
        total = sharded(torch.zeros(4), Replicate())
        with CommDebugMode() as puts:
            await ts.put_batch({key: rows, key + "sum": term}, store)
        torch.distributed.barrier()
        with CommDebugMode() as gets:
            await ts.get_batch({key: columns, key + "sum": total}, store)
        assert puts.get_total_counts() == gets.get_total_counts() == 0
        assert torch.equal(total.to_local(), term.full_tensor())
        return columns.to_local()

    async with ranks.gloo():
        shards = await ranks.all(reshard)
    assert all(map(torch.equal, shards, numbered((7, 5)).chunk(3, dim=1)))


async def test_a_new_job_never_completes_the_version_of_a_dead_one(ranks, any_store, key):
    async with ranks.gloo():
        await ranks.all(put_rows, any_store, key, 4)
        for rank in (0, 1):
            await ranks.one(rank, put_rows, any_store, key, 5)
    async with ranks.gloo():
        await ranks.one(2, put_rows, any_store, key, 100)
        assert torch.equal(await get_value(any_store, key), numbered((7, 5)) + 4)
        for rank in (0, 1):
            await ranks.one(rank, put_rows, any_store, key, 100)
    assert torch.equal(await get_value(any_store, key), numbered((7, 5)) + 100)
    assert not (await ts.stat(key, store_name=any_store)).pending


@pytest.mark.parametrize("writers", [1, 2])
async def test_reads_never_tear_while_other_processes_overwrite(ranks, store, key, writers):
    size = 400_000

    async def has_reached(version):
        return (await ts.stat(key, store_name=store)).version >= version

    async def overwrite():
        for step in range(1, 61):
            version = await put_slice(store, key, step, size, writers)
            await eventually(partial(has_reached, version - 4))  # so that no writer runs far ahead

    for rank in range(writers):
        await ranks.one(rank, put_slice, store, key, 0, size, writers)
    writing = asyncio.gather(*(ranks.one(rank, overwrite) for rank in range(writers)))
    seen, into = [], torch.empty(size * writers)
    while not writing.done():
        await ts.get(key, into, store_name=store)
        assert into.min() == into.max()
        seen.append(into[0].item())
    await writing
    assert seen == sorted(seen)
    assert (await get_value(store, key)).unique().tolist() == [60]


async def test_each_put_in_a_new_thread_and_loop_keeps_the_actors_rank(ranks, new_store, key):
    store = await new_store()

    async def from_threads():
        versions = []

        def put(step):
            versions.append(asyncio.run(put_slice_as(rank, step)))

        async def put_slice_as(rank, step):
            spec = ts.TensorSlice((rank,), (rank,), (3,), (1,), (3,))
            return await ts.put(key, torch.tensor([step + rank]), store, tensor_slice_spec=spec)

        rank = own_rank()
        for step in (10, 20, 30):
            thread = threading.Thread(target=put, args=(step,))
            thread.start()
            thread.join()
        return versions

    assert await ranks.all(from_threads) == [[1, 2, 3]] * 3
    assert (await get_value(store, key)).tolist() == [30, 31, 32]


async def test_an_actor_from_before_a_restart_reaches_the_new_store(ranks, new_store, key):
    async def arenas():
        return mapped_arenas()

    async def is_unmapped():
        return await ranks.one(0, arenas) <= before

    before = await ranks.one(0, arenas)
    store = await new_store()
    await ts.put(key, torch.ones(3), store)
    assert (await ranks.one(0, get_value, store, key)).tolist() == [1, 1, 1]
    await ts.shutdown(store)
    await eventually(is_unmapped)
    await new_store(store_name=store)
    await ts.put(key, torch.zeros(2), store)
    assert (await ranks.one(0, get_value, store, key)).tolist() == [0, 0]


async def test_memory_stays_flat_over_put_read_delete(ranks, new_store, key):
    store = await new_store()
    value = torch.ones(1_250_000)

    async def read():
        assert (await get_value(store, key))[-1] == 1
        return os.getpid()

    async def trim():
        ctypes.CDLL(None).malloc_trim(0)  # or freed values that malloc keeps would count

    async def cycle(times):
        for _ in range(times):
            await ts.put(key, value, store)
            reader = await ranks.one(0, read)
            await ts.delete(key, store_name=store)
        await asyncio.gather(trim(), ranks.one(0, trim))
        volume = (await ts.usage(store_name=store)).volumes[0]
        return [memory_kib(pid, "VmRSS") for pid in (os.getpid(), reader, volume.pid)]

    early, late = await cycle(20), await cycle(480)
    grown_kib = [after - before for before, after in zip(early, late, strict=True)]
    assert max(grown_kib) < 2.4 * value.nbytes / 1024

    async def is_returned():
        return (await ts.usage(store_name=store)).reserved_bytes == 0

    await eventually(is_returned)


@pytest.mark.parametrize(
    ("strategy", "volumes"),
    [
        (ts.LocalRankStrategy, [0, 1, 0]),
        (ts.TorchStoreStrategy, [0, 1, 0]),
        (ts.HostStrategy, [0, 1, 0]),
        (ts.ControllerStorageVolumes, [0, 0, 0]),
        (Mirrored, [1, 0, 1]),
    ],
)
async def test_strategies_need_no_environment(ranks, new_store, key, strategy, volumes):
    store = await new_store(2, strategy())

    async def put_and_find():
        assert "LOCAL_RANK" not in os.environ
        await ts.put(key, torch.ones(100), store)
        used = [volume.used_bytes for volume in (await ts.usage(store_name=store)).volumes]
        return used.index(max(used))

    assert [await ranks.one(rank, put_and_find) for rank in range(3)] == volumes
