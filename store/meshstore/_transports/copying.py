"""Copies between a piece of a tensor and raw memory.

Where no cast is needed the copy is over bytes. That is bit-exact for every dtype, and `memmove`
and NumPy start in a microsecond or two.
"""

import contextlib
import ctypes
import threading
from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray

from meshstore_core.regions import Shape
from meshstore_core.strides import distance, packed_strides, reach, rows

from . import cuda
from .pieces import Piece

LONG_RUN_BYTES = 2 << 20  # beyond the cache, torch's loop measured a tenth faster than memmove

_worker = threading.local()


class _Memory:
    """Strided rows at an address, for NumPy. Keeps their owner alive."""

    def __init__(
        self, address: int, width: int, shape: Shape, strides: Shape, owner: object = None
    ) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "typestr": f"|u{width}" if width in (1, 2, 4, 8) else f"|V{width}",
            "data": (address, False),
            "shape": shape,
            "strides": strides,
        }


def copy_piece(piece: Piece, address: int, strides: Shape, *, into_tensor: bool) -> None:
    """Copy between the piece's block of its tensor and the same block at `address`."""
    if not has_same_bits(piece):
        _convert(piece, address, strides, into_tensor)
        return
    own_address, own_strides = _locate(piece)
    width, shape, ours, theirs = rows(piece.shape, piece.dtype.itemsize, own_strides, strides)
    if not shape:
        target, source = (own_address, address) if into_tensor else (address, own_address)
        if width < LONG_RUN_BYTES:
            ctypes.memmove(target, source, width)
        else:
            torch.from_numpy(_bytes_at(target, width)).copy_(
                torch.from_numpy(_bytes_at(source, width))
            )
        return
    own = np.asarray(_Memory(own_address, width, shape, ours))
    other = np.asarray(_Memory(address, width, shape, theirs))
    np.copyto(*((own, other) if into_tensor else (other, own)))


def use_one_thread() -> None:
    """Keep torch's copies on this worker thread, so that workers do not each start a team."""
    if not hasattr(_worker, "is_limited"):
        _worker.is_limited = True
        torch.get_num_threads()  # torch sets a thread's count on first use, which must come first
        with contextlib.suppress(AttributeError):  # a build without OpenMP
            ctypes.CDLL(None).omp_set_num_threads(1)  # unlike torch's, for this thread alone


def own_bytes(piece: Piece) -> memoryview | None:
    """The piece's bytes inside its tensor, if they lie there just as they travel."""
    if not has_same_bits(piece):
        return None
    address, strides = _locate(piece)
    itemsize = piece.dtype.itemsize
    width, shape, _, _ = rows(piece.shape, itemsize, strides, packed_strides(piece.shape, itemsize))
    return None if shape else _bytes_at(address, width, piece.tensor).data


def has_same_bits(piece: Piece) -> bool:
    tensor = piece.tensor
    return (
        tensor.dtype is piece.dtype and tensor.is_cpu and not (tensor.is_conj() or tensor.is_neg())
    )


def _locate(piece: Piece) -> tuple[int, Shape]:
    itemsize = piece.dtype.itemsize
    strides = tuple([stride * itemsize for stride in piece.tensor.stride()])
    return piece.tensor.data_ptr() + distance(piece.start, strides), strides


def _bytes_at(address: int, size: int, owner: object = None) -> NDArray[np.uint8]:
    return np.asarray(_Memory(address, 1, (size,), (1,), owner))


def _convert(piece: Piece, address: int, strides: Shape, into_tensor: bool) -> None:
    # Inference mode lets the copy write to parameters and to inference tensors alike.
    with torch.inference_mode():
        target, source = as_tensors(piece, address, strides, into_tensor)
        target.copy_(source)


def copy_on_gpus(
    placed: Iterable[tuple[Piece, int, Shape]], into_tensor: bool, events: cuda.Order | None
) -> None:
    """As `copy_piece`, for pieces of at most `cuda.MAX_COPY_BYTES` and their memory."""
    cuda.copy_all((as_tensors(*each, into_tensor) for each in placed), events)


def as_tensors(
    piece: Piece, address: int, strides: Shape, into_tensor: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """The target and the source of a piece's copy."""
    itemsize = piece.dtype.itemsize
    flat = torch.from_numpy(_bytes_at(address, reach(piece.shape, strides, itemsize)))
    other = flat.view(piece.dtype).as_strided(piece.shape, [each // itemsize for each in strides])
    own = piece.tensor.detach()
    for dim, size in enumerate(piece.shape):
        own = own.narrow(dim, piece.start[dim] if piece.start else 0, size)
    return (own, other) if into_tensor else (other, own)
