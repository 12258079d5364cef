"""`put_state_dict` and `get_state_dict`, and `view`, which reads without copying."""

from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

import torch

from meshstore._arguments import DEFAULT_STORE, check_key, check_store_name
from meshstore._state.destination import Destination
from meshstore._state.entries import flat_entries
from meshstore._state.matching import Strictness
from meshstore._state.objects import Stateful
from meshstore._tensors.get.get import GetRequest, get_values
from meshstore._tensors.get.names import EntryName, NameMapping
from meshstore._tensors.put.put import PutOptions, put_values
from meshstore_core.errors import InvalidValueError
from meshstore_core.schema import label

from .clients import registered


async def put_state_dict(
    state_dict: Mapping[Any, Any] | Stateful | None,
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
    """Store a state dict, or this rank's part of one, as one version of one key.

    **If the model is sharded, every rank must call it** with its own `state_dict()`. Each rank
    copies only its own shards, uses no collective, and returns without waiting for the others. The
    version appears when all the shards have arrived, so readers never see a mix of two steps. A
    state dict without sharded entries is complete as it is, so one rank is enough. If several ranks
    put it, as under DDP, each rank's n-th put belongs to the same version.

    **What several ranks put under one name must be equal**, and every byte is compared. If it is
    not, the put raises and that version is refused. So give per-rank state a different name on each
    rank. A norm layer's running statistics may differ, and the lowest rank's are kept.

    **If ranks have different entries, as pipeline stages and experts do, pass `writers`**, or use
    `meshstore.sync.Publisher`. Otherwise a version waits for the ranks that have put the key before
    in this job, and for those of a mesh whose "pp", "pipeline", "stage", "ep" or "expert" dim the
    DTensors leave out. So only `writers` protects a key's first version, also after a delete or a
    restart: a reader can take it until the put of a stage that the store could not know of raises.

    A refused version is withdrawn even if it had appeared or is pinned. Its puts still count as
    that step, so the next needs no `version`. Late parts are checked for a job's last 32 versions.

    The nesting and the plain values come back as they were put, and tied tensors are stored once.
    In a program without an event loop, call `meshstore.sync.put_state_dict`, which blocks.

    Args:
        state_dict: A dict, nested or flat, of tensors, DTensors and other values, as for `put`:
            whatever `dcp.save` accepts. A module, an optimizer or any other object with
            `state_dict`, alone or in that dict, is stored as its state.
        key: The key to put it under. It counts as one key for `keys`, `stat` and `delete`.
        store_name: The store to put it in.
        direct_rdma: For TorchStore's programs. The data is still copied into the store, but the
            state dict is remembered: a later call with `state_dict=None` and `direct_rdma=True`
            puts the same tensors again, cast as before.
        transfer_dtype: Cast floating tensors to this dtype during the copy, with no second model in
            memory. It never widens a tensor, and leaves alone 0-dim tensors and the scales of
            quantized weights.
        preserve_dtype_keys: Entries that `transfer_dtype` must not cast, as dotted names, endings
            of dotted names, or globs.
        delta: Let another host that has read the previous version fetch only what has changed. That
            host needs a volume of its own, and both sides keep the previous version in memory.
        version: The version's number, such as the training step. It must be higher than the key's
            earlier numbers, and the same on all ranks. By default versions count up from 1. Pass it
            if a rank may skip a put: see `put`.
        keep: How many of the key's newest versions to keep.
        writers: The number of ranks that put, usually the world size. The version waits for all of
            them, and unites their entries. With 1, an unsharded state dict is a version by itself,
            whatever other ranks put, and the last put wins.

    Returns:
        The number of the version that the state dict is part of. That version may still be waiting
        for other ranks.

    Raises:
        ConflictError: `version` was used before or is too low, the ranks disagree on an entry's
            shape, dtype or values, or this rank brings new entries to a version that has already
            appeared.
        InvalidValueError: `transfer_dtype` would turn a finite value into inf.
        InvalidTypeError: `transfer_dtype` is an 8-bit float, which needs a scale.
        StoreFullError: The volume has no room, or this rank is more than 16 versions ahead of
            another.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> await ts.put_state_dict(
        ...     model.state_dict(), "policy", version=100, transfer_dtype=torch.bfloat16
        ... )
        100

        Every rank of a pipeline puts its own stage:

        >>> import torch.distributed as dist
        >>> stage = {f"layers.{dist.get_rank()}.weight": torch.ones(2, 2)}
        >>> await ts.put_state_dict(stage, "pipeline", version=100, writers=dist.get_world_size())
        100
    """
    key, store_name = check_key(key), check_store_name(store_name)
    if isinstance(preserve_dtype_keys, Iterator):  # `direct_rdma` may read it a second time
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
        flatten=flat_entries,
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
    """Read one version of a state dict, either anew or into a module, an optimizer or a dict.

    Each rank calls it for itself and reads only its own shards, however the writer was sharded. It
    uses no collective, so ranks that must all read the same version should pass the same `version`
    (see `pin`) or use `meshstore.sync.Follower`. The one exception is a new optimizer whose state
    is quantized or is not shaped like its parameters: it takes a trial step, which may use
    collectives, so all ranks must make that call.

    Names and shapes are checked before anything is written. Only an object's own `load_state_dict`
    or load hook runs last, and if that refuses, the other entries stay filled. To read one subtree,
    such as the model out of a whole training state, use `get` with `entry="model"`, or pass
    `{"model": model}` here with `strict="destination"`. In a program without an event loop, call
    `meshstore.sync.get_state_dict`, which blocks.

    Args:
        key: The key to read.
        user_state_dict: The destination. It may be a state dict, or a module, an optimizer or any
            other object with `state_dict` and `load_state_dict`, or a dict that holds such objects.
            Pass the module itself if it has load hooks, so that they run. Plain values in a dict,
            such as a step count, are replaced. With None or `{}`, whole tensors are read to the
            CPU.
        strict: With True, both sides must have the same names. With `"destination"`, the store may
            have more. With False, either side may have more, and entries that the store lacks keep
            their values; there is a `MismatchWarning` if nothing matches or both sides have names
            left over.
        store_name: The store to read from.
        direct_rdma: Accepted for TorchStore's programs. It has no effect.
        mapping: Says where the destination's entries come from if the names differ. It is a dict or
            a function from a destination's name to a stored name, or to a `Concat`, `Stack`,
            `Slice` or `Pad` of stored names. Entries that it leaves out, or maps to None, keep
            their own names.
        version: The version to read; by default the newest complete one.

    Returns:
        The filled state dict, or a new one if there is no destination.

    Raises:
        NotFoundError: There is no such key or version, or the version is still waiting for some
            ranks.
        MismatchError: The names differ by more than `strict` allows. Nothing was written.
        InvalidValueError: A tensor has the wrong shape, a cast would overflow, or tensors that
            share memory have different stored values. Nothing was written.
        InvalidTypeError: The key does not hold a state dict, or a dtype cannot be cast.

    Example:
        >>> trained = torch.nn.Linear(4, 2)
        >>> await ts.put_state_dict({"model": trained.state_dict(), "step": 100}, "training")
        1
        >>> model = torch.nn.Linear(4, 2)
        >>> state = {"model": model, "step": 0}
        >>> _ = await ts.get_state_dict("training", state)
        >>> state["step"], torch.equal(model.weight, trained.weight)
        (100, True)

        One entry, under another name:

        >>> head = {"head.bias": torch.zeros(2)}
        >>> names = {"head.bias": "model.bias"}
        >>> _ = await ts.get_state_dict("training", head, strict="destination", mapping=names)
        >>> torch.equal(head["head.bias"], trained.bias)
        True
    """
    key = check_key(key)
    if mapping is not None and user_state_dict is None:
        raise InvalidValueError(
            f"{label(key)}: mapping= says how to fill a destination, but there is none; pass the "
            "module or state dict to fill as the second argument"
        )
    request = GetRequest(key, is_state_dict=True)
    # As in TorchStore, an empty dict means that there is no destination.
    is_empty = isinstance(user_state_dict, Mapping) and not len(user_state_dict.keys())
    if user_state_dict is not None and not is_empty:
        strictness: Strictness = "destination" if strict == "destination" else bool(strict)
        request.container = Destination(
            key, user_state_dict, is_state_dict=True, strict=strictness, mapping=mapping
        )
    return (await get_values(store_name, [request], version))[0]


@asynccontextmanager
async def view(
    key: str,
    *,
    entry: EntryName | None = None,
    version: int | None = None,
    store_name: str = DEFAULT_STORE,
) -> AsyncIterator[Any]:
    """Give access to a key's whole value, without copying it where that is possible.

    Any process may call it alone, in an `async with` block. The tensors are whole and on the CPU.
    One that is stored in one piece on this host is mapped from shared memory. One that was put as
    several shards, or is on another host, is copied.

    Writing to the tensors never changes the store. A tensor that you keep after the block stays
    valid, but until it is freed, the store cannot reuse the memory of the put that it came from.

    Args:
        key: The key to read.
        entry: View only this entry or subtree of a state dict, as for `get`.
        version: The version to view; by default the newest complete one.
        store_name: The store to read from.

    Yields:
        The value, as `get` would return it.

    Raises:
        NotFoundError: There is no such key, entry or complete version.

    Example:
        >>> await ts.put_state_dict({"weight": torch.ones(1000, 1000)}, "policy")
        1
        >>> async with ts.view("policy") as state:
        ...     print(state["weight"].sum())
        tensor(1000000.)
    """
    request = GetRequest(check_key(key), entry=entry)
    yield (await get_values(store_name, [request], version, view=True))[0]
