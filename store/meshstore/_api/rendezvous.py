"""What the ranks of a torchrun job tell each other, through its key-value store."""

import asyncio
import os
import time
import uuid
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from meshstore_core.errors import DeadlineError, InvalidValueError, StoreError, UnavailableError
from meshstore_core.net import sockets

from ..spmd import SPMDEnv, _number, _text

POLL_SECONDS = 0.02

Result = TypeVar("Result")

_meetings: Counter[str] = Counter()

# What srun calls torchrun's variables.
_SLURM = {"RANK": "SLURM_PROCID", "LOCAL_RANK": "SLURM_LOCALID", "WORLD_SIZE": "SLURM_NTASKS"}


def launched_as() -> tuple[SPMDEnv, int | None]:
    """This process's place, as its launcher tells it.

    srun does not say how many ranks a node has. The place is then that of a rank alone on its
    node, and comes with the local rank from which `Rendezvous.count_node` makes the true one.
    """
    if "LOCAL_WORLD_SIZE" in os.environ:
        return SPMDEnv.from_env(), None
    rank, local_rank, size = (
        _number(slurms if name not in os.environ and slurms in os.environ else name)
        for name, slurms in _SLURM.items()
    )
    return SPMDEnv(rank, 0, size, 1, _text("MASTER_ADDR"), _number("MASTER_PORT")), local_rank


class Rendezvous:
    def __init__(self, env: SPMDEnv, store_name: str, seconds: float) -> None:
        """Blocks until the job's store answers and, if torchrun hosts it, until the ranks meet."""
        self._env = env
        self._seconds = seconds
        _meetings[store_name] += 1
        self._prefix = f"meshstore/{_meetings[store_name]}/{store_name}/"
        is_agents = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        is_host = env.rank == 0 and not is_agents
        try:
            self._store = dist.TCPStore(  # type: ignore[attr-defined]
                env.master_addr,
                env.master_port,
                is_master=is_host,
                timeout=timedelta(seconds=seconds),
                wait_for_workers=False,
                multi_tenant=True,  # shared with a process group, made before or after
            )
        except RuntimeError as error:
            raise DeadlineError(
                f"rank {env.rank} cannot reach {env.master_addr}:{env.master_port}: {error}"
            ) from None
        if is_agents:
            self._prefix += self._agree_on_run() + "/"

    def _agree_on_run(self) -> str:
        """A name for this run, as the agent's store still holds what earlier runs posted.

        Nodes differ in their restart counts, so rank 0 makes the name up. It posts it with the
        number of ranks that have ever asked; one that finds itself counted knows it to be fresh.
        """
        env, deadline = self._env, time.monotonic() + self._seconds
        run, place = uuid.uuid4().hex, self.count("asked")
        while True:
            if env.rank == 0:
                self.post("run", f"{self.count('asked', 0)} {run}")
                if self.count(f"{run}/told", 0) >= env.world_size - 1:
                    return run
            elif posted := self.peek("run"):
                counted, run = posted.split()
                if int(counted) >= place:
                    self.count(f"{run}/told")
                    return run
            if time.monotonic() > deadline:
                raise self._too_late("rank 0" if env.rank else "all ranks")
            time.sleep(POLL_SECONDS)

    def post(self, name: str, text: str) -> None:
        self._ask(self._store.set, self._prefix + name, text)

    def count(self, name: str, add: int = 1) -> int:
        return int(self._ask(self._store.add, self._prefix + name, add))

    def peek(self, name: str) -> str | None:
        if not self._ask(self._store.check, [self._prefix + name]):
            return None
        return str(self._ask(self._store.get, self._prefix + name).decode())

    async def until(self, ready: Callable[[], Result | None], what: str) -> Result:
        deadline = time.monotonic() + self._seconds
        while not (found := ready()):
            if failure := self.peek("failure"):
                raise StoreError(failure)
            if time.monotonic() > deadline:
                raise self._too_late(what)
            await asyncio.sleep(POLL_SECONDS)
        return found

    async def count_node(self, local_rank: int) -> SPMDEnv:
        """For every rank to call, where the launcher has not said how many share a node."""
        env, node = self._env, f"ranks from/{self._env.rank - local_rank}"
        self.count(node)
        self.count("counted")
        await self.until(lambda: self.count("counted", 0) == env.world_size, "all ranks")
        try:
            self._env = replace(env, local_rank=local_rank, local_world_size=self.count(node, 0))
        except InvalidValueError:
            raise InvalidValueError(
                f"rank {env.rank} has local rank {local_rank}, but each node's ranks must be "
                "numbered in a row; under srun, pass --distribution=block"
            ) from None
        return self._env

    async def node_rank(self) -> int:
        """For each node's first rank to call. Nodes may differ in size, so each tells the next."""
        env = self._env
        own = await self.until(lambda: self.peek(f"node/{env.rank}"), "a node") if env.rank else 0
        self.post(f"node/{env.rank + env.local_world_size}", str(int(own) + 1))
        return int(own)

    async def own_ip(self) -> str:
        """For each node's first rank to call: an address of its own that the others can reach.

        `MASTER_ADDR` may be a name that is loopback on the master itself, so the master learns its
        address from another node. It may also be a service or NAT address, which no node has. The
        master then takes the one on its way to that other node.
        """
        env = self._env
        if env.rank:
            own, master = sockets.route_to(env.master_addr, env.master_port)
            self.post("route", f"{own} {master}")
            return own
        other, master = (await self.until(lambda: self.peek("route"), "another node")).split()
        if sockets.is_own_address(master):
            return master
        return sockets.route_to(other, env.master_port)[0]

    def _too_late(self, what: str) -> DeadlineError:
        return DeadlineError(
            f"rank {self._env.rank} waited {self._seconds:g} s for {what}; every rank must make "
            "this call"
        )

    def _ask(self, method: Callable[..., Any], *args: object) -> Any:
        try:
            return method(*args)
        except RuntimeError as error:
            raise UnavailableError(f"the job's rendezvous store is gone: {error}") from None
