"""The arithmetic of strided blocks of bytes."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import product
from math import prod
from operator import mul
from typing import Protocol, TypeVar

from .regions import Shape


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


Part = TypeVar("Part", bound=_Sized)


def distance(index: Iterable[int], strides: Shape) -> int:
    """From a block's first element to the one at `index`."""
    return sum(map(mul, index, strides))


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


def reach(shape: Shape, strides: Shape, itemsize: int) -> int:
    """From a block's first byte to past its last."""
    return itemsize + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def cuts(shape: Shape, itemsize: int, limit: int) -> Iterator[tuple[Shape, Shape]]:
    """The corner and shape of each part of a block, in order, none of over `limit` bytes.

    Cuts go along the outermost dims, so that what was contiguous stays so.
    """
    fitting = (dim for dim in range(len(shape)) if prod(shape[dim + 1 :]) * itemsize <= limit)
    dim = next(fitting)
    inner = shape[dim + 1 :]
    step = limit // (prod(inner) * itemsize)
    for outer in product(*map(range, shape[:dim])):
        for at in range(0, shape[dim], step):
            corner = (*outer, at, *[0] * len(inner))
            yield corner, (*[1] * dim, min(step, shape[dim] - at), *inner)


def grouped(parts: Iterable[Part], limit: int) -> Iterator[list[Part]]:
    """Runs of the parts, each of at most `limit` bytes. No part may be larger than that."""
    group: list[Part] = []
    room = limit
    for part in parts:
        if (size := part.nbytes) > room:
            yield group
            group, room = [], limit
        group.append(part)
        room -= size
    if group:
        yield group
