"""One of 8 tensor-parallel ranks gets each new version of a model that many FSDP ranks put."""

import time
from collections.abc import AsyncIterator

from monarch.actor import Actor, endpoint

from .. import llama
from ..procs import spawned
from ..ranks import copy_on
from ..rows import Reference, Result, Row, Skipped
from ..setup import Setup, Store
from ..timing import Interval, first_start_to_last_end, interleave

WRITERS = (8, 64, 256)
VOLUMES = 4
TARGET = 1.2
FIRST_GET_TARGET = 8


class _FsdpWriters(Actor):
    def __init__(self, entries: llama.Entries, count: int) -> None:
        self.writers = llama.ManyWriters(entries, count)

    @endpoint
    async def put(self, store: Store) -> None:
        await self.writers.put_next_step(store)


class _TensorParallelReader(Actor):
    def __init__(self, entries: llama.Entries) -> None:
        self.rank = llama.tensor_parallel_rank(entries)

    @endpoint
    async def expect(self, store: Store, steps: int) -> None:
        """Finds the store too, and imports what a get needs, but reads nothing."""
        self.rank.step(steps)
        self.rank.clear()
        await store.exists(llama.KEY)
        _ = store.get_state_dict

    @endpoint
    async def copy(self) -> Interval:
        start = time.monotonic()
        self.rank.copy()
        return start, time.monotonic()

    @endpoint
    async def get(self, store: Store) -> Interval:
        start = time.monotonic()
        await store.get_state_dict(llama.KEY, self.rank.state)
        stop = time.monotonic()
        self.rank.check()
        return start, stop


async def measure(setup: Setup) -> AsyncIterator[Result]:
    if reason := setup.lacks("put_state_dict") or setup.lacks("get_state_dict"):
        yield Skipped("Get from many writers", reason)
        return
    for count in WRITERS:
        async for row in _rows(setup, count):
            yield row


async def _rows(setup: Setup, count: int) -> AsyncIterator[Row]:
    entries, steps = llama.entries(setup.nbytes), 0
    nbytes = llama.size(entries, llama.TENSOR_PARALLEL)

    async def get() -> float:
        nonlocal steps
        steps += 1
        await reader.expect.call(store, 1)
        await writers.put.call(store)
        return first_start_to_last_end(await reader.get.call(store))

    async with setup.store(VOLUMES) as store, spawned(1) as trainer, spawned(1) as generator:
        writers = trainer.spawn("writers", _FsdpWriters, entries, count)
        reader = generator.spawn("reader", _TensorParallelReader, entries)
        samples, reference = await interleave(get, copy_on(reader), setup.rounds)
        workload = f"Get {nbytes / 1e6:,.0f} MB as 1 of 8 TP ranks, from {count} FSDP ranks"
        yield Row(workload, samples, nbytes, reference, TARGET)
        if count != WRITERS[-1]:
            return
        samples, copies = [], []
        for _ in range(setup.slow_rounds):
            async with spawned(1) as newcomer:
                reader = newcomer.spawn("reader", _TensorParallelReader, entries)
                await reader.expect.call(store, steps)
                samples.append(first_start_to_last_end(await reader.get.call(store)))
                copies += [await copy_on(reader).trial() for _ in range(3)][-1:]
        reference = Reference("copy", copies)
        yield Row("  a new process's first get", samples, nbytes, reference, FIRST_GET_TARGET)
