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
   on the same host and through a socket otherwise (see `transports`). Tensors on a GPU, or that
   need a cast, pass through staging buffers. Meanwhile, whatever another rank may put too is hashed
   (`replicas.py`).
5. Commit (`commit._commit`). One message tells the controller which extents hold the part, and its
   digests. The leases are then released, and the put returns the version's number.

Readers see the version once its parts cover every element, and the ranks that it waits for have
committed: `writers=` of them, or for a state dict those that the store has evidence for. That may
be after this rank's put has returned. If a step fails, `_report_failure` tells the controller, so
that this rank's later puts still join the right versions.

Steps 1 and 2 run on the caller's thread, and the rest on the client's own event loop
(`client/bridge.py`). Only the bytes of small values pass through the controller, and those need no
volume and no other thread (see `commit.py`). `get/get.py` describes the way back.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from meshstore._arguments import check_count, check_key, check_store_name, check_version, is_key
from meshstore._process import mesh_place, process_token
from meshstore._tensors.client import bridge
from meshstore._tensors.client.connection import new_ticket
from meshstore._tensors.client.queries import default_writers, newest_version
from meshstore._tensors.dtensor.jobs import process_group_identity
from meshstore._tensors.dtensor.modes import plain_torch, profiler_range
from meshstore._tensors.dtensor.tensors import describes_chunks, is_dtensor, simulated_ranks
from meshstore._tensors.transports.staging import Streams
from meshstore._tensors.values.naming import NamingErrors
from meshstore._tensors.values.tree import Flat, flatten, walk
from meshstore_core.errors import InvalidValueError
from meshstore_core.messages.records import MeshRanks, Writer
from meshstore_core.messages.to_controller import UNSHARDED, Abort, Put
from meshstore_core.planner.slices import TensorSlice, slice_layout, slice_rank
from meshstore_core.regions import Shape, box_region
from meshstore_core.schema import Path, label

from . import commit
from .casts import TransferCast
from .describe import Describer, is_bare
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


class _Share(NamedTuple):
    """What one rank puts."""

    values: list[Outgoing]
    peers: tuple[MeshRanks, ...]  # the ranks that may hold other stages of a state dict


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
    for leaf in walk(values):
        if isinstance(leaf, torch.nn.Module):
            yield from leaf.parameters()
        elif isinstance(leaf, torch.Tensor):
            yield leaf


async def _put(store_name: str, values: Mapping[str, object], options: PutOptions) -> list[int]:
    puts: list[tuple[Put, list[Outgoing]]] = []
    ticket = 0
    try:
        # This must come before the first await, as it records the caller's GPU streams.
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


def _describe(values: Mapping[str, object], options: PutOptions) -> dict[int | None, _Share]:
    """Describe the values once for each rank that this process acts as.

    The result has the single key None, unless `LocalTensorMode` simulates several ranks.
    """
    for key in values:
        check_key(key)
    spec = options.slice_spec
    box = None if spec is None else slice_layout(spec, label(next(iter(values))))
    # A bare tensor has nothing to flatten, which saves much in a batch of thousands.
    takes_bare = options.flatten is _as_value and box is None and options.transfer_dtype is None
    flats = {}
    for key, value in values.items():
        if not (takes_bare and is_bare(value)):
            flats[key] = options.flatten(key, value)
    casts = {}
    if options.transfer_dtype is not None:
        kept = options.preserve_dtype_keys, options.exact_dtype_paths
        for key, flat in flats.items():
            casts[key] = TransferCast(options.transfer_dtype, *kept, flat.nodes)
    tensors = [node.value for flat in flats.values() for node in flat.nodes if node.kind is None]
    job_size = _job_size(options) if _may_have_replicas(tensors, options) else 1
    shares = {}
    for rank in simulated_ranks(tensors):
        with plain_torch():
            describer = Describer(rank, job_size)
            outgoing = []
            for key, value in values.items():
                if key in flats:
                    outgoing.append(describer.describe(key, flats[key], box, casts.get(key)))
                else:
                    outgoing.append(describer.describe_bare(key, value))
            for cast in casts.values():
                cast.check_range()
            shares[rank] = _Share(outgoing, describer.peers() if options.is_state_dict else ())
        streams = Streams(shard.tensor for value in outgoing for shard in value.shards)
        for value in outgoing:
            value.streams, value.delta = streams, options.delta
    return shares


def _may_have_replicas(tensors: list[torch.Tensor], options: PutOptions) -> bool:
    """Whether other ranks' puts may join the same version, and must be compared with this one."""
    if not options.check_replicas:
        return False
    if options.version is not None or options.writers not in (None, 1):
        return True
    if options.is_state_dict and options.writers is None:
        return True
    return any(is_dtensor(tensor) or describes_chunks(tensor) for tensor in tensors)


def _job_size(options: PutOptions) -> int | None:
    """Return the number of ranks whose puts may meet this one, or None if that is not known."""
    if options.writer is not None:
        return None
    if dist.is_initialized():
        return dist.get_world_size()
    place = mesh_place()
    if place is not None:
        return place.size
    is_alone = options.writers in (None, 1) and options.slice_spec is None
    return 1 if is_alone else None


def _requests(
    shares: dict[int | None, _Share], options: PutOptions
) -> list[tuple[Put, list[Outgoing]]]:
    """Build each rank's request to the controller, paired with the values that it describes."""
    version = check_version(options.version)
    keep = check_count("keep", options.keep)
    writers = None if options.writers is None else check_count("writers", options.writers)
    puts = []
    for rank, (outgoing, peers) in shares.items():
        meshes = _meshes(outgoing, writers)
        if meshes is None and _is_outside_mesh(outgoing):
            continue
        with plain_torch():
            writer = options.writer or job_writer(rank)
            if writer is None:
                what = label(outgoing[0].item.key)
                writer = lone_writer(what, meshes is not None, version, options.slice_spec)
        items = [value.item for value in outgoing]
        request = Put(writer, items, meshes, version, keep, writers, is_cache=options.is_cache)
        if _has_unknown_writers(options):
            request.peers = peers
            request.meshes = meshes or UNSHARDED
            if peers:  # stages are counted together, even if their own meshes differ
                request.meshes = (max(mesh.shape for mesh in peers),)
        puts.append((request, outgoing))
        if request.meshes is None:  # a whole value is the same on every simulated rank
            break
    return puts


def _has_unknown_writers(options: PutOptions) -> bool:
    """Whether it is a state dict that other ranks may put too, with no word on how many."""
    return options.is_state_dict and options.writers is None and _job_size(options) != 1


def _meshes(values: list[Outgoing], writers: int | None) -> tuple[Shape, ...] | None:
    """Return the shapes of the meshes that the values are sharded over.

    The controller counts a rank's puts separately for each such set of meshes. None means that
    nothing is sharded, so each value is a whole version. With several `writers` the result is
    empty: the values are parts in any case, and their meshes may differ between ranks, as between
    pipeline stages.
    """
    if writers is not None and writers > 1:
        return ()
    shapes = set()
    for schema in {value.schema for value in values}:
        for group in schema.groups:
            if group.layout.is_sharded:
                shapes.add(group.layout.mesh_shape)
    return tuple(sorted(shapes)) or None


def _is_outside_mesh(values: list[Outgoing]) -> bool:
    """Whether this rank is outside all meshes of these unsharded values. Raise if only of some."""
    if all(None not in value.item.coordinates for value in values):
        return False
    if all(value.item.coordinates and not value.nbytes for value in values):
        return True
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
        request = puts[0][0]
        is_part = request.meshes is not None
        if not is_part and request.version is None:
            return
        writers = [put.writer for put, _ in puts]
    else:
        is_part, writers = True, _would_be_writers(values, options)
    if writers and keys:
        notices = [Abort(0, writer, keys, is_part) for writer in writers]
        notices[0].ticket = ticket  # the other simulated ranks had not begun
        await commit.abort(store_name, notices)


def _would_be_writers(values: Mapping[str, object], options: PutOptions) -> list[Writer]:
    """For a put that failed before it had a request: return its ranks, if it looks like a part."""
    tensors: list[Any] = list(_tensors(values))
    placements = (p for tensor in tensors if is_dtensor(tensor) for p in tensor.placements)
    is_sharded = any(not placement.is_replicate() for placement in placements)
    is_sharded |= any(map(describes_chunks, tensors))
    has_company = options.writers not in (None, 1) or _has_unknown_writers(options)
    if not is_sharded and not has_company and options.slice_spec is None:
        return []
    if options.writer is not None:
        return [options.writer]
    return list(filter(None, map(job_writer, simulated_ranks(tensors))))


def job_writer(simulated_rank: int | None) -> Writer | None:
    """Identify the writer by its process group, or else its Monarch proc mesh. None in neither."""
    identity = process_group_identity() or mesh_place()
    if identity is None:
        return None
    job, rank = identity[:2]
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
