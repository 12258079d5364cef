"""`transfer_dtype`: the dtype that each entry of a state dict is stored in."""

import re
from collections.abc import Iterable
from fnmatch import translate
from typing import Any

import torch

from meshstore_core.errors import InvalidTypeError
from meshstore_core.schema import Path, entry_name, label

from .._dtensor.tensors import Local
from .._values.dtypes import can_cast, is_quantized
from .._values.naming import warn_caller
from .._values.tree import Node

_CODE_DTYPES = (torch.int8, torch.uint8, torch.int32)  # in which quantized weights are packed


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

    def warn_of_losses(self, key: str, nodes: list[Node]) -> None:
        """Warn where the cast breaks a quantized tensor, or makes one without a scale."""
        tensors = {path: value for path, kind, value in nodes if kind is None}
        cast = (
            entry_name(p) for p, each in tensors.items() if self._casts(p, each.dtype, each.ndim)
        )
        what = f"{label(key)}: transfer_dtype={self._dtype}"
        if is_quantized(self._dtype) and next(cast, None) is not None:
            loss = "casts with no scale, so large values saturate and small ones vanish"
            advice = "Quantize the tensors yourself, and put them with their scales"
            return warn_caller(UserWarning(f"{what} {loss}. {advice}."))
        narrow = (p for p, t in tensors.items() if t.dtype in _CODE_DTYPES or is_quantized(t.dtype))
        if layers := {entry_name(path).rpartition(".")[0] for path in narrow}:
            for name in cast:
                layer, _, last = name.rpartition(".")
                if layer in layers and "scale" in last:
                    loss = f"rounds the scales of quantized weights, such as {name!r}"
                    return warn_caller(
                        UserWarning(f"{what} {loss}. Name them in preserve_dtype_keys.")
                    )

    def stored_dtype(self, key: str, path: Path, local: Local) -> torch.dtype:
        own = local.tensor.dtype
        if not self._casts(path, own, len(local.layout.shape)):
            return own
        if not can_cast(own, self._dtype):
            raise InvalidTypeError(
                f"{label(key, path)}: {own} cannot be cast to {self._dtype}; name it in "
                "preserve_dtype_keys, or drop transfer_dtype"
            )
        return self._dtype

    def _casts(self, path: Path, own: torch.dtype, dims: int) -> bool:
        # A scalar is a counter or a rate, such as AdamW's step: bf16 would round 1001 to 1000.
        if own is self._dtype or not own.is_floating_point or not dims:
            return False
        is_wider = self._dtype.itemsize > own.itemsize
        return not is_wider and not (self._names and self._is_preserved(entry_name(path)))

    def _is_preserved(self, name: str) -> bool:
        """By its dotted name or any ending of it in whole parts, or by a glob."""
        parts = name.split(".")
        endings = (".".join(parts[start:]) for start in range(len(parts)))
        return not self._names.isdisjoint(endings) or bool(self._globs and self._globs.match(name))
