"""Commands for the keys of a running store."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Annotated

import msgspec
import typer

from .._api import keys as api
from .._arguments import check_key, check_keys
from .._checkpoint.casting import check_dtype
from .._client import bridge, queries
from .checkpoints import AllowPickle, CheckpointPath, Destination, Dtype, Entry, plain_warnings
from .connecting import StoreAddress, StoreName, on_store
from .output import Json, checking_flags, print_json, print_table, progress_bar, say, size

MAX_ENTRIES_SHOWN = 40

Key = Annotated[str, typer.Argument(help="The key.")]


def ls(
    prefix: Annotated[str | None, typer.Argument(help='Whole parts, split at "." or "/".')] = None,
    pattern: Annotated[str | None, typer.Option(help="A glob that keys must match.")] = None,
    store: StoreName = None,
    address: StoreAddress = None,
    as_json: Json = False,
) -> None:
    """List keys, also those that have only pending versions."""
    filters = [each and check_key(each, "a filter") for each in (prefix, pattern)]
    rows = on_store(store, address, lambda name: bridge.run(queries.listing(name, *filters)))
    if as_json:
        return print_json({"keys": msgspec.to_builtins(rows)})
    cells = (
        (
            row.key or '""',
            "-" if row.version is None else row.version,
            size(row.nbytes),
            row.pending_count or "",
        )
        for row in rows
    )
    print_table(["Key", ">Version", ">Size", ">Pending"], cells)


def stat(
    key: Key,
    version: Annotated[int | None, typer.Option(min=0, help="By default the newest.")] = None,
    store: StoreName = None,
    address: StoreAddress = None,
    as_json: Json = False,
) -> None:
    """Show a key's versions, layouts, shards and missing ranks."""
    found = on_store(store, address, lambda name: api.stat(key, version=version, store_name=name))
    if as_json:
        entries = [_described(*each) for each in found.entries.items()]
        summary = msgspec.to_builtins(replace(found, entries={}))
        return print_json(summary | {"entries": entries, "layouts": found.layouts})
    if found.version is None:
        say(f"{key}: no complete version")
    else:
        say(f"{key}: {found.kind}, version {found.version}, {size(found.nbytes)}")
        kept = _named("version", found.versions)
        say(f"Written by {_named('rank', found.writers)}. Kept: {kept}.")
    if found.lost:
        say("Some of its bytes were lost with a volume; put it again.")
    for pending in found.pending:
        waiting = _named("rank", pending.missing) if pending.missing else "further writers"
        say(
            f"Version {pending.version} is pending: it has {size(pending.nbytes)} from "
            f"{_named('rank', pending.writers)}, and waits for {waiting}."
        )
    _show_shards(found.shards)
    rows = [
        (name, entry.dtype_name, list(entry.shape), entry.layout)
        if entry
        else (name, "object", "", "")
        for name, entry in list(found.entries.items())[:MAX_ENTRIES_SHOWN]
    ]
    if rows:
        say("")
        print_table(["Entry", "Type", "Shape", "Layout"], rows)
    if len(found.entries) > len(rows):
        say(f"and {len(found.entries) - len(rows):,} more, which --json lists")


def rm(
    keys: Annotated[list[str], typer.Argument(help="The keys.")],
    force: Annotated[bool, typer.Option("--force", "-f", help="Ignore missing keys.")] = False,
    store: StoreName = None,
    address: StoreAddress = None,
    as_json: Json = False,
) -> None:
    """Delete keys with all their versions. If one is missing, none is deleted."""
    checked = check_keys(keys)
    gone = on_store(store, address, lambda name: bridge.run(queries.delete(name, checked, force)))
    if as_json:
        print_json({"deleted": gone})


@plain_warnings()
def save(
    key: Key,
    path: Destination,
    version: Annotated[int | None, typer.Option(min=0, help="By default the newest.")] = None,
    entry: Entry = None,
    dtype: Dtype = None,
    allow_pickle: AllowPickle = False,
    store: StoreName = None,
    address: StoreAddress = None,
    as_json: Json = False,
) -> None:
    """Write a key to a checkpoint directory."""
    from .._api.checkpoints import save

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
    from .._api.checkpoints import load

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


def _show_shards(shards: list[api.ShardStat]) -> None:
    rows = [
        (
            shard.rank,
            "-" if shard.volume is None else shard.volume,
            size(shard.nbytes),
            ", ".join(map(str, shard.replicas)),
        )
        for shard in shards[:MAX_ENTRIES_SHOWN]
    ]
    if rows:
        say("")
        print_table([">Rank", ">Volume", ">Size", "Copies in"], rows)
    if len(shards) > len(rows):
        say(f"and {len(shards) - len(rows):,} more, which --json lists")


def _described(name: str, entry: api.EntryStat | None) -> dict[str, object]:
    if entry is None:
        return {"name": name}
    return {"name": name, "dtype": entry.dtype_name, "shape": entry.shape, "layout": entry.layout}


def _report(as_json: bool, key: str, version: int, path: str, sentence: str) -> None:
    if as_json:
        return print_json({"key": key, "version": version, "path": path})
    say(sentence)


def _named(noun: str, numbers: Sequence[int]) -> str:
    """As "ranks 0-3, 7"."""
    runs = (list(run) for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    ends = ((run[0][1], run[-1][1]) for run in runs)
    listed = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in ends)
    return f"{noun}{'' if len(numbers) == 1 else 's'} {listed}"
