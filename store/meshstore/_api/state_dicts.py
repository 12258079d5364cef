"""State dicts as one value, and views."""

from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

import torch

from meshstore_core.errors import InvalidValueError
from meshstore_core.schema import label

from .._arguments import DEFAULT_STORE, check_key, check_store_name
from .._get.get import GetRequest, get_values
from .._get.matching import Destination, Strictness
from .._get.names import EntryName, NameMapping
from .._put.put import PutOptions, put_values
from .._values.tree import Stateful
from .clients import registered


async def put_state_dict(
    state_dict: Mapping[Any, Any] | None,
    key: str,
    store_name: str = DEFAULT_STORE,
    direct_rdma: bool = False,
    transfer_dtype: torch.dtype | None = None,
    *,
    preserve_dtype_keys: Iterable[str] = (),
    delta: bool = False,
    version: int | None = None,
    keep: int = 1,
    writers: int | None = None,
) -> int:
    """Store a state dict, or this rank's part of one, as one version. Returns its number.

    `transfer_dtype` casts floating tensors as they are copied, apart from scalars and the names
    (or globs) in `preserve_dtype_keys`. With `direct_rdma`, a later `state_dict=None` puts the
    same tensors again, cast as before. With `delta`, another host that has read the previous
    version fetches only what changed.
    """
    key, store_name = check_key(key), check_store_name(store_name)
    if isinstance(preserve_dtype_keys, Iterator):  # it may be needed again
        preserve_dtype_keys = list(preserve_dtype_keys)
    if direct_rdma and state_dict is None:
        earlier = registered.get(store_name, {})
        state_dict, dtype, preserved = earlier.get(key, (None, None, ()))
        transfer_dtype = transfer_dtype or dtype
        preserve_dtype_keys = preserve_dtype_keys or preserved
    options = PutOptions(
        version,
        keep,
        writers,
        is_state_dict=True,
        delta=bool(delta),
        transfer_dtype=transfer_dtype,
        preserve_dtype_keys=preserve_dtype_keys,
    )
    [number] = await put_values(store_name, {key: state_dict}, options)
    if direct_rdma:
        registered.setdefault(store_name, {})[key] = state_dict, transfer_dtype, preserve_dtype_keys
    return number


async def get_state_dict(
    key: str,
    user_state_dict: Mapping[Any, Any] | Stateful | None = None,
    strict: Strictness = True,
    store_name: str = DEFAULT_STORE,
    direct_rdma: bool = False,
    *,
    mapping: NameMapping | None = None,
    version: int | None = None,
) -> Any:
    """Read one version of a state dict: anew, or into a state dict or a live object.

    Each rank calls it for itself, and reads only its own shards. docs/state-dicts.md has the rules
    for modules, optimizers and names.

    Args:
        user_state_dict: What to fill. It may be, or hold, modules, optimizers and other objects
            with `state_dict` and `load_state_dict`. None or `{}` reads whole tensors to the CPU.
        strict: With True, both sides must have the same names. With "destination", the store may
            have more. With False, either may, and there is a warning if both do.
        direct_rdma: Changes nothing.
        mapping: For a destination's name, the stored name, `Concat`, `Stack`, `Slice` or `Pad`
            that makes it. It is a dict, or a function that may return None.

    Returns:
        The filled state dict.

    Raises:
        MismatchError: The names differ by more than `strict` allows. Nothing was written.
    """
    key = check_key(key)
    if mapping is not None and user_state_dict is None:
        raise InvalidValueError(f"{label(key)}: mapping= names a destination's entries; pass one")
    want = GetRequest(key, is_state_dict=True)
    # As in TorchStore, an empty dict is no destination.
    is_empty = isinstance(user_state_dict, Mapping) and not len(user_state_dict.keys())
    if user_state_dict is not None and not is_empty:
        strictness: Strictness = "destination" if strict == "destination" else bool(strict)
        want.container = Destination(
            key, user_state_dict, is_state_dict=True, strict=strictness, mapping=mapping
        )
    return (await get_values(store_name, [want], version))[0]


@asynccontextmanager
async def view(
    key: str,
    *,
    entry: EntryName | None = None,
    version: int | None = None,
    store_name: str = DEFAULT_STORE,
) -> AsyncIterator[Any]:
    """The whole value, with no copy of any tensor that lies in one piece on this host.

    Writing to it never changes the store. Its bytes are held until its last tensor dies.
    """
    yield (
        await get_values(store_name, [GetRequest(check_key(key), entry=entry)], version, view=True)
    )[0]
