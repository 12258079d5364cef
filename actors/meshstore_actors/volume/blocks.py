"""Box arithmetic for the host cache."""

from collections.abc import Iterator
from operator import add, sub

from meshstore_core.messages.spans import Block, Span, span_of
from meshstore_core.strides import distance


def block_span(block: Block) -> Span:
    offset = block.origin + distance(block.start, block.strides)
    return span_of(block.extent, offset, block.shape, block.strides, block.itemsize)


def common(first: Block, second: Block) -> Block | None:
    """What two blocks of one local tensor share, as a part of `first`."""
    start = tuple(map(max, first.start, second.start))
    stop = map(min, map(add, first.start, first.shape), map(add, second.start, second.shape))
    shape = tuple(map(sub, stop, start))
    return first._replace(start=start, shape=shape) if min(shape, default=1) > 0 else None


def without(block: Block, hole: Block) -> Iterator[Block]:
    """The rest of `block` around a hole in it, as at most two blocks per dim."""
    for dim, (at, size) in enumerate(zip(hole.start, hole.shape, strict=True)):
        first, stop = block.start[dim], block.start[dim] + block.shape[dim]
        for start, end in ((first, at), (at + size, stop)):
            if start < end:
                yield block._replace(
                    start=(*hole.start[:dim], start, *block.start[dim + 1 :]),
                    shape=(*hole.shape[:dim], end - start, *block.shape[dim + 1 :]),
                )
