"""The unit that transports move: a block of a local tensor, and where a volume keeps it."""

from collections.abc import Iterable, Iterator
from math import prod

import torch
from msgspec import Struct
from msgspec.structs import replace

from meshstore_actors.protocol.regions import Shape
from meshstore_actors.protocol.spans import Span
from meshstore_actors.protocol.strides import rows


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
        width, shape, strides, _ = rows(self.shape, self.dtype.itemsize, self.strides, self.strides)
        return Span(self.extent, self.offset, width, shape, strides)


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
        part = replace(
            piece,
            offset=piece.offset + at * piece.strides[dim],
            shape=(*shape[:dim], min(step, shape[dim] - at), *shape[dim + 1 :]),
            start=(*start[:dim], start[dim] + at, *start[dim + 1 :]),
        )
        yield from _cut(part, limit)
