"""The arithmetic of Partial sources."""

import torch

from .._transports import cuda

_FOLDS = {
    "sum": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


def fold(op: str, total: torch.Tensor, term: torch.Tensor) -> None:
    _FOLDS[op](total, term, out=total)  # type: ignore[operator]


def divide(
    total: torch.Tensor, divisor: int, out: torch.Tensor, events: cuda.Order | None = None
) -> None:
    if divisor != 1:
        is_exact = total.is_floating_point() or total.is_complex()
        total.div_(divisor, rounding_mode=None if is_exact else "trunc")
    if out.is_cuda:
        return cuda.copy_all([(out.detach(), total)], events)
    with torch.inference_mode():
        out.detach().copy_(total)
