"""The arithmetic of Partial sources."""

import torch

from meshstore_core.strides import packed_strides

from .._transports import cuda
from .._transports.copying import copy_on_gpus
from .._transports.pieces import Piece, no_larger_than

_FOLDS = {
    "sum": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


def fold(op: str, total: torch.Tensor, term: torch.Tensor) -> None:
    _FOLDS[op](total, term, out=total)  # type: ignore[operator]


def _copy_to_gpu(source: torch.Tensor, out: torch.Tensor, events: cuda.Order | None) -> None:
    shape = tuple(source.shape)
    whole = Piece(0, 0, packed_strides(shape, source.itemsize), source.dtype, shape, out, ())
    pieces = no_larger_than([whole], cuda.MAX_COPY_BYTES)
    placed = ((piece, source.data_ptr() + piece.offset, piece.strides) for piece in pieces)
    copy_on_gpus(placed, True, events)


def divide(
    total: torch.Tensor, divisor: int, out: torch.Tensor, events: cuda.Order | None = None
) -> None:
    if divisor != 1:
        is_exact = total.is_floating_point() or total.is_complex()
        total.div_(divisor, rounding_mode=None if is_exact else "trunc")
    if out.is_cuda:
        return _copy_to_gpu(total, out, events)
    with torch.inference_mode():
        out.detach().copy_(total)
