"""The sizes of torch's dtypes, and their names in a safetensors header.

A dtype is given by its torch name, such as "bfloat16", so this module does not import torch.
"""

from meshstore_core.regions import Shape

# The item size and the header's name of each dtype that both formats write as itself.
_NATIVE = {
    "bool": (1, "BOOL"),
    "uint8": (1, "U8"),
    "int8": (1, "I8"),
    "uint16": (2, "U16"),
    "int16": (2, "I16"),
    "uint32": (4, "U32"),
    "int32": (4, "I32"),
    "uint64": (8, "U64"),
    "int64": (8, "I64"),
    "float8_e4m3fn": (1, "F8_E4M3"),
    "float8_e4m3fnuz": (1, "F8_E4M3FNUZ"),
    "float8_e5m2": (1, "F8_E5M2"),
    "float8_e5m2fnuz": (1, "F8_E5M2FNUZ"),
    "float16": (2, "F16"),
    "bfloat16": (2, "BF16"),
    "float32": (4, "F32"),
    "float64": (8, "F64"),
    "complex64": (8, "C64"),
}
# Format 2 writes these two as themselves, and format 1 as bytes.
NATIVE_IN_FORMAT_2 = {"float8_e8m0fnu": "F8_E8M0", "float4_e2m1fn_x2": "F4"}
# The item sizes of the dtypes that are written as uint8, with one more dim for an item's bytes.
_AS_BYTES = {
    "complex32": 4,
    "bcomplex32": 4,
    "complex128": 16,
    "float8_e5m3fnu": 1,
    "float8_e8m0fnu": 1,
    "float4_e2m1fn_x2": 1,
    "bits16": 2,
    **dict.fromkeys(("bits8", "bits1x8", "bits2x4", "bits4x2"), 1),
    **{f"{sign}int{bits}": 1 for sign in ("", "u") for bits in range(1, 8)},
}

ITEMSIZES = {name: itemsize for name, (itemsize, _) in _NATIVE.items()} | _AS_BYTES
BY_HEADER_NAME = {spelling: name for name, (_, spelling) in _NATIVE.items()} | {
    spelling: name for name, spelling in NATIVE_IN_FORMAT_2.items()
}
NOT_IN_TORCH = ("F6_E2M3", "F6_E3M2")  # valid in safetensors, but torch has no such dtypes


def as_written(dtype: str, shape: Shape, format: int = 2) -> tuple[str, Shape]:
    """Return the dtype and shape that safetensors gives for a tensor saved in this format."""
    # Torch packs two 4-bit floats in one item, and a header doubles the last dim to count them.
    # A tensor with no dims has none to double, so it is written as bytes.
    is_scalar_pair = dtype == "float4_e2m1fn_x2" and not shape
    if dtype in _NATIVE or (format > 1 and dtype in NATIVE_IN_FORMAT_2 and not is_scalar_pair):
        return dtype, shape
    return "uint8", (*shape, _AS_BYTES[dtype])


def in_header(dtype: str, shape: Shape) -> tuple[str, Shape]:
    """Return the dtype name and shape to put in a safetensors header."""
    dtype, shape = as_written(dtype, shape)
    if dtype == "float4_e2m1fn_x2":
        shape = (*shape[:-1], 2 * shape[-1])
    return NATIVE_IN_FORMAT_2.get(dtype) or _NATIVE[dtype][1], shape
