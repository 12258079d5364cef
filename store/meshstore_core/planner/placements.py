"""Turns DTensor placements into a layout, and says what Partial means for a get."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from ..errors import InvalidValueError
from ..regions import Coordinate, Layout, Shape, Step


class Split(NamedTuple):
    """A Shard or, with a factor above 1, a _StridedShard."""

    dim: int
    factor: int = 1


Placement = Split | str | None  # a str is a Partial's op; None is Replicate

REDUCE_OPS = frozenset({"sum", "avg", "min", "max", "product", "band", "bor", "bxor"})

# The other ops need no identity, as they return x when every term is x.
_IDENTITIES = {"sum": 0, "bxor": 0, "product": 1}


def placed_layout(
    shape: Shape,
    mesh_shape: Shape,
    placements: Sequence[Placement],
    order: Sequence[int] | None = None,
) -> Layout:
    """Return the layout that DTensor placements describe.

    `order` lists the mesh dims that shard, in the order in which they cut. Without it, split
    factors are ambiguous. FSDP2 over tensor parallel uses them to say that a later mesh dim cuts
    first, and factors that fit such an order are read that way. Any others mean real interleaving.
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
        position = {mesh_dim: index for index, mesh_dim in enumerate(order)}
        steps.sort(key=lambda step: position.get(step.mesh_dim, len(position)))
    elif (ordered := _spelled_order(steps, mesh_shape)) is not None:
        steps = ordered
    else:
        _refuse_fsdp_over_interleave(steps, mesh_shape)
    # Normalize, so that equal shardings have equal layouts. Cuts of different tensor dims commute,
    # and a split factor means nothing on a mesh dim of size 1.
    steps.sort(key=lambda step: step.tensor_dim)
    steps = [s._replace(split_factor=1) if mesh_shape[s.mesh_dim] == 1 else s for s in steps]
    return Layout(shape, mesh_shape, tuple(steps), _partial_dims(placements))


def _step(mesh_dim: int, split: Split, shape: Shape) -> Step:
    if not -len(shape) <= split.dim < len(shape):
        raise InvalidValueError(f"a tensor of shape {shape} has no dim {split.dim} to shard")
    if split.factor < 1:
        raise InvalidValueError(f"a split factor must be at least 1, got {split.factor}")
    return Step(mesh_dim, split.dim % len(shape), split.factor)


def _spelled_order(steps: list[Step], mesh_shape: Shape) -> list[Step] | None:
    """Read split factors as an order of plain cuts, or return None if they do not fit one.

    They fit if each factor is the number of pieces that later mesh dims have made before its cut.
    """
    cuts: dict[int, list[Step]] = {}
    for mesh_dim, tensor_dim, factor in reversed(steps):
        later = cuts.setdefault(tensor_dim, [])
        pieces = [_pieces(later[:count], mesh_shape) for count in range(len(later) + 1)]
        if factor not in pieces:
            return None
        later.insert(pieces.index(factor), Step(mesh_dim, tensor_dim))
    return [step for dim_cuts in cuts.values() for step in dim_cuts]


def _refuse_fsdp_over_interleave(steps: list[Step], mesh_shape: Shape) -> None:
    for index, step in enumerate(steps):
        later = [other for other in steps[index + 1 :] if other.tensor_dim == step.tensor_dim]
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
            f"Partial({min(unknown)!r}) is not a known reduction; "
            f"use one of {', '.join(sorted(REDUCE_OPS))}"
        )
    if len(ops) > 1 and ops != {"sum", "avg"}:
        raise InvalidValueError(
            f"Partial ops {' and '.join(sorted(ops))} do not mix, as their order would matter; "
            "redistribute one of them to Replicate() first"
        )
    return partial


def source_reduction(layout: Layout) -> tuple[str, int]:
    """Return the op that reduces a stored tensor's terms, and what to divide the result by."""
    op = layout.partial[0][1]
    divisor = prod(size for size, dim_op in layout.reduction if dim_op == "avg")
    return "sum" if op == "avg" else op, divisor


def destination_fill(layout: Layout, coordinate: Coordinate) -> int | None:
    """Return the constant to fill a Partial destination with, or None if it gets the value.

    For a sum, say, the first rank gets the value and the others get 0, so that they add up to it.
    """
    for dim, op in layout.partial:
        if coordinate[dim] and op in _IDENTITIES:
            return _IDENTITIES[op]
    return None
