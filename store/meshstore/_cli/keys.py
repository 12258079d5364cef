"""The commands for the keys of a running store: `ls`, `stat`, `rm`, `save` and `load`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

import msgspec
import typer

from meshstore._api import keys as api
from meshstore._arguments import check_key, check_keys
from meshstore._tensors.checkpoint_files.casting import check_dtype
from meshstore._tensors.client import bridge, queries
from meshstore._tensors.values.naming import rank_list

from .checkpoints import AllowPickle, CheckpointPath, Destination, Dtype, Entry, plain_warnings
from .connecting import StoreAddress, StoreName, on_store
from .output import (
    Json,
    checking_flags,
    console,
    first_rows,
    holders_table,
    print_json,
    print_line,
    print_table,
    progress_bar,
    size,
)

MAX_ROWS_SHOWN = 40

Key = Annotated[str, typer.Argument(help="The key in the store.")]
Version = Annotated[
    int | None, typer.Option(min=0, help="The version's number. By default, the newest.")
]


def ls(
    prefix: Annotated[
        str | None,
        typer.Argument(
            help="List only the keys under this prefix. It matches whole parts of a key, which are "
            'separated by "." or "/".'
        ),
    ] = None,
    pattern: Annotated[
        str | None,
        typer.Option(help='List only the keys that match this glob, such as "*.weight".'),
    ] = None,
    store: StoreName = None,
    address: StoreAddress = None,
    as_json: Json = False,
) -> None:
    """List keys, with the number and size of each one's newest version.

    Keys that have no complete version yet are listed too. The column Pending counts the versions
    that some ranks have not put yet.
    """
    filters = [given and check_key(given, "a filter") for given in (prefix, pattern)]
    rows = on_store(store, address, lambda name: bridge.run(queries.listing(name, *filters)))
    if as_json:
        return print_json({"keys": msgspec.to_builtins(rows)})
    cells = []
    for row in rows:
        cells.append([row.key or '""', row.version, size(row.nbytes), row.pending_count or ""])
    print_table(["Key", ">Version", ">Size", ">Pending"], cells)


def stat(
    key: Key,
    version: Version = None,
    store: StoreName = None,
    address: StoreAddress = None,
    as_json: Json = False,
) -> None:
    """Show a key's versions, shards, missing ranks, followers and pins."""
    stat = on_store(store, address, lambda name: api.stat(key, version=version, store_name=name))
    if as_json:
        entries = [_entry_as_json(*entry) for entry in stat.entries.items()]
        summary = msgspec.to_builtins(replace(stat, entries={}))
        return print_json(summary | {"entries": entries, "layouts": stat.layouts})
    if stat.version is None:
        print_line(f"{key}: no complete version")
    else:
        print_line(f"{key}: {stat.kind}, version {stat.version}, {size(stat.nbytes)}")
        kept = _named("version", stat.versions)
        print_line(f"Written by {_named('rank', stat.writers)}. Kept: {kept}.")
    if stat.lost:
        print_line("Part of this version was lost when a volume died. Put the key again.")
    for pending in stat.pending:
        waiting = _named("rank", pending.missing) if pending.missing else "further writers"
        print_line(
            f"Version {pending.version} is pending: it has {size(pending.nbytes)} from "
            f"{_named('rank', pending.writers)}, and waits for {waiting}."
        )
    screen = console()
    screen.print(holders_table(stat.holders, MAX_ROWS_SHOWN))
    shard_rows = list(map(_shard_row, stat.shards))
    screen.print(first_rows([">Rank", ">Volume", ">Size", "Copies in"], shard_rows, MAX_ROWS_SHOWN))
    entry_rows = [_entry_row(*entry) for entry in stat.entries.items()]
    screen.print(first_rows(["Entry", "Type", "Shape", "Layout"], entry_rows, MAX_ROWS_SHOWN))


def rm(
    keys: Annotated[list[str], typer.Argument(help="The keys to delete.")],
    force: Annotated[bool, typer.Option("--force", "-f", help="Ignore missing keys.")] = False,
    store: StoreName = None,
    address: StoreAddress = None,
    as_json: Json = False,
) -> None:
    """Delete keys with all their versions.

    If one of the keys is missing, none is deleted, unless you pass --force.
    """
    checked = check_keys(keys)
    gone = on_store(store, address, lambda name: bridge.run(queries.delete(name, checked, force)))
    if as_json:
        print_json({"deleted": gone})


@plain_warnings()
def save(
    key: Key,
    path: Destination,
    version: Version = None,
    entry: Entry = None,
    dtype: Dtype = None,
    allow_pickle: AllowPickle = False,
    store: StoreName = None,
    address: StoreAddress = None,
    as_json: Json = False,
) -> None:
    """Write a key to a checkpoint directory."""
    from meshstore._api.checkpoints import save

    with checking_flags():
        check_dtype(dtype)

    async def run(name: str) -> int:
        total = None if entry or dtype else (await api.stat(key, store_name=name)).nbytes
        with progress_bar("saving", total) as progress:
            return await save(
                key,
                path,
                version=version,
                entry=entry,
                dtype=dtype,
                allow_pickle=allow_pickle,
                store_name=name,
                progress=progress,
            )

    number = on_store(store, address, run)
    _report(as_json, key, number, path, f"Saved version {number} of {key} to {path}")


@plain_warnings()
def load(
    path: CheckpointPath,
    key: Key,
    entry: Entry = None,
    allow_pickle: AllowPickle = False,
    store: StoreName = None,
    address: StoreAddress = None,
    as_json: Json = False,
) -> None:
    """Put a checkpoint into the store as a new version of a key."""
    from meshstore._api.checkpoints import load

    async def run(name: str) -> int:
        with progress_bar("loading", None) as progress:
            return await load(
                path,
                key,
                entry=entry,
                allow_pickle=allow_pickle,
                store_name=name,
                progress=progress,
            )

    number = on_store(store, address, run)
    _report(as_json, key, number, path, f"Loaded {path} as version {number} of {key}")


def _shard_row(shard: api.ShardStat) -> list[object]:
    return [shard.rank, shard.volume, size(shard.nbytes), ", ".join(map(str, shard.replicas))]


def _entry_row(name: str, entry: api.EntryStat | None) -> list[object]:
    if entry is None:
        return [name, "object", "", ""]
    return [name, entry.dtype_name, list(entry.shape), entry.layout]


def _entry_as_json(name: str, entry: api.EntryStat | None) -> dict[str, object]:
    if entry is None:
        return {"name": name}
    return {"name": name, "dtype": entry.dtype_name, "shape": entry.shape, "layout": entry.layout}


def _report(as_json: bool, key: str, version: int, path: str, sentence: str) -> None:
    if as_json:
        return print_json({"key": key, "version": version, "path": path})
    print_line(sentence)


def _named(noun: str, numbers: Sequence[int]) -> str:
    """Format numbers with their noun, as in "ranks 0-3, 7"."""
    listed = rank_list(numbers).replace(",", ", ")
    return f"{noun}{'' if len(numbers) == 1 else 's'} {listed}"
