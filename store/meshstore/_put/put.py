"""The entry point of every put: `put`, `put_batch` and `put_state_dict` all call `put_values`.

Each rank takes these steps by itself. There is no collective, and no rank waits for another.

1. Describe (`_describe`, which calls `Describer.describe` in `describe.py`). Each value is
   flattened into entries, and each tensor is unwrapped to this rank's local tensor and its layout.
   The result is an `Outgoing`: the value's schema, and the offset of each local tensor in the
   extent that it will be copied to.
2. Build the request (`_requests`). It names the writer, by job and rank, and says whether this is a
   whole value or a part that the controller must match with other ranks' parts.
3. Begin (`commit._begin`). The controller checks the part, and says which version it joins.
   Without `version=`, each rank's n-th put of a key joins the same version. A whole value with no
   `version=` skips this step, and is numbered when it commits.
4. Write (`Upload.write` in `upload.py`). The strategy picks a volume, which allocates one extent
   for each value under a lease. One copy plan then moves the tensors there, through shared memory
   on the same host and through a socket otherwise (see `_transports`). Tensors on a GPU, or that
   need a cast, pass through staging buffers.
5. Commit (`commit._commit`). One message tells the controller which extents hold the part. The
   leases are then released, and the put returns the version's number.

Readers see the version once its parts cover every element and, with `writers=`, that many ranks
have committed. That may be after this rank's put has returned. If a step fails, `_report_failure`
tells the controller, so that this rank's later puts still join the right versions.

Steps 1 and 2 run on the caller's thread, and the rest on the client's own event loop
(`_client/bridge.py`). Tensor bytes never pass through the controller. `_get/get.py` describes the
way back.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from meshstore_core.errors import InvalidValueError
from meshstore_core.messages.records import Writer
from meshstore_core.messages.to_controller import Abort, Put
from meshstore_core.planner.slices import TensorSlice, slice_layout, slice_rank
from meshstore_core.regions import Shape, box_region
from meshstore_core.schema import Path, label

from .._arguments import check_count, check_key, check_store_name, check_version, is_key
from .._client import bridge
from .._client.connection import new_ticket
from .._client.queries import default_writers, newest_version
from .._dtensor.jobs import process_group_identity
from .._dtensor.modes import plain_torch, profiler_range
from .._dtensor.tensors import describes_chunks, is_dtensor, simulated_ranks
from .._process import mesh_place, process_token
from .._transports.staging import Streams
from .._values.naming import NamingErrors
from .._values.tree import Flat, flatten, walk
from . import commit
from .describe import Describer, TransferCast
from .upload import Outgoing


def _as_value(key: str, value: object) -> Flat:
    return Flat(flatten(key, value, is_state_dict=False))


@dataclass(frozen=True)
class PutOptions:
    """The arguments of a put other than its values, as the public functions document them."""

    version: int | None
    keep: int
    writers: int | None
    slice_spec: TensorSlice | None = None
    is_state_dict: bool = False
    flatten: Callable[[str, object], Flat] = _as_value  # the state adapter's, for a state dict
    delta: bool = False
    transfer_dtype: object = None
    preserve_dtype_keys: object = ()
    writer: Writer | None = None  # the rank that these shards came from, if not this process
    check_replicas: bool = True  # False if the caller has compared the ranks' entries itself
    is_cache: bool = False  # whether the store may delete the key when a volume is full
    exact_dtype_paths: frozenset[Path] = frozenset()  # entries that `transfer_dtype` leaves alone


async def put_values(
    store_name: str, values: Mapping[str, object], options: PutOptions
) -> list[int]:
    """Put the values under their keys, and return the version that each one joined.

    Under `LocalTensorMode`, where one process simulates many ranks, this puts once for each of
    them.
    """
    with NamingErrors(values), profiler_range("meshstore::put"):
        return await _put(check_store_name(store_name), values, options) if values else []


def _tensors(values: Mapping[str, object]) -> Iterator[torch.Tensor]:
    """Yield the tensors in some values, including the parameters of modules."""
    for found in walk(values):
        if isinstance(found, torch.nn.Module):
            yield from found.parameters()
        elif isinstance(found, torch.Tensor):
            yield found


async def _put(store_name: str, values: Mapping[str, object], options: PutOptions) -> list[int]:
    puts: list[tuple[Put, list[Outgoing]]] = []
    ticket = 0
    try:
        # This must come before the first await, as it records the caller's CUDA streams.
        shares = _describe(values, options)
        if options.is_state_dict and options.writers is None:
            options = replace(options, writers=await bridge.run(default_writers(store_name)))
        puts = _requests(shares, options)
        if not puts:  # this rank is outside the mesh, so it has nothing to put
            return [await bridge.run(newest_version(store_name, key)) for key in values]
        while True:  # `puts` keeps those that are not done, for `_report_failure`
            ticket = new_ticket()
            versions = await commit.put(store_name, ticket, *puts[0])
            if len(puts) == 1:
                return versions
            del puts[0]
    except BaseException as error:
        if not isinstance(error, GeneratorExit):
            await _report_failure(store_name, ticket, puts, values, options)
        raise


def _describe(
    values: Mapping[str, object], options: PutOptions
) -> dict[int | None, list[Outgoing]]:
    """Describe the values once for each rank that this process acts as.

    The result has the single key None, unless `LocalTensorMode` simulates several ranks.
    """
    for key in values:
        check_key(key)
    spec, dtype = options.slice_spec, options.transfer_dtype
    box = None if spec is None else slice_layout(spec, label(next(iter(values))))
    cast = None
    if dtype is not None:
        cast = TransferCast(dtype, options.preserve_dtype_keys, options.exact_dtype_paths)
    trees = {key: options.flatten(key, value).nodes for key, value in values.items()}
    if cast is not None:
        for key, tree in trees.items():
            cast.warn_of_losses(key, tree)
    shares = {}
    for rank in simulated_ranks(n.value for tree in trees.values() for n in tree if n.kind is None):
        with plain_torch():
            describer = Describer(rank, cast)
            shares[rank] = [describer.describe(key, tree, box) for key, tree in trees.items()]
        streams = Streams(shard.tensor for value in shares[rank] for shard in value.shards)
        for value in shares[rank]:
            value.streams, value.delta = streams, options.delta
    return shares


def _requests(
    shares: dict[int | None, list[Outgoing]], options: PutOptions
) -> list[tuple[Put, list[Outgoing]]]:
    """Build each rank's request to the controller, paired with the values that it describes."""
    version = check_version(options.version)
    keep = check_count("keep", options.keep)
    writers = None if options.writers is None else check_count("writers", options.writers)
    puts = []
    for rank, outgoing in shares.items():
        meshes = _meshes(outgoing, writers)
        if meshes is None and not (outgoing := _inside_mesh(outgoing)):
            continue
        with plain_torch():
            writer = (options.writer or job_writer(rank)) or lone_writer(
                label(outgoing[0].item.key), meshes is not None, version, options.slice_spec
            )
        items = [value.item for value in outgoing]
        request = Put(writer, items, meshes, version, keep, writers, is_cache=options.is_cache)
        puts.append((request, outgoing))
        if meshes is None:  # a whole value is the same on every simulated rank
            break
    return puts


def _meshes(values: list[Outgoing], writers: int | None) -> tuple[Shape, ...] | None:
    """Return the shapes of the meshes that the values are sharded over.

    The controller counts a rank's puts separately for each such set of meshes. None means that
    nothing is sharded, so each value is a whole version. With `writers=` the result is empty: the
    values are parts in any case, and their meshes may differ between ranks, as between pipeline
    stages.
    """
    if writers is not None:
        return ()
    schemas = {value.schema for value in values}
    layouts = (group.layout for schema in schemas for group in schema.groups)
    return tuple(sorted({each.mesh_shape for each in layouts if each.is_sharded})) or None


def _inside_mesh(values: list[Outgoing]) -> list[Outgoing]:
    """Return unsharded values as they are, or nothing if this rank is outside all their meshes."""
    if all(None not in value.item.coordinates for value in values):
        return values
    if all(value.item.coordinates and not value.nbytes for value in values):
        return []
    outside = next(value.item.key for value in values if None in value.item.coordinates)
    raise InvalidValueError(
        f"{label(outside)}: this rank is outside the mesh of some entries, so it does not have the "
        "whole value. Pass writers=N on each of the N ranks that put, to combine their entries."
    )


async def _report_failure(
    store_name: str,
    ticket: int,
    puts: list[tuple[Put, list[Outgoing]]],
    values: Mapping[str, object],
    options: PutOptions,
) -> None:
    """Tell the controller that this put failed.

    Parts are matched by count. Without this notice, the rank's next put could be matched with the
    other ranks' parts of the step that just failed.
    """
    keys = [key for key in values if is_key(key)]
    if puts:
        is_part = puts[0][0].meshes is not None
        writers = (
            [put.writer for put, _ in puts] if is_part or puts[0][0].version is not None else []
        )
    else:
        is_part, writers = True, _would_be_writers(values, options)
    if writers and keys:
        notices = [Abort(0 if at else ticket, by, keys, is_part) for at, by in enumerate(writers)]
        await commit.abort(store_name, notices)


def _would_be_writers(values: Mapping[str, object], options: PutOptions) -> list[Writer]:
    """For a put that failed before it had a request: return its ranks, if it looks like a part."""
    tensors: list[Any] = list(_tensors(values))
    placements = (p for tensor in tensors if is_dtensor(tensor) for p in tensor.placements)
    is_sharded = any(not placement.is_replicate() for placement in placements)
    is_sharded |= any(map(describes_chunks, tensors))
    if not is_sharded and options.writers is None and options.slice_spec is None:
        return []
    if options.writer is not None:
        return [options.writer]
    return [writer for rank in simulated_ranks(tensors) if (writer := job_writer(rank))]


def job_writer(simulated_rank: int | None) -> Writer | None:
    """Identify the writer by its process group, or else its Monarch proc mesh. None in neither."""
    found = process_group_identity() or mesh_place()
    if found is None:
        return None
    job, rank = found
    return Writer(job, rank if simulated_rank is None else simulated_rank)


def lone_writer(what: str, is_part: bool, version: int | None, spec: TensorSlice | None) -> Writer:
    """Identify a writer that belongs to no job.

    Its puts cannot be matched with others' by count, so a part needs `version=`. One process may
    put several slices of one version, so each slice counts as a writer of its own.
    """
    if not is_part:
        return Writer(process_token(), 0)
    if version is None:
        raise InvalidValueError(
            f"{what}: this process is in no process group and no Monarch proc mesh, so the store "
            "cannot tell which other puts belong to the same version. Pass version=, with the "
            "same number for every part."
        )
    if spec is None:
        return Writer("", 0, process_token())
    box = box_region(spec.offsets, spec.local_shape)
    return Writer("", slice_rank(spec) or 0, f"{process_token()}{box}")
