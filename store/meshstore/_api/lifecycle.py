"""Starting, joining and stopping stores.

`meshstore_actors.launch` is imported inside the functions that need it, because a process that only
joins a store needs none of the service.
"""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec.structs import replace

from meshstore._arguments import DEFAULT_STORE, check_count, check_store_name
from meshstore._process import is_monarch_job, job_context, may_drive_stores
from meshstore._tensors.client import bridge, stores
from meshstore._tensors.client.joined import Joined
from meshstore.strategy import LocalRankStrategy, TorchStoreStrategy
from meshstore_core import addresses
from meshstore_core.addresses import store_label
from meshstore_core.errors import InvalidTypeError, InvalidValueError
from meshstore_core.messages.records import Address

from .clients import ClientType, registered
from .settings import (
    check_can_start,
    checked_allow_pickle,
    checked_settings,
    checked_timeout,
    custom_volume_id,
    own_choices,
)

# For each store that `initialize_spmd` started, the function with which `shutdown` stops it.
shutdown_hooks: dict[str, Callable[[], Awaitable[None]]] = {}
os.register_at_fork(after_in_child=shutdown_hooks.clear)

# The threads that are still stopping such stores, after a `shutdown` that did not wait.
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
    allow_pickle: bool = False,
    client_type: ClientType = ClientType.LOCAL,
) -> None:
    """Start a store that lives as long as this program or Monarch job.

    **One process calls it**: a plain script, or the driver of a Monarch job. Every actor of that
    job can then use the store with no further setup, and other programs can `connect` to it. Under
    torchrun or srun, call `initialize_spmd` on every rank instead. For a store that outlives its
    jobs, run `meshstore serve`. In a program without an event loop, call
    `meshstore.sync.initialize`.

    The controller and each volume get a process of their own. The variables `MESHSTORE_BIND`,
    `MESHSTORE_ADVERTISE` and `MESHSTORE_PORTS` choose the addresses that they listen on. Traffic
    between hosts is encrypted, unless `MESHSTORE_ENCRYPT=0` is set for this call.

    Args:
        num_storage_volumes: How many volumes to start. By default there is one for each rank of
            `mesh`, or one in all if there is no mesh.
        strategy: Picks the volume that takes each client's puts, and the transport. The default is
            `LocalRankStrategy()`.
        store_name: The name by which later calls refer to this store. The default is
            `DEFAULT_TORCHSTORE_NAME`, for which `"torchstore"` is another spelling.
        mesh: A Monarch proc mesh or host mesh, over whose hosts the volumes are spread. By default
            they run on this host.
        capacity: The most bytes that each volume holds, as an int or as text: `"8GiB"` is 8 * 1024³
            and `"8 GB"` is 8 * 1000³. By default a host's volumes share 75% of its memory, or of
            its container's.
        reserve: How many bytes each volume faults in at the start and keeps, written like
            `capacity`. This makes the first put as fast as later ones.
        replicas: How many copies of each value to keep, on different hosts if there are several.
            With one copy, a value is lost if its volume dies.
        timeout: How many seconds a call to this store may go without progress before it raises
            `DeadlineError`.
        metrics_port: A port on which to serve Prometheus metrics. It needs `prometheus-client`.
        allow_pickle: Let gets in this job return objects that are not plain data, such as
            instances of your own classes. Everyone who has the store's address can then run code
            there.
        client_type: For TorchStore's programs. With `ClientType.ROUTING`, the `writers` of
            `put_state_dict` defaults to the size of `mesh`.

    Raises:
        InvalidValueError: A store of this name is already running, or a setting is out of range.
        UnavailableError: The store's processes could not be started or reached, or the caller is a
            forked process.

    Example:
        >>> await ts.initialize(num_storage_volumes=2, capacity="1GiB")
        >>> [volume.capacity for volume in (await ts.usage()).volumes]
        [1073741824, 1073741824]
        >>> await ts.shutdown()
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
    own = own_choices(strategy, allow_pickle)
    check_can_start()
    await until_stopped(store_name)
    if await bridge.run(stores.is_joined(store_name)):
        raise InvalidValueError(
            f"{store_label(store_name)} is already running, and this process is connected to it; "
            "use that store, or pass another store_name"
        )
    from meshstore_actors import launch

    in_job = is_monarch_job()
    volumes = await launch.place(count, mesh, custom_volume_id(strategy), None, in_job=in_job)
    await bridge.run(_adopt(await launch.start(store_name, settings, seconds, volumes, own=own)))


async def connect(
    address: str | os.PathLike[str] | None = None,
    *,
    store_name: str = DEFAULT_STORE,
    allow_pickle: bool = False,
) -> None:
    """Join a store that another job, or `meshstore serve`, is running.

    **Every process that uses the store calls it once**, so every rank of a torchrun job does. It
    uses no collective. It does not import Monarch, unless the store uses one of Monarch's
    transports.

    If the store restarts, a process that found it by name or by a file moves to the new, empty
    store, and its calls wait for that for up to the old store's `timeout`. A process that was given
    the address as text must connect again with the new text.

    Args:
        address: The text that `address` returns, or the path of a file that holds it, as written by
            `meshstore serve --address-file`. With None, it finds this user's store named
            `store_name` on this host; both programs must then have the same `TMPDIR`.
        store_name: The name by which this process's later calls refer to the store.
        allow_pickle: Let gets in this process return objects that are not plain data, such as
            instances of your own classes. Everyone who has the store's address can then run code
            there. Monarch's two transports need it too.

    Raises:
        UnavailableError: No such store is running, or it cannot be reached. The call does not wait
            for a store to start.
        InvalidValueError: `address` is not a meshstore address, several stores on this host have
            that name, or this process already uses `store_name` for another store.

    Example:
        In the job that runs the store:

        >>> from pathlib import Path
        >>> await ts.put("step", 7)
        1
        >>> Path("store.txt").touch(mode=0o600)  # the address holds the store's secret
        >>> _ = Path("store.txt").write_text(await ts.address())

        In another job:

        >>> await ts.connect("store.txt", store_name="trainer")
        >>> await ts.get("step", store_name="trainer")
        7
        >>> await ts.shutdown("trainer")  # only disconnects
    """
    store_name = check_store_name(store_name)
    if address is not None and not isinstance(address, str | os.PathLike):
        raise InvalidTypeError(
            f"address must be text, a path or None, not {type(address).__name__}"
        )
    allow_pickle = checked_allow_pickle(allow_pickle)
    if address is None:
        joined = Joined.by_name(store_name, allow_pickle)
    else:
        joined = Joined.by_address(os.fspath(address), store_name, allow_pickle)
    await bridge.run(stores.join(joined))


async def address(*, store_name: str = DEFAULT_STORE) -> str:
    """Return the text with which another job can `connect` to a store.

    Any process that uses the store may call it. **The text holds the store's secret**: whoever has
    it can read and change everything in the store, so keep it out of logs. A store that a job runs
    for itself also opens that job's files for them, so give others only a standing store's address.

    Args:
        store_name: The store whose address you want.

    Returns:
        The address, which starts with `meshstore://`.

    Example:
        >>> await ts.address()
        'meshstore://...'
    """
    return addresses.to_text((await bridge.run(stores.connection_to(store_name))).address)


async def shutdown(store_name: str = DEFAULT_STORE) -> None:
    """Stop a store and free its memory, or disconnect from a store that another job runs.

    Who calls it, and what it does, depend on how the store was reached:

    - After `initialize`, one process calls it, and the store stops.
    - After `initialize_spmd`, **every rank must call it**, and no volume stops until all have. A
      rank that calls it while handling an exception, as in a `finally` block, does not wait for the
      others, so the exception is reported at once.
    - After `connect`, it only disconnects this process. The store keeps running.

    It does nothing if there is no such store. The contents of a stopped store are gone, so `save`
    whatever you need first.

    Args:
        store_name: The store to stop or leave.

    Raises:
        DeadlineError: After `initialize_spmd`, some rank did not call it within
            `rendezvous_timeout`.

    Example:
        >>> try:
        ...     await ts.put("step", 7)
        ... finally:
        ...     await ts.shutdown()
        1
    """
    store_name = check_store_name(store_name)
    was_joined = await bridge.run(_leave(store_name))
    registered.pop(store_name, None)
    if hook := shutdown_hooks.pop(store_name, None):
        await hook()
    elif _is_stopping(store_name):
        return  # other ranks may still be reading
    elif not was_joined and may_drive_stores():
        await stop_started(store_name)


async def stop_started(store_name: str) -> None:
    """Stop the processes that this process, or its Monarch job, runs for a store."""
    from meshstore_actors import launch

    context = job_context()
    stopping = launch.stop(store_name, in_job=context is not None)
    await asyncio.get_running_loop().create_task(stopping, context=context)


async def until_stopped(store_name: str) -> None:
    """Wait until an earlier `shutdown` has finished in the background, so that the name is free."""
    while _is_stopping(store_name):
        await asyncio.sleep(POLL_SECONDS)


def _is_stopping(store_name: str) -> bool:
    return store_name in stopping and stopping[store_name].is_alive()


async def _adopt(address: Address) -> None:
    """Connect to a store that this process has just started. Runs on the client's event loop."""
    await stores.adopt(address).link()


async def _leave(store_name: str) -> bool:
    """Disconnect, and tell whether this process had joined the store. Runs on the client's loop."""
    return stores.leave(store_name)
