"""Resharding between pairs of meshes on real gloo ranks: a put and a get, beside `redistribute`
and DCP through tmpfs."""

import os
import shutil
import tempfile
import time
import warnings
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from monarch.actor import Actor, endpoint
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from ...procs import spawned
from ...ranks import join
from ...rows import Result, Row
from ...setup import Setup, Store, size_text
from ...timing import Interval, Yardstick, first_start_to_last_end, interleave
from ...values import check, distinct_values, matrix_shape

RANKS = 4
LAYOUTS: dict[str, tuple[tuple[int, ...], list[Any]]] = {
    "4:S0": ((4,), [Shard(0)]),
    "4:S1": ((4,), [Shard(1)]),
    "2x2:S0,S1": ((2, 2), [Shard(0), Shard(1)]),
    "2x2:R,S1": ((2, 2), [Replicate(), Shard(1)]),
}
PAIRS = [("4:S0", "4:S1"), ("4:S0", "2x2:R,S1"), ("2x2:S0,S1", "4:S0")]


class _GlooRank(Actor):
    def __init__(self, store: Store, shape: tuple[int, int], folder: str) -> None:
        join(RANKS, f"{folder}/ranks")
        warnings.filterwarnings("ignore", "Detected an existing checkpoint")
        self.store, self.checkpoint = store, f"{folder}/checkpoint"
        self.whole = distinct_values(4 * shape[0] * shape[1]).view(shape)

    @endpoint
    async def prepare(self, source: str, target: str) -> None:
        self.source, self.expected = (
            distribute_tensor(
                self.whole, init_device_mesh("cpu", mesh), placements, src_data_rank=None
            )
            for mesh, placements in (LAYOUTS[source], LAYOUTS[target])
        )
        self.target = torch.zeros_like(self.expected)

    @endpoint
    async def reshard(self, way: str) -> Interval:
        arrived: Any = self.target.zero_()
        dist.barrier()
        start = time.monotonic()
        if way == "gloo":
            arrived = self.source.redistribute(placements=arrived.placements)
        elif way == "DCP":
            writer = FileSystemWriter(self.checkpoint, sync_files=False, overwrite=True)
            save({"tensor": self.source}, storage_writer=writer)
            load({"tensor": arrived}, checkpoint_id=self.checkpoint)
        else:
            await self.store.put("tensor", self.source)
            dist.barrier()
            await self.store.get("tensor", arrived)
        end = time.monotonic()
        dist.barrier()  # so that no rank checks while another is timed
        check(arrived.to_local(), self.expected.to_local(), f"a tensor resharded by {way}")
        return start, end

    @endpoint
    async def leave(self) -> None:
        dist.destroy_process_group()


async def measure(setup: Setup) -> AsyncIterator[Result]:
    nbytes = setup.nbytes // 4  # gloo gathers the whole tensor on every rank
    shape = matrix_shape(nbytes)

    async def reshard(way: str) -> float:
        return first_start_to_last_end(await ranks.reshard.call(way))

    has_room = os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > 3 * nbytes
    with tempfile.TemporaryDirectory(dir="/dev/shm" if has_room else None) as folder:
        async with setup.store(RANKS) as store, spawned(RANKS) as procs:
            ranks = procs.spawn("ranks", _GlooRank, store, shape, folder)
            for source, target in PAIRS:
                await ranks.prepare.call(source, target)
                is_one_mesh = LAYOUTS[source][0] == LAYOUTS[target][0]
                for way in ("gloo", "DCP") if is_one_mesh else ("DCP",):
                    peer = Yardstick(way, partial(reshard, way))
                    ours = partial(reshard, "the store")
                    samples, reference = await interleave(ours, peer, setup.slow_rounds, warm_ups=2)
                    note = "" if has_room or way == "gloo" else " (DCP on disk)"
                    workload = f"Put and get {size_text(nbytes)}, {source} to {target}{note}"
                    yield Row(workload, samples, nbytes, reference)
            await ranks.leave.call()
