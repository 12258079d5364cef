"""Builds a selection's table from arrays, and takes one apart, with no Python loop over rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .plan import BUFFER, FIRST_DIM, OFFSET, WIDTH, Rows, Selection

Ints = NDArray[np.int64]


def expand(first: Ints, counts: Ints) -> tuple[Ints, Ints]:
    """Concatenate `range(first[n], first[n] + counts[n])` for all n.

    Returns each element's n, and the elements. For `first` [10, 20] and `counts` [2, 1], that is
    [0, 0, 1] and [10, 11, 20].
    """
    parent = np.repeat(np.arange(len(counts)), counts)
    return parent, np.arange(len(parent)) + (first + counts - np.cumsum(counts))[parent]


def intersect(
    start: Ints, stop: Ints, other_start: Ints, other_stop: Ints
) -> tuple[Ints, Ints, Ints, Ints]:
    """Intersect some intervals, in any order, with others that are ascending and disjoint.

    Returns four arrays with an element for each overlap: the index of its interval, the index of
    its other interval, its start and its length.
    """
    first = np.searchsorted(other_stop, start, "right")
    counts = np.where(start < stop, np.searchsorted(other_start, stop, "left") - first, 0)
    ours, theirs = expand(first, counts)
    begin = np.maximum(start[ours], other_start[theirs])
    return ours, theirs, begin, np.minimum(stop[ours], other_stop[theirs]) - begin


def table(
    buffer: Ints | int,
    buffers: Ints | int,
    offset: Ints,
    width: Ints | int,
    counts: Ints | None = None,
    strides: Ints | None = None,
) -> Ints:
    """Build a selection's rows, merging contiguous dims so that runs are as wide as possible.

    `counts` and `strides` have a row for each row, and a column for each dim, outermost first.
    """
    dims = 0 if counts is None else counts.shape[1]
    rows = np.zeros((len(offset), FIRST_DIM + 2 * max(dims, 1)), np.int64)
    rows[:, FIRST_DIM::2] = 1
    for column, values in enumerate((buffer, buffers, offset, width)):
        rows[:, column] = values
    if counts is None or strides is None:
        return rows
    strides = np.broadcast_to(strides, counts.shape)
    kept = np.zeros(len(rows), np.int64)  # dims so far, which fill a row from its right end
    for count, stride in zip(counts.T[::-1], strides.T[::-1], strict=True):
        is_packed = (kept == 0) & (stride == rows[:, WIDTH])
        rows[is_packed, WIDTH] *= count[is_packed]
        strided_rows = np.flatnonzero(~is_packed & (count != 1))
        kept[strided_rows] += 1
        (
            rows[strided_rows, -2 * kept[strided_rows]],
            rows[strided_rows, 1 - 2 * kept[strided_rows]],
        ) = count[strided_rows], stride[strided_rows]
    return np.hstack((rows[:, :FIRST_DIM], rows[:, -2 * kept.max(initial=1) :]))


def stacked(tables: Sequence[Ints]) -> Ints:
    """Concatenate tables, padding those that have fewer dims."""
    columns, padded = max(table.shape[1] for table in tables), []
    for table in tables:
        padding = np.tile((1, 0), (len(table), (columns - table.shape[1]) // 2))
        padded.append(np.hstack((table[:, :FIRST_DIM], padding, table[:, FIRST_DIM:])))
    return np.concatenate(padded)


def selection(rows: Ints) -> Selection:
    return Selection(rows.tobytes(), rows.shape[1])


class Runs(NamedTuple):
    """Contiguous runs of bytes."""

    buffer: Ints
    offset: Ints
    length: Ints
    position: Ints  # among the selected bytes


def wide_runs(rows: Rows, min_width: int) -> Runs:
    """List the runs that `rows` select, leaving out rows whose runs are below `min_width`."""
    cells = np.frombuffer(rows.cells, np.int64).reshape(-1, rows.columns)
    ends = np.asarray(Selection(rows.cells, rows.columns).ends)
    begins = ends - np.diff(ends, prepend=0)
    low, high = (np.clip(edge, begins, ends) - begins for edge in (rows.start, rows.stop))
    width = np.maximum(cells[:, WIDTH], 1)
    first = low // width
    row, run = expand(first, np.where(width >= min_width, -(-high // width) - first, 0))
    position = run * width[row]
    start, stop = np.maximum(position, low[row]), np.minimum(position + width[row], high[row])
    offset = cells[row, OFFSET] + start - position
    for column in range(rows.columns - 2, FIRST_DIM - 1, -2):
        run, index = np.divmod(run, cells[row, column])
        offset += index * cells[row, column + 1]
    return Runs(cells[row, BUFFER] + run, offset, stop - start, begins[row] + start - rows.start)
