"""`plan`: the transfers of a resharding, with no store and no process group."""

from collections.abc import Sequence
from typing import cast

import torch
from torch.distributed.tensor import DTensor, Placement

from meshstore_core.errors import InvalidTypeError, InvalidValueError
from meshstore_core.planner.notation import parse_layout
from meshstore_core.planner.placements import placed_layout
from meshstore_core.planner.reshard import Holding, Plan, check_tiling, holdings, plan_reshard
from meshstore_core.planner.slices import TensorSlice, checked_shape, slice_layout, slice_rank
from meshstore_core.regions import Layout, Shape

from ._dtensor.tensors import dtensor_layout, mesh_ranks, read_placements

Sharding = (
    str
    | tuple[Sequence[int], Sequence[Placement]]
    | torch.Tensor
    | TensorSlice
    | Sequence[TensorSlice]
    | None
)


def plan(shape: Sequence[int], source: Sharding, target: Sharding) -> Plan:
    """List who would send what to whom to turn `source` into `target`. Nothing is moved.

    Each of the two is one of:

    - text, as in "8:S0" or "2x4:R,S1": the mesh's shape, then for each of its dims R, S<dim>,
      S<dim>/<split factor> for a strided shard, P or P(<op>);
    - `(mesh_shape, placements)`, with torch's placements;
    - a DTensor or a plain tensor, which may be meta or fake;
    - a `TensorSlice` or a list of them, which as a source must cover the tensor;
    - None, for the whole tensor on rank 0.

    A DTensor brings its mesh's ranks. Other meshes count from 0, row-major, and a slice that is
    on no mesh has its place in the list for a rank. Each element of a target comes once for each
    term of a Partial source. The ranks of a Partial target that hold a constant receive nothing.
    """
    shape = checked_shape(shape, "the shape")
    sources, targets = _side(shape, source, "source"), _side(shape, target, "target")
    return plan_reshard(shape, sources, targets)


def _side(shape: Shape, sharding: object, side: str) -> list[Holding]:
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
            boxes = [_slice_holding(shape, spec, at) for at, spec in enumerate(specs)]
            if not as_target:
                check_tiling(shape, boxes)
            return boxes
        case [mesh_shape, [*placements]]:
            mesh_shape = checked_shape(mesh_shape, "the mesh's shape", least=1)
            layout = placed_layout(shape, mesh_shape, read_placements(placements))
            return holdings(layout, as_target=as_target)
    raise InvalidTypeError(
        "expected text such as '2x4:R,S1', (mesh_shape, [placements]), a tensor, TensorSlices or "
        f"None, got {type(sharding).__name__}"
    )


def _slice_holding(shape: Shape, spec: TensorSlice, position: int) -> Holding:
    layout = slice_layout(spec, f"slice {position}")
    _check_shape(layout, shape)
    rank = slice_rank(spec)
    return Holding(position if rank is None else rank, spec.coordinates, layout.region(()))


def _check_shape(layout: Layout, shape: Shape) -> None:
    if layout.shape != shape:
        raise InvalidValueError(f"its global shape is {layout.shape}, but the plan's is {shape}")
