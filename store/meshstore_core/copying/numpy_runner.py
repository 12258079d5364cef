"""Runs copy plans where the kernel was not compiled. The kernel's tests also compare against it.

It has one method, so it lacks the functions of `_kernel.pyi` that are for timing methods. It shares
no code with the kernel, runs on one thread, and takes some microseconds for each row and buffer.
"""

import ctypes
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_SLICE_BYTES = 1 << 20
_LIMIT = 2**63

_Block = NDArray[np.uint8]


class _TableRow(NamedTuple):
    buffers: range
    offset: int
    shape: tuple[int, ...]  # in bytes, so the last dim is the width
    strides: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return (self.buffers.stop - self.buffers.start) * prod(self.shape)

    @property
    def reach(self) -> int:
        """The size that each of the row's buffers must have."""
        steps = zip(self.shape, self.strides, strict=True)
        return self.offset + sum((count - 1) * stride for count, stride in steps) + 1


def method_count() -> int:
    return 1


def prepare(cells: bytes, columns: int) -> tuple[Any, bytes]:
    if not 6 <= columns <= 84 or columns % 2 or len(cells) % (8 * columns):
        raise ValueError("the table is not made of whole rows")
    table = np.frombuffer(cells, np.int64).reshape(-1, columns)
    rows = [
        _TableRow(range(buffer, buffer + buffers), offset, (*dims[::2], width), (*dims[1::2], 1))
        for buffer, buffers, offset, width, *dims in table.tolist()
    ]
    ends = list(accumulate(row.nbytes for row in rows))
    largest = max([0, *ends, *(row.reach for row in rows if row.nbytes)])
    if (table < 0).any() or largest >= _LIMIT:
        raise ValueError("a row has an impossible number")
    return (rows, ends), np.array(ends, np.int64).tobytes()


def copy(
    source: tuple[Any, bytes, int],
    target: tuple[Any, bytes, int],
    nbytes: int,
    threads: int,
    method: int,
    stop: bytearray,
) -> None:
    for side in source, target:
        _check(*side, nbytes)
    for start in range(0, nbytes, _SLICE_BYTES):
        if any(stop):
            return
        size = min(_SLICE_BYTES, nbytes - start)
        packed = np.concatenate([block.ravel() for block in _blocks(source, start, size)])
        for block in _blocks(target, start, size):
            block[...] = packed[: block.size].reshape(block.shape)
            packed = packed[block.size :]


def _rows(table: Any, start: int, stop: int) -> Iterator[tuple[_TableRow, int, int]]:
    """Yield each row that overlaps bytes `start:stop`, with the overlap relative to the row."""
    rows, ends = table
    number = bisect_right(ends, start)
    while start < stop:
        row, end = rows[number], ends[number]
        if row.nbytes:
            yield row, start - (end - row.nbytes), min(stop, end) - (end - row.nbytes)
        start, number = end, number + 1


def _check(table: Any, buffers: bytes, start: int, nbytes: int) -> None:
    sizes, ends = np.frombuffer(buffers, np.int64)[1::2], table[1]
    if not 0 <= start <= start + nbytes <= (ends[-1] if ends else 0) or any(
        row.buffers.stop > len(sizes)
        or sizes[row.buffers.start : row.buffers.stop].min() < row.reach
        for row, _, _ in _rows(table, start, start + nbytes)
    ):
        raise ValueError("a row lies outside its buffers")


def _blocks(side: tuple[Any, bytes, int], position: int, nbytes: int) -> Iterator[_Block]:
    """Yield NumPy views of the real memory behind some selected bytes, in order."""
    table, buffers, start = side
    places = memoryview(buffers).cast("q")
    for row, first, stop in _rows(table, start + position, start + position + nbytes):
        row_size = prod(row.shape)
        dims = [dim for dim in zip(row.shape, row.strides, strict=True) if dim[0] > 1]
        shape, strides = zip(*dims or [(1, 1)], strict=True)
        for index in range(first // row_size, -(-stop // row_size)):
            address = places[2 * (row.buffers.start + index)]
            memory = memoryview((ctypes.c_ubyte * row.reach).from_address(address))
            block: _Block = np.ndarray(shape, np.uint8, memory, row.offset, strides)
            yield from _parts(
                block, max(first - index * row_size, 0), min(stop - index * row_size, row_size)
            )


def _parts(block: _Block, start: int, stop: int) -> Iterator[_Block]:
    """Yield views that together hold bytes `start:stop` of a block, in row-major order."""
    inner = block.size // len(block)
    while start < stop:
        index, lead = divmod(start, inner)
        if not lead and (whole := (stop - start) // inner):
            yield block[index : index + whole]
            start += whole * inner
        else:
            end = min(inner, lead + stop - start)
            yield from _parts(block[index], lead, end)
            start += end - lead
