"""Digests that tell whether what several ranks hold under one name is really the same.

A store keeps one copy of an entry that several ranks put. That is right for DDP's weights, and
loses data for experts or pipeline stages that happen to share a name. So ranks compare digests of
every byte. A digest depends only on the value: not on the process, its threads, or a tensor's
strides or device.

A put sends its digests with its commit, and the catalog compares them. `is_compared` says which
tensors need one.
"""

import ctypes
import types
from array import array
from collections import OrderedDict
from collections.abc import Container, Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from meshstore._tensors.client import bridge
from meshstore._tensors.dtensor.modes import plain_torch
from meshstore._tensors.dtensor.tensors import PLAIN_TYPES, Local, is_dtensor
from meshstore._tensors.transports.staging import Box, Streams, is_direct, stage
from meshstore._tensors.values.objects import dumps
from meshstore_core.copying.engine import MAX_THREADS
from meshstore_core.copying.plan import Buffers
from meshstore_core.messages.to_controller import Digests
from meshstore_core.schema import METADATA, Path
from meshstore_core.workers import INLINE_BYTES, in_thread, run_in_threads

PIECE_BYTES = 2 << 20  # a piece must fit in a staging buffer

_RUNNING_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def is_from_first_rank(path: Path, paths: Container[Path]) -> bool:
    """Whether the entry's name says that it may differ between ranks, and the lowest rank's counts.

    Those are a state dict's `_metadata`, and the running statistics of torch's norm layers, which
    each rank updates from its own batches. `paths` has all the entries, to tell such a layer from
    another object with a `running_mean`.
    """
    if not path or not isinstance(path[-1], str):
        return False
    layer, dot, last = path[-1].rpartition(".")
    if last not in _RUNNING_STATISTICS:
        return path[-1] == METADATA
    return all((*path[:-1], f"{layer}{dot}{name}") in paths for name in _RUNNING_STATISTICS)


def is_compared(value: Any, local: Local, job_size: int | None) -> bool:
    """Whether a rank of a job must hash its share of a tensor, as another may put the same.

    A DTensor's placements are believed within its mesh. So it is hashed only if the job has room
    for a second mesh, and only by the first of the mesh's replicas. A `TensorSlice` or a
    `ShardedTensor` is believed too, but only in a job: without one, an earlier run may have put
    other values under the same number.
    """
    if not is_dtensor(value):
        return local.layout.box is None or job_size is None
    mesh = value.device_mesh
    coordinate = mesh.get_coordinate() if local.mesh is None else local.coordinate
    if coordinate is None or mesh.size() == job_size:
        return False
    placed = zip(value.placements, coordinate, strict=True)
    return not any(placement.is_replicate() and index for placement, index in placed)


# By kind, as in `Digests`. Each slot has a tensor to hash, or its digest, or 0 if it may differ.
Compared = dict[int, list[torch.Tensor | int]]


async def digests_of(values: list[Compared | None], streams: Streams | None) -> list[Digests]:
    """Hash the tensors of a put's values, and return each value's digests."""
    tensors = []
    for compared in values:
        for slots in (compared or {}).values():
            tensors += [slot for slot in slots if not isinstance(slot, int)]
    hashes = iter(await hash_tensors(tensors, streams))
    digests: list[Digests] = []
    for compared in values:
        digests.append({})
        for kind, slots in (compared or {}).items():
            numbers = [slot if isinstance(slot, int) else next(hashes) for slot in slots]
            digests[-1][kind] = array("Q", numbers).tobytes()
    return digests


class _Piece(NamedTuple):
    """Consecutive elements of a tensor, which are hashed in one go."""

    owner: int  # the index of the tensor
    seed: int  # stands for the tensor's dtype and shape, and the piece's place in it
    values: torch.Tensor


async def hash_tensors(tensors: list[torch.Tensor], streams: Streams | None = None) -> list[int]:
    """Return a 64-bit digest of each plain tensor's dtype, shape and row-major bytes.

    A tensor's digest is the sum of its pieces' hashes, so threads may take them in any order. Empty
    tensors all give 0. Tensors on a GPU are read after the work that `streams` marks, or by default
    after all that the caller has queued.
    """
    direct, staged = [], []
    with plain_torch():
        for owner, tensor in enumerate(tensors):
            pieces = _pieces(owner, tensor)
            if is_direct(tensor, tensor.dtype) and tensor.is_contiguous():
                direct += pieces
            else:
                staged += pieces
        streams = streams or Streams(piece.values for piece in staged)
    hashes = await _hash_in_place(direct)
    if staged:
        hashes += await bridge.run(_hash_staged(staged, streams))
    digests = [0] * len(tensors)
    for owner, piece_hash in hashes:
        digests[owner] = (digests[owner] + piece_hash) % 2**64
    return digests


def _pieces(owner: int, tensor: torch.Tensor) -> list[_Piece]:
    if not tensor.numel():
        return []
    seed = _seed(tensor.dtype, tensor.shape)
    return [_Piece(owner, seed + index, values) for index, values in enumerate(split(tensor))]


@lru_cache(maxsize=4096)
def _seed(dtype: torch.dtype, shape: torch.Size) -> int:
    return xxh3_64_intdigest(f"{dtype}{tuple(shape)}".encode()) >> 1


def split(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Cut a tensor into views of at most `PIECE_BYTES`, in a way that only its shape decides."""
    if tensor.nbytes <= PIECE_BYTES:
        yield tensor
        return
    row_bytes = tensor.nbytes // len(tensor)
    if row_bytes <= PIECE_BYTES:
        yield from torch.split(tensor.detach(), PIECE_BYTES // row_bytes)
        return
    for row in tensor.detach():
        yield from split(row)


async def _hash_in_place(pieces: list[_Piece]) -> list[tuple[int, int]]:
    """Return the owner and the hash of each piece. They must be contiguous, and on the CPU."""
    hashes = []

    def hash_batch(batch: list[_Piece]) -> None:
        for owner, seed, values in batch:
            memory = _memory(values.data_ptr(), values.nbytes)
            hashes.append((owner, xxh3_64_intdigest(memory, seed)))

    # Small pieces share a batch, so that threads do not take turns at the GIL for each.
    batches: list[list[_Piece]] = [[]]
    total = 0
    for piece in pieces:
        if total >= len(batches) * PIECE_BYTES:
            batches.append([])
        batches[-1].append(piece)
        total += piece.values.nbytes
    if total <= INLINE_BYTES:
        with plain_torch():
            hash_batch(pieces)
    else:
        threads = min(torch.get_num_threads(), MAX_THREADS, len(batches))
        await run_in_threads(hash_batch, batches, threads)
    return hashes


async def _hash_staged(pieces: list[_Piece], streams: Streams) -> list[tuple[int, int]]:
    """As `_hash_in_place`, for pieces that must first be packed into a staging buffer."""
    hashes = []

    def hash_batch(batch: list[Box], buffers: Buffers) -> None:
        addresses = memoryview(buffers.places).cast("q")[::2]
        for box, address in zip(batch, addresses, strict=True):
            owner, seed, _ = pieces[box.tensor]
            memory = _memory(address, box.nbytes)
            hashes.append((owner, xxh3_64_intdigest(memory, seed)))

    async def move(batch: list[Box], buffers: Buffers) -> None:
        await in_thread(hash_batch, batch, buffers)

    tensors = [(piece.values, piece.values.dtype) for piece in pieces]
    await stage(tensors, move, streams, into_tensors=False)
    return hashes


def _memory(address: int, nbytes: int) -> memoryview:
    """Return the bytes at an address. NumPy cannot view every dtype, and is slower."""
    return memoryview((ctypes.c_char * nbytes).from_address(address))


def value_digest(value: object) -> int:
    """Return a 64-bit digest that is the same in every process for equal values of the same types.

    A pickle is not: it shows the order of a set, which strings are one object, and where a tensor
    lies in memory. So an object is taken apart as pickle would, and its parts are hashed.
    """
    try:
        with plain_torch():
            return _ValueHasher().digest(value)
    except RecursionError:
        return xxh3_64_intdigest(dumps(value, "a value"))


class _ValueHasher:
    def __init__(self) -> None:
        # By id. Each object is kept, so that no other takes its id.
        self._seen: dict[int, tuple[object, int]] = {}

    def digest(self, value: object) -> int:
        if id(value) not in self._seen:
            self._seen[id(value)] = value, 0  # what a cycle back to it finds
            seed = xxh3_64_intdigest(type(value).__qualname__.encode())
            self._seen[id(value)] = value, xxh3_64_intdigest(self._content(value), seed)
        return self._seen[id(value)][1]

    def _content(self, value: Any) -> bytes:
        kind = type(value)
        if kind is bytes:
            return bytes(value)
        if kind is str:
            return str.encode(value, errors="surrogatepass")
        if kind is int:
            return hex(value).encode()
        if kind in (float, complex, bool, types.NoneType):
            return repr(value).encode()
        if kind in (list, tuple):
            return b"".join(self._digests(value))
        if kind in (set, frozenset):
            return b"".join(sorted(self._digests(value)))
        if kind is dict:
            return b"".join(sorted(self._digests(value.items())))
        parts = _parts(value)
        if parts is None:
            return dumps(value, "a value")
        return b"".join(self._digests(parts))

    def _digests(self, values: Iterable[object]) -> list[bytes]:
        return [self.digest(value).to_bytes(8) for value in values]


def _parts(value: Any) -> list[object] | None:
    """Return the simpler values that make up an object, or None if it is opaque."""
    if isinstance(value, type):  # cloudpickle marks a script's class with a random number
        return [value.__module__, value.__qualname__]
    try:
        if isinstance(value, types.FunctionType):
            closure = [cell.cell_contents for cell in value.__closure__ or ()]
            name = value.__module__, value.__qualname__, value.__code__.co_firstlineno
            return [name, value.__defaults__, closure]
        if type(value) in PLAIN_TYPES:
            values = value.detach().cpu().resolve_conj().resolve_neg().contiguous()
            data = values.reshape(-1).view(torch.uint8).numpy().tobytes()
            return [str(value.dtype), tuple(value.shape), data]
        if type(value) is np.ndarray:
            value = np.asarray(value, order="C")
        reduced = value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return [reduced]
        build, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        container = list if isinstance(value, OrderedDict) else dict  # whether the order counts
        return [build, arguments, state, list(items or ()), container(pairs or ())]
    except Exception:  # it has a pickler of its own, or none
        return None
