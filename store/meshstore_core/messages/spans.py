"""Ways to name some of an extent's bytes."""

from math import prod
from typing import NamedTuple

from ..regions import Shape
from ..strides import rows


class Span(NamedTuple):
    """Rows of bytes in an extent: one of `width` at `offset + index . strides` for each index."""

    extent: int
    offset: int
    width: int
    shape: Shape = ()
    strides: Shape = ()

    @property
    def nbytes(self) -> int:
        return self.width * prod(self.shape)


def span_of(extent: int, offset: int, shape: Shape, strides: Shape, itemsize: int) -> Span:
    """A strided block of elements, as the fewest rows."""
    width, shape, strides, _ = rows(shape, itemsize, strides, strides)
    return Span(extent, offset, width, shape, strides)


class Block(NamedTuple):
    """A box of the local tensor that starts at byte `origin` of an extent."""

    extent: int
    origin: int
    strides: Shape
    itemsize: int
    start: Shape
    shape: Shape

    @property
    def nbytes(self) -> int:
        return self.itemsize * prod(self.shape)


class Scrap(NamedTuple):
    """A span of some volume, and where its rows go in a stretch."""

    volume: int
    span: Span
    offset: int
    strides: Shape


class Stretch(NamedTuple):
    """Consecutive bytes of a file, which its scraps cover."""

    offset: int
    nbytes: int
    scraps: list[Scrap]
