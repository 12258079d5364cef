"""`TensorSlice`, with which a caller describes a shard that is not a DTensor, and its checks."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from operator import index

from ..errors import InvalidTypeError, InvalidValueError
from ..limits import MAX_TENSOR_DIMS
from ..regions import Layout, Shape, box_region, distance, packed_strides

_MAX_SIZE = 2**63 - 1  # torch's sizes are int64


@dataclass(frozen=True, init=False)
class TensorSlice:
    """A rectangular block of a larger tensor, for the `tensor_slice_spec` of `put` and `get`.

    Use it to put shards that are not DTensors, or to read only a block of a stored tensor. In a
    put, each rank passes its own block, and the version appears once the blocks cover the tensor.
    Any two blocks must be equal or disjoint. The fields are checked by the call that uses them.

    Args:
        offsets: The index at which the block starts, in each dim.
        coordinates: The place of the block's holder on its mesh. It may be None or `()`.
        global_shape: The shape of the whole tensor.
        local_shape: The shape of the block.
        mesh_shape: The shape of that mesh. It may be None or `()`.

    Example:
        Put a tensor as two halves, as two ranks would, and read its middle:

        >>> for rank in range(2):
        ...     half = ts.TensorSlice(
        ...         offsets=(2 * rank,), coordinates=(rank,),
        ...         global_shape=(4,), local_shape=(2,), mesh_shape=(2,),
        ...     )
        ...     _ = await ts.put("bias", torch.full((2,), rank), tensor_slice_spec=half, version=1)
        >>> middle = ts.TensorSlice((1,), None, (4,), (2,), None)
        >>> await ts.get("bias", tensor_slice_spec=middle)
        tensor([0, 1])
    """

    offsets: tuple[int, ...]
    coordinates: tuple[int, ...]
    global_shape: tuple[int, ...]
    local_shape: tuple[int, ...]
    mesh_shape: tuple[int, ...]

    def __init__(
        self,
        offsets: Sequence[int],
        coordinates: Sequence[int] | None,
        global_shape: Sequence[int],
        local_shape: Sequence[int],
        mesh_shape: Sequence[int] | None,
    ) -> None:
        given = (
            offsets,
            () if coordinates is None else coordinates,
            global_shape,
            local_shape,
            () if mesh_shape is None else mesh_shape,
        )
        for field, value in zip(fields(TensorSlice), given, strict=True):
            # A bad field is kept, so that the call that uses it can name the key in its error.
            with suppress(TypeError):
                value = _integers(value)
            object.__setattr__(self, field.name, value)


def slice_layout(spec: object, what: str) -> Layout:
    """Check a caller's `TensorSlice`, and return its layout. Error messages start with `what`."""
    if not isinstance(spec, TensorSlice):
        raise InvalidTypeError(f"{what}: expected a TensorSlice, got {type(spec).__name__}")
    shape = checked_shape(spec.global_shape, f"{what}: the TensorSlice's global_shape")
    offsets = checked_shape(spec.offsets, f"{what}: the TensorSlice's offsets")
    sizes = checked_shape(spec.local_shape, f"{what}: the TensorSlice's local_shape")
    mesh_shape = checked_shape(spec.mesh_shape, f"{what}: the TensorSlice's mesh_shape", least=1)
    coordinates = checked_shape(spec.coordinates, f"{what}: the TensorSlice's coordinates")

    if not len(offsets) == len(sizes) == len(shape):
        raise InvalidValueError(
            f"{what}: the TensorSlice's offsets {offsets} and local_shape {sizes} each need "
            f"one number for each dim of its global_shape {shape}"
        )
    for dim, (start, size, limit) in enumerate(zip(offsets, sizes, shape, strict=True)):
        if size and start + size > limit:
            raise InvalidValueError(
                f"{what}: the TensorSlice covers {start}:{start + size} of dim {dim}, which is "
                f"outside its global_shape {shape}; lower its offsets or local_shape"
            )
    if coordinates and mesh_shape and not _on_mesh(coordinates, mesh_shape):
        raise InvalidValueError(
            f"{what}: the TensorSlice's coordinates {coordinates} are not on a mesh of shape "
            f"{mesh_shape}; give one index, from 0, for each mesh dim"
        )
    return Layout(shape, mesh_shape, box=box_region(offsets, sizes))


def slice_rank(spec: TensorSlice) -> int | None:
    """The row-major index of the slice's coordinates on its mesh, or None if it names no mesh."""
    if not (spec.coordinates and spec.mesh_shape):
        return None
    return distance(spec.coordinates, packed_strides(spec.mesh_shape, 1))


def checked_shape(value: object, what: str, least: int = 0) -> Shape:
    """Check a caller's sizes or indices, and return them as a tuple of ints of at least `least`."""
    try:
        shape = _integers(value)
    except TypeError:
        raise InvalidTypeError(f"{what} must be a sequence of ints, got {value!r}") from None
    if len(shape) > MAX_TENSOR_DIMS:
        raise InvalidValueError(f"{what} has {len(shape)} dims; the limit is {MAX_TENSOR_DIMS}")
    if not all(least <= size <= _MAX_SIZE for size in shape):
        raise InvalidValueError(f"{what} must hold numbers from {least} to 2**63 - 1, got {shape}")
    return shape


def _integers(value: object) -> tuple[int, ...]:
    if not isinstance(value, Sequence) or isinstance(value, str | bytes):
        raise TypeError
    if any(isinstance(item, bool) for item in value):
        raise TypeError
    return tuple(map(index, value))


def _on_mesh(coordinates: Shape, mesh_shape: Shape) -> bool:
    return len(coordinates) == len(mesh_shape) and all(
        coordinate < size for coordinate, size in zip(coordinates, mesh_shape, strict=True)
    )
