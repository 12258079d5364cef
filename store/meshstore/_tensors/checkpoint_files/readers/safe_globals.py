"""Extends torch's `weights_only` unpickler to ordinary training state.

By default that unpickler refuses values as common as NumPy's random state. Most of the standard
library's containers are safe to allow as they are. Two groups get substitutes:

- NumPy's own constructors can make an array of Python objects out of arbitrary bytes. Ours make
  only arrays of numbers and strings.
- torch's unpickler fills only plain lists and dicts. So a deque or a defaultdict is read as one of
  those, and is converted once the whole value has been loaded.
"""

import argparse
import array
import collections
import io
import pathlib
import pickle
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from meshstore._tensors.values.plain import ReadArray


class _Dtype:
    """Replaces `numpy.dtype` in a pickle, and allows only numbers and strings."""

    def __init__(self, code: str, *flags: object) -> None:
        self._code = code
        self._order: Any = "|"

    def __setstate__(self, state: Any) -> None:
        self._order = state[1]

    @property
    def plain(self) -> np.dtype[Any]:
        dtype = np.dtype(self._code)
        if dtype.kind not in "biufcSU":
            # This is worded as torch words a refused global, which `torch_save` recognises.
            raise pickle.UnpicklingError(f"GLOBAL numpy.ndarray[{dtype.name}]")
        return dtype.newbyteorder(self._order)


class _Array(ReadArray):
    def __setstate__(self, state: Any) -> None:
        version, shape, dtype, is_fortran, data = state
        super().__setstate__((version, shape, dtype.plain, is_fortran, data))


def _array(*ignored: object) -> _Array:
    return _Array(0)


def _scalar(dtype: _Dtype, data: bytes) -> object:
    return np.frombuffer(data, dtype.plain)[0] if data else dtype.plain.type()


class Unknown:
    """Replaces a class or function that must not run. It accepts anything and does nothing."""

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


# These containers keep their contents in attributes.
_HOLDERS = (
    argparse.Namespace,
    types.SimpleNamespace,
    collections.ChainMap,
    collections.UserDict,
    collections.UserList,
)
_ALLOWED: list[Any] = [
    *(bytes, frozenset, slice, array.array, io.BytesIO, io.StringIO, *_HOLDERS),
    *(list, dict, int, float),  # the factories of a defaultdict
    *((pathlib.PosixPath, f"{module}.PosixPath") for module in ("pathlib", "pathlib._local")),
    (_Dtype, "numpy.dtype"),
    (object(), "numpy.ndarray"),  # only ever an argument
    (_Array, "\n"),  # its state may be set, but no pickle can spell this name to call it
    *((_array, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
    *((_scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
]
_lock = threading.Lock()


def load_ordinary(load: Callable[[], Any], unknown: Iterable[str] = ()) -> Any:
    """Call `load`, a `weights_only` `torch.load`, with ordinary training state allowed.

    The globals named in `unknown` are read as `Unknown`.
    """
    containers = _Containers()
    with _allowing([*_ALLOWED, *containers.stand_ins(), *((Unknown, name) for name in unknown)]):
        value = load()
    return containers.exchange(value)


class _Containers:
    """Tracks the containers that one load reads as plain lists and dicts, to convert them."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        # By the id of a plain container: that container, and how to make the real one from it.
        self._makers: dict[int, tuple[object, Callable[[Any], object]]] = {}
        self._done: dict[int, tuple[object, object]] = {}  # keeps values alive, so ids stay unique

    def stand_ins(self) -> list[Any]:
        def deque(items: Iterable[object] = (), maxlen: int | None = None) -> object:
            return self._plain(list(items), lambda plain: collections.deque(plain, maxlen))

        def default_dict(factory: Any = None) -> object:
            return self._plain({}, lambda plain: collections.defaultdict(factory, plain))

        def inert_range(*bounds: int) -> object:  # `set` could expand a real, huge range
            return self._plain([], lambda _: range(*bounds))

        return [
            (deque, "collections.deque"),
            (default_dict, "collections.defaultdict"),
            (inert_range, "builtins.range"),
        ]

    def exchange(self, value: Any) -> Any:
        """Return the value with the real containers in place of the plain ones."""
        if not self._makers or not isinstance(value, (dict, list, tuple, *_HOLDERS)):
            return value
        if id(value) not in self._done:
            self._done[id(value)] = value, value  # in case it holds itself
            self._done[id(value)] = value, self._exchanged(value)
        return self._done[id(value)][1]

    def _plain(self, plain: object, make: Callable[[Any], object]) -> object:
        # Another thread's `torch.load` sees our globals too, but would never convert the result.
        if threading.get_ident() != self._thread:
            raise pickle.UnpicklingError("this container is not an allowed global")
        self._makers[id(plain)] = plain, make
        return plain

    def _exchanged(self, value: Any) -> object:
        if isinstance(value, tuple):
            return tuple(map(self.exchange, value)) if type(value) is tuple else value
        slots: Any = vars(value) if isinstance(value, _HOLDERS) else value
        keys = range(len(slots)) if isinstance(slots, list) else list(slots)
        for key in keys:
            slots[key] = self.exchange(slots[key])
        if id(value) not in self._makers:
            return value
        _, make = self._makers[id(value)]
        return make(value)


@contextmanager
def _allowing(ours: list[Any]) -> Iterator[None]:
    """Add our globals to torch's process-wide list during the block, and then restore the list.

    The user's entries for the same names, and for NumPy, are hidden meanwhile so that our
    substitutes apply. torch's own context manager is not enough, because on exit it also removes
    entries that the user had added.
    """
    names = set(map(_name, ours))
    with _lock:
        theirs = torch.serialization.get_safe_globals()
        hidden = []
        for allowed in theirs:
            if _name(allowed) in names or _name(allowed).startswith("numpy."):
                hidden.append(allowed)
        with torch.serialization.safe_globals(hidden):
            pass  # leaving this block is torch's only public way to remove some entries
        try:
            with torch.serialization.safe_globals(ours):
                yield
        finally:
            torch.serialization.add_safe_globals(theirs)


def unknown_globals(file: pathlib.Path) -> list[str]:
    """Return the globals in a `torch.save` file that `load_ordinary` would refuse."""
    with _allowing([*_ALLOWED, *_Containers().stand_ins()]):
        return torch.serialization.get_unsafe_globals_in_checkpoint(file)


def _name(allowed: Any) -> str:
    if isinstance(allowed, tuple):
        return str(allowed[1])
    return f"{allowed.__module__}.{allowed.__qualname__}"
