"""A process that forks, as DataLoader does."""

import asyncio
import gc
import multiprocessing
import os
import signal

import torch
from torch.utils.data import DataLoader, Dataset

import meshstore as ts
from support.processes import is_alive
from support.stores import uses
from support.victims import exit_code, forked
from support.waiting import eventually

N = 1 << 12
NBYTES = 4 * N


def value(step):
    return torch.arange(N, dtype=torch.int32) + step * N


async def exchange(store, key):
    for step in range(20):
        await ts.put(key, value(step), store)
        assert torch.equal(await ts.get(key, store_name=store), value(step))


async def test_parent_and_child_both_use_the_store(store, key):
    await ts.put(key, value(0), store)
    with forked(exchange, store, "child") as child:
        await exchange(store, key)
        assert await exit_code(child) == 0
    assert torch.equal(await ts.get("child", store_name=store), value(19))
    await exchange(store, key)


async def test_inherited_view_outlasts_the_parents(any_store, key):
    overwritten = multiprocessing.Event()
    await ts.put(key, value(1), any_store)

    async def check():
        overwritten.wait()
        assert torch.equal(views[0], value(1))

    async with ts.view(key, store_name=any_store) as seen:
        views = [seen]
    del seen
    with forked(check) as child:
        views.clear()
        gc.collect()
        await exchange(any_store, key)
        await uses(any_store, 2 * NBYTES)
        overwritten.set()
        assert await exit_code(child) == 0
    await uses(any_store, NBYTES)


async def test_killed_parents_pins_go_while_its_child_keeps_a_view(any_store, key):
    orphan, is_right = multiprocessing.Value("i"), multiprocessing.Value("i")
    overwritten = multiprocessing.Event()
    await ts.put_batch({key: value(1), "viewed": value(2)}, any_store)

    async def parent():
        async with (
            ts.pin(key, store_name=any_store),
            ts.view("viewed", store_name=any_store) as seen,
        ):
            if os.fork() == 0:
                orphan.value = os.getpid()
                overwritten.wait(60)
                is_right.value = torch.equal(seen, value(2))
                os._exit(0)
            signal.pause()

    try:
        with forked(parent) as process:
            await eventually(lambda: orphan.value)
            await ts.put_batch({key: value(3), "viewed": value(4)}, any_store)
            await uses(any_store, 4 * NBYTES)
            process.kill()
            await uses(any_store, 3 * NBYTES)
            await exchange(any_store, "viewed")
            assert is_alive(orphan.value)
            overwritten.set()
    finally:
        overwritten.set()
    await uses(any_store, 2 * NBYTES)
    assert is_right.value


async def test_child_that_leaves_a_pin_block_leaves_the_pin_alone(any_store, key):
    await ts.put(key, value(1), any_store)
    pin = ts.pin(key, store_name=any_store)

    async def leave():
        await pin.__aexit__(None, None, None)

    async with ts.view(key, store_name=any_store), pin as version:
        with forked(leave) as child:
            assert await exit_code(child) == 0
        await ts.put(key, value(2), any_store)
        assert torch.equal(await ts.get(key, store_name=any_store, version=version), value(1))


class Stored(Dataset):
    def __init__(self, store):
        self.store = store

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return asyncio.run(ts.get(f"sample{index}", store_name=self.store))


async def test_data_loader_workers_read_each_epochs_values(any_store):
    loader = DataLoader(Stored(any_store), 4, num_workers=2, multiprocessing_context="fork")
    for epoch in range(2):
        samples = {f"sample{index}": value(10 * epoch + index) for index in range(8)}
        await ts.put_batch(samples, any_store)
        assert torch.equal(torch.cat(list(loader)), torch.stack(list(samples.values())))
    await uses(any_store, 8 * NBYTES)
