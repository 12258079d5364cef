"""The values of a tensor that `torch.load` gave, whatever its class."""

import warnings

import torch
from torch.distributed.tensor import DTensor

from meshstore_core.storage import Location

from ..._dtensor.private import without_subclass_functions
from ..._dtensor.tensors import local_data
from ..._dtensor.wrappers import decode, is_wrapper
from ..._values.dtypes import dtype_name
from ..dtypes import ITEMSIZES
from ..files import unsupported
from ..model import Rows
from ..plain_values import as_rows


def readable(tensor: torch.Tensor, name: str, file: Location) -> torch.Tensor:
    """A plain tensor or a wrapper, for `rows_of`. Raises if it has no dense values to read."""
    if isinstance(tensor, DTensor):
        for placement, size in zip(tensor.placements, tensor.device_mesh.shape, strict=True):
            if size > 1 and not placement.is_replicate():
                what = f"{name!r:.200}, which is one rank's shard of a DTensor,"
                raise unsupported(file, what, "Save its full_tensor(), or use dcp.save.")
        tensor = local_data(tensor)
    with without_subclass_functions():
        if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
            kind, advice = "tensor that was saved without data", ""
        elif tensor.is_nested:
            kind, advice = "nested tensor", "Save the list from its unbind()."
        elif tensor.layout is not torch.strided:
            kind, advice = f"tensor of layout {tensor.layout}", "Save its to_dense()."
        elif dtype_name(tensor.dtype) not in ITEMSIZES:
            kind, advice = f"tensor of {tensor.dtype}", "Save its dequantize() or int_repr()."
        else:
            return tensor if is_wrapper(tensor) else tensor.as_subclass(torch.Tensor)
    raise unsupported(file, f"{name!r:.200}, a {kind},", advice)


def rows_of(tensor: torch.Tensor, name: str, file: Location) -> Rows:
    """The elements of a `readable` tensor, as `dcp.load` would copy them to a plain one."""
    rows: Rows = as_rows(_unwrap(tensor, name, file) if is_wrapper(tensor) else tensor)
    return rows


def _unwrap(wrapper: torch.Tensor, name: str, file: Location) -> torch.Tensor:
    kind = f"{type(wrapper).__module__}.{type(wrapper).__qualname__}"
    refusal = unsupported(
        file,
        f"{name!r:.200}, a {kind} that does not copy its values to a plain tensor,",
        "Load it with torch into the model that saved it.",
    )
    try:
        values = decode(wrapper)
    except Exception as error:
        raise refusal from error
    inner = (each for each in vars(wrapper).values() if isinstance(each, torch.Tensor))
    if not any((each.dtype, each.shape) == (wrapper.dtype, wrapper.shape) for each in inner):
        warnings.warn(
            f"{file.parent}: tensors of {kind} load as the {wrapper.dtype} values that they stand "
            "for, without their codes and scales. Quantizing those again may round differently.",
            stacklevel=1,
        )
    return values
