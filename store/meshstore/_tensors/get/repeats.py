"""Remembers gets, so that a generator's next get into the same tensors goes straight to the copy.

Unwrapping and matching take some tens of microseconds for each tensor, which is as long as the copy
for tensors under a megabyte. So a get whose reads all went straight into the caller's memory is
remembered under its `Fingerprint`. A later get with an equal fingerprint, of a version with the
same `Contents`, would pass the same checks and make the same reads.

The remembered reads hold raw addresses, and keep no tensor alive. Writing to them is safe because
the addresses are part of the fingerprint, which was just taken from tensors that the caller holds.
"""

import weakref
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from msgspec import Struct

from meshstore._tensors.dtensor.tensors import gathered_parameters, plain_shares
from meshstore_core.caches import BoundedCache
from meshstore_core.planner.contents import Contents
from meshstore_core.schema import Path

from .snapshot import CACHED_BYTES, Prepared

# What the checks of a get look at in each local tensor. The address must come first.
_FACTS = (
    torch.Tensor.data_ptr,
    torch.Tensor.stride,
    torch.Tensor.is_conj,
    torch.Tensor.is_neg,
    attrgetter("shape", "dtype", "is_cpu"),
)


class _RepeatKey(Struct, frozen=True, cache_hash=True, gc=False):
    call: tuple[object, ...]
    addresses: tuple[object, ...]


class Fingerprint(NamedTuple):
    """Everything about a destination that the checks of a get depend on."""

    key: _RepeatKey
    facts: list[object]  # what is compared but need not be hashed
    tensors: list[torch.Tensor]  # this rank's local tensors
    specs: list[Any]  # objects whose ids are among the facts
    meshes: list[Any]


class Repeat(NamedTuple):
    """A remembered get: the reads that it made, and the conditions under which they apply."""

    contents: Contents
    root: Path
    reads: Prepared
    facts: list[object]
    specs: list[Any]  # kept, so that no other object can have their ids
    meshes: list["weakref.ref[Any]"]


_repeats = BoundedCache[_RepeatKey, Repeat](CACHED_BYTES)


def fingerprint(call: tuple[object, ...] | None, values: list[torch.Tensor]) -> Fingerprint | None:
    """Fingerprint a destination, or return None if its tensors need the full checks every time.

    `call` has the get's other arguments, from `Destination.repeat_key`.
    """
    if not call or gathered_parameters():
        return None
    shares = plain_shares(values)
    if shares is None:
        return None
    tensors, specs, meshes = shares
    try:
        addresses, *facts = (tuple(map(fact, tensors)) for fact in _FACTS)
        storage_sizes = [tensor.untyped_storage().nbytes() for tensor in tensors]
    except RuntimeError:  # as for a sparse tensor, which the full checks then report
        return None
    ids = list(map(id, chain(specs, meshes)))
    kinds = list(map(type, values))
    key = _RepeatKey(call, addresses)
    return Fingerprint(key, [facts, storage_sizes, ids, kinds], tensors, specs, meshes)


def recall(now: Fingerprint | None) -> Repeat | None:
    """Return the remembered get that has this fingerprint, if there is one."""
    if now is None:
        return None
    repeat = _repeats.get(now.key)
    if repeat is None or repeat.facts != now.facts:
        return None
    if any(mesh() is None for mesh in repeat.meshes):  # another mesh may have its id by now
        return None
    return repeat


def remember(now: Fingerprint, contents: Contents, root: Path, reads: Prepared) -> None:
    distinct = {id(mesh): mesh for mesh in now.meshes}
    meshes = list(map(weakref.ref, distinct.values()))
    repeat = Repeat(contents, root, reads, now.facts, now.specs, meshes)
    _repeats.put(now.key, repeat, contents.nbytes + 1000 * len(now.tensors))
