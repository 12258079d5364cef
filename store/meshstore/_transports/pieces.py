"""The unit that transports move: a block of a local tensor, and where a volume keeps it."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from math import prod
from typing import NamedTuple

import torch

from meshstore_actors.protocol.records import Span
from meshstore_actors.protocol.regions import Shape


class Piece(NamedTuple):
    extent: int
    offset: int  # of the block's first byte in the extent
    strides: Shape  # in the extent, in bytes
    dtype: torch.dtype  # in the extent
    shape: Shape
    tensor: torch.Tensor
    start: Shape  # the block's corner in `tensor`; () for the origin

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def span(self) -> Span:
        width, shape, strides, _ = rows(self.shape, self.dtype.itemsize, self.strides, self.strides)
        return Span(self.extent, self.offset, width, shape, strides)


@lru_cache(maxsize=16_384)
def packed_strides(shape: Shape, itemsize: int) -> Shape:
    return tuple(prod(shape[dim + 1 :]) * itemsize for dim in range(len(shape)))


@lru_cache(maxsize=16_384)
def rows(
    shape: Shape, itemsize: int, first: Shape, second: Shape
) -> tuple[int, Shape, Shape, Shape]:
    """A block with two sets of byte strides, as few rows that are contiguous in both.

    Returns the width of a row in bytes, the shape of the rows, and their strides on each side.
    """
    width = itemsize
    outer: list[tuple[int, int, int]] = []  # innermost first
    for size, a, b in reversed(list(zip(shape, first, second, strict=True))):
        if size == 1:
            continue
        if not outer and a == b == width:
            width *= size
        elif outer and (a, b) == (outer[-1][0] * outer[-1][1], outer[-1][0] * outer[-1][2]):
            outer[-1] = (outer[-1][0] * size, *outer[-1][1:])
        else:
            outer.append((size, a, b))
    sizes, firsts, seconds = zip(*reversed(outer), strict=True) if outer else ((), (), ())
    return width, sizes, firsts, seconds


def batches(pieces: Iterable[Piece], limit: int) -> Iterator[list[Piece]]:
    """The pieces, cut and grouped so that each batch has at most `limit` bytes."""
    batch: list[Piece] = []
    room = limit
    for whole in pieces:
        size = whole.nbytes
        for piece in (whole,) if size <= limit else _cut(whole, limit):
            needed = size if piece is whole else piece.nbytes
            if needed > room:
                yield batch
                batch, room = [], limit
            batch.append(piece)
            room -= needed
    if batch:
        yield batch


def _cut(piece: Piece, limit: int) -> Iterator[Piece]:
    """Along the outermost dim, so that what was contiguous stays so."""
    size, shape = piece.nbytes, piece.shape
    if size <= limit:
        yield piece
        return
    dim = next(dim for dim, length in enumerate(shape) if length > 1)
    step = max(1, limit // (size // shape[dim]))
    start = piece.start or (0,) * len(shape)
    for at in range(0, shape[dim], step):
        part = piece._replace(
            offset=piece.offset + at * piece.strides[dim],
            shape=(*shape[:dim], min(step, shape[dim] - at), *shape[dim + 1 :]),
            start=(*start[:dim], start[dim] + at, *start[dim + 1 :]),
        )
        yield from _cut(part, limit)
