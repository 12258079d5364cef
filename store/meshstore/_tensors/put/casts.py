"""Decides which entries `transfer_dtype` casts, and refuses a cast that would destroy values.

A cast may round. It may not turn a finite value into inf, or quantize without a scale. The cast
itself happens during the copy (`transports/staging.py`).
"""

import re
from collections.abc import Iterable
from fnmatch import translate
from typing import Any

import torch

from meshstore._tensors.dtensor.tensors import Local
from meshstore._tensors.values.dtypes import can_cast, is_quantized, may_overflow, overflows
from meshstore._tensors.values.tree import Node
from meshstore_core.errors import InvalidTypeError, InvalidValueError
from meshstore_core.schema import Path, entry_name, label

from .replicas import split

_CODE_DTYPES = (torch.int8, torch.uint8, torch.int32)  # quantized weights are packed into these


class TransferCast:
    """The cast of one value, which has these `nodes`.

    `preserved` is the caller's `preserve_dtype_keys`. `exact_paths` also keep their dtype, but each
    matches only itself.
    """

    def __init__(
        self, dtype: object, preserved: object, exact_paths: frozenset[Path], nodes: list[Node]
    ) -> None:
        if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise InvalidTypeError(f"transfer_dtype must be a floating torch.dtype, got {dtype!r}")
        is_list = isinstance(preserved, Iterable) and not isinstance(preserved, str)
        names: list[Any] = list(preserved) if is_list else [preserved]  # type: ignore[call-overload]
        if not all(isinstance(name, str) for name in names):
            raise InvalidTypeError(f"preserve_dtype_keys must hold names, got {preserved!r:.80}")
        self._dtype = dtype
        self._exact_paths = exact_paths | _scales(nodes)
        self._names = set(names)
        globs = [translate(name) for name in names if re.search(r"[*?]", name)]
        self._globs = re.compile("|".join(globs)) if globs else None
        self._watched: list[tuple[str, torch.Tensor, torch.Tensor]] = []

    def stored_dtype(self, key: str, path: Path, local: Local) -> torch.dtype:
        """Return the dtype in which the entry at `path` is stored."""
        own = local.tensor.dtype
        if not self._casts(path, own, len(local.layout.shape)):
            return own
        if is_quantized(self._dtype):
            raise InvalidTypeError(
                f"{label(key, path)}: transfer_dtype={self._dtype} casts with no scale, so large "
                "values would saturate and small ones vanish. Quantize the tensors yourself, and "
                "put them with their scales."
            )
        if not can_cast(own, self._dtype):
            raise InvalidTypeError(
                f"{label(key, path)}: {own} cannot be cast to {self._dtype}; name it in "
                "preserve_dtype_keys, or drop transfer_dtype"
            )
        return self._dtype

    def watch(self, key: str, path: Path, tensor: torch.Tensor) -> None:
        """Start to find the extremes of a local tensor that will be cast, if it might overflow."""
        if tensor.numel() and may_overflow(tensor.dtype, self._dtype):
            values = tensor.detach()
            if values.is_contiguous():
                extremes = torch.stack(values.aminmax())
            else:  # `aminmax` would copy it
                extremes = torch.stack([values.amin(), values.amax()])
            self._watched.append((label(key, path), values, extremes))

    def check_range(self) -> None:
        """Raise if a watched tensor overflows. This comes last, as it waits for the device."""
        while self._watched:
            what, values, extremes = self._watched.pop()
            if extremes.to(self._dtype).isfinite().all():
                continue
            # The extremes say nothing if the tensor has inf or NaN of its own, as a mask does.
            if any(overflows(piece, self._dtype) for piece in split(values)):
                raise InvalidValueError(
                    f"{what}: transfer_dtype={self._dtype} would turn finite values into inf. Name "
                    "the entry in preserve_dtype_keys, or cast to a dtype with a wider range."
                )

    def _casts(self, path: Path, own: torch.dtype, dims: int) -> bool:
        # A scalar is a counter or a rate, such as AdamW's step: bf16 would round 1001 to 1000.
        if own is self._dtype or not own.is_floating_point or not dims:
            return False
        if path in self._exact_paths or self._dtype.itemsize > own.itemsize:
            return False
        return not (self._names and self._is_preserved(entry_name(path)))

    def _is_preserved(self, name: str) -> bool:
        """Whether the dotted name, a suffix of it in whole components, or a glob was listed."""
        parts = name.split(".")
        endings = (".".join(parts[start:]) for start in range(len(parts)))
        return not self._names.isdisjoint(endings) or bool(self._globs and self._globs.match(name))


def _scales(nodes: list[Node]) -> set[Path]:
    """Return the entries that say how to read a quantized weight.

    Beside "fc.weight" those are names like "fc.weight_scale", and all like "fc.weight.absmax".
    """
    dtypes = {path: value.dtype for path, kind, value in nodes if kind is None}
    packed = {
        dtype for dtype in set(dtypes.values()) if dtype in _CODE_DTYPES or is_quantized(dtype)
    }
    if not packed:
        return set()
    weights = {entry_name(path) for path, dtype in dtypes.items() if dtype in packed}
    layers = {name.rpartition(".")[0] for name in weights}
    scales = set()
    for path in dtypes:
        layer, _, last = entry_name(path).rpartition(".")
        if layer in weights or (layer in layers and "scale" in last):
            scales.add(path)
    return scales
