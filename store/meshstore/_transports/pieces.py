"""The unit that transports move: a block of a local tensor, and where a volume keeps it."""

from collections.abc import Iterable, Iterator
from math import prod
from operator import add

import torch
from msgspec import Struct
from msgspec.structs import replace

from meshstore_core.messages.spans import Span, span_of
from meshstore_core.regions import Shape
from meshstore_core.strides import cuts, distance, grouped


class Piece(Struct, gc=False):
    """Like all that is made once per tensor, hidden from the cycle collector: thousands of
    tracked objects set off full collections, which take 0.2 s in a process with torch."""

    extent: int
    offset: int  # of the block's first byte in the extent
    strides: Shape  # in the extent, in bytes
    dtype: torch.dtype  # in the extent
    shape: Shape
    tensor: torch.Tensor
    start: Shape  # the block's corner in `tensor`; () for its first element
    origin: int = 0  # for a read: the offset of the stored local tensor that the block is of

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def span(self) -> Span:
        return span_of(self.extent, self.offset, self.shape, self.strides, self.dtype.itemsize)


def batches(pieces: Iterable[Piece], limit: int) -> Iterator[list[Piece]]:
    """The pieces, cut and grouped so that each batch has at most `limit` bytes."""
    return grouped(no_larger_than(pieces, limit), limit)


def no_larger_than(pieces: Iterable[Piece], limit: int) -> Iterator[Piece]:
    for piece in pieces:
        if piece.nbytes <= limit:
            yield piece
            continue
        for corner, shape in cuts(piece.shape, piece.dtype.itemsize, limit):
            offset = piece.offset + distance(corner, piece.strides)
            start = tuple(map(add, piece.start, corner)) if piece.start else corner
            yield replace(piece, offset=offset, shape=shape, start=start)
