"""One normal form for every way to shard a tensor.

A *region* is the part of a tensor that one rank holds. For each dim it lists ascending
`[start, stop)` runs of indices. The rank holds every combination of them, and its local tensor is
those runs laid end to end. A *layout* gives each coordinate of a mesh its region.

For a tensor of shape (8, 4) on two ranks, rank 1 holds:

    Shard(0)                           (((4, 8),), ((0, 4),))
    Shard(1)                           (((0, 8),), ((2, 4),))
    _StridedShard(0, split_factor=2)   (((2, 4), (6, 8)), ((0, 4),))

A Partial tensor is the reduction of several *terms*, each of which covers the whole shape.
"""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import product
from math import prod
from operator import mul
from typing import NamedTuple

from msgspec import Struct

from .errors import InvalidValueError
from .limits import MAX_RUNS

Shape = tuple[int, ...]
Coordinate = tuple[int, ...]
Runs = tuple[tuple[int, int], ...]
Region = tuple[Runs, ...]


class Step(NamedTuple):
    """One mesh dim's sharding of one tensor dim.

    What earlier steps left of `tensor_dim` is cut into `split_factor` chunks, and each rank along
    `mesh_dim` keeps its share of every chunk.
    """

    mesh_dim: int
    tensor_dim: int
    split_factor: int = 1


class Layout(Struct, frozen=True, array_like=True, cache_hash=True):
    """How a tensor is spread over a mesh.

    A `TensorSlice` has no placements, so its layout has the writer's own region in `box` instead.
    """

    shape: Shape
    mesh_shape: Shape = ()
    steps: tuple[Step, ...] = ()
    partial: tuple[tuple[int, str], ...] = ()  # (mesh dim, reduce op), by mesh dim
    box: Region | None = None

    @property
    def is_sharded(self) -> bool:
        return bool(self.steps or self.partial or self.box is not None)

    @property
    def reduction(self) -> tuple[tuple[int, str], ...]:
        """The number of terms and the op of each Partial dim."""
        return tuple((self.mesh_shape[dim], op) for dim, op in self.partial)

    @property
    def terms(self) -> int:
        return prod(size for size, _ in self.reduction)

    def region(self, coordinate: Coordinate) -> Region:
        return _region(self, coordinate) if self.box is None else self.box

    def term(self, coordinate: Coordinate) -> int:
        """Which term of the reduction a coordinate holds; 0 where nothing is Partial."""
        term = 0
        for dim, _ in self.partial:
            term = term * self.mesh_shape[dim] + coordinate[dim]
        return term

    def coordinates(self) -> Iterator[Coordinate]:
        return product(*map(range, self.mesh_shape))


def box_region(offsets: Iterable[int], shape: Iterable[int]) -> Region:
    return tuple(
        ((start, start + size),) if size else () for start, size in zip(offsets, shape, strict=True)
    )


@lru_cache(maxsize=4096)
def whole_region(shape: Shape) -> Region:
    return box_region([0] * len(shape), shape)


def run_length(runs: Runs) -> int:
    if len(runs) == 1:
        return runs[0][1] - runs[0][0]
    return sum(stop - start for start, stop in runs)


@lru_cache(maxsize=4096)
def local_shape(region: Region) -> Shape:
    return tuple(map(run_length, region))


def numel(region: Region) -> int:
    return prod(map(run_length, region))


def shared_runs(first: Runs, second: Runs) -> Iterator[tuple[int, int]]:
    """Yield the intersection of two lists of runs."""
    i = j = 0
    while i < len(first) and j < len(second):
        start, stop = max(first[i][0], second[j][0]), min(first[i][1], second[j][1])
        if start < stop:
            yield start, stop
        i, j = (i + 1, j) if first[i][1] <= second[j][1] else (i, j + 1)


def intersects(first: Region, second: Region) -> bool:
    return all(map(any, map(shared_runs, first, second)))


def subregion(region: Region, corner: Shape, shape: Shape) -> Region:
    """Return the region of the whole tensor that a box of the local tensor stands for."""
    dims = zip(region, corner, shape, strict=True)
    return tuple(_select(runs, [(start, start + size)]) for runs, start, size in dims)


@lru_cache(maxsize=16_384)
def packed_strides(shape: Shape, itemsize: int = 1) -> Shape:
    return tuple(prod(shape[dim + 1 :]) * itemsize for dim in range(len(shape)))


def distance(index: Iterable[int], strides: Shape) -> int:
    """Return the offset of the element at `index`, given the strides."""
    return sum(map(mul, index, strides))


@lru_cache(maxsize=65_536)
def _region(layout: Layout, coordinate: Coordinate) -> Region:
    dims = list(whole_region(layout.shape))
    for mesh_dim, tensor_dim, split_factor in layout.steps:
        dims[tensor_dim] = _cut(
            dims[tensor_dim], split_factor, layout.mesh_shape[mesh_dim], coordinate[mesh_dim]
        )
    return tuple(dims)


@lru_cache(maxsize=65_536)
def _cut(runs: Runs, split_factor: int, ranks: int, rank: int) -> Runs:
    """Return one rank's share of some runs, for one `Step`."""
    length = run_length(runs)
    if split_factor == len(runs) == 1:  # a plain Shard, which is nearly every cut
        start, stop = _chunk(length, ranks, rank)
        return ((runs[0][0] + start, runs[0][0] + stop),) if start < stop else ()
    if min(split_factor, length) > MAX_RUNS:
        raise InvalidValueError(
            f"a split factor of {split_factor} makes more than {MAX_RUNS} runs in one dim; "
            "redistribute the tensor to a plain Shard first"
        )
    kept = []
    for piece in range(min(split_factor, length)):
        piece_start, piece_stop = _chunk(length, split_factor, piece)
        start, stop = _chunk(piece_stop - piece_start, ranks, rank)
        if start < stop:
            kept.append((piece_start + start, piece_start + stop))
    return _select(runs, kept)


def _chunk(length: int, chunks: int, index: int) -> tuple[int, int]:
    """As `torch.chunk`: full chunks first, then the remainder, then empty ones."""
    size = -(-length // chunks)
    return min(index * size, length), min((index + 1) * size, length)


def _select(runs: Runs, local: list[tuple[int, int]]) -> Runs:
    """Map ascending intervals of the local tensor's index to runs of the whole tensor's."""
    selected: list[tuple[int, int]] = []
    i = passed = 0
    for start, stop in local:
        while start < stop:
            run_start, run_stop = runs[i]
            run_end = passed + run_stop - run_start
            if start >= run_end:
                i, passed = i + 1, run_end
                continue
            end = min(stop, run_end)
            first, last = run_start + start - passed, run_start + end - passed
            if selected and selected[-1][1] == first:
                first = selected.pop()[0]
            selected.append((first, last))
            start = end
    return tuple(selected)
