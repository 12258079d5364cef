"""Finds a rank's *share* of any tensor: its local data, and where that lies in the whole.

Puts and gets both start here. `Unwrapper.shares` reduces a DTensor, a `ShardedTensor`, a subclass
or a plain tensor to `Local`s, so that the rest of the client has only one case to handle. For
example, a DTensor of shape (8, 64) with `Shard(0)` over 4 ranks gives rank 1 its local (2, 64)
tensor, a layout and the coordinate (1,). The layout maps that coordinate to rows 2:4.

No data is copied, and no collective is run. Tensors that cannot be stored are refused here.
`unwrap`, for a put, and `shares_to_fill`, for a get, add the entry's name to such an error.
"""

import sys
import weakref
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache, partial
from itertools import chain, combinations
from math import prod
from operator import attrgetter
from typing import Any, NamedTuple, cast

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from meshstore_core.copying.plan import Buffers
from meshstore_core.errors import InvalidTypeError, InvalidValueError, StoreError
from meshstore_core.limits import MAX_TENSOR_DIMS
from meshstore_core.planner.placements import Placement, Split, placed_layout
from meshstore_core.regions import (
    Coordinate,
    Layout,
    Region,
    Shape,
    box_region,
    distance,
    intersects,
    local_shape,
)
from meshstore_core.schema import Path, label

from . import wrappers
from .meshes import mesh_ranks, own_coordinate
from .modes import plain_torch
from .private import (
    FSDP_COUNTS_STRIDED_SHARDS,
    READS_DTENSORS,
    AsyncCollectiveTensor,
    FakeTensor,
    KnownDTensor,
    LocalTensor,
    StridedShard,
    local_tensor_mode,
    module_states,
    without_subclass_functions,
)

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


class Local(NamedTuple):
    """One rank's data, in the caller's memory, and where it lies in the whole tensor."""

    tensor: torch.Tensor  # may require grad, or be a conj or neg view, or an encoded wrapper
    layout: Layout
    coordinate: Coordinate | None  # () for a plain tensor; None outside the mesh
    mesh: DeviceMesh | None


class _RankLayout(NamedTuple):
    """What follows from a DTensor's spec for one rank. `shape` is that of its local tensor."""

    layout: Layout
    coordinate: Coordinate | None
    mesh: DeviceMesh
    shape: Shape | None


# A cache by the id of each living `DTensorSpec`: its placements, shard order and tensor metadata,
# the `_RankLayout` that followed from them, and a weak reference that removes the entry.
_known_specs: dict[int, tuple[object, object, object, _RankLayout, object]] = {}


class Unwrapper:
    """Unwraps tensors for one rank. `rank` is the simulated rank under `LocalTensorMode`.

    Create one for each call and rank, as it caches the rank's mesh coordinates.
    """

    def __init__(self, rank: int | None = None) -> None:
        self._rank = rank
        self._layouts: dict[object, _RankLayout] = {}

    def shares(self, tensor: torch.Tensor) -> list[Local]:
        """Return the rank's shares: one, unless the tensor has chunks like a `ShardedTensor`."""
        data = tensor._local_tensor if type(tensor) is KnownDTensor else tensor
        is_plain = type(data) in PLAIN_TYPES and not _lists_chunks(data)
        if is_plain or not describes_chunks(tensor):
            return [self.local(tensor)]
        shape, chunks = _chunks(tensor)
        shares = []
        for offsets, chunk in chunks:
            if chunk.numel():
                layout = Layout(shape, box=box_region(offsets, chunk.shape))
                shares.append(Local(self._data(chunk), layout, (), None))
        _check_chunks(shape, [share.layout.region(()) for share in shares])
        nothing = torch.empty((0,) * len(shape), dtype=tensor.dtype, device="cpu")
        return shares or [Local(nothing, Layout(shape, box=((),) * len(shape)), (), None)]

    def local(self, tensor: torch.Tensor) -> Local:
        """Return the rank's share of a DTensor or an unsharded tensor."""
        if type(tensor) in PLAIN_TYPES or not isinstance(tensor, KnownDTensor):
            data = self._data(tensor)
            return Local(data, _whole_layout(data.shape), (), None)
        layout, coordinate, mesh, shape = self._rank_layout(tensor)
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

    @cached_property
    def twins(self) -> dict[int, tuple[torch.Tensor, torch.Tensor]]:
        """Each parameter that FSDP2 has gathered with its shard, and the reverse, by storage."""
        twins = {}
        for whole, shard in gathered_parameters():
            twins[storage_address(whole)] = whole, shard
            twins[storage_address(shard)] = shard, whole
        return twins

    def _rank_layout(self, tensor: DTensor) -> _RankLayout:
        """Return a DTensor's layout for this rank, which is cached while its spec is unchanged."""
        if self._rank is not None:
            return self._work_out_layout(tensor)
        spec = tensor._spec
        known = _known_specs.get(id(spec))
        if known is not None:
            placements, shard_order, tensor_meta, rank_layout, _ = known
            if (
                placements is spec.placements
                and shard_order is spec.shard_order
                and tensor_meta is spec.tensor_meta
                and rank_layout.mesh is spec.mesh
            ):
                return rank_layout
        rank_layout = self._work_out_layout(tensor)
        watch = weakref.ref(spec, partial(_known_specs.pop, id(spec)))
        fields = spec.placements, spec.shard_order, spec.tensor_meta
        _known_specs[id(spec)] = *fields, rank_layout, watch
        return rank_layout

    def _work_out_layout(self, tensor: DTensor) -> _RankLayout:
        """Work out a DTensor's layout, and this rank's coordinate and local shape."""
        spec = tensor._spec
        placements = spec.placements
        key = (
            id(spec.mesh),  # the cached layout keeps the mesh alive
            tensor.shape,
            placements,
            spec.shard_order,
            *map(type, placements),  # a placement may equal one of another meaning
        )
        try:
            return self._layouts[key]
        except (KeyError, TypeError):  # an unhashable placement is refused on the next line
            layout = dtensor_layout(tensor)
        if self._rank is None:
            coordinate = own_coordinate(spec.mesh)
        else:
            ranks = mesh_ranks(spec.mesh, self._rank)
            coordinate = dict(zip(ranks, layout.coordinates(), strict=True)).get(self._rank)
        shape = None if coordinate is None else local_shape(layout.region(coordinate))
        self._layouts[key] = _RankLayout(layout, coordinate, spec.mesh, shape)
        return self._layouts[key]

    def _data(self, tensor: torch.Tensor) -> torch.Tensor:
        """Strip subclasses down to a plain tensor or an encoded wrapper, and check its storage."""
        while type(tensor) not in PLAIN_TYPES:
            inner = self._inner(tensor)
            if inner is None:
                return tensor
            tensor = inner
        if not is_on_known_device(tensor) or tensor.is_quantized or tensor.is_nested:
            raise _unsupported(tensor)
        try:
            storage = tensor.untyped_storage()
            nbytes = storage.nbytes() if storage.data_ptr() else 0
        except RuntimeError:  # sparse, mkldnn, or inside a function transform
            raise _unsupported(tensor) from None
        needed = reach(tensor)
        if needed:
            needed += int(tensor.storage_offset()) * tensor.itemsize
        if nbytes < needed:
            raise InvalidValueError(
                f"the tensor needs {needed} bytes of storage and has {nbytes}, as after FSDP frees "
                "an unsharded parameter; pass the sharded one, from the module's state_dict()"
            )
        return tensor

    def _inner(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """Return the tensor inside a subclass, or None for an encoded wrapper, which has none."""
        if isinstance(tensor, LocalTensor):
            if self._rank is None or self._rank not in tensor._local_tensors:
                raise InvalidValueError(
                    f"the LocalTensor has ranks {sorted(tensor._local_tensors)} and no data for "
                    f"rank {self._rank}; pass it in a call of its own"
                )
            return cast(torch.Tensor, tensor._local_tensors[self._rank])
        with plain_torch(), without_subclass_functions():
            if isinstance(tensor, AsyncCollectiveTensor):
                tensor.trigger_wait()
                return cast(torch.Tensor, tensor.elem)
            is_dense = tensor.layout is torch.strided and not tensor.is_nested
            if not is_dense or torch.nn.parameter.is_lazy(tensor):
                raise _unsupported(tensor)
            if not wrappers.is_wrapper(tensor):
                return tensor.as_subclass(torch.Tensor)
            is_real = is_on_known_device(tensor) and not isinstance(tensor, FakeTensor)
            if not is_real or is_dtensor(tensor):
                raise _unsupported(tensor)
            return wrappers.tagged_tensor(tensor)


def unwrap(unwrapper: Unwrapper, key: str, path: Path, tensor: torch.Tensor) -> list[Local]:
    """Return this rank's shares of a tensor. An error names the key and the entry."""
    try:
        return unwrapper.shares(tensor)
    except StoreError as error:
        raise type(error)(f"{label(key, path)}: {error}") from None


def shares_to_fill(unwrappers: list[Unwrapper], key: str, path: Path, tensor: Any) -> list[Local]:
    """Return a destination tensor's local data, for each rank that this process acts as.

    While FSDP2 holds a parameter gathered, a forward pass reads the gathered copy, and a reshard
    keeps only the shard. So whichever of them is given, both are filled.
    """
    shares = unwrap(unwrappers[0], key, path, tensor)
    for unwrapper in unwrappers[1:]:
        shares += unwrap(unwrapper, key, path, tensor)
    if module_states:
        shares += _twin_shares(unwrappers[0], key, path, tensor)
    for share in shares:
        if not share.tensor.is_contiguous() and has_repeats(share.tensor):
            raise InvalidValueError(
                f"{label(key, path)}: elements of the destination share memory, as after expand(), "
                "so it cannot be filled. Pass its clone() instead."
            )
    return shares


def _twin_shares(unwrapper: Unwrapper, key: str, path: Path, tensor: torch.Tensor) -> list[Local]:
    if not unwrapper.twins or storage_address(tensor) not in unwrapper.twins:
        return []
    own, twin = unwrapper.twins[storage_address(tensor)]
    is_shifted = local_data(own).storage_offset() != local_data(tensor).storage_offset()
    if is_shifted or (own.shape, own.stride()) != (tensor.shape, tensor.stride()):
        raise InvalidValueError(
            f"{label(key, path)} is part of a parameter that FSDP2 has gathered, so its shard and "
            "its gathered copy would differ. Pass the module, or call its reshard() first."
        )
    return unwrap(unwrapper, key, path, twin)


def has_repeats(tensor: torch.Tensor) -> bool:
    """Whether the strides may give two elements the same address."""
    span = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1:
            if stride < span:
                return True
            span += stride * (size - 1)
    return False


def memory_of(tensors: list[torch.Tensor]) -> Buffers:
    """Return the addresses and sizes of plain CPU tensors, as the buffers of a copy plan."""
    places = [0] * (2 * len(tensors))
    places[::2] = map(torch.Tensor.data_ptr, tensors)
    places[1::2] = map(reach, tensors)
    return Buffers(places, tensors)


def with_box(local: Local, box: Layout, what: str) -> Local:
    """Give a plain tensor the layout that its `TensorSlice` describes."""
    if local.mesh is not None or local.layout.box is not None:
        raise InvalidValueError(
            f"{what}: a DTensor knows its own region, so it takes no TensorSlice; drop "
            "tensor_slice_spec, or pass its to_local()"
        )
    shape = local_shape(box.region(()))
    if local.tensor.shape != shape:
        raise InvalidValueError(
            f"{what}: the tensor has shape {tuple(local.tensor.shape)}, but the TensorSlice's "
            f"local_shape is {shape}"
        )
    return local._replace(layout=box)


def reach(tensor: torch.Tensor) -> int:
    """Return the number of bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous():  # as any empty tensor is
        return tensor.nbytes
    return (distance([size - 1 for size in tensor.shape], tensor.stride()) + 1) * tensor.itemsize


def is_on_known_device(tensor: torch.Tensor) -> bool:
    """Whether the tensor is on the CPU, or on the accelerator that this torch was built for."""
    if tensor.is_cpu:
        return True
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and tensor.device.type == accelerator.type


def plain_shares(
    values: list[torch.Tensor],
) -> tuple[list[torch.Tensor], list[object], list[DeviceMesh]] | None:
    """Cheaply return the local tensors, and the objects and meshes that decide their layouts.

    This serves the fingerprint of a get. It is None unless each value is a plain tensor or a
    DTensor over one.
    """
    tensors = [value._local_tensor if type(value) is KnownDTensor else value for value in values]
    if not set(map(type, tensors)).issubset(PLAIN_TYPES) or local_tensor_mode():
        return None
    if any(map(_lists_chunks, tensors)):
        return None
    specs = [value._spec for value in values if type(value) is KnownDTensor]
    fields = map(attrgetter("placements", "shard_order", "tensor_meta"), specs)
    return tensors, list(chain.from_iterable(fields)), [spec.mesh for spec in specs]


def local_data(tensor: Any) -> Any:
    """Return a DTensor's local tensor, or any other tensor unchanged."""
    return tensor._local_tensor if isinstance(tensor, KnownDTensor) else tensor


def describes_chunks(tensor: Any) -> bool:
    """Whether the tensor lists its own chunks, as a `ShardedTensor` or a DCP subclass does."""
    data = local_data(tensor)  # a DTensor's own description is wrong for some placements
    return _is_sharded_tensor(data) or (_lists_chunks(data) and not is_dtensor(data))


def _lists_chunks(tensor: object) -> bool:
    # Even a plain tensor may: Megatron sets DCP's methods on the local tensors of uneven shards.
    return hasattr(tensor, "__create_chunk_list__")


def _is_sharded_tensor(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed._shard.sharded_tensor.api")
    return isinstance(tensor, getattr(module, "ShardedTensor", ()))


def _chunks(tensor: Any) -> tuple[Shape, list[tuple[Shape, torch.Tensor]]]:
    """Return the global shape, and this rank's chunks with their offsets, as DCP finds them."""
    from torch.distributed.checkpoint.metadata import MetadataIndex  # slow to import

    chunks = []
    if _is_sharded_tensor(tensor):
        for shard in tensor.local_shards():
            chunks.append((tuple(shard.metadata.shard_offsets), shard.tensor))
        return tuple(tensor.size()), chunks
    items = tensor.__create_write_items__("", tensor)
    shape = tuple(items[0].tensor_data.size if items else tensor.size())
    for index, chunk in enumerate(tensor.__create_chunk_list__()):
        if all(chunk.sizes):
            data = tensor.__get_tensor_shard__(MetadataIndex("", chunk.offsets, index))
            if data.shape != chunk.sizes:
                raise InvalidValueError(
                    f"its chunk at {tuple(chunk.offsets)} has shape {tuple(data.shape)}, but is "
                    f"described as {tuple(chunk.sizes)}"
                )
            chunks.append((tuple(chunk.offsets), data))
    return shape, chunks


def _check_chunks(shape: Shape, boxes: list[Region]) -> None:
    for box in boxes:
        bounds = zip(box, shape, strict=False)
        is_inside = all(0 <= start <= stop <= size for [(start, stop)], size in bounds)
        if len(box) != len(shape) or not is_inside:
            raise InvalidValueError(f"its chunk {box} lies outside its shape {shape}")
    for first, second in combinations(set(boxes), 2):
        if intersects(first, second):
            raise InvalidValueError(f"its chunks {first} and {second} overlap in part")


def is_dtensor(value: object) -> bool:
    return isinstance(value, DTensor)


def storage_address(tensor: torch.Tensor) -> int:
    """Return a number that is equal for tensors that are views of one another."""
    local = local_data(tensor)
    is_plain = type(local) in PLAIN_TYPES and local.layout is torch.strided
    return local.untyped_storage().data_ptr() if is_plain else id(local)


def simulated_ranks(tensors: Iterable[torch.Tensor]) -> Sequence[int | None]:
    """Return the ranks that this process simulates under `LocalTensorMode`, or `[None]`."""
    ranks: set[int] = set()
    for tensor in tensors:
        if type(tensor) in PLAIN_TYPES:
            continue
        local = local_data(tensor)
        if type(local) not in PLAIN_TYPES and isinstance(local, LocalTensor):
            ranks.update(local._local_tensors)
        elif local is not tensor and local_tensor_mode():
            ranks.update(local_tensor_mode().ranks)
    return sorted(ranks) if ranks else [None]


def dtensor_layout(tensor: torch.Tensor) -> Layout:
    """Return the layout of a DTensor or a plain tensor, from its metadata alone."""
    if tensor.is_nested or (is_dtensor(tensor) and not READS_DTENSORS):
        raise _unsupported(tensor)
    if not all(type(size) is int for size in tensor.shape):
        raise InvalidValueError(
            f"the shape {tuple(tensor.shape)} is symbolic, or differs between simulated ranks; "
            "give it fixed sizes, as with shape= and stride= in DTensor.from_local"
        )
    whole = _whole_layout(tensor.shape)
    if not isinstance(tensor, KnownDTensor):
        return whole
    spec = tensor._spec
    order = None  # torch leaves it out where the split factors stand for it
    if spec.shard_order is not None:
        order = [mesh_dim for entry in spec.shard_order for mesh_dim in entry.mesh_dims]
    placements = read_placements(spec.placements)
    layout = placed_layout(whole.shape, spec.mesh.shape, placements, order)
    if order is None and not FSDP_COUNTS_STRIDED_SHARDS:
        _refuse_uncounted_strides(placements, layout)
    return layout


def _refuse_uncounted_strides(placements: list[Placement], layout: Layout) -> None:
    """Refuse placements that are ambiguous in a torch whose FSDP2 overlooks `_StridedShard`s.

    Over a fused tensor-parallel weight, such an FSDP2 gives `(Shard(0), _StridedShard(0))`. From
    `distribute_tensor` that means "halve, then interleave", but FSDP2 did it the other way round.
    The local shapes are equal in both cases, and the rows are not.
    """
    cuts = []
    for placement, size in zip(placements, layout.mesh_shape, strict=True):
        if isinstance(placement, Split) and size > 1:
            cuts.append((placement.dim % len(layout.shape), placement.factor, size))
    for index, (dim, factor, _) in enumerate(cuts):
        later = [cut[1:] for cut in cuts[index + 1 :] if cut[0] == dim]
        plain = [size for its_factor, size in later if its_factor == 1]
        if len(plain) < len(later) and factor == prod(plain):
            raise InvalidValueError(
                f"in torch {torch.__version__}, a shard of dim {dim} over a _StridedShard of it, "
                "as from FSDP2 over a fused tensor-parallel weight, does not say which rows a "
                "rank holds; have FSDP2 shard another dim (shard_placement_fn), or split the "
                "fused weight"
            )


def read_placements(placements: Sequence[Any]) -> list[Placement]:
    """Convert torch's placements to the planner's.

    They are told apart by exact type, since a subclass such as `_NormPartial` claims to be a sum.
    """
    read: list[Placement] = []
    for placement in placements:
        if type(placement) is Shard:
            read.append(Split(placement.dim))
        elif type(placement) is StridedShard:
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


@lru_cache(maxsize=4096)
def _whole_layout(shape: torch.Size) -> Layout:
    if len(shape) > MAX_TENSOR_DIMS:
        raise InvalidValueError(
            f"the tensor has {len(shape)} dims and the limit is {MAX_TENSOR_DIMS}; reshape it"
        )
    return Layout(tuple(shape))


def _unsupported(tensor: torch.Tensor) -> InvalidTypeError:
    """Build the error for a tensor that cannot be put or filled, with advice for its kind."""
    if is_dtensor(tensor) and not READS_DTENSORS:
        cause = (
            f"this release of meshstore cannot read the DTensors of torch {torch.__version__} "
            "(`meshstore doctor` says why); upgrade it, or pass to_local() with a TensorSlice"
        )
    elif isinstance(tensor, FakeTensor):
        cause = "a FakeTensor has no data; pass a real tensor, or use plan() for a dry run"
    elif tensor.is_meta:
        cause = "a meta tensor has no data; allocate it (to_empty), or use plan() for a dry run"
    elif not is_on_known_device(tensor):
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
    if any(type(placement) is StridedShard for placement in tensor.placements):
        fix = "torch splits an uneven _StridedShard in two ways: use plain Shards or even sizes"
    else:
        fix = "pass shape= and stride= to from_local, or use a TensorSlice for ragged shards"
    return InvalidValueError(
        f"the local tensor has shape {tuple(data.shape)}, but {tensor.placements} of shape "
        f"{tuple(tensor.shape)} gives this rank {shape}; {fix}"
    )


def gathered_parameters() -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Return each parameter that FSDP2 holds unsharded, with the DTensor it was gathered from.

    After a forward pass, `named_parameters()` may hand out the unsharded one, which the next
    reshard drops.
    """
    pairs = []
    for reference in list(module_states.values()):
        for group in _groups(reference()):
            if getattr(group, "is_unsharded", False):
                for parameter in group.fsdp_params:
                    pairs.append((parameter.unsharded_param, parameter.sharded_param))
    return pairs


def _groups(state: Any) -> Any:
    """Return a module's FSDP2 parameter groups. Older releases of torch have at most one."""
    return getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
