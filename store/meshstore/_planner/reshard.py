"""A whole resharding on paper: placements to layouts, and two layouts to a `Plan`. No torch."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from math import prod
from typing import NamedTuple

from meshstore_actors.protocol.errors import InvalidValueError
from meshstore_actors.protocol.regions import (
    Coordinate,
    Layout,
    Region,
    Runs,
    Shape,
    Step,
    intersects,
    numel,
)

from .copies import Copy, plan_copies
from .partial import REDUCE_OPS, destination_fill
from .slices import checked_shape

MAX_PLAN_RANKS = 65_536
_ROWS_SHOWN = 64
_RUNS_SHOWN = 3

_MESH_TEXT = re.compile(r"\d{1,18}(x\d{1,18})*")
_SHARD_TEXT = re.compile(r"s(-?\d{1,18})(?:/(\d{1,18}))?")
_PARTIAL_TEXT = re.compile(r"p(?:\((\w+)\))?")


class Split(NamedTuple):
    """A Shard or, with a factor above 1, a _StridedShard."""

    dim: int
    factor: int = 1


Placement = Split | str | None  # a str is a Partial's op; None is Replicate


class Holding(NamedTuple):
    """What one rank has of a source, or needs of a target."""

    rank: int
    coordinate: Coordinate
    region: Region
    term: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Transfer:
    """The elements that one source rank gives one target rank."""

    source_rank: int
    source_coordinate: Coordinate
    target_rank: int
    target_coordinate: Coordinate
    region: Region  # for each dim, `(start, stop)` runs of global indices
    numel: int
    term: int  # which term of a Partial source; otherwise 0


@dataclass(frozen=True, kw_only=True, repr=False)
class Plan:
    """Every transfer of a resharding, target by target. Print it for a table."""

    shape: Shape
    transfers: tuple[Transfer, ...]

    @property
    def numel(self) -> int:
        """The elements copied in all."""
        return sum(transfer.numel for transfer in self.transfers)

    @property
    def local_numel(self) -> int:
        """The elements whose source and target have the same rank."""
        return sum(each.numel for each in self.transfers if each.source_rank == each.target_rank)

    @property
    def remote_numel(self) -> int:
        """The elements that go from one rank to another."""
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


def placed_layout(
    shape: Shape,
    mesh_shape: Shape,
    placements: Sequence[Placement],
    order: Sequence[int] | None = None,
) -> Layout:
    """The layout of DTensor placements.

    `order` lists the mesh dims that shard, first cut first. Without it, split factors that spell
    an order (as FSDP2's do over tensor parallel) are read as one, and any others interleave.
    """
    if len(placements) != len(mesh_shape):
        raise InvalidValueError(
            f"a mesh of shape {mesh_shape} needs one placement for each of its dims, "
            f"got {len(placements)}"
        )
    steps = [
        _step(mesh_dim, placement, shape)
        for mesh_dim, placement in enumerate(placements)
        if isinstance(placement, Split)
    ]
    if order is not None:
        position = {mesh_dim: at for at, mesh_dim in enumerate(order)}
        steps.sort(key=lambda step: position.get(step.mesh_dim, len(position)))
    elif (ordered := _spelled_order(steps, mesh_shape)) is not None:
        steps = ordered
    else:
        _refuse_fsdp_over_interleave(steps, mesh_shape)
    # Cuts of different tensor dims commute, and a single rank has nobody to interleave with.
    steps.sort(key=lambda step: step.tensor_dim)
    steps = [s._replace(split_factor=1) if mesh_shape[s.mesh_dim] == 1 else s for s in steps]
    return Layout(shape, mesh_shape, tuple(steps), _partial_dims(placements))


def parse_layout(shape: Shape, text: str) -> Layout:
    """Read "MESH:PLACEMENTS", such as "8:S0" or "2x4:R,S1". Case and spaces do not matter.

    A placement is R (Replicate), S1 (Shard(1)), S0/2 (_StridedShard(0, split_factor=2)),
    P (Partial sum) or P(max).
    """
    mesh, colon, placements = "".join(text.lower().split()).partition(":")
    if not (colon and _MESH_TEXT.fullmatch(mesh)):
        raise InvalidValueError(
            f"cannot read {text!r}; write the mesh's shape, a colon and a placement for each "
            "of its dims, as in '8:S0' or '2x4:R,S1'"
        )
    mesh_shape = checked_shape([int(size) for size in mesh.split("x")], "the mesh's shape", least=1)
    return placed_layout(shape, mesh_shape, [_parse(word) for word in placements.split(",")])


def holdings(
    layout: Layout, ranks: Sequence[int] | None = None, *, as_target: bool = False
) -> list[Holding]:
    """Each mesh coordinate's share. `ranks` are row-major, and count from 0 by default."""
    size = prod(layout.mesh_shape)
    if size > MAX_PLAN_RANKS:
        raise InvalidValueError(f"the mesh has {size:,} ranks; the limit is {MAX_PLAN_RANKS:,}")
    return [
        Holding(rank, coordinate, layout.region(coordinate), layout.term(coordinate))
        for rank, coordinate in zip(ranks or range(size), layout.coordinates(), strict=True)
        if not as_target or destination_fill(layout, coordinate) is None
    ]


def check_tiling(shape: Shape, boxes: Sequence[Holding]) -> None:
    """Boxes can be a source if they are equal or disjoint, and leave no element out."""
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
    offered = [(source, source.region, source.term) for source in sources]
    copies: dict[Region, list[Copy[Holding]]] = {}
    sent: Counter[int] = Counter()
    transfers = []
    for target in targets:
        if target.region not in copies:
            copies[target.region] = plan_copies(offered, target.region)
        for copy in copies[target.region]:
            source = _nearest(copy.holders, target.rank, sent)
            if source.rank != target.rank:
                sent[source.rank] += copy.numel
            transfers.append(
                Transfer(
                    source_rank=source.rank,
                    source_coordinate=source.coordinate,
                    target_rank=target.rank,
                    target_coordinate=target.coordinate,
                    region=tuple(map(tuple, map(_shared_runs, copy.region, target.region))),
                    numel=copy.numel,
                    term=copy.term,
                )
            )
    return Plan(shape=shape, transfers=tuple(transfers))


def _step(mesh_dim: int, split: Split, shape: Shape) -> Step:
    if not -len(shape) <= split.dim < len(shape):
        raise InvalidValueError(f"a tensor of shape {shape} has no dim {split.dim} to shard")
    if split.factor < 1:
        raise InvalidValueError(f"a split factor must be at least 1, got {split.factor}")
    return Step(mesh_dim, split.dim % len(shape), split.factor)


def _spelled_order(steps: list[Step], mesh_shape: Shape) -> list[Step] | None:
    """Plain cuts, ordered so that each factor counts the pieces that later mesh dims made first."""
    cuts: dict[int, list[Step]] = {}
    for mesh_dim, tensor_dim, factor in reversed(steps):
        later = cuts.setdefault(tensor_dim, [])
        pieces = [_pieces(later[:count], mesh_shape) for count in range(len(later) + 1)]
        if factor not in pieces:
            return None
        later.insert(pieces.index(factor), Step(mesh_dim, tensor_dim))
    return [step for dim_cuts in cuts.values() for step in dim_cuts]


def _refuse_fsdp_over_interleave(steps: list[Step], mesh_shape: Shape) -> None:
    for at, step in enumerate(steps):
        later = [other for other in steps[at + 1 :] if other.tensor_dim == step.tensor_dim]
        if (
            mesh_shape[step.mesh_dim] > 1
            and step.split_factor == _pieces(later, mesh_shape) > 1
            and _spelled_order(later, mesh_shape) is None
        ):
            raise InvalidValueError(
                f"two _StridedShards of dim {step.tensor_dim}, as from FSDP2 over a fused "
                "tensor-parallel weight, do not say which rows a rank holds; have FSDP2 shard "
                "another dim (shard_placement_fn), or split the fused weight"
            )


def _pieces(steps: list[Step], mesh_shape: Shape) -> int:
    return prod(mesh_shape[step.mesh_dim] for step in steps)


def _partial_dims(placements: Sequence[Placement]) -> tuple[tuple[int, str], ...]:
    partial = tuple((dim, op) for dim, op in enumerate(placements) if isinstance(op, str))
    ops = {op for _, op in partial}
    if unknown := ops - REDUCE_OPS:
        raise InvalidValueError(
            f"Partial({min(unknown)!r}) is no known reduction; "
            f"use one of {', '.join(sorted(REDUCE_OPS))}"
        )
    if len(ops) > 1 and ops != {"sum", "avg"}:
        raise InvalidValueError(
            f"Partial ops {' and '.join(sorted(ops))} do not mix, as their order would matter; "
            "redistribute one of them to Replicate() first"
        )
    return partial


def _parse(word: str) -> Placement:
    if word == "r":
        return None
    if shard := _SHARD_TEXT.fullmatch(word):
        return Split(int(shard[1]), int(shard[2] or 1))
    if partial := _PARTIAL_TEXT.fullmatch(word):
        return partial[1] or "sum"
    raise InvalidValueError(
        f"cannot read the placement {word!r}; write R, S0 (shard dim 0), S0/2 (strided, with "
        "split factor 2), P or P(max)"
    )


def _nearest(holders: Sequence[Holding], rank: int, sent: Counter[int]) -> Holding:
    return min(holders, key=lambda holder: (holder.rank != rank, sent[holder.rank]))


def _shared_runs(first: Runs, second: Runs) -> Iterator[tuple[int, int]]:
    i = j = 0
    while i < len(first) and j < len(second):
        start, stop = max(first[i][0], second[j][0]), min(first[i][1], second[j][1])
        if start < stop:
            yield start, stop
        i, j = (i + 1, j) if first[i][1] == stop else (i, j + 1)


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
