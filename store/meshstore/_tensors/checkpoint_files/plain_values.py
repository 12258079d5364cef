"""Encodes ordinary training state as JSON, so that a checkpoint needs no pickle.

None, booleans, strings, finite floats, ints below 2**53 and lists are written as themselves. Any
other supported value is a JSON object with one member, whose name is a tag for its type. So `(1,
b"a")` becomes `{"tuple": [1, {"bytes": "YQ=="}]}`. docs/checkpoint-format.md lists the tags.

Types are matched exactly, because a subclass would come back as its base class. A value of any
other type is stored as a pickle, and only with `allow_pickle=True`.
"""

import argparse
import array
import collections
import io
import math
import pathlib
import types
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch

from meshstore._tensors.values import objects
from meshstore._tensors.values.dtypes import dtype_name
from meshstore_core.errors import CheckpointError

from .dtypes import ITEMSIZES
from .expansion import FREE_OBJECT_BYTES, ITEM_BYTES, MAX_GROWTH
from .files import DamagedError

PICKLE = "pickle"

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
_ARRAY_KINDS = "biufcSUMm"  # NumPy's codes for the dtypes that hold no Python objects
_SCALARS = frozenset({bool, float, type(None)})
_COLLECTIONS = (list, tuple, set, frozenset, collections.deque, collections.UserList)
_FACTORIES = {"list": list, "dict": dict, "set": set, "int": int, "float": float, "": None}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()}


class ReadArray(np.ndarray[Any, Any]):
    """The base class of the arrays that `safe_globals` unpickles. They encode as plain arrays."""


class NeedsPickleError(CheckpointError):
    """A value is intact, but it needs an unrestricted pickle and the packages that define it."""


class _NotPlainError(Exception):
    """A value has no JSON form. The message describes the part that has none."""

    pass


def to_json(value: object, what: str, allow_pickle: bool) -> Any:
    """Return the JSON form of a value. `what` names the value in an error."""
    try:
        size = expanded_size(value) - FREE_OBJECT_BYTES
        if size > 0 and size > MAX_GROWTH * len(objects.dumps(value, what)):
            raise _NotPlainError("a value that repeats the same data very many times")
        return _encode(value)
    except (_NotPlainError, RecursionError) as error:
        if allow_pickle:
            return from_pickle(objects.dumps(value, what))
        culprit = error if isinstance(error, _NotPlainError) else "a cycle"
        raise NeedsPickleError(
            f"{what} holds {culprit}, which can only be stored as a pickle. Replace it with plain "
            "values, such as its state_dict(), or pass allow_pickle=True when you save and load. "
            "Loading a pickle can run any code, so allow it only for checkpoints that you trust."
        ) from None


def from_pickle(pickled: bytes) -> Any:
    """Return the JSON form that keeps a pickle as it is."""
    return {PICKLE: _text(pickled)}


def to_pickle(data: Any, what: str, allow_pickle: bool) -> bytes:
    """Turn a JSON form into the pickle that the store keeps. A saved pickle is not run here."""
    is_pickle = isinstance(data, dict) and list(data) == [PICKLE]
    if is_pickle and not allow_pickle:
        raise CheckpointError(
            f"{what} is a pickle, which could run any code. If you trust the checkpoint, "
            "pass allow_pickle=True."
        )
    try:
        return _bytes(data[PICKLE]) if is_pickle else objects.dumps(from_json(data), what)
    except Exception as error:
        raise DamagedError(f"{what} is damaged: {error!r:.200}") from None


def expanded_size(value: object, *, count_tensors: bool = True) -> int:
    """Estimate the bytes that a value takes once its shared parts are written out.

    JSON repeats a part wherever it is referred to, so `x = [x, x]` doubles in size at each level.
    This visits each container only once, so it is fast even then. A cycle raises `RecursionError`.
    """
    sizes: dict[int, int | None] = {}  # by id; None while a container is being measured

    def measure(value: Any) -> int:
        if type(value) in _SCALARS:
            return ITEM_BYTES
        if isinstance(value, torch.Tensor):
            is_counted = count_tensors and type(value) is torch.Tensor
            return ITEM_BYTES + (value.numel() * value.itemsize if is_counted else 0)
        if (parts := _parts(value)) is None:
            return ITEM_BYTES + _own_bytes(value)
        if id(value) not in sizes:
            sizes[id(value)] = None
            sizes[id(value)] = ITEM_BYTES + sum(map(measure, parts))
        if (size := sizes[id(value)]) is None:
            raise RecursionError
        return size

    return measure(value)


def _parts(value: Any) -> Iterable[object] | None:
    """Return the children of a container, or None for any other value."""
    if type(value) in (int, str):
        return None
    if type(value) in (types.SimpleNamespace, argparse.Namespace, collections.ChainMap):
        return [vars(value)]
    if type(value) is slice:
        return value.start, value.stop, value.step
    if isinstance(value, dict) or (isinstance(value, Mapping) and type(value) in _TAGS):
        return chain.from_iterable(value.items())
    return value if isinstance(value, _COLLECTIONS) else None


def _own_bytes(value: object) -> int:
    if isinstance(value, int):
        return value.bit_length() // 8
    if isinstance(value, str | bytes | bytearray):
        return len(value)
    if isinstance(value, io.BytesIO | io.StringIO):
        return 0 if value.closed else len(value.getvalue())
    if isinstance(value, array.array):
        return len(value) * value.itemsize
    return int(value.nbytes) if isinstance(value, np.ndarray | np.generic) else 0


def _encode(value: Any) -> Any:
    kind: Any = np.ndarray if isinstance(value, ReadArray) else type(value)
    if value is None or kind in (bool, str):
        return value
    if kind is int:
        return value if abs(value) < 2**53 else {"int": hex(value)}
    if kind is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if kind is list:
        return list(map(_encode, value))
    if kind in (set, frozenset):
        return {_TAGS[kind]: sorted(map(_encode, value), key=repr)}
    if kind in (tuple, torch.Size, collections.UserList):
        return {_TAGS[kind]: list(map(_encode, value))}
    if kind in _TAGS:
        return {_TAGS[kind]: [[_encode(name), _encode(each)] for name, each in value.items()]}
    if kind is collections.defaultdict and value.default_factory in _FACTORIES.values():
        return {
            "default_dict": [getattr(value.default_factory, "__name__", ""), _encode({**value})]
        }
    if kind is collections.deque:
        return {"deque": [_encode(list(value)), value.maxlen]}
    if kind in (bytes, bytearray):
        return {kind.__name__: _text(value)}
    if kind is collections.ChainMap:
        return {"chain_map": _encode(value.maps)}
    if kind is types.SimpleNamespace:
        return {"namespace": _encode(vars(value))}
    if kind is argparse.Namespace:  # it shares a tag, so that every reader of format 2 can load it
        return {"namespace": _encode(collections.OrderedDict(vars(value)))}
    if kind is io.BytesIO and not value.closed:
        return {"bytes_io": [_text(value.getvalue()), value.tell()]}
    if kind is io.StringIO and not value.closed:
        return {"string_io": list(value.__getstate__()[:3])}  # only its state has `newline`
    if kind is array.array:
        return {"typed_array": [value.typecode, _text(value.tobytes())]}
    if kind is slice:
        return {"slice": _encode([value.start, value.stop, value.step])}
    if kind is complex:
        return {"complex": _encode([value.real, value.imag])}
    if kind is range:
        return {"range": _encode([value.start, value.stop, value.step])}
    if kind is pathlib.PosixPath:
        return {"path": str(value)}
    if kind is torch.dtype:
        return {"dtype": dtype_name(value)}
    if kind is torch.device:
        return {"device": str(value)}
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in _ARRAY_KINDS:
        tag = "array" if kind is np.ndarray else "scalar"
        plain = np.asarray(value)  # an empty string's own dtype has no size
        return {tag: [plain.dtype.str, list(plain.shape), _text(plain.tobytes())]}
    is_dense = kind is torch.Tensor and value.layout is torch.strided and not value.is_meta
    if is_dense and not value.is_nested and dtype_name(value.dtype) in ITEMSIZES:
        raw = as_rows(value).tobytes()
        return {"tensor": [dtype_name(value.dtype), list(value.shape), _text(raw)]}
    raise _NotPlainError(f"a {kind.__module__}.{kind.__qualname__}")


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


def from_json(data: Any) -> Any:
    """Return the value of a JSON form that holds no pickle."""
    if isinstance(data, list):
        return list(map(from_json, data))
    if not isinstance(data, dict):
        return data
    [(tag, body)] = data.items()
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](map(from_json, body))
    if tag in _MAPPINGS:
        return _MAPPINGS[tag]({from_json(name): from_json(each) for name, each in body})
    return _DECODERS[tag](body)


def _text(data: bytes | bytearray) -> str:
    return b64encode(data).decode()


def _bytes(text: str) -> bytes:
    return b64decode(text, validate=True)


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch)[name]
    if not isinstance(dtype, torch.dtype):
        raise ValueError(name)
    return dtype


def _array(body: Any) -> Any:
    dtype, shape, text = body
    if np.dtype(dtype).kind not in _ARRAY_KINDS:
        raise ValueError(dtype)
    return np.frombuffer(_bytes(text), dtype).reshape(shape).copy()


def _tensor(body: Any) -> torch.Tensor:
    name, shape, text = body
    if name not in ITEMSIZES:
        raise ValueError(name)
    if not (raw := bytearray(_bytes(text))):
        return torch.empty(0, dtype=_dtype(name), device="cpu").view(shape)
    return torch.frombuffer(raw, dtype=_dtype(name)).view(shape)


def _namespace(body: Any) -> object:
    kind = argparse.Namespace if "ordered_dict" in body else types.SimpleNamespace
    return kind(**from_json(body))


def _bytes_io(body: Any) -> io.BytesIO:
    stream = io.BytesIO(_bytes(body[0]))
    stream.seek(body[1])
    return stream


def _string_io(body: Any) -> io.StringIO:
    stream: Any = io.StringIO()
    stream.__setstate__((*body, None))  # the constructor would translate its newlines again
    return stream  # type: ignore[no-any-return]


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "int": lambda body: int(body, 16),
    "float": float,
    "default_dict": lambda body: collections.defaultdict(_FACTORIES[body[0]], from_json(body[1])),
    "deque": lambda body: collections.deque(from_json(body[0]), body[1]),
    "bytes": _bytes,
    "bytearray": lambda body: bytearray(_bytes(body)),
    "chain_map": lambda body: collections.ChainMap(*from_json(body)),
    "namespace": _namespace,
    "bytes_io": _bytes_io,
    "string_io": _string_io,
    "typed_array": lambda body: array.array(body[0], _bytes(body[1])),
    "slice": lambda body: slice(*from_json(body)),
    "complex": lambda body: complex(*from_json(body)),
    "range": lambda body: range(*from_json(body)),
    "path": pathlib.Path,
    "dtype": _dtype,
    "device": torch.device,
    "array": _array,
    "scalar": lambda body: _array(body)[()],
    "tensor": _tensor,
}
