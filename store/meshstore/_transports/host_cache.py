"""Reads another host's bytes through a volume on this one, which fetches them once for all."""

from collections.abc import Callable
from operator import add, sub

from meshstore_core.messages.records import VolumeInfo
from meshstore_core.messages.spans import Block
from meshstore_core.messages.to_volume import Fragment, Mirror, Release
from meshstore_core.workers import together

from .base import Transport
from .pieces import Piece, batches

BATCH_BYTES = 16 << 20  # the copy out of the cache overlaps the next batch's transfer
IN_FLIGHT = 3
PATIENCE = 1.0


async def read_through(
    cache: Transport, origin: VolumeInfo, pieces: list[Piece], tickets: Callable[[], int]
) -> None:
    # Widest dtype first, so that every block is aligned in its lot.
    remaining = batches(sorted(pieces, key=lambda piece: -piece.dtype.itemsize), BATCH_BYTES)

    async def lane() -> None:
        for batch in remaining:
            blocks, ticket = list(map(_block, batch)), tickets()
            try:
                # The cache has the same deadline for the origin, and a better error.
                found = await cache.link.call(Mirror(ticket, origin, blocks), patience=PATIENCE)
                cached = [
                    _cached(piece, block, fragment)
                    for piece, block, fragments in zip(batch, blocks, found, strict=True)
                    for fragment in fragments
                ]
                await cache.read(cached, {f.extent: f.base for each in found for f in each})
            finally:
                cache.link.tell(Release(ticket, read_bytes=sum([p.nbytes for p in batch])))

    await together(*(lane() for _ in range(IN_FLIGHT)))


def _block(piece: Piece) -> Block:
    start, rest = [], piece.offset - piece.origin
    for stride in piece.strides:
        index, rest = divmod(rest, stride)
        start.append(index)
    itemsize = piece.dtype.itemsize
    return Block(piece.extent, piece.origin, piece.strides, itemsize, tuple(start), piece.shape)


def _cached(piece: Piece, block: Block, fragment: Fragment) -> Piece:
    shift = map(sub, fragment.start, block.start)
    start = tuple(map(add, piece.start, shift) if piece.start else shift)
    extent, _, offset, strides, _, shape = fragment
    return Piece(extent, offset, strides, piece.dtype, shape, piece.tensor, start)
