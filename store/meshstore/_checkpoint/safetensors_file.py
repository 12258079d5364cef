"""The header of one safetensors file.

The safetensors library neither writes a file piece by piece nor tells where a tensor lies in one.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import xxhash

from meshstore_core.regions import whole_region

from .dtypes import BY_SPELLING, as_written
from .files import MAX_INDEX_BYTES, damaged, opened, parse_json
from .model import Chunk, Tensor, checked_shape

METADATA_NAME = "__metadata__"
OUR_MARK = "meshstore"


@dataclass
class Header:
    tensors: dict[str, Tensor]
    metadata: dict[str, object]
    digest: str
    file_size: int


def header_digest(header: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(header)


def encode_header(tensors: dict[str, Tensor]) -> bytes:
    """For these tensors, end to end in this order."""
    fields: dict[str, object] = {METADATA_NAME: {"format": "pt", OUR_MARK: "1"}}
    offset = 0
    for name, tensor in tensors.items():
        dtype, shape = as_written(tensor.dtype, tensor.shape)
        fields[name] = {
            "dtype": dtype,
            "shape": shape,
            "data_offsets": (offset, offset + tensor.nbytes),
        }
        offset += tensor.nbytes
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def read_header(file: Path) -> Header:
    with opened(file) as (stream, file_size):
        prefix = stream.read(8)
        length = int.from_bytes(prefix, "little")
        if prefix == b"version ":
            raise damaged(file, "it is a Git LFS pointer, and `git lfs pull` fetches its data")
        if len(prefix) < 8 or length > min(file_size - 8, MAX_INDEX_BYTES):
            raise damaged(file, f"it has {file_size:,} bytes and claims a header of {length:,}")
        text = stream.read(length)
    fields = parse_json(text, file)
    metadata = (fields.pop(METADATA_NAME, None) or {}) if isinstance(fields, dict) else None
    if not isinstance(metadata, dict):
        raise damaged(file, "its header is no table of tensors")
    tensors = {name: _tensor(name, field, file, 8 + length) for name, field in fields.items()}
    end = 8 + length
    for offset, size in sorted((each.chunks[0].offset, each.nbytes) for each in tensors.values()):
        if offset != end:
            raise damaged(file, f"its tensors overlap or leave a gap at byte {end:,}")
        end += size
    if end != file_size:
        raise damaged(file, f"it has {file_size:,} bytes, and its header says {end:,}")
    return Header(tensors, metadata, header_digest(prefix + text), file_size)


def _tensor(name: str, field: object, file: Path, data_start: int) -> Tensor:
    if not isinstance(field, dict) or not isinstance(field.get("dtype"), str):
        raise damaged(file, f"{name!r:.200} is no tensor")
    if field["dtype"] not in BY_SPELLING:
        raise damaged(file, f"{name!r:.200} has a dtype that torch lacks, {field['dtype']!r:.40}")
    shape = checked_shape(field.get("shape"), name, file)
    if field["dtype"] == "F4":  # safetensors counts the halves of torch's pairs
        if not shape or shape[-1] % 2:
            raise damaged(file, f"{name!r:.200} has an odd number of 4-bit floats in a row")
        shape = (*shape[:-1], shape[-1] // 2)
    tensor = Tensor(BY_SPELLING[field["dtype"]], shape)
    match field.get("data_offsets"):
        case [int(start), int(stop)] if start >= 0 and stop - start == tensor.nbytes:
            tensor.chunks.append(Chunk(whole_region(shape), file, data_start + start))
            return tensor
    raise damaged(file, f"the offsets of {name!r:.200} do not fit its shape")
