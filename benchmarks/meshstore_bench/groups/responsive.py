"""What a large put does to the caller's event loop, and to another process's small gets."""

import asyncio
import time
from collections.abc import AsyncIterator

import torch
from monarch.actor import Actor, concurrent_endpoint

from ..procs import spawned
from ..rows import Result, Row
from ..setup import Setup, Store, size_text
from ..timing import Stopwatch
from ..values import check, distinct_values

TICK_SECONDS = 0.001


class _SmallReader(Actor):
    @concurrent_endpoint
    async def read_until_stopped(self, store: Store) -> list[tuple[float, float]]:
        self.is_stopped, timed, expected = False, [], distinct_values(4096)
        while not self.is_stopped:
            start = time.monotonic()
            arrived = await store.get("small")
            timed.append((start, time.monotonic()))
            check(arrived, expected, "a small tensor")
            await asyncio.sleep(TICK_SECONDS)
        return timed

    @concurrent_endpoint
    async def warm_up(self, store: Store) -> None:
        await store.get("small")

    @concurrent_endpoint
    async def stop_reading(self) -> None:
        self.is_stopped = True


async def measure(setup: Setup) -> AsyncIterator[Result]:
    source, lags, puts = distinct_values(4 * setup.nbytes), list[float](), list[float]()

    async def tick() -> None:
        while True:
            with Stopwatch() as watch:
                await asyncio.sleep(TICK_SECONDS)
            lags.append(max(watch.seconds - TICK_SECONDS, 1e-6))

    async with setup.store() as store, spawned(1) as procs:
        await store.put("small", distinct_values(4096))
        reader = procs.spawn("reader", _SmallReader)
        await reader.warm_up.call_one(store)
        reading = asyncio.ensure_future(reader.read_until_stopped.call_one(store))
        ticking = asyncio.create_task(tick())
        start = time.monotonic()
        # Its first two puts fault their memory in, which others must not feel either.
        while len(puts) < setup.rounds or len(lags) < 20:
            with Stopwatch() as watch:
                await store.put("large", source)
            puts.append(watch.seconds)
        end = time.monotonic()
        ticking.cancel()
        await reader.stop_reading.call_one()
        gets = [done - began for began, done in await reading if done > start and began < end]
        check(await store.get("large", torch.empty_like(source)), source, "the large tensor")
    yield Row(f"Put {size_text(source.nbytes)} again and again", puts, source.nbytes)
    yield Row("  the lag of the caller's event loop", lags)
    yield Row("  another process's get of 4 KiB", gets)
