"""The tensors that rows move, their check, and the "copy" reference."""

from math import isqrt

import torch

from .rows import WrongValuesError
from .timing import Stopwatch, Yardstick


def distinct_values(nbytes: int) -> torch.Tensor:
    """No two elements are equal, so a misplaced one shows. Add 1 and a stale one shows too."""
    return torch.arange(nbytes // 4, dtype=torch.int32)


def check(arrived: object, expected: torch.Tensor, what: str) -> None:
    if not (
        isinstance(arrived, torch.Tensor)
        and arrived.dtype == expected.dtype
        and torch.equal(arrived, expected)
    ):
        raise WrongValuesError(f"{what} came back with other values than were put")


def warm_copy(source: torch.Tensor) -> Yardstick:
    destination = source.clone()

    async def copy() -> float:
        with Stopwatch() as watch:
            destination.copy_(source)
        return watch.seconds

    return Yardstick("copy", copy)


def matrix_shape(nbytes: int) -> tuple[int, int]:
    """For `distinct_values`: about square, with a power of two of columns."""
    columns = 1 << (isqrt(nbytes // 4).bit_length() - 1)
    return nbytes // 4 // columns, columns
