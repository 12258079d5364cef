"""Train with FSDP2 and AdamW on 4 ranks, save, stop everything, and resume on two other meshes.

On 3 ranks, and on a 2x2 mesh of FSDP and tensor parallelism, the weights and the optimizer's state
must come back bit for bit, and the loss must go on as it does in an unbroken run.
"""

import asyncio
import logging
import os
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from math import prod
from typing import Any

import torch
import torch.distributed as dist
from monarch.actor import Actor, current_rank, endpoint, this_host
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import meshstore as ts

KEY = "training"
STEPS = 4  # before the save, and again after it
BATCH = 12  # divides evenly among 4, 3 and 2 ranks, so every mesh computes the same loss
# A relative bound. Each mesh sums in another order, which moves a float32 loss about 1e-7 a step.
TOLERANCE = 1e-5


class Trainer(Actor):
    @endpoint
    async def join(self, dp: int, tp: int, seed: int, rendezvous_file: str) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.set_num_threads(1)  # as torchrun does: the ranks share the cores
        url, rank = f"file://{rendezvous_file}", current_rank().rank
        dist.init_process_group("gloo", init_method=url, rank=rank, world_size=dp * tp)
        self.mesh = init_device_mesh("cpu", (dp, tp), mesh_dim_names=("dp", "tp"))
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(10, 32), nn.GELU(), nn.Linear(32, 10), nn.Tanh())
        if tp > 1:
            plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
            parallelize_module(self.model, self.mesh["tp"], plan)
        fully_shard(self.model, mesh=self.mesh["dp"])
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-2)
        self.step = 0

    @endpoint
    async def leave(self) -> None:
        dist.destroy_process_group()

    @endpoint
    async def train(self) -> torch.Tensor:
        """Take `STEPS` steps, and return the whole batch's loss at each."""
        losses, dp = torch.zeros(STEPS), self.mesh["dp"]
        for index in range(STEPS):
            self.step += 1
            batch = torch.randn(BATCH, 10, generator=torch.Generator().manual_seed(self.step))
            inputs = batch.chunk(dp.size())[dp.get_local_rank()]
            loss = nn.functional.mse_loss(self.model(inputs), inputs.sin())
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            losses[index] = loss.item()
        dist.all_reduce(losses, group=dp.get_group())
        return losses / dp.size()

    def state(self) -> dict[str, Any]:
        # torch's helper names the optimizer's state by parameter, and creates it if it is new.
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "step": self.step}

    @endpoint
    async def publish(self) -> None:
        await ts.put_state_dict(self.state(), KEY, version=self.step)

    @endpoint
    async def restore(self) -> None:
        state = await ts.get_state_dict(KEY, self.state())
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )
        self.step = state["step"]

    @endpoint
    async def gather(self) -> Any:
        """The whole state, gathered by torch rather than the store, to check the restore."""
        logging.getLogger("torch.distributed.tensor").setLevel(logging.ERROR)  # hide speed warnings
        return bits([self.model.state_dict(), self.optimizer.state_dict(), self.step])


def bits(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        whole = value.full_tensor() if isinstance(value, DTensor) else value
        return whole.dtype, whole.shape, whole.numpy().tobytes()
    if isinstance(value, dict):
        return {name: bits(each) for name, each in value.items()}
    return [bits(each) for each in value] if isinstance(value, list) else value


@asynccontextmanager
async def job() -> AsyncIterator[Any]:
    """Start a new store and 4 new processes, and stop them all at the end of the block."""
    await ts.initialize()
    procs = this_host().spawn_procs({"gpus": 4})
    try:
        yield procs.spawn("trainers", Trainer)
    finally:
        await procs.stop()
        await ts.shutdown()


async def run(folder: str) -> None:
    async with job() as trainers:
        await trainers.join.call(4, 1, 0, f"{folder}/4x1")
        await trainers.train.call()
        await trainers.publish.call()
        saved = (await trainers.gather.call()).item(gpus=0)
        # Training goes on during the save. These are the losses that a resumed run must match.
        step, losses = await asyncio.gather(
            ts.save(KEY, f"{folder}/checkpoint"), trainers.train.call()
        )
        unbroken = losses.item(gpus=0)
        await trainers.leave.call()
    print(f"4 ranks: saved step {step}, then losses {show(unbroken)}", flush=True)

    async with job() as everyone:
        await ts.load(f"{folder}/checkpoint", KEY)
        for seed, (name, shape) in enumerate({"3 ranks": (3, 1), "2x2 mesh": (2, 2)}.items(), 1):
            trainers = everyone.slice(gpus=slice(prod(shape)))
            await trainers.join.call(*shape, seed, f"{folder}/{seed}")  # new random weights
            await trainers.restore.call()
            if any(state != saved for state in (await trainers.gather.call()).values()):
                raise SystemExit(f"{name}: the state is not the one that was saved")
            resumed = (await trainers.train.call()).item(gpus=0)
            if not torch.allclose(resumed, unbroken, rtol=TOLERANCE, atol=0):
                raise SystemExit(f"{name}: the losses are wrong: {show(resumed)}")
            print(f"{name}: bit-exact state, then losses {show(resumed)}", flush=True)
            await trainers.leave.call()
    print(f"OK: both meshes go on as the unbroken run does, within {TOLERANCE:.0e}")


def show(losses: torch.Tensor) -> str:
    return " ".join(f"{loss:.8f}" for loss in losses)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(run(folder))
