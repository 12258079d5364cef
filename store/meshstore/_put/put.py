"""From a caller's values to the client's put. Every put of the API comes through here."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from meshstore_core.errors import InvalidValueError
from meshstore_core.messages.records import Writer
from meshstore_core.messages.to_controller import Abort, Put
from meshstore_core.planner.slices import TensorSlice, slice_layout, slice_rank
from meshstore_core.regions import Shape, box_region
from meshstore_core.schema import label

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
from .._values.tree import walk
from . import commit as client
from .describe import Describer, TransferCast, entries_of
from .upload import Outgoing


@dataclass(frozen=True)
class PutOptions:
    version: int | None
    keep: int
    writers: int | None
    slice_spec: TensorSlice | None = None
    is_state_dict: bool = False
    delta: bool = False
    transfer_dtype: object = None
    preserve_dtype_keys: object = ()
    writer: Writer | None = None  # whose shards these are, if not this process's


async def put_values(
    store_name: str, values: Mapping[str, object], options: PutOptions
) -> list[int]:
    """Returns each value's version. Under LocalTensorMode, puts once for each simulated rank."""
    with NamingErrors(values), profiler_range("meshstore::put"):
        return await _put(check_store_name(store_name), values, options) if values else []


def _tensors(values: Mapping[str, object]) -> Iterator[torch.Tensor]:
    for found in walk(values):
        if isinstance(found, torch.nn.Module):
            yield from found.parameters()
        elif isinstance(found, torch.Tensor):
            yield found


async def _put(store_name: str, values: Mapping[str, object], options: PutOptions) -> list[int]:
    puts: list[tuple[Put, list[Outgoing]]] = []
    ticket = 0
    try:
        shares = _describe(values, options)  # before the first await: see `Streams`
        if options.is_state_dict and options.writers is None:
            options = replace(options, writers=await bridge.run(default_writers(store_name)))
        puts = _requests(shares, options)
        if not puts:
            return [await bridge.run(newest_version(store_name, key)) for key in values]
        while True:
            ticket = new_ticket()
            versions = await client.put(store_name, ticket, *puts[0])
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
    """The values as each rank that this process plays has them."""
    for key in values:
        check_key(key)
    spec, dtype = options.slice_spec, options.transfer_dtype
    box = None if spec is None else slice_layout(spec, label(next(iter(values))))
    cast = None if dtype is None else TransferCast(dtype, options.preserve_dtype_keys)
    trees = {
        key: entries_of(key, value, is_state_dict=options.is_state_dict)
        for key, value in values.items()
    }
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
        puts.append((Put(writer, items, meshes, version, keep, writers), outgoing))
        if meshes is None:  # a whole value is the same on every simulated rank
            break
    return puts


def _meshes(values: list[Outgoing], writers: int | None) -> tuple[Shape, ...] | None:
    if writers is not None:
        return ()
    schemas = {value.schema for value in values}
    layouts = (group.layout for schema in schemas for group in schema.groups)
    return tuple(sorted({each.mesh_shape for each in layouts if each.is_sharded})) or None


def _inside_mesh(values: list[Outgoing]) -> list[Outgoing]:
    """Whole values, unless this rank is outside their meshes and so has nothing to put."""
    if all(None not in value.item.coordinates for value in values):
        return values
    if all(value.item.coordinates and not value.nbytes for value in values):
        return []
    outside = next(value.item.key for value in values if None in value.item.coordinates)
    raise InvalidValueError(
        f"{label(outside)}: this rank is outside the mesh of some entries, so what it has is no "
        "whole value. Pass writers=N to unite the ranks' entries."
    )


async def _report_failure(
    store_name: str,
    ticket: int,
    puts: list[tuple[Put, list[Outgoing]]],
    values: Mapping[str, object],
    options: PutOptions,
) -> None:
    """Tell the controller, or this rank's next put would count as the step that just failed."""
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
        await client.abort(store_name, notices)


def _would_be_writers(values: Mapping[str, object], options: PutOptions) -> list[Writer]:
    """For a put that could not even be described: its ranks, if it looks like a part."""
    tensors: list[Any] = list(_tensors(values))
    placements = (p for tensor in tensors if is_dtensor(tensor) for p in tensor.placements)
    is_sharded = any(not placement.is_replicate() for placement in placements)
    is_sharded |= any(map(describes_chunks, tensors))
    if not is_sharded and options.writers is None and options.slice_spec is None:
        return []
    if options.writer is not None:
        return [options.writer]
    return [writer for rank in simulated_ranks(tensors) if (writer := job_writer(rank))]


# Who is putting: a rank of a process group, a rank of a proc mesh, or a process on its own.


def job_writer(simulated_rank: int | None) -> Writer | None:
    found = process_group_identity() or mesh_place()
    if found is None:
        return None
    job, rank = found
    return Writer(job, rank if simulated_rank is None else simulated_rank)


def lone_writer(what: str, is_part: bool, version: int | None, spec: TensorSlice | None) -> Writer:
    """Outside any job only `version=` ties parts together, and one process may bring several."""
    if not is_part:
        return Writer(process_token(), 0)
    if version is None:
        raise InvalidValueError(
            f"{what}: this process is in no process group and no Monarch proc mesh, so its parts "
            "cannot be matched with others' by count. Pass version=."
        )
    if spec is None:
        return Writer("", 0, process_token())
    box = box_region(spec.offsets, spec.local_shape)
    return Writer("", slice_rank(spec) or 0, f"{process_token()}{box}")
