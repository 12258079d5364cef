"""Lets a get that repeats an earlier one go straight to its copy.

A generator gets the same names into the same tensors at every step. Unwrapping and matching them
takes Python some tens of microseconds each, which for tensors of under a megabyte is as long as the
copy. So a get whose reads all went straight into the caller's memory leaves them here, under a
fingerprint of everything that its checks looked at. A later get with an equal fingerprint, of a
version with the same contents, would pass those checks and make those reads.

Nothing here keeps a tensor alive. The addresses are safe to write to because they are part of the
fingerprint, which was just taken from tensors that the caller holds.
"""

import weakref
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from msgspec import Struct

from meshstore_core.caches import BoundedCache
from meshstore_core.planner.contents import Contents
from meshstore_core.schema import Path

from .._dtensor.fsdp import gathered_parameters
from .._dtensor.tensors import plain_shares
from .snapshot import CACHED_BYTES, Prepared

_FACTS = (
    torch.Tensor.data_ptr,
    torch.Tensor.stride,
    torch.Tensor.is_conj,
    torch.Tensor.is_neg,
    attrgetter("shape", "dtype", "is_cpu"),
)


class _Key(Struct, frozen=True, cache_hash=True, gc=False):
    call: tuple[object, ...]
    addresses: tuple[object, ...]


class Fingerprint(NamedTuple):
    key: _Key
    facts: list[object]  # the rest, which is compared but need not be hashed
    tensors: list[torch.Tensor]  # this rank's plain ones
    specs: list[Any]  # objects whose ids are among the facts
    meshes: list[Any]


class Repeat(NamedTuple):
    contents: Contents
    root: Path
    reads: Prepared
    facts: list[object]
    specs: list[Any]  # kept, so that no other object can have their ids
    meshes: list["weakref.ref[Any]"]


_repeats = BoundedCache[_Key, Repeat](CACHED_BYTES)


def fingerprint(call: tuple[object, ...], values: list[torch.Tensor]) -> Fingerprint | None:
    """`call` is all about the get but its tensors. None if any tensor needs more than a look."""
    if (found := plain_shares(values)) is None or gathered_parameters():
        return None
    tensors, specs, meshes = found
    try:
        addresses, *facts = (tuple(map(fact, tensors)) for fact in _FACTS)
        held = [tensor.untyped_storage().nbytes() for tensor in tensors]
    except RuntimeError:  # sparse, say; the usual checks will name it
        return None
    ids = list(map(id, chain(specs, meshes)))
    kinds = list(map(type, values))
    return Fingerprint(_Key(call, addresses), [facts, held, ids, kinds], tensors, specs, meshes)


def recall(now: Fingerprint) -> Repeat | None:
    found = _repeats.get(now.key)
    is_same = (
        found and found.facts == now.facts and all(mesh() is not None for mesh in found.meshes)
    )
    return found if is_same else None


def remember(now: Fingerprint, contents: Contents, root: Path, reads: Prepared) -> None:
    meshes = list(map(weakref.ref, {id(mesh): mesh for mesh in now.meshes}.values()))
    repeat = Repeat(contents, root, reads, now.facts, now.specs, meshes)
    _repeats.put(now.key, repeat, contents.nbytes + 1000 * len(now.tensors))
