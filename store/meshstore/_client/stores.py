"""Finds a store by its name, and keeps this process's one connection to it.

A name means the store that `connect` gave it, or else the one that this Monarch job runs.
"""

import asyncio
import os
from collections import defaultdict

from msgspec.structs import replace

from meshstore_core import addresses
from meshstore_core.errors import InvalidTypeError, InvalidValueError, UnavailableError
from meshstore_core.messages.records import Address
from meshstore_core.net.link import Link

from .._process import has_monarch_ended, monarch_context
from . import forks as forks  # for its hooks
from .connection import Connection

DIRECTORY_SECONDS = 60.0

_connections: dict[str, Connection] = {}
_joined: dict[str, Address | None] = {}  # None: whichever store of that name this user runs
_on_this_host: set[bytes] = set()  # joined stores whose address files tell whether they still run
_foreign: set[str] = set()  # joined stores that this job cannot have restarted itself
_secrets: dict[str, tuple[bytes, bool]] = {}  # each name's last store, and whether it had others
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
        return adopt(await _locate(name))


async def join(name: str, address: Address | None, is_foreign: bool = True) -> None:
    """Give a name to a store that another Monarch job runs.

    It is not foreign if this process started it together with the other ranks of its torchrun job.
    """
    found = replace(address, name=name) if address else _by_file(name)
    addresses.check_protocol(found)
    # Unlike a later call, this does not wait for a controller that may be restarting.
    (await Link.open(f"store {name!r}", found.controller, found.secret, found.timeout)).close()
    current = _connections.get(name)
    is_same = current is not None and current.address.secret == found.secret
    if current is not None and current.is_linked and not is_same:
        raise InvalidValueError(
            f"store_name {name!r} already means another store here; pass another store_name"
        )
    if not is_same:
        _joined[name] = found if address else None
        (_foreign.add if is_foreign else _foreign.discard)(name)
        if addresses.is_running(found):
            _on_this_host.add(found.secret)
        await adopt(found).link()


async def is_joined(name: str) -> bool:
    """Whether the name means another job's store. One that has stopped gives its name up."""
    if name in _joined and not (name in _connections and _connections[name].is_linked):
        leave(name)
    return name in _joined


def is_foreign(name: str) -> bool:
    """Whether the store could restart without this job's doing."""
    return name in _foreign


def was_found(name: str) -> bool:
    return name in _secrets


def has_restarted(name: str) -> bool:
    """Whether the name has meant another store before, in this process."""
    return name in _secrets and _secrets[name][1]


def leave(name: str) -> bool:
    """Disconnect. Returns whether the store was another job's."""
    forget(name)
    _foreign.discard(name)
    return _joined.pop(name, False) is not False


def adopt(address: Address) -> Connection:
    forget(address.name)
    secret, had_others = _secrets.get(address.name, (address.secret, False))
    _secrets[address.name] = address.secret, had_others or secret != address.secret
    connection = _connections[address.name] = Connection(address, _is_current)
    return connection


def forget(name: str) -> None:
    if connection := _connections.pop(name, None):
        connection.close()


def forget_if_unlinked(name: str) -> None:
    can_find_again = name in _joined or monarch_context() is not None
    if name in _connections and not _connections[name].is_linked and can_find_again:
        forget(name)


async def _locate(name: str) -> Address:
    if name in _joined:
        address = _joined[name] or _by_file(name)
        addresses.check_protocol(address)
        if not await _is_current(address):
            raise UnavailableError(f"store {name!r} has stopped; ts.connect to its successor")
        return address
    if has_monarch_ended():
        raise UnavailableError(
            f"no store named {name!r} is running: Monarch has shut down, and this job's stores "
            "with it. To use one at exit, register exit handlers after ts.initialize."
        )
    running = await _running()
    if name in running:
        return running[name]
    if running or _joined:
        names = sorted({*running, *_joined})
        raise UnavailableError(f"no store is named {name!r}; pass one of {names} as store_name.")
    raise UnavailableError(
        f"no store named {name!r} is running; await ts.initialize() first, or ts.connect() to "
        "reach another job's."
    )


def _by_file(name: str) -> Address:
    running = addresses.running()
    matches = [address for address in running if address.name == name]
    if len(matches) > 1:
        files = ", ".join(str(addresses.file_of(each)) for each in matches)
        raise InvalidValueError(f"several stores are named {name!r}; pass one's address: {files}")
    if not matches:
        others = f"it runs {sorted({each.name for each in running})}" if running else "it runs none"
        raise UnavailableError(
            f"this user has no store named {name!r} on this host; {others}. Start one with "
            "`meshstore serve`, or pass the address of one elsewhere."
        )
    _on_this_host.add(matches[0].secret)
    return matches[0]


async def _running() -> dict[str, Address]:
    """The stores of this process's Monarch job."""
    context = monarch_context()
    if context is None or has_monarch_ended():
        return {}
    from meshstore_actors import launch

    try:
        asking = asyncio.get_running_loop().create_task(launch.addresses(), context=context)
        return await asyncio.wait_for(asking, DIRECTORY_SECONDS)
    except Exception as error:
        raise UnavailableError(f"cannot ask the job's driver for its stores: {error!r}") from None


async def _is_current(address: Address) -> bool:
    """False only if the store is known to have stopped."""
    if address.name in _joined:
        return address.secret not in _on_this_host or addresses.is_running(address)
    if monarch_context() is None:
        return True
    try:
        found = (await _running()).get(address.name)
    except UnavailableError:
        return True
    return found is not None and found.secret == address.secret


def _after_fork() -> None:
    inherited = dict(_connections)
    _inherited.append(inherited)
    _connections.clear()
    _finding.clear()
    for name, connection in inherited.items():
        _joined.setdefault(name, connection.address)  # a child cannot stop its parent's store
        adopt(connection.address)


os.register_at_fork(after_in_child=_after_fork)
