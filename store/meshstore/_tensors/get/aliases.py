"""Destinations that share memory, such as tied weights or overlapping views of one buffer.

They can all be filled only if their stored values agree wherever they overlap. Many checkpoints
hold a tied weight twice, and that is fine. An untied head into a tied model is not, and only the
values tell the two apart. So such reads are first tried on a copy of that memory.
"""

from operator import add, gt
from types import SimpleNamespace

import numpy as np
import torch
from msgspec import Struct

from meshstore._tensors.dtensor.tensors import reach
from meshstore._tensors.values.naming import listed
from meshstore_core.errors import InvalidValueError
from meshstore_core.schema import Path, entry_name

from .source import Source, TensorRead

# How many earlier tensors each is tested against for overlap. This bounds the work where thousands
# of views interleave in one buffer.
MAX_COMPARED = 64


class Claim(Struct, eq=False, gc=False):
    """One of the caller's tensors, and the reads that fill it."""

    tensor: torch.Tensor
    path: Path
    reads: list[TensorRead]


def memory_key(tensor: torch.Tensor) -> object:
    """Return a key that is equal for tensors with exactly the same elements in memory."""
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()


def find_aliases(claims: list[Claim]) -> tuple[list[Claim], list[list[Claim]]]:
    """Return the claims without repeats of a tie, and the sets of them that share memory."""
    starts = [claim.tensor.data_ptr() for claim in claims]
    stops = map(add, starts, [reach(claim.tensor) for claim in claims])
    if not any(map(gt, sorted(stops), sorted(starts)[1:])):
        return claims, []

    distinct = {}
    for claim in claims:
        sources = [(read.version, read.entry, read.region) for read in claim.reads]
        distinct[memory_key(claim.tensor), *sources] = claim
    claims = list(distinct.values())
    set_of: dict[Claim, list[Claim]] = {}
    nearby: list[Claim] = []
    for claim in sorted(claims, key=lambda claim: claim.tensor.data_ptr()):
        start = claim.tensor.data_ptr()
        nearby = [other for other in nearby[-MAX_COMPARED:] if _end(other) > start]
        members = set_of[claim] = [claim]
        for other in nearby:
            if set_of[other] is not members and _overlap(claim.tensor, other.tensor):
                members += set_of[other]
                set_of.update(dict.fromkeys(set_of[other], members))
        nearby.append(claim)
    sets = {id(members): members for members in set_of.values() if len(members) > 1}
    return claims, list(sets.values())


async def check_agreement(source: Source, aliases: list[Claim]) -> None:
    """Raise unless each of these claims would hold its stored values once all were filled."""
    base = min(claim.tensor.data_ptr() for claim in aliases) // 16 * 16  # aligned for any dtype
    memory = torch.empty(max(map(_end, aliases)) - base, dtype=torch.uint8, device="cpu").numpy()
    trials, mirrors = [], []
    for read in (read for claim in aliases for read in claim.reads):
        values = torch.empty(read.tensor.shape, dtype=read.tensor.dtype, device="cpu")
        trials.append(TensorRead(read.version, read.entry, read.region, values))
        mirrors.append(_as_array(read.tensor, memory.ctypes.data - base))
    await source.peek(trials)
    stored = [_as_array(trial.tensor) for trial in trials]
    for mirror, array in zip(mirrors, stored, strict=True):
        mirror[...] = array
    if not all(map(np.array_equal, mirrors, stored)):
        names = sorted({entry_name(claim.path) for claim in aliases})
        raise InvalidValueError(
            f"the destinations {listed(names, 8)} share memory, as tied weights do, but their "
            "stored values differ. Untie them, or leave out the one that you do not want."
        )


def _end(claim: Claim) -> int:
    return claim.tensor.data_ptr() + reach(claim.tensor)


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two tensors share an element. Column views of one buffer interleave, but do not."""
    try:
        return np.shares_memory(_as_array(first), _as_array(second), 100_000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _as_array(tensor: torch.Tensor, shift: int = 0) -> np.ndarray:
    """Return an array with the tensor's strides, at its address plus `shift`. It owns nothing."""
    interface = {
        "version": 3,
        "typestr": f"<u{tensor.itemsize}" if tensor.itemsize <= 8 else f"|V{tensor.itemsize}",
        "data": (tensor.data_ptr() + shift, False),
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
