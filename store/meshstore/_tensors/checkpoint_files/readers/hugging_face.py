"""Chooses the files of a Hugging Face folder, and reads safetensors that other tools wrote.

A checkpoint is one file, several files with an index, a numbered series with no index, or the files
that torch's `HuggingFaceStorageWriter` leaves for each rank.
"""

import contextlib
import re
from collections.abc import Callable

from meshstore._tensors.checkpoint_files.file_names import ADAPTERS, ANY_INDEX
from meshstore._tensors.checkpoint_files.files import (
    MAX_INDEX_BYTES,
    MissingFileError,
    damaged,
    member,
    optional_json,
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
# What marks a variant in a name, such as ".fp16".
_VARIANT = re.compile(r"(?<=.)\.[A-Za-z]\w*(?=(-\d+-of-\d+)?\.(safetensors|json)$)(?<!\.index)")
# The order in which transformers looks, and then diffusers.
_PREFERRED = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin.index.json",
    "diffusion_pytorch_model.bin",
)


def main_file(folder: Location, names: list[str]) -> Location | None:
    """Return the file that `config.json` names, or one with a standard name, or the only index."""
    config = folder / "config.json"
    configured = optional_json(config).get("transformers_weights")
    if configured is not None:
        return member(folder, configured, config)
    for name in _PREFERRED:
        if name in names:
            index = folder / f"{name}.index.json"
            # An index that lists this very file makes it one part of several.
            with contextlib.suppress(CheckpointError):
                if index.name in names and folder / name in _read_weight_map(index).values():
                    return index
            return folder / name
    all_indexes = list(filter(ANY_INDEX.fullmatch, names))
    for suffix in ".safetensors.", ".bin.":
        indexes = _without_variants([name for name in all_indexes if suffix in name])
        if len(indexes) == 1:
            return folder / indexes[0]
        if weight_files(folder, names):
            break
    return None


def weight_files(folder: Location, names: list[str]) -> list[Location]:
    """Return the safetensors files that may hold the model, in a folder with no `main_file`."""
    names = [name for name in names if name.endswith(".safetensors") and name not in ADAPTERS]
    return [folder / name for name in _without_variants(names)]


def _without_variants(names: list[str]) -> list[str]:
    """Drop a variant such as `unet.fp16.safetensors` if `unet.safetensors` is there too."""
    present = set(names)
    return [name for name in names if _VARIANT.sub("", name) not in present - {name}]


def _read_weight_map(index: Location) -> dict[str, Location]:
    """Return the file of each tensor, by name, as an index lists them."""
    weight_map = _field(parse_json(read_all(index, MAX_INDEX_BYTES), index), "weight_map")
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
    weight_map = _read_weight_map(index)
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
    by_rank = [file for file in files if _RANK_FILE.match(file.name)]
    if by_rank:
        return _read_sharded(folder, by_rank)
    series = {match.group(1, 3, 4): match for match in _matches(_SERIES.fullmatch, files)}
    if len(series) > 1 or (not series and len(files) > 1):
        raise CheckpointError(
            f"{folder} has no index, and {[file.name for file in files[:6]]} may be from different "
            "saves. Pass the one file to load, or move the older files to another directory."
        )
    if series:  # read the files that it should have, so that a missing one is noticed
        [match] = series.values()
        stem, digits, count, suffix = match.groups()
        numbers = range(min(int(count), len(files) + 1) + 1)
        zeroth, *rest = [folder / f"{stem}{n:0{len(digits)}}-of-{count}{suffix}" for n in numbers]
        files = [zeroth, *rest] if zeroth in files else rest  # gpt-oss counts 0, 1 and 2 "of 2"
    tensors: dict[str, SavedTensor] = {}
    for file in files:
        for name, tensor in _foreign_header(file).tensors.items():
            if tensors.setdefault(name, tensor) is not tensor:
                raise damaged(file, f"{name!r:.200} is also in another file")
    return _flat("safetensors", tensors, files or [folder])


def _read_sharded(folder: Location, files: list[Location]) -> Checkpoint:
    """Open torch's per-rank files. They lack global shapes, so the shards' ends give those."""
    if len({match[3] for match in _matches(_SERIES.fullmatch, files)}) > 1:
        raise CheckpointError(
            f"{folder} holds shards of different saves, as their '-of-' counts differ. "
            "Move the files of the older save to another directory."
        )
    ranks = {int(match[1]) for match in _matches(_RANK_FILE.match, files)}
    for rank in range(1, len(ranks) + 1):
        if rank not in ranks:
            raise MissingFileError(f"{folder}/shard-{rank:05}-*.safetensors is missing")
    tensors: dict[str, SavedTensor] = {}
    for file, header in zip(files, for_each(folder, read_header, files), strict=True):
        places = parse_json(str(header.metadata.get(_SHARDING)), file)
        for name, shard in header.tensors.items():
            saved_offsets = _field(_field(places, name), "saved_offsets")
            offsets = checked_shape(saved_offsets, name, file)
            dims = len(shard.shape)
            whole = tensors.setdefault(name, SavedTensor(shard.dtype, (0,) * dims, name=name))
            if len(offsets) != dims or len(whole.shape) != dims or shard.dtype != whole.dtype:
                raise damaged(file, f"its shard of {name!r:.200} does not fit the others")
            region = box_region(offsets, shard.shape)
            ends = [runs[0][1] if runs else 0 for runs in region]
            whole.shape = checked_shape(tuple(map(max, whole.shape, ends)), name, file)
            whole.chunks.append(Chunk(region, file, shard.chunks[0].offset))
    for tensor in tensors.values():
        tensor.check_coverage(folder)
    return _flat("sharded safetensors", tensors, files)


def _matches(
    match: Callable[[str], re.Match[str] | None], files: list[Location]
) -> list[re.Match[str]]:
    return list(filter(None, (match(file.name) for file in files)))


def _field(fields: object, name: str) -> object:
    """Return a member of some JSON that should be an object, or None."""
    return fields.get(name) if isinstance(fields, dict) else None


def _by_name(checkpoint: Checkpoint) -> dict[object, list[CheckpointEntry]]:
    """Group a file's entries by their top-level name."""
    groups: dict[object, list[CheckpointEntry]] = {}
    for item in checkpoint.items[1:]:
        groups.setdefault(item.path[0], []).append(item)
    return groups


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
    items = [CheckpointEntry((), Kind.DICT, None)]
    items += [CheckpointEntry((name,), None, tensor) for name, tensor in tensors.items()]
    check_tree(items, files[0])
    return Checkpoint(format_name, items, files)
