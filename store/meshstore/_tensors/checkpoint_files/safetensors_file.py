"""Encodes and validates the header of one safetensors file.

A file is the header's length in 8 bytes, the header as JSON, and then the tensors' bytes with no
gaps. We do not use the safetensors library, because it can neither write a file piece by piece nor
tell at which offset a tensor lies.
"""

import json
from dataclasses import dataclass

import xxhash

from meshstore_core.regions import Shape, whole_region
from meshstore_core.storage import Location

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
from .model import ITEMSIZES, Chunk, SavedTensor, checked_shape

METADATA_NAME = "__metadata__"
OUR_MARK = "meshstore"  # a key in the metadata of every file that we write

# Any dtype that is not listed here is written as uint8, with one more dim for an item's bytes.
_HEADER_NAMES = {
    "bool": "BOOL",
    "uint8": "U8",
    "int8": "I8",
    "uint16": "U16",
    "int16": "I16",
    "uint32": "U32",
    "int32": "I32",
    "uint64": "U64",
    "int64": "I64",
    "float4_e2m1fn_x2": "F4",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    "float16": "F16",
    "bfloat16": "BF16",
    "float32": "F32",
    "float64": "F64",
    "complex64": "C64",
}
_TORCH_NAMES = {in_header: in_torch for in_torch, in_header in _HEADER_NAMES.items()}
_BYTES_IN_FORMAT_1 = ("F4", "F8_E8M0")
_NOT_IN_TORCH = ("F6_E2M3", "F6_E3M2")


@dataclass
class Header:
    """A parsed header. `digest` is the hash of all bytes before the tensor data."""

    tensors: dict[str, SavedTensor]
    metadata: dict[str, object]
    digest: str
    file_size: int


def as_written(dtype: str, shape: Shape, format: int = 2) -> tuple[str, Shape]:
    """Return the dtype and shape that safetensors gives for a tensor saved in this format."""
    in_header = _HEADER_NAMES.get(dtype)
    is_too_new = format == 1 and in_header in _BYTES_IN_FORMAT_1
    has_no_dim_to_double = in_header == "F4" and not shape
    if in_header is None or is_too_new or has_no_dim_to_double:
        return "uint8", (*shape, ITEMSIZES[dtype])
    return dtype, shape


def header_digest(header: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(header)


def encode_header(tensors: dict[str, SavedTensor]) -> bytes:
    """Return all bytes before the data, for a file that holds these tensors in this order."""
    fields: dict[str, object] = {METADATA_NAME: {"format": "pt", OUR_MARK: "1"}}
    offset = 0
    for name, tensor in tensors.items():
        dtype, shape = as_written(tensor.dtype, tensor.shape)
        if dtype == "float4_e2m1fn_x2":  # torch counts pairs of 4-bit floats, and a header each one
            shape = (*shape[:-1], 2 * shape[-1])
        fields[name] = {
            "dtype": _HEADER_NAMES[dtype],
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
    if not isinstance(fields, dict):
        raise damaged(file, "its header is not a table of tensors")
    metadata = fields.pop(METADATA_NAME, None) or {}
    if not isinstance(metadata, dict):
        raise damaged(file, "its header is not a table of tensors")
    tensors = {name: _tensor(name, field, file, 8 + length) for name, field in fields.items()}
    end = 8 + length
    ranges = [(tensor.chunks[0].offset, tensor.nbytes) for tensor in tensors.values()]
    for offset, nbytes in sorted(ranges):
        if offset != end:
            raise damaged(file, f"its tensors overlap or leave a gap at byte {end:,}")
        end += nbytes
    if end != size:
        raise damaged(file, f"it has {size:,} bytes, and its header says {end:,}")
    return Header(tensors, metadata, header_digest(prefix + text), size)


def _tensor(name: str, field: object, file: Location, data_start: int) -> SavedTensor:
    if not isinstance(field, dict) or not isinstance(field.get("dtype"), str):
        raise damaged(file, f"{name!r:.200} is not described as a tensor")
    if field["dtype"] in _NOT_IN_TORCH:
        what = f"the dtype {field['dtype']} of {name!r:.200}"
        raise unsupported(file, what, "PyTorch has no such dtype.")
    if field["dtype"] not in _TORCH_NAMES:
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
    tensor = SavedTensor(_TORCH_NAMES[field["dtype"]], shape, name=name)
    match field.get("data_offsets"):
        case [int(start), int(stop)] if start >= 0 and stop - start == tensor.nbytes:
            tensor.chunks.append(Chunk(whole_region(shape), file, data_start + start))
            return tensor
    raise damaged(file, f"the offsets of {name!r:.200} do not fit its shape")
