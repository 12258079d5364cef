"""The calls to the controller that move no tensor, and so work without importing torch."""

import contextlib
from dataclasses import dataclass

from msgspec import msgpack
from msgspec.structs import replace

from meshstore._tensors.transports.choice import choose
from meshstore.transport import TransportType
from meshstore_core.errors import NotFoundError
from meshstore_core.messages.records import HolderStat, KeyRow, VersionInfo, VolumeUsage
from meshstore_core.messages.requests import Reply, Request
from meshstore_core.messages.to_controller import (
    Delete,
    Done,
    Exists,
    GetStatus,
    GetUsage,
    Keys,
    ListHolders,
    Listing,
    Lookup,
    Status,
    UnusedVersion,
)
from meshstore_core.schema import Schema

from .connection import Connection, new_ticket
from .following import note_versions
from .stores import connection_to, on_store

_decode_newest = msgpack.Decoder(VersionInfo | None).decode


@dataclass(frozen=True)
class KeyStatus:
    """What `ts.stat` needs to know about a key."""

    status: Status
    newest: VersionInfo | None  # or the version that was asked for
    schemas: list[Schema]  # of that version, lowest rank first
    volume_ranks: dict[int, int]  # by id, of the volumes that are up


async def exists(store_name: str, key: str) -> bool:
    return await _ask(store_name, Exists(key))


async def keys(store_name: str, prefix: str | None, pattern: str | None) -> list[str]:
    return await _ask(store_name, Keys(prefix, pattern))


async def listing(store_name: str, prefix: str | None, pattern: str | None) -> list[KeyRow]:
    """Return a row for each matching key, including keys that have only pending versions."""
    return await _ask(store_name, Listing(prefix, pattern))


async def holders(store_name: str, key: str | None) -> list[HolderStat]:
    """Return the followers and pins of a key, or of all keys, with the longest behind first."""
    return await _ask(store_name, ListHolders(key))


async def delete(store_name: str, keys: list[str], missing_ok: bool) -> list[str]:
    """Delete some keys, and return those that existed."""
    return [keys[index] for index in await _ask(store_name, Delete(new_ticket(), keys, missing_ok))]


async def key_status(store_name: str, key: str, version: int | None = None) -> KeyStatus:
    return await on_store(store_name, lambda connection: _key_status(connection, key, version))


async def _key_status(connection: Connection, key: str, version: int | None) -> KeyStatus:
    tickets = [new_ticket()]
    try:
        status = await connection.call(GetStatus(tickets[0], key))
        newest = _decode_newest(status.newest)
        if version is not None and (newest is None or newest.version != version):
            tickets.append(new_ticket())
            [[newest, *_]] = await connection.call(Lookup(tickets[1], [key], version))
        digests = dict.fromkeys(source.schema for source in newest.sources) if newest else {}
        schemas = await connection.schemas(set(digests))
    finally:
        for ticket in tickets:
            connection.tell(Done(ticket))
    note_versions(connection, key, status.versions)
    await connection.refresh_volumes()
    ranks = {volume.id: volume.rank for volume in connection.volumes.values()}
    return KeyStatus(status, newest, [schemas[digest] for digest in digests], ranks)


async def volume_usage(store_name: str) -> list[VolumeUsage]:
    return await on_store(store_name, _volume_usage)


async def _volume_usage(connection: Connection) -> list[VolumeUsage]:
    usages = await connection.call(GetUsage())
    await connection.refresh_volumes()
    preferred = TransportType(connection.settings.transport)
    kinds = {volume.rank: choose(preferred, volume).name for volume in connection.volumes.values()}
    return [replace(volume, transport=kinds.get(volume.rank, "")) for volume in usages]


async def default_writers(store_name: str) -> int | None:
    """Return the store's default for `writers=` in `put_state_dict`."""
    return (await connection_to(store_name)).settings.default_writers


async def newest_version(store_name: str, key: str) -> int:
    """Return the key's newest version, or 0 if it has none."""
    with contextlib.suppress(NotFoundError):
        return max((await key_status(store_name, key)).status.versions, default=0)
    return 0


async def unused_version(store_name: str, key: str) -> int:
    """Return a number above every version of the key, be it complete, pending or refused."""
    return await _ask(store_name, UnusedVersion(key))


async def _ask(store_name: str, request: Request[Reply]) -> Reply:
    return await on_store(store_name, lambda connection: connection.call(request))
