"""A store for a job that torchrun started: each node's first rank runs that node's volumes."""

import asyncio
import contextlib
import contextvars
import logging
import os
import sys
import threading
import time
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist

from meshstore_core import addresses
from meshstore_core.errors import DeadlineError, InvalidValueError, StoreError, UnavailableError
from meshstore_core.exiting import has_main_ended
from meshstore_core.messages.records import Address
from meshstore_core.net import interfaces, sockets
from meshstore_core.workers import in_thread

from .._arguments import DEFAULT_STORE, check_port, check_seconds, check_store_name
from .._client import bridge, stores
from .._client.joined import Joined
from .._process import has_monarch_ended, open_monarch
from ..spmd import SPMDEnv, _number, _text
from ..strategy import ControllerStorageVolumes, HostStrategy, LocalRankStrategy, TorchStoreStrategy
from ..transport import TransportType
from .lifecycle import shutdown_hooks, stopping, until_stopped
from .settings import (
    check_can_start,
    check_monarch_scheme,
    checked_settings,
    checked_timeout,
    custom_volume_id,
)

# What the ranks of a torchrun job tell each other, through its key-value store.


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


logger = logging.getLogger("meshstore")

GRACE_SECONDS = 5.0

_SCHEMES = ("ipc", "tcp", "tls")


async def initialize_spmd(
    strategy: TorchStoreStrategy | None = None,
    store_name: str = DEFAULT_STORE,
    *,
    env: SPMDEnv | None = None,
    rendezvous_timeout: timedelta | float = timedelta(seconds=120),
    transport: str = "ipc",
    monarch_port: int = 26600,
    capacity: int | str | None = None,
    reserve: int | str = 0,
    replicas: int = 1,
    timeout: float = 60.0,
    metrics_port: int | None = None,
) -> None:
    """Start a store from every rank of a torchrun or srun job. Each must later call `shutdown`.

    There is a volume for each rank, or with `HostStrategy` for each node. `transport` is Monarch's
    own, and only `MonarchRPC` and `MonarchRDMA` between nodes need "tcp" or "tls". On several
    nodes the controller listens on `monarch_port`, or on any port if that is taken.
    """
    store_name = check_store_name(store_name)
    if store_name in shutdown_hooks:
        raise InvalidValueError(f"store {store_name!r} is already running; ts.shutdown it first")
    env, local_rank = (env, None) if env else launched_as()
    strategy = LocalRankStrategy() if strategy is None else strategy
    settings = checked_settings(strategy, capacity, reserve, replicas, metrics_port)
    timeout, port = checked_timeout(timeout), check_port("monarch_port", monarch_port)
    _check_transport(transport, strategy, local_rank is None and _is_spread(env))
    if isinstance(rendezvous_timeout, timedelta):
        rendezvous_timeout = rendezvous_timeout.total_seconds()
    seconds = check_seconds("rendezvous_timeout", rendezvous_timeout)
    await until_stopped(store_name)
    # Shielded, so that a cancellation need not wait for a master that does not answer.
    meeting = await asyncio.shield(in_thread(Rendezvous, env, store_name, seconds))
    has_started = False
    try:
        if local_rank is not None:
            env = await meeting.count_node(local_rank)
            _check_transport(transport, strategy, _is_spread(env))
        if _is_spread(env):
            check_monarch_scheme(transport)
        if env.local_rank == 0:
            check_can_start()
            from meshstore_actors import launch

            node = await meeting.node_rank()
            ip = await meeting.own_ip() if _is_spread(env) else None
            interface = interfaces.from_environment(ip)
            if ip and interface and transport != "ipc":
                open_monarch(
                    transport, ip if interfaces.is_wildcard(interface.bind) else interface.bind
                )
                launch.outlast_pauses()
            count = _volumes_on_node(strategy, env)
            volumes = await launch.place(count, None, custom_volume_id(strategy), interface)
            if env.rank == 0:
                started = await launch.start(
                    store_name, settings, timeout, volumes, interface, port
                )
                has_started = True
                meeting.post("address", addresses.to_text(started))
            elif volumes:
                first = node if isinstance(strategy, HostStrategy) else env.rank
                await launch.extend(await _address(meeting), volumes, first)
                has_started = True
                meeting.count("nodes")
        address = await _address(meeting)
        meeting.count("ready")
        await meeting.until(lambda: meeting.count("ready", 0) == env.world_size, "all ranks")
        await bridge.run(stores.join(Joined(address, is_foreign=False)))
    except Exception as error:
        with contextlib.suppress(StoreError):
            if meeting.peek("failure") is None:
                meeting.post("failure", f"rank {env.rank} could not start the store: {error}")
        if has_started:
            await launch.stop(store_name)
        raise
    shutdown_hooks[store_name] = partial(_shut_down, meeting, env, store_name, has_started)


async def _address(meeting: Rendezvous) -> Address:
    return addresses.parse(await meeting.until(lambda: meeting.peek("address"), "rank 0"))


async def _shut_down(meeting: Rendezvous, env: SPMDEnv, store_name: str, has_started: bool) -> None:
    """No volume stops while a rank may still read from it, unless its own rank has failed.

    A rank that is handling an exception must not wait here: the others may be stuck in a
    collective with it, and would stay so until it exits. Nor may it just stop its volumes, as it
    may yet recover. So it leaves the wait to a thread, which gives up if the process is failing.
    """
    error = bridge.callers_exception()
    if isinstance(error, SystemExit) and not error.code:
        error = None
    leaving = _leave(meeting, env, store_name, has_started, _Fate(error))
    if error is None:
        await leaving
    elif not has_started or has_main_ended():
        await _quietly(leaving, store_name)
    else:
        thread = stopping[store_name] = threading.Thread(
            target=contextvars.copy_context().run,
            args=(asyncio.run, _quietly(leaving, store_name)),
            name="meshstore-shutdown",
            daemon=False,  # a rank that recovers and exits still serves the others until they end
        )
        thread.start()


class _Fate:
    """Tells whether this process is exiting because it has failed."""

    def __init__(self, error: BaseException | None) -> None:
        self._error = error
        self._traceback = None if error is None else error.__traceback__
        self._deadline: float | None = None

    def has_failed(self) -> bool:
        if not has_main_ended():
            return False
        if hasattr(sys, "last_value") or isinstance(self._error, SystemExit):
            return True  # Python has printed an uncaught exception, or the exit code is not 0
        # A traceback grows with each function that its exception leaves.
        if self._error is None or self._error.__traceback__ is self._traceback:
            return False
        # It was caught further out, most likely by a launcher such as Hydra or `mp.spawn`, which
        # reports it and exits. Python does not tell us the exit code, so allow a moment.
        self._deadline = self._deadline or time.monotonic() + GRACE_SECONDS
        return time.monotonic() > self._deadline


async def _leave(
    meeting: Rendezvous, env: SPMDEnv, store_name: str, has_started: bool, fate: _Fate
) -> None:
    async def until(name: str, count: int, what: str) -> None:
        await meeting.until(lambda: meeting.count(name, 0) >= count or fate.has_failed(), what)

    try:
        meeting.count("done")
        if has_started:
            await until("done", env.world_size, "all ranks")
            if env.rank:
                meeting.count("left")
            else:  # it may host the rendezvous store, which the other nodes still poll
                await until("left", meeting.count("nodes", 0), "all nodes")
    finally:
        if has_started and not has_monarch_ended():
            from meshstore_actors import launch

            await launch.stop(store_name)


async def _quietly(leaving: Awaitable[None], store_name: str) -> None:
    """An error of ours must not take the place of the one that the caller is handling."""
    try:
        await leaving
    except StoreError as error:
        logger.warning("store %r was not shut down by all ranks together: %s", store_name, error)


def _is_spread(env: SPMDEnv) -> bool:
    return env.world_size > env.local_world_size


def _volumes_on_node(strategy: TorchStoreStrategy, env: SPMDEnv) -> int:
    if isinstance(strategy, ControllerStorageVolumes):
        return 0 if env.rank else 1
    return 1 if isinstance(strategy, HostStrategy) else env.local_world_size


def _check_transport(transport: str, strategy: TorchStoreStrategy, is_spread: bool) -> None:
    if transport not in _SCHEMES:
        raise InvalidValueError(f"transport must be one of {_SCHEMES}, got {transport!r}")
    kind = strategy.default_transport_type
    by_monarch = kind in (TransportType.MonarchRPC, TransportType.MonarchRDMA)
    if by_monarch and is_spread and transport == "ipc":
        raise InvalidValueError(f'{kind.name} between nodes needs transport="tcp" or "tls"')
