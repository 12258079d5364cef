"""A tensor put as Shard(0) and got as Shard(1), by ranks that are processes of their own."""

import time
from collections.abc import AsyncIterator
from functools import partial

import torch
from monarch.actor import Actor, endpoint
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from ..procs import spawned
from ..ranks import checked_get, copy_on, join
from ..rows import Result, Row
from ..setup import Setup, Store
from ..timing import Interval, interleave
from ..values import check, distinct_values, matrix_shape

RANKS = 4


class _ReshardingRank(Actor):
    def __init__(self, store: Store, rows: int, columns: int) -> None:
        rank = join(RANKS)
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
    rows, columns = matrix_shape(setup.nbytes)
    async with setup.store(RANKS) as store, spawned(RANKS) as procs:
        ranks = procs.spawn("ranks", _ReshardingRank, store, rows, columns)
        await ranks.put.call()
        samples, reference = await interleave(
            partial(checked_get, ranks), copy_on(ranks), setup.rounds
        )
    workload = f"Get Shard(0) on {RANKS} as Shard(1) on {RANKS}"
    yield Row(workload, samples, 4 * rows * columns, reference, target=1.1)
