"""Measure the extra memory of getting a Shard(1) into place, and the bytes stored for a view.

Anonymous memory is what a get allocates. Shared memory is the volume's arena as the reader maps
it: pages that exist anyway. A get of the whole tensor is the control, which the meter must see.
Exits with 1 if the reader allocates half a shard or more, or if a view stores more than itself.
"""

import argparse
import asyncio
import os
import sys
import threading
from pathlib import Path

import torch
import torch.distributed as dist
from monarch.actor import Actor, endpoint, this_host
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

import meshstore as ts

TRANSPORTS = (ts.TransportType.SharedMemory, ts.TransportType.MonarchRPC)
SAMPLE_SECONDS = 0.0002
WARM_UP_ROWS = 16
ALIGNMENT_SLACK = 4096


class PeakMeter:
    """How far a process's memory rises inside a `with` block, in bytes."""

    def __init__(self, pid: int) -> None:
        self.folder = Path(f"/proc/{pid}")
        self.anonymous = self.shared = 0

    def __enter__(self) -> "PeakMeter":
        (self.folder / "clear_refs").write_text("5")  # resets the kernel's high-water mark
        self.before, self.done = self.read(), threading.Event()
        self.sampler = threading.Thread(target=self.sample)
        self.sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.done.set()
        self.sampler.join()
        rise = {name: value - self.before[name] for name, value in self.read().items()}
        self.shared = rise["RssShmem"]
        # Sampling can miss a short peak. The high-water mark cannot, but counts every kind of page.
        marked = rise["VmHWM"] - rise["RssShmem"] - rise["RssFile"]
        self.anonymous = max(self.anonymous, rise["RssAnon"], marked)

    def sample(self) -> None:
        while not self.done.wait(SAMPLE_SECONDS):
            self.anonymous = max(self.anonymous, self.read()["RssAnon"] - self.before["RssAnon"])

    def read(self) -> dict[str, int]:
        lines = (line.split() for line in (self.folder / "status").read_text().splitlines())
        return {words[0][:-1]: int(words[1]) * 1024 for words in lines if words[-1] == "kB"}


def numbered(rows: int, columns: int) -> torch.Tensor:
    return torch.arange(rows * columns, dtype=torch.int32).view(rows, columns)


class MeteredReader(Actor):
    """Rank 0 of a mesh, in a fresh process, where no freed memory can hide an allocation."""

    @endpoint
    async def prepare(self, store_name: str, rows: int, columns: int, ranks: int) -> int:
        dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
        mesh = init_device_mesh("cpu", (ranks,))
        self.store_name = store_name
        self.blanks = [
            torch.full((n, columns), -1, dtype=torch.int32) for n in (WARM_UP_ROWS, rows)
        ]
        small, self.shard = (
            distribute_tensor(blank, mesh, [Shard(1)], src_data_rank=None) for blank in self.blanks
        )
        await ts.get("warm-up", small, store_name=store_name)  # imports and connects
        return os.getpid()

    @endpoint
    async def get_shard(self) -> None:
        await ts.get("tensor", self.shard, store_name=self.store_name)

    @endpoint
    async def get_whole(self) -> None:
        await ts.get("tensor", store_name=self.store_name)

    @endpoint
    async def local_shard(self) -> torch.Tensor:
        return self.shard.to_local()


async def measure_get(store_name: str, rows: int, columns: int, ranks: int) -> bool:
    whole = numbered(rows, columns)
    expected = whole.chunk(ranks, dim=1)[0]
    await ts.put("tensor", whole, store_name)
    await ts.put("warm-up", numbered(WARM_UP_ROWS, columns), store_name)
    volume_pid = (await ts.usage(store_name=store_name)).volumes[0].pid
    procs = this_host().spawn_procs({"gpus": 1})
    try:
        reader = procs.spawn("reader", MeteredReader)
        pid = await reader.prepare.call_one(store_name, rows, columns, ranks)
        with PeakMeter(pid) as client, PeakMeter(volume_pid) as volume:
            await reader.get_shard.call_one()
        with PeakMeter(pid) as control:
            await reader.get_whole.call_one()
        if not torch.equal(await reader.local_shard.call_one(), expected):
            raise SystemExit("the shard has the wrong values")
    finally:
        await procs.stop()
    is_lean = client.anonymous < expected.nbytes / 2
    print(f"  get Shard(1) on {ranks}: {mb(expected.nbytes)} of a {mb(whole.nbytes)} tensor")
    print(f"    reader, peak anonymous    {mb(client.anonymous):>10}  {verdict(is_lean)}")
    print(f"    reader, arena mapped      {mb(client.shared):>10}")
    print(f"    volume, peak anonymous    {mb(volume.anonymous):>10}")
    print(f"    control: get it whole     {mb(control.anonymous):>10}")
    return is_lean


async def measure_view(store_name: str, rows: int, columns: int) -> bool:
    whole = numbered(rows, columns)
    view = whole[:, :1]
    before = (await ts.usage(store_name=store_name)).used_bytes
    await ts.put("view", view, store_name)
    used = (await ts.usage(store_name=store_name)).used_bytes - before
    stored = (await ts.stat("view", store_name=store_name)).nbytes
    if not torch.equal(await ts.get("view", store_name=store_name), view):
        raise SystemExit("the view has the wrong values")
    is_lean = max(stored, used) <= view.nbytes + ALIGNMENT_SLACK
    print(f"  put one column: {view.nbytes:,} of the tensor's {whole.nbytes:,} bytes")
    print(f"    {stored:,} bytes stored, {used:,} more used in the volume  {verdict(is_lean)}")
    return is_lean


def mb(nbytes: int) -> str:
    return f"{nbytes / 1e6:.2f} MB"


def verdict(is_lean: bool) -> str:
    return "ok" if is_lean else "TOO MUCH"


async def measure(rows: int, columns: int, ranks: int) -> bool:
    verdicts = []
    for transport in TRANSPORTS:
        print(transport.name)
        store_name = f"memory_{transport.name}"
        await ts.initialize(1, ts.LocalRankStrategy(transport), store_name)
        try:
            verdicts.append(await measure_get(store_name, rows, columns, ranks))
            verdicts.append(await measure_view(store_name, rows, columns))
        finally:
            await ts.shutdown(store_name)
    return all(verdicts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--columns", type=int, default=88)
    parser.add_argument("--ranks", type=int, default=4, help="of the reader's mesh")
    args = parser.parse_args()
    sys.exit(0 if asyncio.run(measure(args.rows, args.columns, args.ranks)) else 1)


if __name__ == "__main__":
    main()
