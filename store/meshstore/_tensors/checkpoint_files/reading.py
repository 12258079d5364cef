"""A checkpoint's files as the source of a get, so that each rank reads its own share of them.

A tensor's digest covers blocks of 4 MiB, so the block is the unit of reading: each block that holds
a wanted element is read, checked, and only then copied to the destination. A rank with rows 2:4 of
a tensor whose rows are 3 MiB each wants bytes 6 to 12 MiB, and reads blocks 1 and 2, or 4 to 12.
Where a format has no digests, the first and the last block are cut down to what is wanted.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from meshstore._tensors.get.source import HeldVersion, Source, Wanted
from meshstore_core.copying.arrays import selection, table
from meshstore_core.copying.engine import copy_now
from meshstore_core.copying.methods import Method
from meshstore_core.copying.plan import Buffers, Selection, Span
from meshstore_core.digests import BLOCK
from meshstore_core.memory import scratch
from meshstore_core.messages.records import PartInfo, VersionInfo
from meshstore_core.planner.contents import Contents, Found
from meshstore_core.planner.pieces import find_pieces
from meshstore_core.regions import (
    Layout,
    Region,
    Shape,
    distance,
    local_shape,
    numel,
    packed_strides,
)
from meshstore_core.schema import aligned
from meshstore_core.storage.local import ALIGNMENT
from meshstore_core.storage.location import MAX_REQUESTS
from meshstore_core.storage.reading import TruncatedError
from meshstore_core.workers import in_thread, run_concurrently

from .files import disk_errors
from .model import Checkpoint, Reader, SavedTensor, TensorGroups, schema_of
from .plain_values import stored_object

DISK_THREADS = 4


class _Target(NamedTuple):
    """A wanted region, and the memory that takes it. `first:last` spans its flat indices."""

    region: Region
    strides: Shape
    memory: Buffers
    first: int
    last: int


class _Buffer:
    """Memory for one block. It remembers which, as a cast asks for less than a block at a time."""

    def __init__(self) -> None:
        self.holds: tuple[SavedTensor, int, int] | None = None
        self._memory = scratch(BLOCK + 2 * ALIGNMENT)
        self._data = self._memory
        self._reader = Reader()

    def read(self, tensor: SavedTensor, start: int, stop: int) -> memoryview:
        """Return some of a tensor's bytes. With a digest they are a block, and are checked."""
        if self.holds != (tensor, start, stop):
            self.holds = None
            self._data = self._fetch(tensor, start, stop)
            self.holds = tensor, start, stop
        return self._data

    def _fetch(self, tensor: SavedTensor, start: int, stop: int) -> memoryview:
        chunk = tensor.chunks[0]
        size = stop - start
        if len(tensor.chunks) > 1 or chunk.load is not None or chunk.file.is_remote:
            self._reader.read(tensor, start, self._memory[:size])
            return self._memory[:size]
        self._reader = Reader()  # which drops the chunks that the last one decoded
        # Reading whole pages lets a disk write straight into this memory.
        lead = (chunk.offset + start) % ALIGNMENT
        pages = self._memory[: aligned(lead + size, ALIGNMENT)]
        with disk_errors("read", chunk.file):
            if chunk.file.read_into(chunk.offset + start - lead, [pages]) < lead + size:
                raise TruncatedError
        data = pages[lead : lead + size]
        tensor.check_blocks(start, data)
        return data


class FileSource(Source):
    """An opened checkpoint, as one version that a get can read."""

    def __init__(self, checkpoint: Checkpoint, allow_pickle: bool = False) -> None:
        super().__init__()
        self._checkpoint = checkpoint
        self.allow_pickle = allow_pickle
        groups: TensorGroups = defaultdict(list)  # as in a put by one rank
        for tensor in checkpoint.tensors:
            groups[tensor.dtype, Layout(tensor.shape), None].append(tensor)
        schema = schema_of(checkpoint.items, groups)
        contents = Contents((PartInfo(0, schema.digest, ()),), {schema.digest: schema})
        manifest = VersionInfo(str(checkpoint.files[0]), 0, checkpoint.version or 0, (), ())
        self.candidates = [[HeldVersion(manifest, contents)]]
        self._items = {contents.entries[item.path]: item for item in reversed(checkpoint.items)}
        self._idle: list[_Buffer] = []  # the one that was used last is at the end

    async def __aexit__(self, *details: object) -> None:
        if details[1] is None:
            await in_thread(self._checkpoint.check_unchanged)

    async def read_objects(self, wanted: list[tuple[HeldVersion, Found]]) -> list[bytes]:
        file = self._checkpoint.files[0]
        return [stored_object(self._items[entry], file, self.allow_pickle) for _, entry in wanted]

    async def _copy(self, wanted: Sequence[Wanted], buffers: Buffers, term: int = 0) -> None:
        blocks: dict[tuple[SavedTensor, int], list[_Target]] = defaultdict(list)
        for number, (_, entry, region, strides) in enumerate(wanted):
            tensor = self._items[entry].value
            memory = Buffers(buffers.places[16 * number : 16 * (number + 1)], buffers)
            target = _Target(region, strides, memory, *_flat_range(tensor, region))
            for block in _blocks_of(tensor, region):
                blocks[tensor, block].append(target)
        self.has_written = True
        threads = MAX_REQUESTS if self._checkpoint.files[0].is_remote else DISK_THREADS
        await run_concurrently(lambda key: self._copy_block(*key, blocks[key]), blocks, threads)

    async def _copy_block(self, tensor: SavedTensor, block: int, targets: list[_Target]) -> None:
        start = block * BLOCK
        stop = min(start + BLOCK, tensor.nbytes)
        if tensor.digest is None:
            start = max(start, min(target.first for target in targets) * tensor.itemsize)
            stop = min(stop, max(target.last for target in targets) * tensor.itemsize)

        def copy(buffer: _Buffer) -> None:
            with self._checkpoint.reading():
                memory = Span.of(buffer.read(tensor, start, stop)).buffers
            for target in targets:
                source, places = _plan(tensor, start, stop, target)
                copy_now(Span(source, memory), Span(places, target.memory), Method.BEST)

        buffer = self._take_buffer((tensor, start, stop))
        await in_thread(copy, buffer)
        self._idle.append(buffer)

    def _take_buffer(self, wanted: object) -> _Buffer:
        """Return the idle buffer that has these bytes, or else the one that was idle longest."""
        for index, buffer in enumerate(self._idle):
            if buffer.holds == wanted:
                return self._idle.pop(index)
        return self._idle.pop(0) if self._idle else _Buffer()


def _flat_range(tensor: SavedTensor, region: Region) -> tuple[int, int]:
    """Return the flat index of a region's first element, and that of its last plus one."""
    strides = packed_strides(tensor.shape)
    first = distance((runs[0][0] for runs in region), strides)
    last = distance((runs[-1][1] - 1 for runs in region), strides)
    return first, last + 1


def _blocks_of(tensor: SavedTensor, region: Region) -> Iterator[int]:
    """Yield the blocks that a region's rows lie in, each once."""
    parts = [((rows,), *region[1:]) for rows in region[0]] if region else [region]
    unseen = 0
    for part in parts:
        first, last = _flat_range(tensor, part)
        stop = -(-last * tensor.itemsize // BLOCK)
        yield from range(max(first * tensor.itemsize // BLOCK, unseen), stop)
        unseen = stop


def _plan(
    tensor: SavedTensor, start: int, stop: int, target: _Target
) -> tuple[Selection, Selection]:
    """Return the copy plan from bytes `start:stop` of a tensor to their places in a target."""
    itemsize = tensor.itemsize
    is_one_run = numel(target.region) == target.last - target.first
    if is_one_run and target.strides == packed_strides(local_shape(target.region)):
        begin = target.first * itemsize
        low, high = max(start, begin), min(stop, target.last * itemsize)
        size = high - low
        return Selection.of([(0, 1, low - start, size)]), Selection.of([(0, 1, low - begin, size)])
    boxes, box_offsets, _ = zip(*tensor.boxes(start, stop - start), strict=True)
    pieces = find_pieces(boxes, [target.region])
    strides = pieces.source_strides(itemsize)
    offsets = np.take(box_offsets, pieces.source) + (pieces.source_corner * strides).sum(axis=1)
    source = table(0, 1, offsets, itemsize, pieces.shape, strides)
    strides = np.array(target.strides) * itemsize
    offsets = (pieces.target_corner * strides).sum(axis=1)
    return selection(source), selection(table(0, 1, offsets, itemsize, pieces.shape, strides))
