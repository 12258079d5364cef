"""Encodes and validates `meshstore.json`, and opens a checkpoint that has one.

The manifest holds what safetensors files and their index cannot: the nesting of the value, tied
tensors, the values that are not tensors, and the digests. docs/checkpoint-format.md specifies it.
The order of the fields below is part of that format.
"""

import json
from math import prod
from typing import Any

import msgspec
import xxhash

from meshstore_core.digests import BLOCK, tensor_digest
from meshstore_core.errors import CheckpointError
from meshstore_core.limits import MAX_VERSION
from meshstore_core.regions import whole_region
from meshstore_core.schema import Kind
from meshstore_core.storage import Location, for_each

from .files import (
    MAX_JSON_BYTES,
    damaged,
    disk_errors,
    member,
    parse_json,
    read_all,
)
from .model import (
    ITEMSIZES,
    Checkpoint,
    CheckpointEntry,
    Chunk,
    SavedTensor,
    check_tree,
    checked_shape,
)
from .safetensors_file import Header, as_written, read_header

FORMAT = 2  # the newest format that this release reads and writes
MANIFEST = "meshstore.json"
INDEX = "model.safetensors.index.json"
MAX_HELD_FILES = 256  # well below the usual limit of 1,024 descriptors

_FORMAT_1_TAGS = frozenset(
    {"int", "float", "complex", "range", "bytes", "bytearray", "tuple", "set", "frozenset", "size"}
    | {"dict", "ordered_dict", "counter", "default_dict", "deque", "path", "dtype", "device"}
    | {"array", "scalar", "tensor", "pickle"}
)
_KINDS = {kind.name.lower(): kind for kind in Kind}


class FileRecord(msgspec.Struct):
    """The manifest's description of one data file."""

    size: int
    header_digest: str


class TensorRecord(msgspec.Struct, omit_defaults=True):
    """The manifest's description of one tensor."""

    file: str
    dtype: str
    shape: list[int]
    digest: str
    blocks: bytes = b""  # the block hashes, concatenated, if the tensor has several blocks


class Manifest(msgspec.Struct, omit_defaults=True):
    """The contents of `meshstore.json`, apart from its checksum."""

    format: int
    files: dict[str, FileRecord]
    tensors: dict[str, TensorRecord]
    entries: list[tuple[list[str | int], str, Any]]
    version: int | None = None
    save_id: str | None = None  # set in object storage, where the index may lag behind this

    @classmethod
    def of(
        cls,
        items: list[CheckpointEntry],
        names: dict[SavedTensor, str],
        files: dict[str, FileRecord],
        tensors: dict[str, TensorRecord],
    ) -> "Manifest":
        """Build a manifest for these entries, in the oldest format that can hold them."""
        entries = []
        for path, kind, value in items:
            if kind is None:
                entries.append((list(path), "tensor", names[value]))
            else:
                entries.append((list(path), kind.name.lower(), value))
        return cls(_oldest_format(items), files, tensors, entries)

    def encode(self) -> bytes:
        # The entries are JSON already, and may hold text that msgspec would refuse.
        fields = msgspec.to_builtins(msgspec.structs.replace(self, entries=[]))
        fields["entries"] = self.entries
        return json.dumps({**fields, "checksum": _checksum(fields)}).encode() + b"\n"

    def index(self) -> dict[str, object]:
        """Return the contents of the Hugging Face index that matches this manifest."""
        records = self.tensors.values()
        total = sum(prod(record.shape) * ITEMSIZES.get(record.dtype, 0) for record in records)
        weight_map = {name: record.file for name, record in self.tensors.items()}
        return {"metadata": {"total_size": total}, "weight_map": weight_map}

    def encode_index(self) -> bytes:
        return json.dumps(self.index(), indent=2).encode() + b"\n"

    def check_index(self, file: Location) -> None:
        """Raise unless the index file matches. Only other tools read it, but they rely on it."""
        if parse_json(read_all(file, MAX_JSON_BYTES), file) != self.index():
            raise damaged(file, f"it disagrees with {MANIFEST}")


def read_ours(folder: Location) -> Checkpoint:
    """Open a checkpoint that meshstore wrote, and check its headers against the manifest."""
    file = folder / MANIFEST
    manifest = read_manifest(file)
    weights = {name: member(folder, name, file) for name in manifest.files}
    # Keep the files open, so that a save which replaces the directory does not disturb this reader.
    for name in list(weights)[:MAX_HELD_FILES]:
        with disk_errors("read", weights[name]):
            weights[name] = weights[name].held()

    def header_of(name: str) -> Header:
        header = read_header(weights[name])
        if FileRecord(header.file_size, header.digest) != manifest.files[name]:
            raise damaged(weights[name], "its header is not the one that was saved")
        return header

    headers = dict(zip(weights, for_each(folder, header_of, list(weights)), strict=True))
    tensors = {name: _tensor(name, manifest, headers, file) for name in manifest.tensors}
    items = []
    for path, kind, value in manifest.entries:
        if kind in _KINDS:
            items.append(CheckpointEntry(tuple(path), _KINDS[kind], value))
        elif kind == "tensor" and type(value) is str and value in tensors:
            items.append(CheckpointEntry(tuple(path), None, tensors[value]))
        else:
            raise damaged(
                file, f"its entry {path!r:.200} has an unknown kind or names an unknown tensor"
            )
    check_tree(items, file)
    files = [file, folder / INDEX, *weights.values()]
    checkpoint = Checkpoint(f"meshstore {manifest.format}", items, files, has_digests=True)
    checkpoint.version = manifest.version
    try:
        manifest.check_index(folder / INDEX)
    except CheckpointError:
        if manifest.save_id is None:
            raise
        files.remove(folder / INDEX)
        checkpoint.warnings.append(
            f"{folder} is complete, but its save has not updated {INDEX}, so other tools may read "
            "an earlier checkpoint there, or none. If that save is no longer running, save again "
            "to repair the index."
        )
    return checkpoint


def listed_files(folder: Location) -> set[str] | None:
    """Return the names of a checkpoint's own files, or None without a valid manifest."""
    try:
        return {MANIFEST, INDEX, *read_manifest(folder / MANIFEST).files}
    except CheckpointError:
        return None


def _oldest_format(items: list[CheckpointEntry]) -> int:
    """Return 1 unless an entry needs format 2, so that older releases read all they can."""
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


def read_manifest(file: Location) -> Manifest:
    """Read a manifest, and check its format number, checksum and types."""
    fields = parse_json(read_all(file, MAX_JSON_BYTES), file)
    version = fields.get("format") if isinstance(fields, dict) else None
    if type(version) is int and version > FORMAT and not _had_known_format(fields):
        raise CheckpointError(
            f"{file} has the newer format {version}, and this meshstore reads up to format "
            f"{FORMAT}. Upgrade meshstore."
        )
    if version not in range(1, FORMAT + 1) or fields.pop("checksum", None) != _checksum(fields):
        raise damaged(file, "its format number or its checksum is wrong")
    try:
        manifest = msgspec.convert(fields, Manifest)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise damaged(file, f"{error!s:.200}") from None
    if not 0 <= (manifest.version or 0) <= MAX_VERSION:
        raise damaged(file, f"its version {manifest.version} is out of range")
    return manifest


def _had_known_format(fields: dict[str, Any]) -> bool:
    """Whether the checksum is right for another format number, which damage has then changed."""
    content = {name: value for name, value in fields.items() if name != "checksum"}
    checksums = [_checksum(content | {"format": number}) for number in range(1, FORMAT + 1)]
    return fields.get("checksum") in checksums


def _checksum(fields: object) -> str:
    """Hash the parsed content, so that a change of whitespace or line endings does no harm."""
    return xxhash.xxh3_128_hexdigest(json.dumps(fields, separators=(",", ":")).encode())


def _tensor(
    name: str, manifest: Manifest, headers: dict[str, Header], file: Location
) -> SavedTensor:
    record = manifest.tensors[name]
    shape = checked_shape(record.shape, name, file)
    header = headers.get(record.file)
    in_file = header.tensors.get(name) if header else None
    if (
        in_file is None
        or record.dtype not in ITEMSIZES
        or (in_file.dtype, in_file.shape) != as_written(record.dtype, shape, manifest.format)
    ):
        raise damaged(file, f"its tensor {name!r:.200} is not in {record.file!r:.200} as described")
    chunk = Chunk(whole_region(shape), in_file.chunks[0].file, in_file.chunks[0].offset)
    tensor = SavedTensor(record.dtype, shape, [chunk], record.digest, name=name)
    if record.blocks:
        hashes = [record.blocks[start : start + 16] for start in range(0, len(record.blocks), 16)]
        if len(hashes) != -(-tensor.nbytes // BLOCK) or tensor_digest(hashes) != record.digest:
            raise damaged(file, f"the block hashes of {name!r:.200} do not match its digest")
        tensor.block_hashes = hashes
    return tensor
