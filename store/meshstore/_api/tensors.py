"""Put and get."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from meshstore_core.errors import InvalidTypeError
from meshstore_core.planner.slices import TensorSlice, slice_layout
from meshstore_core.schema import label

from .._arguments import DEFAULT_STORE, check_key, check_keys
from .._get.get import GetRequest, get_values
from .._get.matching import Destination
from .._get.names import EntryName
from .._put.put import PutOptions, put_values
from .._values.tree import is_stateful, walk


async def put(
    key: str,
    value: object,
    store_name: str = DEFAULT_STORE,
    *,
    tensor_slice_spec: TensorSlice | None = None,
    version: int | None = None,
    keep: int = 1,
    writers: int | None = None,
) -> int:
    """Store a tensor, this rank's shard of a DTensor, or any picklable object.

    Returns the number of the version that the value is part of. The version appears once its
    parts cover every element and, with `writers`, once that many ranks have put. The newest
    `keep` versions stay. A rank that may skip a put must pass `version`.
    """
    options = PutOptions(version, keep, writers, tensor_slice_spec)
    return (await put_values(store_name, {check_key(key): value}, options))[0]


async def put_batch(
    entries: Mapping[str, object],
    store_name: str = DEFAULT_STORE,
    *,
    version: int | None = None,
    keep: int = 1,
    writers: int | None = None,
) -> dict[str, int]:
    """Store several keys, which appear together. Returns each key's version."""
    if not isinstance(entries, Mapping):
        raise InvalidTypeError(f"put_batch takes a dict of key to value, got {entries!r:.80}")
    values = dict(entries)
    versions = await put_values(store_name, values, PutOptions(version, keep, writers))
    return dict(zip(values, versions, strict=True))


async def get(
    key: str,
    inplace_tensor: Any = None,
    tensor_slice_spec: TensorSlice | None = None,
    store_name: str = DEFAULT_STORE,
    *,
    entry: EntryName | None = None,
    version: int | None = None,
) -> Any:
    """Read the newest version of a key, or `version`, or one `entry` of a state dict.

    Fills and returns `inplace_tensor`: a DTensor gets this rank's shard, whatever the layout
    that was put. Without it, returns the whole value anew, with tensors on the CPU.
    `tensor_slice_spec` narrows either to a box.
    """
    key, spec = check_key(key), tensor_slice_spec
    box = None if spec is None else slice_layout(spec, label(key))
    want = _want(key, inplace_tensor)
    if box is not None and want.container:
        raise InvalidTypeError(f"{label(key)}: tensor_slice_spec goes with a tensor only")
    want.box, want.entry = box, entry
    return (await get_values(store_name, [want], version))[0]


async def get_batch(
    keys: Iterable[str] | Mapping[str, Any],
    store_name: str = DEFAULT_STORE,
    *,
    version: int | None = None,
) -> dict[str, Any]:
    """Read several keys at one moment: a list, or a dict of key to destination or None."""
    names = check_keys(keys)
    destinations = keys if isinstance(keys, Mapping) else {}
    wants = [_want(key, destinations.get(key)) for key in names]
    return dict(zip(names, await get_values(store_name, wants, version), strict=True))


def _want(key: str, destination: object) -> GetRequest:
    if destination is None or isinstance(destination, torch.Tensor):
        return GetRequest(key, destination)
    is_container = type(destination) in (list, tuple, dict, OrderedDict) or is_stateful(destination)
    if is_container and any(
        isinstance(e, torch.Tensor) or is_stateful(e) for e in walk(destination)
    ):
        return GetRequest(key, container=Destination(key, destination, is_state_dict=False))
    hint = "; pass store_name by keyword" if isinstance(destination, str) else ""
    raise InvalidTypeError(
        f"{label(key)}: the destination must be a tensor, a DTensor or None, "
        f"not a {type(destination).__name__}{hint}"
    )
