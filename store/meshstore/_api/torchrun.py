"""`initialize_spmd`: a store for a job that torchrun or srun started.

Such a job has no driver, so its ranks start the store together. They coordinate through the job's
`TCPStore` (see `Rendezvous`), and need no process group:

1. The first rank of each node starts that node's volumes.
2. Rank 0 starts the controller, and posts its address, sealed for each rank (see `handover.py`).
3. The first rank of each other node adds its volumes to that controller.
4. Every rank waits until all are ready, and then connects.

A rank that fails posts its error, so that the others raise it and do not wait for their timeout.

Stopping is the harder half. A node's volumes stop with the rank that started them, so that rank
must wait until no other rank can still be reading. But a rank that has failed must not wait, since
the others may be stuck in a collective with it. `_shut_down` tells the two cases apart.
"""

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
from msgspec import structs

from meshstore._arguments import DEFAULT_STORE, check_port, check_seconds, check_store_name
from meshstore._process import open_monarch
from meshstore._tensors.client import bridge, stores
from meshstore._tensors.client.joined import Joined
from meshstore.spmd import SPMDEnv, _env_number, _env_text
from meshstore.strategy import (
    ControllerStorageVolumes,
    HostStrategy,
    LocalRankStrategy,
    TorchStoreStrategy,
)
from meshstore.transport import TransportType
from meshstore_core import handover
from meshstore_core.addresses import store_label
from meshstore_core.errors import DeadlineError, InvalidValueError, StoreError, UnavailableError
from meshstore_core.exiting import has_main_ended
from meshstore_core.messages.records import Address
from meshstore_core.net import interfaces, sockets
from meshstore_core.workers import in_thread

from .lifecycle import POLL_SECONDS, shutdown_hooks, stop_started, stopping, until_stopped
from .settings import (
    check_can_start,
    check_monarch_scheme,
    checked_settings,
    checked_timeout,
    custom_volume_id,
    own_choices,
)

logger = logging.getLogger("meshstore")

GRACE_SECONDS = 5.0  # how long an exiting rank that may have failed still serves the others

Result = TypeVar("Result")

_SCHEMES = ("ipc", "tcp", "tls")

# How often this process has started each store, so that each start uses fresh `TCPStore` keys.
_meetings: Counter[str] = Counter()

# Slurm's names for torchrun's variables.
_SLURM = {"RANK": "SLURM_PROCID", "LOCAL_RANK": "SLURM_LOCALID", "WORLD_SIZE": "SLURM_NTASKS"}


def launched_as() -> tuple[SPMDEnv, int | None]:
    """This process's place in the job, from the launcher's environment variables.

    Returns the place, and None if it is final. srun does not say how many ranks a node has. In that
    case the place describes a rank that is alone on its node, and the second result is the real
    local rank, which the caller passes to `Rendezvous.count_node` to get the real place.
    """
    if "LOCAL_WORLD_SIZE" in os.environ:
        return SPMDEnv.from_env(), None
    rank, local_rank, size = map(_launcher_number, _SLURM)
    master = _env_text("MASTER_ADDR"), _env_number("MASTER_PORT")
    return SPMDEnv(rank, 0, size, 1, *master), local_rank


def _launcher_number(name: str) -> int:
    if name not in os.environ and _SLURM[name] in os.environ:
        return _env_number(_SLURM[name])
    return _env_number(name)


class Rendezvous:
    """Values and counters that the ranks share, kept in the job's `TCPStore`."""

    def __init__(self, env: SPMDEnv, store_name: str, seconds: float) -> None:
        """Block until the `TCPStore` answers and, if torchrun hosts it, the ranks have met."""
        self._env = env
        self._seconds = seconds
        _meetings[store_name] += 1
        self._prefix = f"meshstore/{_meetings[store_name]}/{store_name}/"
        agent_is_host = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        is_host = env.rank == 0 and not agent_is_host
        try:
            self._store = dist.TCPStore(  # type: ignore[attr-defined]
                env.master_addr,
                env.master_port,
                is_master=is_host,
                timeout=timedelta(seconds=seconds),
                wait_for_workers=False,
                multi_tenant=True,  # a process group may use the same port, earlier or later
            )
        except RuntimeError as error:
            raise DeadlineError(
                f"rank {env.rank} cannot reach the job's TCPStore at {env.master_addr}:"
                f"{env.master_port}; check MASTER_ADDR and MASTER_PORT, and that rank 0 is "
                f"running. The error was: {error}"
            ) from None
        if agent_is_host:
            self._prefix += self._agree_on_run() + "/"

    def _agree_on_run(self) -> str:
        """Agree on a unique name for this run, since the agent's store keeps earlier runs' values.

        The restart count cannot serve, as it differs between nodes. So rank 0 makes up a name, and
        posts it together with the number of ranks that have ever asked for one. A rank that is
        included in that number knows that the name was posted after it asked, and so belongs to
        this run.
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
        """Add to a shared counter, and return its new value. With `add=0` it only reads."""
        return int(self._ask(self._store.add, self._prefix + name, add))

    def peek(self, name: str) -> str | None:
        """The text that was posted under `name`, or None if there is none yet."""
        if not self._ask(self._store.check, [self._prefix + name]):
            return None
        return str(self._ask(self._store.get, self._prefix + name).decode())

    async def until(self, ready: Callable[[], Result | None], what: str) -> Result:
        """Poll until `ready` gives a true value. Raise if a rank fails, or time runs out."""
        deadline = time.monotonic() + self._seconds
        while not (result := ready()):
            if failure := self.peek("failure"):
                raise StoreError(failure)
            if time.monotonic() > deadline:
                raise self._too_late(what)
            await asyncio.sleep(POLL_SECONDS)
        return result

    async def barrier(self, name: str) -> None:
        self.count(name)
        await self.until(lambda: self.count(name, 0) == self._env.world_size, "all ranks")

    async def count_node(self, local_rank: int) -> SPMDEnv:
        """Count the ranks on this node, if the launcher did not say. Every rank must call it."""
        env, node = self._env, f"ranks from/{self._env.rank - local_rank}"
        self.count(node)
        await self.barrier("counted")
        try:
            self._env = replace(env, local_rank=local_rank, local_world_size=self.count(node, 0))
        except InvalidValueError:
            raise InvalidValueError(
                f"rank {env.rank} has local rank {local_rank}, but each node's ranks must be "
                "numbered consecutively; under srun, pass --distribution=block"
            ) from None
        return self._env

    async def node_rank(self) -> int:
        """This node's index. The first rank of every node must call it.

        Nodes may differ in size, so the index cannot be computed from the rank. Each node tells the
        next.
        """
        env = self._env
        own = 0
        if env.rank:
            own = int(await self.until(lambda: self.peek(f"node/{env.rank}"), "a node"))
        self.post(f"node/{env.rank + env.local_world_size}", str(own + 1))
        return own

    async def own_ip(self) -> str:
        """An address of this node that the others can reach. Every node's first rank must call it.

        `MASTER_ADDR` may be a name that resolves to loopback on the master itself, so the master
        learns its address from another node. It may also be a service or NAT address that belongs
        to no node. The master then uses the address of its own route to that other node.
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

    async def hand_out(self, address: Address, job_secret: bytes | None) -> None:
        """On rank 0: seal the address for each of the others, which call `receive`."""
        for rank in range(1, self._env.world_size):
            key = await self.until(partial(self.peek, f"key/{rank}"), f"rank {rank}")
            sealed = handover.seal(address, bytes.fromhex(key), job_secret)
            self.post(f"address/{rank}", sealed.hex())

    async def receive(self, job_secret: bytes | None) -> Address:
        rank, recipient = self._env.rank, handover.Recipient(job_secret)
        self.post(f"key/{rank}", recipient.public_key.hex())
        sealed = await self.until(lambda: self.peek(f"address/{rank}"), "rank 0")
        return recipient.open(bytes.fromhex(sealed))

    def _too_late(self, what: str) -> DeadlineError:
        return DeadlineError(
            f"rank {self._env.rank} waited {self._seconds:g} s for {what}; check that every rank "
            "makes this call, and that none has failed. The rendezvous_timeout of "
            "ts.initialize_spmd sets how long ranks wait for each other."
        )

    def _ask(self, method: Callable[..., Any], *args: object) -> Any:
        try:
            return method(*args)
        except RuntimeError as error:
            raise UnavailableError(
                "lost the connection to the job's TCPStore, most likely because rank 0 or "
                f"torchrun has exited: {error}"
            ) from None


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
    allow_pickle: bool = False,
) -> None:
    """Start a store from inside a torchrun or srun job.

    **Every rank must call it**, with the same arguments, and every rank must later call `shutdown`.
    It returns once all ranks can use the store. No process group is needed. The store ends with the
    job; for one that survives a crash of the job, run `meshstore serve` and `connect` to it. In a
    program without an event loop, call `meshstore.sync.initialize_spmd`.

    Each rank gets a volume on its own node. With `HostStrategy` each node gets one, and with
    `ControllerStorageVolumes` the job gets one.

    Rank 0 passes the store's secret to the others by a key exchange through torch's rendezvous.
    That trusts whoever can write to `MASTER_PORT`, as a process group does. To trust nobody there,
    give every rank the same 32 or more random characters in `MESHSTORE_SECRET`, or in a file of
    mode 0600 that `MESHSTORE_SECRET_FILE` names.

    Args:
        strategy: Picks the volume that takes each rank's puts, and the transport. The default is
            `LocalRankStrategy()`.
        store_name: The name by which later calls refer to this store.
        env: This process's place in the job. By default it is read from the launcher's variables,
            as by `SPMDEnv.from_env()`. If `LOCAL_WORLD_SIZE` is not set, as under srun, the ranks
            count each other, and Slurm's variables stand in for `RANK`, `LOCAL_RANK` and
            `WORLD_SIZE`.
        rendezvous_timeout: How long a rank waits for the others, here and in `shutdown`, as a
            `timedelta` or in seconds.
        transport: Monarch's own transport: `"ipc"`, `"tcp"` or `"tls"`. The default also works on
            several nodes, which talk over meshstore's own sockets. Only `TransportType.MonarchRPC`
            and `MonarchRDMA` between nodes need one of the others.
        monarch_port: The controller's port in a job of several nodes. If it is taken, any free port
            is used.
        capacity: The most bytes that each volume holds, such as `"8GiB"`. By default a node's
            volumes share 75% of its memory, or of its container's.
        reserve: How many bytes each volume faults in at the start and keeps. This makes the first
            put as fast as later ones.
        replicas: How many copies of each value to keep, on different nodes if there are several.
        timeout: How many seconds a call to this store may go without progress before it raises
            `DeadlineError`.
        metrics_port: A port on which to serve Prometheus metrics. It needs `prometheus-client`.
        allow_pickle: Let gets in this job return objects that are not plain data, such as
            instances of your own classes. Everyone who has the store's address can then run code
            there.

    Raises:
        InvalidValueError: The launcher's variables are missing or inconsistent, a store of this
            name is already running, or a setting is out of range.
        DeadlineError: Some rank did not make this call within `rendezvous_timeout`.
        StoreError: Another rank failed to start the store. The message gives its error.

    Example:
        On every rank of `torchrun --nproc-per-node 8 train.py`:

        >>> import os
        >>> await ts.initialize_spmd()
        >>> try:
        ...     await ts.put(f"rollouts/{os.environ['RANK']}", torch.ones(2))
        ... finally:
        ...     await ts.shutdown()
        1
    """
    store_name = check_store_name(store_name)
    if store_name in shutdown_hooks:
        raise InvalidValueError(
            f"{store_label(store_name)} is already running in this job; use that store, or pass "
            "another store_name"
        )
    env, local_rank = (env, None) if env else launched_as()
    strategy = LocalRankStrategy() if strategy is None else strategy
    settings = checked_settings(strategy, capacity, reserve, replicas, metrics_port)
    own = own_choices(strategy, allow_pickle)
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
        job_secret = handover.job_secret()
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
            address = await launch.start(
                store_name, settings, timeout, volumes, interface, port, own
            )
            has_started = True
            await meeting.hand_out(address, job_secret)
        else:
            # Code must not come from the rendezvous, so each rank keeps its own choices.
            address = structs.replace(await meeting.receive(job_secret), own=own)
            if env.local_rank == 0 and volumes:
                first = node if isinstance(strategy, HostStrategy) else env.rank
                await launch.extend(address, volumes, first)
                has_started = True
                meeting.count("nodes")
        await meeting.barrier("ready")
        await bridge.run(stores.join(Joined(address, is_foreign=False)))
        meeting.count("joined")
        if has_started:  # it may fail and stop its volumes as soon as it returns
            await meeting.until(lambda: meeting.count("joined", 0) == env.world_size, "all ranks")
    except Exception as error:
        with contextlib.suppress(StoreError):
            if meeting.peek("failure") is None:
                meeting.post("failure", f"rank {env.rank} could not start the store: {error}")
        if has_started:
            await stop_started(store_name)
        raise
    shutdown_hooks[store_name] = partial(_shut_down, meeting, env, store_name, has_started)


async def _shut_down(meeting: Rendezvous, env: SPMDEnv, store_name: str, has_started: bool) -> None:
    """Stop this rank's volumes once no rank can still read from them, or once this rank has failed.

    A rank that is handling an exception must not wait here: the others may be stuck in a collective
    with it, and would stay stuck until it exits. Nor may it just stop its volumes, since it may
    still recover. So it leaves the wait to a thread, which gives up if the process turns out to be
    failing.
    """
    error = sys.exception()
    if isinstance(error, SystemExit) and not error.code:
        error = None
    leaving = _leave(meeting, env, store_name, has_started, _ExitWatcher(error))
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


class _ExitWatcher:
    """Tells whether this process is exiting because of an error."""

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
    meeting: Rendezvous, env: SPMDEnv, store_name: str, has_started: bool, watcher: _ExitWatcher
) -> None:
    """Report that this rank is done. If it runs volumes, wait for the others and then stop them."""

    async def until(name: str, count: int, what: str) -> None:
        await meeting.until(lambda: meeting.count(name, 0) >= count or watcher.has_failed(), what)

    try:
        meeting.count("done")
        if has_started:
            await until("done", env.world_size, "all ranks")
            if env.rank:
                meeting.count("left")
            else:  # it may host the rendezvous store, which the other nodes still poll
                await until("left", meeting.count("nodes", 0), "all nodes")
    finally:
        if has_started:
            await stop_started(store_name)


async def _quietly(leaving: Awaitable[None], store_name: str) -> None:
    """Only log a shutdown error, so that it does not hide the one that the caller is handling."""
    try:
        await leaving
    except StoreError as error:
        logger.warning(
            "this rank left %s before all others had: %s", store_label(store_name), error
        )


def _is_spread(env: SPMDEnv) -> bool:
    """Whether the job runs on more than one node."""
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
        raise InvalidValueError(
            f"TransportType.{kind.name} cannot reach other nodes over Monarch's ipc transport; "
            'pass transport="tls", or "tcp" on a network that you trust'
        )
