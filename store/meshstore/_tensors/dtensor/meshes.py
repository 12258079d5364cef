"""Which ranks a device mesh has, and where this rank lies in it. No collective is run."""

import re
from functools import lru_cache
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from meshstore_core.regions import Coordinate, Layout, Shape

from .modes import plain_torch

# Names of mesh dims along which ranks hold different entries, or may: "world" is not yet split up.
_STAGE_DIMS = re.compile(r"(?<![a-z])(pp|ep|pipe\w*|stages?|experts?|world)(?![a-z])", re.I)


def mesh_ranks(mesh: DeviceMesh, rank: int | None = None) -> list[int]:
    """Return a mesh's global ranks, in row-major order.

    Under `LocalTensorMode` one sliced mesh stands for all its siblings, and `rank` picks one.
    """
    try:
        siblings = _sibling_ranks(mesh._layout, mesh._flatten_rank_map)
        if rank is None:
            rank = mesh._rank
    except AttributeError:  # the public way is slower, and knows only this rank's own mesh
        with plain_torch():
            return mesh.mesh.flatten().tolist()
    return list(next((ranks for ranks in siblings if rank in ranks), siblings[0]))


@lru_cache(maxsize=256)
def _sibling_ranks(mesh_layout: Any, rank_map: tuple[int, ...]) -> list[list[int]]:
    with plain_torch():
        siblings: torch.Tensor = mesh_layout.remap_to_tensor(torch.tensor(rank_map))
        return siblings.reshape(len(siblings), -1).tolist()


def stages_mesh(mesh: DeviceMesh, rank: int | None = None) -> tuple[int, ...]:
    """Return the ranks of the mesh that this one was sliced from, if they may hold other entries.

    They may if the slice left out a dim of pipeline stages or experts, or only a part of some dim,
    whose name then says nothing. Along any other dim, such as "dp", the sibling meshes are replicas
    or do other work, and need not put. The result is then empty.
    """
    root = getattr(mesh, "_root_mesh", None)
    if root is None or root.size() == mesh.size():
        return ()
    names = root.mesh_dim_names or ("",) * root.ndim
    root_ranks = tuple(mesh_ranks(root, rank))
    has_stages = _leaves_out_stages(root_ranks, root.shape, names, tuple(mesh_ranks(mesh, rank)))
    return root_ranks if has_stages else ()


@lru_cache(maxsize=256)
def _leaves_out_stages(root: Shape, shape: Shape, names: tuple[str, ...], ranks: Shape) -> bool:
    coordinates = dict(zip(root, Layout((), shape).coordinates(), strict=True))
    for dim, (name, size) in enumerate(zip(names, shape, strict=True)):
        spanned = len({coordinates[rank][dim] for rank in ranks})
        if spanned < size and (spanned > 1 or _STAGE_DIMS.search(name)):
            return True
    return False


def own_coordinate(mesh: DeviceMesh) -> Coordinate | None:
    try:
        coordinate = mesh._coordinate_on_dim  # LocalTensorMode patches the public method
    except AttributeError:
        coordinate = mesh.get_coordinate()
    return None if coordinate is None else tuple(coordinate)


def sender_rank(tensor: torch.Tensor) -> int | None:
    """Return the global rank of the process that made a DTensor, or None for other tensors.

    This identifies a DTensor that was pickled and sent here from another process.
    """
    return tensor._spec.mesh._rank if isinstance(tensor, DTensor) else None
