"""Reads the folders of `torch.distributed.checkpoint` (DCP).

A folder has a `.metadata` file that lists *records* in `.distcp` files. A record is the output of
`torch.save` for one chunk of a tensor, or for one other value. Opening reads the other values. The
chunks are read later: by a volume if `locate` finds their bytes in the record, and otherwise by
`torch.load` in the caller.

A save with `use_collectives=False` leaves one metadata file for each rank instead. Each lists that
rank's chunks, and its own copy of whatever is not sharded.

Megatron adds `common.pt`, which holds all that is not sharded. Its loader merges that file into the
state dict, and so do we. It also pickles its own classes into every checkpoint. The weights must
load without them, as few who read those have Megatron installed, so such values are left out.
"""

from collections import defaultdict
from functools import cache, partial
from typing import Any

import torch
import xxhash

from meshstore._tensors.checkpoint_files.expansion import FREE_OBJECT_BYTES, ITEM_BYTES, Allowance
from meshstore._tensors.checkpoint_files.file_names import (
    DCP_DATA,
    DCP_METADATA,
    DCP_RANK_METADATA,
    MEGATRON_COMMON,
    megatron_backend,
)
from meshstore._tensors.checkpoint_files.files import (
    MissingFileError,
    damaged,
    file_size,
    first_few,
    unsupported,
)
from meshstore._tensors.checkpoint_files.model import (
    Checkpoint,
    CheckpointEntry,
    Chunk,
    Elements,
    SavedTensor,
    check_tree,
    too_large,
)
from meshstore._tensors.checkpoint_files.plain_values import NeedsPickleError
from meshstore._tensors.checkpoint_files.selecting import EntryName, may_hold
from meshstore._tensors.values.dtypes import dtype_name
from meshstore_core.errors import CheckpointError
from meshstore_core.limits import MAX_ENTRIES, MAX_NESTING
from meshstore_core.regions import Shape, local_shape
from meshstore_core.schema import Kind, entry_name
from meshstore_core.schema import Path as EntryPath
from meshstore_core.storage import Location, for_each

from .dcp_records import ListedTensor, Metadata, Record, locate, read_metadata
from .safe_globals import unknown_globals
from .torch_save import elements_of, on_disk, readable, safe_load, value_items


def read_dcp(
    folder: Location, names: list[str], allow_pickle: bool, entry: EntryName | None
) -> Checkpoint:
    """Open a DCP folder whose listing is `names`. Records outside `entry` may be skipped."""
    files = _metadata_files(folder, names)
    listings = for_each(folder, read_metadata, files)
    if entry is not None:
        _drop_unneeded(listings, entry)
    entries, differing = _merged(listings)
    if entry is not None:
        differing = [path for path in differing if may_hold(path, entry)]
    if differing:
        raise CheckpointError(
            f"{folder}: the ranks saved different values of "
            f"{first_few(list(map(entry_name, differing)))}, and a key holds only one. Pass "
            "entry= to load a part that they agree on, or read the folder with dcp.load."
        )
    listed_in = files[0] if len(files) == 1 else folder
    file_sizes: dict[Location, int] = {}
    for listing in listings:
        file_sizes |= listing.file_sizes
    common = folder / MEGATRON_COMMON
    if common.name in names:
        file_sizes[common] = file_size(common)

    leaves = _Leaves(folder, allow_pickle, sum(file_sizes.values()))
    records = [listed for listed in entries.values() if isinstance(listed, Record)]
    fetched = dict(zip(records, for_each(folder, Record.read, records), strict=True))
    for path, listed in entries.items():
        if isinstance(listed, Record):
            leaves.add_record(path, fetched[listed], listed.file)
        else:
            tensor = _tensor(entry_name(path), listed, listed_in, allow_pickle)
            leaves.items[path] = [CheckpointEntry(path, None, tensor)]
    if common.name in names:
        leaves.add_common(common)
    if leaves.left_out:
        leaves.warnings.append(
            f"{folder}: these entries were not loaded, because only a full pickle can read them: "
            f"{first_few(leaves.left_out)}. That could run any code. If you trust the checkpoint, "
            "install the packages that wrote it and pass allow_pickle=True."
        )
    items = _nested(leaves.items, listed_in)
    check_tree(items, listed_in)
    return Checkpoint("DCP", items, [*files, *file_sizes], warnings=leaves.warnings)


class _Leaves:
    """Collects a folder's values.

    Attributes:
        items: For the path of each value, the entries at it and below it.
        left_out: The names of those that need a pickle.
        warnings: What else was not loaded.
    """

    def __init__(self, folder: Location, allow_pickle: bool, file_bytes: int) -> None:
        self.items: dict[EntryPath, list[CheckpointEntry]] = {}
        self.left_out: list[str] = []
        self.warnings: list[str] = []
        self._folder = folder
        self._allow_pickle = allow_pickle
        self._allowance = Allowance(file_bytes, FREE_OBJECT_BYTES)

    def add_record(self, path: EntryPath, data: bytes, file: Location) -> None:
        try:
            value, has_crc = safe_load(data, file, self._allow_pickle)
            self.items[path] = value_items(path, value, file, self._allow_pickle, self._allowance)
        except NeedsPickleError:
            if megatron_backend(self._folder) is None:
                raise
            self.left_out.append(entry_name(path))
            return
        for item in self.items[path]:
            if item.kind is None:
                item.value.has_crc = has_crc

    def add_common(self, file: Location) -> None:
        """Add what Megatron's `common.pt` holds. A file of that name may also be another tool's."""
        try:
            state, may_pickle = _load_common(file, self._allow_pickle)
        except NeedsPickleError:
            self.left_out.append(file.name)
        except CheckpointError as error:
            if megatron_backend(self._folder) is not None:
                raise
            self.warnings.append(f"{file.name} is not loaded. {error}")
        else:
            if _has_names(state):
                return self._merge(state, file, may_pickle)
            self.warnings.append(
                f"{file} is not loaded, because it holds no state dict. Pass its path to load it."
            )

    def _merge(self, state: dict[str, Any], file: Location, allow_pickle: bool) -> None:
        """Add a state dict's values one by one, so that one that needs a pickle costs no other."""
        sharded = set(self.items)
        parents: set[EntryPath] = set()
        for path in sharded:
            parents.update(path[:depth] for depth in range(1, len(path)))
        clashes: list[str] = []

        def add(path: EntryPath, value: Any) -> None:
            self._allowance.spend(ITEM_BYTES, file)
            if path in sharded or (path in parents and not _has_names(value)):
                clashes.append(entry_name(path))
                return
            if path not in parents:
                try:
                    self.items[path] = value_items(path, value, file, allow_pickle, self._allowance)
                    return
                except NeedsPickleError:
                    if not _has_names(value) or len(path) == MAX_NESTING:
                        self.left_out.append(entry_name(path))
                        return
            for name, child in value.items():
                add((*path, name), child)

        for name, value in state.items():
            add((name,), value)
        if clashes:
            raise CheckpointError(
                f"{file} and the DCP checkpoint beside it both have {first_few(clashes)}, so they "
                "may be from different saves. Move the one that you do not want to another folder."
            )


def _load_common(file: Location, allow_pickle: bool) -> tuple[Any, bool]:
    """Return the file's value, and whether it may be pickled, which an `Unknown` must not be."""
    with on_disk(file) as path:
        try:
            return safe_load(path, file, allow_pickle).value, allow_pickle
        except NeedsPickleError as refusal:
            try:
                return safe_load(path, file, False, unknown=unknown_globals(path)).value, False
            except Exception:
                raise refusal from None


def _has_names(value: object) -> bool:
    """Whether a value is a dict whose keys are all strings."""
    return isinstance(value, dict) and all(type(name) is str for name in value)


def _drop_unneeded(listings: list[Metadata], entry: EntryName) -> None:
    """Drop what lies outside the entry. If nothing is in it, keep all, for the error to list."""
    paths = set[EntryPath]().union(*(listing.entries for listing in listings))
    inside = {path for path in paths if may_hold(path, entry)}
    if not inside:
        return
    for listing in listings:
        for path in listing.entries.keys() - inside:
            # A tensor in a dict above the entry stays, as it may show that to be half a model.
            is_beside = len(path) == 1 or may_hold(path[:-1], entry)
            if not (is_beside and isinstance(listing.entries[path], ListedTensor)):
                del listing.entries[path]


def _metadata_files(folder: Location, names: list[str]) -> list[Location]:
    """Return `.metadata` if it exists, as `dcp.load` does, and otherwise each rank's file."""
    if DCP_METADATA in names or not any(map(DCP_RANK_METADATA.fullmatch, names)):
        return [folder / DCP_METADATA]
    ranks = set()
    for name in names:
        match = DCP_RANK_METADATA.fullmatch(name) or DCP_DATA.fullmatch(name)
        if match:
            ranks.add(int(match[1]))
    files = [folder / f"__{rank}{DCP_METADATA}" for rank in range(len(ranks))]
    for file in files:
        if file.name not in names:
            raise MissingFileError(f"{file} is missing. Did that rank finish its save?")
    return files


def _merged(
    listings: list[Metadata],
) -> tuple[dict[EntryPath, ListedTensor | Record], list[EntryPath]]:
    """Merge the ranks' entries, and also return the paths of those whose copies differ."""
    entries: dict[EntryPath, ListedTensor | Record] = {}
    differing: dict[EntryPath, None] = {}

    @cache
    def digest(record: Record) -> bytes:
        return xxhash.xxh3_128_digest(record.read())

    for listing in listings:
        for path, listed in listing.entries.items():
            first = entries.setdefault(path, listed)
            if first is listed:
                continue
            copies = _add_listing(first, listed)
            if path in differing:  # so no further copy need be read
                continue
            if copies is None or any(a != b and digest(a) != digest(b) for a, b in copies):
                differing[path] = None
    return entries, list(differing)


def _add_listing(
    first: ListedTensor | Record, other: ListedTensor | Record
) -> list[tuple[Record, Record]] | None:
    """Add another rank's chunks to `first`, and return the pairs of records that must be equal.

    Return None if the two cannot be listings of one value.
    """
    if isinstance(first, Record) and isinstance(other, Record):
        return [(first, other)]
    if isinstance(first, Record) or isinstance(other, Record):
        return None
    if (first.dtype, first.shape) != (other.dtype, other.shape):
        return None
    return [(first.chunks.setdefault(box, record), record) for box, record in other.chunks.items()]


def _tensor(
    name: str, listed: ListedTensor, listed_in: Location, allow_pickle: bool
) -> SavedTensor:
    tensor = SavedTensor(listed.dtype, listed.shape, has_crc=True, name=name)
    for box, record in listed.chunks.items():
        load = partial(_load_chunk, record, tensor, local_shape(box), allow_pickle)
        find = partial(locate, record, listed.dtype, local_shape(box))
        tensor.chunks.append(Chunk(box, record.file, record.offset, load, find))
    tensor.check_coverage(listed_in)
    return tensor


def _load_chunk(record: Record, tensor: SavedTensor, shape: Shape, allow_pickle: bool) -> Elements:
    """Decode one record with torch, and check that it is the chunk that the metadata lists."""
    name = tensor.name
    data = record.read()
    if data[4:10] == b'\0\0\0\0{"':
        what = "DCP's SerializationFormat.SAFETENSORS"
        raise unsupported(record.file, what, "dcp.load does not read it either.")
    value, has_crc = safe_load(data, record.file, allow_pickle, is_tensor=True)
    tensor.has_crc &= has_crc
    if isinstance(value, torch.Tensor):
        value = readable(value, name, record.file)
        if (dtype_name(value.dtype), value.shape) == (tensor.dtype, shape):
            return elements_of(value, name, record.file)
        if value.shape == shape:  # a custom planner may cast what it writes
            what = f"{name!r:.200}, listed as {tensor.dtype} and written as {value.dtype},"
            raise unsupported(record.file, what, "Read it with dcp.load instead.")
    why = f"its record at byte {record.offset:,} is not the {shape} shard of {name!r:.200}"
    raise damaged(record.file, why)


def _nested(
    leaves: dict[EntryPath, list[CheckpointEntry]], file: Location
) -> list[CheckpointEntry]:
    """Rebuild the containers around the leaves, from the path that DCP keeps for each leaf.

    An int in a path indexes a list, and a skipped index becomes None. DCP turns dict keys into
    strings, and they stay strings here. Only the destination of a get can tell that "2" was an int.
    """
    items = [CheckpointEntry((), Kind.DICT, None)]
    children: dict[EntryPath, dict[str | int, None]] = defaultdict(dict)
    for path in leaves:
        for depth, name in enumerate(path):
            children[path[:depth]][name] = None
    if not children.keys().isdisjoint(leaves):
        raise damaged(file, "one of its entries lies inside another")

    def add_children(parent: EntryPath) -> None:
        names: Any = children.get(parent, {})
        if parent and _is_list(names):
            if len(items) + max(names) >= MAX_ENTRIES:
                raise too_large(file)
            names = range(max(names) + 1)
        for name in names:
            path = (*parent, name)
            if path in children:
                kind = Kind.LIST if _is_list(children[path]) else Kind.DICT
                items.append(CheckpointEntry(path, kind, None))
                add_children(path)
            else:
                items.extend(leaves.get(path) or [CheckpointEntry(path, Kind.OBJECT, None)])

    add_children(())
    return items


def _is_list(names: dict[str | int, None]) -> bool:
    return all(type(name) is int and name >= 0 for name in names)
