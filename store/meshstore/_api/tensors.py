"""`put` and `get`, for one key or for a batch of keys."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from meshstore._arguments import DEFAULT_STORE, check_key, check_keys
from meshstore._state.destination import Destination
from meshstore._state.objects import is_stateful
from meshstore._tensors.get.get import GetRequest, get_values
from meshstore._tensors.get.names import EntryName
from meshstore._tensors.put.put import PutOptions, put_values
from meshstore._tensors.values.tree import walk
from meshstore_core.errors import InvalidTypeError
from meshstore_core.planner.slices import TensorSlice, slice_layout
from meshstore_core.schema import label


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
    """Store a tensor, this rank's shard of a DTensor, or any picklable object under a key.

    **For a sharded DTensor, every rank of its mesh must call `put`.** Each rank copies only its own
    shard, uses no collective, and returns without waiting for the others. The new version appears
    when the shards cover the whole tensor. Until then, readers get the previous version.

    A plain tensor, an object or a fully replicated DTensor is complete as it is, so one process
    puts it. If several do, each put makes a version and the last one wins, unless they pass the
    same `version`. **What several ranks put under one name of one version must be equal**, and
    every byte is compared. A DTensor's placements are believed within its own mesh.

    Parts are matched within one *job*: the default process group, or else the actor's proc mesh.
    Each restart under torchrun is a new job. Without gloo, the store tells that by the nodes'
    clocks, which must agree to within the time from a worker's start to its first put.

    The value has been copied when the call returns, so you may change it at once. In a program
    without an event loop, call `meshstore.sync.put`, which blocks.

    Args:
        key: Any string of up to 4,096 bytes in UTF-8, including the empty string.
        value: A DTensor, a dense tensor of any dtype and stride on the CPU or an accelerator, or a
            picklable object. Tensors in dicts, lists and tuples are stored as tensors, not pickled.
            An object that is not plain data can be read only with `allow_pickle`: see `connect`.
            Of a view, only its own elements are stored. The shape, dtype and sharding may differ
            from those of the previous version.
        store_name: The store to put it in.
        tensor_slice_spec: Says that `value`, a plain tensor, is this block of a larger tensor. Use
            it for shards that are not DTensors.
        version: The version's number, such as the training step. It must be higher than the key's
            earlier numbers, and the same on all ranks. By default versions count up from 1, and
            each rank's n-th put of the key joins the other ranks' n-th. So **pass `version` if a
            rank may skip a put**, or its next shard is taken for the step that it skipped. It is
            also needed after a rank's put has failed, and for shards from a process that is neither
            in a process group nor a Monarch actor.
        keep: How many of the key's newest versions to keep. Older ones are dropped as soon as
            nobody pins or reads them.
        writers: Hold the version back until this many ranks have put. It is needed where ranks put
            different entries, as pipeline stages do: see `put_state_dict`.

    Returns:
        The number of the version that the value is part of. That version may still be waiting for
        other ranks.

    Raises:
        ConflictError: `version` was used before or is too low, the ranks disagree on the shape,
            dtype or values, or this rank's last put of a shard failed and this one has no
            `version`.
        StoreFullError: The volume has no room (an overwrite needs room for the old version and the
            new one), or this rank is more than 16 versions ahead of another.

    Example:
        >>> await ts.put("bias", torch.zeros(3))
        1
        >>> await ts.put("config", {"lr": 0.1, "name": "first run"})
        1

        Every rank of a process group runs these lines, and so puts its own rows:

        >>> import torch.distributed as dist
        >>> from torch.distributed.device_mesh import init_device_mesh
        >>> from torch.distributed.tensor import Shard, distribute_tensor
        >>> mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        >>> rows = distribute_tensor(torch.ones(8, 4), mesh, [Shard(0)])
        >>> await ts.put("weight", rows, version=100)
        100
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
    """Store several keys in one call. Their new versions appear together.

    It is called by the same ranks as `put`. If any value is sharded, every rank of that mesh must
    put the batch, and none of its keys appears until all of them are complete. The other values of
    such a batch must be equal on all ranks.

    Args:
        entries: A dict from key to value. Each value may be anything that `put` takes.
        store_name: The store to put them in.
        version: The number of every key's new version, as for `put`.
        keep: How many of each key's newest versions to keep.
        writers: Hold the versions back until this many ranks have put. It counts the ranks whose
            batches share a key. If the ranks have wholly different names, use `put_state_dict`.

    Returns:
        A dict from each key to the number of its new version.

    Raises:
        ConflictError: A value does not fit its version or its key's earlier versions, as for `put`.
        StoreFullError: The volume has no room for the whole batch, or this rank is more than 16
            versions ahead of another.

    Example:
        >>> await ts.put_batch({"tokens": torch.arange(4), "reward": 0.5})
        {'tokens': 1, 'reward': 1}
    """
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
    """Read a key's value, either as a new object or into a tensor that you already have.

    Any process may call it alone, as it uses no collective. To fill a sharded DTensor, each rank
    calls it and receives only its own shard, whatever mesh and placements the value was put with.

    One call always reads one version, but two ranks that each ask for the newest may get different
    ones while a writer is at work. To keep them in step, use `meshstore.sync.Follower`, or `pin` a
    version and pass it to all of them. A get does not wait for a key to appear; `wait` does.

    In a program without an event loop, call `meshstore.sync.get`, which blocks.

    Args:
        key: The key to read. As in TorchStore, `"training/model.bias"` reads that entry of the
            state dict `"training"`, if no key has that name.
        inplace_tensor: The destination: a tensor or DTensor to fill; or a module, or a dict, list
            or tuple of tensors, with exactly the stored names. **A tensor may be a view**, such as
            a slice or a transpose of a larger tensor, and then only the view's elements are
            written. It must have the stored global shape. Its dtype may differ if both dtypes are
            floating. With None, the whole value is returned, with new tensors on the CPU.
        tensor_slice_spec: Read only this block of the stored tensor. A destination must then be a
            plain tensor of the block's shape.
        store_name: The store to read from.
        entry: Read only this entry of a state dict, as if it were the whole value. It is a dotted
            name such as `"model.bias"`, or a path such as `("model", "bias")`. **It may name a
            whole subtree**, such as `"model"`, or the start of flat names such as `"model.bias"`
            if no other weights lie beside those.
        version: The version to read; by default the newest complete one.

    Returns:
        The filled destination, or the new value if there is no destination.

    Raises:
        NotFoundError: There is no such key, entry or version, or the version is still waiting for
            some ranks, which the message lists. It is a `KeyError`.
        DataLostError: The version's bytes were lost with a volume.
        MismatchError: The destination is a module or container whose names differ from the stored
            ones. `get_state_dict` has `strict` and `mapping` for that.
        InvalidValueError: The destination has the wrong shape. Nothing was written to it.
        InvalidTypeError: The stored dtype cannot be cast to the destination's. Nothing was written.

    Example:
        >>> await ts.put("weight", torch.tensor([[1.0, 2.0], [3.0, 4.0]]))
        1
        >>> await ts.get("weight")
        tensor([[1., 2.],
                [3., 4.]])

        Into a view:

        >>> fused = torch.zeros(2, 4)
        >>> _ = await ts.get("weight", fused[:, 2:])
        >>> fused
        tensor([[0., 0., 1., 2.],
                [0., 0., 3., 4.]])

        Into a DTensor. Every rank runs these lines, and so reads its own columns:

        >>> import torch.distributed as dist
        >>> from torch.distributed.device_mesh import init_device_mesh
        >>> from torch.distributed.tensor import Shard, distribute_tensor
        >>> mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        >>> columns = distribute_tensor(torch.zeros(2, 2), mesh, [Shard(1)])
        >>> _ = await ts.get("weight", columns)
        >>> columns.full_tensor()
        tensor([[1., 2.],
                [3., 4.]])

        One tensor of a state dict, and a subtree:

        >>> await ts.put_state_dict({"model": {"bias": torch.ones(2)}, "step": 7}, "training")
        1
        >>> await ts.get("training", entry="model.bias")
        tensor([1., 1.])
        >>> await ts.get("training", entry="model")
        {'bias': tensor([1., 1.])}
    """
    key, spec = check_key(key), tensor_slice_spec
    box = None if spec is None else slice_layout(spec, label(key))
    request = _request(key, inplace_tensor)
    if box is not None and request.container:
        raise InvalidTypeError(
            f"{label(key)}: with tensor_slice_spec, the destination must be a single tensor or None"
        )
    request.box, request.entry = box, entry
    return (await get_values(store_name, [request], version))[0]


async def get_batch(
    keys: Iterable[str] | Mapping[str, Any],
    store_name: str = DEFAULT_STORE,
    *,
    version: int | None = None,
) -> dict[str, Any]:
    """Read several keys as they all were at one moment.

    Any process may call it alone. It is faster than a `get` for each key, and never sees only some
    of the keys of a `put_batch`.

    Args:
        keys: A list of keys, or a dict from key to destination. A destination is anything that
            `get` can fill, or None for a new value.
        store_name: The store to read from.
        version: The version to read of every key; by default each key's newest.

    Returns:
        A dict from each key to its filled destination or new value.

    Raises:
        NotFoundError: One of the keys is missing, or lacks that version. Nothing was written.

    Example:
        >>> _ = await ts.put_batch({"tokens": torch.arange(4), "reward": 0.5})
        >>> await ts.get_batch(["tokens", "reward"])
        {'tokens': tensor([0, 1, 2, 3]), 'reward': 0.5}
        >>> tokens = torch.zeros(4, dtype=torch.int64)
        >>> _ = await ts.get_batch({"tokens": tokens, "reward": None})
        >>> tokens
        tensor([0, 1, 2, 3])
    """
    names = check_keys(keys)
    destinations = keys if isinstance(keys, Mapping) else {}
    requests = [_request(key, destinations.get(key)) for key in names]
    return dict(zip(names, await get_values(store_name, requests, version), strict=True))


def _request(key: str, destination: object) -> GetRequest:
    if destination is None or isinstance(destination, torch.Tensor):
        return GetRequest(key, destination)
    is_container = type(destination) in (list, tuple, dict, OrderedDict) or is_stateful(destination)
    if is_container and any(
        isinstance(e, torch.Tensor) or is_stateful(e) for e in walk(destination)
    ):
        return GetRequest(key, container=Destination(key, destination, is_state_dict=False))
    type_name = type(destination).__name__
    if is_container:
        type_name += " with no tensor in it"
    elif isinstance(destination, str):
        type_name += ". If that is a store's name, pass it as store_name="
    raise InvalidTypeError(
        f"{label(key)}: the destination must be a tensor, a DTensor, a dict, list or tuple of "
        f"them, or None; got {type_name}"
    )
