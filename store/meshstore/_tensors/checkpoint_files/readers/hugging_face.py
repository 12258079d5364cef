"""Reads safetensors files that other tools wrote, and Hugging Face's indexes.

A checkpoint is one file, several files with an index, a numbered series with no index, or the files
that torch's `HuggingFaceStorageWriter` leaves for each rank.
"""

import re
from collections.abc import Callable

from meshstore._tensors.checkpoint_files.files import (
    MAX_INDEX_BYTES,
    MissingFileError,
    damaged,
    member,
    parse_json,
    read_all,
)
from meshstore._tensors.checkpoint_files.manifest import MANIFEST
from meshstore._tensors.checkpoint_files.model import (
    Checkpoint,
    CheckpointEntry,
    Chunk,
    SavedTensor,
    check_tree,
    checked_shape,
)
from meshstore._tensors.checkpoint_files.safetensors_file import OUR_MARK, Header, read_header
from meshstore_core.errors import CheckpointError
from meshstore_core.regions import box_region
from meshstore_core.schema import METADATA, Kind
from meshstore_core.storage import Location, for_each

_SHARDING = "DCP_SHARDING_INFO"
_SERIES = re.compile(r"(.*-)(\d+)-of-(\d+)((?:\.\w+)?\.safetensors)")
_RANK_FILE = re.compile(r"shard-(\d+)-")


def read_weight_map(index: Location) -> dict[str, Location]:
    """Return the file of each tensor, by name, as an index lists them."""
    fields = parse_json(read_all(index, MAX_INDEX_BYTES), index)
    weight_map = fields.get("weight_map") if isinstance(fields, dict) else None
    if not isinstance(weight_map, dict):
        raise damaged(index, "it has no weight_map")
    return {name: member(index.parent, file, index) for name, file in weight_map.items()}


def read_indexed(
    index: Location, read_file: Callable[[Location], Checkpoint], format_name: str
) -> Checkpoint:
    """Open the files that an index lists and no others, so that stale ones are never mixed in.

    All that those files hold is read, as transformers does.
    `read_file` opens one listed file, which may be safetensors or `torch.save`.
    """
    weight_map = read_weight_map(index)
    listed = list(dict.fromkeys(weight_map.values()))
    files = dict(zip(listed, map(_by_name, for_each(index, read_file, listed)), strict=True))
    homes: dict[object, Location] = dict(weight_map.items())
    for file, entries in files.items():
        for name in entries:
            is_unlisted = name not in weight_map and name != METADATA
            if is_unlisted and homes.setdefault(name, file) != file:
                raise damaged(index, f"it does not say which of two files has {name!r:.200}")
    items = [CheckpointEntry((), Kind.DICT, None)]
    for name, file in homes.items():
        if name not in files[file]:
            raise damaged(file, f"it lacks {name!r:.200}, which {index.name} places there")
        items += files[file][name]
    check_tree(items, index)
    return Checkpoint(format_name, items, [index, *files])


def read_member(file: Location) -> Checkpoint:
    """Open a file that was found in a folder or an index, and not named by the user."""
    return _flat("safetensors", _foreign_header(file).tensors, [file])


def read_single(file: Location) -> Checkpoint:
    """Open one file that the user named. It may be a data file of our own format."""
    header = read_header(file)
    if _RANK_FILE.match(file.name) and _SHARDING in header.metadata:
        raise CheckpointError(f"{file} holds one rank's shards; pass its directory")
    return _flat("safetensors", header.tensors, [file])


def read_unindexed(folder: Location, files: list[Location]) -> Checkpoint:
    """Open the files of a folder that has no index, if they clearly come from one save."""
    if by_rank := [file for file in files if _RANK_FILE.match(file.name)]:
        if len({found[3] for f in by_rank if (found := _SERIES.fullmatch(f.name))}) > 1:
            raise CheckpointError(
                f"{folder} holds shards of different saves, as their '-of-' counts differ. "
                "Move the files of the older save to another directory."
            )
        return _read_sharded(folder, by_rank)
    numbered = filter(None, (_SERIES.fullmatch(file.name) for file in files))
    series = {found.group(1, 3, 4): found for found in numbered}
    if len(series) > 1 or (not series and len(files) > 1):
        raise CheckpointError(
            f"{folder} has no index, and {[file.name for file in files[:6]]} may be from different "
            "saves. Pass the one file to load, or move the older files to another directory."
        )
    for found in series.values():
        numbers = range(1, min(int(found[3]), len(files) + 1) + 1)
        files = [
            folder / f"{found[1]}{n:0{len(found[2])}}-of-{found[3]}{found[4]}" for n in numbers
        ]
    tensors: dict[str, SavedTensor] = {}
    for file in files:
        for name, tensor in _foreign_header(file).tensors.items():
            if tensors.setdefault(name, tensor) is not tensor:
                raise damaged(file, f"{name!r:.200} is also in another file")
    return _flat("safetensors", tensors, files or [folder])


def _read_sharded(folder: Location, files: list[Location]) -> Checkpoint:
    """Open torch's per-rank files. They lack global shapes, so the shards' ends give those."""
    ranks = {int(found[1]) for file in files if (found := _RANK_FILE.match(file.name))}
    if gap := next((n for n in range(1, len(ranks) + 1) if n not in ranks), None):
        raise MissingFileError(f"{folder}/shard-{gap:05}-*.safetensors is missing")
    tensors: dict[str, SavedTensor] = {}
    for file, header in zip(files, for_each(folder, read_header, files), strict=True):
        places = parse_json(str(header.metadata.get(_SHARDING)), file)
        for name, shard in header.tensors.items():
            place = places.get(name) if isinstance(places, dict) else None
            offsets = place.get("saved_offsets") if isinstance(place, dict) else None
            offsets = checked_shape(offsets, name, file)
            whole = tensors.setdefault(name, SavedTensor(shard.dtype, (0,) * len(shard.shape)))
            if (
                not len(offsets) == len(shard.shape) == len(whole.shape)
                or shard.dtype != whole.dtype
            ):
                raise damaged(file, f"its shard of {name!r:.200} does not fit the others")
            ends = [at + size if size else 0 for at, size in zip(offsets, shard.shape, strict=True)]
            whole.shape = checked_shape(tuple(map(max, whole.shape, ends)), name, file)
            whole.chunks.append(
                Chunk(box_region(offsets, shard.shape), file, shard.chunks[0].offset)
            )
    for name, tensor in tensors.items():
        tensor.check_coverage(name, folder)
    return _flat("sharded safetensors", tensors, files)


def _by_name(checkpoint: Checkpoint) -> dict[object, list[CheckpointEntry]]:
    """Group a file's entries by their top-level name."""
    found: dict[object, list[CheckpointEntry]] = {}
    for item in checkpoint.items[1:]:
        found.setdefault(item.path[0], []).append(item)
    return found


def _foreign_header(file: Location) -> Header:
    """Read a header. If meshstore wrote the file, its manifest has been lost, so raise."""
    header = read_header(file)
    if OUR_MARK in header.metadata:
        raise MissingFileError(
            f"{file.parent / MANIFEST} is missing. It holds the checkpoint's nesting, its digests "
            "and the values other than tensors. Restore it from a backup, or load each "
            ".safetensors file by its own path to get only the tensors."
        )
    return header


def _flat(format_name: str, tensors: dict[str, SavedTensor], files: list[Location]) -> Checkpoint:
    items = [
        CheckpointEntry((), Kind.DICT, None),
        *(CheckpointEntry((name,), None, t) for name, t in tensors.items()),
    ]
    check_tree(items, files[0])
    return Checkpoint(format_name, items, files)
