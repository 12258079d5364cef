"""Encodes ordinary training state as JSON, so that a checkpoint needs no pickle.

A value is written as its form (see `values/plain.py`), with bytes in base64. So `(1, b"a")` becomes
`{"tuple": [1, {"bytes": "YQ=="}]}`. docs/checkpoint-format.md lists the tags. A value that has no
form is stored as a pickle, and only with `allow_pickle=True`.
"""

import argparse
import array
import collections
import io
import types
from base64 import b64encode
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

import msgspec
import numpy as np
import torch

from meshstore._tensors.values import objects, plain
from meshstore_core.errors import CheckpointError
from meshstore_core.schema import entry_name
from meshstore_core.storage import Location

from .expansion import FREE_OBJECT_BYTES, ITEM_BYTES, MAX_GROWTH
from .files import DamagedError
from .model import CheckpointEntry

PICKLE = "pickle"

_SCALARS = frozenset({bool, float, type(None)})
_COLLECTIONS = (list, tuple, set, frozenset, collections.deque, collections.UserList)


class NeedsPickleError(CheckpointError):
    """A value is intact, but it needs an unrestricted pickle and the packages that define it."""


def to_json(value: object, what: str, allow_pickle: bool) -> Any:
    """Return the JSON form of a value. `what` names the value in an error."""
    try:
        size = expanded_size(value) - FREE_OBJECT_BYTES
        if size > 0 and size > MAX_GROWTH * len(objects.full_pickle(value, what)):
            raise plain.NotPlainError("a value that repeats the same data very many times")
        return msgspec.to_builtins(_form(value))
    except plain.NotPlainError as error:
        culprit = str(error)
    except RecursionError:
        culprit = "a cycle"
    _check_allowed(what, culprit, allow_pickle)
    return _from_pickle(objects.full_pickle(value, what))


def stored_to_json(stored: bytes, what: str, allow_pickle: bool) -> Any:
    """Return the JSON form of an object as a store keeps it. A pickle is not run here."""
    opaque = objects.as_opaque(stored)
    if opaque is None:
        return to_json(objects.loads(stored, what, allow_pickle=False), what, allow_pickle)
    _check_allowed(what, opaque.culprit, allow_pickle)
    return _from_pickle(opaque.pickled)


def _check_allowed(what: str, culprit: str, allow_pickle: bool) -> None:
    if not allow_pickle:
        raise NeedsPickleError(
            f"{what} holds {culprit}, which can only be stored as a pickle. Replace it with plain "
            "values, such as its state_dict(), or pass allow_pickle=True when you save and load. "
            "Loading a pickle can run any code, so allow it only for checkpoints that you trust."
        )


def _from_pickle(pickled: bytes) -> Any:
    """Return the JSON form that keeps a pickle as it is."""
    return {PICKLE: b64encode(pickled).decode()}


def stored_object(item: CheckpointEntry, file: Location, allow_pickle: bool) -> bytes:
    """Return an entry's object as a store keeps it. A saved pickle is not run here."""
    data = item.value
    what = f"{file}: entry {entry_name(item.path)!r}"
    is_pickle = isinstance(data, dict) and list(data) == [PICKLE]
    if is_pickle and not allow_pickle:
        raise CheckpointError(
            f"{what} is a pickle, which could run any code. If you trust the checkpoint, "
            "pass allow_pickle=True."
        )
    try:
        if is_pickle:
            return objects.Opaque("a checkpoint's object", plain.as_bytes(data[PICKLE])).stored()
        return objects.dumps(from_json(data), what)
    except Exception as error:
        raise DamagedError(f"{what} is damaged: {error!r:.200}") from None


def from_json(data: Any) -> Any:
    """Return the value of a JSON form that holds no pickle."""
    return plain.decode(data, from_json)


def _form(value: object) -> Any:
    return plain.encode(value, _form)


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
            if count_tensors and type(value) is torch.Tensor:
                return ITEM_BYTES + value.numel() * value.itemsize
            return ITEM_BYTES
        parts = _parts(value)
        if parts is None:
            return ITEM_BYTES + _own_bytes(value)
        if id(value) not in sizes:
            sizes[id(value)] = None
            sizes[id(value)] = ITEM_BYTES + sum(map(measure, parts))
        size = sizes[id(value)]
        if size is None:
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
    if isinstance(value, dict) or (isinstance(value, Mapping) and type(value) in plain.TAGS):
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
