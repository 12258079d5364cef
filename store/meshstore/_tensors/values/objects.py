"""Pickles and unpickles the values that are not tensors.

cloudpickle is used, so that lambdas and classes defined in a script can be stored too.
"""

import io
import pickle
import sys
from typing import Any

import cloudpickle
import torch

from meshstore._tensors.dtensor.private import STORAGE_LOADER, load_storage
from meshstore._tensors.dtensor.tensors import is_dtensor
from meshstore_core.errors import InvalidTypeError

from .tree import SCALARS


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Refuses DTensors, and stores only its own elements of a tensor that is a view."""

    def reducer_override(self, value: Any) -> Any:
        if is_dtensor(value):
            raise TypeError(
                "it holds a DTensor, and a pickle would keep only one rank's shard. Keep DTensors "
                "in lists, tuples, or dicts with str or int keys"
            )
        is_plain = type(value) is torch.Tensor and value.layout is torch.strided
        if is_plain and not value.is_nested and value.untyped_storage().nbytes() > value.nbytes:
            # A view's pickle would carry all of its base.
            return value.detach().clone().requires_grad_(value.requires_grad).__reduce_ex__(5)
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    """Loads tensors of a missing GPU onto the CPU, and finds our classes by their public names."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == STORAGE_LOADER:
            return load_storage
        # A pickle names the private module that defined one of our classes when it was made. The
        # class may have moved since, but its public name is stable.
        public = sys.modules["meshstore"]
        if module.startswith(("meshstore.", "meshstore_")) and name in public.__all__:
            return getattr(public, name)
        return super().find_class(module, name)


def dumps(value: object, what: str) -> bytes:
    """Pickle a value. `what` names it in an error."""
    if type(value) in SCALARS:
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
    """Unpickle a value. `what` names it in an error."""
    try:
        return _Unpickler(io.BytesIO(pickled)).load()
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name:
            advice = (
                f"The process that stored it used the module `{error.name}`. "
                "Install the package that provides it, or add it to the import path."
            )
        else:
            advice = "Use the same code and package versions as the process that stored it."
        raise InvalidTypeError(f"{what} cannot be unpickled here: {error!r}. {advice}") from error
