"""Which casts and reductions torch can do for a dtype, and the arithmetic for Partial tensors.

Support varies between dtypes and releases of torch, so it is found by trying the op on one element.
"""

from functools import cache

import torch

from meshstore_core.errors import InvalidTypeError
from meshstore_core.schema import Group

_FOLDS = {
    "sum": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


def stored_dtype(group: Group) -> torch.dtype:
    """Return the torch dtype of a group of stored tensors."""
    dtype = getattr(torch, group.dtype, None)
    if not isinstance(dtype, torch.dtype):
        raise InvalidTypeError(
            f"a tensor was stored as {group.dtype}, which torch {torch.__version__} lacks; "
            "upgrade torch here, or have its writer put a view of it as uint8"
        )
    return dtype


def is_quantized(dtype: torch.dtype) -> bool:
    """Whether it is a one-byte float, such as float8, whose values normally come with a scale."""
    return dtype.is_floating_point and dtype.itemsize == 1


def may_overflow(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether the target's range is narrower by more than rounding, as float16's is."""
    return source is not target and torch.finfo(source).max > 2 * torch.finfo(target).max


def overflows(values: torch.Tensor, target: torch.dtype) -> bool:
    """Whether a cast would turn one of these finite values into inf."""
    if not values.numel():
        return False
    # This quick test nearly always passes, and then spares the full one.
    if torch.stack(values.aminmax()).to(target).isfinite().all():
        return False
    return bool((values.to(target).isinf() & values.isfinite()).any())


def fold(op: str, total: torch.Tensor, term: torch.Tensor) -> None:
    """Combine one term of a Partial tensor into `total`, in place."""
    _FOLDS[op](total, term, out=total)  # type: ignore[operator]


def divide(total: torch.Tensor, divisor: int) -> torch.Tensor:
    """Divide the total in place, for an average. Integers are truncated."""
    if divisor != 1:
        is_exact = total.is_floating_point() or total.is_complex()
        total.div_(divisor, rounding_mode=None if is_exact else "trunc")
    return total


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@cache
def can_cast(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether a put or a get may cast between these dtypes. Both must be floating types."""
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
        divide(_sample(dtype), divisor)
    except RuntimeError:
        return False
    return True


def _sample(dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(1, dtype=dtype, device="cpu")
