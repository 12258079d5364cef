"""Pickles of the values that are no tensors."""

import io
import pickle
import sys
from typing import Any

import cloudpickle
import torch

from meshstore_core.errors import InvalidTypeError

from .._dtensor.private import STORAGE_LOADER, load_storage
from .._dtensor.tensors import is_dtensor

_PLAIN = (int, float, str, bool, bytes, type(None))


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if is_dtensor(value):
            raise TypeError(
                "it holds a DTensor, of which a pickle would keep one rank's shard; hold DTensors "
                "in lists, tuples, or dicts with str or int keys"
            )
        is_plain = type(value) is torch.Tensor and value.layout is torch.strided
        if is_plain and not value.is_nested and value.untyped_storage().nbytes() > value.nbytes:
            # A view's pickle would carry all of its base.
            return value.detach().clone().requires_grad_(value.requires_grad).__reduce_ex__(5)
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == STORAGE_LOADER:
            return load_storage
        # A pickle names the private module that defined a class of ours when it was made. That
        # may be another one in this release, but the public name stays.
        public = sys.modules["meshstore"]
        if module.startswith(("meshstore.", "meshstore_")) and name in public.__all__:
            return getattr(public, name)
        return super().find_class(module, name)


def dumps(value: object, what: str) -> bytes:
    if type(value) in _PLAIN:
        return pickle.dumps(value, 5)
    buffer = io.BytesIO()
    try:
        _Pickler(buffer, 5).dump(value)
    except Exception as error:
        raise InvalidTypeError(
            f"{what}: this {type(value).__name__} cannot be pickled: {error}"
        ) from error
    return buffer.getvalue()


def loads(pickled: bytes, what: str) -> object:
    try:
        return _Unpickler(io.BytesIO(pickled)).load()
    except Exception as error:
        raise InvalidTypeError(
            f"{what} cannot be unpickled here: {error!r}. Install what its writer had."
        ) from error
