"""`plan`: the transfers of a resharding, with no store and no process group."""

from collections.abc import Sequence
from typing import cast

import torch
from torch.distributed.tensor import DTensor, Placement

from meshstore._tensors.dtensor.meshes import mesh_ranks
from meshstore._tensors.dtensor.tensors import dtensor_layout, read_placements
from meshstore_core.errors import InvalidTypeError, InvalidValueError
from meshstore_core.planner.notation import parse_layout
from meshstore_core.planner.placements import placed_layout
from meshstore_core.planner.reshard import Holding, Plan, check_tiling, holdings, plan_reshard
from meshstore_core.planner.slices import TensorSlice, checked_shape, slice_layout, slice_rank
from meshstore_core.regions import Layout, Shape

Sharding = (
    str
    | tuple[Sequence[int], Sequence[Placement]]
    | torch.Tensor
    | TensorSlice
    | Sequence[TensorSlice]
    | None
)


def plan(shape: Sequence[int], source: Sharding, target: Sharding) -> Plan:
    """Work out which rank would send what to which, to reshard a tensor. Nothing is moved.

    It needs no store and no process group, and is not a coroutine, so any process may call it. Use
    it to see what a change of sharding costs. `source` and `target` are each one of these:

    - Text such as `"8:S0"` or `"2x4:R,S1"`: the mesh's shape, then one placement for each mesh dim.
      `R` is `Replicate()`, `S1` is `Shard(1)`, `S0/2` is `_StridedShard(0, split_factor=2)`, and
      `P` or `P(max)` is a `Partial`.
    - A pair `(mesh_shape, placements)`, with torch's placements.
    - A DTensor or a plain tensor, which may be a meta or fake tensor.
    - A `TensorSlice` or a list of them. As a source they must cover the tensor.
    - None, for the whole tensor on rank 0.

    A DTensor's ranks are those of its mesh. Other meshes are numbered from 0 in row-major order,
    and a slice that names no mesh takes its index in the list as its rank. With a `Partial` source,
    a target receives each element once for every term of the reduction. The ranks of a `Partial`
    target that hold only the reduction's identity receive nothing.

    Args:
        shape: The tensor's global shape.
        source: How the tensor is sharded at first.
        target: How it is to be sharded.

    Returns:
        Every transfer, with totals. Print it for a table.

    Raises:
        InvalidValueError: A sharding is malformed or does not fit `shape`, or its mesh has more
            than 65,536 ranks.
        InvalidTypeError: A sharding is none of the forms above.

    Example:
        From rows to columns, on two ranks:

        >>> plan = ts.plan((4, 4), "2:S0", "2:S1")
        >>> print(plan)
        source  target  region      elements
        rank 0  rank 0  [0:2, 0:2]         4
        rank 1  rank 0  [2:4, 0:2]         4
        rank 0  rank 1  [0:2, 2:4]         4
        rank 1  rank 1  [2:4, 2:4]         4
        shape (4, 4): 16 elements in 4 transfers; 8 stay on their rank, 8 move
        >>> transfer = plan.transfers[1]
        >>> transfer.source_rank, transfer.target_rank, transfer.region
        (1, 0, (((2, 4),), ((0, 2),)))
    """
    shape = checked_shape(shape, "the shape")
    sources, targets = _side(shape, source, "source"), _side(shape, target, "target")
    return plan_reshard(shape, sources, targets)


def _side(shape: Shape, sharding: object, side: str) -> list[Holding]:
    """The region that each rank has or needs. An error says which of the two arguments is wrong."""
    try:
        return _holdings(shape, sharding, as_target=side == "target")
    except (InvalidTypeError, InvalidValueError) as error:
        raise type(error)(f"the {side}: {error}") from None


def _holdings(shape: Shape, sharding: object, *, as_target: bool) -> list[Holding]:
    match sharding:
        case None:
            return holdings(Layout(shape))
        case str():
            return holdings(parse_layout(shape, sharding), as_target=as_target)
        case torch.Tensor():
            layout = dtensor_layout(sharding)
            _check_shape(layout, shape)
            ranks = mesh_ranks(sharding.device_mesh) if isinstance(sharding, DTensor) else None
            return holdings(layout, ranks, as_target=as_target)
        case TensorSlice():
            return _holdings(shape, [sharding], as_target=as_target)
        case [TensorSlice(), *_] | []:
            specs = cast(Sequence[TensorSlice], sharding)
            boxes = [_slice_holding(shape, spec, rank) for rank, spec in enumerate(specs)]
            if not as_target:
                check_tiling(shape, boxes)
            return boxes
        case [mesh_shape, [*placements]]:
            mesh_shape = checked_shape(mesh_shape, "the mesh's shape", least=1)
            layout = placed_layout(shape, mesh_shape, read_placements(placements))
            return holdings(layout, as_target=as_target)
    raise InvalidTypeError(
        "expected text such as '2x4:R,S1', a pair (mesh_shape, [placements]), a tensor, a list of "
        f"TensorSlices or None, got {type(sharding).__name__}"
    )


def _slice_holding(shape: Shape, spec: TensorSlice, position: int) -> Holding:
    layout = slice_layout(spec, f"slice {position}")
    _check_shape(layout, shape)
    rank = slice_rank(spec)
    return Holding(position if rank is None else rank, spec.coordinates, layout.region(()))


def _check_shape(layout: Layout, shape: Shape) -> None:
    if layout.shape != shape:
        raise InvalidValueError(f"its global shape is {layout.shape}, but the plan's is {shape}")
