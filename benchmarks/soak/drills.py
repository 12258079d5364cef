"""Faults in the middle of a step, on a second store that may lose data and be restarted.

Four ranks put the two halves of a value, each half twice. The order of the ranks, their volumes,
the moment of the fault, `writers=` and the size of the batch are drawn anew for each drill.
"""

import asyncio
import contextlib
import os
import signal
from unittest.mock import patch

import torch
from served import serving, until
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from traffic import forking, in_job

import meshstore as ts

NAME = f"soak-drills-{os.getpid()}"
RANKS = 4
SMALL, LARGE = 1024, 3 << 19  # elements in a half; a volume has room for two large ones, not three
FLAGS = (f"--name={NAME}", "--volumes=2", "--capacity=16MiB")


class BrokenPromiseError(Exception):
    pass


class Drills(contextlib.ExitStack):
    """Runs the second store until its `with` block ends."""

    def __init__(self, random):
        super().__init__()
        self.random, self.jobs = random, 0
        self.enter_context(serving(*FLAGS))
        asyncio.run(ts.connect(store_name=NAME))

    def volume_lost(self):
        self._prepare()
        self._put_step(1)
        done, rest = self._interrupted_step(2)
        had_appeared, victim = self._version() == 2, self.random.randrange(2)
        pid = self._volumes()[victim]
        os.kill(pid, signal.SIGKILL)
        until("a new volume", lambda: len(set(self._volumes()) - {pid}) == 2)
        alive = [rank for rank in done if self.volume_of[rank] != victim]
        for rank in () if had_appeared else rest:
            self._put(rank, 2)
            alive.append(rank)
            is_due = {each % 2 for each in alive} == {0, 1} and len(alive) >= (self.writers or 0)
            _expect(self._version() == 1 + is_due, f"version {self._version()} with ranks {alive}")
            _expect(not is_due or self._steps() == {2}, "a version that is not its step")

    def store_restarted(self):
        self._prepare()
        self._put_step(1)
        _, rest = self._interrupted_step(2)
        self.close()
        self.enter_context(serving(*FLAGS))
        for rank, step in [(rank, 2) for rank in rest] + [(rank, 3) for rank in self._ranks()]:
            with contextlib.suppress(ts.ConflictError):
                self._put(rank, step)
            _expect(not self._version() or len(self._steps()) == 1, "steps that mix")
        self._put_step(4, version=4)

    def job_died(self):
        self._prepare()
        self.size, self.keys, self.volume_of = LARGE, self.keys[:1], [0] * RANKS
        self.writers, version = None, self.random.choice([None, 7])
        dying = forking.Process(target=self._put, args=(self.random.randrange(2), 1, version))
        dying.start()
        dying.join()
        _expect(dying.exitcode == 0, "a job that could not put")
        self._volumes()  # by its reply, the controller has seen the socket close
        self.jobs += 1
        for rank in range(2):
            self._put(rank, 2, version)
        _expect((self._version(), self._steps()) == (version or 1, {2}), "a dead job in the way")

    def _prepare(self):
        asyncio.run(ts.delete_batch(["a", "b"], store_name=NAME))
        self.jobs += 1
        self.size, self.keys = SMALL, self.random.choice([["a"], ["a", "b"]])
        self.writers = self.random.choice([None, None, RANKS])
        self.volume_of = self.random.choices(range(2), k=RANKS)

    def _ranks(self):
        return self.random.sample(range(RANKS), RANKS)

    def _interrupted_step(self, step):
        """Returns the ranks that have put, and the others."""
        ranks, count = self._ranks(), self.random.choice([1, 1, 2, 3])
        for rank in ranks[:count]:
            self._put(rank, step)
        return ranks[:count], ranks[count:]

    def _put_step(self, step, version=None):
        for rank in self._ranks():
            self._put(rank, step, version)
        _expect(self._steps() == {step}, f"no step {step} although every rank has put it")

    def _put(self, rank, step, version=None):
        full = torch.full((2 * self.size,), float(step))
        with (
            in_job(f"drill-{self.jobs}", rank, (2, 2)) as mesh,
            patch.dict(os.environ, RANK=str(self.volume_of[rank])),
        ):
            value = distribute_tensor(full, mesh, [Replicate(), Shard(0)], src_data_rank=None)
            batch = dict.fromkeys(self.keys, value)
            asyncio.run(ts.put_batch(batch, NAME, version=version, writers=self.writers))

    def _volumes(self):
        return [volume.pid for volume in asyncio.run(ts.usage(store_name=NAME)).volumes]

    def _version(self):
        with contextlib.suppress(ts.NotFoundError):
            return asyncio.run(ts.stat("a", store_name=NAME)).version
        return None

    def _steps(self):
        values = asyncio.run(ts.get_batch(self.keys, NAME)).values()
        return {step for value in values for step in value.unique().tolist()}


def _expect(condition, otherwise):
    if not condition:
        raise BrokenPromiseError(otherwise)
