"""What torch's `weights_only` unpickler needs for NumPy's random state, scalars and arrays.

NumPy's own constructors are not safe to allow: they can make an array of objects out of any
bytes. These stand-ins make arrays of numbers and strings only.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ..plain_values import ReadArray


class _Dtype:
    def __init__(self, code: str, *flags: object) -> None:
        self.plain = np.dtype(code)
        if self.plain.kind not in "biufcSU":
            raise ValueError(code)

    def __setstate__(self, state: Any) -> None:
        self.plain = self.plain.newbyteorder(state[1])


class _Array(ReadArray):
    def __setstate__(self, state: Any) -> None:
        version, shape, dtype, is_fortran, data = state
        super().__setstate__((version, shape, dtype.plain, is_fortran, data))


def _array(*ignored: object) -> _Array:
    return _Array(0)


def _scalar(dtype: _Dtype, data: bytes) -> object:
    return np.frombuffer(data, dtype.plain)[0] if data else dtype.plain.type()


_ALLOWED: list[Any] = [
    bytes,
    (_Dtype, "numpy.dtype"),
    (object(), "numpy.ndarray"),  # only ever an argument
    (_Array, "\n"),  # its state may be set, but no pickle can spell this name to call it
    *((_array, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
    *((_scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
]
_lock = threading.Lock()


@contextmanager
def ordinary_globals() -> Iterator[None]:
    """torch has one list for the process, and its own context drops what the user had added."""
    with _lock:
        theirs = torch.serialization.get_safe_globals()
        hidden = [each for each in theirs if _name(each).startswith("numpy.")]
        with torch.serialization.safe_globals(hidden):
            pass  # torch's one public way to remove some
        try:
            with torch.serialization.safe_globals(_ALLOWED):
                yield
        finally:
            torch.serialization.add_safe_globals(theirs)


def _name(allowed: Any) -> str:
    return str(allowed[1]) if isinstance(allowed, tuple) else f"{allowed.__module__}."
