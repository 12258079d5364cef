"""Real actor processes that run functions for a test."""

import asyncio
import contextlib
import inspect
import os
import tempfile

import torch.distributed as dist
from monarch.actor import Actor, context, endpoint

import meshstore as ts


class Rank(Actor):
    @endpoint
    async def run(self, function, *args):
        return await function(*args)


class Ranks:
    def __init__(self, actors):
        self.actors = actors

    async def all(self, function, *args):
        return list((await self.actors.run.call(function, *args)).values())

    async def one(self, rank, function, *args):
        return await self.actors.slice(gpus=rank).run.call_one(function, *args)

    @contextlib.asynccontextmanager
    async def gloo(self):
        """A new process group over all ranks, and so a new job."""
        with tempfile.TemporaryDirectory() as folder:
            await self.all(_join, os.path.join(folder, "rendezvous"), self.actors.size())
            try:
                yield
            finally:
                await self.all(_leave)

    async def stop(self):
        await self.actors._proc_mesh.stop()


async def spawn_ranks(count):
    return Ranks(await ts.spawn_actors(count, Rank, "ranks"))


def own_rank():
    return context().actor_instance.rank.rank  # current_rank() is 0 in a call to a slice


async def _join(path, size):
    dist.init_process_group("gloo", f"file://{path}", rank=own_rank(), world_size=size)
    dist.barrier()


async def _leave():
    dist.destroy_process_group()


def memory_kib(pid, field="RssAnon"):
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(field))


def is_alive(pid):
    try:
        with open(f"/proc/{pid}/stat") as stat:
            return stat.read().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def mapped_arenas(pid="self"):
    """The inodes of the volumes' memory that a process maps."""
    with open(f"/proc/{pid}/maps") as maps:
        return {line.split()[4] for line in maps if "memfd:meshstore" in line}


async def eventually(condition, seconds=30):
    """Poll an async or plain condition, for what the store does in the background."""
    async with asyncio.timeout(seconds):
        while not (await found if inspect.isawaitable(found := condition()) else found):
            await asyncio.sleep(0.05)
