"""Finds the regions of a stored tensor that a strided view of it shows.

An engine's loader cuts a weight with `narrow`, `t`, `reshape` and the like, and torch describes the
result as a *view*: a shape, strides and an offset into the row-major elements. The planner wants
regions instead: runs of indices along each stored dim. Writing a position in the stored shape's
digits converts one to the other, as long as no step of the view carries from one digit into the
next. So the view is cut into *blocks* until none does.

Say a (4, 6) tensor is flattened, and elements 3:15 are wanted. That is one axis of 12 steps of 1,
which carries twice. It is refolded as 2 steps of 6 and 6 steps of 1, and the latter are cut where
they would carry. That leaves two regions:

    rows 0:2 of columns 3:6, to the target's elements 0-2 and 6-8
    rows 1:3 of columns 0:3, to its elements 3-5 and 9-11

A reshape after a transpose cannot be a view. Torch makes a contiguous copy, and later views are of
that copy. So there may be a chain of views, each of a contiguous copy of the one before. The same
cutting takes a block back through each of them.
"""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from math import gcd, prod
from typing import NamedTuple

from ..regions import Region, Runs, Shape, distance, packed_strides

# Beyond these, planning takes longer than reading the whole tensor.
MAX_BLOCKS = 2048
MAX_PIECES = 1 << 16


class View(NamedTuple):
    """A view as `torch.as_strided` takes it, counted in elements."""

    shape: Shape
    strides: Shape
    offset: int


class ViewRegion(NamedTuple):
    """A region of the stored tensor, and where its local tensor lies in the target."""

    region: Region
    strides: Shape
    offset: int


class _Axis(NamedTuple):
    """One dim of a block: its size, and its strides in the source and in the target."""

    steps: int
    source: int
    target: int


class _Block(NamedTuple):
    """A strided set of elements, with its offsets in the source and in the target."""

    source: int
    target: int
    axes: tuple[_Axis, ...]


class _TooScatteredError(Exception):
    pass


@lru_cache(maxsize=4096)
def locate(stored: Shape, views: tuple[View, ...], strides: Shape) -> list[ViewRegion] | None:
    """Return the regions to read so as to fill a target with the last of a chain of views.

    Args:
        stored: The shape of the tensor that the first view is of.
        views: The chain of views.
        strides: The target's strides. Its shape is that of the last view.

    Returns:
        None if the elements are so scattered that reading the whole tensor would be faster.
    """
    *earlier, last = views
    if 0 in last.shape:
        return []
    blocks = [_block(last.offset, 0, map(_Axis, last.shape, last.strides, strides))]
    try:
        for view in reversed(earlier):
            blocks = _behind(view, blocks)
        return _parts(stored, _without_carries(stored, blocks))
    except _TooScatteredError:
        return None


def _block(source: int, target: int, axes: Iterable[_Axis]) -> _Block:
    """Make a block with as few axes as possible, in order of falling source stride."""
    merged: list[_Axis] = []
    for axis in sorted(
        (candidate for candidate in axes if candidate.steps > 1),
        key=lambda candidate: candidate.source,
    ):
        inner = merged[-1] if merged else None
        if inner and axis[1:] == (inner.steps * inner.source, inner.steps * inner.target):
            merged[-1] = inner._replace(steps=inner.steps * axis.steps)
        else:
            merged.append(axis)
    return _Block(source, target, tuple(reversed(merged)))


def _digits(position: int, shape: Shape) -> list[int]:
    """Return the index in each dim of the element at a row-major position."""
    return [position // by % size for size, by in zip(shape, packed_strides(shape), strict=True)]


def _behind(view: View, blocks: list[_Block]) -> list[_Block]:
    """Map blocks of a view's contiguous copy to blocks of the tensor behind the view."""
    # Dims that follow on from each other count as one, since a carry between them is harmless.
    dims: list[tuple[int, int]] = []
    for size, stride in zip(view.shape, view.strides, strict=True):
        if dims and dims[-1][1] == size * stride:
            dims[-1] = dims[-1][0] * size, stride
        elif size > 1:
            dims.append((size, stride))
    shape, strides = tuple(size for size, _ in dims), tuple(stride for _, stride in dims)

    def moved(position: int) -> int:
        return distance(_digits(position, shape), strides)

    return [
        _block(
            view.offset + moved(source),
            target,
            [axis._replace(source=moved(axis.source)) for axis in axes],
        )
        for source, target, axes in _without_carries(shape, blocks)
    ]


def _without_carries(shape: Shape, blocks: list[_Block]) -> list[_Block]:
    done, pending = list[_Block](), list(blocks)
    while pending:
        block = pending.pop()
        if halves := _cut_at_carry(shape, block):
            pending += halves
        else:
            done.append(block)
        if len(done) + len(pending) > MAX_BLOCKS:
            raise _TooScatteredError
    return done


def _cut_at_carry(shape: Shape, block: _Block) -> list[_Block]:
    """Cut or refold a block to remove a carry. Return an empty list if it has none."""
    first, axes = _digits(block.source, shape), block.axes
    digits = [_digits(axis.source, shape) for axis in axes]
    for dim in range(len(shape) - 1, 0, -1):
        size, moves = shape[dim], [digit[dim] for digit in digits]
        excess = first[dim] + distance([axis.steps - 1 for axis in axes], tuple(moves)) - size + 1
        if excess <= 0:
            continue
        for index, axis in enumerate(axes):
            period = size // gcd(moves[index], size)  # after so many steps, this digit is as before
            if 1 < period < axis.steps:
                turns = _Axis(axis.steps // period, axis.source * period, axis.target * period)
                folded = *axes[:index], turns, axis._replace(steps=period), *axes[index + 1 :]
                whole = block._replace(axes=tuple(kept for kept in folded if kept.steps > 1))
                done = turns.steps * period
                return (
                    [whole, _some(block, index, done, axis.steps)] if done < axis.steps else [whole]
                )
        index = moves.index(max(moves))
        fitting = max(1, axes[index].steps + excess // -moves[index])
        return [_some(block, index, 0, fitting), _some(block, index, fitting, axes[index].steps)]
    return []


def _some(block: _Block, axis_index: int, start: int, stop: int) -> _Block:
    """Return the block with only steps `start:stop` of axis `at`."""
    axis = block.axes[axis_index]
    kept = (axis._replace(steps=stop - start),) if stop - start > 1 else ()
    return _Block(
        block.source + start * axis.source,
        block.target + start * axis.target,
        (*block.axes[:axis_index], *kept, *block.axes[axis_index + 1 :]),
    )


def _parts(shape: Shape, blocks: list[_Block]) -> list[ViewRegion]:
    """Turn blocks that have no carries into regions."""
    parts, pieces = list[ViewRegion](), 0
    while blocks:
        block = blocks.pop()
        by_dim = _axes_by_dim(shape, block)
        if isinstance(by_dim, int):
            steps = block.axes[by_dim].steps
            if len(parts) + len(blocks) + steps > MAX_BLOCKS:
                raise _TooScatteredError
            blocks += (_some(block, by_dim, step, step + 1) for step in range(steps))
            continue
        pieces += prod(axis.steps for axes in by_dim for axis in axes if axis.source > 1)
        if pieces > MAX_PIECES:
            raise _TooScatteredError
        region = tuple(map(_runs, _digits(block.source, shape), by_dim))
        strides = tuple(axes[0].target if axes else 1 for axes in by_dim)
        parts.append(ViewRegion(region, strides, block.target))
    return parts


def _axes_by_dim(shape: Shape, block: _Block) -> list[list[_Axis]] | int:
    """Return each stored dim's axes, innermost first, with source strides in that dim's indices.

    If the block is not a region, return the index of an axis whose steps must be read one by one.
    """
    by_dim: list[list[int]] = [[] for _ in shape]
    axes = list(block.axes)
    for index, axis in sorted(enumerate(axes), key=lambda pair: pair[1].source):
        moves = [(dim, move) for dim, move in enumerate(_digits(axis.source, shape)) if move]
        if len(moves) != 1:  # a broadcast, or a diagonal
            return index
        [(dim, move)] = moves
        axes[index] = axis._replace(source=move)
        if inner := [axes[other] for other in by_dim[dim]]:
            # A region's runs ascend, and lie end to end in its target.
            reach = sum((inner_axis.steps - 1) * inner_axis.source for inner_axis in inner)
            if move <= reach or axis.target != inner[-1].steps * inner[-1].target:
                return min([*by_dim[dim], index], key=lambda candidate: axes[candidate].steps)
        by_dim[dim].append(index)
    return [[axes[member] for member in indices] for indices in by_dim]


def _runs(first: int, axes: list[_Axis]) -> Runs:
    length = axes[0].steps if axes and axes[0].source == 1 else 1
    starts = [first]
    for axis in axes[1:] if length > 1 else axes:
        starts = [start + step * axis.source for step in range(axis.steps) for start in starts]
    return tuple(_joined((start, start + length) for start in starts))


def _joined(runs: Iterator[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    start, stop = next(runs)
    for following in runs:
        if following[0] != stop:
            yield start, stop
            start = following[0]
        stop = following[1]
    yield start, stop
