"""Starting and stopping stores.

`launch` is imported on use: importing Monarch sets an environment variable.
"""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec.structs import replace

from meshstore_core import addresses
from meshstore_core.errors import InvalidTypeError, InvalidValueError
from meshstore_core.messages.records import Address

from .._arguments import (
    DEFAULT_STORE,
    check_count,
    check_store_name,
)
from .._client import bridge, stores
from .._client.joined import Joined
from .._process import has_monarch_ended, monarch_context
from ..strategy import LocalRankStrategy, TorchStoreStrategy
from .clients import ClientType, registered
from .settings import (
    check_can_start,
    checked_settings,
    checked_timeout,
    custom_volume_id,
)

# How `shutdown` stops a store that `initialize_spmd` started.
shutdown_hooks: dict[str, Callable[[], Awaitable[None]]] = {}
os.register_at_fork(after_in_child=shutdown_hooks.clear)

# The threads that stop such stores where `shutdown` did not wait for the other ranks.
stopping: dict[str, threading.Thread] = {}

POLL_SECONDS = 0.02


async def initialize(
    num_storage_volumes: int | None = None,
    strategy: TorchStoreStrategy | None = None,
    store_name: str = DEFAULT_STORE,
    mesh: Any = None,
    *,
    capacity: int | str | None = None,
    reserve: int | str = 0,
    replicas: int = 1,
    timeout: float = 60.0,
    metrics_port: int | None = None,
    client_type: ClientType = ClientType.LOCAL,
) -> None:
    """Start a store in this Monarch job. Every actor of the job can then use it by its name.

    Volumes get processes of their own, on the hosts of `mesh` or else on this one; by default
    one for each of its ranks. Each holds at most `capacity` bytes, and faults `reserve` bytes
    in ahead of time. A call fails after `timeout` seconds without progress.
    """
    store_name = check_store_name(store_name)
    strategy = LocalRankStrategy() if strategy is None else strategy
    settings = checked_settings(strategy, capacity, reserve, replicas, metrics_port)
    if not isinstance(client_type, ClientType):
        raise InvalidTypeError(f"client_type must be a ClientType, got {client_type!r}")
    if client_type is ClientType.ROUTING and hasattr(mesh, "size"):
        settings = replace(settings, default_writers=mesh.size())
    count = num_storage_volumes
    count = None if count is None else check_count("num_storage_volumes", count)
    seconds = checked_timeout(timeout)
    check_can_start()
    await until_stopped(store_name)
    if await bridge.run(stores.is_joined(store_name)):
        raise InvalidValueError(
            f"store {store_name!r} is already running, and this process is connected to it; "
            "await ts.shutdown first, or pass another store_name"
        )
    from meshstore_actors import launch

    volumes = await launch.place(count, mesh, custom_volume_id(strategy), None)
    await bridge.run(_adopt(await launch.start(store_name, settings, seconds, volumes)))


async def connect(
    address: str | os.PathLike[str] | None = None, *, store_name: str = DEFAULT_STORE
) -> None:
    """Use a store that another job or `meshstore serve` runs, under the name `store_name`.

    If the store restarts, a process that found it by name or by a file follows it: calls wait for
    the new, empty store for up to the old one's `timeout`. Joining does not import Monarch, unless
    the store names one of Monarch's transports.

    Args:
        address: The text that `ts.address()` gives, or a file with it. None finds this user's
            store of that name on this host.
        store_name: What this process calls the store.

    Raises:
        UnavailableError: No such store runs, or it cannot be reached. This call does not wait.
        InvalidValueError: `address` is none, or the name already means another store.

    Example::

        await ts.connect("~/store.txt")  # as `meshstore serve --address-file` wrote it
        await ts.get_state_dict("policy", model)
    """
    store_name = check_store_name(store_name)
    if address is not None and not isinstance(address, str | os.PathLike):
        raise InvalidTypeError(
            f"address must be text, a path or None, not {type(address).__name__}"
        )
    if address is None:
        joined = Joined.by_name(store_name)
    else:
        joined = Joined.by_address(os.fspath(address), store_name)
    await bridge.run(stores.join(joined))


async def address(*, store_name: str = DEFAULT_STORE) -> str:
    """The text with which another job can `connect`. It holds the store's secret."""
    return addresses.to_text((await bridge.run(stores.connection_to(store_name))).address)


async def shutdown(store_name: str = DEFAULT_STORE) -> None:
    """Stop a store and return its memory; after `connect`, only disconnect from it.

    Does nothing if there is no such store. After `initialize_spmd` every rank must call it, and
    the volumes stay until all have. A rank that calls it while it handles an exception, as in a
    `finally` block, does not wait for the others, so the exception is reported at once.
    """
    store_name = check_store_name(store_name)
    was_joined = await bridge.run(_leave(store_name))
    registered.pop(store_name, None)
    if hook := shutdown_hooks.pop(store_name, None):
        await hook()
    elif _is_stopping(store_name):
        return  # other ranks may still be reading
    elif not was_joined and not has_monarch_ended() and (context := monarch_context()) is not None:
        from meshstore_actors import launch

        await context.run(asyncio.ensure_future, launch.stop(store_name))


async def until_stopped(store_name: str) -> None:
    """Wait for an earlier `shutdown` to finish, so that the name is free."""
    while _is_stopping(store_name):
        await asyncio.sleep(POLL_SECONDS)


def _is_stopping(store_name: str) -> bool:
    return store_name in stopping and stopping[store_name].is_alive()


async def _adopt(address: Address) -> None:
    await stores.adopt(address).link()


async def _leave(store_name: str) -> bool:
    return stores.leave(store_name)
