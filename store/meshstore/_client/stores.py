"""Finds a store by its name, and keeps this process's one connection to it."""

import asyncio
import os
from collections import defaultdict
from importlib import import_module

from meshstore_actors.protocol.errors import InvalidTypeError, UnavailableError
from meshstore_actors.protocol.records import Address

from .._process import monarch_context
from .connection import Connection

DIRECTORY_SECONDS = 60.0

_connections: dict[str, Connection] = {}
_finding: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
_inherited: list[object] = []


async def connection_to(name: str) -> Connection:
    connection = _connections.get(name) if isinstance(name, str) else None
    if connection is None or not connection.is_linked or _finding[name].locked():
        connection = await find(name)
        await connection.link()
    return connection


async def find(name: str) -> Connection:
    """The connection to the store that now has this name, which may not be linked yet."""
    if not isinstance(name, str):
        raise InvalidTypeError(f"store_name must be a string, got {name!r}")
    async with _finding[name]:  # first come, first served: puts keep their order
        connection = _connections.get(name)
        if connection is not None:
            if connection.is_linked or await _is_current(connection.address):
                return connection
            forget(name)
        running = await _running()
        if name not in running:
            raise _no_store(name, sorted(running))
        return adopt(running[name])


def adopt(address: Address) -> Connection:
    forget(address.name)
    connection = _connections[address.name] = Connection(address, _is_current)
    return connection


def forget(name: str) -> None:
    if connection := _connections.pop(name, None):
        connection.close()


def forget_if_unlinked(name: str) -> None:
    if name in _connections and not _connections[name].is_linked and monarch_context():
        forget(name)


async def _running() -> dict[str, Address]:
    """The stores of this process's Monarch job."""
    context = monarch_context()
    if context is None:
        return {}
    launch = import_module("meshstore_actors.launch")
    try:
        asking = asyncio.get_running_loop().create_task(launch.addresses(), context=context)
        addresses: dict[str, Address] = await asyncio.wait_for(asking, DIRECTORY_SECONDS)
    except Exception as error:
        raise UnavailableError(f"cannot ask the job's driver for its stores: {error!r}") from None
    return addresses


async def _is_current(address: Address) -> bool:
    if monarch_context() is None:
        return True  # nobody to ask
    try:
        found = (await _running()).get(address.name)
    except UnavailableError:
        return True
    return found is not None and found.secret == address.secret


def _no_store(name: str, running: list[str]) -> UnavailableError:
    if running:
        return UnavailableError(
            f"no store is named {name!r}; this job runs {running}. Pass one as store_name."
        )
    return UnavailableError(f"no store named {name!r} is running; await ts.initialize() first.")


def _after_fork() -> None:
    inherited = dict(_connections)
    _inherited.append(inherited)
    _connections.clear()
    _finding.clear()
    for connection in inherited.values():
        adopt(connection.address)


os.register_at_fork(after_in_child=_after_fork)
