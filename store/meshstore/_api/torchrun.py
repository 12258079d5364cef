"""A store for a job that torchrun started: each node's first rank runs that node's volumes."""

import asyncio
import contextlib
from datetime import timedelta
from functools import partial

from meshstore_core import addresses
from meshstore_core.errors import InvalidValueError, StoreError
from meshstore_core.messages.records import Address

from .._arguments import DEFAULT_STORE, check_key, check_port, check_seconds
from .._client import bridge, stores
from .._process import open_monarch
from ..spmd import SPMDEnv
from ..strategy import ControllerStorageVolumes, HostStrategy, LocalRankStrategy, TorchStoreStrategy
from ..transport import TransportType
from .lifecycle import farewells
from .rendezvous import Rendezvous
from .settings import (
    check_can_start,
    check_certificates,
    checked_settings,
    checked_timeout,
    custom_volume_id,
)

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
    """Start a store from every rank of a torchrun job. Every rank must later call `shutdown`.

    There is a volume for each rank, or with `HostStrategy` for each node. `transport` is Monarch's
    own, and only `MonarchRPC` and `MonarchRDMA` between nodes need "tcp" or "tls". On several
    nodes the controller listens on `monarch_port`, or on any port if that is taken.
    """
    check_key(store_name, "store_name")
    if store_name in farewells:
        raise InvalidValueError(f"store {store_name!r} is already running; ts.shutdown it first")
    env = env or SPMDEnv.from_env()
    strategy = LocalRankStrategy() if strategy is None else strategy
    settings = checked_settings(strategy, capacity, reserve, replicas, metrics_port)
    timeout, port = checked_timeout(timeout), check_port("monarch_port", monarch_port)
    is_spread = env.world_size > env.local_world_size
    _check_transport(transport, strategy, is_spread)
    if isinstance(rendezvous_timeout, timedelta):
        rendezvous_timeout = rendezvous_timeout.total_seconds()
    seconds = check_seconds("rendezvous_timeout", rendezvous_timeout)
    meeting = await asyncio.to_thread(Rendezvous, env, store_name, seconds)
    has_started = False
    try:
        if is_spread and transport == "tls":
            check_certificates()
        if env.local_rank == 0:
            check_can_start()
            from meshstore_actors import launch

            node = await meeting.node_rank()
            ip = await meeting.own_ip() if is_spread else None
            if ip and transport != "ipc":
                open_monarch(transport, ip)
            count = _volumes_on_node(strategy, env)
            volumes = await launch.place(count, None, custom_volume_id(strategy), ip)
            if env.rank == 0:
                tcp = (ip, port) if ip else None
                started = await launch.start(store_name, settings, timeout, volumes, tcp)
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
        await bridge.run(stores.join(store_name, address))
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
    """No volume stops while a rank may still read from it."""
    try:
        meeting.count("done")
        if has_started:
            await meeting.until(lambda: meeting.count("done", 0) == env.world_size, "all ranks")
            if env.rank:
                meeting.count("left")
            else:  # it may host the rendezvous store, which the other nodes still poll
                others = meeting.count("nodes", 0)
                await meeting.until(lambda: meeting.count("left", 0) >= others, "all nodes")
    finally:
        if has_started:
            from meshstore_actors import launch

            await launch.stop(store_name)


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
