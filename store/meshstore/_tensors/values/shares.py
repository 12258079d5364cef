"""A rank's *share* of a tensor, which is the data that it holds locally, for a put or a get.

`dtensor/tensors.py` finds the shares. This module adds the entry's name to its errors, checks that
a destination can be filled, applies a `TensorSlice`, and gives the addresses that a copy plan
needs.
"""

from typing import Any

import torch

from meshstore._tensors.dtensor.tensors import Local, Unwrapper, reach
from meshstore_core.copying.plan import Buffers
from meshstore_core.errors import InvalidValueError, StoreError
from meshstore_core.regions import Layout, local_shape
from meshstore_core.schema import Path, label


def unwrap(unwrapper: Unwrapper, key: str, path: Path, tensor: torch.Tensor) -> list[Local]:
    """Return this rank's shares of a tensor. An error names the key and the entry."""
    try:
        return unwrapper.shares(tensor)
    except StoreError as error:
        raise type(error)(f"{label(key, path)}: {error}") from None


def shares_to_fill(unwrappers: list[Unwrapper], key: str, path: Path, tensor: Any) -> list[Local]:
    """Return a destination tensor's local data, for each rank that this process acts as."""
    shares = unwrap(unwrappers[0], key, path, tensor)
    for unwrapper in unwrappers[1:]:
        shares += unwrap(unwrapper, key, path, tensor)
    for share in shares:
        if not share.tensor.is_contiguous() and has_repeats(share.tensor):
            raise InvalidValueError(
                f"{label(key, path)}: elements of the destination share memory, as after expand(), "
                "so it cannot be filled. Pass its clone() instead."
            )
    return shares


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
