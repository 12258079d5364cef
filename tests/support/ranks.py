"""Real actor processes that run functions for a test."""

import contextlib
import os
import tempfile

import torch.distributed as dist
from monarch.actor import Actor, context, endpoint

import meshstore as ts
from support.forked_proc import spawn_procs


class Rank(Actor):
    @endpoint
    async def run(self, function, *args):
        return await function(*args)


class Ranks:
    """A mesh of actors, each in its own process, that await the async functions they are sent."""

    def __init__(self, actors):
        self.actors = actors

    async def all(self, function, *args):
        """Await `function(*args)` on every rank at once, and return the results by rank."""
        return list((await self.actors.run.call(function, *args)).values())

    async def one(self, rank, function, *args):
        """Await `function(*args)` on one rank, and return its result."""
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
    return Ranks(await ts.spawn_actors(count, Rank, "ranks", spawn_procs(count)))


def own_rank():
    """The rank of the actor in which this is called."""
    return context().actor_instance.rank.rank  # current_rank() is 0 in a call to a slice


async def _join(path, size):
    dist.init_process_group("gloo", f"file://{path}", rank=own_rank(), world_size=size)
    dist.barrier()


async def _leave():
    dist.destroy_process_group()
