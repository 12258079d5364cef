"""Torch's dtypes by name, and how safetensors spells them."""

from meshstore_core.regions import Shape

_SPELLED = {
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
# What torch's readers of safetensors lack is written as bytes, with one more dim.
_AS_BYTES = {
    "complex32": 4,
    "bcomplex32": 4,
    "complex128": 16,
    "float8_e8m0fnu": 1,
    "float4_e2m1fn_x2": 1,
    "bits16": 2,
    **dict.fromkeys(("bits8", "bits1x8", "bits2x4", "bits4x2"), 1),
    **{f"{sign}int{bits}": 1 for sign in ("", "u") for bits in range(1, 8)},
}

ITEMSIZES = {name: itemsize for name, (itemsize, _) in _SPELLED.items()} | _AS_BYTES
BY_SPELLING = {spelling: name for name, (_, spelling) in _SPELLED.items()} | {
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",
}


def as_written(dtype: str, shape: Shape) -> tuple[str, Shape]:
    """The dtype and shape in a safetensors header."""
    if dtype in _SPELLED:
        return _SPELLED[dtype][1], shape
    return "U8", (*shape, _AS_BYTES[dtype])
