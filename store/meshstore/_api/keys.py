"""Listing, describing and deleting keys.

The command line uses this module, so it imports torch only when a caller asks for a `dtype`.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from meshstore._arguments import DEFAULT_STORE, check_key, check_keys, check_version
from meshstore._tensors.client import bridge, queries
from meshstore._tensors.values.naming import NamingErrors
from meshstore_core.messages.records import HolderStat, PendingStat, VersionInfo, VolumeUsage
from meshstore_core.planner.notation import layout_text
from meshstore_core.schema import CODES, METADATA, Kind, Path, Schema, entry_name

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class EntryStat:
    """One stored tensor, as listed in `Stat.entries`.

    Attributes:
        shape: The global shape.
        dtype_name: The dtype's name in torch, such as `"bfloat16"`.
        layout: How it was sharded when it was put. For a DTensor this is text that `plan` accepts,
            such as `"2x4:R,S1"`. It is `"whole"` for a plain tensor, and `"slices"` for
            `TensorSlice`s.
    """

    shape: tuple[int, ...]
    dtype_name: str
    layout: str

    @property
    def dtype(self) -> "torch.dtype":
        """The dtype, as a `torch.dtype`."""
        import torch

        dtype: torch.dtype = getattr(torch, self.dtype_name)
        return dtype


@dataclass(frozen=True)
class ShardStat:
    """What one rank put for a version, and where it is, as listed in `Stat.shards`.

    Attributes:
        rank: The rank that put it.
        volume: The rank of the volume that holds it, or that a small value counts against. It is
            None if there are no bytes, or if no running volume has them.
        nbytes: Its stored size, which includes padding between tensors.
        replicas: The ranks of the volumes that hold further copies.
    """

    rank: int
    volume: int | None
    nbytes: int
    replicas: tuple[int, ...]


@dataclass(frozen=True)
class Stat:
    """A description of one version of a key, as `stat` returns it.

    Attributes:
        key: The key.
        kind: `"tensor"`, `"state dict"` or `"object"`; None if there is no complete version.
        version: The number of the version described; None if the key has only pending versions.
        versions: The numbers of all the key's complete versions, in ascending order.
        pending: The versions that are still waiting for some ranks.
        nbytes: The stored size of all the ranks' parts, with padding. Further copies that the store
            keeps because of `replicas` are not counted.
        writers: The ranks whose parts make up the version.
        entries: An `EntryStat` for each tensor and None for each other value, by dotted name. A
            value that is a single tensor has the name `""`. If two entries have the same dotted
            name, the later one gets a `~` at its end.
        lost: Whether some of the version's bytes were lost with a volume.
        shards: What each rank put, by ascending rank.
        holders: Who follows the key or pins one of its versions, with the longest behind first.
    """

    key: str
    kind: str | None
    version: int | None
    versions: list[int]
    pending: list[PendingStat]
    nbytes: int
    writers: list[int]
    entries: dict[str, EntryStat | None]
    lost: bool
    shards: list[ShardStat] = field(default_factory=list)
    holders: list[HolderStat] = field(default_factory=list)

    @property
    def shape(self) -> tuple[int, ...] | None:
        """The global shape if the value is a single tensor, and otherwise None."""
        return self._tensor.shape if self._tensor else None

    @property
    def dtype(self) -> "torch.dtype | None":
        """The dtype if the value is a single tensor, and otherwise None."""
        return self._tensor.dtype if self._tensor else None

    @property
    def layouts(self) -> list[str]:
        """The distinct values of `EntryStat.layout` among the entries."""
        return list(dict.fromkeys(entry.layout for entry in self.entries.values() if entry))

    @property
    def _tensor(self) -> EntryStat | None:
        return self.entries[""] if self.kind == "tensor" else None


@dataclass(frozen=True)
class Usage:
    """The memory and traffic of a store, as `usage` returns it.

    Attributes:
        volumes: One record for each volume.
    """

    volumes: list[VolumeUsage]

    @property
    def used_bytes(self) -> int:
        """The memory that stored values take, over all volumes."""
        return sum(volume.used_bytes for volume in self.volumes)

    @property
    def reserved_bytes(self) -> int:
        """The memory that all volumes hold, whether it is in use or kept ready for later puts."""
        return sum(volume.reserved_bytes for volume in self.volumes)


async def exists(key: str, store_name: str = DEFAULT_STORE) -> bool:
    """Tell whether a key has a complete version. Any process may call it alone.

    Args:
        key: The key to look for.
        store_name: The store to look in.

    Returns:
        True if it has one. False if the key is missing, or its first version is still waiting for
        some ranks.

    Example:
        >>> await ts.exists("step")
        False
        >>> await ts.put("step", 7)
        1
        >>> await ts.exists("step")
        True
    """
    key = check_key(key)
    with NamingErrors([key]):
        return await bridge.run(queries.exists(store_name, key))


async def keys(
    prefix: str | None = None, *, pattern: str | None = None, store_name: str = DEFAULT_STORE
) -> list[str]:
    """List the keys that have a complete version. Any process may call it alone.

    A state dict is one key. Use `stat` to list its entries.

    Args:
        prefix: List only the keys that start with this. It matches whole segments, which are
            separated by `.` or `/`, so `"v1"` finds `"v1"` and `"v1/bias"` but not `"v10/bias"`.
        pattern: List only the keys that match this glob, such as `"*.bias"`.
        store_name: The store to list.

    Returns:
        The keys, sorted.

    Example:
        >>> _ = await ts.put_batch({"v1/weight": 1, "v1/bias": 2, "v10/bias": 3})
        >>> await ts.keys("v1")
        ['v1/bias', 'v1/weight']
        >>> await ts.keys(pattern="*/bias")
        ['v1/bias', 'v10/bias']
    """
    prefix = None if prefix is None else check_key(prefix, "prefix")
    pattern = None if pattern is None else check_key(pattern, "pattern")
    return await bridge.run(queries.keys(store_name, prefix, pattern))


async def delete(key: str, *, store_name: str = DEFAULT_STORE) -> None:
    """Remove a key with all its versions, including the pending ones.

    One process calls it, after all ranks have finished their puts of the key. In the middle of a
    step, it makes their next puts raise unless those have `version=`. The key's version numbers
    start again, which is how a trainer rolls back to an earlier step. A version that is pinned or
    being read keeps its memory until that ends. You need not delete old versions: a put drops all
    but the newest `keep`.

    Args:
        key: The key to remove.
        store_name: The store that holds it.

    Raises:
        NotFoundError: There is no such key. `delete_batch` ignores missing keys.

    Example:
        >>> await ts.put("policy", torch.ones(2), version=50)
        50
        >>> await ts.delete("policy")
        >>> await ts.put("policy", torch.zeros(2), version=40)
        40
    """
    await _delete(store_name, [check_key(key)], missing_ok=False)


async def delete_batch(keys: Iterable[str], *, store_name: str = DEFAULT_STORE) -> None:
    """Remove several keys at once, as `delete` does, and ignore those that are missing.

    One process calls it.

    Args:
        keys: The keys to remove.
        store_name: The store that holds them.

    Example:
        >>> _ = await ts.put_batch({"rollouts/0": [1], "rollouts/1": [2], "step": 7})
        >>> await ts.delete_batch(await ts.keys("rollouts"))
        >>> await ts.keys()
        ['step']
    """
    await _delete(store_name, check_keys(keys), missing_ok=True)


async def stat(key: str, *, version: int | None = None, store_name: str = DEFAULT_STORE) -> Stat:
    """Describe a version of a key without reading its data. Any process may call it alone.

    If a version does not appear, look at `Stat.pending`, which says which ranks it is waiting for.

    Args:
        key: The key to describe.
        version: The version to describe; by default the newest complete one.
        store_name: The store that holds the key.

    Returns:
        The version's entries, size and shards, and the numbers of the key's other versions.

    Raises:
        NotFoundError: There is no such key, or `version` is not one of its complete versions.

    Example:
        >>> state = {"weight": torch.ones(8, 4)}
        >>> await ts.put_state_dict(state, "policy", version=10)
        10
        >>> found = await ts.stat("policy")
        >>> found.kind, found.version
        ('state dict', 10)
        >>> found.entries["weight"]
        EntryStat(shape=(8, 4), dtype_name='float32', layout='whole')
        >>> found.shards
        [ShardStat(rank=0, volume=0, nbytes=128, replicas=())]

        Version 11 stays pending while only one of its two ranks has put:

        >>> _ = await ts.put_state_dict(state, "policy", version=11, writers=2)
        >>> [pending.version for pending in (await ts.stat("policy")).pending]
        [11]
    """
    key = check_key(key)
    with NamingErrors([key]):
        status = await bridge.run(queries.key_status(store_name, key, check_version(version)))
        holders = await bridge.run(queries.holders(store_name, key))
    empty = Stat(
        key=key,
        kind=None,
        version=None,
        versions=status.status.versions,
        pending=status.status.pending,
        nbytes=0,
        writers=[],
        entries={},
        lost=False,
        shards=[],
        holders=holders,
    )
    newest = status.newest
    if newest is None:
        return empty
    return replace(
        empty,
        kind=_kind(status.schemas[0]),
        version=newest.version,
        nbytes=sum(stored.nbytes for stored in newest.stored),
        writers=[source.rank for source in newest.sources],
        entries=_entries(status.schemas),
        lost=any(stored.is_lost for stored in newest.stored),
        shards=_shards(newest, status.volume_ranks),
    )


async def usage(*, store_name: str = DEFAULT_STORE) -> Usage:
    """Report the memory and the traffic of each volume. Any process may call it alone.

    Args:
        store_name: The store to report on.

    Returns:
        A `VolumeUsage` for each volume, and their totals.

    Example:
        >>> await ts.put("weight", torch.ones(1024, 1024))
        1
        >>> found = await ts.usage()
        >>> found.used_bytes >= 4 * 1024 * 1024
        True
        >>> [(volume.rank, volume.transport) for volume in found.volumes]
        [(0, 'SharedMemory')]
    """
    return Usage(await bridge.run(queries.volume_usage(store_name)))


async def _delete(store_name: str, keys: list[str], missing_ok: bool) -> None:
    with NamingErrors(keys):
        await bridge.run(queries.delete(store_name, keys, missing_ok))


def _shards(manifest: VersionInfo, volume_ranks: dict[int, int]) -> list[ShardStat]:
    shards = []
    for source, stored in zip(manifest.sources, manifest.stored, strict=True):
        ranks = [
            volume_ranks[place.volume] for place in stored.locations if place.volume in volume_ranks
        ]
        if stored.inline is not None:
            ranks = [stored.inline.volume_rank]
        first = ranks[0] if ranks else None
        shards.append(ShardStat(source.rank, first, stored.nbytes, tuple(ranks[1:])))
    return shards


def _kind(schema: Schema) -> str:
    kind = schema.entries[0].kind
    if kind >= 0:
        return "tensor"
    return "state dict" if kind in (Kind.DICT, Kind.ORDERED_DICT) else "object"


def _entries(schemas: list[Schema]) -> dict[str, EntryStat | None]:
    """The tensors and objects of a version by dotted name, without the store's hidden entries."""
    entries: dict[Path, EntryStat | None] = {}
    for schema in schemas:
        groups = [EntryStat(g.layout.shape, g.dtype, layout_text(g.layout)) for g in schema.groups]
        for path, kind, _ in schema.entries:
            if kind >= Kind.OBJECT and path[-1:] != (METADATA,) and path[:1] != (CODES,):
                entries.setdefault(path, groups[kind] if kind >= 0 else None)
    named: dict[str, EntryStat | None] = {}
    for path, entry in entries.items():
        name = entry_name(path)
        while name in named:  # two paths may have the same dotted name
            name += "~"
        named[name] = entry
    return named
