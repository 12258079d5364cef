"""A tensor put as Shard(0) and got as Shard(1), by ranks that are processes of their own."""

import os
import time
from collections.abc import AsyncIterator
from math import isqrt

import torch
import torch.distributed as dist
from monarch.actor import Actor, ActorError, current_rank, endpoint
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from ..procs import spawned
from ..rows import Result, Row
from ..setup import Setup, Store
from ..timing import Interval, Yardstick, first_start_to_last_end, interleave
from ..values import check, distinct_values

RANKS = 4


class _Rank(Actor):
    def __init__(self, store: Store, rows: int, columns: int) -> None:
        rank = current_rank().rank
        os.environ["RANK"] = os.environ["LOCAL_RANK"] = str(rank)
        # More threads than cores would slow the reference and flatter the store.
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // RANKS))
        dist.init_process_group("fake", rank=rank, world_size=RANKS, store=FakeStore())
        mesh = init_device_mesh("cpu", (RANKS,))
        whole = distinct_values(4 * rows * columns).view(rows, columns)
        self.store = store
        self.source = DTensor.from_local(whole.chunk(RANKS, 0)[rank].clone(), mesh, [Shard(0)])
        self.expected = whole.chunk(RANKS, 1)[rank].contiguous()
        self.shard = torch.zeros_like(self.expected)
        self.destination = DTensor.from_local(self.shard, mesh, [Shard(1)])

    @endpoint
    async def put(self) -> None:
        await self.store.put("tensor", self.source)

    @endpoint
    async def copy(self) -> Interval:
        start = time.monotonic()
        self.shard.copy_(self.expected)
        return start, time.monotonic()

    @endpoint
    async def clear(self) -> None:
        self.shard.zero_()

    @endpoint
    async def get(self) -> Interval:
        start = time.monotonic()
        await self.store.get("tensor", self.destination)
        return start, time.monotonic()

    @endpoint
    async def check(self) -> None:
        check(self.destination.to_local(), self.expected, "a resharded tensor")


async def measure(setup: Setup) -> AsyncIterator[Result]:
    elements = setup.nbytes // 4
    columns = 1 << (isqrt(elements).bit_length() - 1)
    rows = elements // columns // RANKS * RANKS

    async def copy() -> float:
        return first_start_to_last_end(await ranks.copy.call())

    async def get() -> float:
        # Calls of their own, so that no rank clears or checks while another is timed.
        await ranks.clear.call()
        seconds = first_start_to_last_end(await ranks.get.call())
        try:
            await ranks.check.call()
        except ActorError as error:
            raise error.exception from None
        return seconds

    async with setup.store(RANKS) as store, spawned(RANKS) as procs:
        ranks = procs.spawn("ranks", _Rank, store, rows, columns)
        await ranks.put.call()
        samples, reference = await interleave(get, Yardstick("copy", copy), setup.rounds)
    workload = f"Get Shard(0) on {RANKS} as Shard(1) on {RANKS}"
    yield Row(workload, samples, 4 * rows * columns, reference, target=1.5)
