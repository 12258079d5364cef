"""Source regions and a target region in, copies out."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import product
from math import prod
from typing import Generic, NamedTuple, TypeVar

from ..regions import Region, Segment, Shape, intersect_runs

Holder = TypeVar("Holder")

_intersect_runs = lru_cache(maxsize=65_536)(intersect_runs)


class Box(NamedTuple):
    """A block of elements, and where it starts in the source's and the target's local tensor."""

    source: Shape
    target: Shape
    shape: Shape


class Copy(NamedTuple, Generic[Holder]):
    """What one source region gives the target. Any one of `holders` will do."""

    holders: tuple[Holder, ...]
    region: Region
    term: int
    segments: tuple[tuple[Segment, ...], ...]  # per dim; kept factored, as their product is large

    @property
    def numel(self) -> int:
        return prod(sum(segment.length for segment in dim) for dim in self.segments)

    def boxes(self) -> Iterator[Box]:
        for corner in product(*self.segments):
            yield Box(*zip(*corner, strict=True)) if corner else Box((), (), ())


def plan_copies(
    sources: Iterable[tuple[Holder, Region, int]], target: Region
) -> list[Copy[Holder]]:
    """Fill `target` from `(holder, region, Partial term)` sources.

    Regions of one term are equal or disjoint, so each element is written once per term.
    """
    replicas: dict[tuple[Region, int], list[Holder]] = {}
    for holder, region, term in sources:
        replicas.setdefault((region, term), []).append(holder)
    copies = []
    for (region, term), holders in replicas.items():
        segments = tuple(map(_intersect_runs, region, target))
        if all(segments):
            copies.append(Copy(tuple(holders), region, term, segments))
    return copies
