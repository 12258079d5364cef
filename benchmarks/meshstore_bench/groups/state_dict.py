"""A Llama-shaped state dict, put by FSDP ranks and got by tensor-parallel ranks."""

import time
from collections.abc import AsyncIterator
from functools import partial

from monarch.actor import Actor, endpoint
from torch.distributed.device_mesh import init_device_mesh

from .. import llama
from ..procs import spawned
from ..ranks import checked_get, copy_on, join
from ..rows import Result, Row, Skipped
from ..setup import Setup, Store
from ..timing import Interval, first_start_to_last_end, interleave

RANKS = 2


class _ModelRank(Actor):
    def __init__(self, store: Store, entries: llama.Entries, is_fsdp: bool) -> None:
        join(RANKS)
        self.store = store
        self.rank = llama.OneRank(entries, init_device_mesh("cpu", (RANKS,)), is_fsdp)

    @endpoint
    async def step(self) -> None:
        self.rank.step()

    @endpoint
    async def clear(self) -> None:
        self.rank.clear()

    @endpoint
    async def copy(self) -> Interval:
        start = time.monotonic()
        self.rank.copy()
        return start, time.monotonic()

    @endpoint
    async def put(self) -> Interval:
        start = time.monotonic()
        await self.store.put_state_dict(self.rank.state, llama.KEY)
        return start, time.monotonic()

    @endpoint
    async def get(self) -> Interval:
        start = time.monotonic()
        await self.store.get_state_dict(llama.KEY, self.rank.state)
        return start, time.monotonic()

    @endpoint
    async def check(self) -> None:
        self.rank.check()


async def measure(setup: Setup) -> AsyncIterator[Result]:
    entries = llama.entries(setup.nbytes)
    nbytes = llama.size(entries)
    put_row = f"Put a {nbytes / 1e6:,.0f} MB state dict, FSDP on {RANKS}"
    get_row = f"Get its {len(entries)} tensors, TP on {RANKS}"
    if reason := setup.lacks("put_state_dict") or setup.lacks("get_state_dict"):
        yield Skipped(put_row, reason)
        yield Skipped(get_row, reason)
        return

    async def put() -> float:
        await writers.step.call()
        await readers.step.call()
        seconds = first_start_to_last_end(await writers.put.call())
        await checked_get(readers)
        return seconds

    async with setup.store(RANKS) as store, spawned(RANKS) as fsdp, spawned(RANKS) as tp:
        writers = fsdp.spawn("writers", _ModelRank, store, entries, True)
        readers = tp.spawn("readers", _ModelRank, store, entries, False)
        samples, reference = await interleave(put, copy_on(writers), setup.rounds)
        yield Row(put_row, samples, nbytes, reference, target=1.0)
        get = partial(checked_get, readers)
        samples, reference = await interleave(get, copy_on(readers), setup.rounds)
        yield Row(get_row, samples, nbytes, reference, target=1.1)
