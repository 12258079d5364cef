"""Put a tensor as Shard(0) on one actor mesh, and get it as Shard(1) on a mesh of another size.

Each mesh is a gloo process group of its own. Neither knows the other's size or layout.
"""

import argparse
import asyncio
import os
import statistics
import tempfile
import time
from collections.abc import Awaitable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from monarch.actor import Actor, current_rank, current_size, endpoint, this_host
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import meshstore as ts

KEY = "weights"


def weights_at(step: int, shape: tuple[int, int]) -> torch.Tensor:
    """Each element differs from the others and from the step before, so any mix-up shows."""
    return torch.arange(step, step + shape[0] * shape[1], dtype=torch.int32).view(shape)


class Rank(Actor):
    """One rank of a mesh, with its shard of the tensor."""

    def __init__(self, shape: tuple[int, int], shard_dim: int, rendezvous_file: str) -> None:
        self.shape, self.placement, self.rendezvous_file = shape, Shard(shard_dim), rendezvous_file

    @endpoint
    async def join(self) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.set_num_threads(1)  # as torchrun does: the ranks share the cores
        rank, size = current_rank().rank, current_size()["gpus"]
        dist.init_process_group(
            "gloo", init_method=f"file://{self.rendezvous_file}", rank=rank, world_size=size
        )
        self.mesh = init_device_mesh("cpu", (size,))
        self.tensor = self.shard_at(step=0)

    @endpoint
    async def train(self) -> None:
        self.tensor.to_local().add_(1)

    @endpoint
    async def put(self) -> None:
        await ts.put(KEY, self.tensor)

    @endpoint
    async def get(self) -> None:
        await ts.get(KEY, self.tensor)

    @endpoint
    async def is_at(self, step: int) -> bool:
        return torch.equal(self.tensor.to_local(), self.shard_at(step).to_local())

    @endpoint
    async def leave(self) -> None:
        dist.destroy_process_group()

    def shard_at(self, step: int) -> DTensor:
        """The shard that this rank should have at a step, computed by torch without the store."""
        whole = weights_at(step, self.shape)
        return distribute_tensor(whole, self.mesh, [self.placement], src_data_rank=None)


async def reshard(shape: tuple[int, int], writers: int, readers: int, steps: int) -> None:
    print(f"Shard(0) on {writers} ranks to Shard(1) on {readers}:\n")
    print(ts.plan(shape, f"{writers}:S0", f"{readers}:S1"), end="\n\n", flush=True)

    store_seconds = await timed(ts.initialize(num_storage_volumes=writers))
    started = time.perf_counter()
    writer_procs = this_host().spawn_procs({"gpus": writers})
    reader_procs = this_host().spawn_procs({"gpus": readers})
    try:
        with tempfile.TemporaryDirectory() as folder:
            source = writer_procs.spawn("writers", Rank, shape, 0, f"{folder}/writers")
            target = reader_procs.spawn("readers", Rank, shape, 1, f"{folder}/readers")
            await asyncio.gather(timed(source.join.call()), timed(target.join.call()))
            rank_seconds = time.perf_counter() - started
            print(f"start-up: store {store_seconds:.1f} s, ranks {rank_seconds:.1f} s", flush=True)
            await transfer(source, target, shape, steps)
            await source.leave.call()
            await target.leave.call()
    finally:
        await writer_procs.stop()
        await reader_procs.stop()
        await ts.shutdown()


async def transfer(source: Any, target: Any, shape: tuple[int, int], steps: int) -> None:
    puts, gets = [], []
    for step in range(1, steps + 1):
        await source.train.call()
        puts.append(await timed(source.put.call()))
        gets.append(await timed(target.get.call()))
        verdicts = await target.is_at.call(step)
        if wrong := [point.rank for point, is_right in verdicts.items() if not is_right]:
            raise SystemExit(f"step {step}: ranks {wrong} got the wrong values")

    whole = await ts.get(KEY)  # with no destination, a get returns the whole tensor
    if not torch.equal(whole, weights_at(steps, shape)):
        raise SystemExit("the whole tensor has the wrong values")

    for name, (first, *later) in (("put", puts), ("get", gets)):
        warm = statistics.median(later)
        print(
            f"{name} {whole.nbytes / 2**20:,.1f} MiB: first {first * 1e3:.1f} ms, "
            f"warm {warm * 1e3:.1f} ms ({whole.nbytes / warm / 1e9:.2f} GB/s)"
        )
    print(f"OK: all {target.size()} readers at each of {steps} steps, and the whole tensor, match")


async def timed(work: Awaitable[object]) -> float:
    started = time.perf_counter()
    await work
    return time.perf_counter() - started


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--writers", type=int, default=4, help="ranks that put")
    parser.add_argument("--readers", type=int, default=2, help="ranks that get")
    parser.add_argument("--rows", type=int, default=4096, help="of the int32 tensor")
    parser.add_argument("--columns", type=int, default=4096, help="of the int32 tensor")
    parser.add_argument("--steps", type=int, default=6, help="how many times to put and get")
    args = parser.parse_args(argv)
    for flag, value in vars(args).items():
        if value < (least := 2 if flag == "steps" else 1):
            parser.error(f"--{flag} must be at least {least}")
    asyncio.run(reshard((args.rows, args.columns), args.writers, args.readers, args.steps))


if __name__ == "__main__":
    main()
