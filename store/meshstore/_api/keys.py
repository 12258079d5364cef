"""Listing, describing and deleting keys. None of it imports torch until a dtype is asked for."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from meshstore_core.messages.records import PendingStat, VersionInfo, VolumeUsage
from meshstore_core.planner.notation import layout_text
from meshstore_core.schema import CODES, METADATA, Kind, Path, Schema, entry_name

from .._arguments import DEFAULT_STORE, check_key, check_keys, check_version
from .._client import bridge, queries
from .._values.naming import NamingErrors

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class EntryStat:
    """A stored tensor. `layout` is written as `ts.plan` reads it, or is "whole" or "slices"."""

    shape: tuple[int, ...]
    dtype_name: str
    layout: str

    @property
    def dtype(self) -> "torch.dtype":
        import torch

        dtype: torch.dtype = getattr(torch, self.dtype_name)
        return dtype


@dataclass(frozen=True)
class ShardStat:
    """What one writer's rank put, and the rank of the volume that holds it.

    `volume` is None if there are no bytes, or no volume that is up has them. `replicas` lists the
    volumes that hold further copies.
    """

    rank: int
    volume: int | None
    nbytes: int
    replicas: tuple[int, ...]


@dataclass(frozen=True)
class Stat:
    """One version of a key; `version` is None while the key has only pending ones."""

    key: str
    kind: str | None  # "tensor", "object" or "state dict"
    version: int | None
    versions: list[int]
    pending: list[PendingStat]
    nbytes: int  # as stored, over all its parts, of one copy
    writers: list[int]
    entries: dict[str, EntryStat | None]  # by dotted name; None for an object; "" for the value
    lost: bool
    shards: list[ShardStat] = field(default_factory=list)  # by ascending rank

    @property
    def shape(self) -> tuple[int, ...] | None:
        return self._tensor.shape if self._tensor else None

    @property
    def dtype(self) -> "torch.dtype | None":
        return self._tensor.dtype if self._tensor else None

    @property
    def layouts(self) -> list[str]:
        return list(dict.fromkeys(entry.layout for entry in self.entries.values() if entry))

    @property
    def _tensor(self) -> EntryStat | None:
        return self.entries[""] if self.kind == "tensor" else None


@dataclass(frozen=True)
class Usage:
    volumes: list[VolumeUsage]

    @property
    def used_bytes(self) -> int:
        return sum(volume.used_bytes for volume in self.volumes)

    @property
    def reserved_bytes(self) -> int:
        """The memory that the volumes hold, used or kept warm."""
        return sum(volume.reserved_bytes for volume in self.volumes)


async def exists(key: str, store_name: str = DEFAULT_STORE) -> bool:
    """Whether the key has a complete version."""
    key = check_key(key)
    with NamingErrors([key]):
        return await bridge.run(queries.exists(store_name, key))


async def keys(
    prefix: str | None = None, *, pattern: str | None = None, store_name: str = DEFAULT_STORE
) -> list[str]:
    """The sorted keys that start with `prefix`, in whole parts, and match the glob `pattern`."""
    prefix = None if prefix is None else check_key(prefix, "prefix")
    pattern = None if pattern is None else check_key(pattern, "pattern")
    return await bridge.run(queries.keys(store_name, prefix, pattern))


async def delete(key: str, *, store_name: str = DEFAULT_STORE) -> None:
    """Drop a key with all its versions and pending parts. Raises if there is no such key."""
    await _delete(store_name, [check_key(key)], missing_ok=False)


async def delete_batch(keys: Iterable[str], *, store_name: str = DEFAULT_STORE) -> None:
    """Drop several keys at once, ignoring missing ones."""
    await _delete(store_name, check_keys(keys), missing_ok=True)


async def stat(key: str, *, version: int | None = None, store_name: str = DEFAULT_STORE) -> Stat:
    """Describe a key's newest version, or `version`, without reading its bytes.

    Raises:
        NotFoundError: There is no such key, or it has no such complete version.

    Example::

        for shard in (await ts.stat("policy")).shards:
            print(f"rank {shard.rank} put {shard.nbytes} bytes into volume {shard.volume}")
    """
    key = check_key(key)
    with NamingErrors([key]):
        found = await bridge.run(queries.key_status(store_name, key, check_version(version)))
    manifest = found.newest
    return Stat(
        key=key,
        kind=_kind(found.schemas[0]) if manifest else None,
        version=manifest.version if manifest else None,
        versions=found.status.versions,
        pending=found.status.pending,
        nbytes=sum(stored.nbytes for stored in manifest.stored) if manifest else 0,
        writers=[source.rank for source in manifest.sources] if manifest else [],
        entries=_entries(found.schemas),
        lost=any(s.nbytes and not s.locations for s in manifest.stored) if manifest else False,
        shards=_shards(manifest, found.volume_ranks) if manifest else [],
    )


async def usage(*, store_name: str = DEFAULT_STORE) -> Usage:
    """The memory and traffic of each volume."""
    return Usage(await bridge.run(queries.volume_usage(store_name)))


async def _delete(store_name: str, keys: list[str], missing_ok: bool) -> None:
    with NamingErrors(keys):
        await bridge.run(queries.delete(store_name, keys, missing_ok))


def _shards(manifest: VersionInfo, volume_ranks: dict[int, int]) -> list[ShardStat]:
    shards = []
    for source, stored in zip(manifest.sources, manifest.stored, strict=True):
        ranks = [volume_ranks[at.volume] for at in stored.locations if at.volume in volume_ranks]
        first = ranks[0] if ranks else None
        shards.append(ShardStat(source.rank, first, stored.nbytes, tuple(ranks[1:])))
    return shards


def _kind(schema: Schema) -> str:
    kind = schema.entries[0].kind
    if kind >= 0:
        return "tensor"
    return "state dict" if kind in (Kind.DICT, Kind.ORDERED_DICT) else "object"


def _entries(schemas: list[Schema]) -> dict[str, EntryStat | None]:
    entries: dict[Path, EntryStat | None] = {}
    for schema in schemas:
        groups = [EntryStat(g.layout.shape, g.dtype, layout_text(g.layout)) for g in schema.groups]
        for path, kind, _ in schema.entries:
            if kind >= Kind.OBJECT and path[-1:] != (METADATA,) and path[:1] != (CODES,):
                entries.setdefault(path, groups[kind] if kind >= 0 else None)
    named: dict[str, EntryStat | None] = {}
    for path, entry in entries.items():
        name = entry_name(path)
        while name in named:  # two paths may spell the same
            name += "~"
        named[name] = entry
    return named
