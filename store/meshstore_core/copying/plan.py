"""Copy plans: which bytes go where, as two tables of integers.

A reader of 256 writers needs some 40,000 pieces, and Python takes longer to handle a piece than the
processor takes to copy it. So pieces never become Python objects. They are rows of a table, which
NumPy builds and a C kernel runs.

A *selection* is one such table. It lists some bytes of some buffers, in a definite order. Each row
has the form

    buffer, buffers, offset, width, count, stride, count, stride, ...

It selects, in each of `buffers` consecutive buffers starting with number `buffer`, the runs of
`width` bytes at `offset + i * stride + j * stride + ...`, for every `i`, `j`, ... below its
`count`. The last index varies fastest. Offsets and strides are in bytes.

A *copy plan* is a source selection and a target selection. The invariant is that both select the
same number of bytes, and the n-th byte of the source goes to the n-th byte of the target. Their
rows need not line up. Buffers are only numbers until the plan runs, so the plan of one training
step serves the next. Before any byte moves, each row is checked against the sizes of its buffers,
so a wrong plan raises an error and cannot reach other memory.

Say there are 30 float32 matrices with 8 columns. A writer holds rows 6 and 7 of each, which is 64
bytes for each matrix, one after another in one extent. A reader wants the last 4 columns, so a row
of its tensors has 16 bytes:

    source:  0,  1, 16, 16,  30, 64,  2, 32    from byte 16 of 1 extent: 30 x 2 runs of 16 bytes
    target:  0, 30, 96, 32,   1,  0            from byte 96 of each of 30 tensors: 1 run of 32

Both select 960 bytes. Selected byte 48, for example, starts the fourth source run, which is at 16 +
1 * 64 + 1 * 32 = 112 in the extent. It goes to byte 96 + 16 = 112 of the second tensor.

There are two tables because neither depends on the other. Between hosts, a volume runs the source
table into a socket's buffer, and the reader runs that buffer through the target table. A put is a
get with the two swapped. A batch, or one thread's share, is just a range of the selected bytes.

`Selection` is a table, `Buffers` gives its buffer numbers their memory, and `Span` joins the two
into one end of a copy. `engine.copy` copies one span into another.
"""

import ctypes
import sys
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from ..errors import InvalidValueError

try:
    from . import _kernel

    runner = _kernel
except ImportError:  # there was no compiler at installation
    from . import numpy_runner

    runner = numpy_runner  # type: ignore[misc]

BUFFER, BUFFERS, OFFSET, WIDTH, FIRST_DIM = range(5)

_NO_GUARD = nullcontext()
_NoBytes = ctypes.c_char * 0

assert sys.byteorder == "little", "tables travel between hosts as they lie in memory"


class Rows(NamedTuple):
    """A range of a selection's bytes, in the form that is sent to another process.

    It has only the table's rows that hold those bytes, and `start` and `stop` count from the first
    of them.
    """

    cells: bytes
    columns: int
    start: int
    stop: int

    def span(self, buffers: "Buffers") -> "Span":
        return Span(Selection(self.cells, self.columns), buffers).part(self.start, self.stop)


class Selection:
    """A checked table of rows. `cells` is its int64 numbers, with `columns` of them in a row."""

    __slots__ = ("cells", "columns", "ends", "nbytes", "prepared")

    def __init__(self, cells: bytes, columns: int) -> None:
        self.cells = cells
        self.columns = columns
        try:
            self.prepared, ends = runner.prepare(cells, columns)
        except (ValueError, OverflowError) as error:
            raise InvalidValueError(f"a copy plan is malformed: {error}") from None
        self.ends = memoryview(ends).cast("q")  # the running total of bytes at the end of each row
        self.nbytes = self.ends[-1] if ends else 0

    @classmethod
    def of(cls, rows: Sequence[Sequence[int]]) -> "Selection":
        """Build a selection from lists, which may differ in length or have no count and stride."""
        lengths = set(map(len, rows))
        columns = max([FIRST_DIM + 2, *lengths])
        if lengths != {columns}:
            rows = [
                (*r[:FIRST_DIM], *(1, 0) * ((columns - len(r)) // 2), *r[FIRST_DIM:]) for r in rows
            ]
        return cls(array("q", list(chain.from_iterable(rows))).tobytes(), columns)

    def rows(self, start: int, stop: int) -> Rows:
        """Cut out selected bytes `start:stop`, to be sent."""
        first, last = bisect_right(self.ends, start), bisect_left(self.ends, stop)
        before, size = self.ends[first - 1] if first else 0, 8 * self.columns
        cells = self.cells[first * size : (last + 1) * size]
        return Rows(cells, self.columns, start - before, stop - before)


class CopyPlan(NamedTuple):
    source: Selection
    target: Selection


class Buffers:
    """The memory that a selection's buffer numbers stand for.

    Args:
        places: Each buffer's address, then its size, as int64. No copy reaches outside them.
        owner: Whatever keeps that memory allocated.
        guard: A context that every copy runs inside. A lease uses it to outlast the copy.
    """

    __slots__ = ("guard", "owner", "places")

    def __init__(
        self,
        places: list[int] | bytes,
        owner: object,
        guard: AbstractContextManager[object] = _NO_GUARD,
    ) -> None:
        self.places = array("q", places).tobytes()
        self.owner = owner
        self.guard = guard

    @classmethod
    def of(cls, arrays: Iterable[bytearray]) -> "Buffers":
        """Make a buffer of each array, which cannot be resized while the result lives."""
        anchors, places = [], list[int]()
        for memory in arrays:
            anchors.append(_NoBytes.from_buffer(memory))
            places += ctypes.addressof(anchors[-1]), len(memory)
        return cls(places, anchors)

    @classmethod
    def within(cls, memory: memoryview, windows: Iterable[tuple[int, int]]) -> "Buffers":
        """Make buffers out of ranges of some writable memory, each given as offset and size."""
        export, places = _NoBytes.from_buffer(memory), list[int]()
        for offset, size in windows:
            if not 0 <= offset <= offset + size <= memory.nbytes:
                raise InvalidValueError("a copy plan's buffer lies outside its memory")
            places += ctypes.addressof(export) + offset, size
        return cls(places, export)


class Span:
    """A range of a selection's bytes, in real memory: one end of a copy."""

    __slots__ = ("buffers", "nbytes", "selection", "start")

    def __init__(self, selection: Selection, buffers: Buffers) -> None:
        self.selection = selection
        self.buffers = buffers
        self.start = 0
        self.nbytes = selection.nbytes

    @classmethod
    def of(cls, memory: memoryview) -> "Span":
        """Make a span of all of some writable memory."""
        return cls(contiguous(memory.nbytes), Buffers.within(memory, [(0, memory.nbytes)]))

    def part(self, start: int, stop: int) -> "Span":
        if not 0 <= start <= stop <= self.nbytes:
            raise InvalidValueError(f"a copy plan has no bytes {start} to {stop}")
        part = Span(self.selection, self.buffers)
        part.start, part.nbytes = self.start + start, stop - start
        return part

    def window(self) -> memoryview | None:
        """Return the span's memory if it is one run, so that a socket can use it with no copy."""
        windows = self.windows(most=1)
        return windows[0] if windows else None

    def windows(self, most: int) -> list[memoryview] | None:
        """Return the memory of each of the span's runs, or None if there are more than `most`.

        Finding a new series of evenly spaced runs is slow, so each series counts as 16 more runs.
        """
        windows, position, stop = list[memoryview](), self.start, self.start + self.nbytes
        while position < stop:
            cells, columns, start, _ = self.selection.rows(position, position + 1)
            buffer, _, offset, width, *dims = memoryview(cells).cast("q")[:columns]
            (run, lead), step = divmod(start, width), dims[-1]
            runs = min(dims[-2] - run % dims[-2], -(-(lead + stop - position) // width))
            if len(windows) + runs > most:
                return None
            while dims:
                stride, count = dims.pop(), dims.pop()
                run, index = divmod(run, count)
                offset += index * stride
            place = memoryview(self.buffers.places).cast("q")[2 * (buffer + run) :][:2]
            if not place or offset + (runs - 1) * step + width > place[1]:
                raise InvalidValueError("a copy plan is malformed: a row lies outside its buffers")
            memory = _memory_at(place[0], place[1], self.buffers)[offset:]
            windows += [memory[n * step : n * step + width] for n in range(runs)]
            windows[-1] = windows[-1][: lead + stop - position - (runs - 1) * width]
            windows[-runs] = windows[-runs][lead:]
            position, most = position + runs * width - lead, most - 16
        return windows


@lru_cache(maxsize=1024)
def contiguous(nbytes: int) -> Selection:
    """Select the first `nbytes` of buffer 0."""
    return Selection.of([(0, 1, 0, nbytes)])


@lru_cache(maxsize=4096)
def block(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    """Return a row's width, counts and strides for a tensor, whose `strides` count elements."""
    width, dims = itemsize, list[int]()
    for count, stride in zip(reversed(shape), reversed(strides), strict=True):
        if count == 1:
            continue
        if not dims and stride * itemsize == width:
            width *= count
        else:
            dims[:0] = count, stride * itemsize
    return width, *(dims or (1, 0))


def _memory_at(address: int, size: int, owner: object) -> memoryview:
    """Return a view of raw memory, which keeps `owner` alive."""
    # One type for all sizes: ctypes makes a class for each, and never quite frees them.
    memory = _AnyBytes.from_address(address)
    memory.owner = owner
    return memoryview(memory).cast("B")[:size]


class _AnyBytes(ctypes.Array[ctypes.c_ubyte]):
    _type_ = ctypes.c_ubyte
    _length_ = 1 << 56
    owner: object
