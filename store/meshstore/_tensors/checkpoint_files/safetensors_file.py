"""Encodes and validates the header of one safetensors file.

A file is the header's length in 8 bytes, the header as JSON, and then the tensors' bytes with no
gaps. We do not use the safetensors library, because it can neither write a file piece by piece nor
tell at which offset a tensor lies.
"""

import json
from dataclasses import dataclass

import xxhash

from meshstore_core.regions import whole_region
from meshstore_core.storage import Location

from .dtypes import BY_HEADER_NAME, NOT_IN_TORCH, in_header
from .files import (
    MAX_INDEX_BYTES,
    DamagedError,
    check_file_type,
    damaged,
    file_size,
    parse_json,
    read_range,
    unsupported,
)
from .model import Chunk, SavedTensor, checked_shape

METADATA_NAME = "__metadata__"
OUR_MARK = "meshstore"  # a key in the metadata of every file that we write


@dataclass
class Header:
    """A parsed header. `digest` is the hash of all bytes before the tensor data."""

    tensors: dict[str, SavedTensor]
    metadata: dict[str, object]
    digest: str
    file_size: int


def header_digest(header: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(header)


def encode_header(tensors: dict[str, SavedTensor]) -> bytes:
    """Return all bytes before the data, for a file that holds these tensors in this order."""
    fields: dict[str, object] = {METADATA_NAME: {"format": "pt", OUR_MARK: "1"}}
    offset = 0
    for name, tensor in tensors.items():
        dtype, shape = in_header(tensor.dtype, tensor.shape)
        fields[name] = {
            "dtype": dtype,
            "shape": shape,
            "data_offsets": (offset, offset + tensor.nbytes),
        }
        offset += tensor.nbytes
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # so that the data is aligned
    return len(text).to_bytes(8, "little") + text


def read_header(file: Location) -> Header:
    """Read a header, and check that its tensors fill the rest of the file exactly."""
    size = file_size(file)
    prefix = read_range(file, 0, min(size, 8))
    length = int.from_bytes(prefix, "little")
    if len(prefix) < 8 or length > min(size - 8, MAX_INDEX_BYTES):
        check_file_type(file, prefix)
        raise damaged(file, f"it has {size:,} bytes and claims a header of {length:,}")
    text = read_range(file, 8, length)
    fields = parse_json(text, file)
    metadata = (fields.pop(METADATA_NAME, None) or {}) if isinstance(fields, dict) else None
    if not isinstance(metadata, dict):
        raise damaged(file, "its header is not a table of tensors")
    tensors = {name: _tensor(name, field, file, 8 + length) for name, field in fields.items()}
    end = 8 + length
    for offset, nbytes in sorted((each.chunks[0].offset, each.nbytes) for each in tensors.values()):
        if offset != end:
            raise damaged(file, f"its tensors overlap or leave a gap at byte {end:,}")
        end += nbytes
    if end != size:
        raise damaged(file, f"it has {size:,} bytes, and its header says {end:,}")
    return Header(tensors, metadata, header_digest(prefix + text), size)


def _tensor(name: str, field: object, file: Location, data_start: int) -> SavedTensor:
    if not isinstance(field, dict) or not isinstance(field.get("dtype"), str):
        raise damaged(file, f"{name!r:.200} is not described as a tensor")
    if field["dtype"] in NOT_IN_TORCH:
        what = f"the dtype {field['dtype']} of {name!r:.200}"
        raise unsupported(file, what, "PyTorch has no such dtype.")
    if field["dtype"] not in BY_HEADER_NAME:
        raise DamagedError(
            f"{file} is damaged, or comes from a newer safetensors: the dtype "
            f"{field['dtype']!r:.40} of {name!r:.200} is not supported."
        )
    shape = checked_shape(field.get("shape"), name, file)
    if field["dtype"] == "F4":  # safetensors counts 4-bit floats, and torch counts pairs of them
        if not shape or shape[-1] % 2:
            what = f"the odd number of 4-bit floats in a row of {name!r:.200}"
            raise unsupported(file, what, "PyTorch stores them in pairs.")
        shape = (*shape[:-1], shape[-1] // 2)
    tensor = SavedTensor(BY_HEADER_NAME[field["dtype"]], shape)
    match field.get("data_offsets"):
        case [int(start), int(stop)] if start >= 0 and stop - start == tensor.nbytes:
            tensor.chunks.append(Chunk(whole_region(shape), file, data_start + start))
            return tensor
    raise damaged(file, f"the offsets of {name!r:.200} do not fit its shape")
