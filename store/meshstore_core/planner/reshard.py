"""The `Plan` that `ts.plan` returns: every rank's transfers in a resharding.

This is only for inspection. A real get plans just its own rank's reads.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from math import prod
from typing import NamedTuple

from ..errors import InvalidValueError
from ..regions import (
    Coordinate,
    Layout,
    Region,
    Shape,
    intersects,
    numel,
    shared_runs,
)
from .placements import destination_fill

MAX_PLAN_RANKS = 65_536
_ROWS_SHOWN = 64
_RUNS_SHOWN = 3


class Holding(NamedTuple):
    """The region that one rank has of a source, or needs of a target."""

    rank: int
    coordinate: Coordinate
    region: Region
    term: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Transfer:
    """The elements that one source rank gives one target rank, as listed in `Plan.transfers`.

    Attributes:
        source_rank: The rank that has the elements.
        source_coordinate: Its coordinate on the source's mesh.
        target_rank: The rank that needs them.
        target_coordinate: Its coordinate on the target's mesh.
        region: Which elements they are: for each dim, `(start, stop)` runs of global indices. A
            strided shard has several runs in one dim.
        numel: How many elements they are.
        term: Which term of a `Partial` source they belong to; otherwise 0.
    """

    source_rank: int
    source_coordinate: Coordinate
    target_rank: int
    target_coordinate: Coordinate
    region: Region
    numel: int
    term: int


@dataclass(frozen=True, kw_only=True, repr=False)
class Plan:
    """Every transfer of a resharding, as `plan` returns it. Print it for a table.

    Attributes:
        shape: The tensor's global shape.
        transfers: The transfers, grouped by target rank.
    """

    shape: Shape
    transfers: tuple[Transfer, ...]

    @property
    def numel(self) -> int:
        """The number of elements that are copied in all."""
        return sum(transfer.numel for transfer in self.transfers)

    @property
    def local_numel(self) -> int:
        """The number of elements whose source and target have the same rank."""
        return sum(
            transfer.numel
            for transfer in self.transfers
            if transfer.source_rank == transfer.target_rank
        )

    @property
    def remote_numel(self) -> int:
        """The number of elements that go from one rank to another."""
        return self.numel - self.local_numel

    def __repr__(self) -> str:
        return f"<Plan for shape {self.shape}: {len(self.transfers)} transfers>"

    def __str__(self) -> str:
        columns = 5 if any(transfer.term for transfer in self.transfers) else 4
        rows = [("source", "target", "region", "elements", "term")]
        rows += map(_row, self.transfers[:_ROWS_SHOWN])
        widths = [max(len(row[column]) for row in rows) for column in range(columns)]
        lines = ["  ".join(map("{:{}{}}".format, row, "<<<>>", widths)) for row in rows]
        if len(self.transfers) > _ROWS_SHOWN:
            lines.append(f"... and {len(self.transfers) - _ROWS_SHOWN:,} more in .transfers")
        lines.append(
            f"shape {self.shape}: {self.numel:,} elements in {len(self.transfers):,} "
            f"transfer{'' if len(self.transfers) == 1 else 's'}; "
            f"{self.local_numel:,} stay on their rank, {self.remote_numel:,} move"
        )
        return "\n".join(lines)


def holdings(
    layout: Layout, ranks: Sequence[int] | None = None, *, as_target: bool = False
) -> list[Holding]:
    """The region of each mesh coordinate. `ranks` are row-major, and count from 0 by default.

    With `as_target`, the ranks of a `Partial` layout that only hold a constant are left out.
    """
    size = prod(layout.mesh_shape)
    if size > MAX_PLAN_RANKS:
        raise InvalidValueError(f"the mesh has {size:,} ranks; the limit is {MAX_PLAN_RANKS:,}")
    return [
        Holding(rank, coordinate, layout.region(coordinate), layout.term(coordinate))
        for rank, coordinate in zip(ranks or range(size), layout.coordinates(), strict=True)
        if not as_target or destination_fill(layout, coordinate) is None
    ]


def check_tiling(shape: Shape, boxes: Sequence[Holding]) -> None:
    """Check that blocks can be a source: any two are equal or disjoint, and they cover `shape`."""
    regions = list(dict.fromkeys(box.region for box in boxes))
    for first, second in combinations(regions, 2):
        if intersects(first, second):
            raise InvalidValueError(
                f"the slices {_region_text(first)} and {_region_text(second)} overlap in part; "
                "make them equal or disjoint"
            )
    if (covered := sum(map(numel, regions))) != prod(shape):
        raise InvalidValueError(
            f"the slices cover {covered:,} of the {prod(shape):,} elements of shape {shape}; "
            "list every rank's slice"
        )


def plan_reshard(shape: Shape, sources: Sequence[Holding], targets: Sequence[Holding]) -> Plan:
    """Fill each target from its own rank where it can, else from the least busy replica."""
    from .pieces import overlapping  # imports NumPy, which would slow every command's start

    replicas: dict[tuple[Region, int], list[Holding]] = {}
    for source in sources:
        replicas.setdefault((source.region, source.term), []).append(source)
    regions, holders = [region for region, _ in replicas], list(replicas.values())
    shares: dict[Region, list[tuple[list[Holding], Region]]] = {}
    sent: Counter[int] = Counter()
    transfers = []
    for target in targets:
        if target.region not in shares:
            shares[target.region] = [
                (holders[index], tuple(map(tuple, map(shared_runs, regions[index], target.region))))
                for index in overlapping(regions, target.region)
            ]
        for candidates, region in shares[target.region]:
            source = _nearest(candidates, target.rank, sent)
            if source.rank != target.rank:
                sent[source.rank] += numel(region)
            transfers.append(
                Transfer(
                    source_rank=source.rank,
                    source_coordinate=source.coordinate,
                    target_rank=target.rank,
                    target_coordinate=target.coordinate,
                    region=region,
                    numel=numel(region),
                    term=source.term,
                )
            )
    return Plan(shape=shape, transfers=tuple(transfers))


def _nearest(holders: Sequence[Holding], rank: int, sent: Counter[int]) -> Holding:
    return min(holders, key=lambda holder: (holder.rank != rank, sent[holder.rank]))


def _row(transfer: Transfer) -> tuple[str, str, str, str, str]:
    return (
        _rank_text(transfer.source_rank, transfer.source_coordinate),
        _rank_text(transfer.target_rank, transfer.target_coordinate),
        _region_text(transfer.region),
        f"{transfer.numel:,}",
        str(transfer.term),
    )


def _rank_text(rank: int, coordinate: Coordinate) -> str:
    return f"rank {rank} {coordinate}" if len(coordinate) > 1 else f"rank {rank}"


def _region_text(region: Region) -> str:
    dims = (
        "+".join(f"{start}:{stop}" for start, stop in runs[:_RUNS_SHOWN])
        + ("+..." if len(runs) > _RUNS_SHOWN else "")
        for runs in region
    )
    return f"[{', '.join(dims)}]"
