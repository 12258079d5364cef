"""Saves a step that does not fit in the store, by passing it through a little at a time.

The training loop is held meanwhile, so the ranks' own tensors can stand in for the volumes. Rank 0
runs an ordinary save from a `Source` that asks the ranks for their bytes. In each round it tells
them which pieces it wants, they put those, and it gets them.
"""

import threading
from collections.abc import Iterator, Sequence
from math import prod
from operator import add
from typing import NamedTuple

import torch
from msgspec import msgpack

from meshstore._api.keys import delete_batch, usage
from meshstore._api.tensors import get_batch
from meshstore._jobs.ranks import Ranks
from meshstore._tensors.checkpoint_files.batching import Progress
from meshstore._tensors.checkpoint_files.saving import save_version
from meshstore._tensors.client import bridge
from meshstore._tensors.dtensor.modes import plain_torch
from meshstore._tensors.dtensor.tensors import memory_of
from meshstore._tensors.get.source import HeldVersion, Source, Wanted
from meshstore._tensors.put.describe import Describer
from meshstore._tensors.put.put import PutOptions, put_values
from meshstore._tensors.transports.staging import Streams
from meshstore._tensors.values.tree import Flat, Node
from meshstore_core.copying.engine import copy_now
from meshstore_core.copying.plan import Buffers, Selection, Span, block
from meshstore_core.messages.records import PartInfo, VersionInfo
from meshstore_core.planner.contents import Contents, Found
from meshstore_core.planner.flat import flat_boxes
from meshstore_core.planner.pieces import find_pieces
from meshstore_core.regions import Region, Shape, distance, local_shape
from meshstore_core.storage import Location
from meshstore_core.workers import in_thread

LEAST_ROUND_BYTES = 4096


class _Piece(NamedTuple):
    """A box of one rank's local tensor, which is named by its offset in that rank's part."""

    rank: int
    offset: int
    corner: Shape
    shape: Shape


class RankSource(Source):
    """The state that the ranks hold, as one version. All ranks construct it together."""

    def __init__(
        self, ranks: Ranks, store_name: str, key: str, step: int, nodes: list[Node]
    ) -> None:
        super().__init__()
        self._ranks, self._store_name, self._key = ranks, store_name, key
        with ranks.reporting(), plain_torch():
            part = Describer(None).describe(key, Flat(nodes))
            self._tensors = {shard.offset: shard.tensor for shard in part.shards}
            Streams(self._tensors.values()).wait()  # rank 0 puts its pieces from other threads
            blob = self._tensors.get(part.schema.packing(part.item.coordinates).tensor_bytes)
            pickles = b"" if blob is None else blob.numpy().tobytes()
            volumes = bridge.block(usage(store_name=store_name)).volumes
        free = min((volume.capacity - volume.used_bytes for volume in volumes), default=0)
        self._round_bytes = max(free // 4, LEAST_ROUND_BYTES)
        schemas = [schema for _, schema in ranks.variants({"": part.schema.encoded})[""]]
        parts = ranks.gather((part.schema.digest, part.item.coordinates, pickles))
        self._pickles = [pickles for *_, pickles in parts]
        infos = tuple(PartInfo(rank, *facts[:2]) for rank, facts in enumerate(parts))
        decoded = {schema.digest: schema for schema in map(part.schema.decode, schemas)}
        self.candidates = [
            [HeldVersion(VersionInfo(key, 0, step, (), ()), Contents(infos, decoded))]
        ]
        self._one_round_at_a_time = threading.Lock()
        self._failure: Exception | None = None
        self._device = _current_device()

    def write(self, path: Location, progress: Progress, allow_pickle: bool) -> None:
        """On rank 0: write the step. The others must be in `serve`."""
        bridge.block(save_version(self, path, progress, allow_pickle=allow_pickle, is_claimed=True))

    def serve(self) -> None:
        """On the other ranks: put what rank 0 asks for, until it sends None."""
        while (pieces := self._ranks.gather(None)[0]) is not None:
            self._put_own(pieces)

    async def read_objects(self, wanted: list[tuple[HeldVersion, Found]]) -> list[bytes]:
        parts = {entry.info.first_part for _, entry in wanted}
        pickles = {part: msgpack.decode(self._pickles[part]) for part in parts}
        return [pickles[entry.info.first_part][entry.slot] for _, entry in wanted]

    async def _copy(self, wanted: Sequence[Wanted], buffers: Buffers, term: int = 0) -> None:
        pieces, places, room = list[_Piece](), list[tuple[int, ...]](), self._round_bytes
        for number, (_, entry, region, strides) in enumerate(wanted):
            itemsize = entry.info.group.itemsize
            for piece, corner in self._pieces(entry, region, term):
                nbytes = prod(piece.shape) * itemsize + 64
                if pieces and nbytes > room:
                    await in_thread(self._run_round, pieces, Span(Selection.of(places), buffers))
                    pieces, places, room = [], [], self._round_bytes
                pieces.append(piece)
                offset = distance(corner, strides) * itemsize
                places.append((number, 1, offset, *block(piece.shape, strides, itemsize)))
                room -= nbytes
        await in_thread(self._run_round, pieces, Span(Selection.of(places), buffers))

    def _pieces(self, entry: Found, region: Region, term: int) -> Iterator[tuple[_Piece, Shape]]:
        """Cut a region into pieces that each fit in a round. Yield them with their corners."""
        shards = entry.info.shards[term]
        most = self._round_bytes // entry.info.group.itemsize
        overlaps = find_pieces(shards.regions, [region])
        columns = overlaps.source, overlaps.source_corner, overlaps.target_corner, overlaps.shape
        for index, in_source, in_target, shape in zip(*(c.tolist() for c in columns), strict=True):
            holder = shards.holders[index][0]
            offset = holder.offset + entry.slot * holder.pitch
            for first in range(0, prod(shape), most):
                for box in flat_boxes(tuple(shape), first, min(first + most, prod(shape))):
                    start = [runs[0][0] for runs in box]
                    corner = tuple(map(add, in_source, start))
                    yield (
                        _Piece(holder.part, offset, corner, local_shape(box)),
                        tuple(map(add, in_target, start)),
                    )

    def _run_round(self, pieces: list[_Piece], target: Span) -> None:
        with self._one_round_at_a_time:
            if self._device is not None:  # where this thread's collectives must run
                torch.accelerator.set_device_index(self._device)
            if self._failure is not None:  # the other ranks have raised it, and serve no more
                raise self._failure
            try:
                self._ranks.gather(pieces)
                self._put_own(pieces)
            except Exception as error:
                self._failure = error
                raise
            keys = {piece.rank: f"{self._key}-{piece.rank}" for piece in pieces}
            arrived = bridge.block(get_batch(list(keys.values()), store_name=self._store_name))
            bridge.block(delete_batch(list(keys.values()), store_name=self._store_name))
            bridge.block(usage(store_name=self._store_name))  # so that the room is free again
        by_rank = {rank: iter(arrived[key]) for rank, key in keys.items()}
        tensors = [next(by_rank[piece.rank]) for piece in pieces]
        source = Selection.of([(n, 1, 0, tensor.nbytes) for n, tensor in enumerate(tensors)])
        copy_now(Span(source, memory_of(tensors)), target)

    def _put_own(self, pieces: list[_Piece]) -> None:
        with self._ranks.together():
            boxes = []
            for rank, offset, corner, shape in pieces:
                if rank == self._ranks.rank:
                    box = tuple(
                        slice(start, start + size)
                        for start, size in zip(corner, shape, strict=True)
                    )
                    boxes.append(self._tensors[offset].detach()[box])
            if boxes:
                values = {f"{self._key}-{self._ranks.rank}": boxes}
                options = PutOptions(None, 1, None, check_replicas=False)
                bridge.block(put_values(self._store_name, values, options))


def _current_device() -> int | None:
    """Return this thread's GPU, or None if the process uses none. Asking would start its driver."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return None
    is_initialized = getattr(torch.get_device_module(accelerator), "is_initialized", None)
    if is_initialized is not None and not is_initialized():
        return None
    return torch.accelerator.current_device_index()
