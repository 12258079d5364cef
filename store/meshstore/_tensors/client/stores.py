"""Finds a store by its name, and keeps this process's one connection to each store.

A name means the store that `connect` joined under that name, or else the store of that name that
this process or its Monarch job has started. Most callers need only `connection_to` or `on_store`.
The coroutines here run on the client's loop.
"""

import asyncio
import os
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import TypeVar

from meshstore._arguments import check_store_name
from meshstore._process import has_monarch_ended, job_context, may_drive_stores
from meshstore_core import addresses
from meshstore_core.addresses import store_label
from meshstore_core.errors import InvalidValueError, UnavailableError
from meshstore_core.messages.records import Address
from meshstore_core.net.link import Link

from . import forks as forks  # imported for its fork hooks
from .connection import Connection, RestartError
from .joined import POLL_SECONDS, Joined

Result = TypeVar("Result")

DIRECTORY_SECONDS = 60.0  # for the job's driver to list its stores

_connections: dict[str, Connection] = {}
_joined: dict[str, Joined] = {}
# For each name, the secret of its latest store, and whether it has meant another store before.
_secrets: dict[str, tuple[bytes, bool]] = {}
_finding: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
_inherited: list[object] = []

# Held while a part is numbered, even through a restart, so that the store counts each rank's puts
# in the order of the calls.
begin_order: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)


async def connection_to(name: str) -> Connection:
    """Return a linked connection to the store that has this name."""
    connection = _connections.get(name) if isinstance(name, str) else None
    if connection is not None and connection.is_linked and not _finding[name].locked():
        return connection
    while True:
        connection = await find(name)
        try:
            await connection.link()
        except RestartError:
            continue
        return connection


def with_shortcut(name: str) -> Connection | None:
    """Return the connection to a store if it has an open shortcut. Any thread may call it."""
    connection = _connections.get(name) if isinstance(name, str) else None
    if connection is None or connection.shortcut is None or connection.shortcut.is_closed:
        return None
    return connection if connection.is_linked else None


async def on_store(name: str, operation: Callable[[Connection], Awaitable[Result]]) -> Result:
    """Run `operation` on the store. If the store restarts, run it again on the successor."""
    while True:
        try:
            return await operation(await connection_to(name))
        except RestartError:
            continue


async def find(name: str) -> Connection:
    """Return the connection to the store that has this name. It may not be linked yet."""
    name = check_store_name(name)
    async with _finding[name]:  # the lock is fair, so puts keep their order
        connection = _connections.get(name)
        if connection is not None:
            if connection.is_linked or await _is_current(connection.address):
                return connection
            connection.close(has_stopped=True)
            if _connections.get(name) is connection:
                del _connections[name]
        address = await _locate(name)
        return _connections.get(name) or adopt(address)  # `connect` may have come first


async def join(joined: Joined) -> None:
    """Connect to a store that another job runs, under the name in its address."""
    address = joined.address
    name = address.name
    addresses.check_protocol(address)
    # Unlike a later call, this does not wait for a controller that may be restarting.
    (
        await Link.open(f"{store_label(name)}", address.controller, address.secret, address.timeout)
    ).close()
    current = _connections.get(name)
    is_same = current is not None and current.address.secret == address.secret
    if current is not None and current.is_linked and not is_same:
        raise InvalidValueError(
            f"in this process, {store_label(name)} is already another store; pass another "
            "store_name"
        )
    if current is not None and is_same:
        if address.own.allow_pickle and not current.address.own.allow_pickle:
            raise InvalidValueError(
                f"this process already uses {store_label(name)} without allow_pickle; pass that "
                "in the first call, or pass another store_name"
            )
    else:
        _joined[name] = joined
        await adopt(address).link()


async def is_joined(name: str) -> bool:
    """Whether the name means another job's store. A store that is not linked is left first."""
    if name in _joined and not (name in _connections and _connections[name].is_linked):
        leave(name)
    return name in _joined


def joined_as(name: str) -> Joined | None:
    """Return the store that this process has joined under this name, if any."""
    return _joined.get(name)


def is_foreign(name: str) -> bool:
    """Whether another job runs the store, so that it may restart at any time."""
    return name in _joined and _joined[name].is_foreign


def may_return(name: str) -> bool:
    """Whether a store that cannot be reached now is worth waiting for."""
    if name in _joined:
        return _joined[name].can_follow
    return name in _secrets and may_drive_stores() and not has_monarch_ended()


def was_found(name: str) -> bool:
    """Whether this process has ever found a store of this name."""
    return name in _secrets


def last_secret(name: str) -> bytes | None:
    """Return the secret of the store that this name meant when this process last used it."""
    return _secrets[name][0] if name in _secrets else None


def has_restarted(name: str) -> bool:
    """Whether the name has meant another store before, in this process."""
    return name in _secrets and _secrets[name][1]


def leave(name: str) -> bool:
    """Disconnect from a store. Return whether it was another job's."""
    forget(name)
    return _joined.pop(name, None) is not None


def adopt(address: Address) -> Connection:
    """Make the address's name mean this store, in place of any earlier one."""
    forget(address.name)
    secret, had_others = _secrets.get(address.name, (address.secret, False))
    _secrets[address.name] = address.secret, had_others or secret != address.secret
    is_followed = address.name in _joined and _joined[address.name].can_follow
    connection = _connections[address.name] = Connection(address, _is_current, is_followed)
    return connection


def forget(name: str) -> None:
    if connection := _connections.pop(name, None):
        connection.close()


def forget_if_unlinked(name: str) -> None:
    """Drop a connection whose link is down, provided that the store can be found again."""
    can_find_again = name in _joined or may_drive_stores()
    if name in _connections and not _connections[name].is_linked and can_find_again:
        forget(name)


async def _locate(name: str) -> Address:
    """Return the address that a name means. Wait for a joined store that is restarting."""
    while (joined := _joined.get(name)) is not None:
        if await joined.catch_up() and _joined.get(name) is joined:
            return joined.address
        await asyncio.sleep(POLL_SECONDS)
    running = await _running()
    if name in running:
        return running[name]
    if has_monarch_ended():
        raise UnavailableError(
            f"{store_label(name)} is not running: Monarch has shut down, and this job's stores "
            "with it. To use a store at exit, register exit handlers after ts.initialize."
        )
    if running or _joined:
        names = sorted({*running, *_joined})
        raise UnavailableError(
            f"this process does not have {store_label(name)}, only "
            f"{', '.join(map(store_label, names))}. Check store_name."
        )
    raise UnavailableError(
        f"this process has no store, and {store_label(name)} was asked for. Call ts.connect() to "
        "join a store that is running, as under `meshstore serve`, or ts.initialize() to start one."
    )


async def _running() -> dict[str, Address]:
    """Return the addresses of the stores that this process or its Monarch job runs, by name."""
    if not may_drive_stores():
        return {}
    from meshstore_actors import launch

    context = job_context()
    try:
        listing = launch.addresses(in_job=context is not None)
        asking = asyncio.get_running_loop().create_task(listing, context=context)
        return await asyncio.wait_for(asking, DIRECTORY_SECONDS)
    except Exception as error:
        raise UnavailableError(f"cannot ask the job's driver for its stores: {error!r}") from None


async def _is_current(address: Address) -> bool:
    """Return False only if the store is known to have stopped."""
    if (joined := _joined.get(address.name)) is not None:
        return joined.address.secret == address.secret and not await joined.has_stopped()
    if not may_drive_stores():
        return True
    try:
        running = (await _running()).get(address.name)
    except UnavailableError:
        return True
    return running is not None and running.secret == address.secret


def _after_fork() -> None:
    """Give a forked child new connections to its parent's stores."""
    inherited = dict(_connections)
    _inherited.append(inherited)
    _connections.clear()
    _finding.clear()
    begin_order.clear()
    for name, connection in inherited.items():
        if name not in _joined:  # a child cannot stop its parent's store
            _joined[name] = Joined(connection.address, is_foreign=False)
        adopt(connection.address)


os.register_at_fork(after_in_child=_after_fork)
