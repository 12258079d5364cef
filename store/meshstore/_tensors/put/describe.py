"""Turns a value into a schema, and into the shards that this rank must copy.

A value is flattened into entries. Tensors that have the same dtype, layout and mesh form a *group*,
and each has a *slot* in its group. In the rank's extent the groups lie one after another, each with
its slots evenly spaced, and the pickles of all non-tensor entries come last. Tied tensors share a
slot, so they are stored once.

For example, take a state dict with two bf16 weights of shape (8, 64), each split by rows over 4
ranks, and an int. The weights form one group, and a rank holds 2 rows, or 256 bytes, of each. Its
extent has the first weight's rows at offset 0, the second's at 256, and the pickle at 512. A reader
computes the same offsets from the schema and the writer's mesh coordinates, so they are never sent.

Nothing here talks to the store. `casts.py` chooses the dtype that `transfer_dtype` gives an entry,
and the cast itself happens during the copy. So does the hashing of the tensors that are listed here
for comparison with other ranks' (see `replicas.py`).
"""

from collections.abc import Iterable, Iterator, Set
from functools import lru_cache
from math import prod
from typing import Any

import torch
from msgspec import msgpack

from meshstore._tensors.dtensor import wrappers
from meshstore._tensors.dtensor.meshes import mesh_ranks, stages_mesh
from meshstore._tensors.dtensor.tensors import (
    PLAIN_TYPES,
    Local,
    Unwrapper,
    unwrap,
    with_box,
)
from meshstore._tensors.values.dtypes import can_reduce, dtype_name
from meshstore._tensors.values.objects import dumps
from meshstore._tensors.values.tree import Flat, Node
from meshstore_core.errors import InvalidTypeError, InvalidValueError, StoreError
from meshstore_core.messages.records import MeshRanks
from meshstore_core.messages.to_controller import PutItem
from meshstore_core.planner.placements import source_reduction
from meshstore_core.regions import Coordinate, Layout, Shape
from meshstore_core.schema import CODES, Entry, Group, Kind, Path, Schema, label

from .casts import TransferCast
from .replicas import Compared, is_compared, is_from_first_rank, value_digest
from .upload import Outgoing, Shard

_GroupKey = tuple[torch.dtype, Layout, int | None]


def is_bare(value: object) -> bool:
    """Whether it is a plain tensor that is all of its value, and not a shard or a wrapper."""
    return type(value) in PLAIN_TYPES and not hasattr(value, "__create_chunk_list__")


class Describer:
    """Describes the values of one put, as one rank holds them.

    `rank` is the simulated rank under `LocalTensorMode`, and None otherwise. `job_size` is the
    number of ranks to compare replicas between, or None if that is not known.
    """

    def __init__(self, rank: int | None, job_size: int | None = 1) -> None:
        self._rank = rank
        self._unwrapper = Unwrapper(rank)
        self._job_size = job_size
        self._meshes: list[Any] = []
        # The keys are the ids of meshes, which the unwrapper keeps alive.
        self._mesh_ranks: dict[int, MeshRanks] = {}

    def peers(self) -> tuple[MeshRanks, ...]:
        """Return the meshes whose ranks may hold other parts of the values described so far."""
        roots = filter(None, (stages_mesh(mesh, self._rank) for mesh in self._meshes))
        return tuple({_compress((len(ranks),), ranks) for ranks in roots})

    def describe(
        self, key: str, flat: Flat, box: Layout | None = None, cast: TransferCast | None = None
    ) -> Outgoing:
        """Describe one flattened value. `box` is the layout that a `TensorSlice` gave it, if any.

        A single tensor takes a short path with a cached schema. Anything else goes to `_tree`.
        """
        nodes = flat.nodes
        if nodes[0].kind is not None:
            if box is not None:
                raise InvalidTypeError(
                    f"{label(key)}: tensor_slice_spec goes with a tensor only, and this value is "
                    "not one"
                )
            return self._tree(key, flat, cast)
        shares = unwrap(self._unwrapper, key, (), nodes[0].value)
        local = shares[0] if box is None else with_box(shares[0], box, label(key))
        if len(shares) > 1:
            return self._tree(key, flat, cast)
        return self._tensor(key, nodes[0].value, local)

    def describe_bare(self, key: str, value: Any) -> Outgoing:
        """Describe a tensor for which `is_bare` holds."""
        try:
            local = self._unwrapper.local(value)
        except StoreError as error:
            raise type(error)(f"{label(key)}: {error}") from None
        return self._tensor(key, value, local)

    def _tensor(self, key: str, value: torch.Tensor, local: Local) -> Outgoing:
        """Describe a value that is one tensor, of which this rank has one share."""
        tensor, layout, coordinate, mesh = local
        if type(tensor) not in PLAIN_TYPES:
            tensor = _decoded(key, (), tensor)
        dtype = tensor.dtype
        if layout.partial:
            _check_partial(key, (), layout, dtype)
        schema = _tensor_schema(dtype, layout, None if mesh is None else 0)
        item = PutItem(key, schema.digest)
        if mesh is not None:
            item.coordinates, item.meshes = (coordinate,), (self._ranks(mesh),)
        nbytes = tensor.nbytes
        if coordinate is None or not nbytes:
            return Outgoing(item, schema, [], 0)
        outgoing = Outgoing(item, schema, [Shard(0, dtype, tensor)], nbytes)
        if self._job_size != 1 and is_compared(value, local, self._job_size):
            outgoing.compared = {0: [tensor]}
        return outgoing

    def _tree(self, key: str, flat: Flat, cast: TransferCast | None) -> Outgoing:
        """Describe a container, an object, or a tensor of which this rank has several chunks."""
        nodes = flat.nodes
        entries: list[Entry] = []
        objects: list[object] = []
        pickles: list[bytes] = []
        shared: dict[int, list[Any]] = {}  # by kind: the values that other ranks may put too
        meshes: dict[tuple[MeshRanks, Coordinate | None], int] = {}
        groups: dict[_GroupKey, tuple[int, list[torch.Tensor]]] = {}
        ties: dict[object, int] = {}  # the slot of each distinct tensor
        encoded: list[torch.Tensor] = []  # kept, so that no other wrapper takes their ids in `ties`
        codes: dict[Path, Node] = {}  # hidden entries: see `dtensor/wrappers.py`

        def add_tensor(
            path: Path, value: torch.Tensor, local: Local, cast: TransferCast | None
        ) -> None:
            tensor, layout, coordinate, mesh = local
            dtype = cast.stored_dtype(key, path, local) if cast else tensor.dtype
            mesh_number = None
            if mesh is not None:
                mesh_number = meshes.setdefault((self._ranks(mesh), coordinate), len(meshes))
            group_key = dtype, layout, mesh_number
            if group_key not in groups:
                _check_partial(key, path, layout, dtype)
                groups[group_key] = len(groups), []
                if self._job_size != 1 and is_compared(value, local, self._job_size):
                    shared[len(groups) - 1] = groups[group_key][1]
            group, tensors = groups[group_key]
            slot = ties.setdefault((group, *_identity(value, tensor)), len(tensors))
            if type(tensor) not in PLAIN_TYPES:
                encoded.append(tensor)
                if dtype is tensor.dtype and nodes[0].kind in (Kind.DICT, Kind.ORDERED_DICT):
                    codes.update({node.path: node for node in _codes(path, local)})
                tensor = _decoded(key, path, tensor)
            if slot == len(tensors):
                tensors.append(tensor)
                if cast is not None and dtype is not tensor.dtype:
                    cast.watch(key, path, tensor)
            entries.append(Entry(path, group, slot))

        def add(to_add: Iterable[Node], cast: TransferCast | None) -> None:
            for path, kind, value in to_add:
                if kind is None:
                    for local in unwrap(self._unwrapper, key, path, value):
                        add_tensor(path, value, local, cast)
                elif kind is Kind.OBJECT:
                    entries.append(Entry(path, int(kind), len(pickles)))
                    objects.append(value)
                    pickles.append(dumps(value, label(key, path)))
                else:
                    entries.append(Entry(path, int(kind), 0))

        add(nodes, cast)
        add(list(codes.values()), None)
        described = [_group(*group_key, len(tensors)) for group_key, (_, tensors) in groups.items()]
        try:
            schema = Schema(entries, described)
        except UnicodeEncodeError as error:
            raise InvalidValueError(f"{label(key)}: a name is not valid Unicode: {error}") from None
        coordinates = tuple(coordinate for _, coordinate in meshes)
        tiles, nbytes = schema.packing(coordinates)
        shards = []
        for (dtype, _, _), (group, tensors) in groups.items():
            tile = tiles[group]
            if tile:
                for slot, tensor in enumerate(tensors):
                    shards.append(Shard(tile.offset + slot * tile.pitch, dtype, tensor))
        if pickles:
            blob = _blob(key, pickles)
            shards.append(Shard(nbytes, torch.uint8, blob))
            nbytes += len(blob)
        item = PutItem(key, schema.digest, coordinates, tuple(ranks for ranks, _ in meshes))
        if self._job_size != 1:
            shared[int(Kind.OBJECT)] = objects
        compared = _compared(entries, shared, flat.from_first_rank)
        return Outgoing(item, schema, shards, nbytes, compared=compared)

    def _ranks(self, mesh: Any) -> MeshRanks:
        if id(mesh) not in self._mesh_ranks:
            self._meshes.append(mesh)
            ranks = tuple(mesh_ranks(mesh, self._rank))
            self._mesh_ranks[id(mesh)] = _compress(tuple(mesh.shape), ranks)
        return self._mesh_ranks[id(mesh)]


def _compared(entries: list[Entry], shared: dict[int, list[Any]], exempt: Set[Path]) -> Compared:
    """Pick the slots to compare with other ranks'. Objects are hashed now, as they are pickled."""
    compared: Compared = {}
    if not shared:
        return compared
    paths = {entry.path for entry in entries}
    for path, kind, slot in entries:
        if kind not in shared or path in exempt or path[:1] == (CODES,):
            continue
        if is_from_first_rank(path, paths):
            continue
        if kind not in compared:
            compared[kind] = [0] * len(shared[kind])
        value = shared[kind][slot]
        compared[kind][slot] = value_digest(value) if kind == Kind.OBJECT else value
    return compared


def _decoded(key: str, path: Path, wrapper: torch.Tensor) -> torch.Tensor:
    """Return the plain values that an encoded wrapper, such as a quantized tensor, stands for."""
    try:
        return wrappers.decode(wrapper)
    except Exception as error:
        raise InvalidTypeError(
            f"{label(key, path)}: this {type(wrapper).__name__} does not copy its values to a "
            f"plain tensor ({error!r:.200}); pass the plain tensors inside it"
        ) from error


def _codes(path: Path, local: Local) -> Iterator[Node]:
    """Yield the hidden entries that hold an encoded wrapper's inner tensors, parents first."""
    tensor, layout, coordinate, _ = local
    box = None if coordinate is None else wrappers.box_name(layout.region(coordinate))
    if box is None or layout.partial:
        return
    codes = wrappers.codes_of(tensor)
    if not codes:
        return
    encoding, inner_tensors = codes
    parent = CODES, repr(path), encoding, box
    for depth in range(1, len(parent) + 1):
        yield Node(parent[:depth], Kind.DICT, None)
    for name, inner in inner_tensors.items():
        yield Node((*parent, name), None, inner)


def _identity(value: torch.Tensor, tensor: torch.Tensor) -> tuple[object, ...]:
    """Return a key that is equal for tied tensors.

    An empty shard has no address to compare, so the caller's tensor object identifies it.
    """
    if not tensor.numel():
        return (id(value),)
    if type(tensor) not in PLAIN_TYPES:
        return (id(tensor),)
    place = tensor.device, tensor.data_ptr(), tensor.stride()
    return (*place, tensor.dtype, tensor.is_conj(), tensor.is_neg())


def _blob(key: str, pickles: list[bytes]) -> torch.Tensor:
    """Pack a value's pickles into one byte tensor, which is stored after its other tensors."""
    if max(map(len, pickles)) >= 2**32:
        raise InvalidValueError(
            f"{label(key)}: an object's pickle must be under 4 GiB. Store its large data as "
            "tensors."
        )
    encoded = bytearray()
    msgpack.Encoder().encode_into(pickles, encoded)
    return torch.frombuffer(encoded, dtype=torch.uint8)


def _group(dtype: torch.dtype, layout: Layout, mesh: int | None, count: int) -> Group:
    return Group(dtype_name(dtype), dtype.itemsize, layout, mesh, count)


@lru_cache(maxsize=4096)
def _tensor_schema(dtype: torch.dtype, layout: Layout, mesh: int | None) -> Schema:
    return Schema([Entry((), 0, 0)], [_group(dtype, layout, mesh, 1)])


@lru_cache(maxsize=256)
def _compress(shape: Shape, ranks: Shape) -> MeshRanks:
    """Describe a mesh's ranks by strides if possible, so that a large mesh needs no long list."""
    steps = [prod(shape[dim + 1 :]) % len(ranks) for dim in range(len(shape))]
    strided = MeshRanks(shape, ranks[0], tuple(ranks[step] - ranks[0] for step in steps))
    if tuple(map(strided.rank, Layout((), shape).coordinates())) == ranks:
        return strided
    return MeshRanks(shape, ranks[0], table=ranks)


def _check_partial(key: str, path: Path, layout: Layout, dtype: torch.dtype) -> None:
    """Refuse a Partial tensor that a reader could not reduce."""
    if layout.partial and not can_reduce(dtype, *source_reduction(layout)):
        op = " and ".join(sorted({op for _, op in layout.partial}))
        raise InvalidTypeError(
            f"{label(key, path)}: torch cannot reduce {dtype} by {op}, so this Partial tensor "
            "could never be read. Redistribute or cast it first."
        )
