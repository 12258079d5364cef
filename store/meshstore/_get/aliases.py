"""Destinations that share memory: tied weights, views of one buffer, and `expand`ed tensors."""

from operator import add, gt
from types import SimpleNamespace

import numpy as np
import torch
from msgspec import Struct

from meshstore_core.errors import InvalidValueError
from meshstore_core.schema import Path, label

from .._values.shares import reach
from .snapshot import Read

MAX_COMPARED = 64  # earlier views that each is compared with, where all interleave in one buffer


class Claim(Struct, gc=False):
    """A destination's tensor, and the reads that fill it."""

    tensor: torch.Tensor
    path: Path
    reads: list[Read]


def memory_key(tensor: torch.Tensor) -> object:
    """Equal for tensors that are the very same elements."""
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()


def separate(claims: list[Claim]) -> tuple[list[list[Read]], list[Claim]]:
    """The reads in passes, such that the last claim on any memory wins, as in `load_state_dict`.

    Also returns the claims that lose some elements to another stored tensor.
    """
    starts = [claim.tensor.data_ptr() for claim in claims]
    stops = list(map(add, starts, [reach(claim.tensor) for claim in claims]))
    if not any(map(gt, sorted(stops), sorted(starts)[1:])):
        return [[read for claim in claims for read in claim.reads]], []

    last = {memory_key(claim.tensor): index for index, claim in enumerate(claims)}
    losers = {
        index
        for index, claim in enumerate(claims)
        if _sources(claim) != _sources(claims[last[memory_key(claim.tensor)]])
    }
    before: dict[int, list[int]] = {index: [] for index in sorted(last.values())}
    nearby: list[int] = []
    for index in sorted(before, key=starts.__getitem__):
        nearby = [other for other in nearby[-MAX_COMPARED:] if stops[other] > starts[index]]
        for other in nearby:
            if _overlap(claims[index].tensor, claims[other].tensor):
                before[max(index, other)].append(min(index, other))
                losers.add(min(index, other))
        nearby.append(index)
    passes: dict[int, list[Read]] = {0: []}
    number: dict[int, int] = {}
    for index, earlier in before.items():
        number[index] = max((number[other] + 1 for other in earlier), default=0)
        passes.setdefault(number[index], []).extend(claims[index].reads)
    return list(passes.values()), [claims[index] for index in sorted(losers)]


def check_writable(tensor: torch.Tensor, key: str, path: Path) -> None:
    """For a tensor that is not contiguous."""
    if has_repeats(tensor):
        raise InvalidValueError(
            f"{label(key, path)}: elements of the destination share memory, as after expand(); "
            "pass its clone()"
        )


def has_repeats(tensor: torch.Tensor) -> bool:
    span = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1:
            if stride < span:
                return True
            span += stride * (size - 1)
    return False


def _sources(claim: Claim) -> list[object]:
    return [(read.held, read.entry, read.region) for read in claim.reads]


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Column views of one buffer interleave and share nothing. NumPy tells, by addresses alone."""
    try:
        return np.shares_memory(_outline(first), _outline(second), 100_000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _outline(tensor: torch.Tensor) -> np.ndarray:
    interface = {
        "version": 3,
        "typestr": f"|V{tensor.itemsize}",
        "data": (tensor.data_ptr(), True),
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
