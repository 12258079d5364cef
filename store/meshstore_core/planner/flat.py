"""A stretch of a tensor's row-major elements, as boxes."""

from collections.abc import Iterator
from math import prod

from ..regions import Region, Shape, whole_region


def flat_boxes(shape: Shape, start: int, stop: int) -> Iterator[Region]:
    """At most two boxes per dim, in order, each of consecutive elements."""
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
