"""DCP directories: metadata that lists `torch.save` records in `.distcp` files.

A save with `use_collectives=False` leaves one metadata file for each rank in place of the one for
all. Each lists that rank's chunks, and its own copy of whatever is not sharded.
"""

from functools import partial
from typing import Any

import torch
import xxhash

from meshstore_core.limits import MAX_ENTRIES
from meshstore_core.regions import Shape, local_shape
from meshstore_core.schema import Kind, entry_name
from meshstore_core.schema import Path as EntryPath
from meshstore_core.storage import Location, for_each

from ..._values.dtypes import dtype_name
from ..expansion import FREE_OBJECT_BYTES, Allowance
from ..files import MissingFileError, damaged, file_size, some, unsupported
from ..model import Checkpoint, Chunk, Item, Rows, Tensor, check_tree, too_large
from ..names import DCP_DATA, DCP_METADATA, DCP_RANK_METADATA, MEGATRON_COMMON, megatron_backend
from ..plain_values import NeedsPickleError
from ..selecting import EntryName, may_hold
from .dcp_metadata import ListedTensor, Metadata, Record, read_metadata
from .dcp_records import locate
from .megatron import common_entries
from .tensors import readable, rows_of
from .torch_save import safe_load, value_items


def read_dcp(
    folder: Location, names: list[str], allow_pickle: bool, entry: EntryName | None
) -> Checkpoint:
    """With an `entry`, what lies outside it may be left out, and is then never read."""
    files = _metadata_files(folder, names)
    listings = for_each(folder, read_metadata, files)
    if entry is not None and any(may_hold(p, entry) for each in listings for p in each.entries):
        for each in listings:
            for path in [path for path in each.entries if not may_hold(path, entry)]:
                del each.entries[path]
    entries, differing = _merged(listings)
    file_sizes = {file: size for each in listings for file, size in each.file_sizes.items()}
    listed_in, common = files[0] if len(files) == 1 else folder, folder / MEGATRON_COMMON
    if has_common := MEGATRON_COMMON in names:
        file_sizes[common] = file_size(common)
    allowance = Allowance(sum(file_sizes.values()), FREE_OBJECT_BYTES)

    leaves: dict[EntryPath, list[Item]] = {}
    left_out: list[str] = []
    records = [each for each in entries.values() if isinstance(each, Record)]
    fetched = dict(zip(records, for_each(folder, Record.read, records), strict=True))
    for path, listed in entries.items():
        if isinstance(listed, ListedTensor):
            tensor = _tensor(entry_name(path), listed, listed_in, allow_pickle)
            leaves[path] = [Item(path, None, tensor)]
            continue
        try:
            value, has_crc = safe_load(fetched[listed], listed.file, allow_pickle)
            leaves[path] = value_items(path, value, listed.file, allow_pickle, allowance)
            for item in leaves[path]:
                if item.kind is None:
                    item.value.has_crc = has_crc
        except NeedsPickleError:
            # Megatron pickles its own classes into every checkpoint. Its weights must load
            # without them, as few who read those have Megatron installed.
            if megatron_backend(folder) is None:
                raise
            left_out.append(entry_name(path))
    warnings: list[str] = []
    if has_common:
        leaves |= common_entries(common, leaves.keys(), allow_pickle, allowance, left_out, warnings)
    if left_out:
        warnings.append(
            f"{folder}: not loaded, as only a full pickle can read them: {some(left_out)}. If you "
            "trust the checkpoint, install the packages that wrote it and pass allow_pickle=True."
        )
    if differing:
        warnings.append(
            f"{folder}: the ranks saved different values of {some(differing)}, and the lowest "
            "rank's are loaded. If these should be equal, the files come from different saves."
        )
    items = _nested(leaves, listed_in)
    check_tree(items, listed_in)
    return Checkpoint("DCP", items, [*files, *file_sizes], warnings=warnings)


def _metadata_files(folder: Location, names: list[str]) -> list[Location]:
    """The one for all ranks if there is one, as `dcp.load` chooses; or else each rank's."""
    if DCP_METADATA in names or not any(map(DCP_RANK_METADATA.fullmatch, names)):
        return [folder / DCP_METADATA]
    found = (DCP_RANK_METADATA.fullmatch(name) or DCP_DATA.fullmatch(name) for name in names)
    ranks = {int(each[1]) for each in found if each}
    files = [folder / f"__{rank}{DCP_METADATA}" for rank in range(len(ranks))]
    if missing := next((file for file in files if file.name not in names), None):
        raise MissingFileError(f"{missing} is missing. Did that rank finish its save?")
    return files


def _merged(
    listings: list[Metadata],
) -> tuple[dict[EntryPath, ListedTensor | Record], list[str]]:
    """All ranks' entries, and the names of those whose copies differ. The lowest rank's count."""
    entries: dict[EntryPath, ListedTensor | Record] = {}
    differing: dict[EntryPath, None] = {}
    digests: dict[Record, bytes] = {}

    def are_equal(*records: Record) -> bool:
        for record in set(records) - digests.keys():
            digests[record] = xxhash.xxh3_128_digest(record.read())
        return len({digests[record] for record in records}) == 1

    for listing in listings:
        for path, listed in listing.entries.items():
            first = entries.setdefault(path, listed)
            if first is listed:
                continue
            if isinstance(first, Record) and isinstance(listed, Record):
                copies = [(first, listed)]
            elif (
                isinstance(first, ListedTensor)
                and isinstance(listed, ListedTensor)
                and (first.dtype, first.shape) == (listed.dtype, listed.shape)
            ):
                chunks = listed.chunks.items()
                copies = [(first.chunks.setdefault(box, record), record) for box, record in chunks]
            else:
                differing[path] = None
                continue
            if path not in differing and not all(a == b or are_equal(a, b) for a, b in copies):
                differing[path] = None
    return entries, list(map(entry_name, differing))


def _tensor(name: str, listed: ListedTensor, listed_in: Location, allow_pickle: bool) -> Tensor:
    tensor = Tensor(listed.dtype, listed.shape, has_crc=True)
    for box, record in listed.chunks.items():
        load = partial(_load_chunk, record, name, tensor, local_shape(box), allow_pickle)
        find = partial(locate, record, listed.dtype, local_shape(box))
        tensor.chunks.append(Chunk(box, record.file, record.offset, load, find))
    tensor.check_coverage(name, listed_in)
    return tensor


def _load_chunk(
    record: Record, name: str, tensor: Tensor, shape: Shape, allow_pickle: bool
) -> Rows:
    data = record.read()
    if data[4:10] == b'\0\0\0\0{"':
        what = "DCP's SerializationFormat.SAFETENSORS"
        raise unsupported(record.file, what, "dcp.load does not read it either.")
    found, has_crc = safe_load(data, record.file, allow_pickle, is_tensor=True)
    tensor.has_crc &= has_crc
    if isinstance(found, torch.Tensor):
        found = readable(found, name, record.file)
        if (dtype_name(found.dtype), found.shape) == (tensor.dtype, shape):
            return rows_of(found, name, record.file)
        if found.shape == shape:  # as from a planner that casts what it writes
            what = f"{name!r:.200}, listed as {tensor.dtype} and written as {found.dtype},"
            raise unsupported(record.file, what, "Use dcp.load.")
    why = f"its record at byte {record.offset:,} is not the {shape} shard of {name!r:.200}"
    raise damaged(record.file, why)


def _nested(leaves: dict[EntryPath, list[Item]], file: Location) -> list[Item]:
    """DCP keeps each leaf's path, in which an int indexes a list. A skipped index becomes None.

    The keys of dicts stay the text that DCP made of them. Only a get's destination can tell
    whether "2" was an int.
    """
    items = [Item((), Kind.DICT, None)]
    children: dict[EntryPath, dict[str | int, None]] = {}
    for path in leaves:
        for depth, name in enumerate(path):
            children.setdefault(path[:depth], {})[name] = None
    if not children.keys().isdisjoint(leaves):
        raise damaged(file, "two of its entries have one place")

    def add_children(parent: EntryPath) -> None:
        names: Any = children.get(parent, {})
        if parent and _is_list(names):
            if len(items) + max(names) >= MAX_ENTRIES:
                raise too_large(file)
            names = range(max(names) + 1)
        for name in names:
            path = (*parent, name)
            if path in children:
                items.append(Item(path, Kind.LIST if _is_list(children[path]) else Kind.DICT, None))
                add_children(path)
            else:
                items.extend(leaves.get(path) or [Item(path, Kind.OBJECT, None)])

    add_children(())
    return items


def _is_list(names: dict[str | int, None]) -> bool:
    return all(type(name) is int and name >= 0 for name in names)
