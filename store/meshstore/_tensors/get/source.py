"""What a get reads from: a `Source`, which can copy regions of stored tensors into CPU memory.

`Snapshot` reads a store's volumes, and `checkpoint_files/reading.py` a checkpoint's files.
Everything above them is the same for both: matching names, checking shapes, casts, GPUs and Partial
tensors.

`Source.read` sorts its reads by how they can be filled. *Direct* reads go straight into the
tensor's memory. *Staged* reads, for a GPU or a cast, go through host buffers. A *Partial* tensor is
read term by term, and reduced.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

import torch
from msgspec import Struct, msgpack

from meshstore._tensors.client import bridge
from meshstore._tensors.dtensor.tensors import memory_of
from meshstore._tensors.transports.staging import Box, Streams, is_direct, stage
from meshstore._tensors.values.dtypes import divide, fold, stored_dtype
from meshstore_core.copying.plan import Buffers
from meshstore_core.messages.records import VersionInfo
from meshstore_core.planner.contents import Contents, Found
from meshstore_core.planner.placements import source_reduction
from meshstore_core.regions import Region, Shape, packed_strides, subregion
from meshstore_core.workers import in_thread

_decode_objects = msgpack.Decoder(list[bytes]).decode


class HeldVersion(Struct, eq=False, gc=False):
    """One version of one key."""

    manifest: VersionInfo  # the controller's record: its parts, and their extents
    contents: Contents  # its entries, and which part holds which region of each

    def is_of(self, key: str) -> bool:
        """Whether it is a version of this very key. A checkpoint's files match any key."""
        return self.manifest.key == key or not self.manifest.generation


class TensorRead(Struct, gc=False):
    """Fill `tensor` with a region of a stored tensor."""

    version: HeldVersion
    entry: Found
    region: Region
    tensor: torch.Tensor

    def into_temporary(self, dtype: torch.dtype) -> "TensorRead":
        """Return the same read, into a new CPU tensor."""
        temporary = torch.empty(self.tensor.shape, dtype=dtype, device="cpu")
        return TensorRead(self.version, self.entry, self.region, temporary)


# A region of a stored tensor, and the strides of the buffer that is to take it.
Wanted = tuple[HeldVersion, Found, Region, Shape]


def wanted_by(reads: list[TensorRead]) -> list[Wanted]:
    return [(read.version, read.entry, read.region, read.tensor.stride()) for read in reads]


def is_plain_copy(read: TensorRead) -> bool:
    group = read.entry.info.group
    return not group.layout.partial and is_direct(read.tensor, stored_dtype(group))


class Source(ABC):
    """Some versions that can be read inside an `async with` block, from any event loop.

    Attributes:
        candidates: For each key, its own version, or else the versions of the shorter keys that it
            may name an entry of.
        has_written: Whether a destination may have been changed, which an error then mentions.
        is_in_memory: Whether this process has all the bytes, so that any thread can copy them.
        allow_pickle: Whether its objects are trusted to run code here.
    """

    def __init__(self) -> None:
        self.candidates: list[list[HeldVersion]] = []
        self.has_written = False
        self.is_in_memory = False
        self.allow_pickle = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        return None

    async def read(self, reads: list[TensorRead], streams: Streams | None = None) -> None:
        """Fill each read's tensor. `streams` is needed if any of them is on a GPU."""
        if not reads:
            return
        if self.is_in_memory and all(map(is_plain_copy, reads)):
            await self._fill(reads)
        else:
            await bridge.run(self._read(reads, streams or Streams(())))

    async def peek(self, reads: list[TensorRead]) -> None:
        """Like `read`, into temporary tensors, so that it does not count as having written."""
        has_written = self.has_written
        try:
            await self.read(reads)
        finally:
            self.has_written = has_written

    async def read_objects(self, wanted: list[tuple[HeldVersion, Found]]) -> list[bytes]:
        """Return the pickles of some non-tensor entries, which lie at the ends of their parts."""
        reads = {}
        for version, part in {(version, entry.info.first_part) for version, entry in wanted}:
            entry, start = version.contents.pickles(part)
            stop = version.manifest.stored[part].nbytes
            blob = torch.empty(stop - start, dtype=torch.uint8, device="cpu")
            reads[version, part] = TensorRead(version, entry, (((start, stop),),), blob)
        await self.peek(list(reads.values()))
        pickles = {}
        for part_of_version, read in reads.items():
            pickles[part_of_version] = _decode_objects(read.tensor.numpy().data)
        return [pickles[version, entry.info.first_part][entry.slot] for version, entry in wanted]

    def check_readable(self, reads: list[TensorRead]) -> None:  # noqa: B027
        """Raise if some of these bytes are known to be lost. It runs on the client's loop."""

    @abstractmethod
    async def _copy(self, wanted: Sequence[Wanted], buffers: Buffers, term: int = 0) -> None:
        """Copy the n-th region into the n-th buffer, in its stored dtype, on the client's loop.

        Set `has_written` before the first byte moves. `term` picks a term of a Partial tensor.
        """

    async def _read(self, reads: list[TensorRead], streams: Streams) -> None:
        direct: list[TensorRead] = []
        staged: list[TensorRead] = []
        partial: list[TensorRead] = []
        for read in reads:
            group = read.entry.info.group
            if group.layout.partial:
                partial.append(read)
            elif is_direct(read.tensor, stored_dtype(group)):
                direct.append(read)
            else:
                staged.append(read)
        if staged:
            self.check_readable(staged)  # now, as they are copied in many steps
        if direct:
            await self._fill(direct)
        if staged:
            await self._fill_staged(staged, streams)
        for read in partial:
            await self._reduce(read, streams)

    async def _fill(self, reads: list[TensorRead], term: int = 0) -> None:
        await self._copy(wanted_by(reads), memory_of([read.tensor for read in reads]), term)

    async def _fill_staged(self, reads: list[TensorRead], streams: Streams) -> None:
        """Fill tensors that are on a GPU or need a cast, one staging buffer at a time."""

        async def move(batch: list[Box], buffers: Buffers) -> None:
            wanted = []
            for box in batch:
                read = reads[box.tensor]
                region = subregion(read.region, box.corner, box.shape)
                wanted.append((read.version, read.entry, region, packed_strides(box.shape)))
            await self._copy(wanted, buffers)

        tensors = [(read.tensor, stored_dtype(read.entry.info.group)) for read in reads]
        await stage(tensors, move, streams, into_tensors=True)

    async def _reduce(self, read: TensorRead, streams: Streams) -> None:
        """Read a Partial tensor's terms one by one, and reduce them.

        The terms are combined in their stored dtype and in order, so every reader gets the same
        bits.
        """
        group = read.entry.info.group
        op, divisor = source_reduction(group.layout)
        total = read.into_temporary(stored_dtype(group))
        term = read.into_temporary(stored_dtype(group))
        await self._fill([total])
        for index in range(1, group.layout.terms):
            await self._fill([term], index)
            await in_thread(fold, op, total.tensor, term.tensor)
        await in_thread(lambda: streams.assign(read.tensor, divide(total.tensor, divisor)))
