"""Takes ordinary training state apart, so that it can be rebuilt without running anyone's code.

`encode` turns one level of a value into its *form*. None, booleans, strings, finite floats, ints
below 2**53 and lists stay as they are. Any other plain value becomes a dict with one member, whose
name is a tag for its type. `decode` undoes that. Both take a function for the values inside, so
that a checkpoint can make JSON of all levels, while a store leaves them to a pickle.

Types are matched exactly, because a subclass would come back as its base class.
"""

import argparse
import array
import collections
import io
import math
import pathlib
import re
import types
from base64 import b64decode
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .dtypes import dtype_name

Inner = Callable[[Any], Any]

_SEQUENCES: dict[str, Any] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "size": torch.Size,
    "user_list": collections.UserList,
}
_MAPPINGS: dict[str, Any] = {
    "dict": dict,
    "ordered_dict": collections.OrderedDict,
    "counter": collections.Counter,
    "user_dict": collections.UserDict,
    "mapping_proxy": types.MappingProxyType,
}
TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()}
_ARRAY_KINDS = "biufcSUMm"  # NumPy's codes for the dtypes that hold no Python objects
_FACTORIES = {"list": list, "dict": dict, "set": set, "int": int, "float": float, "": None}
_OPAQUE_DTYPES = re.compile(r"q.*|u?int[1-7]")  # their tensors are not just their bytes


class ReadArray(np.ndarray[Any, Any]):
    """The base class of the arrays that `safe_globals` unpickles. They encode as plain arrays."""


class NotPlainError(Exception):
    """A value has no form. The message describes the part that has none."""


def encode(value: Any, inner: Inner) -> Any:
    """Return a value's form, in which each value that it holds has gone through `inner`."""
    kind: Any = np.ndarray if isinstance(value, ReadArray) else type(value)
    if value is None or kind in (bool, str):
        return value
    if kind is int:
        return value if abs(value) < 2**53 else {"int": hex(value)}
    if kind is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if kind is list:
        return list(map(inner, value))
    if kind in (set, frozenset):
        return {TAGS[kind]: sorted(map(inner, value), key=repr)}
    if kind in (tuple, torch.Size, collections.UserList):
        return {TAGS[kind]: list(map(inner, value))}
    if kind in TAGS:
        return {TAGS[kind]: [[inner(name), inner(part)] for name, part in value.items()]}
    if kind is collections.defaultdict and value.default_factory in _FACTORIES.values():
        return {"default_dict": [getattr(value.default_factory, "__name__", ""), inner({**value})]}
    if kind is collections.deque:
        return {"deque": [inner(list(value)), value.maxlen]}
    if kind in (bytes, bytearray):
        return {kind.__name__: bytes(value)}
    if kind is collections.ChainMap:
        return {"chain_map": inner(value.maps)}
    if kind is types.SimpleNamespace:
        return {"namespace": inner(vars(value))}
    if kind is argparse.Namespace:  # it shares a tag, so that every reader of format 2 can load it
        return {"namespace": inner(collections.OrderedDict(vars(value)))}
    if kind is io.BytesIO and not value.closed:
        return {"bytes_io": [value.getvalue(), value.tell()]}
    if kind is io.StringIO and not value.closed:
        return {"string_io": list(value.__getstate__()[:3])}  # only its state has `newline`
    if kind is array.array:
        return {"typed_array": [value.typecode, value.tobytes()]}
    if kind is slice:
        return {"slice": inner([value.start, value.stop, value.step])}
    if kind is complex:
        return {"complex": inner([value.real, value.imag])}
    if kind is range:
        return {"range": inner([value.start, value.stop, value.step])}
    if kind is pathlib.PosixPath:
        return {"path": str(value)}
    if kind is torch.dtype:
        return {"dtype": dtype_name(value)}
    if kind is torch.device:
        return {"device": str(value)}
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in _ARRAY_KINDS:
        tag = "array" if kind is np.ndarray else "scalar"
        plain = np.asarray(value)  # an empty string's own dtype has no size
        return {tag: [plain.dtype.str, list(plain.shape), plain.tobytes()]}
    is_dense = kind is torch.Tensor and value.layout is torch.strided and not value.is_meta
    if is_dense and not value.is_nested and not _OPAQUE_DTYPES.fullmatch(dtype_name(value.dtype)):
        raw = as_rows(value).tobytes()
        return {"tensor": [dtype_name(value.dtype), list(value.shape), raw]}
    raise NotPlainError(f"a {kind.__module__}.{kind.__qualname__}")


def as_rows(tensor: torch.Tensor) -> Any:
    """Return a tensor's elements as a NumPy array of opaque items, which suits any dtype.

    The array shares the memory of a plain CPU tensor.
    """
    if type(tensor) is not torch.Tensor:  # a wrapper's own storage is never initialised
        raise TypeError(f"expected a plain tensor, got a {type(tensor).__name__}")
    plain = tensor.detach().cpu().resolve_conj().resolve_neg()
    rows = f"V{plain.itemsize}"
    if not plain.numel():
        return np.empty(plain.shape, rows)
    storage = torch.empty(0, dtype=torch.uint8, device="cpu").set_(plain.untyped_storage()).numpy()
    strides = [stride * plain.itemsize for stride in plain.stride()]
    return np.ndarray(
        plain.shape, rows, storage, int(plain.storage_offset()) * plain.itemsize, strides
    )


def decode(form: Any, inner: Inner) -> Any:
    """Return the value of a form. `inner` undoes what was done to the values that it holds."""
    if isinstance(form, list):
        return list(map(inner, form))
    if not isinstance(form, dict):
        return form
    [(tag, body)] = form.items()
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](map(inner, body))
    if tag in _MAPPINGS:
        return _MAPPINGS[tag]({inner(name): inner(part) for name, part in body})
    if tag == "default_dict":
        return collections.defaultdict(_FACTORIES[body[0]], inner(body[1]))
    if tag == "deque":
        return collections.deque(inner(body[0]), body[1])
    if tag == "namespace":
        return _namespace(inner(body))
    if tag in _FROM_ARGUMENTS:
        return _FROM_ARGUMENTS[tag](*inner(body))
    return _LEAVES[tag](body)


def as_bytes(data: bytes | str) -> bytes:
    """Return the bytes in a form. JSON has them in base64."""
    if isinstance(data, bytes):
        return data
    return b64decode(data, validate=True)


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch)[name]
    if not isinstance(dtype, torch.dtype):
        raise ValueError(name)
    return dtype


def _array(body: Any) -> Any:
    dtype, shape, text = body
    if np.dtype(dtype).kind not in _ARRAY_KINDS:
        raise ValueError(dtype)
    return np.frombuffer(as_bytes(text), dtype).reshape(shape).copy()


def _tensor(body: Any) -> torch.Tensor:
    name, shape, text = body
    if _OPAQUE_DTYPES.fullmatch(name):
        raise ValueError(name)
    raw = bytearray(as_bytes(text))
    if not raw:
        return torch.empty(0, dtype=_dtype(name), device="cpu").view(shape)
    return torch.frombuffer(raw, dtype=_dtype(name)).view(shape)


def _namespace(fields: Any) -> object:
    if isinstance(fields, collections.OrderedDict):
        return argparse.Namespace(**fields)
    return types.SimpleNamespace(**fields)


def _bytes_io(body: Any) -> io.BytesIO:
    stream = io.BytesIO(as_bytes(body[0]))
    stream.seek(body[1])
    return stream


def _string_io(body: Any) -> io.StringIO:
    stream: Any = io.StringIO()
    stream.__setstate__((*body, None))  # the constructor would translate its newlines again
    return stream  # type: ignore[no-any-return]


_FROM_ARGUMENTS: dict[str, Any] = {
    "chain_map": collections.ChainMap,
    "slice": slice,
    "complex": complex,
    "range": range,
}
_LEAVES: dict[str, Callable[[Any], Any]] = {
    "int": lambda body: int(body, 16),
    "float": float,
    "bytes": as_bytes,
    "bytearray": lambda body: bytearray(as_bytes(body)),
    "bytes_io": _bytes_io,
    "string_io": _string_io,
    "typed_array": lambda body: array.array(body[0], as_bytes(body[1])),
    "path": pathlib.Path,
    "dtype": _dtype,
    "device": torch.device,
    "array": _array,
    "scalar": lambda body: _array(body)[()],
    "tensor": _tensor,
}
