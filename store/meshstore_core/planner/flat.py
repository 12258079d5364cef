"""Converts a range of a flattened tensor into boxes of the tensor's own shape."""

from collections.abc import Iterator
from math import prod

from ..regions import Region, Shape, whole_region


def flat_boxes(shape: Shape, start: int, stop: int) -> Iterator[Region]:
    """Yield the boxes that hold elements `start:stop` in row-major order, at most two per dim.

    For shape (4, 6), elements 3:15 are columns 3:6 of row 0, all of row 1, and columns 0:3 of row
    2.
    """
    if start >= stop:
        return
    if not shape:
        yield ()
        return
    row = prod(shape[1:])
    while start < stop:
        index, into = divmod(start, row)
        if rows := 0 if into else (stop - start) // row:
            yield (((index, index + rows),), *whole_region(shape[1:]))
            start += rows * row
        else:
            end = min(row, into + stop - start)
            for rest in flat_boxes(shape[1:], into, end):
                yield (((index, index + 1),), *rest)
            start += end - into
