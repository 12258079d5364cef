"""Turns the values that are not tensors into the bytes that a store keeps, and back.

Unpickling runs whatever code the writer chose, and anyone with a store's secret can write. So there
are two kinds of stored object:

- *Plain* state (see `plain.py`) is a pickle of built-in containers and forms. Its reader refuses
  every class and function, so it can build only data.
- Any other value is `Opaque`: a cloudpickle, which is loaded only with `allow_pickle=True`.
"""

import io
import pickle
import sys
from typing import Any, NamedTuple

import cloudpickle
import torch

from meshstore._tensors.dtensor.private import STORAGE_LOADER, load_storage
from meshstore._tensors.dtensor.tensors import is_dtensor
from meshstore_core.errors import InvalidTypeError

from . import plain
from .tree import SCALARS

_OPAQUE = b"!"  # no pickle starts with it


class Opaque(NamedTuple):
    """A value that only an unrestricted pickle can hold."""

    culprit: str  # the part that is not plain, such as "a datetime.date"
    pickled: bytes

    def stored(self) -> bytes:
        return b"".join([_OPAQUE, self.culprit.encode(errors="replace"), b"\0", self.pickled])


def as_opaque(stored: bytes) -> Opaque | None:
    if not stored.startswith(_OPAQUE):
        return None
    head, _, pickled = stored.partition(b"\0")
    return Opaque(head[1:].decode(errors="replace"), pickled)


def _as_it_is(value: object) -> object:
    return value


def _from_form(form: object) -> Any:
    return plain.decode(form, _as_it_is)


class PlainPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Pickle calls this for all but the built-in containers and scalars."""
        if value is _from_form:
            return NotImplemented
        return _from_form, (plain.encode(value, _as_it_is),)


class PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name != _from_form.__name__:
            raise pickle.UnpicklingError(f"{module}.{name} is not plain data")
        # A new function each time, because a pickle can set attributes on what it is given.
        return lambda form: _from_form(form)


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
    """Return a value as a store keeps it. `what` names it in an error."""
    if type(value) in SCALARS:
        return pickle.dumps(value, 5)
    buffer = io.BytesIO()
    try:
        PlainPickler(buffer, 5).dump(value)
    except plain.NotPlainError as error:
        culprit = str(error)
    except RecursionError:
        culprit = "a cycle"
    else:
        return buffer.getvalue()
    return Opaque(culprit, full_pickle(value, what)).stored()


def full_pickle(value: object, what: str) -> bytes:
    """Pickle any value, even a lambda or a class that a script defines."""
    buffer = io.BytesIO()
    try:
        _Pickler(buffer, 5).dump(value)
    except Exception as error:
        raise InvalidTypeError(
            f"{what}: this {type(value).__name__} cannot be pickled: {error}"
        ) from error
    return buffer.getvalue()


def loads(stored: bytes, what: str, allow_pickle: bool) -> object:
    """Undo `dumps`. `what` names the value in an error."""
    opaque = as_opaque(stored)
    if opaque is None:
        try:
            return PlainUnpickler(io.BytesIO(stored)).load()
        except Exception as error:
            raise InvalidTypeError(f"{what} is not a stored object: {error!r:.200}") from None
    if not allow_pickle:
        raise InvalidTypeError(
            f"{what} holds {opaque.culprit:.200}, so it is stored as a pickle, which could run any "
            "code here. Put plain values in its place, such as its state_dict(). Or, if you trust "
            "everyone who has the store's address, pass allow_pickle=True to ts.initialize, "
            "ts.initialize_spmd or ts.connect."
        )
    return _unpickled(opaque.pickled, what)


def _unpickled(pickled: bytes, what: str) -> object:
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
