"""`transfer_dtype`: the dtype that each entry of a state dict is stored in."""

import re
from collections.abc import Iterable
from fnmatch import translate
from typing import Any

import torch

from meshstore_core.errors import InvalidTypeError
from meshstore_core.schema import Path, entry_name, label

from .._dtensor.tensors import Local
from .._values.dtypes import can_cast


class Cast:
    def __init__(self, dtype: object, preserved: object) -> None:
        if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise InvalidTypeError(f"transfer_dtype must be a floating torch.dtype, got {dtype!r}")
        is_list = isinstance(preserved, Iterable) and not isinstance(preserved, str)
        names: list[Any] = list(preserved) if is_list else [preserved]  # type: ignore[call-overload]
        if not all(isinstance(name, str) for name in names):
            raise InvalidTypeError(f"preserve_dtype_keys must hold names, got {preserved!r:.80}")
        self._dtype = dtype
        self._names = set(names)
        globs = [translate(name) for name in names if re.search(r"[*?]", name)]
        self._globs = re.compile("|".join(globs)) if globs else None

    def stored_dtype(self, key: str, path: Path, local: Local) -> torch.dtype:
        own = local.tensor.dtype
        # A scalar is a counter or a rate, such as AdamW's step: bf16 would round 1001 to 1000.
        if own is self._dtype or not own.is_floating_point or not local.layout.shape:
            return own
        if self._names and self._is_preserved(entry_name(path)):
            return own
        if not can_cast(own, self._dtype):
            raise InvalidTypeError(
                f"{label(key, path)}: {own} cannot be cast to {self._dtype}; name it in "
                "preserve_dtype_keys, or drop transfer_dtype"
            )
        return self._dtype

    def _is_preserved(self, name: str) -> bool:
        """By its dotted name or any ending of it in whole parts, or by a glob."""
        parts = name.split(".")
        endings = (".".join(parts[start:]) for start in range(len(parts)))
        return not self._names.isdisjoint(endings) or bool(self._globs and self._globs.match(name))
