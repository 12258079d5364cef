"""`meshstore.json`: what safetensors and its index cannot say. Written and read here alone."""

import json
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from meshstore_core.errors import CheckpointError
from meshstore_core.regions import whole_region
from meshstore_core.schema import Kind

from .dtypes import ITEMSIZES, as_written
from .files import MAX_INDEX_BYTES, MAX_JSON_BYTES, damaged, hold, member, parse_json, read_all
from .model import Checkpoint, Chunk, Item, Tensor, check_tree, checked_shape
from .safetensors_file import Header, read_header

FORMAT = 2  # the newest
MANIFEST = "meshstore.json"
INDEX = "model.safetensors.index.json"
MAX_HELD_FILES = 256  # well below the usual limit of 1,024 descriptors

_FORMAT_1_TAGS = frozenset(
    {"int", "float", "complex", "range", "bytes", "bytearray", "tuple", "set", "frozenset", "size"}
    | {"dict", "ordered_dict", "counter", "default_dict", "deque", "path", "dtype", "device"}
    | {"array", "scalar", "tensor", "pickle"}
)
_KINDS: dict[str, Kind | None] = {"tensor": None} | {kind.name.lower(): kind for kind in Kind}


class FileRecord(msgspec.Struct):
    size: int
    header_digest: str


class TensorRecord(msgspec.Struct):
    file: str
    dtype: str
    shape: list[int]
    digest: str


class _Manifest(msgspec.Struct):
    format: int
    files: dict[str, FileRecord]
    tensors: dict[str, TensorRecord]
    entries: list[tuple[list[str | int], str, Any]]


def encode_manifest(
    items: list[Item],
    names: dict[Tensor, str],
    files: dict[str, FileRecord],
    tensors: dict[str, TensorRecord],
) -> bytes:
    entries = [
        (list(path), "tensor", names[value])
        if kind is None
        else (list(path), kind.name.lower(), value)
        for path, kind, value in items
    ]
    fields = {
        "format": _oldest_format(items),
        "files": msgspec.to_builtins(files),
        "tensors": msgspec.to_builtins(tensors),
        "entries": entries,
    }
    return json.dumps({**fields, "checksum": _checksum(fields)}).encode() + b"\n"


def encode_index(tensors: dict[str, TensorRecord], total_size: int) -> bytes:
    return json.dumps(_index(tensors, total_size), indent=2).encode() + b"\n"


def read_ours(folder: Path) -> Checkpoint:
    file = folder / MANIFEST
    manifest = _parse(file)
    headers: dict[str, Header] = {}
    for name, record in manifest.files.items():
        weights = member(folder, name, file)
        # Held open, so that a save which replaces the directory does not disturb this reader.
        headers[name] = _header(hold(weights) if len(headers) < MAX_HELD_FILES else weights, record)
    tensors = {name: _tensor(name, manifest, headers, file) for name in manifest.tensors}
    _check_index(folder / INDEX, manifest, sum(each.nbytes for each in tensors.values()))
    items = []
    for path, kind, value in manifest.entries:
        if kind not in _KINDS or (
            kind == "tensor" and not (type(value) is str and value in tensors)
        ):
            raise damaged(file, f"its entry {path!r:.200} is of no known kind")
        items.append(Item(tuple(path), _KINDS[kind], tensors[value] if kind == "tensor" else value))
    check_tree(items, file)
    files = [file, folder / INDEX, *map(folder.joinpath, headers)]
    return Checkpoint(f"meshstore {manifest.format}", items, files, has_digests=True)


def listed_files(folder: Path) -> set[str] | None:
    """The names of our own files in a directory, or None if its manifest does not tell."""
    try:
        return {MANIFEST, INDEX, *_parse(folder / MANIFEST).files}
    except CheckpointError:
        return None


def _oldest_format(items: list[Item]) -> int:
    """What needs nothing of format 2 is written as format 1, which every release reads."""
    for _, kind, value in items:
        if kind is None:
            if as_written(value.dtype, value.shape) != as_written(value.dtype, value.shape, 1):
                return 2
        elif _has_newer_tag(value):
            return 2
    return 1


def _has_newer_tag(data: object) -> bool:
    if isinstance(data, dict):
        return not data.keys() <= _FORMAT_1_TAGS or any(map(_has_newer_tag, data.values()))
    return isinstance(data, list) and any(map(_has_newer_tag, data))


def _parse(file: Path) -> _Manifest:
    fields = parse_json(read_all(file, MAX_JSON_BYTES), file)
    version = fields.get("format") if isinstance(fields, dict) else None
    if type(version) is int and version > FORMAT:
        raise CheckpointError(
            f"{file} is of the newer format {version}, and this meshstore reads up to format "
            f"{FORMAT}. Upgrade meshstore."
        )
    if version not in range(1, FORMAT + 1) or fields.pop("checksum", None) != _checksum(fields):
        raise damaged(file, "its checksum does not match")
    try:
        return msgspec.convert(fields, _Manifest)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise damaged(file, f"{error!s:.200}") from None


def _checksum(fields: object) -> str:
    """Of the content, not of its spelling, so that a change of line endings does no harm."""
    return xxhash.xxh3_128_hexdigest(json.dumps(fields, separators=(",", ":")).encode())


def _header(file: Path, record: FileRecord) -> Header:
    header = read_header(file)
    if (header.file_size, header.digest) != (record.size, record.header_digest):
        raise damaged(file, "its header is not the one that was saved")
    return header


def _tensor(name: str, manifest: _Manifest, headers: dict[str, Header], file: Path) -> Tensor:
    record = manifest.tensors[name]
    shape = checked_shape(record.shape, name, file)
    found = headers[record.file].tensors.get(name) if record.file in headers else None
    if (
        found is not None
        and record.dtype in ITEMSIZES
        and (found.dtype, found.shape) == as_written(record.dtype, shape, manifest.format)
    ):
        chunk = Chunk(whole_region(shape), found.chunks[0].file, found.chunks[0].offset)
        return Tensor(record.dtype, shape, [chunk], record.digest)
    raise damaged(file, f"its tensor {name!r:.200} is not in {record.file!r:.200} as described")


def _index(tensors: dict[str, TensorRecord], total_size: int) -> dict[str, object]:
    weight_map = {name: record.file for name, record in tensors.items()}
    return {"metadata": {"total_size": total_size}, "weight_map": weight_map}


def _check_index(file: Path, manifest: _Manifest, total_size: int) -> None:
    """We do not need the index, but other readers of the checkpoint do."""
    if parse_json(read_all(file, MAX_INDEX_BYTES), file) != _index(manifest.tensors, total_size):
        raise damaged(file, f"it disagrees with {MANIFEST}")
