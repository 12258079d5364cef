"""One normal form for every way to shard a tensor.

A region is, for each tensor dim, ascending `[start, stop)` runs. A rank holds their product, and
its local tensor is the runs laid end to end. A layout gives each mesh coordinate its region.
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
    """Cut what is left of `tensor_dim` in `split_factor` chunks; keep this rank's share of each."""

    mesh_dim: int
    tensor_dim: int
    split_factor: int = 1


class Layout(Struct, frozen=True, array_like=True, cache_hash=True):
    """How a tensor lies on a mesh. With `box`, the one region that its writer named itself."""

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
    i = j = 0
    while i < len(first) and j < len(second):
        start, stop = max(first[i][0], second[j][0]), min(first[i][1], second[j][1])
        if start < stop:
            yield start, stop
        i, j = (i + 1, j) if first[i][1] <= second[j][1] else (i, j + 1)


def intersects(first: Region, second: Region) -> bool:
    return all(map(any, map(shared_runs, first, second)))


def subregion(region: Region, corner: Shape, shape: Shape) -> Region:
    """The region behind a box of a local tensor."""
    dims = zip(region, corner, shape, strict=True)
    return tuple(_select(runs, [(start, start + size)]) for runs, start, size in dims)


@lru_cache(maxsize=16_384)
def packed_strides(shape: Shape, itemsize: int = 1) -> Shape:
    return tuple(prod(shape[dim + 1 :]) * itemsize for dim in range(len(shape)))


def distance(index: Iterable[int], strides: Shape) -> int:
    """From a block's first element to the one at `index`."""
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
    """The global runs behind ascending intervals of the local index."""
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
