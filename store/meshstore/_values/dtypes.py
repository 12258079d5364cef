"""What torch can do with a dtype, found out before any byte is written."""

from functools import cache

import torch

from .reduction import divide, fold


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@cache
def can_cast(source: torch.dtype, target: torch.dtype) -> bool:
    if not (source.is_floating_point and target.is_floating_point):
        return False
    try:
        _sample(target).copy_(_sample(source))
    except RuntimeError:
        return False
    return True


@cache
def can_reduce(dtype: torch.dtype, op: str, divisor: int) -> bool:
    try:
        fold(op, _sample(dtype), _sample(dtype))
        divide(_sample(dtype), divisor, _sample(dtype))
    except RuntimeError:
        return False
    return True


def _sample(dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(1, dtype=dtype, device="cpu")
