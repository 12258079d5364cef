"""Writers and readers, each a process that plays the ranks of a new random mesh at every step.

Element i of step s holds `s * STRIDE + i`, so a value names its own step and its own place. Each
process plays jobs of its own, so a writer that is killed leaves a dead job's parts behind.
"""

import asyncio
import ctypes
import multiprocessing
import os
import random
import sys
import time
import traceback
from contextlib import contextmanager, nullcontext
from math import prod
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

import meshstore as ts
from meshstore._tensors.put import put

WRITERS = READERS = 2
# Writer n rewrites key n for ever. The rest are written once, so only repair keeps them alive.
KEYS = [f"hot/{n}" for n in range(WRITERS)] + [f"cold/{n}" for n in range(WRITERS)]
SHAPES = {"weight": (1021, 509), "table": (37, 11)}
MESHES = [(1,), (2,), (3,), (4,), (2, 2), (3, 2)]
STRIDE = 1 << 32
COUNTS = ("puts", "gets", "wrong_reads", "lost_versions", "failed_calls")

forking = multiprocessing.get_context("fork")


class Tally(ctypes.Structure):
    """One client's figures. No field has two writers, so a kill can leave no lock held."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in (*COUNTS, "steps", "freezes")),
        ("longest_call", ctypes.c_double),
    )


begun = forking.RawArray(ctypes.c_int64, len(KEYS))
acknowledged = forking.RawArray(ctypes.c_int64, len(KEYS))


class SoakClient:
    def __init__(self, address, kind, number):
        self.address, self.kind, self.number = address, kind, number
        self.tally = forking.RawValue(Tally)

    def start(self, seed):
        self.process = forking.Process(target=lambda: asyncio.run(self._run(seed)), daemon=True)
        self.process.start()

    def kill(self):
        self.process.kill()
        self.process.join()

    async def _run(self, seed):
        torch.set_num_threads(1)
        self._random = random.Random(seed)
        self._indices = {name: torch.arange(prod(s)).reshape(s) for name, s in SHAPES.items()}
        await ts.connect(self.address)
        while multiprocessing.parent_process().is_alive():
            try:
                await (self._write() if self.kind == "writer" else self._read())
                self.tally.steps += 1
            except ts.StoreError as error:
                is_loss = isinstance(error, ts.DataLostError) or (
                    self.kind == "reader" and isinstance(error, ts.NotFoundError)
                )
                self._record("lost_versions" if is_loss else "failed_calls", traceback.format_exc())
                await asyncio.sleep(0.1)

    async def _write(self):
        cold = WRITERS + self.number
        at = self.number if acknowledged[cold] else cold
        step = begun[at] = begun[at] + 1
        waits_for_all = self._random.random() < 0.3
        for shard in self._ranks():
            state = {**{name: shard(name, step * STRIDE) for name in SHAPES}, "step": step}
            writers = dist.get_world_size() if waits_for_all else None
            with self._call("puts"):
                await ts.put_state_dict(state, KEYS[at], version=step, writers=writers)
        acknowledged[at] = step

    async def _read(self):
        at = self._random.choice([*range(WRITERS), *range(len(KEYS))])
        if not (oldest := acknowledged[at]):
            return await asyncio.sleep(0.05)
        async with ts.pin(KEYS[at]) if self._random.random() < 0.5 else nullcontext() as pinned:
            for shard in self._ranks():
                oldest = oldest if pinned else acknowledged[at]
                into = {**{name: shard(name, -STRIDE) for name in SHAPES}, "step": None}
                with self._call("gets"):
                    found = await ts.get_state_dict(KEYS[at], into, version=pinned)
                step = found["step"]
                is_whole = all(
                    torch.equal(found[name].to_local(), shard(name, step * STRIDE).to_local())
                    for name in SHAPES
                )
                if not is_whole or step > begun[at] or pinned not in (None, step):
                    self._record("wrong_reads", f"{KEYS[at]} at {step}, pinned {pinned}: {found}")
                elif step < oldest:
                    self._record("lost_versions", f"{KEYS[at]} gave {step} after {oldest}")

    def _ranks(self):
        """For each rank of a random mesh, a function by which torch makes that rank's shards."""
        shape = self._random.choice(MESHES)
        choices = [Shard(0), Shard(1), Replicate()]
        placements = {
            name: self._random.choices(choices, (2, 2, 1), k=len(shape)) for name in SHAPES
        }
        for rank in self._random.sample(range(prod(shape)), prod(shape)):
            # A job's size never changes, and an unsharded state waits for all of its earlier ranks.
            with in_job(f"soak-{os.getpid()}-of-{prod(shape)}", rank, shape) as mesh:
                yield lambda name, base, mesh=mesh: distribute_tensor(
                    self._indices[name] + base, mesh, placements[name], src_data_rank=None
                )

    @contextmanager
    def _call(self, count):
        tally, started, freezes = self.tally, time.monotonic(), self.tally.freezes
        try:
            yield
            setattr(tally, count, getattr(tally, count) + 1)
        finally:
            if tally.freezes == freezes:  # its own freeze is no stall of the store's
                tally.longest_call = max(tally.longest_call, time.monotonic() - started)

    def _record(self, count, detail):
        setattr(self.tally, count, getattr(self.tally, count) + 1)
        print(f"{count}, {self.kind} {self.number}: {detail}", flush=True)


@contextmanager
def in_job(job, rank, mesh_shape):
    """Plays a rank on the fake backend, whose groups would otherwise all be one job."""
    excepthook = sys.excepthook  # each init wraps it once more
    dist.init_process_group("fake", rank=rank, world_size=prod(mesh_shape))
    _clear_sharding_prop_cache()
    try:
        with patch.object(put, "process_group_identity", lambda: (job, rank)):
            yield DeviceMesh("cpu", torch.arange(prod(mesh_shape)).reshape(mesh_shape))
    finally:
        dist.destroy_process_group()
        sys.excepthook = excepthook
