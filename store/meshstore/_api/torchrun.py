"""A store for a job that torchrun started: each node's first rank runs that node's volumes."""

import asyncio
import contextlib
import contextvars
import logging
import sys
import threading
import time
from collections.abc import Awaitable
from datetime import timedelta
from functools import partial

from meshstore_core import addresses
from meshstore_core.errors import InvalidValueError, StoreError
from meshstore_core.exiting import has_main_ended
from meshstore_core.messages.records import Address
from meshstore_core.net import interfaces
from meshstore_core.workers import in_thread

from .._arguments import DEFAULT_STORE, check_port, check_seconds, check_store_name
from .._client import bridge, stores
from .._client.joined import Joined
from .._process import has_monarch_ended, open_monarch
from ..spmd import SPMDEnv
from ..strategy import ControllerStorageVolumes, HostStrategy, LocalRankStrategy, TorchStoreStrategy
from ..transport import TransportType
from .lifecycle import farewells, stopping, until_stopped
from .rendezvous import Rendezvous, launched_as
from .settings import (
    check_can_start,
    check_monarch_scheme,
    checked_settings,
    checked_timeout,
    custom_volume_id,
)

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
    if store_name in farewells:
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
    farewells[store_name] = partial(_shut_down, meeting, env, store_name, has_started)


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
