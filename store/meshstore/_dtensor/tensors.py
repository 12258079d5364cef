"""A rank's share of any tensor: its plain data, and its layout."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed._local_tensor import LocalTensor, enabled_local_tensor_mode
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from meshstore_core.errors import InvalidTypeError, InvalidValueError
from meshstore_core.limits import MAX_TENSOR_DIMS
from meshstore_core.planner.placements import Placement, Split, placed_layout
from meshstore_core.regions import Coordinate, Layout, Shape, local_shape

from .modes import plain_torch

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


class Local(NamedTuple):
    """One rank's data, in the caller's memory, and where it lies in the whole tensor."""

    tensor: torch.Tensor  # strided; may require grad, or be a conj or neg view
    layout: Layout
    coordinate: Coordinate | None  # () for a plain tensor; None outside the mesh
    mesh: DeviceMesh | None


class _Share(NamedTuple):
    layout: Layout
    coordinate: Coordinate | None
    mesh: DeviceMesh
    shape: Shape | None


class Unwrapper:
    """One for each call and rank: equal meshes give other coordinates when the rank changes."""

    def __init__(self, rank: int | None = None) -> None:
        self._rank = rank  # the simulated rank under LocalTensorMode
        self._shares: dict[object, _Share] = {}

    def local(self, tensor: torch.Tensor) -> Local:
        if type(tensor) in _PLAIN_TYPES or not isinstance(tensor, DTensor):
            data = self._data(tensor)
            return Local(data, _whole_layout(data.shape), (), None)
        layout, coordinate, mesh, shape = self._share(tensor)
        data = tensor._local_tensor
        if shape is None and isinstance(data, LocalTensor):
            with plain_torch():
                return Local(torch.empty(0, dtype=tensor.dtype), layout, None, mesh)
        data = self._data(data)
        if shape is not None:
            # torch gives an empty shard one of several empty shapes.
            if data.shape != shape and (data.numel() or 0 not in shape):
                raise _wrong_local_shape(tensor, data, shape)
            if data.dtype is not tensor.dtype:
                raise InvalidValueError(
                    f"the DTensor is {tensor.dtype} but its local tensor is {data.dtype}; "
                    "rebuild it with DTensor.from_local"
                )
        return Local(data, layout, coordinate, mesh)

    def _share(self, tensor: DTensor) -> _Share:
        spec = tensor._spec
        placements = spec.placements
        key = (
            id(spec.mesh),  # the cached share keeps the mesh alive
            tensor.shape,
            placements,
            spec.shard_order,
            *map(type, placements),  # a placement may equal one of another meaning
        )
        try:
            return self._shares[key]
        except (KeyError, TypeError):  # whatever has no hash is refused on the next line
            layout = dtensor_layout(tensor)
        if self._rank is None:
            coordinate = spec.mesh._coordinate_on_dim  # LocalTensorMode patches get_coordinate
        else:
            ranks = mesh_ranks(spec.mesh, self._rank)
            coordinate = dict(zip(ranks, layout.coordinates(), strict=True)).get(self._rank)
        shape = None if coordinate is None else local_shape(layout.region(coordinate))
        share = self._shares[key] = _Share(layout, coordinate, spec.mesh, shape)
        return share

    def _data(self, tensor: torch.Tensor) -> torch.Tensor:
        while type(tensor) not in _PLAIN_TYPES:
            tensor = self._inner(tensor)
        if not (tensor.is_cpu or tensor.is_cuda) or tensor.is_quantized or tensor.is_nested:
            raise _unsupported(tensor)
        try:
            storage = tensor.untyped_storage()
            held = storage.nbytes() if storage.data_ptr() else 0
        except RuntimeError:  # sparse, mkldnn, or inside a function transform
            raise _unsupported(tensor) from None
        if not tensor.is_contiguous() or tensor.storage_offset():
            needed = _storage_needed(tensor)
        else:
            needed = tensor.nbytes
        if held < needed:
            raise InvalidValueError(
                f"the tensor needs {needed} bytes of storage and has {held}, as after FSDP frees "
                "an unsharded parameter; pass the sharded one, from the module's state_dict()"
            )
        return tensor

    def _inner(self, tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, LocalTensor):
            if self._rank is None or self._rank not in tensor._local_tensors:
                raise InvalidValueError(
                    f"the LocalTensor has ranks {sorted(tensor._local_tensors)} and no data for "
                    f"rank {self._rank}; pass it in a call of its own"
                )
            return tensor._local_tensors[self._rank]
        with plain_torch(), torch._C.DisableTorchFunctionSubclass():
            if isinstance(tensor, AsyncCollectiveTensor):
                tensor.trigger_wait()
                return tensor.elem
            # A subclass that handles its own ops may mean anything by the bytes it has.
            dispatches = torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
            lazy = torch.nn.parameter.is_lazy(tensor)
            if dispatches or lazy or tensor.layout is not torch.strided:
                raise _unsupported(tensor)
            return tensor.as_subclass(torch.Tensor)


def is_dtensor(value: object) -> bool:
    return isinstance(value, DTensor)


def storage_address(tensor: torch.Tensor) -> int:
    """Equal for tensors that are views of one another."""
    local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    is_plain = type(local) in _PLAIN_TYPES and local.layout is torch.strided
    return local.untyped_storage().data_ptr() if is_plain else id(local)


def simulated_ranks(tensors: Iterable[torch.Tensor]) -> Sequence[int | None]:
    """The ranks that this process plays for these tensors under LocalTensorMode, or `[None]`."""
    ranks: set[int] = set()
    for tensor in tensors:
        if type(tensor) in _PLAIN_TYPES:
            continue
        local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
        if type(local) not in _PLAIN_TYPES and isinstance(local, LocalTensor):
            ranks.update(local._local_tensors)
        elif local is not tensor and (mode := enabled_local_tensor_mode()):
            ranks.update(mode.ranks)
    return sorted(ranks) if ranks else [None]


def mesh_ranks(mesh: DeviceMesh, rank: int | None = None) -> list[int]:
    """A mesh's global ranks, row-major.

    Under LocalTensorMode one sliced mesh stands for all its siblings: `rank` picks among them.
    """
    siblings = _sibling_ranks(mesh._layout, mesh._flatten_rank_map)
    rank = mesh._rank if rank is None else rank
    return list(next((ranks for ranks in siblings if rank in ranks), siblings[0]))


def dtensor_layout(tensor: torch.Tensor) -> Layout:
    """The layout of a DTensor or a plain tensor, from metadata alone."""
    if tensor.is_nested:
        raise _unsupported(tensor)
    if not all(type(size) is int for size in tensor.shape):
        raise InvalidValueError(
            f"the shape {tuple(tensor.shape)} is symbolic, or differs between simulated ranks; "
            "give it fixed sizes, as with shape= and stride= in DTensor.from_local"
        )
    whole = _whole_layout(tensor.shape)
    if not isinstance(tensor, DTensor):
        return whole
    spec = tensor._spec
    order = None  # torch leaves it out where the split factors stand for it
    if spec.shard_order is not None:
        order = [mesh_dim for entry in spec.shard_order for mesh_dim in entry.mesh_dims]
    return placed_layout(whole.shape, spec.mesh.shape, read_placements(spec.placements), order)


def read_placements(placements: Sequence[Any]) -> list[Placement]:
    """Torch's placements as the planner's. By exact type: _NormPartial claims to be a sum."""
    read: list[Placement] = []
    for placement in placements:
        if type(placement) is Shard:
            read.append(Split(placement.dim))
        elif type(placement) is _StridedShard:
            read.append(Split(placement.dim, int(placement.split_factor)))
        elif type(placement) is Partial:
            read.append(placement.reduce_op)
        elif type(placement) is Replicate:
            read.append(None)
        else:
            raise InvalidTypeError(
                f"a placement of type {type(placement).__name__} is not supported; "
                "redistribute to Shard, Replicate or Partial first"
            )
    return read


@lru_cache(maxsize=256)
def _sibling_ranks(mesh_layout: Any, rank_map: tuple[int, ...]) -> list[list[int]]:
    with plain_torch():
        siblings: torch.Tensor = mesh_layout.remap_to_tensor(torch.tensor(rank_map))
        return siblings.reshape(len(siblings), -1).tolist()


@lru_cache(maxsize=4096)
def _whole_layout(shape: torch.Size) -> Layout:
    if len(shape) > MAX_TENSOR_DIMS:
        raise InvalidValueError(
            f"the tensor has {len(shape)} dims and the limit is {MAX_TENSOR_DIMS}; reshape it"
        )
    return Layout(tuple(shape))


def _storage_needed(tensor: torch.Tensor) -> int:
    if not tensor.numel():
        return 0
    last = tensor.storage_offset()
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        last += (size - 1) * stride
    return (int(last) + 1) * tensor.itemsize


def _unsupported(tensor: torch.Tensor) -> InvalidTypeError:
    if isinstance(tensor, FakeTensor):
        cause = "a FakeTensor has no data; pass a real tensor, or use plan() for a dry run"
    elif tensor.is_meta:
        cause = "a meta tensor has no data; allocate it (to_empty), or use plan() for a dry run"
    elif not (tensor.is_cpu or tensor.is_cuda):
        cause = f"tensors on {tensor.device.type} are not supported; pass its cpu()"
    elif tensor.is_nested:
        cause = "a nested tensor has no single shape; pass the list from its unbind()"
    elif tensor.is_quantized:
        cause = "a quantized tensor is not supported; pass its dequantize() or int_repr()"
    elif tensor.layout is not torch.strided:
        cause = f"a tensor of layout {tensor.layout} is not supported; pass its to_dense()"
    elif torch.nn.parameter.is_lazy(tensor):
        cause = "an uninitialized parameter has no data; run its lazy module once first"
    else:
        cause = (
            f"this {type(tensor).__name__} is a wrapper with no plain data of its own; "
            "pass the plain tensors inside it"
        )
    return InvalidTypeError(cause)


def _wrong_local_shape(tensor: DTensor, data: torch.Tensor, shape: Shape) -> InvalidValueError:
    if any(type(placement) is _StridedShard for placement in tensor.placements):
        fix = "torch splits an uneven _StridedShard in two ways: use plain Shards or even sizes"
    else:
        fix = "pass shape= and stride= to from_local, or use a TensorSlice for ragged shards"
    return InvalidValueError(
        f"the local tensor has shape {tuple(data.shape)}, but {tensor.placements} of shape "
        f"{tuple(tensor.shape)} gives this rank {shape}; {fix}"
    )
