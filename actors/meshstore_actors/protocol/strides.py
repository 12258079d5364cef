"""The arithmetic of strided blocks of bytes."""

from functools import lru_cache
from math import prod

from .regions import Shape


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
