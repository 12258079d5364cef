"""Four busy clients, each with torch's default threads, against one doing the same work alone."""

import os
import time
from collections.abc import AsyncIterator

import torch
from monarch.actor import Actor, current_rank, endpoint

from ..procs import spawned
from ..rows import Result, Row
from ..setup import Setup, Store, size_text
from ..timing import Interval, Yardstick, first_start_to_last_end, interleave
from ..values import check, distinct_values

CLIENTS = 4


class _BusyClient(Actor):
    def __init__(self, store: Store, nbytes: int) -> None:
        torch.set_num_threads(len(os.sched_getaffinity(0)))
        self.store, self.key = store, f"tensor{current_rank().rank}"
        self.source = distinct_values(nbytes) + current_rank().rank
        self.destination = torch.zeros_like(self.source)

    @endpoint
    async def work(self, times: int) -> Interval:
        start = time.monotonic()
        for _ in range(times):
            await self.store.put(self.key, self.source)
            await self.store.get(self.key, self.destination)
        return start, time.monotonic()

    @endpoint
    async def check(self) -> None:
        check(self.destination, self.source, "a busy client's tensor")


async def measure(setup: Setup) -> AsyncIterator[Result]:
    nbytes = setup.nbytes // CLIENTS

    async def together() -> float:
        return first_start_to_last_end(await clients.work.call(1))

    async def alone() -> float:
        return first_start_to_last_end(await clients.slice(gpus=0).work.call(CLIENTS))

    async with setup.store() as store, spawned(CLIENTS) as procs:
        clients = procs.spawn("clients", _BusyClient, store, nbytes)
        samples, reference = await interleave(together, Yardstick("alone", alone), setup.rounds)
        await clients.check.call()
    workload = f"{CLIENTS} clients at once put and get {size_text(nbytes)}"
    yield Row(workload, samples, 2 * CLIENTS * nbytes, reference)
